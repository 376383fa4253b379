"""The runner of the GPU check. .ci/gpu-rehearsal runs the whole of it, on the emulator."""

import re
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import gpu_benchmark
import gpu_check


def check(*options):
    return CliRunner().invoke(gpu_check.main, list(map(str, options)), catch_exceptions=False)


def test_with_no_gpu_it_fails_and_the_report_says_why(tmp_path):
    result = check("--out", tmp_path)
    assert (result.exit_code, "nothing was checked" in result.stderr) == (1, True)
    report = (tmp_path / "gpu-report.md").read_text()
    assert "cuda is NOT CHECKED: no NVIDIA driver" in report
    assert "| Conformance | not run |" in report


@pytest.fixture
def scripted(monkeypatch):
    """Replaces the steps with Python programs, each given as its part and its source."""

    def install(*programs):
        steps = [
            gpu_check.Step(part, f"Step {index}", 30, (sys.executable, "-c", source))
            for index, (part, source) in enumerate(programs)
        ]
        monkeypatch.setattr(gpu_check, "ENGINES_STEP", "print('cuda is checked')")
        monkeypatch.setattr(gpu_check, "steps_of", lambda *_: steps)
        return steps

    return install


def test_a_hang_or_a_crash_loses_only_its_step(scripted, tmp_path):
    out = tmp_path / "report.md"
    hang = "import subprocess; print(subprocess.Popen(['sleep', '99']).pid); import time; "
    steps = scripted(
        ("verify", hang + "time.sleep(99)"),
        ("conformance", "import os; os.kill(os.getpid(), 9)"),
        ("benchmark", f"print('Verdict:', 'TIMED OUT' in open({str(out)!r}).read())"),
    )
    steps[0].seconds = 2
    result = check("--out", out)
    assert [step.result for step in steps] == ["TIMED OUT", "FAILED", "passed"]
    assert (result.exit_code, "give --part verify --part conformance\n" in result.stderr) == (
        1,
        True,
    )
    assert "- Step 2: True" in out.read_text()  # The report was there while the check ran.
    child = Path("/proc", steps[0].output.split()[0], "stat")
    assert not child.exists() or child.read_text().split()[2] == "Z"


def test_only_the_chosen_parts_run_and_only_within_the_time(scripted, tmp_path):
    steps = scripted(("verify", "1 / 0"), ("benchmark", "pass"))
    assert check("--out", tmp_path, "--part", "benchmark").exit_code == 0
    assert [step.result for step in steps] == ["not run", "passed"]
    steps = scripted(("verify", "import time; time.sleep(99)"), ("benchmark", "pass"))
    assert check("--out", tmp_path, "--minutes", 0.03).exit_code == 1
    assert [step.result for step in steps] == ["TIMED OUT", "not run"]


@pytest.mark.slow
@pytest.mark.usefixtures("brief_tuning")
def test_the_benchmark_reaches_a_verdict_with_no_data_and_fails_on_a_broken_engine(machine):
    options = ["4", "fp32", "--batch=256", "--seconds=0"]
    result = CliRunner().invoke(gpu_benchmark.main, options, catch_exceptions=False)
    assert re.search(r"Verdict: trt at batch 256: .*x TensorRT.* plain; 1.5x is m", result.stdout)
    machine.failing = {"create_execution_context"}
    result = CliRunner().invoke(gpu_benchmark.main, options, catch_exceptions=False)
    assert (result.exit_code, "cannot create a context" in result.stdout) == (1, True)
    assert "rnnx ort-cuda" in result.stdout
