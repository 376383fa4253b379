"""Versions of Python's builtins that keep sizes and lengths symbolic in a trace.

Python requires plain numbers from `len(x)`, `int(n)` or `range(n)`, which would fix the example's
sizes in the graph. And `lengths.tolist()` would need a known number of rows. These versions return
symbols, or objects that wrap the tensor. On ordinary values they act as the originals do.
"""

import builtins
import functools
import math
import operator
from collections.abc import Callable, Iterator
from types import GenericAlias
from typing import Any

import numpy as np
import torch
from torch import SymInt, Tensor
from torch._subclasses import FakeTensor

from rnnx.export.tracing.control_flow import sequences
from rnnx.export.tracing.control_flow.scalars import as_number, as_tensor, is_unknown


class NoSingleValue(TypeError):
    """Python asked for one number or truth value from an `EachElement`."""


class EachElement:
    """Stands for all elements of a vector, so a comprehension over it runs once, vectorized."""

    def __init__(self, vector: Tensor) -> None:
        self.vector = vector

    def item(self) -> "EachElement":
        return self

    def apply(self, operation: Callable[..., Tensor], swapped: bool, other: Any) -> "EachElement":
        operands = self.vector, other.vector if isinstance(other, EachElement) else other
        return EachElement(operation(*(operands[::-1] if swapped else operands)))

    def __bool__(self) -> bool:
        raise NoSingleValue("a row's length has no one value")

    def __index__(self) -> int:
        return int(bool(self))


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "eq", "ne"):
    for _prefix in ("", "r"):
        _method = functools.partialmethod(
            EachElement.apply, getattr(operator, _name), _prefix == "r"
        )
        setattr(EachElement, f"__{_prefix}{_name}__", _method)


class SymbolicList(list[Any]):
    """A vector of dynamic size that poses as a list. Its only item is an `EachElement`."""

    def __init__(self, vector: Tensor) -> None:
        super().__init__([EachElement(vector)])

    def __getitem__(self, index: Any) -> Any:
        taken = as_vector(self)[index]
        return SymbolicList(taken) if taken.ndim else taken.item()

    def __setitem__(self, index: Any, value: Any) -> None:
        raise NoSingleValue("a list with an item for each row cannot be changed")


class SymbolicRange:
    """A `range` over a dynamic size. Only code without hooks iterates it, which fixes the size."""

    def __init__(self, *bounds: Any) -> None:
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        self.run = sequences.counting(start, stop, step)

    def __iter__(self) -> Iterator[int]:
        return map(self.run.at, range(self.run.count))

    def __getitem__(self, index: Any) -> Any:
        return sequences.item(self.run.ends(), index)


def wrapped_vector(value: Any) -> Tensor | None:
    """Returns the tensor behind a `SymbolicList` or a comprehension over one, or else None."""
    if isinstance(value, list | tuple) and len(value) == 1:
        return only.vector if isinstance(only := next(iter(value)), EachElement) else None
    return None


def as_vector(value: Any) -> Tensor:
    """Converts lengths, in any form that `pack_padded_sequence` accepts, to a tensor."""
    if (vector := value if isinstance(value, Tensor) else wrapped_vector(value)) is not None:
        return vector
    return sequences.from_nested(list(value))


def is_dynamic(size: Any) -> bool:
    return isinstance(size, SymInt) and not size.node.expr.is_number


def _len(value: Any, /) -> Any:
    if isinstance(value, EachElement) and hasattr(value, "lengths"):  # It is each row of a list.
        return EachElement(value.lengths)
    if sequences.holds_run(value):
        return sequences.length(value)
    if isinstance(value, SymbolicRange):
        return value.run.count
    vector = value if isinstance(value, Tensor) and value.ndim else wrapped_vector(value)
    return len(value) if vector is None else vector.shape[0]


def _max_or_min(name: str, *values: Any, **options: Any) -> Any:
    are_integers = len(values) == 2 and all(isinstance(value, int | SymInt) for value in values)
    if are_integers and any(map(is_unknown, values)):
        return getattr(torch, f"sym_{name}")(*values)
    if len(values) == 1 and torch.compiler.is_exporting() and not options:
        if isinstance(values[0], Tensor) and values[0].ndim == 1:
            return getattr(values[0], name)()
        if sequences.holds_run(values[0]):
            return getattr(as_vector(values[0]), name)().item()
        if (vector := wrapped_vector(values[0])) is not None:
            return getattr(vector, name)().item()
    if len(values) == 2 and any(isinstance(value, EachElement) for value in values):
        each, bound = sorted(values, key=lambda value: not isinstance(value, EachElement))
        return EachElement(each.vector.clamp(**{"min" if name == "max" else "max": bound}))
    return getattr(builtins, name)(*values, **options)


