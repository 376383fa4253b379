"""The traced graph carries the user's names, whatever names the exporter used."""

import pytest
from torch import nn

import rnnx
from rnnx.export import export_model

from support.comparing import assert_padded_matches
from support.user_models import features


class ClashingNames(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(5, 6, batch_first=True)

    def forward(self, transpose):  # The exporter names inner values after their operators.
        steps = self.gru(transpose)[0]
        return {"val_0": steps, "squeeze": steps, "echo": transpose}


@pytest.mark.slow
def test_names_may_clash_with_the_exporters_and_outputs_may_repeat(tmp_path):
    module = ClashingNames()
    path = export_model(module, tmp_path / "m", example=features, max_batch=8, max_length=30)
    model, (x,) = rnnx.load(path), features(2, 4)
    assert list(model.run_padded(transpose=x.numpy())) == ["val_0", "squeeze", "echo"]
    assert_padded_matches(model, path, module, (x,))
