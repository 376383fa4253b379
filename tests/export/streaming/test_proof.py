"""Whole exports of models that stream, against PyTorch's run of the whole sequence."""

import itertools
import runpy

import numpy as np
import onnx
import pytest
import torch

import rnnx
from rnnx.export import export_model
from rnnx.export.streaming import states
from rnnx.export.streaming.histories import HistoryPass
from rnnx.models import Rnn
from rnnx.runtime.bundle.reader import GRAPH, STREAM_GRAPHS, read_bundle
from rnnx.runtime.engines.trt.builder import why_not_buildable

from support import c_api
from support.comparing import results
from support.shared_data import shared
from support.time_models import made

pytestmark = pytest.mark.slow


def exported(name, folder, **options):
    module, example = made(name)
    limits = {"max_length": 48, "max_batch": 4}
    return export_model(module, folder / "m.rnnx", example=example, **limits, **options)


def assert_pushes_match(path, name, atol):
    """Pushes two streams together, in chunks of different lengths. Own states start as zeros."""
    (module, example), model, manifest = (
        made(name),
        rnnx.load(path, "ort"),
        read_bundle(path).manifest,
    )
    frame, sizes = manifest.stream.frame, [(1, 4), (5, 1), (2, 3)]
    x, *others = example(2, 8 * frame)
    others = [torch.zeros_like(v) if v.is_floating_point() else v * 0 + len(x[0]) for v in others]
    ends, streams = frame * np.cumsum([(0, 0), *sizes], axis=0), [model.stream(), model.stream()]
    pushed = [
        model.push(streams, [x[row, starts[row] : stops[row]].numpy() for row in range(2)])
        for starts, stops in itertools.pairwise(ends)
    ]
    spec, wanted = manifest.outputs[0], results(module, (x, *others))[0]
    for row in range(2):
        pieces = [outputs[row][spec.name] for outputs in pushed]
        got = np.concatenate(pieces) if spec.role == "step" else pieces[-1]
        np.testing.assert_allclose(got, wanted[row], atol=atol)


@pytest.mark.parametrize(
    ("name", "precision", "atol"),
    [
        ("speaker", "int8", 2e-2),
        ("projection", "fp32", 2e-5),
        ("loop", "fp32", 2e-5),
        ("frames", "fp16", 5e-3),
        ("masked mean", "fp32", 2e-5),
        ("pre-emphasis", "fp32", 2e-5),
        ("forgets history", "fp32", 2e-5),
    ],
)
def test_a_one_way_model_streams_unchanged(name, precision, atol, tmp_path):
    bundle = read_bundle(path := exported(name, tmp_path, precision=precision))
    assert_pushes_match(path, name, atol)
    stream = bundle.manifest.stream
    assert stream.ignores_padding or stream.kernels["lengths"]
    weights = {weight.name for weight in onnx.load(path / GRAPH).graph.initializer}
    for file in bundle.files.keys() & STREAM_GRAPHS.values():
        assert not weights & {weight.name for weight in onnx.load(path / file).graph.initializer}
    if precision != "int8":
        assert why_not_buildable(bundle.for_streams()) is None


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("swapped", {"a": "output_2", "b": "output_1"}),
        ("cached", {"a": "output_2", "b": "output_1"}),
    ],
)
def test_a_model_that_passes_its_states_needs_no_other_graph(name, pairs, tmp_path):
    bundle = read_bundle(path := exported(name, tmp_path))
    assert bundle.manifest.stream.states == pairs
    assert not bundle.files.keys() & STREAM_GRAPHS.values()
    assert_pushes_match(path, name, 2e-5)


def test_a_stated_pairing_that_gives_another_answer_is_an_error(tmp_path):
    with pytest.raises(rnnx.InputError, match="with the state a=output_1, b=output_2, since its"):
        exported("swapped", tmp_path, state={"a": "output_1", "b": "output_2"})
    assert not list(tmp_path.iterdir())


