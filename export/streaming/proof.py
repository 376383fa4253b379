"""Adds streams to a draft bundle, once the gate has shown that chunks give the whole answer."""

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir

from rnnx.export.graph.lengths import with_lengths
from rnnx.export.graph.recording import Obstacle
from rnnx.export.graph.variants import CRASHING_OPTIMIZERS, FP32, KERNELS, LOWERED, PLAIN, Variants
from rnnx.export.kernel_proof import prove_kernels
from rnnx.export.parity.gate import Column, Gate, ParityError
from rnnx.export.parity.oracle import Oracle
from rnnx.export.parity.probes import SHORT, Draw, Feed, Probe, full_probe
from rnnx.export.sources.base import InputRejected
from rnnx.export.streaming.chunks import Run, fed_back, in_chunks
from rnnx.export.streaming.lifting import Lifted
from rnnx.export.streaming.pairing import check_stated
from rnnx.export.streaming.planning import DIFFERS, gives_whole_answer, plan_streams, runner
from rnnx.runtime.bundle.lowered_graph import with_weights
from rnnx.runtime.bundle.manifest import KERNEL_LENGTHS, Manifest, TensorSpec
from rnnx.runtime.bundle.reader import GRAPH, KERNEL_GRAPH, LOWERED_GRAPH, STREAM_GRAPHS, Bundle
from rnnx.runtime.engines.ort import Graph
from rnnx.runtime.errors import EngineError, InputError
from rnnx.runtime.inputs.ragged import Array

_log = logging.getLogger("rnnx")

_COLUMNS = {GRAPH: PLAIN, LOWERED_GRAPH: LOWERED, KERNEL_GRAPH: KERNELS}
# A stream's graph is compared with the whole run's on one long row, and on the user's own rows. A
# lost state would show there as a gross difference, whereas rounding may grow along the row.
_SHORT_ROW_SHARE, _LONG_ROW_SHARE = 1e-3, 1e-2
_MOST_REAL = 8  # The most batches of the user's, and the most rows of each.


def with_streams(
    draft: Bundle,
    traced: ir.Model,
    oracle: Oracle,
    draw: Draw,
    stated: Mapping[str, str],
    required: bool = True,
    real: Sequence[Probe] = (),
) -> Bundle:
    """Returns the bundle with `stream` in its manifest, or else with why the model cannot stream.

    `stated` pairs the model's own states. If they are `required`, as when they are the user's
    `state` option, a model that cannot stream with them is an `InputError`. `real` holds the user's
    example and samples.
    """
    manifest = draft.manifest
    if stated:
        check_stated(manifest, stated)
    model = Variants(traced, "int8").rewritable  # For int8, it derives no further graph.
    try:
        if model is None:
            raise Obstacle("its graph's opset is too old")
        plan = plan_streams(model, manifest, draw, stated)
        return _StreamProof(draft, plan, oracle, draw).bundle(model, real)
    except Obstacle as reason:
        if stated and required:
            pairs = ", ".join(f"{given}={result}" for given, result in stated.items())
            raise InputError(
                f"the model cannot stream with the state {pairs}, since {reason}; "
                "correct the pairs, or leave state out"
            ) from reason
        _log.info("the model cannot stream, since %s", reason)
        obstacles = {**manifest.obstacles, "stream": str(reason)}
        return replace(draft, manifest=replace(manifest, obstacles=obstacles))


