"""Measures one cell of the grid."""

import contextlib
from dataclasses import asdict, replace
from typing import Any

from rnnx.benchmarks.flops import token_cost
from rnnx.benchmarks.grid.bundles import Bundles
from rnnx.benchmarks.grid.corpora import as_features
from rnnx.benchmarks.grid.peak import Peak
from rnnx.benchmarks.grid.plan import Cell
from rnnx.benchmarks.peer_set import PeerSet
from rnnx.benchmarks.peers import onnx_runtime
from rnnx.benchmarks.suite import compare
from rnnx.benchmarks.timing import as_candidate, latencies, mean_ms, speedup
from rnnx.benchmarks.tuning import Disagreement, agree, best_setting
from rnnx.benchmarks.workload import ROWS_PER_TURN, Workload
from rnnx.runtime.bundle.manifest import PRECISIONS
from rnnx.runtime.bundle.reader import Bundle, read_bundle
from rnnx.runtime.engines.base import Options
from rnnx.runtime.errors import Unavailable
from rnnx.runtime.inputs.ragged import Array
from rnnx.runtime.loading import open_models

_TURN_MULTIPLY_ADDS = 1e9  # Some tens of milliseconds.
_FEWEST_TURN_ROWS = 8


def measure_cell(
    cell: Cell, bundles: Bundles, ids: list[Array], seconds: float, peak: Peak | None
) -> dict[str, Any]:
    precisions = PRECISIONS if cell.group == "precisions" else [cell.config.precision]
    opened = {p: read_bundle(bundles.seeded(replace(cell.config, precision=p))) for p in precisions}
    bundle, mean_length = opened[precisions[0]], Workload(cell.lengths, ids).mean_length
    turn_rows = int(_TURN_MULTIPLY_ADDS / (mean_length * token_cost(bundle.manifest.fused_network)))
    workload = Workload(
        cell.lengths,
        ids if cell.config.input == "ids" else as_features(ids),
        min(max(turn_rows, _FEWEST_TURN_ROWS), ROWS_PER_TURN),
    )
    if cell.group == "precisions":
        figures = _each_precision(opened, workload, cell.batch, seconds)
    elif cell.threads == "two":
        figures = _two_against_one(bundle, workload, cell.batch, seconds)
    else:
        threads = 1 if cell.threads == "one" else Options.checked().threads
        peak = peak if cell.config.precision == "fp32" else None
        figures = _against_peers(bundle, workload, cell.batch, seconds, threads, peak)
    load = {"lengths": cell.lengths, "mean_length": mean_length, "batch": cell.batch}
    return {"name": str(cell), "group": cell.group, **asdict(cell.config), **load, **figures}


def check_cores(cell: Cell) -> None:
    if cell.threads != "one" and Options.checked().threads == 1:
        raise Unavailable("the process may use only one core")


def _against_peers(
    bundle: Bundle, workload: Workload, size: int, seconds: float, threads: int, peak: Peak | None
) -> dict[str, Any]:
    (model,) = open_models(bundle, "cpu", Options(threads))
    with contextlib.ExitStack() as stack, model:
        peer_set = PeerSet(stack, bundle, [model], threads)
        before = peak.measure() if peak else 0.0
        results = list(compare(peer_set, [model], workload, size, seconds, threads, seconds / 3))
    result, rate = results[0], max(before, peak.measure()) if peak else None
    return {
        "threads": threads,
        "target": result["setting"],
        "speedup": result["speedup_over_fastest"],
        "fastest_fp32_peer": result["fastest_fp32_peer"],
        "speedup_over_int8": next((result["speedup"].get(name) for name in peer_set.int8), None),
        "peak_multiply_adds_per_second": rate,
        "share_of_peak": rate and result["multiply_adds_per_second"] / (threads * rate),
        "absent_peers": peer_set.absent,
        "results": results,
    }


def _each_precision(
    bundles: dict[str, Bundle], workload: Workload, size: int, seconds: float
) -> dict[str, Any]:
    """Times one model in every precision, in turns with ONNX Runtime's best setting in fp32."""
    with contextlib.ExitStack() as stack:
        models = {
            precision: stack.enter_context(*open_models(bundle, "cpu", Options(1)))
            for precision, bundle in bundles.items()
        }
        sample, manifest = workload.turn(0, size), bundles["fp32"].manifest
        answers = {p: list(m.run(sample[0])[manifest.outputs[0].name]) for p, m in models.items()}
        for precision, found in answers.items():
            if not agree(found, answers["fp32"], precision):
                raise Disagreement(f"{precision} disagrees with fp32, so nothing was timed")
        name, methods = onnx_runtime.methods(bundles["fp32"], 1)
        peer = best_setting(name, methods, manifest, sample, answers["fp32"], seconds / 3)
        candidates = {precision: as_candidate(model) for precision, model in models.items()}
        samples = latencies(candidates | {name: peer.prepare}, workload, size, seconds)
    return {
        "threads": 1,
        "target": models["fp32"].executor.target,
        "speedup": speedup(samples["fp32"], samples[name]),
        "fp16_speedup": speedup(samples["fp16"], samples[name]),
        "int8_speedup": speedup(samples["int8"], samples[name]),
        "fp16_over_fp32": speedup(samples["fp16"], samples["fp32"]),
        "peer_setting": str(peer),
        "mean_ms": {each: mean_ms(times) for each, times in samples.items()},
    }


def _two_against_one(
    bundle: Bundle, workload: Workload, size: int, seconds: float
) -> dict[str, Any]:
    (one,), (two,) = (open_models(bundle, "cpu", Options(threads)) for threads in (1, 2))
    with one, two:
        first, second = (next(iter(m.run(workload.batch(0, size)).values())) for m in (one, two))
        if not agree(list(second), list(first), "fp32"):
            raise Disagreement("two threads disagree with one, so nothing was timed")
        candidates = {"one": as_candidate(one), "two": as_candidate(two)}
        # Our threads soon sleep, so these candidates need no pause between them.
        samples = latencies(candidates, workload, size, seconds)
    return {
        "threads": 2,
        "target": two.executor.target,
        "speedup": speedup(samples["two"], samples["one"]),
        "mean_ms": {name: mean_ms(times) for name, times in samples.items()},
    }
