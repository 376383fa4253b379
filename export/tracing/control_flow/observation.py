"""Runs a module on real tensors before its trace, to see which loops and tests it has."""

import contextlib
import dis
import functools
import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, CodeType, FrameType, FunctionType, MethodType
from typing import Any

from rnnx.export.sources.base import InputRejected
from rnnx.export.sources.tracebacks import is_library, is_user_frame
from rnnx.export.tracing.control_flow.rewrite import rewritten
from rnnx.export.tracing.input_checks import InputChecks, TruthTests, find_input_checks

_MOST_FRAMES = 16  # Of one piece of code, which several closures may share.
_LEAD_TO_FUNCTIONS = (
    *(FrameType, FunctionType, MethodType, CellType, tuple),
    *(staticmethod, classmethod, property, functools.partial),
)


@dataclass(frozen=True)
class Observation:
    functions: frozenset[FunctionType]  # The user's functions that need hooks.
    checks: InputChecks
    steady: InputChecks  # The outcome of each test that always went the same way.
    follows_values: bool  # Whether a tensor's value may decide what Python does next.


def observe(run: Callable[[], object]) -> Observation:
    """`run` calls the module on valid input, and raises `InputRejected` if that fails."""
    calls: dict[CodeType, list[FrameType] | None] = {}  # None is for a library's code.

    def on_call(frame: FrameType, *_: Any) -> None:
        if frame.f_code not in calls:
            calls[frame.f_code] = [] if is_user_frame(frame) else None
        if (frames := calls[frame.f_code]) is not None and len(frames) < _MOST_FRAMES:
            frames.append(frame)

    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.suppress(InputRejected))
        tests = stack.enter_context(TruthTests())
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(on_call)
        run()
    codes = [code for code, frames in calls.items() if frames]
    steps = (step for code in codes for step in dis.get_instructions(code))
    loops_or_remainders = any("BACKWARD" in s.opname or s.argrepr == "%" for s in steps)
    needs_hooks = loops_or_remainders or tests.values or tests.took_numbers
    functions = _functions([f for each in calls.values() for f in each or () if needs_hooks])
    if not tests.values:
        return Observation(functions, {}, {}, tests.took_numbers)
    with rewritten(functions):  # A test is known by its place in the code that will be traced.
        checks = find_input_checks(run)
        with contextlib.suppress(InputRejected), TruthTests() as tests:
            run()
    steady = {test: True in values for test, values in tests.values.items() if len(values) == 1}
    return Observation(
        functions, checks, steady, tests.took_numbers or len(checks) < len(tests.values)
    )


def _functions(frames: list[FrameType]) -> frozenset[FunctionType]:
    """Returns the functions of these finished calls, and the others of their files and classes.

    The others may be called on the side of a branch that the run did not take.
    """
    files = {frame.f_code.co_filename for frame in frames}
    spaces = {id(frame.f_globals): frame.f_globals for frame in frames}
    pending: list[Any] = [
        *frames,
        *(value for space in spaces.values() for value in space.values()),
    ]
    seen: dict[int, Any] = {}
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen[id(value)], kind = value, type(value)
        if issubclass(kind, type):
            own = [base for base in value.__mro__ if not is_library(base.__module__)]
            pending += [each for base in own for each in vars(base).values()]
        elif kind is not FrameType or value.f_code.co_filename in files:
            pending += gc.get_referents(value) if issubclass(kind, _LEAD_TO_FUNCTIONS) else [kind]
    found = (each for each in seen.values() if type(each) is FunctionType)
    return frozenset(each for each in found if each.__code__.co_filename in files)
