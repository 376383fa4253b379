"""The ways in which a value can change from one pass of a loop to the next.

Every value starts as `Fixed`. Each time that a traced pass contradicts its carrier, that is widened
to a more general one, and the pass is traced again.
"""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor
from torch.utils._pytree import tree_map

from rnnx.export.tracing.control_flow import sequences
from rnnx.export.tracing.control_flow.body import Body, Later
from rnnx.export.tracing.control_flow.branches import describe, same, same_shape
from rnnx.export.tracing.control_flow.context import Size, Unsupported, current, marker
from rnnx.export.tracing.control_flow.indexing import take
from rnnx.export.tracing.control_flow.scalars import (
    NUMBERS,
    as_number,
    as_tensor,
    constant,
    evaluate,
    expression,
    is_unknown,
    known_values,
    symbols,
    unknowns,
)
from rnnx.export.tracing.control_flow.sequences import UNAVAILABLE, Column, Run, holds_run
from rnnx.export.tracing.control_flow.state import UNBOUND, parts_of, with_parts
from rnnx.export.tracing.patch_builtins import wrapped_vector


class Mismatch(Unsupported):
    def __init__(self, before: Any, after: Any) -> None:
        super().__init__(
            f"starts a loop in which {describe(before)} becomes {describe(after)}, and what a "
            "graph's loop hands on must keep its shape and type. Start it at its full size"
        )


class Carrier(abc.ABC):
    @abc.abstractmethod
    def enter(self, body: Body) -> Any:
        """Returns the value at the start of any pass."""

    @abc.abstractmethod
    def widened(self, after: Any, left: bool) -> "Carrier":
        """Returns this carrier if a pass can end with that value, or else one that allows it."""

    @abc.abstractmethod
    def finish(self, body: Body, afters: Sequence[Any]) -> Later:
        """Takes the value at the end of each path, and returns the value after the loop."""


def _is_integer(value: Any) -> bool:
    return isinstance(value, int | SymInt) and not isinstance(value, bool)


def _starts_with(items: Sequence[Any], start: Sequence[Any]) -> bool:
    return len(items) >= len(start) and all(map(same, items, start))


class Fixed(Carrier):
    def __init__(self, initial: Any) -> None:
        self._initial = initial

    def enter(self, body: Body) -> Any:
        self._body = body
        return self._initial

    def widened(self, after: Any, left: bool) -> Carrier:
        initial = self._initial
        if same(initial, after):
            return self
        if initial is UNBOUND:
            return Last()
        if _is_integer(initial) and _is_integer(after) and not is_unknown(after - initial):
            return Counter(initial, after - initial)
        if isinstance(initial, (Tensor, *NUMBERS)) and isinstance(after, (Tensor, *NUMBERS)):
            return _for_tensor(initial, after)
        if type(initial) in (list, tuple) and type(after) is type(initial):
            for at_front, order in (False, slice(None)), (True, slice(None, None, -1)):
                if len(after) > len(initial) and _starts_with(after[order], initial[order]):
                    return Appended(initial, at_front, len(after) - len(initial))
        parts, others = parts_of(initial), parts_of(after)
        if parts is None or others is None or parts.keys() != others.keys():
            raise Mismatch(initial, after)
        children = {key: Fixed(part).widened(others[key], left) for key, part in parts.items()}
        changes = not all(isinstance(child, Fixed) for child in children.values())
        return Nest(initial, children) if changes else self

    def finish(self, body: Body, afters: Sequence[Any]) -> Later:
        return lambda: self._initial


def _for_tensor(initial: Any, after: Any) -> Carrier:
    if not isinstance(initial, Tensor):
        like, start = as_tensor(after), as_tensor(initial)
        if any(map(is_unknown, like.shape)):
            raise Mismatch(initial, after)
        start = start.to(torch.result_type(start, like)).expand(like.shape)
        return Carried(start, is_number=_is_integer(initial) and _is_integer(after))
    if same_shape(initial, as_tensor(after)):
        return Carried(initial.clone()).widened(after, False)  # A pass may write to `initial`.
    _, pieces, axis = current().joins.get(id(after), (None, (), 0))
    for at_front, place in (False, 0), (True, -1):
        if len(pieces) == 2 and pieces[place] is initial:
            return Concatenated(initial, at_front, axis % after.ndim, pieces[place + 1])
    raise Mismatch(initial, after)


