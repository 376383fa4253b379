"""One served model: its batcher, codec, health check and metrics."""

import math
import re
from dataclasses import dataclass, field

from rnnx.runtime.batching.batcher import Batcher
from rnnx.runtime.bundle.reader import REFERENCE, Bundle
from rnnx.runtime.bundle.reference import check_references
from rnnx.runtime.errors import EngineError, InputError
from rnnx.runtime.model import Model
from rnnx.runtime.serving.http.health import Health
from rnnx.runtime.serving.http.page import summary
from rnnx.runtime.serving.http.prometheus import Counts, Meter
from rnnx.runtime.serving.http.sequences import Sequences
from rnnx.runtime.serving.kserve.codec import Codec
from rnnx.runtime.streams.stream import Streams


@dataclass(frozen=True)
class Settings:
    max_tokens: int | None = None
    max_queue: int = 1024
    max_body: int = 16 << 20
    timeout: float = 30.0
    api_key: str | None = field(default=None, repr=False)
    max_streams: int = 4096
    stream_timeout: float = 60.0
    no_sequences: str = ""  # Why sequences are refused, if several processes share the requests.

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise InputError("the API key must be one or more ASCII letters, digits or signs")
        for name, seconds in ("timeout", self.timeout), ("stream-timeout", self.stream_timeout):
            if not 0 < seconds < math.inf:
                raise InputError(f"{name} must be a positive number of seconds, not {seconds}")

    @property
    def max_reply(self) -> int:
        """The most bytes of tensors that one reply may hold."""
        return 4 * self.max_body


class Endpoint:
    def __init__(
        self,
        name: str,
        bundle: Bundle,
        model: Model,
        settings: Settings,
        counts: Counts | None = None,
    ) -> None:
        self.name, self.model, self.executor = name, model, model.executor
        self.batcher = Batcher(model, max_tokens=settings.max_tokens, max_queue=settings.max_queue)
        self.scheduler = self.batcher.scheduler
        self.codec = Codec(name, model.executor, settings.max_reply)
        self.sequences = Sequences(settings.max_streams, settings.stream_timeout)
        self.streams: Streams | None = None  # They open at the first request of a sequence.
        self.health = Health(name, self._check, settings.timeout)
        self.meter = Meter(
            name, self.scheduler, self.sequences, self.health, counts or Counts.new()
        )
        self.summary = summary(name, bundle, model.executor)
        self._references = Bundle(bundle.manifest, {REFERENCE: bundle.files[REFERENCE]})

    def _check(self) -> None:
        for result in check_references(self._references, self.model.engine, [self.executor.run]):
            if not result.passed:
                raise EngineError(f"the engine gives a wrong {result.output} on a reference input")
