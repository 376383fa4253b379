"""Runs an export's graphs and the fused engine on the probes, and compares them with the model."""

import collections
import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from rnnx.export.graph.variants import (
    CRASHING_OPTIMIZERS,
    FP32,
    KERNELS,
    LOWERED,
    PLAIN,
    ROUNDED,
    Variants,
)
from rnnx.export.parity.oracle import RTOL, Expected, Oracle
from rnnx.export.parity.outputs import changed_predictions, padded_like, unpadded
from rnnx.export.parity.probes import Feed, Probe
from rnnx.export.parity.report import report
from rnnx.export.parity.rows_alone import expect_rows_alone, without_padding
from rnnx.runtime.bundle.manifest import KERNEL_LENGTHS, Manifest, TensorSpec
from rnnx.runtime.bundle.reader import GRAPH, LOWERED_GRAPH, REFERENCE, Bundle
from rnnx.runtime.bundle.reference import (
    CLASS,
    EXAMPLE,
    SAMPLES,
    Comparison,
    compare,
    reference_tensors,
)
from rnnx.runtime.engines.base import Options
from rnnx.runtime.engines.ort import Graph
from rnnx.runtime.errors import EngineError, Error
from rnnx.runtime.inputs.ragged import Array
from rnnx.runtime.model import Model

_log = logging.getLogger("rnnx")

_FAILED = "parity failed, and no bundle was written"
_FUSED = "cpu"
# For each precision, the arithmetics of our CPU kernels that it may use, fastest first.
ARITHMETICS = {"fp32": ("fp32",), "fp16": ("int16", "fp32"), "int8": ("equalized",)}
# For each lower precision, the columns that show its own error.
_ERROR_COLUMNS = {"fp16": (ROUNDED,), "int8": (_FUSED, KERNELS)}
_REMEDY = "{} is too coarse for it: export in fp32, or if only long rows fail, lower --max-length"
_MOST_CLASS_CHANGES = 0.02


class ParityError(Error):
    """The export does not compute what the module does. The message holds the report."""


class _Case(NamedTuple):
    probe: Probe
    as_run: Probe  # The probe after any fixed padding was added to it.
    expected: dict[str, Expected]
    alone: bool = False  # `expected` has what each row gives by itself, and zeros in the padding.


@dataclass
class Column:
    """The results of one graph or engine on all probes, which is a column of the report."""

    name: str
    comparisons: list[Comparison] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    failed_probes: list[Probe] = field(default_factory=list)
    # The names of the probes on which a lower precision changed an integer output.
    near_ties: set[str] = field(default_factory=set)

    @property
    def passed(self) -> bool:
        return not self.problems and all(each.passed for each in self.comparisons)

    @property
    def failure(self) -> str:
        """Says how the column failed."""
        return "\n".join(self.problems or [report(self.comparisons)])


