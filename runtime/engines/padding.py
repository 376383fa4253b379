"""Sorts, splits and pads a ragged batch for an engine that needs padded arrays."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rnnx.runtime.bundle.manifest import Manifest, Steps
from rnnx.runtime.errors import EngineError
from rnnx.runtime.inputs.ragged import Array, Batch, Outputs, Ragged, step_mask

# From this size on, one copy for each row costs less than indexing, which copies everything twice.
_WIDE_ROW_BYTES = 2048


class _AxisLengths(dict[str, int]):
    """The length of each time axis. It is hashable, so that engines can cache by shape."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.values()))


class SubBatches:
    """Splits a batch into padded sub-batches, and gathers their outputs.

    A sub-batch is an array of row indices, longest row first. The arrays that it is written to may
    have more rows and steps than it needs.
    """

    def __init__(self, manifest: Manifest, batch: Batch) -> None:
        self._manifest, self._tensors = manifest, batch.tensors
        self._axes = {
            axis: steps.lengths
            for axis, specs in manifest.axes.items()
            if isinstance(steps := batch.tensors[specs[0].name], Ragged)
        }
        # A row's length is that of its longest axis.
        first, *others = self._axes.values() or [np.ones(batch.rows, np.int64)]
        self.lengths: Array = functools.reduce(np.maximum, others, first)
        # Whether more padding could change the outputs, so that rows must run at their own length.
        self.exact = batch.keeps_padding or not manifest.padding.ignored
        self._results: Outputs = {}
        for out in manifest.chosen_outputs(batch.wanted):
            if out.role == "step":
                lengths = out.steps_for(self._axes[out.axis])
                values = np.empty((lengths.sum(), *out.item_shape), out.dtype)
                self._results[out.name] = Ragged.of(values, lengths)
            else:
                self._results[out.name] = np.empty((len(self.lengths), *out.item_shape), out.dtype)

    def split(
        self, capacity: Callable[[int], int], separate_short_rows: bool = False
    ) -> Iterator[Array]:
        """Yields the sub-batches. `capacity` returns the most rows that one may have at a length.

        `separate_short_rows` leaves rows of under half the longest length for a later sub-batch.
        """
        order = np.lexsort([*self._axes.values(), -self.lengths])
        start = 0
        while start < len(order):
            longest = int(self.lengths[order[start]])
            rows = order[start : start + capacity(longest)]
            if self.exact:
                for lengths in self._axes.values():
                    rows = rows[lengths[rows] == lengths[rows[0]]]
            elif separate_short_rows:
                rows = rows[2 * self.lengths[rows] >= longest]
            yield rows
            start += len(rows)

    def steps(self, rows: Array) -> Steps:
        """Returns the shortest padded length that holds these rows."""
        if len(self._axes) < 2:
            return int(self.lengths[rows[0]])
        return _AxisLengths(
            {axis: int(lengths[rows].max()) for axis, lengths in self._axes.items()}
        )

    def fill(self, rows: Array, arrays: Sequence[Array]) -> None:
        """Writes the graph's inputs. Unused rows repeat the last row, a known valid input."""
        specs = self._manifest.inputs
        views = [spec.rows_first(array) for spec, array in zip(specs, arrays, strict=True)]
        if unused := len(views[0]) - len(rows):
            rows = np.append(rows, rows[-1:].repeat(unused))
        for spec, view in zip(specs, views, strict=True):
            source = self._tensors.get(spec.name)
            if isinstance(source, Ragged) and view[0].nbytes >= _WIDE_ROW_BYTES:
                for padded, (start, end) in zip(view, _bounds(source, rows), strict=True):
                    padded[: end - start] = source.values[start:end]
                    padded[end - start :] = spec.fill
            elif isinstance(source, Ragged):
                mask, tokens = _locate_steps(source.offsets, rows, view.shape[1])
                view[...] = spec.fill
                view[mask] = source.values[tokens]
            elif source is not None:
                view[...] = source[rows]
            elif spec.role == "lengths":
                view[...] = self._axes[spec.axis][rows].reshape(view.shape)
            else:
                view[...] = spec.derive(step_mask(self._axes[spec.axis][rows], view.shape[1]))

    def collect(self, rows: Array, outputs: Sequence[Array | None]) -> None:
        """Copies a sub-batch's padded outputs, which may be None where they are not wanted."""
        for spec, got in zip(self._manifest.outputs, outputs, strict=True):
            if got is None or (result := self._results.get(spec.name)) is None:
                continue
            got = spec.rows_first(got)[: len(rows)]
            if not isinstance(result, Ragged):
                result[rows] = got
            elif got[0].nbytes >= _WIDE_ROW_BYTES:
                for padded, (start, end) in zip(got, _bounds(result, rows), strict=True):
                    result.values[start:end] = padded[: end - start]
            else:
                mask, tokens = _locate_steps(result.offsets, rows, got.shape[1])
                result.values[tokens] = got[mask]

    def outputs(self) -> Outputs:
        return self._results


def _bounds(steps: Ragged, rows: Array) -> Iterator[tuple[int, int]]:
    return zip(steps.offsets[rows].tolist(), steps.offsets[rows + 1].tolist(), strict=True)


def _locate_steps(offsets: Array, rows: Array, time: int) -> tuple[Array, Array]:
    """Returns the rows' real steps, as a mask of the padded array and as ragged indices."""
    starts = offsets[rows]
    mask = step_mask(offsets[rows + 1] - starts, time)
    return mask, (starts[:, None] + np.arange(time))[mask]


def check_output_shapes(
    manifest: Manifest, shapes: Sequence[tuple[int, ...]], rows: int, steps: Steps
) -> None:
    for spec, shape in zip(manifest.outputs, shapes, strict=True):
        if shape != (wanted := spec.shape_for(rows, steps)):
            raise EngineError(f"the graph gave {spec.name} the shape {shape}, not {wanted}")
