"""The cuda engine's own promises, on the emulator. The conformance suite has its answers."""

import gc
import heapq
import itertools
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import rnnx
from rnnx.models import Rnn
from rnnx.runtime.bundle.reader import read_bundle
from rnnx.runtime.engines.base import Options

from support import cuda_emulator, zoo
from support.bundle_edits import resealed, wrong_weights
from support.cuda_emulator import PER_STEP, SMALL, TOO_OLD
from support.reference import assert_matches
from support.tiers import in_fp32_and_fp16


@pytest.fixture
def gpu(emulator, monkeypatch):
    for name, value in cuda_emulator.environment(emulator).items():
        monkeypatch.setenv(name, value)
    return cuda_emulator.controls(emulator)


def test_auto_leaves_it_alone_and_says_why(gpu, bundle):
    model = rnnx.load(bundle("attbilstm-ids"))
    assert model.engine == "cpu"
    assert "not yet run on a real GPU" in model.passed_over["cuda"]


@pytest.mark.parametrize(("device", "cause"), [(TOO_OLD, "sm_70 is too old"), (9, "no GPU 9")])
def test_a_gpu_that_cannot_serve_is_named(device, cause, gpu, bundle):
    with pytest.raises(rnnx.EngineError, match=f"engine cuda is unavailable: .*{cause}"):
        rnnx.load(bundle("bigru"), "cuda", device=device)


def test_the_check_at_load_refuses_wrong_answers(gpu, bundle, tmp_path):
    with pytest.raises(rnnx.EngineError, match="fails the bundle's reference check"):
        rnnx.load(resealed(bundle("attbilstm-ids"), tmp_path / "m", weights=wrong_weights), "cuda")


@pytest.mark.parametrize(
    "edit",
    [
        "/The new state is complete/d",
        "s/steps = a.rows.tile . Rows..length/& - 1/",
        "s/fold(s.1., s.3., 2)/fold(s[3], s[1], 2)/",  # Only a tile of rows comes here.
    ],
)
def test_a_wrong_kernel_is_caught(edit, gpu, bundle, cache, monkeypatch):
    monkeypatch.setenv("RNNX_EMULATOR_EDIT", edit)
    with pytest.raises(rnnx.EngineError, match="fails the bundle's reference check"):
        rnnx.load(bundle("attbilstm-ids"), "cuda")


@pytest.mark.parametrize(
    ("edit", "model", "device"),
    [
        ("/The new state is complete/d", ("bigru", "fp32"), 0),
        ("s/odd ? other : first/first/", ("rnn-bidirectional", "fp16"), SMALL),
    ],
)
@pytest.mark.slow
def test_a_wrong_exchange_in_a_cluster_is_caught(edit, model, device, emulator, bundle, tmp_path):
    """This needs a process of its own, since the emulator aborts on a broken rule of a barrier."""
    path = bundle(*model)
    command = [sys.executable, "-m", "rnnx", "verify", path, "--engine=cuda", f"--device={device}"]
    changes = {"RNNX_CUDA_LIBRARIES": str(emulator), "XDG_CACHE_HOME": str(tmp_path)}
    environment = os.environ | changes | {"RNNX_EMULATOR_EDIT": edit}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert re.search("emulator: .*mbarrier|check failed on cuda", done.stderr), done.stderr


@pytest.mark.parametrize(("name", "clusters"), [("bigru-tagger-ids", 4), ("bigru", 2)])
def test_each_tile_goes_to_the_first_cluster_that_is_free(name, clusters, gpu, bundle):
    model = rnnx.load(bundle(name), "cuda")
    lengths = np.random.default_rng(0).lognormal(2, 0.7, 61).astype(int) + 1
    rounds = np.sort(lengths)[::-4] + 1  # A tile has four rows, and one round for its first state.
    ends = [0] * clusters
    for tile in rounds:
        heapq.heapreplace(ends, ends[0] + tile)
    gpu.emulator_most_rounds()
    rows = zoo.rows_for(zoo.module(name), lengths)
    assert_matches(zoo.module(name), rows, model.run(rows))
    assert gpu.emulator_most_rounds() == max(ends) < rounds[::clusters].sum()


