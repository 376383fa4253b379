"""Exports a user's module or ONNX file, whose inputs and limits are found by running it."""

import functools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from rnnx.export.graph.build import finished
from rnnx.export.options import ExportOptions
from rnnx.export.parity.gate import Gate, ParityError
from rnnx.export.parity.model_oracle import AS_TRACED, SourceOracle
from rnnx.export.parity.probes import Draw, Probe, full_probe, probes
from rnnx.export.proof import proven_bundle
from rnnx.export.samples import example_probes
from rnnx.export.signature.input_roles import find_inputs
from rnnx.export.signature.limits import LimitFinder, lowered
from rnnx.export.signature.output_shapes import find_outputs
from rnnx.export.signature.padding_leaks import check_rows_are_independent, with_padding_behaviour
from rnnx.export.signature.stated_axes import with_batch_axis
from rnnx.export.signature.value_ranges import ValueRanges
from rnnx.export.sources.base import InputRejected, RowsNotSeparate, SharedInputs, SourceModel
from rnnx.runtime.bundle.manifest import Limits, Manifest, Padding
from rnnx.runtime.bundle.reader import Bundle
from rnnx.runtime.errors import InputError
from rnnx.runtime.terminal.progress import Progress

_log = logging.getLogger("rnnx")

_ONE_ROW_ONLY = "the module does not give each row of a larger batch a result of its own"
_FIXED_INPUTS = (
    "%s: with no batch axis, this is fixed in the graph at the example's values. To pass it with "
    "each row, give an example of one row, for a bundle that runs a row at a time"
)
_SHORTEST_LIMIT = 64  # Export asks the user before it keeps rows shorter than this.
_BRANCH_BUDGETS = 4  # A probe of a branch may be this many times as large as the others.


