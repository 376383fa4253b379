"""The error that a bundle's model has in each precision, measured without exporting it again.

The other precisions are drafted from the bundle's own graph and weights, by export's own passes.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from rnnx.benchmarks.feeds import model_inputs
from rnnx.export.graph.variants import PLAIN, Variants
from rnnx.export.parity.gate import ARITHMETICS
from rnnx.export.parity.oracle import RTOL, Expected
from rnnx.runtime.bundle.manifest import PRECISIONS, Kernels
from rnnx.runtime.bundle.reader import GRAPH, KERNEL_GRAPH, Bundle
from rnnx.runtime.bundle.reference import compare, stored_probes
from rnnx.runtime.engines.base import Options
from rnnx.runtime.errors import Error, Unavailable
from rnnx.runtime.inputs.ragged import Array, Ragged
from rnnx.runtime.model import Model

Values = dict[str, Array]  # Each output of one batch, with any steps end to end.


def precision_errors(bundle: Bundle, rows: list[Array]) -> dict[str, Any]:
    """Measures each precision on the bundle's references, and against fp32 on these rows."""
    results: list[dict[str, Any]] = []
    absent, in_fp32 = {}, None
    for precision in PRECISIONS:
        try:
            # Export keeps the first arithmetic that passes its gate.
            for draft in _drafts(bundle, precision):
                found, on_rows = _measure(draft, bundle, rows)
                if all(result["within_tolerance"] for result in found):
                    break
        except Error as error:
            absent[precision] = str(error)
            continue
        if precision == "fp32":
            in_fp32 = on_rows
        elif in_fp32:
            for result in found:
                name = result["output"]
                result["error_on_rows"] = _error([on_rows[name]], [in_fp32[name]])
        results += found
    probes = [probe["name"] for probe in bundle.manifest.references]
    return {"references": probes, "rows": len(rows), "results": results, "absent": absent}


def _drafts(bundle: Bundle, precision: str) -> Iterator[Bundle]:
    """Yields the bundle in this precision, in each arithmetic that export would try."""
    manifest = replace(bundle.manifest, precision=precision)
    if precision == bundle.manifest.precision:
        yield bundle
    elif manifest.network:  # The fused engines' weights are in fp32 in every bundle.
        for arithmetic in ARITHMETICS[precision]:
            network = manifest.network.copy()
            network.pop("quantization", None)
            if arithmetic != "fp32":
                network["quantization"] = arithmetic
            yield replace(bundle, manifest=replace(manifest, network=network))
    elif bundle.manifest.precision == "fp16":
        raise Unavailable("this bundle's weights are rounded already; time an fp32 export")
    else:
        variants = Variants(ir.from_proto(onnx.load_from_string(bundle.files[GRAPH])), precision)
        files = {GRAPH: variants.runnable[PLAIN]}
        graph = variants.rewritable and variants.kernel_graph(variants.rewritable)
        if graph and graph.layers and (manifest.kernels or "kernels" not in manifest.obstacles):
            for arithmetic in ARITHMETICS[precision]:
                kernels = Kernels(layers=graph.layers, arithmetic=arithmetic, lengths=False)
                files[KERNEL_GRAPH] = graph.file(arithmetic)
                yield Bundle(replace(manifest, kernels=kernels), files)
        elif precision == "int8":
            raise Unavailable("it is for recurrent layers that rnnx's own kernels run")
        else:
            yield Bundle(replace(manifest, kernels=None), files)


def _measure(
    draft: Bundle, original: Bundle, rows: list[Array]
) -> tuple[list[dict[str, Any]], Values]:
    """Returns each output's result on the references, and its values for the rows."""
    manifest, probes = draft.manifest, list(stored_probes(original))
    with Model(draft, "cpu" if manifest.network else "ort", Options(1)) as model:
        batches = [batch for _, batch, _ in probes]
        batches.append(model.executor.check_rows(None, model_inputs(manifest, rows)))
        *outputs, on_rows = [
            {name: out.values if isinstance(out, Ragged) else out for name, out in each.items()}
            for each in map(model.executor.run, batches)
        ]
    if manifest.network:
        arithmetic = manifest.network.get("quantization", manifest.precision)
    else:
        arithmetic = manifest.kernels["arithmetic"] if manifest.kernels else manifest.precision
    results = []
    for spec in manifest.outputs:
        got = [each[spec.name] for each in outputs]
        expected = [stored[spec.name][0] for *_, stored in probes]
        # A stored reference has passed in fp32. A near tie may change a lower precision's decision.
        within = (
            manifest.precision == "fp32"
            or spec.dtype != "float32"
            or all(
                compare(values, wanted, Expected(wanted, 0).atol(manifest.precision), RTOL)[1]
                for values, wanted in zip(got, expected, strict=True)
            )
        )
        results.append(
            {
                "precision": manifest.precision,
                "engine": model.engine,
                "arithmetic": arithmetic,
                "output": spec.name,
                "discrete": spec.dtype != "float32",
                "error_on_references": _error(got, expected),
                "within_tolerance": within,
                "error_on_rows": None,
            }
        )
    return results, on_rows


def _error(got: list[Array], expected: list[Array]) -> float:
    """Returns the largest difference, or for integers and booleans the share that differ."""
    values, wanted = (np.concatenate([each.ravel() for each in side]) for side in (got, expected))
    if values.dtype.kind != "f":
        return float(np.mean(values != wanted))
    return compare(values, wanted, 0, 0)[0]
