"""Chooses a benchmark's peers: the stock runtimes on the same hardware as its engines."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rnnx.benchmarks.feeds import model_inputs
from rnnx.benchmarks.gpu_timer import GpuTimer
from rnnx.benchmarks.peers import Method, Peer, cudnn, onnx_runtime, openvino, pytorch, tensorrt
from rnnx.benchmarks.tuning import Disagreement, PeerFailure, Setting, agree, best_setting
from rnnx.benchmarks.workload import Workload
from rnnx.runtime.bundle.reader import Bundle
from rnnx.runtime.engines.gpu.device_inputs import DeviceEngine
from rnnx.runtime.engines.gpu.profiles import Profile
from rnnx.runtime.errors import Error, first_line
from rnnx.runtime.inputs.ragged import Array
from rnnx.runtime.model import Model


class PeerSet:
    """The peers of `models`, which are one bundle's engines. `stack` frees what they hold."""

    def __init__(
        self, stack: contextlib.ExitStack, bundle: Bundle, models: list[Model], threads: int
    ) -> None:
        self.manifest = bundle.manifest
        quantized = self.manifest.precision == "int8"
        # An int8 bundle's graph and weights are fp32, and so are the peers that run them.
        if quantized:
            bundle = replace(bundle, manifest=replace(self.manifest, precision="fp32"))
        self._bundle = bundle
        self._methods: dict[str, dict[str, Method]] = {}
        self._optional: dict[str, str] = {}  # The title of each peer whose failure is no error.
        self.absent: dict[str, str] = {}  # Why each peer is left out, by its title.
        self.int8: set[str] = set()
        self.on_gpu: set[str] = set()  # The names of both engines and peers.
        self.onnx_runtime: str | None = None  # The name of the peer that runs `model.onnx`.
        self.chosen: dict[str, Setting] = {}  # Each peer's setting at the latest batch size.
        self.timer: GpuTimer | None = None
        stack.enter_context(pytorch.using_settings(threads))
        for model in models:
            if isinstance(engine := model.executor.engine, DeviceEngine):
                self.timer = self.timer or GpuTimer(stack.enter_context(engine.gpu.opened()))
                self.timer.watch(engine)
                self.on_gpu.add(model.engine)
        has_cpu_engine = len(self.on_gpu) < len(models)
        if self.timer:
            self.on_gpu |= self._add("cuDNN", cudnn.methods, self.timer)
        if has_cpu_engine:
            self.onnx_runtime, methods = onnx_runtime.methods(bundle, threads)
            self._methods[self.onnx_runtime] = methods
            # A user's module is not in its bundle, so PyTorch has at best a description of it.
            self._add("PyTorch", pytorch.methods, threads, may_fail=not self.manifest.built_in)
            self._add("OpenVINO", openvino.methods, threads)
            if quantized:
                self.int8 = self._add("ONNX Runtime int8", onnx_runtime.int8_methods, threads)

    def _add(
        self, title: str, create: Callable[[Bundle, Any], Peer], option: Any, may_fail: bool = True
    ) -> set[str]:
        """Adds a peer and returns its name, or records why it is unavailable and returns none."""
        try:
            name, methods = create(self._bundle, option)
        except Exception as error:  # The peers' exceptions share no narrower base.
            if not may_fail:
                raise
            self.absent[title] = str(error) if isinstance(error, Error) else first_line(error)
            return set()
        self._methods[name] = methods
        if may_fail:
            self._optional[name] = title
        return {name}

    def _expected(self, model: Model, rows: list[Array]) -> list[Array]:
        """Returns the answers that peers must give: the engine's, or for int8 the fp32 graph's."""
        spec = self.manifest.outputs[0]
        first = model.run(model_inputs(self.manifest, rows))[spec.name]
        ours = list(first if spec.role == "step" else spec.rows_first(first))
        if self.manifest.precision != "int8":
            return ours
        (method,) = next(iter(self._methods.values())).items()
        padded, _ = Setting(self._bundle.manifest, *method, 32, 0.0).answers(rows)
        exact = [np.ravel(answer)[: own.size] for answer, own in zip(padded, ours, strict=True)]
        if not agree(ours, exact, "int8"):
            raise Disagreement(
                f"engine {model.engine} in int8 is far from the fp32 answers on these rows, so "
                "nothing was timed; export in fp32"
            )
        return exact

    @contextlib.contextmanager
    def tuned(
        self, model: Model, workload: Workload, size: int, budget: float
    ) -> Iterator[dict[str, Setting]]:
        """Yields each peer's fastest setting at this batch size, checked against `model`."""
        manifest, sample = self._bundle.manifest, workload.turn(0, size)
        expected = self._expected(model, sample[0])
        with contextlib.ExitStack() as stack:
            peers = {}
            if self.timer and "trt" in self.on_gpu:
                largest = Profile(size, manifest.padding.pad_to or max(map(len, workload.rows)))
                plain = tensorrt.plain(self._bundle, self.timer.gpu.index, largest, self.timer)
                try:
                    name, method = stack.enter_context(plain)
                    setting = Setting(manifest, "padded", method, size, 0.0)
                    setting.check(name, sample[0], expected)
                except Error as error:
                    self.absent[f"TensorRT on the plain graph at batch {size}"] = str(error)
                else:
                    peers[name] = setting
                    self.on_gpu.add(name)
            for name in self._methods:
                if best := self._best_setting(name, sample, expected, budget):
                    peers[name] = self.chosen[name] = best
            yield peers

    def _best_setting(
        self, name: str, sample: list[list[Array]], expected: list[Array], budget: float
    ) -> Setting | None:
        """Tunes a peer. A method that fails is left out, and the peer goes on with its others."""
        methods, on_gpu = dict(self._methods[name]), name in self.on_gpu
        held_to = self.manifest if name in self.int8 else self._bundle.manifest
        while methods:
            try:
                return best_setting(name, methods, held_to, sample, expected, budget, on_gpu)
            except PeerFailure as error:
                if name not in self._optional:
                    raise
                del methods[error.method_name]
                part = f" ({error.method_name})" if len(self._methods[name]) > 1 else ""
                self.absent[f"{self._optional[name]}{part} at batch {len(sample[0])}"] = str(error)
        return None