class Carried(Carrier):
    """A tensor of one shape, or a number."""

    def __init__(self, initial: Tensor, is_number: bool = False) -> None:
        self._initial, self._is_number = initial, is_number
        self._body: Body | None = None

    def enter(self, body: Body) -> Any:
        if body is not self._body:
            self._body, self._value = body, body.carry(self._initial)
        return as_number(self._value) if self._is_number else self._value.clone()

    def widened(self, after: Any, left: bool) -> Carrier:
        if not isinstance(after, (Tensor, *NUMBERS)):
            raise Mismatch(self._initial, after)
        after = as_tensor(after)
        if not same_shape(self._initial, after):
            raise Mismatch(self._initial, after)
        dtype = torch.promote_types(self._initial.dtype, after.dtype)
        return self if dtype == self._initial.dtype else Carried(self._initial.to(dtype))

    def finish(self, body: Body, afters: Sequence[Any]) -> Later:
        following = as_tensor(body.merged(afters)).to(self._initial.dtype)
        final = body.hand_on(self._initial, self._value, following)
        return lambda: as_number(final()) if self._is_number else final()


class Counter(Carrier):
    """An integer that grows by the same amount in each pass, and so follows from the index."""

    def __init__(self, initial: Size, step: Size) -> None:
        self._initial, self._step = initial, step
        self._value: Size | None = None

    def enter(self, body: Body) -> Any:
        self._value = self._initial + self._step * body.index
        return self._value

    def widened(self, after: Any, left: bool) -> Carrier:
        if self._value is None:  # It has not been traced yet.
            return self
        if same(after, self._value + self._step) or (left and same(after, self._value)):
            return self
        return _for_tensor(self._initial, after)

    def finish(self, body: Body, afters: Sequence[Any]) -> Later:
        steps = body.tally([not same(after, self._value) for after in afters])
        return lambda: self._initial + self._step * steps()


class Nest(Carrier):
    """A tuple, list, dict or object whose parts change."""

    def __init__(self, like: Any, children: dict[Any, Carrier]) -> None:
        self._like, self._children = like, children

    def enter(self, body: Body) -> Any:
        return with_parts(self._like, {k: each.enter(body) for k, each in self._children.items()})

    def widened(self, after: Any, left: bool) -> Carrier:
        if (parts := parts_of(after)) is None or parts.keys() != self._children.keys():
            raise Mismatch(self._like, after)
        children = {key: each.widened(parts[key], left) for key, each in self._children.items()}
        return self if children == self._children else Nest(self._like, children)

    def finish(self, body: Body, afters: Sequence[Any]) -> Later:
        parts = [parts_of(after) or {} for after in afters]
        finals = {k: c.finish(body, [each[k] for each in parts]) for k, c in self._children.items()}
        return lambda: with_parts(self._like, {key: final() for key, final in finals.items()})


class Last(Carrier):
    """A variable that each pass sets before it reads it. Its last value remains."""

    def enter(self, body: Body) -> Any:
        return UNBOUND

    def widened(self, after: Any, left: bool) -> Carrier:
        return self

    def finish(self, body: Body, afters: Sequence[Any]) -> Later:
        try:
            return self._last(body, afters)
        except (Unsupported, LookupError):  # Most such variables are never read again.
            return lambda: UNBOUND

    def _last(self, body: Body, afters: Sequence[Any]) -> Later:
        value, index = body.merged(afters), expression(body.index)
        if (parts := parts_of(value)) is not None and not holds_run(value):
            own = [parts_of(after) or dict.fromkeys(parts, UNBOUND) for after in afters]
            finals = {key: self._last(body, [each[key] for each in own]) for key in parts}
            return lambda: with_parts(value, {key: final() for key, final in finals.items()})
        if isinstance(value, SymInt) and unknowns(value) == {index}:
            evaluate(value, known_values() | {index: 0})
            passes = body.tally([after is not UNBOUND for after in afters])
            return lambda: evaluate(value, known_values() | {index: passes() - 1})
        if not isinstance(value, Tensor) and not is_unknown(value):
            return lambda: UNBOUND if holds_run(value) else value
        if not body.is_steady(like := as_tensor(value)):
            return lambda: UNBOUND
        carrier = Carried(torch.zeros(like.shape, dtype=like.dtype), _is_integer(value))
        before = carrier.enter(body)
        return carrier.finish(body, [before if after is UNBOUND else after for after in afters])


