"""The `ort` engine: ONNX Runtime on the CPU."""

import ctypes
import functools
import importlib.metadata
import logging
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rnnx.runtime import native
from rnnx.runtime.bundle.manifest import KERNEL_LENGTHS, Manifest, Steps, TensorSpec
from rnnx.runtime.bundle.pruning import pruned
from rnnx.runtime.bundle.reader import GRAPH, KERNEL_GRAPH, Bundle
from rnnx.runtime.engines.base import ArrayEngine, Options
from rnnx.runtime.engines.padding import SubBatches
from rnnx.runtime.errors import EngineError, Unavailable, first_line
from rnnx.runtime.inputs.ragged import Array, Batch, Outputs, Ragged, even_offsets
from rnnx.runtime.inputs.values import is_within

_log = logging.getLogger("rnnx")

# A larger sub-batch only adds padding and overflows the cache. Short rows may still fill
# `_MIN_TOKENS`, or the cost of each run would dominate.
_MAX_ROWS = 32
_MIN_TOKENS, _MAX_TOKENS = 512, 8192
_MOST_CUTS = 4  # Each has its own copy of the weights that it needs.

# The two packages share a folder, so uninstalling only one would break the other.
REINSTALL = "run `pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu`"


def has_distribution(name: str) -> bool:
    return any(True for _ in importlib.metadata.distributions(name=name))


def clash() -> list[str]:
    """Reports if both packages are installed, which loses the GPU providers unnoticed by pip."""
    if has_distribution("onnxruntime") and has_distribution("onnxruntime-gpu"):
        return [f"onnxruntime and onnxruntime-gpu overwrite each other ({REINSTALL})"]
    return []


def probe(options: Options) -> str:
    return f"ONNX Runtime {import_onnxruntime().__version__}"


def import_onnxruntime() -> Any:
    # Its Linux builds report usage over the network unless this is set before they start.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
        from onnxruntime import InferenceSession  # noqa: F401  The folder may be left empty.
    except ImportError as error:
        raise Unavailable(f"ONNX Runtime does not import ({error}; {REINSTALL})") from error
    return onnxruntime


