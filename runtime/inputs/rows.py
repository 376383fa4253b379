"""Validates the unpadded rows that `Model.run` takes, and packs them into a ragged batch."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from rnnx.runtime.bundle.manifest import Manifest, TensorSpec
from rnnx.runtime.errors import InputError
from rnnx.runtime.inputs.flat import as_flat
from rnnx.runtime.inputs.ragged import Array, Batch, Ragged, Tensors, single_row_offsets
from rnnx.runtime.inputs.values import (
    ON_GPU,
    as_numbers,
    checked_values,
    dtype_kinds,
    first_true,
    is_on_gpu,
    is_within,
    value_range,
    with_input_name,
)

EMPTY = "the sequence is empty; give at least one step, or leave the row out"


def batch_from_rows(manifest: Manifest, inputs: Mapping[str, Any]) -> Batch:
    """Takes each per-step input as a list of rows, and any other in the graph's own shape."""
    if inputs.keys() != manifest.data_names:
        raise _wrong_names(manifest)
    tensors: Tensors = {}
    count = None
    for specs in manifest.axes.values():
        lead = None
        for spec in specs:
            steps = tensors[spec.name] = from_rows(manifest, inputs[spec.name], spec)
            if count is None:
                count = len(steps.offsets) - 1
            elif len(steps) != count:
                raise InputError(
                    f"{spec.name} has {len(steps)} rows, and {manifest.sequence.name} "
                    f"has {count}; give every input the same rows"
                )
            if lead is None:
                lead = steps
            elif (row := first_true(steps.lengths != lead.lengths)) is not None:
                raise InputError(
                    f"{spec.name} has {steps.lengths[row]} steps, and {specs[0].name} has "
                    f"{lead.lengths[row]}; give them the same steps",
                    row,
                )
    tensors |= per_row_inputs(manifest, inputs, count)
    return Batch(tensors)


def _wrong_names(manifest: Manifest) -> InputError:
    names = [spec.name for spec in manifest.data_inputs]
    wanted = f"one list of rows, alone or as {names[0]}="
    if len(names) > 1:
        wanted = "its inputs by name: " + ", ".join(f"{name}=" for name in names)
    padded = "; for padded arrays with lengths or a mask, use run_padded" if manifest.axes else ""
    return InputError(f"run takes {wanted}{padded}")


def per_row_inputs(manifest: Manifest, inputs: Mapping[str, Any], rows: int | None) -> Tensors:
    """Validates the inputs that are not per step. The first gives `rows`, if that is None."""
    tensors: Tensors = {}
    for spec in manifest.row_inputs:
        values = as_numbers(inputs[spec.name], spec.name, None, dtype_kinds(spec))
        if rows is None:
            if values.size and values.ndim != len(spec.shape):
                raise InputError(
                    f"{spec.name} has shape {list(values.shape)}; it must be {spec.shape_text}"
                )
            rows = values.shape[spec.batch_axis] if values.size else 0
        if values.shape != (wanted := spec.shape_for(rows, 1)):
            if rows or values.size:
                raise InputError(
                    f"{spec.name} has shape {list(values.shape)}; "
                    f"for {rows} rows it must be {list(wanted)}"
                )
            values = values.reshape(wanted)
        # A state stays in the graph's order in memory, since that is how an engine passes it on.
        low, high = value_range(manifest, spec)
        ready = values.dtype is spec.numpy_dtype and rows and is_within(values, low, high)
        values = spec.rows_first(values)
        tensors[spec.name] = values if ready else checked_values(manifest, spec, values, None)
    return tensors


