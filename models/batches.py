"""Examples as token ids, and the batches of an epoch."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

UNLABELLED = -100  # What `cross_entropy` ignores.
_CROPPED = 0.8
_CONTEXT = 5


class Row(NamedTuple):
    ids: list[int]
    target: int | list[int]  # A class, or one for each step.


class Batch(NamedTuple):
    ids: Tensor
    lengths: Tensor | None  # None where all are equal.
    targets: Tensor


def cropped(row: Row, marks: set[int], rng: random.Random) -> Row:
    """Mostly with few words left outside the marked entities: those seldom decide the relation."""
    places = [step for step, token in enumerate(row.ids) if token in marks]
    if len(places) < 4 or isinstance(row.target, list) or rng.random() >= _CROPPED:
        return row
    start = max(0, places[0] - rng.randint(0, _CONTEXT))
    return row._replace(ids=row.ids[start : places[-1] + 1 + rng.randint(0, _CONTEXT)])


def grouped(rows: Sequence[Row], size: int) -> list[list[Row]]:
    """Batches of one length as far as they go: on a CPU those run much faster than packed ones."""
    by_length = defaultdict(list)
    for row in sorted(rows, key=lambda row: len(row.ids)):
        by_length[len(row.ids)].append(row)
    whole = [row for same in by_length.values() for row in same[len(same) % size :]]
    whole += [row for same in by_length.values() for row in same[: len(same) % size]]
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def padded(groups: Sequence[Sequence[Row]], device: torch.device) -> Iterator[Batch]:
    for rows in groups:
        lengths = [len(row.ids) for row in rows]
        time = max(lengths)
        ids = [row.ids + [0] * (time - len(row.ids)) for row in rows]
        targets = [
            target + [UNLABELLED] * (time - len(target)) if isinstance(target, list) else target
            for _, target in rows
        ]
        yield Batch(
            torch.tensor(ids, device=device),
            None if min(lengths) == time else torch.tensor(lengths, device=device),
            torch.tensor(targets, device=device),
        )
