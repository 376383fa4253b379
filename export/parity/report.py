"""The parity report as people read it: a table, and a legend for its columns."""

from collections.abc import Sequence

from rnnx.runtime.bundle.reference import CLASS, Comparison, comparison_table

_COLUMNS = {
    "graph": "model.onnx, on ONNX Runtime.",
    "lowered": "The graph for TensorRT, on ONNX Runtime.",
    "kernels": "The graph with rnnx's kernels for its recurrent layers, on ONNX Runtime.",
    "cpu": "The fused engine.",
    CLASS: "The share of predictions that differ from the model's, ties apart.",
}
_COLUMNS_BY_PRECISION = {
    "fp16": {
        "fp32": "The graph before its conversion. It is held to fp32's tolerance.",
        "graph": "model.onnx, on ONNX Runtime, which runs an fp16 recurrence in fp32.",
        "rounded": "An estimate of a GPU's error: the loop, rounded to fp16 within every step.",
        "cpu": "The fused engine, in 16-bit integers if they pass, or else in fp32.",
        "kernels": "rnnx's kernels on ONNX Runtime, in 16-bit integers if they pass, or in fp32.",
    },
    "int8": {
        "graph": "model.onnx stays in fp32, and is held to fp32's tolerance, not the one shown.",
        "cpu": "The fused engine, in int8.",
        "kernels": "rnnx's kernels on ONNX Runtime, in int8.",
    },
}


def report(comparisons: Sequence[Comparison], precision: str = "fp32") -> str:
    meanings = _COLUMNS | _COLUMNS_BY_PRECISION.get(precision, {})
    shown = dict.fromkeys(each.engine for each in comparisons)
    shown |= {each.output: None for each in comparisons if each.output == CLASS}
    legend = [f"{name:8} {meanings[name]}" for name in shown]
    return "\n".join([comparison_table(comparisons), "", *legend]).rstrip()
