"""Whatever goes wrong in a push has a clear error, and leaves every stream as it was."""

import copy
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import rnnx
from rnnx.runtime import native
from rnnx.runtime.bundle.reader import read_bundle
from rnnx.runtime.engines.base import Options
from rnnx.runtime.engines.ort import Graph
from rnnx.runtime.streams.carriers import FusedCarrier
from rnnx.runtime.verification import verify

from support import cuda_emulator, stream_models
from support.shared_data import ROOT
from support.stream_models import MAX_LENGTH, assert_continues, steps

X = steps(8)
BAD_CHUNKS = {
    "the chunk is empty": X[:0],
    "the chunk is empty; push": [],
    r"shape \[5\], not \[steps, 5\]; a chunk of one step": X[0],
    "a chunk has no batch axis": X[None],
    r"shape \[8, 4\]": X[:, :4],
    "past the bundle's limit of 16; push it in parts": steps(MAX_LENGTH + 1),
    "nan at step 1": np.float32([X[0], X[1] * np.nan]),
    "is past ±1e": X * np.float32(1e35),
    "give integers or floats": "text",
}


@pytest.fixture
def tagger(exported):
    return stream_models.bundle(exported, "tagger")


@pytest.fixture(params=["cpu", "ort"])
def model(request, tagger):
    with rnnx.load(tagger, request.param, threads=1) as opened:
        yield opened


@pytest.fixture
def pair(model):
    """Gives two streams that have taken three steps, and checks afterwards that they go on."""
    streams = [model.stream(), model.stream()]
    model.push(streams, [X[:3], X[:3]])
    yield streams
    for outputs in model.push(streams, [X[3:], X[3:]]):
        assert_continues("tagger", outputs, X, 3)


def test_a_bad_chunk_is_refused(model, pair):
    for cause, bad in BAD_CHUNKS.items():
        with pytest.raises(rnnx.InputError, match=cause) as alone:
            pair[0].push(bad)
        with pytest.raises(rnnx.InputError) as together:
            model.push(pair, [X, bad])
        assert str(together.value) == f"row 1: {alone.value}"


def test_bad_arguments_are_refused(model, pair, tagger):
    a, b = pair
    with model.stream() as closed:
        pass
    foreign = rnnx.load(tagger, model.engine).stream()
    for cause, arguments in {
        "row 2: the stream is given twice": ([a, b, a], [X] * 3),
        "row 1: the stream is another model's": ([a, foreign], [X, X]),
        "row 1: the stream is closed": ([a, closed], [X, X]),
        "row 1: give a stream from model.stream": ([a, None], [X, X]),
        "2 streams and 1 chunks": (pair, [X]),
        "0 streams and 1 chunks": ([], [X]),
        "give a list of streams, not Stream": (a, X),
        "give a list of streams, not set": ({a, b}, [X, X]),
        "x is missing; a push takes x": (pair,),
        "row 1: there is no input 'z'": (pair, [{"x": X}, {"z": X}]),
    }.items():
        with pytest.raises(rnnx.InputError, match=cause):
            model.push(*arguments)
    with pytest.raises(rnnx.InputError, match="there is no output 'z'"):
        a.push(X, outputs=["z"])
    with pytest.raises(rnnx.InputError, match=r"pass stream\.state"):
        copy.deepcopy(a)
    assert model.push([], []) == []


def test_a_model_with_no_time_axis_takes_one_row_and_not_its_state(exported):
    model = rnnx.load(stream_models.bundle(exported, "cell"))
    stream = model.stream(state={"h": np.zeros((1, 6))})  # This is the graph's shape.
    with pytest.raises(rnnx.InputError, match=r"shape \[1, 5\], not \[5\]; a chunk has no batch"):
        stream.push(X[:1])
    with pytest.raises(rnnx.InputError, match="the stream carries h"):
        stream.push(X[0], h=np.zeros(6))
    assert_continues("cell", model.push([stream], X[:1])[0], X[:1], 0)


@pytest.mark.parametrize("model", ["ort"], indirect=True)
def test_an_engine_that_fails_part_of_the_way_changes_no_stream(model, pair):
    real, calls = Graph.run, iter([None, rnnx.EngineError("it failed")])

    def fail_the_second_run(*arguments):
        if error := next(calls):
            raise error
        return real(*arguments)

    streams = pair + [model.stream() for _ in range(stream_models.MAX_BATCH)]
    with mock.patch.object(Graph, "run", fail_the_second_run), pytest.raises(rnnx.EngineError):
        model.push(streams, [X] * len(streams))


