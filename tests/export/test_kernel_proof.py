"""Exports whose recurrent layers our kernels run, although the fused engines cannot run them."""

import numpy as np
import onnx_ir as ir
import pytest
import torch

import rnnx
from rnnx.benchmarks.layer_models import SpeakerEncoder
from rnnx.export import ParityError, export_model, proof
from rnnx.runtime.bundle.manifest import KERNEL_LENGTHS
from rnnx.runtime.bundle.reader import read_bundle

LIMITS = {"max_batch": 8, "max_length": 20}


def encoder():
    torch.manual_seed(0)
    return SpeakerEncoder(8).eval()


def largest_error(path, module):
    rows = [torch.randn(length, 40) for length in (9, 17, 12, 10)]
    expected = torch.cat([module(row[None]) for row in rows]).detach().numpy()
    (got,) = rnnx.load(path, "ort").run([row.numpy() for row in rows]).values()
    return np.abs(got - expected).max()


def test_any_model_with_an_lstm_can_be_int8(tmp_path):
    example = (torch.randn(3, 7, 40),)
    path = export_model(encoder(), tmp_path / "m", example=example, precision="int8", **LIMITS)
    manifest = read_bundle(path).manifest
    assert (manifest.network, manifest.kernels["arithmetic"]) == (None, "equalized")
    assert manifest.kernels["layers"] == ["the layer `rnn`: forward LSTM of 8 units"] * 3
    assert any("rows alone" in probe["name"] for probe in manifest.references)
    assert 1e-5 < largest_error(path, encoder()) < 2e-2


def test_a_graph_that_takes_lengths_and_does_not_heed_them_is_not_stored(monkeypatch, tmp_path):
    def heedless(model, manifest, draw):
        model = model.clone()
        model.graph.inputs.append(ir.val(KERNEL_LENGTHS, ir.DataType.INT32, ["batch"]))
        return model

    monkeypatch.setattr(proof, "with_lengths", heedless)
    path = export_model(encoder(), tmp_path / "m", example=(torch.randn(3, 7, 40),), **LIMITS)
    assert not read_bundle(path).manifest.kernels["lengths"]
    assert largest_error(path, encoder()) < 1e-5


@pytest.mark.slow
def test_int8_is_refused_if_no_layer_would_use_it(tmp_path):
    module, example = torch.nn.Conv1d(4, 2, 3, padding=1).eval(), (torch.randn(3, 4, 7),)
    with pytest.raises(rnnx.InputError, match=r"int8 is for the recurrent layers.*export in fp32"):
        export_model(module, tmp_path / "m", example=example, precision="int8", **LIMITS)


@pytest.mark.slow
def test_int8_is_refused_if_it_is_too_coarse(tmp_path):
    module, example = encoder(), (torch.randn(3, 7, 40),)
    with torch.no_grad():  # The output depends on small differences between nearly equal units.
        for weight in module.rnn.parameters():
            gates = weight.unflatten(0, (4, 8))
            gates[:, 4:] = gates[:, :4] + 1e-3 * torch.randn_like(gates[:, 4:])
        module.head.weight[:, 4:] = -module.head.weight[:, :4]
        module.head.weight *= 3000
    with pytest.raises(ParityError, match=r"(?s)FAILED on kernels.*int8 is too coarse for it"):
        export_model(module, tmp_path / "m", example=example, precision="int8", **LIMITS)
