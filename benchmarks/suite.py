"""One benchmark: a bundle's engines beside each peer, at several batch sizes."""

import contextlib
import logging
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rnnx.benchmarks.end_to_end import end_to_end
from rnnx.benchmarks.flops import multiply_adds
from rnnx.benchmarks.layer_shares import layer_shares
from rnnx.benchmarks.peer_set import PeerSet
from rnnx.benchmarks.precisions import precision_errors
from rnnx.benchmarks.timing import as_candidate, latencies, mean_ms, speedup, wall_seconds
from rnnx.benchmarks.workload import Workload, from_file, random_rows
from rnnx.runtime.bundle.manifest import Manifest
from rnnx.runtime.bundle.reader import GRAPH, KERNEL_GRAPH, Bundle, read_bundle
from rnnx.runtime.doctor import describe_machine, processor
from rnnx.runtime.engines.base import Options
from rnnx.runtime.errors import EngineError, InputError, Unavailable, first_line
from rnnx.runtime.inputs.ragged import Array
from rnnx.runtime.loading import open_models
from rnnx.runtime.model import Model

_log = logging.getLogger("rnnx")

_LARGEST_BATCH = 16384


def benchmark(
    bundle: str | os.PathLike[str],
    engine: str = "auto",
    *,
    threads: int = 1,
    device: int | str | None = None,
    plan: str | os.PathLike[str] | None = None,
    data: str | os.PathLike[str] | None = None,
    batch_sizes: Sequence[int] = (1, 32, 256),
    seconds: float = 4.0,
    lengths: tuple[int, int] | None = None,
) -> dict[str, Any]:
    """Times a bundle beside its peers, and returns the report that `rnnx bench --json` prints.

    `engine` may be "all". Each batch size is timed for `seconds`. The search for each peer's best
    setting takes shortcuts after half as long. The rows are the texts of the file `data`, or else
    random ones, with the fewest and the most steps that `lengths` gives.
    """
    if not all(1 <= size <= _LARGEST_BATCH for size in batch_sizes):
        raise InputError(f"a batch size must be from 1 to {_LARGEST_BATCH}")
    if data is not None and lengths is not None:
        raise InputError("the texts of --data have their own lengths; leave --length out")
    opened = read_bundle(bundle)
    manifest = opened.manifest
    workload = random_rows(manifest, lengths) if data is None else from_file(opened, Path(data))
    results: list[dict[str, Any]] = []
    shares: list[dict[str, Any]] = []
    failures: dict[str, EngineError] = {}
    with contextlib.ExitStack() as stack:
        options = Options.checked(threads, device, plan)
        models = open_models(opened, engine, options, failures=failures)
        for model in models:
            stack.enter_context(model)
        one_row = as_candidate(models[0])(workload.batch(0, 1))
        workload = workload.paced(min(wall_seconds(one_row) for _ in range(3)))
        peer_set = PeerSet(stack, opened, models, threads)
        for size in batch_sizes:
            _log.info("batch %d: checking and tuning the peers, then timing", size)
            for result in compare(peer_set, models, workload, size, seconds, threads, seconds / 2):
                _log.debug("batch %d: %s takes %.3f ms", size, result["name"], result["p50_ms"])
                results.append(result)
            shares += _shares(opened, peer_set, models, workload, size, threads)
        precisions = None
        if peer_set.onnx_runtime:
            _log.info("measuring each precision's error")
            precisions = precision_errors(opened, workload.batch(0, workload.turn_rows))
        from_text = end_to_end(opened, models, workload, seconds)
    return {
        "model": manifest.model,
        "precision": manifest.precision,
        "processor": processor(),
        "gpu": peer_set.timer and str(peer_set.timer.gpu),
        "threads": threads,
        "workload": workload.name,
        "mean_length": workload.mean_length,
        "machine": describe_machine(),
        "absent_engines": {name: str(error) for name, error in failures.items()},
        "broken_engines": [
            n for n, error in failures.items() if not isinstance(error, Unavailable)
        ],
        "absent_peers": peer_set.absent,
        "results": results,
        "plain_onnx_runtime": peer_set.onnx_runtime,
        "layer_shares": shares,
        "precisions": precisions,
        "end_to_end": from_text,
        "fastest_engines": fastest_engines(results),
    }


