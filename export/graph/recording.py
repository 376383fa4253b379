"""Runs a graph for the passes that learn about it from its inner values."""

import functools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from rnnx.export.graph.layer_names import place_of
from rnnx.export.parity.probes import Feed
from rnnx.runtime.engines.ort import import_onnxruntime
from rnnx.runtime.errors import first_line
from rnnx.runtime.inputs.ragged import Array


class Obstacle(Exception):
    """A pass cannot be applied to this graph. The message says why, for the user."""

    @classmethod
    def at(cls, node: ir.Node, reason: str) -> "Obstacle":
        return cls(f"{place_of(node)} {reason}")


def recorder(model: ir.Model, names: Iterable[str] | None = None) -> Callable[[Feed], Feed]:
    """Returns a function that runs a graph, and gives these values, or all of its tensors."""
    if names is None:
        names = [str(v.name) for node in model.graph for v in node.outputs if v.name]
    proto, names = ir.to_proto(model), list(names)
    del proto.graph.output[:], proto.graph.value_info[:]
    for name in names:
        proto.graph.output.add(name=name)
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    data = proto.SerializeToString()
    session = functools.cache(lambda: ort.InferenceSession(data, options, ["CPUExecutionProvider"]))

    def run(feed: Feed) -> Feed:
        try:
            results = zip(names, session().run(names, feed), strict=True)
        except Exception as error:  # ONNX Runtime's exceptions share no narrower base.
            raise Obstacle(f"its graph cannot be analysed ({first_line(error)})") from error
        return feed | {name: array for name, array in results if isinstance(array, np.ndarray)}

    return run


def inputs_of(node: ir.Node) -> Iterator[ir.Value]:
    """Yields a node's inputs, and the values that the nodes of its subgraphs read."""
    yield from filter(None, node.inputs)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            for inner in attribute.as_graph():
                yield from inputs_of(inner)


def is_close(got: Array, wanted: Array) -> bool:
    """Returns whether two runs of a node gave the same, apart from rounding."""
    if got.shape != wanted.shape or got.dtype.kind != "f" or not got.size:
        return np.array_equal(got, wanted)
    if np.array_equal(got, wanted):
        return True
    typical = float(np.median(np.abs(np.nan_to_num(wanted, posinf=0, neginf=0))))
    return np.allclose(got, wanted, 1e-3, 1e-4 * (1 + typical), equal_nan=True)
