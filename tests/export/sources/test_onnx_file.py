"""Existing ONNX files: each is right, or refused by name."""

import copy
import importlib

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.backend.test.case import node as node_tests

import rnnx
from rnnx.export import export_model
from rnnx.runtime.bundle.reader import read_bundle

from support.comparing import assert_close, assert_padded_matches, assert_rows_match
from support.user_models import KINDS

pytestmark = pytest.mark.filterwarnings("ignore")  # The deprecated exporter has many.

for _operator in ("lstm", "gru", "rnn"):  # Importing one makes its cases.
    importlib.import_module(f"onnx.backend.test.case.node.{_operator}")
NODE_TESTS = {
    case.name: case
    for case in node_tests._NodeTestCases
    if case.model.graph.node[0].op_type in ("LSTM", "GRU", "RNN")
}
LIMITS = {"max_batch": 8, "max_length": 60}


def exported(model, folder, **options):
    onnx.save(model, folder / "m.onnx")
    return export_model(folder / "m.onnx", folder / "m.rnnx", **LIMITS | options)


def stock(module, arguments, path, **dynamic):
    names = ["x", "lengths"][: len(arguments)]
    axes = {name: {i: f"{name}{i}" for i in own} for name, own in dynamic.items()}
    torch.onnx.export(module, arguments, path, dynamo=False, input_names=names, dynamic_axes=axes)
    return path


def deployable(case):
    """A node test with its weights inside, and dynamic batch and time; and its other inputs."""
    model, feed = copy.deepcopy(case.model), {}
    dynamic = {"X": ["time", "batch"], "sequence_lens": ["batch"]}
    for value, array in zip(list(model.graph.input), case.data_sets[0][0], strict=True):
        if value.name in ("W", "R", "B", "P"):
            model.graph.initializer.append(numpy_helper.from_array(array, value.name))
            model.graph.input.remove(value)
            continue
        feed[value.name] = array
        names = dynamic.get(value.name, [None, "batch"])
        for axis, name in zip(value.type.tensor_type.shape.dim, names, strict=False):
            if name:
                axis.dim_param = name
    return model, feed


def test_there_are_node_tests_of_each_operator():
    assert len({case.model.graph.node[0].op_type for case in NODE_TESTS.values()}) == 3


@pytest.mark.parametrize("name", NODE_TESTS)
def test_a_node_test_as_it_stands_asks_for_its_weights(name, tmp_path):
    model = NODE_TESTS[name].model
    cause = r'takes its weights W, R.* give example=\{"W": ARRAY'
    with pytest.raises(rnnx.InputError, match=f"the {model.graph.node[0].op_type} node {cause}"):
        exported(model, tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if "peepholes" in name else pytest.mark.slow)
        for name in NODE_TESTS
        if "batchwise" not in name
    ],
)
def test_a_node_test_with_its_weights_inside_gives_onnxs_own_answer(name, tmp_path):
    model, feed = deployable(NODE_TESTS[name])
    path = exported(model, tmp_path)
    for engine in "auto", "ort":
        outputs = rnnx.load(path, engine).run_padded(**feed)
        for got, wanted in zip(outputs.values(), NODE_TESTS[name].data_sets[0][1], strict=True):
            assert_close(got, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NODE_TESTS if "batchwise" in name])
def test_a_batch_major_node_with_its_weights_in_the_example_gives_onnxs_own_answer(name, tmp_path):
    model, (inputs, outputs) = NODE_TESTS[name].model, NODE_TESTS[name].data_sets[0]
    example = {value.name: array for value, array in zip(model.graph.input, inputs, strict=True)}
    got = rnnx.load(exported(model, tmp_path, example=example)).run_padded(X=example["X"])
    for values, wanted in zip(got.values(), outputs, strict=True):
        assert_close(values, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Sentiment", "Tagger"])
def test_a_stock_export_reaches_the_fused_engine(name, tmp_path):
    kind = KINDS[name]
    file = stock(kind.module(), kind.arguments(3, 7), tmp_path / "m.onnx", x=[0, 1], lengths=[0])
    path = export_model(file, tmp_path / "m.rnnx", **LIMITS)
    model = rnnx.load(path)
    assert model.engine == "cpu"
    assert_rows_match(model, path, kind.module(), kind.arguments, [3, 17, 1, 8])


@pytest.mark.slow
def test_a_file_whose_pooling_needs_two_steps_says_so(tmp_path):
    class Pooled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = torch.nn.GRU(4, 3)

        def forward(self, x):
            return self.gru(torch.max_pool1d(x, 2).permute(2, 0, 1))[0]

    module = Pooled()
    file = stock(module, (torch.randn(3, 4, 7),), tmp_path / "m.onnx", x=[0, 2])
    path = export_model(file, tmp_path / "m.rnnx", **LIMITS)
    assert read_bundle(path).manifest.limits.min_length == 2
    assert_padded_matches(rnnx.load(path), path, module, (torch.randn(5, 4, 33),))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [[], [0], [1]])
