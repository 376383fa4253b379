"""int8, which belongs to the cpu engine alone."""

import numpy as np
import pytest

import rnnx
from rnnx.runtime.bundle.reader import GRAPH, read_bundle
from rnnx.runtime.engines.trt.plan_files import build_plans
from rnnx.runtime.evaluation.metrics import Tally

from support import zoo
from support.reference import assert_close, run_row
from support.shared_data import semeval_test
from support.tiers import slow_except

ISAS = ["avx512-vnni", "avx512", "avx2-vnni", "avx2", "portable"]
every_isa = pytest.mark.parametrize("load", [f"cpu/{isa}" for isa in ISAS], indirect=True)


@every_isa
@pytest.mark.parametrize("name", slow_except(zoo.MODELS, "bigru", "rnn-forward-ids"))
def test_it_holds_to_its_stated_error_and_a_row_ignores_its_batch(name, bundle, load):
    module, model = zoo.module(name), load(bundle(name, "int8"), threads=2)
    rows = zoo.rows_for(module, [*range(1, 12)] * 6 + [300])
    if module.embedding is None:
        rows[3] *= 0
        rows[4] *= 1e-38
        rows.append(rows[5] * 1e6)  # It would ruin a scale that the batch shared.
    together = model.run(rows)
    for index, row in enumerate(rows[:67]):
        alone = model.run([row])
        for output, expected in run_row(module, row).items():
            assert_close(alone[output][0], expected, 1e-3 + 5e-2 * np.abs(expected).max())
            assert np.array_equal(alone[output][0], together[output][index])


@every_isa
@pytest.mark.slow
def test_the_built_in_model_keeps_its_predictions_and_its_score(bundle, load):
    texts, truth = semeval_test()
    found = [load(bundle("default-attbilstm", p)).predict(texts) for p in ("fp32", "int8")]
    exact, coarse = ([each["label"] for each in labels] for labels in found)
    assert found[0] != found[1]
    assert np.mean(np.equal(exact, coarse)) >= 0.99
    before, after = (Tally(truth, labels).scores()["macro_f1"] for labels in (exact, coarse))
    assert after >= before - 0.3


def test_its_graph_stays_in_fp32(bundle):
    graphs = [read_bundle(bundle("bigru", p)).files[GRAPH] for p in ("fp32", "int8")]
    assert graphs[0] == graphs[1]


@pytest.mark.parametrize("engine", ["trt", "cuda", "ort-cuda"])
def test_the_other_engines_say_that_they_cannot_run_it(engine, bundle):
    with pytest.raises(rnnx.EngineError, match=f"engine {engine} cannot run int8; use cpu"):
        rnnx.load(bundle("bigru", "int8"), engine)


def test_auto_takes_the_cpu_even_beside_a_gpu_and_build_refuses(bundle, machine, tmp_path):
    assert rnnx.load(bundle("bigru", "int8")).engine == "cpu"
    with pytest.raises(rnnx.EngineError, match="cannot run int8"):
        build_plans(read_bundle(bundle("bigru", "int8")), tmp_path / "plan")
