"""Rewrites the forms that decoders use and TensorRT's parser refuses. Shapes must be known."""

import numpy as np
import onnx_ir as ir

from rnnx.export.graph.emitter import Emitter

_BYTE, _WIDER = ir.DataType.UINT8, ir.DataType.INT32


def suit_tensorrt(graph: ir.Graph) -> None:
    for node in [each for each in graph if each.op_type in ("ArgMax", "ArgMin")]:
        _give_two_axes(node)
    if not any("QuantizeLinear" in node.op_type for node in graph):
        _widen_bytes(graph)


def _give_two_axes(node: ir.Node) -> None:
    """TensorRT finds no index in a vector, which is what a loop over the rows leaves."""
    if (vector := node.inputs[0]) is not None and len(vector.shape or ()) == 1:
        op = Emitter.replacing(node, "matrix", ir.DataType.FLOAT)
        attributes = {name: each.value for name, each in node.attributes.items()} | {"axis": 1}
        (found,) = op.node(node.op_type, [op.Unsqueeze(vector, [0])], attributes)
        op.replace(node, [op.Squeeze(found, [0])])


def _widen_bytes(graph: ir.Graph) -> None:
    """TensorRT computes nothing in uint8, which older code uses for masks."""

    def widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return ir.tensor(tensor.numpy().astype(np.int32), name=tensor.name)

    for node in graph:
        if node.op_type == "Cast" and node.attributes.get_int("to") == _BYTE:
            node.attributes["to"] = ir.AttrInt64("to", _WIDER)
        if (held := node.attributes.get_tensor("value")) is not None and held.dtype == _BYTE:
            node.attributes["value"] = ir.AttrTensor("value", widened(held))
    for value in (*graph.initializers.values(), *(v for node in graph for v in node.outputs)):
        if value.const_value is not None and value.const_value.dtype == _BYTE:
            value.const_value = widened(value.const_value)
        if value.dtype == _BYTE:
            value.type = ir.TensorType(_WIDER)
