"""The oracle for a user's model, which reorders a probe's rows if the model insists on it."""

from collections.abc import Sequence

import numpy as np

from rnnx.export.parity.oracle import Oracle, without_nan_in_padding
from rnnx.export.parity.probes import Feed, Probe
from rnnx.export.sources.base import InputRejected, SourceModel
from rnnx.runtime.bundle.manifest import Manifest
from rnnx.runtime.errors import EngineError, InputError

AS_TRACED = "as traced"


class SourceOracle(Oracle):
    def __init__(
        self, source: SourceModel, manifest: Manifest, branches: Sequence[tuple[str, Probe]] = ()
    ) -> None:
        """`branches` has the lines that test a size, each with a probe that goes the other way."""
        self._source, self._manifest, self._branches = source, manifest, branches
        self.wrong_branch: tuple[str, Probe] | None = None  # `explain` may find one.

    def run(self, probe: Probe, exact: bool = True) -> Feed:
        rows = np.arange(probe.rows)
        # A squeeze may lose a single row its batch axis, and packing may want the rows sorted.
        lengths = probe.lengths.get("time", np.ones(probe.rows))
        other = np.argsort(-lengths, kind="stable") if len(rows) > 1 else rows[[0, 0]]
        try:
            return self._run(probe, exact)
        except InputRejected as error:
            try:
                outputs = self._run(probe.take(other), exact)
            except InputRejected:
                cause = f"the model fails on the probe '{probe.name}': {error}"
                raise InputRejected(cause) from error
        back = np.argsort(other)[rows]
        return {s.name: outputs[s.name].take(back, s.batch_axis) for s in self._manifest.outputs}

    def explain(self, failed: list[Probe]) -> list[str]:
        wrong_anyway = any(probe.title == AS_TRACED for probe in failed)
        for line, branch in () if wrong_anyway else self._branches:
            if any(probe.name == branch.name for probe in failed):
                self.wrong_branch = line, branch
                return [
                    f"{line} tests a size, and goes the other way on the probe '{branch.name}'. A "
                    "graph holds one branch: remove the test, keep to one side with --max-length "
                    "or --max-batch, or export for one length with --pad-to"
                ]
        # Without padding, packed data has the same shape in the graph as in the module.
        probe = min(failed, key=lambda probe: (not probe.small, not probe.full, probe.rows == 1))
        try:
            place = self._source.first_layer_to_differ(probe)
        except (InputError, EngineError):
            place = None
        shapes = ", ".join(f"{name} {list(values.shape)}" for name, values in probe.feed.items())
        where = f"at {place}" if place else "in its outputs"
        return [f"the graph first differs from the model {where}, for {shapes} ('{probe.name}')"]

    def _run(self, probe: Probe, exact: bool) -> Feed:
        outputs = self._source.run(probe.feed, exact)
        for spec in self._manifest.outputs:
            if (values := outputs.get(spec.name)) is None:
                raise InputRejected(f"it does not return {spec.name}")
            if values.ndim != len(spec.shape):
                wanted = spec.shape_for(probe.rows, probe.time)
                if values.squeeze().shape != tuple(size for size in wanted if size != 1):
                    raise InputRejected(f"it gives {spec.name} the shape {list(values.shape)}")
                values = values.reshape(wanted)
            if spec.role == "step":
                if spec.rows_first(values).shape[1] > probe.output_mask(spec).shape[1]:
                    raise InputRejected(f"it gives {spec.name} the shape {list(values.shape)}")
                steps = without_nan_in_padding(spec.rows_first(values), probe.output_mask(spec))
                values = spec.graph_order(steps)
            outputs[spec.name] = values
        return outputs
