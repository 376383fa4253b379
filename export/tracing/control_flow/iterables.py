"""Recognizes what the user's code iterates over or indexes, and gives it as a `Run`."""

import builtins
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rnnx.export.tracing.control_flow import sequences
from rnnx.export.tracing.control_flow.carriers import Stored
from rnnx.export.tracing.control_flow.context import ACTIVE, Unsupported, current
from rnnx.export.tracing.control_flow.scalars import (
    NUMBERS,
    expression,
    is_unknown,
    loops_in,
    symbols,
)
from rnnx.export.tracing.control_flow.sequences import Column, Run, as_run, holds_run
from rnnx.export.tracing.patch_builtins import (
    EachElement,
    SymbolicRange,
    is_dynamic,
    wrapped_vector,
)


class _One(int):
    """An element of a single row's `batch_sizes`, which the module takes for a tensor."""

    def item(self) -> int:
        return 1

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(name)
        return getattr(torch.tensor(1), name)

    # A symbolic size takes only the type `int` itself as an operand.
    def __radd__(self, other: Any) -> Any:
        return other + 1

    def __rsub__(self, other: Any) -> Any:
        return other - 1


ONE = _One(1)


def is_rows(items: Any) -> bool:
    """Returns whether this has an integer for each row, which `EachElement` handles at once."""
    vector = items if isinstance(items, Tensor) else wrapped_vector(items)
    if vector is None or vector.ndim != 1:
        return False
    return expression(current().sizes["batch"]) in symbols(vector.shape[0])


def symbolic_run(items: Any) -> Run | None:
    """Returns the run of an iterable whose length is not fixed, and None for any other."""
    if isinstance(items, SymbolicRange):
        return items.run
    if holds_run(items):
        return as_run(items)
    if id(items) in current().ones:
        return Run(items.shape[0], ONE)
    if isinstance(items, Tensor) and items.ndim and is_dynamic(items.shape[0]):
        return Run(items.shape[0], Column(items))
    if (vector := wrapped_vector(items)) is not None and type(next(iter(items))) is EachElement:
        return Run(vector.shape[0], Column(vector, is_number=not vector.is_floating_point()))
    return None


def static_run(items: Any, longer_than: int) -> Run | None:
    """Returns the run of a range, a tensor, or a list of like tensors, if it is long enough."""
    if not isinstance(items, range | Tensor | list | tuple) or len(items) <= longer_than:
        return None
    if isinstance(items, range):
        return sequences.counting(items.start, items.stop, items.step)
    if isinstance(items, Tensor):
        return Run(len(items), Column(items))
    if not all(isinstance(leaf, (Tensor, *NUMBERS)) for leaf in tree_leaves(items)):
        return None
    try:
        return as_run(items)
    except (RuntimeError, ValueError):  # Its elements differ in shape or in structure.
        return None


def _zip(*iterables: Any, **options: Any) -> Any:
    if ACTIVE.get() is None:
        return zip(*iterables, **options)  # noqa: B905  The caller chooses.
    if holds_run(iterables):  # This is `zip(*steps)`.
        run = as_run(iterables)
        return [tuple(Run(run.count, part, run.bound).ends()) for part in run.element]
    runs = list(map(symbolic_run, iterables))
    if not any(runs) or all(wrapped_vector(each) is not None for each in iterables):
        return zip(*iterables, **options)  # noqa: B905  The caller chooses.
    whole = [run or static_run(each, 0) for run, each in zip(runs, iterables, strict=True)]
    if not all(whole):
        raise Unsupported("zips steps with something that is no tensor, range or list of tensors")
    return sequences.zipped([run for run in whole if run]).ends()


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if ACTIVE.get() is None or (run := symbolic_run(iterable)) is None:
        return enumerate(iterable, start)
    return Run(run.count, (Column(None, start=start), run.element), run.bound).ends()


def _reversed(items: Any, /) -> Any:
    if ACTIVE.get() is None or wrapped_vector(items) is not None:
        return reversed(items)
    return reversed(items) if (run := symbolic_run(items)) is None else run.reversed().ends()


def _iter(*values: Any) -> Any:
    """Gives a list in place of an iterator over a run, as `_zip` and `_enumerate` do."""
    if ACTIVE.get() is None or len(values) != 1 or (run := symbolic_run(values[0])) is None:
        return iter(*values)
    return run.ends()


def _next(items: Any, /, *default: Any) -> Any:
    return _Indexed(items).pop(0) if holds_run(items) else next(items, *default)


def _sum(items: Any, /, start: Any = 0) -> Any:
    return (
        start + sequences.stacked(items).sum(0) if holds_run(items) else builtins.sum(items, start)
    )


BUILTINS: dict[str, Any] = {
    "zip": _zip,
    "enumerate": _enumerate,
    "reversed": _reversed,
    "iter": _iter,
    "next": _next,
    "sum": _sum,
}


def indexed(items: Any) -> Any:
    """Returns what the rewritten code subscripts in place of `items`."""
    return _Indexed(items) if type(items) in (list, tuple) and ACTIVE.get() else items


class _Indexed:
    """Lets a list or a tuple take a symbolic index, and hold a run."""

    def __init__(self, items: Any) -> None:
        self._items = items

    def _is_plain(self, index: Any) -> bool:
        parts = (index.start, index.stop) if isinstance(index, slice) else (index,)
        varies = current().origins.varies
        unknown = any(varies(p) if isinstance(p, Tensor) else is_unknown(p) for p in parts)
        return not holds_run(self._items) and not (unknown and static_run(self._items, 1))

    def __getitem__(self, index: Any) -> Any:
        return self._items[index] if self._is_plain(index) else sequences.item(self._items, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        items = self._items
        if loops_in(index):
            items.append(Stored(index, value))
        elif not holds_run(items):
            items[index] = value
        else:
            after = [] if isinstance(index, int) and index == -1 else self[index + 1 :]
            items[:] = [*self[:index], value, *after]

    def __delitem__(self, index: Any) -> None:
        if holds_run(self._items):
            self.pop(index)
        else:
            del self._items[index]

    def pop(self, index: Any = -1) -> Any:
        if not holds_run(self._items):
            return self._items.pop(index)
        value = self[index]
        self._items[:] = [*self[:index], *([] if index == -1 else self[index + 1 :])]
        return value
