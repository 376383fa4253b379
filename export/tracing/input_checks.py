"""Finds the tests of a tensor's value that only check the input, such as an `assert`.

A graph assumes valid input, and leaves such a check out. A test is a check if its other
outcome leads straight to a `raise`, which is found by running the module with that outcome forced.
"""

import contextlib
import dis
import inspect
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnnx.export.sources.base import InputRejected
from rnnx.export.sources.tracebacks import is_user_frame


class Instruction(NamedTuple):
    code: CodeType
    offset: int
    line: int


InputChecks = Mapping[Instruction, bool]  # For each check, the truth value that passes it.

_TO_PYTHON = {Tensor.item, Tensor.tolist, Tensor.__int__, Tensor.__float__}


def current_instruction() -> Instruction:
    """Returns the instruction that the innermost frame of the user's code is running."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and not is_user_frame(frame):
        frame = frame.f_back
    return Instruction(frame.f_code, frame.f_lasti, frame.f_lineno)


def find_input_checks(run: Callable[[], object]) -> InputChecks:
    """`run` calls the module on valid input, and raises `InputRejected` if that fails."""
    with contextlib.suppress(InputRejected), TruthTests() as valid:
        run()

    def raises(test: Instruction, others: bool) -> bool:
        try:
            with TruthTests(test, others) as forced:
                run()
        except InputRejected as error:
            return not forced.went_on and _raised_directly(error.__cause__, test, valid.values)
        return False

    return {
        test: True in values
        for test, values in valid.values.items()
        if len(values) == 1 and (raises(test, True) or raises(test, False))
    }


class TruthTests(TorchFunctionMode):
    """Records each test of a tensor's truth, and inverts the first result of `inverted`.

    The tests that follow it on its line, as in `assert a or b`, then give `others`.
    """

    def __init__(self, inverted: Instruction | None = None, others: bool = False) -> None:
        super().__init__()
        self._inverted, self._others = inverted, others
        self.values: dict[Instruction, set[bool]] = {}
        self.went_on = False  # Whether the module got past that line to another test.
        self.took_numbers = False  # Whether a function with jumps took a tensor's value.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        value = func(*args, **kwargs or {})
        if func is torch._is_all_true:  # noqa: SLF001  PyTorch's own checks are not the user's.
            return bool(value)
        if func in _TO_PYTHON and not self.took_numbers:
            self.took_numbers = _has_jumps(current_instruction().code)
        if func is not Tensor.__bool__:
            return value
        test, inverted = current_instruction(), self._inverted
        if test == inverted and test not in self.values:
            value = not value
        elif inverted and inverted in self.values:
            same_line = (test.code, test.line) == (inverted.code, inverted.line)
            self.went_on |= not same_line or test in self.values
            value = value if self.went_on else self._others
        self.values.setdefault(test, set()).add(value)
        return value


def _has_jumps(code: CodeType) -> bool:
    return any("_IF_" in step.opname for step in dis.get_instructions(code))


def _raised_directly(
    error: BaseException | None, test: Instruction, tests: Mapping[Instruction, object]
) -> bool:
    """Returns whether a `raise` after `test` made the error, and nothing could avoid it."""
    last = error.__traceback__ if error else None
    while last and last.tb_next:
        last = last.tb_next
    if last is None or last.tb_frame.f_code is not test.code:
        return False
    steps = [s for s in dis.get_instructions(test.code) if test.offset < s.offset <= last.tb_lasti]
    known = {each.line for each in tests if each.code is test.code}  # `went_on` covers these.
    others = [
        s for s in steps if "_IF_" in s.opname and s.positions and s.positions.lineno not in known
    ]
    raised = bool(steps) and steps[-1].opname == "RAISE_VARARGS"
    return raised and all(_always_raises(test.code, each.offset) for each in others)


def _always_raises(code: CodeType, start: int) -> bool:
    """Returns whether every path from the instruction at `start` ends in a `raise`.

    That is so for a condition that only chooses the error's type or message.
    """
    steps = list(dis.get_instructions(code))
    index = {step.offset: i for i, step in enumerate(steps)}
    pending, seen = [index[start]], set()
    while pending:
        step = steps[at := pending.pop()]
        if at in seen or step.opname in ("RAISE_VARARGS", "RERAISE"):
            continue
        if step.opname.startswith(("RETURN_", "YIELD_")):
            return False
        seen.add(at)
        if step.opcode in dis.hasjrel:
            pending.append(index[step.argval])
        if not step.opname.startswith(("JUMP_FORWARD", "JUMP_BACKWARD")):
            pending.append(at + 1)
    return True
