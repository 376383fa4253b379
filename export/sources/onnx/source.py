"""Presents an ONNX file to export as a model that takes a batch, whatever the file declares.

The reference is the file's own graph on ONNX Runtime, called a row at a time unless it ships with
a working batch axis. ONNX Runtime has no float64 recurrence to measure rounding error against. The
inexact run therefore uses weights that are one unit in the last place away, which shows how much
the graph amplifies rounding.
"""

import functools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from rnnx.export.graph.layer import layers_in
from rnnx.export.options import ExportOptions
from rnnx.export.parity.probes import Feed, Probe
from rnnx.export.samples import named_arguments
from rnnx.export.sources.base import InputAxis, InputRejected, SourceModel
from rnnx.export.sources.onnx import examples, reading
from rnnx.export.sources.onnx.batch_axis import BatchFinder
from rnnx.export.sources.onnx.folding import Shapes, folded, name_squeezed_axes, with_input_shapes
from rnnx.export.sources.onnx.session import (
    TOLERANCE,
    LayerSession,
    Session,
    agree,
    resized,
    varied,
)
from rnnx.export.sources.onnx.time_axis import TimeFinder
from rnnx.export.sources.onnx.vectorizing import NotVectorizable, vectorized
from rnnx.runtime.bundle.manifest import Manifest
from rnnx.runtime.errors import EngineError, InputError

_log = logging.getLogger("rnnx")

_EXAMPLE_ROWS = 3  # Export needs several rows to tell what each input is.


