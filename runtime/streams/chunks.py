"""Validates the chunks of a push into a batch, and divides its outputs between the streams."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rnnx.runtime.bundle.manifest import Manifest, Streaming, TensorSpec
from rnnx.runtime.errors import InputError
from rnnx.runtime.inputs.names import named_inputs
from rnnx.runtime.inputs.ragged import Array, Batch, Outputs, Ragged, single_row_offsets
from rnnx.runtime.inputs.rows import batch_from_rows
from rnnx.runtime.inputs.values import as_numbers, checked_values, dtype_kinds

_EMPTY = "the chunk is empty; push when there is at least one step"


class Chunks:
    """The inputs of a push, which are the model's without the states that a stream carries."""

    def __init__(self, model: Manifest, streaming: Streaming) -> None:
        whole = model.for_streams
        self.frame, self._states = streaming.frame, streaming.states
        least = -(-whole.limits.min_length // self.frame) * self.frame
        self.manifest = replace(
            whole,
            inputs=[spec for spec in model.inputs if spec.name not in streaming.states],
            outputs=model.outputs,
            limits=replace(whole.limits, min_length=least),
            stream=None,
            references=[],
        )
        # A push has one value of a per-row input for each stream, whatever the graph's axis order.
        self._by_stream = replace(self.manifest, inputs=[*map(_rows_first, self.manifest.inputs)])
        first, limits = self.manifest.sequence, self.manifest.limits
        self._dtype, self._item_shape = first.numpy_dtype, first.item_shape
        self._per_step = first.role == "step"
        self._lengths = range(limits.min_length, limits.max_length + 1)
        self._has_plain = len(self.manifest.data_inputs) == 1 and not first.ends_rows

    def is_plain(self, chunk: Any) -> bool:
        """Returns whether a chunk is an array of which only the values are left to check."""
        if type(chunk) is not np.ndarray or chunk.dtype is not self._dtype or not self._has_plain:
            return False
        shape = chunk.shape
        if not (self._per_step and shape):
            return not self._per_step and shape == self._item_shape
        whole = shape[0] in self._lengths and not shape[0] % self.frame
        return whole and shape[1:] == self._item_shape

    def one(self, chunk: Any, inputs: dict[str, Any], outputs: Any = None) -> Batch:
        """Validates the arguments of `Stream.push`."""
        named, wanted = self._named(chunk, inputs, outputs)
        manifest, tensors = self._by_stream, {}
        try:
            for spec in manifest.data_inputs:
                tensors[spec.name] = self._one_input(spec, named[spec.name])
            if len(manifest.data_inputs) - len(manifest.row_inputs) > 1:
                batch_from_rows(manifest, tensors)  # The per-step inputs must be equally long.
        except InputError as error:
            raise InputError(error.cause) from None
        return Batch(tensors, wanted=wanted)

    def many(self, count: int, chunks: Any, inputs: dict[str, Any], outputs: Any = None) -> Batch:
        """Validates the arguments of `Model.push`, for `count` streams."""
        if isinstance(chunks, list | tuple) and chunks and isinstance(chunks[0], Mapping):
            chunks = self._by_name(chunks, inputs.keys())
        named, wanted = self._named(chunks, inputs, outputs)
        for spec in self._by_stream.row_inputs:
            if isinstance(ragged := named[spec.name], Ragged):
                named[spec.name] = list(ragged)
        try:
            batch = batch_from_rows(self._by_stream, named)
            self.check_frames(batch)
        except InputError:
            self._explain(named)
            raise
        if batch.rows != count:
            raise InputError(
                f"there are {count} streams and {batch.rows} chunks; give one chunk for each stream"
            )
        batch.wanted = wanted
        return batch

    def check_frames(self, batch: Batch) -> None:
        """Raises unless each row of a valid batch is a whole number of frames."""
        for steps in batch.tensors.values() if self.frame > 1 else ():
            if isinstance(steps, Ragged) and (odd := steps.lengths % self.frame != 0).any():
                self._check_length(int(steps.lengths[odd.argmax()]), int(odd.argmax()))

    def format(self, outputs: Outputs, wanted: tuple[str, ...] | None) -> list[dict[str, Any]]:
        """Returns each row's outputs by name."""
        first, *others = self.manifest.chosen_outputs(wanted)
        name = first.name
        results = [{name: row} for row in _rows(outputs[name])]
        for spec in others:
            name = spec.name
            for result, row in zip(results, _rows(outputs[name]), strict=True):
                result[name] = row
        return results

    def format_one(self, outputs: Outputs, wanted: tuple[str, ...] | None) -> dict[str, Any]:
        result = {}
        for spec in self.manifest.chosen_outputs(wanted):
            out = outputs[spec.name]
            result[spec.name] = out.values if isinstance(out, Ragged) else out[0]
        return result

    def _named(
        self, first: Any, inputs: dict[str, Any], outputs: Any
    ) -> tuple[dict[str, Any], tuple[str, ...] | None]:
        named, wanted = named_inputs(self.manifest, first, inputs, outputs)
        if named.keys() != self.manifest.data_names:
            raise self._wrong_names(named)
        return named, wanted

    def _wrong_names(self, given: Mapping[str, Any]) -> InputError:
        names = [spec.name for spec in self.manifest.data_inputs]
        if carried := [name for name in given if name in self._states]:
            return InputError(
                f"the stream carries {carried[0]}; leave it out, or start from it with "
                "model.stream(state=...)"
            )
        unknown = [name for name in given if name not in names]
        missing = [name for name in names if name not in given]
        cause = f"there is no input {unknown[0]!r:.40}" if unknown else f"{missing[0]} is missing"
        return InputError(f"{cause}; a push takes {', '.join(names)}")

    def _by_name(self, chunks: Sequence[Any], shared: Any) -> dict[str, Any]:
        """Turns a dict for each stream into a list for each input."""
        names, rows = self.manifest.data_names - shared, []
        for row, chunk in enumerate(chunks):
            try:
                rows.append(named_inputs(self.manifest, chunk, {}, None)[0])
                if rows[-1].keys() != names:
                    raise self._wrong_names(rows[-1] | dict.fromkeys(shared - rows[-1].keys()))
            except InputError as error:
                raise InputError(error.cause, row) from None
        return {name: [each[name] for each in rows] for name in names}

    def _one_input(self, spec: TensorSpec, value: Any) -> Ragged | Array:
        values = as_numbers(value, spec.name, None, dtype_kinds(spec))
        if spec.role != "step":
            if values.shape != spec.item_shape:
                raise _wrong_shape(spec, values)
            return checked_values(self.manifest, spec, values[None], None)
        if not values.size:
            raise InputError(_EMPTY)
        if not values.ndim or values.shape[1:] != spec.item_shape:
            raise _wrong_shape(spec, values)
        self._check_length(len(values))
        offsets = single_row_offsets(len(values))
        return Ragged(checked_values(self.manifest, spec, values, offsets), offsets)

    def _check_length(self, length: int, row: int | None = None) -> None:
        limits = self.manifest.limits
        if length > limits.max_length:
            flaw = f"past the bundle's limit of {limits.max_length}; push it in parts"
        elif length % self.frame:
            flaw = f"not a whole number of frames of {self.frame}; keep the rest for the next push"
        elif length < limits.min_length:
            flaw = f"under the model's least, {limits.min_length}; wait for more steps"
        else:
            return
        raise InputError(f"the chunk's length, {length}, is {flaw}", row)

    def _explain(self, named: Mapping[str, Any]) -> None:
        """Raises the error that a push of the first bad chunk alone would, if there is one."""
        for spec in self._by_stream.data_inputs:
            chunks = named[spec.name]
            if isinstance(chunks, list | tuple) or (isinstance(chunks, np.ndarray) and chunks.ndim):
                for row, chunk in enumerate(chunks):
                    try:
                        self._one_input(spec, chunk)
                    except InputError as error:
                        raise InputError(error.cause, row) from None


def _rows_first(spec: TensorSpec) -> TensorSpec:
    if spec.time_axis is not None:
        return spec
    return replace(spec, shape=[spec.shape[spec.batch_axis], *spec.item_shape], batch_axis=0)


def _wrong_shape(spec: TensorSpec, values: Array) -> InputError:
    wanted = ["steps", *spec.item_shape] if spec.role == "step" else list(spec.item_shape)
    remedy = "give it that shape"
    if values.ndim > len(wanted):
        remedy = "a chunk has no batch axis"
    elif spec.role == "step" and values.shape == spec.item_shape:
        remedy = "a chunk of one step still has its time axis"
    return InputError(
        f"the chunk of {spec.name} has shape {list(values.shape)}, "
        f"not [{', '.join(map(str, wanted))}]; {remedy}"
    )


def _rows(tensor: Ragged | Array) -> Any:
    """Returns the rows of an output. Iterating over an array is faster than slicing it."""
    if not isinstance(tensor, Ragged):
        return tensor
    rows, values = len(tensor), tensor.values
    if rows > 8 and (lengths := tensor.lengths).min() * rows == len(values):
        return values.reshape(rows, lengths[0], *values.shape[1:])
    return tensor.rows()
