"""Finds where a file's rows lie, whether its batch axis is dynamic, frozen or absent.

Axes are the batch if two calls, joined along them, give those calls' outputs joined. A graph that
cannot join calls is frozen inside, or mixes its rows. One call is then one row, and the batch axis
is an axis of size 1, or a new first axis where a tensor has none.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from rnnx.export.graph.emitter import Emitter
from rnnx.export.parity.probes import Feed
from rnnx.export.sources.base import InputAxis, InputRejected
from rnnx.export.sources.onnx.examples import Shape
from rnnx.export.sources.onnx.folding import OPSET, with_input_shapes
from rnnx.export.sources.onnx.reading import adapt
from rnnx.export.sources.onnx.session import (
    RECURRENT_OR_QUANTIZED,
    LayerSession,
    agree,
    resized,
    varied,
)
from rnnx.runtime.inputs.ragged import Array

_MOST_CHOICES, _MOST_TRIALS = 1 << 16, 32
_BATCH = "rnnx.batch"


@dataclass(frozen=True)
class Batching:
    """How the rows of a bundle's tensors map to calls of the file."""

    axes: Mapping[str, int | None]  # Each input's and output's batch axis in the file, if any.
    rows: int  # The rows of one call.
    joins: bool  # Whether the graph takes any number of rows once its declarations allow it.

    def axis(self, name: str) -> int:
        """Returns the tensor's batch axis in the bundle."""
        return self.axes[name] or 0

    def batched(self, call: Feed) -> Feed:
        """Adds the batch axis to those of a call's tensors that lack one."""
        return {n: values[None] if self.axes[n] is None else values for n, values in call.items()}

    def calls(self, feed: Feed) -> Iterator[Feed]:
        """Splits a batch into calls. The last one repeats rows if it would be too small."""
        counts = {values.shape[self.axis(name)] for name, values in feed.items()}
        if len(counts) > 1:
            raise InputRejected("the inputs have different numbers of rows")
        for first in range(0, counts.pop(), self.rows):
            rows = np.arange(first, first + self.rows)
            yield {
                name: np.asarray(values[first])
                if (axis := self.axes[name]) is None
                else values.take(rows, axis, mode="clip")
                for name, values in feed.items()
            }

    def joined(self, results: list[Feed], rows: int) -> Feed:
        """Joins the outputs of `calls`. Those that are cut to a row's length get zeros after it."""
        outputs, results = {}, [self.batched(each) for each in results]
        for name in results[0]:
            parts, axis = [each[name] for each in results], self.axis(name)
            for part in parts:
                if part.ndim != parts[0].ndim or part.shape[axis : axis + 1] != (self.rows,):
                    raise InputRejected(f"it gives {name} the shape {list(part.shape)}")
            if len(shapes := {part.shape for part in parts}) > 1:
                widest = np.max(list(shapes), axis=0)
                parts = [np.pad(part, [(0, n) for n in widest - part.shape]) for part in parts]
            outputs[name] = np.concatenate(parts, axis).take(np.arange(rows), axis)
        return outputs

    def for_one_row(self, model: ir.Model) -> ir.Model:
        """Returns a copy of the graph in which every input and output has a batch axis of 1."""

        def before(op: Emitter, name: str, value: ir.Value) -> ir.Value:
            if (axis := self.axes[name]) is None:
                return op.Gather(value, 0, axis=0)
            return value if self.rows == 1 else op.Gather(value, [0] * self.rows, axis=axis)

        def after(op: Emitter, name: str, value: ir.Value) -> ir.Value:
            if (axis := self.axes[name]) is not None:
                return value if self.rows == 1 else op.Gather(value, [0], axis=axis)
            is_old = model.opset_imports[""] < OPSET
            return op.Unsqueeze(value, axes=[0]) if is_old else op.Unsqueeze(value, [0])

        model = model.clone()
        adapt(model, "row", before, after)
        return model


