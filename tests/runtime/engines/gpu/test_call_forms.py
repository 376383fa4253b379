"""Models with no time axis, and those that run a row at a time, on the GPU's graph engines."""

import numpy as np
import pytest
import torch

from rnnx.runtime.engines.gpu.dlpack import DeviceArray

from support.call_forms import OneRow, OneStep, bundle_of, module_of
from support.reference import assert_close


@pytest.mark.slow
@pytest.mark.parametrize(
    "load", ["trt", "ort-cuda", "trt/double-tensorrt", "ort-cuda/double"], indirect=True
)
@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        (OneRow, {"x": (5, 9, 6)}),
        (OneStep, {"x": (300, 6), "h": (1, 300, 16), "c": (1, 300, 16)}),
    ],
)
def test_it_gives_the_modules_answers_from_the_host_and_the_device(kind, shapes, load, exported):
    model, module = load(bundle_of(exported, kind)), module_of(kind)
    inputs = {name: torch.randn(shape).numpy() for name, shape in shapes.items()}
    with torch.no_grad():
        expected = module(*map(torch.from_numpy, inputs.values()))
    expected = expected if kind is OneStep else [expected]
    engine = model.executor.engine
    with engine.device_session() as device:
        there = {k: DeviceArray.from_host(engine.pool, v, device.stream) for k, v in inputs.items()}
    for outputs in model.run(inputs), model.run_padded(inputs), model.run_padded(there):
        for got, wanted in zip(outputs.values(), expected, strict=True):
            assert_close(np.asarray(got), wanted.numpy())
