"""`rnnx export` and `rnnx bench` on a user's own file."""

import json
import re
import runpy

import pytest
import torch

import rnnx

from support.comparing import assert_padded_matches
from support.shared_data import ROOT
from support.user_models import KINDS

FILE = ROOT / "examples/my_model.py"
OWN = ("--model", f"{FILE}:make", "--example", f"{FILE}:example")


@pytest.mark.slow
def test_the_documented_example_exports_with_its_checkpoint_tokenizer_and_labels(run, tmp_path):
    source = runpy.run_path(FILE)
    module = source["make"]()
    state = {f"module.{key}": value for key, value in module.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": state}, "best.pt")
    (tmp_path / "labels.csv").write_text("id,label\n1,good\n0,bad\n")
    text = (
        "--tokenizer",
        ROOT / "tests/frozen/format-1.rnnx/tokenizer.json",
        "--labels",
        "labels.csv",
    )
    result = run("export", *OWN, *text, "--checkpoint", "best.pt", "--max-length", 99)
    assert "passed" in result.stdout
    assert "tracing the graph" in result.stderr
    model = rnnx.load(path := tmp_path / "my_model.rnnx")
    assert model.engine == "cpu"
    assert_padded_matches(model, path, module, source["example"](4, 30))
    assert "best.pt" in run("inspect", path).stdout
    scores = module(torch.tensor([[2, 1, 3]]), torch.tensor([3]))["scores"]
    assert ["bad", "good"][scores.argmax()] in run("predict", path, "-", stdin="b a c").stdout


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("LanguageModel", "it has a second input, hidden, and they take only one sequence"),
        ("MaxPooledFirst", r"operator Conv \(node \S+\) is not supported"),
    ],
)
def test_inspect_names_what_keeps_a_model_from_the_fused_engines(name, reason, run, users_bundle):
    report = run("inspect", users_bundle(name)).stdout
    assert re.search(reason, report)
    assert re.search(r"our kernel +the layer `gru`", report)
    assert "changes the result, but `run` on ort batches any lengths" in report


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--model", FILE], "name the function"),
        (["--model", f"{FILE}:build"], "it has Sentiment, make, example"),
        (["--model", "absent.py:make"], "there is no file absent.py"),
        (["--model", "broken.py:make"], "broken.py:2 (`import absent`)"),
        (["--model", f"{FILE}:example"], "missing 2 required"),
        (OWN[:2], "--example FILE.py:FUNCTION"),
        ([*OWN, "--checkpoint", "other.pt"], "other.pt does not fit the module"),
        ([*OWN, "--axes", "batch,time"], "INPUT=AXES"),
        ([*OWN, "--state", "h"], "INPUT=OUTPUT"),
        ([*OWN, "--method", "decode"], "no method decode"),
        ([*OWN, "--labels", "absent.txt"], "cannot read absent.txt"),
        ([*OWN, "--tokenizer", "other.pt"], "other.pt is not UTF-8"),
        (["--model", "absent.onnx"], "cannot read absent.onnx"),
    ],
)
def test_a_mistake_in_the_command_is_named(arguments, cause, run, tmp_path):
    (tmp_path / "broken.py").write_text("import torch\nimport absent\n")
    torch.save({"head.weight": torch.ones(1)}, "other.pt")
    assert cause in run("export", *arguments, code=1).stderr
    assert not list(tmp_path.glob("*.rnnx"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["CountsItsIds", "LanguageModel", "TwoSentences", "Subsampled"])
@pytest.mark.usefixtures("brief_tuning")
def test_bench_times_a_users_bundle_beside_onnx_runtime(name, run, users_bundle):
    options = "--engine", "all", "--seconds", 0, "--batch", 8, "--json"
    report = run("bench", users_bundle(name), *options).stdout
    timed = {result["name"].split()[0] for result in json.loads(report)["results"]}
    assert timed >= {"ort", "ONNX", *["cpu", "PyTorch"] * KINDS[name].fused}
