"""Checks what the user gave to export, a module or an ONNX file, and opens it as a source."""

import os
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from rnnx.export.options import ExportOptions
from rnnx.export.sources.base import SourceModel
from rnnx.export.sources.copying import private_copy
from rnnx.export.sources.onnx.source import OnnxSource
from rnnx.export.sources.torch_module import ModuleSource
from rnnx.export.sources.user_code import ORIGINS
from rnnx.models.base import RecurrentModel
from rnnx.runtime.errors import InputError

_Module = TypeVar("_Module", bound=nn.Module)

# One ONNX file is at most 2 GiB.
_MOST_WEIGHT_BYTES = 2_000_000_000
# The matrices of these layers hold factors or features, which are never infinite.
_MATRIX_LAYERS = (
    *(nn.Embedding, nn.EmbeddingBag, nn.Linear, nn.Bilinear),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase, nn.RNNCellBase),
)


def open_source(model: Any, example: Any, options: ExportOptions) -> SourceModel:
    if isinstance(model, str | os.PathLike):
        if options.method != "forward":
            raise InputError("an ONNX file has no methods; leave the method out")
        return OnnxSource(Path(model), example, options)
    if not isinstance(model, nn.Module):
        raise InputError(
            f"cannot export a {type(model).__name__}; give a torch.nn.Module or an ONNX file's path"
        )
    if example is None:
        raise InputError(
            f"cannot export a {type(model).__name__} without an example of its arguments; "
            "give example=(x, lengths), or --example FILE.py:FUNCTION"
        )
    origin = ORIGINS.get(model, "a PyTorch module")
    return ModuleSource(checked_copy(model), origin, example, options.method, options.pad_to)


def checked_copy(module: _Module) -> _Module:
    """Returns a private copy of the module, if one ONNX file can hold its weights."""
    if 4 * sum(parameter.numel() for parameter in module.parameters()) > _MOST_WEIGHT_BYTES:
        raise InputError("the weights pass 2 GB, which one ONNX file cannot hold; shrink the model")
    module = private_copy(module)
    for key, tensor in module.named_parameters():
        # The probes reach only some of an embedding's rows, so all weights are checked here. A
        # user's CRF may forbid a transition with a score of minus infinity.
        owner = module.get_submodule(key.rpartition(".")[0])
        is_matrix = isinstance(owner, _MATRIX_LAYERS) and tensor.ndim > 1
        forbids = not isinstance(module, RecurrentModel) and not is_matrix
        if not (tensor.isfinite() | (tensor.isneginf() & forbids)).all():
            raise InputError(f"{key} holds NaN or infinity; export an earlier checkpoint")
    return module
