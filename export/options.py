"""The options of an export, checked once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from rnnx.runtime.bundle.manifest import PRECISIONS, Limits
from rnnx.runtime.errors import InputError

# The longest row holds over ten minutes of audio at 48 kHz.
_MOST_ROWS, _MOST_STEPS = 1 << 14, 1 << 25


@dataclass(frozen=True)
class ExportOptions:
    precision: str
    axes: Mapping[str, str]
    limits: Limits
    length_stated: bool  # Whether the user gave `max_length`, which may then not be lowered.
    pad_to: int | None
    pad_id: int | None
    method: str  # The module's method that is exported.
    state: Mapping[str, str]  # Each state input that the user named, and the output that feeds it.

    @classmethod
    def checked(
        cls,
        precision: str,
        axes: Mapping[str, str] | None,
        max_batch: int,
        max_length: int | None,
        pad_to: int | None,
        pad_id: int | None,
        method: str | None = None,
        state: Mapping[str, str] | None = None,
    ) -> Self:
        if precision not in PRECISIONS:
            raise InputError(
                f"there is no precision {precision!r}; choose one of {', '.join(PRECISIONS)}"
            )
        if not isinstance(axes, Mapping | None):
            raise InputError('axes must be a dict, as in {"x": "batch,time"}')
        if not isinstance(method, str | None):
            raise InputError('method must be the name of a method, as in "decode"')
        if not isinstance(state, Mapping | None) or not all(
            isinstance(name, str) for pair in (state or {}).items() for name in pair
        ):
            raise InputError('state must map inputs to outputs by name, as in {"h": "next_h"}')
        if pad_to is None:
            wanted = 4096 if max_length is None else max_length
            length = whole_number("max_length", wanted, 1, _MOST_STEPS)
        elif max_length in (None, pad_to):
            length = pad_to = whole_number("pad_to", pad_to, 1, _MOST_STEPS)
        else:
            raise InputError("pad_to is also the longest row; leave max_length out")
        limits = Limits(whole_number("max_batch", max_batch, 1, _MOST_ROWS), length)
        pad_id = pad_id and whole_number("pad_id", pad_id, 0, 1 << 31)
        stated, method = max_length is not None, method or "forward"
        return cls(precision, axes or {}, limits, stated, pad_to, pad_id, method, state or {})


def whole_number(name: str, value: int, least: int, most: int) -> int:
    if not hasattr(value, "__index__") or not least <= value <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return int(value)
