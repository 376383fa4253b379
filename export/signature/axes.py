"""Finds the batch and time axes of each input, by running the model on resized examples.

A choice of one axis per input is the batch if removing a row along it leaves the other rows'
results unchanged. A group of axes is time if they can grow together and a recurrent layer then runs
for more steps. A model with no such group has no time axis, and takes one step or one fixed window
a call. In a tie, the user is asked to state the axes.
"""

import enum
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from rnnx.export.parity.probes import Feed
from rnnx.export.signature.stated_axes import Axes, ask_for_axes
from rnnx.export.signature.value_ranges import ValueRanges
from rnnx.export.sources.base import (
    InputAxis,
    InputRejected,
    RowsNotSeparate,
    SharedInputs,
    SourceModel,
)
from rnnx.runtime.errors import InputError
from rnnx.runtime.inputs.ragged import Array

_log = logging.getLogger("rnnx")

_MAX_TRIALS, _TIE_TRIALS = 512, 32


class _RowTest(enum.IntEnum):
    """The effect of removing a row along a candidate batch axis. A higher one fits better."""

    REJECTED = 0  # The model accepts no other size.
    ROWS_MIX = 1  # The other rows change, or no output loses a row.
    SOME_OUTPUTS = 2  # Some outputs lose just that row, and the rest keep their shapes.
    ALL_OUTPUTS = 3  # Every output loses just that row.