class Stored(NamedTuple):
    """Stands at the end of a list for `items[index] = value`, until the loop is closed."""

    place: Size
    value: Any


class Appended(Carrier):
    """A list that grows at one end. A pass can read its length and its latest elements."""

    def __init__(self, initial: Any, at_front: bool, added: int, readable: int = 2) -> None:
        self._kind, self._at_front, self._added = type(initial), at_front, added
        self._initial = self._ordered(initial)
        readable = min(readable, len(initial))
        while holds_run(self._initial[len(initial) - readable :]):
            readable -= 1
        self._older = self._initial[: len(initial) - readable]
        self._latest: Carrier = Fixed(self._initial[len(self._older) :])
        self._size: Carrier = Counter(0, added)  # How many elements the loop has added.
        self._start: list[Any] | None = None
        self._body: Body | None = None

    def _ordered(self, items: Any) -> list[Any]:
        return list(items)[:: -1 if self._at_front else 1]

    def enter(self, body: Body) -> Any:
        self._count = self._size.enter(body)
        if self._start is None or self._body is not body:
            self._body, self._start = body, self._older + Run(self._count, UNAVAILABLE).ends()
        return self._kind(self._ordered(self._start + self._latest.enter(body)))

    def _split(self, after: Any) -> tuple[list[Any], list[Any]]:
        """Returns the latest elements, and those that the pass added."""
        items, latest = self._ordered(after), len(self._initial) - len(self._older)
        return items[len(items) - latest :], items[len(self._initial) + 2 :]

    def widened(self, after: Any, left: bool) -> Carrier:
        if self._start is None:  # It has not been traced yet.
            return self
        initial = self._kind(self._ordered(self._initial))
        if type(after) is not self._kind:
            raise Mismatch(initial, after)
        if not _starts_with(self._ordered(after), self._start):
            if self._initial or self._at_front:
                raise Mismatch(initial, after)
            return Appended(initial, True, self._added)  # An empty list did not show the end.
        latest, added = self._split(after)
        if len(added) not in (0, self._added) or holds_run(added):
            raise Unsupported("starts a loop whose passes add different numbers of items to a list")
        wider = Appended(initial, self._at_front, self._added, len(latest))
        wider._size = self._size.widened(self._count + len(added), left)
        try:
            wider._latest = self._latest.widened(latest, left)
        except Mismatch:
            return Appended(initial, self._at_front, self._added, len(latest) - 1)
        return self if (wider._size, wider._latest) == (self._size, self._latest) else wider

    def finish(self, body: Body, afters: Sequence[Any]) -> Later:
        latest, added = zip(*map(self._split, afters), strict=True)
        self._latest.finish(body, latest)
        self._size.finish(body, [self._count + len(each) for each in added])
        adds = [bool(each) for each in added]
        items = body.merged([each or UNBOUND for each in added])
        if isinstance(items[0], Stored) and len(items) == 1 and all(adds):
            return self._finish_stores(body, items[0])
        has_gaps = not isinstance(self._size, Counter)
        element = _collected(body, items, body.flags(adds) if has_gaps else None)
        passes = body.tally(adds)

        def final() -> Any:
            run = Run(passes() * self._added, element(), body.most * self._added)
            return self._kind(self._ordered(self._initial + run.ends()))

        return final

    def _finish_stores(self, body: Body, stored: Stored) -> Later:
        index = expression(body.index)
        first, second = (evaluate(stored.place, known_values() | {index: n}) for n in (0, 1))
        if (step := constant(second - first)) not in (1, -1) or body.ends_early:
            raise Unsupported("starts a loop that fills a list out of order. Use a tensor instead")
        element = _collected(body, [stored.value], None)

        def final() -> Any:
            start = first if step == 1 else first - body.count + 1
            before, after = slice(None, start), slice(start + body.count, None)
            ends = Run(body.count, element(), body.most).ends()[::step]
            return (
                sequences.item(self._initial, before) + ends + sequences.item(self._initial, after)
            )

        return final


