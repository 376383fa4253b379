"""Everyday Python in a `forward`: checks of the input, and builtin types as dtypes."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import rnnx
from rnnx.export import export_model
from rnnx.export.sources.torch_module import ModuleSource, private_copy
from rnnx.export.tracing.blame import _explain
from rnnx.export.tracing.input_checks import find_input_checks
from rnnx.runtime.bundle.reader import read_bundle

from support.comparing import assert_padded_matches
from support.user_models import features_and_mask, pack


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, n):
        self.function(n)
        return n


@pytest.mark.parametrize(
    ("body", "passing"),
    [
        ("assert (n > 0).all(), 'lengths must not be zero'", [True]),
        ("assert not (n < 1).any(), f'{n.min().item()} is too small'", [False]),
        ("assert (n > 0).all() and not (n > 9).any()", [True, False]),
        ("assert (n > 0).all() or (n == -1).all()", [True]),
        ("assert (\n  (n > 0).all()\n  and (n < 9).all()\n )", [True, True]),
        ("if (n < 1).any():  # not valid\n  text = 'no'\n  raise ValueError(text)", [False]),
        ("if (n > 0).all(): pass\n else: raise ValueError", [True]),
        ("if (n < 1).any():\n  raise ValueError('a' + ('b' if n.dim() else 'c'))", [False]),
        ("if (n < 1).any():\n  if n.dim(): raise ValueError\n  raise TypeError", [False]),
        ("if (n > 5).any():\n  if n.max().item() > 5: return\n  raise ValueError", []),
        ("if (n > 5).any(): n = n - 1", []),
        ("if (n > 5).any(): n = n[99]", []),
        ("if (n > 5).any():\n  if n.max().item() < 5: raise ValueError", []),
        ("if (n > 5).any(): n = n - 9\n assert (n > 0).all()", [True]),
        ("try: assert (n > 0).all()\n except AssertionError: n = n + 1", []),
        ("while (n > 5).any(): n = n - 1", []),
    ],
)
def test_a_check_is_told_from_a_branch_without_its_source(body, passing):
    names = {"__name__": "users_model", "torch": torch}
    exec(f"def function(n):\n {body}", names)
    source = ModuleSource(private_copy(Calls(names["function"])), "", (torch.tensor([3, 2]),))
    checks = find_input_checks(lambda: source.run(source.example, exact=False))
    assert list(checks.values()) == passing


class BuiltinTypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(5, 6)

    def forward(self, x, mask):
        counts = mask.to(int).sum(1, dtype=int)
        assert (counts > 0).all(), "a row must not be empty"
        counts = torch.from_numpy(np.asarray(counts.numpy(), dtype=int).astype(int))
        scale = torch.ones(len(x), 1, dtype=float) / mask.to(bool).to(float).sum(1, keepdim=True)
        offset = torch.tensor(np.arange(6, dtype=int)) + torch.arange(6, dtype=int)
        return self.gru(pack(x, counts))[1][0] * scale + offset


@pytest.mark.slow
def test_builtin_types_serve_as_dtypes(tmp_path):
    module, limits = BuiltinTypes(), {"max_batch": 8, "max_length": 30}
    path = export_model(module, tmp_path / "m", example=features_and_mask, **limits)
    assert_padded_matches(rnnx.load(path), path, module, features_and_mask(5, 11))


class Enhancer(nn.Module):
    """Masks a spectrum, with several calls that PyTorch's exporter does not take as they are."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(5, 5, batch_first=True)
        self.window = torch.hann_window(6)

    def forward(self, wave):
        spectrum = torch.stft(wave, 8, 2, 6, self.window, return_complex=True)
        result = self.gru(spectrum.abs().transpose(1, 2))
        scores = result[0] if type(result) is tuple else -result[0]
        scores = scores.squeeze(2).squeeze(dim=0)
        mask = torch.distributions.Categorical(logits=scores).probs.transpose(-2, -1)
        mask = mask * math.log(wave.size(1), 2) / np.sqrt(wave.size(1))
        whole = torch.istft(spectrum * mask, 8, 2, 6, self.window, length=wave.size(1))
        return whole, torch.istft(spectrum * mask, 8, 2, normalized=True)


@pytest.mark.slow
def test_everyday_calls_that_onnx_lacks_are_rewritten(tmp_path):
    module, limits = Enhancer(), {"max_batch": 4, "max_length": 40}
    path = export_model(module, tmp_path / "m", example=(torch.randn(3, 11),), **limits)
    assert "batch" not in read_bundle(path).manifest.obstacles
    for shape in (2, 5), (4, 26):
        assert_padded_matches(rnnx.load(path), path, module, (torch.randn(shape),))


@pytest.mark.parametrize("text", ["Each layer needs a name", "there is no one value"])
def test_an_errors_wording_does_not_make_it_a_loop(text):
    assert f"cannot be traced: ValueError: {text}" in _explain(ValueError(text))
