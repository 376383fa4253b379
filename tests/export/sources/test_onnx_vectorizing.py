"""A graph that is rewritten for many rows gives each what the original gives it alone."""

import numpy as np
import onnx_ir as ir
import pytest

from rnnx.export.sources.onnx.folding import folded, with_input_shapes
from rnnx.export.sources.onnx.vectorizing import NotVectorizable, vectorized

from support.onnx_files import GRU_WEIGHTS, graph_of, noise, plain_session

# Each body takes x, of shape [1, time, 5], and n, a number of steps. It gives z, of any shape.
BODIES = {
    "broadcast": "s = ReduceSum<keepdims=0>(x)  t = Mul(x, s)  z = Sub(B, t)",
    "reduce": "s = ReduceMean<axes=[1]>(x)  z = ReduceSum(s, last)",
    "softmax": "s = Softmax<axis=1>(x)  z = LogSoftmax(s)",
    "attention": "t = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, t)  z = MatMul(s, x)",
    "weights first": "t = Transpose(x)  u = Squeeze(t, last)  z = MatMul(M, u)",
    "gemm": "f = Flatten<axis=2>(x)  g = Gemm(f, M, B)  z = Relu(g)",
    "convolution": "t = Transpose<perm=[0,2,1]>(x)  c = Conv<pads=[2,0]>(t, K)  z = Tanh(c)",
    "recurrent": "t = Transpose<perm=[1,0,2]>(x)  m = Cast<to=6>(n)"
    "  z, h = GRU<hidden_size=6>(t, W, R, , m, H)",
    "steps as the node's rows": "y, z = GRU<hidden_size=6>(x, W, R)",
    "shapes": "s = Shape(x)  t = Shape<start=1, end=2>(x)  u = Concat<axis=0>(last, t)"
    "  v = Reshape(x, u)  w = Reshape(v, s)  z = Neg(w)",
    "split and join": "a, b = Split<axis=2>(x, parts)  c = Concat<axis=-1>(b, a)"
    "  z = Concat<axis=1>(c, B3)",
    "slice and pad": "s = Slice(x, zero, one)  t = Slice(s, one, far, last)  z = Pad(t, pads)",
    "expand and tile": "e = Expand(x, wide)  z = Tile(e, wide)",
    "last real step": "i = Sub(n, one)  z = Gather<axis=1>(x, i)",
    "table": "a = ArgMax<axis=2>(x)  b = Gather(M, a)  c = Gather<axis=1>(M, a)"
    "  d = Transpose<perm=[1,2,3,0]>(c)  z = Add(b, d)",
    "top": "z, i = TopK(x, one)",
    "cache update": "s = Gather<axis=1>(x, zero)  u = Neg(s)  v = Squeeze(u, zero)"
    "  z = ScatterND(x, place, v)",
    "resize": "t = Transpose<perm=[0,2,1]>(x)  z = Resize(t, , scales)",
    "normalization": "z = LayerNormalization<axis=2>(x, B)",
}
CONSTANTS = {
    **GRU_WEIGHTS,
    **{"B": (5,), "B3": (1, 1, 5), "M": (5, 5), "K": (4, 5, 3), "H": (1, 1, 6)},
    **{"zero": [0], "one": [1], "last": [-1], "far": [99], "parts": [2, 3], "place": [[0, 0]]},
    **{"pads": [0, 2, 0, 0, 0, 1], "wide": [2, 1, 1, 1], "scales": [1.0, 1.0, 2.0]},
}


def rewritten(body, opset=17):
    signature = "(float[1, time, 5] x, int64[1] n) => (float[] y_)"
    model = graph_of(signature, f"{body}  y_ = Unsqueeze(z, zero)", opset, **CONSTANTS)
    axes, row = {"x": 0, "n": 0, "y_": 0}, {"x": noise(1, 4, 5), "n": np.array([3])}
    many = vectorized(folded(ir.from_proto(model), row), axes, row)
    many = with_input_shapes(many, {"x": [None, None, 5], "n": [None]})
    return plain_session(model), plain_session(ir.to_proto(many))


@pytest.mark.parametrize("name", BODIES)
def test_each_row_gets_its_own_result_at_other_sizes(name):
    original, many = rewritten(BODIES[name])
    for rows, steps in (1, 1), (3, 7), (5, 5):
        x, n = noise(rows, steps, 5), np.arange(rows) % steps + 1
        wanted = [original({"x": x[[row]], "n": n[[row]]})["y_"] for row in range(rows)]
        got = many({"x": x, "n": n})["y_"]
        assert got.shape == np.concatenate(wanted).shape
        np.testing.assert_allclose(got, np.concatenate(wanted), rtol=1e-4, atol=1e-5)


def test_a_reduction_of_all_axes_at_opset_18_keeps_the_rows():
    original, many = rewritten("z = ReduceMax<keepdims=0>(x)", opset=18)
    x = noise(3, 4, 5)
    assert many({"x": x, "n": np.ones(3, int)})["y_"].tolist() == x.max(axis=(1, 2)).tolist()
    assert original({"x": x[:1], "n": np.ones(1, int)})["y_"] == x[0].max()


@pytest.mark.parametrize(
    ("body", "node"),
    [("z = Slice(x, zero, n, one)", "Slice"), ("z = CumSum(x, one)", "CumSum")],
)
def test_a_node_that_cannot_take_several_rows_is_named(body, node):
    with pytest.raises(NotVectorizable, match=f"its {node} node"):
        rewritten(body)
