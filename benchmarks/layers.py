"""`python -m rnnx.benchmarks.layers`: what our kernels gain for a user's own model.

Each model runs on one thread, in turns with plain ONNX Runtime on the fp32 bundle's `model.onnx`.
Our time is that of the whole call, and the peer's inputs are made ready before its clock starts.
"""

import functools
import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median
from unittest import mock

import click
import numpy as np

from rnnx.benchmarks.layer_models import HARD_SHAPES, SHAPES, Shape
from rnnx.benchmarks.output import showing_progress
from rnnx.benchmarks.timing import Call, turns_within, wall_seconds
from rnnx.export import export_model
from rnnx.runtime.bundle.manifest import PRECISIONS
from rnnx.runtime.bundle.reader import GRAPH, read_bundle
from rnnx.runtime.engines import probe
from rnnx.runtime.engines.base import Options
from rnnx.runtime.engines.ort import Graph
from rnnx.runtime.inputs.ragged import Array, step_mask
from rnnx.runtime.loading import load
from rnnx.runtime.model import Model
from rnnx.runtime.terminal.table import format_table

PEER = "peer"
# The peer at its fastest on a ragged batch, even if padding then makes its answers wrong.
PADDED_PEER = "padded peer"
AVX2 = "fp16 AVX2"
_TURN_SECONDS = 0.01
_SHORTEST_JUDGED = 200e-6


@dataclass(frozen=True)
class Cell:
    """The seconds that each candidate's call took in each turn, for one model and batch."""

    shape: Shape
    batch: str
    ragged: bool
    seconds: dict[str, list[float]]

    def speedup(self, name: str, peer: str = PEER) -> float:
        return median(b / a for a, b in zip(self.seconds[name], self.seconds[peer], strict=True))


def measure(shape: Shape, folder: Path, seconds: float, precisions: Sequence[str]) -> list[Cell]:
    """Times a model on its batches. It exports the bundles that `folder` does not hold yet."""
    paths = {precision: _exported(shape, folder, precision) for precision in precisions}
    models = {precision: load(path, "ort", threads=1) for precision, path in paths.items()}
    if "fp16" in paths and "avx512" in _instruction_set():
        with mock.patch.dict(os.environ, RNNX_CPU_ISA="avx2"):
            models[AVX2] = load(paths["fp16"], "ort", threads=1)
    peer, cells = Graph(read_bundle(paths["fp32"]).files[GRAPH], 1), []
    for ragged, sizes in enumerate((shape.even, shape.ragged)):
        for rows, steps in sizes:
            feed = {name: each.numpy() for name, each in shape.arguments(rows, steps).items()}
            calls = (_ragged_calls if ragged else _even_calls)(models, peer, feed)
            cells.append(Cell(shape, f"{rows} x {steps}", bool(ragged), _in_turns(calls, seconds)))
    return cells


def _exported(shape: Shape, folder: Path, precision: str) -> Path:
    path = folder / f"{shape.kind.__name__}-{shape.units}-{precision}.rnnx"
    if not path.exists():
        rows, steps = np.max([*shape.even, *shape.ragged], axis=0).tolist()
        module, example = shape.build(), shape.arguments(3, min(11, steps))
        export_model(
            module, path, example=example, precision=precision, max_batch=rows, max_length=steps
        )
    return path


def _even_calls(
    models: Mapping[str, Model], peer: Graph, feed: dict[str, Array]
) -> dict[str, Call]:
    calls: dict[str, Call] = {PEER: functools.partial(peer.session.run, None, feed)}
    return calls | {n: functools.partial(model.run_padded, **feed) for n, model in models.items()}


def _ragged_calls(
    models: Mapping[str, Model], peer: Graph, feed: dict[str, Array]
) -> dict[str, Call]:
    """Cuts the rows to between a quarter of their length and all of it."""
    x, others = feed["x"], {name: array for name, array in feed.items() if name != "x"}
    lengths = np.linspace(math.ceil(x.shape[1] / 4), x.shape[1], len(x)).astype(int)
    np.random.default_rng(0).shuffle(lengths)
    x[~step_mask(lengths, x.shape[1])] = 0
    order, rows = np.argsort(-lengths), [row[:n] for row, n in zip(x, lengths, strict=True)]
    specs = models["fp32"].executor.manifest.outputs
    ours = models["fp32"].run(rows, **others)

    def split_by(size: int) -> tuple[float, bool, Call]:
        """Returns the peer's time on sorted batches of this size, and whether it is right."""
        parts = [order[first : first + size] for first in range(0, len(order), size)]
        feeds = [
            {"x": x[part, : lengths[part[0]]]} | {n: a.take(part, 1) for n, a in others.items()}
            for part in parts
        ]

        def call() -> list[list[Array]]:
            return [peer.session.run(None, each) for each in feeds]

        right = True
        for part, outputs in zip(parts, call(), strict=True):
            for spec, output in zip(specs, outputs, strict=True):
                own = ours[spec.name] if spec.role == "step" else spec.rows_first(ours[spec.name])
                for row, theirs in zip(part, spec.rows_first(output), strict=True):
                    right &= np.allclose(theirs[: len(own[row])], own[row], 1e-4, 1e-4)
        return wall_seconds(call), right, call

    splits = sorted((split_by(1 << n) for n in range(len(x).bit_length())), key=lambda s: s[0])
    if not (right := [call for _, agrees, call in splits if agrees]):
        raise click.ClickException("our answers differ from the peer's for each row alone")
    calls = {PEER: right[0], PADDED_PEER: splits[0][2]}
    return calls | {n: functools.partial(model.run, rows, **others) for n, model in models.items()}


