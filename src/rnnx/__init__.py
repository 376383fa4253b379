"""Run exported recurrent models. See `rnnx.export` and `rnnx.models` to make one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rnnx.runtime.errors import (
    BundleError,
    DeadlineError,
    EngineError,
    Error,
    InputError,
    OverloadError,
)

if TYPE_CHECKING:
    from rnnx.runtime.batching.batcher import Batcher
    from rnnx.runtime.inputs.ragged import Ragged
    from rnnx.runtime.loading import load
    from rnnx.runtime.model import Model
    from rnnx.runtime.streams.stream import Stream

__all__ = [
    "Batcher",
    "BundleError",
    "DeadlineError",
    "EngineError",
    "Error",
    "InputError",
    "Model",
    "OverloadError",
    "Ragged",
    "Stream",
    "load",
]

# These are imported on first use, so that `rnnx --help` does not wait for NumPy.
_LAZY = {
    "Batcher": "batching.batcher",
    "Model": "model",
    "Ragged": "inputs.ragged",
    "Stream": "streams.stream",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"rnnx.runtime.{_LAZY[name]}"), name)
    raise AttributeError(f"module 'rnnx' has no attribute {name!r}")
