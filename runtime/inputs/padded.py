"""Validates the padded arrays that `Model.run_padded` takes, and pads the outputs to match."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rnnx.runtime.bundle.manifest import Manifest, TensorSpec
from rnnx.runtime.errors import InputError
from rnnx.runtime.inputs.ragged import Array, Batch, Outputs, Ragged, Tensors, step_mask
from rnnx.runtime.inputs.rows import EMPTY, check_length, per_row_inputs
from rnnx.runtime.inputs.values import (
    as_numbers,
    checked_values,
    dtype_kinds,
    first_true,
    value_range,
)

Restore = Callable[[Outputs], dict[str, Array]]


def from_padded(
    manifest: Manifest, inputs: Mapping[str, Any], keep: bool = False
) -> tuple[Batch, Restore]:
    """Returns a batch of the real steps, and a function that pads its outputs as the graph would.

    Empty rows are left out. With `keep`, the batch keeps the caller's padding instead, provided
    that `inputs` are exactly the graph's own.
    """
    _check_names(manifest, inputs)
    keep = keep and bool(manifest.axes)
    keep = keep and all(inputs.get(s.name) is not None for s in manifest.inputs)
    keep = keep and len(inputs) == len(manifest.inputs)
    tensors: Tensors = {}
    masks: dict[str, Array] = {}
    for axis, specs in manifest.axes.items():
        arrays = [_as_steps(spec, inputs[spec.name]) for spec in specs]
        mask = masks[axis] = _real_steps(manifest, inputs, axis, arrays, keep)
        for spec, padded in zip(specs, arrays, strict=True):
            wanted = len(masks["time"]), mask.shape[1]
            if padded.shape[:2] != wanted:
                raise InputError(
                    f"{spec.name} has shape {list(spec.graph_order(padded).shape)}; "
                    f"beside the other inputs it must be {list(spec.shape_for(*wanted))}"
                )
            real = Ragged.of(padded[mask], mask.sum(axis=1))
            values = checked_values(manifest, spec, real.values, real.offsets)
            tensors[spec.name] = Ragged(values, np.unique(real.offsets))
            if keep:
                tensors[spec.name] = _full_length_rows(_with_valid_padding(manifest, spec, padded))
    tensors |= per_row_inputs(manifest, inputs, len(masks["time"]) if masks else None)
    if keep:
        for spec in manifest.inputs:
            if spec.derived:
                values = spec.derive(masks[spec.axis])
                tensors[spec.name] = values if spec.role == "lengths" else _full_length_rows(values)
    return Batch(tensors, keeps_padding=keep), functools.partial(_restore, manifest, masks, keep)


def padded_mask(manifest: Manifest, inputs: Mapping[str, Any], shape: tuple[int, ...]) -> Array:
    """Returns the mask of real steps for a model's one batch-first input, from its shape alone."""
    _check_names(manifest, inputs)
    _check_width(manifest.sequence, shape)
    return _real_steps(manifest, inputs, manifest.sequence.axis, [np.empty((*shape[:2], 0))], False)


