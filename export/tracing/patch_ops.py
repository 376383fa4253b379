"""A function mode that rewrites the PyTorch calls that would fix a size or fail in a trace."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from rnnx.export.tracing import patch_rnn
from rnnx.export.tracing.control_flow import sequences
from rnnx.export.tracing.control_flow.context import Unsupported
from rnnx.export.tracing.patch_builtins import (
    SymbolicList,
    SymbolicRange,
    is_dynamic,
    real_type,
    wrapped_vector,
)

_POOL = re.compile(r"(max|avg)_pool([123])d")


class SymbolicOps(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, (func, args, kwargs) = (
            getattr(func, "__name__", ""),
            force_float32(func, args, kwargs),
        )
        first: Any = next(iter(args), None)
        if name in ("tensor", "as_tensor") and (vector := wrapped_vector(first)) is not None:
            return vector.to(kwargs.get("dtype") or vector.dtype)
        if name in patch_rnn.OPERATORS and (layers := patch_rnn.ACTIVE.get()):
            return layers.operator(name, *args)
        if name == "numpy" or (func is functional.dropout and not kwargs["training"]):
            return first  # Weight dropping needs the parameter itself back, as outside a trace.
        if name == "__get__" and func.__self__.__name__ == "data":
            return first.detach()  # The tracer does not follow `.data`.
        if name in ("__getitem__", "__setitem__") and _is_mask(args[1]):
            mask, rest = args[1].bool(), args[2:]  # Older code makes its masks of bytes.
            if rest and isinstance(rest[0], int | float):
                return _fill(first, mask, rest[0])
            return func(first, mask, *rest)
        if name == "__getitem__" and _is_reversal(args[1]):
            return first.flip(0)  # Only NumPy allows [::-1], so this came from `.numpy()`.
        if name == "__getitem__" and type(args[1]) is tuple:
            return func(first, tuple(map(_as_index, args[1])))
        if name in ("tolist", "unbind") and first.ndim == 1 and is_dynamic(first.shape[0]):
            return SymbolicList(first)
        if name == "squeeze" and args and first.ndim:
            return _squeeze(*args, *kwargs.values())
        if name.rstrip("_") in ("clamp", "clip") and args and first.is_floating_point():
            # The exporter fails on an int beside a float.
            args, kwargs = tree_map_only(int, float, (args, kwargs))
        if (pool := _POOL.fullmatch(name)) and args:
            pooled = _global_pool(pool[1], int(pool[2]), *args, **kwargs)
            if pooled is not None:
                return pooled
        if name == "istft":
            return _istft(*args, **kwargs)
        if name == "max_pool1d":
            return _max_pool1d(*args, **kwargs)
        return func(*args, **kwargs)


def force_float32(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """Returns the call with float64 replaced by float32: no engine has a float64 recurrence."""

    def narrow(value: Any) -> Any:
        value = real_type(value)
        return torch.float32 if value is torch.float64 or value is float else value

    kwargs = {key: narrow(value) for key, value in (kwargs or {}).items()}
    return Tensor.float if func is Tensor.double else func, tuple(map(narrow, args)), kwargs


def _as_index(part: Any) -> Any:
    if isinstance(part, SymbolicRange):
        return sequences.stacked(part.run.ends())
    if sequences.holds_run(part):
        return sequences.stacked(part)
    return part if (vector := wrapped_vector(part)) is None else vector


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8)


def _fill(x: Tensor, mask: Tensor, value: float) -> None:
    """Does `x[mask] = value` without listing the mask's places, which TensorRT cannot do."""
    wide = x.float() if x.element_size() < 4 else x  # ONNX Runtime's `Where` takes no flags.
    x.copy_(wide.masked_fill(mask[(..., *[None] * (x.ndim - mask.ndim))], value).to(x.dtype))


def _is_reversal(index: Any) -> bool:
    return isinstance(index, slice) and index.start is index.stop is None and index.step == -1


def _squeeze(x: Tensor, *axes: Any) -> Tensor:
    """Removes only axes that always have size 1, so that a batch of one row keeps its axis.

    PyTorch ignores any other axis that it is given, and ONNX would fail on it.
    """
    named = tree_leaves(axes) or range(x.ndim)
    fixed = [axis for axis in named if not is_dynamic(x.shape[axis]) and x.shape[axis] == 1]
    return x.squeeze(fixed) if fixed else x


def _global_pool(
    kind: str, rank: int, x: Tensor, kernel_size: Any, *rest: Any, **options: Any
) -> Tensor | None:
    """Rewrites pooling over a whole dynamic axis, `max_pool1d(x, x.size(2))`, as a reduction."""
    window = list(kernel_size) if isinstance(kernel_size, tuple | list) else [kernel_size] * rank
    padding = options.get("padding", rest[1] if len(rest) > 1 else 0)
    dynamic = any(map(is_dynamic, window))
    if not dynamic or options.get("return_indices") or padding not in (0, (0,) * rank):
        return None
    axes = [axis - rank for axis, size in enumerate(window) if is_dynamic(size) or size != 1]
    if not all(window[axis] == x.shape[axis] for axis in axes):
        return None
    return x.amax(axes, keepdim=True) if kind == "max" else x.mean(axes, keepdim=True)


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """Pools through `max_pool2d`, since tracing PyTorch's `max_pool1d` fixes the length."""

    def pair(value: Any, across: int) -> tuple[int, Any]:
        return across, value[0] if isinstance(value, tuple | list) else value

    sizes = pair(kernel_size, 1), pair(stride or kernel_size, 1), pair(padding, 0)
    return torch.max_pool2d(input.unsqueeze(-2), *sizes, pair(dilation, 1), ceil_mode).squeeze(-2)


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Tensor:
    """Inverts a short-time Fourier transform by a transposed convolution. ONNX has no operator."""
    if return_complex:
        raise Unsupported("asks torch.istft for a complex signal. Ask it for a real one")
    hop, bins = hop_length or n_fft // 4, n_fft // 2 + 1
    window = torch.ones(win_length or n_fft) if window is None else window
    spare = n_fft - window.shape[0]
    window = functional.pad(window, (spare // 2, spare - spare // 2))
    # Each kernel is the signal of one bin's real or imaginary part.
    units = np.concatenate([np.eye(bins), 1j * np.eye(bins)])
    signals = np.fft.irfft(units, n_fft, norm="ortho" if normalized else "backward")
    kernels = torch.tensor(signals, dtype=torch.float32) * window
    frames = torch.cat(torch.view_as_real(input)[..., :bins, :, :].unbind(-1), -2)
    sums = functional.conv_transpose1d(frames, kernels[:, None], stride=hop)
    ones = torch.ones_like(frames[..., :1, :])
    weights = functional.conv_transpose1d(ones, window.square()[None, None], stride=hop)
    signal, margin = (sums / weights.clamp(min=1e-11)).squeeze(-2), n_fft // 2 * center
    if length is None:
        return signal[..., margin : -margin or None]
    return patch_rnn.resized(signal[..., margin:], signal.ndim - 1, length)
