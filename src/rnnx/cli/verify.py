import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from rnnx.cli import options


@click.command("verify")
@click.argument("bundle", type=options.PATH, required=False)
@options.engine("all", "all")
@options.threads
def command(
    bundle: Path | None, engine: str, threads: int | None, device: str | None, plan: Path | None
) -> None:
    """Check a bundle's files, and engines on its reference outputs.

    With no BUNDLE, it checks the built-in AttBiLSTM in fp32 and fp16. The report describes the
    machine too, so that it can go into a bug report as it is.
    """
    from rnnx.runtime.bundle.reader import read_bundle
    from rnnx.runtime.doctor import describe_machine
    from rnnx.runtime.engines import check_available
    from rnnx.runtime.engines.base import Options
    from rnnx.runtime.terminal.table import format_table
    from rnnx.runtime.verification import verify

    chosen, failed = Options.checked(threads, device, plan), set()
    if not bundle:  # Before the seconds that PyTorch and an export take.
        check_available(engine, chosen)
    for path in [bundle] if bundle else _built_in_bundles():
        found = verify(read_bundle(path), engine, chosen)
        click.echo(f"{found}\n")
        failed.update(found.failed)
    click.echo(format_table(list(describe_machine().items())))
    if failed:
        raise click.ClickException(f"the reference check failed on {', '.join(sorted(failed))}")
    name = bundle or "attbilstm"
    click.echo(f"\n{name}: every file matches its hash, and the reference check passed")


def _built_in_bundles() -> Iterator[Path]:
    from rnnx.export import export_model
    from rnnx.models import load_model

    for precision in ("fp32", "fp16"):
        click.echo(f"attbilstm, {precision}\n")
        with tempfile.TemporaryDirectory() as folder:
            # The references are short rows whatever the limit, and a low one exports sooner.
            yield export_model(load_model("attbilstm"), folder, precision=precision, max_length=128)
