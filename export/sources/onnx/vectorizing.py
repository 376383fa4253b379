"""Rewrites a graph that takes one row into one that takes any number, as `vmap` does a function.

Each value that depends on the inputs gains a new first axis for the rows, and each node is given
the axes or shapes that do the same work on every row. So it does not matter how the graph froze its
batch, or whether it had one. Convolutions and recurrent nodes take the rows in their batch axis.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from rnnx.export.graph.emitter import END, Emitter
from rnnx.export.parity.probes import Feed
from rnnx.export.sources.onnx.folding import OPSET
from rnnx.export.sources.onnx.session import Session
from rnnx.runtime.inputs.ragged import Array

_BROADCASTING = """Abs Acos Add And Asin Atan Cast Ceil Celu Clip Cos Cosh Div Dropout Elu Equal Erf
    Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less
    LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh ThresholdedRelu Where Xor"""
# These treat the entries of their first input's first axis apart.
_PER_ENTRY = """AveragePool BatchNormalization Conv ConvTranspose DepthToSpace Gemm
    GlobalAveragePool GlobalMaxPool GroupNormalization InstanceNormalization LpPool LRN MaxPool
    SpaceToDepth STFT"""
_REDUCING = """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare"""
# These work along the axis that an attribute names, whose default is given here.
_DEFAULT_AXES = {
    **dict.fromkeys(["ArgMax", "ArgMin", "Concat", "GatherElements", "Split"], 0),
    **dict.fromkeys(["Hardmax", "LayerNormalization", "LogSoftmax", "LpNormalization"], -1),
    **dict.fromkeys(["Softmax", "TopK"], -1),
    **dict.fromkeys(["DequantizeLinear", "QuantizeLinear"], 1),
}
_RECURRENT_BATCH_AXES = {0: 1, 4: 0, 5: 1, 6: 1}  # Of the sequence, the lengths and the states.


class NotVectorizable(Exception):
    """The graph has a node that cannot be given many rows. The message says which."""


def vectorized(model: ir.Model, batch_axes: Mapping[str, int], row: Feed) -> ir.Model:
    """Returns the graph for many rows. In `model` and its inputs `row`, every batch axis is 1."""
    if model.opset_imports[""] < OPSET:
        raise NotVectorizable(f"it cannot be converted to opset {OPSET}")
    model = model.clone()
    graph, nodes = model.graph, list(model.graph)
    seen = Session(model, [value for node in nodes for value in node.outputs if value.name])
    rewriter = _Rewriter(graph, batch_axes, seen.values(row))
    for node in nodes:
        rewriter.rewrite(node)
    outputs = [rewriter.output(value, batch_axes[str(value.name)]) for value in graph.outputs]
    graph.outputs[:] = outputs
    graph.extend(rewriter.op.nodes)
    graph.remove(rewriter.replaced)
    for node in rewriter.replaced:
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)
    graph.sort()
    return model


class _Rewriter:
    """A rule takes a node, and returns its outputs with the rows first."""

    def __init__(self, graph: ir.Graph, batch_axes: Mapping[str, int], seen: Feed) -> None:
        self.op = op = Emitter("rnnx/rows", ir.DataType.FLOAT)
        self.replaced: list[ir.Node] = []
        self._seen, first = seen, graph.inputs[0]
        self._rows = op.Gather(op.Shape(first), [batch_axes[str(first.name)]])
        self._batched = {}  # For each value that depends on the inputs, its form for many rows.
        # The values that also exist with all rows along their own first axis, in that form.
        self._stacked: dict[ir.Value | None, ir.Value] = {}
        for value in graph.inputs:
            axis = batch_axes[str(value.name)]
            self._batched[value] = op.Unsqueeze(
                self._moved(value, axis, 0, self._rank(value)), [axis + 1]
            )

    def rewrite(self, node: ir.Node) -> None:
        bodies = [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
        read = [*node.inputs, *(v for g in bodies for n in g.all_nodes() for v in n.inputs)]
        if not any(value in self._batched for value in read):
            return
        if node.domain or node.op_type not in _RULES:
            raise NotVectorizable(f"its {node.op_type} node cannot be given several rows")
        results = _RULES[node.op_type](self, node)
        self.replaced.append(node)
        if node.op_type != "Shape":
            self._batched |= zip(node.outputs, results, strict=True)
            return
        # All rows have one shape, so the nodes that read it stay as they are.
        if node.outputs[0].is_graph_output():
            raise NotVectorizable("one of its outputs is a shape")
        self._seen[str(results[0].name)] = self._seen[str(node.outputs[0].name)]
        node.outputs[0].replace_all_uses_with(results[0])

    def output(self, value: ir.Value, axis: int) -> ir.Value:
        rows_first = self.op.Squeeze(self._all_rows(value), [axis + 1])
        result = self._moved(rows_first, 0, axis, self._rank(value))
        result.name, value.name, result.type = value.name, result.name, value.type
        return result

    def broadcasting(self, node: ir.Node) -> Sequence[ir.Value]:
        if len(node.inputs) == len(node.outputs) == 1 and node.inputs[0] in self._stacked:
            return self.per_entry(node)  # An activation between convolutions needs no reshaping.
        rank, inputs = self._rank(node.outputs[0]), []
        for value in node.inputs:
            if value in self._batched:
                added, value = list(range(1, 1 + rank - self._rank(value))), self._batched[value]
                value = self.op.Unsqueeze(value, added) if added else value
            inputs.append(value)
        return self._emit(node, inputs)

    def mat_mul(self, node: ir.Node) -> Sequence[ir.Value]:
        left, right = node.inputs
        if right not in self._batched and self._rank(right) <= 2:
            return self._emit(node, self._inputs(node))
        self._require(node, min(self._rank(left), self._rank(right)) > 1)
        return self.broadcasting(node)

    def per_entry(self, node: ir.Node) -> Sequence[ir.Value]:
        self._require(node, not node.attributes.get_int("transA") and len(node.outputs) == 1)
        _, *others = self._inputs(node)
        (result,) = self._emit(node, [self._merged(node.inputs[0], 0), *others])
        self._stacked[node.outputs[0]] = result
        return [self._separated(result, 0, node.outputs[0])]

    def recurrent(self, node: ir.Node) -> Sequence[ir.Value]:
        inputs = [
            value and self._merged(value, _RECURRENT_BATCH_AXES[index])
            if index in _RECURRENT_BATCH_AXES
            else self._shared(node, value)
            for index, value in enumerate(node.inputs)
        ]
        return [
            self._separated(result, 1 if index else 2, old) if old.name else result
            for index, (result, old) in enumerate(
                zip(self._emit(node, inputs), node.outputs, strict=True)
            )
        ]

    def along_axis(self, node: ir.Node) -> Sequence[ir.Value]:
        joins = node.op_type in ("Concat", "GatherElements")
        inputs = list(map(self._all_rows, node.inputs)) if joins else self._inputs(node)
        axis = node.attributes.get_int("axis", _DEFAULT_AXES[node.op_type])
        return self._emit(node, inputs, axis=_after_rows(axis))

    def along_axes(self, node: ir.Node) -> Sequence[ir.Value]:
        """Rewrites a node whose axes are its second input, or before opset 18 an attribute."""
        data, axes = [*self._inputs(node), None][:2]
        if axes is not None:
            return self._emit(node, [data, self._axes_after_rows(self._value(axes))])
        self._require(node, not node.attributes.get_int("noop_with_empty_axes"))
        listed = node.attributes.get_ints("axes", range(self._rank(node.inputs[0])))
        shifted = [_after_rows(axis) for axis in listed]
        assert node.graph is not None
        if node.op_type == "ReduceSum" or node.graph.opset_imports[""] >= 18:
            return self._emit(node, [data, shifted])
        return self._emit(node, [data], axes=shifted)

    def transpose(self, node: ir.Node) -> Sequence[ir.Value]:
        order = node.attributes.get_ints("perm", range(self._rank(node.inputs[0]))[::-1])
        return self._emit(node, self._inputs(node), perm=[0, *(axis + 1 for axis in order)])

    def reshape(self, node: ir.Node) -> Sequence[ir.Value]:
        data, shape = self._inputs(node)
        rows = self._rows if node.attributes.get_int("allowzero") else [0]
        return self._emit(node, [data, self.op.Concat(rows, shape, axis=0)])

    def flatten(self, node: ir.Node) -> Sequence[ir.Value]:
        op, (data,) = self.op, self._inputs(node)
        axis = _after_rows(node.attributes.get_int("axis", 1))
        width = op.Gather(op.Shape(op.Flatten(data, axis=axis)), [1])
        return [op.Reshape(data, op.concat([[0, -1], width], 0))]

    def expand(self, node: ir.Node) -> Sequence[ir.Value]:
        self._shared(node, node.inputs[1])
        return self.broadcasting(node)

    def tile(self, node: ir.Node) -> Sequence[ir.Value]:
        data, repeats = self._inputs(node)
        return self._emit(node, [data, self.op.Concat([1], repeats, axis=0)])

    def slice(self, node: ir.Node) -> Sequence[ir.Value]:
        data, starts, ends, axes, steps = [*self._inputs(node), None, None][:5]
        first = self._value(starts)
        listed = np.arange(first.size, dtype=first.dtype) if axes is None else self._value(axes)
        return self._emit(node, [data, starts, ends, self._axes_after_rows(listed), steps])

    def pad(self, node: ir.Node) -> Sequence[ir.Value]:
        op, rank = self.op, self._rank(node.inputs[0])
        data, pads, *optional = self._inputs(node)
        fill, axes = [*optional, None, None][:2]
        self._require(node, axes is None)
        halves = op.slice(pads, 0, 0, rank), op.slice(pads, 0, rank, END)
        return self._emit(node, [data, op.concat([[0], halves[0], [0], halves[1]], 0), fill])

    def resize(self, node: ir.Node) -> Sequence[ir.Value]:
        _, region, scales, sizes = [*self._inputs(node), None, None, None][:4]
        self._require(node, "axes" not in node.attributes)
        merged, op = self._merged(node.inputs[0], 0), self.op
        if sizes is not None:
            sizes = op.concat([op.Gather(op.Shape(merged), [0]), op.slice(sizes, 0, 1, END)], 0)
        (result,) = self._emit(node, [merged, region, scales, sizes])
        return [self._separated(result, 0, node.outputs[0])]

    def gather(self, node: ir.Node) -> Sequence[ir.Value]:
        op, (data, indices) = self.op, node.inputs
        rank, count = self._rank(data), self._rank(indices)
        axis = node.attributes.get_int("axis", 0) % rank
        if indices not in self._batched:
            return self._emit(node, self._inputs(node), axis=axis + 1)
        if data not in self._batched:  # It is a table, such as an embedding.
            (result,) = self._emit(node, [data, self._batched[indices]])
            return [self._moved(result, axis, 0, rank + count)]
        # Each row picks from its own data, as one does that takes its last real step.
        self._require(node, axis == 0 or count <= 1)
        places = op.Unsqueeze(op.cast(self._batched[indices], ir.DataType.INT64), [-1])
        leading = self._moved(self._batched[data], axis + 1, 1, rank + 1)
        picked = op.GatherND(leading, places, batch_dims=1)
        return [self._moved(picked, 1, axis + 1, rank + 1) if count else picked]

    def scatter(self, node: ir.Node) -> Sequence[ir.Value]:
        """The indices address the leading axes, so the rows wait on the last one."""
        data, indices, updates = node.inputs
        last = [
            self._moved(self._all_rows(v), 0, self._rank(v), self._rank(v) + 1)
            for v in (data, updates)
        ]
        (result,) = self._emit(node, [last[0], self._shared(node, indices), last[1]])
        return [self._moved(result, self._rank(data), 0, self._rank(data) + 1)]

    def shape(self, node: ir.Node) -> Sequence[ir.Value]:
        start, end = node.attributes.get_int("start", 0), node.attributes.get_int("end", END)
        whole = self.op.slice(self.op.Shape(*self._inputs(node)), 0, 1, END)
        return [self.op.slice(whole, 0, start, end) if node.attributes else whole]

    def _emit(self, node: ir.Node, inputs: Sequence[Any], **changed: Any) -> Sequence[ir.Value]:
        outputs = self.op.node(
            node.op_type, inputs, {**node.attributes, **changed}, len(node.outputs)
        )
        self.op.nodes[-1].name = node.name  # Messages name a layer by its node.
        return outputs

    def _inputs(self, node: ir.Node) -> list[Any]:
        """Returns the first input for all rows, and the others, which the rows must share."""
        return [self._all_rows(node.inputs[0]), *(self._shared(node, v) for v in node.inputs[1:])]

    def _shared(self, node: ir.Node, value: ir.Value | None) -> ir.Value | None:
        self._require(node, value not in self._batched)
        return value

    def _require(self, node: ir.Node, condition: bool) -> None:
        if not condition:
            raise NotVectorizable(f"its {node.op_type} node cannot be given several rows")

    def _all_rows(self, value: ir.Value | None) -> ir.Value:
        if value in self._batched:
            return self._batched[value]
        return self.op.Expand(value, self.op.concat([self._rows, [1] * self._rank(value)], 0))

    def _merged(self, value: ir.Value | None, axis: int) -> ir.Value:
        """Returns the value with all rows along one of its own axes."""
        if axis == 0 and value in self._stacked:
            return self._stacked[value]
        op, rank, rows_first = self.op, self._rank(value), self._all_rows(value)
        if _is_one(value, axis):
            return self._moved(op.Squeeze(rows_first, [axis + 1]), 0, axis, rank)
        moved = self._moved(rows_first, 0, axis, rank + 1)
        rest = op.slice(op.Shape(moved), 0, axis + 2, END)
        return op.Reshape(moved, op.concat([[*[0] * axis, -1], rest], 0))

    def _separated(self, merged: ir.Value, axis: int, old: ir.Value) -> ir.Value:
        """Undoes `_merged` on a node's result, which stands for the value `old`."""
        op, rank = self.op, self._rank(old)
        if _is_one(old, axis):
            return op.Unsqueeze(self._moved(merged, axis, 0, rank), [axis + 1])
        rest = op.slice(op.Shape(merged), 0, axis + 1, END)
        split = op.Reshape(merged, op.concat([[0] * axis, self._rows, [-1], rest], 0))
        return self._moved(split, axis, 0, rank + 1)

    def _moved(self, value: ir.Value, source: int, target: int, rank: int) -> ir.Value:
        order = [axis for axis in range(rank) if axis != source]
        order.insert(target, source)
        return value if source == target else self.op.Transpose(value, perm=order)

    def _axes_after_rows(self, axes: Array) -> ir.Value:
        return self.op.Constant(value=ir.tensor(np.asarray(axes + (axes >= 0))))

    def _value(self, value: ir.Value | None) -> Array:
        """Returns what the value held when the graph ran on one row."""
        assert value is not None
        return (
            self._seen[str(value.name)] if value.const_value is None else value.const_value.numpy()
        )

    def _rank(self, value: ir.Value | None) -> int:
        return int(self._value(value).ndim)


