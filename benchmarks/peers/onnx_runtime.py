"""ONNX Runtime on the bundle's graph, called directly, as exported or with its dynamic int8."""

import logging
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from rnnx.benchmarks.feeds import graph_feed
from rnnx.benchmarks.peers import Peer
from rnnx.runtime.bundle.reader import GRAPH, Bundle
from rnnx.runtime.engines.ort import Graph, import_onnxruntime
from rnnx.runtime.errors import Unavailable
from rnnx.runtime.inputs.ragged import Array


def methods(bundle: Bundle, threads: int) -> Peer:
    graph = Graph(bundle.files[GRAPH], threads)
    run, first = graph.session.run, bundle.manifest.outputs[0]
    outputs = [spec.name for spec in bundle.manifest.outputs]

    def prepare(x: Array, lengths: Array) -> Callable[[], Array]:
        feed = graph_feed(bundle.manifest, x, lengths)
        if first.batch_axis or (first.time_axis or 0) > 1:
            return lambda: first.rows_first(run(outputs, feed)[0])
        return lambda: run(outputs, feed)[0]

    return f"ONNX Runtime {graph.version}", {
        "sequence_lens" if bundle.manifest.built_in else "padded": prepare
    }


def int8_methods(bundle: Bundle, threads: int) -> Peer:
    nodes = ir.from_proto(onnx.load_from_string(bundle.files[GRAPH])).graph.all_nodes()
    if any(node.op_type == "GRU" for node in nodes):
        raise Unavailable("it cannot quantize a GRU")
    quantized = replace(bundle, files={GRAPH: _quantized(bundle.files[GRAPH])})
    name, found = methods(quantized, threads)
    return f"{name} int8", found


def _quantized(graph: bytes) -> bytes:
    import_onnxruntime()  # This comes first, since it turns the telemetry off.
    from onnxruntime.quantization import quantize_dynamic

    # The quantizer logs advice to the root logger, which adds a handler if it has none.
    logging.root.addHandler(quiet := logging.NullHandler())
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, GRAPH)
            # Without VNNI, full-range weights overflow its 16-bit sums. The speed is the same.
            quantize_dynamic(onnx.load_from_string(graph), path, ["LSTM"], reduce_range=True)
            return path.read_bytes()
    finally:
        logging.root.removeHandler(quiet)