def test_a_declared_frozen_axis_is_freed(dynamic, tmp_path):
    kind = KINDS["ChainedWithoutBias"]
    file = stock(kind.module(), kind.arguments(3, 7), tmp_path / "m.onnx", x=dynamic)
    path = export_model(file, tmp_path / "m.rnnx", **LIMITS)
    assert_padded_matches(rnnx.load(path), path, kind.module(), kind.arguments(5, 12))


class Unrolled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.GRUCell(5, 6)

    def forward(self, x):
        state = x.new_zeros(x.size(0), 6)
        for t in range(x.size(1)):
            state = self.cell(x[:, t], state)
        return state


@pytest.mark.slow
def test_an_unrolled_loop_takes_only_its_own_number_of_steps(tmp_path):
    module = Unrolled()
    file = stock(module, (torch.randn(3, 9, 5),), tmp_path / "m.onnx", x=[0, 1])
    path = export_model(file, tmp_path / "m.rnnx", **LIMITS)
    assert read_bundle(path).manifest.inputs[0].shape == ["batch", 9, 5]
    assert_padded_matches(rnnx.load(path), path, module, (torch.randn(5, 9, 5),))


def test_weights_in_a_second_file_go_into_the_bundle(tmp_path):
    case = NODE_TESTS["test_gru_defaults"]
    model, feed = deployable(case)
    options = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
    onnx.save(model, tmp_path / "m.onnx", **options)
    path = export_model(tmp_path / "m.onnx", tmp_path / "m.rnnx", **LIMITS)
    (tmp_path / "data").unlink()
    (got,) = rnnx.load(path).run_padded(**feed).values()
    assert_close(got, case.data_sets[0][1][0])
    with pytest.raises(rnnx.InputError, match="data"):
        export_model(tmp_path / "m.onnx", tmp_path / "n.rnnx")


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_file_that_is_cut_short_is_refused(kept, tmp_path):
    data = deployable(NODE_TESTS["test_gru_defaults"])[0].SerializeToString()
    (tmp_path / "m.onnx").write_bytes(data[: int(kept * len(data))])
    with pytest.raises(rnnx.InputError, match="not a whole, valid ONNX model"):
        export_model(tmp_path / "m.onnx", tmp_path / "m.rnnx")


@pytest.mark.slow
def test_a_float64_file_runs_in_float32(tmp_path):
    case = NODE_TESTS["test_gru_defaults"]
    model, feed = deployable(case)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    for weight in model.graph.initializer:
        doubles = numpy_helper.to_array(weight).astype(np.float64)
        weight.CopyFrom(numpy_helper.from_array(doubles, weight.name))
    (got,) = rnnx.load(exported(model, tmp_path)).run_padded(**feed).values()
    assert_close(got, case.data_sets[0][1][0])


def test_a_sparse_weight_is_refused_by_name(tmp_path):
    model, _ = deployable(NODE_TESTS["test_gru_defaults"])
    dense = model.graph.initializer.pop()
    values = numpy_helper.from_array(np.ones(1, np.float32), dense.name)
    indices = numpy_helper.from_array(np.zeros(1, np.int64))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, dense.dims))
    with pytest.raises(rnnx.InputError, match="sparse initializers"):
        exported(model, tmp_path)


def test_a_node_that_omits_its_first_output_reaches_the_fused_engine(tmp_path):
    model, _ = deployable(NODE_TESTS["test_lstm_defaults"])
    assert model.graph.node[0].output[0] == ""
    assert rnnx.load(exported(model, tmp_path)).engine == "cpu"
