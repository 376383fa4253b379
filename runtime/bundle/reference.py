"""The reference inputs and outputs that a bundle carries, and the check of an engine on them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnx.runtime.bundle.manifest import Manifest
from rnnx.runtime.bundle.reader import REFERENCE, Bundle
from rnnx.runtime.errors import BundleError
from rnnx.runtime.inputs.ragged import Array, Batch, Outputs, Ragged
from rnnx.runtime.inputs.rows import batch_from_rows
from rnnx.runtime.terminal.table import format_table

# A comparison has this as its `output` when its error is the share of predictions that changed.
CLASS = "class"
# The names of the probes that hold the user's own data begin with these.
EXAMPLE, SAMPLES = "your example", "your samples"


@dataclass(frozen=True)
class Comparison:
    """How far one engine's output on one probe input is from PyTorch's in float64."""

    probe: str
    engine: str
    output: str
    error: float  # The largest absolute difference; infinite for a wrong shape, NaN or infinity.
    atol: float
    passed: bool
    ill_conditioned: bool = False  # If true, only the shape and finiteness were checked.


def comparison_table(comparisons: Iterable[Comparison]) -> str:
    """Formats a table with a line for each probe and output, with every engine's largest error."""
    lines: dict[tuple[str, str], dict[str, Comparison]] = {}
    engines: dict[str, None] = {}
    for result in comparisons:
        lines.setdefault((result.probe, result.output), {})[result.engine] = result
        engines[result.engine] = None
    rows = [["probe", "output", *(f"{engine} error" for engine in engines), "allowed", "result"]]
    for names, results in lines.items():
        first = next(iter(results.values()))
        verdict = "ill-conditioned: shape and finiteness ok" if first.ill_conditioned else "ok"
        if failed := [engine for engine, result in results.items() if not result.passed]:
            verdict = f"FAILED on {', '.join(failed)}"
        errors = [f"{results[e].error:.1e}" if e in results else "-" for e in engines]
        rows.append([*names, *errors, f"{max(r.atol for r in results.values()):.1e}", verdict])
    return format_table(rows)


def evidence(manifest: Manifest) -> str:
    """Says which inputs a bundle passed the gate on."""
    example = any(row["probe"].startswith(EXAMPLE) for row in manifest.parity)
    probes = f"random probes and {EXAMPLE}" if example else "random probes"
    if manifest.samples:
        return f"{manifest.samples:,} rows of {SAMPLES}, besides {probes}"
    if manifest.precision == "fp32":
        return probes
    return (
        f"only {probes}, so {manifest.precision} may still lose accuracy on real data; "
        "export with samples= or --samples FILE to check it"
    )


def compare(got: Array, expected: Array, atol: float, rtol: float) -> tuple[float, bool]:
    """Returns the largest difference, and whether every value is within its tolerance."""
    if got.shape != expected.shape:
        return np.inf, False
    differs = got != expected  # A masked score is infinite in both.
    got, expected = got[differs].astype(np.float64), expected[differs].astype(np.float64)
    if not (np.isfinite(got).all() and np.isfinite(expected).all()):
        return np.inf, False
    difference = np.abs(got - expected)
    within = difference <= atol + rtol * np.abs(expected)
    return float(difference.max(initial=0)), bool(within.all())


def reference_tensors(index: int, tensors: Outputs) -> dict[str, Array]:
    """Returns one probe's inputs and outputs under the names that `check_references` reads."""
    named = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, Ragged):
            named[f"{index}/{name}/offsets"], tensor = tensor.offsets, tensor.values
        named[f"{index}/{name}"] = np.ascontiguousarray(tensor)
    return named


def check_references(
    bundle: Bundle, engine: str, paths: Sequence[Callable[[Batch], Outputs]]
) -> Iterator[Comparison]:
    """Runs the stored probes on each code path, and yields the worst result for each output."""
    probes = list(stored_probes(bundle))
    # Each path runs all probes in turn, so a result left in a buffer cannot hide a wrong path.
    by_path = [[run(batch) for _, batch, _ in probes] for run in paths]
    for (name, _, expected), results in zip(probes, zip(*by_path, strict=True), strict=True):
        for output, (values, atol, rtol) in expected.items():
            tensors = (each[output] for each in results)
            got = [each.values if isinstance(each, Ragged) else each for each in tensors]
            errors, passed = zip(*(compare(each, values, atol, rtol) for each in got), strict=True)
            yield Comparison(name, engine, output, max(errors), atol, all(passed))


def stored_probes(bundle: Bundle) -> Iterator[tuple[str, Batch, dict[str, Any]]]:
    """Yields each probe's name, its inputs, and each output's values and tolerances."""
    manifest = bundle.manifest
    stored = bundle.tensors(REFERENCE)
    try:
        for index, probe in enumerate(manifest.references):
            inputs: dict[str, Any] = {}
            for spec in manifest.data_inputs:
                values = stored[key := f"{index}/{spec.name}"]
                per_step = spec.role == "step"
                inputs[spec.name] = (
                    Ragged(values, stored[f"{key}/offsets"])
                    if per_step
                    else spec.graph_order(values)
                )
            expected = {
                spec.name: (stored[f"{index}/{spec.name}"], probe["atol"][spec.name], probe["rtol"])
                for spec in manifest.outputs
            }
            yield probe["name"], batch_from_rows(manifest, inputs), expected
    except (KeyError, TypeError, ValueError) as error:
        raise BundleError(
            f"{REFERENCE} does not match the manifest ({error}); export the bundle again"
        ) from error
