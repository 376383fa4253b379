"""The `cpu` engine's targets, judged on a run's results."""

from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

Record = dict[str, Any]


def figures(cells: list[Record], key: str = "speedup", **factors: object) -> list[float]:
    """Returns the figure under `key` from each cell that has it and matches `factors`."""
    chosen = (cell for cell in cells if factors.items() <= cell.items())
    return [cell[key] for cell in chosen if cell.get(key) is not None]


def summary(values: list[float], form: str = "{:.2f}x") -> str:
    """Formats the geometric mean of the values, followed by their range."""
    if len(values) < 2:
        return "".join(map(form.format, values))
    return f"{form} ({form} to {form})".format(geometric_mean(values), min(values), max(values))


def targets(results: Record) -> Iterator[list[str]]:
    """Yields a row for each target: its name, goal, figure, number of cells and verdict."""
    cells, machine = results["cells"], results["machine"]
    headline, other = figures(cells, group="headline"), figures(cells, group="other")
    yield _mean("fp32, ids, one layer, 100 and 256 units, real lengths", 3.3, headline)
    yield _mean("fp32, every other cell", 1.5, other)
    yield _lowest("fp32, every other cell: the lowest", other)
    shares = figures(cells, "share_of_peak", batch=256, units=256, threads=1)
    yield _mean("Share of peak FMA at batch 256, 256 units", 0.8, shares, form="{:.0%}")
    int8 = [cell for cell in cells if cell["group"] == "int8"]
    caveat = "" if all("vnni" in cell["target"] for cell in int8) else "no VNNI"
    yield _mean("int8 against the fastest fp32 peer", 6, figures(int8), caveat)
    yield _mean("int8 against ONNX Runtime's int8", 2, figures(int8, "speedup_over_int8"), caveat)
    every = [cell for cell in cells if cell["group"] == "precisions"]
    caveat = "" if all("vnni" in cell["target"] for cell in every) else "no VNNI"
    yield _mean(
        "fp16 against our fp32, 100 and 256 units", 1.5, figures(every, "fp16_over_fp32"), caveat
    )
    yield _mean(
        "int8 against ONNX Runtime's fp32, 100 and 256 units",
        6,
        figures(every, "int8_speedup"),
        caveat,
    )
    yield _mean("Two threads at batch 256", 1.7, figures(cells, group="threads", batch=256))
    yield _mean("Two threads at batch 1, 256 units", 1.3, figures(cells, group="threads", batch=1))
    # ONNX Runtime cannot be held to AVX2, so only a machine that has no more will do.
    on_avx2 = "avx2" in machine["target"] and "avx512f" not in machine["features"]
    yield _lowest("AVX2 path: the lowest fp32 cell", headline + other if on_avx2 else [])
    from_cpp = results["scale"].get("scale/cpp", {}).values()
    yield _lowest("C++ against Python: the lowest", [each["ratio"] for each in from_cpp])
    load = [found["cpu"]["load_seconds"]] if (found := results["scale"].get("scale/load")) else []
    figure, verdict = summary(load, "{:.2f} s"), _verdict(load[0] < 1 if load else None)
    yield ["Loading the built-in bundle", "under 1 s", figure, str(len(load)), verdict]


def _mean(
    name: str, goal: float, values: list[float], caveat: str = "", form: str = "{:.2f}x"
) -> list[str]:
    met = geometric_mean(values) >= goal if values else None
    verdict = f"not measured ({caveat})" if caveat else _verdict(met)
    return [name, form.format(goal), summary(values, form), str(len(values)), verdict]


def _lowest(name: str, values: list[float]) -> list[str]:
    verdict = _verdict(min(values) >= 1 if values else None)
    return [name, "1.00x", summary(sorted(values)[:1]), str(len(values)), verdict]


def _verdict(met: bool | None) -> str:
    return "not measured" if met is None else "met" if met else "missed"
