"""Traces a test of a value by running the code once for each way that it can go.

The results are merged with `torch.where`, so the graph computes every side. What runs again is the
`if` statement, or, if that can jump out, the pass of the enclosing loop or the whole `forward`.
"""

import contextlib
import dis
import functools
import operator
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import SymBool, SymInt, Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from rnnx.export.sources.tracebacks import Line, is_user_frame
from rnnx.export.tracing.control_flow.context import ACTIVE, Hopeless, Restart, Unsupported, current
from rnnx.export.tracing.control_flow.remainders import aligned, is_remainder_test
from rnnx.export.tracing.control_flow.scalars import (
    NUMBERS,
    as_number,
    as_tensor,
    constant,
    expression,
    loops_in,
)
from rnnx.export.tracing.control_flow.state import UNBOUND, Slot, Snapshot, parts_of, with_parts
from rnnx.export.tracing.input_checks import current_instruction

_MOST_PATHS = 16

Scope = Callable[[], Any]  # A function whose closure holds some of the user's variables.


class Attempt:
    """One run of a statement's body, as the rewritten code sees it: `with attempt as element`."""

    def __init__(self, element: Any = None, catches: bool = False) -> None:
        self._element, self._catches = element, catches
        self.error: BaseException | None = None
        self.left = self.left_at_once = False
        self.on_chosen: Callable[[], object] = lambda: None

    def __enter__(self) -> Any:
        mode = get_proxy_mode() if self._catches else None
        self._modules: dict[str, Any] = mode.tracer.module_stack if mode else {}
        self._depth = len(self._modules)
        return self._element

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> bool:
        if self._catches and isinstance(error, Exception | Restart):
            self.error = error
            while len(self._modules) > self._depth:  # The tracer still counts these as running.
                self._modules.popitem()
        return self.error is not None

    def leave(self, at_once: bool) -> None:
        """Takes the place of `break`. `at_once` says that the pass has done nothing else."""
        self.left, self.left_at_once = True, at_once

    def chosen(self) -> None:
        """Says that an `if` has finished its tests."""
        self.on_chosen()


class Decision(NamedTuple):
    test: Tensor | SymBool
    outcome: bool
    line: Line


@dataclass
class Path:
    decisions: list[Decision]
    changes: dict[Slot, Any]
    attempt: Attempt

    def condition(self, by_row: bool = False) -> Tensor:
        """Returns whether the code goes this way."""
        origins, tests = current().origins, []
        for test, outcome, line in self.decisions:
            truth = as_tensor(test).reshape(()) if as_tensor(test).ndim else as_tensor(test)
            try:
                truth = origins.by_row(truth) if by_row else truth
            except LookupError:
                raise _about(line, Hopeless(_MIXES_ROWS)) from None
            tests.append(truth.bool() if outcome else ~truth.bool())
        return functools.reduce(operator.and_, tests) if tests else as_tensor(True)


_MIXES_ROWS = "tests one value of the whole batch, so a row's result would depend on the others"


def truth(test: Tensor | SymBool) -> bool:
    """Answers `bool(test)`, which the trace cannot know."""
    if isinstance(test, SymBool):
        if (known := constant(test)) is not None:
            return bool(known)
        if (loops := loops_in(test)) and loops[-1].may_split:
            for last in (False, True):  # As in `if t == 0`.
                if constant(test, int(not last), int(last)) is not None:
                    raise Restart(loops[-1], last)
    return current().deciders[-1](test)


@contextlib.contextmanager
def deciding(decider: Callable[[Any], bool]) -> Iterator[None]:
    deciders = current().deciders
    deciders.append(decider)
    try:
        yield
    finally:
        deciders.remove(decider)


@contextlib.contextmanager
def recording(roots: Sequence[Any]) -> Iterator[Snapshot]:
    snapshot, watchers = Snapshot(roots), current().watchers
    watchers.append(snapshot.before_write)
    try:
        yield snapshot
    finally:
        watchers.remove(snapshot.before_write)


