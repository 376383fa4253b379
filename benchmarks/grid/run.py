"""Runs a plan into results.json, and draws the tables and plots from that file."""

import datetime
import importlib.metadata
import json
import logging
import platform
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from rnnx.benchmarks.grid.bundles import Bundles
from rnnx.benchmarks.grid.charts import draw_charts
from rnnx.benchmarks.grid.corpora import read_corpora
from rnnx.benchmarks.grid.measure import check_cores, measure_cell
from rnnx.benchmarks.grid.peak import Peak
from rnnx.benchmarks.grid.plan import Cell
from rnnx.benchmarks.grid.scale import MEASURES
from rnnx.benchmarks.grid.tables import format_tables
from rnnx.benchmarks.output import check_writable, write
from rnnx.benchmarks.peers.openvino import import_openvino
from rnnx.benchmarks.plot import check_plot
from rnnx.benchmarks.workload import Workload
from rnnx.runtime.doctor import processor
from rnnx.runtime.engines import probe
from rnnx.runtime.engines.base import Options
from rnnx.runtime.engines.ort import import_onnxruntime
from rnnx.runtime.errors import Error, InputError, Unavailable, first_line

RESULTS, TABLES = "results.json", "tables.md"

_TIMED_IN_FULL = ("headline", "precisions", "threads")

_log = logging.getLogger("rnnx.benchmarks")


def run_plan(
    steps: list[Cell | str], data: Path, out: Path, seconds: float, minutes: float
) -> dict[str, Any]:
    """Runs the steps and saves the results after each one. A failure does not end the run."""
    check_writable(out / RESULTS)
    check_plot(out / "headline.svg")
    import_openvino()  # Without every peer, "the fastest" would mean less than it says.
    corpora, start = read_corpora(data), time.perf_counter()
    results: dict[str, Any] = {"machine": _machine(), "planned": list(map(str, steps))}
    results |= {"cells": [], "scale": {}, "skipped": {}, "failed": {}}
    with tempfile.TemporaryDirectory() as folder:
        bundles, peak = Bundles(Path(folder)), None
        try:
            peak = Peak(results["machine"]["target"], Path(folder))
        except Unavailable as error:
            results["skipped"]["peak FMA rate"] = str(error)
        for number, step in enumerate(steps, 1):
            began, outcome = time.perf_counter(), "done"
            try:
                needed = step.expected_seconds if isinstance(step, Cell) else 0
                if began - start + needed > 60 * minutes:
                    raise Unavailable(f"the run would pass {minutes:g} minutes (--minutes)")
                if isinstance(step, str):
                    sentences = Workload("semeval", corpora["semeval"])
                    results["scale"][step] = MEASURES[step](bundles, sentences, seconds / 2)
                else:
                    check_cores(step)
                    share = seconds if step.group in _TIMED_IN_FULL else seconds / 3
                    cell = measure_cell(step, bundles, corpora[step.lengths], share, peak)
                    results["cells"].append(cell)
                    outcome = f"{cell['speedup']:.2f}x"
            except Error as error:
                kind = "skipped" if isinstance(error, Unavailable) else "failed"
                results[kind][str(step)], outcome = str(error), f"{kind}: {error}"
            results["seconds"] = (now := time.perf_counter()) - start
            write(out / RESULTS, json.dumps(results, indent=1).encode())
            _log.info("%d/%d %s (%.0f s): %s", number, len(steps), step, now - began, outcome)
    return results


def redraw(out: Path) -> str:
    """Writes the tables and plots again from the saved results, and returns the tables."""
    path = out / RESULTS
    try:
        results = json.loads(path.read_bytes())
        tables = format_tables(results)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot use {path} ({first_line(error)}); run the suite again") from error
    write(out / TABLES, tables.encode())
    draw_charts(results, out)
    return tables


def _machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    model = re.search(r"cpu family\s*: (\d+)\nmodel\s*: (\d+)", text)
    packages = ("rnnx", "openvino", "torch", "numpy")
    return {
        "date": datetime.date.today().isoformat(),
        "processor": processor(),
        "family_and_model": model and f"family {model[1]}, model {model[2]}",
        "features": sorted(
            set(re.findall(r"\b(?:avx2|avx512f|avx\w*vnni|amx_int8|asimddp)\b", text))
        ),
        "cores": Options.checked().threads,
        "system": f"{platform.system()} {platform.machine()}",
        "target": probe("cpu", Options(1)),
        "versions": {name: importlib.metadata.version(name) for name in packages}
        | {"onnxruntime": import_onnxruntime().__version__, "python": platform.python_version()},
    }
