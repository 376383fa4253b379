"""Copies a user's module, so that export can change it and leave the original as it was."""

import copy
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
    memo = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    try:
        module = copy.deepcopy(module, {**memo, **translations(module)})
        module.to("cpu", torch.float32)  # A module's override may return nothing.
        module.eval()
    except Exception as error:  # A module may hold anything.
        raise InputError(
            f"the module cannot be copied ({first_line(error)}); "
            "load its state dict into a new one, and export that"
        ) from error
    return module


def _is_quantized(layer: nn.Module) -> bool:
    """Returns whether this is a `torch.ao` layer, with its weights packed in an opaque object."""
    packed = any(isinstance(value, torch.ScriptObject) for value in vars(layer).values())
    return packed and type(layer).__module__.startswith("torch.ao.")