def from_rows(manifest: Manifest, rows: Any, spec: TensorSpec | None = None) -> Ragged:
    """Validates and packs one per-step input, by default the model's first."""
    spec, limits = spec or manifest.sequence, manifest.limits
    if type(rows) is not list:
        if (flat := as_flat(rows, spec)) is not None:
            return _checked_flat(manifest, spec, flat)
        rows = _as_list(rows, spec)
    if not rows:
        return Ragged(np.empty((0, *spec.item_shape), spec.dtype), np.zeros(1, np.int64))
    # Try the whole batch at once. Rows are checked one by one only if that fails.
    values = None
    try:
        lengths = list(map(len, rows))
        if min(lengths) >= limits.min_length and max(lengths) <= limits.max_length:
            values = np.concatenate(rows) if len(rows) > 1 else np.asanyarray(rows[0])
    except (TypeError, ValueError, RuntimeError):
        pass
    # One masked row makes the whole a MaskedArray.
    if (
        type(values) is not np.ndarray
        or values.dtype.kind not in "iuf"
        or not _is_steps(values, spec)
    ):
        checked = [_checked_row(manifest, spec, row, index) for index, row in enumerate(rows)]
        values, lengths = np.concatenate(checked), list(map(len, checked))
    if len(rows) == 1:
        offsets = single_row_offsets(lengths[0])
    else:
        offsets = np.array([0, *accumulate(lengths)], np.int64)
    return Ragged(checked_values(manifest, spec, values, offsets), offsets)


def _checked_flat(manifest: Manifest, spec: TensorSpec, flat: Ragged) -> Ragged:
    limits, lengths = manifest.limits, flat.lengths
    if len(lengths) and not is_within(lengths, limits.min_length, limits.max_length):
        row = int(((lengths < limits.min_length) | (lengths > limits.max_length)).argmax())
        if (backwards := first_true(lengths < 0)) is not None:
            raise InputError(f"the offsets of {spec.name} decrease; they must rise", backwards)
        if lengths[row] == 0:
            raise InputError(with_input_name(manifest, spec, EMPTY), row)
        check_length(manifest, lengths[row], row)
    return Ragged(checked_values(manifest, spec, flat.values, flat.offsets), flat.offsets)


def check_length(manifest: Manifest, length: int, row: int) -> None:
    limits = manifest.limits
    if length > limits.max_length:
        option = "--pad-to" if manifest.padding.pad_to else "--max-length"
        raise InputError(
            f"its length, {length}, is past the bundle's limit of {limits.max_length}; "
            f"split it, or export with a larger {option}",
            row,
        )
    if length < limits.min_length:
        raise InputError(
            f"its length, {length}, is too short for the model; "
            f"give at least {limits.min_length} steps",
            row,
        )


def _as_list(rows: Any, spec: TensorSpec) -> list[Any]:
    if getattr(rows, "is_nested", False):  # Not every PyTorch nested tensor can be iterated.
        return list(rows.unbind())
    if is_on_gpu(rows):
        raise InputError(f"{spec.name} {ON_GPU}")
    if isinstance(rows, str | bytes | Mapping | set) or not np.iterable(rows):
        raise InputError(
            f"{spec.name} must be a list of sequences, one a row, not {type(rows).__name__}"
        )
    return list(rows)


def _is_steps(values: Array, spec: TensorSpec) -> bool:
    return values.ndim > 0 and values.shape[1:] == spec.item_shape


def _checked_row(manifest: Manifest, spec: TensorSpec, row: Any, index: int) -> Array:
    if isinstance(row, str):
        raise InputError("run takes numbers; give text to predict", index)
    values = as_numbers(
        row, with_input_name(manifest, spec, "the sequence"), index, dtype_kinds(spec)
    )
    if values.shape[:1] == (0,):
        raise InputError(with_input_name(manifest, spec, EMPTY), index)
    if not _is_steps(values, spec):
        wanted = ", ".join(map(str, ["length", *spec.item_shape]))
        remedy = "its steps have the wrong width"
        if values.ndim <= len(spec.item_shape):
            remedy = "put a single sequence in a list"
        elif (spec.time_axis or 0) > 1:
            remedy = "a row has its time axis first; run_padded takes the graph's own order"
        cause = f"the shape is {list(values.shape)}, not [{wanted}]; {remedy}"
        raise InputError(with_input_name(manifest, spec, cause), index)
    check_length(manifest, len(values), index)
    return values
