"""Derives the graphs that a bundle stores, and those that only the gate runs, from a traced one."""

import logging
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from rnnx.export.graph import fp16
from rnnx.export.graph.emitter import OLDEST_OPSET, Emitter
from rnnx.export.graph.kernels import set_arithmetic, swap_in_kernels
from rnnx.export.graph.layer import layers_in
from rnnx.export.graph.lowering import lower_recurrent_nodes
from rnnx.export.graph.short_convolutions import multiply_short_convolutions
from rnnx.runtime.bundle.lowered_graph import with_weights
from rnnx.runtime.errors import InputError, first_line

_log = logging.getLogger("rnnx")

# The graphs' names, which are also their columns in the parity report.
PLAIN, LOWERED, ROUNDED, FP32, KERNELS = "graph", "lowered", "rounded", "fp32", "kernels"
# ONNX Runtime 1.24 to 1.26 ends the process if it applies this to some lowered graphs in fp16.
CRASHING_OPTIMIZERS = ("FuseFp16InitializerToFp32NodeTransformer",)


@dataclass(frozen=True)
class KernelGraph:
    """The graph with our operator in it. `layers` and `obstacles` are those of its `Swap`."""

    layers: list[str]
    obstacles: list[str]
    products: int  # How many short convolutions became matrix products.
    _model: ir.Model
    _plain: ir.Model

    def file(self, arithmetic: str) -> bytes:
        """Returns it as a bundle stores it, without the weights that the plain graph holds."""
        model, held = self._model.clone(), self._plain.graph.initializers
        set_arithmetic(model, arithmetic)
        op = Emitter("widened", ir.DataType.FLOAT)
        for name, weight in list(model.graph.initializers.items()):
            if name in held:
                del model.graph.initializers[name]
            elif (half := held.get(fp16.half_name(name))) is not None:
                del model.graph.initializers[name]
                weight.replace_all_uses_with(op.cast(ir.val(half.name), ir.DataType.FLOAT))
        model.graph.insert_before(model.graph[0], op.nodes)
        return _serialized(model)

    def exact(self) -> bytes:
        """Returns it complete and in fp32, with weights that were never rounded."""
        return _serialized(self._model)


class Variants:
    """`runnable` holds each graph by name, exactly as an engine would be given it.

    `lowered_file` is the lowered graph as a bundle stores it, without its weights. It is None for
    int8, which TensorRT does not run, and for a model with no recurrent node. `rewritable` is the
    fp32 graph as the passes need it, or None if it has an opset that they cannot take.
    """

    def __init__(self, traced: ir.Model, precision: str) -> None:
        self.lowered_file: bytes | None = None
        self.rewritable: ir.Model | None = None
        try:
            plain = _with_weights_at_top_level(traced)
            lowered = _at_rewritable_opset(plain)
        except (RuntimeError, ValueError, onnx.version_converter.ConvertError) as error:
            cause = (
                f"it cannot be rewritten ({first_line(error)}); "
                f"export the file again, at opset {OLDEST_OPSET} or later"
            )
            if precision == "fp16":
                raise InputError(f"the graph cannot be put in fp16, since {cause}") from error
            _log.warning("the graph will be slow on TensorRT, since %s", cause)
            self.runnable = {PLAIN: _serialized(traced)}
            return
        self.runnable = {PLAIN: _serialized(plain)}
        self.rewritable, self._plain = lowered.clone(), plain
        if precision == "int8":
            return
        if precision == "fp16":
            if not fp16.convert_to_fp16(lowered):
                _log.warning("the model has no recurrent layer, so its graph stays in fp32")
            self._plain = plain = lowered.clone()
            fp16.remove_fp16_lengths(plain)
            self.runnable = {FP32: self.runnable[PLAIN], PLAIN: _serialized(plain, prune=True)}
        if any(layers_in(lowered)):
            lower_recurrent_nodes(lowered)
            common.RemoveUnusedNodesPass()(lowered)
            self.lowered_file = _serialized(_without_weights(lowered.clone(), plain))
            self.runnable[LOWERED] = with_weights(self.lowered_file, self.runnable[PLAIN])
        if precision == "fp16":
            fp16.round_after_every_operation(lowered)
            self.runnable[ROUNDED] = _serialized(lowered)

    def kernel_graph(self, model: ir.Model) -> KernelGraph:
        """`model` is `rewritable`, or what an exact pass made of a copy of it."""
        model = model.clone()
        products = multiply_short_convolutions(model)
        return KernelGraph(*swap_in_kernels(model), products, model, self._plain)


def _with_weights_at_top_level(traced: ir.Model) -> ir.Model:
    """Returns a copy whose weights are initializers of the main graph, where a name finds them."""
    model = traced.clone()
    model.ir_version = max(model.ir_version, 4)  # Before that, initializers had to be inputs too.
    if "ai.onnx" in model.opset_imports:  # This is another spelling of the default domain.
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    common.InlinePass()(model)
    common.LiftConstantsToInitializersPass()(model)
    common.LiftSubgraphInitializersToMainGraphPass()(model)
    return model


def _at_rewritable_opset(model: ir.Model) -> ir.Model:
    if model.opset_imports.get("", OLDEST_OPSET) >= OLDEST_OPSET:
        return model.clone()
    return ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), OLDEST_OPSET))


def _without_weights(lowered: ir.Model, plain: ir.Model) -> ir.Model:
    """Turns each initializer that the plain graph also holds into an input of the same name."""
    for name in plain.graph.initializers:
        if (value := lowered.graph.initializers.pop(name, None)) is not None:
            value.const_value = None
            lowered.graph.inputs.append(value)
    return lowered


def _serialized(model: ir.Model, prune: bool = False) -> bytes:
    if prune:
        common.RemoveUnusedNodesPass()(model)
    return bytes(ir.to_proto(model).SerializeToString())
