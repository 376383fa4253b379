"""Real TensorRT builds, which need no GPU. Nothing here executes a plan."""

import logging
import shutil
import signal
import subprocess
import sys

import onnx
import pytest

import rnnx
from rnnx.runtime.bundle.reader import read_bundle
from rnnx.runtime.engines.trt import builder, trial
from rnnx.runtime.engines.trt.plan_files import build_plans

from support.bundle_edits import resealed, unknown_operator

pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def compiles(caplog):
    """How often the builder has run."""
    caplog.set_level(logging.INFO, "rnnx")
    return lambda: caplog.text.count("compiling with")


def build_plan(opened, out=None, **options):
    """Builds only the dynamic plan, and returns its path."""
    (built,) = build_plans(opened, out, **{"profiles": [(16, 300)]} | options)
    return built.path


def test_out_gets_one_plan_that_holds_the_weights_and_takes_every_shape(bundle, tmp_path):
    opened = read_bundle(bundle("default-attbilstm"))
    (built,) = build_plans(opened, tmp_path / "m.plan")
    assert built.path.read_bytes().startswith(b"vtrt")  # This is how an RTX plan begins.
    assert built.size == built.path.stat().st_size > len(opened.files["model.onnx"])
    assert "256x128, 64x512, 8x4096" in built.shapes
    assert [path.name for path in tmp_path.iterdir()] == ["m.plan"]


def test_out_dir_gets_the_whole_set_in_place_of_an_earlier_one(bundle, tmp_path):
    for name in "steps-7.plan", "dynamic.plan", "notes.txt":
        (tmp_path / name).write_text("old")
    built = build_plans(read_bundle(bundle("bigru")), out_dir=tmp_path)
    names = ["dynamic.plan", *(f"steps-{steps}.plan" for steps in (16, 32, 64, 128))]
    assert [each.path.name for each in built] == names
    assert {path.name for path in tmp_path.iterdir()} == {*names, "notes.txt"}
    assert all(each.path.read_bytes().startswith(b"vtrt") for each in built)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"out_dir": "."}, "holds mine.plan, which would be loaded"),
        ({"out_dir": "mine.plan"}, "not a folder"),
        ({"out_dir": "m"}, "inside a bundle"),
        ({"out_dir": "m/plans"}, "inside a bundle"),
        ({"out": "."}, "use --out-dir"),
        ({"out": "a.plan", "out_dir": "b"}, "not both"),
    ],
)
def test_a_wrong_destination_is_refused_before_any_work(options, cause, bundle, tmp_path, compiles):
    opened = read_bundle(shutil.copytree(bundle("bigru"), tmp_path / "m"))
    (tmp_path / "mine.plan").write_text("mine")
    with pytest.raises(rnnx.InputError, match=cause):
        build_plans(opened, **{key: tmp_path / name for key, name in options.items()})
    assert (compiles(), (tmp_path / "mine.plan").read_text()) == (0, "mine")


def frozen_time(data):
    model = onnx.load_from_string(data)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 999
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("edit", "reason"),
    [(unknown_operator, "cannot parse.*NoSuchOperator"), (frozen_time, "cannot build.*999")],
)
def test_a_refusal_gives_tensorrts_reason_and_keeps_the_old_plan(edit, reason, bundle, tmp_path):
    broken = resealed(bundle("attbilstm-ids"), tmp_path / "m", tensorrt=edit)
    (tmp_path / "m.plan").write_text("old")
    with pytest.raises(rnnx.EngineError, match=f"(?s){reason}"):
        build_plan(read_bundle(broken), tmp_path / "m.plan")
    assert (tmp_path / "m.plan").read_text() == "old"


@pytest.mark.slow
def test_a_trial_in_its_own_process_gives_the_reason_or_is_stopped(bundle, tmp_path, monkeypatch):
    broken = read_bundle(
        resealed(bundle("attbilstm-ids"), tmp_path / "m", tensorrt=unknown_operator)
    )
    assert "NoSuchOperator" in trial.why_not_buildable_apart(broken)
    monkeypatch.setattr(trial, "SECONDS", 0.01)
    with pytest.raises(TimeoutError, match="did not finish"):
        trial.why_not_buildable_apart(broken)


