"""Reads a batch that is already flat, with no Python work for each row.

That is a `Ragged`, a PyTorch jagged nested tensor, an Arrow list array, or a dense array whose
rows are equally long. The runtime imports neither library: a caller who has such a value has
imported it already.
"""

import sys
from typing import Any

import numpy as np

from rnnx.runtime.bundle.manifest import TensorSpec
from rnnx.runtime.errors import InputError
from rnnx.runtime.inputs.ragged import Array, Ragged, even_offsets
from rnnx.runtime.inputs.values import as_numbers, dtype_kinds, first_true


def as_flat(rows: Any, spec: TensorSpec) -> Ragged | None:
    """Returns the rows' steps and offsets, or None if they have to be read one by one.

    The offsets run from 0 to the number of steps. Lengths and values are not checked yet.
    """
    if isinstance(rows, Ragged):
        return _checked(rows.values, rows.offsets, spec)
    if (torch := sys.modules.get("torch")) and isinstance(rows, torch.Tensor):
        if rows.is_nested:
            # One with `lengths` has gaps, and a transposed one is ragged on another axis.
            flat = rows.layout == torch.jagged and rows.lengths() is None
            if not flat or isinstance(rows.shape[1], int):
                return None
            return _from_window(rows.values(), as_numbers(rows.offsets(), spec.name), spec)
        rows = as_numbers(rows, spec.name, kinds=dtype_kinds(spec))
    if type(rows) is np.ndarray:
        if rows.ndim < 2 or rows.shape[2:] != spec.item_shape:
            return None
        if rows.dtype.kind not in dtype_kinds(spec):
            return None
        count, length = rows.shape[:2]
        return Ragged(rows.reshape(count * length, *spec.item_shape), even_offsets(count, length))
    if (arrow := sys.modules.get("pyarrow")) and isinstance(rows, arrow.Array | arrow.ChunkedArray):
        return _from_arrow(arrow, rows, spec)
    return None


def _checked(values: Any, offsets: Any, spec: TensorSpec) -> Ragged:
    values = as_numbers(values, spec.name, kinds=dtype_kinds(spec))
    if values.shape == (0,):
        values = values.reshape(0, *spec.item_shape)
    if values.ndim == 0 or values.shape[1:] != spec.item_shape:
        wanted = ", ".join(map(str, ["all steps", *spec.item_shape]))
        raise InputError(
            f"the values of {spec.name} have shape {list(values.shape)}, not [{wanted}]; "
            "give every row's steps, one row after another"
        )
    offsets = as_numbers(offsets, f"the offsets of {spec.name}")
    if offsets.dtype.kind == "f" or offsets.ndim != 1 or not offsets.size:
        raise InputError(
            f"the offsets of {spec.name} are {offsets.dtype} of shape {list(offsets.shape)}; "
            "give a vector of integers, with one more entry than there are rows"
        )
    if offsets[0] != 0 or offsets[-1] != len(values):
        raise InputError(
            f"the offsets of {spec.name} run from {offsets[0]} to {offsets[-1]}; "
            f"they must run from 0 to the number of steps, {len(values)}"
        )
    # Outputs share these offsets, so they are copied in case the caller reuses the array.
    return Ragged(values, offsets.astype(np.int64))


def _from_window(values: Any, offsets: Array, spec: TensorSpec) -> Ragged:
    """Reads rows that may take up only a part of `values`, as those of a slice do."""
    first, end = int(offsets[0]), int(offsets[-1])
    return _checked(values[first:end], offsets - first, spec)


def _from_arrow(arrow: Any, column: Any, spec: TensorSpec) -> Ragged:
    if isinstance(column, arrow.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    lists = arrow.ListArray | arrow.LargeListArray | arrow.FixedSizeListArray
    lists |= arrow.ListViewArray | arrow.LargeListViewArray
    offsets = even_offsets(len(column), 1)
    per_step = 1  # How many items of `column` make one step.

    def refuse(items: Array, cause: str) -> None:
        if (item := first_true(items)) is not None:
            raise InputError(cause, int(offsets.searchsorted(item // per_step, "right")) - 1)

    def refuse_nulls() -> None:
        if column.null_count:
            nulls = column.is_null().to_numpy(zero_copy_only=False)
            refuse(nulls, f"{spec.name} holds a null; fill it in, or leave the row out")

    for width in (None, *spec.item_shape):
        if not isinstance(column, lists):
            raise InputError(
                f"{spec.name} holds {column.type} where the model takes a list; "
                f"give an Arrow array of lists, nested {1 + len(spec.item_shape)} deep"
            )
        refuse_nulls()
        if isinstance(column, arrow.FixedSizeListArray):
            bounds = even_offsets(len(column), column.type.list_size)
        elif isinstance(column, arrow.ListArray | arrow.LargeListArray) and len(column):
            bounds = column.offsets.to_numpy()
            bounds = bounds - bounds[0]
        else:
            bounds = np.append(0, np.cumsum(column.value_lengths().to_numpy()))
        if width is None:
            offsets = bounds
        else:
            refuse(np.diff(bounds) != width, f"a step of {spec.name} is not {width} wide")
            per_step *= width
        column = column.flatten()
    refuse_nulls()
    if isinstance(column, lists):
        raise InputError(
            f"the lists of {spec.name} are nested too deep; "
            f"give an Arrow array of lists, nested {1 + len(spec.item_shape)} deep"
        )
    values = column.to_numpy(zero_copy_only=False)
    return _checked(values.reshape(offsets[-1], *spec.item_shape), offsets, spec)
