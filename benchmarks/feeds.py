"""A workload's rows as a model's inputs. Any input but the first sequence holds a constant.

For a model with no time axis, a row is a sequence of one step.
"""

from typing import Any

import numpy as np

from rnnx.runtime.bundle.manifest import Manifest, TensorSpec
from rnnx.runtime.inputs.ragged import Array, Ragged, step_mask


def model_inputs(manifest: Manifest, rows: list[Array], flat: bool = False) -> dict[str, Any]:
    """Returns the inputs of `Model.run`, by name. With `flat`, each sequence is a `Ragged`."""
    inputs: dict[str, Any] = {}
    for spec in manifest.data_inputs:
        own = spec is manifest.sequence
        if spec.role == "step":
            steps = rows if own else [_constant(spec, (len(row), *spec.item_shape)) for row in rows]
            lengths = np.array([len(row) for row in rows])
            inputs[spec.name] = Ragged.of(np.concatenate(steps), lengths) if flat else steps
        elif own:
            inputs[spec.name] = np.ascontiguousarray(spec.graph_order(np.concatenate(rows)))
        else:
            inputs[spec.name] = _constant(spec, spec.shape_for(len(rows), 1))
    return inputs


def graph_feed(manifest: Manifest, x: Array, lengths: Array) -> dict[str, Array]:
    """Returns the ONNX graph's inputs for the padded, batch-first rows `x`."""
    real, feed = step_mask(lengths, x.shape[1]), {}
    for spec in manifest.inputs:
        if spec is manifest.sequence:
            values = x if spec.role == "step" else x[:, 0]
        elif spec.derived:
            values = spec.derive(real)
        elif spec.role == "step":
            values = _constant(spec, real.shape + spec.item_shape)
            values[~real] = spec.fill
        else:
            values = _constant(spec, (len(x), *spec.item_shape))
        feed[spec.name] = np.ascontiguousarray(spec.graph_order(values))
    return feed


def _constant(spec: TensorSpec, shape: tuple[int, ...]) -> Array:
    value = 1 if spec.vocabulary is None else (spec.fill + 1) % spec.vocabulary
    return np.full(shape, value, spec.dtype)
