"""A function mode that runs a user's module in one precision, and records what it does."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from rnnx.export.sources.known_values import writes_in_place
from rnnx.export.tracing.patch_ops import force_float32

_RECURRENT_OPS = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class RunMode(TorchFunctionMode):
    """Keeps a run in float64 (if `exact`) or float32, and records what recurrent layers receive."""

    def __init__(self, exact: bool, forward_only: bool = False) -> None:
        super().__init__()
        self.exact, self._forward_only = exact, forward_only
        self.steps: list[int] = []  # The steps of each recurrent layer, in the order of the calls.
        self.calls = 0  # How many operations the module ran.
        self.rows: set[int] = set()  # The batch sizes of those layers.
        self.lengths: list[list[int]] = []  # The sorted lengths of each packed sequence.
        self.sizes: set[int] = set()  # The number of values in each tensor that was computed.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.exact:
            return self._record(*force_float32(func, args, kwargs))
        name = getattr(func, "__name__", "")
        if name.startswith("__get"):  # An attribute or a view may be assigned through: do not copy.
            return func(*args, **kwargs or {})
        # Widen the float32 tensors that the module makes or holds, except one that is written to.
        in_place = writes_in_place(name)
        rest, kwargs = _to_float64(args[in_place:]), _to_float64(kwargs)
        func = Tensor.double if func is Tensor.float else func
        result = self._record(func, (*args[:in_place], *rest), kwargs)
        return _to_float64(result) if isinstance(result, Tensor) and not in_place else result

    def _record(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        if name == "_pack_padded_sequence":
            self.steps.append(time := args[0].shape[int(args[2])])
            self.lengths.append(sorted(args[1].tolist()))
            if max(self.lengths[-1]) > time:  # PyTorch would not check.
                raise ValueError(f"a length is past the padded length, {time}")
        elif name in _RECURRENT_OPS and isinstance(args[3], bool):  # Padded input, not packed.
            self.steps.append(args[0].shape[int(args[8])])
            self.rows.add(args[0].shape[not args[8]])
            if self._forward_only and args[7]:
                args = (*args[:2], _without_backward_input(args[2], args[4]), *args[3:])
        elif name in _RECURRENT_OPS:
            self.steps.append(len(args[1]))
            self.rows.add(int(args[1][0]))
            _check_packed(*args)
            if self._forward_only and args[8]:
                args = (*args[:3], _without_backward_input(args[3], args[5]), *args[4:])
        elif name.removesuffix("_cell") in _RECURRENT_OPS:
            self.rows.add(len(args[0]))
        result, self.calls = func(*args, **kwargs or {}), self.calls + 1
        if isinstance(first := result[0] if type(result) is tuple and result else result, Tensor):
            self.sizes.add(first.numel())
        return result


def _without_backward_input(weights: list[Tensor], layers: int) -> list[Tensor]:
    """Zeroes the backward input weights, which start the second half of each layer's weights."""
    each = len(weights) // layers
    return [torch.zeros_like(w) if i % each == each // 2 else w for i, w in enumerate(weights)]


def _check_packed(data: Tensor, sizes: Tensor, states: Any, weights: Any, *options: Any) -> None:
    """Checks a packed call's shapes, since PyTorch's LSTM would read out of bounds instead."""
    _, depth, _, _, bidirectional = options
    gates, width = weights[1].shape
    rows = depth * (2 if bidirectional else 1), int(sizes[0])
    wanted = [(int(sizes.sum()), weights[0].shape[1]), (*rows, width), (*rows, gates // 4)]
    for tensor, shape in zip([data, *tree_leaves(states)], wanted, strict=False):
        if tensor.shape != shape:
            raise ValueError(f"a recurrent layer takes {list(shape)}, not {list(tensor.shape)}")


def _to_float64(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.double() if value.dtype == torch.float32 else value
    if type(value) in (tuple, list):
        return type(value)(map(_to_float64, value))
    if type(value) is dict:
        return {key: _to_float64(part) for key, part in value.items()}
    return torch.float64 if value is torch.float32 else value
