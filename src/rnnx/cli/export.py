import contextlib
import sys
from pathlib import Path
from typing import Any

import click

from rnnx.cli.options import PATH
from rnnx.runtime.errors import InputError


@click.command("export")
@click.option(
    "--model",
    required=True,
    metavar="attbilstm|bigru|rnn|FILE.py:FACTORY|FILE.onnx",
    help="A built-in architecture, a function that gives your module, or an ONNX file.",
)
@click.option(
    "--example",
    metavar="FILE.py:FUNCTION",
    help="Gives your model's arguments. It is called with (batch, time) if it takes them.",
)
@click.option("--method", metavar="NAME", help="The method to export.  [default: forward]")
@click.option(
    "--state",
    multiple=True,
    metavar="INPUT=OUTPUT",
    help="For streams: a state input, and the output that feeds it. May be repeated.",
)
@click.option(
    "--axes",
    multiple=True,
    metavar="INPUT=AXES",
    help="Where the example is ambiguous: x=time,batch or n=lengths. May be repeated.",
)
@click.option("--checkpoint", type=PATH, help="A state dict, safetensors, or a Lasagne file.")
@click.option("--out", type=PATH, help="The bundle's folder.  [default: MODEL.rnnx]")
@click.option("--precision", metavar="fp32|fp16|int8", default="fp32")
@click.option(
    "--samples",
    metavar="FILE|FILE.py:FUNCTION",
    help="Real inputs to check parity on: an .npz, texts, or a function that gives batches.",
)
@click.option("--in-to-out", is_flag=True, help="bigru: append the input to the output.")
@click.option("--max-batch", default=256, help="Rows in one run of the graph; more are split.")
@click.option("--max-length", type=int, help="The longest row.  [default: 4096]")
@click.option("--pad-to", type=int, help="Pad every row to this length, as in training.")
@click.option("--pad-id", type=int, help="The token id that pads a row.  [default: 0]")
@click.option("--tokenizer", type=PATH, help="A Hugging Face tokenizer.json, for `predict`.")
@click.option("--labels", type=PATH, help="The classes' names, one a line, or as JSON.")
def command(
    model: str,
    example: str | None,
    method: str | None,
    state: tuple[str, ...],
    axes: tuple[str, ...],
    checkpoint: Path | None,
    out: Path | None,
    precision: str,
    samples: str | None,
    in_to_out: bool,
    max_batch: int,
    max_length: int | None,
    pad_to: int | None,
    pad_id: int | None,
    tokenizer: Path | None,
    labels: Path | None,
) -> None:
    """Export a model to a bundle, if it matches PyTorch."""
    from rnnx.export import export_model
    from rnnx.export.label_names import read_labels, read_text
    from rnnx.export.parity.report import report
    from rnnx.export.sources.user_code import load_function, load_module
    from rnnx.models import load_model
    from rnnx.runtime.bundle.reader import read_bundle
    from rnnx.runtime.bundle.reference import Comparison, evidence

    stated = _pairs(axes, "--axes as INPUT=AXES, as in x=time,batch")
    states = _pairs(state, "--state as INPUT=OUTPUT, as in hidden=output_1")
    definition = read_text(tokenizer) if tokenizer else None
    names = read_labels(labels) if labels else None
    name = model.rpartition(":")[0]
    from_code, from_onnx = name.lower().endswith(".py"), model.lower().endswith(".onnx")
    if model.lower().endswith(".py"):
        raise InputError(f"name the function that gives the module, as in {model}:make")
    if in_to_out and (from_code or from_onnx):
        raise InputError("--in-to-out is for the built-in bigru; leave it out")
    if checkpoint and from_onnx:
        raise InputError("an ONNX file holds its weights; leave --checkpoint out")
    if method and not (from_code or from_onnx):
        raise InputError("--method is for your own module; leave it out")
    # What the user's code prints is not a result.
    with contextlib.redirect_stdout(sys.stderr):
        module: Any = model
        if from_code:
            module = load_module(model, checkpoint)
        elif not from_onnx:
            module = load_model(model, checkpoint, in_to_out=in_to_out)
            if checkpoint and module.tokenizer is None:  # `rnnx train` did not write it.
                _note_what_a_checkpoint_omits(model, in_to_out, pad_to)
        out = export_model(
            module,
            out or f"{Path(name if from_code else model).stem}.rnnx",
            example=example and load_function(example),
            axes=stated,
            method=method,
            state=states,
            precision=precision,
            samples=load_function(samples) if samples and _is_code(samples) else samples,
            max_batch=max_batch,
            max_length=max_length,
            pad_to=pad_to,
            pad_id=pad_id,
            tokenizer=definition,
            labels=names,
        )
    manifest = read_bundle(out).manifest
    click.echo(report([Comparison(**row) for row in manifest.parity], precision))
    reference = "ONNX Runtime" if from_onnx else "PyTorch in float64"
    click.echo(f"\nparity with {reference}: passed\nchecked on: {evidence(manifest)}")
    if 0 < manifest.longest_proved < manifest.limits.max_length:
        click.echo(
            f"longest row proved: {manifest.longest_proved:,} of {manifest.limits.max_length:,} "
            "steps; a longer one would pass the gate's budget of memory or time"
        )
    click.echo(f"weights: {manifest.weights}\nwrote {out}")


def _pairs(options: tuple[str, ...], form: str) -> dict[str, str]:
    pairs = [each.rpartition("=") for each in options]
    if not all(key and value for key, _, value in pairs):
        raise InputError(f"write {form}")
    return {key: value for key, _, value in pairs}


def _is_code(reference: str) -> bool:
    return any(part.lower().endswith(".py") for part in (reference, reference.rpartition(":")[0]))


def _note_what_a_checkpoint_omits(model: str, in_to_out: bool, pad_to: int | None) -> None:
    if model == "bigru" and not in_to_out:
        click.echo("note: if the model was built with in_to_out, add --in-to-out", err=True)
    if not pad_to:
        click.echo(
            "note: each row will run at its own length. A model that was trained on rows padded "
            "to a fixed length N has learned that padding: export it with --pad-to N",
            err=True,
        )
