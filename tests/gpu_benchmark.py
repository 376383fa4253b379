"""One step of gpu_check.py: times an AttBiLSTM on each GPU engine, and judges it by the targets."""

import logging
import tempfile
from pathlib import Path

import click
import torch

import rnnx
from rnnx.benchmarks import benchmark
from rnnx.benchmarks.text_report import format_report
from rnnx.export import export_model
from rnnx.models import AttBiLSTM, load_model

from gpu_check import VERDICT

# For each engine: a word of its peer's name, and the ratio wanted at each batch size.
TARGETS = {"trt": ("plain", {256: 1.5}), "cuda": ("cuDNN", {1: 3, 32: 2, 256: 2, 2048: 2})}


def against_the_targets(report):
    for result in report["results"]:
        word, targets = TARGETS.get(result["name"], ("", {}))
        if target := targets.get(result["batch"]):
            line = f"{VERDICT}{result['name']} at batch {result['batch']}: "
            ratios = [(peer, ratio) for peer, ratio in result["speedup"].items() if word in peer]
            for peer, ratio in ratios:
                verdict = "met" if ratio >= target else "missed"
                yield f"{line}{ratio:.2f}x {peer}; {target}x is {verdict}"
            if not ratios:
                yield f"{line}{result['p50_ms']:.3f} ms, but its peer is absent"


def module_of(units):
    """Returns the trained AttBiLSTM, or a seeded one of another size with its tokenizer."""
    module = trained = load_model("attbilstm")
    if units != trained.BiLSTM.hidden_size:
        torch.manual_seed(0)
        module = AttBiLSTM(19, 100, units, 1, 0.5, vocab_size=trained.embedding.num_embeddings)
        module.tokenizer = trained.tokenizer
    return module


@click.command(help=__doc__)
@click.argument("units", type=int)
@click.argument("precision")
@click.option("--data", type=Path)
@click.option("--batch", "batch_sizes", type=int, multiple=True)
@click.option("--seconds", type=float)
def main(units, precision, **options):
    try:
        with tempfile.TemporaryDirectory() as folder:
            bundle = export_model(module_of(units), folder, precision=precision, max_length=512)
            report = benchmark(bundle, "all", device=0, **options)
    except rnnx.Error as error:
        raise click.ClickException(str(error)) from error
    click.echo("\n".join([format_report(report), "", *against_the_targets(report)]))
    if broken := report["broken_engines"]:
        raise click.ClickException(f"{', '.join(broken)} did not load")


if __name__ == "__main__":
    # The log has each batch size's times as they come, in case a later size hangs.
    logging.getLogger("rnnx").setLevel(logging.DEBUG)
    logging.getLogger("rnnx").addHandler(logging.StreamHandler())
    main()
