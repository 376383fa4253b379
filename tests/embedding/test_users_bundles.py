"""Users' own modules, exported and then run through the C interface, against PyTorch."""

import copy
import runpy

import numpy as np
import pytest
import torch
from torch.utils import _pytree

from rnnx.export import export_model
from rnnx.runtime.batch import Ragged
from rnnx.runtime.bundle import read_bundle

import c_api
from shared_data import ROOT

pytestmark = pytest.mark.slow
CASES = ROOT.parent / "shared/cases"
LENGTHS = [9, 30, 8, 9, 17]


def check(module, example, library, folder):
    """Each row of a ragged batch gets what the module gives for it alone. Returns the engines."""
    torch.manual_seed(0)
    path = export_model(module.eval(), folder / "m.rnnx", example=example, max_length=64)
    manifest, exact = read_bundle(path).manifest, copy.deepcopy(module).double()
    calls = [example(1, length) for length in LENGTHS]
    wide = _pytree.tree_map_only(torch.FloatTensor, torch.Tensor.double, calls)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            results = [exact(*call) for call in wide]
    finally:
        torch.set_default_dtype(torch.float32)
    batch, expected = batched(manifest.inputs, calls), batched(manifest.outputs, results)
    engines = ["cpu", "ort"] if manifest.network else ["ort"]
    assert c_api.Handle(library, path).info.engine.decode() == engines[0]
    for engine in engines:
        got = c_api.Handle(library, path, engine).run(batch)
        assert list(got) == list(expected)
        for name, wanted in expected.items():
            if isinstance(wanted, Ragged):
                assert got[name].offsets.tolist() == wanted.offsets.tolist()
                got[name], wanted = got[name].values, wanted.values
            np.testing.assert_allclose(got[name], wanted, rtol=1e-4, atol=1e-5)
    return engines


def batched(specs, rows):
    batch = {}
    columns = zip(*(_pytree.tree_leaves(row) for row in rows), strict=True)
    for spec, column in zip(specs, columns, strict=True):
        if not spec.derived:
            parts = [spec.rows_first(tensor.numpy())[0] for tensor in column]
            steps = spec.role == "step"
            values = np.ascontiguousarray(np.concatenate(parts) if steps else np.stack(parts))
            batch[spec.name] = Ragged.of(values, list(map(len, parts))) if steps else values
    return batch


@pytest.mark.parametrize("name", ['batch_in_h0', 'bilstm_crf', 'cell_loop', 'crnn', 'dropout', 'gru_time_major', 'hand_sorted_list', 'lengths_from_pad_id', 'packed_data_norm', 'packed_unsorted', 'proj_size', 'state_in_out', 'total_length_fill'])
def test_a_reported_case_is_served_from_c(name, prefix, tmp_path):
    if not CASES.exists():
        pytest.skip("../shared/cases is absent")
    case = runpy.run_path(CASES / f"{name}.py")
    print(name, check(case["make"](), case["example"], c_api.library(prefix), tmp_path))


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = torch.nn.GRU(3, 4, batch_first=True)
        self.register_buffer("barred", torch.tensor([False, True, False, False]))

    def forward(self, x):
        return self.gru(x)[0].masked_fill(self.barred, -torch.inf)


def test_a_score_that_is_infinite_in_pytorch_too_passes_the_check(prefix, tmp_path):
    check(Masked(), lambda b, t: (torch.randn(b, t, 3),), c_api.library(prefix), tmp_path)
