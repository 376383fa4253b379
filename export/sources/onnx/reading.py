"""Reads an ONNX file, and respells what ONNX Runtime or a bundle cannot take as it is written."""

import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from rnnx.export.graph.build import quiet
from rnnx.export.graph.emitter import OLDEST_OPSET, Emitter
from rnnx.export.graph.layer import layers_in
from rnnx.runtime.errors import InputError, first_line
from rnnx.runtime.inputs.ragged import Array

_log = logging.getLogger("rnnx")

_MAX_BYTES = 2_000_000_000
_Type = ir.DataType
# For each type that an input or output may have, the type that stands for it in a bundle.
_BUNDLE_TYPES = {
    _Type.BOOL: _Type.BOOL,
    **dict.fromkeys([_Type.FLOAT, _Type.FLOAT16, _Type.DOUBLE], _Type.FLOAT),
    **dict.fromkeys([_Type.INT32, _Type.INT8, _Type.UINT8, _Type.INT16, _Type.UINT16], _Type.INT32),
    **dict.fromkeys([_Type.INT64, _Type.UINT32, _Type.UINT64], _Type.INT64),
}

# Emits the nodes that convert the input or output of this name, and returns their result.
Adapter = Callable[[Emitter, str, ir.Value], ir.Value]


def read_model(path: Path) -> ir.Model:
    """Returns the model with its weights inside, and with no shapes but those of its inputs.

    ONNX Runtime judges whether the graph is valid, since it runs files that ONNX's checker rejects.
    """
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} passes 2 GB, which a bundle's graph cannot; shrink the model")
        proto = onnx.load(path, format="protobuf")
        if not (proto.graph.input and proto.graph.output and proto.opset_import):
            raise ValueError("it lacks inputs, outputs or an opset")
        if proto.graph.sparse_initializer:  # onnx_ir would drop them.
            raise InputError(f"{path} has sparse initializers; store them as dense ones")
        with quiet():
            model = _tidied(ir.from_proto(proto))
        ir.to_proto(model.clone())  # This fails on an undefined value, or a bad name or type.
        return model
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from error
    except Exception as error:  # The parser's and the passes' errors share no narrower base.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(
            f"{path} is not a whole, valid ONNX model ({first_line(cause)}); export it again"
        ) from error


def settle_defaults(model: ir.Model, given: Collection[str]) -> None:
    """Makes each input that has a default value a constant, unless it is among those `given`."""
    graph = model.graph
    for name in given:
        if (value := graph.initializers.pop(name, None)) is not None:
            value.const_value = None
    graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]


def fix_inputs(model: ir.Model, values: Mapping[str, Array]) -> None:
    """Turns these inputs into constants."""
    for value in [each for each in model.graph.inputs if each.name in values]:
        model.graph.inputs.remove(value)
        value.const_value = ir.tensor(values[str(value.name)], name=value.name)
        value.shape = ir.Shape(values[str(value.name)].shape)
        model.graph.register_initializer(value)


def convert_to_bundle_types(model: ir.Model) -> None:
    """Gives the inputs and outputs types that a bundle has, and computes all floats in float32."""
    if any(value.dtype == _Type.DOUBLE for value in model.graph.inputs):
        _compute_in_float32(model, _Type.DOUBLE)
    _compute_in_float32(model, _Type.FLOAT16)

    def narrowed(op: Emitter, name: str, value: ir.Value) -> ir.Value:
        own, value.dtype = declared_type(value), bundle_type(value)
        only_cast = all(node.op_type == "Cast" for node in value.consumers())
        return value if own == value.dtype or only_cast else op.cast(value, own)

    def widened(op: Emitter, name: str, value: ir.Value) -> ir.Value:
        return value if value.dtype == bundle_type(value) else op.cast(value, bundle_type(value))

    adapt(model, "typed", narrowed, widened)


