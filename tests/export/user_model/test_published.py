"""Modules that others have published, exported unchanged from their own packages.

The packages are installed without their dependencies. A test double stands in for each part of a
package that a model's file imports and never uses.
"""

import copy
import importlib
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

import rnnx
from rnnx.export import export_model

from support.comparing import assert_close, assert_padded_matches, assert_rows_match, results
from support.packages import installed

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

TORCHAUDIO = "torchaudio==2.11.1"
LIMITS = {"max_batch": 8, "max_length": 64}


@pytest.fixture
def imported(monkeypatch):
    """Imports one file of a package, without the `__init__` files that import everything else."""
    before, roots = set(sys.modules), set()

    def load(requirement, name, unused=()):
        folder, parts = installed(requirement), name.split(".")
        monkeypatch.syspath_prepend(folder)
        roots.add(parts[0])
        for depth in range(1, len(parts)):
            package = sys.modules[".".join(parts[:depth])] = types.ModuleType(parts[depth - 1])
            package.__path__ = [str(folder.joinpath(*parts[:depth]))]
        for each in unused:
            owner, _, attribute = each.rpartition(".")
            setattr(sys.modules[owner], attribute, MagicMock())
        return importlib.import_module(name)

    torch.manual_seed(0)
    yield load
    for name in set(sys.modules) - before:
        if name.partition(".")[0] in roots:
            del sys.modules[name]


def falling(batch, time):
    return torch.linspace(time, max(1, time // 2), batch).long()


@dataclass
class Published:
    requirement: str
    file: str
    make: Callable
    example: Callable
    unused: tuple = ()


MODULES = {
    "Resemblyzer": Published(
        "Resemblyzer==0.1.4",
        "resemblyzer.voice_encoder",
        lambda file: file.VoiceEncoder("cpu", verbose=False),
        lambda b, t: (torch.rand(b, t, 40),),
        unused=("resemblyzer.audio",),
    ),
    "RNN-T predictor": Published(
        TORCHAUDIO,
        "torchaudio.models.rnnt",
        lambda file: file._Predictor(20, 8, 6, 1, 7, lstm_layer_norm=True),
        lambda b, t: (torch.randint(20, (b, t)), falling(b, t)),
        unused=("torchaudio.models.Emformer",),
    ),
    "Tacotron 2 encoder": Published(
        TORCHAUDIO,
        "torchaudio.models.tacotron2",
        lambda file: file._Encoder(8, 1, 5),
        lambda b, t: (torch.randn(b, 8, t), falling(b, t)),
    ),
    "DeepSpeech": Published(
        TORCHAUDIO,
        "torchaudio.models.deepspeech",
        lambda file: file.DeepSpeech(5, 8, 4),
        lambda b, t: (torch.randn(b, 1, t, 5),),
    ),
    "ncps CfC": Published(
        "ncps==1.0.1",
        "ncps",
        lambda _: importlib.import_module("ncps.torch").CfC(5, 6, backbone_units=8),
        lambda b, t: (torch.randn(b, t, 5),),
    ),
    "pytorch-forecasting LSTM": Published(
        "pytorch-forecasting==1.8.0",
        "pytorch_forecasting.models.nn.rnn",
        lambda file: file.LSTM(5, 6, batch_first=True),
        lambda b, t: (torch.randn(b, t, 5), None, falling(b, t)),
    ),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_published_module_agrees_with_its_bundle_at_other_shapes(name, imported, tmp_path):
    case = MODULES[name]
    module = case.make(imported(case.requirement, case.file, case.unused)).eval()
    path = export_model(module, tmp_path / "m", example=case.example(3, 7), **LIMITS)
    model = rnnx.load(path)
    for shape in (1, 1), (5, 40):
        assert_padded_matches(model, path, module, case.example(*shape))
    assert_rows_match(model, path, module, case.example, [3, 17, 1, 8, 3])


def test_pytorch_crf_decodes_each_row_as_it_does_alone(imported, tmp_path):
    crf = imported("pytorch-crf==0.7.2", "torchcrf").CRF(4, batch_first=True)
    example = torch.randn(3, 7, 4), torch.arange(7) < falling(3, 7)[:, None]
    path = export_model(crf, tmp_path / "m", example=example, method="decode", **LIMITS)
    rows = [0.1 * torch.randn(length, 4) for length in (3, 40, 1, 8)]
    (tags,) = rnnx.load(path).run([row.numpy() for row in rows]).values()
    assert [row.tolist() for row in tags] == [crf.decode(row[None])[0] for row in rows]


def test_silero_vads_torchscript_streams_as_it_does_with_its_own_state(tmp_path):
    module = torch.jit.load(installed("silero-vad==6.3") / "silero_vad/data/silero_vad.jit")
    torch.manual_seed(0)
    example = 0.1 * torch.randn(2, 512), 16000
    model = rnnx.load(export_model(module, tmp_path / "m", example=example, max_batch=8))
    own = copy.deepcopy(module)
    with model.stream() as stream:
        for frame in 0.1 * torch.randn(6, 1, 512):
            got = stream.push(frame[0].numpy())["output"]
            assert_close(np.asarray(got), results(own, (frame, 16000))[0][0])
