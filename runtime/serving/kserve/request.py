"""Validates the JSON of a KServe v2 inference request against a model's manifest."""

import array
import math
import reprlib
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np
import orjson

from rnnx.runtime.bundle.manifest import Manifest, Steps, TensorSpec
from rnnx.runtime.errors import InputError
from rnnx.runtime.inputs.ragged import Array

DATATYPES = {"float32": "FP32", "int32": "INT32", "int64": "INT64", "bool": "BOOL"}

_HELD_INPUT_BYTES = 10  # For each value: itself as int64, and the masks of its padding.
_TEXT = "BYTES"
_INTEGERS = {
    f"{kind}{bits}": np.dtype(f"{kind}{bits}".lower())
    for kind in ("INT", "UINT")
    for bits in (8, 16, 32, 64)
}
# The datatypes in which a client may send an input of each dtype.
_ACCEPTED: dict[str, dict[str, np.dtype[Any]]] = {
    "float32": {"FP32": np.dtype("float32"), "FP64": np.dtype("float64")},
    "int32": _INTEGERS,
    "int64": _INTEGERS,
    "bool": {"BOOL": np.dtype(bool)},
}
_JSON_TYPES: dict[str, set[type]] = {  # By dtype kind.
    "f": {int, float},
    "i": {int},
    "u": {int},
    "b": {bool},
    "U": {str},
}
_TYPE_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}
_SCALAR_DTYPES = {"BOOL": "bool", "FP32": "float32", "FP64": "float32"}
_CARRIED = ", besides any state, which the server carries for a sequence"
_UNSUPPORTED = ("classification", "shared_memory_region")

show = reprlib.repr  # Shortens a client's value so that an error can quote it.


class Input(NamedTuple):
    spec: TensorSpec
    datatype: str  # As the client sent it, which may differ from the model's.
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    start: int | None  # For a binary input, its offset in the bytes that follow the JSON.


@dataclass(frozen=True, slots=True)
class Layout:
    """Everything in a valid request except its id and the values of its tensors."""

    inputs: list[Input]
    outputs: list[tuple[TensorSpec, bool]]  # The flag says whether to send the output in binary.
    timeout: float | None
    binary_bytes: int
    output_bytes: int  # For text, this is 0 until the text is tokenized.
    is_text: bool

    @property
    def held_bytes(self) -> int:
        """The memory that the decoded request holds until its reply is written."""
        inputs = sum(math.prod(each.shape) * _HELD_INPUT_BYTES for each in self.inputs)
        # Outputs exist in parts and joined. In JSON, a 4-byte number takes up to 16 bytes more.
        return inputs + self.output_bytes * (2 if all(binary for _, binary in self.outputs) else 5)


def parse_json(text: bytes) -> dict[str, Any]:
    try:
        parsed = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise InputError(f"the body is not valid JSON ({error})") from None
    if type(parsed) is not dict:
        raise InputError("the body must be a JSON object")
    return parsed


def optional_field(parent: dict[str, Any], key: str, kind: type, default: Any = None) -> Any:
    if (value := parent.get(key)) is None:
        return default
    if type(value) is not kind:
        raise InputError(f'"{key}" must be {_TYPE_NAMES[kind]}, not {show(value)}')
    return value


def check_layout(manifest: Manifest, fields: dict[str, Any], is_chunk: bool = False) -> Layout:
    """`is_chunk` is for a request of a sequence, which has one row and may leave its length out."""
    parameters = _parameters(fields, "the request")
    entries = fields["inputs"]
    if is_text := any(type(each) is dict and each.get("datatype") == _TEXT for each in entries):
        if is_chunk:
            raise InputError("a sequence takes tensors, not texts; send the token ids")
        inputs, binary_bytes = _check_text_input(entries)
        size = 0
    else:
        inputs, binary_bytes, sizes = _check_inputs(manifest, entries, is_chunk)
        if is_chunk and sizes.setdefault("batch", 1) != 1:
            raise InputError(
                f"a request of a sequence has one row, not {sizes['batch']}; "
                "send each row with a sequence_id of its own"
            )
        size = output_bytes(manifest, sizes["batch"], sizes)
    binary = optional_field(parameters, "binary_data_output", bool, False)
    requested = {}
    for entry in optional_field(fields, "outputs", list, ()):
        spec = _find_spec(entry, manifest.outputs, "output")
        if spec.name in requested:
            raise InputError(f"output {spec.name} is asked for twice")
        in_binary = optional_field(_parameters(entry, spec.name), "binary_data", bool, binary)
        requested[spec.name] = spec, in_binary
    outputs = list(requested.values()) or [(spec, binary) for spec in manifest.outputs]
    timeout = parameters.get("timeout", 0)
    if type(timeout) is not int or timeout < 0:
        raise InputError(f"timeout must be a whole number of microseconds, not {show(timeout)}")
    return Layout(inputs, outputs, timeout / 1e6 or None, binary_bytes, size, is_text)


