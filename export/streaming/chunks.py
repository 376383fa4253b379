"""Runs a batch through a graph in chunks, as streams would, and joins what comes out."""

from collections.abc import Callable, Iterator

import numpy as np

from rnnx.export.parity.probes import Feed, Probe
from rnnx.runtime.bundle.manifest import KERNEL_LENGTHS, Manifest
from rnnx.runtime.errors import EngineError
from rnnx.runtime.inputs.ragged import Array, step_mask

Run = Callable[[Feed], Feed]

_MOST_CHUNKS = 12


def in_chunks(run: Run, manifest: Manifest, feed: Feed, lengths: bool = False) -> Feed:
    """Returns the outputs for a batch with no padding, of which each row is split in its own way.

    `manifest` is that of the streams' graph. Chunks of different lengths share a run if it ignores
    padding, or if with `lengths` the graph takes `KERNEL_LENGTHS`. Absent states start as zeros.
    """
    assert manifest.stream is not None
    states, sequence = manifest.stream.states, manifest.sequence
    rows, steps = sequence.rows_first(feed[sequence.name]).shape[:2]
    values = {
        s.name: s.rows_first(feed[s.name]).copy()
        if s.name in feed
        else np.zeros((rows, *s.item_shape), s.dtype)
        for s in manifest.data_inputs
    }
    pieces: dict[str, list[list[Array]]] = {
        s.name: [[] for _ in range(rows)] for s in manifest.outputs
    }
    cuts = _cuts(rows, steps, manifest.stream.frame, manifest.limits.min_length)
    ragged = lengths or manifest.padding.ignored
    for group, starts, sizes in _runs(cuts, ragged):
        # Even a chunk that runs alone is padded, as an engine may pad it to a compiled length.
        width = int(sizes.max()) + (ragged and int(sizes.max()) < manifest.limits.max_length)
        real = step_mask(sizes, width)
        places = np.minimum(starts[:, None] + np.arange(width), steps - 1)
        chunk = {
            s.name: values[s.name][(group[:, None], places) if s.role == "step" else group]
            for s in manifest.data_inputs
        }
        given = Probe("", manifest.inputs, chunk, {"time": real}).filled().feed
        outputs = run(given | ({KERNEL_LENGTHS: sizes.astype(np.int32)} if lengths else {}))
        for spec in manifest.outputs:
            if outputs[spec.name].shape != spec.shape_for(len(group), width):
                raise EngineError(f"a chunk gives {spec.name} the wrong shape")
            outputs[spec.name] = spec.rows_first(outputs[spec.name])
            for row, size, piece in zip(group, sizes, outputs[spec.name], strict=True):
                piece = piece[: spec.steps_for(size)] if spec.role == "step" else piece
                pieces[spec.name][row].append(piece)
        for state, following in states.items():
            values[state][group] = outputs[following]
    joined = {}
    for spec in manifest.outputs:
        whole = [
            np.concatenate(own) if spec.role == "step" else own[-1] for own in pieces[spec.name]
        ]
        if len({row.shape for row in whole}) > 1:
            raise EngineError(f"the length of {spec.name} depends on how its input is split")
        joined[spec.name] = spec.graph_order(np.stack(whole))
    return joined


def fed_back(run: Run, manifest: Manifest, feed: Feed, calls: int = 4) -> Feed:
    """Returns the last outputs of several calls of a model that has no time axis."""
    assert manifest.stream is not None
    for _ in range(calls):
        outputs = run(feed)
        states = manifest.stream.states.items()
        feed = feed | {name: outputs[output].astype(feed[name].dtype) for name, output in states}
    return outputs


def _cuts(rows: int, steps: int, frame: int, shortest: int) -> list[list[int]]:
    """Returns where each row's chunks start, and its end. The first row has the shortest."""
    least, rng, found = -(-shortest // frame), np.random.default_rng(0), []
    for row in range(rows):
        cuts, frames = [0], steps // frame
        most = max(least, frames * row // rows)
        while len(cuts) < _MOST_CHUNKS:
            if (cut := cuts[-1] + int(rng.integers(least, most + 1))) > frames - least:
                break
            cuts.append(cut)
        if frames - cuts[-1] > 4 * max(least, most):  # A long row is also cut far from its start.
            cuts += [(cuts[-1] + frames) // 2, frames - least]
        found.append([*(cut * frame for cut in cuts), steps])
    return found


def _runs(cuts: list[list[int]], ragged: bool) -> Iterator[tuple[Array, Array, Array]]:
    """Yields the rows of each run of the graph, with the starts and the sizes of their chunks."""
    for turn in range(max(map(len, cuts)) - 1):
        rows = np.array([row for row, own in enumerate(cuts) if turn + 1 < len(own)])
        starts, ends = np.array([cuts[row][turn : turn + 2] for row in rows]).T
        sizes = ends - starts
        for chosen in [sizes > 0] if ragged else [sizes == size for size in np.unique(sizes)]:
            yield rows[chosen], starts[chosen], sizes[chosen]
