"""Traces a module into an ONNX graph with PyTorch's default exporter, and tidies the result."""

import contextlib
import copy
import functools
import gc
import logging
import re
import threading
import traceback
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import onnx
import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from torch.onnx._internal.exporter._errors import DispatchError
from torch.onnx._internal.exporter._registration import ONNXRegistry

from rnnx.export.graph.layer import layers_in
from rnnx.export.graph.layer_names import name_nodes_by_layer
from rnnx.export.graph.recurrent import OPSET, recurrence
from rnnx.models.base import RecurrentModel
from rnnx.runtime.bundle.manifest import Manifest
from rnnx.runtime.errors import InputError, first_line

_LOGGERS = ("torch.onnx", "torch.export", "torch._export", "torch.fx", "onnxscript", "onnx_ir")
# Tracing changes process-wide state in PyTorch.
_TRACING = threading.Lock()
# The optimizer's default limit would leave the gates of any real layer to be reordered at run time.
FOLDED_ELEMENTS = 1 << 31


class _BuiltIn(nn.Module):
    """A copy of a built-in model that returns all of its outputs, and emits recurrent nodes."""

    def __init__(self, module: RecurrentModel) -> None:
        super().__init__()
        self.model = copy.deepcopy(module)
        self.model.recurrence = _traced_recurrence

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.model.named_outputs(x, lengths).values())


def _traced_recurrence(
    rnn: nn.RNNBase, x: Tensor, lengths: Tensor | None, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    states = [] if state is None else [state]
    steps, finals = recurrence(rnn, x.transpose(0, 1), lengths, states, batch_first_output=True)
    last_layer = finals[0][-2 if rnn.bidirectional else -1 :] if rnn.num_layers > 1 else finals[0]
    return steps, last_layer.transpose(0, 1).flatten(1)


def trace_built_in(module: RecurrentModel, manifest: Manifest) -> ir.Model:
    # The sizes differ and are above 1, or the tracer would tie the axes together or fix them.
    spec = manifest.sequence
    x = torch.zeros(3, 7, *spec.item_shape, dtype=getattr(torch, spec.dtype))
    lengths = torch.tensor([7, 2, 5], dtype=torch.int32)
    dynamic = torch.export.Dim.DYNAMIC
    model = traced_graph(
        _BuiltIn(module).eval(),
        (x, lengths),
        input_names=[spec.name for spec in manifest.inputs],
        output_names=[spec.name for spec in manifest.outputs],
        dynamic_shapes=({0: dynamic, 1: dynamic}, {0: dynamic}),
    )
    # The recurrent module is never called in this trace, so the tracer has not noted its name.
    name = next(name for name, part in module.named_modules() if isinstance(part, nn.RNNBase))
    for layer in layers_in(model):
        layer.node.name = f"/{name}/{layer.node.name}"
    return finished(model, manifest)


def traced_graph(module: nn.Module, example: tuple[Tensor, ...], **options: Any) -> ir.Model:
    """Returns the module's graph, with all work on its weights folded into initializers."""
    try:
        with _TRACING, quiet(), _without_repeated_work():
            options |= {"dynamo": True, "verbose": False, "optimize": False}
            program = torch.onnx.export(module, example, opset_version=OPSET, **options)
            assert program is not None
            _keep_integers_unrounded(program.model)
            model: ir.Model = onnxscript.optimizer.optimize(
                program.model, input_size_limit=FOLDED_ELEMENTS, output_size_limit=FOLDED_ELEMENTS
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(_explain(error)) from error
    return model


def finished(model: ir.Model, manifest: Manifest) -> ir.Model:
    """Gives the dynamic axes the manifest's names, drops the tracer's notes, and checks it."""
    ends = (*model.graph.inputs, *model.graph.outputs)
    name_nodes_by_layer(model)
    # The notes hold stack traces, with the paths of the exporting machine.
    ClearMetadataAndDocStringPass()(model)
    model.metadata_props.clear()
    model.doc_string = None
    for graph in model.graphs():
        inner = [value for node in graph for value in node.outputs if not value.is_graph_output()]
        for value in (*graph.inputs, *graph.outputs, *graph.initializers.values(), *inner):
            value.metadata_props.clear()
            value.doc_string = None
        for value in inner:  # Their shapes use the tracer's names, and runtimes infer them again.
            value.shape = value.type = None
    for value, spec in zip(ends, (*manifest.inputs, *manifest.outputs), strict=True):
        declared, shape = dict(enumerate(value.shape or ())), list(spec.shape)
        for index, axis in enumerate(spec.shape):
            if axis == "batch" and "batch" in manifest.obstacles:
                shape[index] = 1
            elif (
                isinstance(axis, str) and isinstance(size := declared.get(index), int) and size > 0
            ):
                shape[index] = size  # The tracer froze this axis, which the gate will report.
            elif spec.steps and index == spec.time_axis:
                shape[index] = f"{spec.name}_{axis}"  # It is not as long as the input's.
        value.shape = ir.Shape(shape)
    try:
        onnx.checker.check_model(ir.to_proto(model), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise InputError(f"the model's graph is not valid ONNX: {first_line(error)}") from error
    return model


def _keep_integers_unrounded(model: ir.Model) -> None:
    """Mends `math.ceil(size)`, which the exporter emits although ONNX rounds only floats."""
    for node in model.graph.all_nodes():
        value = node.inputs[0] if node.op_type in ("Ceil", "Floor", "Round") else None
        if value is not None and value.dtype is not None and value.dtype.is_integer():
            node.op_type = "Identity"


def _explain(error: BaseException) -> str:
    """Returns the innermost cause, with the user's line if the exporter knows it."""
    stacks, node = "", None
    while error.__cause__ is not None:
        stacks, error = stacks + str(error), error.__cause__
        for frame, _ in traceback.walk_tb(error.__traceback__):
            node = found if isinstance(found := frame.f_locals.get("node"), torch.fx.Node) else node
    stacks += (node and node.stack_trace) or ""
    lines = re.findall(r'File "((?:(?!/torch/|/rnnx/)[^"])+)", line (\d+)', stacks)
    where = f" (at {':'.join(lines[-1])})" if lines else ""
    if node is not None and isinstance(error, DispatchError):
        if isinstance(result := node.meta.get("val"), Tensor) and result.is_complex():
            return (
                f"ONNX has no complex numbers, which {node.target} gives{where}. Keep their real "
                "and imaginary parts in two real tensors"
            )
        return (
            f"ONNX has no operator for PyTorch's {node.target}{where}. Write that step with other "
            "operators, or export the layers on one side of it with --method, and do it outside"
        )
    return f"PyTorch cannot export the module: {first_line(error)}{where}"


@contextlib.contextmanager
def _without_repeated_work() -> Iterator[None]:
    """Reuses the exporter's table of operators, and pauses the garbage collector.

    The exporter builds that table again for every trace, and each full collection walks all of
    PyTorch's objects.
    """
    with contextlib.ExitStack() as undo:
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()
        registry = copy.copy(_operator_registry())
        registry.functions = {key: list(each) for key, each in registry.functions.items()}
        undo.enter_context(mock.patch.object(ONNXRegistry, "from_torchlib", return_value=registry))
        yield


@functools.cache
def _operator_registry() -> ONNXRegistry:
    return ONNXRegistry.from_torchlib(OPSET)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silences the exporter, which warns of its own internals and of packages we do not use."""
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        yield
