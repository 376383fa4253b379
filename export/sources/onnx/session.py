"""Runs a graph on ONNX Runtime, to see its outputs and the values inside it."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from rnnx.export.graph.layer import RECURRENT
from rnnx.export.parity.probes import Feed
from rnnx.export.sources.base import InputRejected
from rnnx.runtime.engines.ort import Graph
from rnnx.runtime.errors import EngineError
from rnnx.runtime.inputs.ragged import Array

TOLERANCE = 1e-4  # How far rounding alone may move a row's result from one batch to another.
# ONNX Runtime's quantized LSTM takes its sequence, lengths and states in the same places.
RECURRENT_OR_QUANTIZED = (*RECURRENT, "DynamicQuantizeLSTM")


class Session:
    def __init__(self, model: ir.Model, watched: Iterable[ir.Value | None] = ()) -> None:
        """`values` also returns the `watched` values. Raises `EngineError` for an invalid graph."""
        proto = ir.to_proto(model)
        self._outputs = [value.name for value in proto.graph.output]
        inner = [str(value.name) for value in watched if value and not value.is_graph_input()]
        self._names = list(dict.fromkeys([*self._outputs, *inner]))
        for name in self._names[len(set(self._outputs)) :]:
            proto.graph.output.add(name=name)
        self._graph = Graph(proto.SerializeToString(), 1)

    def values(self, feed: Feed) -> Feed:
        """Returns the inputs, outputs and watched values by name, or raises `InputRejected`."""
        try:
            return feed | dict(zip(self._names, self._graph.run(feed, self._names), strict=True))
        except EngineError as error:
            raise InputRejected(str(error)) from error

    def run(self, feed: Feed) -> Feed:
        values = self.values(feed)
        return {name: values[name] for name in self._outputs}

    def attempt(self, feed: Feed) -> Feed | None:
        """Returns the outputs, or None if the graph rejects the inputs or an output is empty."""
        try:
            outputs = self.run(feed)
        except InputRejected:
            return None
        return outputs if all(values.size for values in outputs.values()) else None


class LayerSession(Session):
    """A session that also shows what each recurrent node outside a loop or branch is given."""

    def __init__(self, model: ir.Model) -> None:
        nodes = [node for node in model.graph if node.op_type in RECURRENT_OR_QUANTIZED]
        self._sequences = [value for node in nodes if (value := node.inputs[0])]
        self._lengths = [value for node in nodes for value in node.inputs[4:5] if value]
        super().__init__(model, [*self._sequences, *self._lengths])

    def steps(self, feed: Feed) -> list[int]:
        values = self.values(feed)
        return [values[str(value.name)].shape[0] for value in self._sequences]

    def rows(self, feed: Feed) -> list[int]:
        values = self.values(feed)
        return [values[str(value.name)].shape[1] for value in self._sequences]

    def lengths(self, feed: Feed) -> list[Array]:
        values = self.values(feed)
        return [values[str(value.name)] for value in self._lengths]


def agree(one: Array, other: Array) -> bool:
    return one.shape == other.shape and np.allclose(one, other, TOLERANCE, TOLERANCE, True)


def varied(session: Session, feed: Feed, seed: int) -> Feed:
    """Returns inputs of the same shapes with other values, as far as the graph accepts them."""
    rng, floats, integers = np.random.default_rng(seed), {}, {}
    for name, values in feed.items():
        if values.dtype.kind == "f":
            moved = values * rng.uniform(0.5, 1, values.shape) + rng.uniform(0, 0.5, values.shape)
            floats[name] = np.asarray(moved, values.dtype)
        elif values.dtype.kind == "i":  # Lengths stay within the row, and ids within the table.
            most = max(int(values.max()), min(values.ndim, 2))
            integers[name] = rng.integers((most + 1) // 2, most + 1, values.shape, values.dtype)
    choices = feed | floats | integers, feed | floats
    return next((each for each in choices if session.attempt(each)), feed)


def resized(feed: Feed, axes: Iterable[tuple[str, int]], size: int) -> Feed:
    """Returns the inputs with these axes cut to `size`, or repeated until they reach it."""
    feed = dict(feed)
    for name, axis in axes:
        feed[name] = feed[name].take(np.arange(size), axis, mode="wrap")
    return feed
