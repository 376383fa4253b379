"""The streams of the C interface. native/tests/soak_test.cpp tests its allocations and threads."""

import ctypes

import numpy as np
import pytest

import rnnx
from rnnx.runtime.inputs.ragged import Batch, Ragged

from support import c_api, stream_models
from support.bundle_edits import resealed
from support.stream_models import MAX_LENGTH, assert_continues, chunk, steps
from support.tiers import slow_except

CASES = ["tagger/cpu", "tagger/ort", "conditioned/ort", "stateful/ort", "cell/ort"]
X = steps(8)


@pytest.fixture
def tagger(exported):
    return stream_models.bundle(exported, "tagger")


def push(name, model, streams, parts, wanted=None):
    """Pushes these steps to each stream, and returns each stream's outputs."""
    chunks, tensors = [chunk(name, part) for part in parts], {}
    for key in chunks[0]:
        rows = [each[key] for each in chunks]
        per_step = rows[0].ndim == 2
        lengths = list(map(len, rows))
        tensors[key] = Ragged.of(np.concatenate(rows), lengths) if per_step else np.stack(rows)
    outputs = model.run(Batch(tensors, wanted=wanted), streams)
    return [{key: rows[row] for key, rows in outputs.items()} for row in range(len(streams))]


@pytest.mark.parametrize("case", slow_except(CASES, "tagger/cpu"))
def test_streams_give_the_whole_sequences_answer_and_their_state_is_pythons(
    case, exported, request
):
    name, engine = case.split("/")
    library = c_api.library(request.getfixturevalue("prefix") if engine == "ort" else None)
    path, rng = stream_models.bundle(exported, name), np.random.default_rng(0)
    model = c_api.Handle(library, path, engine)
    streams, done = [c_api.Stream(model) for _ in range(7)], np.zeros(7, int)
    sequences = [steps(5 * MAX_LENGTH, seed) for seed in range(7)]
    for wanted in None, ("y",), None:
        ends = done + rng.integers(1, 2 if name == "cell" else MAX_LENGTH, 7)
        parts = [x[start:end] for x, start, end in zip(sequences, done, ends, strict=True)]
        for row, outputs in enumerate(push(name, model, streams, parts, wanted)):
            if not wanted:
                assert_continues(name, outputs, sequences[row][: ends[row]], done[row])
        done = ends

    saved, x, start = streams[0].save(), sequences[0][: done[0] + 1], done[0]
    streams[0].reset()
    streams[1].restore(saved)
    again, moved = push(name, model, streams[:2], [x[:1], x[start:]])
    assert_continues(name, again, x[:1], 0)
    assert_continues(name, moved, x, start)

    described = [info.contents for info in model.info.states[: model.info.state_count]]
    record = [(s.name.decode(), "f4", tuple(s.item_shape[: s.item_rank])) for s in described]
    (fields,) = np.frombuffer(saved, record)
    in_python = rnnx.load(path, "ort").stream(state={key: fields[key] for key, *_ in record})
    assert_continues(name, in_python.push(chunk(name, x[start:])), x, start)


def test_a_refused_call_leaves_every_stream_as_it_was(tagger):
    model, other = (c_api.Handle(c_api.library(), tagger) for _ in range(2))
    a, b = c_api.Stream(model), c_api.Stream(model)
    push("tagger", model, [a, b], [X[:3]] * 2)
    for cause, (second, part) in {
        "row 1: the stream is given twice": (a, X),
        "row 1: the stream belongs to another model": (c_api.Stream(other), X),
        "row 1: the stream must not be NULL": (None, X),
        "row 1: the sequence is empty": (b, X[:0]),
        "row 1: its length, 17, is past": (b, steps(MAX_LENGTH + 1)),
        "row 1: 'x' holds inf": (b, np.full_like(X, np.inf)),
    }.items():
        with pytest.raises(c_api.Failure, match=cause) as refused:
            push("tagger", model, [a, second], [X, part])
        assert refused.value.status == c_api.INVALID_ARGUMENT
    with pytest.raises(c_api.Failure, match="has 52 bytes, not 48"):
        a.restore(a.save()[4:])
    with pytest.raises(c_api.Failure, match=r"the state 'hidden\.0' holds a value"):
        a.restore(b"\xff" * 52)
    assert model.library.rnnx_stream_reset(None) == c_api.INVALID_ARGUMENT
    assert model.library.rnnx_stream_save(a.handle, None, ctypes.c_size_t(52))
    model.close()  # The session and the streams keep the model alive.
    for outputs in push("tagger", model, [a, b], [X[3:]] * 2):
        assert_continues("tagger", outputs, X, 3)


def test_a_model_with_a_window_takes_whole_frames(tagger, tmp_path):
    framed = resealed(tagger, tmp_path / "m", lambda manifest: manifest["stream"].update(frame=4))
    model = c_api.Handle(c_api.library(), framed)
    stream = c_api.Stream(model)
    with pytest.raises(c_api.Failure, match="6, is not a whole number of frames of 4"):
        push("tagger", model, [stream], [X[:6]])
    assert model.info.frame == 4
    assert_continues("tagger", push("tagger", model, [stream], [X])[0], X, 0)


def test_a_model_that_cannot_stream_says_why(bundle):
    model = c_api.Handle(c_api.library(), bundle("bigru"))
    with pytest.raises(c_api.Failure, match=r"cannot stream: .*bidirectional") as refused:
        c_api.Stream(model)
    assert refused.value.status == c_api.UNAVAILABLE
    assert model.info.cannot_stream.decode() == str(refused.value)


def test_the_kernels_refuse_a_manifest_whose_states_are_not_theirs(tagger, tmp_path):
    def shrink(manifest):
        manifest["stream"]["lifted"][0]["shape"][1] = 2

    with pytest.raises(c_api.Failure, match="not those of its network"):
        c_api.Handle(c_api.library(), resealed(tagger, tmp_path / "m", shrink), "cpu")


@pytest.mark.slow
def test_a_graph_that_loses_its_state_fails_its_check_when_a_stream_opens(tagger, prefix, tmp_path):
    path = stream_models.with_swapped_states(tagger, tmp_path / "m")
    model = c_api.Handle(c_api.library(prefix), path, "ort")
    with pytest.raises(c_api.Failure, match="reference check as a stream") as refused:
        c_api.Stream(model)
    assert refused.value.status == c_api.CHECK_FAILED
