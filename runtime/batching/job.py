"""One queued request, and the delivery of its result to the thread or event loop that waits."""

import asyncio
import contextlib
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from time import monotonic
from typing import Any

from rnnx.runtime.errors import DeadlineError
from rnnx.runtime.inputs.ragged import Array, Batch, Outputs

TIMED_OUT = "the request was not answered within its timeout; allow longer, or send less at once"


class Job:
    """A request in the queue. `finish` converts its outputs to the result that the caller wants."""

    __slots__ = (
        *("__weakref__", "batch", "deadline", "finish", "future", "loop"),
        *("parts", "rows", "rows_taken", "token_offsets", "tokens", "undecided"),
    )

    def __init__(
        self,
        batch: Batch,
        size: tuple[int, int],
        finish: Callable[[Outputs], Any] | None,
        timeout: float | None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        self.batch, self.finish, self.loop = batch, finish, loop
        self.rows, self.tokens = size
        self.deadline = math.inf if timeout is None else monotonic() + timeout
        self.future: Any = Future() if loop is None else loop.create_future()
        # The progress of a request that is too large for one run.
        self.token_offsets: Array | None = None  # The number of tokens before each row.
        self.rows_taken = 0
        self.parts: list[Outputs] = []
        self.undecided = threading.Lock() if batch.streams else None

    def decide(self) -> bool:
        """Returns whether the caller may run or expire this job.

        A push either runs or expires, never both, so one that timed out can safely be sent again.
        """
        return self.undecided is None or self.undecided.acquire(blocking=False)

    def expire(self) -> None:
        if self.decide():
            self.settle(DeadlineError(TIMED_OUT))

    def settle(self, result: Outputs | Exception) -> None:
        """Completes the future, unless it is complete already."""
        if self.future.done():
            return
        try:
            if not isinstance(result, Exception):
                try:
                    value = result if self.finish is None else self.finish(result)
                except Exception as error:
                    result = error
                else:
                    self.future.set_result(value)
                    return
            self.future.set_exception(result)
        except InvalidStateError:
            pass  # The caller's thread has just cancelled it.


Results = list[tuple[Job, Outputs | Exception]]


def deliver(results: Results) -> None:
    """Settles each job on its own event loop, if it has one. Each loop is woken only once."""
    by_loop: dict[asyncio.AbstractEventLoop | None, Results] = {}
    for result in results:
        by_loop.setdefault(result[0].loop, []).append(result)
    for loop, own in by_loop.items():
        if loop is None:
            _settle_all(own)
        else:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_settle_all, own)


def _settle_all(results: Results) -> None:
    for job, result in results:
        try:  # noqa: SIM105  This runs for every request, and `suppress` is not free.
            job.settle(result)
        except SystemExit:
            pass  # A future's callback must not end the worker.
