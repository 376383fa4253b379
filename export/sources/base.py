"""The interface through which export runs and traces a user's module or ONNX file."""

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from rnnx.export.parity.probes import Feed, Probe
from rnnx.export.samples import named_arguments
from rnnx.runtime.bundle.manifest import Limits, Manifest
from rnnx.runtime.errors import InputError

InputAxis = tuple[str, int]  # An input's name, and the index of one of its axes.

ONE_ROW_REMEDY = "Or give an example of one row, for a bundle that runs a row at a time"


class InputRejected(InputError):
    """The user's model failed on an input. Export provokes this to learn what the model accepts."""


class RowsNotSeparate(InputError):
    """No axis of an input or an output holds rows that the model keeps apart."""


class SharedInputs(RowsNotSeparate):
    """Some inputs have no batch axis, and the model keeps the rows of the others apart."""

    def __init__(self, message: str, names: Sequence[str]) -> None:
        super().__init__(message)
        self.names = names


class SourceModel(abc.ABC):
    """A model to export. The defaults suit a model whose code and layers cannot be inspected."""

    name: str
    origin: str  # The manifest reports this as the source of the weights.
    example: Feed
    example_is_real: bool = True  # False if export made the example up.
    # These two are set only where the model or its example function declares them.
    batch_axes: dict[str, int] | None = None
    dynamic_axes: set[InputAxis] | None = None
    known_axes: Mapping[str, str] = {}  # What the example's form implies, as the `axes` option.
    known_states: Mapping[str, str] = {}  # What the model implies, as the `state` option.
    pad_ids: Sequence[int] = ()  # The `padding_idx` of each embedding.
    constants: Mapping[str, float] = {}  # The scalar inputs that the graph fixes, by name.
    # Why the graph that `graphs` last yielded takes only one row. `run` takes any number.
    batch_obstacle: str | None = None
    tolerance: float  # How far rounding alone may move a row's result from one batch to another.

    @abc.abstractmethod
    def run(self, feed: Feed, exact: bool = True) -> Feed:
        """Returns the outputs, with float32 rounding unless `exact`, or raises `InputRejected`."""

    @abc.abstractmethod
    def graphs(self, manifest: Manifest, probe: Probe) -> Iterator[ir.Model]:
        """Yields the model's ONNX graph, and then alternatives to try if that one fails parity."""

    @abc.abstractmethod
    def frozen_axis_message(self, axis: str, name: str, failure: str) -> str:
        """Words the error for an input that lacks a dynamic `axis`. Resizing it gave `failure`."""

    def to_feed(self, arguments: Any) -> Mapping[str, Any]:
        """Returns the graph's inputs for another call, given in the form that an example has."""
        return named_arguments(list(self.example), arguments)

    def failure_on(self, feed: Feed) -> str | None:
        """Returns the model's error message for these inputs, or None if it accepts them."""
        try:
            self.run(feed)
        except InputRejected as error:
            return str(error)
        return None

    def accepts(self, feed: Feed) -> bool:
        return self.failure_on(feed) is None

    def measured_run(self, feed: Feed) -> tuple[Feed, int]:
        """Returns the outputs, and the size of the largest inner tensor, or 0 if it is unknown."""
        return self.run(feed), 0

    def operations(self, feed: Feed) -> int:
        """Returns how many operations the model runs, which a loop raises, or 0 if unknown."""
        return 0

    def recurrent_steps(self, feed: Feed) -> list[int]:
        """Runs the model, and returns the number of steps of each recurrent layer in turn."""
        self.run(feed)
        return []

    @abc.abstractmethod
    def packed_lengths(self, feed: Feed) -> list[list[int]]:
        """Runs the model, and returns the lengths that each recurrent layer receives, sorted."""

    @abc.abstractmethod
    def run_forward_only(self, feed: Feed) -> Feed:
        """Runs the model with zero input weights in each recurrent layer's backward direction."""

    def may_hold_one_row(self) -> bool:
        """Returns whether the example may be one sequence, or a batch of one."""
        return False

    def take_rows_singly(self, reason: str, unbatched: bool = False) -> None:
        """Makes `run` call the model on a row at a time, and gives the example a batch axis."""
        raise InputError("name a batch axis in the axes of each input")

    def fix_inputs(self, names: Sequence[str]) -> bool:
        """Makes these inputs constants of the graph, at the example's values, or returns False."""
        return False

    def follow_values(self, probe: Probe, limits: Limits, frozen_time: bool) -> None:
        """Makes `run` take each row alone, if a value of the whole batch steers the model."""
        return

    def check_traceable(self, probe: Probe, limits: Limits, frozen_time: bool) -> None:
        """Raises `InputError` if a line of the model's code keeps the graph from being dynamic."""
        return

    def unflatten_output(self, output: str, probe: Probe) -> bool:
        """Splits a `[batch * time, ...]` output's first axis in later runs, or returns False."""
        return False

    def leave_out(self, output: str) -> bool:
        """Drops an output from later runs and from the graph, or returns False."""
        return False

    def first_layer_to_mix_rows(self, probe: Probe, row: int) -> str | None:
        """Names the first layer where a row's values differ from those of running it alone."""
        return None

    def first_layer_to_differ(self, probe: Probe) -> str | None:
        """Names the first layer where the graph last yielded differs from the model."""
        return None

    def branch_shapes(self, manifest: Manifest) -> Iterator[tuple[str, int, dict[str, int]]]:
        """Yields each line that tests a size, with rows and steps that take its untraced branch."""
        yield from ()
