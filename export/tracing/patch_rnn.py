"""Traceable versions of PyTorch's recurrent layers and of its packing functions.

The shape of real packed data depends on the lengths, which a trace cannot follow. Here a packed
sequence keeps its padding: its data is `[time * batch, ...]`, and its `batch_sizes` tensor is the
key under which its lengths are stored. Per-step work on that data stays correct; the parity gate
rejects anything else. A single row is packed as PyTorch does it, so that a module may loop over its
`batch_sizes`.
"""

import contextvars
import functools
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from rnnx.export.graph.recurrent import GATE_ORDER, recurrence
from rnnx.export.tracing.control_flow.context import current
from rnnx.export.tracing.control_flow.scalars import expression
from rnnx.export.tracing.patch_builtins import as_vector, is_dynamic

OPERATORS = ("lstm", "gru", "rnn_tanh", "rnn_relu", "_pack_padded_sequence", "_pad_packed_sequence")


@dataclass
class RnnPatches:
    # Whether unpacking trims to the longest row, as PyTorch's does. That shape depends on data,
    # which TensorRT may refuse, so export tries without it first.
    trim: bool
    trim_matters: bool = False  # Set once the module unpacks without `total_length`.
    # Maps the id of `batch_sizes` to that tensor (to keep its id), the lengths and the steps.
    packings: dict[int, tuple[Tensor, Tensor, int]] = field(default_factory=dict)

    def pack_padded_sequence(
        self, input: Tensor, lengths: Any, batch_first: bool, enforce_sorted: bool
    ) -> rnn.PackedSequence:
        steps, lengths = input.transpose(0, 1) if batch_first else input, as_vector(lengths).long()
        time = steps.shape[0]
        torch._check(lengths.shape[0] == steps.shape[1])  # noqa: SLF001  It has no public name.
        if is_dynamic(steps.shape[1]) or steps.shape[1] != 1:
            key = (torch.arange(time)[:, None] < lengths).sum(dim=1)
        else:
            steps = _first_steps(steps, lengths)
            key = torch.ones(steps.shape[0], dtype=torch.int64)
            current().ones[id(key)] = key
        self.packings[id(key)] = key, lengths, time
        order = None if enforce_sorted else torch.arange(steps.shape[1])
        return rnn.PackedSequence(steps.flatten(0, 1), key, order, order)

    def pad_packed_sequence(
        self, sequence: rnn.PackedSequence, batch_first: bool, fill: float, total_length: Any
    ) -> tuple[Tensor, Tensor]:
        steps, lengths = self._padded(sequence)
        steps = resized(steps, 0, self.packings[id(sequence.batch_sizes)][2])
        real = torch.arange(steps.shape[0])[:, None] < lengths
        steps = steps.masked_fill(~real[(..., *[None] * (steps.ndim - 2))], fill)
        if total_length is None:
            self.trim_matters = True
            if self.trim:
                steps = _first_steps(steps, lengths)
        else:
            steps = resized(steps, 0, total_length, fill)
        return steps.transpose(0, 1) if batch_first else steps, lengths

    def forward(self, layer: nn.RNNBase, input: Any, hx: Any = None) -> tuple[Any, Any]:
        states = [] if hx is None else [hx] if isinstance(hx, Tensor) else list(hx)
        if isinstance(input, rnn.PackedSequence):
            steps, finals = recurrence(layer, *self._padded(input), states)
            steps = input._replace(data=steps.flatten(0, 1))  # type: ignore[assignment]
        elif input.ndim == 2:
            steps, finals = recurrence(layer, input[:, None], None, [s[:, None] for s in states])
            steps, finals = steps[:, 0], [final[:, 0] for final in finals]
        else:
            time = int(layer.batch_first)
            steps, finals = recurrence(layer, input.transpose(0, time), None, states)
            steps = steps.transpose(0, time)
        return steps, tuple(finals) if layer.mode == "LSTM" else finals[0]

    def operator(self, name: str, *given: Any) -> tuple[Tensor, ...]:
        """Does the work of an operator under these layers, which TorchScript calls directly."""
        if name == "_pack_padded_sequence":
            return tuple(self.pack_padded_sequence(*given, enforce_sorted=True)[:2])  # type: ignore[misc]
        if name == "_pad_packed_sequence":
            data, key, batch_first, fill, total = given
            total = None if expression(total) == expression(key.shape[0]) else total
            return self.pad_packed_sequence(rnn.PackedSequence(data, key), batch_first, fill, total)
        is_packed = not isinstance(given[3], bool)
        steps = rnn.PackedSequence(*given[:2]) if is_packed else given[0]
        state, weights, bias, layers, _, _, both_ways = given[1 + is_packed : 8 + is_packed]
        sides = ["", "_reverse"][: 1 + both_ways]
        kinds = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * bias]
        kinds += ["weight_hr"] * (projects := len(weights) > len(kinds) * len(sides) * layers)
        names = [f"{kind}_l{n}{side}" for n in range(layers) for side in sides for kind in kinds]
        layer: Any = types.SimpleNamespace(**dict(zip(names, weights, strict=True)))
        layer.mode, layer.num_layers, layer.bidirectional = name.upper(), layers, both_ways
        layer.bias, layer.batch_first = bias, not is_packed and given[8]
        layer.hidden_size = weights[1].shape[0] // len(GATE_ORDER[layer.mode])
        layer.proj_size = weights[1].shape[1] * projects
        steps, finals = self.forward(layer, steps, state)
        return steps.data if is_packed else steps, *(finals if name == "lstm" else [finals])

    def _padded(self, sequence: rnn.PackedSequence) -> tuple[Tensor, Tensor]:
        if (packing := self.packings.get(id(sequence.batch_sizes))) is None:
            raise ValueError("this PackedSequence's batch_sizes are not from pack_padded_sequence")
        key, lengths, _ = packing
        return sequence.data.reshape(
            key.shape[0], lengths.shape[0], *sequence.data.shape[1:]
        ), lengths


