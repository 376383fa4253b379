"""A GPU, through CUDA's driver API, with every status checked.

The runtime API is avoided: its `cudaSetDevice` would move the caller's thread to our GPU, and
moving it back would start a context on another. A driver context is pushed and popped instead.
"""

import contextlib
import ctypes
import importlib
import importlib.util
import logging
import shlex
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rnnx.runtime.errors import EngineError, Unavailable, first_line
from rnnx.runtime.inputs.ragged import Array

_log = logging.getLogger("rnnx")

_NO_DRIVER = "no NVIDIA driver was found (install it, or start the container with `--gpus all`)"
_NO_DEVICE = "the NVIDIA driver sees no GPU (check `nvidia-smi` and CUDA_VISIBLE_DEVICES)"
# By its plain name, each of these packages is built for CUDA 13.
_FOR_CUDA_12 = {
    "cuda-bindings": "cuda-bindings<13",
    "onnxruntime-gpu[cuda,cudnn]": "onnxruntime-gpu[cuda,cudnn]<1.27",
    "tensorrt": "tensorrt-cu12",
    "tensorrt-rtx": "tensorrt-rtx-cu12",
}

_launch_locks: "weakref.WeakSet[threading.Lock]" = weakref.WeakSet()
_launch_locks_guard = threading.Lock()


def launch_lock() -> threading.Lock:
    """Returns a new lock, to hold while queuing work that may be captured into a CUDA graph.

    `Gpu.synchronize` takes all such locks, since waiting for a whole GPU ruins any capture on it.
    """
    with _launch_locks_guard:
        _launch_locks.add(lock := threading.Lock())
    return lock


def driver_cuda() -> int | None:
    """Returns the major version of CUDA that the NVIDIA driver is for, or None with no driver."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        _driver_library().cuDriverGetVersion(ctypes.pointer(version))
    return version.value // 1000 or None


def _driver_library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def pip_install(package: str) -> str:
    """Returns the command, in backquotes, that installs the package's build for this driver."""
    if driver_cuda() == 12:
        package = _FOR_CUDA_12[package]
    return f"`pip install {shlex.quote(package)}`"


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:  # Its parent package is missing.
        return False


def find_gpu(index: int | None, missing: Sequence[str] = ()) -> "Gpu":
    """Returns a GPU, or raises `Unavailable` with the caller's `missing` and any other cause."""
    try:
        gpu = Gpu(_started_driver(), index or 0)
    except Unavailable as error:
        raise Unavailable(", and ".join([*missing, str(error)])) from error
    if missing:
        raise Unavailable(", and ".join(missing))
    return gpu


def _started_driver() -> Any:
    if not is_installed("cuda.bindings"):
        cause = f"the package cuda-bindings is missing (run {pip_install('cuda-bindings')})"
        raise Unavailable(cause if driver_cuda() else f"{cause}, and {_NO_DRIVER}")
    try:
        cuda = importlib.import_module("cuda.bindings.driver")
        (status,) = cuda.cuInit(0)
    except ImportError as error:
        cause = f"cuda-bindings does not import ({first_line(error)}; reinstall it)"
        raise Unavailable(cause) from error
    except RuntimeError as error:  # It cannot open the driver's library.
        raise Unavailable(_NO_DRIVER) from error
    if status == cuda.CUresult.CUDA_ERROR_NO_DEVICE:
        raise Unavailable(_NO_DEVICE)
    if status:
        raise Unavailable(
            f"the NVIDIA driver does not start ({status.name}; check `nvidia-smi`, and start CUDA "
            "after a fork, not before)"
        )
    return cuda


