"""A function mode that traces PyTorch's cumulative functions as loops.

ONNX has only a cumulative sum. The exporter makes `logcumsumexp` of that, which underflows in the
long rows of a parallel recurrence such as minGRU's, and it refuses the others.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnnx.export.scan import scan

_LOWEST = torch.finfo(torch.float32).min


class CumulativeOps(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _FUNCTIONS.get(getattr(func, "__name__", ""), func)(*args, **kwargs or {})


def _running(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int, start: Any) -> Tensor:
    def step(total: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        total = combine(total, value)
        return total, total

    steps = x.movedim(dim, 0)
    totals: Tensor = scan(step, steps.new_full(steps.shape[1:], start), steps)[1]
    return totals.movedim(0, dim)


def _logaddexp(input: Tensor, other: Tensor) -> Tensor:
    larger = torch.maximum(input, other).clamp(min=_LOWEST)
    return larger + ((input - larger).exp() + (other - larger).exp()).log()


def _logcumsumexp(input: Tensor, dim: int) -> Tensor:
    return _running(_logaddexp, input, dim, -torch.inf)


def _cumprod(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or (input.dtype if input.is_floating_point() else torch.int64)
    return _running(torch.mul, input.to(dtype), dim, 1)


def _extremes(combine: Callable[..., Tensor], x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Returns the running extremes, and the last place at which each was met."""
    if x.dtype == torch.bool:
        values, places = _extremes(combine, x.long(), dim)
        return values.bool(), places
    limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(torch.int32)
    values = _running(combine, x, dim, limits.min if combine is torch.maximum else limits.max)
    steps = torch.ones_like(x, dtype=torch.int64).cumsum(dim) - 1
    return values, _running(torch.maximum, steps * (x == values), dim, 0)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "logaddexp": _logaddexp,
    "logcumsumexp": _logcumsumexp,
    "cumprod": _cumprod,
    "cummax": lambda input, dim: torch.return_types.cummax(_extremes(torch.maximum, input, dim)),
    "cummin": lambda input, dim: torch.return_types.cummin(_extremes(torch.minimum, input, dim)),
}
