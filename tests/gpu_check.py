"""Checks and times the GPU engines on this machine's GPU, and writes a report.

The parts run in the order of their value. Each step has its own process and time limit, and the
report is written after each, so a hang or a crash loses only that step.
"""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import click

ROOT = Path(__file__).resolve().parents[1]
PARTS = ("verify", "conformance", "benchmark", "sanitizers")
VERDICT = "Verdict: "  # The summary repeats each line of a step's output that starts with this.

PYTHON = (sys.executable,)
PYTEST = (*PYTHON, "-m", "pytest", "--gpu", "-q", "--tb=short", "--continue-on-collection-errors")
PYTEST += ("-p", "no:cacheprovider", "-o", "faulthandler_timeout=60")
ENGINES_STEP = """
from rnnx.runtime.doctor import diagnose
from rnnx.runtime.engines import GPU_ENGINES
found = [engine for engine in diagnose().engines if engine[0] in GPU_ENGINES]
for name, works, why in found:
    print(f"{name} is checked: {why}" if works else f"{name} is NOT CHECKED: {why}")
raise SystemExit(0 if any(works for _, works, _ in found) else "no GPU engine works here")
"""
# Only our own kernels are instrumented. Some tests make driver calls that are meant to fail, and
# importing PyTorch may take longer than the tool waits by default.
SANITIZER = ("compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no")
SANITIZER += ("--launch-timeout=0",)
SANITIZER += tuple(
    f"--kernel-name=kne={name}"
    for name in ("embed", "head", "pack", "recur_rows", "recur_tiles", "step")
)
# With --quick, these tests run. The others also run without --gpu, on the emulator.
QUICK_TESTS = "test_on_device or test_layouts or test_hardware or any_ragged and attbilstm-ids"
MEMORY_TEST = "gives_the_memory_back"  # It cannot share the GPU with other tests.


@dataclass
class Step:
    part: str
    title: str
    seconds: float  # The time limit.
    command: tuple[str, ...]
    result: str = "not run"
    output: str = ""
    took: float = 0


