"""Makes a graph blind to padding, for a model that takes no lengths or does not heed them all.

The graph gains the input `KERNEL_LENGTHS`. Every value's real steps then come first on its time
axis, and are what the row gives alone; the steps after them may hold anything. A node that reads no
later step keeps that true by itself. Each of the others has a rule below. With full lengths no rule
changes a value, so the graph then computes what the original does.
"""

import functools
import logging

import numpy as np
import onnx_ir as ir

from rnnx.export.graph.axes import Axes, Steps
from rnnx.export.graph.emitter import is_used
from rnnx.export.graph.layer import Layer
from rnnx.export.graph.recording import Obstacle
from rnnx.export.graph.time_pass import ARITHMETIC, TimePass, along, paddings, set_input, set_ints
from rnnx.export.parity.probes import Draw
from rnnx.runtime.bundle.manifest import KERNEL_LENGTHS, Manifest

_log = logging.getLogger("rnnx")

_LOWEST, _HIGHEST = -np.inf, np.inf
# The operators that take no notice of a step that holds this value.
_NEUTRAL = {
    **dict.fromkeys(["Conv", "ConvTranspose", "MatMul", "Einsum", "CumSum", "LpNormalization"], 0),
    **dict.fromkeys(["ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2", "LpPool"], 0),
    **dict.fromkeys(["ReduceMax", "MaxPool", "GlobalMaxPool", "ArgMax", "TopK"], _LOWEST),
    **dict.fromkeys(["Softmax", "LogSoftmax", "ReduceLogSumExp"], _LOWEST),
    **dict.fromkeys(["ReduceMin", "ArgMin"], _HIGHEST),
    "ReduceProd": 1,
}


def with_lengths(model: ir.Model, manifest: Manifest, draw: Draw) -> ir.Model | None:
    """Returns a copy of an fp32 graph that ignores padding, or None if no such copy can be made.

    The result is still plain ONNX. The caller must prove it, against each row run alone.
    """
    if not manifest.axes or manifest.padding.pad_to or manifest.limits.max_batch == 1:
        return None
    try:
        return _LengthsPass(model, manifest, draw).run()
    except Obstacle as reason:
        _log.info("rows of different lengths cannot share a run of this graph, since %s", reason)
        return None