def _shares(
    bundle: Bundle,
    peer_set: PeerSet,
    models: list[Model],
    workload: Workload,
    size: int,
    threads: int,
) -> list[dict[str, Any]]:
    """Profiles the plain graph, and the one with our kernels if the `ort` engine was timed."""
    if not peer_set.onnx_runtime:
        return []
    graphs = [GRAPH]
    if bundle.manifest.kernels and any(model.engine == "ort" for model in models):
        graphs.append(KERNEL_GRAPH)
    setting = peer_set.chosen[peer_set.onnx_runtime]
    shares = []
    for name in graphs:
        try:
            shares.append(layer_shares(bundle, name, setting, workload, size, threads))
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            _log.warning("%s cannot be profiled: %s", name, first_line(error))
    return shares


def fastest_engines(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Names the fastest engine at each batch size, host to host, and its lead over the next."""
    ranking = []
    for size in dict.fromkeys(result["batch"] for result in results):
        rates = {
            result["name"]: result["rows_per_second"]
            for result in results
            if result["batch"] == size and not result["peer"]
        }
        first, *others = sorted(rates, key=rates.__getitem__, reverse=True)
        second = others[0] if others else None
        lead = second and rates[first] / rates[second]
        ranking.append({"batch": size, "name": first, "next": second, "speedup_over_next": lead})
    return ranking


def compare(
    peer_set: PeerSet,
    models: list[Model],
    workload: Workload,
    size: int,
    seconds: float,
    threads: int,
    tuning_budget: float = math.inf,
) -> Iterator[dict[str, Any]]:
    """Yields a result for each engine and each peer at one batch size."""
    with peer_set.tuned(models[0], workload, size, tuning_budget) as peers:
        candidates = {model.engine: as_candidate(model) for model in models}
        candidates |= {name: setting.prepare for name, setting in peers.items()}
        if on_gpu := {name: c for name, c in candidates.items() if name in peer_set.on_gpu}:
            # These times are dropped: the first runs at a shape compile kernels and capture graphs.
            latencies(on_gpu, workload, size, seconds / 2)
        samples = latencies(candidates, workload, size, seconds, threads)
        device = {}
        if peer_set.timer:
            device = latencies(on_gpu, workload, size, seconds / 2, measure=peer_set.timer.measure)
    settings = {m.engine: m.executor.target for m in models} | {n: str(s) for n, s in peers.items()}
    fp32_cpu_peers = [name for name in peers if name not in peer_set.on_gpu | peer_set.int8]
    for name, times in samples.items():
        ratios = {peer: speedup(times, samples[peer]) for peer in peers}
        fastest = None if name in on_gpu else min(fp32_cpu_peers, key=ratios.__getitem__)
        rate = _work_rate(peer_set.manifest, workload, size, times) if name == "cpu" else None
        yield {
            "batch": size,
            "name": name,
            "peer": name in peers,
            "setting": settings[name],
            "calls": times.size,
            **{f"p{p}_ms": 1e3 * float(np.percentile(times, p)) for p in (50, 95, 99)},
            "device_p50_ms": 1e3 * float(np.median(device[name])) if name in device else None,
            "rows_per_second": 1e3 * size / mean_ms(times),
            "mean_ms": mean_ms(times),
            "speedup": ratios,
            "fastest_fp32_peer": fastest,
            "speedup_over_fastest": fastest and ratios[fastest],
            "multiply_adds_per_second": rate,
        }


def _work_rate(manifest: Manifest, workload: Workload, size: int, times: Array) -> float:
    """Returns the multiply-adds a second of the `cpu` engine, in its median turn."""
    work = []
    for turn in range(len(times)):
        batches = workload.turn(turn + 1, size)
        lengths = [manifest.padding.pad_to or len(row) for rows in batches for row in rows]
        work.append(multiply_adds(manifest.fused_network, len(lengths), sum(lengths)))
    return float(np.median(work / times.sum(axis=1)))
