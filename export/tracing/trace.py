"""Exports a user's module to an ONNX graph whose batch and time axes are dynamic.

PyTorch's exporter does the tracing, under the patches of this package. A trace holds only one side
of each `if` on a size, so it also reports the shapes that take the other side, for the parity gate.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass, OutputFixPass
from torch import Tensor, nn

from rnnx.export.graph.build import traced_graph
from rnnx.export.parity.branch_shapes import branch_shapes
from rnnx.export.parity.layer_diff import recorded
from rnnx.export.parity.probes import Probe
from rnnx.export.sources import torchscript
from rnnx.export.sources.arguments import InputSlot, graph_dtype
from rnnx.export.tracing import patch_builtins, patch_numpy, patch_rnn
from rnnx.export.tracing.blame import LineTracker, TraceAborted
from rnnx.export.tracing.control_flow import context, ops
from rnnx.export.tracing.control_flow.branches import all_ways
from rnnx.export.tracing.control_flow.observation import Observation
from rnnx.export.tracing.control_flow.origins import Origins
from rnnx.export.tracing.control_flow.results import EarlyEnd, with_early_ends
from rnnx.export.tracing.control_flow.rewrite import rewritten
from rnnx.export.tracing.control_flow.scan_nodes import replace_markers
from rnnx.export.tracing.decompositions import Decompositions
from rnnx.export.tracing.patch_builtins import SymbolicList
from rnnx.export.tracing.patch_ops import SymbolicOps
from rnnx.runtime.bundle.manifest import Limits, TensorSpec
from rnnx.runtime.engines.ort import Graph
from rnnx.runtime.errors import InputError
from rnnx.runtime.inputs.ragged import Array

Forward = Callable[[nn.Module, Mapping[str, Any], Callable[[InputSlot], Any]], dict[str, Tensor]]

_USUAL_LIMITS = Limits(256, 4096)


class _Looked(BaseException):
    """Ends a trace once the module has run, before the exporter's own work."""


