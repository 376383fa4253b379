"""Measures device-only time, with CUDA events around each run of a model and no copy inside."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from rnnx.runtime.engines.base import Run
from rnnx.runtime.engines.cuda import CudaEngine
from rnnx.runtime.engines.gpu.device_inputs import DeviceEngine
from rnnx.runtime.engines.gpu.dlpack import DeviceArray
from rnnx.runtime.engines.gpu.driver import Resources
from rnnx.runtime.engines.gpu.engine import GpuEngine
from rnnx.runtime.inputs.ragged import Batch, Outputs, Ragged

# The stream pauses for this long before a span, while the host prepares and queues the span's work.
# Otherwise an idle GPU would record the start at once, and the host's time would count as its own.
_HEAD_START_MICROSECONDS = 1000


class GpuTimer:
    """Records events only inside `measure`, so that host-to-host times do not pay for them."""

    def __init__(self, resources: Resources) -> None:
        self._resources, self.gpu = resources, resources.gpu
        self._events: list[tuple[Any, Any]] = []
        self._used: int | None = None  # The pairs of events that `measure` has recorded so far.

    def watch(self, engine: DeviceEngine) -> None:
        """Makes each run of the engine a `span`."""
        if isinstance(engine, GpuEngine):
            self._wrap(engine.compute.runner, "enqueue", self._enqueue)
        elif isinstance(engine, CudaEngine):
            self._wrap(engine, "run", functools.partial(self._run_fused, engine))

    def _wrap(self, owner: object, method: str, wrapper: Callable[..., object]) -> None:
        setattr(owner, method, functools.partial(wrapper, getattr(owner, method)))
        self._resources.on_free(delattr, owner, method)  # This breaks the reference cycle.

    def _enqueue(self, enqueue: Callable[[Any, int], None], launch: Any, stream: int) -> None:
        with self.span(stream):
            enqueue(launch, stream)

    def _run_fused(self, engine: CudaEngine, run: Run, batch: Batch) -> Outputs:
        """Runs the fused engine on device arrays, so that its copies are not timed."""
        if self._used is None:
            return run(batch)
        (steps,), pool, specs = batch.tensors.values(), engine.pool, engine.manifest.outputs
        assert isinstance(steps, Ragged)
        counts = {"step": len(steps.values), "row": len(steps.lengths)}
        outputs = [DeviceArray(pool, (counts[s.role], *s.item_shape), s.dtype) for s in specs]
        with engine.device_session() as device:
            sequence = DeviceArray.from_host(pool, steps.values, device.stream)
            addresses = [array.address for array in (sequence, *outputs)]
            with self.span(device.stream):
                device.session.enqueue(addresses, steps.lengths, 0, device.stream)
            device.session.wait()
        return {
            spec.name: Ragged(values, steps.offsets) if spec.role == "step" else values
            for spec, values in zip(specs, map(np.asarray, outputs), strict=True)
        }

    @contextlib.contextmanager
    def span(self, stream: int) -> Iterator[None]:
        """Times the work that the block queues on `stream`."""
        if self._used is None:
            yield
            return
        if self._used == len(self._events):
            self._events.append((self._resources.event(True), self._resources.event(True)))
        start, end = self._events[self._used]
        self._used += 1
        self.gpu.delay(stream, _HEAD_START_MICROSECONDS)
        self.gpu.call("cuEventRecord", start, stream)
        yield
        self.gpu.call("cuEventRecord", end, stream)

    def measure(self, call: Callable[[], object]) -> float:
        """Makes the call, and returns the total seconds of the spans in it."""
        self._used = 0
        try:
            call()
            spans = self._events[: self._used]
        finally:
            self._used = None
        for _, end in spans:
            self.gpu.call("cuEventSynchronize", end)
        return sum(float(self.gpu.call("cuEventElapsedTime", *span)) for span in spans) / 1e3
