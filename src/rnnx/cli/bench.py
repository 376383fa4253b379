import json
import re
import tempfile
from pathlib import Path
from typing import Any

import click

from rnnx.cli import options


def _lengths(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)):
        raise ValueError(f"{text!r} is not a number of steps or a range, as in 200 or 50-400")
    return int(found[1]), int(found[2] or found[1])


@click.command("bench")
@click.argument("bundle", type=options.PATH, required=False)
@options.engine("auto", "all")
@click.option("--threads", default=1, help="For the engines and the peers alike.")
@click.option("--data", type=options.PATH, help="Texts, one a line.  [default: random rows]")
@click.option(
    "--length",
    "lengths",
    type=_lengths,
    metavar="N|N-M",
    help="The steps of the random rows.  [default: like sentences]",
)
@click.option(
    "--batch", "batch_sizes", multiple=True, default=(1, 32, 256), help="May be repeated."
)
@click.option("--seconds", type=click.FloatRange(0, 3600), default=4, help="For each batch size.")
@click.option("--plot", type=options.PATH, help="Also draw the results, in an .svg or .png file.")
@options.as_json
def command(bundle: Path | None, engine: str, plot: Path | None, as_json: bool, **run: Any) -> None:
    """Time an engine beside the stock runtimes on the same hardware.

    On the CPU, it also gives the share of the time that recurrent layers take, and each
    precision's error. With no BUNDLE, it times the built-in AttBiLSTM. With --engine all, it ends
    by naming the fastest engine for each batch size.
    """
    from rnnx.runtime.engines import check_available
    from rnnx.runtime.engines.base import Options

    # Before the seconds that PyTorch and an export take.
    check_available(engine, Options.checked(run["threads"], run["device"], run["plan"]))

    from rnnx.benchmarks import benchmark
    from rnnx.benchmarks.plot import check_plot, plot_report
    from rnnx.benchmarks.text_report import format_report
    from rnnx.export import export_model
    from rnnx.models import load_model

    if plot:
        check_plot(plot)
    with tempfile.TemporaryDirectory() as folder:
        report = benchmark(bundle or export_model(load_model("attbilstm"), folder), engine, **run)
    click.echo(json.dumps(report, indent=1) if as_json else format_report(report))
    if plot:
        plot_report(report, plot)
