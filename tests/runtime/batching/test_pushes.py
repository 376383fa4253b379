"""The batcher's merging of pushes to streams."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rnnx

from support import zoo
from support.reference import assert_close, run_row
from support.served import held_pushes, until

NAME = "rnn-forward-ids"


@pytest.fixture(params=["cpu", "ort"])
def model(request, bundle):
    with rnnx.load(bundle(NAME), request.param, threads=1) as opened:
        yield opened


def scores(ids):
    return run_row(zoo.module(NAME), np.array(ids))["scores"]


def test_waiting_pushes_share_runs_and_each_stream_keeps_its_order(model):
    a, b, c = (model.stream() for _ in range(3))

    async def push_all(batcher):
        with held_pushes(model) as runs:
            first = asyncio.ensure_future(batcher.push_async(c, [9]))
            await asyncio.to_thread(until, lambda: runs)
            later = [(a, [1, 2]), (a, [3]), ([a, b], [[4], [5, 6, 7]]), (b, [8]), (c, [10])]
            tasks = [asyncio.ensure_future(batcher.push_async(*each)) for each in later]
            plain = asyncio.ensure_future(batcher.run_async([[1, 1]]))
            await asyncio.sleep(0)
        return runs, await asyncio.gather(first, *tasks), await plain

    with rnnx.Batcher(model) as batcher:
        runs, (c1, a1, a2, (a3, b1), b2, c2), plain = asyncio.run(push_all(batcher))
    assert runs == [[c], [a, c], [a], [a, b], [b]]
    wanted = [[9], [1, 2], [1, 2, 3], [1, 2, 3, 4], [5, 6, 7], [5, 6, 7, 8], [9, 10]]
    for out, ids in zip([c1, a1, a2, a3, b1, b2, c2], wanted, strict=True):
        assert_close(out["scores"], scores(ids))
    assert_close(plain["scores"][0], scores([1, 1]))


def test_many_threads_each_get_their_own_streams_answers(model):
    def feed(batcher, seed):
        ids = np.random.default_rng(seed).integers(50, size=60)
        with model.stream() as stream:
            for chunk in np.array_split(ids, 10 + seed):
                out = batcher.push(stream, chunk)
        assert_close(out["scores"], scores(ids))

    with rnnx.Batcher(model, max_tokens=8) as batcher, ThreadPoolExecutor(8) as pool:
        list(pool.map(feed, [batcher] * 8, range(8)))


def test_a_push_that_times_out_has_not_run_and_one_that_has_begun_is_answered(model):
    begun, waiting = model.stream(), model.stream()
    with rnnx.Batcher(model) as batcher, ThreadPoolExecutor(1) as pool:
        with held_pushes(model) as runs:
            late = pool.submit(batcher.push, begun, [1], timeout=0.5)
            until(lambda: runs)
            with pytest.raises(rnnx.DeadlineError):
                batcher.push(waiting, [2], timeout=0.6)
            assert not late.done()
        assert_close(late.result()["scores"], scores([1]))
        assert_close(batcher.push(waiting, [3])["scores"], scores([3]))


def test_a_refused_push_changes_no_stream_and_fails_no_other_push(model):
    good, closed = model.stream(), model.stream()
    with rnnx.Batcher(model) as batcher, ThreadPoolExecutor(3) as pool:
        for streams, chunks, cause in [
            (good, [50], "outside the vocabulary"),
            ([good, closed], [[1], []], "row 1: .*empty"),
            ([good, good], [[1], [2]], "given twice"),
            (threading.Lock(), [1], "give a list of streams"),
        ]:
            with pytest.raises(rnnx.InputError, match=cause):
                batcher.push(streams, chunks)
        assert batcher.push([], []) == []
        with held_pushes(model) as runs:
            pool.submit(batcher.push, model.stream(), [1])
            until(lambda: runs)
            merged = [pool.submit(batcher.push, each, [4]) for each in (good, closed)]
            until(lambda: len(batcher.scheduler) == 2)
            closed.close()
        assert_close(merged[0].result()["scores"], scores([4]))
        with pytest.raises(rnnx.InputError, match="stream is closed"):
            merged[1].result()
