"""Lengths that go through NumPy on their way to packing, as in `np.argsort(-lengths.numpy())`.

In a trace `.numpy()` gives the tensor itself, and these teach it the little that sorting needs.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensor

_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    np.sort: lambda vector: vector.sort().values,
    np.argsort: lambda vector, kind=None: vector.argsort(),
    np.flip: lambda vector, axis=0: vector.flip(0),
    np.copy: torch.clone,
    np.max: torch.max,
    np.amax: torch.max,
}


def _array_function(self: Tensor, function: Any, _: Any, args: Any, kwargs: Any) -> Tensor:
    if function not in _FUNCTIONS or self.ndim != 1:
        raise TypeError(f"np.{function.__name__} has no place in a graph")
    return _FUNCTIONS[function](*args, **kwargs)


def _astype(self: Tensor, dtype: Any) -> Tensor:
    return self.to(getattr(torch, np.dtype(dtype).name))


def patches() -> Iterator[tuple[Any, str, Any]]:
    """Each is an owner, an attribute and its value for the trace."""
    original = torch.from_numpy
    yield torch, "from_numpy", lambda a: a if isinstance(a, FakeTensor) else original(a)
    yield FakeTensor, "__array_function__", _array_function
    yield FakeTensor, "copy", lambda self: self.clone()
    yield FakeTensor, "astype", _astype