def output_bytes(manifest: Manifest, rows: int, steps: Steps) -> int:
    return sum(
        np.dtype(spec.dtype).itemsize * math.prod(spec.shape_for(rows, steps))
        for spec in manifest.outputs
    )


def _check_text_input(entries: list[Any]) -> tuple[list[Input], int]:
    """Returns the one input of a request of texts, which may have any name, and its binary size."""
    if len(entries) > 1:
        raise InputError(f"the datatype {_TEXT} is for texts, which must be the only input")
    (entry,) = entries
    spec = TensorSpec(optional_field(entry, "name", str, "text")[:40], "row", "str", ["batch"])
    shape, size = _check_shape(spec, entry.get("shape"), {}), _binary_size(entry, spec.name)
    return [Input(spec, _TEXT, np.dtype(str), shape, None if size is None else 0)], size or 0


def _binary_size(entry: dict[str, Any], name: str) -> int | None:
    size: int | None = _parameters(entry, name).get("binary_data_size")
    if (size is None) == (entry.get("data") is None):
        raise InputError(f'input {name} needs either "data" or a binary_data_size')
    if size is not None and type(size) is not int:
        raise InputError(f"input {name} has binary_data_size {show(size)}; give a number of bytes")
    return size


def _check_inputs(
    manifest: Manifest, entries: list[Any], is_chunk: bool
) -> tuple[list[Input], int, dict[str, int]]:
    """Returns the inputs, the total bytes of the binary ones, and each dynamic axis's size."""
    inputs: dict[str, Input] = {}
    sizes: dict[str, int] = {}
    specs, end = manifest.inputs, 0
    # A client of the original model also sends the scalars that the bundle has fixed.
    fixed = [TensorSpec(name, "row", "int64", [1]) for name in manifest.constants]
    for entry in entries:
        spec = _find_spec(entry, specs + fixed, "input", _CARRIED if is_chunk else "")
        name, datatype = spec.name, entry.get("datatype")
        if spec in fixed:
            spec = replace(spec, dtype=_SCALAR_DTYPES.get(str(datatype), spec.dtype))
        if name in inputs:
            raise InputError(f"input {name} is given twice")
        if type(datatype) is not str or (dtype := _ACCEPTED[spec.dtype].get(datatype)) is None:
            raise InputError(
                f"input {name} has datatype {show(datatype)}, "
                f"and the model takes {DATATYPES[spec.dtype]}"
            )
        shape, size = _check_shape(spec, entry.get("shape"), sizes), _binary_size(entry, name)
        inputs[name] = Input(spec, datatype, dtype, shape, None if size is None else end)
        if size is not None:
            if size != math.prod(shape) * dtype.itemsize:
                raise InputError(
                    f"input {name} has binary_data_size {show(size)}, but shape {list(shape)} "
                    f"of {datatype} takes {math.prod(shape) * dtype.itemsize}"
                )
            end += size
    needed = (spec.name for spec in specs if not (is_chunk and spec.derived))
    if missing := [name for name in needed if name not in inputs]:
        raise InputError(f"input {missing[0]} is missing; the model takes {list_names(specs)}")
    return list(inputs.values()), end, sizes


def list_names(specs: list[TensorSpec]) -> str:
    return ", ".join(spec.name for spec in specs)