class BatchFinder:
    def __init__(
        self,
        model: ir.Model,
        session: LayerSession,
        shapes: Mapping[str, Shape],
        call: Feed,
        stated: Mapping[str, int],
    ) -> None:
        """`session` runs `model` at any sizes. `stated` has the batch axes that the user gave."""
        self._session, self._shapes, self._call, self._stated = session, shapes, call, stated
        self._linked = _linked_to_layers(model, shapes)

    def find(self) -> tuple[Batching, Feed]:
        """Returns the batching, and the example as one call of it."""
        choices, call = self._choices(), self._call
        for axes, rows in (choice for choice in choices if len(choice[0]) == len(call)):
            if (outputs := self._joined_axes(axes, rows)) is not None:
                return Batching(axes | outputs, rows, joins=True), call
        for axes, rows in (choice for choice in choices if choice[1] > 1):
            if self._takes_one_row(axes):
                return self._as_one_row(resized(call, axes.items(), 1), axes)
            if len(axes) == len(call) and (outputs := self._repeated_axes(axes, rows)):
                return Batching(axes | outputs, rows, joins=False), call
        return self._as_one_row(call, {})

    def _choices(self) -> list[tuple[dict[str, int], int]]:
        """Returns ways to pick an axis of one size in each input, the likeliest first.

        Some inputs may lack an axis of that size, if the axes of the others are dynamic.
        """
        found = []
        for rows in {size for values in self._call.values() for size in values.shape}:
            own = {name: each for name in self._call if (each := self._candidates(name, rows))}
            lacking = len(self._call) - len(own)
            for choice in itertools.islice(itertools.product(*own.values()), _MOST_CHOICES):
                axes = [(name, axis) for name, (_, axis) in zip(own, choice, strict=True)]
                if axes and not (lacking and any(self._shapes[name][i] for name, i in axes)):
                    found.append((lacking, sum(cost for cost, _ in choice), rows, axes))
        return [(dict(axes), rows) for *_, rows, axes in sorted(found)[:_MOST_TRIALS]]

    def _candidates(self, name: str, rows: int) -> list[tuple[int, int]]:
        """Returns the input's axes of this size, each after a number that grows with its doubt."""
        found = []
        for axis, size in enumerate(self._call[name].shape):
            dynamic, linked = self._shapes[name][axis] is None, (name, axis) in self._linked
            likely = dynamic or linked or size == 1 or axis < 2
            if size == rows and likely and self._stated.get(name, axis) == axis:
                found.append((axis + 4 * (not linked) + (0 if dynamic else 8 * min(size, 2)), axis))
        return sorted(found)

    def _joined_axes(self, axes: dict[str, int], rows: int) -> dict[str, int] | None:
        """Returns the outputs' batch axes, if calls can be joined along these."""
        calls = [varied(self._session, self._call, seed) for seed in range(3)]
        joined = {name: np.concatenate([c[name] for c in calls], axes[name]) for name in axes}
        whole = self._session.attempt(joined)
        # Outputs that hardly vary, such as classes, could agree along the time axis too.
        if whole is None or self._session.steps(joined) != self._session.steps(self._call):
            return None
        parts, found = [self._session.run(call) for call in calls], {}
        for name, values in whole.items():
            own = [part[name] for part in parts]
            for axis in _axes_of_size(own[0], rows) if len({a.shape for a in own}) == 1 else ():
                if agree(values, np.concatenate(own, axis)):
                    found[name] = axis
        return found if len(found) == len(whole) else None

    def _takes_one_row(self, axes: dict[str, int]) -> bool:
        """Returns whether cutting these axes to 1 gives a recurrent node fewer rows, not steps."""
        session, call, one = self._session, self._call, resized(self._call, axes.items(), 1)
        if not session.attempt(one) or session.steps(one) != session.steps(call):
            return False
        if session.rows(call):
            return session.rows(one) != session.rows(call)
        return any(self._shapes[name].count(None) > 1 for name in axes)  # No node shows it.

    def _repeated_axes(self, axes: dict[str, int], rows: int) -> dict[str, int] | None:
        """Returns the outputs' batch axes, if a call of one row repeated repeats that row's own."""
        call = varied(self._session, self._call, 0)
        repeated = resized(resized(call, axes.items(), 1), axes.items(), rows)
        if (outputs := self._session.attempt(repeated)) is None:
            return None
        found = {
            name: axis
            for name, values in self._session.run(call).items()
            for axis in reversed(_axes_of_size(values, rows))
            if agree(outputs[name], values.take([0] * rows, axis))
        }
        return found if len(found) == len(outputs) else None

    def _as_one_row(self, call: Feed, known: Mapping[str, int]) -> tuple[Batching, Feed]:
        session, axes = self._session, dict[str, int | None](known)
        outputs = session.run(call)
        # An axis may be 1 only because the example has one step. A longer call shows those.
        longer, times = outputs, set[InputAxis]()
        for name, shape in self._shapes.items():
            for axis in (i for i, size in enumerate(shape) if not size and known.get(name) != i):
                grown = resized(call, [(name, axis)], 2 * call[name].shape[axis])
                if (result := session.attempt(grown)) and session.steps(grown) != session.steps(
                    call
                ):
                    longer, times = result, times | {(name, axis)}
        for name in call.keys() - known.keys():
            ones = [axis for axis in _axes_of_size(call[name], 1) if (name, axis) not in times]
            stated = [axis for axis in ones if axis == self._stated.get(name)]
            axes[name] = stated[0] if stated else self._likeliest(name, ones, call[name].ndim)
        inputs = dict(axes)
        for name, values in outputs.items():
            ones = [i for i in _axes_of_size(values, 1) if longer[name].shape[i : i + 1] == (1,)]
            twins = [axis for n, axis in inputs.items() if call[n].shape == values.shape]
            if twins and (twins[0] is None or twins[0] in ones):  # It may be the next state.
                axes[name] = twins[0]
            elif any(axis is not None for axis in inputs.values()):
                axes[name] = self._likeliest(name, ones, values.ndim)
            else:
                axes[name] = None
        return Batching(axes, 1, joins=False), call

    def _likeliest(self, name: str, ones: list[int], rank: int) -> int | None:
        """Picks the batch among axes of size 1. Any is correct, but callers expect the layers'."""
        linked = [axis for axis in ones if (name, axis) in self._linked]
        return next(iter(linked or [axis for axis in ones if axis < max(rank - 1, 1)]), None)


