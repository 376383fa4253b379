"""Lets a traced module read a tensor's value where that is the same for every valid input.

A trace has no values, so `torch.arange(3).tolist()` or `if lengths.min() == 0:` would fail in it.
This mode remembers how each tensor was made from constants, weights, lengths and masks. When Python
asks for its value, that is computed, for rows of every length if it depends on them. Linear algebra
on the weights is computed too, since ONNX has no operators for it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from rnnx.export.sources.arguments import InputSlot
from rnnx.runtime.bundle.manifest import Manifest
from rnnx.runtime.inputs.ragged import Array, step_mask

_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
_LINEAR_ALGEBRA = "linalg_", "inverse", "pinverse", "matrix_", "cholesky", "triangular_solve", "svd"
_PLAIN = bool | int | float | str | torch.dtype | torch.device | type(...) | None
_EVERY_LENGTH = 4096  # Past this, the lengths that are tried double each time.
_UNKNOWN = object()

# One batch's lengths and masks by name, to which each result is added as it is computed.
_Case = dict[object, Any]


class _Known(NamedTuple):
    tensor: Tensor  # Holding it keeps its id from being used again.
    value: Callable[[_Case], Any]
    varies: bool  # Whether it depends on the rows' lengths.


class KnownValues(TorchFunctionMode):
    def __init__(self, traced: nn.Module, real: nn.Module, manifest: Manifest | None) -> None:
        """`real` is a copy of the module that still has its values."""
        super().__init__()
        self._manifest, values = manifest, dict(_held_tensors(real))
        self._derived = {s.name: s for s in manifest.inputs if s.derived} if manifest else {}
        self._known = {
            id(tensor): _Known(tensor, functools.partial(_cast, values[place], tensor.dtype), False)
            for place, tensor in _held_tensors(traced)
            if place in values
        }

    def noting(self, value_of: Callable[[InputSlot], Any], slot: InputSlot) -> Any:
        """Returns `value_of(slot)`, and remembers it if it is the rows' lengths or mask."""
        value = value_of(slot)
        if (spec := self._derived.get(slot.name)) and isinstance(value, Tensor):
            self._rows = value.shape[spec.batch_axis]
            maker = lambda case: torch.tensor(case[spec.name], dtype=value.dtype)  # noqa: E731
            self._known[id(value)] = _Known(value, maker, True)
        return value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, call = getattr(func, "__name__", ""), (args, kwargs or {})
        if name in _READS and (known := self._known.get(id(args[0]))):
            with torch._C.DisableTorchFunction(), _disable_current_modes():  # noqa: SLF001
                value = self._for_all_rows(func, known) if known.varies else func(known.value({}))
            if value is not _UNKNOWN:
                return value
        is_known = all(map(self._is_known, leaves := tree_leaves(call)))
        parents = {id(t): self._known[id(t)] for t in leaves if is_known and isinstance(t, Tensor)}
        varies = any(parent.varies for parent in parents.values())
        if is_known and not varies and name.startswith(_LINEAR_ALGEBRA):
            result = _as_constants(func, call, parents)
        else:
            result = func(*args, **call[1])
        if writes_in_place(name):
            if args and id(args[0]) in self._known:
                self._known.clear()  # Any other tensor may be a view of this one.
        elif name.startswith("_symbolic"):  # A node for ONNX has a shape, and no value here.
            pass
        elif is_known:
            for index, part in enumerate(tree_leaves(result)):
                if isinstance(part, Tensor) and id(part) not in parents:
                    maker = functools.partial(_computed, func, call, parents, index)
                    self._known[id(part)] = _Known(part, maker, varies)
        return result

    def _is_known(self, value: Any) -> bool:
        if isinstance(value, slice):
            return all(isinstance(end, int | None) for end in (value.start, value.stop, value.step))
        return id(value) in self._known or isinstance(value, _PLAIN)

    def _for_all_rows(self, read: Callable[[Tensor], Any], known: _Known) -> Any:
        """Returns the value if it is always the same, or always the number of rows."""
        first, constant, counts_rows = _UNKNOWN, True, read is Tensor.item
        with contextlib.suppress(RuntimeError, IndexError):  # It may hold for some shapes only.
            for rows, case in self._cases():
                value = read(known.value(case))
                first = value if first is _UNKNOWN else first
                constant &= value == first
                counts_rows &= type(value) is int and value == rows
                if not (constant or counts_rows):
                    return _UNKNOWN
            return first if constant else self._rows
        return _UNKNOWN

    def _cases(self) -> Iterator[tuple[int, _Case]]:
        """Yields batches in which each length is the longest row's, alone and beside others."""
        assert self._manifest is not None
        limits, rng = self._manifest.limits, np.random.default_rng(0)
        least, most = limits.min_length, limits.max_length
        longer = {max(least, min(most, _EVERY_LENGTH << power)) for power in range(14)}
        for longest in sorted({*range(least, min(most, _EVERY_LENGTH) + 1), *longer}):
            for rows in 1, limits.max_batch if longest == least else int(rng.integers(2, 5)):
                real: dict[str, Array] = {}
                for axis in self._manifest.axes:
                    lengths = rng.integers(least, longest + 1, rows)
                    lengths[rng.integers(rows)] = longest if not real else lengths[0]
                    real[axis] = step_mask(lengths, longest + int(rng.integers(2)))
                specs = self._derived.values()
                yield rows, {s.name: s.graph_order(s.derive(real[s.axis])) for s in specs}


def writes_in_place(name: str) -> bool:
    """Returns whether the tensor method of this name writes to its first argument."""
    if name.startswith("__"):
        return name.startswith(("__set", "__i")) and name not in (*_READS, "__invert__", "__iter__")
    return name.endswith("_")


def _cast(tensor: Tensor, dtype: torch.dtype, _: _Case) -> Tensor:
    return tensor.to(dtype)


def _replayed(func: Any, call: Any, parents: dict[int, _Known], case: _Case) -> Any:
    """Makes a traced call again, on the real values of its tensors."""
    args, kwargs = tree_map_only(Tensor, lambda tensor: parents[id(tensor)].value(case), call)
    return func(*args, **kwargs)


def _computed(func: Any, call: Any, parents: dict[int, _Known], index: int, case: _Case) -> Any:
    if id(call) not in case:
        case[id(call)] = tree_leaves(_replayed(func, call, parents, case))
    return case[id(call)][index]


def _as_constants(func: Any, call: Any, parents: dict[int, _Known]) -> Any:
    """Returns the call's result as new tensors of the trace, which the graph stores."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():  # noqa: SLF001
        result = _replayed(func, call, parents, {})
        values = tree_map_only(Tensor, lambda tensor: tensor.detach().numpy().copy(), result)
    return tree_map_only(np.ndarray, torch.tensor, values)


def _held_tensors(module: nn.Module) -> Iterator[tuple[tuple[str, str], Tensor]]:
    for path, layer in module.named_modules():
        own = vars(layer)
        for name, value in {**own, **own["_parameters"], **own["_buffers"]}.items():
            if isinstance(value, Tensor):
                yield (path, name), value
