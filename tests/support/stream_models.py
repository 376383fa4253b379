"""A small model for each way of streaming, and what PyTorch gives for a whole sequence."""

import functools

import numpy as np
import torch
from torch import nn

from support.bundle_edits import resealed


class Tagger(nn.Module):
    """The fused engines run it. Its initial state is not zero."""

    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(5, 6, 2, batch_first=True), nn.Linear(6, 3)
        self.first = nn.Parameter(torch.randn(2, 1, 6))

    def forward(self, x):
        return {"y": self.head(self.gru(x, self.first.expand(-1, x.shape[0], -1).contiguous())[0])}


class Conditioned(nn.Module):
    """It has a convolution's history, a per-row input and a per-row output."""

    def __init__(self):
        super().__init__()
        self.conv, self.lstm = nn.Conv1d(5, 4, 3), nn.LSTM(4, 6, batch_first=True)

    def forward(self, x, speaker):
        mixed = self.conv(nn.functional.pad(x.transpose(1, 2), (2, 0))).transpose(1, 2)
        states, (last, _) = self.lstm(mixed + speaker[:, None])
        return {"y": states, "last": last[0]}


class Stateful(nn.Module):
    """It passes its own state, whose batch axis is the second."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(5, 6, 2, batch_first=True)

    def forward(self, x, h):
        states, following = self.gru(x, h)
        return {"y": states, "next": following}


class Cell(nn.Module):
    """It has no time axis."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(5, 6), nn.Linear(6, 3)

    def forward(self, x, h):
        following = self.cell(x, h)
        return {"y": self.head(following), "next": following}


_SHAPES = {
    "tagger": (Tagger, [(3, 7, 5)]),
    "conditioned": (Conditioned, [(3, 7, 5), (3, 4)]),
    "stateful": (Stateful, [(3, 7, 5), (2, 3, 6)]),
    "cell": (Cell, [(3, 5), (3, 6)]),
}
MAX_BATCH, MAX_LENGTH = 4, 16
SPEAKER = np.float32([0.5, -1, 0, 2])


@functools.cache
def module(name):
    torch.manual_seed(0)
    return _SHAPES[name][0]().eval()


def bundle(exported, name):
    """`exported` is the fixture."""
    torch.manual_seed(0)
    options = {"example": tuple(map(torch.randn, _SHAPES[name][1])), "max_batch": MAX_BATCH}
    options |= {"state": {"h": "next"}} if name == "cell" else {"max_length": MAX_LENGTH}
    return exported(f"streams {name}", module(name), **options)


def steps(length, seed=0):
    return np.random.default_rng(seed).standard_normal((length, 5), np.float32)


def chunk(name, x):
    """Returns the inputs that push these steps. For the cell, there must be one."""
    if name == "cell":
        (x,) = x
    return {"x": x, "speaker": SPEAKER} if name == "conditioned" else {"x": x}


@torch.no_grad()
def whole(name, x):
    """Returns the outputs for one whole sequence, with a `y` for each step."""
    x, model = torch.tensor(x)[None], module(name)
    if name == "cell":
        outputs = [{"next": torch.zeros(1, 6)}]
        for step in x.unbind(1):
            outputs.append(model(step, outputs[-1]["next"]))
        y = torch.cat([each["y"] for each in outputs[1:]])
        return {"y": y.numpy(), "next": outputs[-1]["next"][0].numpy()}
    more = {"conditioned": [torch.tensor(SPEAKER)[None]], "stateful": [torch.zeros(2, 1, 6)]}
    outputs = model(x, *more.get(name, []))
    return {key: out.select(int(key == "next"), 0).numpy() for key, out in outputs.items()}


def assert_continues(name, outputs, x, start):
    """Checks what a push of `x[start:]` returned, on a stream that had taken `x[:start]`."""
    expected = whole(name, x)
    expected["y"] = expected["y"][start] if name == "cell" else expected["y"][start:]
    assert list(outputs) == list(expected)
    for key, values in expected.items():
        np.testing.assert_allclose(outputs[key], values, rtol=0, atol=1e-5, strict=True)


def with_swapped_states(tagger, target):
    """Copies the tagger's bundle, with each layer's state fed to the other layer."""

    def swap(manifest):
        states = manifest["stream"]["states"]
        states["hidden.0"], states["hidden.1"] = states["hidden.1"], states["hidden.0"]

    return resealed(tagger, target, swap)
