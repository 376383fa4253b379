"""The fused engines, `cpu` and `cuda`, through the C interface that they share."""

import contextlib
import ctypes
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rnnx.runtime import native
from rnnx.runtime.bundle.manifest import Layer, Manifest, Network, TensorSpec
from rnnx.runtime.bundle.reader import WEIGHTS, Bundle
from rnnx.runtime.engines.base import Engine
from rnnx.runtime.errors import EngineError, Unavailable
from rnnx.runtime.inputs.ragged import Array, Batch, Outputs, Ragged


def target_of(options: native.Options) -> str:
    """Returns what the engine runs on, which it learns by opening a one-unit model."""
    layer: Layer = {"cell": "gru", "hidden": 1, "directions": 1, "merge": "concat"}
    network: Network = {
        "input": "x",
        "output": "y",
        "input_size": 1,
        "layers": [layer],
        "head": "final",
    }
    weights = {
        f"layers.0.forward.{matrix}.{part}": np.zeros(3, np.float32)
        for matrix in ("input", "recurrent")
        for part in ("weight", "bias")
    }
    try:
        return model_target(create_model(network, "fp32", weights, options))
    except EngineError as error:
        raise Unavailable(str(error)) from error


def create_model(
    network: Network, precision: str, weights: dict[str, Array], options: native.Options
) -> native.Handle:
    """Opens a fused engine on a network description and weights that are in Python's memory."""
    tensors = (native.Tensor * len(weights))()
    for index, (name, weight) in enumerate(weights.items()):
        dtype = native.DTYPES.get(weight.dtype.name, 0)
        tensors[index] = native.Tensor(name.encode(), dtype, native.address(weight), weight.size)
    library = native.library()
    arguments = json.dumps(network).encode(), precision.encode(), tensors, len(tensors), options
    return native.Handle(library.rnnx_model_create, library.rnnx_model_free, *arguments)


def model_target(model: native.Handle) -> str:
    target: bytes = native.library().rnnx_model_get_info(model.pointer).contents.target
    return target.decode()


class FusedEngine(Engine):
    def __init__(self, bundle: Bundle, options: native.Options) -> None:
        manifest = self.manifest = bundle.manifest
        network, library = manifest.fused_network, native.library()
        if opened := bundle.native_handle:
            create = library.rnnx_model_create_from_bundle
            self.model = native.Handle(create, library.rnnx_model_free, opened.pointer, options)
        else:
            weights = bundle.tensors(WEIGHTS)
            self.model = create_model(network, manifest.precision, weights, options)
        self.target = model_target(self.model)
        self._idle: list[Session] = []

    def run(self, batch: Batch, streams: bytes | None = None) -> Outputs:
        """If `streams` has the address of a native stream for each row, this is a push."""
        session = self._take()  # `session()` costs a microsecond, which matters at batch size 1.
        outputs = session.run(batch, streams)
        self._idle.append(session)
        return outputs

    def push_one(self, stream: bytes, chunk: Array) -> dict[str, Array] | None:
        """Pushes one chunk of the input's dtype and shape. Returns None if the library refuses."""
        session = self._take()
        outputs = session.push_one(stream, chunk)
        self._idle.append(session)
        return outputs

    @contextlib.contextmanager
    def session(self) -> Iterator["Session"]:
        session = self._take()
        yield session
        self._idle.append(session)

    def _take(self) -> "Session":
        try:  # pop and append are atomic, so callers need no lock.
            return self._idle.pop()
        except IndexError:
            return Session(self.model, self.manifest)


class _Call(NamedTuple):
    tensors: tuple[Any, ...]  # The arguments that pass the input and the outputs.
    # Each output's name, whether it is per step, the shape of its items, and its struct.
    slots: list[tuple[str, bool, tuple[int, ...], native.Tensor]]


