"""Reads and writes a tensor at a loop's index, or at any other that the trace cannot know."""

from typing import Any

import torch
from torch import SymInt, Tensor

from rnnx.export.tracing.control_flow.context import Restart, Size, current, marker
from rnnx.export.tracing.control_flow.scalars import (
    as_number,
    as_tensor,
    constant,
    expression,
    is_unknown,
    loops_in,
    values_of,
)


def take(x: Tensor, axis: int, index: Any) -> Tensor:
    """Returns `x` at a number or a tensor of them, along an axis."""
    size = x.shape[axis]
    if isinstance(index, int) and isinstance(size, int):
        return x.select(axis, index)
    notes, loops = {}, loops_in(index)
    if len(loops) == 1 and not loops[0].may_idle and expression(loops[0].count) == expression(size):
        for backwards, each in enumerate([loops[0].index, size - 1 - loops[0].index]):
            if expression(index) == expression(each):  # The loop can scan this tensor itself.
                notes = {"loop": loops[0].number, "backwards": backwards}
    at = _safe(index, size)
    shape = (*x.shape[:axis], *at.shape, *x.shape[axis + 1 :])
    return marker("Take", [x, at], x.dtype, shape, axis=axis, **notes)


def read(x: Tensor, index: Any) -> Tensor | None:
    """Returns `x[index]`, or None if PyTorch can trace that as it is."""
    if (found := _split(x, index)) is None:
        return None
    axis, at, rest = found
    piece = take(x, axis, at)
    whole = all(isinstance(part, slice) and part == slice(None) for part in rest)
    return piece if whole else _read(piece, rest)


def written(x: Tensor, index: Any, value: Any) -> Tensor | None:
    """Returns a copy of `x` after `x[index] = value`, or None if PyTorch can trace that itself."""
    if (found := _split(x, index)) is None:
        return None
    axis, at, rest = found
    piece = take(x, axis, at)
    if (changed := written(piece, rest, value)) is None:
        changed = piece.clone()
        changed[_with_numbers(rest)] = as_tensor(value) if is_unknown(value) else value
    notes, loops = {}, loops_in(at)
    if loops and expression(at).diff(expression(loops[-1].index)).is_Integer:
        notes = {"distinct_in": loops[-1].number}  # No two passes write to one place.
    inputs = [x, _safe(at, x.shape[axis]), changed]
    return marker("Put", inputs, x.dtype, x.shape, axis=axis, **notes)


def _read(x: Tensor, index: tuple[Any, ...]) -> Tensor:
    return x[_with_numbers(index)] if (piece := read(x, index)) is None else piece


def _safe(index: Any, size: Size) -> Tensor:
    """Keeps an index inside its axis in a pass or on a side whose results are discarded."""
    at, loops = as_tensor(index).long(), current().loops
    inside = isinstance(index, SymInt) and constant((index < size) & (index >= -size))
    if not current().retraced or (inside and not any(loop.may_idle for loop in loops)):
        return at
    return torch.maximum(torch.minimum(at, as_tensor(size - 1)), as_tensor(-size))


def _is_scalar(part: Any) -> bool:
    is_integer = isinstance(part, Tensor) and part.dtype in (torch.int32, torch.int64)
    return is_unknown(part) or (is_integer and part.ndim == 0)


def _with_numbers(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    def converted(part: slice) -> slice:
        return slice(as_number(part.start), as_number(part.stop), part.step)

    return tuple(converted(part) if isinstance(part, slice) else part for part in parts)


def _split(x: Tensor, index: Any) -> tuple[int, Any, tuple[Any, ...]] | None:
    """Finds the first unknown part of an index. Returns its axis, its value and the other parts."""
    parts = list(index) if type(index) is tuple else [index]

    def axes(part: Any) -> int:
        is_mask = isinstance(part, Tensor) and part.dtype == torch.bool
        return part.ndim if is_mask else int(part is not None and part is not Ellipsis)

    for place, part in enumerate(parts):
        before, after = parts[:place], parts[place + 1 :]
        axis = sum(map(axes, before))
        if any(each is Ellipsis for each in before):
            axis = x.ndim - 1 - sum(map(axes, after))
        if _is_scalar(part):
            return axis, part, (*before, *after)
        if isinstance(part, slice) and (window := _window(part, x.shape[axis])) is not None:
            start, width = window
            if width == 1:
                return axis, start, (*before, None, *after)
            return axis, as_tensor(start) + torch.arange(width), (*before, slice(None), *after)
    return None


def _window(part: slice, size: Size) -> tuple[Size, int] | None:
    """Returns the start and the width of a slice that moves with a loop and keeps its width."""
    start, stop = part.start, part.stop
    if part.step not in (None, 1) or isinstance(start, Tensor) or isinstance(stop, Tensor):
        return None
    if stop is None or not (loops := loops_in(start)):
        return None
    width = constant(stop - start, without_last=1)
    if width is None or width < 1 or min(values_of(start) or [0]) < 0:
        return None
    fits = (stop - start == width) & (stop <= size)
    if loops[-1].count is None:  # The loop will be traced again once its count is known.
        return start, width
    if values_of(fits) is None:  # The size depends on data.
        return (start, width) if width == 1 else None
    if constant(fits):
        return start, width
    if constant(fits, without_last=1):
        raise Restart(loops[-1], last=True)  # The last block may be shorter.
    return None
