"""TorchScript exports, and agrees with the compiled module and not only with its translation."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnx
from rnnx.export import export_model
from rnnx.export.sources.torch_module import private_copy

from support.comparing import assert_close, assert_padded_matches, results
from support.user_models import features, features_and_lengths

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(5, 6, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.lstm(x)[0][:, :, 3:].reshape(x.size(0), -1, 3, 3).softmax(-1)


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(5, 6)

    def forward(self, x):
        inputs, h, steps = x.unbind(1), torch.zeros(x.size(0), 6), []
        for t in range(len(inputs)):
            h = self.cell(inputs[t], h)
            steps += [h]
        return torch.stack(steps, 1)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(5, 6, batch_first=True)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        steps, state = self.gru(packed)
        return pad_packed_sequence(steps, batch_first=True)[0], state[0]


def smoothed(x: torch.Tensor, rate: float = 0.5):
    h, steps = x[:, 0], []
    for t in range(x.size(1)):
        h = rate * h + x[:, t]
        steps.append(h)
    return torch.stack(steps, 1)


class CallsAFunction(nn.Module):
    def __init__(self):
        super().__init__()
        scripted = torch.jit.script(smoothed)
        self.call = lambda x: scripted(x.tanh())

    def forward(self, x):
        return self.call(x)


KINDS = {
    "function": (CallsAFunction, features),
    "traced": (lambda: torch.jit.trace(Plain().eval(), features(3, 7)), features),
    "submodule": (lambda: nn.Sequential(torch.jit.script(Looped()), nn.Tanh()), features),
    "packed": (lambda: torch.jit.script(Packed()), features_and_lengths),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_translation_gives_what_the_compiled_module_does(kind):
    make, example = KINDS[kind]
    module = make().eval()
    translated, arguments = private_copy(module), example(4, 9)
    assert not any(isinstance(part, torch.jit.ScriptModule) for part in translated.modules())
    for pair in zip(results(translated, arguments), results(module, arguments), strict=True):
        assert_close(*pair)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_torchscript_exports(kind, tmp_path):
    make, example = KINDS[kind]
    module = make().eval()
    path = export_model(module, tmp_path / "m", example=example, max_batch=4, max_length=30)
    for shape in (1, 1), (4, 19):
        assert_padded_matches(rnnx.load(path), path, module, example(*shape))
