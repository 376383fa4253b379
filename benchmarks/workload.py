"""The rows that a benchmark runs."""

import math
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from rnnx.runtime.bundle.manifest import Manifest, TensorSpec
from rnnx.runtime.bundle.reader import TOKENIZER, Bundle
from rnnx.runtime.datasets.reader import Source
from rnnx.runtime.errors import InputError
from rnnx.runtime.inputs.ragged import Array
from rnnx.runtime.inputs.rows import from_rows
from rnnx.runtime.text.predictor import Predictor, Text

ROWS_PER_TURN = 256

_MAX_TEXTS = 100_000
_RANDOM_ROWS, _MOST_VALUES = 2048, 1 << 24
_TURN_SECONDS, _FEWEST_TURN_ROWS = 0.1, 8
# A log-normal fit to the token counts of the SemEval-2010 Task 8 test sentences.
_LOG_MEAN, _LOG_DEVIATION = 3.1, 0.35


@dataclass(frozen=True)
class Workload:
    name: str
    rows: list[Array]
    turn_rows: int = ROWS_PER_TURN  # A heavy model gets fewer.
    texts: list[Text] | None = None  # The texts that the rows came from, if any.

    @property
    def mean_length(self) -> float:
        return float(np.mean([len(row) for row in self.rows]))

    def paced(self, row_seconds: float) -> "Workload":
        """Returns the workload with fewer rows in a turn, if a row takes so long to run."""
        rows = max(_FEWEST_TURN_ROWS, int(_TURN_SECONDS / row_seconds))
        return replace(self, turn_rows=min(self.turn_rows, rows))

    def batch(self, index: int, size: int) -> list[Array]:
        """Returns the batch at `index`, going through the rows in order and starting again."""
        return [self.rows[i % len(self.rows)] for i in range(index * size, (index + 1) * size)]

    def turn(self, turn: int, size: int) -> list[list[Array]]:
        """Returns the batches that every candidate runs in one turn of timing: at least one."""
        count = max(1, self.turn_rows // size)
        return [self.batch(index, size) for index in range(turn * count, (turn + 1) * count)]


def from_file(bundle: Bundle, path: Path) -> Workload:
    if TOKENIZER not in bundle.files:
        raise InputError("this bundle has no tokenizer, so it takes no text; leave --data out")
    lines = list(islice(Source(path).examples(), _MAX_TEXTS))
    if not lines:
        raise InputError(f"{path} holds no text; give a text a line")
    try:
        ids = Predictor(bundle).encode(texts := [line.value for line in lines]).rows
        rows = from_rows(bundle.manifest, ids).rows()
    except InputError as error:
        if error.row is None:
            raise
        raise InputError(f"{path}, line {lines[error.row].line}: {error.cause}") from error
    return Workload(f"{len(rows)} texts of {path.name}", rows, texts=texts)


def random_rows(manifest: Manifest, lengths: tuple[int, int] | None = None) -> Workload:
    """`lengths` has the fewest and the most steps of a row. By default, rows are like sentences."""
    spec, limits, rng = manifest.sequence, manifest.limits, np.random.default_rng(0)
    if lengths is None:
        steps = rng.lognormal(_LOG_MEAN, _LOG_DEVIATION, _RANDOM_ROWS).round().astype(int)
        # A model that shortens its input, as a convolution does, gets longer rows.
        steps = (steps + limits.min_length - 1).clip(limits.min_length, limits.max_length)
        kind = "as long as sentences" if manifest.axes else "of one step each"
    elif limits.min_length <= lengths[0] <= lengths[1] <= limits.max_length:
        steps = rng.integers(*lengths, _RANDOM_ROWS, endpoint=True)
        kind = f"of {' to '.join(map(str, sorted(set(lengths))))} steps"
    else:
        raise InputError(
            f"this bundle takes rows of {limits.min_length} to {limits.max_length} steps; "
            "give a --length within that, the shorter first"
        )
    count = max(_FEWEST_TURN_ROWS, int(_MOST_VALUES / steps.mean() / math.prod(spec.item_shape)))
    rows = [_random_row(spec, length, rng) for length in steps[:count]]
    return Workload(f"{len(rows)} seeded random rows, {kind}", rows)


def _random_row(spec: TensorSpec, length: int, rng: np.random.Generator) -> Array:
    shape = length, *spec.item_shape
    if spec.dtype == "float32":
        return rng.standard_normal(shape, np.float32)
    ids = rng.integers((spec.vocabulary or 2) - spec.ends_rows, size=shape, dtype=np.int32)
    # If the padding id ends a row, the ids from it on are shifted up so that it never occurs.
    return np.asarray(ids + (spec.ends_rows & (ids >= spec.fill)), spec.dtype)
