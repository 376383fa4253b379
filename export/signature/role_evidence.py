"""Experiments that show whether an input tells the model which steps of a row are real.

Each one takes a reading of the input: a spec in the role of lengths or of a mask. It fills the
input as the runtime would under that reading, changes the steps that are then padding, and watches
the outputs.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from rnnx.export.parity.probes import MOST_VALUES, Feed
from rnnx.export.signature.value_ranges import ValueRanges
from rnnx.export.sources.base import InputRejected, SourceModel
from rnnx.runtime.bundle.manifest import TensorSpec
from rnnx.runtime.inputs.ragged import Array, step_mask

_ROWS = 16
_STEPS = 48  # A quarter of this is wider than the reach of the usual convolutions.
_LEAST_CHANGED = 8  # Fewer classes or tags than this may change, or not, by chance.


@dataclass
class RoleEvidence:
    source: SourceModel
    ranges: ValueRanges
    specs: Mapping[str, TensorSpec]  # The roles as they are known so far.
    undecided: Collection[str]  # The inputs that may yet be lengths or masks.

    def marks_padding(self, reading: TensorSpec) -> bool:
        """Returns whether the model treats the steps past a row's end as if they were not there.

        Hiding their values is not enough: a forecaster hides the future, and still predicts it.
        """
        return self.hides_later_steps(reading) and self._matches_cut_rows(reading)

    def hides_later_steps(self, reading: TensorSpec) -> bool:
        """Returns whether no output depends on the steps past a row's end."""
        return self._hides(reading, _shorter_rows)

    def hides_the_examples_padding(self, reading: TensorSpec) -> bool:
        """Returns whether no output depends on masked steps at the start or in mid-row."""
        real = self.real_steps(reading)
        if reading.role != "mask" or not real.any(axis=1).all():
            return False
        return self._hides(reading, lambda time: _stretched(real, 0, 1, time))

    def hides_later_steps_but_for_leaks(self, reading: TensorSpec) -> bool:
        """Is `hides_later_steps`, but allows what a model that does not pack its rows lets in.

        That is a backward direction, a convolution's reach past the end, and any output on which
        the input has no effect.
        """
        return self._hides(reading, _shorter_rows, leaky=True)

    def packs_rows(self, reading: TensorSpec) -> bool:
        """Returns whether a recurrent layer receives the reading's lengths as its own."""
        try:
            feed, _, time = self._full_rows(reading)
            real = _shorter_rows(time)
            packed = self.source.packed_lengths(feed | _filled(reading, real))
        except InputRejected:
            return False
        return time > 1 and sorted(real.sum(axis=1).tolist()) in packed

    def matches_the_examples_padding(self, reading: TensorSpec) -> bool:
        """Returns whether the example is padded, and just where the reading says that it is."""
        real = self.real_steps(reading)
        others = [s for s in self._on_axis(reading) if s.name not in self.undecided]
        if real.all() or any(spec.role == reading.role for spec in others):
            return False
        return any(np.array_equal(real, self.real_steps(spec)) for spec in others)

    def real_steps(self, spec: TensorSpec) -> Array:
        """Returns the example's `[batch, time]` mask of real steps, going by this input alone."""
        values = spec.rows_first(self.source.example[spec.name])
        if spec.role == "lengths":
            return step_mask(values.ravel().astype(np.int64), self.time_sizes()[spec.axis])
        ids = self.ranges.ids(spec.name) if spec.role == "step" else None
        real: Array = values != (ids.pads[0] if ids and ids.pads else spec.pad_value)
        return np.asarray(real.reshape(*values.shape[:2], -1).any(axis=2))

    def time_sizes(self) -> dict[str, int]:
        example, sequences = self.source.example, self.specs.values()
        return {
            s.axis: s.rows_first(example[s.name]).shape[1] for s in sequences if s.role == "step"
        }

    @functools.cached_property
    def _most_growth(self) -> int:
        """How many times longer than the example's the rows may be, if the outputs are wide."""
        example, spec = self.source.example, next(iter(self.specs.values()))
        values = sum(output.size for output in self.source.run(example).values())
        rows = example[spec.name].shape[spec.batch_axis]
        return max(1, MOST_VALUES * rows // (2 * _ROWS * max(1, values)))

    def _on_axis(self, reading: TensorSpec) -> list[TensorSpec]:
        """Returns the other sequences, lengths and masks of the reading's time axis."""
        others = (spec for spec in self.specs.values() if spec.name != reading.name)
        return [s for s in others if s.axis == reading.axis and (s.derived or s.role == "step")]

    def _hides(
        self, reading: TensorSpec, real_for: Callable[[int], Array], leaky: bool = False
    ) -> bool:
        run = self.source.run_forward_only if leaky else self.source.run
        try:
            feed, redrawn, time = self._full_rows(reading)
            real, changes = real_for(time), {}
            kept = real | (np.arange(time) < 3 * time // 4) if leaky else real
            for name, values in redrawn.items():
                spec, changes[name] = self.specs[name], feed[name].copy()
                spec.rows_first(changes[name])[~kept] = spec.rows_first(values)[~kept]
            cut = feed | _filled(reading, real)
            runs = [run(each) for each in (feed, feed | changes, cut, cut | changes)]
        except InputRejected:
            return False
        found, noise = False, self.source.tolerance / 100
        for name in runs[0]:
            whole, whole_changed, short, short_changed = (each[name] for each in runs)
            if not _differences(short, short_changed, noise):
                least = 1 if whole.dtype.kind == "f" else _LEAST_CHANGED
                found |= _differences(whole, whole_changed, self.source.tolerance) >= least
            elif not leaky or _differences(whole, short, noise):
                return False
        return found

    def _matches_cut_rows(self, reading: TensorSpec) -> bool:
        """Returns whether padded rows give the outputs of the same rows cut to their length."""
        padded, _, time = self._full_rows(reading)
        length, on_axis = max(1, time // 2), [reading, *self._on_axis(reading)]
        # The first row stays full, so that unpacking keeps the padded length. It is not compared.
        real = step_mask(np.array([time] + [length] * (_ROWS - 1)), time)
        cut = dict(padded)
        for name in self.undecided:
            if self.specs[name].role == "row":  # It may hold the same rows' lengths.
                cut[name] = np.minimum(padded[name], length)
                padded[name] = np.concatenate([padded[name][:1], cut[name][1:]])
        for spec in on_axis:
            if spec.derived:
                padded |= _filled(spec, real)
                cut |= _filled(spec, real[:, :length])
            else:
                cut[spec.name] = padded[spec.name].take(np.arange(length), spec.time_axis)
        try:
            long, short = self.source.run(padded), self.source.run(cut)
        except InputRejected:
            return False
        return all(_only_padded(long[name], short[name], self.source.tolerance) for name in long)

    def _full_rows(self, reading: TensorSpec) -> tuple[Feed, Feed, int]:
        """Returns inputs with no padding, other values for the sequences, and the number of steps.

        The rows are longer than the example's if the model accepts that.
        """
        example, size = self.ranges.randomized_example(), self.time_sizes()[reading.axis]
        on_axis, rng = self._on_axis(reading), np.random.default_rng(0)
        sequences = [spec for spec in on_axis if spec.role == "step"]
        sequences = [spec for spec in sequences if spec.name not in self.undecided] or sequences
        factor, specs = min(math.ceil(_STEPS / size), self._most_growth), list(self.specs.values())
        # Another input may hold this axis's lengths, and must then grow with it.
        for time, grown in (factor * size, factor), (factor * size, 1), (size, 1):
            feed = {}
            for spec in specs:
                values, axis = example[spec.name], spec.time_axis if spec in on_axis else None
                if spec.name in self.undecided and spec.role == "row" and values.max() == size:
                    values = values * grown
                feed[spec.name] = _stretched(values, spec.batch_axis, axis, time)
            for spec in reading, *(each for each in on_axis if each.derived):
                feed |= _filled(spec, np.ones((_ROWS, time), bool))
            first, second = (
                {
                    s.name: s.graph_order(self.ranges.draw(specs, s, (_ROWS, time), rng)).copy()
                    for s in sequences
                }
                for _ in range(2)
            )
            if self.source.accepts(feed | first):
                return feed | first, second, time
        raise InputRejected(f"the model does not take {reading.name} as its {reading.role}")


def _shorter_rows(time: int) -> Array:
    """Returns a mask of rows that end about halfway, in the order that packing may insist on.

    The first row is full, so that unpacking keeps the padded length.
    """
    lengths = np.linspace(time / 2, time / 3, _ROWS).astype(np.int64).clip(min=1)
    lengths[0] = time
    return step_mask(lengths, time)


def _only_padded(long: Array, short: Array, tolerance: float) -> bool:
    """Returns whether each row of `long` but the first is that of `short`, and then a constant.

    The outputs' axes are not known yet, so this tries each one that could hold the rows.
    """
    if long.ndim != short.ndim or not long.ndim:
        return long.ndim == short.ndim  # A scalar has no rows, which is reported later.
    layouts = [(long, short)]
    if len(long) != len(short) and not (len(long) % _ROWS or len(short) % _ROWS):
        for split in (_ROWS, -1), (-1, _ROWS):  # Rows and steps may share the first axis.
            one, other = (each.reshape(split + each.shape[1:]) for each in (long, short))
            layouts.append((one, other))

    def agree(one: Array, other: Array) -> bool:
        for axis in range(one.ndim):
            if one.shape[axis] > other.shape[axis]:
                one, tail = np.split(one, [other.shape[axis]], axis)
                if _differences(tail, np.broadcast_to(tail.take([0], axis), tail.shape), tolerance):
                    return False
        return not _differences(one, other, tolerance)

    return any(
        agree(np.delete(one, 0, axis), np.delete(other, 0, axis))
        for one, other in layouts
        for axis in range(one.ndim)
        if one.shape[axis] == other.shape[axis] == _ROWS
    )


def _stretched(values: Array, batch_axis: int, time_axis: int | None, time: int) -> Array:
    """Repeats rows and steps where they stand, to make `_ROWS` rows of `time` steps."""
    for axis, size in (batch_axis, _ROWS), (time_axis, time):
        if axis is not None:
            values = values.take(np.arange(size) * values.shape[axis] // size, axis)
    return values


def _filled(spec: TensorSpec, real: Array) -> Feed:
    return {spec.name: np.ascontiguousarray(spec.graph_order(spec.derive(real)))}


def _differences(one: Array, other: Array, tolerance: float) -> int:
    if one.shape != other.shape:
        return max(one.size, other.size)
    return int((~np.isclose(one, other, tolerance, tolerance, equal_nan=True)).sum())
