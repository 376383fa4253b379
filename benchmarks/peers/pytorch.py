"""PyTorch's own layers, rebuilt from the bundle's weights, with no checks around them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from rnnx.benchmarks.peers import Peer
from rnnx.benchmarks.peers.warming import warmed
from rnnx.runtime.bundle.manifest import Layer
from rnnx.runtime.bundle.reader import WEIGHTS, Bundle
from rnnx.runtime.errors import Unavailable
from rnnx.runtime.inputs.ragged import Array

_SIDES = ("forward", "backward")
_PARTS = ("input.weight", "recurrent.weight", "input.bias", "recurrent.bias")

# Runs a layer's two directions, which do not depend on each other, and returns their outputs.
Both = Callable[[Callable[[], Tensor], Callable[[], Tensor]], list[Tensor]]


def in_series(forward: Callable[[], Tensor], backward: Callable[[], Tensor]) -> list[Tensor]:
    return [forward(), backward()]


class PaddedBatch:
    """A padded batch, with everything that follows from its lengths worked out beforehand."""

    def __init__(self, x: Array, lengths: Array, device: str = "cpu") -> None:
        # Packing wants its lengths on the host.
        self.x, self.lengths = torch.from_numpy(x), torch.from_numpy(lengths).long()
        self.ragged = bool(lengths.min() < x.shape[1])
        self.ends = self.lengths.to(device)[:, None]
        self.derive()

    def derive(self) -> None:
        """Computes masks and indices from `ends`, so that one CUDA graph can serve any lengths."""
        (rows, time), ends = self.x.shape[:2], self.ends
        steps = torch.arange(time, device=ends.device)
        self.padding = steps >= ends
        self.last = (torch.arange(rows, device=ends.device), ends[:, 0] - 1)
        self.flip = (self.last[0][:, None], (ends - 1 - steps) % time)


class _Layer:
    def __init__(self, layer: Layer, weights: dict[str, Tensor], prefix: str) -> None:
        self.layer, self.weights, self.prefix = layer, weights, prefix
        sides = _SIDES[: layer["directions"]]
        self.rnn = self._module(sides)
        self.one_way = [self._module((side,)) for side in sides]

    def _module(self, sides: tuple[str, ...]) -> Callable[[Any, int], Any]:
        tensors = [self.weights[f"{self.prefix}.{s}.{part}"] for s in sides for part in _PARTS]
        kind = nn.LSTM if self.layer["cell"] == "lstm" else nn.GRU
        rnn = kind(
            tensors[0].shape[1],
            self.layer["hidden"],
            batch_first=True,
            bidirectional=len(sides) > 1,
            device=tensors[0].device,
            dtype=tensors[0].dtype,
        ).eval()
        rnn.load_state_dict(dict(zip(rnn.state_dict(), tensors, strict=True)))
        if f"{self.prefix}.forward.state" not in self.weights:
            return lambda x, _: rnn(x)[0]
        state = torch.stack([self.weights[f"{self.prefix}.{side}.state"] for side in sides])

        def from_state(x: Any, rows: int) -> Any:
            first = state[:, None].expand(-1, rows, -1).contiguous()
            return rnn(x, (first, torch.zeros_like(first)) if kind is nn.LSTM else first)[0]

        return from_state

    def __call__(self, x: Tensor, batch: PaddedBatch, packed: bool, both: Both) -> Tensor:
        out: Tensor
        if packed:
            steps = self.rnn(pack_padded_sequence(x, batch.lengths, batch_first=True), len(x))
            out, _ = pad_packed_sequence(steps, batch_first=True)
        elif batch.ragged and len(self.one_way) == 2:
            # Packing turns oneDNN off. Flipping each row within its length keeps it on.
            forward, backward = self.one_way
            sides = both(
                lambda: forward(x, len(x)), lambda: backward(x[batch.flip], len(x))[batch.flip]
            )
            out = torch.cat(sides, dim=2)
        else:
            out = self.rnn(x, len(x))
        return torch.add(*out.chunk(2, dim=2)) if self.layer["merge"] == "sum" else out


class Network:
    def __init__(
        self, bundle: Bundle, device: str = "cpu", dtype: torch.dtype = torch.float32
    ) -> None:
        if bundle.manifest.network is None:
            raise Unavailable("the bundle does not hold the module, nor a description of it")
        self.network, self.dtype = bundle.manifest.network, dtype
        self.weights = {
            name: torch.tensor(weight, device=device, dtype=dtype)
            for name, weight in bundle.tensors(WEIGHTS).items()
        }
        self.layers = [
            _Layer(layer, self.weights, f"layers.{index}")
            for index, layer in enumerate(self.network["layers"])
        ]

    def prepare(self, x: Array, lengths: Array, packed: bool) -> Callable[[], Array]:
        batch = PaddedBatch(x, lengths)
        return lambda: self.run(batch.x, batch, packed).numpy()

    @torch.inference_mode()
    def run(self, x: Tensor, batch: PaddedBatch, packed: bool, both: Both = in_series) -> Tensor:
        weights, head = self.weights, self.network["head"]
        x = embedding(x, weights["embedding"]) if "embedding" in weights else x.to(self.dtype)
        x = out = x if x.ndim == 3 else x.reshape(*x.shape[:2], -1)
        for layer in self.layers:
            out = layer(out, batch, packed, both)
        if head == "attention":
            scored = out.tanh() if self.network.get("tanh_states", True) else out
            energy = linear(scored, weights["attention.weight"]).squeeze(2)
            if batch.ragged:
                energy.masked_fill_(batch.padding, -torch.inf)
            out = (energy.softmax(dim=1)[:, None] @ out).squeeze(1)
            out = out.tanh() if self.network.get("tanh_pooled", True) else out
        elif head == "final":
            hidden = self.network["layers"][-1]["hidden"]
            out = torch.cat([out[:, :, :hidden][batch.last], out[:, 0, hidden:]], dim=1)
        elif self.network["append_input"]:
            out = torch.cat([out, x], dim=2)
        if "linear" in self.network:
            out = linear(out, weights["linear.weight"], weights["linear.bias"])
        return out


@contextlib.contextmanager
def using_settings(threads: int) -> Iterator[None]:
    """Sets PyTorch's threads and precision, which belong to the whole process, for a benchmark.

    TF32 is off, as it is for the engines: the comparison is at equal precision.
    """
    before = torch.get_num_threads(), torch.backends.cudnn.allow_tf32
    torch.set_num_threads(threads)
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.set_num_threads(before[0])
        torch.backends.cudnn.allow_tf32 = before[1]


def methods(bundle: Bundle, threads: int) -> Peer:
    network = Network(bundle)
    return f"PyTorch {torch.__version__.partition('+')[0]}", {
        "padded": warmed(functools.partial(network.prepare, packed=False), bundle.manifest),
        "packed": functools.partial(network.prepare, packed=True),
    }
