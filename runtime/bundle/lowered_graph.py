"""Joins a graph that a bundle stores without weights with those that `model.onnx` holds.

Such a graph refers to each weight by name. Protobuf merges two messages that are written one after
the other, so the runtime only appends the plain graph's initializers. No path is read.
"""

from rnnx.runtime.bundle.protobuf import fields, header

_GRAPH, _INITIALIZER = 7, 5  # Field numbers in onnx.proto.


def with_weights(weightless: bytes | memoryview, plain: bytes | memoryview) -> bytes:
    """Returns the complete graph. The bundle reader must have checked both files."""
    parts: list[bytes | memoryview] = [weightless]
    for tensor in fields(memoryview(plain), _GRAPH, _INITIALIZER):
        inner = header(_INITIALIZER, len(tensor))
        parts += [header(_GRAPH, len(inner) + len(tensor)), inner, tensor]
    return b"".join(parts)
