"""The pass that turns short convolutions into matrix products, against PyTorch's convolution."""

import numpy as np
import onnx.parser
import onnx_ir as ir
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rnnx.export.graph.short_convolutions import multiply_short_convolutions
from rnnx.runtime.engines.ort import Graph

RNG = np.random.default_rng(0)


def convolution(length, weights, attributes=""):
    text = f"""<ir_version: 8, opset_import: ["" : 17]>
        g (float[batch, 64, {length}] x) => (float[batch, ?, ?] y)
        {{ y = Conv{attributes}(x, {", ".join(weights)}) }}"""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    return ir.from_proto(model)


def small(most):
    return st.integers(1, most)


@settings(max_examples=60)
@given(small(9), small(6), small(4), small(4), small(4), st.booleans())
def test_any_short_convolution_gives_the_same_values(length, taps, stride, before, after, bias):
    before, after = min(before, taps) - 1, after - 1
    assume(0 <= (before + length + after - taps) // stride < 8)
    weights = {"w": RNG.standard_normal((65, 64, taps), np.float32)}
    weights |= {"b": RNG.standard_normal(65, np.float32)} if bias else {}
    model = convolution(length, weights, f"<strides = [{stride}], pads = [{before}, {after}]>")
    assert multiply_short_convolutions(model) == 1
    assert "Conv" not in {node.op_type for node in model.graph}
    x = RNG.standard_normal((3, 64, length), np.float32)
    (got,) = Graph(ir.to_proto(model).SerializeToString(), 1).run({"x": x})
    padded = torch.nn.functional.pad(torch.tensor(x), (before, after))
    expected = torch.conv1d(padded, *map(torch.tensor, weights.values()), stride=stride)
    np.testing.assert_allclose(got, expected.numpy(), atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("length", "shape", "attributes"),
    [
        ("time", (64, 64, 3), ""),
        (11, (64, 64, 3), ""),
        (5, (2, 64, 3), ""),
        (5, (64, 32, 3), "<group = 2>"),
        (5, (64, 64, 3), "<dilations = [2]>"),
        (5, (64, 64, 3), '<auto_pad = "SAME_UPPER">'),
        ("3, 3", (64, 64, 3, 3), ""),
        ("3, time", (64, 64, 3, 3), ""),
    ],
)
def test_other_convolutions_are_left(length, shape, attributes):
    model = convolution(length, {"w": np.ones(shape, np.float32)}, attributes)
    assert multiply_short_convolutions(model) == 0
    assert [node.op_type for node in model.graph] == ["Conv"]
