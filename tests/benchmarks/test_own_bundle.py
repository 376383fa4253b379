"""What `rnnx bench` tells a user of their own bundle."""

import functools

import numpy as np
import pytest

import rnnx
from rnnx.benchmarks import benchmark, layer_shares
from rnnx.benchmarks.precisions import precision_errors
from rnnx.benchmarks.text_report import format_report
from rnnx.benchmarks.workload import random_rows
from rnnx.runtime.bundle.reader import read_bundle

from support.call_forms import EXAMPLES, OneRow, Speaker, bundle_of


@pytest.fixture
def own(exported):
    return functools.partial(bundle_of, exported)


@pytest.mark.slow
@pytest.mark.usefixtures("brief_tuning")
@pytest.mark.parametrize("kind", EXAMPLES)
def test_it_gives_the_time_the_share_and_the_errors(kind, own):
    report = benchmark(own(kind), batch_sizes=[128], seconds=0)
    ours, plain, *_ = report["results"]
    assert (ours["name"], plain["name"]) == ("ort", report["plain_onnx_runtime"])
    assert ("1 a call" in plain["setting"]) == (kind is OneRow)
    shares = {share["graph"]: share["recurrent"] for share in report["layer_shares"]}
    assert list(shares) == ["model.onnx", "kernels.onnx"]
    assert all(0 < share < 1 for share in shares.values())
    first = {}
    for result in report["precisions"]["results"]:
        first.setdefault(result["precision"], result["error_on_references"])
    assert first["fp32"] < 1e-5 < first["fp16"] < first["int8"]
    text = format_report(report)
    assert all(words in text for words in ("plain ONNX Runtime", "layers take", "on references"))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("fused", [False, True])
def test_a_precisions_error_is_that_of_a_real_export(precision, fused, own, bundle):
    exact, coarse = (
        bundle("rnn-forward-ids", each) if fused else own(Speaker, each)
        for each in ("fp32", precision)
    )
    rows = random_rows(read_bundle(exact).manifest).batch(0, 9)
    wanted, got = (np.concatenate(*rnnx.load(p).run(rows).values()) for p in (exact, coarse))
    results = precision_errors(read_bundle(exact), rows)["results"]
    (result,) = [each for each in results if each["precision"] == precision]
    assert result["error_on_rows"] == pytest.approx(np.abs(got - wanted).max(), rel=0.02)
    assert result["within_tolerance"]


@pytest.mark.slow
def test_weights_that_are_rounded_already_give_no_other_precision(own):
    opened = read_bundle(own(Speaker, "fp16"))
    measured = precision_errors(opened, random_rows(opened.manifest).batch(0, 2))
    assert [result["precision"] for result in measured["results"]] == ["fp16"]
    assert "rounded already" in measured["absent"]["int8"]


def test_a_loops_body_is_not_counted_twice():
    spans = [(0, 10), (12, 20), (13, 5), (20, 12), (40, 1)]
    assert layer_shares._covered({"ts": start, "dur": time} for start, time in spans) == 31


def test_the_rows_have_the_lengths_that_were_asked_for(bundle):
    manifest = read_bundle(bundle("rnn-forward-ids")).manifest
    assert set(map(len, random_rows(manifest, (3, 5)).rows)) == {3, 4, 5}
    for lengths in [(5, 3), (0, 4), (4, 301)]:
        with pytest.raises(rnnx.InputError, match="takes rows of 1 to 300 steps"):
            random_rows(manifest, lengths)