def _in_turns(calls: Mapping[str, Call], seconds: float) -> dict[str, list[float]]:
    """A short call is repeated in each turn, after a first one that brings its weights back."""
    repeats = int(_TURN_SECONDS / min(wall_seconds(calls[PEER]) for _ in range(2)))
    times: dict[str, list[float]] = {name: [] for name in calls}
    names = list(calls)
    for _ in turns_within(seconds):
        for name in names:
            taken = [wall_seconds(calls[name]) for _ in range(repeats + 1 + bool(repeats))]
            times[name].append(median(taken[bool(repeats) :]))
        names.append(names.pop(0))
    return times


def _instruction_set() -> str:
    return probe("cpu", Options.checked())


def cell_table(cells: Sequence[Cell]) -> str:
    names = [*PRECISIONS, AVX2]
    names = [name for name in names if any(name in cell.seconds for cell in cells)]
    rows = [["model", "rows x steps", "peer ms", *names]]
    for cell in cells:
        figures = [f"{cell.speedup(name):.2f}x" if name in cell.seconds else "" for name in names]
        batch = cell.batch + (", ragged" if cell.ragged else "")
        rows.append([cell.shape.name, batch, f"{1e3 * median(cell.seconds[PEER]):.2f}", *figures])
    return format_table(rows)


def targets(cells: Sequence[Cell], hard: Sequence[Cell], isa: str) -> Iterator[list[str]]:
    """Yields a row for each target: its name, goal, figure and verdict. `isa` is the best here."""
    even, ragged = ([cell for cell in cells if cell.ragged == kind] for kind in (False, True))

    def row(title: str, goal: float, figure: float, caveat: str = "") -> list[str]:
        verdict = "met" if figure >= goal else f"not judged: {caveat}" if caveat else "missed"
        return [title, f"{goal:.2f}x", f"{figure:.2f}x", verdict]

    def mean(among: Sequence[Cell], name: str, peer: str = PEER) -> float:
        return geometric_mean(cell.speedup(name, peer) for cell in among)

    judged = [c for c in (*cells, *hard) if median(c.seconds[PEER]) > _SHORTEST_JUDGED]
    if lowest := [c.speedup(name) for c in judged for name in PRECISIONS if name in c.seconds]:
        yield row("The lowest, of calls over 200 µs", 0.95, min(lowest))
    yield row("fp32, even batches", 1.2, mean(even, "fp32"))
    yield row("fp32, ragged batches", 1.6, mean(ragged, "fp32"))
    padded = mean(ragged, "fp32", PADDED_PEER)
    yield ["The same, if the peer may answer wrongly", "", f"{padded:.2f}x", ""]
    no_vnni = "" if "vnni" in isa else "no VNNI here"
    yield row("fp16 with VNNI, even batches", 2, mean(even, "fp16"), no_vnni)
    if AVX2 in even[0].seconds:  # ONNX Runtime cannot be held to AVX2.
        yield row("fp16 on AVX2, even batches", 1.4, mean(even, AVX2), "the peer has AVX-512")
    elif isa == "avx2":
        yield row("fp16 on AVX2, even batches", 1.4, mean(even, "fp16"))
    yield row("int8 with VNNI, even batches", 3.3, mean(even, "int8"), no_vnni)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--seconds", type=click.FloatRange(0, 3600), default=4, help="For each batch.")
@click.option("--bundles", type=Path, help="Keep the bundles here, and use any that are there.")
@showing_progress()
def main(seconds: float, bundles: Path | None) -> None:
    """Time whole models with our kernels in their graphs, beside plain ONNX Runtime in fp32."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = bundles or Path(scratch)
        cells = [cell for shape in SHAPES for cell in measure(shape, folder, seconds, PRECISIONS)]
        hard = [c for shape in HARD_SHAPES for c in measure(shape, folder, seconds / 2, ["fp32"])]
    isa = _instruction_set()
    click.echo(f"Speed over {probe('ort', Options.checked())} in fp32, on one thread, with {isa}\n")
    click.echo(cell_table(cells + hard) + "\n")
    header = ["target (geometric means)", "goal", "measured", "verdict"]
    click.echo(format_table([header, *targets(cells, hard, isa)]))


if __name__ == "__main__":
    main()
