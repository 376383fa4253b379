"""Finds the lengths that a model accepts, and how large a probe of it the gate can afford.

The model is run on ever longer rows, until it fails, reaches the wanted length, or would pass the
budget of memory or time for one run.
"""

import functools
import logging
import math
import time as clock
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rnnx.export.options import ExportOptions
from rnnx.export.parity.probes import MOST_VALUES, Budget
from rnnx.export.signature.output_shapes import MakeProbe
from rnnx.export.signature.value_ranges import first_rejected_between
from rnnx.export.sources.base import InputRejected, SourceModel
from rnnx.runtime.bundle.manifest import Limits, TensorSpec
from rnnx.runtime.errors import InputError

_log = logging.getLogger("rnnx")

# The gate runs each probe about six times: in two precisions, and on each graph and engine.
_SECONDS_A_RUN = 2.0


class LimitFinder:
    def __init__(self, source: SourceModel, full: MakeProbe, time: Mapping[str, int]) -> None:
        """The model is known to accept the lengths in `time`."""
        self._source, self._full, self._time = source, full, time
        self._known = max(time.values(), default=1)
        # A squeeze may make the model fail on a single row.
        self._rows = 1 if source.accepts(full(1, time).feed) else 2

    def find(self, options: ExportOptions, outputs: Sequence[TensorSpec]) -> tuple[Limits, Budget]:
        """Narrows the wanted limits to the lengths that the model really takes."""
        wanted = options.limits
        if options.pad_to or not self._time:
            # A shorter row would have a negative number of output steps.
            fits = functools.partial(_gives_steps, outputs, 0)
            least = first_rejected_between(fits, self._known, 0) + 1
            room = self._headroom(self._known) or 1
            budget = Budget(self._known, int(room * self._known))
            return Limits(wanted.max_batch, self._known, least), budget
        # The deviation of a single step is NaN, for example.
        is_defined = functools.partial(self._is_defined_on, outputs)
        usable = is_defined if is_defined(self._known) else self._accepts
        least = 1 if usable(1) else first_rejected_between(usable, self._known, 1) + 1
        while not _gives_steps(outputs, 1, least):
            least += 1  # ONNX Runtime pools a row that is shorter than the window.
        most, budget = self._longest(wanted.max_length)
        if most < wanted.max_length:
            too_long = self._full(2, dict.fromkeys(self._time, most + 1))
            cause = self._source.failure_on(too_long.feed) or "an output is empty"
            if least == most:
                raise InputError(
                    f"the model fails on {most + 1} steps ({cause}); export it with --pad-to {most}"
                )
            most = lowered(options, most, f"the model fails on {most + 1} steps ({cause})")
        if most < least:
            raise InputError(f"the model needs at least {least} steps; raise --max-length")
        return replace(wanted, max_length=most, min_length=least), budget

    def _longest(self, wanted: int) -> tuple[int, Budget]:
        """Returns the most steps that a row may have, up to `wanted`, and the gate's budget."""
        steps = self._known
        room = self._headroom(steps) or 1
        while steps < wanted and room > 1.5:
            # Attention's cost grows with the square of the length, so only the last step is bold.
            longer = min(wanted, int(steps * (math.sqrt(room) if room > 4 else room)))
            if (left := self._headroom(longer := max(longer, steps + 1))) is None:
                wanted = first_rejected_between(self._accepts, steps, longer) - 1
                return wanted, Budget(wanted, max(wanted, int(room * steps)))
            steps, room = longer, left
        return wanted, Budget(min(steps, wanted), max(steps, int(room * steps)))

    def _headroom(self, steps: int) -> float | None:
        """Returns how many rows of this length fit the budget, or None if the model rejects it."""
        feed = self._full(self._rows, dict.fromkeys(self._time, steps)).feed
        start = clock.thread_time()
        try:
            outputs, largest = self._source.measured_run(feed)
        except InputRejected:
            return None
        seconds = max(clock.thread_time() - start, 1e-6)
        if not all(sizes := [values.size for values in outputs.values()]):
            return None
        # The gate holds several copies of the outputs, and of nothing else.
        values = max(largest, 2 * sum(sizes), *(each.size for each in feed.values()))
        return self._rows * min(MOST_VALUES / values, _SECONDS_A_RUN / seconds)

    def _is_defined_on(self, specs: Sequence[TensorSpec], steps: int) -> bool:
        try:
            outputs = self._source.run(self._full(2, dict.fromkeys(self._time, steps)).feed)
        except InputRejected:
            return False
        # An output such as `steps[:, -3:]` has its usual size only if the row is long enough.
        for spec in specs:
            shape = outputs[spec.name].shape
            for axis, (usual, size) in enumerate(zip(spec.shape, shape, strict=False)):
                if isinstance(usual, int) and size < usual:
                    return False
                if axis == spec.time_axis and size != spec.steps_for(steps):
                    return False
        return all(values.size and not np.isnan(values).any() for values in outputs.values())

    def _accepts(self, steps: int) -> bool:
        return self._headroom(steps) is not None


def lowered(options: ExportOptions, most: int, cause: str) -> int:
    """Returns `most` as the new longest row, with a warning, unless the user stated the limit."""
    if options.length_stated:
        raise InputError(f"{cause}; export it with --max-length {most}")
    _log.warning("rows may have at most %d steps: %s", most, cause)
    return most


def _gives_steps(outputs: Sequence[TensorSpec], least: int, length: int) -> bool:
    return all(spec.steps_for(length) >= least for spec in outputs)
