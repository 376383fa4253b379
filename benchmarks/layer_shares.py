"""The share of a graph's time that goes on its recurrent layers, from ONNX Runtime's profiler."""

import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rnnx.benchmarks.feeds import graph_feed
from rnnx.benchmarks.tuning import Setting
from rnnx.benchmarks.workload import Workload
from rnnx.export.graph.kernels import OPERATOR
from rnnx.runtime.bundle.manifest import KERNEL_LENGTHS
from rnnx.runtime.bundle.reader import GRAPH, KERNEL_GRAPH, Bundle
from rnnx.runtime.engines.ort import import_onnxruntime, session_options
from rnnx.runtime.inputs.ragged import Array

_RECURRENT = {"LSTM", "GRU", "RNN", OPERATOR}
_LOOPS = {"Loop", "Scan"}
# The profiler keeps an event for every node that runs, even at each step of a loop.
_MOST_CALLS, _MOST_STEPS = 16, 1024
_MOST_PASSES, _SECONDS = 5, 0.5


def layer_shares(
    bundle: Bundle, name: str, setting: Setting, workload: Workload, size: int, threads: int
) -> dict[str, Any]:
    """Profiles one of the bundle's graphs, on batches of `size` rows that `setting` splits.

    `loops` is the share of the loops, apart from any recurrent layers inside them.
    """
    manifest, feeds = bundle.manifest, []
    calls = [call for rows in workload.turn(0, size) for call in setting.sub_batches(rows)]
    count = min(_MOST_CALLS, max(1, _MOST_STEPS // calls[0][0].shape[1]))
    for x, lengths in calls[:: -(-len(calls) // count)]:  # They are in the order of their lengths.
        feeds.append(graph_feed(manifest, x, lengths))
        if name == KERNEL_GRAPH and manifest.kernels and manifest.kernels["lengths"]:
            feeds[-1][KERNEL_LENGTHS] = lengths
    passes = _profile(bundle.graph(name), name != GRAPH, threads, feeds)

    def share(kinds: set[str]) -> float:
        """Takes the median of the passes, so that one stall of the machine decides nothing."""
        return statistics.median(
            _covered(node for node in nodes if node["args"]["op_name"] in kinds) / _covered(nodes)
            for nodes in passes
        )

    recurrent = share(_RECURRENT)
    loops = share(_RECURRENT | _LOOPS) - recurrent
    return {"batch": size, "graph": name, "recurrent": recurrent, "loops": loops}


def _profile(
    graph: bytes, kernels: bool, threads: int, feeds: list[dict[str, Array]]
) -> list[list[dict[str, Any]]]:
    """Makes a few passes over the feeds, and returns an event for each node that ran in each."""
    with tempfile.TemporaryDirectory() as folder:
        options = session_options(threads, kernels)
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = import_onnxruntime().InferenceSession(graph, options, ["CPUExecutionProvider"])
        session.run(None, feeds[0])  # This warms up.
        end = time.perf_counter() + _SECONDS
        for _ in range(_MOST_PASSES):
            for feed in feeds:
                session.run(None, feed)
            if time.perf_counter() > end:
                break
        events = json.loads(Path(session.end_profiling()).read_text(errors="replace"), strict=False)
    ends = [run["ts"] + run["dur"] for run in events if run["name"] == "model_run"][:: len(feeds)]
    nodes = [event for event in events if event["cat"] == "Node"]
    return [[n for n in nodes if start <= n["ts"] < end] for start, end in itertools.pairwise(ends)]


def _covered(events: Iterable[dict[str, Any]]) -> int:
    """Returns the microseconds in which any event ran. A loop's event spans those of its body."""
    total = reached = 0
    for start, end in sorted((event["ts"], event["ts"] + event["dur"]) for event in events):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total
