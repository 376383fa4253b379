"""`python -m rnnx.benchmarks.host_work BUNDLE`: the time that Python adds around an engine's run.

That is checking a batch and giving its outputs back, for each form in which a caller may pass it.
On a GPU it can exceed the time of the run itself.
"""

import functools
from pathlib import Path
from typing import Any

import click
import numpy as np

from rnnx.benchmarks.output import showing_progress
from rnnx.benchmarks.timing import turns_within, wall_seconds
from rnnx.benchmarks.workload import from_file, random_rows
from rnnx.runtime.bundle.reader import read_bundle
from rnnx.runtime.executor import Executor
from rnnx.runtime.inputs.ragged import Array, Ragged
from rnnx.runtime.loading import load
from rnnx.runtime.terminal.table import format_table

_ROWS = 2048
_TARGET_SECONDS = 60e-6  # For a `Ragged` of that many sentences.


def host_seconds(executor: Executor, rows: list[Array], seconds: float) -> dict[str, float]:
    """Returns the median time of `Model.run` without its engine, for each form of these rows."""
    flat = Ragged.of(np.concatenate(rows), np.array([len(row) for row in rows]))
    forms: dict[str, Any] = {"list of arrays": rows, "Ragged": flat}
    if flat.values.dtype == np.int32:
        forms["Ragged of int64"] = Ragged(flat.values.astype(np.int64), flat.offsets)
    outputs = executor.run(executor.check_rows(flat, {}))

    def around_the_run(form: Any) -> object:
        return executor.check_call(form, {})[1](outputs)

    times: dict[str, list[float]] = {name: [] for name in forms}
    for _ in turns_within(seconds):
        for name, form in forms.items():
            times[name].append(wall_seconds(functools.partial(around_the_run, form)))
    return {name: float(np.median(each)) for name, each in times.items()}


@click.command()
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--data", type=click.Path(path_type=Path), help="Sentences, as for `rnnx bench`.")
@showing_progress()
def main(path: Path, data: Path | None) -> None:
    with load(path, threads=1) as model:
        bundle = read_bundle(path)
        rows = (from_file(bundle, data) if data else random_rows(bundle.manifest)).batch(0, _ROWS)
        times = host_seconds(model.executor, rows, seconds=2)
    click.echo(f"{len(rows):,} rows, {sum(map(len, rows)):,} steps")
    click.echo(format_table([(name, f"{1e6 * time:.0f} µs") for name, time in times.items()]))
    verdict = "met" if times["Ragged"] < _TARGET_SECONDS else "missed"
    click.echo(f"target for a Ragged, under {1e6 * _TARGET_SECONDS:.0f} µs: {verdict}")


if __name__ == "__main__":
    main()