class Gpu:
    """One device. `opened` retains its context, and most driver calls need that `current`."""

    def __init__(self, cuda: Any, index: int) -> None:
        self.cuda, self.index = cuda, index
        count = self.call("cuDeviceGetCount")
        if not count:
            raise Unavailable(_NO_DEVICE)
        if index >= count:
            raise Unavailable(f"there is no GPU {index} (choose a device from 0 to {count - 1})")
        self.device = self.call("cuDeviceGet", index)
        self.name: str = self.call("cuDeviceGetName", 256, self.device).split(b"\0")[0].decode()
        names = cuda.CUdevice_attribute
        self.capability: tuple[int, ...] = tuple(
            self.call("cuDeviceGetAttribute", attribute, self.device)
            for attribute in (
                names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.driver_version: int = self.call("cuDriverGetVersion")
        self._context: Any = None

    def __str__(self) -> str:
        major, minor = self.capability
        driver = f"{self.driver_version // 1000}.{self.driver_version % 1000 // 10}"
        return f"GPU {self.index}, {self.name}, sm_{major}{minor}, driver for CUDA {driver}"

    def check_driver(self, title: str, cuda: int, wheels: str, package: str) -> None:
        """Refuses a library built for a later major CUDA than the driver's, since it may crash.

        The remedy in the error is to uninstall `wheels`, and to install another `package`.
        """
        if (own := self.driver_version // 1000) < cuda:
            raise Unavailable(
                f"{title} is built for CUDA {cuda}, but the NVIDIA driver is for CUDA {own} "
                f"(update the driver, or uninstall {wheels} and run {pip_install(package)})"
            )

    def call(self, function: str, *arguments: Any) -> Any:
        """Calls a driver function and returns its first result. A failure is an `EngineError`."""
        status, *results = getattr(self.cuda, function)(*arguments)
        if status == self.cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise EngineError(
                f"out of memory on GPU {self.index}, in {function}; free some, choose another "
                "device, or export with a smaller --max-batch"
            )
        if status:
            raise EngineError(f"{function} failed on GPU {self.index} with {status.name}")
        return results[0] if results else None

    def tidy(self, function: str, *arguments: Any) -> None:
        """Makes a clean-up call. A failure is only logged, so that it hides no earlier error."""
        try:
            self.call(function, *arguments)
        except EngineError as error:
            _log.warning("%s", error)

    def synchronize(self) -> None:
        """Waits for all the work that any library has queued on this GPU."""
        with _launch_locks_guard, contextlib.ExitStack() as stack:
            for lock in _launch_locks:
                stack.enter_context(lock)
            with self.current():
                self.call("cuCtxSynchronize")

    def delay(self, stream: int, microseconds: int) -> None:
        """Queues a pause on a stream. This avoids cuda-bindings, whose callbacks hold the GIL."""
        pause, pointer = ctypes.CDLL(None).usleep, ctypes.c_void_p
        status = _driver_library().cuLaunchHostFunc(pointer(stream), pause, pointer(microseconds))
        if status:
            raise EngineError(f"cuLaunchHostFunc failed on GPU {self.index} with status {status}")

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self.tidy("cuCtxPopCurrent")

    @contextlib.contextmanager
    def opened(self, keep: bool = False) -> Iterator["Resources"]:
        """Makes the context current, and yields an owner for the resources made in the block.

        They are freed when the block ends. With `keep`, they are freed only if the block fails.
        """
        self._context = self.call("cuDevicePrimaryCtxRetain", self.device)
        resources = Resources(self)
        with contextlib.ExitStack() as stack:
            stack.callback(resources.free)
            with self.current():
                yield resources
            if keep:
                stack.pop_all()


class Resources:
    """One owner's streams, events and memory, and its hold on the GPU's primary context."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._stack = contextlib.ExitStack()
        self.on_free = self._stack.callback

    def free(self) -> None:
        """Frees everything, in the reverse order of its making. Call it only once."""
        try:
            with self.gpu.current():
                self._stack.close()
        except EngineError as error:  # After a fork there is no context, and nothing to free.
            _log.warning("%s", error)
        self.gpu.tidy("cuDevicePrimaryCtxRelease", self.gpu.device)

    def own(self, destroy: str, handle: Any) -> Any:
        """Returns `handle`, which `free` will pass to the driver function named `destroy`."""
        self.on_free(self.gpu.tidy, destroy, handle)
        return handle

    def stream(self) -> int:
        flags = int(self.gpu.cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return int(self.own("cuStreamDestroy", self.gpu.call("cuStreamCreate", flags)))

    def event(self, timed: bool = False) -> Any:
        flags = 0 if timed else int(self.gpu.cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        return self.own("cuEventDestroy", self.gpu.call("cuEventCreate", flags))

    def memory(self, size: int) -> int:
        """Allocates device memory, aligned to 256 bytes, and returns its address."""
        return int(self.own("cuMemFree", self.gpu.call("cuMemAlloc", max(size, 1))))

    def pinned(self, size: int) -> Array:
        address = int(self.own("cuMemFreeHost", self.gpu.call("cuMemAllocHost", size)))
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
