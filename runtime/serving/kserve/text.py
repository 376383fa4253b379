"""Texts in a request: their limits, their form as a BYTES tensor, and their division in groups."""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from rnnx.runtime.bundle.manifest import Manifest
from rnnx.runtime.errors import InputError
from rnnx.runtime.inputs.ragged import Array, Batch, Outputs, Ragged, step_mask
from rnnx.runtime.serving.http.replies import HttpError
from rnnx.runtime.serving.kserve.request import Input, flat_values, output_bytes

MAX_TEXT_BYTES, _MAX_TEXTS = 1 << 20, 1024
_PREFIX_BYTES = 4  # In binary, each text follows its length, as a little-endian integer.
# A group of texts may take about this much memory while it is tokenized or decoded. A character
# costs the tokenizer up to `_CHARACTER_BYTES`, and a score grows `_SCORE_GROWTH` times in Python.
_GROUP_BYTES, _CHARACTER_BYTES, _SCORE_GROWTH = 16 << 20, 512, 24

Group = tuple[int, list[Any]]  # Consecutive texts, after the row of the first of them.


def check_count(count: int) -> None:
    if count > _MAX_TEXTS:
        raise HttpError(413, f"there are {count} texts; send at most {_MAX_TEXTS} at once")


def read_texts(tensor: Input, lists: list[Any], binary: bytes) -> list[str]:
    """Returns the texts of a BYTES input, from its JSON data in `lists` or from `binary`."""
    count, name = tensor.shape[0], tensor.spec.name
    check_count(count)
    if lists:
        return flat_values(tensor, lists[0])
    texts, start = [], 0
    for row in range(count):
        first = start + _PREFIX_BYTES
        start = first + int.from_bytes(binary[start:first], "little")
        if start > len(binary):
            break
        try:
            texts.append(binary[first:start].decode())
        except UnicodeDecodeError:
            raise InputError("the text is not valid UTF-8", row) from None
    if start != len(binary):
        raise InputError(
            f"the {len(binary)} bytes of input {name} are not {count} texts, "
            f"each after its length in {_PREFIX_BYTES} little-endian bytes"
        )
    return texts


def in_groups(manifest: Manifest, texts: list[Any]) -> list[Group]:
    """Divides texts, which may be lists of words or invalid, in groups. No text is divided."""
    if len(texts) < 2:
        return [(0, texts)]
    groups: list[Group] = []
    room = 0
    for row, text in enumerate(texts):
        words = text if type(text) is list else [text]
        length = sum(len(word) + 1 for word in words if type(word) is str)
        cost = _CHARACTER_BYTES * length + _SCORE_GROWTH * output_bytes(manifest, 1, length)
        if cost > room or not groups:
            groups.append((row, []))
            room = _GROUP_BYTES
        groups[-1][1].append(text)
        room -= cost
    return groups


@contextlib.contextmanager
def rows_from(first: int) -> Iterator[None]:
    """Renumbers the row of an error in a group that starts at row `first` of its request."""
    try:
        yield
    except InputError as error:
        if error.row is None:
            raise
        raise InputError(error.cause, first + error.row) from None


def batch_size(manifest: Manifest, batch: Batch) -> tuple[int, int]:
    """Returns the tokens in a batch of texts, and about the bytes of its unpadded outputs."""
    rows, tokens = batch.rows, len(cast(Ragged, batch.tensors[manifest.sequence.name]).values)
    return tokens, output_bytes(manifest, rows, tokens // max(1, rows) + 1)


def pad_outputs(manifest: Manifest, outputs: Outputs) -> dict[str, Array]:
    """Returns the outputs in the graph's shapes, with each per-step one padded to its longest."""
    padded = {}
    for spec in manifest.outputs:
        if isinstance(out := outputs[spec.name], Ragged):
            out = out.scatter(step_mask(out.lengths, out.lengths.max()), spec.fill)
        padded[spec.name] = np.ascontiguousarray(spec.graph_order(out))
    return padded