class UserModelExport:
    """Exports a user's model. The constructor finds its manifest, and `run` does the rest."""

    graph: ir.Model  # `run` leaves the traced fp32 graph here.

    def __init__(self, source: SourceModel, options: ExportOptions) -> None:
        self.states = source.known_states = {**source.known_states, **options.state}
        if (axes := with_batch_axis(options.axes)) is not None:
            source.take_rows_singly("", unbatched=True)
            options = replace(options, axes=axes)
        try:
            self._discover(source, options)
        except (RowsNotSeparate, ParityError) as error:
            if source.may_hold_one_row():
                source.take_rows_singly(_ONE_ROW_ONLY)
            elif isinstance(error, SharedInputs) and source.fix_inputs(error.names):
                _log.warning(_FIXED_INPUTS, ", ".join(error.names))
            else:
                raise
            self._discover(source, options)

    def _discover(self, source: SourceModel, options: ExportOptions) -> None:
        pad_to, pad_id = options.pad_to, options.pad_id
        self._source, self._options, self._ranges = source, options, ValueRanges(source, pad_id)
        _log.info("finding the axes of the inputs and outputs")
        inputs = find_inputs(source, self._ranges, options.axes, pad_to)
        self.draw: Draw = functools.partial(self._ranges.draw, inputs)
        self._full = full = functools.partial(full_probe, "equal rows", inputs, self.draw)
        self._time = time = {
            spec.axis: pad_to or source.example[spec.name].shape[spec.time_axis]
            for spec in inputs
            if spec.role == "step" and spec.time_axis is not None
        }
        if pad_to and (derived := [spec.name for spec in inputs if spec.derived]):
            raise InputError(f"the model takes {derived[0]}, so it needs no pad_to; leave that out")
        if pad_id is not None and not any(
            spec.pad_value == pad_id for spec in inputs if spec.vocabulary
        ):
            raise InputError(f"pad_id {pad_id} is in no input's vocabulary; correct it")
        several = time if pad_to else {axis: max(n, 2) for axis, n in time.items()}
        source.follow_values(full(3, several), options.limits, bool(pad_to))
        try:
            outputs = find_outputs(source, full, time, frozen=bool(pad_to))
        except RowsNotSeparate:
            raise
        except InputError:
            # If tracing fails too, its error is better, because it names a line of the source.
            source.check_traceable(full(3, time), options.limits, bool(pad_to))
            raise
        if echoed := [spec.name for spec in outputs if spec.name in source.example]:
            raise InputError(
                f"{echoed[0]} is both an input and an output, and a bundle's tensors need names of "
                "their own; remove that output, or pass it through an Identity node"
            )
        _log.info("finding the lengths that the model takes")
        limits, self._budget = LimitFinder(source, full, time).find(options, outputs)
        padding = Padding(ignored=True, pad_to=pad_to)
        manifest = Manifest(
            source.name,
            source.origin,
            options.precision,
            inputs,
            outputs,
            limits,
            padding,
            labels=None,
            network=None,
            built_in=False,
            constants=dict(source.constants),
        )
        check_rows_are_independent(source, manifest, full(3, time))
        if time and not pad_to:
            _log.info("checking whether padding changes a row")
            manifest = with_padding_behaviour(source, self._ranges, manifest, self._small_probes)
        self.manifest, self.oracle = manifest, SourceOracle(source, manifest)

    def to_feed(self, arguments: Any) -> Mapping[str, Any]:
        """Returns the graph's inputs for arguments that have the example's form."""
        return self._source.to_feed(arguments)

    def run(self, samples: list[Probe]) -> Bundle:
        manifest, source = self.manifest, self._source
        if source.example_is_real:
            samples = [*example_probes(source.example, manifest, self.oracle), *samples]
        self.real_probes = samples
        # The sizes differ and are above 1, or the tracer would tie the axes together or fix them.
        known = max(self._time.values(), default=1)
        steps = min(max(7, 2 * manifest.limits.min_length + 1), max(7, known))
        steps = min(steps, max(manifest.limits.max_length, known))
        sizes = dict.fromkeys(self._time, manifest.padding.pad_to or steps)
        traced, failure = self._full(3, sizes), None
        _log.info("tracing the graph")
        for graph in source.graphs(manifest, traced):
            _log.info("checking parity")
            try:
                return self._proven(graph, manifest, traced, samples)
            except ParityError as error:
                failure = failure or error
        assert failure is not None
        raise failure

    def _proven(
        self, graph: ir.Model, manifest: Manifest, traced: Probe, samples: list[Probe]
    ) -> Bundle:
        if obstacle := self._source.batch_obstacle:
            limits = replace(manifest.limits, max_batch=1)
            manifest = replace(manifest, limits=limits, obstacles={"batch": obstacle})
            samples = [each.take([row], trim=True) for each in samples for row in range(each.rows)]
        manifest, branches = self._branches(manifest, traced)
        more = [replace(p, short=False) for _, p in branches if self._source.accepts(p.feed)]
        if more:
            more.append(
                replace(traced.take([0]) if obstacle else traced, title=AS_TRACED, short=False)
            )
        self.graph = finished(graph, manifest)
        oracle = SourceOracle(self._source, manifest, branches)
        with Progress(_log.isEnabledFor(logging.INFO)) as bar:
            gate = Gate(oracle, manifest, _shown([*self._probes(manifest), *more, *samples], bar))
        try:
            bundle = proven_bundle(gate, self.graph, manifest.precision)
        except ParityError:
            if (narrower := self._on_traced_side(oracle, manifest.limits, traced)) is None:
                raise
            return self._proven(graph, replace(manifest, limits=narrower), traced, samples)
        if obstacle:
            _log.warning("the bundle runs one row at a time, which is slower: %s", obstacle)
        return bundle

    def _on_traced_side(self, oracle: SourceOracle, limits: Limits, traced: Probe) -> Limits | None:
        """Returns limits without the lengths at which the graph holds the wrong branch, if any."""
        if oracle.wrong_branch is None or len(self._time) != 1:
            return None
        (line, probe), known = oracle.wrong_branch, self._time["time"]
        steps, cause = probe.time["time"], f"{line} goes another way"
        if steps > max(known, _SHORTEST_LIMIT) and not self._options.length_stated:
            return replace(limits, max_length=lowered(self._options, steps - 1, f"{cause} on more"))
        # This is tried once, since a test of a remainder would raise the limit again and again.
        if steps < traced.time["time"] and limits.min_length == self.manifest.limits.min_length:
            _log.warning("rows need at least %d steps: %s on fewer", steps + 1, cause)
            return replace(limits, min_length=steps + 1)
        return None

    def _branches(
        self, manifest: Manifest, traced: Probe
    ) -> tuple[Manifest, list[tuple[str, Probe]]]:
        """Returns each line that tests a size, with a probe that takes its other side.

        If such a probe is far past the budget, the manifest's longest row is kept short of it.
        """
        branches, title = [], "another branch"
        for line, rows, time in self._source.branch_shapes(manifest):
            steps = max(time.values(), default=0)
            if steps > self._budget.longest and rows * steps > _BRANCH_BUDGETS * self._budget.steps:
                cause = f"{line} goes another way at {steps} steps, which are too many to check"
                most = lowered(self._options, steps - 1, cause)
                limits = replace(manifest.limits, max_length=most)
                return self._branches(replace(manifest, limits=limits), traced)
            probe = self._full(min(rows, manifest.limits.max_batch), traced.time | time)
            branches.append((line, replace(probe, title=title)))
        return manifest, branches

    def _small_probes(self, manifest: Manifest) -> list[Probe]:
        shorter = replace(manifest.limits, max_batch=8)
        return list(self._probes(replace(manifest, limits=shorter), small=True))

    def _probes(self, manifest: Manifest, small: bool = False) -> Iterator[Probe]:
        """Yields the gate's probes, without their extra padding where the model rejects it."""
        oracle = SourceOracle(self._source, manifest)
        for probe in probes(manifest, self.draw, self._budget, small):
            tight = probe.take(np.arange(probe.rows), trim=True)
            if tight.time != probe.time and not manifest.padding.pad_to:
                try:
                    oracle.run(probe)
                except InputRejected:
                    probe = tight
            yield probe


def _shown(probes: list[Probe], bar: Progress) -> Iterator[Probe]:
    for done, probe in enumerate(probes):
        bar.show(done / len(probes), f"running the model on the probe '{probe.name}'")
        yield probe