def _collected(body: Body, items: Sequence[Any], flags: Later | None) -> Later:
    """Returns a run's element for what each pass adds. Only the passes with a flag add anything."""

    def column(*leaves: Any) -> Later:
        first = leaves[0]
        if not isinstance(first, (Tensor, *NUMBERS)) and not _is_row(first):
            return lambda: first
        values, is_padded = zip(*(_as_step(body, leaf) for leaf in leaves), strict=True)
        steps = body.collect(torch.stack(values) if len(values) > 1 else values[0])

        def final() -> Column:
            source = steps() if flags is None else _without_gaps(steps(), flags())
            source = source.flatten(0, 1) if len(values) > 1 else source
            return Column(source, is_number=_is_integer(first), is_padded=any(is_padded))

        return final

    columns = tree_map(column, *items, is_leaf=_is_row)
    return lambda: tree_map(lambda final: final(), columns)


def _is_row(value: Any) -> bool:
    return holds_run(value) or wrapped_vector(value) is not None


def _as_step(body: Body, value: Any) -> tuple[Tensor, bool]:
    """Returns what a pass adds as a tensor of a fixed shape, and whether that took padding."""
    flow = current()
    if (vector := wrapped_vector(value)) is not None:
        value = vector
    if not holds_run(value):
        value = as_tensor(value)
        if body.is_steady(value) or "time" not in flow.sizes:
            return value, False
        value = Run(value.shape[0], Column(value)).ends()
    if not is_unknown(size := sequences.length(value)):
        return sequences.stacked(value), False
    if symbols(size) & flow.endings.keys() or "time" not in flow.sizes:
        raise Unsupported("starts a loop over rows that each end on a value of their own")
    return sequences.padded(value, flow.sizes["time"]), True


def _without_gaps(steps: Tensor, flags: Tensor) -> Tensor:
    """Moves the steps that have a flag to the front."""
    if flags.ndim > 1:
        raise Unsupported("starts a loop that adds to a list on a value of the whole batch")
    passes = flags.shape[0]
    places = torch.where(flags > 0, flags.cumsum(0) - 1, as_tensor(passes))
    order = flags.new_zeros(passes + 1).scatter(0, places, torch.arange(passes))
    return take(steps, 0, order.narrow(0, 0, passes))


class Concatenated(Carrier):
    """A tensor that grows by `torch.cat`. A pass can read its shape and its latest piece."""

    def __init__(self, initial: Tensor, at_front: bool, axis: int, piece: Tensor) -> None:
        is_empty = initial.ndim != piece.ndim or same(initial.shape[axis], 0)
        self._pieces: Carrier = Appended([] if is_empty else [initial], at_front, 1)
        self._size = 0 if is_empty else initial.shape[axis]
        self._initial, self._at_front, self._axis, self._like = initial, at_front, axis, piece
        self._body: Body | None = None

    def enter(self, body: Body) -> Any:
        if body is not self._body:
            self._body, self._entered = body, self._pieces.enter(body)
            shape, axis = list(self._like.shape), self._axis
            shape[axis] = self._size + shape[axis] * body.index
            self._value = marker("Growing", [as_tensor(body.index)], self._like.dtype, shape)
            latest = self._entered[-1]
            latest = latest if isinstance(latest, Tensor) and not self._at_front else None
            current().growing[id(self._value)] = self._value, axis, latest
        return self._value

    def _as_list(self, after: Any) -> list[Any]:
        if after is self._value:
            return list(self._entered)
        _, pieces, _ = current().joins.get(id(after), (None, (), 0))
        if len(pieces) != 2 or pieces[self._at_front] is not self._value:
            raise Mismatch(self._initial, after)
        return [pieces[0], *self._entered] if self._at_front else [*self._entered, pieces[1]]

    def widened(self, after: Any, left: bool) -> Carrier:
        if self._body is None:
            return self
        if (pieces := self._pieces.widened(self._as_list(after), left)) is self._pieces:
            return self
        wider = Concatenated(self._initial, self._at_front, self._axis, self._like)
        wider._pieces = pieces
        return wider

    def finish(self, body: Body, afters: Sequence[Any]) -> Later:
        pieces = self._pieces.finish(body, [self._as_list(after) for after in afters])
        return lambda: sequences.concatenated(pieces(), self._axis)
