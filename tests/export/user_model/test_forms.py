"""The ways that a model may come, other than as a `forward` of padded batches."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

import rnnx
from rnnx.export import export_model
from rnnx.export.signature.input_roles import find_inputs
from rnnx.export.signature.value_ranges import ValueRanges
from rnnx.export.sources.copying import private_copy
from rnnx.export.sources.torch_module import ModuleSource
from rnnx.runtime.bundle.reader import read_bundle

from support.comparing import assert_close, results

slow = pytest.mark.slow
LENGTHS = [3, 17, 1, 8, 3]


class Parts(nn.Module):
    """Any function of these layers and the arguments."""

    def __init__(self, function):
        super().__init__()
        self.embed, self.gru, self.head = nn.Embedding(20, 5), nn.GRU(5, 6), nn.Linear(6, 3)
        self.function = function

    def forward(self, x, other=None):
        return self.function(self, *[x] if other is None else [x, other])

    def decode(self, x):
        return self.head(self.gru(x)[0]).argmax(-1)


@pytest.fixture
def export(tmp_path):
    def run(module, example, **options):
        options = {"max_batch": 8, "max_length": None if "pad_to" in options else 40} | options
        path = export_model(module, tmp_path / "m.rnnx", example=example, **options)
        return rnnx.load(path), read_bundle(path).manifest

    torch.manual_seed(0)
    return run


def features(length):
    return torch.randn(length, 5)


def ids(length):
    return torch.randint(20, (length,))


def one_step(m, x, h):
    steps, h = m.gru(x[None], h)
    return m.head(steps[0]), h


def test_a_model_of_one_step_a_call_has_no_time_axis(export):
    model, manifest = export(module := Parts(one_step), (features(3), torch.zeros(1, 3, 6)))
    assert [spec.role for spec in manifest.inputs] == ["row", "state"]
    for rows in 1, 21:
        x, h = features(rows), torch.randn(1, rows, 6)
        got = model.run(x=x.numpy(), other=h.numpy())
        for pair in zip(got.values(), results(module, (x, h)), strict=True):
            assert_close(*pair)


@slow
def test_a_model_of_one_length_takes_just_that_shape(export, caplog):
    module = Parts(lambda m, x: m.gru(x.transpose(0, 1))[0][:, :, 0].T @ torch.ones(7, 2))
    model, _ = export(module, torch.randn(3, 7, 5))
    assert "--pad-to" in caplog.text
    x = torch.randn(11, 7, 5)
    assert_close(model.run(x.numpy())["output"], results(module, (x,))[0])
    with pytest.raises(rnnx.InputError, match="7"):
        model.run(x[:, :6].numpy())


def tagger(m, x):
    return m.head(m.gru(m.embed(x).view(len(x), 1, -1))[0].view(len(x), -1))


def classifier(m, x):
    return m.head(m.gru(x)[1][0])


@pytest.mark.parametrize(
    ("function", "row", "axes"),
    [
        (tagger, ids, None),
        pytest.param(classifier, features, None, marks=slow),
        pytest.param(classifier, features, {"x": "time"}, marks=slow),
    ],
)
def test_a_module_of_one_sequence_runs_a_row_at_a_time(function, row, axes, export):
    model, manifest = export(module := Parts(function), row(7), axes=axes, samples=[row(9)])
    assert (manifest.limits.max_batch, manifest.samples) == (1, 1)
    assert "no batch axis" in manifest.obstacles["batch"]
    rows = list(map(row, LENGTHS))
    for got, x in zip(model.run([x.numpy() for x in rows])["output"], rows, strict=True):
        assert_close(got, results(module, (x,))[0])


@slow
@pytest.mark.parametrize("example", [torch.ones(7, 1, 5), lambda b, t: torch.ones(t, b, 5)])
def test_a_module_that_fixes_its_batch_at_one_runs_a_row_at_a_time(example, export):
    module = Parts(lambda m, x: m.head(m.gru(x, torch.ones(1, 1, 6))[0][-1]))
    model, manifest = export(module, example)
    assert (manifest.inputs[0].shape, manifest.limits.max_batch) == (["time", "batch", 5], 1)
    rows = list(map(features, LENGTHS))
    wanted = np.concatenate([results(module, (x[:, None],))[0] for x in rows])
    assert_close(model.run([x.numpy() for x in rows])["output"], wanted)


def pads(m, x):
    packed = rnn.pack_padded_sequence(
        rnn.pad_sequence(x), [len(row) for row in x], enforce_sorted=False
    )
    return m.head(m.gru(packed)[1][0])


def embeds_and_packs(m, x):
    return m.gru(rnn.pack_sequence([m.embed(torch.tensor(row)) for row in x]))[1][0]


def reads_its_padding(m, x):
    return m.gru(rnn.pad_sequence(x, padding_value=0.5))[0][-1]


def reverses(m, x):
    return m.gru(rnn.pack_sequence([row.flip(0) for row in x], enforce_sorted=False))[1][0]


def loops(m, x):
    return torch.stack([m.gru(row)[0].mean(0) for row in x])


@slow
@pytest.mark.parametrize(
    ("function", "row", "lengths", "max_batch"),
    [
        (pads, features, [4, 7, 2], 8),
        (embeds_and_packs, lambda n: ids(n).tolist(), [7, 7], 8),
        (reads_its_padding, features, [4, 7, 2], 8),
        (reverses, features, [4, 7, 2], 1),
        (loops, features, [4, 7, 2], 1),
    ],
)
def test_a_module_may_take_a_list_of_rows(function, row, lengths, max_batch, export):
    model, manifest = export(module := Parts(function), (list(map(row, lengths)),))
    assert manifest.limits.max_batch == max_batch
    rows = list(map(row, LENGTHS))
    wanted = np.concatenate([results(module, ([x],))[0] for x in rows])
    assert_close(model.run(list(map(np.asarray, rows)))["output"], wanted)


@slow
def test_another_method_is_exported_in_place_of_forward(export):
    model, _ = export(module := Parts(None), torch.randn(7, 3, 5), method="decode")
    rows = list(map(features, LENGTHS))
    for got, x in zip(model.run([x.numpy() for x in rows])["output"], rows, strict=True):
        assert got.tolist() == module.decode(x).tolist()


def test_a_method_that_is_not_there_is_refused_with_those_that_are(export):
    with pytest.raises(rnnx.InputError, match=r"no method infer.*It has decode, forward"):
        export(Parts(None), torch.randn(7, 3, 5), method="infer")


def reads_constants(m, x):
    steps = m.gru(x)[0]
    if m.head.bias.abs().max() < 1e3:
        steps = steps * m.head.bias[0].item()
    return steps.mean(torch.arange(0, 3, 2).tolist()) / math.ceil(2 * len(x))


@slow
def test_a_module_may_read_the_values_of_its_weights_and_constants(export):
    model, _ = export(module := Parts(reads_constants), torch.randn(7, 3, 5))
    x = features(9)
    assert_close(model.run([x.numpy()])["output"], results(module, (x[:, None],))[0])


def joins_a_cache(m, cache, x):
    joined = torch.cat([cache, x])
    return m.gru(joined[2:] - joined[:-2])[0], joined[-2:]


def test_a_cache_of_earlier_steps_is_a_state_and_no_second_sequence():
    example = torch.randn(2, 3, 5), torch.randn(7, 3, 5)
    source = ModuleSource(private_copy(Parts(joins_a_cache)), "", example)
    inputs = find_inputs(source, ValueRanges(source, None), {}, None)
    assert [spec.shape for spec in inputs] == [[2, "batch", 5], ["time", "batch", 5]]


def test_time_is_the_axis_that_a_loop_runs_over_although_others_can_grow():
    def smooths(m, x):
        state = x[:, :, 0]
        for step in x.unbind(2):
            state = (state + step).tanh()
        return state

    source = ModuleSource(private_copy(Parts(smooths)), "", lambda b, t: torch.randn(b, 4, t, 6))
    source.dynamic_axes = None  # This leaves every axis open, as a plain example does.
    (x,) = find_inputs(source, ValueRanges(source, None), {}, None)
    assert x.shape == ["batch", 4, "time", 6]


def test_a_loop_over_a_second_sequence_gives_it_a_time_axis_of_its_own():
    def teaches(m, x, targets):
        state = x[:, 0]
        for step in *x.unbind(1), *targets.unbind(1):
            state = (state + step).tanh()
        return m.head(state)

    example = torch.randn(3, 7, 6), torch.randn(3, 9, 6)
    source = ModuleSource(private_copy(Parts(teaches)), "", example)
    inputs = find_inputs(source, ValueRanges(source, None), {}, None)
    assert [spec.shape for spec in inputs] == [["batch", "time", 6], ["batch", "time2", 6]]


def test_an_axis_of_layers_that_is_only_indexed_is_not_time():
    module = Parts(lambda m, x, h: m.head(x + h[0] * h[1]))
    source = ModuleSource(private_copy(module), "", (torch.randn(3, 6), torch.randn(2, 3, 6)))
    inputs = find_inputs(source, ValueRanges(source, None), {}, None)
    assert [spec.role for spec in inputs] == ["row", "state"]


def test_an_output_whose_shape_depends_on_values_is_refused_for_that(export):
    def cut(m, x, share):
        return m.gru(x[: int(share.max() * len(x))])[0]

    example = torch.randn(50, 3, 5), torch.tensor([0.3, 0.9, 0.6])
    with pytest.raises(rnnx.InputError, match=r"depends on the inputs' values.*as fractions"):
        export(Parts(cut), example, axes={"x": "time,batch", "other": "batch"})


def allows_empty_rows(m, x, lengths):
    if lengths.min() == 0:
        return None
    rows = (lengths > 0).sum().item()
    return m.gru(rnn.pack_padded_sequence(x[:, :rows], lengths, enforce_sorted=False))[1][0]


@slow
def test_a_test_of_the_lengths_that_no_valid_row_fails_is_left_out(export):
    module, example = Parts(allows_empty_rows), (torch.randn(7, 3, 5), torch.tensor([7, 2, 4]))
    model, manifest = export(module, example)
    assert manifest.limits.max_batch == 8
    rows = list(map(features, LENGTHS))
    (wanted,) = results(module, (rnn.pad_sequence(rows), torch.tensor(LENGTHS)))
    assert_close(model.run([x.numpy() for x in rows])["output"], wanted)


@slow
def test_an_output_with_two_time_axes_is_left_out_with_a_warning(export, caplog):
    module = Parts(lambda m, x: (torch.einsum("sbf,tbf->bst", x, x), m.gru(x)[1][0]))
    model, _ = export(module, torch.randn(7, 3, 5))
    assert "output_0 is left out" in caplog.text
    got = model.run([(x := features(9)).numpy()])
    assert list(got) == ["output_1"]
    assert_close(got["output_1"], results(module, (x[:, None],))[1])


@slow
def test_a_scalar_is_fixed_in_the_graph(export):
    module = Parts(lambda m, x, rate: m.gru(x / rate)[1][0])
    model, manifest = export(module, (torch.randn(7, 3, 5), torch.tensor(4)))
    assert manifest.constants == {"other": 4}
    x = features(9)
    assert_close(model.run([x.numpy()])["output"][0], results(module, (x, 4))[0])
