"""Finds the fastest graph with our kernels in it that passes the gate, in a bundle's precision."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from rnnx.export.graph.variants import PLAIN, KernelGraph, Variants
from rnnx.export.parity.gate import ARITHMETICS, Column
from rnnx.runtime.bundle.lowered_graph import with_weights
from rnnx.runtime.bundle.manifest import Kernels

_log = logging.getLogger("rnnx")

# Runs a complete kernel graph on the probes, and holds it to a precision's tolerance.
Check = Callable[[bytes, str], Column]


class KernelProof(NamedTuple):
    """`file` and `kernels` are None if no graph passed, and `column` then shows the failure."""

    obstacle: str  # Why recurrent nodes were left as they are, or empty if none was.
    column: Column | None = None
    file: bytes | None = None
    kernels: Kernels | None = None


def prove_kernels(
    variants: Variants, precision: str, check: Check, with_lengths: ir.Model | None = None
) -> KernelProof:
    """`with_lengths` is a form of the graph that takes `KERNEL_LENGTHS`, which is tried first."""
    if variants.rewritable is None:
        return KernelProof("the graph's opset is too old")
    if with_lengths is not None:
        graph = variants.kernel_graph(with_lengths)
        if (exact := check(graph.exact(), "fp32")).passed:
            return _in_precision(graph, exact, variants, precision, check, lengths=True)
        _log.info("rows of unequal lengths cannot run together\n%s", exact.failure)
    graph = variants.kernel_graph(variants.rewritable)
    if not graph.layers and not graph.products:
        return KernelProof("; ".join(graph.obstacles) or "the model has no LSTM, GRU or RNN layer")
    if (exact := check(graph.exact(), "fp32")).passed:
        return _in_precision(graph, exact, variants, precision, check, lengths=False)
    _log.warning(
        "the graph with rnnx's kernels fails parity and is left out, so ONNX Runtime will run the "
        "plain graph, which is slower\n%s",
        exact.failure,
    )
    return KernelProof("the graph with rnnx's kernels fails parity")


def _in_precision(
    graph: KernelGraph,
    column: Column,
    variants: Variants,
    precision: str,
    check: Check,
    lengths: bool,
) -> KernelProof:
    for arithmetic in ARITHMETICS[precision]:
        file = graph.file(arithmetic)
        if precision != "fp32":
            column = check(with_weights(file, variants.runnable[PLAIN]), precision)
        if column.passed:
            kernels = Kernels(layers=graph.layers, arithmetic=arithmetic, lengths=lengths)
            return KernelProof("; ".join(graph.obstacles), column, file, kernels)
        _log.info("rnnx's kernels fail parity in the arithmetic %s", arithmetic)
    return KernelProof(f"the graph with rnnx's kernels fails parity in {precision}", column)
