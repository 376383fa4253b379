"""The tensors that enter and leave one traced pass of a loop, between its marker nodes.

A `Scan` runs a number of passes that is known when it starts, and at least one. Where Python would
run fewer, the other passes are idle: they hand on the state that they were given.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnnx.export.tracing.control_flow.branches import Path, merged, same, select
from rnnx.export.tracing.control_flow.context import (
    MARKER_DOMAIN,
    OpenLoop,
    Size,
    Unsupported,
    current,
    marker,
)
from rnnx.export.tracing.control_flow.scalars import (
    as_number,
    as_tensor,
    at_least,
    expression,
    is_at_least,
    is_unknown,
    opaque,
    unknowns,
)

Later = Callable[[], Any]  # Gives a value once the loop is closed.


class Body:
    def __init__(self, count: Size | None, bound: Size | None, alive: Tensor | None) -> None:
        """`bound` limits a count that depends on data. `alive` is false if the loop has ended."""
        flow = current()
        self.count, self._alive = count, alive
        self._is_masked = is_unknown(count) and bound is not None
        self.most: Size = bound if self._is_masked else count
        self._may_be_empty = count is not None and not is_at_least(count, 1)
        self.passes = 1 if count is None else at_least(self.most, 1)
        number = next(flow.numbers)
        self._counter = marker("Enter", [as_tensor(self.passes)], torch.int64, (), loop=number)
        self.index = as_number(flow.origins.unmixed(flow.origins.add_varying(self._counter)))
        torch._check(self.index >= 0)  # noqa: SLF001  It has no public name.
        self.loop = OpenLoop(number, self.index, self.most, self._is_masked or self._may_be_empty)
        self._handed_on: list[tuple[Tensor, Tensor]] = []
        self._collected: list[Tensor] = []
        self._tallies: dict[tuple[bool, ...], Later] = {}

    def carry(self, initial: Tensor) -> Tensor:
        """Returns a tensor that is `initial` in the first pass, and then what was handed on."""
        flow, inputs = current(), [self._counter, initial]
        value = marker("Carried", inputs, initial.dtype, initial.shape, id=next(flow.numbers))
        return flow.origins.add_varying(value)

    def settle(self, paths: Sequence[Path]) -> None:
        """Takes the ways through the pass, and works out which passes are idle."""
        self.paths, leaving = paths, [path.attempt.left for path in paths]
        self.ends_early = any(leaving) or self._alive is not None
        self._conditions = [path.condition(by_row=any(leaving)) for path in paths]
        self._active = self._below_count(self._counter) if self._is_masked else None
        self.still_alive: Later = lambda: None
        if not self.ends_early:
            return
        ends = self.any_of(leaving)
        initial = as_tensor(True) if self._alive is None else self._alive
        initial = initial & torch.ones(ends.shape, dtype=torch.bool)
        if initial.ndim and current().loops:
            raise Unsupported("ends on a value of the whole batch, inside another loop")
        current().rows_end_apart |= bool(initial.ndim)
        alive = self.carry(initial)
        self._active = alive if self._active is None else alive & self._active
        self.still_alive = self.hand_on(initial, alive, ~ends)

    def _below_count(self, index: Tensor) -> Tensor:
        """A count may be the whole batch's, as `lengths.max()` is. That alone mixes no rows."""
        return current().origins.unmixed(index < as_tensor(self.count))

    def any_of(self, chosen: Sequence[bool]) -> Tensor:
        """Returns whether the pass takes one of these paths."""
        return either(self._conditions, chosen)

    def merged(self, values: Sequence[Any]) -> Any:
        return merged(self.paths, self._conditions, values)

    def hand_on(self, initial: Tensor, carried: Tensor, following: Tensor) -> Later:
        """Gives the next pass its value of `carried`. Returns the value after the last pass."""
        if self._active is not None:
            following = select(self._active, following, carried)
        place = len(self._handed_on)
        self._handed_on.append((carried, following))

        def final() -> Any:
            last = self._results[place]
            if self._may_be_empty and not self._is_masked:
                return select(self._below_count(as_tensor(0)), last, initial)
            return last

        return final

    def collect(self, value: Tensor) -> Later:
        """Returns the values of all passes, the idle ones too, stacked."""
        if any(self._changes_with_pass(size) for size in value.shape):
            raise Unsupported(
                "collects tensors whose shape changes from pass to pass. Pad them to one shape"
            )
        place = len(self._collected)
        self._collected.append(value)
        return lambda: self._results[len(self._handed_on) + place]

    def _changes_with_pass(self, size: Size) -> bool:
        if same(self.most, 1):
            return False
        return any(_number(s) >= _number(expression(self.index)) for s in unknowns(size))

    def is_steady(self, value: Tensor) -> bool:
        """Returns whether a tensor has one shape in all passes."""
        return not any(map(self._changes_with_pass, value.shape))

    def flags(self, chosen: Sequence[bool]) -> Later:
        """Returns, for each pass, 1 if it is not idle and takes one of these paths."""
        taken = self.any_of(chosen) & self._below_count(self._counter)
        return self.collect((taken if self._active is None else taken & self._active).long())

    def tally(self, chosen: Sequence[bool]) -> Later:
        """Returns the number of passes that take one of these paths, as from `ending`."""
        if all(chosen) and not self.ends_early:
            return lambda: self.count
        if (key := tuple(chosen)) not in self._tallies:
            flags, least = self.flags(chosen), int(all(chosen) and self._alive is None)
            self._tallies[key] = functools.cache(lambda: ending(self.most, flags().sum(0), least))
        return self._tallies[key]

    def close(self) -> None:
        carried, following = ([pair[side] for pair in self._handed_on] for side in (0, 1))
        if not (given := [*carried, *self._collected]):
            return
        shapes = [tuple(each.shape) for each in carried]
        shapes += [(self.passes, *each.shape) for each in self._collected]
        results = torch.onnx.ops.symbolic_multi_out(
            f"{MARKER_DOMAIN}::Exit",
            [self._counter, *carried, *following, *self._collected],
            {"carried": len(carried)},
            dtypes=[each.dtype for each in given],
            shapes=shapes,
            version=1,
        )
        self._results = [current().origins.add_varying(each) for each in results]


def either(conditions: Sequence[Tensor], chosen: Sequence[bool]) -> Tensor:
    """Returns whether one of the chosen conditions holds."""
    own = [each for each, wanted in zip(conditions, chosen, strict=True) if wanted]
    return functools.reduce(operator.or_, own, as_tensor(False))


def ending(most: Size, counts: Tensor, least: int = 0) -> Size:
    """Returns a count of passes that depends on values, as a symbol.

    If it differs by row, the symbol's own value is the largest possible, so that tensors keep every
    pass. The rows' values are in `Flow.endings`.
    """
    symbol = opaque(most, 1, is_alias=False) if counts.ndim else as_number(counts)
    torch._check(symbol >= least)  # noqa: SLF001  It has no public name.
    current().endings[expression(symbol)] = most, counts
    return symbol


def _number(symbol: Any) -> int:
    """Returns when a symbol was made. PyTorch numbers them in order."""
    return int(symbol.name[1:])
