"""Nothing is silently frozen or wrong: a refusal says where, and what to do."""

import inspect
import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensor
from torch.nn.utils import rnn

import rnnx
from rnnx.export import export_model
from rnnx.export.tracing import patch_rnn

from support import user_models
from support.comparing import assert_close, results
from support.shared_data import ROOT
from support.user_models import (
    KINDS,
    LoopedCells,
    LoopedViterbi,
    features,
    features_and_lengths,
    pack,
)

slow = pytest.mark.slow


class Around(nn.Module):
    """Any function of a GRU and the inputs."""

    def __init__(self, function):
        super().__init__()
        self.gru, self.function = nn.GRU(5, 6, batch_first=True), function

    def forward(self, x, lengths=None):
        return self.function(self.gru, *[x] if lengths is None else [x, lengths])


@pytest.fixture
def refusal(tmp_path):
    def export(module, example=None, **options):
        if not isinstance(module, nn.Module):
            two = len(inspect.signature(module).parameters) == 3
            module, example = Around(module), example or (features_and_lengths if two else features)
        torch.manual_seed(0)
        with pytest.raises(rnnx.Error) as raised:
            export_model(module, tmp_path / "m", example=example(3, 7), max_length=200, **options)
        assert not list(tmp_path.iterdir())
        return str(raised.value)

    return export


def place(owner, text):
    lines, first = inspect.getsourcelines(owner)
    number = first + next(index for index, line in enumerate(lines) if text in line)
    return f"{inspect.getsourcefile(owner)}:{number} "


def process_state():
    functions = rnn.pack_padded_sequence, rnn.pad_packed_sequence
    patched = nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward, math.sqrt, torch.from_numpy
    patched += np.array, torch.LongTensor.__class__, torch.SymInt.__rmul__, torch.SymBool.__bool__
    return [f.__code__ for f in functions], patched, dir(FakeTensor), dir(user_models)


def until_it_settles(gru, x):
    state = gru(x)[1]
    while state.abs().max() > 1e3:
        state = state / 2
    return state


def test_a_loop_with_no_bound_is_refused_at_its_line_and_the_process_is_as_it_was(refusal):
    before = process_state(), until_it_settles.__code__, set(globals())
    message = refusal(until_it_settles)
    assert message.startswith(place(until_it_settles, "while"))
    assert "for _ in range(most)" in message
    assert (process_state(), until_it_settles.__code__, set(globals())) == before


@pytest.mark.parametrize("looped", [LoopedCells, LoopedViterbi])
def test_a_rewrite_gives_what_its_loop_does_and_is_the_documented_one(looped):
    scanned, original = KINDS[looped.__base__.__name__].module(), looped()
    original.load_state_dict(scanned.state_dict())
    for time in 1, 2, 19:
        (x,) = features(4, time)
        lengths = [torch.full((4,), time)] * (looped is LoopedViterbi)
        for pair in zip(results(scanned, (x, *lengths)), results(original, (x,)), strict=True):
            assert_close(*pair)
    if looped is LoopedCells:
        manual = (ROOT / "docs/loops.md").read_text()
        assert inspect.cleandoc("\n" + inspect.getsource(scanned.forward)) in manual


def reads_all_steps(gru, x):
    steps = [x[:, 0]]
    for t in range(1, x.size(1)):
        steps.append(torch.stack(steps).mean(0) + x[:, t])
    return gru(torch.stack(steps, 1))[0]


def yields_from_a_loop(gru, x):
    def steps():
        for t in range(x.size(1)):
            yield x[:, t]

    return gru(torch.stack([*steps()], 1))[0]


def sides_differ(gru, x):
    steps = gru(x)[0]
    if steps.max() > 1e3:
        steps = steps[..., :2]
    return steps


@slow
@pytest.mark.parametrize(
    ("function", "line", "remedy"),
    [
        (reads_all_steps, "steps.append", "Keep a running result"),
        (yields_from_a_loop, "for t", "does not yield or return in the loop"),
        (sides_differ, "if steps", "pad the smaller"),
    ],
)
def test_python_that_a_graph_cannot_hold_is_refused_at_its_line(function, line, remedy, refusal):
    message = refusal(function)
    assert message.startswith(place(function, line))
    assert remedy in message


