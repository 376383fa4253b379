"""The two ways of carrying states: through a graph's inputs and outputs, or in our kernels."""

import abc
import ctypes
import sys
from collections.abc import Sequence

import numpy as np

from rnnx.runtime import native
from rnnx.runtime.bundle.manifest import Manifest, Streaming
from rnnx.runtime.engines.base import Run
from rnnx.runtime.engines.fused import FusedEngine
from rnnx.runtime.inputs.ragged import Array, Batch, Outputs
from rnnx.runtime.streams.state import StateLayout

_STARTED = "started"  # The state that tells a stream's first chunk from the later ones.


class Carrier(abc.ABC):
    """Runs chunks on an engine. Each stream holds one `bytes` object, which only this class reads.

    Joining those objects gathers the states of a whole batch with no Python work for each stream.
    """

    @abc.abstractmethod
    def hold(self, record: bytes) -> bytes:
        """Returns what a stream holds in order to have this state."""

    @abc.abstractmethod
    def record(self, held: bytes) -> bytes: ...

    @abc.abstractmethod
    def run(self, held: Sequence[bytes], batch: Batch) -> tuple[Outputs, Sequence[bytes]]:
        """Returns the outputs and what the streams hold next. A failure changes no state."""

    def run_array(self, held: bytes, chunk: Array) -> dict[str, Array] | None:
        """Pushes one unchecked chunk, if there is a faster way to than `run`.

        Returns None, and changes nothing, for a chunk that needs converting or may be invalid.
        """
        return None


class GraphCarrier(Carrier):
    """A stream holds its record, which is passed to the graph and replaced by what comes back."""

    def __init__(self, run: Run, streaming: Streaming, layout: StateLayout) -> None:
        self._run, self._states, self._dtype = run, streaming.states, layout.dtype

    def hold(self, record: bytes) -> bytes:
        return record

    def record(self, held: bytes) -> bytes:
        return held

    def run(self, held: Sequence[bytes], batch: Batch) -> tuple[Outputs, Sequence[bytes]]:
        if not self._states:
            return self._run(batch), held
        before = np.frombuffer(b"".join(held), self._dtype)
        tensors = dict(batch.tensors)
        for name in self._states:
            tensors[name] = before[name]
        wanted = batch.wanted and (*batch.wanted, *self._states.values())
        outputs = self._run(Batch(tensors, wanted=wanted))
        after = np.empty(len(held), self._dtype)
        for name, following in self._states.items():
            after[name] = outputs[following]
        if len(held) == 1:
            return outputs, [after.tobytes()]
        return outputs, after.view((np.void, self._dtype.itemsize)).tolist()


class _NativeStream(bytes):
    """The address of an `rnnx_stream`, which is freed with the last reference to this object."""

    __slots__ = ()

    @property
    def pointer(self) -> int:
        return int.from_bytes(self, sys.byteorder)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            native.library().rnnx_stream_free(self.pointer)


class FusedCarrier(Carrier):
    """A stream holds a stream of the C interface, whose state the kernels update in place."""

    def __init__(self, engine: FusedEngine, layout: StateLayout, chunks: Manifest) -> None:
        self._engine, self._initial = engine, layout.initial
        # The native model is the bare network, whose state always ends with the flag.
        self._flag = b"" if _STARTED in (layout.dtype.names or ()) else np.float32(1).tobytes()
        # The library checks a chunk's values, but knows neither the limits nor the padding id.
        spec, limits, streaming = chunks.sequence, chunks.limits, engine.manifest.stream
        self._dtype, self._item_shape = spec.numpy_dtype, spec.item_shape
        self._lengths = range(0)
        if streaming and not spec.ends_rows and limits.min_length == streaming.frame:
            self._lengths = range(limits.min_length, limits.max_length + 1, streaming.frame)

    def hold(self, record: bytes) -> bytes:
        library, pointer = native.library(), ctypes.c_void_p()
        native.check(library.rnnx_stream_create(self._engine.model.pointer, pointer))
        held = _NativeStream(bytes(pointer))
        if record is not self._initial:
            record += self._flag
            native.check(library.rnnx_stream_restore(pointer, record, len(record)))
        return held

    def record(self, held: bytes) -> bytes:
        assert isinstance(held, _NativeStream)
        saved = ctypes.create_string_buffer(len(self._initial) + len(self._flag))
        native.check(native.library().rnnx_stream_save(held.pointer, saved, len(saved)))
        return saved.raw[: len(self._initial)]

    def run(self, held: Sequence[bytes], batch: Batch) -> tuple[Outputs, Sequence[bytes]]:
        return self._engine.run(batch, b"".join(held)), held

    def run_array(self, held: bytes, chunk: Array) -> dict[str, Array] | None:
        shape = chunk.shape
        fits = shape and shape[0] in self._lengths and shape[1:] == self._item_shape
        return self._engine.push_one(held, chunk) if fits and chunk.dtype is self._dtype else None
