"""A run's results as Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from rnnx.benchmarks.grid.plan import BATCHES
from rnnx.benchmarks.grid.targets import Record, figures, summary, targets
from rnnx.benchmarks.tuning import TOLERANCES

_FACTORS = ("model", "units", "layers", "input", "lengths", "batch", "threads")
_COLUMNS = [factor.capitalize() for factor in _FACTORS]
_PRECISIONS = {
    "fp32": "speedup",
    "fp16": "fp16_speedup",
    "int8": "int8_speedup",
    "fp16 over our fp32": "fp16_over_fp32",
}
_LOAD = (
    ["Load, s", "Peak, MiB", "Resident after, MiB"],
    "{load_seconds:.2f}|{load_peak_mib:.0f}|{resident_mib:.0f}",
)
# For each measurement: its table's title, its columns and their formats.
_SCALE = {
    "scale/linear": (
        "Nanoseconds a token, for the same tokens",
        ["Batches of 256", "Ten times the batch", "Ten times the length"],
        "{usual_ns:,.0f}|{tenfold_batch_ns:,.0f}|{tenfold_length_ns:,.0f}",
    ),
    "scale/long-row": (
        "One row of 4,000 steps and 1,000 sentences: time, and peak memory above the loaded model",
        ["Together, ms", "Apart, ms", "Together, MiB", "Apart, MiB"],
        "{together_ms:.1f}|{apart_ms:.1f}|{together_mib:.1f}|{apart_mib:.1f}",
    ),
    "scale/load": ("Loading the built-in bundle, imports and check included", *_LOAD),
    "scale/vocabulary": ("Loading an AttBiLSTM with a million words of 100 numbers", *_LOAD),
    "scale/cpp": (
        "The built-in bundle on `cpu`, from C++ and from Python",
        ["C++, ms", "Python, ms", "Ratio"],
        "{cpp_ms:.3f}|{python_ms:.3f}|{ratio:.2f}x",
    ),
}


def format_tables(results: Record) -> str:
    cells = results["cells"]
    with_peers = [cell for cell in cells if cell["group"] not in ("precisions", "threads")]
    lost = [c for c in with_peers if min(c["speedup"], c["speedup_over_int8"] or 1) < 1]
    threads = [
        [*_factors(c)[:-1], *(f"{ms:.3f}" for ms in c["mean_ms"].values()), f"{c['speedup']:.2f}x"]
        for c in cells
        if c["group"] == "threads"
    ]
    parts = {
        "Machine and method": "\n".join(f"- {note}" for note in _notes(results)),
        "Targets": _table(["Target", "Goal", "Figure", "Cells", "Verdict"], targets(results)),
        "Headline cells, by batch size": _by_batch(cells, "headline"),
        "int8 cells, by batch size": _by_batch(cells, "int8"),
        "Each precision against ONNX Runtime in fp32": _precisions(cells),
        "Geometric means": _table(["Group", "Cells", "Ratio"], _means(with_peers)),
        "Cells that we lose": _cells(lost),
        "Two threads against one": _table([*_COLUMNS[:-1], "One, ms", "Two, ms", "Ratio"], threads),
    }
    for name, found in results["scale"].items():
        title, columns, form = _SCALE[name]
        rows = [[f"`{engine}`", *form.format(**f).split("|")] for engine, f in found.items()]
        parts[title] = _table(["Batch" if name == "scale/cpp" else "Engine", *columns], rows)
    parts["Every cell"] = _cells(with_peers)
    return "\n".join(f"## {title}\n\n{text}\n" for title, text in parts.items())


def _notes(results: Record) -> Iterator[str]:
    machine, cells = results["machine"], results["cells"]
    details = filter(None, [machine["family_and_model"], *machine["features"]])
    yield f"{machine['processor']} ({', '.join(details)}), {machine['cores']} core(s)."
    yield "{system}, on {date}. Our instruction set: {target}.".format(**machine)
    yield ", ".join(f"{name} {version}" for name, version in machine["versions"].items()) + "."
    done, planned = len(cells) + len(results["scale"]), len(results["planned"])
    yield f"{done} of {planned} planned measurements, in {results['seconds'] / 60:.1f} minutes."
    if peaks := [rate / 1e9 for rate in figures(cells, "peak_multiply_adds_per_second")]:
        spread = f"{min(peaks):.1f} to {max(peaks):.1f}"
        yield f"One core's peak: {median(peaks):.1f} G multiply-adds a second ({spread})."
    yield "A ratio is to the cell's fastest fp32 peer. Several give a geometric mean and a range."
    yield "Tolerances, of the largest output: {fp32:.1%} in fp32, {int8:.0%} in int8.".format(
        **TOLERANCES
    )
    absent = (pair for cell in cells for pair in cell.get("absent_peers", {}).items())
    yield from (f"{peer} is left out of some cells: {why}." for peer, why in dict.fromkeys(absent))
    skipped = results["skipped"]
    for why in dict.fromkeys(skipped.values()):
        yield f"Not measured, since {why}: {', '.join(n for n in skipped if skipped[n] == why)}."
    yield from (f"FAILED: {name}: {why}" for name, why in results["failed"].items())


def _by_batch(cells: list[Record], group: str) -> str:
    rows = [
        [model, str(units)]
        + [
            summary(figures(cells, group=group, model=model, units=units, batch=b)).split(" ")[0]
            for b in BATCHES
        ]
        for model, units in sorted({(c["model"], c["units"]) for c in cells if c["group"] == group})
    ]
    return _table(["Model", "Units", *(f"Batch {batch}" for batch in BATCHES)], rows)


def _precisions(cells: list[Record]) -> str:
    cells = [cell for cell in cells if cell["group"] == "precisions"]
    groups = {f"{c['model']}, {c['units']} units, batch {c['batch']}": [c] for c in cells}
    rows = [
        [name, *(summary(figures(members, key)) for key in _PRECISIONS.values())]
        for name, members in (groups | {"**all**": cells}).items()
        if members
    ]
    return _table(["Cell", *_PRECISIONS], rows)


def _means(cells: list[Record]) -> Iterator[list[str]]:
    for group in ("headline", "int8", "other"):
        members = [cell for cell in cells if cell["group"] == group]
        if members:
            yield [f"**{group}**", str(len(members)), summary(figures(members))]
        for factor in _FACTORS:
            levels = sorted({cell[factor] for cell in members})
            for level in levels if len(levels) > 1 else []:
                values = figures(members, **{factor: level})
                yield [f"{group}, {factor} {level}", str(len(values)), summary(values)]


def _cells(cells: list[Record]) -> str:
    columns = ["Precision", "p50 ms", "Fastest fp32 peer", "Ratio", "To ORT int8", "Share of peak"]
    rows = [
        [
            *_factors(cell),
            cell["precision"],
            f"{cell['results'][0]['p50_ms']:.3f}",
            cell["fastest_fp32_peer"],
            *(summary(figures([cell], key)) for key in ("speedup", "speedup_over_int8")),
            summary(figures([cell], "share_of_peak"), "{:.0%}"),
        ]
        for cell in cells
    ]
    return _table([*_COLUMNS, *columns], rows)


def _factors(cell: Record) -> list[str]:
    return [str(cell[factor]) for factor in _FACTORS]


def _table(columns: list[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(row)} |" for row in (columns, *rows))
    return "\n".join([head, "|---" * len(columns) + "|", *body]) if body else "None."
