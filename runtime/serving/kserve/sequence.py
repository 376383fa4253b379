"""Reads the parameters of Triton's sequence extension, which make a request part of a stream."""

from typing import Any, NamedTuple

from rnnx.runtime.errors import InputError
from rnnx.runtime.serving.kserve.request import optional_field, show

_LONGEST_ID = 128


class Place(NamedTuple):
    """A request's place in its sequence. The number 7 and the string "7" are different ids."""

    id: int | str
    start: bool
    end: bool


def take_place(fields: dict[str, Any]) -> Place | None:
    """Removes the sequence parameters from a request's JSON. Returns None for a plain request."""
    parameters = optional_field(fields, "parameters", dict)
    if not parameters:
        return None
    start, end = (
        optional_field(parameters, f"sequence_{k}", bool, False) for k in ("start", "end")
    )
    name = parameters.pop("sequence_id", None)
    parameters.pop("sequence_start", None)
    parameters.pop("sequence_end", None)
    is_number = type(name) is int and name >= 0
    if not (name is None or is_number or (type(name) is str and len(name) <= _LONGEST_ID)):
        raise InputError(
            f"sequence_id must be a whole number from 1 to 2**64 - 1, or a string of up to "
            f"{_LONGEST_ID} characters, not {show(name)}"
        )
    if name:
        return Place(name, start, end)
    if start or end:
        raise InputError('sequence_start and sequence_end need a sequence_id other than 0 and ""')
    return None
