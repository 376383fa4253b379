"""`python -m rnnx.benchmarks.streams`."""

import json
import tempfile
from pathlib import Path
from typing import Any

import click
import torch

from rnnx.benchmarks.output import check_writable, showing_progress, write
from rnnx.benchmarks.streams import subjects
from rnnx.benchmarks.streams.soak import soak
from rnnx.benchmarks.streams.speed import time_streams
from rnnx.runtime.terminal.table import format_table

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--silero", type=_FILE, help="silero_vad.onnx.  [default: the installed package's]")
@click.option("--out", type=Path, default="build/bench", help="The folder for streams.json.")
@click.option("--seconds", type=click.FloatRange(0), default=5, help="For each model and count.")
@click.option("--streams", type=click.IntRange(2), default=256, help="In one batch.")
@click.option("--pushes", type=click.IntRange(1), default=1_000_000, help="In each soak run.")
@showing_progress()
def main(silero: Path | None, out: Path, seconds: float, streams: int, pushes: int) -> None:
    """Time streams on one thread beside plain ONNX Runtime, then check them over many pushes."""
    check_writable(out / "streams.json")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    wide, narrow = subjects.Lstm(64, 128).eval(), subjects.Lstm(1, 24).eval()
    speeds: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        chosen = [subjects.lstm(folder, wide, 1), subjects.lstm(folder, narrow, 64)]
        if silero := silero or subjects.silero_file():
            chosen.append(subjects.silero(folder, silero))
        else:
            click.echo("silero-vad is left out; run `pip install --no-deps silero-vad`", err=True)
        for subject in chosen:
            for count in (1, streams):
                engine, timings = time_streams(subject, count, seconds)
                cell = {"model": subject.name, "engine": engine, "streams": count}
                speeds.append(cell | {"methods": [timing._asdict() for timing in timings]})
        click.echo(_speed_table(speeds))
        soaks = {name: soak(chosen[1].bundle, narrow, name, pushes) for name in ("cpu", "ort")}
    rows = [["engine", "pushes", "streams opened", "wrong", "MiB after a tenth", "MiB at the end"]]
    rows += [[name, *(f"{round(n, 1):,}" for n in found)] for name, found in soaks.items()]
    click.echo(f"\n{format_table(rows)}")
    results = {"speed": speeds, "soak": {name: found._asdict() for name, found in soaks.items()}}
    write(out / "streams.json", json.dumps(results, indent=1).encode())
    if any(found.wrong for found in soaks.values()):
        raise click.ClickException("some streams gave wrong answers")


def _speed_table(speeds: list[dict[str, Any]]) -> str:
    rows = [["model", "engine", "streams", "method", "µs a push", "speed-up", "over hand batching"]]
    for cell in speeds:
        labels = [cell["model"], cell["engine"], str(cell["streams"])]
        for timing in cell["methods"]:
            ratios = (timing[key] for key in ("speedup", "of_hand_batching"))
            figures = (f"{ratio:.2f}x" if ratio else "" for ratio in ratios)
            rows.append([*labels, timing["method"], f"{timing['microseconds']:.2f}", *figures])
            labels = [""] * 3
    return format_table(rows)


if __name__ == "__main__":
    main()