def _sorted(values: Any, /, **options: Any) -> Any:
    if (vector := wrapped_vector(values := list(values))) is None:
        return sorted(values, **options)
    return SymbolicList(vector.sort(descending=options.get("reverse", False)).values)


def _real_function(name: str, original: Any, value: Any, /, *base: Any) -> Any:
    """Applies a function of `math` to a size, a loop's index or a traced tensor."""
    if not isinstance(value, FakeTensor | SymInt | torch.SymFloat):
        return original(value, *base)
    if name == "sqrt" and not isinstance(value, Tensor):  # Python may still need a number of it.
        return torch.sym_float(value) ** 0.5
    result = getattr(torch, name)(as_tensor(value).float())
    return result / math.log(*base) if base else result


def patches() -> Iterator[tuple[Any, str, Any]]:
    """Yields an owner, an attribute and its value during a trace."""
    for name in ("sqrt", "exp", "log", "log2", "log10", "log1p", "sin", "cos", "tanh"):
        yield math, name, functools.partial(_real_function, name, getattr(math, name))
        for kind in SymInt, torch.SymFloat:  # NumPy calls an object's method of the same name.
            yield kind, name, lambda self, name=name: getattr(math, name)(self)


class SymbolicType(type):
    """Makes a class that equals the type `kind`, but keeps a symbolic argument when called."""

    kind: Any

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.kind)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.kind

    def __hash__(cls) -> int:
        return hash(cls.kind)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Gets `x.to(int)` past PyTorch's argument parser, which knows only the real types."""
        return func(*map(real_type, args), **{k: real_type(v) for k, v in (kwargs or {}).items()})

    @property
    def dtype(cls) -> Any:
        """NumPy reads this attribute when it is given the class as a dtype."""
        return np.dtype(cls.kind) if cls.kind in (int, float) else cls.kind.dtype

    def __call__(cls, *values: Any, **options: Any) -> Any:
        kind, value = cls.kind, next(iter(values), None)
        if kind is type:  # `type(x) is tuple` must meet the same replacement on both sides.
            found = type(*values, **options)
            return next((each for each in BUILTINS.values() if real_type(each) is found), found)
        if kind is range:
            values = tuple(map(as_number, values)) if torch.compiler.is_exporting() else values
            return SymbolicRange(*values) if any(map(is_dynamic, values)) else range(*values)
        if kind in (list, tuple):
            if isinstance(value, SymbolicRange):
                return kind(value.run.ends())
            vector = wrapped_vector(value) if not isinstance(value, Tensor) else value
            if vector is not None and vector.ndim == 1 and is_dynamic(vector.shape[0]):
                return SymbolicList(vector)
            if isinstance(value, Tensor) and value.ndim and is_dynamic(value.shape[0]):
                return kind(value.unbind())
            return kind(*values)
        if isinstance(value, EachElement):
            return EachElement(value.vector.long() if kind is int else value.vector.float())
        if isinstance(value, Tensor) and torch.compiler.is_exporting():
            value = (value.long() if kind is int else value.float()).item()
            if isinstance(value, Tensor):
                return value
        if isinstance(value, SymInt | torch.SymFloat):
            return torch.sym_int(value) if kind is int else torch.sym_float(value)
        return kind(*values, **options)


def real_type(value: Any) -> Any:
    """Returns the type that a `SymbolicType` replaces, and any other value as it is."""
    return value.kind if isinstance(value, SymbolicType) else value


# `LineTracker` puts these into the globals of the user's files during a trace.
BUILTINS = {
    "len": _len,
    "max": functools.partial(_max_or_min, "max"),
    "min": functools.partial(_max_or_min, "min"),
    "sorted": _sorted,
    "range": SymbolicType("range", (), {"kind": range}),
    "type": SymbolicType(
        "type", (), {"kind": type, "__class_getitem__": classmethod(GenericAlias)}
    ),
    **{k.__name__: SymbolicType(k.__name__, (k,), {"kind": k}) for k in (int, float, list, tuple)},
}
