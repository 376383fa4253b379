"""Sequences whose length is symbolic, such as `x.unbind(1)` or the list that a loop has filled.

A `Run` describes the elements. In the user's lists and tuples, two `End` objects stand for it. So
Python's own `+`, `insert`, `reverse` and `[::-1]` keep working, and the order of the two shows the
direction.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import SymInt, Tensor
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from rnnx.export.tracing.control_flow.context import Size, Unsupported
from rnnx.export.tracing.control_flow.indexing import take
from rnnx.export.tracing.control_flow.scalars import (
    NUMBERS,
    as_number,
    as_size,
    as_tensor,
    at_least,
    constant,
    expression,
    is_at_least,
    is_unknown,
)


@dataclass(frozen=True, eq=False)
class Column:
    """Element `i` is `source` at `start + stride * i`, or with no source that number itself."""

    source: Tensor | None
    axis: int = 0
    start: Size = 0
    stride: Size = 1
    width: int | None = None  # If set, an element is a block of this many steps, as from `split`.
    is_number: bool = False  # Whether Python had an int here, as from `.item()`.
    is_padded: bool = False  # Whether each element was a list of its own length.

    def at(self, index: Size) -> Any:
        place = self.start + self.stride * index
        if self.source is None:
            return place
        if self.is_padded:
            raise Unsupported("uses lists of different lengths, which can only be returned")
        before = (slice(None),) * self.axis
        if self.width:
            return self.source[(*before, slice(place * self.width, (place + 1) * self.width))]
        source = self.source
        if not is_at_least(source.shape[self.axis], 1):  # A discarded pass needs a step to read.
            shape = [1 if axis == self.axis else size for axis, size in enumerate(source.shape)]
            source = torch.cat([source, source.new_zeros(shape)], self.axis)
        element = take(source, self.axis, place)
        return as_number(element) if self.is_number else element

    def gathered(self, indices: Tensor) -> Tensor:
        places = indices if expression(self.stride) == 1 else indices * self.stride
        places = places if expression(self.start) == 0 else places + self.start
        if self.source is None:
            return places
        if self.width not in (None, 1):
            raise Unsupported("joins blocks again that no loop has worked on")
        steps = self.source.movedim(self.axis, 0)
        return take(steps.unsqueeze(self.axis + 1) if self.width else steps, 0, places)

    def first(self, count: Size) -> Tensor:
        """Returns that many elements, stacked."""
        if self.source is not None and not self.width and expression(self.stride) == 1:
            whole = expression(self.source.shape[self.axis]) == expression(count)
            if whole and expression(self.start) == 0:
                return self.source.movedim(self.axis, 0)
        return self.gathered(torch.arange(as_size(count)))


@dataclass(frozen=True, eq=False)
class Run:
    count: Size
    element: Any  # A `Column`, or a nest of them and of constants.
    bound: Size | None = None  # The largest count, where the count depends on data.

    def at(self, index: Size) -> Any:
        if self.element is UNAVAILABLE:
            raise Unsupported(
                "reads all that a loop has collected so far, or an element far from the last. "
                "Keep a running result, such as a sum or the last few steps, in a variable"
            )
        return tree_map_only(Column, lambda column: column.at(index), self.element)

    def part(self, start: Size, count: Size, stride: int = 1) -> "Run":
        def moved(column: Column) -> Column:
            first = column.start + column.stride * start
            return replace(column, start=first, stride=column.stride * stride)

        bound = self.most if is_unknown(count) else None
        return Run(count, tree_map_only(Column, moved, self.element), bound)

    def reversed(self) -> "Run":
        return self.part(self.count - 1, self.count, -1)

    @property
    def most(self) -> Size | None:
        return self.bound if is_unknown(self.count) else self.count

    @property
    def is_blocks(self) -> bool:
        """Whether an element may be a block of steps, or say where one starts."""
        columns = [leaf for leaf in tree_leaves(self.element) if isinstance(leaf, Column)]
        return any(expression(c.width or c.stride) not in (1, -1) for c in columns)

    def ends(self) -> list[Any]:
        return [End(self, is_first=True), End(self, is_first=False)]


UNAVAILABLE = object()  # The element of a run that a loop is still adding to.


@dataclass(frozen=True, eq=False)
class End:
    run: Run
    is_first: bool

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(_UNSEEN_USE)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else Unsupported(_UNSEEN_USE)


_UNSEEN_USE = (
    "uses a list of steps in a way that export cannot follow. Loop over it with `for`, in a "
    "function that has a source file and does not yield or return in the loop, or stack it"
)


def holds_run(value: Any) -> bool:
    return type(value) in (list, tuple) and any(type(item) is End for item in value)


def segments(items: Sequence[Any]) -> Iterator[Any]:
    """Yields a list's elements, with a `Run` for each pair of ends."""
    remaining = iter(items)
    for item in remaining:
        if type(item) is not End:
            yield item
        elif type(other := next(remaining, None)) is End and other.run is item.run:
            yield item.run if item.is_first else item.run.reversed()
        else:
            raise Unsupported(_UNSEEN_USE)


