"""The reference for a module whose loops or branches follow a value of the whole batch.

Such a module gives a row an answer that depends on the other rows, so the reference is each row run
alone. An output that ends early is padded to its loop's bound, and its lengths are added.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from rnnx.export.parity.probes import Feed, Probe
from rnnx.export.sources.base import InputAxis
from rnnx.export.sources.one_row import OneRow
from rnnx.export.tracing.control_flow.results import EarlyEnd, padded_row
from rnnx.export.tracing.trace import Forward, Trace
from rnnx.runtime.bundle.manifest import Limits
from rnnx.runtime.errors import InputError


@dataclass(frozen=True)
class RowsAlone:
    rows: OneRow
    ends: Mapping[str, EarlyEnd]
    times: Mapping[str, InputAxis]  # Where each time axis can be measured.

    @classmethod
    def if_needed(
        cls,
        trace: Callable[[Forward, Limits], Trace],
        forward: Forward,
        run: Callable[[Feed], Feed],
        known: OneRow | None,
        probe: Probe,
        limits: Limits,
    ) -> Self | None:
        """Looks at a trace of the module. `known` is set if it takes one row a call anyway."""
        rows = known or OneRow({spec.name: spec.batch_axis for spec in probe.specs})
        looked = None
        if known is None:
            batched = replace(limits, max_batch=max(limits.max_batch, 2))
            try:
                (looked := trace(forward, batched)).look()
                if not looked.rows_end_apart and not looked.early_ends:
                    return None
            except InputError:  # The graph will take a row at a time, if it can be made at all.
                looked = None
        if looked is None:
            (looked := trace(rows.traced(forward, []), replace(limits, max_batch=1))).look()
        if known is None:
            whole, first = run(probe.feed), run(probe.take([0]).feed)
            axes = {}
            for name, values in whole.items():
                end = (
                    looked.early_ends[name].axis % values.ndim if name in looked.early_ends else -1
                )
                sizes = enumerate(zip(values.shape, first[name].shape, strict=False))
                axes[name] = next((i for i, n in sizes if n == (probe.rows, 1) and i != end), None)
            rows = replace(rows, outputs=axes)
        times = {s.axis: (s.name, s.time_axis) for s in probe.specs if s.time_axis is not None}
        return cls(rows, looked.early_ends, times)

    def run(self, call: Callable[[Feed], Feed], feed: Feed) -> Feed:
        sizes = {axis: feed[name].shape[index] for axis, (name, index) in self.times.items()}
        return self.rows.run(
            lambda row: padded_row(call(row), self.ends, sizes | {"batch": 1}), feed
        )
