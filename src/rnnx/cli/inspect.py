from pathlib import Path
from typing import TYPE_CHECKING

import click

from rnnx.cli import options

if TYPE_CHECKING:
    from rnnx.runtime.bundle.manifest import Manifest, Network, TensorSpec

_LEAKS = "changes the result, so only rows of equal length are batched together"
_OBSTACLES = {
    "fused": ("not for", "cpu and cuda, the fused engines: "),
    "kernels": ("not our kernel", ""),
    "batch": ("batching", "it runs a row at a time: "),
    "stream": ("streams", "no: "),
}


@click.command("inspect")
@options.bundle
def command(bundle: Path) -> None:
    """Show what a bundle takes, gives and holds."""
    from rnnx.runtime.bundle.reader import read_bundle
    from rnnx.runtime.bundle.reference import CLASS, evidence
    from rnnx.runtime.terminal.table import format_table

    manifest = read_bundle(bundle).manifest
    padding = manifest.padding
    rows = [("model", f"{manifest.model}, {manifest.precision}"), ("weights", manifest.weights)]
    if manifest.network is not None:
        rows.append(("network", _stages(manifest.network)))
    if kernels := manifest.kernels:
        rows += [
            ("our kernel", f"{layer}, in {kernels['arithmetic']}") for layer in kernels["layers"]
        ]
    for key, why in manifest.obstacles.items():
        title, opening = _OBSTACLES.get(key, ("not for", f"{key}: "))
        rows.append((title, opening + why))
    if stream := manifest.stream:
        frames = f", in frames of {stream.frame} steps" if stream.frame > 1 else ""
        rows.append(("streams", f"yes{frames}; the state is {', '.join(stream.states) or 'empty'}"))
    rows += [("input", _tensor(spec)) for spec in manifest.inputs]
    rows += [("fixed input", f"{name} = {value}") for name, value in manifest.constants.items()]
    rows += [("output", _tensor(spec)) for spec in manifest.outputs]
    effect = "has no effect" if padding.ignored else _LEAKS
    if not padding.ignored and kernels and kernels["lengths"]:
        effect = "changes the result, but `run` on ort batches any lengths and keeps it out"
    if padding.pad_to:
        effect = f"every row is padded to {padding.pad_to} steps"
    errors = [
        row["error"]
        for row in manifest.parity
        if not row.get("ill_conditioned") and row["output"] != CLASS
    ]
    largest = f", largest error {max(errors):.1e}" if errors else ""
    rows += [
        ("limits", _limits(manifest)),
        *([("padding", effect)] if manifest.axes else []),
        ("labels", ", ".join(manifest.labels or ["none"])),
        ("parity", f"passed {len(manifest.parity)} checks{largest}"),
        ("checked on", evidence(manifest)),
        *(("file", f"{name}, {file['bytes']:,} bytes") for name, file in manifest.files.items()),
        ("made with", ", ".join(f"{tool} {version}" for tool, version in manifest.tools.items())),
    ]
    click.echo(format_table(rows))


def _limits(manifest: "Manifest") -> str:
    limits = manifest.limits
    least = f"{limits.min_length} to " if limits.min_length > 1 else ""
    steps = f"{least}{limits.max_length} steps a row" if manifest.axes else "no time axis"
    if 0 < manifest.longest_proved < limits.max_length:
        steps += f" (proved up to {manifest.longest_proved})"
    rows = "one row" if limits.max_batch == 1 else f"{limits.max_batch} rows"
    return f"{steps}, {rows} a run of the graph"


def _stages(network: "Network") -> str:
    stages = [f"embedding {network['input_size']}"] if "vocabulary" in network else []
    stages += [
        f"{'bi' if layer['directions'] == 2 else ''}{layer['cell']} {layer['hidden']}"
        for layer in network["layers"]
    ]
    stages += [network["head"], *([f"linear {network['linear']}"] if "linear" in network else [])]
    return " > ".join(stages)


def _tensor(spec: "TensorSpec") -> str:
    text = f"{spec.name} {spec.dtype} [{', '.join(map(str, spec.shape))}]"
    if spec.vocabulary:
        text += f", 0 to {spec.vocabulary - 1}"
    if spec.ends_rows:
        text += f"; {spec.pad_value} ends a row"
    if spec.derived and (spec.name, spec.axis) != ("lengths", "time"):
        text += f", the {spec.role} of {spec.axis}"
    if spec.steps:
        text += ", with {} * (({axis} + {}) // {}) + {} steps".format(*spec.steps, axis=spec.axis)
    return text
