"""Finds which axes of a file, beside the batch, may vary from one call to the next.

The declarations are only a start. A frozen axis is time if the graph runs at other sizes of it, and
a recurrent node then takes more steps. A dynamic axis may be a window that one step reads whole.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from rnnx.export.parity.probes import Feed
from rnnx.export.signature.value_ranges import first_rejected_between
from rnnx.export.sources.base import InputAxis
from rnnx.export.sources.onnx.batch_axis import Batching
from rnnx.export.sources.onnx.examples import Shape
from rnnx.export.sources.onnx.session import LayerSession, agree, resized, varied
from rnnx.runtime.inputs.ragged import Array

_Group = list[InputAxis]  # Axes of one size, which grow together.


class TimeFinder:
    def __init__(
        self,
        session: LayerSession,
        shapes: Mapping[str, Shape],
        batching: Batching,
        call: Feed,
        state: Mapping[str, str],
    ) -> None:
        """`session` runs the graph at any sizes. `state` has the pairs that the user named."""
        self._session, self._batching, self._state, self._call = session, batching, state, call
        self._outputs, self._steps = session.run(call), session.steps(call)
        self._axes = [
            (name, axis)
            for name, values in call.items()
            for axis in range(values.ndim)
            if axis != batching.axes[name] and name not in state
        ]
        self.declared = [(name, axis) for name, axis in self._axes if shapes[name][axis] is None]

    def is_window(self) -> bool:
        """Returns whether the declared dynamic axes all belong to a frame, and none is time."""
        times = [group for group in self._groups(self.declared) if self._is_time(group)]
        # A stream of a file that passes its state must give what the file's own calls give.
        return not any(not self._state or self._continues(group) for group in times)

    def steps_read(self) -> Feed | None:
        """Returns the call cut to its first steps, if the graph needs those and reads no others."""
        for group in self._groups(self.declared):
            call = varied(self._session, self._call, 0)
            takes = functools.partial(self._takes, group)
            least = first_rejected_between(takes, self._size(group), 0) + 1
            cut, whole = self._session.attempt(resized(call, group, least)), self._session.run(call)
            if cut and least > 1 and all(np.array_equal(cut[n], whole[n]) for n in whole):
                return resized(self._call, group, least)
        return None

    def frozen_time(self) -> _Group:
        """Returns the axes that the file freezes and the graph takes as time, if there are any."""
        for group in self._groups(self._axes):
            size = self._size(group)
            if not self._takes_more_steps(group, 2 * size):
                continue
            # A graph that picks its last step by number would run on more steps, but not on fewer.
            if not all(self._takes(group, n) for n in ((size + 1) // 2, size + 1, 2 * size + 1)):
                continue
            if not self._pairs(group) or (size in self._steps and self._continues(group)):
                return group
        return []

    def _groups(self, axes: _Group) -> Iterator[_Group]:
        """Yields each axis alone, and then with an axis of its size in each other input."""
        yield from ([axis] for axis in axes)
        for size in dict.fromkeys(self._size([axis]) for axis in axes):
            alike = [axis for axis in axes if self._size([axis]) == size]
            firsts = [next(own) for _, own in itertools.groupby(alike, lambda axis: axis[0])]
            yield from (firsts[:count] for count in range(len(firsts), 1, -1))

    def _size(self, group: _Group) -> int:
        return int(self._call[group[0][0]].shape[group[0][1]])

    def _at(self, group: _Group, size: int) -> Feed | None:
        """Returns the call at another size, with any lengths to match, if the graph takes it."""
        feed, own = resized(self._call, group, size), self._size(group)
        lengths = {
            name: np.where(values == own, size, np.minimum(values, size)).astype(values.dtype)
            for name, values in feed.items()
            if values.dtype.kind == "i" and values.size == self._batching.rows
            if name not in dict(group) and values.max() == own
        }
        for each in (feed | lengths, feed) if lengths else (feed,):
            outputs, batching = self._session.attempt(each), self._batching
            if outputs and all(
                values.ndim == self._outputs[name].ndim
                and ((axis := batching.axes[name]) is None or values.shape[axis] == batching.rows)
                for name, values in outputs.items()
            ):
                return each
        return None

    def _takes(self, group: _Group, size: int) -> bool:
        return self._at(group, size) is not None

    def _takes_more_steps(self, group: _Group, size: int) -> bool:
        feed = self._at(group, size)
        return feed is not None and self._session.steps(feed) != self._steps

    def _is_time(self, group: _Group) -> bool:
        size = self._size(group)
        if any(self._takes_more_steps(group, other) for other in (2 * size, size + 1)):
            return True
        # The recurrence may be a loop. Then an output grows, or the end of a long row changes one.
        if (doubled := self._at(group, 2 * size)) and self._grown_outputs(doubled):
            return True
        if (long := self._at(group, 16 * size)) is None:
            return False
        other, changed = varied(self._session, long, 0), dict(long)
        for name, axis in group:
            quarters = *np.split(long[name], 4, axis)[:3], np.split(other[name], 4, axis)[3]
            changed[name] = np.concatenate(quarters, axis)
        if all(np.array_equal(changed[name], long[name]) for name in long):
            return True  # No other values were accepted, so nothing speaks against the declaration.
        before, after = self._session.run(long), self._session.attempt(changed)
        return not after or not all(np.array_equal(before[name], after[name]) for name in before)

    def _grown_outputs(self, feed: Feed) -> list[str]:
        outputs = self._session.run(feed)
        return [name for name in outputs if outputs[name].shape != self._outputs[name].shape]

    def _pairs(self, group: _Group) -> Mapping[str, str]:
        """Returns each state input with the output that feeds it: as named, or else by shape."""
        grown = self._grown_outputs(self._at(group, 2 * self._size(group)) or self._call)
        free = {n: (v.shape, v.dtype) for n, v in self._outputs.items() if n not in grown}
        pairs = {}
        for name, values in self._call.items():
            fitting = [output for output in free if free[output] == (values.shape, values.dtype)]
            if fitting and name not in dict(group):
                pairs[name] = fitting[0]
                del free[fitting[0]]
        return {**pairs, **self._state}

    def _continues(self, group: _Group) -> bool:
        """Returns whether one call of two frames gives what two calls do, with the state passed."""
        if (doubled := self._at(group, 2 * self._size(group))) is None:
            return False
        noise = varied(self._session, doubled, 0)
        whole = doubled | {name: noise[name] for name, _ in group}
        results, carried = [], dict[str, Array]()
        for half in range(2):
            frame = {name: np.split(whole[name], 2, axis)[half] for name, axis in group}
            call = self._call | frame | carried
            if (outputs := self._session.attempt(call)) is None:
                return False
            results.append(outputs)
            carried = {name: outputs[output] for name, output in self._pairs(group).items()}
        for name, values in self._session.run(whole).items():
            first, second = (each[name] for each in results)
            grown = [i for i, size in enumerate(values.shape) if size != second.shape[i]]
            if not agree(values, np.concatenate([first, second], grown[0]) if grown else second):
                return False
        return True
