"""The `cuda` engine: our fused CUDA kernels."""

import contextlib
import ctypes
import functools
import importlib.metadata
import re
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rnnx.runtime import native
from rnnx.runtime.bundle.reader import Bundle
from rnnx.runtime.engines.base import Options, Run
from rnnx.runtime.engines.fused import FusedEngine, Session, target_of
from rnnx.runtime.engines.gpu.cache_folder import prune_cache
from rnnx.runtime.engines.gpu.device_inputs import Check, DeviceEngine
from rnnx.runtime.engines.gpu.dlpack import Borrowed, DeviceArray
from rnnx.runtime.engines.gpu.driver import Gpu, find_gpu
from rnnx.runtime.errors import InputError
from rnnx.runtime.inputs.ragged import Array, Batch, Outputs, Ragged

# A larger batch is sure to use the tiled kernel. This is kMostUntiledRows in native/cuda/model.hpp.
_MOST_UNTILED_ROWS = 32
_WHEELS = ("nvidia-cuda-nvrtc", "nvidia-cublas", "nvidia-cuda-nvrtc-cu12", "nvidia-cublas-cu12")


def probe(options: Options) -> str:
    return target_of(_native(options))


class CudaEngine(FusedEngine, DeviceEngine):
    def __init__(self, bundle: Bundle, options: Options) -> None:
        super().__init__(bundle, _native(options))
        self._device = options.device
        self._idle_streams: list[_Stream] = []
        prune_cache()

    @functools.cached_property
    def gpu(self) -> Gpu:
        """The GPU, looked up on first use because only device arrays need cuda-bindings."""
        return find_gpu(self._device)

    def paths(self) -> Sequence[Run]:
        return [self.run, self._run_with_filler_rows]

    @contextlib.contextmanager
    def device_session(self) -> Iterator["_DeviceSession"]:
        try:  # pop and append are atomic, so callers need no lock.
            stream = self._idle_streams.pop()
        except IndexError:
            stream = _Stream(self.gpu)
        with self.gpu.current(), self.session() as session:
            yield _DeviceSession(self, session, stream.handle)
        self._idle_streams.append(stream)

    def close(self) -> None:
        self._idle_streams.clear()
        super().close()

    def _run_with_filler_rows(self, batch: Batch) -> Outputs:
        """Runs the batch on the tiled kernel, by adding one-step rows whose outputs it drops."""
        ((name, steps),) = batch.tensors.items()
        assert isinstance(steps, Ragged)
        rows = len(steps.lengths)
        values = np.concatenate([steps.values, *[steps.values[:1]] * _MOST_UNTILED_ROWS])
        lengths = np.r_[steps.lengths, [1] * _MOST_UNTILED_ROWS]
        outputs = self.run(Batch({name: Ragged.of(values, lengths)}))
        return {
            key: Ragged(out.values[: len(steps.values)], steps.offsets)
            if isinstance(out, Ragged)
            else out[:rows]
            for key, out in outputs.items()
        }


class _Stream:
    """A CUDA stream, which is destroyed with its last reference. It keeps the context alive."""

    def __init__(self, gpu: Gpu) -> None:
        with gpu.opened(keep=True) as resources:
            self.handle = resources.stream()
        weakref.finalize(self, resources.free).atexit = False


@dataclass(frozen=True)
class _DeviceSession:
    """Runs one caller's device arrays on a native session and a stream."""

    engine: CudaEngine
    session: Session
    stream: int

    def run(
        self, array: Any, steps: Borrowed, lengths: Array, check_on_host: Check
    ) -> dict[str, DeviceArray]:
        rows, time = steps.shape[:2]
        outputs = self.engine.padded_outputs(rows, time)
        addresses = [steps.address, *(output.address for output in outputs.values())]
        self.session.enqueue(addresses, lengths, time, self.stream)
        try:
            self.session.wait()
        except InputError:
            check_on_host()  # The host's error also names the bad value and its step.
            raise
        return outputs


def _native(options: Options) -> native.Options:
    _load_wheels()
    return native.Options(engine=b"cuda", device=options.device or 0)


@functools.cache
def _load_wheels() -> None:
    """Preloads NVRTC and cuBLAS from pip's wheels, which are not on the loader's search path."""
    for package in _WHEELS:
        for wheel in importlib.metadata.distributions(name=package):
            for file in wheel.files or []:
                if re.fullmatch(r"lib(nvrtc|cublas)\.so\.1[23]", file.name):
                    with contextlib.suppress(OSError):  # librnnx reports any that is missing.
                        ctypes.CDLL(str(wheel.locate_file(file)))


open_engine = CudaEngine
