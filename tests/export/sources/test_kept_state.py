"""A module that keeps its state in attributes, from one call to the next."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import rnnx
from rnnx.export import export_model

from support.comparing import assert_close, results


class Policy(nn.Module):
    """Takes one step a call, and starts again whenever the batch's size changes."""

    def __init__(self):
        super().__init__()
        self.lstm, self.hidden, self.rows = nn.LSTM(5, 6), None, 0

    def forward(self, x):
        if self.rows != len(x):
            self.hidden, self.rows = None, len(x)
        steps, self.hidden = self.lstm(x[None], self.hidden)
        return steps[0]


class Counting(Policy):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


class LanguageModel(Policy):
    def forward(self, x):
        steps, self.hidden = self.lstm(x, self.hidden)
        return steps


@pytest.mark.slow
def test_the_state_of_a_model_of_one_step_becomes_inputs_and_outputs(tmp_path):
    module = Policy()
    model = rnnx.load(export_model(module, tmp_path / "m", example=torch.ones(3, 5), max_batch=8))
    state = dict.fromkeys(["hidden_0", "hidden_1"], np.zeros((1, 4, 6), np.float32))
    for x in torch.randn(5, 4, 5):
        got = model.run(x=x.numpy(), **state)
        state = {name: got[f"next_{name}"] for name in state}
        assert_close(got["output"], results(module, (x,))[0])


@pytest.mark.slow
def test_each_row_of_a_model_of_whole_sequences_starts_afresh(tmp_path, caplog):
    module, rows = LanguageModel(), [torch.randn(n, 5) for n in (4, 9)]
    path = export_model(module, tmp_path / "m", example=torch.ones(7, 3, 5), max_length=20)
    assert "keeps hidden between calls" in caplog.text
    for got, x in zip(rnnx.load(path).run([x.numpy() for x in rows])["output"], rows, strict=True):
        assert_close(got, results(copy.deepcopy(module), (x,))[0])


def test_a_state_that_no_tensor_holds_is_refused_by_name(tmp_path):
    with pytest.raises(rnnx.InputError, match=r"keeps .*calls between calls.*as an argument"):
        export_model(Counting(), tmp_path / "m", example=torch.ones(3, 5))
