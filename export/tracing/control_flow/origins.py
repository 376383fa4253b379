"""Follows where a trace's tensors come from, to tell what a test of their value depends on."""

from collections.abc import Iterable
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.utils._pytree import tree_leaves, tree_map

# What each reduction of a whole tensor is called when it takes axes.
_REDUCTIONS = {name: name for name in ("all", "any", "sum", "mean")} | {
    "max": "amax",
    "min": "amin",
}
_PLAIN = (int, float, str, NoneType, EllipsisType, torch.dtype, torch.device, torch.memory_format)


class Origins:
    def __init__(self, inputs: Iterable[Tensor], batch: SymInt | None) -> None:
        self._batch = batch
        # These hold the tensors too, so that no other gets the same id.
        self._varying = {id(tensor): tensor for tensor in inputs}
        self._mixed: dict[int, tuple[Tensor, Any, Any, Any]] = {}

    def record(self, func: Any, args: Any, kwargs: Any, result: Any, of_one_row: bool) -> None:
        """Notes a call. `of_one_row` says that it took the row that a loop over rows is at."""
        leaves = tree_leaves((args, kwargs))
        given = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if all(map(self._is_fixed, leaves)):
            return
        name = getattr(func, "__name__", "")
        mixes = any(map(self.mixes_rows, given)) or (
            not of_one_row
            and not name.startswith("new_")
            and any(self.batch_axis(tensor) is not None for tensor in given)
        )
        for tensor in tree_leaves(args[0] if name == "__setitem__" else result):
            if isinstance(tensor, Tensor):
                self._varying[id(tensor)] = tensor
                if (
                    mixes
                    and self.batch_axis(tensor) is None
                    and all(tensor is not t for t in given)
                ):
                    # `by_row` comes later, when the operand may have been written to.
                    reduces = name in _REDUCTIONS and args[0].ndim
                    copies = (args[0].clone(), *args[1:]) if reduces else args
                    own = Tensor.clone if name == "item" else func
                    self._mixed[id(tensor)] = tensor, own, copies, kwargs

    def add_varying(self, tensor: Tensor) -> Tensor:
        self._varying[id(tensor)] = tensor
        return tensor

    def unmixed(self, tensor: Tensor) -> Tensor:
        self._mixed.pop(id(tensor), None)
        return tensor

    def varies(self, tensor: Tensor) -> bool:
        """Returns whether the tensor depends on the input, and not on the weights alone."""
        return id(tensor) in self._varying

    def mixes_rows(self, tensor: Tensor) -> bool:
        """Returns whether the tensor is one result for the whole batch, as `x.max()` is."""
        return id(tensor) in self._mixed

    def batch_axis(self, tensor: Tensor) -> int | None:
        return next((axis for axis, size in enumerate(tensor.shape) if self._is_batch(size)), None)

    def by_row(self, value: Any) -> Any:
        """Returns what a scalar such as `done.all()` would be for each row alone, as a vector.

        Raises `LookupError` unless it is made of reductions that no padding takes part in.
        """
        if not isinstance(value, Tensor) or not self.mixes_rows(value):
            return 1 if self._is_batch(value) else value
        _, func, args, kwargs = self._mixed[id(value)]
        if value.ndim == 0 and isinstance(whole := args[0], Tensor) and whole.ndim:
            dynamic = [size for size in whole.shape if not isinstance(size, int)]
            if len(dynamic) != 1 or (axis := self.batch_axis(whole)) is None:
                raise LookupError(func)
            rows = whole.movedim(axis, 0).reshape(dynamic[0], -1)
            reduce = getattr(torch, _REDUCTIONS[func.__name__])
            return reduce(rows.long() if rows.dtype == torch.bool else rows, 1).to(value.dtype)
        if value.ndim:
            raise LookupError(func)
        return func(*tree_map(self.by_row, args), **kwargs)

    def _is_fixed(self, value: Any) -> bool:
        if isinstance(value, slice):
            return self._is_fixed(value.start) and self._is_fixed(value.stop)
        return not self.varies(value) if isinstance(value, Tensor) else isinstance(value, _PLAIN)

    def _is_batch(self, size: Any) -> bool:
        batch = self._batch
        return batch is not None and isinstance(size, SymInt) and size.node.expr == batch.node.expr
