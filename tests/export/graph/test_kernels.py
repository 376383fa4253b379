"""The pass that puts our operator in a graph, against ONNX Runtime's own recurrent nodes."""

import itertools

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir
import pytest
from onnx import numpy_helper

from rnnx.export.graph import kernel_layouts
from rnnx.export.graph.kernels import DOMAIN
from rnnx.export.graph.variants import PLAIN, Variants
from rnnx.runtime.bundle.lowered_graph import with_weights
from rnnx.runtime.engines.ort import Graph

from support.recurrent_nodes import OPTIONS, node_feed, node_model

DIRECTIONS = ("forward", "reverse", "bidirectional")
LEFT = {
    "LSTM with peepholes": "has peepholes",
    "LSTM with coupled gates": "has input_forget=1",
    "LSTM with a clip": "clips its gates",
    "LSTM with other activations": "has the activations HardSigmoid, ScaledTanh, Softsign",
    "LSTM of an odd width": "has peepholes",
    "GRU with a clip and no bias": "clips its gates",
}


def swapped(model, precision="fp32", arithmetic="fp32"):
    """Returns the kernel graph, its stored form, and its bytes as an engine would be given them."""
    variants = Variants(ir.from_proto(model), precision)
    graph = variants.kernel_graph(variants.rewritable)
    file = graph.file(arithmetic)
    return graph, onnx.load_from_string(file), with_weights(file, variants.runnable[PLAIN])


def assert_same(model, data, feed, atol=2e-6, threads=1):
    expected = Graph(model.SerializeToString(), 1).run(feed)
    for got, wanted in zip(Graph(data, threads, kernels=True).run(feed), expected, strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, rtol=0, atol=atol)


