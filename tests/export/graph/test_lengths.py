"""The pass that makes a graph blind to padding, against PyTorch on each row alone."""

import numpy as np
import onnx_ir as ir
import pytest
import torch

import rnnx
from rnnx.export import export_model
from rnnx.export.graph.lengths import with_lengths
from rnnx.export.parity.probes import draw_noise
from rnnx.runtime.bundle.manifest import KERNEL_LENGTHS
from rnnx.runtime.bundle.reader import read_bundle
from rnnx.runtime.engines.ort import Graph

from support import time_models
from support.comparing import assert_close, assert_padded_matches, assert_rows_match, results
from support.time_models import NEED_RNNX_TRACER, ONE_WAY, TWO_WAY, made, traced


@pytest.mark.parametrize("name", [n for n in (*ONE_WAY, *TWO_WAY) if n not in NEED_RNNX_TRACER])
def test_each_row_gets_its_own_answer_whatever_its_padding_holds(name):
    (module, example), (model, manifest) = made(name), traced(name)
    graph = Graph(ir.to_proto(with_lengths(model, manifest, draw_noise)).SerializeToString(), 1)
    lengths = np.array([23, manifest.limits.min_length, 16, 9, 14, 22])
    x, *takes_lengths = example(len(lengths), 23)
    if not takes_lengths:
        padding = torch.arange(23) >= torch.tensor(lengths)[:, None]
        x[padding] = 100 if hasattr(module, "needs_peaks") else torch.nan
    feed = {"x": x.numpy(), KERNEL_LENGTHS: lengths.astype(np.int32)}
    outputs = graph.run(feed | ({"lengths": lengths} if takes_lengths else {}))
    for row, length in enumerate(lengths):
        alone = x[row : row + 1, :length], *[torch.tensor([length]) for _ in takes_lengths]
        for got, (wanted,) in zip(outputs, results(module, alone), strict=True):
            assert_close(got[row][: len(wanted)], wanted)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["crnn", "loop backwards", "in groups"])
def test_run_gives_each_row_its_own_answer_and_run_padded_the_modules(name, tmp_path):
    module, example = made(name)
    path = export_model(module, tmp_path / "m.rnnx", example=example, max_length=40, max_batch=8)
    manifest, model = read_bundle(path).manifest, rnnx.load(path, "ort")
    assert manifest.kernels["lengths"]
    assert not manifest.padding.ignored
    assert TWO_WAY[name][1] in manifest.obstacles["stream"]
    assert_rows_match(model, path, module, example, [3, 17, 2, 8, 5])
    assert_padded_matches(model, path, module, example(3, 9))


@pytest.mark.slow
def test_a_limit_that_only_long_rows_reach_stops_ragged_batches_and_streams(tmp_path):
    module = time_models.after_gru(lambda steps: steps[:, -40:].mean(1)).eval()
    example = made("last step")[1]
    path = export_model(module, tmp_path / "m.rnnx", example=example, max_length=100, max_batch=8)
    manifest = read_bundle(path).manifest
    assert not manifest.kernels["lengths"]
    assert "keeps at most 40 steps" in manifest.obstacles["stream"]
    assert_rows_match(rnnx.load(path, "ort"), path, module, example, [90, 45, 7])
