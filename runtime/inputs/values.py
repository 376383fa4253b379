"""Checks the values of a caller's input, and converts them to the input's dtype."""

from typing import Any

import numpy as np

from rnnx.runtime.bundle.manifest import Manifest, TensorSpec
from rnnx.runtime.errors import InputError, first_line
from rnnx.runtime.inputs.ragged import Array

ON_GPU = "is on a GPU; give it to run_padded on a GPU engine, or copy it to the host"
_DLPACK_GPUS = (2, 13)  # CUDA's device memory, and its managed memory.
_MAX_FEATURE = float(np.float32(1e32))  # A gate's weighted sum of such values stays finite.
_MAX_FP16 = float(np.finfo(np.float16).max)

_INTEGER_RANGES = {"bool": (0, 1), "int32": (-(2**31), 2**31 - 1), "int64": (-(2**63), 2**63 - 1)}


def is_on_gpu(value: Any) -> bool:
    locate = getattr(value, "__dlpack_device__", None)
    return locate is not None and locate()[0] in _DLPACK_GPUS


def value_range(manifest: Manifest, spec: TensorSpec) -> tuple[float, float]:
    """Returns the least and the greatest value that a real step may hold."""
    if spec.vocabulary is not None:
        return 0, spec.vocabulary - 1
    if spec.dtype == "float32":
        largest = _MAX_FP16 if manifest.precision == "fp16" else _MAX_FEATURE
        return -largest, largest
    return _INTEGER_RANGES[spec.dtype]


def is_within(values: Array, low: float, high: float) -> bool:
    """Returns whether every value of an array that is not empty lies in this range."""
    # argmin and argmax start several times faster than min and max, which shows at batch 1.
    # Both stop at a NaN, which fails the comparison.
    return bool(values.item(values.argmin()) >= low and values.item(values.argmax()) <= high)


def dtype_kinds(spec: TensorSpec) -> str:
    """Returns the NumPy dtype kinds that this input accepts."""
    return "biuf" if spec.dtype == "bool" or spec.role == "mask" else "iuf"


def as_numbers(value: Any, name: str, row: int | None = None, kinds: str = "iuf") -> Array:
    if type(value) is np.ndarray and value.dtype.kind in kinds:
        return value
    if is_on_gpu(value):
        raise InputError(f"{name} {ON_GPU}", row)
    try:
        values: Array = np.asanyarray(value)
    except (TypeError, ValueError, RuntimeError):
        try:
            values = np.asarray(_detached(value))
        except (TypeError, ValueError, RuntimeError) as error:
            cause = f"{name} is not an array of numbers ({first_line(error)})"
            raise InputError(cause, row) from error
    rows = value if isinstance(value, list | tuple) and values.ndim > 1 else ()
    if np.ma.is_masked(values) or any(map(np.ma.is_masked, rows)):
        remedy = "fill them in, or give run_padded a plain array and mask="
        raise InputError(f"{name} has masked values; {remedy}", row)
    values = np.asarray(values)
    if values.dtype.kind in kinds:
        return values
    # These are the small floats of ml_dtypes, and Python integers of over 64 bits.
    if (values.dtype.kind == "V" and np.can_cast(values.dtype, np.float32)) or (
        values.dtype.kind == "O"
        and all(isinstance(v, int | float) and not abs(v) > 1e300 for v in values.flat)
    ):
        return values.astype(np.float64)
    raise InputError(f"{name} holds {values.dtype} values; give integers or floats", row)


def _detached(value: Any) -> Any:
    """Makes PyTorch tensors convertible to NumPy: detaches them, and widens small floats."""
    if isinstance(value, list | tuple):
        return [_detached(item) for item in value]
    if not hasattr(value, "detach"):
        return value
    small = value.is_floating_point() and value.element_size() < 4
    return value.detach().float() if small else value.detach()


def checked_values(
    manifest: Manifest, spec: TensorSpec, values: Array, offsets: Array | None
) -> Array:
    """Returns valid values, contiguous and in the input's dtype. Per-row ones have no offsets."""
    low, high = value_range(manifest, spec)
    flags = values.flags
    ready = values.dtype is spec.numpy_dtype and flags.c_contiguous and flags.aligned
    if ready and values.size and not spec.ends_rows and is_within(values, low, high):
        return values
    floats = spec.dtype == "float32"
    if floats:
        if values.dtype != np.float32:
            with np.errstate(over="ignore"):
                values = values.astype(np.float32)
        values = np.ascontiguousarray(values if values.flags.aligned else values.copy())
    elif values.dtype.kind == "f":
        values = values.astype(np.float64)  # float16 cannot hold the vocabulary's size.
        if (fractional := values != np.floor(values)).any():
            cause = "{noun} {value}{step} is not a whole number"
            raise _value_error(manifest, spec, values, offsets, fractional, cause)
    if values.size and not is_within(values, low, high):
        raise _value_error(manifest, spec, values, offsets, *_out_of_range(manifest, spec, values))
    if spec.ends_rows and (ends := values == spec.pad_value).any():
        cause = "{noun} {value}{step} is the padding id, which ends a row; leave it out"
        raise _value_error(manifest, spec, values, offsets, ends, cause)
    return values if floats else values.astype(spec.dtype, order="C", copy=not values.flags.aligned)


def _out_of_range(manifest: Manifest, spec: TensorSpec, values: Array) -> tuple[Array, str]:
    """Returns a mask of the values that are out of range, and a template for the error."""
    low, high = value_range(manifest, spec)
    bad = (values < low) | (values >= high + 1 if isinstance(high, int) else values > high)
    if spec.vocabulary is not None:
        return bad, f"{{noun}} {{value}} is outside the vocabulary (0 to {high})"
    if spec.dtype != "float32":
        cause = f"is outside {spec.dtype} ({low} to {high})"
    elif not (finite := np.isfinite(values)).all():
        bad, cause = ~finite, "is NaN, infinite or too large for float32; replace it"
    elif manifest.precision == "fp16":
        cause = "is too large for an fp16 bundle; scale it, or export in fp32"
    else:
        cause = f"is past ±{high:.0e}, where sums overflow; scale or clip it"
    return bad, "{noun} {value!s}{step} " + cause


def _value_error(
    manifest: Manifest, spec: TensorSpec, values: Array, offsets: Array | None, bad: Array, why: str
) -> InputError:
    where = np.unravel_index(bad.argmax(), bad.shape)
    row, step = int(where[0]), ""
    if offsets is not None:
        row = int(np.searchsorted(offsets, where[0], side="right")) - 1
        step = f" at step {where[0] - offsets[row]}"
    noun = "the value" if spec.vocabulary is None else "token id"
    cause = why.format(noun=noun, value=values[where], step=step)
    return InputError(with_input_name(manifest, spec, cause), row)


def with_input_name(manifest: Manifest, spec: TensorSpec, cause: str) -> str:
    """Prefixes an error's cause with the input's name, if the model has several inputs."""
    return f"in {spec.name}, {cause}" if len(manifest.data_inputs) > 1 else cause


def first_true(flags: Array) -> int | None:
    return int(flags.argmax()) if flags.any() else None
