"""Turns the user's real inputs, the samples and the example, into probes for the parity gate."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from rnnx.export.parity.oracle import Oracle
from rnnx.export.parity.probes import SHORT, Feed, Probe
from rnnx.export.sources.tracebacks import call_user_code
from rnnx.runtime.bundle.manifest import Manifest
from rnnx.runtime.bundle.reference import EXAMPLE, SAMPLES
from rnnx.runtime.datasets.example import Example
from rnnx.runtime.datasets.reader import Source
from rnnx.runtime.errors import InputError
from rnnx.runtime.inputs.padded import from_padded
from rnnx.runtime.inputs.ragged import Batch, Ragged, step_mask
from rnnx.runtime.inputs.rows import batch_from_rows
from rnnx.runtime.text.tokenizer import Tokenizer

_log = logging.getLogger("rnnx")

# Converts the arguments of one call of the model to the graph's inputs by name.
ToFeed = Callable[[Any], Mapping[str, Any]]


def sample_probes(
    samples: Any, manifest: Manifest, oracle: Oracle, to_feed: ToFeed, tokenizer: str | None
) -> list[Probe]:
    """Validates `export_model`'s `samples`, and returns them in batches that the bundle allows."""
    if isinstance(samples, str | os.PathLike):
        batches = _read_file(Path(samples), manifest, tokenizer)
    else:
        batches = _read_arguments(samples, manifest, to_feed)
    found: list[Probe] = []
    for place, batch in batches:
        try:
            found += _probes(SAMPLES, batch, manifest, oracle)
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
    if not found:
        raise InputError("the samples hold no rows; give at least one, or leave samples out")
    return found


def example_probes(example: Feed, manifest: Manifest, oracle: Oracle) -> list[Probe]:
    """Returns the example, cut to the bundle's longest row, unless the bundle would refuse it.

    An example only has to show the arguments' form, so its values are no reason to stop an export.
    """
    longest = max(size for values in example.values() for size in (1, *values.shape))
    unlimited = replace(manifest, limits=replace(manifest.limits, max_length=longest))
    try:
        return list(_probes(EXAMPLE, from_padded(unlimited, example)[0], manifest, oracle))
    except InputError as error:
        _log.warning("parity is not checked on the example itself: %s", error)
        return []


def feed_by_position(manifest: Manifest, arguments: Any) -> Mapping[str, Any]:
    """Names the arguments of a model that takes the graph's inputs in the graph's order."""
    return named_arguments([spec.name for spec in manifest.inputs], arguments)


def named_arguments(names: list[str], arguments: Any) -> Mapping[str, Any]:
    if isinstance(arguments, Mapping):
        return arguments
    arguments = arguments if isinstance(arguments, tuple | list) else [arguments]
    if len(arguments) > len(names):
        raise InputError(f"it has {len(arguments)} arguments; the model takes {', '.join(names)}")
    return dict(zip(names, arguments, strict=False))


def _read_arguments(
    samples: Any, manifest: Manifest, to_feed: ToFeed
) -> Iterator[tuple[str, Batch]]:
    if callable(samples):
        samples = call_user_code("the samples function", samples)
    # A tuple, a dict or an array is how a single batch is written.
    if isinstance(samples, tuple | Mapping) or hasattr(samples, "shape"):
        samples = [samples]
    if not isinstance(samples, Iterable):
        raise InputError(f"samples is a {type(samples).__name__}; give a list of batches")
    needed = [spec.name for spec in manifest.data_inputs]
    optional = [spec.name for spec in manifest.inputs if spec.derived]
    for index, arguments in enumerate(call_user_code("reading the samples", list, samples)):
        place = f"batch {index} of the samples"
        try:
            feed = to_feed(arguments)
            if not set(needed) <= feed.keys() <= {*needed, *optional, "lengths", "mask"}:
                raise InputError(
                    f"it has {', '.join(map(str, feed)) or 'no inputs'}, and the model takes "
                    f"{', '.join(needed + optional)}; give those"
                )
            batch, _ = from_padded(manifest, feed)
        except InputError as error:
            raise InputError(f"{place}: {error}") from error
        yield place, batch


def _read_file(
    path: Path, manifest: Manifest, definition: str | None
) -> Iterator[tuple[str, Batch]]:
    source = Source(path, manifest=manifest)
    tokenizer = None if definition is None else Tokenizer(definition)
    examples = source.examples()
    while rows := list(islice(examples, manifest.limits.max_batch)):
        try:
            batch = batch_from_rows(manifest, _inputs_of(rows, manifest, tokenizer))
        except InputError as error:
            where = "" if error.row is None else f", {source.unit} {rows[error.row].line}"
            raise InputError(f"{source.name}{where}: {error.cause}") from error
        yield source.name, batch


def _inputs_of(
    rows: list[Example], manifest: Manifest, tokenizer: Tokenizer | None
) -> dict[str, Any]:
    values = [row.value for row in rows]
    if isinstance(values[0], Mapping):
        inputs: dict[str, Any] = {}
        for spec in manifest.data_inputs:
            column = [value[spec.name] for value in values]
            inputs[spec.name] = (
                column if spec.role == "step" else spec.graph_order(np.stack(column))
            )
        return inputs
    if tokenizer is None:
        raise InputError(
            "it holds text, and the model has no tokenizer; give an .npz of the inputs by name"
        )
    texts = [value if isinstance(value, str) else " ".join(value) for value in values]
    return {manifest.sequence.name: tokenizer.encode(texts)}


def _probes(title: str, batch: Batch, manifest: Manifest, oracle: Oracle) -> Iterator[Probe]:
    """Pads a batch, splits it at `max_batch`, and checks that the model itself can run it."""
    limits, values, masks = manifest.limits, {}, {}
    for spec in manifest.data_inputs:
        tensor = batch.tensors[spec.name]
        if isinstance(tensor, Ragged):
            real = step_mask(tensor.lengths, int(tensor.lengths.max(initial=0)))
            tensor = tensor.scatter(real, spec.fill)[:, : limits.max_length]
            masks[spec.axis] = real[:, : limits.max_length]
        values[spec.name] = tensor
    whole = Probe(title, manifest.inputs, values, masks)
    for first in range(0, whole.rows, limits.max_batch):
        probe = whole.take(np.arange(whole.rows)[first : first + limits.max_batch], trim=True)
        outputs = oracle.run(probe.as_run(manifest), exact=False)
        if names := [name for name, output in outputs.items() if np.isnan(output).any()]:
            raise InputError(
                f"the model itself gives NaN in {names[0]}; give inputs that it can run"
            )
        yield replace(probe, short=max(probe.time.values(), default=1) <= SHORT)
