"""Finds the dynamic axes of each output, and how its length follows the input's.

The model is run with one input axis resized at a time, to see which output axes follow it.
"""

import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

from rnnx.export.parity.probes import Feed, Probe
from rnnx.export.signature.input_roles import tensor_spec
from rnnx.export.signature.value_ranges import first_rejected_between
from rnnx.export.sources.base import ONE_ROW_REMEDY, InputRejected, RowsNotSeparate, SourceModel
from rnnx.runtime.bundle.manifest import TensorSpec
from rnnx.runtime.errors import InputError

_log = logging.getLogger("rnnx")

MakeProbe = Callable[[int, Mapping[str, int]], Probe]  # It makes a probe with no padding.

_MAX_STRIDE = 1 << 14


def find_outputs(
    source: SourceModel, full: MakeProbe, time: Mapping[str, int], frozen: bool
) -> list[TensorSpec]:
    """Describes the outputs. The model accepts the lengths `time`, and if `frozen` no others."""
    base = source.run(full(3, time).feed)
    resized = {"batch": source.run(full(5, time).feed)}
    for axis in time:
        for steps in (4 * time[axis], 2 * time[axis], time[axis] + 1, time[axis] - 1):
            try:
                resized[axis] = source.run(full(3, {**time, axis: max(steps, 1)}).feed)
                break
            except InputRejected as error:
                if steps < time[axis] and not frozen:
                    message = source.frozen_axis_message(axis, "the input", str(error))
                    raise InputError(message) from error
    of_rows = {n for n, v in resized["batch"].items() if n in base and v.shape != base[n].shape}
    specs = []
    for name, values in base.items():
        if any(name not in other or other[name].ndim != values.ndim for other in resized.values()):
            raise InputError(
                "the number or the rank of the model's outputs changes with its input's shape; "
                "stack them into one tensor"
            )
        follows = [
            [axis for axis, other in resized.items() if other[name].shape[index] != size]
            for index, size in enumerate(values.shape)
        ]
        if follows[:1] == [["batch", "time"]] and source.unflatten_output(name, full(3, time)):
            _log.warning("%s has all rows' steps on one axis; the bundle gives it two", name)
            return find_outputs(source, full, time, frozen)
        times = [names for names in follows if names and "batch" not in names]
        fault = "it has two time axes, and a bundle's output has one" if len(times) > 1 else None
        if name not in of_rows and not source.may_hold_one_row():
            fault = "it has no batch axis, as a loss has none, so it belongs to no row"
        if fault and of_rows - {name} and source.leave_out(name):
            _log.warning("%s is left out: %s", name, fault)
            return find_outputs(source, full, time, frozen)
        axes = {index: names[0] for index, names in enumerate(follows) if names}
        if len([names for names in follows if "batch" in names]) > 1:
            _check_shape_is_known(source, name, full(5, time))
        _check_axes(name, values.shape, follows, resized["batch"])
        spec = tensor_spec(name, values, axes)
        if spec.time_axis is not None:
            spec = replace(spec, steps=_length_formula(source, full, time, spec, base))
        specs.append(spec)
    return specs


def _check_shape_is_known(source: SourceModel, name: str, probe: Probe) -> None:
    """Refuses an output whose shape differs between rows of one length."""
    feeds = (probe.take([row, row]).feed for row in range(probe.rows))
    if len({source.run(feed)[name].shape for feed in feeds if source.accepts(feed)}) > 1:
        raise InputError(
            f"the shape of the output {name} depends on the inputs' values, and a bundle's may "
            "depend only on their lengths. If an input holds lengths as fractions of the longest, "
            "leave it out of the example: each row then runs at its own length. If the module "
            "drops steps, as a CTC decoder does, export the method that gives the scores"
        )


def _check_axes(name: str, shape: tuple[int, ...], follows: list[list[str]], five: Feed) -> None:
    rows = [(shape[i], five[name].shape[i]) for i, axes in enumerate(follows) if "batch" in axes]
    if rows != [(3, 5)] or any(len(axes) > 1 for axes in follows):
        raise RowsNotSeparate(
            f"the output {name}, of shape {list(shape)} for 3 rows, has no axis with a place for "
            "each row, so rows could not be told apart; give it one, or leave it out. "
            + ONE_ROW_REMEDY
        )
    if sum(map(len, follows)) > 2:
        raise InputError(
            f"the output {name} has two axes that follow time, and a bundle's has at most one; "
            "reduce it over one of them, or leave it out"
        )


def _length_formula(
    source: SourceModel, full: MakeProbe, time: Mapping[str, int], spec: TensorSpec, base: Feed
) -> list[int] | None:
    """Fits `TensorSpec.steps` to two lengths at which the output grows. Parity checks the rest."""

    def length(outputs: Feed) -> int:
        return int(spec.rows_first(outputs[spec.name]).shape[1])

    @functools.cache
    def length_at(steps: int) -> int:
        return length(source.run(full(2, {**time, spec.axis: steps}).feed))

    def next_change(start: int, direction: int) -> int:
        """Returns the nearest input length at which the output's differs from that at `start`."""
        same, step = start, 1
        while length_at(other := max(1, start + direction * step)) == length_at(start):
            if other == 1 or step > _MAX_STRIDE:
                raise InputRejected("its length stays the same")
            same, step = other, 2 * step
        return first_rejected_between(lambda n: length_at(n) == length_at(start), same, other)

    start, failure = time[spec.axis], ""
    for direction in (1, -1):  # The example may be as long as the model allows.
        try:
            near = next_change(start, direction)
            far = next_change(near, direction)
        except InputRejected as error:
            failure = failure or str(error)
            continue
        # These are two neighbouring lengths at which the output has just grown.
        first, second = sorted(each + (direction < 0) for each in (near, far))
        scale, stride = length_at(second) - length_at(first), second - first
        shift = -first % stride
        steps_for = [scale, shift, stride, length_at(first) - scale * ((first + shift) // stride)]
        return None if steps_for == [1, 0, 1, 0] else steps_for
    if length(base) == start:
        return None
    raise InputError(
        f"the length of the output {spec.name} follows its input's in no regular way ({failure}); "
        f"if rows can be padded to one length, export it with --pad-to {start}"
    )
