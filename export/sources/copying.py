"""Copies a user's module, so that export can change it and leave the original as it was."""

import copy
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rnnx.export.sources.torchscript import translations
from rnnx.export.sources.user_code import unwrapped
from rnnx.runtime.errors import InputError, first_line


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
    closures = {id(f): f for f in held if isinstance(f, FunctionType) and f.__closure__}
    try:
        memo |= {key: _with_own_cells(f) for key, f in closures.items()} | translations(module)
        module = copy.deepcopy(module, memo)
        for key in closures:
            _point_at_copies(memo[key], memo)
        module.to("cpu", torch.float32)  # A module's override may return nothing.
        module.eval()
    except Exception as error:  # A module may hold anything.
        raise InputError(
            f"the module cannot be copied ({first_line(error)}); "
            "load its state dict into a new one, and export that"
        ) from error
    return module


def _with_own_cells(function: FunctionType) -> FunctionType:
    """`deepcopy` shares functions, so `lambda x: self.head(x)` would run the original's layers."""
    cells = tuple(CellType(cell.cell_contents) for cell in function.__closure__ or ())
    own = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    own.__kwdefaults__ = function.__kwdefaults__
    vars(own).update(vars(function))
    return own


def _point_at_copies(function: FunctionType, copies: dict[int, Any]) -> None:
    for cell in function.__closure__ or ():
        value = cell.cell_contents
        if isinstance(value, MethodType) and id(value.__self__) in copies:
            cell.cell_contents = MethodType(value.__func__, copies[id(value.__self__)])
        else:
            cell.cell_contents = copies.get(id(value), value)


def _is_quantized(layer: nn.Module) -> bool:
    """Returns whether this is a `torch.ao` layer, with its weights packed in an opaque object."""
    packed = any(isinstance(value, torch.ScriptObject) for value in vars(layer).values())
    return packed and type(layer).__module__.startswith("torch.ao.")
