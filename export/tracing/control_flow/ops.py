"""A function mode that lets PyTorch's functions take symbolic indices and lists of steps."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import SymBool, SymInt, Tensor
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from rnnx.export.sources.tracebacks import is_user_frame
from rnnx.export.tracing.control_flow import indexing, sequences
from rnnx.export.tracing.control_flow.branches import same, truth
from rnnx.export.tracing.control_flow.context import ACTIVE, Flow, Unsupported
from rnnx.export.tracing.control_flow.iterables import ONE, is_rows
from rnnx.export.tracing.control_flow.observation import Observation
from rnnx.export.tracing.control_flow.scalars import (
    as_number,
    constant,
    is_unknown,
    loops_in,
    symbols,
)
from rnnx.export.tracing.control_flow.sequences import Column, Run, holds_run
from rnnx.export.tracing.input_checks import current_instruction
from rnnx.export.tracing.patch_builtins import is_dynamic

_IN_PLACE_OPERATORS = {
    f"__i{name}__"
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor")
}
_JOINS = ("cat", "concat", "concatenate")
# These work along an axis and keep it, so the passes after a row's end would reach the others.
_ACROSS_STEPS = ("conv", "flip", "pool", "pad", "norm", "roll", "sort")


class FlowOps(TorchFunctionMode):
    def __init__(self, flow: Flow, tests: Observation) -> None:
        super().__init__()
        self._flow, self._tests = flow, tests
        self._pieces: dict[int, tuple[Tensor, Tensor, Any]] = {}  # The source of each `x[t]`.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "size", "dim", "requires_grad_", "detach_"):
            if isinstance(result := func(*args, **kwargs), Tensor):  # As from `x.T`.
                self._flow.origins.record(func, args, kwargs, result, of_one_row=False)
            return result
        if name == "__bool__":
            return self._truth(args[0])
        in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and name[0] != "_")
        target = args[0] if args and (in_place or name == "__setitem__") else kwargs.get("out")
        if isinstance(target, Tensor):
            self._before_write(target)
        self._of_one_row = False
        result = self._call(name, func, args, kwargs)
        if isinstance(target, Tensor):
            self._write_back(target)
            self._flow.origins.record(func, args, kwargs, target._base, True)  # noqa: SLF001
        self._flow.origins.record(func, args, kwargs, result, self._of_one_row)
        if self._flow.rows_end_apart:
            self._check_ends(name, args, result)
        return result

    def _truth(self, tensor: Tensor) -> bool:
        instruction = current_instruction()
        if (passes := self._tests.checks.get(instruction)) is not None:
            return passes  # A trace cannot know a tensor's value, and assumes valid input.
        if not self._flow.origins.varies(tensor) and instruction in self._tests.steady:
            return self._tests.steady[instruction]  # It tests a weight.
        return truth(tensor)

    def _call(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        first = args[0] if args else kwargs.get("tensors")
        if isinstance(first, Tensor):
            special = getattr(self, f"_on_{name.strip('_')}", None)
            if special and (result := special(*args, **kwargs)) is not NotImplemented:
                return result
        elif name in _JOINS or holds_run(first) or name in ("tensor", "as_tensor"):
            return self._from_list(name, func, args, kwargs)
        return func(*args, **kwargs)

    def _from_list(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        items = args[0] if args else kwargs.get("tensors", kwargs.get("data"))
        axis = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
        if name in ("tensor", "as_tensor"):
            if not sequences.is_symbolic(items) or isinstance(items, Tensor):
                return func(*args, **kwargs)
            tensor = sequences.from_nested(items)
            return tensor.to(kwargs.get("dtype") or tensor.dtype)
        if not holds_run(items):
            result, flow = func(*args, **kwargs), self._flow
            flow.joins[id(result)] = result, list(items), axis
            if id(items[0]) in flow.growing:
                flow.growing[id(result)] = result, axis % result.ndim, items[-1]
            return result
        if name == "stack":
            return sequences.stacked(items).movedim(0, axis)
        if name in (*_JOINS, "vstack", "hstack"):
            rank = sequences.stacked(items).ndim - 1 if name.endswith("stack") else 0
            if name == "vstack" and rank < 2:
                return sequences.stacked(items)
            return sequences.concatenated(items, int(rank > 1) if name == "hstack" else axis)
        return func(*args, **kwargs)

    def _on_getitem(self, x: Tensor, index: Any) -> Any:
        if id(x) in self._flow.ones and isinstance(index, int | SymInt):
            return ONE
        _, axis, latest = self._flow.growing.get(id(x), (None, 0, None))
        parts = index if type(index) is tuple else (index,)
        if latest is not None and len(parts) > axis and _is_last(parts[axis]):
            return latest[index]
        if (piece := indexing.read(x, index)) is None:
            return NotImplemented
        self._of_one_row = any(map(loops_in, parts))
        self._pieces[id(piece)] = piece, x, index
        return piece

    def _on_setitem(self, x: Tensor, index: Any, value: Any) -> Any:
        if (changed := indexing.written(x, index, value)) is None:
            return NotImplemented
        self._of_one_row = True
        x.copy_(changed)
        return None

    def _on_select(self, x: Tensor, dim: int, index: Any) -> Any:
        return self._on_getitem(x, (*[slice(None)] * (dim % x.ndim), index))

    def _on_narrow(self, x: Tensor, dim: int, start: Any, length: Any) -> Any:
        return self._on_getitem(x, (*[slice(None)] * (dim % x.ndim), slice(start, start + length)))

    def _on_item(self, x: Tensor) -> Any:
        """Only an integer becomes a symbol. Any other tensor serves for its own value."""
        if not self._flow.origins.varies(x):
            return NotImplemented
        return x.reshape(()) if x.is_floating_point() or x.dtype == torch.bool else as_number(x)

    def _on_is_all_true(self, _: Tensor) -> bool:
        """PyTorch checks arguments with this, as a distribution does. A graph assumes they pass."""
        return True

    def _on_unbind(self, x: Tensor, dim: int = 0) -> Any:
        if is_rows(x) or not is_dynamic(x.shape[dim]):
            return NotImplemented
        return tuple(Run(x.shape[dim], Column(x, dim % x.ndim)).ends())

    def _on_split(self, x: Tensor, width: Any = None, dim: int = 0, **named: Any) -> Any:
        width = next(iter(named.values()), width)
        if not isinstance(width, int) or not is_dynamic(size := x.shape[dim]):
            return NotImplemented
        count = sequences.counting(0, size, width).count
        if constant(count) == 1:
            return (x,)
        return tuple(Run(count, Column(x, dim % x.ndim, width=width)).ends())

    def _on_chunk(self, x: Tensor, chunks: Any, dim: int = 0) -> Any:
        return self._on_split(x, 1, dim) if same(chunks, x.shape[dim]) else NotImplemented

    def _on_where(self, condition: Tensor, *others: Any, **named: Any) -> Any:
        """Older code gives `torch.where` a mask of bytes, which ONNX does not take."""
        is_bytes = condition.dtype == torch.uint8 and not isinstance(named.get("other"), Tensor)
        return torch.where(condition.bool(), *others, **named) if is_bytes else NotImplemented

    def _before_write(self, tensor: Tensor) -> None:
        for watcher in self._flow.watchers:
            watcher(tensor)

    def _write_back(self, tensor: Tensor) -> None:
        """`x[t]` is a copy here and a view in PyTorch, so a write to it must reach `x`."""
        base = tensor if tensor._base is None else tensor._base  # noqa: SLF001
        for known in {id(tensor), id(base)} & self._pieces.keys():
            piece, whole, index = self._pieces[known]
            self._before_write(whole)
            self._on_setitem(whole, index, piece)
            self._write_back(whole)

    def _check_ends(self, name: str, args: Any, result: Any) -> None:
        """Refuses to combine a loop's passes when each row has its own number of them."""

        def endings(values: Any) -> set[Any]:
            sizes = (n for t in tree_leaves(values) if isinstance(t, Tensor) for n in t.shape)
            return set().union(*map(symbols, sizes)) & self._flow.endings.keys()

        if not isinstance(result, Tensor) or not endings(args) or name.startswith("new_"):
            return
        if not endings(result) or any(word in name for word in _ACROSS_STEPS):
            raise Unsupported("combines the passes of a loop that ends apart for each row")


