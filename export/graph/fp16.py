"""Passes that put a graph's recurrence in half precision.

Only the recurrent layers and the embedding tables that feed them become float16. Inputs, outputs
and every other layer stay float32.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass

from rnnx.export.graph.cells import ACTIVATIONS
from rnnx.export.graph.emitter import Emitter
from rnnx.export.graph.layer import Layer, layers_in, replace_with_forward_passes
from rnnx.runtime.errors import InputError

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_PRODUCTS = ("MatMul", "Gemm")
_ARITHMETIC = (*_PRODUCTS, "Add", "Sub", "Mul", "ReduceSum", *ACTIVATIONS)
_LENGTHS = 4  # The place of `sequence_lens` among a recurrent node's inputs.


def convert_to_fp16(model: ir.Model) -> bool:
    """Puts each recurrent node between casts, with float16 weights. Returns whether any was found.

    A hand-written cell has no such node, so the products with weights inside loops are converted.
    """
    halves: dict[ir.Value, ir.Value] = {}

    def narrowed(op: Emitter, value: ir.Value | None) -> ir.Value | None:
        if value is None or not value.is_initializer():
            return value and op.cast(value, _HALF)
        if value not in halves:
            halves[value] = _half_initializer(value)
        return halves[value]

    def convert(op: Emitter, node: ir.Node, inputs: list[ir.Value | None]) -> None:
        outputs = op.node(node.op_type, inputs, dict(node.attributes), len(node.outputs))
        op.replace(node, [op.cast(value, _FLOAT) for value in outputs])

    layers, products = list(layers_in(model)), list(_weight_products_in_loops(model))
    for lookup in _embedding_lookups([layer.x for layer in layers]):
        op = Emitter.replacing(lookup, "fp16", _FLOAT)
        convert(op, lookup, [narrowed(op, lookup.inputs[0]), lookup.inputs[1]])
    for node in products:
        op = Emitter.replacing(node, "fp16", _FLOAT)
        convert(op, node, [narrowed(op, value) for value in node.inputs])
    for layer in layers_in(model):
        if layer.dtype == _HALF:  # An ONNX file may have such a node already.
            continue
        op = Emitter.replacing(layer.node, "fp16", _FLOAT)
        # Absent states are spelled out, because TensorRT 10's parser would make them in float32.
        inputs = [layer.x, layer.w, layer.r, layer.bias, None, *layer.states_or_zeros(op)]
        inputs += [] if layer.peepholes is None else [layer.peepholes]
        inputs = [narrowed(op, value) for value in inputs]
        inputs[_LENGTHS] = layer.lengths
        convert(op, layer.node, inputs)
    RemoveUnusedNodesPass()(model)
    return bool(layers or products)


def remove_fp16_lengths(model: ir.Model) -> None:
    """Rewrites each float16 node that has `sequence_lens`, which TensorRT cannot parse."""
    for layer in layers_in(model):
        if layer.lengths is None or layer.dtype != _HALF:
            continue
        # A node without lengths cannot give the cell state at a row's own end.
        if layer.uses_output(2) or "activations" in layer.attributes:
            _compute_in_fp32(layer.node)
        else:
            replace_with_forward_passes(layer, _node_for_each_direction)


def round_after_every_operation(model: ir.Model) -> None:
    """Makes ONNX Runtime's CPU provider round each float16 result, as unfused GPU kernels would.

    By itself it computes a whole chain of float16 operators in float32.
    """
    ShapeInferencePass(strict_mode=False)(model)
    for node in list(model.graph.all_nodes()):
        if node.op_type in _ARITHMETIC and node.outputs[0].dtype == _HALF:
            _compute_in_fp32(node)


def half_name(weight: str | None) -> str:
    """Returns the name that a weight has once it is in float16."""
    return f"{weight}/half"


def _compute_in_fp32(node: ir.Node) -> None:
    op = Emitter.replacing(node, "fp32", _HALF)
    inputs = list(node.inputs)
    for index, value in enumerate(inputs):
        if value is None or index == _LENGTHS or value.dtype not in (None, _HALF):
            continue
        # A weight from outside a loop is cast once, before the loop, and not at every step.
        if (producer := value.producer()) is not None and producer.graph is not node.graph:
            outside = op.for_subgraph()
            inputs[index] = outside.cast(value, _FLOAT)
            producer.append(outside.nodes)
        else:
            inputs[index] = op.cast(value, _FLOAT)
    outputs = op.node(node.op_type, inputs, dict(node.attributes), len(node.outputs))
    op.replace(node, [op.cast(value, _HALF) for value in outputs])


def _node_for_each_direction(
    op: Emitter, layer: Layer, inputs: list[ir.Value]
) -> list[list[ir.Value]]:
    attributes, steps = layer.attributes | {"direction": "forward"}, []
    for side, x in enumerate(inputs):
        others = [layer.w, layer.r, layer.bias, None, *layer.node.inputs[_LENGTHS + 1 :]]
        own = [value and op.slice(value, 0, side, side + 1) for value in others]
        steps.append(op.Gather(op.node(layer.node.op_type, [x, *own], attributes)[0], 0, axis=1))
    return [steps]


def _half_initializer(value: ir.Value) -> ir.Value:
    assert value.const_value is not None
    assert value.graph is not None
    with np.errstate(over="ignore"):
        array = value.const_value.numpy().astype(np.float16)
    if not np.isfinite(array).all():
        raise InputError(f"the weight {value.name} holds values too large for fp16; export in fp32")
    name = half_name(value.name)
    half = ir.val(name, _HALF, array.shape, const_value=ir.tensor(array, name=name))
    value.graph.register_initializer(half)
    return half


def _is_float_weight(value: ir.Value | None) -> bool:
    return value is not None and value.is_initializer() and value.dtype == _FLOAT


def _weight_products_in_loops(model: ir.Model) -> Iterator[ir.Node]:
    loops = (node for node in model.graph.all_nodes() if node.op_type in ("Scan", "Loop"))
    for loop in loops:
        for node in loop.attributes["body"].as_graph():
            if node.op_type in _PRODUCTS and any(map(_is_float_weight, node.inputs[:2])):
                yield node


def _embedding_lookups(recurrent_inputs: list[ir.Value]) -> list[ir.Node]:
    """Returns the lookups that feed these values, in tables that are used in no other way."""
    found: dict[ir.Node, None] = {}
    pending: list[ir.Value | None] = list(recurrent_inputs)
    while pending:
        node = value.producer() if (value := pending.pop()) else None
        if node is not None and node not in found:
            found[node] = None
            pending += node.inputs
    # A `Gather` of a vector, or by a constant index, only picks out one of a layer's constants.
    lookups = [
        node
        for node in found
        if node.op_type == "Gather"
        and (ids := node.inputs[1]) is not None
        and ir.convenience.get_const_tensor(ids) is None
    ]
    return [
        node
        for node in lookups
        if (table := node.inputs[0]) is not None
        and _is_float_weight(table)
        and len(table.shape or ()) == 2
        and all(consumer in lookups for consumer in table.consumers())
    ]