def test_a_model_with_no_time_axis_takes_one_step_a_push(tmp_path):
    case = runpy.run_path(shared("one_step_policy.py", "cases"))
    module = case["make"]()
    path = export_model(module, tmp_path / "m.rnnx", example=case["example"](3, 1), max_batch=4)
    stream, (h, c) = rnnx.load(path).stream(), torch.zeros(2, 1, 1, 6)
    for seen in torch.randn(5, 1, 5, generator=torch.Generator().manual_seed(0)):
        with torch.no_grad():
            action, h, c = module(seen, h, c, torch.zeros(1))
        got = stream.push(seen=seen[0].numpy(), fresh=np.float32(0))
        np.testing.assert_allclose(next(iter(got.values())), action[0], atol=2e-5)


def test_a_built_in_model_names_its_layer(tmp_path):
    path = export_model(Rnn(3, 4, 1, 2, True), tmp_path / "m.rnnx", max_length=8, max_batch=2)
    assert read_bundle(path).manifest.obstacles["stream"] == "the layer `lstm` is bidirectional"


def test_the_gate_stops_a_graph_that_loses_its_state(tmp_path, monkeypatch):
    carry = states.LiftedStates.carry

    def fading(self, *arguments):
        value, keep = carry(self, *arguments)
        return self._op.Mul(value, 0.999), keep

    monkeypatch.setattr(states.LiftedStates, "carry", fading)
    torch.manual_seed(0)
    path = export_model(Rnn(3, 4, 1, 2, False), tmp_path / "m.rnnx", max_length=16, max_batch=2)
    bundle = read_bundle(path)
    assert bundle.manifest.stream is None
    assert "differs from that of the whole run" in bundle.manifest.obstacles["stream"]
    assert not bundle.files.keys() & STREAM_GRAPHS.values()


def test_a_state_outside_any_inputs_range_can_be_restored(tmp_path, prefix):
    (module, example), path = made("recent maximum"), exported("recent maximum", tmp_path)
    model, (x,) = rnnx.load(path), example(1, 5)
    (stream := model.stream()).push(x[0, :1].numpy())
    saved = stream.state
    assert np.isneginf(saved["history.0"]).any()
    got = model.stream(state=saved).push(x[0, 1:].numpy())["output"]
    np.testing.assert_allclose(got, results(module, (x,))[0][0, 1:], atol=2e-5)
    in_c = c_api.Stream(c_api.Handle(c_api.library(prefix), path, "ort"))
    in_c.restore(record := b"".join(array.tobytes() for array in saved.values()))
    assert in_c.save() == record
    with pytest.raises(rnnx.InputError, match="NaN"):
        model.stream(state={name: array * np.nan for name, array in saved.items()})


def test_the_samples_show_a_lost_state_that_noise_does_not(tmp_path, monkeypatch):
    module, _ = made("after a peak")
    x = torch.randn(2, 9, 4, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(HistoryPass, "_pad", lambda *_: None)
    options = {"axes": {"x": "batch,time"}, "max_length": 16, "max_batch": 2}
    path = export_model(module, tmp_path / "m.rnnx", example=(x,), samples=(x + 100,), **options)
    assert "whole run on your samples" in read_bundle(path).manifest.obstacles["stream"]


@pytest.mark.parametrize(("name", "max_batch"), [("plain rnn", 1), ("after a peak", 2)])
def test_a_state_that_runs_on_into_padding_is_never_said_to_ignore_it(name, max_batch, tmp_path):
    options = {"axes": {"x": "batch,time"}, "max_length": 16, "max_batch": max_batch}
    x = torch.randn(2, 9, 4, generator=torch.Generator().manual_seed(0))
    path = export_model(made(name)[0], tmp_path / "m.rnnx", example=(x,), **options)
    manifest = read_bundle(path).manifest
    assert manifest.padding.ignored
    assert not manifest.stream.ignores_padding
