"""The server's Prometheus metrics."""

import mmap
from bisect import bisect_left
from collections.abc import Iterator, Sequence, Sized
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from rnnx.runtime.batching.scheduler import Scheduler
from rnnx.runtime.inputs.ragged import Array
from rnnx.runtime.serving.http.health import Health

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

_ROUTES, _STATUSES = ("infer", "predict"), 600
_SECONDS = [float(f"{n}e{power}") for power in range(-4, 2) for n in (1, 2.5, 5)]
_BOUNDS: dict[str, Sequence[float]] = {
    **dict.fromkeys(_ROUTES, _SECONDS),
    "rows": [2**n for n in range(11)],
    "tokens": [4**n for n in range(2, 9)],
}
# A histogram holds a count for each bound, a count for +Inf, and the sum of its values.
_RECORD = np.dtype(
    [(name, float, len(bounds) + 2) for name, bounds in _BOUNDS.items()]
    + [(f"{route} statuses", float, _STATUSES) for route in _ROUTES]
    + [("depth", float, 1), ("streams", float, 1), ("broken", float, 1)]
)


class Counts(NamedTuple):
    """One model's counters, with a record for each worker, in memory that forked processes share.

    Only one thread writes each number, so they need none of prometheus_client's locks.
    """

    records: Array
    worker: int = 0

    @classmethod
    def new(cls, workers: int = 1) -> Self:
        return cls(np.frombuffer(mmap.mmap(-1, workers * _RECORD.itemsize), _RECORD))

    def own(self, key: str) -> Any:
        return self.records[key][self.worker].data

    def total(self, key: str) -> Any:
        return self.records[key].sum(axis=0).tolist()


class Meter:
    """Records one model's requests and runs in this worker's counters."""

    def __init__(
        self, name: str, scheduler: Scheduler, sequences: Sized, health: Health, counts: Counts
    ) -> None:
        self.name, self.counts = name, counts
        self._scheduler, self._sequences, self._health = scheduler, sequences, health
        self._statuses = {route: counts.own(f"{route} statuses") for route in _ROUTES}
        self._histograms = {key: (bounds, counts.own(key)) for key, bounds in _BOUNDS.items()}
        scheduler.on_run = self._record_run

    def record_reply(self, route: str, status: int, seconds: float) -> None:
        self._statuses[route][status] += 1
        if status == 200:  # Quick refusals would make an overloaded server look fast.
            self._observe(route, seconds)

    def read_gauges(self) -> None:
        self.counts.own("depth")[0] = len(self._scheduler)
        self.counts.own("streams")[0] = len(self._sequences)
        self.counts.own("broken")[0] = self._health.fault is not None

    def _record_run(self, rows: int, tokens: int) -> None:
        self._observe("rows", rows)
        self._observe("tokens", tokens)

    def _observe(self, histogram: str, value: float) -> None:
        bounds, counts = self._histograms[histogram]
        counts[bisect_left(bounds, value)] += 1
        counts[-1] += value


class Metrics:
    """A Prometheus collector that adds up the counters of all workers."""

    def __init__(self, meters: Sequence[Meter]) -> None:
        self._meters = meters
        self._registry = CollectorRegistry()
        self._registry.register(self)
        if len(meters[0].counts.records) == 1:  # Otherwise scrapes would hit different processes.
            ProcessCollector(registry=self._registry)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        model, route = ["model"], ["model", "route"]
        requests = CounterMetricFamily("rnnx_requests", "Replies.", labels=[*route, "status"])
        seconds = HistogramMetricFamily(
            "rnnx_request_duration_seconds", "The latency of requests that succeed.", labels=route
        )
        depth = GaugeMetricFamily("rnnx_queue_depth", "Requests that wait.", labels=model)
        streams = GaugeMetricFamily("rnnx_open_streams", "Open sequences.", labels=model)
        rows = HistogramMetricFamily("rnnx_batch_size", "Rows in a run.", labels=model)
        tokens = HistogramMetricFamily("rnnx_batch_tokens", "Steps in a run.", labels=model)
        ready = GaugeMetricFamily("rnnx_ready", "0 while an engine is broken.", labels=model)
        for meter in self._meters:
            meter.read_gauges()
            name, total = meter.name, meter.counts.total
            for kind in _ROUTES:
                _add_histogram(seconds, [name, kind], kind, total(kind))
                for status, count in enumerate(total(f"{kind} statuses")):
                    if count or status == 200:
                        requests.add_metric([name, kind, str(status)], count)
            _add_histogram(rows, [name], "rows", total("rows"))
            _add_histogram(tokens, [name], "tokens", total("tokens"))
            depth.add_metric([name], total("depth")[0])
            streams.add_metric([name], total("streams")[0])
            ready.add_metric([name], not total("broken")[0])
        yield from (requests, seconds, depth, streams, rows, tokens, ready)


def _add_histogram(
    family: HistogramMetricFamily, labels: list[str], kind: str, counts: list[float]
) -> None:
    bounds = [*map(floatToGoString, _BOUNDS[kind]), "+Inf"]
    family.add_metric(labels, [*zip(bounds, accumulate(counts[:-1]), strict=True)], counts[-1])
