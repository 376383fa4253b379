"""`rnnx.Batcher`, which runs the requests of many threads and coroutines together."""

import numbers
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, NoReturn, Self, TypeVar

from rnnx.runtime.batching.scheduler import Finish, Scheduler
from rnnx.runtime.engines import GPU_ENGINES
from rnnx.runtime.errors import InputError
from rnnx.runtime.executor import Format
from rnnx.runtime.inputs.ragged import Batch, Outputs, Ragged, Tensors
from rnnx.runtime.model import Model
from rnnx.runtime.streams.stream import Stream
from rnnx.runtime.text.predictor import Prediction, Text

_T = TypeVar("_T")

# A CPU is saturated by a few dozen rows, and a longer run only makes its requests wait.
_CPU_TOKENS, _GPU_TOKENS = 1024, 32768


class Batcher:
    """Merges concurrent requests, of any lengths, into runs of up to `max_tokens` steps.

    A request that finds `max_queue` others waiting raises `OverloadError`, and one that is not
    answered in `timeout` seconds raises `DeadlineError`. Threads and event loops may share it.
    """

    def __init__(self, model: Model, *, max_tokens: int | None = None, max_queue: int = 1024):
        if not isinstance(model, Model):
            raise InputError(f"give a model from rnnx.load, not {type(model).__name__}")
        if max_tokens is None:
            max_tokens = _GPU_TOKENS if model.engine in GPU_ENGINES else _CPU_TOKENS
        for name, value in (("max_tokens", max_tokens), ("max_queue", max_queue)):
            if not isinstance(value, numbers.Integral) or value < 1:
                raise InputError(f"{name} must be a whole number from 1 up, not {value!r}")
        self._executor = model.executor
        # Like `Model.executor`, this is for rnnx's own use.
        self.scheduler = Scheduler(model.executor, int(max_tokens), int(max_queue))

    def run(
        self,
        rows: Any = None,
        /,
        *,
        timeout: float | None = None,
        outputs: Any = None,
        **inputs: Any,
    ) -> dict[str, Any]:
        """Works as `Model.run` does, but may share the engine's run with other requests."""
        return self.scheduler.run(*self._checked(rows, inputs, outputs), _seconds(timeout))

    async def run_async(
        self,
        rows: Any = None,
        /,
        *,
        timeout: float | None = None,
        outputs: Any = None,
        **inputs: Any,
    ) -> dict[str, Any]:
        """Works as `run` does, in a coroutine. Cancelling it withdraws the request."""
        return await self._await(*self._checked(rows, inputs, outputs), _seconds(timeout))

    def submit(
        self,
        rows: Any = None,
        /,
        *,
        timeout: float | None = None,
        outputs: Any = None,
        **inputs: Any,
    ) -> Future[dict[str, Any]]:
        """Starts `run` on a copy of the inputs, and returns a future that can be cancelled."""
        batch, finish = self._checked(rows, inputs, outputs)
        batch.tensors = _copy(batch.tensors)
        return self.scheduler.submit(batch, finish, _seconds(timeout))

    def push(
        self,
        streams: Any,
        chunks: Any = None,
        /,
        *,
        timeout: float | None = None,
        outputs: Any = None,
        **inputs: Any,
    ) -> Any:
        """Works as `Stream.push` does for a stream, and as `Model.push` does for a list of them.

        A stream's pushes run in the order in which they arrive. One that times out has not run.
        """
        batch, finish = self._checked_push(streams, chunks, inputs, outputs)
        return self.scheduler.run(batch, finish, _seconds(timeout)) if batch else []

    async def push_async(
        self,
        streams: Any,
        chunks: Any = None,
        /,
        *,
        timeout: float | None = None,
        outputs: Any = None,
        **inputs: Any,
    ) -> Any:
        """Works as `push` does, in a coroutine. Cancelling it is too late once it has begun."""
        batch, finish = self._checked_push(streams, chunks, inputs, outputs)
        return await self._await(batch, finish, _seconds(timeout)) if batch else []

    def predict(
        self, texts: Iterable[Text], *, attention: bool = False, timeout: float | None = None
    ) -> list[Prediction]:
        """Works as `Model.predict` does, but may share the engine's run with other requests."""
        return self.scheduler.run(*self._executor.check_texts(texts, attention), _seconds(timeout))

    async def predict_async(
        self, texts: Iterable[Text], *, attention: bool = False, timeout: float | None = None
    ) -> list[Prediction]:
        return await self._await(*self._executor.check_texts(texts, attention), _seconds(timeout))

    def close(self) -> None:
        """Refuses new requests, and waits for the accepted ones. The model stays open."""
        self.scheduler.close()

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "a Batcher cannot be pickled, because its queue belongs to one process; "
            "pickle the model, and make a batcher in each process"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _await(self, batch: Batch, finish: Finish[_T], timeout: float | None) -> _T:
        job = self.scheduler.enqueue(batch, finish, timeout)
        result: _T = await self.scheduler.outcome(job, timeout)
        return result

    def _checked(self, rows: Any, inputs: dict[str, Any], outputs: Any) -> tuple[Batch, Format]:
        batch, formatted = self._executor.check_call(rows, inputs, outputs)
        # A view would keep other callers' outputs alive, and expose them through its `base`.
        return batch, lambda results: formatted(_copy(results))

    def _checked_push(
        self, streams: Any, chunks: Any, inputs: dict[str, Any], outputs: Any
    ) -> tuple[Batch | None, Finish[Any]]:
        owner, alone = self._executor.streams(), isinstance(streams, Stream)
        batch: Batch | None
        if alone:
            owner.check_stream(streams)
            batch = owner.chunks.one(chunks, inputs, outputs)
            batch.streams = [streams]
        else:
            batch = owner.check_many(streams, chunks, inputs, outputs)

        def finish(results: Outputs) -> Any:
            rows = owner.chunks.format(_copy(results), batch.wanted if batch else None)
            return rows[0] if alone else rows

        return batch, finish


def _copy(tensors: Tensors) -> Tensors:
    return {
        name: Ragged(each.values.copy(), each.offsets) if isinstance(each, Ragged) else each.copy()
        for name, each in tensors.items()
    }


def _seconds(timeout: float | None) -> float | None:
    if timeout is None:
        return None
    if not isinstance(timeout, numbers.Real) or timeout != timeout:
        raise InputError(f"timeout must be a number of seconds, not {timeout!r}")
    return min(max(float(timeout), 0.0), threading.TIMEOUT_MAX / 2)
