"""Decides how a model streams: by the states that it passes, by lifted ones, or by both."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from rnnx.export.graph.recording import Obstacle, recorder
from rnnx.export.graph.time_pass import TimePass
from rnnx.export.parity.probes import Draw, full_probe
from rnnx.export.streaming.chunks import Run, in_chunks
from rnnx.export.streaming.lifting import Lifted, lift_states
from rnnx.export.streaming.pairing import Dataflow, fitting_pairs, proposals
from rnnx.runtime.bundle.manifest import Manifest, Padding, Streaming
from rnnx.runtime.bundle.reference import compare
from rnnx.runtime.errors import EngineError

DIFFERS = "its answer in chunks differs from that of the whole run"
_MOST_PAIRINGS = 256


def plan_streams(
    model: ir.Model, manifest: Manifest, draw: Draw, stated: Mapping[str, str]
) -> Lifted:
    """Returns the fp32 graph for chunks, or raises `Obstacle`. The gate has yet to prove it."""
    if manifest.padding.pad_to:
        raise Obstacle(f"pad_to has every row padded to {manifest.padding.pad_to} steps")
    rows = min(4, manifest.limits.max_batch)
    if not manifest.axes:
        dataflow = Dataflow(model, manifest, full_probe("", manifest.inputs, draw, rows, {}).feed)
        dataflow.check(stated)
        return Lifted(model, Streaming(dict(stated) or dataflow.decided()))
    if not fitting_pairs(manifest):
        return lift_states(model, manifest, draw, {})

    whole, axes = runner(model), TimePass(model, manifest, draw, "pairing").axes
    probe = full_probe("", manifest.inputs, draw, rows, {"time": axes.long})

    def composes(run: Run, stream: Streaming) -> bool:
        return gives_whole_answer(whole, run, replace(manifest, stream=stream), probe.feed, 1e-4)

    own = dict(stated) or Dataflow(model, manifest, probe.feed).evident()
    for pairs in itertools.islice([own] if stated else proposals(manifest, own), _MOST_PAIRINGS):
        if composes(whole, stream := Streaming(pairs, frame=axes.frame)):
            return Lifted(model, stream)
    if own:  # The model passes some of its states, as when it forgets a convolution's history.
        lifted = lift_states(model, manifest, draw, own)
        if composes(runner(lifted.model), lifted.stream):
            return lifted
    if stated:
        raise Obstacle(DIFFERS)
    return lift_states(model, manifest, draw, {})


def runner(model: ir.Model) -> Run:
    return recorder(model, [str(value.name) for value in model.graph.outputs])


def gives_whole_answer(
    whole: Run, chunk: Run, manifest: Manifest, feed: dict[str, np.ndarray], share: float
) -> bool:
    """Compares two graphs, to within a share of each output's largest value."""
    by_chunks = replace(manifest.for_streams, padding=Padding(False, None))
    try:
        wanted, got = whole(feed), in_chunks(chunk, by_chunks, feed)
    except (EngineError, Obstacle):
        return False
    for name in (spec.name for spec in manifest.outputs):
        values = wanted[name]
        largest = np.abs(values, dtype=float).max(initial=0, where=np.isfinite(values))
        if values.dtype.kind != "f" and values.shape == got[name].shape:
            if np.mean(values != got[name]) > share:  # A near tie may change a decision.
                return False
        elif not compare(got[name], values, share * float(largest), 0)[1]:
            return False
    return True