def _first_steps(steps: Tensor, lengths: Tensor) -> Tensor:
    """Trims the first axis to the longest row."""
    longest = lengths.max().item()
    torch._check(longest >= 1)  # noqa: SLF001  It has no public name.
    torch._check(longest <= steps.shape[0])  # noqa: SLF001  It has no public name.
    return steps.narrow(0, 0, longest)  # type: ignore[arg-type]


def resized(steps: Tensor, axis: int, size: Any, fill: float = 0) -> Tensor:
    """Returns the tensor cut or padded to this size along an axis."""
    size = size.item() if isinstance(size, Tensor) else size
    if torch.fx.experimental.symbolic_shapes.statically_known_true(size == steps.shape[axis]):
        return steps
    more = steps.new_full((*steps.shape[:axis], size, *steps.shape[axis + 1 :]), fill)
    return torch.cat([steps, more], axis).narrow(axis, 0, size)


ACTIVE: contextvars.ContextVar[RnnPatches | None] = contextvars.ContextVar("active", default=None)
# These copies keep the original code while the functions themselves are patched.
_ORIGINALS = {
    function.__name__: types.FunctionType(function.__code__, function.__globals__)
    for function in (rnn.pack_padded_sequence, rnn.pad_packed_sequence)
}


def patches() -> Iterator[tuple[Any, str, Any]]:
    """Yields an owner, an attribute and its value during a trace. They act only under `ACTIVE`."""
    # Users import these two by name, so their code is replaced, not the module's attribute.
    yield rnn.pack_padded_sequence, "__code__", _pack.__code__
    yield rnn.pad_packed_sequence, "__code__", _pad.__code__
    for kind in (nn.LSTM, nn.GRU, nn.RNN):
        yield kind, "forward", _forward(kind.forward)


def dispatch(name: str, *arguments: Any) -> Any:
    active = ACTIVE.get()
    return (getattr(active, name) if active else _ORIGINALS[name])(*arguments)


# The code of these two runs with PyTorch's globals and defaults, hence the local imports.
def _pack(input: Any, lengths: Any, batch_first: bool, enforce_sorted: bool) -> Any:
    from rnnx.export.tracing.patch_rnn import dispatch

    return dispatch("pack_padded_sequence", input, lengths, batch_first, enforce_sorted)


def _pad(sequence: Any, batch_first: bool, padding_value: float, total_length: Any) -> Any:
    from rnnx.export.tracing.patch_rnn import dispatch

    return dispatch("pad_packed_sequence", sequence, batch_first, padding_value, total_length)


def _forward(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def forward(self: nn.RNNBase, input: Any, hx: Any = None) -> Any:
        active = ACTIVE.get()
        return active.forward(self, input, hx) if active else original(self, input, hx)

    return forward