class _StreamProof:
    def __init__(self, draft: Bundle, plan: Lifted, oracle: Oracle, draw: Draw) -> None:
        self._draft, self._model, self._stream, self._draw = draft, plan.model, plan.stream, draw
        self._precision, manifest = draft.manifest.precision, self._manifest
        if plan.stream.frame > manifest.limits.max_length:
            raise Obstacle(f"a frame has {plan.stream.frame} steps, which is over max_length")
        names = (spec.name.removeprefix("stream.") for spec in plan.stream.lifted)
        self._kinds = {name.partition(".")[0] for name in names}
        if manifest.network and not self._kinds <= {"hidden", "cell", "started"}:
            raise Obstacle("it has a state that the fused engines do not keep")
        try:
            oracle = oracle if manifest.axes else _FedBack(oracle, manifest)
            self._gate = Gate(oracle, manifest, self._probes())
        except (InputRejected, ParityError) as error:
            raise Obstacle(f"it cannot be checked ({error})") from error
        self._open = functools.cache(_opened)
        self._columns: list[Column] = []

    @property
    def _manifest(self) -> Manifest:
        return replace(self._draft.manifest, stream=self._stream)

    def bundle(self, whole: ir.Model, real: Sequence[Probe]) -> Bundle:
        files = dict(self._draft.files)
        if self._stream.lifted:
            files |= {STREAM_GRAPHS[name]: data for name, data in self._own_graphs().items()}
        else:
            for name in _COLUMNS.keys() & files.keys():
                self._require(_COLUMNS[name], self._draft.graph(name))
        manifest = self._manifest
        if manifest.axes:
            time = {"time": manifest.longest_proved or manifest.limits.max_length}
            long = full_probe("one long row", manifest.inputs, self._draw, 1, time)
            run = runner(whole)
            chunk = runner(self._model) if self._stream.lifted else run
            for probe in self._longest_rows([long, *real[:_MOST_REAL]]):
                share = _SHORT_ROW_SHARE if probe.time["time"] <= SHORT else _LONG_ROW_SHARE
                if not gives_whole_answer(run, chunk, manifest, probe.feed, share):
                    raise Obstacle(f"{DIFFERS} on {probe.name}")
        columns = sorted(self._columns, key=lambda column: column.name)
        parity = [vars(each) for column in columns for each in column.comparisons]
        return Bundle(replace(manifest, parity=manifest.parity + parity), files)

    def _own_graphs(self) -> dict[str, bytes]:
        """Returns the streams' graphs that pass the gate, as the bundle stores them."""
        variants, held = Variants(self._model, self._precision), self._draft.files[GRAPH]
        files = {GRAPH: _without_weights(variants.runnable[PLAIN], held)}
        graphs = variants.runnable | {PLAIN: with_weights(files[GRAPH], held)}
        # The states may still run on into the padding. A history does, even if no probe fills it.
        if self._draft.manifest.padding.ignored and "history" not in self._kinds:
            self._stream = replace(self._stream, ignores_padding=True)
            if not self._check(PLAIN, graphs[PLAIN]).passed:
                self._stream = replace(self._stream, ignores_padding=False)
        for name in graphs.keys() - {LOWERED}:
            self._require(name, graphs[name])
        if variants.lowered_file and LOWERED_GRAPH in self._draft.files:
            column = self._check(LOWERED, with_weights(variants.lowered_file, graphs[PLAIN]))
            if column.passed:
                files[LOWERED_GRAPH] = variants.lowered_file
                self._columns.append(column)
        ragged = None
        if not self._stream.ignores_padding and variants.rewritable is not None:
            ragged = with_lengths(variants.rewritable, self._manifest.for_streams, self._draw_any)
        check = functools.partial(self._check, KERNELS)
        proof = prove_kernels(variants, self._precision, check, ragged)
        if proof.file and proof.column:
            files[KERNEL_GRAPH] = proof.file
            self._stream = replace(self._stream, kernels=proof.kernels)
            self._columns.append(proof.column)
        return files

    def _require(self, name: str, graph: bytes) -> None:
        if not (column := self._check(name, graph)).passed:
            _log.info("the model fails parity as a stream\n%s", column.failure)
            raise Obstacle(DIFFERS)
        self._columns.append(column)

    def _check(self, name: str, graph: bytes, precision: str | None = None) -> Column:
        """Of an int8 bundle's graphs, only that with our kernels computes in int8."""
        exact = name == FP32 or (self._precision == "int8" and name != KERNELS)
        precision = precision or ("fp32" if exact else self._precision)
        manifest = self._manifest.for_streams
        try:
            run, lengths = self._open(name, graph)
        except EngineError as error:
            return Column(name, problems=[str(error)])
        if not manifest.axes:
            return self._gate.check(name, functools.partial(fed_back, run, manifest), precision)
        return self._gate.check(name, lambda f: in_chunks(run, manifest, f, lengths), precision)

    def _probes(self) -> Iterator[Probe]:
        """Yields batches with no padding. A lower precision needs many rows to count changes."""
        manifest, frame = self._manifest, self._stream.frame
        most = manifest.limits.max_batch
        many = min(most, 6 if self._precision == "fp32" else 256)
        if not manifest.axes:
            yield full_probe("state fed back", manifest.inputs, self._draw, many, {})
            return
        least = -(-manifest.limits.min_length // frame) * frame
        shapes = {least: min(most, 3), 4 * least: many, 3 * least + 10 * frame: min(most, 5)}
        for steps, rows in {self._whole_frames(n): rows for n, rows in shapes.items()}.items():
            yield full_probe("in chunks", manifest.inputs, self._draw, rows, {"time": steps})

    def _longest_rows(self, probes: Sequence[Probe]) -> Iterator[Probe]:
        """Yields the longest rows of each probe, cut to whole frames."""
        for probe in probes:
            lengths = probe.lengths["time"]
            steps = self._whole_frames(int(lengths.max()))
            if steps >= self._draft.manifest.limits.min_length:
                masks = {"time": probe.masks["time"] & (np.arange(probe.time["time"]) < steps)}
                rows = np.flatnonzero(lengths >= steps)[: self._draft.manifest.limits.max_batch]
                yield replace(probe, masks=masks).take(rows[:_MOST_REAL], trim=True)

    def _whole_frames(self, steps: int) -> int:
        steps = min(steps, self._manifest.limits.max_length)
        return steps - steps % self._stream.frame

    def _draw_any(
        self, spec: TensorSpec, shape: tuple[int, ...], rng: np.random.Generator
    ) -> Array:
        """Draws the model's inputs as ever, and lifted states as positive noise."""
        if spec not in self._stream.lifted:
            return self._draw(spec, shape, rng)
        return rng.uniform(0.1, 1, shape + spec.item_shape).astype(spec.dtype)


class _FedBack(Oracle):
    """A model that has no time axis, called several times with its state fed back."""

    def __init__(self, oracle: Oracle, manifest: Manifest) -> None:
        self._oracle, self._manifest = oracle, manifest

    def run(self, probe: Probe, exact: bool = True) -> Feed:
        def call(feed: Feed) -> Feed:
            values = {s.name: s.rows_first(feed[s.name]) for s in self._manifest.data_inputs}
            return self._oracle.run(replace(probe, values=values), exact)

        return fed_back(call, self._manifest, probe.feed)


def _opened(name: str, data: bytes) -> tuple[Run, bool]:
    """Returns a function that runs a graph, and whether the graph takes `KERNEL_LENGTHS`."""
    graph = Graph(data, 1, CRASHING_OPTIMIZERS if name == LOWERED else (), kernels=name == KERNELS)
    names = [value.name for value in graph.session.get_outputs()]
    lengths = any(value.name == KERNEL_LENGTHS for value in graph.session.get_inputs())
    return lambda feed: dict(zip(names, graph.run(feed), strict=True)), lengths


def _without_weights(graph: bytes, plain: bytes) -> bytes:
    """Removes the initializers that `model.onnx` holds, which `Bundle.graph` puts back."""
    held = {weight.name for weight in onnx.load_from_string(plain).graph.initializer}
    model = onnx.load_from_string(graph)
    own = [weight for weight in model.graph.initializer if weight.name not in held]
    del model.graph.initializer[:]
    model.graph.initializer.extend(own)
    return bytes(model.SerializeToString())
