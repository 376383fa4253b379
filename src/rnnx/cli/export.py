from pathlib import Path

import click

from rnnx.cli.options import PATH
from rnnx.runtime.manifest import PRECISIONS


@click.command("export")
@click.option("--model", required=True, metavar="attbilstm|bigru|rnn", help="The architecture.")
@click.option("--checkpoint", type=PATH, help="A state dict, safetensors, or a Lasagne file.")
@click.option("--out", type=PATH, help="The bundle's folder.  [default: MODEL.rnnx]")
@click.option("--precision", type=click.Choice(PRECISIONS), default="fp32")
@click.option("--in-to-out", is_flag=True, help="bigru: append the input to the output.")
@click.option("--max-batch", default=256, help="Rows in one run of the graph; more are split.")
@click.option("--max-length", type=int, help="The longest row.  [default: 4096]")
@click.option("--pad-to", type=int, help="Pad every row to this length, as in training.")
@click.option("--pad-id", type=int, help="The token id that --pad-to pads with.  [default: 0]")
def command(
    model: str,
    checkpoint: Path | None,
    out: Path | None,
    precision: str,
    in_to_out: bool,
    max_batch: int,
    max_length: int | None,
    pad_to: int | None,
    pad_id: int | None,
) -> None:
    """Export a model to a bundle, if it matches PyTorch."""
    from rnnx.export import export_model
    from rnnx.export.parity import report
    from rnnx.models import load_model
    from rnnx.runtime.bundle import read_bundle
    from rnnx.runtime.reference import Comparison

    module = load_model(model, checkpoint, in_to_out=in_to_out)
    foreign = checkpoint and module.tokenizer is None  # Not one that `rnnx train` wrote.
    if foreign and model == "bigru" and not in_to_out:
        click.echo("note: if the model was built with in_to_out, add --in-to-out", err=True)
    if foreign and not pad_to:
        click.echo(
            "note: each row will run at its own length. A model that was trained on rows padded "
            "to a fixed length N has learned that padding: export it with --pad-to N",
            err=True,
        )
    out = export_model(
        module,
        out or f"{model}.rnnx",
        precision=precision,
        max_batch=max_batch,
        max_length=max_length,
        pad_to=pad_to,
        pad_id=pad_id,
    )
    manifest = read_bundle(out).manifest
    click.echo(report((Comparison(**row) for row in manifest.parity), precision))
    click.echo(
        f"\nparity with PyTorch in float64: passed\nweights: {manifest.weights}\nwrote {out}"
    )
