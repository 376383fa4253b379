"""Finds out whether padding, or the other rows of a batch, change a row's result.

Each row is run in a batch and alone. A model whose rows affect each other cannot be served, and is
refused. One that only lets padding leak in is exported, and then batched by equal length.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from rnnx.export.parity.gate import ParityError
from rnnx.export.parity.model_oracle import SourceOracle
from rnnx.export.parity.probes import Probe
from rnnx.export.signature.value_ranges import ValueRanges
from rnnx.export.sources.base import ONE_ROW_REMEDY, InputRejected, SourceModel
from rnnx.runtime.bundle.manifest import Manifest, TensorSpec

_log = logging.getLogger("rnnx")

MakeProbes = Callable[[Manifest], list[Probe]]


def check_rows_are_independent(source: SourceModel, manifest: Manifest, probe: Probe) -> None:
    """Raises `ParityError` if rows affect each other. `probe` must have no padding."""
    oracle = SourceOracle(source, manifest)
    if (row := oracle.row_that_differs(manifest, probe, tolerance=source.tolerance)) is not None:
        where = _describe_leak(source, probe, row)
        raise ParityError(
            "a row's result depends on the other rows of its batch, so no bundle was written. "
            f"{where}Look for a reduction across the batch or across packed data, as in "
            "data.mean(0), and for a layer whose batch_first does not fit its input. "
            + ONE_ROW_REMEDY
        )


def with_padding_behaviour(
    source: SourceModel, ranges: ValueRanges, manifest: Manifest, probes: MakeProbes
) -> Manifest:
    """Returns the manifest with the first padding ids that the model ignores, or marks a leak."""
    leak = None
    for inputs in _padding_choices(ranges, manifest):
        draft = replace(manifest, inputs=inputs)
        ragged = [probe.filled() for probe in probes(draft) if not probe.full]
        found = _find_leak(source, draft, ragged)
        if found is None:
            inputs = [replace(s, ends_rows=_ends_rows(source, draft, s, ragged)) for s in inputs]
            return replace(draft, inputs=inputs, outputs=_output_padding(source, draft, ragged))
        leak = leak or (found, draft, ragged)
    assert leak is not None
    where, draft, ragged = leak
    # A model that runs a row at a time loses no speed by a leak.
    _log.log(
        logging.DEBUG if source.batch_obstacle else logging.WARNING,
        "this model does not ignore padding: a row's result changes when it is padded. %sThe "
        "runtime still gives each row the answer that it has alone, but some engines then batch "
        "only rows of equal length, which is slower. If the model was trained on rows padded to a "
        "fixed length, export it with --pad-to",
        where,
    )
    outputs = _output_padding(source, draft, ragged)
    return replace(draft, outputs=outputs, padding=replace(draft.padding, ignored=False))


def _padding_choices(ranges: ValueRanges, manifest: Manifest) -> Iterator[list[TensorSpec]]:
    """Yields the input specs once for each id that may stand for padding."""
    sequences = [spec.name for spec in manifest.inputs if spec.role == "step"]
    own = {name: ids.pads for name in sequences if (ids := ranges.ids(name))}
    yield list(manifest.inputs)
    for pad in dict.fromkeys(pad for pads in own.values() for pad in pads[1:]):
        names = {name for name, pads in own.items() if pad in pads}
        yield [replace(s, pad_value=pad) if s.name in names else s for s in manifest.inputs]


def _find_leak(source: SourceModel, manifest: Manifest, ragged: list[Probe]) -> str | None:
    """Returns None if padding changes no row, and otherwise where it does ('' if unknown)."""
    oracle = SourceOracle(source, manifest)
    for probe in ragged:
        try:
            row = oracle.row_that_differs(manifest, probe, tolerance=source.tolerance)
        except InputRejected:
            return ""
        if row is not None:
            return _describe_leak(source, probe, row)
    return None


def _describe_leak(source: SourceModel, probe: Probe, row: int) -> str:
    try:
        place = source.first_layer_to_mix_rows(probe, row)
    except InputRejected:
        place = None
    return f"It first shows at {place}, on the probe '{probe.name}'. " if place else ""


def _ends_rows(
    source: SourceModel, manifest: Manifest, spec: TensorSpec, ragged: list[Probe]
) -> bool:
    """Returns whether the model finds a row's length by counting the ids that are not padding.

    If so, a padding id in mid-row makes the model miss the row's last id, which this tests.
    """
    has_lengths = any(each.derived and each.axis == spec.axis for each in manifest.inputs)
    if (
        spec.role != "step"
        or spec.vocabulary is None
        or spec.item_shape
        or has_lengths
        or not ragged
    ):
        return False
    probe = ragged[0].take([int(ragged[0].lengths[spec.axis].argmax())] * 2, trim=True)
    ids = probe.values[spec.name]
    if ids.shape[1] < 3 or not len(others := np.setdiff1d(ids[0], ids[0, -1])):
        return False
    ids[1, -1] = others[0]

    def rows_differ() -> bool:
        outputs = source.run(probe.feed)
        pairs = (each.rows_first(outputs[each.name]) for each in manifest.outputs)
        return not all(np.allclose(a, b, 0, source.tolerance / 100, True) for a, b in pairs)

    try:
        matters = rows_differ()
        ids[:, 1] = spec.fill
        return matters and not rows_differ()
    except InputRejected:
        return True


def _output_padding(
    source: SourceModel, manifest: Manifest, ragged: list[Probe]
) -> list[TensorSpec]:
    """Notes whether each output is trimmed to the longest row, and any constant in its padding."""
    oracle, runs = SourceOracle(source, manifest), []
    for probe in ragged:
        with contextlib.suppress(InputRejected):
            runs.append((probe, oracle.run(probe)))
    specs = []
    for spec in manifest.outputs:
        if spec.role == "step" and runs:
            steps = [
                (probe.output_mask(spec), spec.rows_first(out[spec.name])) for probe, out in runs
            ]
            padding = np.concatenate([got[~real[:, : got.shape[1]]] for real, got in steps])
            trimmed = any(got.shape[1] < real.shape[1] for real, got in steps)
            spec = replace(spec, trimmed=trimmed)
            if len(padding) and np.isfinite(padding).all() and np.allclose(padding, padding[0]):
                fill = padding[0].astype(spec.dtype).astype(np.float64).ravel().tolist()
                spec = replace(spec, pad_value=fill if len(set(fill)) > 1 else fill[0])
        specs.append(spec)
    return specs
