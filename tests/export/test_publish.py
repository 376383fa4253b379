import itertools
import os
import runpy
import shutil
import signal
import sys
import types
from dataclasses import replace

import onnx
import onnx.parser
import pytest
import torch

import rnnx
from rnnx.export import export_model, pipeline, publish
from rnnx.runtime.bundle.reader import read_bundle

from support import zoo
from support.shared_data import shared


@pytest.fixture
def old(bundle, tmp_path):
    return shutil.copytree(bundle("attbilstm-ids"), tmp_path / "m.rnnx")


@pytest.fixture
def new(bundle):
    return read_bundle(bundle("bigru"))


def publish_until_killed(new, out, calls):
    """Whether a child that publishes was killed, as it is at this many calls into the OS."""
    if child := os.fork():
        status = os.waitpid(child, 0)[1]
        assert status in (0, signal.SIGKILL)
        return bool(status)
    count, code = itertools.count(), 1

    def kill(frame, event, function):
        if event == "c_call" and function.__module__ in ("posix", "io") and next(count) == calls:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.setprofile(kill)
        publish.publish(new, out)
        code = 0
    finally:
        os._exit(code)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_moment_leaves_a_whole_bundle(old, new):
    seen, calls = set(), 0
    while publish_until_killed(new, old, calls):
        seen.add(read_bundle(old).manifest.model)
        calls += 3
    assert seen == {"attbilstm", "bigru"}


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_bundle_is_replaced_with_nothing_left_over(old, new, can_swap, monkeypatch):
    if not can_swap:  # A double of a file system without RENAME_EXCHANGE.
        libc = types.SimpleNamespace(renameat2=lambda *_: -1)
        monkeypatch.setattr(publish.ctypes, "CDLL", lambda _: libc)
    publish.publish(new, old)
    assert read_bundle(old) == new
    assert list(old.parent.iterdir()) == [old]


def test_a_bundle_that_the_runtime_cannot_read_replaces_nothing(old, new):
    before = read_bundle(old).manifest
    unreadable = replace(new, manifest=replace(new.manifest, labels=["too few"]))
    with pytest.raises(rnnx.BundleError, match=r"none was written.*'labels' must name") as error:
        publish.publish(unreadable, old)
    assert "copy the bundle" not in str(error.value)
    assert read_bundle(old).manifest == before
    assert list(old.parent.iterdir()) == [old]


def test_a_link_keeps_pointing_at_the_bundle(old, new, tmp_path):
    (tmp_path / "link").symlink_to(old)
    publish.publish(new, publish.checked_destination(tmp_path / "link"))
    assert (tmp_path / "link").is_symlink()
    assert read_bundle(old) == new


@pytest.mark.parametrize(
    "files",
    [
        {"notes.txt": "mine"},
        {"model.onnx": "mine"},
        {"manifest.json": '{"name": "a web app"}'},
        {"manifest.json": '{"format_version": 1}', "model.onnx": "mine"},
    ],
)
def test_a_folder_that_is_not_a_bundle_is_never_replaced(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(rnnx.InputError, match="not a bundle"):
        export_model(zoo.module("bigru"), tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_a_users_file_inside_a_bundle_is_not_lost(old, new):
    (old / "notes.txt").write_text("mine")
    with pytest.raises(rnnx.InputError, match=r"notes\.txt"):
        publish.publish(new, old)
    assert (old / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("out", ["file", "file/below"])
def test_a_file_in_the_way_is_named(new, tmp_path, out):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(rnnx.InputError, match="choose another --out"):
        publish.publish(new, tmp_path / out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        ("absent/../mine", "not a bundle"),
        ("loop", "levels of symbolic links"),
        ("loop/below", "levels of symbolic links"),
        ("m.rnnx/sub", "inside a bundle"),
        ("m.rnnx/sub/deeper", "inside a bundle"),
    ],
)
def test_the_real_destination_is_checked_before_the_export(old, tmp_path, monkeypatch, out, cause):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/data.txt").write_text("mine")
    (tmp_path / "loop").symlink_to("loop")
    before = set(tmp_path.rglob("*"))
    monkeypatch.delattr(pipeline, "BuiltInExport")
    with pytest.raises(rnnx.InputError, match=cause):
        export_model(zoo.module("bigru"), tmp_path / out)
    assert set(tmp_path.rglob("*")) == before


def test_the_path_that_was_written_is_returned(tmp_path):
    out = export_model(zoo.module("rnn-forward-ids"), tmp_path / "absent/../m", max_length=8)
    assert list(tmp_path.iterdir()) == [out]
    assert read_bundle(out).manifest.model == "rnn"


def test_the_advice_for_a_truncated_manifest_is_one_that_export_takes(old):
    os.truncate(old / "manifest.json", 100)
    with pytest.raises(rnnx.BundleError, match="export it to a new folder"):
        read_bundle(old)


def test_an_onnx_file_that_lists_an_input_as_an_output_gives_it_under_another_name(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]>
    g (float[batch, time, 4] x) => (float[batch, time, 4] y, float[batch, time, 4] x)
    { y = Relu(x) }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    options = {"axes": {"x": "batch,time"}, "max_batch": 4, "max_length": 8}
    model = rnnx.load(export_model(tmp_path / "m.onnx", tmp_path / "m", **options))
    outputs = {name: rows[0].tolist() for name, rows in model.run([[[1, -2, 3, 4]]]).items()}
    assert outputs == {"y": [[1, 0, 3, 4]], "x_out": [[1, -2, 3, 4]]}


@pytest.mark.slow
@torch.no_grad()
def test_a_fixed_window_through_unpadded_convolutions_loads(tmp_path):
    case = runpy.run_path(shared("fixed_window_steps.py", "cases"))
    module, (x,) = case["make"](), case["example"](2, 800)
    model = rnnx.load(export_model(module, tmp_path / "m", example=x, pad_to=800, max_batch=4))
    x[1, :, 400:] = 0
    whole, half = model.run([x[0].T.numpy(), x[1, :, :400].T.numpy()])["output"]
    assert whole == pytest.approx(module(x)[0].numpy(), abs=1e-5)
    assert half == pytest.approx(module(x[1:, :, :400])[0].numpy(), abs=1e-5)
    with pytest.raises(rnnx.InputError, match="too short for the model"):
        model.run([x[0, :, :20].T.numpy()])