def length(items: Sequence[Any]) -> Size:
    return sum(part.count if isinstance(part, Run) else 1 for part in segments(items))


def counting(start: Size, stop: Size, step: Size) -> Run:
    """Returns `range(start, stop, step)`."""
    span, stride = (stop - start, step) if step > 0 else (start - stop, -step)
    count = span if expression(stride) == 1 else (span + stride - 1) // stride
    count = at_least(count, 0) if is_unknown(count) or isinstance(count, int) else count
    return Run(count, Column(None, start=start, stride=step))


def as_run(items: Sequence[Any]) -> Run:
    """Returns one run for a list, whose elements must all have one structure and shape."""
    parts = list(segments(items))
    if len(parts) == 1 and isinstance(parts[0], Run):
        return parts[0]
    runs = [part for part in parts if isinstance(part, Run)]

    def joined(*leaves: Any) -> Any:
        if all(leaf is leaves[0] for leaf in leaves) and not isinstance(leaves[0], Tensor):
            return leaves[0]
        if all(type(leaf) is int for leaf in leaves):
            stride = leaves[1] - leaves[0]
            if all(leaf == leaves[0] + stride * i for i, leaf in enumerate(leaves)):
                return Column(None, start=leaves[0], stride=stride)
        own = [
            replace(part, element=leaf).ends() if isinstance(part, Run) else [leaf]
            for part, leaf in zip(parts, leaves, strict=True)
        ]
        is_number = isinstance(leaves[0], int | SymInt) or getattr(leaves[0], "is_number", False)
        return Column(stacked([item for each in own for item in each]), is_number=is_number)

    if any(run.element is UNAVAILABLE for run in runs):
        return Run(length(items), UNAVAILABLE)
    element = tree_map(joined, *(part.element if isinstance(part, Run) else part for part in parts))
    bounds: list[Size] = [run.most for run in runs]
    known = all(bound is not None for bound in bounds)
    return Run(length(items), element, len(parts) - len(runs) + sum(bounds) if known else None)


def _column(run: Run) -> Column:
    if isinstance(run.element, Column):
        return run.element
    if isinstance(run.element, (Tensor, *NUMBERS)):
        return Column(as_tensor(run.element)[None], stride=0)
    if type(run.element) in (list, tuple) and all(type(c) is Column for c in run.element):
        columns = [column.first(run.count) for column in run.element]
        return Column(torch.stack(columns, 1))
    run.at(0)
    raise Unsupported("joins a list whose elements are not tensors")


def stacked(items: Sequence[Any]) -> Tensor:
    """Returns `torch.stack(items)`."""
    pieces = [
        _column(part).first(part.count) if isinstance(part, Run) else as_tensor(part)[None]
        for part in segments(items)
    ]
    return _joined(pieces, 0)


def concatenated(items: Sequence[Any], axis: int) -> Tensor:
    """Returns `torch.cat(items, axis)`."""

    def flat(run: Run) -> Tensor:
        steps = _column(run).first(run.count)
        at = axis % (steps.ndim - 1)
        steps = steps.movedim(0, at)
        is_single = expression(steps.shape[at + 1]) == 1
        return steps.squeeze(at + 1) if is_single else steps.flatten(at, at + 1)

    return _joined([flat(p) if isinstance(p, Run) else p for p in segments(items)], axis)


def _joined(pieces: list[Tensor], axis: int) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, axis)