class OnnxSource(SourceModel):
    tolerance = TOLERANCE

    def __init__(self, path: Path, example: Any, options: ExportOptions) -> None:
        self.name, self.origin = path.stem, path.name
        given = self._read(path, example, options)
        try:
            self._exact = Session(self._original)
        except EngineError as error:
            raise InputError(f"{path}: {error}") from error
        call = examples.accepted_call(self._exact, self._original.graph, self._shapes, given)
        self._check_outputs(call)
        self._simple = folded(self._original, call)
        self._layers = LayerSession(self._simple)
        self.example_is_real = given.keys() == call.keys()
        call = examples.in_domain(self._layers, call, call.keys() - given.keys())
        call = self._find_batch(call, options.axes)
        call, times = self._find_time(call, set(given), options)
        self.batch_axes = batch = {name: self._batching.axis(name) for name in call}
        if added := [name for name, axis in self._batching.axes.items() if axis is None]:
            _log.warning("the bundle adds a first axis for the batch to %s", ", ".join(added))
        self.dynamic_axes = {*batch.items(), *((n, axis + (n in added)) for n, axis in times)}
        self.example = self._batching.batched(call)
        if self._rows(self.example) == 1 or not given:
            self.example = resized(self.example, batch.items(), _EXAMPLE_ROWS)

    def run(self, feed: Feed, exact: bool = True) -> Feed:
        return self._run(self._exact if exact else self._perturbed, feed)

    def run_forward_only(self, feed: Feed) -> Feed:
        return self._run(self._forward_only, feed)

    def recurrent_steps(self, feed: Feed) -> list[int]:
        self.run(feed)
        return self._layers.steps(self._calls(feed)[0])

    def packed_lengths(self, feed: Feed) -> list[list[int]]:
        layers = zip(*map(self._layers.lengths, self._calls(feed)), strict=True)
        return [sorted(np.concatenate(calls)[: self._rows(feed)].tolist()) for calls in layers]

    def to_feed(self, arguments: Any) -> Feed:
        """Names a batch of samples, which may be a call of the file itself, scalars and all."""
        has_scalars = isinstance(arguments, tuple | list) and len(arguments) > len(self.example)
        names = self._input_names if has_scalars else list(self.example)
        feed = dict(named_arguments(names, arguments))
        for name, fixed in self.constants.items():
            if not np.allclose(value := feed.pop(name, fixed), fixed, 1e-6, 0):
                raise InputError(f"its {name} is {value}, and the bundle fixes that at {fixed}")
        for name in feed.keys() & self.example.keys():
            if self._batching.axes[name] is None and np.ndim(feed[name]) < self.example[name].ndim:
                feed[name] = np.asarray(feed[name])[None]
        return feed

    def graphs(self, manifest: Manifest, probe: Probe) -> Iterator[ir.Model]:
        shapes = {spec.name: spec.shape for spec in manifest.inputs}
        if self._batching.joins:
            graph = with_input_shapes(self._simple, shapes)
            name_squeezed_axes(graph, probe.feed)
        else:
            graph = self._rewritten_for_rows(shapes, probe)
        feed = (probe.take([0]) if self.batch_obstacle else probe).feed
        yield with_input_shapes(folded(graph, feed), shapes)
        if manifest.precision == "fp32":  # In a lower one, fewer rows could pass by chance.
            self.batch_obstacle = "in a batch, the file's graph does not give each row's own result"
            yield with_input_shapes(self._batching.for_one_row(self._original), shapes)

    def frozen_axis_message(self, axis: str, name: str, failure: str) -> str:
        cause = f" ({failure})" if failure else ""
        shapes = ", ".join(f"{n} {list(values.shape)}" for n, values in self.example.items())
        return (
            f"the file does not take {name} with its {axis} axis at that size{cause}; it takes "
            f"{shapes}, so leave out or correct --pad-to and --axes"
        )

    def _read(self, path: Path, example: Any, options: ExportOptions) -> Feed:
        """Reads the file, fixes its scalars, and returns the example's other inputs."""
        model = reading.read_model(path)
        graph = model.graph
        given = examples.given_inputs(graph, example)
        reading.settle_defaults(model, given)
        self._input_names = [str(value.name) for value in graph.inputs]
        outputs = [str(value.name) for value in graph.outputs]
        for name, output in options.state.items():
            if name not in self._input_names or output not in outputs:
                raise InputError(
                    f"state pairs {name} with {output}, and the file takes "
                    f"{', '.join(self._input_names)} and gives {', '.join(outputs)}"
                )
        scalars = examples.scalars(graph, given, {*options.state, *options.axes})
        self.constants = {name: value.item() + 0 for name, value in scalars.items()}
        reading.fix_inputs(model, scalars | examples.weights(model, given))
        narrow = [
            (str(v.name), reading.declared_type(v), reading.bundle_type(v)) for v in graph.inputs
        ]
        self._ranges = {n: np.iinfo(a.numpy()) for n, a, b in narrow if a != b and a.is_integer()}
        given = {
            name: given[name].astype(dtype.numpy()) for name, _, dtype in narrow if name in given
        }
        self._shapes = examples.input_shapes(graph, given)
        reading.convert_to_bundle_types(model)
        # Only the declarations differ from the file's own.
        self._original = with_input_shapes(
            model, {n: [None] * len(s) for n, s in self._shapes.items()}
        )
        return given

    def _check_outputs(self, call: Feed) -> None:
        """Refuses outputs that are random, or whose sizes depend on the values of the data."""
        first, second = self._exact.run(call), self._exact.run(call)
        if unstable := [name for name in first if not agree(first[name], second[name])]:
            raise InputError(
                f"the file gives another {unstable[0]} on each run, so parity cannot be checked; "
                "export it again in eval mode, with any noise as an input"
            )
        # Lengths, masks and padding ids may well decide a size, so they stay as they are.
        kept = {n: v for n, v in call.items() if v.dtype.kind != "f" or v.squeeze().ndim < 2}
        for seed in range(3):
            outputs = self._exact.attempt(varied(self._exact, call, seed) | kept) or first
            if uneven := [name for name in first if outputs[name].shape != first[name].shape]:
                raise InputError(
                    f"the size of the output {uneven[0]} depends on the input's values, and a "
                    "bundle's sizes follow from its lengths alone; cut the graph before that step "
                    "with onnx.utils.extract_model, and do the step after the call"
                )

    def _find_batch(self, call: Feed, axes: Mapping[str, str]) -> Feed:
        words = {
            n: str(text).replace(" ", "").split(":")[-1].split(",") for n, text in axes.items()
        }
        stated = {name: own.index("batch") for name, own in words.items() if "batch" in own}
        found, call = BatchFinder(self._simple, self._layers, self._shapes, call, stated).find()
        self._batching, self._takes_batches = found, False
        if found.joins:
            batch = [(name, found.axis(name)) for name in call]
            declared = all(self._shapes[name][axis] is None for name, axis in batch)
            self._takes_batches = declared and bool(
                self._exact.attempt(resized(call, batch, found.rows + 1))
            )
            outputs, one = self._exact.run(call), self._exact.attempt(resized(call, batch, 1))
            if one and all(one[name].ndim == values.ndim for name, values in outputs.items()):
                self._batching = replace(found, rows=1)
        return call

    def _find_time(
        self, call: Feed, given: set[str], options: ExportOptions
    ) -> tuple[Feed, list[InputAxis]]:
        """Returns the example, and the axes of the file's inputs that may be time."""
        first = next(self._batching.calls(self._batching.batched(call)))
        finder = TimeFinder(self._layers, self._shapes, self._batching, first, options.state)
        if not finder.declared:
            return call, [] if options.pad_to else finder.frozen_time()
        if options.pad_to or not finder.is_window():
            return call, finder.declared
        if all(name in given for name, _ in finder.declared):
            return call, []
        if (unrolled := finder.steps_read()) is not None:
            return unrolled, []
        _log.warning(
            "%s seems to be one frame, of a size that the file leaves open. To stream it, give an "
            "example that shows the size",
            finder.declared[0][0],
        )
        return call, finder.declared

    def _rewritten_for_rows(self, shapes: Shapes, probe: Probe) -> ir.Model:
        """Returns the graph for any number of rows, or else for one, with the reason recorded."""
        batching, row = self._batching, probe.take([0]).feed
        one_row = {n: [1 if size == "batch" else size for size in s] for n, s in shapes.items()}
        graph = folded(with_input_shapes(batching.for_one_row(self._simple), one_row), row)
        name_squeezed_axes(graph, row)
        try:
            many = vectorized(graph, {name: batching.axis(name) for name in batching.axes}, row)
            Session(many := with_input_shapes(many, shapes)).run(probe.feed)
        except (NotVectorizable, EngineError, InputRejected) as reason:
            self.batch_obstacle = f"the file's graph cannot be rewritten for several rows: {reason}"
            return graph
        return many

    def _rows(self, feed: Feed) -> int:
        name = next(iter(feed))
        return int(feed[name].shape[self._batching.axis(name)])

    def _calls(self, feed: Feed) -> list[Feed]:
        return [feed] if self._takes_batches else list(self._batching.calls(feed))

    def _run(self, session: Session, feed: Feed) -> Feed:
        for name, limits in self._ranges.items():  # The graph's cast would wrap such a value.
            if not limits.min <= int(feed[name].min()) <= int(feed[name].max()) <= limits.max:
                raise InputRejected(f"{name} holds a value that is no {limits.dtype}")
        results = [session.run(call) for call in self._calls(feed)]
        return (
            results[0] if self._takes_batches else self._batching.joined(results, self._rows(feed))
        )

    @functools.cached_property
    def _perturbed(self) -> Session:
        """The graph with each weight matrix's elements moved to a neighbouring float32."""
        model, rng = self._original.clone(), np.random.default_rng(0)
        for value in (v for graph in model.graphs() for v in graph.initializers.values()):
            tensor = value.const_value
            if tensor is not None and tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) > 1:
                weight = tensor.numpy()
                towards = rng.choice(np.array([0, 2], np.float32), weight.shape) * weight
                value.const_value = ir.tensor(np.nextafter(weight, towards))
        return Session(model)

    @functools.cached_property
    def _forward_only(self) -> Session:
        model = self._original.clone()
        for layer in layers_in(model):
            if any(layer.backward) and (graph := layer.node.graph) is not None:
                kept = np.logical_not(layer.backward).astype(np.float32).reshape(-1, 1, 1)
                constant = ir.node("Constant", [], {"value": ir.tensor(kept)})
                product = ir.node("Mul", [layer.w, constant.outputs[0]])
                graph.insert_before(layer.node, [constant, product])
                layer.node.replace_input_with(1, product.outputs[0])
        NameFixPass()(model)
        return Session(model)
