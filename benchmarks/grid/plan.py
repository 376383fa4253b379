"""Lists the cells that a run measures, with the most important first."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rnnx.runtime.errors import InputError

MODELS = {"attbilstm": "AttBiLSTM", "bigru": "BiGRU", "rnn": "Rnn"}
BATCHES = (1, 32, 256)
SCALE = ("scale/linear", "scale/long-row", "scale/load", "scale/vocabulary", "scale/cpp")

_UNITS = (100, 256, 512)
_REAL = ("semeval", "ewt")
_LENGTHS = (*_REAL, "equal")


@dataclass(frozen=True)
class Config:
    model: str
    units: int
    layers: int = 1
    input: str = "ids"
    precision: str = "fp32"  # "every" times each precision beside ONNX Runtime alone.

    @property
    def headline(self) -> bool:
        return self.input == "ids" and self.layers == 1 and self.units <= 256

    @property
    def cost(self) -> int:
        """The rough number of multiply-adds for each token."""
        gates = {"attbilstm": 8, "bigru": 6, "rnn": 4}[self.model]
        return gates * self.units**2 * self.layers**2


@dataclass(frozen=True)
class Cell:
    config: Config
    batch: int
    lengths: str
    threads: str = "one"  # "all" uses every core. "two" is compared with one, and has no peers.

    @property
    def group(self) -> str:
        if self.threads == "two":
            return "threads"
        if self.config.precision == "every":
            return "precisions"
        if self.config.precision == "int8":
            return "int8"
        first = self.config.headline and self.lengths in _REAL and self.threads == "one"
        return "headline" if first else "other"

    @property
    def expected_seconds(self) -> float:
        """The cell's expected time on an AVX2 core, including export and the peers' tuning."""
        return 8 + 8e-6 * self.config.cost * max(self.batch, 32) / 256

    def __str__(self) -> str:
        c = self.config
        parts = (self.group, c.model, f"{c.units}x{c.layers}", c.input, self.lengths)
        return "/".join([*parts, f"b{self.batch}", self.threads])


def plan(full: bool = False, only: Sequence[str] = ()) -> list[Cell | str]:
    """Returns cells and names from `SCALE`. Each of `only` selects those with all of its words."""
    grid = itertools.product(MODELS, _UNITS, (1, 2), ("ids", "features"))
    configs = [Config(*c) for c in grid if (c[0], c[2]) != ("bigru", 2)]
    configs.sort(key=lambda config: config.cost)
    every = [Cell(*cell) for cell in itertools.product(configs, BATCHES, _LENGTHS, ("one", "all"))]
    headline = [cell for cell in every if cell.group == "headline"]
    int8 = [replace(c, precision="int8") for c in configs if (c.input, c.layers) == ("ids", 1)]
    all_int8 = [Cell(*cell) for cell in itertools.product(int8, BATCHES, _LENGTHS)]
    every_precision = [replace(c, precision="every") for c in configs if c.headline]
    steps: list[Cell | str] = [
        *headline,
        *(Cell(c, batch, "semeval") for c in every_precision for batch in BATCHES),
        *(all_int8 if full else _some_int8(int8)),
        *(Cell(c, 256, "semeval", "two") for c in configs if c.headline),
        *(Cell(c, 1, "semeval", "two") for c in configs if c.headline and c.units == 256),
        *SCALE,
        *([cell for cell in every if cell.group == "other"] if full else _rotation(configs)),
    ]
    filters = [set(re.split("[,/ ]+", words.strip(",/ "))) for words in only]
    for words, text in zip(filters, only, strict=True):
        if not any(words <= set(str(step).split("/")) for step in steps):
            raise InputError(f"no cell has all of {text!r}; see --list, or add --full")
    return [s for s in steps if not only or any(f <= set(str(s).split("/")) for f in filters)]


def _some_int8(configs: list[Config]) -> Iterator[Cell]:
    """Yields a sample of int8 cells: the corpora alternate, as do heavy models' batch sizes."""
    lengths, batches = itertools.cycle(_REAL), itertools.cycle(BATCHES[::-1])
    for config in configs:
        for batch in BATCHES if config.headline else [next(batches)]:
            yield Cell(config, batch, next(lengths))


def _rotation(configs: list[Config]) -> Iterator[Cell]:
    """Yields each model on one thread and on all cores, rotating the batch sizes and lengths."""
    for turn, (config, threads) in enumerate(itertools.product(configs, ("one", "all"))):
        cell = Cell(config, BATCHES[(turn + 2) % 3], _LENGTHS[(turn + turn // 6) % 3], threads)
        # The heaviest take minutes to tune on real lengths, which can be split in more ways.
        heaviest = (config.units, config.layers, cell.batch) == (512, 2, 256)
        yield replace(cell, lengths="equal") if heaviest or cell.group == "headline" else cell
