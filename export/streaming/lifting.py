"""Turns a graph for whole sequences into one for chunks, by lifting what it remembers into states.

In the new graph, each value with a time axis holds the steps of the whole run from the chunk's
start on. A node that reads no earlier step keeps that true by itself. Each of the others has a
rule: a recurrence goes on from its last state, padding on the left becomes the steps that came
before, and a reduction goes on from its result so far. Padding on the right stays, and the graph's
own cropping removes what it gave.
"""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import onnx_ir as ir

from rnnx.export.graph.axes import Axes, Steps
from rnnx.export.graph.emitter import END, is_used
from rnnx.export.graph.layer import Layer
from rnnx.export.graph.recording import Obstacle, inputs_of
from rnnx.export.graph.time_pass import ARITHMETIC, set_input
from rnnx.export.parity.probes import Draw
from rnnx.export.streaming.histories import SHORTENS, HistoryPass, resized
from rnnx.runtime.bundle.manifest import Manifest, Streaming

_WINDOWS = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")
_MEANS = ("ReduceMean", "GlobalAveragePool")
# For each reduction over time, the operator that joins the results of two chunks.
_JOINS = {
    **dict.fromkeys(["ReduceSum", "ReduceSumSquare", "ReduceL1", "MatMul", "Einsum"], "Add"),
    **dict.fromkeys(["ReduceMax", "GlobalMaxPool"], "Max"),
    "ReduceMin": "Min",
}


class Lifted(NamedTuple):
    model: ir.Model
    stream: Streaming


def lift_states(model: ir.Model, manifest: Manifest, draw: Draw, own: dict[str, str]) -> Lifted:
    """Returns a copy of an fp32 graph for chunks, or raises `Obstacle`. The caller must prove it.

    `own` pairs the states that the model already passes, which are left as they are.
    """
    sequences = [spec.name for spec in manifest.inputs if spec.role == "step"]
    return _LiftingPass(model, manifest, draw).run(own, sequences)


