"""The part of the lifting pass that gives a node the steps before the chunk, as its history."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from rnnx.export.graph.axes import Axes
from rnnx.export.graph.emitter import END
from rnnx.export.graph.recording import Obstacle
from rnnx.export.graph.time_pass import TimePass, along, paddings, set_ints
from rnnx.export.parity.probes import Draw
from rnnx.export.streaming.states import LiftedStates
from rnnx.runtime.bundle.manifest import Manifest

SHORTENS = "gives fewer steps than it takes; pad it on the left"


class HistoryPass(TimePass):
    def __init__(self, model: ir.Model, manifest: Manifest, draw: Draw) -> None:
        super().__init__(model, manifest, draw, "stream")
        self._states = LiftedStates(self.model.graph, self.op, self.axes.rows)
        self._own: set[str | None] = set()  # What the model computes from its own states alone.

    def _window(self, node: ir.Node) -> None:
        """Gives a convolution or a pooling the steps before the chunk, in place of its padding."""
        x = self.steps_into(node)
        axis, attributes = self.only_time_axis(node, x)[0], node.attributes
        rank, place = len(self.axes[x].shape) - 2, axis - 2
        pads = list(attributes.get_ints("pads", [0] * 2 * rank))
        if place < 0:
            raise self.unknown_mixing(node)
        if node.op_type == "ConvTranspose":  # What the earlier steps give by themselves is cropped.
            kernel = attributes.get_ints("kernel_shape") or self.fixed(node.inputs[1]).shape[2:]
            stride, dilation = (
                attributes.get_ints(n, [1] * rank) for n in ("strides", "dilations")
            )
            count = math.ceil((kernel[place] - 1) * dilation[place] / stride[place])
            pads[place] += count * stride[place]
        else:
            count, pads[place] = pads[place], 0
        counts_padding = node.op_type != "AveragePool" or attributes.get_int("count_include_pad")
        if not count or not counts_padding:
            raise self.unknown_mixing(node)
        fill = self.constant(-np.inf, self.axes[x].dtype) if node.op_type == "MaxPool" else None
        node.replace_input_with(0, self._with_history(node, x, count, fill))
        set_ints(node, "pads", pads)

    def _pad(self, node: ir.Node) -> None:
        x = self.steps_into(node)
        axis, _ = self.only_time_axis(node, x)
        pads, fill, axes = [*node.inputs[1:], None, None][:3]
        before, after = paddings(node, self.fixed(pads), self.fixed(axes), len(self.axes[x].shape))
        mode = node.attributes.get_string("mode", "constant")
        if mode not in ("constant", "edge") or before[axis] < 1:
            raise Obstacle.at(node, "looks at later steps")
        initial = self.op.slice(x, axis, 0, 1) if mode == "edge" else self._unless_zero(fill)
        node.replace_input_with(0, self._padded(node, x, before[axis], initial))
        before[axis] = 0
        node.replace_input_with(1, self.constant(before + after, ir.DataType.INT64))
        node.resize_inputs(min(3, len(node.inputs)))

    def _concat(self, node: ir.Node) -> None:
        """Takes whatever is put in front of the steps for padding."""
        timed = list(self.timed_inputs(node))
        if len(timed) != 1 or not timed[0][0]:
            raise Obstacle.at(node, "depends on the position of each step")
        (index, x), op = timed[0], self.op
        front, (axis, _) = list(filter(None, node.inputs[:index])), self.only_time_axis(node, x)
        if any(map(self.axes.time, front)):
            raise Obstacle.at(node, "depends on the position of each step")
        if not any(piece.name in self._own for piece in front):
            count = sum(self._shape(piece)[axis] for piece in front)
            initial = op.concat(front, axis) if any(map(self._unless_zero, front)) else None
            rest = [self._padded(node, x, count, initial), *node.inputs[index + 1 :]]
            self.change_output(node.outputs[0], lambda _: op.Concat(*rest, axis=axis))

    def _last_steps(self, node: ir.Node) -> None:
        """Keeps the steps that a node picks from the end, since a chunk may have fewer."""
        if not any(map(self.axes.time, node.outputs)) and (count := self.last_steps_read(node)):
            _, steps = self.only_time_axis(node, x := self.steps_into(node))
            if (missing := count - steps.at(self.axes.frame)) > 0:
                node.replace_input_with(0, self._with_history(node, x, missing, None))

    def _padded(self, node: ir.Node, x: ir.Value, count: int, fill: ir.Value | None) -> ir.Value:
        """Pads a value on the left. The padding first takes the place of the steps that it lost."""
        op, like, (axis, steps) = self.op, self.axes[x], self.only_time_axis(node, x)
        if (lost := -steps.extra) <= 0:
            return self._with_history(node, x, count, fill)
        if count < lost:
            raise Obstacle.at(node, SHORTENS)
        size = op.cast(self.size(x, axis), op.dtype)
        places = op.Reshape(op.Range(0.0, size, 1.0), along(axis, len(like.shape)))
        places = op.Add(places, op.Sub(self._steps_so_far(size, like), size))
        first = op.slice(fill, axis, 0, 1) if fill and node.op_type == "Concat" else fill
        is_lost = op.Less(places, float(lost))
        mended = self.where(is_lost, first or self.constant(0, like.dtype), x, like.dtype)
        self.axes.describe_as(mended, x)
        return self._with_history(node, mended, count - lost, first) if count > lost else mended

    def _steps_so_far(self, steps: ir.Value, like: Axes) -> ir.Value:
        """Adds up a number of steps, into a shape that broadcasts over a value with these axes."""
        shape = tuple(size if axis == like.batch else 1 for axis, size in enumerate(like.shape))
        like = replace(like, shape=shape, dtype=self.op.dtype, time={})
        before, keep = self._states.carry(self._states.new_name("steps"), like)
        keep(total := self.op.Add(before, steps))
        return total

    def _with_history(
        self, node: ir.Node, x: ir.Value, count: int, initial: ir.Value | None
    ) -> ir.Value:
        """Returns a value with the `count` steps before it in front."""
        axis, steps = self.only_time_axis(node, x)
        like = resized(self.axes[x], axis, count)
        history, keep = self._states.carry(self._states.new_name("history"), like, initial)
        joined = self.op.Concat(history, x, axis=axis)
        padding = max(steps.extra, 0)
        keep(self.op.slice(joined, axis, -count - padding, -padding or END))
        return joined

    def _unless_zero(self, value: ir.Value | None) -> ir.Value | None:
        if value is None or self.axes.holds_data(value):
            return value
        return None if (array := self.fixed(value)) is not None and not array.any() else value

    def _shape(self, value: ir.Value) -> tuple[int, ...]:
        array = self.fixed(value)
        return self.axes[value].shape if array is None else tuple(array.shape)


def resized(axes: Axes, axis: int, size: int) -> Axes:
    return replace(axes, shape=(*axes.shape[:axis], size, *axes.shape[axis + 1 :]), time={})
