"""A fast path for the most common request, one unpadded row of token ids.

At the size of a sentence, NumPy's calls cost more than their work. Checking the ids without them
saves about a fifth of the HTTP thread's CPU time.
"""

import struct
from typing import Any

import numpy as np

from rnnx.runtime.bundle.manifest import Manifest
from rnnx.runtime.inputs.ragged import Batch, Ragged, single_row_offsets
from rnnx.runtime.serving.kserve.request import Layout

_MAX_LENGTH = 256
_UNSIGNED = {"int32": "I", "int64": "Q"}  # As unsigned, a negative id fails the range check too.
_INT = {int}


class IdRowReader:
    """Reads the requests of one layout. It returns None when the full checks must decide."""

    def __init__(self, manifest: Manifest, layout: Layout) -> None:
        ids, *lengths = layout.inputs
        spec, length = ids.spec, max(ids.shape)
        self._name, self._dtype, self._vocabulary = spec.name, ids.dtype, spec.vocabulary
        self._struct = struct.Struct(f"={length}{_UNSIGNED[spec.dtype]}")
        self._offsets = single_row_offsets(length)
        self._pad = spec.pad_value if spec.ends_rows or not manifest.padding.ignored else None
        # What follows the ids in a request with no padding.
        self._lengths: object = [[length] for _ in lengths]
        if ids.start is not None:
            self._lengths = b"".join(each.dtype.type(length).tobytes() for each in lengths)

    def from_bytes(self, body: bytes, start: int) -> Batch | None:
        end = start + self._struct.size
        if body[end:] != self._lengths:
            return None
        return self._batch(self._struct.unpack_from(body, start), body[start:end])

    def from_lists(self, lists: list[Any]) -> Batch | None:
        ids, *lengths = lists
        if lengths != self._lengths or type(ids) is not list:
            return None
        if not _INT.issuperset(map(type, ids + lengths[0] if lengths else ids)):
            return None
        try:
            return self._batch(ids, self._struct.pack(*ids))
        except struct.error:
            return None

    def _batch(self, ids: Any, packed: bytes) -> Batch | None:
        if max(ids) >= self._vocabulary or (self._pad is not None and self._pad in ids):
            return None
        return Batch({self._name: Ragged(np.frombuffer(packed, self._dtype), self._offsets)})


def id_row_reader(manifest: Manifest, layout: Layout) -> IdRowReader | None:
    """Returns a reader for one row of ids and perhaps its length, all binary or all JSON."""
    spec, limits, (ids, *others) = manifest.sequence, manifest.limits, layout.inputs
    applies = (
        ids.spec is spec
        and spec.role == "step"
        and spec.vocabulary
        and not spec.item_shape
        and [each.spec.role for each in others] in ([], ["lengths"])
        and all(
            each.spec.dtype in _UNSIGNED and each.dtype == each.spec.dtype for each in layout.inputs
        )
        and len({each.start is None for each in layout.inputs}) == 1
        and ids.shape[spec.batch_axis] == 1
        and limits.min_length <= max(ids.shape) <= min(limits.max_length, _MAX_LENGTH)
    )
    return IdRowReader(manifest, layout) if applies else None
