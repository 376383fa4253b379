"""A function mode that writes functions which ONNX lacks with those that it has.

The cumulative functions become loops. The exporter refuses most of them, and makes `logcumsumexp`
of a plain sum, which underflows in the long rows of a parallel recurrence such as minGRU's.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnnx.export.scan import scan
from rnnx.export.tracing.patch_builtins import is_dynamic

_LARGEST = torch.finfo(torch.float32).max


class Decompositions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        decomposed, kwargs = _FUNCTIONS.get(getattr(func, "__name__", "")), kwargs or {}
        # Unlike its namesake in `functional`, this pool also gives the indices.
        if decomposed is None or "out" in kwargs or func is torch.adaptive_max_pool1d:
            return func(*args, **kwargs)
        return decomposed(*args, **{"dim" if k == "axis" else k: v for k, v in kwargs.items()})


def _running(
    combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int, start: Any
) -> Tensor:
    """Combines the steps with a running total, which is `start` at first, or else step 0."""

    def step(total: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        total = combine(total, value)
        return total, total

    steps = x.movedim(dim, 0)
    first = steps[0].clone() if start is None else steps.new_full(steps.shape[1:], start)
    totals: Tensor = scan(step, first, steps)[1]
    return totals.movedim(0, dim)


def _logaddexp(input: Tensor, other: Tensor) -> Tensor:
    larger = torch.maximum(input, other).clamp(-_LARGEST, _LARGEST)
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
    values = _running(combine, x, dim, None)
    steps = torch.ones_like(x, dtype=torch.int64).cumsum(dim) - 1
    return values, _running(torch.maximum, steps * (x == values), dim, 0)


def _adaptive_pool(averages: bool, rank: int, input: Tensor, output_size: Any, **_: Any) -> Tensor:
    """Pools by a mask of each window, since the exporter would keep the example's windows."""
    counts = output_size if isinstance(output_size, tuple | list) else [output_size] * rank
    for axis, count in enumerate(counts, -rank):
        if count is None:
            continue
        if not is_dynamic(count) and count == 1:
            input = input.mean(axis, keepdim=True) if averages else input.amax(axis, keepdim=True)
            continue
        steps, size = input.movedim(axis, -1), input.shape[axis]
        windows, places = torch.arange(count)[:, None], torch.arange(size)
        inside = ((places + 1) * count > windows * size) & (places * count < (windows + 1) * size)
        if averages:
            pooled = steps @ inside.T.to(steps.dtype) / inside.sum(1)
        else:
            pooled = torch.where(inside, steps[..., None, :], -torch.inf).amax(-1)
        input = pooled.movedim(-1, axis)
    return input


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    distances: Tensor = torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, dim=-1)
    return distances


def _median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(input.flatten(), 0).values
    middle = (torch.full((1,), input.shape[dim]) - 1) // 2
    found = (each.index_select(dim, middle) for each in input.sort(dim))
    values, places = (each if keepdim else each.squeeze(dim) for each in found)
    return torch.return_types.median((values, places))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        f"adaptive_{kind}_pool{rank}d": functools.partial(_adaptive_pool, kind == "avg", rank)
        for kind in ("avg", "max")
        for rank in (1, 2, 3)
    },
    "cdist": _cdist,
    "median": _median,
    "logaddexp": _logaddexp,
    "logcumsumexp": _logcumsumexp,
    "cumprod": _cumprod,
    "cummax": lambda input, dim: torch.return_types.cummax(_extremes(torch.maximum, input, dim)),
    "cummin": lambda input, dim: torch.return_types.cummin(_extremes(torch.minimum, input, dim)),
}