class _LengthsPass(TimePass):
    def __init__(self, model: ir.Model, manifest: Manifest, draw: Draw) -> None:
        super().__init__(model, manifest, draw, "lengths")
        self._given = ir.val(KERNEL_LENGTHS, ir.DataType.INT32, ["batch"])
        self.model.graph.inputs.append(self._given)
        self._lengths = functools.cache(self._lengths_on)

    def run(self) -> ir.Model:
        rules = {
            "ReduceMean": self._mean,
            "GlobalAveragePool": self._mean,
            "AveragePool": self._average_pool,
            "InstanceNormalization": self._instance_norm,
            "Pad": self._pad,
            "Concat": self._concat,
            "Scan": self._scan,
            **dict.fromkeys(ARITHMETIC, self._count),
            **dict.fromkeys(_NEUTRAL, self._neutral),
        }
        for node in list(self.model.graph):
            if self.recurs_over_time(node):
                self._recurrent(Layer(node))
            elif self.axes.reads_ahead(node) and not self._heeds_lengths(node):
                rules.get(node.op_type, self._from_the_end)(node)
        return self.finished()

    def _heeds_lengths(self, node: ir.Node) -> bool:
        return any(map(self.axes.knows_lengths, node.inputs))

    def _recurrent(self, layer: Layer) -> None:
        """Even a layer that reads no later step gets the lengths, so that it skips the padding."""
        if not (self.axes.knows_lengths(layer.lengths) or self.axes.holds_data(layer.lengths)):
            _, steps = self.only_time_axis(layer.node, layer.x)
            lengths = self._given
            if self.axes[layer.x].shape[1] > self.axes.rows:
                each = self.op.Reshape(self._real_steps(layer.node, layer.x), [-1])
                lengths = self.op.cast(each, ir.DataType.INT32)
            elif steps != Steps(1, 0, 1, 0):
                lengths = self.op.cast(self._lengths(steps), ir.DataType.INT32)
            set_input(layer.node, 4, lengths)

    def _neutral(self, node: ir.Node, fill: float | None = None) -> None:
        for index, value in self.timed_inputs(node):
            masked = self._masked(node, value, _NEUTRAL[node.op_type] if fill is None else fill)
            node.replace_input_with(index, masked)

    def _count(self, node: ir.Node) -> None:
        self.recount(node, lambda _, steps, like: self.per_row(self._lengths(steps), like))

    def _mean(self, node: ir.Node) -> None:
        op, x, like = self.op, self.steps_into(node), self.axes[node.outputs[0]]
        axis, steps = self.only_time_axis(node, x)
        real = op.cast(self.per_row(self._lengths(steps), like), like.dtype)
        share = op.Div(real, op.cast(self.size(x, axis), like.dtype))
        self._neutral(node, 0)
        self.change_output(node.outputs[0], lambda mean: op.Div(mean, share))

    def _average_pool(self, node: ir.Node) -> None:
        op, x, attributes = self.op, self.steps_into(node), node.attributes
        self._neutral(node, 0)
        if not (attributes.get_int("count_include_pad") and any(attributes.get_ints("pads", []))):
            real = op.Expand(op.cast(self._is_real(node, x), self.axes[x].dtype), op.Shape(x))
            (share,) = op.node(node.op_type, [real], dict(attributes))
            self.change_output(node.outputs[0], lambda mean: op.Div(mean, op.Max(share, 1e-9)))

    def _instance_norm(self, node: ir.Node) -> None:
        op, x = self.op, self.steps_into(node)
        real, channels = self._is_real(node, x), along(1, len(self.axes[x].shape))
        share = op.GlobalAveragePool(op.cast(real, op.dtype))

        def mean(value: ir.Value) -> ir.Value:
            return op.Div(op.GlobalAveragePool(op.Where(real, value, 0.0)), share)

        centred = op.Sub(x, mean(x))
        variance = op.Add(
            mean(op.Mul(centred, centred)), node.attributes.get_float("epsilon", 1e-5)
        )
        scale, bias = (op.Reshape(value, channels) for value in node.inputs[1:])
        result = op.Add(op.Mul(centred, op.Div(scale, op.Sqrt(variance))), bias)
        self.change_output(node.outputs[0], lambda _: result)

    def _pad(self, node: ir.Node) -> None:
        op, x = self.op, self.steps_into(node)
        pads, fill, axes = [*node.inputs[1:], None, None][:3]
        mode, like = node.attributes.get_string("mode", "constant"), self.axes[x]
        if mode == "constant":
            fill = fill or self.constant(0, like.dtype)
            node.replace_input_with(0, self.where(self._is_real(node, x), x, fill, like.dtype))
            return
        if mode not in ("edge", "reflect"):
            raise self.unknown_mixing(node)
        axis, _ = self.only_time_axis(node, x)
        before, _ = paddings(node, self.fixed(pads), self.fixed(axes), len(like.shape))
        last = op.Add(self._real_steps(node, x), before[axis] - 1)

        def padded_at_each_end(padded: ir.Value) -> ir.Value:
            places = self._places(padded, axis, like)
            beyond = last if mode == "edge" else op.Sub(op.Add(last, last), places)
            return self._take(padded, axis, op.Where(op.Less(last, places), beyond, places))

        self.change_output(node.outputs[0], padded_at_each_end)

    def _concat(self, node: ir.Node) -> None:
        """Closes the gap that each piece's padding leaves before the next piece."""
        op, like = self.op, self.axes[node.outputs[0]]
        axis, _ = self.only_time_axis(node, node.outputs[0])
        if node.attributes.get_int("axis", 0) % len(like.shape) != axis:
            raise Obstacle.at(node, "depends on the position of each step")

        def closed(joined: ir.Value) -> ir.Value:
            places = self._places(joined, axis, like)
            start = self.constant(0, ir.DataType.INT64)
            for piece in filter(None, node.inputs[:-1]):
                size = self.size(piece, axis)
                if steps := self.axes.time(piece).get(axis):
                    real = self.per_row(self._lengths(steps), like)
                    shifted = op.Add(places, op.Sub(size, real))
                    places = op.Where(op.Less(places, op.Add(start, real)), places, shifted)
                start = op.Add(start, size)
            inside = op.Less(places, self.size(joined, axis))
            return self._take(joined, axis, op.Where(inside, places, 0))

        self.change_output(node.outputs[0], closed)

    def _scan(self, node: ir.Node) -> None:
        """Makes a loop keep its states as they are through the padding, in either direction."""
        body, scanned = node.attributes["body"].as_graph(), node.attributes["num_scan_inputs"].value
        first = len(node.inputs) - scanned
        orders = {
            name: list(node.attributes.get_ints(name, [0] * scanned))
            for name in ("scan_input_axes", "scan_input_directions")
        }
        x, inner = node.inputs[first], self.op.for_subgraph()
        if x is None or not self.axes.time(x):
            raise self.unknown_mixing(node)
        axis, steps = self.only_time_axis(node, x)
        for index, final in enumerate(node.outputs[:first]):
            if (like := self.axes[final]).batch is None:
                continue
            places = self.op.Range(0, self.size(x, axis), 1)
            places = self.op.Reshape(places, along(0, len(like.shape) + 1))
            real = self.op.Less(places, self.per_row(self._lengths(steps), like))
            set_input(node, len(node.inputs), real)
            body.inputs.append(is_real := inner.new_value(ir.DataType.BOOL))
            kept = inner.Where(is_real, body.outputs[index], body.inputs[index])
            kept.type, kept.shape = body.outputs[index].type, body.outputs[index].shape
            body.outputs[index] = kept
            orders["scan_input_axes"].append(0)
            orders["scan_input_directions"].append(orders["scan_input_directions"][0])
        body.extend(inner.nodes)
        node.attributes["num_scan_inputs"] = ir.AttrInt64(
            "num_scan_inputs", len(node.inputs) - first
        )
        for name, numbers in orders.items():
            set_ints(node, name, numbers)
        stacked = node.outputs[first:]
        directions = node.attributes.get_ints("scan_output_directions", [0] * len(stacked))
        for value, direction in zip(stacked, directions, strict=True):
            if direction != orders["scan_input_directions"][0] and is_used(value):
                self._move_to_the_start(node, value)

    def _move_to_the_start(self, node: ir.Node, value: ir.Value) -> None:
        """Puts the real steps first, in an output that has them after the padding."""
        op, like, (axis, _) = self.op, self.axes[value], self.only_time_axis(node, value)
        real = self._real_steps(node, value)

        def moved(steps: ir.Value) -> ir.Value:
            places = self._places(steps, axis, like)
            later = op.Add(places, op.Sub(self.size(steps, axis), real))
            return self._take(steps, axis, op.Where(op.Less(places, real), later, 0))

        self.change_output(value, moved)

    def _from_the_end(self, node: ir.Node) -> None:
        """Moves each row's steps to the end, for a node that reads the last ones or flips them."""
        given, recorded = self.steps_into(node), self.axes.in_long_run
        flipped = np.flip(recorded[str(given.name)], tuple(self.axes.time(given)))
        flips = np.array_equal(flipped, recorded.get(str(node.outputs[0].name), []))
        timed = any(self.axes.time(value) for value in node.outputs if is_used(value))
        if not flips and (timed or self.axes.reads_back(node)):
            raise self.unknown_mixing(node)
        count = None if flips else self.last_steps_read(node)  # Only those need to be moved.
        for index, x in self.timed_inputs(node):
            op, (axis, _) = self.op, self.only_time_axis(node, x)
            back = op.Range(-count if count else op.Neg(self.size(x, axis)), 0, 1)
            back = op.Reshape(back, along(axis, len(self.axes[x].shape)))
            places = op.Add(back, self._real_steps(node, x))
            node.replace_input_with(index, self._take(x, axis, places))

    def _lengths_on(self, steps: Steps) -> ir.Value:
        """Returns each row's number of real steps on a time axis."""
        op, lengths = self.op, self.op.cast(self._given, ir.DataType.INT64)
        if steps.stride > 1:
            lengths = op.Div(op.Add(lengths, steps.shift), steps.stride)
        lengths = lengths if steps.scale == 1 else op.Mul(lengths, steps.scale)
        return op.Add(lengths, steps.offset) if steps.offset else lengths

    def _real_steps(self, node: ir.Node, value: ir.Value) -> ir.Value:
        _, steps = self.only_time_axis(node, value)
        return self.per_row(self._lengths(steps), self.axes[value])

    def _places(self, value: ir.Value, axis: int, like: Axes) -> ir.Value:
        places = self.op.Range(0, self.size(value, axis), 1)
        return self.op.Reshape(places, along(axis, len(like.shape)))

    def _is_real(self, node: ir.Node, value: ir.Value) -> ir.Value:
        """Returns the mask of a value's real steps, on all of its time axes."""
        if (like := self.axes[value]).batch in (None, *like.time):
            raise self.unknown_mixing(node)
        masks = [
            self.op.Less(self._places(value, axis, like), self.per_row(self._lengths(steps), like))
            for axis, steps in like.time.items()
        ]
        return functools.reduce(self.op.And, masks)

    def _masked(self, node: ir.Node, value: ir.Value, fill: float) -> ir.Value:
        """Unlike a product with the mask, this also clears a NaN that the padding caused."""
        dtype = self.axes[value].dtype
        if dtype.is_integer():
            fill = min(max(fill, int(dtype.min)), int(dtype.max))
        elif dtype == ir.DataType.BOOL:
            fill = fill > 0
        return self.where(self._is_real(node, value), value, self.constant(fill, dtype), dtype)

    def _take(self, value: ir.Value, axis: int, places: ir.Value) -> ir.Value:
        """Gathers each row's own steps. A place before the start is padding, and reads step 0."""
        op, shape = self.op, self.op.Shape(value)
        others = op.concat([op.slice(shape, 0, 0, axis), [1], op.slice(shape, 0, axis + 1, 64)], 0)
        places = op.Expand(op.Where(op.Less(places, 0), 0, places), others)
        return op.GatherElements(value, places, axis=axis)
