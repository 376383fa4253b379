"""Turns each convolution that has only a few output positions into one matrix product.

ONNX Runtime multiplies a convolution's weights by one row of the batch at a time. A model that
takes one frame a call has a handful of positions in a row, so a batch of its streams would gain
almost nothing. One product over every row's windows reads the weights once, and packs them at load.
"""

import math

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from rnnx.export.graph.emitter import Emitter
from rnnx.export.graph.kernel_layouts import is_constant

# With more positions than this, a row fills ONNX Runtime's own vectors.
_MOST_POSITIONS = 8
# With fewer weights than this, the added nodes cost a single row more than the product saves.
_FEWEST_WEIGHTS = 4096


def multiply_short_convolutions(model: ir.Model) -> int:
    """Replaces the 1-D `Conv` nodes of a fixed, short length, and returns how many there were.

    The model must be at opset 11 or later. It then computes what it did before, up to rounding.
    Loops and branches are left alone, since ONNX Runtime would rearrange the weights at every run.
    """
    if not any(map(_is_convolution, model.graph)):
        return 0
    inferred = ShapeInferencePass(strict_mode=False)(model.clone()).model
    twins = list(zip(model.graph, inferred.graph, strict=True))
    return sum(_replace(node, twin) for node, twin in twins if _is_convolution(node))


def _is_convolution(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == ("", "Conv")


def _replace(node: ir.Node, twin: ir.Node) -> bool:
    """`twin` is the same node with inferred shapes."""
    x, weight, bias = [*node.inputs, None][:3]
    assert weight is not None
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    x_shape, weight_shape = (list((value and value.shape) or ()) for value in twin.inputs[:2])
    sizes = [size for size in x_shape[2:] + weight_shape if isinstance(size, int)]
    if (
        (len(x_shape), len(sizes)) != (3, 4)
        or math.prod(sizes[1:]) < _FEWEST_WEIGHTS
        or twin.outputs[0].dtype != ir.DataType.FLOAT
        or not is_constant(weight)
        or attributes.get("group", 1) != 1
        or attributes.get("auto_pad", "NOTSET") != "NOTSET"
        or list(attributes.get("dilations", [1])) != [1]
    ):
        return False
    length, outputs, channels, taps = sizes
    (stride,), (before, after) = attributes.get("strides", [1]), attributes.get("pads", [0, 0])
    positions = (before + length + after - taps) // stride + 1
    if not 1 <= positions <= _MOST_POSITIONS or before >= taps:
        return False

    op = Emitter.replacing(node, "product", ir.DataType.FLOAT)
    if positions == 1:  # The taps that fall on the padding are left out.
        end = min(taps, before + length)
        weight, taps, before = op.slice(weight, 2, before, end), end - before, 0
    span = (positions - 1) * stride + taps
    steps = op.Transpose(x, perm=[0, 2, 1])
    if before or span != length:  # A negative pad drops the steps that no window reaches.
        steps = op.Pad(steps, [0, before, 0, 0, span - before - length, 0])
    if positions > 1:
        block = math.gcd(stride, taps)  # Neighbouring steps that every window takes together.
        starts = np.arange(positions)[:, None] * stride // block
        blocks = op.Reshape(steps, [0, span // block, block * channels])
        steps = op.Gather(blocks, (starts + np.arange(taps // block)).tolist(), axis=1)
    windows = op.Reshape(steps, [-1, taps * channels])
    matrix = op.Reshape(op.Transpose(weight, perm=[2, 1, 0]), [taps * channels, outputs])
    product = op.Reshape(op.Gemm(windows, matrix, bias), [-1, positions, outputs])
    op.replace(node, [op.Transpose(product, perm=[0, 2, 1])])
    return True
