"""`rnnx verify` as the source of a bug report."""

import re

import pytest

from rnnx.runtime.engines import ort
from rnnx.runtime.errors import EngineError


def fail(*_):
    raise EngineError("a planted fault")


@pytest.mark.parametrize("method", ["__init__", "run"])
def test_a_broken_engine_fails_the_check_and_the_report_keeps_the_rest(
    method, run, bundle, monkeypatch
):
    path = bundle("attbilstm-ids")
    monkeypatch.setattr(ort.OrtEngine, method, fail)
    result = run("verify", path, code=1)
    assert "failed on ort\n" in result.stderr
    lines = ["ort +FAILED .*a planted fault", "cpu +passed", "cuda +not checked +no NVIDIA driver"]
    for line in [*lines, "processor +.", r"rnnx +\d", r"numpy +\d"]:
        assert re.search(f"^{line}", result.stdout, re.MULTILINE), line
