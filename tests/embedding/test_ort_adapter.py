"""The C interface on real ONNX Runtime, with a bundle that has every kind of tensor."""

import subprocess

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rnnx
from rnnx.benchmarks.layer_models import Denoiser, PlainDenoiser, Shape
from rnnx.runtime.inputs.ragged import Batch, Ragged

from support import c_api, handmade
from support.bundle_edits import resealed, unknown_operator, wrong_weights
from support.comparing import assert_rows_match
from support.reference import assert_close
from support.shared_data import ROOT
from support.user_models import KINDS

pytestmark = pytest.mark.slow
FROZEN = ROOT / "tests/frozen/format-1.rnnx"


@pytest.fixture
def library(prefix):
    return c_api.library(prefix)


@pytest.fixture
def general(tmp_path):
    return handmade.bundle(tmp_path / "general")


def batch_of(rows):
    return Batch(
        {
            name: Ragged.of(np.concatenate(t), list(map(len, t))) if isinstance(t, list) else t
            for name, t in rows.items()
        }
    )


@pytest.mark.parametrize("padding", handmade.PADDINGS)
def test_any_batch_of_any_layout_matches_numpy(padding, library, tmp_path):
    model = c_api.Handle(library, handmade.bundle(tmp_path / "m", padding))
    length = st.integers(2, 12)

    @given(st.lists(st.tuples(length, length), min_size=1, max_size=30), st.booleans())
    def check(lengths, narrow):
        rows = handmade.rows_for(lengths * 2)
        expected = batch_of(handmade.answers(rows, padding)).tensors
        rows["words"] = [row.astype(np.int32 if narrow else np.int64) for row in rows["words"]]
        got = model.run(batch_of(rows))
        assert list(got) == list(expected)
        for name, tensor in expected.items():
            if isinstance(tensor, Ragged):
                assert got[name].offsets.tolist() == tensor.offsets.tolist()
                got[name], tensor = got[name].values, tensor.values
            assert_close(np.float64(got[name]), np.float64(tensor))

    check()


def test_the_queries_describe_what_a_caller_gives(library, general):
    model = c_api.Handle(library, general)
    info = model.info
    inputs = [each.contents for each in info.inputs[: info.input_count]]
    assert [
        (t.name, c_api.DTYPES[t.dtype], t.time_axis, t.item_shape[: t.item_rank], t.vocabulary)
        for t in inputs
    ] == [
        (b"words", "int64", b"time", [], 9),
        (b"image", "float32", b"time", [2, 3], 0),
        (b"query", "float32", b"time2", [2], 0),
        (b"h0", "float32", None, [2, 3], 0),
        (b"keep", "bool", None, [], 0),
    ]
    assert (info.engine, info.min_length, info.label_count, info.tokenizer) == (b"ort", 2, 0, None)
    assert b"it has no recurrence" in info.passed_over


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("image", lambda t: [t[0], t[1][1:]], "row 1: 'image' is not as long as"),
        ("query", lambda t: [t[0], t[1][:1]], "row 1: its length, 1, is under"),
        ("query", lambda t: [t[0] * np.nan, t[1]], "row 0: 'query' holds -?nan"),
        ("words", lambda t: [t[0], t[1] * 0], "row 1: step 0 of 'words' holds 0, the padding id"),
        ("h0", lambda t: t[:1], "'h0' needs 2 x 6 values"),
        ("keep", lambda t: np.uint8([1, 2]).view(bool), "row 1: 'keep' holds 2"),
        ("keep", lambda t: np.int32(t), "'keep' must be bool"),
    ],
)
def test_a_bad_input_is_refused_and_the_session_goes_on(name, change, cause, library, general):
    model, rows = c_api.Handle(library, general), handmade.rows_for([(3, 4), (5, 2)])
    with pytest.raises(c_api.Failure, match=cause) as refusal:
        model.run(batch_of(rows | {name: change(rows[name])}))
    assert refusal.value.status == c_api.INVALID_ARGUMENT
    assert_close(model.run(batch_of(rows))["total"], handmade.answers(rows, "ignored")["total"])


