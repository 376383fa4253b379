"""Checks a model's streams by pushing the bundle's reference inputs in pieces."""

from typing import Any

import numpy as np

from rnnx.runtime.bundle.reader import Bundle
from rnnx.runtime.bundle.reference import compare, stored_probes
from rnnx.runtime.errors import EngineError
from rnnx.runtime.inputs.ragged import Array, Batch, Ragged
from rnnx.runtime.streams.stream import Streams


def check_pushes(bundle: Bundle, engine: str, streams: Streams) -> None:
    """Raises unless the pieces of each stored probe give its reference outputs."""
    manifest = bundle.manifest
    for probe, batch, expected in stored_probes(bundle):
        steps = batch.tensors[streams.manifest.sequence.name]
        lengths = steps.lengths if isinstance(steps, Ragged) else np.ones(len(steps), np.int64)
        rows = push_in_pieces(streams, batch)
        for spec in manifest.outputs:
            values, atol, rtol = expected[spec.name]
            per_step = spec.role == "step"
            wanted = Ragged.of(values, spec.steps_for(lengths)) if per_step else values
            for row, outputs in enumerate(rows):
                # The steps after a row's last whole frame were not pushed.
                whole = lengths[row] % streams.chunks.frame == 0
                if outputs and (whole or per_step):
                    got = outputs[spec.name]
                    same = wanted[row] if whole else wanted[row][: len(got)]
                    error, passed = compare(np.asarray(got), np.asarray(same), atol, rtol)
                    if not passed:
                        raise EngineError(
                            f"engine {engine} fails the bundle's reference check as a stream: "
                            f"{spec.name} is off by {error:.1e} on the probe '{probe}'; "
                            "use another engine"
                        )


def push_in_pieces(streams: Streams, batch: Batch) -> list[dict[str, Array]]:
    """Pushes each row of a model's batch to a new stream, and returns each row's joined outputs.

    A row goes as the shortest chunk and then its other whole frames. The model's own states start
    from the batch's values. A row that is shorter than any chunk has no outputs.
    """
    manifest, tensors = streams.manifest, batch.tensors
    frame, least = streams.chunks.frame, manifest.limits.min_length
    steps = tensors[manifest.sequence.name]
    lengths = steps.lengths if isinstance(steps, Ragged) else np.ones(len(steps), np.int64)
    ends = np.where(lengths >= least, lengths - lengths % frame, 0)
    cuts = np.where(ends >= 2 * least, least, ends)
    blank = streams.open().state
    opened = [
        streams.open(blank | {name: tensors[name][row] for name in blank if name in tensors})
        for row in range(len(ends))
    ]
    results: list[dict[str, Array]] = [{} for _ in opened]
    for starts, stops in ((np.zeros_like(cuts), cuts), (cuts, ends)):
        if not (rows := np.flatnonzero(stops > starts).tolist()):
            continue
        chunks: dict[str, Any] = {}
        for spec in manifest.data_inputs:
            tensor, per_step = tensors[spec.name], spec.role == "step"
            chunks[spec.name] = [
                tensor[row][starts[row] : stops[row]] if per_step else tensor[row] for row in rows
            ]
        pushed = streams.push([opened[row] for row in rows], chunks, {})
        for row, outputs in zip(rows, pushed, strict=True):
            for spec in manifest.outputs:
                if spec.role == "step" and results[row]:
                    both = results[row][spec.name], outputs[spec.name]
                    outputs[spec.name] = np.concatenate(both)
            results[row] = outputs
    return results