def _after_rows(axis: int) -> int:
    return axis + (axis >= 0)


def _is_one(value: ir.Value | None, axis: int) -> bool:
    """Returns whether shape inference has shown that this axis is always 1."""
    return value is not None and value.shape is not None and value.shape[axis] == 1


_RULES: dict[str, Callable[[_Rewriter, ir.Node], Sequence[ir.Value]]] = {
    **dict.fromkeys(_BROADCASTING.split(), _Rewriter.broadcasting),
    **dict.fromkeys(_PER_ENTRY.split(), _Rewriter.per_entry),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], _Rewriter.recurrent),
    **dict.fromkeys(_DEFAULT_AXES, _Rewriter.along_axis),
    **dict.fromkeys([*_REDUCING.split(), "Squeeze", "Unsqueeze"], _Rewriter.along_axes),
    "Expand": _Rewriter.expand,
    "Flatten": _Rewriter.flatten,
    "Gather": _Rewriter.gather,
    "MatMul": _Rewriter.mat_mul,
    "Pad": _Rewriter.pad,
    "Reshape": _Rewriter.reshape,
    "Resize": _Rewriter.resize,
    "ScatterND": _Rewriter.scatter,
    "Shape": _Rewriter.shape,
    "Slice": _Rewriter.slice,
    "Tile": _Rewriter.tile,
    "Transpose": _Rewriter.transpose,
}
