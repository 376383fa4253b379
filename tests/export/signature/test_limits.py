"""Long rows and wide outputs: the limits that export finds, and the size of its probes."""

import numpy as np
import pytest
import sympy
import torch
from torch import nn
from torch.utils._sympy.functions import CeilDiv, FloorDiv, IntTrueDiv, Mod, RoundToInt

import rnnx
from rnnx.export import export_model
from rnnx.export.options import ExportOptions
from rnnx.export.parity.branch_shapes import branch_shapes
from rnnx.export.signature import limits
from rnnx.export.sources.copying import private_copy
from rnnx.export.sources.torch_module import ModuleSource
from rnnx.export.user_model import UserModelExport
from rnnx.runtime.bundle.manifest import Limits
from rnnx.runtime.bundle.reader import read_bundle

from support.comparing import assert_close, assert_rows_match, results

slow = pytest.mark.slow
TEN_MINUTES = 600 * 16_000
ROWS, TIME = sympy.symbols("rows time", integer=True, positive=True)


class Audio(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(1, 2, 200, stride=160), nn.MaxPool1d(3))
        self.gru = nn.GRU(2, 3, batch_first=True)

    def forward(self, samples):
        return self.gru(self.front(samples[:, None]).mT)[0]


def waveform(batch, time):
    return (torch.randn(batch, time),)


@slow
def test_a_row_may_hold_ten_minutes_of_audio(tmp_path):
    module = Audio()
    path = export_model(
        module, tmp_path / "m", example=waveform, max_length=TEN_MINUTES, max_batch=4
    )
    assert read_bundle(path).manifest.limits == Limits(4, TEN_MINUTES, 520)
    assert_rows_match(rnnx.load(path), path, module, waveform, [520, 999, 1000, TEN_MINUTES])


@slow
def test_a_fixed_window_through_unpadded_convolutions_loads(tmp_path):
    module, (x,) = Audio(), waveform(2, 2000)
    model = rnnx.load(export_model(module, tmp_path / "m", example=waveform, pad_to=2000))
    x[1, 1100:] = 0
    got, (wanted,) = model.run([x[0].numpy(), x[1, :1100].numpy()])["output"], results(module, (x,))
    assert_close(got[0], wanted[0])
    assert_close(got[1], wanted[1, :2])


class Scores(nn.Module):
    def __init__(self, width, function=lambda steps: steps):
        super().__init__()
        self.gru, self.head = nn.GRU(2, 3, batch_first=True), nn.Linear(3, width)
        self.function = function

    def forward(self, x):
        return self.head(self.function(self.gru(x)[0]))


@slow
def test_a_wide_output_is_proved_on_shorter_rows_than_the_bundle_takes(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_VALUES", 1 << 16)
    module, x = Scores(120), torch.randn(1, 400, 2)
    path = export_model(module, tmp_path / "m", example=x[:, :7])
    manifest = read_bundle(path).manifest
    assert 32 < manifest.longest_proved < 400 < manifest.limits.max_length
    assert_close(rnnx.load(path).run([x[0].numpy()])["output"][0], results(module, (x,))[0][0])


@slow
def test_rows_are_kept_to_the_traced_side_of_a_test_of_their_length(tmp_path):
    module = Scores(2, lambda steps: steps if 2 < steps.size(1) <= 200 else -steps)
    path = export_model(module, tmp_path / "m", example=torch.randn(3, 7, 2))
    assert read_bundle(path).manifest.limits == Limits(256, 200, 3)
    with pytest.raises(rnnx.InputError, match="200"):
        rnnx.load(path).run([np.zeros((201, 2), np.float32)])


def test_a_row_is_too_short_if_the_model_gives_nan_for_it():
    module = private_copy(Scores(2, lambda steps: steps / steps.std(1, keepdim=True)))
    options = ExportOptions.checked("fp32", None, 8, 20, None, None)
    export = UserModelExport(ModuleSource(module, "", torch.randn(3, 7, 2)), options)
    assert export.manifest.limits == Limits(8, 20, 2)


@pytest.mark.parametrize(
    ("condition", "longest", "lengths"),
    [
        (FloorDiv(TIME - 21, 8) < 1_000_000, TEN_MINUTES, [8_000_021]),
        (sympy.Ne(Mod(TIME, 50), 1), TEN_MINUTES, [1, 51]),
        (sympy.Ne(CeilDiv(TIME, 3), 9000), TEN_MINUTES, [26_998]),
        (RoundToInt(IntTrueDiv(TIME, 3)) < 10, 40, [29]),
        (TIME > 0, TEN_MINUTES, []),
    ],
)
def test_the_nearest_lengths_on_a_branchs_other_side_are_found(condition, longest, lengths):
    symbols = {"batch": (ROWS, 3), "time": (TIME, 7)}
    found = branch_shapes([(sympy.sympify(condition), "a line")], symbols, Limits(8, longest))
    assert list(found) == [("a line", 3, {"time": steps}) for steps in lengths]
