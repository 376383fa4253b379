"""Walks protobuf's wire format, since the runtime has no `onnx` package.

The bundle reader must have checked the bytes.
"""

from collections.abc import Iterator

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def all_fields(message: memoryview) -> Iterator[tuple[int, memoryview | None, memoryview]]:
    """Yields each field's number, its contents if it is length-delimited, and its whole bytes."""
    position = 0
    while position < len(message):
        start, contents = position, None
        tag, position = _read_varint(message, position)
        if (wire := tag & 7) == _VARINT:
            _, position = _read_varint(message, position)
        elif wire == _DELIMITED:
            size, position = _read_varint(message, position)
            contents, position = message[position : position + size], position + size
        else:
            position += _FIXED_SIZES[wire]
        yield tag >> 3, contents, message[start:position]


def fields(message: memoryview, *path: int) -> Iterator[memoryview]:
    """Yields the contents of the length-delimited fields at this path of field numbers."""
    for number, contents, _ in all_fields(message):
        if number == path[0] and contents is not None:
            yield from fields(contents, *path[1:]) if path[1:] else [contents]


def header(number: int, size: int) -> bytes:
    """Returns what precedes the contents of a length-delimited field, whose number is below 16."""
    encoded = [number << 3 | _DELIMITED]
    while size >= 128:
        encoded.append(size & 127 | 128)
        size >>= 7
    return bytes([*encoded, size])


def _read_varint(message: memoryview, position: int) -> tuple[int, int]:
    """Returns the number at this position, and the position after it."""
    value = shift = 0
    while (byte := message[position]) >= 128:
        value, shift, position = value | (byte & 127) << shift, shift + 7, position + 1
    return value | byte << shift, position + 1
