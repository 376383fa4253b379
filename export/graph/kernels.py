"""Puts our own operator in the place of recurrent nodes. See docs/kernels-in-graphs.md."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from rnnx.export.graph.emitter import Emitter
from rnnx.export.graph.kernel_layouts import Layouts, Steps, is_constant
from rnnx.export.graph.layer import Layer, layers_in
from rnnx.export.graph.layer_names import layer_of

DOMAIN, OPERATOR = "rnnx", "Recurrence"

_FLOAT = ir.DataType.FLOAT
# For each kind of node, the operator's cells and their activations. The first is ONNX's default.
_CELLS = {
    "LSTM": {"lstm": ["sigmoid", "tanh", "tanh"]},
    "GRU": {"gru": ["sigmoid", "tanh"]},
    "RNN": {"tanh": ["tanh"], "relu": ["relu"]},
}


class Swap(NamedTuple):
    layers: list[str]  # A description of each node that was replaced.
    obstacles: list[str]  # For each node that was left, the reason.


def swap_in_kernels(model: ir.Model) -> Swap:
    """Replaces every recurrent node that the operator can compute, even in loops and branches.

    The model must be at opset 11 or later. It then computes what it did before, in fp32.
    """
    RemoveUnusedNodesPass()(model)  # An output that nothing reads must not be computed.
    layouts, swap = Layouts(model), Swap([], [])
    for layer in layers_in(model):
        layer.dtype = layouts.dtype_of(layer)
        if reason := _obstacle(layer):
            if (obstacle := f"{layer_of(layer.node)} {reason}") not in swap.obstacles:
                swap.obstacles.append(obstacle)  # A layer of PyTorch's may be several nodes.
        else:
            swap.layers.append(_replace(layer, layouts))
    model.opset_imports[DOMAIN] = 1
    RemoveUnusedNodesPass()(model)
    return swap


def set_arithmetic(model: ir.Model, arithmetic: str) -> None:
    for node in model.graph.all_nodes():
        if node.domain == DOMAIN:
            node.attributes["arithmetic"] = ir.AttrString("arithmetic", arithmetic)


def _cell(layer: Layer) -> str | None:
    """Returns the operator's cell that has the node's activations in each direction, if any has."""
    given = [name.lower() for name in layer.attributes.get("activations", ())]
    for cell, usual in _CELLS[layer.node.op_type].items():
        if given in ([], usual, 2 * usual):
            resets_first = cell == "gru" and not layer.attributes.get("linear_before_reset")
            return "gru-reset-first" if resets_first else cell
    return None


def _obstacle(layer: Layer) -> str | None:
    attributes = layer.attributes
    if layer.dtype not in (_FLOAT, ir.DataType.FLOAT16):
        return f"computes in {layer.dtype.name.lower()}"
    if _cell(layer) is None:
        return f"has the activations {', '.join(attributes['activations'])}"
    if layer.peepholes is not None:
        return "has peepholes"
    if "clip" in attributes:
        return "clips its gates"
    if options := [name for name in ("input_forget", "layout") if attributes.get(name)]:
        return f"has {options[0]}=1"
    if not all(is_constant(each) for each in (layer.w, layer.r, layer.bias) if each is not None):
        return "has weights that depend on the model's inputs"
    return None


def _described(layer: Layer) -> str:
    direction = layer.attributes.get("direction", "forward")
    return f"{layer_of(layer.node)}: {direction} {layer.node.op_type} of {layer.units} units"


def _replace(layer: Layer, layouts: Layouts) -> str:
    """Replaces one node, and returns its description."""
    node, directions = layer.node, len(layer.backward)
    op = Emitter.replacing(node, "kernel", _FLOAT)
    source = layouts.input_of(layer)
    lookup = layouts.lookup_of(layer, source.value)
    target = layouts.output_of(layer) if layer.uses_output(0) else Steps(node.outputs[0], "tdb")

    def single(value: ir.Value | None) -> ir.Value | None:
        return value if value is None or layer.dtype == _FLOAT else op.cast(value, _FLOAT)

    zeros = np.zeros((directions, 2 * layer.gates * layer.units), np.float32)
    inputs = [single(each) for each in (lookup[0] if lookup else source.value, layer.w, layer.r)]
    inputs += [single(layer.bias) or op.Constant(value=ir.tensor(zeros)), layer.lengths]
    inputs += [single(state) for state in (*layer.initial_states, None)[:2]]
    inputs += [op.cast(lookup[1], ir.DataType.INT64)] if lookup else []
    attributes = {
        "cell": _cell(layer),
        "direction": layer.attributes.get("direction", "forward"),
        "arithmetic": "fp32",
        "input_axes": source.axes,
        "output_axes": target.axes,
    }
    outputs = op.node(OPERATOR, inputs, attributes, len(node.outputs))
    op.nodes[-1].domain = DOMAIN

    # ONNX Runtime cannot infer the shapes of a custom operator's outputs.
    width = layer.units * (1 if "d" in target.axes else directions)
    shapes = [[*(directions if axis == "d" else None for axis in target.axes), width]]
    shapes += [[directions, None, layer.units]] * 2
    replaced = {}
    for index, (old, new) in enumerate(
        zip([target.value, *node.outputs[1:]], outputs, strict=True)
    ):
        if not layer.uses_output(index):
            new.name = ""
            continue
        new.dtype, new.shape = _FLOAT, ir.Shape(shapes[index])
        replaced[old] = new if layer.dtype == _FLOAT else op.cast(new, layer.dtype)
    node.prepend(op.nodes)
    for old, new in replaced.items():
        new.name, new.shape = old.name, old.shape or new.shape
        layouts.note_replacement(old, new)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    return _described(layer) + (", with its embedding" if lookup else "")
