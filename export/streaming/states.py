"""Adds the inputs and outputs through which a graph passes its states from chunk to chunk.

A state is `[batch, size]` in float32 and starts as zeros, whatever the value that it holds.
"""

import collections
import functools
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from rnnx.export.graph.axes import Axes
from rnnx.export.graph.emitter import Emitter
from rnnx.export.graph.recording import Obstacle
from rnnx.runtime.bundle.manifest import TensorSpec

STARTED = "started"
_FLOAT = ir.DataType.FLOAT


class LiftedStates:
    def __init__(self, graph: ir.Graph, op: Emitter, rows: int) -> None:
        """`rows` is the size of the batch that the shapes of all `Axes` are for."""
        self._graph, self._op, self._rows = graph, op, rows
        self._taken = {value.name for value in (*graph.inputs, *graph.outputs)}
        self._numbers = collections.Counter[str]()
        self._states: list[tuple[ir.Value, ir.Value]] = []

    def new_name(self, kind: str) -> str:
        self._numbers[kind] += 1
        return f"{kind}.{self._numbers[kind] - 1}"

    def carry(
        self, name: str, like: Axes, initial: ir.Value | None = None
    ) -> tuple[ir.Value, Callable[[ir.Value], None]]:
        """Returns a state's value before the chunk, and a function that takes its value after it.

        `initial` is its value in the first chunk, if that is not zero. It must broadcast to `like`.
        """
        if like.batch is None and self._rows > 1:
            raise Obstacle("it keeps a value from step to step that all rows of a batch share")
        op, shape = self._op, list(like.shape)
        order = sorted(range(len(shape)), key=lambda axis: axis != like.batch)
        reordered = order != sorted(order)
        if like.batch is not None:
            shape[like.batch] = -1
        size = math.prod(like.shape) // self._rows
        given = self._tensor(name, size)
        value = op.Reshape(given, [shape[axis] for axis in order])
        value = op.Transpose(value, perm=np.argsort(order).tolist()) if reordered else value
        value = value if like.dtype == _FLOAT else op.cast(value, like.dtype)
        if initial is not None:
            value = op.Where(self.has_started(like), value, initial)

        def keep(following: ir.Value) -> None:
            following = following if like.dtype == _FLOAT else op.cast(following, _FLOAT)
            following = op.Transpose(following, perm=order) if reordered else following
            self._states.append((given, op.Reshape(following, [-1, size])))

        return value, keep

    def has_started(self, like: Axes) -> ir.Value:
        """Returns which rows have had a chunk, in a shape that broadcasts over these axes."""
        op, started = self._op, self._started
        if like.batch is not None and (entries := like.shape[like.batch] // self._rows) > 1:
            started = op.Expand(started, [1, entries])
        shape = [-1 if axis == like.batch else 1 for axis in range(len(like.shape))]
        return op.Less(0.0, op.Reshape(started, shape))

    def connect(self) -> tuple[list[TensorSpec], dict[str, str]]:
        """Adds the states to the graph. Returns their specs, and the output that feeds each."""
        if "_started" in vars(self):
            self._states.append((self._started, self._op.Max(self._started, 1.0)))
        specs, pairs = [], {}
        for given, following in self._states:
            assert given.shape is not None
            name, size = str(given.name), given.shape[1]
            assert isinstance(size, int)
            pairs[name] = following.name = self._unused(f"{name}.next")
            following.type, following.shape = given.type, given.shape
            self._graph.inputs.append(given)
            self._graph.outputs.append(following)
            specs.append(TensorSpec(name, "row", "float32", ["batch", size]))
        return specs, pairs

    @functools.cached_property
    def _started(self) -> ir.Value:
        return self._tensor(STARTED, 1)

    def _tensor(self, name: str, size: int) -> ir.Value:
        return ir.val(self._unused(name), _FLOAT, ["batch", size])

    def _unused(self, name: str) -> str:
        return self._unused(f"stream.{name}") if name in self._taken else name
