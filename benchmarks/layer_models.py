"""Whole models with the shapes of published ones, and random weights.

Each has layers around its recurrence that the whole-network kernels cannot take, and none takes
lengths.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from rnnx.export import scan


class Segmenter(nn.Module):
    """Labels each frame with its speakers: a convolution, 4 BiLSTM layers, and a small network."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.front = nn.Conv1d(40, 60, 5, padding=2)
        self.rnn = nn.LSTM(60, units, 4, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(nn.Linear(2 * units, units), nn.LeakyReLU(), nn.Linear(units, 7))

    def forward(self, x: Tensor) -> Tensor:
        steps, _ = self.rnn(functional.leaky_relu(self.front(x.transpose(1, 2))).transpose(1, 2))
        return functional.log_softmax(self.head(steps), dim=-1)


class SpeakerEncoder(nn.Module):
    """Gives an utterance a vector of unit length, from the last state of 3 LSTM layers."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.rnn = nn.LSTM(40, units, 3, batch_first=True)
        self.head = nn.Linear(units, units)

    def forward(self, x: Tensor) -> Tensor:
        _, (states, _) = self.rnn(x)
        return functional.normalize(self.head(states[-1]).relu())


class LineReader(nn.Module):
    """Scores the characters at each column of a line of text: a convolution, and a BiLSTM."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.front = nn.Conv1d(32, units, 3, padding=1)
        self.rnn = nn.LSTM(units, units, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * units, 37)

    def forward(self, x: Tensor) -> Tensor:
        steps, _ = self.rnn(self.front(x.transpose(1, 2)).relu().transpose(1, 2))
        return functional.log_softmax(self.head(steps), dim=-1)


class Denoiser(nn.Module):
    """Gives each band of each frame a gain. It takes and returns the state of its 2 GRU layers."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.front = nn.Linear(64, units)
        self.rnn = nn.GRU(units, units, 2, batch_first=True)
        self.head = nn.Linear(units, 64)

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        steps, state = self.rnn(self.front(x).relu(), state)
        return self.head(steps).sigmoid(), state


class PlainDenoiser(Denoiser):
    """Has `nn.RNN` layers, whose steps are the cheapest, so all else in a call counts for most."""

    def __init__(self, units: int) -> None:
        super().__init__(units)
        self.rnn = nn.RNN(units, units, 2, batch_first=True)  # type: ignore[assignment]


class HandWritten(nn.Module):
    """Loops over a cell of its own, so no layer is ours, and only our overhead shows."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.front, self.cell = nn.Linear(64, units), nn.Linear(units, units)

    def forward(self, x: Tensor) -> Tensor:
        def step(state: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
            state = functional.softsign(given + self.cell(state))
            return state, state

        first = x.new_zeros(x.size(0), self.cell.in_features)
        steps: Tensor = scan(step, first, self.front(x).transpose(0, 1))[1]
        return steps.transpose(0, 1)


@dataclass(frozen=True)
class Shape:
    """A model, and the batches that it is timed on, each as its rows and its longest row."""

    name: str
    kind: type[nn.Module]
    features: int
    units: int
    even: tuple[tuple[int, int], ...]
    ragged: tuple[tuple[int, int], ...] = ()

    def build(self) -> nn.Module:
        torch.manual_seed(0)
        return self.kind(self.units).eval()

    def arguments(self, rows: int, steps: int) -> dict[str, Tensor]:
        """Returns random arguments of `forward`. A state has its rows on its second axis."""
        x = {"x": torch.randn(rows, steps, self.features)}
        has_state = issubclass(self.kind, Denoiser)
        return x | {"state": torch.rand(2, rows, self.units) - 0.5} if has_state else x


SHAPES = (
    Shape("4 x BiLSTM 128", Segmenter, 40, 128, ((1, 589), (32, 589)), ((32, 589),)),
    Shape("3 x LSTM 256", SpeakerEncoder, 40, 256, ((1, 160), (16, 160)), ((16, 160),)),
    Shape("BiLSTM 256", LineReader, 32, 256, ((1, 64), (16, 64)), ((16, 64),)),
    Shape("2 x GRU 256", Denoiser, 64, 256, ((1, 200), (64, 1)), ((16, 200),)),
)
# These have the least to gain: short calls, narrow layers, the cheapest cell, and none of ours.
HARD_SHAPES = (
    Shape("2 x GRU 24", Denoiser, 64, 24, ((1, 400), (32, 50))),
    Shape("2 x RNN 128", PlainDenoiser, 64, 128, ((1, 100), (128, 1), (32, 50))),
    Shape("Own cell 128", HandWritten, 64, 128, ((1, 100), (32, 50))),
)
