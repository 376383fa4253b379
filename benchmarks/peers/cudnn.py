"""The cuDNN peer: PyTorch's layers on a GPU, run padded, packed or as CUDA graphs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rnnx.benchmarks.gpu_timer import GpuTimer
from rnnx.benchmarks.peers import Peer, Queued
from rnnx.benchmarks.peers.pytorch import Both, Network, PaddedBatch, in_series
from rnnx.runtime.bundle.reader import Bundle
from rnnx.runtime.errors import Unavailable
from rnnx.runtime.inputs.ragged import Array


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: PaddedBatch
    steps: Tensor
    out: Tensor


class TwoStreams:
    """Runs a layer's backward direction on a second stream, beside its forward one.

    cuDNN does that itself for a bidirectional layer, but ragged rows need two one-way layers. Each
    stream waits for the other, so no tensor's memory is reused while either may still read it.
    """

    def __init__(self, index: int) -> None:
        self._index, self._second = index, torch.cuda.Stream(index)

    def __call__(
        self, forward: Callable[[], Tensor], backward: Callable[[], Tensor]
    ) -> list[Tensor]:
        first = torch.cuda.current_stream(self._index)
        self._second.wait_stream(first)
        with torch.cuda.stream(self._second):
            backward_states = backward()
        forward_states = forward()
        first.wait_stream(self._second)
        return [forward_states, backward_states]


class _Cudnn:
    def __init__(self, bundle: Bundle, timer: GpuTimer) -> None:
        index = timer.gpu.index
        self._index, self._device, self._timer = index, f"cuda:{index}", timer
        self._wait = torch.cuda.current_stream(index).synchronize
        self._stream = torch.cuda.current_stream(index).cuda_stream
        half = bundle.manifest.precision == "fp16"
        self._network = Network(bundle, self._device, torch.float16 if half else torch.float32)
        self._graphs: dict[tuple[object, ...], _Captured] = {}
        # The graphs can share one pool, since each output is copied before the next replay.
        self._pool = torch.cuda.graph_pool_handle()
        self._capturing = torch.cuda.Stream(index)

    def eager(
        self, x: Array, lengths: Array, packed: bool, both: Both = in_series
    ) -> Callable[[], Array]:
        batch, pinned = self._staged(x, lengths)

        def call() -> Array:
            steps = pinned.to(self._device, non_blocking=True)
            with self._timer.span(self._stream):
                out = self._network.run(steps, batch, packed, both).float()
            return out.to("cpu", non_blocking=True).numpy()

        return Queued(call, self._wait)

    def graphed(self, x: Array, lengths: Array, both: Both = in_series) -> Callable[[], Array]:
        """Replays a CUDA graph of this exact shape, which is captured before the clock starts."""
        batch, pinned = self._staged(x, lengths)
        key = x.shape, batch.ragged and both  # Even rows take one call for both directions.
        if key not in self._graphs:
            self._graphs[key] = self._capture(PaddedBatch(x, lengths, self._device), both)
        captured = self._graphs[key]

        def call() -> Array:
            captured.steps.copy_(pinned, non_blocking=True)
            if batch.ragged:
                captured.batch.ends.copy_(batch.ends)
            with self._timer.span(self._stream):
                captured.graph.replay()
            return captured.out.to("cpu", non_blocking=True).numpy()

        return Queued(call, self._wait)

    def _staged(self, x: Array, lengths: Array) -> tuple[PaddedBatch, Tensor]:
        batch = PaddedBatch(x, lengths, self._device)
        pinned = batch.x.pin_memory()
        torch.cuda.synchronize(self._index)
        return batch, pinned

    def _capture(self, batch: PaddedBatch, both: Both) -> _Captured:
        graph, steps = torch.cuda.CUDAGraph(), batch.x.to(self._device)
        self._network.run(steps, batch, False, both)  # cuDNN sets itself up outside the capture.
        with torch.cuda.device(self._index), torch.cuda.graph(graph, self._pool, self._capturing):
            if batch.ragged:
                batch.derive()
            out = self._network.run(steps, batch, False, both).float()
        return _Captured(graph, batch, steps, out)


def methods(bundle: Bundle, timer: GpuTimer) -> Peer:
    if not (torch.cuda.is_available() and torch.backends.cudnn.is_available()):
        raise Unavailable(f"PyTorch {torch.__version__} has no CUDA; install a build that has")
    peer, two = _Cudnn(bundle, timer), TwoStreams(timer.gpu.index)
    return f"cuDNN {torch.backends.cudnn.version()}", {
        "padded": functools.partial(peer.eager, packed=False),
        "padded on two streams": functools.partial(peer.eager, packed=False, both=two),
        "packed": functools.partial(peer.eager, packed=True),
        "CUDA graphs": peer.graphed,
        "CUDA graphs on two streams": functools.partial(peer.graphed, both=two),
    }