class Session:
    """One caller's native working memory, and the tensor structs that each run fills in."""

    def __init__(self, model: native.Handle, manifest: Manifest) -> None:
        library = native.library()
        # Indexing gives the function without `argtypes`, whose conversions cost a microsecond.
        self._run, self._push = library["rnnx_session_run"], library["rnnx_session_push"]
        self._rows = ctypes.c_int64()
        self._handle = native.Handle(
            library.rnnx_session_create, library.rnnx_session_free, model.pointer
        )
        self._manifest, self._name = manifest, manifest.sequence.name
        self._inputs = _structs([manifest.sequence])
        self._input = self._inputs[0]
        self._leading = self._handle.pointer, self._rows
        self._calls: dict[tuple[str, ...] | None, _Call] = {}  # For each choice of outputs.
        self._one_row = (ctypes.c_int64 * 2)()  # The offsets of `push_one`.
        self._one_row_address = ctypes.addressof(self._one_row)

    def run(self, batch: Batch, streams: bytes | None = None) -> Outputs:
        steps: Any = batch.tensors[self._name]
        values, offsets = steps.values, steps.offsets
        rows = self._rows.value = len(offsets) - 1
        self._input.values = native.address(values)
        self._input.size = values.size
        self._input.offsets = native.address(offsets)
        tensors, slots = self._calls.get(batch.wanted) or self._plan(batch.wanted)
        outputs: Outputs = {}
        for name, per_step, shape, struct in slots:
            out = np.empty((len(values) if per_step else rows, *shape), np.float32)
            struct.values = native.address(out)
            struct.size = out.size
            outputs[name] = Ragged(out, offsets) if per_step else out
        if streams is None:
            native.check(self._run(*self._leading, *tensors))
        else:
            native.check(self._push(*self._leading, streams, *tensors))
        return outputs

    def push_one(self, stream: bytes, chunk: Array) -> dict[str, Array] | None:
        # A network that streams has one output, since attention cannot stream.
        tensors, ((name, per_step, shape, struct),) = self._calls.get(None) or self._plan(None)
        chunk, source = np.ascontiguousarray(chunk), self._input
        self._rows.value = 1
        self._one_row[1] = steps = len(chunk)
        source.values, source.size = native.address(chunk), chunk.size
        source.offsets = self._one_row_address
        out = np.empty((steps, *shape) if per_step else shape, np.float32)
        struct.values, struct.size = native.address(out), out.size
        return None if self._push(*self._leading, stream, *tensors) else {name: out}

    def enqueue(self, addresses: Sequence[int], lengths: Array, padded: int, stream: int) -> None:
        """Queues a batch on a CUDA stream, from the GPU addresses of the input and the outputs.

        Each row takes up `padded` steps there, or only its own length if `padded` is 0.
        """
        offsets = np.concatenate([[0], np.cumsum(lengths)], dtype=np.int64)
        rows = self._rows.value = len(lengths)
        self._input.offsets = native.address(offsets)
        tensors, slots = self._calls.get(None) or self._plan(None)
        specs = [self._manifest.sequence, *self._manifest.outputs]
        structs = [self._input, *(struct for *_, struct in slots)]
        for spec, struct, address in zip(specs, structs, addresses, strict=True):
            items = (rows * padded or int(offsets[-1])) if spec.role == "step" else rows
            struct.values, struct.size = address, items * math.prod(spec.item_shape)
        enqueue = native.library().rnnx_session_enqueue
        native.check(enqueue(*self._leading, *tensors, padded, stream))

    def wait(self) -> None:
        native.check(native.library().rnnx_session_wait(self._handle.pointer))

    def _plan(self, wanted: tuple[str, ...] | None) -> _Call:
        specs = self._manifest.chosen_outputs(wanted)
        structs = _structs(specs)
        slots = [
            (spec.name, spec.role == "step", spec.item_shape, struct)
            for spec, struct in zip(specs, structs, strict=True)
        ]
        tensors = self._inputs, ctypes.c_size_t(1), structs, ctypes.c_size_t(len(specs))
        return self._calls.setdefault(wanted, _Call(tensors, slots))


def _structs(specs: list[TensorSpec]) -> ctypes.Array[native.Tensor]:
    return (native.Tensor * len(specs))(
        *(native.Tensor(spec.name.encode(), native.DTYPES[spec.dtype]) for spec in specs)
    )