def explore(
    snapshot: Snapshot, begin: Callable[[], Any], size_test: SymBool | None = None
) -> Generator[Attempt, None, list[Path]]:
    """Yields an attempt for each way through the body, and leaves the state as it was.

    `begin` prepares a run and returns its element. A way that ends in a `raise` is left out, since
    a graph assumes valid input. A test of sizes goes the traced way, unless it is `size_test`.
    """
    paths: list[Path] = []
    script: list[bool] = []
    while True:
        decisions: list[Decision] = []
        attempt = Attempt(begin(), catches=True)
        decider = functools.partial(_decide, script, decisions)
        decider.takes_size = functools.partial(same, size_test)  # type: ignore[attr-defined]
        with deciding(decider):
            yield attempt
        changes = snapshot.restore()
        script = [decision.outcome for decision in decisions]
        while script and not script[-1]:
            script.pop()
        if attempt.error is None:
            paths.append(Path(decisions, changes, attempt))
        elif not (decisions and (paths or script) and _was_raised_on_purpose(attempt.error)):
            raise attempt.error
        if not script:
            return paths
        current().retraced, script[-1] = True, False
        if len(paths) >= _MOST_PATHS:
            raise _about(decisions[0].line, _too_many())


def _too_many() -> Unsupported:
    return Unsupported(
        f"starts more than {_MOST_PATHS} ways through the code, which all depend on values. "
        "Choose with torch.where, or loop over a range"
    )


def _decide(script: list[bool], decisions: list[Decision], test: Any) -> bool:
    for earlier in decisions:
        if isinstance(test, SymBool) and same(earlier.test, test):
            return earlier.outcome
    instruction = current_instruction()
    line = Line(instruction.code.co_filename, instruction.line)
    if len(decisions) > _MOST_PATHS:
        raise _about(line, _too_many())
    outcome = script[len(decisions)] if len(decisions) < len(script) else True
    if isinstance(original := test, Tensor):  # The code may go on to write to it.
        test = original.clone()
        current().origins.record(Tensor.clone, (original,), {}, test, of_one_row=False)
    decisions.append(Decision(test, outcome, line))
    return outcome


def _was_raised_on_purpose(error: BaseException) -> bool:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not isinstance(error, Exception) or not is_user_frame(last.tb_frame):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _about(line: Line, error: Unsupported) -> Unsupported:
    error.line = error.line or line
    return error


def same(a: Any, b: Any) -> bool:
    """Returns whether two values are certain to be equal."""
    plain = (*NUMBERS, str, torch.dtype, torch.device)
    both_plain = isinstance(a, plain) and isinstance(b, plain)
    return a is b or (both_plain and bool(expression(a) == expression(b)))


def same_shape(a: Tensor, b: Tensor) -> bool:
    return a.ndim == b.ndim and all(map(same, a.shape, b.shape))


def select(condition: Tensor, a: Any, b: Any) -> Any:
    """Returns `a` if the condition holds and else `b`. A vector has a condition for each row."""
    if same(a, b) or a is UNBOUND or b is UNBOUND:
        return b if a is UNBOUND else a
    parts, others = parts_of(a), parts_of(b)
    if parts is not None and others is not None and parts.keys() == others.keys():
        return with_parts(a, {key: select(condition, parts[key], others[key]) for key in parts})
    tensors = [each for each in (a, b) if isinstance(each, Tensor)]
    if not all(isinstance(each, (Tensor, *NUMBERS)) for each in (a, b)) or (
        len(tensors) == 2 and not same_shape(a, b)
    ):
        raise Unsupported(
            f"tests a value, and its sides give {describe(a)} and {describe(b)}. "
            "A graph can choose only between tensors of one shape, so pad the smaller"
        )
    origins = current().origins
    if condition.ndim:
        if not tensors or (axis := origins.batch_axis(tensors[0])) is None:
            raise Hopeless(_MIXES_ROWS)
        condition = condition[(..., *[None] * (tensors[0].ndim - 1 - axis))]
    elif origins.mixes_rows(condition):
        raise Hopeless(_MIXES_ROWS)
    x, y = as_tensor(a), as_tensor(b)
    if x.dtype == y.dtype == torch.bool:  # ONNX Runtime has no Where for this type.
        return (condition & x) | (~condition & y)
    chosen = torch.where(condition, x, y)
    return as_number(chosen) if all(isinstance(v, int | SymInt) for v in (a, b)) else chosen


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        names = {expression(size): axis for axis, size in current().sizes.items()}
        sizes = (
            str(names.get(expression(n), n if isinstance(n, int) else "?")) for n in value.shape
        )
        return f"a {str(value.dtype).removeprefix('torch.')} tensor [{', '.join(sizes)}]"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"


