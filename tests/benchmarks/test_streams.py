"""The benchmark of streams runs, and notices a wrong answer. No test here asserts a speed."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner

import rnnx
from rnnx.benchmarks.streams import subjects
from rnnx.benchmarks.streams.__main__ import main
from rnnx.benchmarks.streams.soak import soak
from rnnx.benchmarks.streams.speed import time_streams

from support.packages import installed

pytestmark = pytest.mark.slow


def test_it_reports_every_model_and_method(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(installed("silero-vad==6.3"))
    options = ["--out", str(tmp_path), "--seconds", "0", "--streams", "3", "--pushes", "3000"]
    result = CliRunner().invoke(main, options, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    found = json.loads((tmp_path / "streams.json").read_text())
    cells = [(cell["engine"], cell["streams"], len(cell["methods"])) for cell in found["speed"]]
    assert cells == [(e, *shape) for e in ("cpu", "cpu", "ort") for shape in [(1, 2), (3, 4)]]
    for run in found["soak"].values():
        assert (run["pushes"], run["wrong"]) == (3000, 0)
        assert run["opened"] > 1000


def test_other_weights_are_noticed(tmp_path):
    module = subjects.Lstm(2, 4).eval()
    subject, other = subjects.lstm(tmp_path, module, 2), copy.deepcopy(module)
    with torch.no_grad():
        other.lstm.weight_hh_l0 += 0.3
    with pytest.raises(rnnx.EngineError, match="does not give ONNX Runtime's answers"):
        time_streams(replace(subject, graph=subjects._written_to_stream(other)), 2, 0)
    assert soak(subject.bundle, other, "cpu", 500).wrong
