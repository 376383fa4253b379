import functools
import json
import operator
import os
import shutil

import onnx
import pytest

import rnnx

from support.bundle_edits import resealed
from support.reference import assert_close
from support.shared_data import ROOT

FROZEN = ROOT / "tests/frozen/format-1.rnnx"
FILES = sorted(path.name for path in FROZEN.iterdir())


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FROZEN, tmp_path / "m.rnnx")


def test_a_format_1_bundle_opens_whole(load):
    model = load(FROZEN)
    expected = json.loads((FROZEN.parent / "format-1.expected.json").read_text())
    out = model.run([expected["ids"]])
    assert_close(out["scores"][0], expected["scores"])
    assert_close(out["attention"][0], expected["attention"])
    assert model.predict([expected["text"]])[0]["label"] == expected["label"]


def test_a_format_2_bundle_opens_whole(load):
    path = FROZEN.with_name("format-2.rnnx")
    expected = json.loads(path.with_suffix(".expected.json").read_text())
    scores = load(path).run([expected["x"], expected["x"][:2]])["scores"]
    assert_close(scores, [expected["scores"], expected["scores_after_two_steps"]], atol=1e-3)


@pytest.mark.parametrize("engine", ["cpu", "ort"])
def test_a_format_2_bundle_streams_in_the_arithmetic_that_passed_its_gate(engine, caplog):
    path = FROZEN.with_name("format-2.rnnx")
    expected = json.loads(path.with_suffix(".expected.json").read_text())
    with rnnx.load(path, engine) as model, model.stream() as stream:
        early, late = (stream.push(x)["scores"] for x in (expected["x"][:2], expected["x"][2:]))
        assert sorted(stream.state) == ["cell.0", "hidden.0"]
    assert early == pytest.approx(expected["scores_after_two_steps"], abs=1e-3)
    assert late == pytest.approx(expected[f"released_{engine}_scores"], abs=2e-6)
    assert not caplog.records  # The engine warns if it cannot use a stored graph.


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_format_1_bundle_keeps_the_arithmetic_that_passed_its_gate(precision):
    path = FROZEN.with_name(f"format-1-{precision}.rnnx")
    expected = json.loads(path.with_suffix(".expected.json").read_text())
    scores = rnnx.load(path, "cpu").run([expected["x"]])["scores"][0]
    assert scores == pytest.approx(expected["released_cpu_scores"], abs=1e-6)
    assert scores == pytest.approx(expected["scores"], abs=1e-3)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", ["truncated", "altered", "missing"])
def test_a_damaged_file_is_refused_by_name(copy, name, damage):
    data = (copy / name).read_bytes()
    (copy / name).unlink()
    if damage == "truncated":
        (copy / name).write_bytes(data[: len(data) // 2])
    elif damage == "altered":
        (copy / name).write_bytes(data.replace(b"ge", b"eg", 1) if b"ge" in data else data[::-1])
    with pytest.raises(rnnx.BundleError, match=f"m.rnnx: {name} .*{damage}"):
        rnnx.load(copy)


def test_swapped_labels_are_an_alteration(copy):
    path = copy / "manifest.json"
    path.write_text(path.read_text().replace('"first"', '"other"'))
    with pytest.raises(rnnx.BundleError, match=r"manifest\.json was altered"):
        rnnx.load(copy)


def test_a_newer_format_says_to_upgrade(copy):
    (copy / "manifest.json").write_text('{"format_version": 3}')
    with pytest.raises(rnnx.BundleError, match=r"format version 3, newer .* upgrade rnnx"):
        rnnx.load(copy)


@pytest.mark.parametrize("text", ["", "[]", "null", '{"format_version": "1"}', "[" * 100_000])
def test_other_json_is_no_manifest(copy, text):
    (copy / "manifest.json").write_text(text)
    with pytest.raises(rnnx.BundleError, match=r"manifest\.json"):
        rnnx.load(copy)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda m: m["files"].update({"../outside": {}}), "does not list a bundle's files"),
        (lambda m: m.update(references=[]), "references"),
        (lambda m: m["references"].extend(m["references"]), "does not match the manifest"),
        (lambda m: m["inputs"][0].update(role="graph"), "cannot run"),
        (lambda m: m.update(precision="fp4"), "cannot run"),
        (lambda m: m.pop("limits"), "damaged"),
    ],
)
def test_a_sealed_manifest_is_still_checked(tmp_path, edit, cause):
    with pytest.raises(rnnx.BundleError, match=cause):
        rnnx.load(resealed(FROZEN, tmp_path / "m", edit))


def test_a_pipe_in_place_of_a_file_is_not_waited_for(copy):
    (copy / "model.onnx").unlink()
    os.mkfifo(copy / "model.onnx")
    with pytest.raises(rnnx.BundleError, match=r"model\.onnx is missing"):
        rnnx.load(copy)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(ValueError, match="absent: there is no such folder"):
        rnnx.load(tmp_path / "absent")


