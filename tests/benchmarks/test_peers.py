import contextlib
import logging
import subprocess
import sys
import types

import numpy as np
import pytest
import torch

import rnnx
from rnnx.benchmarks import benchmark, tuning
from rnnx.benchmarks.flops import multiply_adds
from rnnx.benchmarks.peers import cudnn, onnx_runtime, openvino, pytorch
from rnnx.benchmarks.timing import latencies
from rnnx.benchmarks.tuning import best_setting
from rnnx.benchmarks.workload import Workload
from rnnx.runtime.bundle.reader import read_bundle
from rnnx.runtime.errors import Unavailable

from support import zoo
from support.reference import assert_close, run_row


def first_output(name, row):
    return next(iter(run_row(zoo.module(name), row).values()))


@pytest.mark.parametrize("peer", [onnx_runtime, openvino, pytorch])
@pytest.mark.parametrize("name", zoo.MODELS)
@pytest.mark.parametrize("lengths", [[6, 4, 1], [3, 3]])
def test_every_method_of_a_peer_matches_the_equations(peer, name, lengths, bundle):
    opened = read_bundle(bundle(name))
    rows = zoo.rows_for(zoo.module(name), lengths)
    x = zoo.padded(rows, lengths[0], 0).astype(opened.manifest.sequence.dtype)
    for method in peer.methods(opened, 1)[1].values():
        for got, row in zip(method(x, np.int32(lengths))(), rows, strict=True):
            expected = first_output(name, row)
            assert_close(got[: len(expected)], expected)


def test_the_cudnn_peers_backward_direction_runs_on_a_stream_of_its_own(bundle, monkeypatch):
    log = []

    class Stream:
        """A test double of torch.cuda.Stream."""

        def __init__(self, _, name="second"):
            self.name = name

        def wait_stream(self, other):
            log.append(f"{self.name} waits for {other.name}")

    @contextlib.contextmanager
    def on_stream(stream):
        log.append(f"on {stream.name}")
        yield
        log.append("back")

    monkeypatch.setattr(torch.cuda, "Stream", Stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda index: Stream(index, "first"))
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    network = pytorch.Network(read_bundle(bundle("attbilstm-ids")))
    sides = network.layers[0].one_way
    for index, name in enumerate(["forward", "backward"]):
        sides[index] = lambda *x, run=sides[index], name=name: log.append(name) or run(*x)
    rows = zoo.rows_for(zoo.module("attbilstm-ids"), [5, 2])
    batch = pytorch.PaddedBatch(zoo.padded(rows, 5, 0), np.int32([5, 2]))
    scores = network.run(batch.x, batch, False, cudnn.TwoStreams(0))
    assert_close(scores.numpy(), [first_output("attbilstm-ids", row) for row in rows])
    assert log == [
        *("second waits for first", "on second", "backward", "back"),
        *("forward", "first waits for second"),
    ]


@pytest.mark.usefixtures("brief_tuning")
def test_a_peers_method_that_crashes_costs_only_that_method(bundle, monkeypatch):
    def methods(*arguments):
        return "Peer", {"broken": lambda *_: 1 / 0, **onnx_runtime.methods(*arguments)[1]}

    monkeypatch.setattr(openvino, "methods", methods)
    report = benchmark(bundle("rnn-forward-ids"), "cpu", batch_sizes=[256], seconds=0)
    assert "division by zero" in report["absent_peers"]["OpenVINO (broken) at batch 256"]
    assert report["results"][-1]["name"] == "Peer"


def test_a_peer_that_is_wrong_is_not_timed(bundle):
    opened = read_bundle(bundle("attbilstm-deep"))
    (method,) = onnx_runtime.methods(opened, 1)[1].values()
    ignores_lengths = {"fast": lambda x, lengths: method(x, np.full_like(lengths, x.shape[1]))}
    rows = zoo.rows_for(zoo.module("attbilstm-deep"), [1, 9])
    expected = [first_output("attbilstm-deep", row) for row in rows]
    with pytest.raises(rnnx.Error, match="disagrees"):
        best_setting("peer", ignores_lengths, opened.manifest, [rows], expected)


def test_candidates_take_turns_on_the_same_batches():
    log = []
    candidates = {n: lambda rows, n=n: lambda: log.append((n, rows[0])) for n in "ab"}
    latencies(candidates, Workload("", list(range(2000))), 256, seconds=0, threads=1)
    assert log[1::2] == [("a", 256), ("b", 256), ("b", 512), ("a", 512), ("a", 768), ("b", 768)]


