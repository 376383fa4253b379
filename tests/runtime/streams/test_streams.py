"""Streams give what PyTorch gives for the whole sequence, on every engine that has them."""

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import rnnx
from rnnx.cli import main
from rnnx.runtime.engines.trt import builder

from support import stream_models, zoo
from support.bundle_edits import resealed
from support.reference import assert_close, run_row
from support.stream_models import MAX_LENGTH, assert_continues, chunk, steps
from support.tiers import slow_except

CASES = slow_except(
    ["tagger/cpu", "tagger/ort", "conditioned/ort", "stateful/ort", "cell/ort"],
    *("tagger/cpu", "tagger/ort", "cell/ort"),
)
CASES += [
    pytest.param(case, marks=pytest.mark.slow)
    for case in ("conditioned/trt", "conditioned/ort-cuda", "stateful/ort-cuda", "cell/trt")
]


@pytest.fixture(params=CASES)
def case(request, exported):
    name, engine = request.param.split("/")
    if engine in ("trt", "ort-cuda"):
        request.getfixturevalue("machine")
    with rnnx.load(stream_models.bundle(exported, name), engine, threads=1) as model:
        yield name, model


def test_any_chunks_in_any_company_give_the_whole_sequences_answer(case):
    name, model = case
    lengths = st.integers(1, 1 if name == "cell" else MAX_LENGTH)
    pushes = st.lists(st.dictionaries(st.integers(0, 9), lengths, min_size=1), max_size=5)

    @settings(max_examples=6)
    @given(pushes)
    def check(pushes):
        streams, done = [model.stream() for _ in range(10)], [0] * 10
        sequences = [steps(5 * MAX_LENGTH, seed) for seed in range(10)]
        for push in pushes:
            chunks = [chunk(name, sequences[i][done[i] :][:n]) for i, n in push.items()]
            if len(push) == 1:
                results = [streams[next(iter(push))].push(chunks[0].pop("x"), **chunks[0])]
            else:
                results = model.push([streams[i] for i in push], chunks)
            for (i, n), outputs in zip(push.items(), results, strict=True):
                assert_continues(name, outputs, sequences[i][: done[i] + n], done[i])
                done[i] += n

    check()


def test_a_state_is_saved_restored_and_reset(case):
    name, model = case
    x, stream = steps(3), model.stream()
    fresh = stream.state
    first = stream.push(chunk(name, x[:1]))
    saved = stream.state
    for array in [*first.values(), *stream.state.values()]:  # The caller owns these.
        array[...] = 9
    assert_continues(name, stream.push(chunk(name, x[1:2])), x[:2], 1)
    assert_continues(name, model.stream(state=saved).push(chunk(name, x[1:2])), x[:2], 1)
    stream.reset()
    for again in (stream, model.stream(state=fresh)):
        assert_continues(name, again.push(chunk(name, x[2:])), x[2:], 0)


def test_a_stream_of_single_pushes_may_outlast_the_longest_row(case):
    name, model = case
    x, stream, size = steps(3 * MAX_LENGTH), model.stream(), 1 if name == "cell" else MAX_LENGTH
    for start in range(0, 3 * size, size):
        inputs = chunk(name, x[start : start + size])
        assert_continues(name, stream.push(inputs.pop("x"), **inputs), x[: start + size], start)


def test_an_output_can_be_chosen_and_the_state_still_moves_on(case):
    name, model = case
    x, stream = steps(2), model.stream()
    assert list(stream.push(chunk(name, x[:1]), outputs=["y"])) == ["y"]
    assert_continues(name, model.push([stream], [chunk(name, x[1:])])[0], x, 1)


@pytest.mark.parametrize("name", ["tagger", "conditioned", "stateful"])
def test_streams_run_on_a_real_gpu(name, real_gpu, exported):
    if real_gpu == "cuda":
        pytest.skip("the engine cuda has no streams")
    with rnnx.load(stream_models.bundle(exported, name), real_gpu) as model:
        x, streams = steps(12), [model.stream(), model.stream()]
        model.push(streams, [chunk(name, x[:1]), chunk(name, x[:7])])
        results = model.push(streams, [chunk(name, x[1:]), chunk(name, x[7:])])
    for start, outputs in zip((1, 7), results, strict=True):
        assert_continues(name, outputs, x, start)