class Graph:
    """An ONNX Runtime session on the CPU. It runs padded arrays without checking them."""

    def __init__(
        self, graph: bytes, threads: int, disabled: Sequence[str] = (), kernels: bool = False
    ) -> None:
        """`disabled` names optimizers to skip, and `kernels` registers rnnx's own operator."""
        self.version: str = import_onnxruntime().__version__
        self._data, self._settings = graph, (threads, disabled, kernels)
        self._session = _open_session(graph, *self._settings)
        if threads > 1:
            _threaded_graphs.add(self)

    @property
    def session(self) -> Any:
        if self._session is None:
            self._session = _open_session(self._data, *self._settings)
        return self._session

    def cut_to(self, outputs: Sequence[str]) -> "Graph":
        """Returns a graph that skips the work for the other outputs, if there is much to skip."""
        smaller = pruned(self._data, outputs)
        return self if smaller is None else Graph(smaller, *self._settings)

    def abandon_session(self) -> None:
        """Leaks the session in a forked child, where freeing it would wait for absent threads."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session = None

    def run(self, inputs: Mapping[str, Array], names: list[str] | None = None) -> list[Array]:
        try:
            outputs: list[Array] = self.session.run(names, inputs)
        except Exception as error:
            raise EngineError(f"ONNX Runtime failed: {first_line(error)}") from error
        return outputs


def session_options(threads: int, kernels: bool) -> Any:
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # Errors come as exceptions.
    if kernels:
        options.register_custom_ops_library(native.library_path())
        options.add_session_config_entry("rnnx.threads", str(threads))
        if isa := os.environ.get("RNNX_CPU_ISA"):
            options.add_session_config_entry("rnnx.cpu_isa", isa)
    return options


def _open_session(graph: bytes, threads: int, disabled: Sequence[str], kernels: bool) -> Any:
    ort = import_onnxruntime()
    try:
        options = session_options(threads, kernels)
        return ort.InferenceSession(
            graph, options, providers=["CPUExecutionProvider"], disabled_optimizers=list(disabled)
        )
    except Exception as error:  # Its exceptions share no narrower base.
        raise EngineError(f"ONNX Runtime cannot load the graph: {first_line(error)}") from error


def _after_fork() -> None:
    for graph in _threaded_graphs:
        graph.abandon_session()


_threaded_graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)


class OrtEngine(ArrayEngine):
    """Runs the graph that has our kernels in it if the bundle has one, or else the plain graph."""

    def __init__(self, bundle: Bundle, options: Options) -> None:
        manifest, graph = bundle.manifest, None
        self._takes_lengths = False
        if kernels := manifest.kernels:
            try:
                graph = Graph(bundle.graph(KERNEL_GRAPH), options.threads, kernels=True)
                self._takes_lengths = kernels["lengths"]
            except EngineError as error:
                _log.warning("rnnx's kernels do not load, so the plain graph will run: %s", error)
        self._graph = graph or Graph(bundle.files[GRAPH], options.threads)
        self.target = f"ONNX Runtime {self._graph.version}"
        if graph:
            self.target += " with rnnx's kernels"
        if self._takes_lengths:
            lengths = TensorSpec(KERNEL_LENGTHS, "lengths", "int32", ["batch"])
            padding = replace(manifest.padding, ignored=True)
            manifest = replace(manifest, inputs=[*manifest.inputs, lengths], padding=padding)
        self._manifest = manifest
        # If the kernel graph only adds masks, rows of one length run faster without them.
        self._unmasked: OrtEngine | None = None
        if self._takes_lengths and kernels and not kernels["layers"]:
            plain = replace(bundle, manifest=replace(bundle.manifest, kernels=None))
            self._unmasked = OrtEngine(plain, options)
        self._plan = functools.lru_cache(256)(functools.partial(_plan, manifest, self._graph, {}))

    def run(self, batch: Batch) -> Outputs:
        manifest, rows = self._manifest, batch.rows
        if 0 < rows <= manifest.limits.max_batch and (steps := self._even_length(batch, rows)):
            return (self._unmasked or self)._run_even(batch, rows, steps)  # noqa: SLF001
        sub_batches, most = SubBatches(manifest, batch), manifest.limits.max_batch

        def capacity(steps: int) -> int:
            if batch.keeps_padding:
                return most
            return min(most, max(_MAX_ROWS, _MIN_TOKENS // steps), max(1, _MAX_TOKENS // steps))

        for part in sub_batches.split(capacity, separate_short_rows=True):
            shape = len(part), sub_batches.steps(part)
            feed = {s.name: np.empty(s.shape_for(*shape), s.dtype) for s in manifest.inputs}
            sub_batches.fill(part, list(feed.values()))
            outputs = self._run_graph(feed, self._plan(*shape, batch.wanted))
            sub_batches.collect(part, [outputs.get(spec.name) for spec in manifest.outputs])
        return sub_batches.outputs()

    def run_arrays(
        self, inputs: Mapping[str, Array], rows: int, steps: Steps, wanted: tuple[str, ...] | None
    ) -> dict[str, Array]:
        if self._unmasked:
            return self._unmasked.run_arrays(inputs, rows, steps, wanted)
        if self._takes_lengths:
            inputs = {**inputs, KERNEL_LENGTHS: _full_lengths(rows, steps)}
        return self._run_graph(inputs, self._plan(rows, steps, wanted))

    def _even_length(self, batch: Batch, rows: int) -> int:
        """Returns the length that all rows have, or 0 if they differ or have several time axes."""
        if len(self._manifest.axes) > 1:
            return 0
        steps = batch.tensors[self._manifest.sequence.name]
        if not isinstance(steps, Ragged):
            return 1
        length, uneven = divmod(len(steps.values), rows)
        if rows > 1 and (uneven or not is_within(steps.lengths, length, length)):
            return 0
        return length

    def _run_even(self, batch: Batch, rows: int, steps: int) -> Outputs:
        """Runs rows of one length, whose flat values are the padded array already."""
        feed, tensors = {}, batch.tensors
        for spec in self._manifest.inputs:
            tensor = tensors.get(spec.name)
            if tensor is None:
                value = steps if spec.role == "lengths" else not spec.pad_value
                feed[spec.name] = array = np.empty(spec.shape_for(rows, steps), spec.numpy_dtype)
                array.fill(value)
            elif isinstance(tensor, Ragged):
                padded = tensor.values.reshape(rows, steps, *spec.item_shape)
                feed[spec.name] = spec.graph_order(padded)
            else:
                feed[spec.name] = spec.graph_order(tensor)
        plan = self._plan(rows, steps, batch.wanted)
        outputs: dict[str, Any] = self._run_graph(feed, plan)
        for spec in plan.specs:
            if spec.role == "step":
                padded = spec.rows_first(outputs[spec.name])
                length = padded.shape[1]
                flat = np.ascontiguousarray(padded).reshape(rows * length, *spec.item_shape)
                outputs[spec.name] = Ragged(flat, even_offsets(rows, length))
            elif spec.batch_axis:
                outputs[spec.name] = spec.rows_first(outputs[spec.name])
        return outputs

    def _run_graph(self, feed: Mapping[str, Array], plan: "_Plan") -> dict[str, Array]:
        outputs = plan.graph.run(feed, plan.names)
        if [(output.shape, output.dtype) for output in outputs] != plan.layouts:
            for name, output, (shape, dtype) in zip(plan.names, outputs, plan.layouts, strict=True):
                if output.shape != shape:
                    raise EngineError(
                        f"the graph gave {name} the shape {output.shape}, not {shape}"
                    )
                if output.dtype != dtype:
                    raise EngineError(f"the graph's {name} is not {dtype}; export the bundle again")
        return dict(zip(plan.names, outputs, strict=False))


@functools.lru_cache(256)
def _full_lengths(rows: int, steps: Steps) -> Array:
    return np.full(rows, steps, np.int32)


class _Plan(NamedTuple):
    """The outputs of one run of the graph, with the shape and the dtype that each must have."""

    graph: Graph
    specs: list[TensorSpec]
    names: list[str]
    layouts: list[tuple[tuple[int, ...], np.dtype[Any]]]


def _plan(
    manifest: Manifest,
    whole: Graph,
    cuts: dict[tuple[str, ...], Graph],
    rows: int,
    steps: Steps,
    wanted: tuple[str, ...] | None,
) -> _Plan:
    """`cuts` keeps the graph for each of the first few choices of outputs."""
    specs = manifest.chosen_outputs(wanted)
    if wanted and wanted not in cuts and len(cuts) < _MOST_CUTS:
        cuts[wanted] = whole.cut_to(wanted)
    layouts = [(spec.shape_for(rows, steps), spec.numpy_dtype) for spec in specs]
    return _Plan(cuts.get(wanted or (), whole), specs, [spec.name for spec in specs], layouts)


open_engine = OrtEngine