def merged(paths: Sequence[Path], conditions: Sequence[Tensor], values: Sequence[Any]) -> Any:
    """Returns the value of whichever path the code takes."""
    result = values[-1]
    for path, condition, value in reversed(list(zip(paths[:-1], conditions, values, strict=False))):
        try:
            result = select(condition, value, result)
        except Unsupported as error:
            raise _about(path.decisions[-1].line, error) from None
    return result


def cells(scope: Scope) -> list[Slot]:
    return [Slot(cell) for cell in scope.__closure__ or ()]


def merge(
    snapshot: Snapshot, paths: Sequence[Path], private: Sequence[Slot], by_row: bool = False
) -> list[Tensor]:
    """Sets the state to that of whichever path the code takes, and returns their conditions."""
    conditions = [path.condition(by_row) for path in paths] if len(paths) > 1 else []
    for slot in {slot: None for path in paths for slot in path.changes}:
        values = [path.changes.get(slot, snapshot.original(slot)) for path in paths]
        try:
            slot.set(merged(paths, conditions, values))
        except Unsupported:
            if slot not in private:
                raise
            slot.set(UNBOUND)
    return conditions


def branch(scope: Scope, private: Scope) -> Iterator[Attempt]:
    """Runs an `if` statement that names the variables of `scope`, and alone those of `private`."""
    if ACTIVE.get() is None:
        yield Attempt()
        return
    first = Attempt(catches=True)

    tests = []

    def interrupt(test: Any) -> bool:
        tests.append(test)
        raise Restart(first)

    interrupt.takes_size = is_remainder_test  # type: ignore[attr-defined]
    with contextlib.ExitStack() as watching:  # Most tests are plain, and need no snapshot.
        watching.enter_context(deciding(interrupt))
        first.on_chosen = watching.close
        yield first
    if isinstance(first.error, Restart) and first.error.target is first:
        with recording(scope.__closure__ or ()) as snapshot:
            if is_remainder_test(tests[0]):
                with contextlib.suppress(Exception):  # A side may fail at the traced size.
                    paths = yield from explore(snapshot, lambda: None, tests[0])
                    _align(snapshot, tests[0], *paths)
                    merge(snapshot, paths, cells(private))
                    return
            else:
                paths = yield from explore(snapshot, lambda: None)
                try:
                    merge(snapshot, paths, cells(private))
                    return
                except Unsupported as error:
                    if isinstance(error, Hopeless) and not current().loops:
                        raise
            snapshot.restore()
        yield Attempt()  # The enclosing loop or function may still be able to merge the sides.
    elif first.error:
        raise first.error


def _align(snapshot: Snapshot, test: SymBool, holds: Path, fails: Path) -> None:
    """Gives both sides' values one size, and has the parity gate try the side not traced."""
    traced = expression(test) if test.node.hint else ~expression(test)
    current().size_tests.append((traced, holds.decisions[0].line))
    for slot in holds.changes | fails.changes:
        values = (path.changes.get(slot, snapshot.original(slot)) for path in (holds, fails))
        holds.changes[slot], fails.changes[slot] = aligned(test, *values)


def all_ways(function: Callable[[], Any], roots: Sequence[Any]) -> Any:
    """Calls a function once for each way through it, and returns the merged result."""
    result: dict[str, Any] = {}

    def attempts() -> Iterator[Attempt]:
        with recording([result, *roots]) as snapshot:
            paths = yield from explore(snapshot, lambda: None)
            for path in paths:  # What the function left elsewhere is no part of the graph.
                path.changes = {s: v for s, v in path.changes.items() if s.holder is result}
            merge(snapshot, paths, ())

    for attempt in attempts():
        with attempt:
            result["value"] = function()
    return result["value"]
