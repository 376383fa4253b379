"""A stream's state: arrays by name for the caller, and one record of bytes inside."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rnnx.runtime.bundle.manifest import Manifest, Streaming
from rnnx.runtime.errors import InputError
from rnnx.runtime.inputs.ragged import Array
from rnnx.runtime.inputs.values import as_numbers, checked_values, dtype_kinds


class StateLayout:
    """The record has a field for each state, in the order of the graph's inputs."""

    def __init__(self, model: Manifest, streaming: Streaming) -> None:
        self._manifest = model.for_streams
        self.specs = [spec for spec in self._manifest.inputs if spec.name in streaming.states]
        self.dtype = np.dtype([(s.name, s.dtype, s.item_shape) for s in self.specs], align=True)
        # A graph's own states may pass any input's range, as a count does, or a pooling's padding.
        self._unbounded = [] if model.network else streaming.lifted
        self.initial = bytes(self.dtype.itemsize)

    def arrays(self, record: bytes) -> dict[str, Array]:
        fields = np.ndarray((), self.dtype, record)
        return {spec.name: fields[spec.name].copy() for spec in self.specs}

    def record(self, saved: Any) -> bytes:
        """Validates a saved state. An array may also have the graph's shape for one row."""
        names = [spec.name for spec in self.specs]
        remedy = f"give what stream.state returned for this bundle, which has {', '.join(names)}"
        if not isinstance(saved, Mapping):
            raise InputError(f"a state is arrays by name, not {type(saved).__name__}; {remedy}")
        if unknown := [name for name in saved if name not in names]:
            raise InputError(f"the model has no state {unknown[0]!r:.40}; {remedy}")
        fields = np.zeros(1, self.dtype)
        for spec in self.specs:
            if spec.name not in saved:
                raise InputError(f"the state lacks {spec.name}; {remedy}")
            values = as_numbers(saved[spec.name], f"the state {spec.name}", None, dtype_kinds(spec))
            if values.shape not in (spec.item_shape, spec.shape_for(1, 1)):
                raise InputError(
                    f"the state {spec.name} has shape {list(values.shape)}, "
                    f"not {list(spec.item_shape)}; {remedy}"
                )
            row = values.reshape(1, *spec.item_shape)
            as_is = spec in self._unbounded and row.dtype == spec.dtype and not np.isnan(row).any()
            try:
                fields[spec.name] = (
                    row if as_is else checked_values(self._manifest, spec, row, None)
                )
            except InputError as error:
                raise InputError(f"the saved state is not valid: {error.cause}") from None
        return fields.tobytes()