class Decomposes(Around):
    def forward(self, x):
        return torch.linalg.svdvals(self.gru(x)[1][0].view(-1, 2, 3))


class Rotates(Around):
    def forward(self, x):
        return torch.exp(1j * self.gru(x)[0]).real


@slow
@pytest.mark.parametrize(("kind", "remedy"), [(Decomposes, "--method"), (Rotates, "two real")])
def test_an_operator_that_onnx_lacks_is_refused_at_its_line(kind, remedy, refusal):
    message = refusal(kind(None), features)
    assert f"(at {place(kind, 'return').strip()})" in message
    assert remedy in message


def in_a_window(gru, x):
    if 100 < x.size(1) < 110:  # No fixed probe has such a length.
        return gru(x)[0][:, -1]
    return gru(x)[0].mean(1)


def in_sevens(gru, x):
    if len(x) % 7 == 0:
        return gru(x)[0][:, -1]
    return gru(x)[0].mean(1)


def in_all(gru, x):
    if len(x) * x.size(1) > 5000:  # Neither axis gets there alone.
        return gru(x)[0][:, -1]
    return gru(x)[0].mean(1)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (in_a_window, "3 x 101"),
        pytest.param(in_sevens, "7 x 7", marks=slow),
        pytest.param(in_all, "256 x 20", marks=slow),
    ],
)
def test_a_branch_on_a_size_is_tried_both_ways(function, shape, refusal):
    last = refusal(function).splitlines()[-1]
    assert last.startswith(place(function, "if "))
    assert f"[{shape}]" in last


@pytest.mark.parametrize("reduced", [lambda data: data.mean(0), lambda data: data.max()])
def test_a_reduction_across_packed_data_is_refused(reduced, refusal):
    def centred(gru, x, lengths):
        packed = pack(x, lengths)
        return gru(packed._replace(data=packed.data - reduced(packed.data)))[1][0]

    assert re.search(r"depends on the other rows.*the input of gru \(GRU\)", refusal(centred))


@slow
def test_failed_parity_names_the_first_layer_that_differs_and_the_shape(refusal, monkeypatch):
    def faulty(layer, *arguments, right=patch_rnn.recurrence):
        steps, finals = right(layer, *arguments)
        return steps * (1.01 if layer.mode == "GRU" else 1), finals

    monkeypatch.setattr(patch_rnn, "recurrence", faulty)
    last = refusal(KINDS["ChainedWithoutBias"].module(), features).splitlines()[-1]
    assert re.search(r"at the output of gru \(GRU\), of shape \[(\d+, \d+), 6\], for x \[\1", last)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda gru, x, lengths: gru(pack(x, lengths))[0].data, "is packed data"),
        (lambda gru, x: F.dropout(gru(x)[0]), "two results for one input"),
        (lambda gru, x: gru(x, torch.zeros(1, 3, 6))[0], r"no batch axis.*test_refusals.py:\d+"),
        (lambda gru, x: gru(x)[0].sum(), "output.*no axis with a place for each"),
        (lambda gru, x: gru(x)[0] @ gru(x)[0].mT, "two axes that follow time"),
        (lambda gru, x: gru(x[..., :4]), "fails on its own example"),
        (lambda gru, x: "positive", "is a Python str"),
    ],
)
def test_a_model_that_no_bundle_can_hold_is_told_why(function, cause, refusal):
    assert re.search(cause, refusal(function))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"axes": {"y": "batch,time"}}, "the inputs are x"),
        ({"axes": {"x": "batch,batch"}}, "do not fit x"),
        ({"axes": {"x": "batch,time2"}}, "must have the axis time"),
        ({"axes": {"x": "time,batch"}}, "depends on the other rows"),
        ({"axes": "batch,time"}, "must be a dict"),
    ],
)
def test_an_option_that_does_not_fit_is_refused(options, cause, refusal):
    assert re.search(cause, refusal(lambda gru, x: gru(x)[0].sigmoid(), **options))
