"""Makes tensors of the results that loops give: Python's lists, and tensors that end early.

If a loop ends on a value, as greedy decoding does, an output that has a place for each pass is made
as wide as the loop's bound. Each row is padded with zeros, and another output holds the lengths.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import rnn

from rnnx.export.tracing.control_flow import sequences
from rnnx.export.tracing.control_flow.context import Size, Unsupported, current
from rnnx.export.tracing.control_flow.scalars import (
    NUMBERS,
    as_tensor,
    evaluate,
    expression,
    known_values,
    symbols,
)
from rnnx.export.tracing.patch_builtins import wrapped_vector
from rnnx.export.tracing.patch_rnn import resized
from rnnx.runtime.inputs.ragged import Array


def is_numbers(value: Any) -> bool:
    """Returns whether a result is a number, a NumPy array or a nested list of them."""
    if sequences.holds_run(value) or wrapped_vector(value) is not None:
        return True
    if isinstance(value, list):
        return all(map(is_numbers, value))
    return isinstance(value, (np.ndarray, *NUMBERS))


def as_result(value: Any) -> Tensor:
    """Converts what `is_numbers` accepts. Lists of different lengths are padded with zeros."""
    if (vector := wrapped_vector(value)) is not None:
        return vector
    if sequences.holds_run(value):
        return sequences.stacked(value)
    if not isinstance(value, list):
        return torch.tensor(value) if isinstance(value, np.ndarray) else as_tensor(value)
    if not torch.compiler.is_exporting() and all(type(each) is int for each in value):
        return torch.tensor(value, dtype=torch.int64)
    rows = list(map(as_result, value))
    if len(rows) == 1 or not rows[0].ndim:
        return torch.stack(rows)
    return rnn.pad_sequence(rows, batch_first=True)


@dataclass(frozen=True)
class EarlyEnd:
    """An axis of an output that has a place for each pass of a loop that can end early."""

    axis: int  # It counts from the last, since a batch axis may be put in front.
    bound: Any  # An integer, or a SymPy expression of `sizes`.
    sizes: Mapping[str, Any]  # The symbol of each of the input's dynamic axes.
    lengths: str  # The name of the output that holds each row's length.

    def padded(self, row: Array, sizes: Mapping[str, int]) -> Array:
        width = int(evaluate(self.bound, {s: sizes[axis] for axis, s in self.sizes.items()}))
        widths = [(0, 0)] * row.ndim
        widths[self.axis] = 0, max(width - row.shape[self.axis], 0)
        return np.pad(row, widths)


def with_early_ends(results: dict[str, Tensor], taken: Mapping[str, Any]) -> dict[str, EarlyEnd]:
    """Pads a trace's results that end early, and adds their lengths under names not `taken`."""
    flow, found, names = current(), {}, dict[Any, str]()
    for name, result in list(results.items()):
        axes = [i for i, size in enumerate(result.shape) if symbols(size) & flow.endings.keys()]
        if not axes:
            continue
        size, known = result.shape[axes[0]], known_values()
        try:
            bound: Size = evaluate(size, known | {s: most for s, (most, _) in flow.endings.items()})
            lengths = evaluate(size, known | {s: rows for s, (_, rows) in flow.endings.items()})
        except LookupError:
            bound = None
        if (
            len(axes) > 1
            or isinstance(bound, Tensor | None)
            or symbols(bound) & flow.tensors.keys()
        ):
            raise Unsupported(
                f"gives {name} a size that depends on values and has no fixed bound. Loop over a "
                "range of a fixed number, or of one that follows from the input's sizes"
            )
        axis, result = axes[0], resized(result, axes[0], bound)
        if lengths.ndim:  # Each row has all passes, of which its own are the first.
            rows = flow.origins.batch_axis(result)
            if rows is None:
                raise Unsupported(f"gives {name} no axis for the rows")
            real = torch.arange(bound) < lengths[:, None]
            real = real[(..., *[None] * (result.ndim - 2))].movedim((0, 1), (rows, axis))
            result = result & real if result.dtype == torch.bool else result.masked_fill(~real, 0)
        if expression(size) not in names:
            choices = (f"{name}_lengths{'_out' * n}" for n in itertools.count())
            names[expression(size)] = own = next(c for c in choices if c not in {*results, *taken})
            results[own] = lengths.reshape(-1)
        sizes = {axis: expression(each) for axis, each in flow.sizes.items()}
        results[name] = result
        found[name] = EarlyEnd(
            axis - result.ndim, expression(bound), sizes, names[expression(size)]
        )
    return found


def padded_row(
    outputs: dict[str, Array], ends: Mapping[str, EarlyEnd], sizes: Mapping[str, int]
) -> dict[str, Array]:
    """Does to the module's own outputs for one row what `with_early_ends` does in the graph."""
    lengths = {end.lengths: np.array(outputs[name].shape[end.axis]) for name, end in ends.items()}
    return (
        outputs | {name: end.padded(outputs[name], sizes) for name, end in ends.items()} | lengths
    )