def padded(items: Sequence[Any], width: Size) -> Tensor:
    """Returns `torch.stack(items)`, filled up with zeros. No shape here depends on data."""
    positions, start, result = torch.arange(width), 0, None
    for part in segments(items):
        run = part if isinstance(part, Run) else Run(1, part)
        within, count = positions - as_tensor(start), as_tensor(run.count)
        values = _column(run).gathered(torch.minimum(within, count - 1).clamp(min=0))
        inside = ((within >= 0) & (within < count))[(..., *[None] * (values.ndim - 1))]
        result = torch.where(inside, values, torch.zeros_like(values) if result is None else result)
        start += run.count
    assert result is not None
    return result


def item(items: Sequence[Any], index: Any) -> Any:
    """Returns `items[index]`, for a number or a slice."""
    if isinstance(index, slice):
        return _sliced(items, index)
    index, total = as_number(index), length(items)
    from_end = index if isinstance(index, int) and index < 0 else constant(index - total)
    for place, ordered in (index, items), (from_end, items[::-1]):
        if isinstance(place, int) and (place < 0) == (ordered is not items):
            place = max(place, ~place)
            if place < len(ordered) and not holds_run(list(ordered[: place + 1])):
                return ordered[place]
    is_negative = index < 0 if isinstance(index, int) else constant(index < 0)
    return as_run(items).at(index + total if is_negative else index)


def _sliced(items: Sequence[Any], part: slice) -> Any:
    start, stop, step = as_number(part.start), as_number(part.stop), part.step or 1
    if start is None and stop is None and step in (1, -1):
        return items[::step]
    if step == 1 and (head := items if stop is None else _cut(items, stop)[0]) is not None:
        from_front = length(items) + start if isinstance(start, int) and start < 0 else start
        if (middle := head if start is None else _cut(head, from_front)[1]) is not None:
            return type(items)(middle)  # type: ignore[call-arg]
    run = as_run(items)

    def place(end: Any, default: Size) -> Size:
        if end is None:
            return default
        end = end + run.count if isinstance(end, int) and end < 0 else end
        last = run.count - (step < 0)
        return end if is_at_least(last - end, 0) else torch.sym_min(end, last)

    first, last = (0, run.count) if step > 0 else (run.count - 1, -1)
    first = place(start, first)
    return type(items)(run.part(first, counting(first, place(stop, last), step).count, step).ends())  # type: ignore[call-arg]


def _cut(items: Sequence[Any], place: Size) -> tuple[list[Any], list[Any]] | tuple[None, None]:
    """Splits a list, if the place is in one run or between the same two items at every size."""
    place = length(items) + place if isinstance(place, int) and place < 0 else place
    at = 0
    for part in segments(items):
        if constant(place) == 0:
            break
        if not isinstance(part, Run):
            at, place = at + 1, place - 1
        elif is_at_least(place - part.count, 0):
            at, place = at + 2, place - part.count
        elif is_at_least(place, 0) and is_at_least(part.count - place, 0):
            before, after = part.part(0, place), part.part(place, part.count - place)
            return [*items[:at], *before.ends()], [*after.ends(), *items[at + 2 :]]
        else:
            return None, None
    return (list(items[:at]), list(items[at:])) if is_at_least(place, 0) else (None, None)


def zipped(runs: Sequence[Run]) -> Run:
    count = runs[0].count
    for run in runs[1:]:
        if not is_at_least(run.count - count, 0):
            shorter = is_at_least(count - run.count, 0)
            count = run.count if shorter else torch.sym_min(count, run.count)
    bound = next((run.most for run in runs if run.most is not None), None)
    return Run(count, tuple(run.element for run in runs), bound)


def from_nested(value: Any) -> Tensor:
    """Returns `torch.tensor(value)`, for nested lists that may hold runs, symbols and tensors."""
    if not isinstance(value, list | tuple):
        return as_tensor(value)
    if holds_run(value):
        return stacked(value)
    return torch.stack([from_nested(each) for each in value])


def is_symbolic(value: Any) -> bool:
    """Returns whether nested lists hold anything that only `from_nested` can convert."""
    if isinstance(value, list | tuple):
        return any(map(is_symbolic, value))
    return type(value) is End or isinstance(value, FakeTensor) or is_unknown(value)
