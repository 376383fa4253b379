"""Lets a traced module read the value of a tensor that no input affects.

A trace has no values, so `torch.arange(3).tolist()` or `if self.flag:` would fail in it. This mode
remembers how each such tensor was made, and computes it when Python asks for its value.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
_PLAIN = bool | int | float | str | torch.dtype | torch.device | type(...) | None


class KnownValues(TorchFunctionMode):
    def __init__(self, traced: nn.Module, real: nn.Module) -> None:
        """`real` is a copy of the module that still has its values."""
        super().__init__()
        values = dict(_held_tensors(real))
        # Maps a tensor's id to that tensor (to keep its id), and a function that gives its value.
        self._known: dict[int, tuple[Tensor, Callable[[], Any]]] = {
            id(tensor): (tensor, functools.partial(values[place].to, tensor.dtype))
            for place, tensor in _held_tensors(traced)
            if place in values
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, call = getattr(func, "__name__", ""), (args, kwargs or {})
        if name in _READS and id(args[0]) in self._known:
            with torch._C.DisableTorchFunction(), _disable_current_modes():  # noqa: SLF001
                return func(self._known[id(args[0])][1]())
        result = func(*args, **call[1])
        if writes_in_place(name):
            if args and id(args[0]) in self._known:
                self._known.clear()  # Any other tensor may be a view of this one.
        elif all(map(self._is_known, leaves := tree_leaves(call))):
            makers = {id(t): self._known[id(t)][1] for t in leaves if isinstance(t, Tensor)}
            whole = functools.cache(functools.partial(_computed, func, call, makers))
            for index, part in enumerate(tree_leaves(result)):
                if isinstance(part, Tensor):
                    self._known[id(part)] = part, functools.partial(_part, whole, index)
        return result

    def _is_known(self, value: Any) -> bool:
        if isinstance(value, slice):
            return all(isinstance(end, int | None) for end in (value.start, value.stop, value.step))
        return id(value) in self._known or isinstance(value, _PLAIN)


def writes_in_place(name: str) -> bool:
    """Returns whether the tensor method of this name writes to its first argument."""
    if name.startswith("__"):
        return name.startswith(("__set", "__i")) and name not in (*_READS, "__invert__", "__iter__")
    return name.endswith("_")


def _computed(func: Any, call: Any, makers: dict[int, Callable[[], Any]]) -> Any:
    args, kwargs = tree_map_only(Tensor, lambda tensor: makers[id(tensor)](), call)
    return func(*args, **kwargs)


def _part(whole: Callable[[], Any], index: int) -> Any:
    return tree_leaves(whole())[index]


def _held_tensors(module: nn.Module) -> Iterator[tuple[tuple[str, str], Tensor]]:
    for path, layer in module.named_modules():
        own = vars(layer)
        for name, value in {**own, **own["_parameters"], **own["_buffers"]}.items():
            if isinstance(value, Tensor):
                yield (path, name), value
