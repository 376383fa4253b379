"""The analysis that finds each value's axes, and the nodes that mix steps, by running a graph."""

import onnx
import onnx_ir as ir
import pytest

from rnnx.export.graph.axes import GraphAxes, Steps
from rnnx.export.graph.layer_names import layer_of, place_of
from rnnx.export.graph.recording import Obstacle
from rnnx.export.parity.probes import draw_noise

from support.time_models import traced


def analysed(body):
    """Analyses a graph from `x`, which is `[batch, time, 4]`, to `y`."""
    header = '<ir_version: 8, opset_import: ["": 18]> g (float[batch, time, 4] x) => (float[] y)'
    constants = "<int64[1] one = {1}, int64[1] two = {2}, int64[1] far = {999}, int64 last = {-1},"
    constants += "int64 axis = {1}, int64[1] ten = {-10}, int64[2] flat = {-1, 4}>"
    model = ir.from_proto(onnx.parser.parse_model(f"{header} {constants} {{ {body} }}"))
    return model, GraphAxes(model, traced("last step")[1], draw_noise)


@pytest.mark.parametrize(
    ("body", "ahead", "back"),
    [
        ("y = Softmax <axis = 2> (x)", False, False),
        ("y = Softmax <axis = 1> (x)", True, True),
        ("y = ReduceMax (x, two)", False, False),
        ("y = ReduceMax (x, one)", True, True),
        ("y = CumSum (x, axis)", False, True),
        ("y = CumSum <reverse = 1> (x, axis)", True, False),
        ("y = Gather <axis = 1> (x, last)", True, False),
        ("y = Gather <axis = 1> (x, axis)", False, True),
        ("f = Reshape (x, flat) y = Tanh (f)", False, False),
        ("t = Transpose <perm = [1, 0, 2]> (x) y = Reshape (t, flat)", False, False),
        # Only at an odd length does this window reach past the end.
        (
            "t = Transpose <perm = [0, 2, 1]> (x) "
            "y = MaxPool <kernel_shape = [3], strides = [2], pads = [1, 1]> (t)",
            True,
            True,
        ),
    ],
)
def test_a_node_mixes_steps_by_what_it_does_and_not_by_its_operator(body, ahead, back):
    model, axes = analysed(body)
    *others, node = model.graph
    assert (axes.reads_ahead(node), axes.reads_back(node)) == (ahead, back)
    assert not any(axes.reads_ahead(other) or axes.reads_back(other) for other in others)


def test_axes_are_followed_through_a_transpose_and_a_stride():
    model, axes = analysed("t = Transpose <perm = [2, 1, 0]> (x) y = Slice (t, one, far, one, two)")
    (y,) = model.graph.outputs
    assert (axes[y].batch, axes[y].time, axes.frame) == (2, {1: Steps(1, 0, 2, 0)}, 2)


def test_a_length_that_stops_growing_is_an_obstacle():
    with pytest.raises(
        Obstacle, match="the Slice node `y` gives a number of steps that follows no"
    ):
        analysed("y = Slice (x, ten, far, one)")


def test_a_node_is_named_by_the_users_layer():
    nodes = {node.op_type: node for node in traced("crnn")[0].graph}
    assert layer_of(nodes["MaxPool"]) == "the layer `front.2`"
    assert place_of(nodes["LogSoftmax"]) == "the LogSoftmax after the layer `encoder`"
