"""Finds the shapes at which a test of a size goes the other way than it did in the trace."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from rnnx.runtime.bundle.manifest import Limits
from rnnx.runtime.inputs.ragged import Array

_MOST_SHAPES = 12
_DENSE = 1 << 16  # Every size up to this is tried, and as many more between it and the limit.

# NumPy's versions of the functions in PyTorch's size expressions, by their names there.
_UFUNCS: dict[str, Any] = {
    **{"Add": np.add, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum},
    **{
        "FloorDiv": np.floor_divide,
        "CleanDiv": np.floor_divide,
        "Mod": np.mod,
        "PythonMod": np.mod,
    },
    **{"IntTrueDiv": np.divide, "FloatTrueDiv": np.divide, "Pow": np.float_power},
    **{
        "Equality": np.equal,
        "Unequality": np.not_equal,
        "And": np.logical_and,
        "Or": np.logical_or,
    },
    **{"LessThan": np.less_equal, "StrictLessThan": np.less},
    **{"GreaterThan": np.greater_equal, "StrictGreaterThan": np.greater},
}
_UNARY: dict[str, Callable[[Any], Any]] = {
    **{"FloorToInt": np.floor, "CeilToInt": np.ceil, "TruncToInt": np.trunc},
    **{"ToFloat": np.asarray, "Not": np.logical_not},
}


def branch_shapes(
    conditions: Iterable[tuple[Any, object]], symbols: Mapping[str, tuple[Any, int]], limits: Limits
) -> Iterator[tuple[str, int, dict[str, int]]]:
    """Yields the line of each condition, with the nearest rows and steps at which it is false.

    `symbols` has the SymPy symbol and the traced size of each dynamic axis.
    """
    traced = {axis: size for axis, (_, size) in symbols.items()}
    ends = dict.fromkeys(symbols, (limits.min_length, limits.max_length))
    ends["batch"] = 1, limits.max_batch
    known = set().union(*(symbol.free_symbols for symbol, _ in symbols.values()))
    found: dict[tuple[int, ...], object] = {}

    def fails(condition: Any, shape: Mapping[str, Any]) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(_value(condition, {symbols[a][0]: n for a, n in shape.items()}) == 0)

    def nearest(condition: Any, start: dict[str, int], axis: str) -> Iterator[dict[str, int]]:
        sizes = _sizes_to_try(*ends[axis])
        failing = sizes[np.broadcast_to(fails(condition, start | {axis: sizes}), sizes.shape)]
        yield from (start | {axis: int(size)} for size in failing[failing < traced[axis]][-1:])
        for size in failing[failing >= traced[axis]][:1]:
            skipped = np.arange(sizes[sizes < size].max(initial=sizes[0] - 1) + 1, size + 1)
            first = skipped[fails(condition, start | {axis: skipped}).argmax()]
            yield start | {axis: int(first)}

    for condition, line in dict.fromkeys(conditions):
        axes = [a for a, (symbol, _) in symbols.items() if symbol in condition.free_symbols]
        if not axes or not condition.free_symbols <= known:  # It may test a tensor's value.
            continue
        shapes = [shape for axis in axes for shape in nearest(condition, traced, axis)]
        # A test of several sizes, as of their product, may hold until all of them are large.
        largest = traced | {axis: ends[axis][1] for axis in axes}
        if not shapes and fails(condition, largest):
            shapes = list(nearest(condition, largest, axes[-1]))
        for each in shapes:
            found.setdefault(tuple(each.values()), line)
    for shape, line in list(found.items())[:_MOST_SHAPES]:
        time = dict(zip(traced, shape, strict=True))
        yield str(line), time.pop("batch"), time


@functools.lru_cache(4)
def _sizes_to_try(least: int, most: int) -> Array:
    dense = np.arange(least, min(most, least + _DENSE) + 1)
    sparse = np.linspace(dense[-1], most, _DENSE if most > dense[-1] else 0).astype(np.int64)
    return np.union1d(dense, sparse)


def _value(expression: Any, sizes: Mapping[Any, Any]) -> Any:
    """Evaluates a SymPy expression on arrays of sizes, which SymPy does only one by one."""
    if expression in sizes:
        return sizes[expression]
    if not expression.args:
        return bool(expression) if expression.is_Boolean else float(expression)
    name, parts = type(expression).__name__, [_value(part, sizes) for part in expression.args]
    if name in _UFUNCS:
        return functools.reduce(_UFUNCS[name], parts)
    if name in _UNARY:
        return _UNARY[name](*parts)
    each = np.vectorize(functools.partial(_one_value, expression), [float])
    return each(*(sizes[symbol] for symbol in sorted(expression.free_symbols, key=str)))


def _one_value(expression: Any, *sizes: int) -> float:
    symbols = sorted(expression.free_symbols, key=str)
    value = expression.subs(dict(zip(symbols, map(int, sizes), strict=True)))
    return float(bool(value) if value.is_Boolean else value)