@pytest.mark.parametrize("out", ["m/model.onnx", "m/sub/x", "absent/../m/model.onnx", "link/sub/x"])
def test_a_plan_never_goes_into_a_bundle(out, bundle, tmp_path):
    path = shutil.copytree(bundle("bigru"), tmp_path / "m")
    (tmp_path / "link").symlink_to(path)
    with pytest.raises(rnnx.InputError, match="inside a bundle"):
        build_plan(read_bundle(path), tmp_path / out)


def test_a_plan_is_written_where_it_was_checked_and_not_through_a_link(bundle, tmp_path):
    path = shutil.copytree(bundle("bigru"), tmp_path / "m")
    (tmp_path / "x").symlink_to(path / "model.onnx")
    assert build_plan(read_bundle(path), path / "absent/../../x") == tmp_path / "x"
    assert not (path / "absent").exists()
    read_bundle(path)


@pytest.mark.parametrize("at", ["compiling with", "  %.0f s"])
def test_ctrl_c_cancels_a_build_and_is_raised(at, bundle, cache, monkeypatch, capfd):
    opened, handler, lines = read_bundle(bundle("bigru")), signal.getsignal(signal.SIGINT), []

    def info(line, *_):
        lines.append(line)
        if line.startswith(at):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(builder, "_PROGRESS_SECONDS", 0)
    monkeypatch.setattr(builder._log, "info", info)
    with pytest.raises(KeyboardInterrupt):
        build_plan(opened)
    assert len(lines) < 5
    assert "Exception caught" not in capfd.readouterr().err
    assert not list(cache.glob("*.plan"))
    assert signal.getsignal(signal.SIGINT) is handler


def test_without_tensorrt_the_error_says_what_to_install(bundle, monkeypatch):
    for name in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(rnnx.EngineError, match="pip install tensorrt-rtx"):
        build_plan(read_bundle(bundle("bigru")))


def test_a_long_build_shows_its_progress(bundle, cache, compiles, caplog, monkeypatch):
    monkeypatch.setattr(builder, "_PROGRESS_SECONDS", 0)
    build_plan(read_bundle(bundle("bigru")))
    assert "s: Building engine, 1 of " in caplog.text


def test_a_plan_is_compiled_once_for_each_graph_profiles_and_settings(
    bundle, cache, compiles, monkeypatch
):
    opened = read_bundle(bundle("bigru"))
    first = build_plan(opened)
    assert (build_plan(opened), compiles()) == (first, 1)
    others = [
        build_plan(opened, profiles=[(2, 9)]),
        build_plan(read_bundle(bundle("bigru", "fp16"))),
    ]
    monkeypatch.setattr(builder, "SETTINGS", "others")
    assert len({first, *others, build_plan(opened)}) == compiles() == 4


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1], lambda b: b[:900] + b"?" + b[901:], bytes.upper]
)
def test_a_damaged_plan_is_compiled_again(damage, bundle, cache, compiles):
    path = build_plan(opened := read_bundle(bundle("bigru")))
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert build_plan(opened).read_bytes() != damaged
    assert compiles() == 2


def test_processes_that_start_together_compile_once(bundle, cache, tmp_path):
    command = [sys.executable, "-m", "rnnx", "build", bundle("bigru"), "--out"]
    outs = [tmp_path / f"{index}.plan" for index in range(3)]
    started = [subprocess.Popen([*command, out], stderr=subprocess.PIPE) for out in outs]
    assert sum(b"compiling with" in process.communicate()[1] for process in started) == 1
    assert len({out.read_bytes() for out in outs}) == 1
    assert sorted(path.suffix for path in cache.iterdir()) == [".lock", ".plan", ".sha256"]


def test_a_cache_that_cannot_be_written_is_a_warning(bundle, cache, tmp_path, caplog):
    cache.parent.write_text("a file")
    assert build_plan(read_bundle(bundle("bigru")), tmp_path / "m.plan").stat().st_size
    assert "set XDG_CACHE_HOME" in caplog.text
    with pytest.raises(rnnx.InputError, match="cannot write"):
        build_plan(read_bundle(bundle("bigru")))
