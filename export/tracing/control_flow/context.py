"""What is known about the loops and branches of the trace that is running."""

import contextvars
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import SymInt, Tensor

from rnnx.export.sources.tracebacks import Line
from rnnx.export.tracing.control_flow.origins import Origins

MARKER_DOMAIN = "rnnx.markers"

Size = Any  # An int or a SymInt. PyTorch's annotations do not allow the second where it works.


class Unsupported(Exception):
    """No graph can hold what the user's code did. The message continues "this line ..."."""

    line: Line | None = None  # The line at fault, if it is not the one that was running.


class Hopeless(Unsupported):
    """Tracing a loop's first pass apart from the rest would not help."""


@dataclass(eq=False)
class OpenLoop:
    """A loop whose body is being traced."""

    number: int
    index: Size
    count: Size | None  # How often it runs at most. It is None until a `while` has shown that.
    may_idle: bool  # Whether the graph can run a pass that Python would not, and discard it.
    may_split: bool = False  # Whether its first or last pass can be traced apart from the rest.


class Restart(BaseException):
    """Abandons the tracing of a loop, for it to start again in another way.

    It is no `Exception`, so that the user's handlers let it pass.
    """

    def __init__(self, target: object, last: bool = False) -> None:
        """`last` asks for the last pass to be traced apart from the rest, and not the first."""
        self.target, self.last = target, last


@dataclass
class Flow:
    sizes: Mapping[str, SymInt]  # Each dynamic axis.
    ranges: Mapping[str, range]  # The sizes that each of them may have.
    origins: Origins
    loops: list[OpenLoop] = field(default_factory=list)
    # The last of these says which way a test goes, when the trace cannot know.
    deciders: list[Callable[[Any], bool]] = field(default_factory=list)
    # These are told of each tensor that is about to be written to.
    watchers: list[Callable[[Tensor], None]] = field(default_factory=list)
    tensors: dict[Any, Tensor] = field(default_factory=dict)  # The source of each `.item()` symbol.
    aliases: dict[Any, Any] = field(default_factory=dict)  # What each opaque symbol stands for.
    # For a symbol that counts the passes of a loop that ends early: its largest value, and its
    # value in each row.
    endings: dict[Any, tuple[Size, Tensor]] = field(default_factory=dict)
    # By the id of each result of `torch.cat`: that result, its pieces and its axis.
    joins: dict[int, tuple[Tensor, Sequence[Tensor], int]] = field(default_factory=dict)
    # By the id of a tensor that grows with each pass: that tensor, its axis and its last piece.
    growing: dict[int, tuple[Tensor, int, Tensor | None]] = field(default_factory=dict)
    # By its id, the `batch_sizes` of each packed sequence of a single row.
    ones: dict[int, Tensor] = field(default_factory=dict)
    # Each test of sizes whose two sides were merged, as it holds for the traced sizes.
    size_tests: list[tuple[Any, Line]] = field(default_factory=list)
    rows_end_apart: bool = False  # Whether a loop ends for each row as if that row were alone.
    retraced: bool = False  # Whether any of the user's code ran other than once for each time.
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)


ACTIVE: contextvars.ContextVar[Flow | None] = contextvars.ContextVar("flow", default=None)


def current() -> Flow:
    flow = ACTIVE.get()
    assert flow is not None
    return flow


def marker(
    kind: str,
    inputs: Sequence[Tensor],
    dtype: torch.dtype,
    shape: Sequence[Size],
    **attributes: int,
) -> Tensor:
    """Adds a node that the exporter passes on as it is, for `scan_nodes.py` to replace."""
    name = f"{MARKER_DOMAIN}::{kind}"
    return torch.onnx.ops.symbolic(
        name, inputs, {**attributes}, dtype=dtype, shape=shape, version=1
    )
