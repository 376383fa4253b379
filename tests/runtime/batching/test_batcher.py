import asyncio
import concurrent.futures
import gc
import os
import pickle
import sys
import threading
import time
import weakref
from dataclasses import replace

import numpy as np
import pytest

import rnnx
from rnnx.runtime.bundle.manifest import Padding
from rnnx.runtime.bundle.reader import read_bundle
from rnnx.runtime.engines.base import Options

from support import zoo
from support.served import Tap, until

NAME = "attbilstm-ids"


@pytest.fixture
def model(bundle):
    return rnnx.load(bundle(NAME), "cpu", threads=1)


@pytest.fixture
def tap(model):
    return Tap(model)


def rows(*lengths, seed=0):
    return zoo.rows_for(zoo.module(NAME), lengths, seed)


def busy(tap, batcher):
    return tap.held(lambda: batcher.submit(rows(1)))


def assert_same(got, wanted):
    assert list(got) == list(wanted)
    for name in wanted:
        for mine, alone in zip(got[name], wanted[name], strict=True):
            np.testing.assert_array_equal(mine, alone)


def test_pickling_is_refused_with_the_remedy(model):
    remedy = "pickle the model, and make a batcher in each process"
    with rnnx.Batcher(model) as batcher, pytest.raises(rnnx.InputError, match=remedy):
        pickle.dumps(batcher)


def test_waiting_requests_of_any_lengths_share_a_run_and_keep_their_own_bits(model, tap):
    requests = [rows(3), rows(40, 1, seed=1), [], rows(7, seed=2)]
    with rnnx.Batcher(model) as batcher, busy(tap, batcher):
        futures = [batcher.submit(request) for request in requests]
    assert tap.runs == [[3, 40, 1, 7]]
    for request, future in zip(requests, futures, strict=True):
        assert_same(future.result(), model.run(request))


def test_a_callback_may_call_the_batcher_or_exit(model, tap):
    answers = []
    with rnnx.Batcher(model) as batcher:
        with busy(tap, batcher) as first:
            first.add_done_callback(lambda _: answers.append(batcher.run(rows(2), timeout=20)))
            first.add_done_callback(lambda _: sys.exit())
        answers.append(batcher.run(rows(2), timeout=20))
    assert len(answers) == 2
    for answer in answers:
        assert_same(answer, model.run(rows(2)))


def test_an_answer_is_no_view_of_its_neighbours_and_inputs_may_be_reused(bundle):
    model = rnnx.load(bundle("bigru"), "cpu", threads=1)
    tap, row = Tap(model), np.ones((3, 9), np.float32)
    wanted = model.run([row])
    with rnnx.Batcher(model) as batcher, tap.held(lambda: batcher.submit([row])):
        future = batcher.submit([row])
        row[:] = np.nan
        batcher.submit([np.zeros((50, 9))])
    assert_same(future.result(), wanted)
    assert future.result()["features"][0].base is None


def test_when_idle_a_request_runs_at_once_on_its_own_thread(model, tap):
    threads = []
    tap.spoil = lambda *_: threads.append(threading.current_thread())
    with rnnx.Batcher(model) as batcher:
        batcher.run(rows(4))
        batcher.run(rows(5), timeout=30)
    assert tap.runs == [[4], [5]]
    assert threads[0] is threading.current_thread()


def test_a_run_keeps_to_the_budget_and_a_long_row_to_its_turn(model, tap):
    with rnnx.Batcher(model, max_tokens=10) as batcher, busy(tap, batcher):
        for length in (4, 5, 2, 200, 1, 9, 1):
            batcher.submit(rows(length))
    assert tap.runs == [[4, 5], [2], [200], [1, 9], [1]]


def test_a_request_over_the_budget_takes_turns_with_the_others(model, tap):
    large = rows(6, 4, 30, 7, 2, 3)
    with rnnx.Batcher(model, max_tokens=10) as batcher, busy(tap, batcher):
        future = batcher.submit(large)
        batcher.submit(rows(1))
    assert tap.runs == [[6, 4], [1], [30], [7, 2], [3]]
    assert_same(future.result(), model.run(large))


def test_fixed_padding_counts_against_the_budget(bundle):
    source = read_bundle(bundle(NAME))
    fixed = replace(source.manifest, padding=Padding(ignored=True, pad_to=8))
    model = rnnx.Model(replace(source, manifest=fixed), "cpu", Options.checked(1))
    tap, request = Tap(model), rows(1, 2, 3)
    with rnnx.Batcher(model, max_tokens=17) as batcher:
        got = batcher.run(request)
    assert tap.runs == [[8, 8], [8]]
    assert_same(got, model.run(request))


def test_a_full_queue_refuses_at_once_and_cancelling_makes_room(model, tap):
    with rnnx.Batcher(model, max_queue=2) as batcher, busy(tap, batcher):
        first, _ = batcher.submit(rows(2)), batcher.submit(rows(3))
        with pytest.raises(rnnx.OverloadError, match="full"):
            batcher.run(rows(4))
        assert first.cancel()
        assert concurrent.futures.wait([first], 0).done
        batcher.submit(rows(5))
    assert tap.runs == [[3, 5]]


