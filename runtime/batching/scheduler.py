"""The queue between many callers and one engine. It decides which rows run together, and when."""

import asyncio
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from time import monotonic
from typing import Any, TypeVar, cast

import numpy as np

from rnnx.runtime.batching.job import TIMED_OUT, Job, Results, deliver
from rnnx.runtime.batching.merge import join, result_or_error, run_together, split
from rnnx.runtime.errors import DeadlineError, EngineError, OverloadError
from rnnx.runtime.executor import Executor
from rnnx.runtime.inputs.ragged import Batch, Outputs, Ragged

_T = TypeVar("_T")
Finish = Callable[[Outputs], _T]

_IDLE_SECONDS = 2.0  # The worker thread then ends, so that it does not keep the model alive.


class Scheduler:
    """Runs requests in order of arrival. A run takes whatever has queued, and waits for no more.

    A request of over `max_tokens` runs in parts, and goes to the back of the queue after each.
    A push is never split, and waits for a later run while an earlier push has one of its streams.
    """

    def __init__(self, executor: Executor, max_tokens: int, max_queue: int) -> None:
        self.max_tokens, self.max_queue = max_tokens, max_queue
        self.on_run: Callable[[int, int], None] | None = None  # Is told each run's rows and tokens.
        self._executor = executor
        self._axes = [specs[0].name for specs in executor.manifest.axes.values()]
        self._pad_to = executor.manifest.padding.pad_to
        self._closed = False
        self.reset()
        _schedulers.add(self)

    def __len__(self) -> int:
        """Returns the number of waiting requests."""
        return len(self._queue)

    def check_room(self) -> None:
        if len(self._queue) >= self.max_queue:
            raise OverloadError(
                f"the queue is full, with {self.max_queue} requests waiting; try again shortly"
            )

    def run(self, batch: Batch, finish: Finish[_T], timeout: float | None) -> _T:
        job = Job(batch, self._size(batch), finish, timeout)
        future: Future[_T] = job.future
        if threading.current_thread() is self._worker:  # A future's callback would deadlock.
            job.settle(result_or_error(self._run, batch))
            return future.result()
        # When the engine is idle, running on the caller's thread saves two thread wake-ups.
        if timeout is None and job.tokens <= self.max_tokens and self._claim():
            try:
                outputs = result_or_error(self._run, batch)
            finally:
                self._release()
            if isinstance(outputs, Exception):
                raise outputs
            return finish(outputs)
        self._put(job)
        try:
            return future.result(timeout)
        except TimeoutError:
            job.expire()
            return future.result()
        finally:
            self._withdraw(job)

    def submit(self, batch: Batch, finish: Finish[_T], timeout: float | None) -> Future[_T]:
        job = Job(batch, self._size(batch), finish, timeout)
        future: Future[_T] = job.future
        job_ref = weakref.ref(job)  # A future that outlives the run must not keep the inputs alive.

        def on_done(_: object) -> None:
            if future.cancelled():
                future.set_running_or_notify_cancel()  # For `concurrent.futures.wait`.
                self._withdraw(job_ref())

        future.add_done_callback(on_done)
        self._put(job)
        return future

    def enqueue(self, batch: Batch, finish: Finish[Any] | None, timeout: float | None) -> Job:
        """Queues a request from a coroutine, which must then await `outcome`."""
        job = Job(batch, self._size(batch), finish, timeout, asyncio.get_running_loop())
        self._put(job)
        return job

    async def outcome(self, job: Job, timeout: float | None = None) -> Any:
        """Awaits a job. Without `timeout`, a missed deadline is noticed only at the job's turn."""
        timer = timeout is not None and job.future.get_loop().call_later(timeout, job.expire)
        try:
            return await job.future
        except BaseException:
            self._withdraw(job)
            job.future = _SETTLED  # The error's traceback would hold the inputs in a cycle.
            raise
        finally:
            if timer:
                timer.cancel()

    def close(self) -> None:
        """Refuses new requests, and waits for the accepted ones to finish."""
        with self._lock:
            self._closed = True
            worker = self._worker
            self._work.notify()
        if worker is not None and worker is not threading.current_thread():
            worker.join()
        with self._lock:
            self._free.wait_for(lambda: not self._claimed)

    def reset(self) -> None:
        """Starts with an empty queue and no worker thread."""
        self._lock = threading.Lock()
        self._work = threading.Condition(self._lock)
        self._free = threading.Condition(self._lock)
        self._queue: OrderedDict[Job, None] = OrderedDict()
        self._worker: threading.Thread | None = None
        self._running = False  # The worker is between taking rows and having their outputs.
        self._claimed = False  # A caller is running the engine on its own thread.

    def _size(self, batch: Batch) -> tuple[int, int]:
        """Returns the batch's rows, and the steps that the engine runs for them."""
        rows = batch.rows
        if self._pad_to or not self._axes:
            return rows, rows * (self._pad_to or 1) * (len(self._axes) or 1)
        tokens = 0
        for name in self._axes:
            tokens += len(cast(Ragged, batch.tensors[name]).values)
        return rows, tokens

    def _claim(self) -> bool:
        with self._lock:
            if self._claimed or self._running or self._queue or self._closed:
                return False
            self._claimed = True
            return True

    def _release(self) -> None:
        with self._lock:
            self._claimed = False
            if self._queue or self._closed:
                self._work.notify()
                self._free.notify_all()

    def _put(self, job: Job) -> None:
        with self._lock:
            if self._closed:
                raise EngineError("the batcher is closed; make another")
            self.check_room()
            if self._worker is None:
                worker = threading.Thread(target=self._serve, name="rnnx-batcher", daemon=True)
                worker.start()
                self._worker = worker
            elif not (self._running or self._queue):
                self._work.notify()
            self._queue[job] = None

    def _withdraw(self, job: Job | None) -> None:
        with self._lock:
            if job is not None:
                self._queue.pop(job, None)

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """Waits for requests and does one run. Returns False when the worker should end."""
        with self._lock:
            self._running = False
            while self._claimed or not self._queue:
                done = self._closed and not self._queue
                if (done or not self._work.wait(_IDLE_SECONDS)) and not self._queue:
                    self._worker = None
                    return False
            self._running = True
            jobs, batches, results = self._take()
        for job, result in zip(jobs, run_together(self._run, batches), strict=True):
            if job.token_offsets is None:
                results.append((job, result))
            elif isinstance(result, Exception):
                self._withdraw(job)
                results.append((job, result))
            else:
                job.parts.append(result)
                if job.rows_taken == job.rows:
                    results.append((job, result_or_error(join, job.parts)))
        deliver(results)
        return True

    def _take(self) -> tuple[list[Job], list[Batch], Results]:
        """Dequeues the next run. Returns its jobs, their batches, and errors for expired jobs."""
        queue, now, room = self._queue, monotonic(), self.max_tokens
        jobs: list[Job] = []
        batches: list[Batch] = []
        late: Results = []
        busy: set[object] = set()  # The streams of the pushes that are ahead in the queue.
        waiting: list[Job] = []
        while queue:
            job = next(iter(queue))
            streams = job.batch.streams
            if job.deadline <= now:
                late.append((job, DeadlineError(TIMED_OUT)))
            elif streams and not busy.isdisjoint(streams):
                waiting.append(job)
                busy.update(streams)
            elif job.tokens > room and jobs:
                break
            elif job.tokens > room and job.rows > 1 and not (job.batch.runs_alone or streams):
                jobs.append(job)
                batches.append(self._next_rows(job))
                if job.rows_taken < job.rows:
                    queue.move_to_end(job)
                else:
                    del queue[job]
                break
            elif job.decide():
                jobs.append(job)
                batches.append(job.batch)
                room -= job.tokens
                busy.update(streams)
            del queue[job]
        for job in reversed(waiting):
            queue[job] = None
            queue.move_to_end(job, last=False)
        return jobs, batches, late

    def _next_rows(self, job: Job) -> Batch:
        """Takes as many of a large job's remaining rows as fit in one run, and at least one."""
        if job.token_offsets is None:
            steps: list[Any] = [job.batch.tensors[name] for name in self._axes]
            if self._pad_to or not steps:
                job.token_offsets = np.arange(job.rows + 1) * (job.tokens // job.rows)
            else:
                job.token_offsets = np.asarray(sum(each.offsets for each in steps))
        start, offsets = job.rows_taken, job.token_offsets
        fit = int(offsets.searchsorted(offsets[start] + self.max_tokens, "right")) - 1
        job.rows_taken = max(fit, start + 1)
        (rows,) = split(job.batch.tensors, [job.rows_taken - start], start)
        return replace(job.batch, tensors=rows)

    def _run(self, batch: Batch) -> Outputs:
        if self.on_run is not None:
            self.on_run(*self._size(batch))
        if batch.streams:
            return self._executor.streams().run(batch.streams, batch)
        return self._executor.run(batch)


def _after_fork() -> None:
    """Resets every scheduler, since a forked child has none of its parent's threads."""
    for scheduler in _schedulers:
        scheduler.reset()


_SETTLED: Future[None] = Future()
_SETTLED.set_result(None)
_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
