import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import rnnx
from rnnx.benchmarks.text_report import format_report
from rnnx.cli import main

from support import zoo
from support.bundle_edits import resealed, wrong_weights
from support.tiers import slow_except

CAUSE = "The <e1>fire</e1> was caused by a faulty <e2>cable</e2>."


@pytest.mark.parametrize("name", slow_except(["attbilstm", "bigru", "rnn"], "rnn"))
def test_export_needs_only_the_models_name(run, name):
    report = run("export", "--model", name).stdout
    assert "longest row [2 x 4096]" in report
    assert ("NOT TRAINED" in report) == (name == "rnn")
    assert ("NOT TRAINED" in run("inspect", f"{name}.rnnx").stdout) == (name == "rnn")
    assert run("verify", f"{name}.rnnx").stdout.split()[2:6] == ["cpu", "error", "ort", "error"]


def test_exporting_a_checkpoint_mentions_pad_to_and_records_it(run):
    torch.save(zoo.module("rnn-forward-ids").state_dict(), "c.pt")
    export = ("export", "--model", "rnn", "--checkpoint", "c.pt", "--out", "a/b")
    assert "--pad-to N" in run(*export, "--max-length", 9).stderr
    assert "--pad-to N" not in run(*export, "--pad-to", 12).stderr
    assert "padded to 12 steps" in run("inspect", "a/b").stdout


def test_verify_fails_on_an_engine_that_is_wrong(run, bundle):
    path = resealed(bundle("attbilstm-ids"), Path("m"), weights=wrong_weights)
    assert "FAILED on cpu" in run("verify", path, code=1).stdout
    assert "passed" in run("verify", path, "--engine", "ort").stdout


def test_predict_labels_a_file_in_order(run, bundle):
    path, texts = bundle("default-attbilstm"), [CAUSE, "so it goes"] * 200
    Path("t.txt").write_text("\n".join(texts))
    rows = [
        json.loads(line) for line in run("predict", path, "t.txt", "--json").stdout.splitlines()
    ]
    assert [(row["line"], row["text"]) for row in rows] == list(enumerate(texts, 1))
    assert {row["label"] for row in rows[::2]} == {"Cause-Effect(e2,e1)"}
    assert rows[1]["probabilities"] == rnnx.load(path).predict(texts[1:2])[0]["probabilities"]


def test_predict_names_a_bad_line_and_labels_the_rest(run, bundle):
    lines = f"{CAUSE}\n\n{'a ' * 5000}\nclear \x1b[2J the screen\n"
    result = run("predict", bundle("default-attbilstm"), stdin=lines, code=1)
    assert "line 3: its length, 5000, is past" in result.stderr
    _, first, second = result.stdout.splitlines()
    assert first.split()[:2] == ["1", "Cause-Effect(e2,e1)"]
    assert second.endswith(r"clear \x1b[2J the screen")


def test_predict_labels_the_lines_around_one_that_is_not_utf_8(run, bundle):
    lines = b"one\ncaf\xe9\nthree\n"
    result = run("predict", bundle("default-attbilstm"), "--json", stdin=lines, code=1)
    assert "line 2: it holds NUL, or bytes that are not UTF-8" in result.stderr
    assert [json.loads(row)["line"] for row in result.stdout.splitlines()] == [1, 3]


def test_predict_escapes_what_the_outputs_encoding_lacks(bundle, tmp_path):
    (tmp_path / "t").write_bytes("é 猫".encode())
    arguments = ["predict", str(bundle("default-attbilstm")), str(tmp_path / "t")]
    assert CliRunner("latin-1").invoke(main, arguments).stdout.endswith("é \\u732b\n")


def test_a_full_disk_is_one_message(bundle):
    command = [sys.executable, "-m", "rnnx", "predict", bundle("default-attbilstm"), "--engine=cpu"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, input=CAUSE, stdout=full, stderr=subprocess.PIPE, text=True)
    (message,) = done.stderr.splitlines()
    assert "cannot write the output: No space left" in message
    assert done.returncode == 1


def test_build_writes_to_the_cache_by_default(run, bundle):
    pytest.importorskip("tensorrt_rtx")
    plan = Path(run("build", bundle("bigru")).stdout.split()[1])
    assert plan.parent.name == "rnnx"
    assert plan.read_bytes().startswith(b"vtrt")


@pytest.mark.parametrize("fixed_lengths", [(16,)])
def test_build_describes_each_plan_and_the_folder_serves_every_command(run, bundle, machine):
    path = bundle("bigru")
    lines = run("build", path, "--out-dir", "plans").stdout.splitlines()
    size = Path("plans/steps-16.plan").stat().st_size
    assert lines[1:3] == [
        "  shapes: up to 16x300 rows by steps",
        "  kernel launches a step: 2; a CUDA graph cannot capture it",
    ]
    assert lines[3].endswith(f"plans/steps-16.plan ({size:,} bytes)")
    assert lines[4:6] == [
        "  shapes: up to 16 rows of exactly 16 steps",
        "  kernel launches a step: 2; a CUDA graph can capture it",
    ]
    machine.failing = {"Builder"}
    assert "trt error" in run("verify", path, "--plan", "plans").stdout


def test_build_takes_profiles_and_the_plan_serves_every_command(run, bundle, machine):
    path = bundle("default-attbilstm")
    said = run("build", path, "--out", "m.plan", "--profile", "4x16", "--profile", "128X64").stderr
    assert "for 4x16, 128x64, 8x4096" in said
    machine.failing = {"Builder"}
    assert "trt error" in run("verify", path, "--plan", "m.plan").stdout
    result = run("predict", path, "--engine", "trt", "--plan", "m.plan", "--device", 1, stdin=CAUSE)
    assert "Cause-Effect(e2,e1)" in result.stdout
    assert (machine.runs[-1].device, machine.runs[-1].profile[1]) == (1, (4, 16))
    assert "ROWSxSTEPS" in run("build", path, "--profile", "256", code=2).stderr


