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
from rnnx.export.samples import example_probes, feed_by_position
from rnnx.export.signature.input_roles import find_inputs
from rnnx.export.signature.output_shapes import find_max_length, find_min_length, find_outputs
from rnnx.export.signature.padding_leaks import check_rows_are_independent, with_padding_behaviour
from rnnx.export.signature.value_ranges import ValueRanges
from rnnx.export.sources.base import InputRejected, SourceModel
from rnnx.export.sources.torch_module import ModuleSource
from rnnx.runtime.bundle.manifest import Limits, Manifest, Padding, TensorSpec
from rnnx.runtime.bundle.reader import Bundle
from rnnx.runtime.errors import InputError

_log = logging.getLogger("rnnx")


class UserModelExport:
    """Exports a user's model. The constructor finds its manifest, and `run` does the rest."""

    graph: ir.Model  # `run` leaves the traced fp32 graph here.

    def __init__(self, source: SourceModel, options: ExportOptions) -> None:
        pad_to, pad_id, limits = options.pad_to, options.pad_id, options.limits
        self._source, self._ranges = source, ValueRanges(source, pad_id)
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
        try:
            outputs = find_outputs(source, full, time, frozen=bool(pad_to))
        except InputError:
            # If tracing fails too, its error is better, because it names a line of the source.
            source.check_traceable(full(3, time), bool(pad_to))
            raise
        if echoed := [spec.name for spec in outputs if spec.name in source.example]:
            raise InputError(
                f"{echoed[0]} is both an input and an output, and a bundle's tensors need names of "
                "their own; remove that output, or pass it through an Identity node"
            )
        if pad_to:  # A shorter row would have a negative number of output steps.
            fits = (n for n in range(1, pad_to) if all(s.steps_for(n) >= 0 for s in outputs))
            limits = replace(limits, min_length=next(fits, pad_to))
        else:
            limits = self._limits(limits, options.length_stated, outputs)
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
        )
        check_rows_are_independent(source, manifest, full(3, time))
        if not pad_to:
            manifest = with_padding_behaviour(source, self._ranges, manifest, self._small_probes)
        self.manifest, self.oracle = manifest, SourceOracle(source, manifest)

    def to_feed(self, arguments: Any) -> Mapping[str, Any]:
        """Returns the graph's inputs for arguments that have the example's form."""
        if isinstance(self._source, ModuleSource):
            return self._source.to_feed(arguments)
        return feed_by_position(self.manifest, arguments)

    def run(self, samples: list[Probe]) -> Bundle:
        manifest, source = self.manifest, self._source
        if isinstance(source, ModuleSource):  # An ONNX file's example is made up.
            samples = [*example_probes(source.example, manifest, self.oracle), *samples]
        # The sizes differ and are above 1, or the tracer would tie the axes together or fix them.
        steps = min(max(7, 2 * manifest.limits.min_length + 1), max(7, *self._time.values()))
        steps = min(steps, max(manifest.limits.max_length, *self._time.values()))
        sizes = dict.fromkeys(self._time, manifest.padding.pad_to or steps)
        traced, failure = self._full(3, sizes), None
        _log.info("tracing the graph")
        for graph in source.graphs(manifest, traced):
            _log.info("checking parity")
            branches = [
                (line, replace(self._full(rows, sizes | time), title="another branch"))
                for line, rows, time in source.branch_shapes(manifest)
            ]
            try:
                return self._proven(finished(graph, manifest), traced, branches, samples)
            except ParityError as error:
                failure = failure or error
        assert failure is not None
        raise failure

    def _proven(
        self,
        graph: ir.Model,
        traced: Probe,
        branches: list[tuple[str, Probe]],
        samples: list[Probe],
    ) -> Bundle:
        """`branches` has each line that tests a size, with a probe that takes its other side."""
        manifest = self.manifest
        more = [replace(p, short=False) for _, p in branches if self._source.accepts(p.feed)]
        if more:
            more.append(replace(traced, title=AS_TRACED, short=False))
        oracle = SourceOracle(self._source, manifest, branches)
        gate = Gate(oracle, manifest, [*self._probes(manifest), *more, *samples])
        self.graph = graph
        return proven_bundle(gate, graph, manifest.precision)

    def _limits(self, wanted: Limits, stated: bool, outputs: list[TensorSpec]) -> Limits:
        """Narrows the wanted limits to the lengths that the model really takes."""
        source, full, time = self._source, self._full, self._time
        least = find_min_length(source, full, time)
        while any(spec.steps_for(least) < 1 for spec in outputs):
            least += 1  # ONNX Runtime pools a row that is shorter than the window.
        most = find_max_length(source, full, time, wanted.max_length)
        if most < wanted.max_length:
            too_long = full(2, dict.fromkeys(time, most + 1))
            cause = source.failure_on(too_long.feed) or "an output is empty"
            if stated or least == most:
                raise InputError(
                    f"the model fails on {most + 1} steps ({cause}); "
                    f"export it with --{'pad-to' if least == most else 'max-length'} {most}"
                )
            _log.warning(
                "rows may have at most %d steps: the model fails on more (%s)", most, cause
            )
        if most < least:
            raise InputError(f"the model needs at least {least} steps; raise max_length")
        return Limits(wanted.max_batch, most, least)

    def _small_probes(self, manifest: Manifest) -> list[Probe]:
        shorter = replace(manifest.limits, max_batch=8)
        return list(self._probes(replace(manifest, limits=shorter), small=True))

    def _probes(self, manifest: Manifest, small: bool = False) -> Iterator[Probe]:
        """Yields the gate's probes, without their extra padding where the model rejects it."""
        oracle = SourceOracle(self._source, manifest)
        for probe in probes(manifest, self.draw):
            if small and not probe.small:
                continue
            tight = probe.take(np.arange(probe.rows), trim=True)
            if tight.time != probe.time and not manifest.padding.pad_to:
                try:
                    oracle.run(probe)
                except InputRejected:
                    probe = tight
            yield probe