def _axes_of_size(values: Array, size: int) -> list[int]:
    return [axis for axis, own in enumerate(values.shape) if own == size]


def _linked_to_layers(model: ir.Model, shapes: Mapping[str, Shape]) -> set[InputAxis]:
    """Returns the input and output axes that shape inference ties to a recurrent node's batch."""
    symbols = {
        name: [size if size and size > 1 else f"{name}:{i}" for i, size in enumerate(shape)]
        for name, shape in shapes.items()
    }
    model, watched = with_input_shapes(model, symbols), []
    for node in [each for each in model.graph if each.op_type in RECURRENT_OR_QUANTIZED]:
        watched += [value.name for value in (node.inputs[0], *node.inputs[5:7]) if value]
        model.graph.remove(node)  # Its outputs become inputs, whose batch axis has a known name.
        for index, old in enumerate(node.outputs):
            shape = ir.Shape([*[None] * (1 if index else 2), _BATCH, None])
            new = ir.Value(name=old.name, type=ir.TensorType(ir.DataType.FLOAT), shape=shape)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            model.graph.inputs.extend([new] if new.name else [])
    sizes = {}
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        graph = onnx.shape_inference.infer_shapes(ir.to_proto(model), data_prop=True).graph
        values = (*graph.value_info, *graph.output, *graph.input)
        sizes = {v.name: [d.dim_param for d in v.type.tensor_type.shape.dim] for v in values}
    batch = {_BATCH, *(size for name in watched for size in sizes.get(name, [])[1:2] if size)}
    return {(name, i) for name, own in sizes.items() for i, s in enumerate(own) if s in batch}