@pytest.mark.parametrize("device", [SMALL, PER_STEP])
@pytest.mark.parametrize(("name", "precision"), in_fp32_and_fp16(zoo.MODELS, zoo.MODELS))
def test_smaller_chips_give_the_same_answers(device, precision, name, gpu, bundle):
    model = rnnx.load(bundle(name, precision), "cuda", device=device)
    assert "per-step" in repr(model) or device != PER_STEP
    rows = zoo.rows_for(zoo.module(name), [7, 1, 12, 3, 12, 5] * 2)
    assert_matches(zoo.module(name), rows, model.run(rows), half=precision == "fp16")


@pytest.mark.parametrize(("name", "launches"), [("attbilstm-ids", 2), ("bigru", 3), ("wide", 3)])
def test_a_one_layer_model_takes_three_launches_at_most(name, launches, gpu, bundle, exported):
    if name == "wide":
        torch.manual_seed(0)
        module = Rnn(2, 64, 1, 3, True, vocab_size=140_000)
        path = exported("wide", module, max_length=8)
    else:
        module, path = zoo.module(name), bundle(name)
    model = rnnx.load(path, "cuda")
    for lengths in [[1], [8, 3] * 20]:
        before = gpu.emulator_launches()
        model.run(zoo.rows_for(module, lengths))
        assert gpu.emulator_launches() - before == launches


def test_the_workspace_follows_the_real_tokens(gpu, bundle):
    gc.collect()  # Or an earlier test's models could be freed while this one counts bytes.
    used = []
    for lengths in [[300] + [1] * 2000, [23] * 100]:
        before = gpu.emulator_device_bytes()
        with rnnx.load(bundle("bigru-tagger-ids"), "cuda") as model:
            model.run(zoo.rows_for(zoo.module("bigru-tagger-ids"), lengths))
            used.append(gpu.emulator_device_bytes() - before)
    assert used[1] <= used[0] < 1.25 * used[1]


@pytest.mark.parametrize(
    ("name", "device"), [("bigru-tagger-ids", 0), ("rnn-forward-ids", PER_STEP)]
)
def test_any_call_may_fail_and_nothing_leaks(name, device, gpu, bundle):
    opened, options = read_bundle(bundle(name)), Options.checked(device=device)
    rows = zoo.rows_for(zoo.module(name), [2, 3])
    gc.collect()  # Or an earlier test's models could be freed while this one counts objects.
    before = gpu.emulator_objects()
    for calls in itertools.count():
        model, failure = None, ""
        gpu.emulator_fail_after(calls)
        try:
            model = rnnx.Model(opened, "cuda", options)
            model.run(rows)
        except rnnx.EngineError as error:
            failure = str(error)
        reached = gpu.emulator_fail_after(-1) < 0
        assert ("out of memory" in failure) == reached
        if model:
            assert_matches(zoo.module(name), rows, model.run(rows))
            model.close()
        assert gpu.emulator_objects() == before
        if not reached:
            break
    assert calls > 50


def test_kernels_are_cached_and_compiled_again_if_damaged(gpu, bundle, cache, monkeypatch):
    path = bundle("bigru-tagger-ids")
    rnnx.load(path, "cuda")
    monkeypatch.setenv("RNNX_EMULATOR_FLAGS", "--no-such-flag")
    rnnx.load(path, "cuda")
    entry = next(cache.glob("*.cuda"))
    entry.write_bytes(entry.read_bytes()[:-1])
    with pytest.raises(rnnx.EngineError, match=r"(?s)cannot compile for sm_90.*no-such-flag"):
        rnnx.load(path, "cuda")
    monkeypatch.delenv("RNNX_EMULATOR_FLAGS")
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))  # Nothing can be written under a file.
    assert np.isfinite(rnnx.load(path, "cuda").run([[1]])["scores"]).all()
