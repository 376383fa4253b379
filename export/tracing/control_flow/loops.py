"""Runs a `for` or `while` statement during a trace, and rolls it up if its count is not fixed.

The body is traced with a symbolic index until the carriers describe all that it changes. A first
pass that is unlike the rest, as when the state starts as None, is traced on its own before the
loop. So is a last pass, such as a shorter block, after it.
"""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from types import CellType
from typing import Any

import torch
from torch import SymBool, Tensor

from rnnx.export.tracing.control_flow import branches
from rnnx.export.tracing.control_flow.body import Body, either, ending
from rnnx.export.tracing.control_flow.branches import Attempt, Path, Scope, explore, recording
from rnnx.export.tracing.control_flow.carriers import Carrier, Fixed, Last, Mismatch
from rnnx.export.tracing.control_flow.context import (
    ACTIVE,
    Hopeless,
    Restart,
    Size,
    Unsupported,
    current,
)
from rnnx.export.tracing.control_flow.iterables import is_rows, static_run, symbolic_run
from rnnx.export.tracing.control_flow.scalars import (
    as_number,
    at_least,
    constant,
    evaluate,
    expression,
    is_at_least,
    is_unknown,
    known_values,
    opaque,
)
from rnnx.export.tracing.control_flow.sequences import Run, as_run
from rnnx.export.tracing.control_flow.state import UNBOUND, Slot, Snapshot

# A loop of a fixed count, such as one over layers, is unrolled up to this many passes.
MOST_UNROLLED = 32
WHILE = object()  # What a `while` statement iterates over.

Steps = Generator[Attempt, None, Any]


