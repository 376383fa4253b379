"""The trained weights that ship, against their model cards."""

import pytest

from rnnx.runtime.scoring import Tally

from shared_data import ROOT, semeval_test


def test_the_classifier_has_its_documented_score(bundle, load):
    texts, truth = semeval_test()
    predicted = [found["label"] for found in load(bundle("default-attbilstm")).predict(texts)]
    assert Tally(truth, predicted).scores()["macro_f1"] == pytest.approx(72.6, abs=0.1)


@pytest.mark.parametrize("name", ["attbilstm"])
def test_the_weights_are_under_8_mb(name):
    assert (ROOT / f"models/weights/{name}.safetensors").stat().st_size < 8e6
