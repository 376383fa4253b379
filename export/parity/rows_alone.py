"""The reference for a graph that must ignore padding although the model itself does not."""

import numpy as np

from rnnx.export.parity.oracle import Expected, Oracle
from rnnx.export.parity.probes import Probe
from rnnx.runtime.bundle.manifest import Manifest, TensorSpec
from rnnx.runtime.inputs.ragged import Array


def expect_rows_alone(oracle: Oracle, manifest: Manifest, probe: Probe) -> dict[str, Expected]:
    """Returns what the model gives for each row with no padding, as a batch padded with zeros."""
    (lengths,) = probe.lengths.values()
    groups = [np.flatnonzero(lengths == length) for length in np.unique(lengths)]
    results = [oracle.expect(probe.take(rows, trim=True)) for rows in groups]
    expected = {}
    for spec in manifest.outputs:
        parts = [result[spec.name] for result in results]
        whole = np.zeros(spec.shape_for(probe.rows, probe.time), parts[0].values.dtype)
        for rows, part in zip(groups, parts, strict=True):
            values = spec.rows_first(part.values)
            real = tuple(slice(size) for size in values.shape[1:])
            spec.rows_first(whole)[:, *real][rows] = values
        expected[spec.name] = Expected(whole, max(part.noise for part in parts))
    return expected


def without_padding(steps: Array, spec: TensorSpec, probe: Probe) -> Array:
    """Returns a copy of a per-step output with zeros in its padding, if it has the right shape."""
    steps, real = steps.copy(), probe.output_mask(spec)
    if steps.shape == spec.shape_for(probe.rows, probe.time):
        spec.rows_first(steps)[~real] = 0
    return steps
