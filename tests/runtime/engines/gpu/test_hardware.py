"""What only a real GPU can show, beyond the conformance suite. `make gpu-check` runs these."""

import numpy as np
import pytest
import torch

import rnnx
from rnnx.models import AttBiLSTM
from rnnx.runtime.bundle.reader import read_bundle
from rnnx.runtime.engines.gpu.driver import find_gpu
from rnnx.runtime.engines.trt.plan_files import build_plans

from support import zoo
from support.reference import assert_close, assert_matches, run_row


@pytest.mark.parametrize("kind", [torch.int32, torch.int64])
def test_pytorchs_tensors_go_in_and_come_out_on_the_device(kind, real_gpu, bundle):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    module, lengths = zoo.module("attbilstm-ids"), [5, 1, 3] * 13
    rows = zoo.rows_for(module, lengths)
    with (
        rnnx.load(bundle("attbilstm-ids"), real_gpu) as model,
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        ids = torch.tensor(zoo.padded(rows, 5, 0), device="cuda").to(kind)
        out = model.run_padded(ids=ids, lengths=torch.tensor(lengths, device="cuda"))
    scores = torch.from_dlpack(out["scores"])
    assert scores.is_cuda
    assert_close(scores.cpu().numpy(), [run_row(module, row)["scores"] for row in rows])


def test_closing_gives_the_memory_back(real_gpu, exported):
    """It reads the whole GPU's free memory, so no other process may be using that GPU."""
    torch.manual_seed(0)
    path = exported("large table", AttBiLSTM(2, 2, 100, 1, 0.5, vocab_size=4000), max_length=4)
    gpu, free = find_gpu(0), []
    with gpu.opened():
        for _ in range(5):
            with rnnx.load(path, real_gpu) as model:
                model.run([np.zeros(4, int)] * 4)
                during = gpu.call("cuMemGetInfo")
            free.append(gpu.call("cuMemGetInfo"))
    # The first load leaves the libraries' own kernels behind.
    assert free[1] - free[-1] < (free[-1] - during) / 2


def test_a_shipped_plan_gives_the_same_answers(real_gpu, bundle, tmp_path):
    if real_gpu != "trt":
        pytest.skip("only trt has plans")
    opened = read_bundle(bundle("bigru"))
    build_plans(opened, tmp_path / "m.plan", profiles=[(4, 16)])
    build_plans(opened, out_dir=tmp_path / "set")
    rows = zoo.rows_for(zoo.module("bigru"), [3, 300, 16, 1, 1, 9, 17])
    for plan in tmp_path / "m.plan", tmp_path / "set":
        model = rnnx.load(bundle("bigru"), plan=plan)
        for batch in rows, rows[2:]:
            assert_matches(zoo.module("bigru"), batch, model.run(batch))
