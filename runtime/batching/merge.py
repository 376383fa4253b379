"""Merges several callers' batches into one run, and splits its outputs between them again."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from rnnx.runtime.engines.base import Run
from rnnx.runtime.errors import EngineError, Error, first_line
from rnnx.runtime.inputs.ragged import Batch, Outputs, Ragged, Tensors, single_row_offsets


def run_together(run: Run, batches: Sequence[Batch]) -> list[Outputs | Error]:
    """Runs the batches in as few calls as possible, and returns each one's outputs or error."""
    if len(batches) < 2:
        return [result_or_error(run, batch) for batch in batches]
    # Only batches with the same key can be merged.
    keys = [
        -place if batch.runs_alone else 2 if batch.streams else batch.keeps_padding
        for place, batch in enumerate(batches, 1)
    ]
    if len(set(keys)) > 1:
        groups: dict[int, list[Batch]] = {}
        for key, batch in zip(keys, batches, strict=True):
            groups.setdefault(key, []).append(batch)
        results = {key: iter(run_together(run, group)) for key, group in groups.items()}
        return [next(results[key]) for key in keys]
    parts, first = [batch.tensors for batch in batches], batches[0]
    wanted = first.wanted if all(batch.wanted == first.wanted for batch in batches) else None
    streams = first.streams and [stream for batch in batches for stream in batch.streams]
    outputs = result_or_error(
        lambda: run(Batch(join(parts), first.keeps_padding, wanted=wanted, streams=streams))
    )
    if isinstance(outputs, Error):  # Bisect, so that only the batch at fault fails.
        half = len(batches) // 2
        return run_together(run, batches[:half]) + run_together(run, batches[half:])
    return [*split(outputs, [batch.rows for batch in batches])]


def result_or_error(compute: Callable[..., Outputs], *arguments: Any) -> Outputs | Error:
    try:
        return compute(*arguments)
    except Error as error:
        return error
    except Exception as error:  # A MemoryError, say, must not stop the other requests.
        wrapped = EngineError(f"the engine failed: {first_line(error)}")
        wrapped.__cause__ = error
        return wrapped


def join(parts: Sequence[Tensors]) -> Tensors:
    """Concatenates the rows of the parts."""
    joined: Tensors = {}
    for name in parts[0]:
        tensors: list[Any] = [part[name] for part in parts]
        if isinstance(tensors[0], Ragged):
            offsets = [0]
            for tensor in tensors:
                if len(tensor.offsets) == 2:  # One row, which is quicker without NumPy.
                    offsets.append(offsets[-1] + len(tensor.values))
                else:
                    offsets += (tensor.offsets[1:] + offsets[-1]).tolist()
            values = np.concatenate([tensor.values for tensor in tensors])
            joined[name] = Ragged(values, np.array(offsets, np.int64))
        else:
            joined[name] = np.concatenate(tensors)
    return joined


def split(tensors: Tensors, counts: Sequence[int], first: int = 0) -> list[Tensors]:
    """Returns views of consecutive groups of `counts` rows, starting at row `first`."""
    spans = list(pairwise(accumulate(counts, initial=first)))
    parts: list[Tensors] = [{} for _ in spans]
    for name, tensor in tensors.items():
        if isinstance(tensor, Ragged):
            values, offsets = tensor.values, tensor.offsets
            bounds = offsets[first : spans[-1][1] + 1].tolist()
            for part, (start, end) in zip(parts, spans, strict=True):
                low, high = bounds[start - first], bounds[end - first]
                one_row = end - start == 1
                own = single_row_offsets(high - low) if one_row else offsets[start : end + 1] - low
                part[name] = Ragged(values[low:high], own)
        else:
            for part, (start, end) in zip(parts, spans, strict=True):
                part[name] = tensor[start:end]
    return parts