def steps_of(quick, sizes, benchmark_options):
    """Yields every part's steps. Their commands run from the root of the checkout."""
    yield Step("verify", "Verify", 75, (*PYTHON, "-m", "rnnx", "verify"))
    tests = (*PYTEST, "-m", "not (slow)") if quick else PYTEST  # --gpu overrides "not slow".
    # Most of the tests' time goes on exports, which need no GPU. Half of the cores suffice.
    workers = min(8, len(os.sched_getaffinity(0)) // 2)
    shared = "--numprocesses", str(workers if workers > 1 else 0), "--dist", "worksteal"
    chosen = f"not {MEMORY_TEST}" + (f" and ({QUICK_TESTS})" if quick else "")
    yield Step("conformance", "Conformance", 150, (*tests, *shared, "-k", chosen))
    alone = "tests/runtime/engines/gpu", "-k", MEMORY_TEST
    yield Step("conformance", "Memory", 45, (*tests, *alone))
    for units, precision in itertools.product(sizes, ["fp32"] if quick else ["fp32", "fp16"]):
        command = *PYTHON, "tests/gpu_benchmark.py", str(units), precision, *benchmark_options
        yield Step("benchmark", f"Benchmark, {units} units, {precision}", 75, command)
    chosen = "on_a_stream" if quick else "keeps_arrays or on_a_stream or second_tile"
    for tool in ("memcheck", "racecheck"):
        command = *SANITIZER, f"--tool={tool}", *tests, "tests/runtime/engines/cuda", "-k", chosen
        yield Step("sanitizers", f"Sanitizer: {tool}", 90, command)


def run(step, seconds, environment):
    """Runs a step for at most `seconds`, and shows its output as it comes."""
    click.echo(f"\n== {step.title}")
    if not shutil.which(step.command[0]):
        step.result, step.output = "FAILED", f"{step.command[0]} is not on PATH"
        click.echo(step.output)
        return
    start, chunks = time.monotonic(), []
    process = subprocess.Popen(
        step.command,
        cwd=ROOT,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,
    )

    def copy_output():
        while chunk := os.read(process.stdout.fileno(), 1 << 16):
            chunks.append(chunk)
            click.echo(chunk, nl=False)

    reader = threading.Thread(target=copy_output, daemon=True)
    reader.start()
    step.result = "INTERRUPTED"
    try:
        step.result = "FAILED" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        step.result = "TIMED OUT"
    finally:
        # An interrupt makes Python say where it was, and pytest list the failures so far.
        for ending in (signal.SIGINT, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, ending)
                process.wait(3)
        reader.join(2)
        step.output = b"".join(chunks).decode(errors="replace")
        step.took = time.monotonic() - start


def summary(steps):
    rows = [f"| {step.title} | {step.result} | {step.took:.0f} |" for step in steps]
    notes = [
        f"- {step.title}: {line.removeprefix(VERDICT)}"
        for step in steps
        for line in step.output.splitlines()
        if line.startswith(VERDICT)
    ]
    notes += [f"- {line}" for line in steps[0].output.splitlines()[-8:]]  # The engines.
    return "\n".join(["| Step | Result | Seconds |", "|---|---|---|", *rows, "", *notes])


def write_report(out, steps):
    sections = [
        f"## {step.title}: {step.result}\n\n```\n{step.output.strip()}\n```"
        for step in steps
        if step.output
    ]
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text("\n\n".join(["# rnnx on a GPU", summary(steps), *sections]) + "\n")
    except OSError as error:
        raise click.ClickException(f"cannot write {out}: {error.strerror}") from error


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS)
@click.option("--out", type=Path, default=ROOT / "build/gpu-report.md", help="A file or a folder.")
@click.option("--minutes", default=7.0, help="The time limit of the whole check.")
@click.option("--timeout", type=float, help="Seconds for each step, in place of its own limit.")
@click.option("--quick", is_flag=True, help="Run a small sample of each part, as a rehearsal.")
@click.option(
    "--data",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True),
    help="Sentences to time, one a line.  [default: random rows of their lengths]",
)
@click.option("--batch", "batch_sizes", multiple=True, default=(1, 32, 256, 2048))
@click.option("--seconds", default=1.0, help="For timing each batch size.")
@click.option("--units", "sizes", multiple=True, default=(100, 256))
def main(parts, out, minutes, timeout, quick, data, batch_sizes, seconds, sizes):
    deadline = time.monotonic() + 60 * minutes
    out = out / "gpu-report.md" if out.is_dir() else out
    if quick:
        sizes, batch_sizes, seconds = [8], [32], 0
    options = [f"--seconds={seconds}", *(f"--batch={size}" for size in batch_sizes)]
    options += [f"--data={data}"] if data else []
    engines = Step("", "Engines", 45, (*PYTHON, "-c", ENGINES_STEP))
    steps = [engines, *(step for step in steps_of(quick, sizes, options) if step.part in parts)]
    write_report(out, steps)
    with tempfile.TemporaryDirectory(prefix="rnnx-test-store-") as store:
        # The steps share the bundles that they export.
        environment = {"RNNX_TEST_STORE": store, **os.environ, "PYTHONUNBUFFERED": "1"}
        for step in steps:
            if (left := deadline - time.monotonic()) <= 0:
                break
            if step.part == "sanitizers" and "cuda is checked" not in engines.output:
                step.result = "skipped"  # They are for the kernels of `cuda`.
                continue
            try:
                run(step, min(timeout or step.seconds, left), environment)
            finally:
                write_report(out, steps)
            if engines.result != "passed":
                break
    write_report(out, steps)
    click.echo(f"\n{summary(steps)}\n\nwrote {out}")
    if engines.result != "passed":
        raise click.ClickException("no GPU engine could be used, so nothing was checked")
    if unfinished := [step for step in steps if step.result not in ("passed", "skipped")]:
        again = " ".join(f"--part {part}" for part in dict.fromkeys(s.part for s in unfinished))
        titles = "; ".join(step.title for step in unfinished)
        raise click.ClickException(f"did not pass: {titles}\nTo run those again, give {again}")


if __name__ == "__main__":
    main()
