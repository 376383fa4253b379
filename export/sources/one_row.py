"""Gives a batch to a module that takes one sequence, or a batch of one, a row at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from rnnx.export.parity.probes import Feed
from rnnx.export.sources.arguments import InputSlot
from rnnx.export.sources.base import InputRejected
from rnnx.export.tracing.patch_builtins import SymbolicList, is_dynamic, wrapped_vector
from rnnx.export.tracing.trace import Forward
from rnnx.runtime.bundle.manifest import TensorSpec
from rnnx.runtime.inputs.ragged import Array


@dataclass(frozen=True)
class OneRow:
    """The batch axis of each of the module's tensors. One that has none gets a first axis."""

    inputs: Mapping[str, int | None]
    outputs: Mapping[str, int | None] = field(default_factory=dict)

    @classmethod
    def of(cls, example: Feed, outputs: Feed, known: Mapping[str, int], unbatched: bool) -> Self:
        """Reads one call of the module. Any axis of size 1 would do, so convention picks one."""
        first = next(iter(example))
        axes = {name: known.get(name, unit_axis(v, name != first)) for name, v in example.items()}
        if unbatched:
            return cls(dict.fromkeys(example))
        return cls(axes, {name: unit_axis(values, True) for name, values in outputs.items()})

    def batched(self, feed: Feed) -> Feed:
        """Returns one call's inputs as a batch of one row."""
        return {n: v[None] if self.inputs.get(n, 0) is None else v for n, v in feed.items()}

    def run(self, call: Callable[[Feed], Feed], feed: Feed) -> Feed:
        """Calls the module on each row, and joins the outputs."""
        sizes = {values.shape[self.inputs[name] or 0] for name, values in feed.items()}
        if len(sizes) > 1:
            raise InputRejected("its inputs have different numbers of rows")
        rows = [
            call({name: np.asarray(self._row(name, v, row)) for name, v in feed.items()})
            for row in range(sizes.pop())
        ]
        if any(row.keys() != rows[0].keys() for row in rows):
            raise InputRejected("the number of its outputs depends on the row")
        return {name: self._joined(name, [row[name] for row in rows]) for name in rows[0]}

    def traced(self, forward: Forward, outputs: Sequence[TensorSpec]) -> Forward:
        """Returns a `forward` for a trace that reads the first row alone, so that its size is 1."""

        def first_row(
            module: nn.Module, tensors: Mapping[str, Any], value_of: Callable[[InputSlot], Any]
        ) -> dict[str, Tensor]:
            def row_of(slot: InputSlot) -> Any:
                if (vector := wrapped_vector(value := value_of(slot))) is None:
                    return self._row(slot.name, value, 0)
                row = self._row(slot.name, vector, 0)
                return SymbolicList(row) if is_dynamic(row.shape[0]) else row.tolist()

            results = forward(module, {n: self._row(n, t, 0) for n, t in tensors.items()}, row_of)
            for spec in outputs:  # A squeeze may have removed the axis too.
                if spec.name in results and results[spec.name].ndim < len(spec.shape):
                    results[spec.name] = results[spec.name].unsqueeze(spec.batch_axis)
            return results

        return first_row

    def _row(self, name: str, values: Any, row: int) -> Any:
        axis = self.inputs[name]
        return values[row] if axis is None else values[(*[slice(None)] * axis, slice(row, row + 1))]

    def _joined(self, name: str, rows: list[Array]) -> Array:
        """Concatenates the rows of an output, padded with zeros if their lengths differ."""
        if (axis := self.outputs.get(name)) is None:
            axis, rows = 0, [row[None] for row in rows]
        if any(row.shape[axis : axis + 1] != (1,) or row.ndim != rows[0].ndim for row in rows):
            raise InputRejected(f"it gives {name} the shape {list(rows[0].shape)} for one row")
        shape = np.max([row.shape for row in rows], axis=0)
        return np.concatenate([np.pad(r, [(0, n) for n in shape - r.shape]) for r in rows], axis)


def unit_axis(values: Array, may_be_state: bool = False) -> int | None:
    """Returns the axis that is likeliest to be a batch of one row, or None if there is none."""
    if may_be_state and values.ndim == 3 and values.shape[1] == 1:
        return 1  # PyTorch's states are [layers, batch, units].
    if values.shape[:1] == (1,):
        return 0
    # The last axis of floats holds a step's features, even if there is only one.
    time_major = values.shape[1:2] == (1,) and (values.ndim > 2 or values.dtype.kind != "f")
    return 1 if time_major else None