def real_steps(manifest: Manifest, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """Returns each time axis's `[batch, time]` mask of real steps. Values are not checked."""
    _check_names(manifest, inputs)
    masks = {}
    for axis, specs in manifest.axes.items():
        arrays = [_as_steps(spec, inputs[spec.name]) for spec in specs]
        masks[axis] = _real_steps(manifest, inputs, axis, arrays, keep=False)
    return masks


def run_padded_to(
    manifest: Manifest, time: int, run: Callable[[Batch], Outputs], batch: Batch
) -> Outputs:
    """Pads rows to `time` steps, runs them and trims the outputs, for a model trained that way."""
    padded, lengths = dict(batch.tensors), {}
    for spec in manifest.data_inputs:
        if isinstance(steps := padded[spec.name], Ragged):
            lengths[spec.axis] = steps.lengths
            real = step_mask(steps.lengths, time)
            padded[spec.name] = _full_length_rows(steps.scatter(real, spec.fill))
    outputs = run(replace(batch, tensors=padded))
    for spec in manifest.chosen_outputs(batch.wanted):
        if isinstance(out := outputs[spec.name], Ragged):
            own = spec.steps_for(lengths[spec.axis])
            real = step_mask(own, spec.steps_for(time))
            outputs[spec.name] = Ragged.of(out.values[real.ravel()], own)
    return outputs


def _restore(
    manifest: Manifest, masks: dict[str, Array], keep: bool, outputs: Outputs
) -> dict[str, Array]:
    restored = {}
    for spec in manifest.outputs:
        if (out := outputs.get(spec.name)) is None:
            continue
        if isinstance(out, Ragged):
            mask = masks[spec.axis]
            lengths, time = mask.sum(axis=1), max(0, spec.steps_for(mask.shape[1]))
            if keep:
                out = out.values.reshape(len(mask), time, *spec.item_shape)
            else:
                places = mask if spec.steps is None else step_mask(spec.steps_for(lengths), time)
                out = out.scatter(places, spec.fill)
            if spec.trimmed and len(mask):
                out = out[:, : spec.steps_for(int(mask.nonzero()[1].max()) + 1)]
        restored[spec.name] = np.ascontiguousarray(spec.graph_order(out))
    return restored


def _check_names(manifest: Manifest, inputs: Mapping[str, Any]) -> None:
    needed = [spec.name for spec in manifest.data_inputs]
    own = [spec.name for spec in manifest.inputs if spec.derived]
    either = ["lengths", "mask"] if len(manifest.axes) == 1 else []
    optional = [name for name in dict.fromkeys(own + either) if name not in needed]
    if not set(needed) <= set(inputs) <= {*needed, *optional}:
        takes = ", ".join(f"{name}=" for name in needed)
        if optional:
            takes += " with " + (" or " if either else ", ").join(f"{name}=" for name in optional)
        raise InputError(f"run_padded takes {takes}, and was given {list(inputs)}")


def _as_steps(spec: TensorSpec, value: Any) -> Array:
    padded = as_numbers(value, spec.name, kinds=dtype_kinds(spec))
    if padded.shape == (0,):
        padded = padded.reshape(spec.shape_for(0, 0))
    _check_width(spec, padded.shape)
    return spec.rows_first(padded)


def _check_width(spec: TensorSpec, shape: tuple[int, ...]) -> None:
    if len(shape) != len(spec.shape) or any(
        isinstance(wanted, int) and size != wanted
        for size, wanted in zip(shape, spec.shape, strict=True)
    ):
        raise InputError(
            f"every row of {spec.name} has the wrong width: its shape is {list(shape)}, "
            f"and the model takes {spec.shape_text}"
        )


def _real_steps(
    manifest: Manifest, inputs: Mapping[str, Any], axis: str, arrays: list[Array], keep: bool
) -> Array:
    """Returns one time axis's mask of real steps, from its lengths, masks or padding ids."""
    specs, (rows, time) = manifest.axes[axis], arrays[0].shape[:2]
    own = {spec.name for spec in manifest.inputs}
    sources = [spec for spec in manifest.inputs if spec.derived and spec.axis == axis]
    sources += [spec for spec in (_LENGTHS, _MASK) if spec.name not in own]
    sources = [spec for spec in sources if inputs.get(spec.name) is not None]
    if len(sources) > 1 and not all(spec.name in own for spec in sources):
        raise InputError("give lengths or a mask, not both")
    found = {
        spec.name: step_mask(_checked_lengths(spec, inputs[spec.name], rows, time), time)
        if spec.role == "lengths"
        else _checked_mask(spec, inputs[spec.name], rows, time)
        for spec in sources
    }
    for spec, padded in zip(specs, arrays, strict=True):
        if spec.ends_rows and not found:
            backwards = np.logical_or.accumulate(padded[:, ::-1] != spec.pad_value, axis=1)
            found[spec.name] = backwards[:, ::-1]
    name, mask = next(iter(found.items()), ("", np.ones((rows, time), bool)))
    for other, steps in found.items():
        if (row := first_true((steps != mask).any(axis=1))) is not None:
            raise InputError(f"{name} and {other} disagree on which steps are real", row)

    lengths = mask.sum(axis=1)
    if name in own and not keep:
        holes = (mask != step_mask(lengths, time)).any(axis=1)
        if (row := first_true(holes)) is not None:
            raise InputError(
                f"{name} has padding before a real step, which only the graph itself can take; "
                "pad on the right, or give run_padded on a graph engine just the graph's inputs",
                row,
            )
    if (row := first_true(lengths == 0)) is not None:
        per_row = [out.name for out in manifest.outputs if out.role != "step"]
        if not (name and manifest.built_in):
            raise InputError(EMPTY, row)
        if per_row:
            raise InputError(
                f"the mask hides every step, so the sequence is empty and has no {per_row[0]}; "
                "leave the row out",
                row,
            )
    limits, counted = manifest.limits, np.full(rows, time) if keep else lengths
    outside = (counted > limits.max_length) | ((counted < limits.min_length) & (counted > 0))
    if (row := first_true(outside)) is not None:
        check_length(manifest, counted[row], row)
    return mask


# Every model with one time axis accepts these two, even if its graph has no such input.
_LENGTHS = TensorSpec("lengths", "lengths", "int64", ["batch"])
_MASK = TensorSpec("mask", "mask", "bool", ["batch", "time"], time_axis=1)


def _checked_lengths(spec: TensorSpec, value: Any, rows: int, time: int) -> Array:
    lengths = as_numbers(value, spec.name)
    if lengths.shape not in (spec.shape_for(rows, time), (rows,)):
        raise InputError(
            f"{spec.name} has shape {list(lengths.shape)} for {rows} rows; give one length a row"
        )
    lengths = lengths.reshape(rows)
    wide = lengths.astype(np.float64)
    if (row := first_true(~((wide >= 1) & (wide <= time) & (wide == np.floor(wide))))) is not None:
        cause = f"length {lengths[row]} is not a whole number from 1 to the padded length, {time}"
        raise InputError(EMPTY if wide[row] == 0 else cause, row)
    return lengths.astype(np.int64)


def _checked_mask(spec: TensorSpec, value: Any, rows: int, time: int) -> Array:
    mask, wanted = as_numbers(value, spec.name, kinds="biuf"), spec.shape_for(rows, time)
    if mask.shape != wanted and (rows or mask.shape != (0,)):
        raise InputError(f"{spec.name} has shape {list(mask.shape)}; it must be {list(wanted)}")
    mask = spec.rows_first(mask.reshape(wanted)).reshape(rows, time)
    real = int(not spec.pad_value)
    if (row := first_true(((mask != 0) & (mask != 1)).any(axis=1))) is not None:
        raise InputError(f"the mask must hold only 0 and 1, with {real} for a real step", row)
    steps: Array = mask == real
    return steps


def _with_valid_padding(manifest: Manifest, spec: TensorSpec, padded: Array) -> Array:
    """Replaces invalid values in the padding with `pad_value`. Real steps are valid already."""
    low, high = value_range(manifest, spec)
    with np.errstate(invalid="ignore", over="ignore"):
        valid = (padded >= low) & (padded <= high) & np.isfinite(padded)
        return np.where(valid, padded.astype(spec.dtype), spec.fill)


def _full_length_rows(padded: Array) -> Ragged:
    rows, time, *item = padded.shape
    return Ragged.of(padded.reshape(rows * time, *item), np.full(rows, time))
