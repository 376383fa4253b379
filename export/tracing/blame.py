"""Finds the line of the user's code that fixes or tests a dynamic size during a trace.

PyTorch records its assumptions about sizes as guards, and the ONNX exporter silently drops them.
`LineTracker` steps through the user's code with `sys.settrace`, and attributes each new guard to
the line that just ran. A line that fixes an axis stops the export, with advice on rewriting it.
"""

import contextlib
import re
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

from torch import SymInt
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from rnnx.export.sources.tracebacks import Line, describe_error, is_user_frame, user_line
from rnnx.export.tracing import patch_builtins
from rnnx.export.tracing.control_flow import iterables
from rnnx.export.tracing.control_flow.context import Unsupported
from rnnx.export.tracing.patch_builtins import EachElement, NoSingleValue, SymbolicRange
from rnnx.runtime.errors import InputError

BUILTINS = patch_builtins.BUILTINS | iterables.BUILTINS
_LOOP_ADVICE = (
    "A loop over that axis exports if it is a `for` or `while` statement or a list comprehension, "
    "in a function that has a source file and does not yield or return in the loop"
)
_ROW_ADVICE = """Work on all rows at once:

    mask = torch.arange(x.size(1)) < lengths[:, None]    # each row's real steps
    last = x[torch.arange(x.size(0)), lengths - 1]       # each row's last step"""
_SIZE_ADVICE = "Take sizes from the input, as in x.size(0), and keep them out of NumPy"


class TraceAborted(BaseException):
    """Stops a trace. The exporter would catch an `Exception`, and retry in other ways."""


class LineTracker:
    def __init__(self, sizes: Mapping[str, SymInt]) -> None:
        """`sizes` maps the name of each dynamic axis to its symbolic size."""
        self._sizes = sizes
        shapes = next(iter(sizes.values())).node.shape_env
        self._guards = shapes.guards, shapes.deferred_runtime_asserts.setdefault(None, [])
        self._seen = list(map(len, self._guards))
        self._bounds = {axis: _bounds(size) for axis, size in sizes.items()}
        self._line: Line | None = None
        self._in_libraries: dict[int, CodeType] = {}
        self._undo = contextlib.ExitStack()
        self.conditions: list[tuple[Any, Line]] = []  # Each holds for the traced sizes.

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        with self._undo:
            self._undo.callback(sys.settrace, sys.gettrace())
            sys.settrace(self._on_call)
            try:
                yield
            except Exception as error:  # The user's code may raise anything.
                sys.settrace(None)
                self._blame_line()
                raise TraceAborted(_explain(error)) from error
            self._blame_line()

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        if id(frame.f_code) in self._in_libraries:  # This runs for every call that PyTorch makes.
            return None
        if not is_user_frame(frame):
            self._in_libraries[id(frame.f_code)] = frame.f_code
            return None
        for name in BUILTINS.keys() & set(frame.f_code.co_names) - frame.f_globals.keys():
            frame.f_globals[name] = BUILTINS[name]
            self._undo.callback(frame.f_globals.pop, name)
        return self._on_line

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        self._blame_line()
        # After a return, whatever happens next belongs to the calling line.
        while event == "return" and frame.f_back and not is_user_frame(frame := frame.f_back):
            pass
        if is_user_frame(frame) and frame.f_code.co_name != "<module>":
            self._line = Line(frame.f_code.co_filename, frame.f_lineno)
        return self._on_line

    def _blame_line(self) -> None:
        """Attributes new guards to the line that just ran, and aborts if it fixed an axis."""
        for guards, seen in zip(self._guards, self._seen, strict=True):
            self.conditions += [(guard.expr, self._line) for guard in guards[seen:] if self._line]
        self._seen = list(map(len, self._guards))
        for axis, size in self._sizes.items():
            # A plain comparison leaves no guard, only narrower bounds.
            before, bounds = self._bounds[axis], _bounds(size)
            if self._line and bounds != before:
                if bounds.upper < before.upper:
                    self.conditions.append((size.node.expr <= bounds.upper, self._line))
                if bounds.lower > before.lower:
                    self.conditions.append((size.node.expr >= bounds.lower, self._line))
            self._bounds[axis] = bounds
            if bounds.is_singleton():
                remedy = _SIZE_ADVICE if self._line and not _may_loop(self._line) else _LOOP_ADVICE
                raise TraceAborted(
                    f"{self._line or 'the module'} fixes the {axis} axis at {size.node.hint}, so "
                    f"the graph would be wrong at any other. {remedy}"
                )


def _bounds(size: SymInt) -> Any:
    return size.node.shape_env.bound_sympy(size.node.expr)


def _may_loop(line: Line) -> bool:
    """Guesses from its text whether a refused line loops, only to choose the advice for it."""
    words = (
        r"\b(for|while|range|unbind|split|chunk|zip|enumerate|list|map|iter|(un)?pack_sequence)\b"
    )
    return not line.text or bool(re.search(words, line.text))


def _explain(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    line = user_line(error)
    where = line or "the module"
    if isinstance(error, Unsupported):
        return f"{error.line or where} {error}"
    # Python and PyTorch name the type of an operand that they refuse. That only picks the advice.
    if isinstance(error, NoSingleValue) or EachElement.__name__ in str(error):
        return f"{where} takes the lengths one by one. {_ROW_ADVICE}"
    if SymbolicRange.__name__ in str(error):
        return f"{where} counts through a size. {_LOOP_ADVICE}"
    if isinstance(error, GuardOnDataDependentSymNode):
        return (
            f"{where} needs a plain Python number where the graph has a loop's index or a tensor's "
            "value. Use that number only in arithmetic, and to index tensors or lists of them. To "
            "update only some rows, compute all of them and choose with torch.where"
        )
    return (
        f"the module runs, but cannot be traced: {describe_error(error)}. "
        "Write that line with PyTorch's tensor operations alone"
    )
