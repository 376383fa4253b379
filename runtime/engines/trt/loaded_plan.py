"""One deserialized TensorRT engine, checked against the bundle that it is to run.

No TensorRT object is kept in a local variable here or in the runner. A traceback would keep it
alive past `close`, and with it the weights.
"""

import logging
from typing import Any

import numpy as np

from rnnx.runtime.bundle.manifest import Manifest
from rnnx.runtime.engines.gpu.profiles import Profile, least_steps
from rnnx.runtime.engines.trt.cache import Entry
from rnnx.runtime.engines.trt.install import TensorRT, deferred_interrupts
from rnnx.runtime.errors import EngineError

_log = logging.getLogger("rnnx")


class LoadedPlan:
    def __init__(self, trt: TensorRT, manifest: Manifest, runtime: Any) -> None:
        self._trt, self._manifest, self._runtime = trt, manifest, runtime
        self.profiles: list[Profile] = []
        self.workspace_size = 0
        self._engine: Any = None
        self._rtx_config: Any = None
        self._rtx_kernels: Any = None

    @deferred_interrupts()
    def deserialize(self, plan: bytes) -> None:
        api = self._trt.api
        self._trt.reasons()
        if self._trt.is_rtx:
            if len(plan) < self._runtime.engine_header_size:
                raise EngineError("it is too short to be a plan")
            validity, causes = self._runtime.get_engine_validity(plan)
            if validity == api.EngineValidity.INVALID:
                known = api.EngineInvalidityDiagnostics.__members__.items()
                self._trt.fail("use the plan", *(name for name, bit in known if causes & int(bit)))
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        if self._engine is None:
            self._trt.fail("load the plan")
        self._check_tensors()
        self.profiles = list(map(self._profile, range(self._engine.num_optimization_profiles)))
        self.workspace_size = int(self._engine.device_memory_size_v2)

    @deferred_interrupts()
    def configure_rtx(self, kernel_cache: Entry, graphs: bool) -> None:
        """Loads the kernel cache of TensorRT for RTX, and has it capture a fixed-time plan."""
        api, fail = self._trt.api, self._trt.fail
        self._rtx_config = self._engine.create_runtime_config() or fail("configure its runtime")
        strategy = api.ExecutionContextAllocationStrategy.USER_MANAGED
        self._rtx_config.set_execution_context_allocation_strategy(strategy)
        if graphs and any(profile.fixed for profile in self.profiles):
            self._rtx_config.cuda_graph_strategy = api.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        self._rtx_kernels = self._rtx_config.create_runtime_cache() or fail("create its cache")
        saved = kernel_cache.read()
        if saved is None or not self._rtx_kernels.deserialize(saved):
            self._trt.reasons()
            _log.info("compiling kernels for this GPU, which are then cached")
        if not self._rtx_config.set_runtime_cache(self._rtx_kernels):
            fail("use its runtime cache")

    def save_rtx_kernels(self, kernel_cache: Entry) -> None:
        if (data := self._rtx_kernels.serialize()) is not None:
            kernel_cache.write(bytes(data))

    def new_context(self) -> Any:
        """Returns an execution context that has no workspace yet, or None if that fails."""
        strategy = self._trt.api.ExecutionContextAllocationStrategy.USER_MANAGED
        return self._engine.create_execution_context(self._rtx_config or strategy)

    def release(self) -> None:
        """Drops TensorRT's objects in the order that it requires."""
        self._rtx_config = None
        self._rtx_kernels = None
        self._engine = None
        self._runtime = None

    def _check_tensors(self) -> None:
        """Checks the tensors' names, types and location, so that no run writes out of bounds."""
        api, specs = self._trt.api, (*self._manifest.inputs, *self._manifest.outputs)
        names = map(self._engine.get_tensor_name, range(self._engine.num_io_tensors))
        found = {
            name: (
                np.dtype(api.nptype(self._engine.get_tensor_dtype(name))).name,
                self._engine.get_tensor_location(name) == api.TensorLocation.DEVICE,
            )
            for name in list(names)
        }
        if found != {spec.name: (spec.dtype, True) for spec in specs}:
            raise EngineError(f"its tensors ({', '.join(found)}) are not this bundle's")

    def _profile(self, index: int) -> Profile:
        manifest, sequence = self._manifest, self._manifest.sequence
        shapes = {
            spec.name: [tuple(d) for d in self._engine.get_tensor_profile_shape(spec.name, index)]
            for spec in manifest.inputs
        }
        # The ones make a shape of too few axes fail the comparison below, and not the indexing.
        least, _, most = ((*shape, *[1] * len(sequence.shape)) for shape in shapes[sequence.name])
        rows, time = most[sequence.batch_axis], sequence.time_axis
        shortest, longest = (1, 1) if time is None else (least[time], most[time])
        profile = Profile(rows, longest, fixed=shortest == longest)
        reaches_down = profile.fixed or shortest <= least_steps(manifest)
        for spec in manifest.inputs:
            wanted = [spec.shape_for(1, shortest), spec.shape_for(rows, profile.steps)]
            if not reaches_down or shapes[spec.name][::2] != wanted:
                raise EngineError(f"its profile {index} does not fit this bundle's {spec.name}")
        return profile
