"""Finds the batch and time axes of every value in a graph, and the nodes that mix steps.

Both are found by running the graph, so they hold for any operator and any exporter. An axis is
known by how its size follows the input's. To see which nodes mix steps, every node is cut off from
the others and run on noise: first on all of it, and then on only its earlier or its later steps.
The noise also reaches what random inputs leave at zero, such as the count of a rare token.
"""

import bisect
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from rnnx.export.graph.emitter import is_used
from rnnx.export.graph.recording import Obstacle, inputs_of, is_close, recorder
from rnnx.export.parity.probes import Draw, Feed, full_probe
from rnnx.runtime.bundle.manifest import Manifest
from rnnx.runtime.inputs.ragged import Array

_DIVISIONS = ("Div", "Mod")  # An integer zero may end the process.


class Steps(NamedTuple):
    """The size of a time axis, as a function of the input's length. See `TensorSpec.steps`."""

    scale: int
    shift: int
    stride: int
    offset: int

    def at(self, length: int) -> int:
        return self.scale * ((length + self.shift) // self.stride) + self.offset

    @property
    def extra(self) -> int:
        """The steps beyond those that whole strides of the input give, such as padding."""
        return self.at(0)


@dataclass(frozen=True)
class Axes:
    """The axes of a value. The batch axis may hold several entries for each row, or its steps."""

    shape: tuple[int, ...]  # In the longer of the two runs.
    dtype: ir.DataType
    batch: int | None
    time: dict[int, Steps]
    rows_outermost: bool  # Whether a row's steps lie together, if one axis holds rows and steps.


class GraphAxes:
    """What running a graph shows about it. Values are known by name, so a pass may replace them.

    The graph must have no functions or unused nodes. It is run on `rows` rows of `long` steps, and
    on their first `short` steps. Both are multiples of `frame`, the stride of the whole graph.
    """

    def __init__(self, model: ir.Model, manifest: Manifest, draw: Draw) -> None:
        if len(manifest.axes) > 1:
            raise Obstacle("its inputs have more than one time axis")
        self._model, self._manifest, self._draw = model.clone(), manifest, draw
        # One row hides the batch axis, and TensorRT never finishes compiling a loop without it.
        self.rows = 1 if "batch" in manifest.obstacles else 2
        self._run = recorder(self._model)
        self._shapes = functools.cache(self._shapes_at)
        steps = self._find_steps()
        self.frame = frame = math.lcm(*(s.stride for own in steps.values() for s in own.values()))
        self.short = -(-self._start // frame) * frame
        self.long = self.short + max(4, 8 // frame) * frame
        if self._shapes(self.long) is None:  # A table of positions may end before that.
            self.long = max(self.short + frame, self._end // frame * frame)
        self._probe = full_probe("", manifest.inputs, draw, self.rows, {"time": self.long})
        self.in_long_run = self._run(self._probe.feed)
        self._run_first = functools.cache(lambda length: self._run(self._first_steps(length)))
        self.in_short_run = self._run_first(self.short)
        self._axes: dict[str, Axes] = {}
        self._describe(steps)
        self._kinds = list(
            dict.fromkeys(s for own in self._axes.values() for s in own.time.values())
        )
        self._trace_sources()

    def __getitem__(self, value: ir.Value) -> Axes:
        if (axes := self._axes.get(str(value.name))) is None:
            raise Obstacle(f"its value {value.name} is not a tensor that the graph computes")
        return axes

    def describe_as(self, new: ir.Value, known: ir.Value) -> None:
        """Gives a value that a pass has made the axes of one from the graph."""
        self._axes[str(new.name)] = self[known]

    def time(self, value: ir.Value | None) -> dict[int, Steps]:
        """Returns a value's time axes, of which an absent value has none."""
        axes = self._axes.get(str(value and value.name))
        return axes.time if axes else {}

    def holds_data(self, value: ir.Value | None) -> bool:
        """Returns whether a value depends on the inputs' values, and not just on their sizes."""
        return value is not None and value.name in self._data

    def knows_lengths(self, value: ir.Value | None) -> bool:
        """Returns whether a value holds no data, and comes from the model's own lengths or mask."""
        return value is not None and value.name in self._from_lengths

    def varies(self, value: ir.Value | None) -> bool:
        """Returns whether a value differs between the two runs."""
        name = str(value and value.name)
        short, long = self.in_short_run.get(name), self.in_long_run.get(name)
        return short is not None and long is not None and not is_close(short, long)

    def counted(self, value: ir.Value) -> Steps | None:
        """Returns the time axis whose size is in every element of this value, if there is one."""
        if self.time(value) or not self.varies(value):
            return None
        short, long = self.in_short_run[str(value.name)], self.in_long_run[str(value.name)]
        fits = (s for s in self._kinds if (short == s.at(self.short)).all())
        return next((s for s in fits if (long == s.at(self.long)).all()), None)

    def reads_ahead(self, node: ir.Node) -> bool:
        """Returns whether a node's result changes when its inputs lose their last steps."""
        return any(value.name in self._mixed[0] for value in node.outputs)

    def reads_back(self, node: ir.Node) -> bool:
        """Returns whether a node's result changes when its inputs lose their first steps."""
        return any(value.name in self._mixed[1] for value in node.outputs)

    def awaits_later_steps(self, value: ir.Value) -> bool:
        """Returns whether later input changes a value's steps so far, right padding apart."""
        if not (time := self.time(value)) or not self.holds_data(value):
            return False
        name = str(value.name)
        sizes = {axis: s.at(self.short) - max(s.extra, 0) for axis, s in time.items()}
        runs = self.in_short_run, self.in_long_run
        same = is_close(*(self._window(name, run[name], sizes, False) for run in runs))
        return not same or name in self._awaiting

    def _shapes_at(self, length: int, more_rows: int = 0) -> dict[str, tuple[int, ...]] | None:
        rows, time = self.rows + more_rows, {"time": length}
        try:
            values = self._run(full_probe("", self._manifest.inputs, self._draw, rows, time).feed)
        except Obstacle:
            return None
        return {name: array.shape for name, array in values.items()}

    def _find_steps(self) -> dict[str, dict[int, Steps]]:
        """Returns the formula of each axis that grows with the input's length."""
        limits = self._manifest.limits
        strides = [spec.steps[2] for spec in self._manifest.outputs if spec.steps]
        span = max(4, limits.min_length, _largest_stride(self._model.graph), *strides)
        self._start, self._end = limits.min_length + span, limits.min_length + 4 * span
        if self._shapes(self._end) is None:
            self._start = max(limits.min_length, limits.max_length // 4)
            self._end = limits.max_length
        first, last = self._shapes(self._start), self._shapes(self._end)
        if first is None or last is None:
            raise Obstacle("its graph does not run at every length")
        found: dict[str, dict[int, Steps]] = {}
        for name, shape in first.items():
            pairs = enumerate(zip(shape, last[name], strict=False))
            found[name] = {axis: self._fit(name, axis) for axis, (a, b) in pairs if a != b}
        return found

    def _fit(self, name: str, axis: int) -> Steps:
        """Finds a formula from the first two lengths at which an axis grows."""

        def size(length: int) -> int:
            shapes = self._shapes(length)
            return shapes[name][axis] if shapes and axis < len(shapes[name]) else -1

        def next_jump(after: int) -> int:
            if size(after + 1) > size(after):
                return after + 1
            return bisect.bisect(range(self._end + 1), size(after), after + 1, key=size)

        first = next_jump(self._start)
        second = next_jump(first)
        scale, stride = size(second) - size(first), second - first
        steps = Steps(scale, -first % stride, stride, 0)
        steps = steps._replace(offset=size(first) - steps.at(first))
        if scale < 1 or any(
            steps.at(length) != size(length) for length in (self._start, self._end)
        ):
            raise self._irregular(name)
        return steps

    def _irregular(self, name: str) -> Obstacle:
        node = next(n for n in self._model.graph if any(v.name == name for v in n.outputs))
        return Obstacle.at(node, "gives a number of steps that follows no regular rule")

    def _describe(self, steps: dict[str, dict[int, Steps]]) -> None:
        graph, fewer = self._model.graph, self._shapes(self._start) or {}
        more = self._shapes(self._start, 1) if self.rows > 1 else fewer
        if more is None:
            raise Obstacle("its graph does not run on every number of rows")
        for value in (*graph.inputs, *(v for node in graph for v in node.outputs)):
            if (array := self.in_long_run.get(name := str(value.name))) is None:
                continue
            pairs = enumerate(zip(fewer[name], more[name], strict=False))
            batch, time = next((axis for axis, (a, b) in pairs if a != b), None), steps[name]
            outermost = batch is not None and batch < min(time, default=0)
            if batch in time:  # Reshaping keeps the order in which the rows and steps were.
                scale, shift, stride, offset = time[batch]
                time[batch] = Steps(scale // self.rows, shift, stride, offset // self.rows)
                node = value.producer()
                sources = (self[v] for v in (node.inputs if node else ()) if v and self.time(v))
                outermost = next((s.rows_outermost for s in sources if s.batch is not None), False)
            dtype = ir.DataType.from_numpy(array.dtype)
            self._axes[name] = Axes(array.shape, dtype, batch, time, outermost)
            for length, run in (self.short, self.in_short_run), (self.long, self.in_long_run):
                if len(fewer[name]) != array.ndim or run[name].shape != self._shape(name, length):
                    raise self._irregular(name)

    def _trace_sources(self) -> None:
        inputs = self._manifest.inputs
        self._data = {spec.name for spec in inputs if not spec.derived}
        self._from_lengths = {spec.name for spec in inputs if spec.derived}
        for node in self._model.graph:
            sources = {value.name for value in inputs_of(node)}
            for value in node.outputs if node.op_type not in ("Shape", "Size") else ():
                if sources & self._data and not self.counted(value):
                    self._data.add(str(value.name))
                elif sources & (self._data | self._from_lengths):  # A model may count its ids.
                    self._from_lengths.add(str(value.name))

    @functools.cached_property
    def _mixed(self) -> tuple[set[str], set[str]]:
        """The values that change when their node loses the last steps, and the first steps."""
        changed = self._on_noise(self._data)
        # A strided window reaches furthest past the end at the length that first gives it a step.
        lengths = {self.short + -steps.shift % steps.stride for steps in self._kinds}
        ahead = set[str]().union(*(changed(length, False) for length in sorted(lengths)))
        return ahead, changed(self.short, True)

    @functools.cached_property
    def _awaiting(self) -> set[str]:
        """The unpadded values that later steps change, whatever the values before them hold."""
        padded = {name for name, own in self._axes.items() for s in own.time.values() if s.extra}
        return self._on_noise(self._data - padded)(self.short, False)

    def _on_noise(self, names: set[str]) -> Callable[[int, bool], set[str]]:
        """Gives the readers of these values noise in their place.

        Returns a function that finds which of the values change when the noise is cut to a length.
        """
        apart = self._model.clone()
        given = {str(value.name): str(value.name) for value in apart.graph.inputs}
        results = [v for node in apart.graph for v in node.outputs if v.name in self._axes]
        compared = {str(v.name) for v in results if v.name in names and is_used(v)}
        divisors = {v.name for n in apart.graph if n.op_type in _DIVISIONS for v in inputs_of(n)}
        for value in results:
            if value.name in compared or value.name in self._from_lengths:
                stand_in = ir.val(f"{value.name}/given", self[value].dtype)
                for node, index in value.uses():
                    node.replace_input_with(index, stand_in)
                apart.graph.inputs.append(stand_in)
                given[str(stand_in.name)] = str(value.name)
        run, rng = recorder(apart, compared), np.random.default_rng(0)
        noisy = {name for name in given.values() if name in self._data and self._axes[name].time}
        flags = {
            name for name in noisy - divisors if not self._axes[name].dtype.is_floating_point()
        }

        def noise(name: str, length: int, from_end: bool, flag: int | None) -> Array:
            """The steps that the cut drops get the largest floats, or the opposite of `flag`."""
            array, sizes = self.in_long_run[name], self._sizes(name, length)
            if name in noisy and array.dtype.kind == "f":
                array = 8 * rng.standard_normal(array.shape, np.float32).astype(array.dtype)
                self._window(name, array, sizes, from_end)[...] /= 8
            elif name in flags and flag is not None:
                array = np.full(array.shape, not flag, array.dtype)
                self._window(name, array, sizes, from_end)[...] = flag
            return array

        def changed(length: int, from_end: bool) -> set[str]:
            shorter, found = self._run_first(length), set()
            for flag in (None, 0, 1) if flags else (None,):
                whole = {key: noise(name, length, from_end, flag) for key, name in given.items()}
                part = {
                    key: self._cut(name, whole[key], length, from_end)
                    if name in self._data
                    else shorter[name]
                    for key, name in given.items()
                }
                wanted, got = run(whole), run(part)
                for name in compared:
                    if not is_close(got[name], self._cut(name, wanted[name], length, from_end)):
                        found.add(name)
            return found

        return changed

    def _first_steps(self, length: int) -> Feed:
        masks = {"time": self._probe.masks["time"] & (np.arange(self.long) < length)}
        return replace(self._probe, masks=masks).take(range(self.rows), trim=True).feed

    def _sizes(self, name: str, length: int) -> dict[int, int]:
        return {axis: steps.at(length) for axis, steps in self._axes[name].time.items()}

    def _shape(self, name: str, length: int) -> tuple[int, ...]:
        shape, batch = list(self._axes[name].shape), self._axes[name].batch
        for axis, size in self._sizes(name, length).items():
            shape[axis] = size * (self.rows if axis == batch else 1)
        return tuple(shape)

    def _cut(self, name: str, array: Array, length: int, from_end: bool) -> Array:
        """Returns a copy of the first or the last steps of a value in the long run."""
        steps = self._window(name, array, self._sizes(name, length), from_end)
        return steps.copy().reshape(self._shape(name, length))

    def _window(self, name: str, array: Array, sizes: dict[int, int], from_end: bool) -> Array:
        """Returns a view of those steps, in which rows and steps never share an axis."""
        axes = self._axes[name]
        for axis, size in sorted(sizes.items(), reverse=True):
            place = axis
            if axis == axes.batch:
                both = (self.rows, -1) if axes.rows_outermost else (-1, self.rows)
                array = array.reshape(*array.shape[:axis], *both, *array.shape[axis + 1 :])
                place += axes.rows_outermost
            steps = slice(array.shape[place] - size, None) if from_end else slice(size)
            array = array[(*[slice(None)] * place, steps)]
        return array


def _largest_stride(graph: ir.Graph) -> int:
    """Returns a bound on the stride that convolutions and pooling give any axis."""
    strides: dict[ir.Value | None, int] = {}
    for node in graph:
        before = max((strides.get(value, 1) for value in node.inputs), default=1)
        own = (
            1 if node.op_type == "ConvTranspose" else max(node.attributes.get_ints("strides", [1]))
        )
        strides |= dict.fromkeys(node.outputs, before * own)
    return max(strides.values(), default=1)
