"""Recognises padded arrays that a graph can take exactly as they are.

A call then need not unpad, transpose or copy them. This accepts a subset of what the full checks
accept, and leaves everything else to them, since they word the errors.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from rnnx.runtime.bundle.manifest import Manifest, TensorSpec
from rnnx.runtime.inputs.ragged import Array, step_mask
from rnnx.runtime.inputs.values import is_within, value_range


class DirectInputs:
    """The checks for one model with at most one time axis, planned when it loads."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._first = manifest, manifest.sequence
        self._names = {spec.name for spec in manifest.inputs}
        self._markers = [spec for spec in manifest.inputs if spec.derived or spec.ends_rows]
        self._checks = functools.lru_cache(256)(self._plan)
        self._steps = [spec for spec in manifest.inputs if spec.role == "step"]

    def stacked(self, inputs: dict[str, Any]) -> dict[str, Any] | None:
        """Turns the inputs of `run` into those of `run_padded`, if no row would need padding."""
        if self._markers or self._manifest.padding.pad_to:
            return None
        stacked = inputs.copy()
        for spec in self._steps:
            rows = inputs.get(spec.name)
            if type(rows) is list and rows and type(first := rows[0]) is np.ndarray:
                if first.dtype != spec.numpy_dtype or len(rows) > self._manifest.limits.max_batch:
                    return None
                if len(rows) == 1:
                    rows = first[None]
                elif all(type(row) is np.ndarray and row.shape == first.shape for row in rows):
                    rows = np.array(rows)
            if type(rows) is not np.ndarray or rows.ndim != len(spec.shape):
                return None
            stacked[spec.name] = spec.graph_order(rows)
        return stacked

    def sizes(self, inputs: Mapping[str, Any]) -> tuple[int, int, int] | None:
        """Returns the rows, the padded length and the longest row's, or None to decline."""
        first = inputs.get(self._first.name)
        if type(first) is not np.ndarray or inputs.keys() != self._names:
            return None
        if (plan := self._checks(first.shape)) is None:
            return None
        rows, time, checks = plan
        for name, shape, dtype, low, high in checks:
            array = inputs[name]
            if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                return None
            if not is_within(array, low, high):
                return None
        longest = self._longest(inputs, time) if self._markers else time
        return (rows, time, longest) if longest else None

    def _plan(self, shape: tuple[int, ...]) -> tuple[int, int, list[tuple[Any, ...]]] | None:
        manifest, first, limits = self._manifest, self._first, self._manifest.limits
        if len(shape) != len(first.shape):
            return None
        rows = shape[first.batch_axis]
        time = 1 if first.time_axis is None else shape[first.time_axis]
        least = manifest.padding.pad_to or limits.min_length
        if not (1 <= rows <= limits.max_batch and least <= time <= limits.max_length):
            return None
        checks = []
        for spec in manifest.inputs:
            bounds = (1, time) if spec.role == "lengths" else value_range(manifest, spec)
            checks.append((spec.name, spec.shape_for(rows, time), np.dtype(spec.dtype), *bounds))
        return rows, time, checks

    def _longest(self, inputs: Mapping[str, Array], time: int) -> int:
        """Returns the longest row's length, or 0 unless all markers agree on right padding."""
        lengths = None
        for spec in self._markers:
            own = _right_padded_lengths(spec, inputs[spec.name], time)
            if own is None or (lengths is not None and (own != lengths).any()):
                return 0
            lengths = own
        assert lengths is not None
        return int(lengths.item(lengths.argmax()))


def _right_padded_lengths(spec: TensorSpec, array: Array, time: int) -> Array | None:
    if spec.role == "lengths":
        return array.ravel() if array.dtype.kind == "i" else None
    if spec.ends_rows and spec.item_shape:
        return None
    steps = spec.rows_first(array).reshape(-1, time)
    real = steps != spec.pad_value
    lengths: Array = real.sum(axis=1)
    wanted = step_mask(lengths, time)
    # A mask must also hold nothing but 0 and 1.
    agrees = real == wanted if spec.ends_rows else steps == (wanted != spec.pad_value)
    return lengths if agrees.all() and wanted[:, 0].all() else None
