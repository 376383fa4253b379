"""rnnx.h as a C program uses it, with a binding that is written from the header alone."""

import ctypes
import math
import os
import weakref
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from unittest import mock

import numpy as np

import rnnx
from rnnx.runtime import native
from rnnx.runtime.bundle.reader import read_bundle
from rnnx.runtime.executor import Executor
from rnnx.runtime.inputs.padded import from_padded
from rnnx.runtime.inputs.ragged import Ragged

DTYPES = [None, "float32", "int32", "int64", "bool"]
INVALID_ARGUMENT, INVALID_MODEL, UNAVAILABLE, OUT_OF_MEMORY, INTERNAL, CHECK_FAILED = range(1, 7)

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


Tensor = struct(name=c_char_p, dtype=c_int32, values=c_void_p, size=c_int64, offsets=c_void_p)
Options = struct(
    size=c_size_t, engine=c_char_p, plan=c_char_p, isa=c_char_p, threads=c_int32, device=c_int32
)
TensorInfo = struct(
    **{"name": c_char_p, "dtype": c_int32, "time_axis": c_char_p, "item_rank": c_size_t},
    **{"item_shape": POINTER(c_int64), "item_size": c_int64, "vocabulary": c_int64},
)
Info = struct(
    **dict.fromkeys(["name", "precision", "engine", "target", "passed_over"], c_char_p),
    **{"input_count": c_size_t, "inputs": POINTER(POINTER(TensorInfo))},
    **{"output_count": c_size_t, "outputs": POINTER(POINTER(TensorInfo))},
    **{"label_count": c_size_t, "labels": POINTER(c_char_p)},
    **dict.fromkeys(["min_length", "max_length", "max_batch"], c_int64),
    **{"tokenizer": c_char_p, "cannot_stream": c_char_p, "frame": c_int64},
    **{"state_count": c_size_t, "states": POINTER(POINTER(TensorInfo)), "state_bytes": c_size_t},
)


class Failure(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def library(prefix=None):
    """The one installed there, or the Python package's."""
    path = next(prefix.glob("lib*/librnnx.so.1")) if prefix else native.library()._name
    loaded = ctypes.CDLL(str(path))
    loaded.rnnx_last_error.restype = c_char_p
    loaded.rnnx_model_get_info.restype = POINTER(Info)
    return loaded


class Handle:
    """A model. Each run has a session of its own, so threads may share it."""

    def __init__(self, library, path, engine=None, threads=1):
        self.library, self.model = library, c_void_p()
        options = Options(ctypes.sizeof(Options), engine and engine.encode(), threads=threads)
        self.check(library.rnnx_model_open(os.fsencode(path), byref(options), byref(self.model)))
        self.close = weakref.finalize(self, library.rnnx_model_free, self.model)
        self.info = library.rnnx_model_get_info(self.model).contents
        self.target = self.info.target.decode()
        self.idle = []

    def check(self, status):
        if status:
            raise Failure(status, self.library.rnnx_last_error().decode())

    def run(self, batch, streams=None):
        """With `streams`, a list of `Stream`, this is a push."""
        try:
            session = self.idle.pop()
        except IndexError:
            session = c_void_p()
            self.check(self.library.rnnx_session_create(self.model, byref(session)))
            weakref.finalize(self, self.library.rnnx_session_free, session)
        try:
            return self.run_on(session, batch.tensors, streams, batch.wanted)
        finally:
            self.idle.append(session)

    def run_on(self, session, batch, streams=None, wanted=None):
        rows = len(next(iter(batch.values())))
        # Python's engines take a state as a transposed view, and C takes it rows first.
        batch = {n: t if isinstance(t, Ragged) else t.copy(order="C") for n, t in batch.items()}
        inputs = (Tensor * len(batch))(*(tensor(name, given) for name, given in batch.items()))
        described = [info.contents for info in self.info.outputs[: self.info.output_count]]
        described = [info for info in described if not wanted or info.name.decode() in wanted]
        outputs = (Tensor * len(described))(*(Tensor(info.name) for info in described))
        arguments = c_int64(rows), inputs, c_size_t(len(inputs)), outputs, c_size_t(len(outputs))
        sizes = "rnnx_session_output_sizes" if streams is None else "rnnx_session_push_sizes"
        self.check(self.library[sizes](session, *arguments))
        results = {}
        for index, info in enumerate(described):
            shape, size = info.item_shape[: info.item_rank], outputs[index].size
            assert (math.prod(shape), outputs[index].dtype) == (info.item_size, info.dtype)
            result = np.full(size, 77, DTYPES[info.dtype]).reshape(size // info.item_size, *shape)
            if info.time_axis:
                result = Ragged(result, np.full(rows + 1, -1))
            results[info.name.decode()] = result
            outputs[index] = tensor(info.name.decode(), result)
        if streams is None:
            self.check(self.library.rnnx_session_run(session, *arguments))
        else:
            handles = (c_void_p * len(streams))(*(each and each.handle for each in streams))
            push = self.library.rnnx_session_push
            self.check(push(session, arguments[0], handles, *arguments[1:]))
        return results


class Stream:
    def __init__(self, model):
        self.model, self.handle = model, c_void_p()
        model.check(model.library.rnnx_stream_create(model.model, byref(self.handle)))
        weakref.finalize(self, model.library.rnnx_stream_free, self.handle)

    def reset(self):
        self.model.check(self.model.library.rnnx_stream_reset(self.handle))

    def save(self):
        size = c_size_t(self.model.info.state_bytes)
        saved = ctypes.create_string_buffer(size.value)
        self.model.check(self.model.library.rnnx_stream_save(self.handle, saved, size))
        return saved.raw

    def restore(self, saved):
        restore = self.model.library.rnnx_stream_restore
        self.model.check(restore(self.handle, saved, c_size_t(len(saved))))


def tensor(name, given):
    values, offsets = (given.values, given.offsets) if isinstance(given, Ragged) else (given, None)
    assert values.flags.c_contiguous
    where = None if offsets is None else offsets.ctypes.data
    dtype = DTYPES.index(values.dtype.name)
    return Tensor(name.encode(), dtype, values.ctypes.data, values.size, where)


class CModel(rnnx.Model):
    """`rnnx.Model` only turns rows into a ragged batch. All the rest is the library's."""

    def __init__(self, path, engine, threads, library):
        handle = Handle(library, path, engine, threads)
        with (
            mock.patch("rnnx.runtime.executor.open_engine", return_value=handle),
            mock.patch("rnnx.runtime.model.Executor", CExecutor),
        ):
            super().__init__(read_bundle(path), handle.info.engine.decode(), None)


class CExecutor(Executor):
    def check_padded(self, inputs):
        return from_padded(self.manifest, inputs, False)

    def run(self, batch):
        return super().run(batch) if self.engine is None else self.engine.run(batch)
