"""Finds the transposes, reshapes and lookups around a recurrent node that our operator can absorb.

The operator reads and writes its steps with strides, so their leading axes may be in any order.
An order is a string, with `t` for time, `b` for the batch and `d` for the direction.
"""

from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from rnnx.export.graph.layer import Layer

# These leave the elements in their order.
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity")
_RANDOM = ("Random", "Multinomial", "Bernoulli", "Dropout")
# The operator projects every row of a folded table at load. This limit is for all of a graph's.
_MOST_TABLE_BYTES = 256 << 20

Size = int | str | None  # A size, the name of a dynamic one, or None if nothing is known of it.


class Steps(NamedTuple):
    """A value that holds a layer's input or output steps, and the order of its leading axes."""

    value: ir.Value
    axes: str


class Layouts:
    """Answers from ONNX's shape inference. Where that proves nothing, nothing is absorbed."""

    def __init__(self, model: ir.Model) -> None:
        self._table_bytes_left = _MOST_TABLE_BYTES
        inferred = ShapeInferencePass(strict_mode=False)(model.clone()).model
        self._twins = {
            value: twin
            for node, copy in zip(model.graph.all_nodes(), inferred.graph.all_nodes(), strict=True)
            for value, twin in zip(node.outputs, copy.outputs, strict=True)
        }

    def input_of(self, layer: Layer) -> Steps:
        """Returns the earliest value from which only transposes and reshapes lead to the layer."""
        found = Steps(value := layer.x, "tb")
        while (node := value.producer()) and not node.domain and (source := node.inputs[0]):
            if node.op_type in _RESHAPES:
                sizes = self._sizes(found.value)
                if sizes and self._holds(source, sizes[:2], sizes[-1]):
                    found = Steps(source, found.axes)
            elif value is found.value and _permutation(node) == (1, 0, 2):
                found = Steps(source, found.axes[::-1])
            else:
                break
            value = source
        return found

    def lookup_of(self, layer: Layer, steps: ir.Value) -> tuple[ir.Value, ir.Value] | None:
        """Returns the table and the ids, if the steps are rows of a table that has room to fold."""
        node = steps.producer()
        if not node or node.op_type != "Gather" or node.domain or node.attributes.get_int("axis"):
            return None
        table, ids = node.inputs
        assert table is not None
        assert ids is not None
        sizes = self._sizes(table)
        if len(sizes) != 2 or not isinstance(sizes[0], int) or not is_constant(table):
            return None
        gates = len(layer.backward) * layer.gates * layer.units
        if 4 * sizes[0] * gates > self._table_bytes_left:
            return None
        self._table_bytes_left -= 4 * sizes[0] * gates
        return table, ids

    def output_of(self, layer: Layer) -> Steps:
        """Returns the last value to which only transposes and reshapes lead from the layer."""
        found = Steps(value := layer.node.outputs[0], "tdb")
        known = dict(zip("tb", self._sizes(layer.x), strict=False))
        directions = len(layer.backward)
        while not value.is_graph_output() and len(uses := value.uses()) == 1:
            ((node, place),) = uses
            if place or node.domain or node.graph is not layer.node.graph:
                break
            permutation, axes = _permutation(node), found.axes
            if node.op_type in _RESHAPES:
                order = axes.replace("d", "")
                adjacent = directions == 1 or axes.startswith(order)
                leading = [known.get(axis) for axis in order]
                if adjacent and self._holds(node.outputs[0], leading, directions * layer.units):
                    found = Steps(node.outputs[0], order)
            elif value is found.value and permutation[-1:] == (len(axes),):
                found = Steps(node.outputs[0], "".join(axes[axis] for axis in permutation[:-1]))
            else:
                break
            value = node.outputs[0]
        return found

    def dtype_of(self, layer: Layer) -> ir.DataType:
        return self._twins.get(layer.w, layer.w).dtype or layer.dtype

    def note_replacement(self, old: ir.Value, new: ir.Value) -> None:
        self._twins[new] = self._twins[old]

    def _holds(self, value: ir.Value, leading: list[Size], width: Size) -> bool:
        """Returns whether a reshape of `[*leading, width]` is proved to have that very shape.

        The number of elements is the same, so two equal sizes prove the third.
        """
        sizes, wanted = self._sizes(value), [*leading, width]
        if len(sizes) != 3 or len(wanted) != 3:
            return False
        return sum(a is not None and a == b for a, b in zip(sizes, wanted, strict=True)) >= 2

    def _sizes(self, value: ir.Value) -> list[Size]:
        shape = self._twins.get(value, value).shape
        return [size if isinstance(size, int) else size.value for size in shape or ()]


def is_constant(value: ir.Value) -> bool:
    """Returns whether a value is a weight, or is computed from weights alone."""
    pending, seen = [value], {value}
    while pending:
        if (node := (value := pending.pop()).producer()) is None:
            if value.is_graph_input() or not value.is_initializer():
                return False
            continue
        has_body = any(each.type == ir.AttributeType.GRAPH for each in node.attributes.values())
        if has_body or node.op_type.startswith(_RANDOM):
            return False
        pending += (unseen := {each for each in node.inputs if each is not None} - seen)
        seen |= unseen
    return True


def _permutation(node: ir.Node) -> tuple[int, ...]:
    return tuple(node.attributes.get_ints("perm", ())) if node.op_type == "Transpose" else ()
