"""The ragged batch that engines take, and the outputs that they return."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self, overload

import numpy as np
from numpy.typing import NDArray

from rnnx.runtime.errors import InputError

Array = NDArray[Any]


@dataclass(slots=True, eq=False)
class Ragged:
    """A batch of sequences in two flat arrays. Row i is `values[offsets[i]:offsets[i + 1]]`.

    `values` is `[all steps, ...]`, and `offsets` has one more entry than there are rows. They are
    checked when a model runs them.
    """

    values: Array
    offsets: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @overload
    def __getitem__(self, index: int) -> Array: ...
    @overload
    def __getitem__(self, index: slice) -> "Ragged": ...
    def __getitem__(self, index: int | slice) -> "Array | Ragged":
        """Returns a view of one row, or of a run of neighbouring rows."""
        rows = range(len(self))[index]
        if isinstance(rows, int):
            return self.values[self.offsets[rows] : self.offsets[rows + 1]]
        if rows.step != 1:
            raise InputError("a slice of a Ragged takes neighbouring rows; slice list(batch)")
        bounds = np.asarray(self.offsets[rows.start : rows.start + len(rows) + 1])
        return Ragged(self.values[bounds[0] : bounds[-1]], bounds - bounds[0])

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    @classmethod
    def of(cls, values: Array, lengths: Array) -> Self:
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(values, offsets)

    @property
    def lengths(self) -> NDArray[np.int64]:
        offsets = np.asarray(self.offsets)
        return offsets[1:] - offsets[:-1]

    def rows(self) -> list[Array]:
        values = self.values
        if len(self.offsets) == 2:
            return [values]
        return [values[start:end] for start, end in pairwise(self.offsets.tolist())]

    def scatter(self, mask: Array, fill: Array | int = 0) -> Array:
        """Returns a padded array with the steps where `mask` is true, and `fill` elsewhere."""
        padded = np.full(mask.shape + self.values.shape[1:], fill, self.values.dtype)
        padded[mask] = self.values
        return padded


# Tensors by name. A per-step tensor is ragged; any other is an array with its batch axis first,
# which may be a transposed view.
Tensors = dict[str, Ragged | Array]
Outputs = Tensors


@dataclass(slots=True)
class Batch:
    """Inputs that have been validated against a manifest. Engines do not check them again."""

    tensors: Tensors
    # The rows still hold the caller's padding, and `tensors` includes their lengths or masks.
    # Only an engine that runs the ONNX graph accepts such a batch.
    keeps_padding: bool = False
    # The rows affect each other's outputs, so the batch must be neither merged nor split.
    runs_alone: bool = False
    # The outputs that the caller wants, or None for all. An engine may skip the others.
    wanted: tuple[str, ...] | None = None
    # For a push, the stream of which each row is the next chunk.
    streams: Sequence[Any] = ()

    @property
    def rows(self) -> int:
        return len(self.streams) or len(next(iter(self.tensors.values()), ()))


@functools.lru_cache(4096)
def single_row_offsets(length: int) -> Array:
    """Returns the offsets of a one-row batch. They are shared, since nothing writes to offsets."""
    return np.array((0, length), np.int64)


def even_offsets(rows: int, length: int) -> Array:
    """Returns the offsets of a batch whose rows are equally long."""
    return single_row_offsets(length) if rows == 1 else np.arange(rows + 1, dtype=np.int64) * length


def step_mask(lengths: Array, time: int) -> NDArray[np.bool_]:
    return np.arange(time) < lengths[:, None]
