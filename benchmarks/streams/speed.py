"""Times one round of pushes, a chunk for every stream, in turns with plain ONNX Runtime."""

import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import rnnx
from rnnx.benchmarks.streams.subjects import Subject
from rnnx.benchmarks.timing import speedup, turns_within, wall_seconds
from rnnx.runtime.engines.ort import Graph
from rnnx.runtime.errors import EngineError
from rnnx.runtime.inputs.ragged import Array

EACH, BY_HAND = "ONNX Runtime, a call for each stream", "ONNX Runtime, batched by hand"
_TURN_SECONDS = 0.01
_CHECKED_ROUNDS = 3

# Pushes the next chunks, and returns the streams' answers in any form that NumPy can read.
Round = Callable[[], Any]


class Timing(NamedTuple):
    method: str
    microseconds: float  # For one stream's push.
    speedup: float  # Over a call for each stream.
    of_hand_batching: float | None


def time_streams(subject: Subject, count: int, seconds: float) -> tuple[str, list[Timing]]:
    """Returns the engine that `auto` chose, and each method's time. All must agree first."""
    chunks = np.random.default_rng(0).uniform(-0.5, 0.5, (count, *subject.chunk_shape))
    chunks = chunks.astype(np.float32)
    run = Graph(subject.graph, threads=1).session.run
    with rnnx.load(subject.bundle, threads=1) as model:
        rounds = {EACH: _call_for_each(subject, run, chunks)}
        if count == 1:
            stream, chunk = model.stream(), chunks[0]
            rounds["stream.push"] = lambda: [stream.push(chunk)]
        else:
            rounds[BY_HAND] = _batched_by_hand(subject, run, chunks)
            rounds["model.push, a list of chunks"] = _pushes(model, list(chunks))
            rounds["model.push, one array"] = _pushes(model, chunks)
        _check_agreement(subject, rounds, count, model.executor.manifest.outputs[0].name)
        times = _in_turns(rounds, seconds)
    return model.engine, [
        Timing(
            method,
            1e6 * float(np.median(own)) / count,
            speedup(own, times[EACH]),
            speedup(own, times[BY_HAND]) if BY_HAND in times else None,
        )
        for method, own in times.items()
    ]


def _pushes(model: rnnx.Model, chunks: Any) -> Round:
    streams = [model.stream() for _ in chunks]
    return lambda: model.push(streams, chunks)


def _feed(subject: Subject, chunks: Array) -> dict[str, Array]:
    """Returns the graph's inputs for some streams' first chunks, laid out before any timing."""
    x = np.ascontiguousarray(np.moveaxis(chunks, 0, subject.batch_axis))
    states = {
        name: np.zeros((before, len(chunks), after), np.float32)
        for name, (before, after) in subject.states.items()
    }
    return {subject.input: x, **states, **subject.constants}


def _caller(subject: Subject, run: Callable[..., Any], feeds: list[dict[str, Array]]) -> Round:
    first, *others = subject.states
    (second,) = others or [first]

    def call_each() -> list[Array]:
        answers = []
        for feed in feeds:
            results = run(None, feed)
            feed[first], feed[second] = results[1], results[-1]
            answers.append(results[0])
        return answers

    return call_each


def _call_for_each(subject: Subject, run: Callable[..., Any], chunks: Array) -> Round:
    return _caller(subject, run, [_feed(subject, chunk[None]) for chunk in chunks])


def _batched_by_hand(subject: Subject, run: Callable[..., Any], chunks: Array) -> Round:
    """Its streams stay in one batch for good, so it never gathers or scatters a state."""
    return _caller(subject, run, [_feed(subject, chunks)])


def _check_agreement(subject: Subject, rounds: dict[str, Round], count: int, output: str) -> None:
    for _ in range(_CHECKED_ROUNDS):
        answers = {}
        for method, one_round in rounds.items():
            got = [each[output] if isinstance(each, dict) else each for each in one_round()]
            if method == BY_HAND and subject.batch_axis:
                got = [got[0].reshape(-1, count).T]
            answers[method] = np.reshape(got, (count, -1))
            if not np.allclose(answers[method], answers[EACH], rtol=1e-3, atol=1e-4):
                raise EngineError(f"{subject.name}: {method} does not give ONNX Runtime's answers")


def _in_turns(rounds: dict[str, Round], seconds: float) -> dict[str, Array]:
    """Returns the mean seconds of a round as `[turn, 1]`. The order rotates at every turn."""
    repeats = {name: 1 + int(_TURN_SECONDS / wall_seconds(call)) for name, call in rounds.items()}
    samples: dict[str, list[list[float]]] = {name: [] for name in rounds}
    names = list(rounds)
    for _ in turns_within(seconds):
        for name in names:
            call = rounds[name]
            call()  # This brings its weights back into the cache.
            start = time.perf_counter()
            for _ in itertools.repeat(None, repeats[name]):
                call()
            samples[name].append([(time.perf_counter() - start) / repeats[name]])
        names.append(names.pop(0))
    return {name: np.array(times) for name, times in samples.items()}
