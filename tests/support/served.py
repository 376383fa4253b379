"""Provides a server to test, a plain HTTP client, and a way to pause or break a real engine."""

import contextlib
import http.client
import json
import signal
import socket
import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import rnnx
from rnnx.runtime.bundle.reader import read_bundle
from rnnx.runtime.serving.http.app import App
from rnnx.runtime.serving.http.endpoint import Endpoint, Settings
from rnnx.runtime.serving.http.server import Server, listen

HOST = "127.0.0.1"
DATATYPES = {"float32": "FP32", "int32": "INT32", "int64": "INT64", "bool": "BOOL"}


class Tap:
    """Wraps a model's real engine to record each run, pause it, or corrupt its outputs."""

    def __init__(self, model):
        self.runs = []  # Each entry lists the row lengths of one run.
        self.spoil = None  # A test may set a function here, of the batch and its outputs.
        self._open = threading.Event()
        self._open.set()
        self._run, model.executor.engine.run = model.executor.engine.run, self.run

    def run(self, batch, *more):
        self.runs.append(next(iter(batch.tensors.values())).lengths.tolist())
        assert self._open.wait(60)
        outputs = self._run(batch, *more)
        if self.spoil:
            self.spoil(batch, outputs)
        return outputs

    @contextlib.contextmanager
    def held(self, start):
        """Calls `start`, which must send a request without waiting, and blocks the engine on it."""
        self._open.clear()
        try:
            before, first = len(self.runs), start()
            until(lambda: len(self.runs) > before)
            del self.runs[:]
            yield first
        finally:
            self._open.set()


@contextlib.contextmanager
def held_pushes(model):
    """Blocks a model's merged pushes meanwhile. Yields a list that gets the streams of each run."""
    streams, runs, released = model.executor.streams(), [], threading.Event()
    run = streams.run

    def held(chosen, batch):
        runs.append(list(chosen))
        assert released.wait(60)
        return run(chosen, batch)

    streams.run = held
    try:
        yield runs
    finally:
        released.set()


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def outputs(self):
        assert self.status == 200, self.body
        return {o["name"]: np.reshape(o["data"], o["shape"]) for o in self.json["outputs"]}


def answer_on(connection):
    with contextlib.closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return Answer(response.status, response.headers, response.read())


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"{HOST}:{port}"

    def connect(self, data=b""):
        connection = socket.create_connection((HOST, self.port), timeout=60)
        connection.sendall(data)
        return connection

    def start(self, path, body=None, headers=()):
        """Sends a request, and returns its connection without reading the response."""
        return self.connect(request(path, body, headers))

    def call(self, path, body=None, headers=()):
        with self.start(path, body, headers) as connection:
            return answer_on(connection)

    def metric(self, name, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.call("/metrics").body.decode())
        samples = [s for family in families for s in family.samples if s.name == name]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())


def request(path, body=None, headers=()):
    if isinstance(body, dict):
        body = json.dumps(body).encode()
    fields = {
        "Host": HOST,
        **({} if body is None else {"Content-Length": len(body)}),
        **dict(headers),
    }
    lines = [f"{'GET' if body is None else 'POST'} {path} HTTP/1.1"]
    lines += [f"{name}: {value}" for name, value in fields.items() if value is not None]
    return "\r\n".join([*lines, "", ""]).encode() + (body or b"")


def tensors(**arrays):
    """Returns the JSON body of an inference request with these inputs."""
    return {
        "inputs": [
            {
                "name": name,
                "shape": list(values.shape),
                "datatype": DATATYPES[values.dtype.name],
                "data": values.ravel().tolist(),
            }
            for name, values in arrays.items()
        ]
    }


def one_row(*ids):
    return tensors(ids=np.array([ids], np.int32), lengths=np.array([len(ids)], np.int32))


def triton_inputs(arrays, binary=True):
    from tritonclient.http import InferInput

    return [
        InferInput(name, list(values.shape), DATATYPES[values.dtype.name]).set_data_from_numpy(
            np.ascontiguousarray(values), binary
        )
        for name, values in arrays.items()
    ]


def through_tritonclient(client, model, arrays, binary=True, **options):
    """Runs one request through NVIDIA's own client, and returns every output."""
    from tritonclient.http import InferRequestedOutput

    names = [output["name"] for output in client.get_model_metadata(model)["outputs"]]
    outputs = [InferRequestedOutput(name, binary) for name in names]
    result = client.infer(model, triton_inputs(arrays, binary), outputs=outputs, **options)
    return {name: result.as_numpy(name) for name in names}


def triton_batches(client, model, rows):
    """Returns each run's batch size, once Triton's statistics, which lag, add up to `rows`."""

    def sizes():
        (statistics,) = client.get_inference_statistics(model)["model_stats"]
        counted = statistics["batch_stats"]
        return [s["batch_size"] for s in counted for _ in range(s["compute_infer"]["count"])]

    until(lambda: sum(sizes()) >= rows)
    return sizes()


def triton_config(folder):
    """Parses config.pbtxt with Triton's own schema, which refuses unknown fields and values."""
    from google.protobuf import text_format
    from tritonclient.grpc import model_config_pb2 as schema

    return text_format.Parse(Path(folder, "config.pbtxt").read_text(), schema.ModelConfig())


def assert_describes(config, graph):
    from tritonclient.grpc import model_config_pb2 as schema

    types = {1: schema.TYPE_FP32, 6: schema.TYPE_INT32, 7: schema.TYPE_INT64, 9: schema.TYPE_BOOL}
    graph = onnx.load(graph).graph
    for stated, real in zip(
        [*config.input, *config.output], [*graph.input, *graph.output], strict=True
    ):
        dims = stated.reshape.shape if stated.HasField("reshape") else stated.dims
        kind = real.type.tensor_type
        assert stated.dims
        assert (stated.name, stated.data_type) == (real.name, types[kind.elem_type])
        batch_axis = [-1] if config.max_batch_size else []
        assert [*batch_axis, *dims] == [d.dim_value or -1 for d in kind.shape.dim]


@contextlib.contextmanager
def in_thread(bundles, engine="cpu", client_timeout=10, **settings):
    """Runs the real server in this process, and yields a client with a `Tap` on the first model."""
    settings = Settings(**settings)
    endpoints = [
        Endpoint(name, read_bundle(path), rnnx.load(path, engine, threads=1), settings)
        for name, path in bundles.items()
    ]
    server, (listener,) = Server(App(endpoints, settings), client_timeout), listen(HOST, 0)
    client = Client(listener.getsockname()[1])
    client.tap, client.queue = Tap(endpoints[0].model), endpoints[0].scheduler
    client.app = server.app
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    until(lambda: server.started)
    client.loop = server.servers[0].get_loop()
    client.stop = lambda: server.handle_exit(signal.SIGTERM, None)
    try:
        yield client
    finally:
        client.stop()
        thread.join(30)
    assert not thread.is_alive()
