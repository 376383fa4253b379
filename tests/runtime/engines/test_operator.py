"""Our ONNX Runtime operator, in graphs that are damaged, and under threads and forks."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper, numpy_helper

from rnnx.runtime.engines.ort import Graph
from rnnx.runtime.errors import EngineError

ATTRIBUTES = {
    "cell": "lstm",
    "direction": "bidirectional",
    "arithmetic": "fp32",
    "input_axes": "tb",
    "output_axes": "tb",
}
WEIGHTS = ("W", "R", "B")


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32) / 2


TENSORS = {
    "X": noise(7, 2, 4),
    "W": noise(2, 12, 4),
    "R": noise(2, 12, 3),
    "B": noise(2, 24),
    "lengths": np.int32([7, 3]),
    "h": noise(2, 2, 3),
    "c": noise(2, 2, 3),
    "ids": None,
}


def opened(constant=WEIGHTS, threads=1, **changes):
    """Returns a function that runs one node. The graph declares no shapes, so any reach it."""
    attributes = {name: changes.pop(name, usual) for name, usual in ATTRIBUTES.items()}
    tensors = {name: array for name, array in (TENSORS | changes).items() if array is not None}
    feed = {name: array for name, array in tensors.items() if name not in constant}
    inputs = [name if name in tensors else "" for name in TENSORS]
    outputs = ["Y", "last_h", "last_c"]
    node = helper.make_node(
        "Recurrence", inputs[: 7 + ("ids" in tensors)], outputs, domain="rnnx", **attributes
    )

    def declared(name, dtype):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)

    graph = helper.make_graph(
        [node],
        "node",
        [declared(name, array.dtype) for name, array in feed.items()],
        [declared(name, np.dtype(np.float32)) for name in outputs],
        [numpy_helper.from_array(tensors[name], name) for name in constant if name in tensors],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("rnnx", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    session = Graph(model.SerializeToString(), threads, kernels=True)
    return lambda: session.run(feed)


@pytest.mark.parametrize("constant", [WEIGHTS, ()], ids=["packed at load", "packed at first run"])
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"cell": "rnn"}, "the cell 'rnn'"),
        ({"cell": None}, "cell"),
        ({"cell": 3}, "type"),
        ({"cell": "x" * 100}, "buffer"),
        ({"cell": "gru"}, "input weights of the wrong shape"),
        (
            {"cell": "gru", "W": noise(2, 9, 4), "R": noise(2, 9, 3), "B": noise(2, 18)},
            "cell state",
        ),
        ({"direction": "forward"}, "input weights of the wrong shape"),
        ({"direction": "up"}, "the direction 'up'"),
        ({"arithmetic": "int4"}, "the arithmetic 'int4'"),
        ({"input_axes": "tt"}, "the input axes 'tt'"),
        ({"output_axes": "tbdtbd"}, "the output axes"),
        ({"W": noise(2, 12)}, "input weights of rank 3"),
        ({"W": noise(2, 12, 0)}, "an axis of 0"),
        ({"R": noise(2, 11, 3)}, "recurrent weights of the wrong shape"),
        ({"R": noise(2, 12, 3).astype(np.float64)}, "double"),
        ({"B": noise(2, 12)}, "biases of the wrong shape"),
        ({"B": None}, "empty string"),
        ({"X": noise(7, 2, 5)}, "an input of the wrong shape"),
        ({"X": noise(7)}, "an input of rank 3"),
        ({"lengths": np.int32([7])}, "lengths of the wrong shape"),
        ({"lengths": np.int32([8, 1])}, "the length 8 for a row of 7 steps"),
        ({"lengths": np.int32([1, -1])}, "the length -1"),
        ({"h": noise(2, 1, 3)}, "a state of the wrong shape"),
        ({"c": noise(2, 2)}, "a state of the wrong shape"),
        ({"ids": np.zeros((7, 2), np.int64)}, "an embedding table of rank 2"),
        ({"X": noise(5, 3), "ids": np.zeros((7, 2), np.int64)}, "a table of the wrong shape"),
        ({"X": noise(5, 4), "ids": np.zeros(7, np.int64)}, "an input of rank 2"),
        ({"X": noise(5, 4), "ids": np.full((7, 2), 5)}, "the id 5 is outside"),
        ({"X": noise(5, 4), "ids": np.full((7, 2), -6)}, "the id -6 is outside"),
    ],
)
def test_a_damaged_node_is_an_error(changes, cause, constant):
    with pytest.raises(EngineError, match=cause):
        opened(constant, **changes)()


def test_constant_weights_are_packed_when_the_session_opens():
    opened((), B=noise(2, 12))
    with pytest.raises(EngineError, match=r"cannot load the graph.*biases"):
        opened(B=noise(2, 12))


def test_an_error_on_another_thread_reaches_the_caller():
    wide = {"W": noise(2, 256, 4), "R": noise(2, 256, 64), "B": noise(2, 512), "X": noise(5, 4)}
    run = opened(threads=4, **wide, ids=np.full((99, 4), 5), lengths=None, h=None, c=None)
    with pytest.raises(EngineError, match="the id 5 is outside"):
        run()


@pytest.mark.parametrize("arithmetic", ["fp32", "int16", "equalized"])
@pytest.mark.parametrize("name", ["X", "W", "R", "B", "h", "c"])
def test_values_that_are_not_finite_do_not_crash_it(name, arithmetic):
    for value in (np.nan, np.inf, 3e38):
        outputs = opened(arithmetic=arithmetic, **{name: np.full_like(TENSORS[name], value)})()
        assert not outputs[0][3:, 1].any()  # This is the second row's padding.


@pytest.mark.parametrize(("steps", "rows"), [(0, 2), (7, 0)])
def test_an_empty_input_gives_zero_states(steps, rows):
    states, *last = opened(X=noise(steps, rows, 4), lengths=None, h=None, c=None)()
    assert states.shape == (steps, rows, 6)
    np.testing.assert_array_equal(last, np.zeros((2, 2, rows, 3)))


@pytest.mark.parametrize("constant", [WEIGHTS, ()])
def test_concurrent_runs_agree_with_a_lone_one(constant):
    long = {"X": noise(300, 2, 4), "lengths": np.int32([300, 120])}
    expected, run = opened(**long)(), opened(constant, **long)
    with ThreadPoolExecutor(8) as pool:
        for outputs in pool.map(lambda _: run(), range(100)):
            assert all(map(np.array_equal, outputs, expected))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_was_forked_during_a_run_gives_the_same_answer():
    run, stop = opened(X=noise(3000, 2, 4), lengths=None), threading.Event()
    expected = run()

    def keep_running():
        while not stop.is_set():
            run()

    def check():
        assert all(map(np.array_equal, run(), expected))

    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_running)
        child.start()
        stop.set()
    child.join(30)
    assert child.exitcode == 0
