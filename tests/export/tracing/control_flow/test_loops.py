"""Python's loops and branches export unchanged, and agree with the module at other sizes."""

import os

import numpy as np
import onnx
import pytest
import torch

import rnnx
from rnnx.export import export_model
from rnnx.runtime.bundle.reader import read_bundle

from support.comparing import assert_close, assert_padded_matches, assert_rows_match
from support.looped_models import BRANCHES, DECODERS, LOOPS, ONE_ROW_DECODERS, Layers
from support.user_models import features, features_and_lengths

pytestmark = pytest.mark.slow
# An export of a loop takes several seconds, so one spelling of each kind runs by default.
USUAL = {"state_starts_as_none", "writes_into_a_tensor", "on_the_input", "until_all_end"}
# TensorRT takes no loop in which a shape changes.
NOT_ON_TENSORRT = {"attends_to_earlier_inputs", "by_rows"}
EVERY = "RNNX_EVERY_LOOP"


def spellings(names):
    skip = pytest.mark.skipif(not os.environ.get(EVERY), reason=f"set {EVERY}=1 to run it")
    return [name if name in USUAL else pytest.param(name, marks=skip) for name in names]


def exported(function, folder, example=None):
    module = Layers(function).eval()
    example = example or (features_and_lengths if function.__code__.co_argcount == 3 else features)
    path = export_model(module, folder / "m", example=example, max_batch=4, max_length=40)
    return module, example, path


def graph_of(path):
    return onnx.load(path / "model.onnx").graph


@pytest.mark.parametrize("name", spellings(n for n in LOOPS if n != "viterbi_by_rows"))
def test_a_loop_gives_what_python_does_at_other_sizes(name, tmp_path):
    module, example, path = exported(LOOPS[name], tmp_path)
    obstacles = read_bundle(path).manifest.obstacles
    assert "batch" not in obstacles
    assert "trt" not in obstacles or name in NOT_ON_TENSORRT
    assert any(node.op_type == "Scan" for node in graph_of(path).node) == (name != "in_one_block")
    for shape in (1, 1), (2, 2), (4, 6), (3, 37):
        assert_padded_matches(rnnx.load(path), path, module, example(*shape))


def test_lists_of_tags_become_a_per_step_output_and_rows_are_still_batched(tmp_path):
    module, _, path = exported(LOOPS["viterbi_by_rows"], tmp_path)
    assert "batch" not in read_bundle(path).manifest.obstacles
    rows = [torch.randn(length, 5) for length in (9, 1, 23, 2)]
    tags = rnnx.load(path).run([row.numpy() for row in rows])["output"]
    wanted = [module(row[None], torch.tensor([len(row)]))[0] for row in rows]
    assert [each.tolist() for each in tags] == wanted


@pytest.mark.parametrize("name", spellings(BRANCHES))
def test_a_branch_on_a_value_gives_each_row_what_it_gets_alone(name, tmp_path):
    module, example, path = exported(BRANCHES[name], tmp_path)
    reason = read_bundle(path).manifest.obstacles.get("batch", "")
    assert ("one value of the whole batch" in reason) == (name != "on_a_weight")
    assert_rows_match(rnnx.load(path), path, module, example, [*range(1, 20), 40])


@pytest.mark.parametrize("name", spellings(DECODERS | ONE_ROW_DECODERS))
def test_a_decoder_ends_each_row_as_it_does_alone_and_pads_it(name, tmp_path):
    is_single, function = name in ONE_ROW_DECODERS, (DECODERS | ONE_ROW_DECODERS)[name]
    module, _, path = exported(function, tmp_path, features(1, 7) if is_single else None)
    manifest, (x,) = read_bundle(path).manifest, features(24, 5)
    assert (manifest.limits.max_batch == 1) == (is_single or name == "collapses_repeats")
    outputs = rnnx.load(path).run(list(x.numpy()))
    first = manifest.outputs[0].name
    lengths = np.ravel(outputs[f"{first}_lengths"])
    assert len(set(lengths)) > 1
    assert 0 in lengths or name != "may_end_in_its_first_pass"
    for row, got, length in zip(x, outputs[first], lengths, strict=True):
        with torch.no_grad():
            wanted = module(row[None])
        wanted = np.asarray(wanted[0] if isinstance(wanted, tuple) else wanted)
        assert_close(got[:length], wanted if is_single else wanted[0])
        assert not got[length:].any()


def drops_an_odd_step(m, x):
    rows, time, _ = x.shape
    if time % 2:
        x, time = x[:, :-1], time - 1
    return m.gru(x.reshape(rows, time // 2, 2, 5).sum(2))[0]


def pads_to_whole_blocks(m, x):
    rest, spare = x.size(1) % 4, 0
    if rest > 0:
        spare = 4 - rest
        x = torch.nn.functional.pad(x, (0, 0, 0, spare))
    y = m.gru(x.reshape(-1, 4, 5).flip(1))[0].reshape(x.shape)
    return y[:, : x.size(1) - spare]


@pytest.mark.parametrize("function", [drops_an_odd_step, pads_to_whole_blocks])
def test_a_test_of_a_remainder_keeps_both_sides(function, tmp_path):
    module, example, path = exported(function, tmp_path)
    manifest = read_bundle(path).manifest
    assert "batch" not in manifest.obstacles
    assert "another branch [3 x 8]" in {row["probe"] for row in manifest.parity}
    assert_rows_match(rnnx.load(path), path, module, example, [*range(2, 12), 39, 40])
