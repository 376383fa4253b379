"""Reasons about symbolic integers, and converts between them and tensors.

A loop's index is a symbol that PyTorch knows nothing about. What holds for all of its values is
found by evaluating the expression at every pass of the loop, for a spread of the input's sizes.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import sympy
import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from rnnx.export.tracing.control_flow.context import OpenLoop, Size, current, marker

SYMBOLIC = (SymInt, SymFloat, SymBool)
NUMBERS = (int, float, np.number, *SYMBOLIC)
# Of a longer loop, only this many passes at each end are evaluated.
_PASSES = 2500


def _extreme(name: str, a: Any, b: Any) -> Any:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return getattr(torch, f"{name}imum")(as_tensor(a), as_tensor(b))
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return getattr(np, f"{name}imum")(a, b)
    return getattr(torch, f"sym_{name}")(a, b)


_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": functools.partial(_extreme, "max"),
    "Min": functools.partial(_extreme, "min"),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "And": operator.and_,
    "Or": operator.or_,
}


def expression(value: Any) -> Any:
    return value.node.expr if isinstance(value, SYMBOLIC) else value


def symbols(value: Any) -> set[Any]:
    return set(getattr(expression(value), "free_symbols", ()))


def evaluate(value: Any, given: Mapping[Any, Any]) -> Any:
    """Evaluates with numbers, arrays or tensors for the symbols, or raises `LookupError`."""
    value = expression(value)
    if isinstance(value, int):
        return value
    if value.is_Symbol:
        return given[value]
    if value.is_Integer or (value.is_Boolean and value.is_Atom):
        return int(value) if value.is_Integer else bool(value)
    operation = _OPERATIONS[type(value).__name__]
    return functools.reduce(operation, (evaluate(part, given) for part in value.args))


def unknowns(value: Any) -> set[Any]:
    return set(free_unbacked_symbols(value)) if isinstance(value, SYMBOLIC) else set()


def is_unknown(value: Any) -> bool:
    """Returns whether a number depends on a loop's index or on data, and not on sizes alone."""
    return bool(unknowns(value))


def _revealed(value: Any) -> Any:
    value = sympy.sympify(expression(value))
    return value.xreplace(current().aliases) if value.free_symbols else value


def loops_in(value: Any) -> list[OpenLoop]:
    return [loop for loop in current().loops if expression(loop.index) in symbols(value)]


def values_of(value: Any, without_first: int = 0, without_last: int = 0) -> set[Any] | None:
    """Returns the values that a number takes, or None if it depends on data.

    The passes that are left out are those of the innermost loop whose index it holds.
    """
    flow, loops = current(), loops_in(value)
    value = _revealed(value)
    limits = [_revealed(2 * _PASSES if loop.count is None else loop.count) for loop in loops]
    wanted = symbols(value).union(*map(symbols, limits))
    axes = {expression(size): flow.ranges[axis] for axis, size in flow.sizes.items()}
    spreads = {s: _spread(axes[s]) for s in wanted & axes.keys()}
    grid = np.array(list(itertools.product(*spreads.values())), np.int64)
    given, points = dict(zip(spreads, grid.T, strict=True)), len(grid)
    try:
        for loop, limit in zip(loops, limits, strict=True):
            skip, drop = (without_first, without_last) if loop is loops[-1] else (0, 0)
            counts = evaluate(limit, given)
            counts = np.maximum(np.broadcast_to(counts, points) - skip - drop, 0)
            taken = np.minimum(counts, 2 * _PASSES if loop is loops[-1] else 8)
            owner = np.repeat(np.arange(points), taken)
            index = np.arange(len(owner)) - (np.cumsum(taken) - taken)[owner]
            index = np.where(index < taken[owner] // 2, index, index + (counts - taken)[owner])
            given, points = {s: each[owner] for s, each in given.items()}, len(owner)
            given[expression(loop.index)] = index + skip
        return set(np.unique(evaluate(value, given)).tolist())
    except LookupError:
        return None


def _spread(sizes: range) -> list[int]:
    return sorted({*sizes[:34], *sizes[62:130:33], sizes[-1]})


def constant(value: Any, without_first: int = 0, without_last: int = 0) -> Any:
    """Returns the one value that a number always has, or else None."""
    if not isinstance(value, SYMBOLIC):
        return value
    values = values_of(value, without_first, without_last)
    return values.pop() if values and len(values) == 1 else None


def known_values() -> dict[Any, Any]:
    flow = current()
    return {expression(size): size for size in flow.sizes.values()} | flow.tensors


def as_tensor(value: Any) -> Tensor:
    """Returns a number as a tensor with no axes, and a tensor as it is."""
    if is_unknown(value):
        try:
            value = evaluate(value, known_values())
        except LookupError:
            value = torch.sym_ite(value, 1, 0) if isinstance(value, SymBool) else value
    if isinstance(value, Tensor):
        return value
    value = value.item() if isinstance(value, np.number) else value
    kinds = {bool: torch.bool, SymBool: torch.bool, int: torch.int64, SymInt: torch.int64}
    return torch.scalar_tensor(value, dtype=kinds.get(type(value), torch.float32))


def as_number(value: Any) -> Size:
    """Returns an integer tensor's one element as a symbol, and anything else as it is."""
    if not isinstance(value, Tensor):
        return value
    number = value.item()
    if is_unknown(number) and expression(number).is_Symbol:
        flow, scalar = current(), value.reshape(()).long()
        flow.origins.record(Tensor.long, (value,), {}, scalar, of_one_row=False)
        flow.tensors.setdefault(expression(number), scalar)
    return number


def opaque(size: Size, least: int = 0, is_alias: bool = True) -> Size:
    """Returns a size as a new symbol, so that PyTorch assumes nothing from its traced value."""
    number = as_number(marker("Opaque", [as_tensor(size)], torch.int64, ()))
    torch._check(number >= least)  # noqa: SLF001  It has no public name.
    if is_alias:
        current().aliases[expression(number)] = _revealed(size)
    return number


def as_size(count: Size) -> Size:
    """Returns a count in a form fit for an axis. PyTorch would fix one that is traced at 0 or 1."""
    if isinstance(count, int):
        return count
    count = at_least(count, 0)
    return opaque(count) if not is_unknown(count) and count.node.hint < 2 else count


def is_at_least(size: Size, least: int) -> bool:
    """Returns whether that is certain. PyTorch would assume that no axis is shorter than 2."""
    if isinstance(size, int):
        return size >= least
    values = values_of(size)
    if values is None:
        return bool(size.node.shape_env.bound_sympy(expression(size)).lower >= least)
    return min(values, default=least) >= least


def at_least(size: Size, least: int) -> Size:
    if isinstance(size, int) or is_unknown(size):
        return size if is_at_least(size, least) else torch.sym_max(size, least)
    return size if is_at_least(size, least) else torch.sym_max(opaque(size, -(2**30)), least)
