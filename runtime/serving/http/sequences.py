"""One model's open streams, by the ids that their clients gave them."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic

from rnnx.runtime.errors import InputError, OverloadError
from rnnx.runtime.serving.kserve.request import show
from rnnx.runtime.serving.kserve.sequence import Place
from rnnx.runtime.streams.stream import Stream, Streams


@dataclass(slots=True)
class _Entry:
    stream: Stream
    used: float = 0
    requests: int = 0  # A sequence is not idle while any of its requests is being answered.


class Sequences:
    """Only the event loop's thread uses this. A stream's state is freed when it is dropped."""

    def __init__(self, limit: int, idle_seconds: float) -> None:
        self._limit, self._idle_seconds = limit, idle_seconds
        self._open: OrderedDict[int | str, _Entry] = OrderedDict()  # The longest idle is first.

    def __len__(self) -> int:
        return len(self._open)

    @contextlib.contextmanager
    def stream_for(self, place: Place, streams: Streams) -> Iterator[Stream]:
        """Gives a request its stream. A request that fails neither starts nor ends a sequence."""
        self.drop_idle()
        entry = earlier = self._open.get(place.id)
        if place.start:
            if earlier is None and len(self._open) >= self._limit:
                raise OverloadError(
                    f"{self._limit} sequences are open, which is the limit; end some with "
                    "sequence_end, or start the server with a larger --max-streams"
                )
            entry = _Entry(streams.open())
        elif entry is None:
            raise InputError(
                f"sequence {show(place.id)} is not open: it was never started, has ended, or has "
                f"expired after {self._idle_seconds:g} idle seconds; begin it with sequence_start"
            )
        assert entry is not None
        self._store(place.id, entry)
        entry.requests += 1
        following = earlier
        try:
            yield entry.stream
            following = None if place.end else entry
        finally:
            entry.requests -= 1
            if self._open.get(place.id) is entry:  # A later request may have started it again.
                self._store(place.id, following)

    def drop_idle(self) -> None:
        oldest_kept = monotonic() - self._idle_seconds
        for _ in range(len(self._open)):
            name, entry = next(iter(self._open.items()))
            if entry.used > oldest_kept:
                break
            self._store(name, entry if entry.requests else None)

    def _store(self, name: int | str, entry: _Entry | None) -> None:
        self._open.pop(name, None)
        if entry is not None:
            self._open[name], entry.used = entry, monotonic()