def parsed(text, opset=18, **shapes):
    """Parses a graph, and gives it random initializers of these shapes."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]>\n{text}')
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        weight = rng.uniform(-0.5, 0.5, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    return model


def noise(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def operators(stored):
    return [node.op_type for node in stored.graph.node if node.op_type != "Constant"]


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", [name for name in OPTIONS if name not in LEFT])
def test_the_operator_gives_what_the_node_gives(name, direction):
    for lengths, states in itertools.product((True, False), repeat=2):
        model = node_model(direction=direction, lengths=lengths, states=states, **OPTIONS[name])
        graph, stored, data = swapped(model)
        assert (len(graph.layers), graph.obstacles) == (1, [])
        assert operators(stored) == ["Recurrence"]
        assert not stored.graph.initializer
        assert_same(model, data, node_feed(model, [3, 0, 7, 1], padding=np.nan))


@pytest.mark.parametrize("name", LEFT)
def test_a_node_that_the_kernels_cannot_compute_is_left_with_the_reason(name):
    model = node_model(**OPTIONS[name])
    graph, stored, data = swapped(model)
    assert not graph.layers
    assert LEFT[name] in graph.obstacles[0]
    assert DOMAIN not in {node.domain for node in stored.graph.node}
    assert_same(model, data, node_feed(model, [3, 2]))


@pytest.mark.parametrize("kept", [[0], [1], [2], [0, 2]])
def test_any_output_may_be_unused(kept):
    model = node_model("LSTM", "bidirectional", opset=9)
    outputs = [model.graph.output[index] for index in kept]
    del model.graph.output[:]
    model.graph.output.extend(outputs)
    assert_same(model, swapped(model)[2], node_feed(model, [3, 5]))


@pytest.mark.parametrize(
    ("precision", "arithmetic", "least", "most"),
    [
        ("fp16", "fp32", 1e-5, 1e-3),
        ("fp16", "int16", 1e-5, 2e-3),
        ("int8", "equalized", 1e-3, 5e-2),
    ],
)
def test_a_lower_precision_is_near_and_stores_no_weight_again(precision, arithmetic, least, most):
    model = node_model("LSTM", "bidirectional")
    _, stored, data = swapped(model, precision, arithmetic)
    assert not stored.graph.initializer
    assert_same(model, data, feed := node_feed(model, [3, 9, 6]), most)
    with pytest.raises(AssertionError):
        assert_same(model, data, feed, least)


def test_a_plain_rnn_whose_directions_differ_is_left():
    model = node_model("RNN", "bidirectional", activations=["Tanh", "Relu"])
    assert swapped(model)[0].obstacles[0].endswith("has the activations Tanh, Relu")


@pytest.mark.parametrize("name", ["RNN", "RNN with Relu"])
def test_a_wide_plain_rnn_gives_a_lone_row_the_bits_that_it_has_in_a_batch(name):
    model = node_model(units=70, **OPTIONS[name])
    data, feed = swapped(model)[2], node_feed(model, [5, 2, 4])
    assert_same(model, data, feed, 1e-4)
    first = {name: each[:1] if name == "lengths" else each[:, :1] for name, each in feed.items()}
    graph = Graph(data, 1, kernels=True)
    np.testing.assert_array_equal(graph.run(first)[0], graph.run(feed)[0][:, :, :1])


@pytest.mark.parametrize(("arithmetic", "atol"), [("int16", 0.02), ("equalized", 0.1)])
@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN", "RNN with Relu"])
def test_integers_do_not_round_away_a_state_beside_large_ones_that_cancel(name, arithmetic, atol):
    model = node_model(**OPTIONS[name])
    weights = numpy_helper.to_array(model.graph.initializer[1]).copy()
    weights[..., 1] = -weights[..., 0]
    model.graph.initializer[1].CopyFrom(numpy_helper.from_array(weights, "R"))
    feed = node_feed(model, [1, 1, 1])
    feed["h"][..., :2] = 5000
    expected = Graph(model.SerializeToString(), 1).run(feed)[1]
    got = Graph(swapped(model, "int8", arithmetic)[2], 1, kernels=True).run(feed)[1]
    np.testing.assert_allclose(got[..., 2:], expected[..., 2:], rtol=0, atol=atol)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_threads_share_the_rows_and_the_directions(direction):
    model = node_model("LSTM", direction, units=64)
    feed = node_feed(model, [90, 0, 17, 60, 90, 1, 33])
    data = swapped(model)[2]
    assert_same(model, data, feed, 1e-4, threads=5)
    one, many = (Graph(data, threads, kernels=True).run(feed) for threads in (1, 5))
    assert all(map(np.array_equal, one, many))


def test_an_embedding_and_the_transposes_around_a_node_are_absorbed():
    model = parsed(
        """g (int32[batch, time] ids) => (float[batch, time, 6] out) <int64[3] flat = {0, 0, -1}> {
          rows = Gather(table, ids)
          x = Transpose<perm = [1, 0, 2]>(rows)
          y = LSTM<hidden_size = 3, direction = "bidirectional">(x, W, R)
          sides = Transpose<perm = [0, 2, 1, 3]>(y)
          joined = Reshape(sides, flat)
          out = Transpose<perm = [1, 0, 2]>(joined)
        }""",
        table=(9, 4),
        W=(2, 12, 4),
        R=(2, 12, 3),
    )
    graph, stored, data = swapped(model)
    assert operators(stored) == ["Cast", "Recurrence"]
    assert graph.layers[0].endswith("bidirectional LSTM of 3 units, with its embedding")
    assert_same(model, data, {"ids": np.int32([[0, 8, -1, 3, -9], [2, 2, 5, 7, 1]])})


def test_tables_are_folded_only_while_they_fit_one_budget(monkeypatch):
    model = parsed(
        """g (int64[time, batch] ids) => (float[time, 1, batch, 3] y, float[time, 1, batch, 3] z) {
          x = Gather(table, ids)
          y = GRU<hidden_size = 3>(x, W, R)
          z = GRU<hidden_size = 3, direction = "reverse">(x, W, R)
        }""",
        table=(10, 4),
        W=(1, 9, 4),
        R=(1, 9, 3),
    )
    monkeypatch.setattr(kernel_layouts, "_MOST_TABLE_BYTES", 4 * 10 * 9 + 1)
    graph, _, data = swapped(model)
    assert ["embedding" in layer for layer in graph.layers] == [True, False]
    assert_same(model, data, {"ids": np.int64([[0, 9], [3, 3], [5, 1]])})


def test_a_reshape_that_mixes_rows_with_steps_is_kept():
    model = parsed(
        """g (float[batch, time, 4] x) => (float[time, batch, 3] out) <int64[1] any = {-1}> {
          batch = Shape<end = 1>(x)
          time = Shape<start = 1, end = 2>(x)
          by_time = Concat<axis = 0>(time, batch, any)
          by_batch = Concat<axis = 0>(batch, time, any)
          mixed = Reshape(x, by_time)
          y = GRU<hidden_size = 3>(mixed, W, R)
          again = Reshape(y, by_batch)
          out = Transpose<perm = [1, 0, 2]>(again)
        }""",
        W=(1, 9, 4),
        R=(1, 9, 3),
    )
    _, stored, data = swapped(model)
    assert operators(stored).count("Reshape") == 2
    assert_same(model, data, {"x": noise(2, 5, 4)})


BODIES = {
    "Scan": """last, out = Scan<num_scan_inputs = 1, body = b (h, step) => (next, copy) {
                 one = Unsqueeze(step, first)
                 y, next = GRU<hidden_size = 3>(one, W, R, "", "", h)
                 copy = Identity(next)
               }>(h0, x)""",
    "Loop": """three = Constant<value_int = 3>()
               last, out = Loop<body = b (int64 i, bool go, h) => (bool on, next, copy) {
                 on = Identity(go)
                 y, next = GRU<hidden_size = 3>(x, W, R, "", "", h)
                 copy = Identity(next)
               }>(three, "", h0)""",
    "If": """total = ReduceSum<keepdims = 0>(x)
             zero = Constant<value_float = 0.0>()
             positive = Greater(total, zero)
             out = If<then_branch = a () => (y) {
                 negated = Neg(W)
                 y = GRU<hidden_size = 3>(x, negated, R)
               }, else_branch = b () => (z) { z = GRU<hidden_size = 3>(x, W, R) }>(positive)""",
}


@pytest.mark.parametrize("kind", BODIES)
@pytest.mark.parametrize(("precision", "atol"), [("fp32", 2e-6), ("fp16", 1e-3)])
def test_nodes_inside_loops_and_branches_are_replaced(kind, precision, atol):
    model = parsed(
        f"""g (float[time, batch, 4] x, float[1, batch, 3] h0) => (float[?, 1, batch, 3] out)
            <int64[1] first = {{0}}> {{ {BODIES[kind]} }}""",
        W=(1, 9, 4),
        R=(1, 9, 3),
    )
    graph, _, data = swapped(model, precision)
    assert (len(graph.layers), graph.obstacles) == (2 if kind == "If" else 1, [])
    for sign in (1, -1):
        assert_same(model, data, {"x": sign * noise(5, 2, 4), "h0": noise(1, 2, 3)}, atol)


def test_weights_may_be_computed_from_constants_but_not_from_inputs():
    model = parsed(
        """g (float[time, batch, 4] x) => (float[time, 1, batch, 3] y, float[time, 1, batch, 3] z) {
          W = Concat<axis = 1>(part, part, part)
          y = GRU<hidden_size = 3>(x, W, R)
          mean = ReduceMean<keepdims = 0>(x)
          scaled = Mul(W, mean)
          z = GRU<hidden_size = 3>(x, scaled, R)
        }""",
        part=(1, 3, 4),
        R=(1, 9, 3),
    )
    graph, _, data = swapped(model)
    assert len(graph.layers) == 1
    assert graph.obstacles == ["the GRU node `z` has weights that depend on the model's inputs"]
    assert_same(model, data, {"x": noise(5, 2, 4)})


def test_a_node_in_half_precision_is_replaced_between_casts():
    model = parsed(
        """g (float[time, batch, 4] x) => (float[time, 1, batch, 3] out) {
          x16 = Cast<to = 10>(x)
          W16 = Cast<to = 10>(W)
          R16 = Cast<to = 10>(R)
          y = GRU<hidden_size = 3>(x16, W16, R16)
          out = Cast<to = 1>(y)
        }""",
        W=(1, 9, 4),
        R=(1, 9, 3),
    )
    graph, _, data = swapped(model)
    assert len(graph.layers) == 1
    assert_same(model, data, {"x": noise(5, 2, 4)}, 1e-3)
