import json
import platform
import re
import subprocess
from collections import Counter

import numpy as np
import pytest
from click.testing import CliRunner

from rnnx.benchmarks.__main__ import main
from rnnx.benchmarks.grid import run, scale
from rnnx.benchmarks.grid.bundles import VOCABULARY, Bundles
from rnnx.benchmarks.grid.corpora import read_corpora
from rnnx.benchmarks.grid.measure import measure_cell
from rnnx.benchmarks.grid.peak import Peak
from rnnx.benchmarks.grid.plan import SCALE, Cell, plan
from rnnx.benchmarks.grid.targets import targets
from rnnx.runtime.errors import Error, Unavailable

from support.shared_data import shared

CELL = "headline,rnn,100x1,ewt,b256"


@pytest.fixture
def suite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments, code=0):
        arguments = ["--out", "out", "--seconds", "0", *arguments]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    return invoke


@pytest.fixture
def tiny(monkeypatch, bundle, brief_tuning):
    """Replaces the corpora and the models with small ones."""
    rows = [np.arange(length, dtype=np.int32) for length in (3, 1, 4)]
    monkeypatch.setattr(run, "read_corpora", lambda _: {"semeval": rows, "ewt": rows})
    monkeypatch.setattr(run, "check_cores", lambda _: None)
    monkeypatch.setattr(Bundles, "built_in", lambda _: bundle("rnn-forward-ids"))
    monkeypatch.setattr(
        Bundles, "seeded", lambda _, config, *__: bundle("rnn-forward-ids", config.precision)
    )
    for name, value in {"LONG_ROW": 300, "WORDS": 50, "_ENGINES": ["cpu"]}.items():
        monkeypatch.setattr(scale, name, value)


def test_the_default_plan_starts_with_the_whole_headline_and_covers_every_model():
    steps, full = plan(), plan(full=True)
    assert steps[:36] == plan(True, ["headline"])
    assert set(SCALE) < set(steps) < set(full)
    assert len(set(map(str, steps))) == len(steps)
    assert len(plan(True, ["headline", "other"])) == 30 * 3 * 3 * 2
    others = [step for step in steps if isinstance(step, Cell) and step.group == "other"]
    assert len({(cell.config, cell.threads) for cell in others}) == 60
    assert set(Counter((cell.batch, cell.threads) for cell in others).values()) == {10}
    assert len({(cell.batch, cell.lengths, cell.threads) for cell in others}) == 18


def test_the_corpora_have_their_real_lengths():
    shared("semeval2010-task8")
    corpora = read_corpora(shared("ud-english-ewt").parent)
    assert (len(corpora["semeval"]), len(corpora["ewt"])) == (2717, 2077)
    assert sum(map(len, corpora["ewt"])) == 25094
    assert set(map(len, corpora["equal"])) == {24}
    assert all(np.concatenate(rows).max() < VOCABULARY for rows in corpora.values())


@pytest.mark.usefixtures("tiny")
def test_a_run_writes_results_tables_and_plots(suite, tmp_path):
    chosen = [CELL, "precisions,rnn,100x1,b32", "threads,rnn,b1", "scale"]
    tables = suite(*(f"--only={words}" for words in chosen)).stdout
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert [cell["group"] for cell in results["cells"]] == ["headline", "precisions", "threads"]
    assert (tuple(results["scale"]), results["failed"]) == (SCALE, {})
    assert len(results["cells"][0]["results"]) == 4
    assert tables.strip() == (tmp_path / "out/tables.md").read_text().strip()
    assert "8 of 8 planned" in tables
    assert re.search(r"rnn, 100 units, batch 32( \| [\d.]+x){4}", tables)
    assert (tmp_path / "out/headline.svg").stat().st_size < 60_000


@pytest.mark.usefixtures("tiny")
def test_a_failure_or_an_interruption_keeps_the_other_cells(suite, monkeypatch):
    outcomes = [Error("it broke"), None, KeyboardInterrupt()]

    def measure(*arguments):
        if error := outcomes.pop(0):
            raise error
        return measure_cell(*arguments)

    monkeypatch.setattr(run, "measure_cell", measure)
    assert "--redraw" in suite("--only", "threads", code=1).stderr
    tables = suite("--redraw").stdout
    assert all(words in tables for words in ("1 of 9 planned", "FAILED", "it broke"))


@pytest.mark.usefixtures("tiny")
def test_a_cell_past_the_time_limit_is_listed_as_not_measured(suite):
    assert "since the run would pass 0 minutes" in suite("--only", CELL, "--minutes", "0").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--data absent", "is missing; give --data"),
        ("--only b7", "see --list"),
        ("--redraw", "run the suite again"),
        (f"--out {__file__}/out", "cannot write"),
    ],
)
def test_a_failure_is_one_message_and_leaves_no_file(suite, tmp_path, arguments, cause):
    assert cause in suite(*arguments.split(" ", 1), code=1).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86-64 instructions")
@pytest.mark.parametrize(
    ("isa", "register", "chains"), [("avx2", "ymm", 12), ("avx512", "zmm", 24)]
)
def test_the_peak_is_a_loop_of_independent_fmas_in_registers(tmp_path, isa, register, chains):
    Peak(isa, tmp_path)
    (library,) = tmp_path.iterdir()
    code = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", library], text=True)
    loop = code[code.index("vfmadd") : code.index("\n", code.rindex("vfmadd"))]
    sums = re.findall(rf"vfmadd.*,(%{register}\d+)$", loop, re.MULTILINE)
    assert len(sums) == len(set(sums)) == chains
    assert "(" not in loop


def test_with_no_compiler_the_peak_is_not_measured(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Unavailable, match="install a C compiler"):
        Peak("avx2", tmp_path)


@pytest.mark.parametrize(("target", "int8"), [("avx2", "not measured"), ("avx512-vnni", "met")])
def test_targets_are_judged_on_geometric_means_and_int8_only_with_vnni(target, int8):
    ratios = [("headline", 1), ("headline", 9), ("other", 0.9), ("other", 3), ("int8", 7)]
    found = [{"group": group, "speedup": ratio, "target": target} for group, ratio in ratios]
    found.append(
        {"group": "precisions", "target": target, "fp16_over_fp32": 1.6, "int8_speedup": 6.5}
    )
    machine = {"target": target, "features": []}
    rows = list(targets({"cells": found, "machine": machine, "scale": {}}))
    assert [row[-1] for row in rows[:4]] == ["missed", "met", "missed", "not measured"]
    assert (rows[0][2], rows[4][2]) == ("3.00x (1.00x to 9.00x)", "7.00x")
    assert rows[4][-1].startswith(int8)
    assert [row[2] for row in rows[6:8]] == ["1.60x", "6.50x"]
    assert all(row[-1].startswith(int8) for row in rows[6:8])
