"""Compiles a bundle's graph, the lowered one if it has that, into a TensorRT plan."""

import contextlib
import logging
import time
from collections.abc import Sequence
from typing import Any

from rnnx.runtime.bundle.lowered_graph import with_weights
from rnnx.runtime.bundle.reader import GRAPH, LOWERED_GRAPH, Bundle
from rnnx.runtime.engines.gpu.driver import Gpu
from rnnx.runtime.engines.gpu.profiles import Profile, choose_profiles, least_steps
from rnnx.runtime.engines.trt import cache
from rnnx.runtime.engines.trt.install import TensorRT, deferred_interrupts, for_building
from rnnx.runtime.errors import EngineError, Unavailable

_log = logging.getLogger("rnnx")

# This is part of a cached plan's key, so it must change with what this file tells the builder.
SETTINGS = "strongly typed; no TF32; tuned for all rows and a quarter of the steps"
_PROGRESS_SECONDS = 2.0


def compile_plan(
    trt: TensorRT, gpu: Gpu | None, bundle: Bundle, profiles: Sequence[Profile]
) -> bytes:
    """Returns the plan. The GPU, which only TensorRT for RTX can do without, must be current."""
    with deferred_interrupts() as interrupts:
        return _compile(trt, gpu, bundle, profiles, _progress_monitor(trt.api, interrupts))


def why_not_buildable(bundle: Bundle) -> str | None:
    """Returns why the installed TensorRT refuses a bundle's graph, or None if it does not."""
    try:
        trt, gpu = for_building(None)
    except Unavailable:
        _log.info("the graph was not tried on TensorRT, which is not installed or has no GPU")
        return None
    try:
        with gpu.opened() if gpu else contextlib.nullcontext():
            # Only TensorRT for RTX builds in seconds.
            if trt.is_rtx:
                compile_plan(trt, gpu, bundle, choose_profiles(bundle.manifest)[:1])
            else:
                _parsed(trt, bundle)
    except EngineError as error:
        return str(error)
    return None


def _parsed(trt: TensorRT, bundle: Bundle) -> tuple[Any, Any, Any]:
    """Returns the builder, the network, and the parser, which owns the network's weights."""
    plain, lowered = bundle.files[GRAPH], bundle.files.get(LOWERED_GRAPH)
    graph = bytes(plain) if lowered is None else with_weights(lowered, plain)
    api = trt.api
    trt.reasons()
    try:
        builder = api.Builder(trt.logger)
    except TypeError:  # This is how the bindings report a null builder.
        trt.fail("start its builder")
    typed = 1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    # A network is false while it has no layers, so it is compared with None.
    if (network := builder.create_network(typed)) is None:
        trt.fail("create a network")
    parser = api.OnnxParser(network, trt.logger)
    if not parser.parse(graph):
        reasons = "; ".join(str(parser.get_error(i)) for i in range(parser.num_errors))
        raise EngineError(f"TensorRT cannot parse the graph: {reasons or trt.reasons()}")
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            raise EngineError(f"TensorRT cannot take a shape from the values of {tensor.name}")
    return builder, network, parser


def _compile(
    trt: TensorRT, gpu: Gpu | None, bundle: Bundle, profiles: Sequence[Profile], monitor: Any
) -> bytes:
    api, manifest = trt.api, bundle.manifest
    shown = [
        f"{profile} with fixed time" if profile.fixed else str(profile) for profile in profiles
    ]
    _log.info("compiling with %s, for %s", trt, ", ".join(shown))
    builder, network, _parser = _parsed(trt, bundle)
    config = builder.create_builder_config() or trt.fail("create a builder configuration")
    config.clear_flag(api.BuilderFlag.TF32)  # It is on by default, and too coarse for parity.
    config.progress_monitor = monitor
    for profile in profiles:
        least = profile.steps if profile.fixed else least_steps(manifest)
        typical = max(least, -(-profile.steps // 4))
        # TensorRT for RTX 1.7 never finishes compiling a loop over time for exactly one row.
        rows = 1 if "batch" in manifest.obstacles else max(2, profile.rows)
        corners = [(1, least), (rows, typical), (rows, profile.steps)]
        shapes = builder.create_optimization_profile()
        try:
            for spec in manifest.inputs:
                shapes.set_shape(spec.name, *(spec.shape_for(*corner) for corner in corners))
        except RuntimeError:
            trt.fail(f"take the profile {profile}")
        if config.add_optimization_profile(shapes) < 0:
            trt.fail(f"take the profile {profile}")

    # TensorRT for RTX times nothing: it compiles on the device, into its runtime cache.
    entry = cache.Entry("timing", str(trt), gpu and (gpu.name, gpu.capability))
    timings = None if trt.is_rtx else _attach_timings(trt, config, entry.read())
    if (plan := builder.build_serialized_network(network, config)) is None:
        trt.fail("build the graph")
    if timings is not None and (data := timings.serialize()) is not None:
        entry.write(bytes(data))
    return bytes(plan)


def _attach_timings(trt: TensorRT, config: Any, saved: bytes | None) -> Any:
    for data in [saved, b""] if saved else [b""]:
        timings = config.create_timing_cache(data)
        attached = timings is not None and config.set_timing_cache(timings, False)
        trt.reasons()  # A refusal only costs time, and must not be blamed for a later failure.
        if attached:
            return timings
    return None


def _progress_monitor(api: Any, interrupts: Sequence[BaseException]) -> Any:
    """Returns a monitor that logs the phase every few seconds, and cancels on an interrupt."""
    start = last = time.monotonic()
    sizes: dict[str, int] = {}

    def phase_start(_: Any, phase: str, parent: str | None, steps: int) -> None:
        sizes[phase] = steps

    def step_complete(_: Any, phase: str, step: int) -> bool:
        nonlocal last
        if (now := time.monotonic()) - last >= _PROGRESS_SECONDS:
            last = now
            _log.info("  %.0f s: %s, %d of %d", now - start, phase, step + 1, sizes.get(phase, 0))
        return not interrupts

    methods = {"phase_start": phase_start, "step_complete": step_complete}
    return type("Progress", (api.IProgressMonitor,), {**methods, "phase_finish": lambda *_: None})()
