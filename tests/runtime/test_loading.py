import pytest

import rnnx

from support.bundle_edits import resealed, unknown_operator, wrong_weights


def test_with_no_gpu_auto_takes_the_fused_engine_and_warns_of_nothing(bundle, caplog):
    model = rnnx.load(bundle("attbilstm-ids"))
    assert (model.engine, list(model.passed_over)) == ("cpu", ["trt", "cuda", "ort-cuda"])
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_with_a_gpu_auto_takes_tensorrt_or_says_why_not(bundle, machine, caplog):
    assert rnnx.load(bundle("attbilstm-ids")).engine == "trt"
    machine.failing = {"create_execution_context"}
    model = rnnx.load(bundle("attbilstm-ids"))
    assert model.engine == "ort-cuda"
    assert "cannot create a context" in model.passed_over["trt"]
    assert "cannot create a context" in caplog.text


def test_an_engine_that_gives_wrong_answers_is_refused_and_passed_over(bundle, tmp_path, caplog):
    path = resealed(bundle("attbilstm-ids"), tmp_path / "m", weights=wrong_weights)
    with pytest.raises(rnnx.EngineError, match=r"reference check: scores is off by 1\.0e-02"):
        rnnx.load(path, "cpu")
    model = rnnx.load(path)
    assert model.engine == "ort"
    assert model.passed_over["cpu"] in caplog.text


def test_when_no_engine_works_each_says_why(bundle, tmp_path):
    edits = {"weights": wrong_weights, "model": unknown_operator, "kernels": unknown_operator}
    with pytest.raises(rnnx.EngineError, match=r"(?s)cpu: .*reference check.*ort: .*NoSuchOp"):
        rnnx.load(resealed(bundle("attbilstm-ids"), tmp_path / "m", **edits))


@pytest.mark.parametrize("engine", ["trt", "cuda", "ort-cuda"])
def test_a_gpu_engine_is_never_swapped_for_a_cpu_one(bundle, engine):
    message = f"(?s)engine {engine} is unavailable.*engines that work here: cpu, ort"
    with pytest.raises(rnnx.EngineError, match=message):
        rnnx.load(bundle("attbilstm-ids"), engine)


@pytest.mark.parametrize("option", [{"device": 0}, {"plan": "p"}, {"profiles": [(4, 4)]}])
def test_an_option_of_a_gpu_engine_rules_out_the_cpu(bundle, option):
    (name,) = option
    with pytest.raises(rnnx.EngineError, match=f"no engine can use this {name}"):
        rnnx.load(bundle("attbilstm-ids"), **option)
    with pytest.raises(rnnx.InputError, match=f"engine cpu takes no {name}; .* choose trt"):
        rnnx.load(bundle("attbilstm-ids"), "cpu", **option)


@pytest.mark.parametrize(
    "option",
    [
        {"engine": "gpu"},
        *({"threads": n} for n in (0, 1.5)),
        *({"device": n} for n in (-1, 0.5, True, "cpu")),
        {"plan": b"bytes"},
        {"plan": "p", "profiles": [(4, 4)]},
    ],
)
def test_a_wrong_option_is_named(bundle, option):
    with pytest.raises(rnnx.InputError, match=next(iter(option))):
        rnnx.load(bundle("attbilstm-ids"), **option)


def test_an_absent_instruction_set_is_an_error(bundle, monkeypatch):
    monkeypatch.setenv("RNNX_CPU_ISA", "sve9")
    with pytest.raises(rnnx.EngineError, match=r"no instruction set 'sve9'.*portable"):
        rnnx.load(bundle("attbilstm-ids"), "cpu")
