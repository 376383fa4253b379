"""Lets lengths pass through NumPy in a trace, as in `np.argsort(-lengths.numpy())`.

There `.numpy()` returns the traced tensor itself. These patches give it the few NumPy functions and
methods that sorting by length needs, and make the conversions back to a tensor accept it.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import SymInt, Tensor
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

from rnnx.export.tracing.control_flow import sequences
from rnnx.export.tracing.control_flow.context import ACTIVE
from rnnx.export.tracing.patch_builtins import (
    SymbolicList,
    SymbolicType,
    is_dynamic,
    wrapped_vector,
)

_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    np.sort: lambda vector: vector.sort().values,
    np.argsort: lambda vector, kind=None: vector.argsort(),
    np.flip: lambda vector, axis=0: vector.flip(0),
    np.copy: torch.clone,
    np.max: torch.max,
    np.amax: torch.max,
}
_SIZES: dict[Any, Callable[..., Any]] = {
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, *axis: a.size(*axis) if axis else a.numel(),
}


def _array_function(self: Tensor, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if function in _SIZES:
        return _SIZES[function](*args, **kwargs)
    if function not in _FUNCTIONS or self.ndim != 1:
        raise TypeError(f"np.{function.__name__} has no place in a graph")
    return _FUNCTIONS[function](*args, **kwargs)


def _astype(self: Tensor, dtype: Any) -> Tensor:
    return self.to(getattr(torch, np.dtype(dtype).name))


def _array(original: Callable[..., Any], /, *values: Any, **options: Any) -> Any:
    value = next(iter(values), None)
    vector = value if isinstance(value, FakeTensor) else wrapped_vector(value)
    if vector is None:
        return original(*values, **options)
    dtype = options.get("dtype", next(iter(values[1:]), None))
    return vector.clone() if dtype is None else _astype(vector, dtype)


def _made(name: str, original: Callable[..., Any], /, *values: Any, **options: Any) -> Any:
    """Makes a traced tensor in place of an array whose size is dynamic."""
    sizes = values if name == "arange" else values[:1]
    if not any(map(is_dynamic, tree_leaves(sizes))):
        return original(*values, **options)
    made = getattr(torch, name)(*sizes)
    dtype = options.get("dtype", next(iter(values[len(sizes) :]), None))
    return made if dtype is None else _astype(made, dtype)


class _Constructor(SymbolicType):
    """Replaces `torch.LongTensor` and its like, which a function mode cannot intercept."""

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.kind, name)

    def __call__(cls, *values: Any, **options: Any) -> Any:
        if any(map(is_dynamic, values)):  # These are the sizes of an uninitialized tensor.
            return torch.zeros(values, dtype=cls.kind.dtype)
        vector = wrapped_vector(value := next(iter(values), None))
        if isinstance(value, list | Tensor) and sequences.is_symbolic(value):
            vector = sequences.from_nested(value)
        return cls.kind(*values, **options) if vector is None else vector.to(cls.kind.dtype)


def _repeat_list(count: SymInt, other: Any, original: Callable[..., Any]) -> Any:
    """Keeps `[time] * batch`, `[START] * batch` and `[None] * time` symbolic."""
    if type(other) is list and len(other) == 1 and is_dynamic(count):
        if is_dynamic(other[0]) or (type(other[0]) is int and not _is_steps(count)):
            return SymbolicList(torch.zeros(count, dtype=torch.int64) + other[0])
        if _is_steps(count):
            return sequences.Run(count, other[0]).ends()
    return original(count, other)


def _is_steps(count: SymInt) -> bool:
    flow = ACTIVE.get()
    return flow is not None and count.node.expr != flow.sizes["batch"].node.expr


def patches() -> Iterator[tuple[Any, str, Any]]:
    """Yields an owner, an attribute and its value during a trace."""
    original = torch.from_numpy
    yield torch, "from_numpy", lambda a: a if isinstance(a, FakeTensor) else original(a)
    yield FakeTensor, "__array_function__", _array_function
    yield FakeTensor, "copy", lambda self: self.clone()
    yield FakeTensor, "astype", _astype
    for name in ("__mul__", "__rmul__"):
        yield SymInt, name, functools.partialmethod(_repeat_list, original=getattr(SymInt, name))
    for name in ("array", "asarray"):
        yield np, name, functools.partial(_array, getattr(np, name))
    for name in ("zeros", "ones", "arange"):
        yield np, name, functools.partial(_made, name, getattr(np, name))
    for name in ("LongTensor", "IntTensor", "FloatTensor"):
        # `Tensor.type` recognizes these classes by name.
        yield torch, name, _Constructor(f"torch.{name}", (), {"kind": getattr(torch, name)})