def test_a_bad_saved_state_is_refused(model):
    good = model.stream().state
    assert {name: array.shape for name, array in good.items()} == {
        "hidden.0": (6,),
        "hidden.1": (6,),
        "started": (1,),
    }
    for cause, bad in {
        "arrays by name, not list": list(good.values()),
        "lacks hidden.0": {},
        "has no state 'cell.0'": good | {"cell.0": np.zeros(6)},
        r"hidden.1 has shape \[7\], not \[6\]": good | {"hidden.1": np.zeros(7)},
        "not valid: in hidden.1, the value nan": good | {"hidden.1": np.full(6, np.nan)},
        "give integers or floats": good | {"started": ["yes"]},
    }.items():
        with pytest.raises(rnnx.InputError, match=cause):
            model.stream(state=bad)


def test_a_closed_stream_or_model_says_so(model):
    closed, orphan = model.stream(), model.stream()
    closed.close()
    closed.close()
    model.close()
    for stream, cause in (closed, "the stream is closed"), (orphan, "the model is closed"):
        for use in (lambda s: s.push(X), lambda s: s.state, lambda s: s.reset()):
            with pytest.raises(rnnx.Error, match=cause):
                use(stream)
    for use in (model.stream, lambda: model.push([orphan], [X])):
        with pytest.raises(rnnx.EngineError, match="the model is closed"):
            use()


def test_threads_that_share_streams_take_turns(model):
    # Every chunk is the same, so the answers depend only on how many pushes came before.
    a, b = model.stream(), model.stream()
    jobs = [
        lambda: model.push([a, b], [X[:1]] * 2)[0],
        lambda: model.push([b, a], [X[:1]] * 2)[1],
        lambda: a.push(X[:1]),
    ]
    expected = stream_models.whole("tagger", X[[0] * 6])["y"]
    with ThreadPoolExecutor(6) as pool:
        for _ in range(30):
            got = np.concatenate([out["y"] for out in pool.map(lambda job: job(), jobs * 2)])
            np.testing.assert_allclose(np.sort(got, 0), np.sort(expected, 0), atol=1e-5)
            a.reset()


def test_a_push_waits_for_a_stream_that_is_in_use(model):
    a, b = model.stream(), model.stream()
    with ThreadPoolExecutor(1) as pool:
        with b._turn():
            waiting = pool.submit(model.push, [a, b], [X[3:], X])
            with pytest.raises(TimeoutError):
                waiting.result(0.02)
            a.push(X[:3])  # The waiting push does not hold on to `a`.
        assert_continues("tagger", waiting.result()[0], X, 3)


def test_a_dropped_stream_frees_its_state(model):
    library = native.library()
    with mock.patch.object(library, "rnnx_stream_free", wraps=library.rnnx_stream_free) as free:
        streams = [model.stream() for _ in range(3)]
        free.reset_mock()
        model.push(streams, [X] * 3)
        dropped, closed = weakref.ref(streams[0]), streams.pop()
        closed.close()
        del streams
        assert (dropped(), free.call_count) == (None, 3 * (model.engine == "cpu"))


def test_a_model_that_cannot_stream_says_why(bundle):
    with pytest.raises(rnnx.InputError, match=r"cannot stream: .*bidirectional"):
        rnnx.load(bundle("bigru")).stream()
    with pytest.raises(rnnx.InputError, match=r"cannot stream: .*export it again"):
        rnnx.load(ROOT / "tests/frozen/format-1.rnnx").stream()


@pytest.mark.slow
def test_cuda_refuses_streams(tagger, emulator):
    with mock.patch.dict(os.environ, cuda_emulator.environment(emulator)):
        model = rnnx.load(tagger, "cuda")
    with pytest.raises(rnnx.EngineError, match="engine cuda cannot run streams; use trt"):
        model.stream()


def test_a_graph_that_loses_its_state_fails_its_check_when_a_stream_opens(tagger, tmp_path):
    model = rnnx.load(stream_models.with_swapped_states(tagger, tmp_path / "m"), "ort")
    for _ in range(2):
        with pytest.raises(rnnx.EngineError, match="fails the bundle's reference check as a"):
            model.stream()
    assert_continues("tagger", {"y": model.run([X])["y"][0]}, X, 0)


def test_kernels_that_lose_their_state_fail_their_check_too(tagger):
    def forgetful(self, held, batch, run=FusedCarrier.run):
        return run(self, [self.hold(self._initial) for _ in held], batch)[0], held

    with mock.patch.object(FusedCarrier, "run", forgetful), pytest.raises(rnnx.EngineError):
        rnnx.load(tagger, "cpu").stream()


def test_verify_checks_the_streams_too(exported, tmp_path):
    tagger, options = stream_models.bundle(exported, "tagger"), Options.checked()
    assert "and as a stream" in str(verify(read_bundle(tagger), "ort", options))
    swapped = stream_models.with_swapped_states(tagger, tmp_path / "m.rnnx")
    assert verify(read_bundle(swapped), "ort", options).failed == ["ort"]