def declared_type(value: ir.Value) -> ir.DataType:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype not in _BUNDLE_TYPES:
        kind = value.type.dtype.name.lower() if isinstance(value.type, ir.TensorType) else None
        raise InputError(
            f"{value.name} is {f'a tensor of type {kind}' if kind else 'not a tensor'}, and a "
            "bundle takes and gives only tensors of numbers or booleans; cut the graph at such a "
            "tensor, with onnx.utils.extract_model"
        )
    return value.type.dtype


def bundle_type(value: ir.Value) -> ir.DataType:
    return _BUNDLE_TYPES[declared_type(value)]


def adapt(model: ir.Model, purpose: str, before: Adapter, after: Adapter) -> None:
    """Adds nodes after each input and before each output. Both keep their names."""
    graph, op = model.graph, Emitter(f"rnnx/{purpose}", _Type.FLOAT)
    for value in graph.inputs:
        uses, adapted = list(value.uses()), before(op, str(value.name), value)
        for node, index in uses:
            node.replace_input_with(index, adapted)
    for index, value in enumerate(graph.outputs):
        if (adapted := after(op, str(value.name), value)) is not value:
            adapted.name, value.name = value.name, adapted.name
            adapted.type = adapted.type or value.type
            graph.outputs[index] = adapted
    graph.extend(op.nodes)
    graph.sort()


def forget_shapes(model: ir.Model) -> None:
    """Drops each computed value's shape, which may hold only for the inputs that a tracer saw."""
    for node in model.graph.all_nodes():
        for value in node.outputs:
            # A Scan needs the shapes of its body's outputs.
            if node.graph is model.graph or not value.is_graph_output():
                value.shape = None


def _tidied(model: ir.Model) -> ir.Model:
    graph = model.graph
    graph.name = graph.name or "graph"
    model.ir_version = max(model.ir_version, 4)  # Before that, initializers had to be inputs too.
    if "ai.onnx" in model.opset_imports:  # This is another spelling of the default domain.
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    graph.sort()
    common.InlinePass()(model)
    common.LiftConstantsToInitializersPass()(model)
    common.RemoveUnusedOpsetsPass()(model)
    model.opset_imports.setdefault("", OLDEST_OPSET)  # The nodes that export adds need it.
    for index, value in enumerate(graph.outputs):
        if value.is_graph_input():  # A bundle's tensors need names of their own.
            graph.append(copy := ir.node("Identity", [value]))
            graph.outputs[index] = echo = copy.outputs[0]
            echo.name, echo.type = f"{value.name}_out", value.type
    for layer in layers_in(model):
        if layer.attributes.pop("layout", 0):
            _make_time_major(layer.node, layer.attributes)
    forget_shapes(model)
    return model


def _make_time_major(node: ir.Node, attributes: dict[str, object]) -> None:
    """Replaces a node of `layout=1`, which ONNX Runtime rejects and TensorRT ignores."""
    op = Emitter.replacing(node, "time_major", _Type.FLOAT)
    inputs = [
        op.Transpose(value, perm=[1, 0, 2]) if value and index in (0, 5, 6) else value
        for index, value in enumerate(node.inputs)
    ]
    steps, *states = op.node(node.op_type, inputs, attributes, len(node.outputs))
    states = [op.Transpose(state, perm=[1, 0, 2]) for state in states]
    op.replace(node, [op.Transpose(steps, perm=[2, 0, 1, 3]), *states])


def _compute_in_float32(model: ir.Model, old: ir.DataType) -> None:
    def converted(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)

    values = [v for graph in model.graphs() for v in (*graph.inputs, *graph.initializers.values())]
    for node in model.graph.all_nodes():
        values += node.outputs
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == old:
                node.attributes[name] = ir.AttrTensor(name, converted(attribute.value))
            elif name in ("to", "dtype") and attribute.value == old:
                node.attributes[name] = ir.AttrInt64(name, _Type.FLOAT)
    if values := [value for value in values if value.dtype == old]:
        _log.warning("the file computes in %s, and the bundle will in float32", old.numpy().name)
    for value in values:
        value.dtype = _Type.FLOAT
        if value.const_value is not None:
            value.const_value = converted(value.const_value)
