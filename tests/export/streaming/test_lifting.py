"""The pass that lifts a graph's states, against PyTorch's run of the whole sequence."""

import itertools
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
import torch

from rnnx.export.graph.recording import Obstacle
from rnnx.export.parity.probes import draw_noise
from rnnx.export.streaming.lifting import lift_states
from rnnx.runtime.engines.ort import Graph

from support.comparing import assert_close, results
from support.time_models import NEED_RNNX_TRACER, ONE_WAY, TWO_WAY, made, traced


def lifted(name):
    return lift_states(*traced(name), draw_noise, {})


@pytest.mark.parametrize("name", [name for name in ONE_WAY if name not in NEED_RNNX_TRACER])
def test_every_chunk_gives_the_answer_so_far(name):
    (module, example), (model, stream) = made(name), lifted(name)
    graph = Graph(ir.to_proto(model).SerializeToString(), 1)
    names = [value.name for value in model.graph.outputs]
    cuts = np.cumsum([0, 3, 1, 1, 7, 1, 20, 3]) * stream.frame
    x, *takes_lengths = example(3, int(cuts[-1]))
    state = {spec.name: np.zeros((3, *spec.item_shape), np.float32) for spec in stream.lifted}
    for start, end in itertools.pairwise(cuts):
        feed = {"x": x[:, start:end].numpy(), **state}
        feed |= {"lengths": np.full(3, end - start)} if takes_lengths else {}
        outputs = dict(zip(names, graph.run(feed), strict=True))
        state = {given: outputs[following] for given, following in stream.states.items()}
        so_far = x[:, :end], *[torch.full((3,), end) for _ in takes_lengths]
        for got, wanted in zip(outputs.values(), results(module, so_far), strict=False):
            assert_close(got, wanted[:, -got.shape[1] :])
            assert got.ndim == 2 or got.shape[1] * end == wanted.shape[1] * (end - start)


@pytest.mark.parametrize("name", [name for name in TWO_WAY if name not in NEED_RNNX_TRACER])
def test_a_model_that_cannot_stream_says_why(name):
    with pytest.raises(Obstacle, match=TWO_WAY[name][1]):
        lifted(name)


@pytest.mark.parametrize(
    ("name", "frame", "states"),
    [
        ("last step", 1, {"hidden.0": 4}),
        ("frames", 6, {"history.0": 4, "hidden.0": 4}),
        ("sub-bands", 1, {"hidden.0": 4}),
        (
            "learned states",
            1,
            {"hidden.0": 4, "cell.0": 4, "hidden.1": 4, "cell.1": 4, "started": 1},
        ),
    ],
)
def test_a_stream_keeps_only_what_it_needs(name, frame, states):
    stream = lifted(name).stream
    assert stream.frame == frame
    assert [(spec.name, *spec.item_shape) for spec in stream.lifted] == list(states.items())


def test_a_limit_of_one_row_leaves_the_batch_axis_of_the_states_free():
    (module, example), (model, manifest) = made("last step"), traced("last step")
    manifest = replace(manifest, limits=replace(manifest.limits, max_batch=1))
    graph = Graph(
        ir.to_proto(lift_states(model, manifest, draw_noise, {}).model).SerializeToString(), 1
    )
    (x,) = example(2, 5)
    got, _ = graph.run({"x": x.numpy(), "hidden.0": np.zeros((2, 4), np.float32)})
    assert_close(got, results(module, (x,))[0])
