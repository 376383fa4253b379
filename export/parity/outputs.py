"""Brings a probe's outputs into the forms that the gate compares, counts and stores."""

import numpy as np

from rnnx.export.parity.oracle import COARSE_ATOL, Expected, without_nan_in_padding
from rnnx.export.parity.probes import Probe
from rnnx.runtime.bundle.manifest import Manifest, TensorSpec
from rnnx.runtime.bundle.reference import SAMPLES
from rnnx.runtime.inputs.ragged import Array, Outputs, Ragged


def unpadded(manifest: Manifest, probe: Probe, expected: dict[str, Expected]) -> Outputs:
    """Returns a probe's inputs and expected outputs as ragged tensors, as a bundle stores them."""
    tensors: Outputs = {}
    for spec in manifest.data_inputs:
        tensors[spec.name] = values = probe.values[spec.name]
        if spec.role == "step":
            tensors[spec.name] = Ragged.of(values[probe.masks[spec.axis]], probe.lengths[spec.axis])
    for spec in manifest.outputs:
        tensors[spec.name] = values = spec.rows_first(expected[spec.name].values).astype(np.float64)
        if spec.role == "step":
            real = probe.output_mask(spec)[:, : values.shape[1]]
            tensors[spec.name] = Ragged.of(values[:, : real.shape[1]][real], real.sum(axis=1))
    return tensors


def padded_like(wanted: Array, got: Array, spec: TensorSpec, probe: Probe) -> Array:
    """Trims the padding that the module trims, and zeroes NaN in the rest as the oracle does."""
    real = probe.output_mask(spec)
    if got.ndim != wanted.ndim or spec.rows_first(got).shape[0] != len(real):
        return got
    got, time = spec.rows_first(got), spec.rows_first(wanted).shape[1]
    if got.shape[1] == real.shape[1] and not real[:, time:].any():
        got = got[:, :time]
    return spec.graph_order(without_nan_in_padding(got, real))


def changed_predictions(
    manifest: Manifest, spec: TensorSpec, probe: Probe, got: Array, want: Expected
) -> list[bool]:
    """Returns, for each prediction that an output holds, whether it differs from the model's."""
    if spec.dtype != "float32":
        changed = spec.rows_first(got != want.values)
        if spec.role == "step":
            changed = changed[probe.output_mask(spec)[:, : changed.shape[1]]]
        return list(changed.flat)
    # Class scores are the last axis of the first output.
    holds_scores = isinstance(spec.shape[-1], int) and spec.shape[-1] > 1 and spec.role != "state"
    if manifest.built_in:
        holds_scores &= "linear" in manifest.fused_network  # Otherwise it gives hidden states.
    if spec != manifest.outputs[0] or not holds_scores:
        return []
    tie = COARSE_ATOL
    if want.ill_conditioned:
        if probe.title != SAMPLES:
            return []
        tie += 2 * want.atol("fp32")  # The model's own rounding may move both scores this far.
    second, best = np.moveaxis(np.sort(want.values)[..., -2:], -1, 0)
    changed = got.argmax(axis=-1) != want.values.argmax(axis=-1)
    decided = best - second > tie
    if spec.role == "step":
        real = probe.output_mask(spec)[:, : spec.rows_first(got).shape[1]]
        spec.rows_first(decided[..., None])[~real] = False  # Padding holds no predictions.
    return list(changed[decided])