@pytest.mark.usefixtures("brief_tuning")
def test_a_padded_bundle_is_benchmarked_and_pytorchs_threads_are_restored(exported):
    path = exported("bigru-padded", zoo.module("bigru"), pad_to=10)
    torch.set_num_threads(2)
    report = benchmark(path, "cpu", batch_sizes=[128], seconds=0)
    assert [result["peer"] for result in report["results"]] == [False, True, True, True]
    assert torch.get_num_threads() == 2
    torch.set_num_threads(1)


def test_importing_openvino_loads_no_telemetry_and_opens_no_socket():
    code = (
        "import sys\n"
        "def refuse(event, _):\n"
        "    if event.startswith(('socket.', 'urllib.', 'os.fork')): raise SystemExit(event)\n"
        "from rnnx.benchmarks.peers.openvino import import_openvino\n"
        "sys.addaudithook(refuse)\n"
        "import_openvino().Core()\n"
        "print([name for name in sys.modules if 'openvino_telemetry' in name or '.ovc' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.usefixtures("brief_tuning")
def test_a_wrong_openvino_is_left_out_with_the_reason(bundle, monkeypatch):
    monkeypatch.setattr(openvino, "flip_for", lambda rows, time: np.zeros((time, len(rows)), "i4"))
    report = benchmark(bundle("rnn-forward-ids"), "cpu", batch_sizes=[256], seconds=0)
    assert "disagrees" in report["absent_peers"]["OpenVINO at batch 256"]
    assert len(report["results"]) == 3


@pytest.mark.usefixtures("brief_tuning")
def test_an_int8_bundle_meets_the_int8_peer_and_the_others_stay_exact(bundle, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    path = bundle("rnn-forward-ids", "int8")
    ours, *peers = benchmark(path, "cpu", batch_sizes=[256], seconds=0)["results"]
    assert [peer["name"].endswith("int8") for peer in peers] == [False, False, False, True]
    assert not any(result["fastest_fp32_peer"].endswith("int8") for result in (ours, *peers))
    assert not logging.root.handlers
    rounded = onnx_runtime.int8_methods(read_bundle(path), 1)[1]
    monkeypatch.setattr(pytorch, "methods", lambda *_: ("a peer in fp32", rounded))
    monkeypatch.setitem(tuning.TOLERANCES, "fp32", 1e-5)
    with pytest.raises(rnnx.Error, match=r"a peer in fp32 .* disagrees"):
        benchmark(path, "cpu", batch_sizes=[256], seconds=0)


def test_onnx_runtime_says_that_it_cannot_quantize_a_gru(bundle):
    with pytest.raises(Unavailable, match="cannot quantize a GRU"):
        onnx_runtime.int8_methods(read_bundle(bundle("bigru")), 1)


@pytest.mark.parametrize("best", [2, 32, 256])
def test_a_hurried_search_finds_the_best_split_and_drops_a_slow_method(best, bundle, monkeypatch):
    clock, calls = [0.0], []
    monkeypatch.setattr(tuning, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))

    def method(slowness):
        def call(x):
            calls.append((slowness, len(x)))
            clock[0] += slowness * len(x) * (1 + abs(np.log2(len(x) / best)))
            return np.zeros((len(x), 1))

        return lambda x, lengths: lambda: call(x)

    manifest, rows = read_bundle(bundle("rnn-forward-ids")).manifest, [np.zeros(3)] * 256
    methods = {"slow": method(2), "fast": method(1)}
    found = best_setting("peer", methods, manifest, [rows], [np.zeros(1)] * 256, budget=0)
    assert (found.method_name, found.max_rows) == ("fast", best)
    assert {rows for slowness, rows in calls if slowness == 2} == {32}


def test_only_the_arithmetic_that_is_done_is_counted():
    layer = {"cell": "lstm", "hidden": 8, "directions": 2, "merge": "concat"}
    network = {"input_size": 5, "layers": [layer], "head": "final", "linear": 3}
    looked_up, projection = 64 * 8 * (10 - 2) + 2 * 16 * 3, 64 * 5 * 10
    assert multiply_adds(network, rows=2, tokens=10) == looked_up + projection
    assert multiply_adds(network | {"vocabulary": 1 << 20}, 2, 10) == looked_up
    assert multiply_adds(network | {"vocabulary": 1 << 21}, 2, 10) == looked_up + projection
