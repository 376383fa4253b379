"""Runs a module on real tensors before its trace, to see which loops and tests it has."""

import contextlib
import dis
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from rnnx.export.sources.base import InputRejected
from rnnx.export.sources.tracebacks import is_user_frame
from rnnx.export.tracing.control_flow.rewrite import rewritten
from rnnx.export.tracing.input_checks import InputChecks, TruthTests, find_input_checks


@dataclass(frozen=True)
class Observation:
    files: frozenset[str]  # The source files whose functions need hooks.
    checks: InputChecks
    steady: InputChecks  # The outcome of each test that always went the same way.
    follows_values: bool  # Whether a tensor's value may decide what Python does next.


def observe(run: Callable[[], object]) -> Observation:
    """`run` calls the module on valid input, and raises `InputRejected` if that fails."""
    is_users: dict[CodeType, bool] = {}

    def on_call(frame: FrameType, *_: Any) -> None:
        if frame.f_code not in is_users:
            is_users[frame.f_code] = is_user_frame(frame)

    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.suppress(InputRejected))
        tests = stack.enter_context(TruthTests())
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(on_call)
        run()
    codes = [code for code, wanted in is_users.items() if wanted]
    loops = any("BACKWARD" in step.opname for code in codes for step in dis.get_instructions(code))
    needs_hooks = loops or tests.values or tests.took_numbers
    files = frozenset(code.co_filename for code in codes if needs_hooks)
    if not tests.values:
        return Observation(files, {}, {}, tests.took_numbers)
    with rewritten(files):  # A test is known by its place in the code that will be traced.
        checks = find_input_checks(run)
        with contextlib.suppress(InputRejected), TruthTests() as tests:
            run()
    steady = {test: True in values for test, values in tests.values.items() if len(values) == 1}
    return Observation(files, checks, steady, tests.took_numbers or len(checks) < len(tests.values))
