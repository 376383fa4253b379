"""`rnnx.Stream`, and the internal interface that pushes chunks to a model's streams."""

# The two classes are the two halves of one mechanism.
# ruff: noqa: SLF001

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from rnnx.runtime.errors import CLOSED, EngineError, InputError
from rnnx.runtime.inputs.ragged import Array, Batch, Outputs
from rnnx.runtime.streams.carriers import Carrier
from rnnx.runtime.streams.chunks import Chunks
from rnnx.runtime.streams.state import StateLayout

_STREAM_CLOSED = "the stream is closed; open another with model.stream()"
_TWICE = "the stream is given twice; join its chunks, or push them one after the other"


class Stream:
    """One sequence that arrives in chunks. `Model.stream` opens it.

    Threads that use one stream at the same time take turns, in no fixed order.
    """

    __slots__ = ("__weakref__", "_held", "_owner", "_turn")

    def __init__(self, owner: "Streams", held: bytes) -> None:
        self._owner: Streams | None = owner  # None once the stream is closed.
        self._held = held
        self._turn = threading.Lock()

    def push(self, chunk: Any = None, /, *, outputs: Any = None, **inputs: Any) -> dict[str, Any]:
        """Runs the next steps, given as one row of `Model.run`, and returns that row's outputs.

        A per-step output covers this chunk, and a per-row one is the answer so far. The model's
        states are left out of the inputs. After an error, the stream is as it was.
        """
        with self._turn:
            held, owner = self._held, self._owner or self._open_owner()
            carrier = owner._carrier or owner._open_carrier()
            plain = type(chunk) is np.ndarray and outputs is None and not inputs
            if plain and (answer := carrier.run_array(held, chunk)):
                return answer
            batch = owner.chunks.one(chunk, inputs, outputs)
            results, (self._held,) = carrier.run((held,), batch)
        return owner.chunks.format(results, batch.wanted)[0]

    @property
    def state(self) -> dict[str, Array]:
        """A copy of the state, as arrays by name. `Model.stream(state=...)` goes on from it."""
        with self._turn:
            held, owner = self._held, self._open_owner()
            return owner._layout.arrays(owner._open_carrier().record(held))

    def reset(self) -> None:
        """Takes the stream back to the start of a sequence."""
        with self._turn:
            owner = self._open_owner()
            self._held = owner._open_carrier().hold(owner._layout.initial)

    def close(self) -> None:
        """Frees the state, as dropping the stream also does. A push in progress still ends."""
        # This takes no turn, so a signal handler may call it. Others read these in reverse order.
        self._owner = None
        self._held = b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "a stream cannot be pickled or copied; pass stream.state to model.stream(state=...)"
        )

    def __repr__(self) -> str:
        owner = self._owner
        return f"<rnnx.Stream of {owner.manifest.model}>" if owner else "<rnnx.Stream (closed)>"

    def _open_owner(self) -> "Streams":
        if (owner := self._owner) is None:
            raise InputError(_STREAM_CLOSED)
        return owner


class Streams:
    """Splits a push into its steps: check the chunks, run the batch, and format the outputs.

    The batcher and the server take the steps one by one, so that many pushes can share a run.
    """

    def __init__(self, chunks: Chunks, layout: StateLayout, carrier: Carrier) -> None:
        self.chunks, self.manifest = chunks, chunks.manifest
        self._layout = layout
        self._carrier: Carrier | None = carrier  # None once the model is closed.

    def open(self, state: Any = None) -> Stream:
        record = self._layout.initial if state is None else self._layout.record(state)
        return Stream(self, self._open_carrier().hold(record))

    def push(
        self, streams: Any, chunks: Any, inputs: dict[str, Any], outputs: Any = None
    ) -> list[dict[str, Any]]:
        """Takes all three steps, for the arguments of `Model.push`."""
        batch = self._batch(streams, chunks, inputs, outputs)
        return self.format(self.run(batch.streams, batch), batch.wanted) if batch else []

    def check_many(
        self, streams: Any, chunks: Any, inputs: dict[str, Any], outputs: Any = None
    ) -> Batch | None:
        """Validates the arguments of `Model.push`. Returns None if there are no streams."""
        batch = self._batch(streams, chunks, inputs, outputs)
        seen = set()
        for row, stream in enumerate(batch.streams if batch else ()):
            self.check_stream(stream, row)
            if stream in seen:
                raise InputError(_TWICE, row)
            seen.add(stream)
        return batch

    def check(self, chunk: Any, inputs: dict[str, Any], outputs: Any = None) -> Batch:
        """Validates the arguments of `Stream.push`. The batch may share the caller's arrays."""
        return self.chunks.one(chunk, inputs, outputs)

    def check_frames(self, batch: Batch) -> None:
        """Completes the check of a batch that was validated against `manifest` in another way."""
        self.chunks.check_frames(batch)

    def check_stream(self, stream: Any, row: int | None = None) -> None:
        if not isinstance(stream, Stream):
            raise InputError(f"give a stream from model.stream(), not {type(stream).__name__}", row)
        if stream._owner is None:
            raise InputError(_STREAM_CLOSED, row)
        if stream._owner is not self:
            raise InputError("the stream is another model's; push it with that model", row)

    def run(self, streams: Sequence[Stream], batch: Batch) -> Outputs:
        """Runs row i of a batch as the next chunk of stream i. An error changes no stream."""
        carrier = self._open_carrier()
        while True:
            held: list[bytes] = []
            try:
                for stream in streams:
                    if type(stream) is not Stream or not stream._turn.acquire(False):
                        break
                    held.append(stream._held)
                    if stream._owner is not self:
                        self.check_stream(stream, len(held) - 1)
                else:
                    outputs, following = carrier.run(held, batch)
                    if following is not held:
                        for stream, state in zip(streams, following, strict=True):
                            stream._held = state
                    return outputs
            finally:
                for stream in streams[: len(held)]:
                    stream._turn.release()
            self._wait_for(streams, len(held))

    def format(
        self, outputs: Outputs, wanted: tuple[str, ...] | None = None
    ) -> list[dict[str, Any]]:
        """Returns what `Stream.push` would for each row."""
        return self.chunks.format(outputs, wanted)

    def close(self) -> None:
        self._carrier = None

    def _batch(
        self, streams: Any, chunks: Any, inputs: dict[str, Any], outputs: Any
    ) -> Batch | None:
        """Validates the chunks. `run` checks the streams themselves, as it takes their turns."""
        if isinstance(streams, Mapping | set | str) or not np.iterable(streams):
            raise InputError(f"give a list of streams, not {type(streams).__name__}")
        streams = list(streams)
        if not streams and not inputs and isinstance(chunks, list | tuple) and not chunks:
            return None
        batch = self.chunks.many(len(streams), chunks, inputs, outputs)
        batch.streams = streams
        return batch if streams else None

    def _wait_for(self, streams: Sequence[Stream], row: int) -> None:
        """Waits for a stream that was not free. Holding no other meanwhile rules out a deadlock."""
        stream = streams[row]
        self.check_stream(stream, row)
        if stream in streams[:row]:
            raise InputError(_TWICE, row)
        with stream._turn:
            pass

    def _open_carrier(self) -> Carrier:
        if (carrier := self._carrier) is None:
            raise EngineError(CLOSED)
        return carrier
