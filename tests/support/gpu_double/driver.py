"""`cuda.bindings.driver`."""

import ctypes
import functools
import inspect
import threading
import types
from dataclasses import dataclass

from .machine import Stream

_ANYWHERE = ("cuInit", "cuDevice", "cuDriver", "cuCtxPush")
_ALLOCATIONS = ("cuMemAlloc", "cuGraphInstantiate", "cuDevicePrimaryCtxRetain")
# A capture in thread-local mode forbids these to its thread.
_UNSAFE_IN_CAPTURE = ("cuMemAlloc", "cuMemFree", "cuMemcpyDtoH")


@dataclass(eq=False)
class Event:
    device: int
    timed: bool
    reach: object = None
    reached: bool = False


@dataclass(eq=False)
class Graph:
    device: int
    work: list


class Executable(Graph):
    pass


class ForeignStream(Stream):
    """Another library's stream, which rnnx can wait for only by waiting for the whole device."""


@functools.cache
def _has_no_driver():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return True
    return False


class Driver:
    """Enumerations and handle types are the real ones, and so are the functions' signatures."""

    _converted = set()  # noqa: RUF012

    def __init__(self, machine):
        from cuda.bindings import driver

        self._real, self._machine, self._started = driver, machine, False
        self._capturing = set()

    def __getattr__(self, name):
        real = getattr(self._real, name)
        return functools.partial(self._call, name) if name.startswith("cu") else real

    def _call(self, name, *arguments):
        machine, results = self._machine, self._real.CUresult
        self._check_arguments(name, arguments)
        with machine.lock:
            machine.require(self._started or name == "cuInit", f"{name} before cuInit")
            if not name.startswith(_ANYWHERE):
                _ = machine.device
            unsafe = name.startswith(_UNSAFE_IN_CAPTURE)
            machine.require(not (unsafe and threading.get_ident() in self._capturing), name)
            act = getattr(self, f"_{name}")
            if machine.fails(name):
                if name in ("cuStreamEndCapture", "cuCtxPopCurrent", "cuStreamSynchronize"):
                    act(*arguments)  # These report an error, and still take effect.
                    if name == "cuStreamEndCapture":
                        machine.handles.popitem()
                out_of_memory = name.startswith(_ALLOCATIONS)
                result = (
                    results.CUDA_ERROR_OUT_OF_MEMORY
                    if out_of_memory
                    else results.CUDA_ERROR_UNKNOWN
                )
            else:
                result = act(*arguments)
        if isinstance(result, results):
            return (result,) if name == "cuInit" else (result, None)
        return (results.CUDA_SUCCESS,) if result is None else (results.CUDA_SUCCESS, result)

    def _check_arguments(self, name, arguments):
        """With no driver, the real function converts its arguments and then cannot find it."""
        real = getattr(self._real, name)
        inspect.signature(real).bind(*arguments)
        if (key := (name, *map(type, arguments))) not in self._converted and _has_no_driver():
            try:
                real(*arguments)
            except RuntimeError:
                self._converted.add(key)

    def _cuInit(self, flags):
        self._started = bool(self._machine.gpus)
        return None if self._started else self._real.CUresult.CUDA_ERROR_NO_DEVICE

    def library(self):
        """Stands for libcuda.so.1 as ctypes opens it, without the bindings."""

        def get_version(pointer):
            pointer.contents.value = self._machine.driver_version

        return types.SimpleNamespace(cuDriverGetVersion=get_version, cuLaunchHostFunc=lambda *_: 0)

    def _cuDriverGetVersion(self):
        return self._machine.driver_version

    def _cuDeviceGetCount(self):
        return len(self._machine.gpus)

    def _cuDeviceGet(self, index):
        self._machine.require(0 <= index < len(self._machine.gpus), "no such device")
        return self._real.CUdevice(index)

    def _cuDeviceGetName(self, length, device):
        return (self._machine.gpus[int(device)][0].encode() + b"\0").ljust(length)

    def _cuDeviceGetAttribute(self, attribute, device):
        major, minor = self._machine.gpus[int(device)][1]
        name = attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_")
        return {"MAJOR": major, "MINOR": minor}[name]

    def _cuDevicePrimaryCtxRetain(self, device):
        self._machine.retained[int(device)] += 1
        return self._real.CUcontext(int(device) + 1)

    def _cuDevicePrimaryCtxRelease(self, device):
        self._machine.require(self._machine.retained[int(device)], "released too often")
        self._machine.retained[int(device)] -= 1

    def _cuCtxPushCurrent(self, context):
        self._machine.require(self._machine.retained[int(context) - 1], "a released context")
        self._machine.contexts.append(int(context) - 1)

    def _cuCtxPopCurrent(self):
        return self._real.CUcontext(self._machine.contexts.pop() + 1)

    def _cuMemAlloc(self, size):
        machine = self._machine
        machine.require(size > 0, "an empty allocation")
        used = sum(b.bytes.size for b in machine.blocks.values() if b.device == machine.device)
        if used + size > machine.free_bytes:
            return self._real.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        return self._real.CUdeviceptr(machine.allocate(size, machine.device))

    def _cuMemAllocHost(self, size):
        return self._machine.allocate(size, None)

    def _free(self, address, device):
        machine = self._machine
        block = machine.blocks.get(int(address))
        machine.require(block and block.device == device, "freed what is not allocated")
        machine.require(not machine.is_in_use(block), "freed memory that queued work uses")
        machine.blocks.pop(int(address)).bytes[:] = 0xFF

    def _finish(self, kind):
        machine = self._machine
        for handle, stream in list(machine.handles.items()):
            if isinstance(stream, kind) and stream.device == machine.device:
                self._outside_capture(handle).mark()()
                if isinstance(stream, ForeignStream):
                    del machine.handles[handle]

    def _cuCtxSynchronize(self):
        self._finish(Stream)

    def _cuMemFree(self, address):
        """The real one waits for the device. rnnx may count on that only for others' streams."""
        self._finish(ForeignStream)
        self._free(address, self._machine.device)

    def _cuMemFreeHost(self, address):
        self._free(address, None)

    def _cuMemcpyAsync(self, target, source, size, stream):
        machine = self._machine
        (into, to), (out_of, values) = machine.find(target, size), machine.find(source, size)
        machine.copies.append((target, source, size))
        machine.handle(stream, Stream).add(lambda: to.__setitem__(..., values), into, out_of)

    def _cuMemcpyDtoH(self, target, source, size):
        """On the legacy stream, which does not wait for non-blocking ones."""
        self._machine.find(target, size)[1][...] = self._machine.find(source, size)[1]

    def _cuStreamCreate(self, flags):
        non_blocking = flags == self._real.CUstream_flags.CU_STREAM_NON_BLOCKING
        self._machine.require(non_blocking, "the legacy stream would break this stream's captures")
        return self._real.CUstream(self._machine.new_handle(Stream(self._machine.device)))

    def _outside_capture(self, handle):
        stream = self._machine.handle(handle, Stream)
        self._machine.require(stream.capture is None, "a stream was used during its capture")
        return stream

    def _cuStreamSynchronize(self, stream):
        self._outside_capture(stream).mark()()

    def _cuStreamDestroy(self, stream):
        self._outside_capture(stream).mark()()
        del self._machine.handles[int(stream)]

    def _cuEventCreate(self, flags):
        timed = not flags & self._real.CUevent_flags.CU_EVENT_DISABLE_TIMING
        return self._real.CUevent(self._machine.new_handle(Event(self._machine.device, timed)))

    def _cuEventRecord(self, handle, stream):
        event, stream = self._machine.handle(handle, Event), self._outside_capture(stream)
        stream.add(lambda: setattr(event, "reached", True))
        event.reach, event.reached = stream.mark(), False

    def _cuStreamWaitEvent(self, stream, event, flags):
        reach = self._machine.handle(event, Event).reach
        self._machine.require(reach, "waited for an event that was never recorded")
        self._outside_capture(stream).add(reach)

    def _cuEventSynchronize(self, event):
        self._machine.handle(event, Event).reach()

    def _cuEventElapsedTime(self, start, end):
        events = [self._machine.handle(event, Event) for event in (start, end)]
        self._machine.require(all(e.timed and e.reached for e in events), "a clock read too early")
        return 1.0  # Whatever the work was.

    def _destroy(self, kind, handle):
        self._machine.require(type(self._machine.handle(handle, kind)) is kind, "the wrong kind")
        del self._machine.handles[int(handle)]

    _cuEventDestroy = functools.partialmethod(_destroy, Event)
    _cuGraphDestroy = functools.partialmethod(_destroy, Graph)
    _cuGraphExecDestroy = functools.partialmethod(_destroy, Executable)

    def _cuStreamBeginCapture(self, handle, mode):
        self._machine.require("GLOBAL" not in mode.name, "a capture that other threads would break")
        stream = self._outside_capture(handle)
        stream.capture, stream.capture_broken = [], False
        self._capturing.add(threading.get_ident())

    def _cuStreamEndCapture(self, handle):
        stream = self._machine.handle(handle, Stream)
        self._capturing.remove(threading.get_ident())
        work, stream.capture = stream.capture, None
        if stream.capture_broken:
            return self._real.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
        return self._real.CUgraph(self._machine.new_handle(Graph(stream.device, work)))

    def _cuGraphInstantiate(self, graph, flags):
        graph = self._machine.handle(graph, Graph)
        return self._real.CUgraphExec(
            self._machine.new_handle(Executable(graph.device, graph.work))
        )

    def _cuGraphLaunch(self, graph, stream):
        for work in self._machine.handle(graph, Executable).work:
            self._outside_capture(stream).add(functools.partial(work.do, True), *work.uses)