class _LiftingPass(HistoryPass):
    def run(self, own: dict[str, str], sequences: list[str]) -> Lifted:
        nodes = list(self.model.graph)
        self._require_one_way(nodes)
        self._own = _reached(nodes, own) - _reached(nodes, sequences)
        rules = {
            "Pad": self._pad,
            "Concat": self._concat,
            "Scan": self._scan,
            "CumSum": self._cumulative_sum,
            **dict.fromkeys(_WINDOWS, self._window),
            **dict.fromkeys([*_JOINS, *_MEANS], self._reduction),
        }
        self._restore_lost_steps(nodes)
        for node in nodes:
            if self.recurs_over_time(node):
                self._recurrent(Layer(node))
            elif self.axes.reads_back(node) and not self._silence_after_first_step(node):
                rules.get(node.op_type, self._without_time)(node)
            elif self.axes.reads_ahead(node):
                self._last_steps(node)
        lifted, pairs = self._states.connect()
        return Lifted(self.finished(), Streaming(own | pairs, lifted, self.axes.frame))

    def _require_one_way(self, nodes: list[ir.Node]) -> None:
        for layer in map(Layer, filter(self.recurs_over_time, nodes)):
            if any(layer.backward):
                both = len(layer.backward) > 1
                raise Obstacle.at(layer.node, "is bidirectional" if both else "runs backwards")
        summaries: set[ir.Value] = set()  # The values without a time axis that later steps change.
        for node in nodes:
            backwards = node.attributes.get_ints("scan_input_directions", [])
            if any(backwards) and self.axes.reads_ahead(node):
                raise Obstacle.at(node, "runs backwards")
            # A product with a one-hot mask only picks the last step.
            results = [v for v in node.outputs if is_used(v) and not self._has_only_step(v, -1)]
            reads_summary = not summaries.isdisjoint(inputs_of(node))
            for value in filter(self.axes.holds_data, results):
                if not self.axes.time(value):
                    if reads_summary or self.axes.reads_ahead(node):
                        summaries.add(value)
                elif reads_summary or self.axes.awaits_later_steps(value):
                    raise Obstacle.at(node, "looks at later steps")
        for value in self.model.graph.outputs:
            if any(steps.extra > 0 for steps in self.axes.time(value).values()):
                raise Obstacle(f"the output {value.name} has more steps than its input gives")

    def _restore_lost_steps(self, nodes: list[ir.Node]) -> None:
        """Gives a node that loses steps, as `x[:, 1:]` does, as many from before the chunk.

        Its first results in a stream mean nothing, so padding must replace them before any use.
        """
        losers: dict[ir.Value, ir.Node] = {}  # The first node that each short value lost steps in.
        for node in nodes:
            first = next((losers[value] for value in inputs_of(node) if value in losers), None)
            mixes = self.axes.reads_back(node) or self.axes.reads_ahead(node)
            if first and mixes and node.op_type not in ("Pad", "Concat"):
                raise Obstacle.at(first, SHORTENS)
            for value in filter(self.axes.holds_data, node.outputs):
                if any(steps.extra < 0 for steps in self.axes.time(value).values()):
                    losers[value] = first or node
                    if value.is_graph_output():
                        raise Obstacle.at(losers[value], SHORTENS)
        for value, first in losers.items():
            node = cast(ir.Node, value.producer())
            _, after = self.only_time_axis(node, value)
            for index, x in self.timed_inputs(node):
                _, before = self.only_time_axis(node, x)
                if before.extra > 0 or before[:3] != after[:3] or before.extra < after.extra:
                    raise Obstacle.at(first, SHORTENS)
                if lost := before.extra - after.extra:
                    node.replace_input_with(index, self._with_history(node, x, lost, None))

    def _recurrent(self, layer: Layer) -> None:
        node, x = layer.node, self.axes[layer.x]
        self._require_no_padding(node, layer.x)
        like = replace(x, shape=(1, x.shape[1], layer.units), time={})
        number = self._states.new_name("hidden").partition(".")[2]
        node.resize_outputs(1 + len(layer.initial_states))
        for index, initial in enumerate(layer.initial_states):
            if initial is None or initial.name not in self._own:
                name = f"{('hidden', 'cell')[index]}.{number}"
                state, keep = self._states.carry(name, like, self._unless_zero(initial))
                set_input(node, 5 + index, state)
                final = node.outputs[1 + index]
                final.name = final.name or self.op.new_value().name
                keep(final)

    def _scan(self, node: ir.Node) -> None:
        first = len(node.inputs) - node.attributes["num_scan_inputs"].value
        for _, x in self.timed_inputs(node):
            self._require_no_padding(node, x)
        for index, (initial, final) in enumerate(
            zip(node.inputs[:first], node.outputs, strict=False)
        ):
            if initial is not None and initial.name not in self._own:
                if self.axes.time(final):
                    raise self.unknown_mixing(node)
                name, like = self._states.new_name("state"), self.axes[final]
                state, keep = self._states.carry(name, like, self._unless_zero(initial))
                node.replace_input_with(index, state)
                keep(final)

    def _cumulative_sum(self, node: ir.Node) -> None:
        x = self.steps_into(node)
        axis = self._require_no_padding(node, x)
        like = resized(self.axes[x], axis, 1)
        before, keep = self._states.carry(self._states.new_name("total"), like)
        self.change_output(node.outputs[0], lambda sums: self.op.Add(sums, before))
        keep(self.op.slice(self.op.Add(node.outputs[0], before), axis, -1, END))

    def _reduction(self, node: ir.Node) -> None:
        op, result, like = self.op, node.outputs[0], self.axes[node.outputs[0]]
        x = self.steps_into(node)
        axis, join = self._require_no_padding(node, x), _JOINS.get(node.op_type)
        if like.time:
            raise self.unknown_mixing(node)
        if join == "Add" and self._has_only_step(x, -1):
            return

        def so_far(chunk: ir.Value) -> ir.Value:
            name = self._states.new_name("total")
            before, keep = self._states.carry(name, like, chunk if join in ("Max", "Min") else None)
            if join:
                total = op.node(join, [before, chunk], {})[0]
            else:  # A mean is kept as a mean, which unlike a sum does not outgrow its precision.
                steps = op.cast(self.size(x, axis), op.dtype)
                share = op.cast(op.Div(steps, self._steps_so_far(steps, like)), like.dtype)
                total = op.Add(before, op.Mul(op.Sub(chunk, before), share))
            keep(total)
            return total

        self.change_output(result, so_far)

    def _without_time(self, node: ir.Node) -> None:
        """Handles a node that divides by the length, say, or that reads only the first step."""
        results = list(filter(is_used, node.outputs))
        timed = any(map(self.axes.time, results))
        if node.op_type in ARITHMETIC and not timed:

            def total(count: ir.Value, steps: Steps, like: Axes) -> ir.Value:
                return self._steps_so_far(self.op.cast(count, self.op.dtype), like)

            self.recount(node, total)
        elif timed and not all(map(self.axes.holds_data, filter(self.axes.time, node.inputs))):
            self._positions(node)
        elif self.axes.reads_ahead(node):
            raise Obstacle.at(node, f"needs all steps at once ({node.op_type})")
        elif timed:
            raise self.unknown_mixing(node)
        else:
            for result in results:
                self._hold(result)

    def _positions(self, node: ir.Node) -> None:
        """Goes on counting where an input counts the steps, as in a cumulative mean."""
        op, result = self.op, node.outputs[0]
        for index, value in enumerate(node.inputs):
            if value is not None and self.axes.time(value) and not self.axes.holds_data(value):
                axis, dtype = self._require_no_padding(node, value), self.axes[value].dtype
                counts = self.axes.in_long_run[str(value.name)]
                slopes = np.diff(counts, axis=axis)
                slope = slopes.take([0], axis)
                evenly = (slopes == slope).all()
                if (
                    node.op_type not in ARITHMETIC
                    or self.axes[value].batch is not None
                    or not evenly
                ):
                    raise Obstacle.at(node, "depends on the position of each step")
                steps = op.cast(self.size(value, axis), op.dtype)
                before = op.cast(op.Sub(self._steps_so_far(steps, self.axes[result]), steps), dtype)
                node.replace_input_with(
                    index, op.Add(value, op.Mul(before, self.constant(slope, dtype)))
                )

    def _hold(self, result: ir.Value) -> None:
        """Keeps what the first chunk gave for a value."""
        name, like = self._states.new_name("first"), self.axes[result]

        def first(chunk: ir.Value) -> ir.Value:
            state, keep = self._states.carry(name, like, chunk)
            keep(state)
            return state

        self.change_output(result, first)

    def _silence_after_first_step(self, node: ir.Node) -> bool:
        """Zeroes a value in later chunks if it has only a first step, and returns whether any did.

        This is how the initial state of an LSTM with a projection enters its graph.
        """
        values = dict.fromkeys(filter(None, [*node.inputs, *node.outputs]))
        found = [value for value in values if self._has_only_step(value, 0)]
        for value in found:
            if value.name not in self._own:
                like = self.axes[value]
                later = self._states.has_started(like), self.constant(0, like.dtype)
                self.change_output(value, functools.partial(self.op.Where, *later))
        return bool(found)

    def _has_only_step(self, value: ir.Value, step: int) -> bool:
        """Returns whether each row of a value is zero at all steps but one."""
        if not (time := self.axes.time(value)) or self.axes[value].batch in (None, *time):
            return False
        steps = np.moveaxis(self.axes.in_long_run[str(value.name)], min(time), 0)
        return bool(steps[step].any() and not np.delete(steps, step, 0).any())

    def _require_no_padding(self, node: ir.Node, x: ir.Value) -> int:
        """Returns the time axis of a value, which must hold the chunk's steps and no others."""
        axis, steps = self.only_time_axis(node, x)
        if steps.extra:
            raise Obstacle.at(node, "runs over padding as well as over the steps")
        return axis


def _reached(nodes: list[ir.Node], inputs: Iterable[str]) -> set[str | None]:
    """Returns the names of these inputs, and of all that is computed from their values."""
    names: set[str | None] = set(inputs)
    for node in nodes:
        if node.op_type != "Shape" and any(value.name in names for value in inputs_of(node)):
            names |= {value.name for value in node.outputs if value.name}
    return names
