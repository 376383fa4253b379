"""What the passes over a graph's time axis share: the analysis, and ways to edit the graph."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from rnnx.export.graph.axes import Axes, GraphAxes, Steps
from rnnx.export.graph.emitter import END, Emitter
from rnnx.export.graph.layer import RECURRENT
from rnnx.export.graph.recording import Obstacle, inputs_of
from rnnx.export.parity.probes import Draw
from rnnx.runtime.bundle.manifest import Manifest

ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow")
# Returns what stands in for a count of steps, in a shape that broadcasts over these axes.
Recount = Callable[[ir.Value, Steps, Axes], ir.Value]


class TimePass:
    """Edits a copy of a graph. New nodes collect in `op`, and `finished` puts them in order."""

    def __init__(self, model: ir.Model, manifest: Manifest, draw: Draw, name: str) -> None:
        self.model, self.op = model.clone(), Emitter(f"rnnx/{name}", ir.DataType.FLOAT)
        for node in self.model.graph:
            if node.op_type == "InstanceNormalization":
                self._unflatten_groups(node)
        self.axes = GraphAxes(self.finished(), manifest, draw)
        for node in self.model.graph:
            if node.op_type == "Slice":
                self._require_no_truncation(node, manifest.limits.max_length)

    def finished(self) -> ir.Model:
        self.model.graph.extend(self.op.nodes)
        self.op.nodes.clear()
        self.model.graph.sort()
        RemoveUnusedNodesPass()(self.model)
        NameFixPass()(self.model)
        return self.model

    def _unflatten_groups(self, node: ir.Node) -> None:
        """Keeps the time axis through a `GroupNorm`, which is exported as `[batch, groups, -1]`."""
        (grouped, *_), (result,) = inputs_of(node), node.outputs
        if (source := grouped.producer()) is None or source.op_type != "Reshape":
            return
        x, shape = inputs_of(source)
        sizes = ir.convenience.get_const_tensor(shape)
        restored = {user.op_type for user in result.consumers()} == {"Reshape"}
        if restored and sizes is not None and sizes.numpy().tolist()[::2] == [0, -1]:
            others = self.op.slice(self.op.Shape(x), 0, 2, END)
            node.replace_input_with(0, self.op.Reshape(x, self.op.concat([shape, others], 0)))
            result.shape = None

    def _require_no_truncation(self, node: ir.Node, max_length: int) -> None:
        """Refuses a slice such as `x[:, -1000:]`, which leaves the short probes whole."""
        starts, ends, axes, strides = map(self.fixed, [*node.inputs[1:], None, None][:4])
        if starts is None or ends is None or (strides is not None and strides.min() < 0):
            return
        result = node.outputs[0]
        for index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
            axis = index if axes is None else int(axes[index]) % len(self.axes[result].shape)
            most, steps = -start if start < 0 else end, self.axes.time(result).get(axis)
            if steps and 0 < most < steps.at(max_length):
                raise Obstacle.at(node, f"keeps at most {most} steps")

    def recurs_over_time(self, node: ir.Node) -> bool:
        """Returns whether this is a recurrent node over time, and not over frequency, say."""
        return node.op_type in RECURRENT and 0 in self.axes.time(node.inputs[0])

    def timed_inputs(self, node: ir.Node) -> Iterator[tuple[int, ir.Value]]:
        """Yields the place and the value of each input that holds data on a time axis."""
        for index, value in enumerate(node.inputs):
            if value is not None and self.axes.time(value) and self.axes.holds_data(value):
                yield index, value

    def steps_into(self, node: ir.Node) -> ir.Value:
        """Returns the first input that holds data on a time axis."""
        for _, value in self.timed_inputs(node):
            return value
        raise self.unknown_mixing(node)

    def last_steps_read(self, node: ir.Node) -> int | None:
        """Returns how many of the last steps a `Gather` or `Slice` picks, if that is fixed."""
        starts = self.fixed(node.inputs[1]) if node.op_type in ("Gather", "Slice") else None
        if starts is None or not self.axes.time(x := node.inputs[0]) or x is None:
            return None
        count = -int(starts.min(initial=0))
        return count if 0 < count <= self.axes[x].shape[self.only_time_axis(node, x)[0]] else None

    def only_time_axis(self, node: ir.Node, value: ir.Value) -> tuple[int, Steps]:
        time = self.axes.time(value)
        if len(time) != 1 or self.axes[value].batch in time:
            raise self.unknown_mixing(node)
        return next(iter(time.items()))

    def unknown_mixing(self, node: ir.Node) -> Obstacle:
        return Obstacle.at(node, f"mixes steps in a way that rnnx cannot follow ({node.op_type})")

    def fixed(self, value: ir.Value | None) -> Any:
        """Returns a value's array if that is the same for every input, or else None."""
        if value is None or self.axes.holds_data(value) or self.axes.varies(value):
            return None
        if value.const_value is not None:
            return value.const_value.numpy()
        return self.axes.in_long_run.get(str(value.name))

    def constant(self, number: Any, dtype: ir.DataType) -> ir.Value:
        return self.op.Constant(value=ir.tensor(np.array(number, dtype.numpy())))

    def where(self, chosen: ir.Value, a: ir.Value, b: ir.Value, dtype: ir.DataType) -> ir.Value:
        """ONNX Runtime has no `Where` for booleans."""
        op = self.op
        if dtype == ir.DataType.BOOL:
            return op.Or(op.And(chosen, a), op.And(op.Not(chosen), b))
        return op.Where(chosen, a, b)

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        return self.op.Gather(self.op.Shape(value), axis)

    def per_row(self, numbers: ir.Value, like: Axes) -> ir.Value:
        """Shapes one number for each row so that it broadcasts over a value with these axes."""
        if like.batch is not None and (entries := like.shape[like.batch] // self.axes.rows) > 1:
            numbers = self.op.Expand(self.op.Reshape(numbers, [-1, 1]), [1, entries])
        elif like.batch is not None:
            # A 0 copies a size, so shape inference goes on knowing which axis is the batch.
            kept = like.batch + 1
            numbers = self.op.Expand(numbers, [1] * kept) if like.batch else numbers
            return self.op.Reshape(numbers, [0] * kept + [1] * (len(like.shape) - kept))
        return self.op.Reshape(numbers, along(like.batch, len(like.shape)))

    def change_output(self, value: ir.Value, change: Callable[[ir.Value], ir.Value]) -> None:
        """Gives every reader of a value `change(value)` in its place, under the value's name."""
        uses, outputs = tuple(value.uses()), self.model.graph.outputs
        new = self.op.Identity(change(value))
        for node, index in uses:
            node.replace_input_with(index, new)
        outputs[:] = [new if output is value else output for output in outputs]
        new.name, value.name = value.name, new.name
        new.type, new.shape, value.shape = value.type, value.shape, None

    def recount(self, node: ir.Node, count: Recount) -> None:
        """Computes a node's inputs anew, with `count` in place of each number of steps."""
        like = self.axes[node.outputs[0]]

        def recounted(value: ir.Value | None) -> ir.Value | None:
            if value is None or self.axes.holds_data(value) or not self.axes.varies(value):
                return value
            if steps := self.axes.counted(value):
                own = self.axes[value]
                return self.op.cast(
                    count(value, steps, like if own.batch is None else own), own.dtype
                )
            source = value.producer()
            if source is None or source.op_type == "Shape" or self.axes.time(value):
                raise Obstacle.at(node, "depends on the position of each step")
            inputs = [recounted(each) for each in source.inputs]
            return self.op.node(source.op_type, inputs, dict(source.attributes))[0]

        for index, value in enumerate(node.inputs):
            node.replace_input_with(index, recounted(value))


def along(axis: int | None, rank: int) -> list[int]:
    """Returns the shape that lays a vector along one axis."""
    return [-1 if each == axis else 1 for each in range(rank)]


def set_input(node: ir.Node, index: int, value: ir.Value) -> None:
    """Sets an optional input, which may lie past the node's last."""
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def set_ints(node: ir.Node, name: str, numbers: Sequence[int]) -> None:
    node.attributes[name] = ir.AttrInt64s(name, list(numbers))


def paddings(node: ir.Node, pads: Any, axes: Any, rank: int) -> list[list[int]]:
    """Returns what a `Pad` node adds before each axis and after it, given its constant inputs."""
    if pads is None:
        raise Obstacle.at(node, "pads by an amount that depends on the length")
    both = np.zeros((2, rank), int)
    both[:, slice(None) if axes is None else axes] = pads.reshape(2, -1)
    return [list(map(int, side)) for side in both]