@pytest.mark.parametrize("path", [None, 3, b"m.rnnx"])
def test_what_is_no_path_is_refused(path):
    with pytest.raises(rnnx.BundleError, match="give the path of a bundle"):
        rnnx.load(path)


@pytest.mark.parametrize("path", ["m\0.rnnx", "\ud800"])
def test_a_path_that_no_system_takes_is_refused(path):
    with pytest.raises(rnnx.BundleError, match="is not a path"):
        rnnx.load(path)


@pytest.mark.parametrize("name", FILES)
def test_a_link_may_stay_inside_the_bundle_but_not_lead_out(copy, name):
    (copy / "..data").mkdir()
    (copy / name).rename(copy / "..data" / name)
    (copy / name).symlink_to(f"..data/{name}")
    (alias := copy.with_name("alias")).symlink_to(copy)
    assert rnnx.load(alias).labels == ["first", "second"]
    (copy / "..data").rename(outside := copy.with_name("m.rnnx-beside"))
    (copy / "..data").symlink_to(outside)
    with pytest.raises(rnnx.BundleError, match=f"{name} is a link that leads out"):
        rnnx.load(copy)


@pytest.mark.parametrize("place", ["initializer", "attribute", "branch", "function", "sparse"])
def test_a_graph_may_not_name_another_file(place, tmp_path):
    tensor = onnx.TensorProto(name="w", data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="beside.bin")
    node = onnx.helper.make_node("Constant", [], ["w"], value=tensor)

    def edit(data):
        model = onnx.load_from_string(data)
        branch = onnx.helper.make_node("If", [], [], then_branch=onnx.GraphProto(node=[node]))
        holder, part = {
            "initializer": (model.graph.initializer, tensor),
            "attribute": (model.graph.node, node),
            "branch": (model.graph.node, branch),
            "function": (model.functions, onnx.FunctionProto(node=[node])),
            "sparse": (model.graph.sparse_initializer, onnx.SparseTensorProto(values=tensor)),
        }[place]
        holder.append(part)
        return model.SerializeToString()

    with pytest.raises(rnnx.BundleError, match=r"model\.onnx .* refers to another file"):
        rnnx.load(resealed(FROZEN, tmp_path / "m", model=edit))


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("limits max_length", -1, "'max_length' must be a whole number"),
        ("limits min_length", 17, "'min_length' must be a whole number from 1 to 16"),
        ("padding pad_to", 2**40, "'pad_to' must be"),
        ("inputs 0 batch_axis", 2, "tensor 'ids': 'batch_axis' must be"),
        ("inputs 0 time_axis", 0, "axes are the same"),
        ("inputs 0 pad_value", 1e30, "cannot hold the 'pad_value'"),
        ("inputs 0 vocabulary", 5, "does not fit the tensor 'ids'"),
        ("inputs 1 measures", "time2", "no input has the time axis of 'lengths'"),
        ("outputs 0 shape", ["batch", 2**20, 2**20], "a size of shape"),
        ("outputs 0 name", "ids", "two tensors are named 'ids'"),
        ("outputs 1 steps", [1, 0, 0, 0], "'stride' must be"),
        ("outputs 1 steps", [1, 0, 1, -2], "give a length outside"),
        ("network vocabulary", 2**28, "'embedding' must be"),
        ("references 0 atol", {}, "'atol' must be a number"),
        ("labels", [1, 2], "must be text"),
        ("labels", ["only"], "must name each number"),
        ("parity", [[]], "no object"),
    ],
)
def test_a_strangers_sizes_are_checked_before_use(path, value, cause, tmp_path):
    def edit(manifest):
        *parents, last = (int(key) if key.isdigit() else key for key in path.split())
        functools.reduce(operator.getitem, parents, manifest)[last] = value

    with pytest.raises(rnnx.BundleError, match=cause):
        rnnx.load(resealed(FROZEN, tmp_path / "m", edit))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda data: data[:5], "no header"),
        (lambda data: b"\xff" * 8 + data[8:], "header is too long"),
        (lambda data: data[:-4], "'data_offsets' must be"),
        (lambda data: data + bytes(8), "after its last tensor"),
        (lambda data: data.replace(b'"F32"', b'"F64"', 1), "not as large as its shape"),
    ],
)
def test_a_strangers_tensors_are_checked_before_use(edit, cause, tmp_path):
    with pytest.raises(rnnx.BundleError, match=rf"weights\.safetensors cannot be read .*{cause}"):
        rnnx.load(resealed(FROZEN, tmp_path / "m", weights=edit))


def test_a_tokenizer_must_be_json_to_its_last_byte(tmp_path):
    with pytest.raises(rnnx.BundleError, match=r"tokenizer\.json cannot be read"):
        rnnx.load(resealed(FROZEN, tmp_path / "m", tokenizer=lambda data: data + b"\0\xff"))


def test_a_field_from_a_later_release_is_ignored(tmp_path):
    def edit(manifest):
        for part in (manifest, manifest["limits"], manifest["padding"], manifest["inputs"][0]):
            part["later"] = 1

    assert rnnx.load(resealed(FROZEN, tmp_path / "m", edit)).labels == ["first", "second"]
