"""Finds which values each input accepts, and draws random ones for probing the model.

An integer input holds token ids if the model fails above some value, which a bisection finds.
Floats have no such test, so they are drawn close to the example's own values.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from rnnx.export.parity.probes import Feed
from rnnx.export.sources.base import InputRejected, SourceModel
from rnnx.runtime.bundle.manifest import TensorSpec
from rnnx.runtime.inputs.ragged import Array

_Shape = tuple[int, ...]

# An input that may exceed this is a plain number, not an index into a table.
_MAX_VOCABULARY = 1 << 26
_MAX_COLUMNS = 64
_PASSES = 40  # An input that may count a loop's passes is tried at multiples of this.


class IdRange(NamedTuple):
    lowest: int
    vocabulary: int
    common: int  # The smallest vocabulary, where each column of a step has its own.
    pads: list[int]  # The ids that may stand for padding, the likeliest first.
    rejected_pads: list[int]  # The padding ids of which a whole row fails, or gives NaN.


def first_rejected_between(accepts: Callable[[int], bool], good: int, bad: int) -> int:
    """Bisects for the rejected value next to the accepted ones. `bad` may be below `good`."""
    while abs(bad - good) > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if accepts(middle) else (good, middle)
    return bad


class ValueRanges:
    def __init__(self, source: SourceModel, pad_id: int | None) -> None:
        self._source, self._pads = source, [*source.pad_ids, 0] if pad_id is None else [pad_id]
        self.ids = functools.cache(self._find_ids)
        self._counts: set[str] = set()  # `ids` finds these inputs, which count a loop's passes.
        # Inputs that may be lengths or masks are not randomized until their roles are known.
        inputs = source.example if len(source.example) > 1 else {}
        self.maybe_lengths = {name for name in inputs if _may_be_lengths(inputs[name])}
        self.maybe_masks = set(filter(self._may_be_mask, inputs))
        # For each plain input that picks some of a row's steps, the value that picks one.
        self.picks: dict[str, bool] = {}

    def is_binary(self, name: str) -> bool:
        """Returns whether an input's example holds only 0 and 1, other than as ids among more."""
        if not np.isin(self._source.example[name], (0, 1)).all():
            return False
        return (ids := self.ids(name)) is None or ids.vocabulary <= 2

    def confirm_derived(self, derived: set[str]) -> None:
        """Records which inputs really are lengths or masks, so that the rest can be randomized."""
        self.maybe_lengths &= derived
        self.maybe_masks &= derived

    def randomized_example(self) -> Feed:
        """Returns the example with rows that differ, even if it was all zeros, if it then runs."""
        example, rng = self._source.example, np.random.default_rng(0)
        varied = {name: self.randomize(name, values, rng) for name, values in example.items()}
        return varied if self._source.accepts(varied) else example

    def randomize(self, name: str, values: Array, rng: Generator) -> Array:
        """Returns random values like these. Padding, and whole numbers other than ids, are kept."""
        if name in self.maybe_lengths | self.maybe_masks:
            return values
        constant = not np.isfinite(values).all() or values.min() == values.max()
        if ids := self.ids(name):
            drawn = _random_ids(ids, ids.pads, values.shape, rng).astype(values.dtype)
            return drawn if constant else np.where(np.isin(values, ids.pads), values, drawn)
        if values.dtype.kind != "f":
            return values
        if constant:
            return rng.standard_normal(values.shape).astype(values.dtype)
        scaled = values * rng.uniform(0.6, 1, values.shape).astype(values.dtype)
        return np.where(values == np.floor(values), values, scaled)

    def draw(
        self, specs: Sequence[TensorSpec], spec: TensorSpec, shape: _Shape, rng: Generator
    ) -> Array:
        """Draws `shape` steps or rows for an input: random ids, or the example's, randomized."""
        if spec.name in self.picks:
            picked = rng.random(shape + spec.item_shape) < 0.5
            picked[:, 0] = True  # A mean over no steps would be NaN.
            return np.asarray(picked == self.picks[spec.name], spec.dtype)
        ids = self.ids(spec.name)
        if ids and not spec.item_shape:
            # A model that is not told the lengths may take a padding id for the end of a row.
            has_lengths = any(each.derived and each.axis == spec.axis for each in specs)
            avoided = ids.pads if spec.role == "step" and not has_lengths else ids.rejected_pads
            return _random_ids(ids, avoided, shape, rng).astype(spec.dtype)
        items = spec.rows_first(self._source.example[spec.name]).reshape(-1, *spec.item_shape)
        used = (items != spec.pad_value).reshape(len(items), -1).any(axis=1)
        items = items[used] if used.any() and spec.item_shape else items
        if spec.role == "step":
            return self.randomize(spec.name, items[rng.integers(len(items), size=shape)], rng)
        # Neighbouring rows differ where they can, or a reduction across rows would not show.
        if spec.name in self._counts:
            items = np.concatenate([items, items + 1])
        items = np.unique(items, axis=0)
        return self.randomize(spec.name, items[np.resize(rng.permutation(len(items)), shape)], rng)

    def _may_be_mask(self, name: str) -> bool:
        example = self._source.example
        values = example[name]
        if values.ndim < 2 or values.squeeze().ndim > 2 or not self.is_binary(name):
            return False
        if values.dtype.kind != "f" or values.min() < values.max():
            return True
        # Floats that are all 0 or all 1 are more often a placeholder, which needs randomizing.
        return not self._source.accepts(example | {name: np.full_like(values, -1)})

    def _counts_passes(self, name: str) -> bool:
        """Returns whether the model's work grows evenly with this input, as with a horizon."""
        example, work = self._source.example, []
        for count in (_PASSES, 2 * _PASSES, 3 * _PASSES):
            try:
                work.append(
                    self._source.operations(example | {name: np.full_like(example[name], count)})
                )
            except InputRejected:
                return False
        return work[2] - work[1] == work[1] - work[0] >= _PASSES

    def _find_ids(self, name: str) -> IdRange | None:
        """Tries ever larger values until the model fails. Returns None if the input is not ids."""
        example = self._source.example
        values = example[name]
        if values.dtype.kind != "i" or values.min() < 0:
            return None

        def accepts(value: int, column: int | slice = slice(None)) -> bool:
            changed = np.atleast_1d(values.copy())
            changed[..., column] = value
            return self._source.accepts(example | {name: changed.reshape(values.shape)})

        def accepts_last(value: int) -> bool:  # Even a padding id may stand in the last position.
            changed = values.copy()
            changed.flat[-1] = value
            return value in values or self._source.accepts(example | {name: changed})

        largest = int(values.max())
        start = next((value for value in (largest, 1, 2, 3) if accepts(value)), None)
        if start is None:
            return None
        if self._counts_passes(name):
            self._counts.add(name)
            return None
        distinct, counts = np.unique(values, return_counts=True)
        mode = int(distinct[counts.argmax()])
        frequent = len(distinct) > 1 and counts.max() > max(2, values.size // 7)
        pads = list(dict.fromkeys([*self._pads, mode] if frequent else self._pads))
        # Skip padding ids: a model may reject a row of them, though its vocabulary goes on.
        common = _first_rejected_above(lambda value: accepts(value + (value in pads)), start)
        if common is None:
            return None
        vocabulary = max(common + (common in pads and accepts_last(common)), largest + 1)
        for column in range(values.shape[-1] if values.ndim > 2 else 0)[:_MAX_COLUMNS]:
            if accepts(vocabulary, column):
                limit = _first_rejected_above(functools.partial(accepts, column=column), vocabulary)
                if limit is None:
                    return None
                vocabulary = limit
        lowest = 0 if accepts_last(0) else 1
        pads = [pad for pad in pads if lowest <= pad < vocabulary]

        def is_rejected(pad: int) -> bool:
            try:
                outputs = self._source.run(example | {name: np.full_like(values, pad)})
            except InputRejected:
                return True
            # A mean over the ids that are not padding is NaN.
            return any(np.isnan(each).any() for each in outputs.values())

        return IdRange(lowest, vocabulary, common, pads, list(filter(is_rejected, pads)))


def _first_rejected_above(accepts: Callable[[int], bool], good: int) -> int | None:
    bad = 2 * good + 1
    while accepts(bad):
        if bad > _MAX_VOCABULARY:
            return None
        good, bad = bad, 4 * bad
    return first_rejected_between(accepts, good, bad)


def _random_ids(ids: IdRange, avoided: list[int], shape: _Shape, rng: Generator) -> Array:
    avoided = sorted(pad for pad in avoided if pad < ids.common)
    avoided = avoided if ids.common - ids.lowest > len(avoided) else []
    drawn = rng.integers(ids.lowest, ids.common - len(avoided), shape)
    for pad in avoided:
        drawn += drawn >= pad
    return drawn


def _may_be_lengths(values: Array) -> bool:
    if not values.ndim or values.shape[1:] not in ((), (1,)) or values.dtype.kind == "b":
        return False
    return bool(((values >= 1) & (values == np.floor(values))).all())