class Loop:
    """One execution of a loop statement, which yields an attempt for each run of its body.

    `scope` holds the variables that the statement names, `private` those that no other needs, and
    `targets` those that it assigns each element to.
    """

    def __init__(
        self, items: Any, scope: Scope, private: Scope, targets: Scope, breaks: bool
    ) -> None:
        self._items, self._breaks = items, breaks
        self._private, self._targets = branches.cells(private), branches.cells(targets)
        self._roots = [slot.holder for slot in (*branches.cells(scope), *self._targets)]
        self.left: Any = False  # Whether it ended by a `break`.

    def __iter__(self) -> Iterator[Attempt]:
        items = itertools.repeat(None) if self._items is WHILE else self._items
        if ACTIVE.get() is None:
            return self._unrolled(items)
        if (run := symbolic_run(items)) is not None:
            if (count := constant(run.count)) is None or count > MOST_UNROLLED:
                return self._rolled(run)
            return self._unrolled(map(run.at, range(count)))
        if self._items is WHILE or self._breaks:
            return self._unrolled_if_plain(items)
        return self._rolled_if_long(items)

    def _unrolled(self, items: Iterable[Any], catches: bool = False) -> Steps:
        for element in items:
            yield (attempt := Attempt(element, catches))
            if attempt.error:
                raise attempt.error
            if attempt.left:
                self.left = not (self._items is WHILE and attempt.left_at_once)
                return

    def _rolled_if_long(self, items: Any) -> Steps:
        if (run := static_run(items, MOST_UNROLLED)) is not None:
            with recording(self._roots) as snapshot:
                try:
                    return (yield from self._rolled(run))
                except Exception:  # Its passes differ, as those of a loop over layers do.
                    snapshot.restore()
        yield from self._unrolled(items)

    def _unrolled_if_plain(self, items: Any) -> Steps:
        """Runs a loop as Python does, unless it meets a test that the trace cannot know."""
        is_while = self._items is WHILE
        if not is_while and not isinstance(items, range | list | tuple | Tensor):
            return (yield from self._unrolled(items))

        def interrupt(_: Any) -> bool:
            raise Restart(self)

        interrupt.takes_size = lambda _: is_while  # type: ignore[attr-defined]
        with recording(self._roots) as snapshot:
            try:
                with branches.deciding(interrupt):
                    return (yield from self._unrolled(items, catches=True))
            except Restart as restart:
                if restart.target is not self:
                    raise
            snapshot.restore()
        run = Run(None, None) if is_while else static_run(items, 0)
        yield from self._unrolled(items) if run is None else self._rolled(run)

    def _rolled(self, run: Run) -> Steps:
        current().retraced = True
        alive: Tensor | None = None
        last, peeled = None, 0
        while True:
            try:
                alive = yield from self._scanned(run, alive, may_split=not self._breaks)
                break
            except _Bounded as found:
                run = Run(found.count, run.element)
                continue
            except Restart as restart:
                if restart.target is not self:
                    raise
                splits_last = restart.last
            except Exception as error:  # The first pass may be the only one that does not fit.
                has_more = run.count is None or is_at_least(run.count, 1)
                may_peel = alive is None and peeled < (2 if has_more else 1)
                if isinstance(error, Hopeless) or not may_peel:
                    raise
                splits_last = False
            if splits_last:
                if last is not None or alive is not None:
                    raise Unsupported("starts a loop whose last passes differ from the others")
                last, run = run, run.part(0, run.count - 1)
                continue
            if alive is not None:
                raise Unsupported("starts a loop whose first passes differ from the others")
            run, last = last or run, None  # The first pass may also be the last.
            alive, peeled = (yield from self._single(run)), peeled + 1
            if self.left:
                return
            run = run if run.count is None else run.part(1, run.count - 1)
        self.left = False if alive is None else ~alive
        if last is not None:
            if alive is not None:
                raise Unsupported("starts a loop that can end early, and has a shorter last block")
            yield from self._last(last)

    def _last(self, run: Run) -> Steps:
        if is_at_least(run.count, 1):
            yield from self._single(run.part(opaque(run.count - 1), 1))
        else:  # The first pass may have been the only one. An idle pass then repeats it.
            count = torch.sym_min(at_least(opaque(run.count), 0), 1)
            yield from self._scanned(
                replace(run.part(opaque(run.count - 1, -1), count, 0), bound=1)
            )

    def _single(self, run: Run) -> Steps:
        """Traces a run's first pass outside the loop. Returns whether it goes on, if unknown."""
        with recording(self._roots) as snapshot:
            paths = yield from explore(snapshot, lambda: run.at(opaque(0) if run.is_blocks else 0))
            leaving = [path.attempt.left for path in paths]
            for path in itertools.compress(paths, leaving):  # Only later passes would read these.
                path.changes |= dict.fromkeys(self._private, UNBOUND)
            additions = list(_optional_additions(snapshot, paths)) if any(leaving) else []
            conditions = branches.merge(snapshot, paths, self._private, by_row=any(leaving))
            for slot, adds, added in additions:
                count = ending(1, either(conditions, adds).long())
                items = as_run(slot.holder[-added:])
                slot.holder[-added:] = Run(count * added, items.element, added).ends()
        self.left = all(leaving)
        going = [not left for left in leaving]
        return either(conditions, going) if any(leaving) and any(going) else None

    def _scanned(self, run: Run, alive: Tensor | None = None, may_split: bool = False) -> Steps:
        """Traces all passes as one. Returns whether no `break` was taken, if that is unknown."""
        flow = current()
        carriers: dict[Slot, Carrier] = {slot: Last() for slot in self._targets}
        with recording(self._roots) as snapshot:
            while True:
                body = Body(run.count, run.bound, alive)
                body.loop.may_split = may_split and not body.loop.may_idle

                def begin(body: Body = body) -> Any:
                    for slot, carrier in carriers.items():
                        slot.set(carrier.enter(body))
                    return run.at(body.index)

                flow.loops.append(body.loop)
                try:
                    paths = yield from explore(snapshot, begin)
                    if _widen(carriers, snapshot, paths):
                        continue
                    _check_bound(body, paths)
                except Restart as restart:
                    restart.target = self if restart.target is body.loop else restart.target
                    raise
                finally:
                    flow.loops.pop()
                    snapshot.restore()
                break
            body.settle(paths)
            finals = {
                slot: carrier.finish(body, _afters(slot, snapshot, paths))
                for slot, carrier in carriers.items()
                if not (isinstance(carrier, Last) and slot in self._private)
            }
            body.close()
            for slot, value in {slot: final() for slot, final in finals.items()}.items():
                slot.set(value)
        return body.still_alive()


def _afters(slot: Slot, snapshot: Snapshot, paths: Sequence[Path]) -> list[Any]:
    return [path.changes.get(slot, snapshot.original(slot)) for path in paths]