def test_auto_passes_over_an_engine_that_fails_its_check(library, tmp_path):
    assert c_api.Handle(library, FROZEN).info.engine == b"cpu"
    model = c_api.Handle(library, resealed(FROZEN, tmp_path / "m", weights=wrong_weights))
    assert model.info.engine == b"ort"
    assert b"cpu fails the bundle's reference check" in model.info.passed_over


@pytest.mark.parametrize(
    ("edits", "status", "cause"),
    [
        ({"model": unknown_operator}, c_api.INTERNAL, "cannot load the graph"),
        ({"edit_manifest": lambda m: m.update(precision="int8")}, c_api.UNAVAILABLE, "int8"),
        ({"edit_manifest": lambda m: m["padding"].update(pad_to=12)}, c_api.CHECK_FAILED, "off by"),
        (
            {
                "edit_manifest": lambda m: m["outputs"][0].update(
                    shape=["batch", "time", 2, 3], time_axis=1
                )
            },
            c_api.INTERNAL,
            r"gave halved the shape \[2, 2, 6, 3\], not \[2, 6, 2, 3\]",
        ),
        (
            {"edit_manifest": lambda m: m["outputs"][4].update(dtype="int64")},
            c_api.INTERNAL,
            "positive is not int64",
        ),
    ],
)
def test_a_graph_that_is_not_the_manifests_is_refused_in_silence(
    edits, status, cause, library, general, tmp_path, capfd
):
    with pytest.raises(c_api.Failure, match=cause) as refusal:
        c_api.Handle(library, resealed(general, tmp_path / "m", **edits), "ort")
    assert (refusal.value.status, *capfd.readouterr()) == (status, "", "")


def test_the_operators_declarations_agree_with_onnx_runtimes_header(prefix):
    (header,) = (prefix.parent / "onnxruntime/include").rglob("onnxruntime_c_api.h")
    source = ROOT / "native/tests/ort_api_test.cpp"
    flags = "-std=c++20", "-fsyntax-only", f"-I{ROOT}/native", f"-isystem{header.parent}"
    subprocess.run(["c++", *flags, source], check=True)


@pytest.mark.parametrize(
    ("kind", "precision"), [(Denoiser, "fp16"), (Denoiser, "int8"), (PlainDenoiser, "fp32")]
)
def test_the_kernel_graph_gives_c_the_bits_that_it_gives_python(kind, precision, library, exported):
    shape = Shape("", kind, 64, 8, ())
    options = {"precision": precision, "max_batch": 8, "max_length": 20}
    path = exported(
        f"{kind.__name__} {precision}", shape.build(), example=shape.arguments(3, 7), **options
    )
    x, state = (each.numpy() for each in shape.arguments(5, 12).values())
    rows = [row[:length] for row, length in zip(x, [7, 12, 9, 8, 11], strict=True)]
    model = c_api.Handle(library, path, "ort", threads=2)
    assert model.target.endswith("with rnnx's kernels")
    got = model.run(batch_of({"x": rows, "state": np.ascontiguousarray(state.swapaxes(0, 1))}))
    steps, last = rnnx.load(path, "ort", threads=1).run(rows, state=state).values()
    np.testing.assert_array_equal(got["output_0"].values, np.concatenate(steps))
    np.testing.assert_array_equal(got["output_1"], last.swapaxes(0, 1))


def test_if_the_kernel_graph_does_not_load_the_plain_one_runs(library, users_bundle, tmp_path):
    kind = KINDS["ConvolutionsFirst"]
    path = resealed(users_bundle("ConvolutionsFirst"), tmp_path / "m", kernels=unknown_operator)
    model = c_api.Handle(library, path, "ort")
    assert b"rnnx's kernels do not load, so the plain graph runs" in model.info.passed_over
    assert "kernels" not in model.target
    model = c_api.CModel(path, "ort", 1, library)
    assert_rows_match(model, path, kind.module(), kind.arguments, [9, 17, 16, 9])


def test_a_model_with_no_time_axis_runs_any_number_of_rows(library, exported):
    torch.manual_seed(0)
    module, x = torch.nn.GRUCell(5, 4).eval(), torch.randn(21, 5)
    model = c_api.Handle(
        library, exported("gru cell", module, example=(x[:3],), max_batch=8), "ort"
    )
    (got,) = model.run(batch_of({"input": x.numpy()})).values()
    assert_close(got, module(x).detach().numpy())
