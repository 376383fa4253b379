"""Times candidates in turns, so that a change in the machine's speed affects them all alike.

A candidate is an engine or a peer. In one turn, every candidate runs the same few batches.
"""

import functools
import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from rnnx.benchmarks.feeds import model_inputs
from rnnx.benchmarks.workload import ROWS_PER_TURN, Workload
from rnnx.runtime.engines import GPU_ENGINES
from rnnx.runtime.inputs.ragged import Array
from rnnx.runtime.model import Model

Call = Callable[[], object]
# Takes a batch's rows, does any preparation that is not timed, and returns the call that is.
Candidate = Callable[[list[Array]], Call]

_MIN_TURNS = 3
# The peers' threads spin for a while after a call, on the cores that the next candidate needs.
_SETTLE_SECONDS = 0.05


def as_candidate(model: Model) -> Candidate:
    """Wraps an engine so that its input checks, sorting and output ordering are all timed.

    A GPU engine gets a flat batch, as a caller who wants its speed would pass.
    """
    manifest, flat = model.executor.manifest, model.engine in GPU_ENGINES

    def prepare(rows: list[Array]) -> Call:
        inputs = model_inputs(manifest, rows, flat)
        only_rows = len(inputs) == 1 and manifest.axes
        return functools.partial(model.run, inputs[manifest.sequence.name] if only_rows else inputs)

    return prepare


def turns_within(seconds: float) -> Iterator[int]:
    """Yields the numbers of turns until the time is up, but at least three."""
    turn, end = 0, time.perf_counter() + seconds
    while turn < _MIN_TURNS or time.perf_counter() < end:
        yield turn
        turn += 1


def wall_seconds(call: Call) -> float:
    """Times a call from host to host. Its outputs are in host memory, so any GPU has finished."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def latencies(
    candidates: Mapping[str, Candidate],
    workload: Workload,
    size: int,
    seconds: float,
    threads: int = 1,
    measure: Callable[[Call], float] = wall_seconds,
) -> dict[str, Array]:
    """Returns each candidate's seconds as `[turn, call]`. Their order rotates at every turn."""
    samples: dict[str, list[list[float]]] = {name: [] for name in candidates}
    names = list(candidates)
    for turn in turns_within(seconds):
        batches = workload.turn(turn + 1, size)
        # The warm-up takes other rows, so that the timed rows' embeddings are not cached yet.
        warm_up = workload.turn(turn, size)[-1]
        if workload.turn_rows < ROWS_PER_TURN:  # A few rows bring a heavy model's weights back.
            warm_up = warm_up[: max(1, workload.turn_rows // 4)]
        for name in names:
            calls = [candidates[name](rows) for rows in batches]
            if threads > 1:
                time.sleep(_SETTLE_SECONDS)
            candidates[name](warm_up)()
            samples[name].append([measure(call) for call in calls])
        names.append(names.pop(0))
    return {name: np.array(times) for name, times in samples.items()}


def mean_ms(times: Array) -> float:
    """Returns the mean time of a call in the median turn."""
    return 1e3 * float(np.median(times.mean(axis=1)))


def speedup(times: Array, baseline: Array) -> float:
    """Returns the median of the turns' ratios, so that one stall of the machine decides nothing."""
    return float(np.median(baseline.mean(axis=1) / times.mean(axis=1)))
