import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from rnnx.benchmarks.serving.processes import free_port, rnnx_serve

from support.served import HOST, Client, answer_on, one_row, request, tensors, until

INFER = "/v2/models/m/infer"


def children(process):
    return list(
        map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split())
    )


def refuses_connections(client):
    try:
        client.connect().close()
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_finishes_every_accepted_request(bundle, tmp_path, workers):
    other = tmp_path / "a b.rnnx"
    other.symlink_to(bundle("bigru"))
    with rnnx_serve(bundle("attbilstm-ids"), other, "--workers", workers) as running:
        client, process = Client(running.port), running.process
        # The first worker says so, and another may be ready before it.
        until(lambda: f"listening on http://127.0.0.1:{running.port}" in running.log.read_text())
        assert client.call("/v2/models/a%20b").json["name"] == "a b"
        assert "torch" not in Path(f"/proc/{process.pid}/maps").read_text()
        connections = [client.connect() for _ in range(24)]
        for connection in connections:
            connection.sendall(request(INFER, one_row(1)))
            assert answer_on(connection).status == 200
        assert client.metric("rnnx_requests_total", status="200") == 24
        refused = client.call(INFER, one_row(1) | {"parameters": {"sequence_id": 1}})
        assert (refused.status, "--workers 1" in refused.json["error"]) == (400, workers > 1)

        idle, unfinished, *queued = connections
        long = request(INFER, tensors(ids=np.ones((8, 300), np.int32), lengths=np.int32([300] * 8)))
        unfinished.sendall(long[:-5])
        for connection in queued:
            connection.sendall(long)
        process.terminate()
        until(lambda: refuses_connections(client))
        assert idle.recv(1) == b""
        unfinished.sendall(long[-5:])
        for connection in (unfinished, *queued):
            assert answer_on(connection).outputs["attention"].shape == (8, 300)
        assert process.wait(30) == 0
        assert "Traceback" not in running.log.read_text()


@pytest.mark.slow
def test_sigterm_finishes_the_requests_to_workers_that_are_still_loading(bundle):
    client = Client(free_port())
    options = ["--workers", "2", "--port", str(client.port)]
    command = [sys.executable, "-m", "rnnx", "serve", bundle("attbilstm-ids"), *options]
    with subprocess.Popen(command) as process:
        try:
            until(lambda: len(children(process)) == 2)
            for worker in children(process):
                os.kill(worker, signal.SIGSTOP)
            waiting = [client.start(INFER, one_row(1)) for _ in range(200)]
        finally:
            process.terminate()
            for worker in children(process):
                os.kill(worker, signal.SIGCONT)
        assert [answer_on(each).status for each in waiting] == [200] * 200
        assert process.wait(30) == 0


@pytest.mark.parametrize("victim", ["worker", "parent"])
def test_no_worker_outlives_the_others(bundle, victim):
    with rnnx_serve(bundle("attbilstm-ids"), "--workers", 2, "--engine", "cpu") as running:
        process = running.process
        os.kill(children(process)[0] if victim == "worker" else process.pid, signal.SIGKILL)
        until(lambda: refuses_connections(Client(running.port)))
        assert process.wait(30) != 0
        assert ("a worker failed" in running.log.read_text()) == (victim == "worker")


def test_the_key_may_come_from_the_environment(bundle, monkeypatch):
    monkeypatch.setenv("RNNX_API_KEY", "k")
    with rnnx_serve(bundle("attbilstm-ids"), "--engine", "ort") as running:
        client = Client(running.port)
        assert client.call(INFER, one_row(1)).status == 401
        assert (
            client.call("/v2/models", None, {"X-API-Key": "k"}).json["models"][0]["engine"] == "ort"
        )


def test_a_server_that_cannot_start_says_why(run, bundle, monkeypatch):
    path = bundle("attbilstm-ids")
    with socket.create_server((HOST, 0), reuse_port=True) as taken:
        for workers in (1, 2):
            port = taken.getsockname()[1]
            assert (
                "in use" in run("serve", path, "--port", port, "--workers", workers, code=1).stderr
            )
    assert "both be served as m" in run("serve", path, bundle("bigru"), code=1).stderr
    assert "no such folder" in run("serve", "absent.rnnx", code=1).stderr
    assert "unavailable" in run("serve", path, "--engine", "trt", code=1).stderr
    monkeypatch.setenv("RNNX_API_KEY", "")
    assert "API key" in run("serve", path, code=1).stderr


def test_a_missing_extra_is_named():
    code = "import sys, rnnx.cli; sys.modules['uvicorn'] = None; rnnx.cli.main(['serve', 'm'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[serve]"' in done.stderr
    assert "Traceback" not in done.stderr
