"""Finds a peer's best case: the method, and the split of sorted rows, that run fastest on it."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from rnnx.benchmarks.peers import Method, Queued
from rnnx.runtime.bundle.manifest import Manifest
from rnnx.runtime.errors import Error, first_line
from rnnx.runtime.inputs.ragged import Array

_SIZES = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
_SHORTEST_SHARES = (1.0, 0.9, 0.8, 0.65)
_FINALISTS = 4
# Once the time is up, a split or a method that is this much slower than the best ends its search.
_SLOWER_SPLIT, _SLOWER_METHOD = 1.03, 1.5
# A split that is this much slower than the best always ends the search for smaller ones.
_HOPELESS_SPLIT = 3

TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "int8": 0.15}  # As shares of the largest value.


class Disagreement(Error):
    """A candidate's answers are wrong."""


class PeerFailure(Disagreement):
    """One of a peer's methods gave wrong answers, or none."""

    def __init__(self, message: str, method_name: str) -> None:
        super().__init__(message)
        self.method_name = method_name


def agree(answers: list[Array], expected: list[Array], precision: str) -> bool:
    # The floor would let anything pass at int8's tolerance, where the outputs are small.
    floor = 0.0 if precision == "int8" else 1.0
    tolerance = TOLERANCES[precision] * max(floor, *(_largest(e) for e in expected))
    return all(
        np.allclose(np.ravel(got)[: wanted.size], np.ravel(wanted), 0, tolerance)
        for got, wanted in zip(answers, expected, strict=True)
    )


def _largest(values: Array) -> float:
    """Returns the largest finite magnitude. A masked score may be infinite."""
    return float(np.abs(values).max(initial=0, where=np.isfinite(values)))


@dataclass(frozen=True)
class Setting:
    """One way to run a batch on a peer: a method, and the limits of each sub-batch."""

    manifest: Manifest
    method_name: str
    method: Method
    max_rows: int
    shortest_share: float  # The least length of a row, as a share of its sub-batch's longest.

    def __str__(self) -> str:
        if self.manifest.limits.max_batch == 1:
            return f"{self.method_name}, 1 a call"
        if self._needs_equal_lengths:
            return f"{self.method_name}, equal lengths"
        if self.shortest_share:
            return f"{self.method_name}, lengths within {1 - self.shortest_share:.0%}"
        return f"{self.method_name}, {self.max_rows} a call"

    @property
    def _needs_equal_lengths(self) -> bool:
        return bool(self.manifest.axes) and not self.manifest.padding.ignored

    def prepare(self, rows: list[Array]) -> Callable[[], list[Array]]:
        """Sorts, splits and pads now, so that the peer is timed on none of it."""
        calls = [self.method(x, lengths) for x, lengths in self.sub_batches(rows)]
        if not isinstance(last := calls[-1], Queued):
            return lambda: [call() for call in calls]
        return lambda: ([call() for call in calls], last.wait())[0]

    def answers(self, rows: list[Array]) -> tuple[list[Array], float]:
        """Returns the padded outputs in the rows' own order, and the seconds that they took."""
        call = self.prepare(rows)
        start = time.perf_counter()
        outputs = call()
        seconds = time.perf_counter() - start
        found = dict(zip(chain(*self.split(rows)), chain(*outputs), strict=True))
        return [found[index] for index in range(len(rows))], seconds

    def check(self, peer: str, rows: list[Array], expected: list[Array]) -> float:
        """Raises `PeerFailure` if the peer fails or is wrong. Returns the run's seconds."""
        try:
            answers, seconds = self.answers(rows)
        except Exception as error:  # The peers' exceptions share no narrower base.
            message = f"{peer} ({self}) failed, so it was not timed: {first_line(error)}"
            raise PeerFailure(message, self.method_name) from error
        if not agree(answers, expected, self.manifest.precision):
            message = f"{peer} ({self}) disagrees with the engine, so it was not timed"
            raise PeerFailure(message, self.method_name)
        return seconds

    def sub_batches(self, rows: list[Array]) -> Iterator[tuple[Array, Array]]:
        """Yields the padded rows and the lengths of each call."""
        return (self._padded([rows[i] for i in part]) for part in self.split(rows))

    def split(self, rows: list[Array]) -> Iterator[list[int]]:
        part: list[int] = []
        share = 1.0 if self._needs_equal_lengths else self.shortest_share
        most = 1 if self.manifest.limits.max_batch == 1 else self.max_rows
        for index in sorted(range(len(rows)), key=lambda i: -len(rows[i])):
            if part and (len(part) == most or len(rows[index]) < share * len(rows[part[0]])):
                yield part
                part = []
            part.append(index)
        yield part

    def _padded(self, rows: list[Array]) -> tuple[Array, Array]:
        spec, pad_to = self.manifest.sequence, self.manifest.padding.pad_to
        x = np.full(
            (len(rows), pad_to or len(rows[0]), *spec.item_shape), spec.pad_value, spec.dtype
        )
        for padded, row in zip(x, rows, strict=True):
            padded[: len(row)] = row
        return x, np.array([pad_to or len(row) for row in rows], np.int32)