class Gate:
    """Holds the probes, and what the original model returns for each."""

    def __init__(self, oracle: Oracle, manifest: Manifest, probes: Iterable[Probe]) -> None:
        self._oracle, self._manifest, self._cases = oracle, manifest, list[_Case]()
        for probe in probes:
            expected = oracle.expect(as_run := probe.as_run(manifest))
            if not all(np.isfinite(output.noise) for output in expected.values()):
                raise ParityError(
                    f"{_FAILED}: the module itself gives NaN or infinity on the probe "
                    f"'{probe.name}'; check its weights"
                )
            self._cases.append(_Case(probe, as_run, expected))
        self._sample_rows = sum(c.probe.rows for c in self._cases if c.probe.title == SAMPLES)

    def draw(self, spec: TensorSpec, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        """Draws valid values for an input, from the real steps or the rows of the random probes."""
        small = [case.probe for case in self._cases if case.probe.small]
        real = [
            p.values[spec.name][p.masks[spec.axis] if spec.role == "step" else ...] for p in small
        ]
        values = np.concatenate(real)
        drawn: Array = values[rng.integers(len(values), size=shape)]
        return drawn

    def check_graphs(self, variants: Variants) -> tuple[Bundle, list[Column]]:
        """Returns a draft bundle of the graphs, and a column for each, whether or not it passed."""
        columns = {name: self._check_graph(name, data) for name, data in variants.runnable.items()}
        files = {GRAPH: variants.runnable[PLAIN]}
        if variants.lowered_file is not None:
            files[LOWERED_GRAPH] = variants.lowered_file
        # Every engine can do without the lowered graph, so its failure alone refuses no model.
        if [name for name, column in columns.items() if not column.passed] == [LOWERED]:
            _log.warning(
                "the graph for TensorRT fails parity and is left out, so TensorRT will compile the "
                "plain graph, which is slower\n%s",
                columns.pop(LOWERED).failure,
            )
            del files[LOWERED_GRAPH]
        return Bundle(self._manifest, files), list(columns.values())

    def check_fused(self, draft: Bundle, precision: str) -> tuple[Bundle, Column]:
        """Runs the draft's `network` on the `cpu` engine, in this precision.

        Returns the draft with the first arithmetic that passed, or else with the last one tried.
        """
        for arithmetic in ARITHMETICS[precision]:
            network = draft.manifest.fused_network.copy()
            if arithmetic != "fp32":
                network["quantization"] = arithmetic
            manifest = replace(draft.manifest, network=network, precision=precision)
            tried = replace(draft, manifest=manifest)
            if (column := self._check_fused(tried)).passed:
                break
        return tried, column

    def check_kernels(self, data: bytes, precision: str) -> Column:
        """Runs a complete graph that has our operator in it.

        One that takes `KERNEL_LENGTHS` must match the model when it is given the full width, and
        must give each row the answer that it has alone when it is given the rows' own lengths.
        """
        try:
            graph = Graph(data, 1, kernels=True)
        except EngineError as error:
            return Column(KERNELS, problems=[str(error)])
        names = [spec.name for spec in self._manifest.outputs]
        lengths = any(value.name == KERNEL_LENGTHS for value in graph.session.get_inputs())

        def run(case: _Case) -> Feed:
            probe, feed = case.as_run, case.as_run.feed
            if lengths:
                (own,) = (probe if case.alone else probe.unmasked()).lengths.values()
                feed[KERNEL_LENGTHS] = own.astype(np.int32)
            return dict(zip(names, graph.run(feed), strict=True))

        cases = [*self._cases, *(self._cases_alone if lengths else ())]
        return self._check(KERNELS, run, precision, cases)

    def check(self, name: str, run: Callable[[Feed], Feed], precision: str) -> Column:
        """Compares what `run` gives for each probe's inputs with what the model gives."""
        return self._check(name, lambda case: run(case.as_run.feed), precision, self._cases)

    def require(self, columns: list[Column]) -> None:
        """Raises `ParityError` with the report, if a column failed or the module has a fault."""
        precision = self._manifest.precision
        failed = {column.name: column for column in columns if not column.passed}
        problems = [problem for column in columns for problem in column.problems]
        problems = [*dict.fromkeys(problems), *self._model_faults]
        if not failed and not problems:
            return
        # The traced graph is held to fp32's tolerance. If it fails, rounding is not the cause.
        traced = next(column for column in columns if column.name in (FP32, PLAIN))
        if traced.failed_probes:
            problems += self._oracle.explain(traced.failed_probes)
        elif traced.passed and any(
            name in failed and not failed[name].problems
            for name in _ERROR_COLUMNS.get(precision, ())
        ):
            problems.append(_REMEDY.format(precision))
        comparisons = [each for column in columns for each in column.comparisons]
        raise ParityError("\n".join([_FAILED, report(comparisons, precision), *problems]))

    def with_findings(self, draft: Bundle, columns: list[Column]) -> Bundle:
        """Requires that the columns passed, and adds their report and the reference probes."""
        self.require(columns)
        manifest, tensors, references = self._manifest, dict[str, Array](), list[dict[str, Any]]()
        near_ties = {name for column in columns for name in column.near_ties}
        takes_lengths = draft.manifest.kernels and draft.manifest.kernels["lengths"]
        cases = [*self._cases, *(self._cases_alone if takes_lengths else ())]
        for probe, as_run, expected, alone in cases:
            if not probe.small or probe.name in near_ties:
                continue
            if not manifest.built_in and not as_run.full and not alone:
                if not manifest.padding.ignored:
                    continue
                # The runtime pads with the input's own value, and the model may not ignore others.
                expected = self._oracle.expect(probe.filled())
            if not any(output.ill_conditioned for output in expected.values()):
                tensors |= reference_tensors(len(references), unpadded(manifest, probe, expected))
                atol = {name: output.atol(manifest.precision) for name, output in expected.items()}
                references.append({"name": probe.name, "atol": atol, "rtol": RTOL})
        if not references:
            raise ParityError(
                f"{_FAILED}: every short probe is ill-conditioned, so no engine could be checked"
            )
        parity = [vars(each) for column in columns for each in column.comparisons]
        longest = max(max(case.probe.time.values(), default=1) for case in self._cases)
        manifest = replace(draft.manifest, precision=manifest.precision, longest_proved=longest)
        return Bundle(
            replace(manifest, references=references, parity=parity, samples=self._sample_rows),
            {**draft.files, REFERENCE: safetensors.numpy.save(tensors)},
        )

    @functools.cached_property
    def _model_faults(self) -> list[str]:
        small = (case.probe for case in self._cases if case.probe.small)
        return [f"on the probe '{p.name}', {f}" for p in small for f in self._oracle.faults(p)]

    @functools.cached_property
    def _cases_alone(self) -> list[_Case]:
        """The padded probes. The longest shows up a model that reads only its last steps."""
        found = []
        for probe in (case.probe for case in self._cases):
            if not probe.full:
                expected = expect_rows_alone(self._oracle, self._manifest, probe)
                if probe.title not in (EXAMPLE, SAMPLES):
                    probe = replace(probe, title=f"{probe.title}, rows alone")
                found.append(_Case(probe, probe, expected, alone=True))
        return found

    def _check_fused(self, draft: Bundle) -> Column:
        try:
            fused = Model(draft, _FUSED, Options.checked())
        except EngineError as error:
            return Column(_FUSED, problems=[str(error)])
        with fused:
            return self.check(_FUSED, lambda f: fused.run_padded(**f), draft.manifest.precision)

    def _check_graph(self, name: str, data: bytes) -> Column:
        manifest = self._manifest
        try:
            graph = Graph(data, 1, CRASHING_OPTIMIZERS if name == LOWERED else ())
        except EngineError as error:
            return Column(name, problems=[str(error)])
        names = [spec.name for spec in manifest.outputs]
        # An int8 bundle's graph stays in fp32. The graph is fed as another runtime would feed it,
        # with noise in the padding.
        precision = "fp16" if manifest.precision == "fp16" and name != FP32 else "fp32"
        column = self.check(name, lambda f: dict(zip(names, graph.run(f), strict=True)), precision)
        column.problems += _frozen_axes(graph, manifest)
        return column

    def _check(
        self, name: str, run: Callable[[_Case], Feed], precision: str, cases: list[_Case]
    ) -> Column:
        manifest, column = self._manifest, Column(name)
        # The samples' predictions are counted apart, so that random probes cannot dilute them.
        changes = collections.defaultdict[str, list[bool]](list)
        on_samples = collections.defaultdict[str, list[Comparison]](list)
        for case in cases:
            probe, as_run, expected, alone = case
            is_sample = probe.title == SAMPLES
            try:
                outputs = run(case)
            except EngineError as error:
                column.problems.append(f"on the probe '{probe.name}', {error}")
                column.failed_probes.append(as_run)
                continue
            for spec in manifest.outputs:
                got, want = outputs[spec.name], expected[spec.name]
                if spec.role == "step" and not manifest.built_in:
                    got = padded_like(want.values, got, spec, as_run)
                    got = without_padding(got, spec, probe) if alone else got
                if precision != "fp32" and got.shape == want.values.shape:
                    counted = "predictions" if spec.dtype == "float32" else f"values of {spec.name}"
                    changed = changed_predictions(manifest, spec, as_run, got, want)
                    changes[f"{counted} on {SAMPLES}" if is_sample else counted] += changed
                    if spec.dtype != "float32":  # It is a decision, which a near tie may change.
                        column.near_ties |= {probe.name} if any(changed) else set()
                        continue
                worst, passed = compare(got, want.values, atol := want.atol(precision), RTOL)
                # Only a long probe may skip the check of its values, and it must still be finite.
                excused = want.ill_conditioned and not probe.short
                if is_sample and precision != "fp32":
                    excused &= want.atol("fp32") > atol  # A wider tolerance may cover the noise.
                passed = bool(worst < np.inf) if excused else passed
                result = Comparison(probe.name, name, spec.name, worst, atol, passed, excused)
                (on_samples[spec.name] if is_sample else column.comparisons).append(result)
                if not passed:
                    column.failed_probes.append(as_run)
        for results in on_samples.values():  # The report shows only the samples' worst batch.
            shown = max(results, key=lambda r: (not r.passed, not r.ill_conditioned, r.error))
            column.comparisons.append(replace(shown, probe=f"{SAMPLES} [{self._sample_rows} rows]"))
        for counted, changed in changes.items():
            if changed:
                share, most = float(np.mean(changed)), _MOST_CLASS_CHANGES
                column.comparisons.append(
                    Comparison(f"{len(changed)} {counted}", name, CLASS, share, most, share <= most)
                )
        return column


def _frozen_axes(graph: Graph, manifest: Manifest) -> Iterator[str]:
    declared = (*graph.session.get_inputs(), *graph.session.get_outputs())
    for value, spec in zip(declared, (*manifest.inputs, *manifest.outputs), strict=True):
        for size, axis in zip(value.shape, spec.shape, strict=False):
            one_length = manifest.padding.pad_to and not manifest.built_in
            may_be_fixed = "batch" in manifest.obstacles if axis == "batch" else one_length
            if isinstance(axis, str) and isinstance(size, int) and not may_be_fixed:
                yield f"the {axis} axis of {spec.name} is frozen at {size}"
