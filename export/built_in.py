"""Exports a built-in architecture. Its layers are known, so nothing has to be discovered."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import safetensors.numpy
import torch

from rnnx.export.fusion.from_module import describe, signature
from rnnx.export.graph.build import trace_built_in
from rnnx.export.graph.variants import Variants
from rnnx.export.options import ExportOptions, whole_number
from rnnx.export.parity.gate import Gate
from rnnx.export.parity.oracle import Oracle
from rnnx.export.parity.probes import Feed, Probe, probes
from rnnx.export.proof import with_kernels
from rnnx.export.samples import feed_by_position
from rnnx.models import AttBiLSTM, BiGRU, Rnn
from rnnx.models.base import RecurrentModel
from rnnx.runtime.bundle.manifest import Manifest, Padding
from rnnx.runtime.bundle.reader import WEIGHTS, Bundle
from rnnx.runtime.errors import InputError

_log = logging.getLogger("rnnx")

_NAMES = {AttBiLSTM: "attbilstm", BiGRU: "bigru", Rnn: "rnn"}


class BuiltInExport:
    """Exports a built-in model. The constructor makes the manifest, and `run` does the rest."""

    graph: ir.Model  # `run` leaves the traced fp32 graph here.

    def __init__(self, module: RecurrentModel, options: ExportOptions) -> None:
        if options.pad_id is not None and options.pad_to is None:
            raise InputError("pad_id has no effect without pad_to; give both, or leave pad_id out")
        for key, tensor in module.named_parameters():
            if options.precision == "fp16" and not tensor.half().isfinite().all():
                raise InputError(f"{key} holds values too large for fp16; export in fp32")
        self._module = module
        network, self._weights = describe(module)
        pad_id = whole_number("pad_id", options.pad_id or 0, 0, network.get("vocabulary", 1) - 1)
        name = next(name for kind, name in _NAMES.items() if isinstance(module, kind))
        self.manifest = Manifest(
            name,
            module.origin,
            options.precision,
            *signature(network, pad_id),
            options.limits,
            Padding(ignored=True, pad_to=options.pad_to),  # The gate checks this.
            labels=None,
            network=network,
            built_in=True,
        )
        self.oracle: Oracle = _BuiltInOracle(module, self.manifest)

    def to_feed(self, arguments: Any) -> Mapping[str, Any]:
        """Returns the graph's inputs for the arguments of `forward`, which calls ids `x` too."""
        if isinstance(arguments, Mapping):
            return {self.manifest.sequence.name if k == "x" else k: v for k, v in arguments.items()}
        return feed_by_position(self.manifest, arguments)

    def run(self, samples: list[Probe]) -> Bundle:
        manifest = self.manifest
        _log.info("tracing the graph")
        self.graph = trace_built_in(self._module, manifest)
        variants = Variants(self.graph, manifest.precision)
        _log.info("checking parity with PyTorch")
        gate = Gate(self.oracle, manifest, [*probes(manifest), *samples])
        draft, columns = gate.check_graphs(variants)
        weights = safetensors.numpy.save(self._weights)
        draft = replace(draft, files={**draft.files, WEIGHTS: weights})
        draft, fused = gate.check_fused(draft, manifest.precision)
        gate.require([*columns, fused])
        draft, kernels = with_kernels(gate, draft, variants)
        return gate.with_findings(draft, [*columns, *kernels, fused])


class _BuiltInOracle(Oracle):
    def __init__(self, module: RecurrentModel, manifest: Manifest) -> None:
        self._float32, self._float64 = module, copy.deepcopy(module).double()
        self._manifest = manifest

    @torch.no_grad()
    def run(self, probe: Probe, exact: bool = True) -> Feed:
        module = self._float64 if exact else self._float32
        steps, all_lengths = map(torch.from_numpy, probe.feed.values())
        if steps.is_floating_point():
            steps = steps.to(next(module.parameters()).dtype)
        # A batch with no padding runs without lengths, as it would through the original models.
        lengths = None if probe.full else all_lengths
        first, *others = self._manifest.outputs
        # The first output is taken from the module's own call, with its hooks and overrides.
        outputs = {first.name: module(steps, lengths).numpy()}
        if first.role == "step":
            real = probe.output_mask(first)[:, :, None]
            outputs[first.name] = np.where(real, outputs[first.name], 0)
        if others:
            named = module.named_outputs(steps, lengths)
            outputs |= {spec.name: named[spec.name].numpy() for spec in others}
        return outputs

    def faults(self, probe: Probe) -> list[str]:
        """Reports a row that changes when noise, NaN or the id -1 stands in its padding."""
        poisoned = probe.filled(np.nan if self._manifest.sequence.vocabulary is None else -1)
        if self.row_that_differs(self._manifest, probe, probe, poisoned) is None:
            return []
        return ["the module depends on its padding"]
