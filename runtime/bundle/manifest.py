"""A bundle's `manifest.json`: the model's inputs, outputs and limits. See docs/bundle.md."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal, NotRequired, TypedDict, TypeVar

import numpy as np
from numpy.typing import NDArray

from rnnx.runtime.errors import Unavailable
from rnnx.runtime.text.entities import EntityMarks

FORMAT_VERSION = 2
PRECISIONS = ("fp32", "fp16", "int8")
DTYPES = ("float32", "int32", "int64", "bool")

# The last input of a kernel graph that has `Kernels.lengths`: int32, one length for each row.
KERNEL_LENGTHS = "rnnx.lengths"

_BLANK = "0" * 64  # The checksum is computed with this in its place.

Role = Literal["step", "row", "lengths", "mask", "state"]
Steps = int | Mapping[str, int]  # A padded length, either for all time axes or for each by name.
_Lengths = TypeVar("_Lengths", int, NDArray[np.int64])

_Part = TypeVar("_Part", "TensorSpec", "Limits", "Padding", "Streaming", "Manifest")


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of the graph. A dynamic axis is a name in `shape`."""

    name: str
    role: Role
    dtype: str
    shape: list[int | str]
    batch_axis: int = 0
    time_axis: int | None = None
    vocabulary: int | None = None  # For an input of token ids, the size of the vocabulary.
    pad_value: float | list[float] = 0  # For an output, this may be a whole step's values.
    measures: str = "time"  # For a lengths input, the time axis that it measures.
    ends_rows: bool = False  # The model infers each row's length from trailing `pad_value`s.
    steps: list[int] | None = None  # See `steps_for`.
    trimmed: bool = False  # The module trims this output to the batch's longest row.

    @cached_property
    def item_shape(self) -> tuple[int, ...]:
        """The shape of one step, or of one row."""
        return tuple(size for size in self.shape if isinstance(size, int))

    @cached_property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtype(self.dtype)

    @cached_property
    def axis(self) -> str:
        """The name of the time axis that this tensor has or measures."""
        return self.measures if self.time_axis is None else str(self.shape[self.time_axis])

    @property
    def shape_text(self) -> str:
        return f"[{', '.join(map(str, self.shape))}]"

    @property
    def derived(self) -> bool:
        """True for lengths and masks, which can be computed from a ragged batch's offsets."""
        return self.role in ("lengths", "mask")

    @cached_property
    def fill(self) -> NDArray[Any]:
        """`pad_value` as an array that broadcasts over steps."""
        fill = np.array(self.pad_value, self.dtype)
        return fill.reshape(self.item_shape) if fill.ndim else fill

    def derive(self, real: NDArray[np.bool_]) -> NDArray[Any]:
        """Computes this lengths or mask input, batch-first, from a `[batch, time]` step mask."""
        values = real.sum(axis=1) if self.role == "lengths" else real != self.pad_value
        derived: NDArray[Any] = values.reshape(values.shape + self.item_shape).astype(self.dtype)
        return derived

    def steps_for(self, length: _Lengths) -> _Lengths:
        """Returns this output's length for an input length. A strided layer makes them differ."""
        if self.steps is None:
            return length
        scale, shift, stride, offset = self.steps
        return scale * ((length + shift) // stride) + offset

    def shape_for(self, rows: int, steps: Steps) -> tuple[int, ...]:
        shape: list[Any] = list(self.shape)
        shape[self.batch_axis] = rows
        if self.time_axis is not None:
            length = steps if isinstance(steps, int | np.integer) else steps[self.axis]
            shape[self.time_axis] = self.steps_for(length)
        return tuple(shape)

    def rows_first(self, padded: NDArray[Any]) -> NDArray[Any]:
        """Transposes an array from the graph's order to `[batch, time, ...]` or `[batch, ...]`."""
        return padded.transpose(self._order) if self.reordered else padded

    def graph_order(self, rows_first: NDArray[Any]) -> NDArray[Any]:
        return rows_first.transpose(self._inverse_order) if self.reordered else rows_first

    @cached_property
    def reordered(self) -> bool:
        """True if the graph's order of axes is not `[batch, time, ...]` or `[batch, ...]`."""
        return self._order != sorted(self._order)

    @cached_property
    def _order(self) -> list[int]:
        first = [self.batch_axis, *([] if self.time_axis is None else [self.time_axis])]
        return first + [axis for axis in range(len(self.shape)) if axis not in first]

    @cached_property
    def _inverse_order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=self._order.__getitem__)


@dataclass(frozen=True)
class Limits:
    max_batch: int  # The most rows in one run of the graph; larger batches are split.
    max_length: int
    min_length: int = 1


@dataclass(frozen=True)
class Padding:
    ignored: bool  # Whether the module, given lengths, was found to ignore padding.
    pad_to: int | None


class Layer(TypedDict):
    """One recurrent layer of a `Network`."""

    cell: str  # "lstm" or "gru".
    hidden: int
    directions: int
    merge: str  # How the two directions are joined: "concat" or "sum".


class Network(TypedDict):
    """The architecture that the fused engines run in place of the graph. See docs/native.md."""

    input: str
    output: str
    input_size: int
    layers: list[Layer]
    head: str  # "final", "steps" or "attention".
    vocabulary: NotRequired[int]  # The rows of the embedding, if there is one.
    linear: NotRequired[int]  # The outputs of the last linear layer, if there is one.
    append_input: NotRequired[bool]
    attention_output: NotRequired[str]
    tanh_states: NotRequired[bool]
    tanh_pooled: NotRequired[bool]
    quantization: NotRequired[str]  # The arithmetic of a lower precision; see docs/native.md.