class AxisFinder:
    def __init__(
        self, source: SourceModel, ranges: ValueRanges, pad_to: int | None, stated: Axes
    ) -> None:
        """`stated` has the axes of the inputs that the user said have no time axis."""
        self._source, self._ranges, self._pad_to, self._stated = source, ranges, pad_to, stated
        self._example = ranges.randomized_example()
        self._first = max(self._example, key=lambda name: self._example[name].ndim > 1)
        self._failure = ""  # The model's first error on a resized input, to show to the user.

    def find(self) -> Axes:
        batch = self._source.batch_axes
        batch = batch if batch and len(batch) == len(self._example) else self._find_batch()
        batch = batch | {name: min(own) for name, own in self._stated.items()}
        axes: Axes = {name: {batch[name]: "batch"} for name in self._example}
        for number, group in enumerate(self._find_time(batch)):
            for name, index in group:
                axes[name][index] = f"time{number + 1}" if number else "time"
        return axes

    def _candidate_axes(self, name: str) -> list[InputAxis]:
        if name in self._stated:
            return [(name, index) for index in self._stated[name]]
        dynamic = self._source.dynamic_axes
        axes = [(name, index) for index in range(self._example[name].ndim)]
        return [axis for axis in axes if dynamic is None or axis in dynamic]

    def _size(self, axis: InputAxis) -> int:
        return int(self._example[axis[0]].shape[axis[1]])

    def _find_batch(self) -> dict[str, int]:
        """Returns each input's batch axis."""
        if bare := [name for name in self._example if not self._candidate_axes(name)]:
            raise SharedInputs(self._source.frozen_axis_message("batch", bare[0], ""), bare)
        choices = itertools.islice(self._batch_choices(self._example), _MAX_TRIALS)
        results = [(dict(axes), self._test_rows(axes)) for axes in choices]
        best = max([_RowTest.SOME_OUTPUTS, *(result for _, result in results)])
        found = [axes for axes, result in results if result == best]
        if len(found) > 1:  # Tags may stay the same by chance, so see what the layers take.
            found = [axes for axes in found if self._keeps_steps(axes)] or found
        for trial in range(1, _TIE_TRIALS):  # With weaker inputs, a step's neighbours count more.
            if len(found) > 1:
                found = [
                    axes for axes in found if self._test_rows(axes.items(), trial) == best
                ] or found
        # Beside an axis along which the model recurs, the others may all be independent, as
        # channels are. The first of them is then the batch by convention.
        if len(found) > 1 and not any(result == _RowTest.ROWS_MIX for _, result in results):
            name = next(name for name in found[0] if found[0][name] != found[1][name])
            either = f"axis {found[0][name]} or {found[1][name]}"
            raise ask_for_axes(
                name, f"the axes of {name} are ambiguous: {either} could be the batch"
            )
        if found:
            return max(found, key=lambda axes: self._size(next(iter(axes.items()))) > 1)
        # If rows mix, the export is refused later, with the layer that mixes them.
        resizable = [axes for axes, result in results if result != _RowTest.REJECTED]
        if shared := self._shared_inputs(resizable):
            raise SharedInputs(self._source.frozen_axis_message("batch", shared[0], ""), shared)
        several = len(resizable) > 1 or len(self._example) > 1
        if resizable and several and not self._source.may_hold_one_row():
            return resizable[0]
        raise RowsNotSeparate(self._source.frozen_axis_message("batch", self._first, self._failure))

    def _shared_inputs(self, mixing: list[dict[str, int]]) -> list[str]:
        """Returns the fewest inputs, if any, without which the others have a batch axis.

        `mixing` has the axes that can grow together, but mix rows. An input with one is not shared.
        """
        varying = {self._first, *(name for name, _ in self._source.dynamic_axes or ())}
        steady = [name for name in self._example if name not in varying]
        trials = (
            (shared, axes)
            for count in range(1, len(steady) + 1)
            for shared in itertools.combinations(steady, count)
            for axes in self._batch_choices(n for n in self._example if n not in shared)
        )
        for shared, axes in itertools.islice(trials, _MAX_TRIALS):
            mixes = any(set(axes) <= each.items() for each in mixing)
            if not mixes and self._test_rows(axes) >= _RowTest.SOME_OUTPUTS:
                return list(shared)
        return []

    def _batch_choices(self, names: Iterable[str]) -> Iterator[tuple[InputAxis, ...]]:
        choices = itertools.product(*map(self._candidate_axes, names))
        return (axes for axes in choices if len(set(map(self._size, axes))) == 1)

    def _keeps_steps(self, axes: Mapping[str, int]) -> bool:
        """Returns whether the recurrent layers take as many steps when these axes grow."""
        longer = {name: values.repeat(2, axes[name]) for name, values in self._example.items()}
        steps = self._source.recurrent_steps
        return self._source.accepts(longer) and steps(longer) == steps(self._example)

    def _test_rows(self, axes: Iterable[InputAxis], trial: int = 0) -> _RowTest:
        more, fewer, rng = dict(self._example), dict(self._example), np.random.default_rng(trial)
        for name, index in axes:
            # The first row is repeated, so rows that were sorted by length stay so.
            rows = [0, 0, *range(self._example[name].shape[index])]
            more[name] = self._ranges.randomize(name, self._example[name].take(rows, index), rng)
            if trial and more[name].dtype.kind == "f" and (more[name] != more[name].round()).any():
                more[name] = more[name] * np.float32(0.5 ** (trial % 8))
            fewer[name] = np.delete(more[name], 1, index)
        try:
            whole, part = self._source.run(more), self._source.run(fewer)
        except InputRejected as error:
            self._failure = self._failure or str(error)
            return _RowTest.REJECTED
        tolerance = self._source.tolerance
        unchanged = [
            any(
                other.shape == part[name].shape
                and np.allclose(other, part[name], tolerance, tolerance, equal_nan=True)
                for other in _without_second_row(whole[name], len(rows))
            )
            for name in whole.keys() & part.keys()
            if whole[name].shape != part[name].shape
        ]
        if not (unchanged and all(unchanged)):
            return _RowTest.ROWS_MIX
        return _RowTest.ALL_OUTPUTS if len(unchanged) == len(whole) else _RowTest.SOME_OUTPUTS

    def _find_time(self, batch: Mapping[str, int]) -> list[list[InputAxis]]:
        """Returns a group of input axes for each time axis, in the order of the inputs."""
        candidates = [a for n in self._example for a in self._candidate_axes(n) if a[1] != batch[n]]
        candidates = [axis for axis in candidates if axis[0] not in self._source.known_states]
        masks = [axis for axis in candidates if axis[0] in self._ranges.maybe_masks]
        self._failure = ""
        # An example that cannot grow may be as long as the model allows.
        groups = self._resizable_groups(candidates, 2) or self._resizable_groups(candidates, 0.5)
        groups = {g: steps for g, steps in groups.items() if not set(g) <= set(masks)} or groups
        base = self._source.recurrent_steps(self._example)
        groups = {
            g: steps for g, steps in groups.items() if steps != base or not self._is_indexed(g)
        }
        # Prefer the group that lengthens the latest recurrent layer: in a nested model, such as
        # characters within words, the outer layer runs last.
        last_layer = {group: _last_difference(base, steps) for group, steps in groups.items()}
        if (
            len(groups) > 1
        ):  # With no such layer, an axis that a loop runs over (-1) beats the rest.
            last_layer = {g: i if i >= 0 else self._is_looped(g) - 2 for g, i in last_layer.items()}
        chosen: list[list[InputAxis]] = []
        for group in sorted(groups, key=last_layer.__getitem__, reverse=True):
            used = {name for each in chosen for name, _ in each}
            rivals = [g for g in groups if g != group and dict(g).keys() & dict(group).keys()]
            name, index = group[0]
            if used & dict(group).keys() or (
                chosen and last_layer[group] < -1 and self._source.dynamic_axes is None
            ):
                message = "axis %d of %s could vary, and is fixed at the example's %d"
                _log.warning(message, index, name, self._size(group[0]))
            elif any(last_layer[rival] == last_layer[group] for rival in rivals):
                raise ask_for_axes(
                    name, f"the axes of {name} are ambiguous: more than one could be time"
                )
            else:
                chosen.append(list(group))
        if not chosen and self._pad_to:
            chosen = [self._axes_of_size_pad_to(batch)]
        elif not chosen and self._failure and max(base, default=0) > 1:
            _log.warning(
                "the model takes only rows of the example's shape, so the bundle has no time axis "
                "(at another size: %s). To have shorter rows padded, export it with --pad-to",
                self._failure,
            )
        chosen.sort(key=lambda group: list(self._example).index(group[0][0]))
        chosen = self._without_caches(chosen) if len(chosen) > 1 else chosen
        # A mask that is only summed need not grow with its sequence, so it is matched by size.
        for name, index in masks:
            if any(name in dict(group) for group in chosen):
                continue
            alike = [g for g in chosen if self._size(g[0]) == self._size((name, index))]
            if fitting := [g for g in alike if self._grow_together((*g, (name, index)))]:
                unmasked = [g for g in fitting if not dict(g).keys() & self._ranges.maybe_masks]
                (unmasked or fitting)[0].append((name, index))
        return chosen

    def _without_caches(self, groups: list[list[InputAxis]]) -> list[list[InputAxis]]:
        """Drops each group that is a cache of earlier steps, which the model joins to a sequence.

        The model returns such a cache anew, or an output is as long as the two together.
        """
        usual = self._source.run(self._example)
        grown: list[set[tuple[str, int]]] = []  # For each group, the output axes that follow it.
        for group in groups:
            feeds = (feed for both in (True, False) for feed in self._scaled(tuple(group), 2, both))
            feed = next(filter(self._source.accepts, feeds), self._example)
            shapes = {name: values.shape for name, values in self._source.run(feed).items()}
            pairs = {n: zip(v.shape, shapes.get(n, ()), strict=False) for n, v in usual.items()}
            grown.append({(n, i) for n in pairs for i, (a, b) in enumerate(pairs[n]) if a != b})
        following = {name for axes in grown for name, _ in axes}
        fixed = {values.shape for name, values in usual.items() if name not in following}
        floats = [(i, self._example[group[0][0]]) for i, group in enumerate(groups)]
        caches = {i for i, v in floats if v.shape in fixed and v.dtype.kind == "f" and v.ndim > 2}
        kept: list[int] = []
        for index in sorted(range(len(groups)), key=lambda index: index in caches):
            if not kept or not (index in caches or any(grown[index] & grown[k] for k in kept)):
                kept.append(index)
        return [groups[index] for index in sorted(kept)]

    def _is_looped(self, group: tuple[InputAxis, ...]) -> bool:
        feeds = itertools.chain(self._scaled(group, 2, True), self._scaled(group, 2, False))
        longer = next(filter(self._source.accepts, feeds), self._example)
        return self._source.operations(longer) > self._source.operations(self._example)

    def _is_indexed(self, group: tuple[InputAxis, ...]) -> bool:
        """Returns whether the model needs all of these axes and ignores any more, as of layers."""
        shorter, size = dict(self._example), self._size(group[0])
        for name, index in group:
            shorter[name] = shorter[name].take(np.arange(size - 1), index)
        if self._source.accepts(shorter):
            return False
        # A loop up to the longest row reads more steps only if the lengths or the mask grow too.
        masks = (a for name in self._ranges.maybe_masks for a in self._candidate_axes(name))
        group = (*group, *(axis for axis in masks if self._size(axis) == size))
        feeds = itertools.chain(self._scaled(group, 2, True), self._scaled(group, 2, False))
        try:
            longer = self._source.run(next(feeds))
        except InputRejected:
            return False
        usual = self._source.run(self._example)
        return all(np.array_equal(usual[name], longer.get(name, ())) for name in usual)

    def _grow_together(self, group: tuple[InputAxis, ...]) -> bool:
        feeds = itertools.chain(self._scaled(group, 2, True), self._scaled(group, 2, False))
        return any(map(self._source.accepts, feeds))

    def _axes_of_size_pad_to(self, batch: Mapping[str, int]) -> list[InputAxis]:
        """Returns the time axis of a model that accepts only one length, `pad_to`."""
        group = [
            (name, index)
            for name, values in self._example.items()
            for index, size in enumerate(values.shape)
            if index != batch[name] and size == self._pad_to
        ]
        if len(dict(group)) < len(group):
            raise ask_for_axes(self._first, "the time axis is ambiguous")
        if not group:
            raise InputError(self._source.frozen_axis_message("time", self._first, self._failure))
        return group

    def _resizable_groups(
        self, axes: list[InputAxis], factor: float
    ) -> dict[tuple[InputAxis, ...], list[int]]:
        """Maps each minimal group of axes that can be scaled together to the layers' new steps."""
        found: dict[tuple[InputAxis, ...], list[int]] = {}
        # Any model may take an axis of size 1, by broadcasting it.
        axes = [axis for axis in axes if self._size(axis) * factor >= 2]
        alike = [[a for a in axes if self._size(a) == n] for n in sorted({*map(self._size, axes)})]
        sets = (
            group
            for count in range(1, len(self._example) + 1)
            for same in alike
            for group in itertools.combinations(same, count)
            if len(dict(group)) == count
        )
        # Grow the lengths first: packing cuts a sequence to them, which would hide a mismatch.
        trials = itertools.product((True, False), itertools.islice(sets, _MAX_TRIALS))
        for with_lengths, group in trials:
            if not any(set(known) <= set(group) or set(group) <= set(known) for known in found):
                for feed in self._scaled(group, factor, with_lengths):
                    try:
                        found[group] = self._source.recurrent_steps(feed)
                        break
                    except InputRejected as error:
                        if self._size(group[0]) > 1:
                            self._failure = self._failure or str(error)
        return found

    def _scaled(
        self, group: tuple[InputAxis, ...], factor: float, with_lengths: bool
    ) -> Iterator[Feed]:
        """Yields the example with these axes scaled, and each subset of the lengths to match."""
        size, feed = self._size(group[0]), dict(self._example)
        new = int(factor * size)
        for name, index in group:
            feed[name] = feed[name].take(np.arange(new).clip(max=size - 1), index)
        lengths = [name for name in self._ranges.maybe_lengths if feed[name].max() == size]
        for count in range(len(lengths), 0, -1) if with_lengths else [0]:
            for names in itertools.combinations(lengths, count):
                yield feed | {n: np.where(feed[n] >= min(size, new), new, feed[n]) for n in names}


def _last_difference(one: list[int], other: list[int]) -> int:
    return max((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), default=-1)


def _without_second_row(values: Array, rows: int) -> Iterator[Array]:
    """Yields the array without row 1, for each axis that may hold rows or flattened steps."""
    for axis, size in enumerate(values.shape):
        if size and size % rows == 0:
            places = np.arange(size)
            yield values.compress(places // (size // rows) != 1, axis)
            yield values.compress(places % rows != 1, axis)
