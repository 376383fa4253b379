"""Builds each form of a user's graph that an engine runs, and puts them all through the gate."""

import logging
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import safetensors.numpy

from rnnx.export.fusion.from_graph import describe_graph
from rnnx.export.fusion.terms import NotFusable
from rnnx.export.graph.layer import RECURRENT
from rnnx.export.graph.lengths import with_lengths
from rnnx.export.graph.variants import Variants
from rnnx.export.kernel_proof import prove_kernels
from rnnx.export.parity.gate import Column, Gate
from rnnx.runtime.bundle.reader import KERNEL_GRAPH, LOWERED_GRAPH, WEIGHTS, Bundle
from rnnx.runtime.engines.trt.builder import why_not_buildable
from rnnx.runtime.engines.trt.trial import why_not_buildable_apart
from rnnx.runtime.errors import InputError

_log = logging.getLogger("rnnx")


def proven_bundle(gate: Gate, graph: ir.Model, precision: str) -> Bundle:
    """Returns a draft bundle of a traced fp32 graph, or raises `ParityError`."""
    variants = Variants(graph, precision)
    draft, columns = gate.check_graphs(variants)
    gate.require(columns)
    try:
        draft, column = _fused(gate, draft, graph)
        if precision != "fp32":
            draft, column = gate.check_fused(draft, precision)
        fused = [column]
        gate.require(columns + fused)
    except NotFusable as reason:
        _log.info("a graph engine will run this model, and not the fused ones: %s", reason)
        draft, fused = _unsupported_by("fused", str(reason), draft), []
    draft, kernels = with_kernels(gate, draft, variants)
    draft = gate.with_findings(draft, columns + kernels + fused)
    return draft if precision == "int8" else _tried_on_tensorrt(draft, graph)


def with_kernels(gate: Gate, draft: Bundle, variants: Variants) -> tuple[Bundle, list[Column]]:
    """Adds the graph with our kernels in it, if it passes. Returns its column for the report too.

    A bundle can do without that graph, unless nothing else would compute in int8.
    """
    manifest = draft.manifest
    ragged = None
    if not manifest.padding.ignored and variants.rewritable is not None:
        ragged = with_lengths(variants.rewritable, manifest, gate.draw)
    proof = prove_kernels(variants, manifest.precision, gate.check_kernels, ragged)
    if proof.obstacle:
        draft = _unsupported_by("kernels", proof.obstacle, draft)
    if manifest.precision == "int8" and manifest.network is None:
        if proof.column is None or (proof.kernels and not proof.kernels["layers"]):
            raise InputError(
                "int8 is for the recurrent layers that rnnx's own kernels run, and "
                f"{proof.obstacle or 'the model has none'}; export in fp32"
            )
        if proof.file is None:
            return draft, [proof.column]
    if proof.column is None:
        return draft, []
    if proof.file is None:
        _log.warning("%s, and is left out\n%s", proof.obstacle, proof.column.failure)
        return draft, []
    manifest = replace(draft.manifest, kernels=proof.kernels)
    return Bundle(manifest, {**draft.files, KERNEL_GRAPH: proof.file}), [proof.column]


def _fused(gate: Gate, draft: Bundle, graph: ir.Model) -> tuple[Bundle, Column]:
    """Adds the graph's description for the fused engines, which must also pass the gate in fp32."""
    network, weights = describe_graph(graph, draft.manifest)
    stored = {name: np.ascontiguousarray(w, np.float32) for name, w in weights.items()}
    files = {**draft.files, WEIGHTS: safetensors.numpy.save(stored)}
    fused = Bundle(replace(draft.manifest, network=network), files)
    _, column = gate.check_fused(fused, "fp32")
    if not column.passed:
        raise NotFusable("; ".join(["the cpu engine fails the parity check", *column.problems[:1]]))
    return fused, column


def _tried_on_tensorrt(draft: Bundle, graph: ir.Model) -> Bundle:
    if "batch" in draft.manifest.obstacles:
        # TensorRT for RTX 1.7 never finishes compiling a loop over time for exactly one row.
        draft = draft.without(LOWERED_GRAPH)
        if any(node.op_type in ("Scan", "Loop", *RECURRENT) for node in graph.graph.all_nodes()):
            return _unsupported_by("trt", "it cannot compile a loop for a single row", draft)
    scans = [node for node in graph.graph.all_nodes() if node.op_type == "Scan"]
    if any(node.graph is not graph.graph for node in scans):
        # This is one row's loop over time in a loop over the rows, which it never finishes either.
        return _unsupported_by("trt", "it cannot compile a loop inside another", draft)
    why_not = why_not_buildable_apart if scans else why_not_buildable
    try:
        if not (reason := why_not(draft)):
            return draft
        if LOWERED_GRAPH in draft.files and not why_not(plain := draft.without(LOWERED_GRAPH)):
            message = "TensorRT takes only the plain graph of this model, which is slow: %s"
            _log.warning(message, reason)
            return plain
    except TimeoutError as error:
        reason = str(error)
    _log.warning("the trt engine cannot run this model: %s", reason)
    return _unsupported_by("trt", reason, draft)


def _unsupported_by(engine: str, reason: str, draft: Bundle) -> Bundle:
    reasons = {**draft.manifest.obstacles, engine: reason}
    return replace(draft, manifest=replace(draft.manifest, obstacles=reasons))
