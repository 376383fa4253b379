"""Tells the user's stack frames from those of libraries, so that an error can name their line."""

import linecache
import sys
import traceback
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from rnnx.runtime.errors import InputError, first_line

_LIBRARIES = {
    *("torch", "sympy", "mpmath", "numpy", "optree", "onnxscript", "onnx_ir", "typing_extensions"),
    *("rnnx", "click", *sys.stdlib_module_names),
}


class Line(NamedTuple):
    file: str
    number: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def __str__(self) -> str:
        return f"{self.file}:{self.number}" + (f" (`{self.text}`)" if self.text else "")


def is_library(module: str | None) -> bool:
    """Returns whether a Python module, given by name, is one that holds nobody's model."""
    return str(module).partition(".")[0] in _LIBRARIES


def is_user_frame(frame: FrameType) -> bool:
    name, file = str(frame.f_globals.get("__name__", "torch")), frame.f_code.co_filename
    if is_library(name):
        return name.startswith("rnnx.models")
    # An installed package may hold the model, or only something that PyTorch happens to call.
    own = "site-packages" not in file and not file.startswith("<")
    return own or any(map(_is_from_torch, list(frame.f_globals.values())))


def _is_from_torch(value: Any) -> bool:
    """Returns whether a global is one of PyTorch's Python modules, or a class of layer."""
    if issubclass(type(value), ModuleType):  # `isinstance` would evaluate a lazy proxy.
        return str(value.__name__).partition(".")[0] == "torch"
    bases = value.__mro__ if issubclass(type(value), type) else ()
    return any(str(base.__module__).startswith("torch.nn.") for base in bases)


def user_line(error: BaseException) -> Line | None:
    """Returns the innermost line of the user's code in the error's traceback."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [Line(frame.f_code.co_filename, n) for frame, n in frames if is_user_frame(frame)]
    return lines[-1] if lines else None


def describe_error(error: BaseException) -> str:
    line = user_line(error)
    return f"{type(error).__name__}: {first_line(error)}" + (f", at {line}" if line else "")


def call_user_code(what: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (Exception, SystemExit) as error:  # The user's code may raise anything.
        raise InputError(f"{what} failed with {describe_error(error)}") from error