def _optional_additions(
    snapshot: Snapshot, paths: Sequence[Path]
) -> Iterator[tuple[Slot, list[bool], int]]:
    """Yields each list that only some paths add to, which those are, and how much they add.

    The other paths get the same items, so that all can be merged.
    """
    for slot in {slot: None for p in paths for slot in p.changes if type(slot.holder) is list}:
        afters, before = _afters(slot, snapshot, paths), snapshot.original(slot)
        longest, adds = max(afters, key=len), [len(after) > len(before) for after in afters]
        if any(adds) and not all(adds) and all(map(branches.same, before, longest)):
            for path, after in zip(paths, afters, strict=True):
                path.changes[slot] = longest if len(after) == len(before) else after
            yield slot, adds, len(longest) - len(before)


def _widen(carriers: dict[Slot, Carrier], snapshot: Snapshot, paths: Sequence[Path]) -> bool:
    """Makes the carriers allow what the paths did. Returns whether to trace the pass again."""
    again = False
    for slot in {slot: None for each in (carriers, *(p.changes for p in paths)) for slot in each}:
        before = wider = carriers.get(slot) or Fixed(snapshot.original(slot))
        for path, after in zip(paths, _afters(slot, snapshot, paths), strict=True):
            try:
                if isinstance(slot.holder, dict) and snapshot.original(slot) is UNBOUND:
                    raise Mismatch(None, after)  # A pass could ask whether the key is there.
                wider = before.widened(after, path.attempt.left)
            except Mismatch:
                if not isinstance(slot.holder, CellType):
                    raise
                wider = Last()  # If a pass reads the old value after all, that now fails.
            if wider is not before:
                carriers[slot] = wider
                again |= snapshot.original(slot) is not UNBOUND
                break
    return again


class _Bounded(BaseException):
    """Says that a test of the index ends the loop after at most `count` passes."""

    def __init__(self, count: Size) -> None:
        self.count = count


def _check_bound(body: Body, paths: Sequence[Path]) -> None:
    """Raises `_Bounded` if every path that goes on passes a test such as `t < size`."""
    for path in [path for path in paths if path.attempt.left]:
        for test, outcome, _ in path.decisions[-1:]:
            if (passes := _passes_until(test, outcome, body)) is None or not all(
                any(branches.same(test, d.test) and d.outcome != outcome for d in other.decisions)
                for other in paths
                if not other.attempt.left
            ):
                continue
            at_once = path.attempt.left_at_once
            if body.count is None:
                raise _Bounded(passes + int(not at_once))
            if at_once and not is_unknown(passes) and not is_at_least(passes - body.count, 0):
                fewer = is_at_least(body.count - passes, 0)
                raise _Bounded(passes if fewer else torch.sym_min(passes, body.count))
            if is_at_least(passes + 1 - body.count, 0):
                path.attempt.left = False  # This is the last pass anyway.
    if body.count is None:
        raise Hopeless(
            "loops for as long as the data says, and a graph's loop needs a bound. Write it as "
            "`for _ in range(most)`, with a `break`"
        )


def _passes_until(test: Any, outcome: bool, body: Body) -> Size | None:
    """Returns the first index at which a linear test of the index has that outcome."""
    if not isinstance(test, SymBool) or not expression(test).is_Relational:
        return None
    index, relation = expression(body.index), expression(test) if outcome else ~expression(test)
    difference = (relation.lhs - relation.rhs).expand()
    slope = difference.coeff(index)
    rest = difference - slope * index
    towards = {"=": bool(slope.is_positive), ">": True, "<": False}.get(relation.rel_op[0])
    if not slope.is_Integer or slope == 0 or rest.has(index) or towards != slope.is_positive:
        return None
    distance = (-rest if towards else rest) + int(relation.rel_op in "<>")
    try:
        return as_number(evaluate(distance + abs(slope) - 1, known_values())) // abs(int(slope))
    except LookupError:
        return None


def comprehension(function: Callable[[Any], Any], items: Any) -> Any:
    """Returns `function(items)`, a comprehension, with a loop in the graph if it needs one."""
    if ACTIVE.get() is None or is_rows(items):
        return function(items)
    if symbolic_run(items) is None and static_run(items, MOST_UNROLLED) is None:
        return function(items)
    results: list[Any] = []
    for attempt in Loop(items, lambda: (function, results), lambda: (), lambda: (), False):
        with attempt as element:
            results.extend(function([element]))
    return results