def _parameters(parent: dict[str, Any], where: str) -> dict[str, Any]:
    parameters: dict[str, Any] = optional_field(parent, "parameters", dict, {})
    for key in _UNSUPPORTED:
        if parameters.get(key):
            raise InputError(f"this server has no {key}; leave it out of {where}")
    return parameters


def _find_spec(entry: Any, specs: list[TensorSpec], kind: str, note: str = "") -> TensorSpec:
    if type(entry) is not dict or type(entry.get("name")) is not str:
        raise InputError(f'each {kind} must be an object with a "name", not {show(entry)}')
    for spec in specs:
        if spec.name == entry["name"]:
            return spec
    name = show(entry["name"])
    raise InputError(f"there is no {kind} {name}; the model has {list_names(specs)}{note}")


def _check_shape(spec: TensorSpec, shape: Any, sizes: dict[str, int]) -> tuple[int, ...]:
    """Validates an input's shape, and records its dynamic axes in `sizes` for later inputs."""
    if shape == [] and spec.shape == [1]:
        shape = [1]
    if type(shape) is list and len(spec.shape) == 1 and shape[1:] == [1]:
        shape = shape[:1]  # Triton has no scalars, so its clients send lengths as [batch, 1].
    if type(shape) is list and len(shape) == len(spec.shape):
        for size, wanted in zip(shape, spec.shape, strict=True):
            if type(size) is not int or size < 0 or (isinstance(wanted, int) and size != wanted):
                break
            if isinstance(wanted, int):
                continue
            if size == 0:
                raise InputError(f"input {spec.name} is empty: its shape is {shape}")
            if sizes.setdefault(wanted, size) != size:
                raise InputError(
                    f"input {spec.name} has shape {shape}, but {wanted} is {sizes[wanted]} "
                    "in the inputs before it"
                )
        else:
            return tuple(shape)
    raise InputError(
        f"input {spec.name} has shape {show(shape)}, and the model takes {spec.shape_text}"
    )


def flat_values(tensor: Input, data: Any) -> list[Any]:
    """Checks the count and the types of an input's flat or nested list, and returns it flat."""
    spec, datatype, dtype, shape, _ = tensor
    name = spec.name
    if type(data) is not list:
        raise InputError(f'the "data" of input {name} must be a list, not {show(data)}')
    if data and type(data[0]) is list:
        for size in shape[1:] or [1]:
            if not all(type(row) is list and len(row) == size for row in data):
                raise InputError(f"the data of input {name} is not nested as {list(shape)}")
            data = list(chain.from_iterable(data))
    if len(data) != math.prod(shape):
        raise InputError(
            f"input {name} has {len(data)} values, but shape {list(shape)} takes {math.prod(shape)}"
        )
    allowed = _JSON_TYPES[dtype.kind]
    if not allowed.issuperset(map(type, data)):
        wrong = next(value for value in data if type(value) not in allowed)
        raise InputError(f"input {name} holds {show(wrong)}, which is not {datatype}")
    return cast(list[Any], data)


def array_from_json(tensor: Input, data: Any) -> Array:
    """Converts a flat or nested list. `np.array` could turn one long string into gigabytes."""
    spec, datatype, dtype, shape, _ = tensor
    typecode = "B" if dtype.kind == "b" else dtype.char
    try:
        return np.ndarray(shape, dtype, array.array(typecode, flat_values(tensor, data)))
    except OverflowError:
        raise InputError(f"input {spec.name} holds a number too large for {datatype}") from None


def in_models_dtype(spec: TensorSpec, values: Array) -> Array:
    """Casts an input that was sent in another datatype. An integer must keep its value."""
    if values.dtype == spec.dtype:
        return values
    if values.dtype.kind != "f":
        limits = np.iinfo(spec.dtype)
        for value in int(values.min()), int(values.max()):
            if not limits.min <= value <= limits.max:
                datatype = DATATYPES[spec.dtype]
                raise InputError(f"input {spec.name} holds {value}, too large for {datatype}")
    with np.errstate(over="ignore"):  # A real step that becomes infinite is refused later.
        return values.astype(spec.dtype)
