"""Copies a user's module, so that export can change it and leave the original as it was."""

import copy
import gc
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rnnx.export.sources.torchscript import translations
from rnnx.export.sources.user_code import unwrapped
from rnnx.runtime.errors import InputError, first_line

_COPIED = nn.Module, Tensor, list, dict, FunctionType


def private_copy(module: nn.Module) -> Any:
    """Returns a deep copy of the module on the CPU, in float32 and in eval mode."""
    module = unwrapped(module)
    if any(map(_is_quantized, module.modules())):
        raise InputError(
            "the module is quantized, and PyTorch's quantized layers cannot be exported; export "
            "the float module that it was made from, with --precision int8 if you want int8"
        )
    # A tensor left by an earlier call or a pruning hook has autograd history; deepcopy refuses it.
    held = [leaf for part in module.modules() for leaf in tree_leaves(vars(part))]
    memo: dict[int, Any] = {
        id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf
    }
    try:
        module = _deep_copy(module, held, memo | translations(module))
        module.to("cpu", torch.float32)  # A module's override may return nothing.
        module.eval()
    except Exception as error:  # A module may hold anything.
        raise InputError(
            f"the module cannot be copied ({first_line(error)}); "
            "load its state dict into a new one, and export that"
        ) from error
    return module


def _deep_copy(module: nn.Module, held: list[Any], memo: dict[int, Any]) -> nn.Module:
    """Is `deepcopy`, but a closure such as `lambda x: self.head(x)` runs the copy's layers."""
    closures = [f for f in held if isinstance(f, FunctionType) and f.__closure__]
    owned = {id(each) for part in module.modules() for each in (part, *vars(part).values())}
    owned |= set(map(id, held))
    # Other cells stay shared, since one function may write to a variable that another reads.
    cells: dict[int, CellType] = {}
    for cell in (cell for function in closures for cell in function.__closure__ or ()):
        for value in gc.get_referents(cell):  # An unbound variable's cell is empty.
            owner = value.__self__ if isinstance(value, MethodType) else value
            if id(owner) in owned and isinstance(owner, _COPIED):
                cells[id(cell)] = CellType(value)
    for old in closures:
        own = tuple(cells.get(id(cell), cell) for cell in old.__closure__ or ())
        new = memo[id(old)] = FunctionType(
            old.__code__, old.__globals__, None, old.__defaults__, own
        )
        new.__kwdefaults__ = old.__kwdefaults__
        vars(new).update(vars(old))
    copied = copy.deepcopy(module, memo)
    for cell in cells.values():
        cell.cell_contents = copy.deepcopy(cell.cell_contents, memo)
    return copied


def _is_quantized(layer: nn.Module) -> bool:
    """Returns whether this is a `torch.ao` layer, with its weights packed in an opaque object."""
    packed = any(isinstance(value, torch.ScriptObject) for value in vars(layer).values())
    return packed and type(layer).__module__.startswith("torch.ao.")
