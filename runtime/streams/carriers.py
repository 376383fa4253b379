"""The ways of carrying states: through a graph's inputs and outputs, or in our kernels."""

import abc
import ctypes
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rnnx.runtime import native
from rnnx.runtime.bundle.manifest import Manifest, Streaming
from rnnx.runtime.engines.base import ArrayEngine, Run
from rnnx.runtime.engines.fused import FusedEngine
from rnnx.runtime.inputs.ragged import Array, Batch, Outputs
from rnnx.runtime.inputs.values import is_within, value_range
from rnnx.runtime.streams.state import StateLayout

_STARTED = "started"  # The state that tells a stream's first chunk from the later ones.

Pushed = tuple[dict[str, Array], bytes]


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

    def run_array(self, held: bytes, chunk: Array) -> Pushed | None:
        """Pushes one chunk that `Chunks.is_plain`, if there is a faster way than `run`.

        Returns the outputs and what the stream holds next, or None if a value may be invalid.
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


class ArrayCarrier(GraphCarrier):
    """Gives a single chunk straight to the graph. With one row, a state needs no transposing."""

    def __init__(
        self, engine: ArrayEngine, streaming: Streaming, layout: StateLayout, chunks: Manifest
    ) -> None:
        super().__init__(engine.run, streaming, layout)
        self._run_arrays, self._input = engine.run_arrays, chunks.sequence
        self._range, self._outputs = value_range(chunks, self._input), chunks.outputs
        fields: Mapping[str, Any] = layout.dtype.fields or {}
        self._fields = [
            (spec.name, spec.shape_for(1, 1), spec.numpy_dtype, fields[spec.name][1])
            for spec in layout.specs
        ]
        self._following = [streaming.states[spec.name] for spec in layout.specs]
        # A record with gaps between its fields is not just those fields joined.
        has_gaps = sum(field[0].itemsize for field in fields.values()) < layout.dtype.itemsize
        self._applies = len(chunks.inputs) == 1 and not has_gaps

    def run_array(self, held: bytes, chunk: Array) -> Pushed | None:
        if not (self._applies and chunk.flags.aligned and is_within(chunk, *self._range)):
            return None
        spec = self._input
        feed = {spec.name: spec.graph_order(chunk[None])}
        for name, shape, dtype, offset in self._fields:
            feed[name] = np.ndarray(shape, dtype, held, offset)
        arrays = self._run_arrays(feed, 1, 1 if spec.time_axis is None else len(chunk), None)
        outputs = {}
        for spec in self._outputs:
            outputs[spec.name] = spec.rows_first(arrays[spec.name])[0]
        return outputs, b"".join([arrays[name].tobytes() for name in self._following])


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

    def __init__(self, engine: FusedEngine, layout: StateLayout) -> None:
        self._engine, self._initial = engine, layout.initial
        # The native model is the bare network, whose state always ends with the flag.
        self._flag = b"" if _STARTED in (layout.dtype.names or ()) else np.float32(1).tobytes()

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

    def run_array(self, held: bytes, chunk: Array) -> Pushed | None:
        outputs = self._engine.push_one(held, chunk)
        return (outputs, held) if outputs else None
