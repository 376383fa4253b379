"""The ctypes binding of `native/include/rnnx/rnnx.h`."""

import ctypes
import functools
import weakref
from collections.abc import Callable
from ctypes import POINTER, addressof, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from rnnx.runtime.errors import BundleError, EngineError, InputError, Unavailable
from rnnx.runtime.inputs.ragged import Array

DTYPES = {"float32": 1, "int32": 2, "int64": 3, "bool": 4}
_ERRORS = {1: InputError, 2: BundleError, 3: Unavailable}  # The keys are `rnnx_status` codes.
_first_byte: Callable[[Any], Any] = ctypes.c_char.from_buffer


class Tensor(ctypes.Structure):
    """Mirrors both `rnnx_input` and `rnnx_output`, which have the same layout."""

    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_int32),
        ("values", c_void_p),
        ("size", c_int64),
        ("offsets", c_void_p),
    )


class Options(ctypes.Structure):
    """Mirrors the leading fields of `rnnx_options`, which are all that Python sets."""

    _fields_ = (
        ("struct_size", c_size_t),
        ("engine", c_char_p),
        ("plan", c_char_p),
        ("cpu_isa", c_char_p),
        ("threads", c_int32),
        ("device", c_int32),
    )

    def __init__(self, **fields: bytes | int | None) -> None:
        super().__init__(ctypes.sizeof(self), **fields)


class ModelInfo(ctypes.Structure):
    """Mirrors the leading fields of `rnnx_model_info`, which are all that Python reads."""

    _fields_ = tuple((name, c_char_p) for name in ("name", "precision", "engine", "target"))


_BATCH = (c_void_p, c_int64, c_void_p, c_size_t, c_void_p, c_size_t)
_NETWORK = (c_char_p, c_char_p, c_void_p, c_size_t)
_SIGNATURES = {
    "rnnx_last_error": (c_char_p, ()),
    "rnnx_bundle_open": (c_int32, (c_char_p, POINTER(c_void_p))),
    "rnnx_bundle_file": (c_void_p, (c_void_p, c_char_p, POINTER(c_size_t))),
    "rnnx_bundle_free": (None, (c_void_p,)),
    "rnnx_model_create": (c_int32, (*_NETWORK, POINTER(Options), POINTER(c_void_p))),
    "rnnx_model_create_from_bundle": (c_int32, (c_void_p, POINTER(Options), POINTER(c_void_p))),
    "rnnx_model_get_info": (POINTER(ModelInfo), (c_void_p,)),
    "rnnx_model_free": (None, (c_void_p,)),
    "rnnx_session_create": (c_int32, (c_void_p, POINTER(c_void_p))),
    "rnnx_session_free": (None, (c_void_p,)),
    "rnnx_session_run": (c_int32, _BATCH),
    "rnnx_session_enqueue": (c_int32, (*_BATCH, c_int64, c_void_p)),
    "rnnx_stream_create": (c_int32, (c_void_p, POINTER(c_void_p))),
    "rnnx_stream_free": (None, (c_void_p,)),
    "rnnx_stream_save": (c_int32, (c_void_p, c_void_p, c_size_t)),
    "rnnx_stream_restore": (c_int32, (c_void_p, c_void_p, c_size_t)),
    "rnnx_session_wait": (c_int32, (c_void_p,)),
}


@functools.cache
def library_path() -> str:
    # In an editable install the package has two folders, and the library is in the other one.
    folders = __import__("rnnx").__path__
    found = [path for folder in folders for path in Path(folder).glob("lib/librnnx*.1*")]
    if not found:
        raise EngineError("the rnnx library is not built; install the package with pip")
    return str(found[0])


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(library_path())
    except OSError as error:
        raise EngineError(f"the rnnx library does not load ({error}); reinstall rnnx") from error
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def last_error() -> str:
    message: bytes = library().rnnx_last_error()
    return message.decode(errors="replace")


def check(status: int) -> None:
    if status:
        raise _ERRORS.get(status, EngineError)(last_error())


class Handle:
    """Owns a native bundle, model or session, and frees it when the last reference goes."""

    def __init__(self, create: Callable[..., int], free: Callable[..., None], *arguments: Any):
        self.pointer = c_void_p()
        check(create(*arguments, self.pointer))
        # It is not freed at exit, when a daemon thread may still be inside a run.
        weakref.finalize(self, free, self.pointer).atexit = False


def address(array: Array) -> int:
    """Returns the address of a contiguous array's data."""
    try:  # This costs a quarter of `array.ctypes`, which matters at batch size 1.
        return addressof(_first_byte(array))
    except (TypeError, ValueError):  # The array is read-only or empty.
        return array.ctypes.data