def test_a_deadline_frees_the_caller_and_its_request_never_runs(model, tap):
    with rnnx.Batcher(model) as batcher, busy(tap, batcher):
        late = batcher.submit(rows(2), timeout=0.01)
        with pytest.raises(rnnx.DeadlineError):
            batcher.run(rows(3), timeout=0.02)
        with pytest.raises(TimeoutError):
            asyncio.run(batcher.run_async(rows(4), timeout=0.01))
        batcher.submit(rows(5), timeout=float("inf"))
    assert isinstance(late.exception(), rnnx.DeadlineError)
    assert tap.runs == [[5]]


def test_a_cancelled_coroutine_leaves_the_queue(model, tap):
    async def main(batcher):
        with busy(tap, batcher):
            tasks = [asyncio.create_task(batcher.run_async(rows(n))) for n in (2, 3)]
            await asyncio.sleep(0)
            tasks[0].cancel()
            await asyncio.wait(tasks[:1])
        return await tasks[1]

    with rnnx.Batcher(model) as batcher:
        got = asyncio.run(main(batcher))
    assert tap.runs == [[3]]
    assert_same(got, model.run(rows(3)))


@pytest.mark.parametrize("error", [rnnx.EngineError("no"), MemoryError()])
def test_a_bad_request_fails_alone_even_where_only_the_engine_finds_it(model, tap, error):
    def spoil(batch, _):
        if 13 in batch.tensors["ids"].lengths:
            raise error

    tap.spoil = spoil
    with rnnx.Batcher(model, max_tokens=40) as batcher, busy(tap, batcher):
        with pytest.raises(rnnx.InputError, match="row 1: token id 50"):
            batcher.submit([[1], [50]])
        good = [batcher.submit(rows(n)) for n in (2, 3)]
        bad = [batcher.submit(rows(13)), batcher.submit(rows(30, 13, 30, 30))]
        good.append(batcher.submit(rows(4)))
    assert all(isinstance(future.exception(), rnnx.EngineError) for future in bad)
    assert tap.runs.count([30]) == 1
    for length, future in enumerate(good, 2):
        assert_same(future.result(), model.run(rows(length)))


def test_threads_and_event_loops_share_one_batcher(model):
    requests = [rows(*range(1 + i % 9, 12), seed=i) for i in range(40)]
    wanted = [model.run(request) for request in requests]

    async def gathered():
        return await asyncio.gather(*map(batcher.run_async, requests))

    def caller(index):
        return asyncio.run(gathered()) if index % 2 else list(map(batcher.run, requests))

    with (
        rnnx.Batcher(model, max_tokens=50) as batcher,
        concurrent.futures.ThreadPoolExecutor(6) as pool,
    ):
        for results in pool.map(caller, range(12)):
            for got, alone in zip(results, wanted, strict=True):
                assert_same(got, alone)


def test_it_labels_text_as_the_model_does(bundle):
    model, texts = rnnx.load(bundle("default-attbilstm"), "cpu"), ["a <e1>b</e1> c", "d"]
    with rnnx.Batcher(model) as batcher:
        assert batcher.predict(texts, attention=True) == model.predict(texts, attention=True)
        assert asyncio.run(batcher.predict_async(texts)) == model.predict(texts)


def test_a_closed_batcher_refuses_and_a_forgotten_one_frees_its_model(bundle, monkeypatch):
    monkeypatch.setattr("rnnx.runtime.batching.scheduler._IDLE_SECONDS", 0.01)
    batcher = rnnx.Batcher(model := rnnx.load(bundle(NAME), "cpu"))
    batcher.close()
    with pytest.raises(rnnx.EngineError, match="closed"):
        batcher.run(rows(1))
    batcher, known = rnnx.Batcher(model), weakref.ref(model)
    for _ in range(2):  # Its thread ends between these.
        batcher.submit(rows(1)).result(30)
        time.sleep(0.05)
    del batcher, model
    until(lambda: gc.collect() >= 0 and known() is None)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_it_works_in_a_forked_child(model):
    with rnnx.Batcher(model) as batcher:
        wanted = batcher.run(rows(3), timeout=30)["scores"]
        if (child := os.fork()) == 0:
            try:
                os._exit(int((batcher.run(rows(3), timeout=20)["scores"] != wanted).any()))
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_bad_options_are_named(model):
    for options in ({"max_tokens": 0}, {"max_queue": 1.5}):
        with pytest.raises(rnnx.InputError, match=next(iter(options))):
            rnnx.Batcher(model, **options)
    for timeout in ("1", float("nan")):
        with pytest.raises(rnnx.InputError, match="timeout"):
            rnnx.Batcher(model).run(rows(1), timeout=timeout)
    with pytest.raises(rnnx.InputError, match=r"rnnx\.load"):
        rnnx.Batcher("m.rnnx")
