"""`python -m rnnx.benchmarks`, which `make bench` runs."""

import math
from pathlib import Path
from typing import Any

import click

from rnnx.benchmarks.grid.plan import plan
from rnnx.benchmarks.grid.run import RESULTS, redraw, run_plan
from rnnx.benchmarks.output import showing_progress


@click.command(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("--data", type=Path, default="../shared/data", help="Holds SemEval and UD EWT.")
@click.option("--out", type=Path, default="build/bench", help="Earlier results here are replaced.")
@click.option("--full", is_flag=True, help="The whole grid, which takes hours.")
@click.option("--only", multiple=True, metavar="WORDS", help="As in headline,b1. May be repeated.")
@click.option("--seconds", type=click.FloatRange(0, 3600), default=2, help="For a headline cell.")
@click.option(
    "--minutes",
    type=click.FloatRange(0),
    help="Skip cells that would end later.  [default: 18; no limit with --full]",
)
@click.option("--list", "listing", is_flag=True, help="Name the cells, and run none.")
@click.option("--redraw", "drawing", is_flag=True, help=f"Only draw again from {RESULTS}.")
@showing_progress()
def main(out: Path, full: bool, only: list[str], listing: bool, drawing: bool, **run: Any) -> None:
    """Time the cpu engine beside its peers on a grid of models, and write JSON, tables and plots.

    The default plan has all 36 headline cells (ids, one layer, 100 and 256 units, real lengths,
    one thread), then their models in every precision, int8, two threads against one, and scale.
    Last, each of the 30 models runs once on one thread and once on all cores, with batch sizes and
    lengths in rotation.
    """
    steps = plan(full, only)
    if listing:
        click.echo("\n".join(map(str, steps)))
        return
    if run["minutes"] is None:
        run["minutes"] = math.inf if full else 18
    try:
        failed = {} if drawing else run_plan(steps, out=out, **run)["failed"]
        click.echo(redraw(out))
    except KeyboardInterrupt:
        message = f"interrupted; --redraw draws what {out / RESULTS} has"
        raise click.ClickException(message) from None
    if failed:
        raise click.ClickException(f"{len(failed)} failed: {', '.join(failed)}; see the tables")


if __name__ == "__main__":
    main()
