"""`rnnx.Stream`, and the internal interface that pushes chunks to a model's streams."""

# The two classes are the two halves of one mechanism.
# ruff: noqa: SLF001

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np

from rnnx.runtime.errors import CLOSED, EngineError, InputError
from rnnx.runtime.inputs.ragged import Array, Batch, Outputs
from rnnx.runtime.streams.carriers import Carrier
from rnnx.runtime.streams.chunks import Chunks
from rnnx.runtime.streams.state import StateLayout
from rnnx.runtime.streams.turns import Turns

_STREAM_CLOSED = "the stream is closed; open another with model.stream()"


class Stream:
    """One sequence that arrives in chunks. `Model.stream` opens it.

    Threads that use one stream at the same time take turns, in no fixed order.
    """

    __slots__ = ("__weakref__", "_held", "_owner")

    def __init__(self, owner: "Streams", held: bytes) -> None:
        self._owner: Streams | None = owner  # None once the stream is closed.
        self._held = held

    def push(self, chunk: Any = None, /, *, outputs: Any = None, **inputs: Any) -> dict[str, Any]:
        """Runs the next steps, given as one row of `Model.run`, and returns that row's outputs.

        A per-step output covers this chunk, and a per-row one is the answer so far. The model's
        states are left out of the inputs. After an error, the stream is as it was.
        """
        owner, alone = self._owner or self._open_owner(), {self}
        owner._turns.take(alone)
        try:
            held, carrier = self._held, self._owner and owner._carrier
            if not carrier:
                carrier = self._open_owner()._open_carrier()
            plain = outputs is None and not inputs and owner.chunks.is_plain(chunk)
            if plain and (pushed := carrier.run_array(held, chunk)):
                answer, self._held = pushed
                return answer
            batch = owner.chunks.one(chunk, inputs, outputs)
            results, (self._held,) = carrier.run((held,), batch)
        finally:
            owner._turns.give_back(alone)
        return owner.chunks.format_one(results, batch.wanted)

    @property
    def state(self) -> dict[str, Array]:
        """A copy of the state, as arrays by name. `Model.stream(state=...)` goes on from it."""
        with self._turn() as (owner, held):
            return owner._layout.arrays(owner._open_carrier().record(held))

    def reset(self) -> None:
        """Takes the stream back to the start of a sequence."""
        with self._turn() as (owner, _):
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

    @contextlib.contextmanager
    def _turn(self) -> Iterator[tuple["Streams", bytes]]:
        turns = self._open_owner()._turns
        turns.take({self})
        try:
            held = self._held
            yield self._open_owner(), held
        finally:
            turns.give_back({self})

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
        self._layout, self._turns = layout, Turns()
        self._carrier: Carrier | None = carrier  # None once the model is closed.

    def open(self, state: Any = None) -> Stream:
        record = self._layout.initial if state is None else self._layout.record(state)
        return Stream(self, self._open_carrier().hold(record))

    def push(
        self, streams: Any, chunks: Any, inputs: dict[str, Any], outputs: Any = None
    ) -> list[dict[str, Any]]:
        """Takes all three steps, for the arguments of `Model.push`."""
        batch = self._batch(streams, chunks, inputs, outputs)
        return self.chunks.format(self.run(batch.streams, batch), batch.wanted) if batch else []

    def check_many(
        self, streams: Any, chunks: Any, inputs: dict[str, Any], outputs: Any = None
    ) -> Batch | None:
        """Validates the arguments of `Model.push`. Returns None if there are no streams."""
        batch = self._batch(streams, chunks, inputs, outputs)
        self._check_streams(batch.streams if batch else ())
        return batch

    def check_stream(self, stream: Any, row: int | None = None) -> None:
        if type(stream) is not Stream:
            raise InputError(f"give a stream from model.stream(), not {type(stream).__name__}", row)
        if stream._owner is None:
            raise InputError(_STREAM_CLOSED, row)
        if stream._owner is not self:
            raise InputError("the stream is another model's; push it with that model", row)

    def run(self, streams: Sequence[Stream], batch: Batch) -> Outputs:
        """Runs row i of a batch as the next chunk of stream i. An error changes no stream."""
        carrier = self._open_carrier()
        group = set(streams) if set(map(type, streams)) == {Stream} else set()
        if len(group) < len(streams):
            self._check_streams(streams)
        self._turns.take(group)
        try:
            held = [stream._held for stream in streams]
            if [stream._owner for stream in streams].count(self) < len(streams):
                self._check_streams(streams)
            outputs, following = carrier.run(held, batch)
            if following is not held:
                for stream, state in zip(streams, following, strict=True):
                    stream._held = state
        finally:
            self._turns.give_back(group)
        return outputs

    def close(self) -> None:
        self._carrier = None

    def _batch(
        self, streams: Any, chunks: Any, inputs: dict[str, Any], outputs: Any
    ) -> Batch | None:
        """Validates the chunks. `run` checks the streams themselves, more cheaply."""
        if isinstance(streams, Mapping | set | str) or not np.iterable(streams):
            raise InputError(f"give a list of streams, not {type(streams).__name__}")
        streams = list(streams)
        if not streams and not inputs and isinstance(chunks, list | tuple) and not chunks:
            return None
        batch = self.chunks.many(len(streams), chunks, inputs, outputs)
        batch.streams = streams
        return batch if streams else None

    def _check_streams(self, streams: Sequence[Any]) -> None:
        seen = set()
        for row, stream in enumerate(streams):
            self.check_stream(stream, row)
            if stream in seen:
                remedy = "join its chunks, or push them one after the other"
                raise InputError(f"the stream is given twice; {remedy}", row)
            seen.add(stream)

    def _open_carrier(self) -> Carrier:
        if (carrier := self._carrier) is None:
            raise EngineError(CLOSED)
        return carrier