class Trace:
    # A trace sets these two.
    early_ends: dict[str, EarlyEnd]
    rows_end_apart: bool  # Whether the graph gives each row what the module gives it alone.

    def __init__(
        self,
        module: nn.Module,
        forward: Forward,
        probe: Probe,
        seen: Observation | None,
        frozen_time: bool,
        outputs: Sequence[TensorSpec] = (),
        trim: bool = False,
        limits: Limits = _USUAL_LIMITS,
    ) -> None:
        """`forward` calls the module on named tensors. `RnnPatches` explains `trim`."""
        self._module, self._forward, self._example = module, forward, probe.feed
        self._axes = {}  # For each input, the names of its dynamic axes by position.
        for spec in probe.specs:
            dynamic = ["batch"] if frozen_time else ["batch", spec.axis]
            self._axes[spec.name] = {i: str(a) for i, a in enumerate(spec.shape) if a in dynamic}
        self._seen = seen or Observation(frozenset(), {}, {}, follows_values=False)
        self._limits, self._outputs = limits, outputs
        self._of_layers = self._only_looks = False
        self.rnn_patches = patch_rnn.RnnPatches(trim)

    def graph(self, of_layers: bool = False) -> ir.Model:
        """Traces the module. With `of_layers`, the outputs are every layer's inputs and outputs."""
        self._of_layers = of_layers
        example = tuple(map(torch.from_numpy, self._example.values()))
        axes = tuple(dict.fromkeys(self._axes[n], torch.export.Dim.DYNAMIC) for n in self._example)
        root = _Root(self._module, self._run).eval()
        try:
            model = traced_graph(root, example, dynamic_shapes=(axes,))
        except TraceAborted as error:
            raise InputError(str(error)) from error.__cause__
        replace_markers(model)
        OutputFixPass()(model)  # An output that repeats an input or an output needs its own name.
        ends = *model.graph.inputs, *model.graph.outputs
        for value, name in zip(ends, (*self._example, *self._output_names), strict=True):
            value.name = name
        NameFixPass()(model)  # The exporter may have used the user's names for inner values.
        return model

    def look(self) -> None:
        """Runs the module as a trace does, for `early_ends`, and makes no graph."""
        self._only_looks = True
        with contextlib.suppress(_Looked):
            self.graph()

    def layer_values(self, probe: Probe) -> dict[tuple[str, int], Array]:
        """Returns the graph's value at each place that `layer_diff.recorded` records."""
        if self._retraced:  # The graph has no one value for each call of a layer.
            return {}
        graph = ir.to_proto(self.graph(of_layers=True)).SerializeToString()
        return dict(zip(self._layer_keys, Graph(graph, 1).run(probe.feed), strict=True))

    def branch_shapes(self, limits: Limits) -> Iterator[tuple[str, int, dict[str, int]]]:
        """Yields each line that tests a size, with the nearest shapes that go the other way."""
        return branch_shapes(self._conditions, self._symbols, limits)

    def _run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Runs the module on the exporter's symbolic tensors, and keeps what the trace reveals."""
        tensors = dict(zip(self._example, inputs, strict=True))
        sizes: dict[str, Any] = {}
        for name, tensor in tensors.items():
            for index, axis in self._axes[name].items():
                size = tensor.shape[index]
                torch._check(sizes.setdefault(axis, size) == size)  # noqa: SLF001  It has no public name.
        self._symbols = {axis: (size.node.expr, size.node.hint) for axis, size in sizes.items()}
        tracker, limits = LineTracker(sizes), self._limits
        ranges = dict.fromkeys(sizes, range(limits.min_length, limits.max_length + 1))
        origins = Origins(inputs, sizes["batch"] if limits.max_batch > 1 else None)
        flow = context.Flow(sizes, ranges | {"batch": range(1, limits.max_batch + 1)}, origins)

        def value_of(slot: InputSlot) -> Any:
            tensor = tensors[slot.name]
            tensor = tensor if slot.dtype.is_floating_point else tensor.to(slot.dtype)
            return SymbolicList(tensor) if slot.kind in (list, tuple) else tensor.clone()

        with contextlib.ExitStack() as undo:
            for layer in self._module.modules():  # A layer may store a result, as self.attention.
                undo.callback(vars(layer).update, dict(vars(layer)))
                undo.callback(vars(layer).clear)  # Callbacks run last to first.
            undo.callback(patch_rnn.ACTIVE.reset, patch_rnn.ACTIVE.set(self.rnn_patches))
            undo.callback(context.ACTIVE.reset, context.ACTIVE.set(flow))
            undo.enter_context(rewritten(self._seen.functions))
            patches = *patch_rnn.patches(), *patch_numpy.patches(), *ops.patches()
            patches += (*torchscript.patches(), *patch_builtins.patches())
            for patch in patches:
                _patch(undo, *patch)
            layers = undo.enter_context(recorded(self._module)) if self._of_layers else {}
            with SymbolicOps(), tracker.tracking():
                with ops.FlowOps(flow, self._seen), Decompositions():
                    call = functools.partial(self._forward, self._module, tensors, value_of)
                    results = all_ways(call, [self._module])
                self.early_ends = with_early_ends(results, tensors)
        self._conditions, self._layer_keys = tracker.conditions + flow.size_tests, list(layers)
        self.rows_end_apart, self._retraced = flow.rows_end_apart, flow.retraced
        if self._only_looks:
            raise _Looked
        if self._of_layers:
            self._output_names = [f"layer {i}" for i in range(len(layers))]
            return tuple(layers.values())
        for spec in self._outputs:
            if spec.trimmed and spec.time_axis is not None:  # The runtime trims it instead.
                time = spec.steps_for(sizes[spec.axis])
                results[spec.name] = patch_rnn.resized(results[spec.name], spec.time_axis, time)
        self._output_names = list(results)
        return tuple(result.to(graph_dtype(result.dtype)) for result in results.values())


class _Root(nn.Module):
    """The module that is exported. It holds no results, since the exporter resets attributes."""

    def __init__(self, model: nn.Module, run: Callable[..., tuple[Tensor, ...]]) -> None:
        super().__init__()
        self.model, self._run = model, run

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        return self._run(*inputs)


def _patch(undo: contextlib.ExitStack, owner: Any, name: str, value: Any) -> None:
    if hasattr(owner, name):
        undo.callback(setattr, owner, name, getattr(owner, name))
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)
