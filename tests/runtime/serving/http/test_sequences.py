"""Triton's sequence extension, on the real server."""

import numpy as np
import pytest
import torch
from tritonclient.http import InferenceServerClient

from support import zoo
from support.reference import assert_close, run_row
from support.served import (
    answer_on,
    held_pushes,
    in_thread,
    one_row,
    tensors,
    triton_inputs,
    until,
)
from support.user_models import KINDS

NAME = "rnn-forward-ids"
INFER = "/v2/models/m/infer"


def chunk(name, *ids, start=False, end=False, **more):
    place = {"sequence_id": name, "sequence_start": start, "sequence_end": end}
    return one_row(*ids) | {"parameters": place | more}


def assert_so_far(answer, *ids):
    assert_close(answer.outputs["scores"][0], run_row(zoo.module(NAME), np.array(ids))["scores"])


def assert_refused(answer, cause, status=400):
    assert (answer.status, cause in answer.json["error"]) == (status, True), answer.body


@pytest.fixture(scope="module")
def server(bundle):
    with in_thread({"m": bundle(NAME), "two-way": bundle("attbilstm-ids")}) as client:
        yield client


@pytest.mark.parametrize("binary", [True, False])
def test_tritonclient_interleaves_sequences_that_give_the_whole_runs_answer(server, binary):
    rows = dict(zip([7, "7", 2**64 - 1], zoo.rows_for(zoo.module(NAME), [9, 12, 4]), strict=True))
    with InferenceServerClient(server.url) as client:
        assert {"sequence", "sequence(string_id)"} <= {*client.get_server_metadata()["extensions"]}
        for part in range(3):
            for name, row in rows.items():
                pieces = np.array_split(row, 3)
                inputs = triton_inputs({"ids": pieces[part][None].astype(np.int32)}, binary)
                place = {"sequence_start": part == 0, "sequence_end": part == 2}
                got = client.infer("m", inputs, sequence_id=name, **place).as_numpy("scores")
                wanted = run_row(zoo.module(NAME), np.concatenate(pieces[: part + 1]))
                assert_close(got[0], wanted["scores"])
    assert server.metric("rnnx_open_streams", model="m") == 0


def test_a_model_that_passes_its_own_state_is_sent_only_its_steps(users_bundle):
    module, (tokens, hidden) = (
        KINDS["LanguageModel"].module(),
        KINDS["LanguageModel"].arguments(1, 7),
    )
    with torch.no_grad():
        wanted = module(tokens, 0 * hidden)[0].numpy()
    with in_thread({"m": users_bundle("LanguageModel")}, "ort") as server:
        got = []
        for index, steps in enumerate(np.array_split(tokens.numpy(), 3)):
            place = {"parameters": {"sequence_id": 1, "sequence_start": index == 0}}
            got.append(server.call(INFER, tensors(tokens=steps) | place).outputs["output_0"])
    assert_close(np.concatenate(got), wanted)


def test_only_a_start_opens_a_sequence_and_only_a_good_end_closes_it(server):
    assert_refused(server.call(INFER, chunk(1, 5)), "sequence 1 is not open")
    assert_refused(server.call(INFER, chunk(1, 50, start=True)), "outside the vocabulary")
    assert_refused(server.call(INFER, chunk(1, 5)), "sequence 1 is not open")
    assert_so_far(server.call(INFER, chunk(1, 5, start=True)), 5)
    assert_so_far(server.call(INFER, chunk(1, 6, start=True)), 6)
    assert_refused(server.call(INFER, chunk(1, 50, end=True)), "outside the vocabulary")
    assert_so_far(server.call(INFER, chunk(0, 9)), 9)
    assert_so_far(server.call(INFER, chunk(1, 7, 8, end=True)), 6, 7, 8)
    assert_refused(server.call(INFER, chunk(1, 5)), "sequence 1 is not open")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (chunk(-1, 5), "sequence_id must be"),
        (chunk(1.5, 5), "sequence_id must be"),
        (chunk(True, 5), "sequence_id must be"),
        (chunk("x" * 129, 5), "up to 128 characters"),
        (chunk("", 5, start=True), "need a sequence_id"),
        (chunk(2, 5, start="yes"), "must be true or false"),
        (chunk(2, 5, start=True) | tensors(ids=np.ones((2, 3), np.int32)), "one row, not 2"),
    ],
)
def test_a_bad_sequence_request_is_refused_with_its_cause(server, body, cause):
    assert_refused(server.call(INFER, body), cause)


def test_a_model_that_cannot_stream_says_why(server):
    assert_refused(
        server.call("/v2/models/two-way/infer", chunk(1, 5, start=True)), "bidirectional"
    )


def test_open_sequences_are_limited_and_idle_ones_expire(bundle):
    with in_thread({"m": bundle(NAME)}, max_streams=1, stream_timeout=1) as server:
        with held_pushes(server.app.endpoints[0].model) as runs:
            busy = server.start(INFER, chunk(1, 5, start=True))
            until(lambda: runs)
            late = server.call(INFER, chunk(1, 9, start=False, timeout=1_400_000))
            assert_refused(late, "timeout", 504)
            assert_refused(server.call(INFER, chunk(2, 5, start=True)), "--max-streams", 429)
        with busy:
            assert_so_far(answer_on(busy), 5)
        assert_so_far(server.call(INFER, chunk(1, 6)), 5, 6)
        until(lambda: server.metric("rnnx_open_streams") == 0)
        assert_refused(server.call(INFER, chunk(1, 7)), "expired after 1 idle seconds")
        assert_so_far(server.call(INFER, chunk(2, 5, start=True)), 5)