def _is_last(part: Any) -> bool:
    return same(part, -1) or (isinstance(part, slice) and same(part.start, -1) and not part.stop)


def patches() -> Iterator[tuple[Any, str, Any]]:
    """Yields an owner, an attribute and its value during a trace."""
    original: Callable[[SymBool], bool] = SymBool.__bool__

    def test(self: SymBool) -> bool:
        flow = ACTIVE.get()
        if flow is None or not _is_asked_by_user():
            return original(self)
        is_wanted = getattr(flow.deciders[-1], "takes_size", lambda _: False)
        return truth(self) if is_unknown(self) or is_wanted(self) else original(self)

    def tolist(self: FakeTensor, original: Any = FakeTensor.tolist) -> Any:
        if ACTIVE.get() is None or not self.ndim or is_rows(self) or not is_dynamic(self.shape[0]):
            return original(self)
        is_number = self.ndim == 1 and not self.is_floating_point() and self.dtype != torch.bool
        return Run(self.shape[0], Column(self, is_number=is_number)).ends()

    yield SymBool, "__bool__", test
    yield FakeTensor, "tolist", tolist


def _is_asked_by_user() -> bool:
    """Returns whether the test is in the user's code, directly or through an integer's truth."""
    frame = sys._getframe(2)  # noqa: SLF001  It has no public name.
    if frame.f_code.co_name == "__bool__" and frame.f_back:
        frame = frame.f_back
    return is_user_frame(frame)
