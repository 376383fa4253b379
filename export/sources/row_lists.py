"""A list of rows or a packed sequence, which the graph takes as a padded tensor and lengths.

In a trace the list has one item, an `EachRow`, so a comprehension over it runs once for all rows.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import rnn
from torch.overrides import TorchFunctionMode

from rnnx.export.tracing.patch_builtins import EachElement, SymbolicList, is_dynamic

Form = Callable[[Tensor, Tensor], Any]  # It makes an argument of padded rows and their lengths.


def as_rows(value: Any) -> list[Tensor] | None:
    """Returns the items of a list that could be rows: arrays that differ at most in length."""
    if isinstance(value, rnn.PackedSequence):
        value = rnn.unpack_sequence(value.cpu())
    if type(value) is not list or len({type(row) for row in value}) != 1:
        return None
    if not isinstance(value[0], Tensor | np.ndarray | list):
        return None
    if isinstance(value[0], list) and not all(type(v) is int for row in value for v in row):
        return None
    rows = [torch.as_tensor(row).detach().cpu() for row in value]
    alike = len({(row.shape[1:], row.dtype) for row in rows}) == 1
    return rows if alike and all(row.ndim and row.numel() for row in rows) else None


def form_of(value: Any) -> Form:
    """Returns the function that gives rows the form of this argument, which `as_rows` accepts."""
    if isinstance(value, rnn.PackedSequence):
        in_order = value.sorted_indices is None
        return lambda steps, lengths: rnn.pack_padded_sequence(steps, lengths, True, in_order)
    return functools.partial(_unpadded, kind=type(value[0]))


def _unpadded(steps: Tensor, lengths: Tensor, kind: type) -> list[Any]:
    """Returns the list that the module takes, with rows of the type `kind`."""
    if not torch.compiler.is_exporting():
        rows = [row.narrow(0, 0, n) for row, n in zip(steps, lengths.tolist(), strict=True)]
        return [
            r.numpy() if kind is np.ndarray else r.tolist() if kind is list else r for r in rows
        ]
    if is_dynamic(steps.shape[0]):
        return [EachRow(steps, lengths)]
    length = lengths[0].item()
    torch._check(length >= 1)  # noqa: SLF001  It has no public name.
    torch._check(length <= steps.shape[1])  # noqa: SLF001  It has no public name.
    row = steps[0].narrow(0, 0, length)  # type: ignore[arg-type]
    return [SymbolicList(row) if kind is list else row]


class EachRow(EachElement):
    """Stands for every row of a list. Work on it must treat each step alike, as a lookup does."""

    def __init__(self, steps: Tensor, lengths: Tensor) -> None:
        super().__init__(steps)
        self.lengths = lengths
        self.shape = (EachElement(lengths), *steps.shape[2:])
        self.dtype, self.device, self.ndim = steps.dtype, steps.device, steps.ndim - 1

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def apply(self, operation: Callable[..., Tensor], swapped: bool, other: Any) -> "EachRow":
        return _on_steps(operation, *((other, self) if swapped else (self, other)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(_on_steps, getattr(Tensor, name), self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _on_steps(func, *args, **kwargs or {})


def _on_steps(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> EachRow:
    """Calls a function of a row on the steps of all rows at once."""
    rows = next((each for each in args if isinstance(each, EachRow)), None)
    if rows is None:
        raise TypeError("a list of rows can only be padded or packed")
    flat = [each.vector.flatten(0, 1) if isinstance(each, EachRow) else each for each in args]
    return EachRow(function(*flat, **kwargs).unflatten(0, rows.vector.shape[:2]), rows.lengths)


class RowListOps(TorchFunctionMode):
    """Pads a list of rows in a trace, where PyTorch's own function would fix their lengths."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.tensor, torch.as_tensor) and isinstance(args[0], EachRow):
            return args[0].to((kwargs or {}).get("dtype") or args[0].dtype)
        if func is torch.as_tensor and type(args[0]) is list:
            func = torch.tensor  # Only this one takes symbolic lengths.
        if getattr(func, "__name__", "") == "pad_sequence" and len(args[0]) == 1:
            return _padded(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def _padded(rows: Sequence[Any], batch_first: bool, fill: float, side: str = "right") -> Tensor:
    if isinstance(only := rows[0], Tensor):
        return only.unsqueeze(0 if batch_first else 1)
    if side != "right":
        raise ValueError("a batch of rows can be padded only on the right")
    packed = rnn.pack_padded_sequence(only.vector, only.lengths, batch_first=True)
    return rnn.pad_packed_sequence(packed, batch_first, fill)[0]