@pytest.fixture
def tagger(exported):
    return stream_models.bundle(exported, "tagger")


@pytest.mark.parametrize("engines", [("cpu", "ort"), ("ort", "cpu")], ids="-".join)
def test_a_state_goes_on_in_another_engine_by_way_of_a_file(engines, tagger, bundle, tmp_path):
    def moved(path, head):
        stream = rnnx.load(path, engines[0]).stream()
        stream.push(head)
        np.savez(tmp_path / "state", **stream.state)
        with np.load(tmp_path / "state.npz") as saved:
            return rnnx.load(path, engines[1]).stream(state=saved)

    x, ids = steps(9), np.arange(9)
    assert_continues("tagger", moved(tagger, x[:4]).push(x[4:]), x, 4)
    scores = moved(bundle("rnn-forward-ids"), ids[:4]).push(ids[4:])["scores"]
    assert_close(scores, run_row(zoo.module("rnn-forward-ids"), ids)["scores"])


@pytest.mark.parametrize(
    "form",
    [
        list,
        np.stack,
        lambda rows: np.float64(rows),
        lambda rows: torch.tensor(np.stack(rows)),
        lambda rows: [row.tolist() for row in rows],
        lambda rows: {"x": rows},
        lambda rows: rnnx.Ragged(np.concatenate(rows), range(0, 31, 3)),
    ],
)
def test_chunks_take_the_forms_that_rows_do(form, tagger):
    model, sequences = rnnx.load(tagger), [steps(6, seed) for seed in range(10)]
    streams = [model.stream() for _ in sequences]
    for start in (0, 3):
        results = model.push(iter(streams), form([x[start : start + 3] for x in sequences]))
        for x, outputs in zip(sequences, results, strict=True):
            assert_continues("tagger", outputs, x[: start + 3], start)


@pytest.mark.parametrize("engine", ["cpu", "ort"])
def test_one_chunk_may_be_strided_read_only_unaligned_or_of_another_type(engine, tagger):
    x, stream = steps(12), rnnx.load(tagger, engine).stream()
    forms = [
        np.asfortranarray,
        lambda part: np.frombuffer(part.tobytes(), np.float32).reshape(2, 5),
        lambda part: np.frombuffer(b"." + part.tobytes(), np.float32, offset=1).reshape(2, 5),
        lambda part: part.astype(">f4"),
        np.float64,
        torch.tensor,
    ]
    for start, form in zip(range(0, 12, 2), forms, strict=True):
        assert_continues("tagger", stream.push(form(x[start : start + 2])), x[: start + 2], start)


@pytest.mark.parametrize("engine", ["cpu", "ort"])
def test_a_model_with_a_window_takes_whole_frames(engine, tagger, tmp_path):
    framed = resealed(tagger, tmp_path / "m", lambda manifest: manifest["stream"].update(frame=4))
    model, x = rnnx.load(framed, engine), steps(12)
    stream = model.stream()
    with pytest.raises(rnnx.InputError, match="length, 6, is not a whole number of frames of 4"):
        stream.push(x[:6])
    with pytest.raises(rnnx.InputError, match=r"row 1: .* 5, is not a whole number of frames"):
        model.push([stream, model.stream()], rnnx.Ragged(x[:9], [0, 4, 9]))
    stream.push(x[:8])
    assert_continues("tagger", stream.push(x[8:]), x, 8)


@pytest.mark.slow
def test_trt_takes_the_plans_for_streams_from_its_folder(machine, tagger, tmp_path, monkeypatch):
    for flags in [], ["--streams"]:
        arguments = ["build", str(tagger), "--out-dir", str(tmp_path), "--profile", "4x16", *flags]
        assert CliRunner().invoke(main, arguments).exit_code == 0
    monkeypatch.delattr(builder, "compile_plan")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    with rnnx.load(tagger, "trt", plan=tmp_path) as model, model.stream() as stream:
        stream.push((x := steps(5))[:2])
        assert_continues("tagger", stream.push(x[2:]), x, 2)
