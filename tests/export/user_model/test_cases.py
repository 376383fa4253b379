"""The models of `../shared/cases`, on which the stock exporters fail."""

import runpy

import pytest

import rnnx
from rnnx.export import export_model
from rnnx.runtime.bundle.reader import read_bundle

from support.comparing import assert_close, assert_padded_matches, assert_rows_match, results
from support.launches import assert_few_launches
from support.shared_data import shared

pytestmark = pytest.mark.slow

# Whether each leaks padding, and the engine that `auto` takes.
CASES = {
    "assert_with_message": (False, "cpu"),
    "batch_in_h0": (True, "cpu"),
    "crnn": (True, "ort"),
    "dropout": (True, "cpu"),
    "gru_time_major": (True, "cpu"),
    "hand_sorted_list": (False, "cpu"),
    "lengths_from_pad_id": (False, "cpu"),
    "packed_data_norm": (False, "ort"),
    "packed_unsorted": (False, "cpu"),
    "proj_size": (False, "ort"),
    "state_in_out": (True, "ort"),
    "to_builtin_int": (False, "cpu"),
    "total_length_fill": (False, "ort"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_case_exports(name, tmp_path):
    case = runpy.run_path(shared(f"{name}.py", "cases"))
    module, example = case["make"](), case["example"]
    path = export_model(module.train(), tmp_path / "m.rnnx", example=example, max_length=300)
    assert module.training
    manifest, least = read_bundle(path).manifest, case.get("MIN_TIME", 1)
    assert (not manifest.padding.ignored, rnnx.load(path).engine) == CASES[name]
    assert manifest.limits.min_length == least
    assert "trt" not in manifest.obstacles
    assert "lowered" in {row["engine"] for row in manifest.parity}
    assert_few_launches(path)
    for engine in {"ort", CASES[name][1]}:
        model = rnnx.load(path, engine)
        for shape in (1, least), (2, 2), (7, 3), (5, 40):
            assert_padded_matches(model, path, module.eval(), example(*shape))
        assert_rows_match(model, path, module, example, [3, 17, least, 8, 3])


@pytest.mark.parametrize(
    "name", ["bilstm_crf", "block_loop", "pad_sequence_list", "scripted_whole"]
)
def test_a_case_of_another_form_gives_each_row_its_own_result(name, tmp_path):
    case = runpy.run_path(shared(f"{name}.py", "cases"))
    module, example = case["make"](), case["example"]
    path = export_model(module, tmp_path / "m", example=example, max_length=64, max_batch=8)
    manifest = read_bundle(path).manifest
    assert not {"trt", "batch"} & manifest.obstacles.keys()
    alone = [example(1, length) for length in (3, 40, case.get("MIN_TIME", 1), 17)]
    outputs = rnnx.load(path).run([arguments[0][0].numpy() for arguments in alone])
    for row, arguments in enumerate(alone):
        for got, wanted in zip(outputs.values(), results(module, arguments), strict=True):
            assert_close(got[row], wanted[0])


def test_a_prefixs_length_is_asked_about_and_is_then_a_plain_value(tmp_path):
    case = runpy.run_path(shared("prefix_len.py", "cases"))
    module, options = case["make"](), {"example": case["example"], "max_length": 50}
    with pytest.raises(rnnx.InputError, match=r"ambiguous.*--axes prefix_len=batch"):
        export_model(module, tmp_path / "m.rnnx", **options)
    path = export_model(module, tmp_path / "m.rnnx", axes={"prefix_len": "batch"}, **options)

    def example(batch, time):
        x, prefix_len = case["example"](batch, time)
        return x, prefix_len // 2

    assert_rows_match(rnnx.load(path), path, module, example, [3, 17, 8])
