"""What export finds out about a user's model, what the user may state, and what follows."""

import copy
import logging

import numpy as np
import pytest
import torch
from torch import nn

import rnnx
from rnnx.export import export_model
from rnnx.runtime.bundle import read_bundle

from comparing import assert_close, assert_padded_matches, assert_rows_match, results
from user_models import KINDS, features, ids

pytestmark = pytest.mark.slow


@pytest.fixture
def export(tmp_path):
    def run(module, example, **options):
        options = {"max_batch": 16} | options
        return export_model(module, tmp_path / "m.rnnx", example=example, **options)

    torch.manual_seed(0)
    return run


def test_a_module_in_train_mode_is_exported_as_in_eval_and_left_alone(export):
    kind = KINDS["WorkOnPackedData"]  # It has a batch norm.
    module = kind.module().train()
    module.head.eval()
    before, example = copy.deepcopy(module), kind.arguments(3, 7)
    random = torch.get_rng_state()
    path = export(module, example, max_length=50)
    assert torch.equal(torch.get_rng_state(), random)
    for part, was in zip(module.modules(), before.modules(), strict=True):
        assert (part.training, vars(part).keys()) == (was.training, vars(was).keys())
        assert not part._forward_hooks
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(weight.requires_grad for weight in module.parameters())
    assert_padded_matches(rnnx.load(path), path, before.eval(), kind.arguments(5, 11))


@pytest.mark.parametrize("shape", [(1, 1), (1, 6), (5, 5)])
@pytest.mark.parametrize("name", ["Sorted", "LanguageModel"])
def test_the_axes_are_found_from_an_example_whose_sizes_are_alike(name, shape, export):
    kind = KINDS[name]
    path = export(kind.module(), kind.arguments(*shape), max_length=50)
    assert_rows_match(rnnx.load(path), path, kind.module(), kind.arguments, [3, 17, 1])


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(5, 6, batch_first=True)

    def forward(self, x, n):
        return self.gru(x)[0] * n[:, None, None]


def test_an_ambiguous_input_is_named_and_can_be_stated(export):
    module, example = Scaled(), (torch.randn(3, 7, 5), torch.tensor([7, 2, 4]))
    with pytest.raises(rnnx.InputError, match=r"n is ambiguous.*--axes n=lengths"):
        export(module, example)
    path = export(module, example, axes={"x": "batch,time", "n": "batch"}, max_length=50)
    assert [spec.role for spec in read_bundle(path).manifest.inputs] == ["step", "row"]
    other = torch.randn(2, 4, 5), torch.tensor([90, -3])
    assert_padded_matches(rnnx.load(path), path, module, other)


def test_a_leak_is_warned_of_and_then_changes_no_answer(export, caplog):
    kind = KINDS["UnpackedAttention"]
    with caplog.at_level(logging.WARNING, "rnnx"):
        path = export(module := kind.module(), kind.example, max_length=50)
    assert "does not ignore padding" in caplog.text
    assert "the output of lstm (LSTM)" in caplog.text
    (row,) = ids(1, 10)
    alone, padded = (results(module, (x,))[0] for x in (row, nn.functional.pad(row, (0, 40))))
    assert np.abs(alone - padded).max() > 1e-3
    for engine in "cpu", "ort":
        scores = rnnx.load(path, engine).run([row[0].numpy(), ids(1, 50)[0][0].numpy()])
        assert_close(scores["output"][:1], alone)


class OneLength(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(50, 5), nn.GRU(5, 6, batch_first=True)
        self.head = nn.Linear(6 * 12, 3)

    def forward(self, ids):
        return self.head(self.gru(self.embed(ids))[0].flatten(1))


def test_a_model_of_one_length_is_given_rows_padded_to_it(export):
    module, rows = OneLength(), [[4, 9, 2], [7] * 12]
    model = rnnx.load(export(module, ids(3, 12), pad_to=12, pad_id=1))
    padded = torch.tensor([row + [1] * (12 - len(row)) for row in rows])
    assert_close(model.run(rows)["output"], results(module, (padded,))[0])
    with pytest.raises(rnnx.InputError, match="12"):
        model.run([[7] * 13])


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.place, self.gru = nn.Embedding(40, 5), nn.GRU(5, 6, batch_first=True)

    def forward(self, x):
        return self.gru(x + self.place(torch.arange(x.size(1))))[0].reshape(-1, 6)


def test_a_table_of_positions_sets_the_limit_and_a_flat_output_gets_its_axes(export):
    module, (x,) = Positions(), features(2, 40)
    model = rnnx.load(export(module, features(3, 7)))
    assert_close(
        model.run_padded(x=x.numpy())["output"], results(module, (x,))[0].reshape(2, 40, 6)
    )
    with pytest.raises(rnnx.InputError, match="40"):
        model.run([np.zeros((41, 5), np.float32)])


class Selects(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(5, 6, batch_first=True)

    def forward(self, x):
        steps = self.gru(x)[0]
        return steps.index_put(torch.nonzero(steps < 0, as_tuple=True), torch.tensor(0.0))


def test_what_tensorrt_cannot_take_is_reported_and_still_runs_elsewhere(export, caplog):
    with caplog.at_level(logging.WARNING, "rnnx"):
        path = export(module := Selects(), features, max_length=50)
    assert "the trt engine cannot run this model" in caplog.text
    assert "NonZero" in read_bundle(path).manifest.obstacles["trt"]
    assert_padded_matches(rnnx.load(path), path, module, features(4, 9))


def test_a_recognised_model_takes_int8(export):
    kind = KINDS["Sentiment"]
    module, (words, lengths) = kind.module(), kind.arguments(8, 30)
    model = rnnx.load(export(module, kind.example, precision="int8", max_length=100))
    got = model.run_padded(text=words.numpy(), text_lengths=lengths.numpy())["output"]
    assert 1e-6 < np.abs(got - results(module, (words, lengths))[0]).max() < 1e-2
