"""Each way that the cuda engine spreads a layer over a GPU, under full load. For a real GPU.

Only hardware runs blocks side by side and reorders their memory accesses. The batches are sized by
the GPU's multiprocessors, so the emulator, which has few, can rehearse these tests.
"""

import numpy as np
import pytest
import torch

import rnnx
from rnnx.models import AttBiLSTM, BiGRU
from rnnx.runtime.engines.gpu.driver import find_gpu

from support import zoo
from support.reference import assert_close, assert_matches
from support.tiers import slow_except

pytestmark = pytest.mark.parametrize("real_gpu", ["cuda"], indirect=True)

# The kernels that each layer takes on sm_90.
LAYOUTS = {
    "lstm-100-fp32": "persistent kernels on",
    "lstm-100-fp16": "persistent kernels on",
    "lstm-256-fp32": "clusters of 4",
    "lstm-256-fp16": "clusters of 2",
    "gru-200-fp32": "clusters of 4",
    "lstm-260-fp32": "clusters of 8",
    "lstm-500-fp16": "clusters of 8",
    "lstm-430-fp32": "per-step kernels",
    "lstm-580-fp16": "per-step kernels",
}
DISTINCT_ROWS = 32  # A batch repeats these, since the reference equations are slow.


@pytest.fixture(scope="module", params=slow_except(LAYOUTS, "lstm-260-fp32", "lstm-580-fp16"))
def layer(request, real_gpu, exported):
    """Gives a module, its model on `cuda`, and whether that is in fp16."""
    cell, units, precision = request.param.split("-")
    torch.manual_seed(0)
    if cell == "lstm":
        module = AttBiLSTM(5, 8, int(units), 1, 0.5, vocab_size=20)
    else:
        module = BiGRU(8, int(units), vocab_size=20, n_classes=5)
    path = exported(request.param, module, precision=precision, max_batch=2, max_length=longest())
    with rnnx.load(path, "cuda") as model:
        assert LAYOUTS[request.param] in repr(model) or "sm_90" not in repr(model)
        yield module, model, precision == "fp16"


def is_emulated():
    return "emulated" in find_gpu(0).name


def longest():
    return 3 if is_emulated() else 64


def checked_run(layer, count, most_steps):
    """Runs `count` ragged rows, checks every answer, and returns the rows and the outputs."""
    module, model, half = layer
    rng = np.random.default_rng(0)
    distinct = zoo.rows_for(module, rng.integers(most_steps, size=min(count, DISTINCT_ROWS)) + 1)
    picks = [*range(len(distinct)), *rng.integers(len(distinct), size=count - len(distinct))]
    rows = [distinct[index] for index in picks]
    outputs = model.run(rows)
    assert_matches(module, distinct, {k: v[: len(distinct)] for k, v in outputs.items()}, half)
    for values in outputs.values():
        firsts = np.concatenate([values[index] for index in picks])
        assert_close(np.concatenate(values), firsts, atol=1e-3 if half else 2e-6)
    return rows, outputs


def test_a_cluster_takes_a_second_tile(layer):
    gpu = find_gpu(0)
    attribute = gpu.cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    # A multiprocessor holds one block of these layers, for one direction of at most 8 rows.
    checked_run(layer, 4 * gpu.call("cuDeviceGetAttribute", attribute, gpu.device) + 9, 3)
    checked_run(layer, 2, longest())  # In fp32, each of these rows has a cluster to itself.


def test_2048_ragged_rows_give_the_same_bits_20_times(layer):
    count, runs = (9, 2) if is_emulated() else (2048, 20)
    rows, first = checked_run(layer, count, longest())
    for _ in range(runs - 1):
        for name, again in layer[1].run(rows).items():
            np.testing.assert_array_equal(np.concatenate(again), np.concatenate(first[name]))
