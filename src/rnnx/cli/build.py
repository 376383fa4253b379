from pathlib import Path

import click

from rnnx.cli import options


@click.command("build")
@options.bundle
@click.option("--out", type=options.PATH, help="Write one plan, which takes every shape.")
@click.option(
    "--out-dir",
    type=options.PATH,
    help="Write that plan and the faster ones for short rows.  [default: the user's cache]",
)
@click.option(
    "--profile",
    "profiles",
    type=options.profile,
    multiple=True,
    metavar="ROWSxSTEPS",
    help="Build one plan, with this as the largest shape of a profile. May be repeated.",
)
@click.option(
    "--streams",
    is_flag=True,
    help="Build the plans for the model's streams. --out-dir gets them in its folder `streams`.",
)
@options.device
def command(
    bundle: Path,
    out: Path | None,
    out_dir: Path | None,
    profiles: tuple[tuple[int, int], ...],
    streams: bool,
    device: str | None,
) -> None:
    """Compile a bundle into TensorRT plans."""
    from rnnx.runtime.bundle.reader import read_bundle
    from rnnx.runtime.engines.base import Options
    from rnnx.runtime.engines.trt.plan_files import build_plans
    from rnnx.runtime.streams.opening import STREAM_PLANS, streaming_of

    index = Options.checked(device=device).device
    opened = read_bundle(bundle)
    if streams:
        streaming_of(opened.manifest)
        opened, out_dir = opened.for_streams(), out_dir and out_dir / STREAM_PLANS
    for plan in build_plans(opened, out, out_dir, index, profiles or None):
        click.echo(f"wrote {plan.path} ({plan.size:,} bytes)\n  shapes: {plan.shapes}")
        click.echo(f"  {plan.schedule or 'kernel launches a step, and capture: unknown'}")