def best_setting(
    peer: str,
    methods: dict[str, Method],
    manifest: Manifest,
    batches: list[list[Array]],
    expected: list[Array],
    budget: float = math.inf,
    whole_first: bool = False,
) -> Setting:
    """Returns the fastest setting on `batches`. Each one tried must give `expected` for the first.

    After `budget` seconds, the search no longer goes past a clearly slower setting. It starts from
    a split of middling size, or with `whole_first` from one call, which tends to suit a GPU.
    """
    size, end = len(batches[0]), time.perf_counter() + budget
    tried: dict[object, tuple[float, Setting]] = {}

    def trial(setting: Setting) -> float:
        key = setting.method_name, *(tuple(map(len, setting.split(rows))) for rows in batches)
        if key not in tried:
            seconds = setting.check(peer, batches[0], expected)
            # A long first run is a fair time already.
            if len(batches) > 1 or seconds < budget / 8:
                seconds = _seconds(setting, batches)
            tried[key] = seconds, setting
        return tried[key][0]

    def gives_up(seconds: float, best: float, margin: float) -> bool:
        return seconds > margin * best and time.perf_counter() > end

    def search(settings: list[Setting], start: int) -> None:
        """Tries the settings on each side of `start`, from the nearest outwards."""
        best = first = trial(settings[start])
        for side in (settings[start + 1 :], settings[:start][::-1]):
            for setting in side:
                seconds, smaller = trial(setting), setting.max_rows < settings[start].max_rows
                hopeless = smaller and seconds > _HOPELESS_SPLIT * best
                if hopeless or gives_up(seconds, best, _SLOWER_SPLIT):
                    break
                best = min(best, seconds)
            if gives_up(first, best, _SLOWER_SPLIT):
                break

    sizes = [*(rows for rows in _SIZES if rows < size), size]
    start = len(sizes) - 1 if whole_first else len(sizes) // 2
    by_size = [[Setting(manifest, *m, rows, 0.0) for rows in sizes] for m in methods.items()]
    for settings in sorted(by_size, key=lambda settings: trial(settings[start])):
        if not gives_up(trial(settings[start]), min(t for t, _ in tried.values()), _SLOWER_METHOD):
            search(settings, start)
            search([replace(settings[-1], shortest_share=s) for s in _SHORTEST_SHARES], 1)
    return _winner(list(tried.values()), batches, budget)


def _winner(
    tried: list[tuple[float, Setting]], batches: list[list[Array]], budget: float
) -> Setting:
    """Runs the fastest few settings again, as often as the budget allows, and returns the best."""
    times, finalists = zip(*sorted(tried, key=lambda pair: pair[0])[:_FINALISTS], strict=True)
    count = int(min(3, budget / sum(times))) if len(finalists) > 1 else 0
    rounds = [[_seconds(setting, batches) for setting in finalists] for _ in range(count)]
    winner: Setting = finalists[int(np.min([times, *rounds], axis=0).argmin())]
    return winner


def _seconds(setting: Setting, batches: list[list[Array]]) -> float:
    calls = [setting.prepare(rows) for rows in batches]
    start = time.perf_counter()
    for call in calls:
        call()
    return time.perf_counter() - start
