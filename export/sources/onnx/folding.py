"""Simplifies a file's graph, so that its recurrent nodes stand at the top with constant weights.

Files hold branches on a sample rate or a rank, and often reorder their gates on every call. Once
the scalars and the sizes that never vary are known, all of that can be worked out beforehand.
"""

import logging
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir
import onnxscript.optimizer
from onnx_ir.passes import common

from rnnx.export.graph.build import FOLDED_ELEMENTS, quiet
from rnnx.export.graph.emitter import Emitter
from rnnx.export.parity.probes import Feed
from rnnx.export.sources.onnx.reading import forget_shapes
from rnnx.export.sources.onnx.session import RECURRENT_OR_QUANTIZED, Session
from rnnx.runtime.errors import first_line

_log = logging.getLogger("rnnx")

OPSET = 13  # From this opset on, `Squeeze` and `Unsqueeze` take their axes as an input.
_MOST_ROUNDS = 8  # Each round may remove a branch, which reveals more shapes.
_MOST_FILLED = 64
# The outputs of these operators hold only elements of their first input.
_REARRANGING = {
    *("Cast", "Expand", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze"),
}

Shapes = Mapping[str, Sequence[int | str | None]]


def with_input_shapes(model: ir.Model, shapes: Shapes) -> ir.Model:
    model = model.clone()
    forget_shapes(model)
    for value in model.graph.inputs:
        value.shape = ir.Shape(shapes[str(value.name)])
    return model


def folded(model: ir.Model, feed: Feed) -> ir.Model:
    """Returns a copy with all that its constants and input shapes decide worked out.

    The copy has the shapes that were inferred on the way. If it does not run on `feed`, which the
    model accepts, the result is a plain copy.
    """
    result, limit = model.clone(), FOLDED_ELEMENTS
    try:
        with quiet():
            if result.opset_imports.get("", OPSET) < OPSET:
                proto = onnx.version_converter.convert_version(ir.to_proto(result), OPSET)
                result = ir.from_proto(proto)
            for _ in range(_MOST_ROUNDS):
                _drop_zero_states(result)
                common.RemoveUnusedNodesPass()(result)
                if not onnxscript.optimizer.fold_constants(
                    result,
                    onnx_shape_inference=True,
                    input_size_limit=limit,
                    output_size_limit=limit,
                    should_fold=_is_small_fill,
                ).modified:
                    break
            common.NameFixPass()(result)
        Session(result).run(feed)
    except Exception as error:  # These libraries reject some graphs that ONNX Runtime runs.
        _log.info("the graph stays as it is, since it cannot be simplified: %s", first_line(error))
        return model.clone()
    return result


def name_squeezed_axes(model: ir.Model, feed: Feed) -> None:
    """Limits each `Squeeze` of all axes to those that it removes for these inputs.

    It would otherwise also remove the batch axis of one row, or the time axis of one step.
    """
    nodes = [node for node in model.graph if node.op_type == "Squeeze" and not any(node.inputs[1:])]
    if not nodes or model.opset_imports[""] < OPSET:
        return
    values = Session(model, [node.inputs[0] for node in nodes]).values(feed)
    shapes = [values[str(value.name)].shape for node in nodes if (value := node.inputs[0])]
    for node, shape in zip(nodes, shapes, strict=True):
        op, data = Emitter.replacing(node, "named", ir.DataType.FLOAT), node.inputs[0]
        axes = [axis for axis, size in enumerate(shape) if size == 1]
        op.replace(node, [op.Squeeze(data, axes) if axes else op.Identity(data)])


def _is_small_fill(node: ir.Node) -> bool | None:
    """The optimizer leaves every `ConstantOfShape`, but PyTorch builds a `Pad`'s sizes from one."""
    shape = (
        node.inputs[0].const_value if node.op_type == "ConstantOfShape" and node.inputs[0] else None
    )
    return True if shape is not None and shape.numpy().prod() <= _MOST_FILLED else None


def _drop_zero_states(model: ir.Model) -> None:
    """Leaves out initial states of zeros, which are the default, and often freeze the batch."""
    for node in model.graph.all_nodes():
        for index, state in enumerate(node.inputs[5:7], 5):
            if node.op_type in RECURRENT_OR_QUANTIZED and state and _is_zeros(state):
                node.replace_input_with(index, None)


def _is_zeros(value: ir.Value | None) -> bool:
    if value and (constant := ir.convenience.get_const_tensor(value)) is not None:
        return not constant.numpy().any()
    if value is None or (node := value.producer()) is None:
        return False
    if node.op_type == "ConstantOfShape":
        return "value" not in node.attributes or not node.attributes["value"].value.numpy().any()
    if node.op_type == "Concat":
        return all(map(_is_zeros, node.inputs))
    return node.op_type in _REARRANGING and _is_zeros(node.inputs[0])
