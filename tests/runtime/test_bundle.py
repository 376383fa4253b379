import json
import os
import shutil

import pytest

import rnnx

from bundle_edits import resealed
from reference import assert_close
from shared_data import ROOT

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
    (copy / "manifest.json").write_text('{"format_version": 2}')
    with pytest.raises(rnnx.BundleError, match=r"format version 2, newer .* upgrade rnnx"):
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