def test_export_in_fp16_says_what_each_check_shows(run):
    report = run("export", "--model", "rnn", "--precision", "fp16", "--max-length", 40).stdout
    assert report.split()[2:14:2] == ["fp32", "graph", "lowered", "rounded", "kernels", "cpu"]
    assert "which runs an fp16 recurrence in fp32" in report
    assert "rnn, fp16" in run("inspect", "rnn.rnnx").stdout


@pytest.mark.usefixtures("brief_tuning")
def test_bench_on_a_gpu_keeps_host_and_device_times_apart(run, bundle, machine):
    bench = ("bench", bundle("attbilstm-ids"), "--batch", 128, "--seconds", 0)
    report = json.loads(run(*bench, "--device", 1, "--engine", "all", "--json").stdout)
    trt, ort_cuda, plain = report["results"]
    assert (trt["name"], ort_cuda["name"], list(trt["speedup"])) == (
        "trt",
        "ort-cuda",
        [plain["name"]],
    )
    # The double calls any run a millisecond, and this bundle takes 16 rows a run.
    assert [result["device_p50_ms"] for result in report["results"]] == [8, 8, 1]
    assert "Second test double" in report["gpu"]
    assert {report["fastest_engines"][0][key] for key in ("name", "next")} == {"trt", "ort-cuda"}
    assert not machine.held()
    table = run(*bench, "--engine", "trt").stdout
    assert all(words in table for words in ("device-only", "host to host", "cuDNN is left out"))


@pytest.mark.slow
@pytest.mark.usefixtures("brief_tuning")
def test_bench_reports_latency_throughput_and_ratios(run, bundle):
    Path("t.txt").write_text(CAUSE)
    bench = (
        "bench",
        bundle("default-attbilstm"),
        "--batch",
        128,
        "--seconds",
        0,
        "--data",
        "t.txt",
    )
    report = json.loads(run(*bench, "--engine", "all", "--json").stdout)
    cpu, ort, *peers = report["results"]
    assert (cpu["name"], ort["name"], report["mean_length"]) == ("cpu", "ort", 13)
    assert [each["name"] for each in report["end_to_end"]] == ["cpu", "ort"]
    assert [peer["name"].split()[0] for peer in peers] == ["ONNX", "PyTorch", "OpenVINO"]
    assert list(cpu["speedup"]) == [peer["name"] for peer in peers]
    assert all(peer["speedup"][peer["name"]] == 1 for peer in peers)
    assert 0 < cpu["p50_ms"] <= cpu["p95_ms"] <= cpu["p99_ms"]
    fastest = cpu["speedup"][cpu["fastest_fp32_peer"]]
    assert cpu["speedup_over_fastest"] == fastest == min(cpu["speedup"].values())
    faster = max(cpu, ort, key=lambda result: result["rows_per_second"])["name"]
    last_line = format_report(report).splitlines()[-1]
    assert last_line.startswith(f"batch 128: the fastest engine is {faster}, at ")
    table = run(*bench, "--plot", "plots/b.svg").stdout
    assert "the fastest engine" not in table
    assert "x the fastest fp32 peer" in table
    assert "tokenizing included: rnnx cpu labels" in table
    assert all(words in Path("plots/b.svg").read_text() for words in ("rnnx cpu", "batch 128"))
    assert all(word in table for word in ("p50", "p95", "p99", "rows/s", "vs ONNX", "vs PyTorch"))


@pytest.mark.usefixtures("brief_tuning")
def test_bench_without_its_extra_leaves_openvino_out_and_refuses_a_plot(run, bundle, monkeypatch):
    for name in ("openvino", "matplotlib.figure"):
        monkeypatch.setitem(sys.modules, name, None)
    bench = ("bench", bundle("rnn-forward-ids"), "--batch", 256, "--seconds", 0)
    assert "OpenVINO is left out" in run(*bench).stdout
    refused = run(*bench, "--plot", "b.png", code=1)
    assert ("pip install matplotlib" in refused.stderr, refused.stdout) == (True, "")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("export --model lstm", "choose one of attbilstm, bigru, rnn"),
        ("export --model rnn --checkpoint absent.pt", "absent.pt: No such file"),
        ("export --model rnn --in-to-out", "an option of bigru"),
        ("verify absent", "no such folder"),
        ("inspect .", "manifest.json is missing"),
        ("predict {text} absent.txt", "cannot read absent.txt"),
        ("predict {features} {text}/manifest.json --format lines", "no tokenizer"),
        ("bench --engine trt", "engines that work here: cpu, ort"),
        ("build {text} --profile 300x8", "outside the bundle's limits"),
        ("build {text} --device 0", "cannot compile for a GPU"),
        ("bench {text} --batch 0", "batch size must be"),
        ("bench {text} --plot b.pdf", "ends in .svg or .png"),
        ("bench {text} --plot {text}/manifest.json/b.svg", "cannot write"),
        ("build {text} --out .", "not a regular file"),
    ],
)
def test_a_failure_is_one_message_and_a_nonzero_exit(run, bundle, arguments, cause):
    paths = {"text": bundle("default-attbilstm"), "features": bundle("bigru")}
    result = run(*arguments.format(**paths).split(), code=1)
    assert cause in result.stderr
    assert not result.stdout
    assert not list(Path().iterdir())
