"""int8 and int16 on inputs and hidden units of unlike scales, against PyTorch in float64."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch

import rnnx
from rnnx.export.fusion.from_module import describe, signature
from rnnx.models import Rnn
from rnnx.runtime.bundle.manifest import Limits, Manifest, Padding
from rnnx.runtime.bundle.reader import WEIGHTS, Bundle, read_bundle
from rnnx.runtime.engines.base import Options
from rnnx.runtime.model import Model


def on_cpu(module, precision, added_weights=(), **description):
    network, weights = describe(module)
    weights.update(added_weights)
    parts = *signature(network, 0), Limits(256, 100), Padding(True, None), None
    manifest = Manifest("rnn", "", precision, *parts, network | description, built_in=True)
    bundle = Bundle(manifest, {WEIGHTS: safetensors.numpy.save(weights)})
    return Model(bundle, "cpu", Options.checked())


def one_large_feature(lstm, x):
    x[..., 0] *= 1e3
    lstm.weight_ih_l0[:, 0] /= 1e3


def every_feature_in_its_own_unit(lstm, x):
    scales = torch.logspace(-12, 12, x.shape[-1])
    x *= scales
    lstm.weight_ih_l0 /= scales


def a_huge_feature_with_no_weights(lstm, x):
    x[..., 1] *= 1e30
    lstm.weight_ih_l0[:, 1] = 0


def a_huge_feature_with_subnormal_weights(lstm, x):
    x[..., 1] *= 1e30
    lstm.weight_ih_l0[:, 1] *= 1e-40


def a_large_offset(lstm, x):
    x[..., 2] += 1e3
    lstm.bias_ih_l0 -= 1e3 * lstm.weight_ih_l0[:, 2]


def an_offset_in_some_steps_that_two_features_share(lstm, x):
    x[..., :2] += 1e3 * (torch.rand(*x.shape[:2], 1) < 0.5)
    lstm.weight_ih_l0[:, 1] = -lstm.weight_ih_l0[:, 0]


def shrink_units(lstm, layer):
    """Nearly closes the output gates of half of a layer's units."""
    getattr(lstm, f"bias_ih_l{layer}")[3 * lstm.hidden_size :: 2] -= np.log(2e3)


def small_units_in_the_recurrence(lstm, x):
    shrink_units(lstm, 1)
    lstm.weight_hh_l1[:, ::2] *= 1e3


def small_units_in_the_next_layers_input(lstm, x):
    shrink_units(lstm, 0)
    lstm.weight_ih_l1[:, ::2] *= 1e3


def rescaled(rescale, features):
    torch.manual_seed(0)
    module, x = Rnn(features, 20, 2, 3, False), torch.randn(24, 9, features)
    for weight in module.parameters():
        weight *= 2
    rescale(module.lstm, x)
    return module, x


best_and_portable = pytest.mark.parametrize("isa", ["", "portable"])


@best_and_portable
@pytest.mark.parametrize("features", [4, 37])
@pytest.mark.parametrize(
    "rescale",
    [
        one_large_feature,
        every_feature_in_its_own_unit,
        a_huge_feature_with_no_weights,
        a_huge_feature_with_subnormal_weights,
        a_large_offset,
        an_offset_in_some_steps_that_two_features_share,
        small_units_in_the_recurrence,
        small_units_in_the_next_layers_input,
    ],
)
@torch.no_grad()
def test_unlike_scales_cost_no_accuracy_in_any_batch(rescale, features, isa, monkeypatch):
    monkeypatch.setenv("RNNX_CPU_ISA", isa)
    module, x = rescaled(rescale, features)
    equalized, plain = on_cpu(module, "int8", quantization="equalized"), on_cpu(module, "int8")
    expected, rows = module.double()(x.double()).numpy(), list(x.numpy())
    got, spread = equalized.run(rows)["scores"], expected.std(axis=0).max()
    assert np.abs(got - expected).max() < 0.1 * spread
    assert np.abs(plain.run(rows)["scores"] - expected).max() > 0.3 * spread
    assert np.array_equal(got, [equalized.run([row])["scores"][0] for row in rows])


@best_and_portable
@pytest.mark.parametrize(
    "rescale",
    [
        one_large_feature,
        a_large_offset,
        an_offset_in_some_steps_that_two_features_share,
        small_units_in_the_recurrence,
        small_units_in_the_next_layers_input,
    ],
)
@torch.no_grad()
def test_unlike_scales_cost_int16_no_accuracy_in_any_batch(rescale, isa, monkeypatch):
    monkeypatch.setenv("RNNX_CPU_ISA", isa)
    module, x = rescaled(rescale, 37)
    model = on_cpu(module, "fp16", quantization="int16")
    expected, rows = module.double()(x.double()).numpy(), list(x.numpy())
    got = model.run(rows)["scores"]
    assert np.abs(got - expected).max() < 5e-3 * expected.std(axis=0).max()
    assert np.array_equal(got, [model.run([row])["scores"][0] for row in rows])


@best_and_portable
@pytest.mark.parametrize("size", [1, 500])
@pytest.mark.parametrize("width", [1, 3, 300])
@torch.no_grad()
def test_int16_holds_the_largest_sums_and_states_beyond_one(width, size, isa, monkeypatch):
    """Inputs and states that are parallel to every gate's weights make each sum its largest."""
    monkeypatch.setenv("RNNX_CPU_ISA", isa)
    torch.manual_seed(0)
    module, x = Rnn(width, width, 1, 3, False), torch.full((1, 1, width), float(size))
    module.lstm.weight_ih_l0.fill_(0.6 / width / size)
    module.lstm.weight_hh_l0.fill_(0.4 / width / size)
    state = {"layers.0.forward.state": x.numpy().ravel()}
    got = on_cpu(module, "fp16", state, quantization="int16").run(list(x.numpy()))["scores"]
    module.lstm.register_forward_pre_hook(lambda _, inputs: (inputs[0], (x, 0 * x)))
    assert np.abs(got - module(x).numpy()).max() < 1e-3


def test_only_fp16_that_names_int16_computes_in_it():
    torch.manual_seed(0)
    module, rows = Rnn(8, 20, 1, 3, False), list(torch.randn(2, 9, 8).numpy())
    exact, unnamed, named, ignored = (
        on_cpu(module, precision, **description).run(rows)["scores"]
        for precision, description in [
            ("fp32", {}),
            ("fp16", {}),
            ("fp16", {"quantization": "int16"}),
            ("fp32", {"quantization": "int16"}),
        ]
    )
    assert np.array_equal(unnamed, exact)
    assert np.array_equal(ignored, exact)
    assert not np.array_equal(named, exact)


def test_export_names_the_arithmetic_and_an_unknown_one_is_refused(bundle, tmp_path):
    path = bundle("bigru", "int8")
    assert read_bundle(path).manifest.network["quantization"] == "equalized"
    manifest = read_bundle(path).manifest
    later = replace(manifest, network=manifest.network | {"quantization": "later"})
    (shutil.copytree(path, tmp_path / "m") / "manifest.json").write_bytes(later.encode())
    with pytest.raises(rnnx.BundleError, match=r"'quantization' is 'later'.*upgrade rnnx"):
        rnnx.load(tmp_path / "m")