class Kernels(TypedDict):
    """Describes the graph in which rnnx's own operator stands in for recurrent nodes."""

    layers: list[str]  # A description of each node that was replaced, for `rnnx inspect`.
    arithmetic: str  # The arithmetic that passed the gate; see docs/native.md.
    lengths: bool  # The graph takes `KERNEL_LENGTHS`, and then ignores padding.


@dataclass(frozen=True)
class Streaming:
    """How a model carries its state from one chunk to the next. Every state starts as zeros."""

    states: dict[str, str]  # Each state input, and the output that gives its next value.
    # The state inputs that the model itself lacks. If there are any, streams have their own graphs.
    lifted: list[TensorSpec] = field(default_factory=list)
    frame: int = 1  # A chunk's length must be a multiple of this.
    # These two say of the streams' own graphs what `Padding.ignored` and `Manifest.kernels` say.
    ignores_padding: bool = False
    kernels: Kernels | None = None


@dataclass(frozen=True)
class Manifest:
    model: str
    weights: str
    precision: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    limits: Limits
    padding: Padding
    labels: list[str] | None
    network: Network | None
    # A built-in architecture has one batch-first input plus lengths, and outputs zeros at padded
    # steps. The file stores the opposite of this flag, as `padding.kept`.
    built_in: bool = field(kw_only=True)
    entity_marks: EntityMarks | None = field(default=None, kw_only=True)
    kernels: Kernels | None = field(default=None, kw_only=True)
    stream: Streaming | None = field(default=None, kw_only=True)
    # The scalar inputs of an ONNX file that export has fixed, with their values.
    constants: dict[str, float] = field(default_factory=dict, kw_only=True)
    longest_proved: int = field(default=0, kw_only=True)  # The longest row that the gate ran.
    # Why the model lacks an engine ("fused", "trt") or an ability ("kernels", "batch", "stream").
    obstacles: dict[str, str] = field(default_factory=dict)
    references: list[dict[str, Any]] = field(default_factory=list)
    parity: list[dict[str, Any]] = field(default_factory=list)
    samples: int = 0  # How many rows of the user's samples the gate ran.
    tools: dict[str, str] = field(default_factory=dict)
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    @cached_property
    def sequence(self) -> TensorSpec:
        """The first per-step input, or the first input of a model that has no time axis."""
        return next((spec for spec in self.inputs if spec.role == "step"), self.inputs[0])

    @cached_property
    def for_streams(self) -> "Manifest":
        """The manifest of the graphs that streams run, in which every state is a tensor."""
        stream = self.stream
        if stream is None or not stream.lifted:
            return self
        following = [replace(spec, name=stream.states[spec.name]) for spec in stream.lifted]
        return replace(
            self,
            inputs=[*self.inputs, *stream.lifted],
            outputs=[*self.outputs, *following],
            limits=replace(self.limits, min_length=stream.frame),
            padding=Padding(stream.ignores_padding, None),
            kernels=stream.kernels,
            stream=replace(stream, lifted=[]),
            network=None,
            built_in=False,
            references=[],
        )

    @property
    def fused_network(self) -> Network:
        """Returns `network`, for callers that cannot work without one."""
        if self.network is None:
            raise Unavailable("only a graph engine can run this model")
        return self.network

    @cached_property
    def data_inputs(self) -> list[TensorSpec]:
        """The inputs other than lengths and masks, which are the ones that a ragged batch holds."""
        return [spec for spec in self.inputs if not spec.derived]

    @cached_property
    def data_names(self) -> frozenset[str]:
        return frozenset(spec.name for spec in self.data_inputs)

    @cached_property
    def row_inputs(self) -> list[TensorSpec]:
        """The inputs that have one value for each row, states included."""
        return [spec for spec in self.data_inputs if spec.role != "step"]

    def chosen_outputs(self, names: tuple[str, ...] | None) -> list[TensorSpec]:
        """Returns the outputs that `Batch.wanted` names, in the graph's order."""
        return self.outputs if names is None else [s for s in self.outputs if s.name in names]

    @cached_property
    def axes(self) -> dict[str, list[TensorSpec]]:
        """The per-step inputs, grouped by the name of their time axis."""
        steps = [spec for spec in self.inputs if spec.role == "step"]
        return {first.axis: [s for s in steps if s.axis == first.axis] for first in steps}

    def encode(self) -> bytes:
        whole = {"format_version": FORMAT_VERSION, "checksum": _BLANK, **asdict(self)}
        whole["padding"]["kept"] = not whole.pop("built_in")
        text = json.dumps(whole, indent=1, allow_nan=False, ensure_ascii=False)
        blank = text.encode(errors="replace") + b"\n"  # A checkpoint's name may not be Unicode.
        return blank.replace(_BLANK.encode(), hashlib.sha256(blank).hexdigest().encode(), 1)


def decode_manifest(data: bytes) -> Manifest:
    """Parses a manifest that the native library has validated."""
    stored = json.loads(data)
    for key in ("inputs", "outputs"):
        stored[key] = [_from_fields(TensorSpec, spec) for spec in stored[key]]
    stored["limits"] = _from_fields(Limits, stored["limits"])
    if stream := stored.get("stream"):
        stream["lifted"] = [_from_fields(TensorSpec, spec) for spec in stream.get("lifted", [])]
        stored["stream"] = _from_fields(Streaming, stream)
    stored["built_in"] = not stored["padding"].get("kept")
    stored["padding"] = _from_fields(Padding, {"pad_to": None} | stored["padding"])
    return _from_fields(Manifest, {"labels": None, "network": None} | stored)


def _from_fields(kind: type[_Part], stored: dict[str, Any]) -> _Part:
    """Builds a dataclass and ignores unknown keys, which a later release may have added."""
    return kind(**{each.name: stored[each.name] for each in fields(kind) if each.name in stored})
