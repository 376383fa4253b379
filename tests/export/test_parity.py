import copy
import json

import onnx
import onnx_ir as ir
import pytest
import torch
from onnx import numpy_helper

import rnnx
from rnnx.export import ParityError, built_in, export_model
from rnnx.export.graph import cells, fp16, kernel_layouts
from rnnx.export.parity import gate
from rnnx.export.sources.opening import checked_copy
from rnnx.models import Rnn

from support import zoo

MODULE = "attbilstm-ids"


@pytest.fixture
def export_with_graph(bundle, monkeypatch, tmp_path):
    """Exports with the real graph, changed by `corrupt` on its way to the gate."""

    def export(corrupt, **options):
        graph = onnx.load(bundle(MODULE) / "model.onnx")
        corrupt(graph.graph)
        monkeypatch.setattr(built_in, "trace_built_in", lambda *_: ir.from_proto(graph))
        export_model(zoo.module(MODULE), tmp_path / "m", max_length=50, **options)

    return export


def lstm(graph):
    return next(node for node in graph.node if node.op_type == "LSTM")


def nudge_a_weight(graph):
    tensor = next(t for t in graph.initializer if t.name == lstm(graph).input[2])
    tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * 1.01, tensor.name))


def drop_the_lengths(graph):
    del lstm(graph).input[4:]


def freeze_time(graph):
    graph.input[0].type.tensor_type.shape.dim[1].dim_value = 7


def break_an_operator(graph):
    graph.node[-1].op_type = "NoSuchOperator"


def test_the_unchanged_graph_passes(export_with_graph, tmp_path):
    export_with_graph(lambda graph: None)
    report = json.loads((tmp_path / "m/manifest.json").read_text())["parity"]
    assert {row["engine"] for row in report} == {"graph", "lowered", "kernels", "cpu"}
    assert {"largest batch [256 x 4]", "longest row [2 x 50]"} <= {row["probe"] for row in report}


@pytest.mark.parametrize(
    ("corrupt", "report"),
    [
        (nudge_a_weight, r"one row \[1 x 11\] .* FAILED on graph"),
        (drop_the_lengths, r"(?s)batch = time[^\n]* ok\n.*ragged, unsorted[^\n]* FAILED on graph"),
        (freeze_time, "the time axis of ids is frozen at 7"),
        (break_an_operator, "NoSuchOperator"),
    ],
)
def test_a_corrupted_graph_fails_and_leaves_nothing(export_with_graph, corrupt, report, tmp_path):
    with pytest.raises(ParityError, match=report):
        export_with_graph(corrupt)
    assert not list(tmp_path.iterdir())


def test_a_module_that_does_something_else_fails_and_leaves_the_earlier_bundle(tmp_path):
    class LeaksPadding(Rnn):
        def forward(self, x, lengths=None):
            return super().forward(x)

    out = export_model(Rnn(3, 4, 1, 2, False), tmp_path / "m", max_length=20)
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(
        ParityError, match=r"(?s)FAILED on graph, lowered, cpu.*depends on its padding"
    ):
        export_model(LeaksPadding(3, 4, 1, 2, False), out, max_length=20)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before


def test_weights_that_hold_nan_fail_even_where_no_probe_reaches_them(tmp_path):
    module = copy.deepcopy(zoo.module(MODULE))
    module.embedding = torch.nn.Embedding(100_000, 12)
    module.embedding.weight.data[777, 3] = torch.nan
    with pytest.raises(rnnx.InputError, match=r"embedding\.weight holds NaN"):
        export_model(module, tmp_path / "m", max_length=20)


def test_a_chaotic_recurrence_is_reported_as_ill_conditioned_on_long_rows_only(tmp_path):
    torch.manual_seed(0)
    module = Rnn(4, 64, 1, 3, False)
    module.lstm.weight_hh_l0.data *= 16
    manifest = json.loads((export_model(module, tmp_path / "m") / "manifest.json").read_text())
    excused = {row["probe"] for row in manifest["parity"] if row["ill_conditioned"]}
    assert excused == {"longest row [2 x 4096]"}
    assert all(probe["atol"]["scores"] < 1.01e-3 for probe in manifest["references"])


def test_an_fp16_graph_has_its_recurrence_in_half_precision_and_no_sequence_lens(bundle):
    graph = onnx.shape_inference.infer_shapes(
        onnx.load(bundle(MODULE, "fp16") / "model.onnx")
    ).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    nodes = [node for node in graph.node if node.op_type == "LSTM"]
    assert [(types[n.input[2]], n.input[4]) for n in nodes] == [(onnx.TensorProto.FLOAT16, "")] * 2
    tables = [tensor for tensor in graph.initializer if tensor.dims == [50, 12]]
    assert [tensor.data_type for tensor in tables] == [onnx.TensorProto.FLOAT16]


def test_an_fp16_graph_that_reverses_its_padding_too_fails(export_with_graph, monkeypatch):
    def without_lengths(layer, forward_passes, replace=fp16.replace_with_forward_passes):
        layer.lengths = None
        replace(layer, forward_passes)

    monkeypatch.setattr(fp16, "replace_with_forward_passes", without_lengths)
    with pytest.raises(ParityError, match=r"ragged, unsorted[^\n]* FAILED on graph\n"):
        export_with_graph(lambda graph: None, precision="fp16")


def test_the_graph_behind_an_fp16_bundle_is_held_to_fp32s_tolerance(export_with_graph):
    with pytest.raises(ParityError, match=r"FAILED on fp32\n") as failure:
        export_with_graph(nudge_a_weight, precision="fp16")
    assert "too coarse" not in str(failure.value)


def test_a_lowered_graph_that_fails_is_never_stored(
    export_with_graph, monkeypatch, tmp_path, caplog
):
    monkeypatch.setitem(cells._DEFAULT_ACTIVATIONS, "LSTM", ("Sigmoid", "Tanh", "Softsign"))
    export_with_graph(lambda graph: None)
    assert "FAILED on lowered" in caplog.text
    assert not (tmp_path / "m/tensorrt.onnx").exists()
    with pytest.raises(ParityError, match="FAILED on lowered, rounded"):
        export_with_graph(lambda graph: None, precision="fp16")


def test_a_kernel_graph_that_fails_is_never_stored(
    export_with_graph, monkeypatch, tmp_path, caplog
):
    def with_rows_for_steps(layouts, layer):
        return kernel_layouts.Steps(layer.x, "bt")

    monkeypatch.setattr(kernel_layouts.Layouts, "input_of", with_rows_for_steps)
    export_with_graph(lambda graph: None)
    assert "the graph with rnnx's kernels fails parity and is left out" in caplog.text
    assert not (tmp_path / "m/kernels.onnx").exists()
    manifest = json.loads((tmp_path / "m/manifest.json").read_text())
    assert manifest["kernels"] is None
    assert "fails parity" in manifest["obstacles"]["kernels"]


def test_fp16_computes_in_16_bit_integers_only_if_they_pass(
    export_with_graph, monkeypatch, tmp_path
):
    def arithmetics():
        export_with_graph(lambda graph: None, precision="fp16")
        manifest = json.loads((tmp_path / "m/manifest.json").read_text())
        nodes = onnx.load(tmp_path / "m/kernels.onnx").graph.node
        (stored,) = (a.s.decode() for n in nodes for a in n.attribute if a.name == "arithmetic")
        assert stored == manifest["kernels"]["arithmetic"]
        return stored, manifest["network"].get("quantization")

    untried = {"kernels", "cpu"}

    def failing_once(self, name, run, precision, cases, check=gate.Gate._check):
        if precision == "fp16" and name in untried:
            untried.remove(name)
            return gate.Column(name, problems=["it is too coarse"])
        return check(self, name, run, precision, cases)

    assert arithmetics() == ("int16", "int16")
    monkeypatch.setattr(gate.Gate, "_check", failing_once)
    assert arithmetics() == ("fp32", None)


@pytest.mark.slow
def test_a_state_that_stalls_in_fp16_is_caught_although_the_plain_graph_passes(tmp_path):
    module = Rnn(1, 1, 1, 1, False)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.zero_()
        # The cell gains 2^-13 a step, which fp16 drops once the cell reaches a quarter.
        module.lstm.bias_ih_l0[:] = torch.tensor([20, 20, 2**-13, 20])
        module.classifier.weight[:] = 1
    with pytest.raises(
        ParityError, match=r"(?s)longest row[^\n]* on lowered, rounded\n.*--max-length"
    ):
        export_model(module, tmp_path / "m", precision="fp16")
    assert export_model(module, tmp_path / "m", precision="fp16", max_length=1000).is_dir()


def test_classes_that_change_fail_even_within_the_stated_error(tmp_path):
    torch.manual_seed(0)
    module = Rnn(4, 8, 1, 2, False)
    with torch.no_grad():
        # The first score's error is scaled up, and stays far below a hundredth of the bias.
        module.lstm.weight_hh_l0.zero_()
        module.lstm.weight_ih_l0 *= 1e-4
        module.lstm.bias_ih_l0[8:16] = -20
        module.classifier.weight[0] *= 1000
        module.classifier.bias.zero_()
        scores = module(torch.zeros(1, 1, 4))[0]
        module.classifier.bias[:] = 1000 - scores
    with pytest.raises(ParityError, match=r"predictions +class .* FAILED on .*rounded") as failure:
        export_model(module, tmp_path / "m", precision="fp16", max_length=20)
    assert str(failure.value).count("FAILED") == 1


@pytest.mark.parametrize(
    ("precision", "cause"),
    [
        ("fp16", r"classifier\.bias .* too large for fp16"),
        ("fp8", "choose one of fp32, fp16, int8"),
    ],
)
def test_a_precision_that_cannot_hold_the_model_is_refused(precision, cause, tmp_path):
    module = Rnn(3, 4, 1, 2, False)
    module.classifier.bias.data[0] = 1e5
    with pytest.raises(rnnx.InputError, match=cause):
        export_model(module, tmp_path / "m", precision=precision)


def test_an_int8_bundles_graph_is_still_held_to_fp32s_tolerance(export_with_graph):
    with pytest.raises(ParityError, match="FAILED on graph"):
        export_with_graph(nudge_a_weight, precision="int8")


def test_a_model_that_int8_is_too_coarse_for_is_refused(tmp_path):
    torch.manual_seed(0)
    module = Rnn(4, 16, 1, 3, False)
    with torch.no_grad():  # The scores are the small differences between nearly equal units.
        for weight in module.lstm.parameters():
            gates = weight.unflatten(0, (4, 16))
            gates[:, 8:] = gates[:, :8] + 1e-3 * torch.randn_like(gates[:, 8:])
        module.classifier.weight[:, 8:] = -module.classifier.weight[:, :8]
        module.classifier.weight *= 300
    with pytest.raises(ParityError, match="int8 is too coarse for it"):
        export_model(module, tmp_path / "m", precision="int8", max_length=20)


@pytest.mark.parametrize("name", ["weight", "transitions"])
def test_minus_infinity_is_judged_by_its_layer_and_not_by_its_name(name):
    module = torch.nn.Sequential(torch.nn.Embedding(3, 2))
    module.register_parameter(name, torch.nn.Parameter(torch.tensor([[0, -torch.inf]])))
    assert getattr(checked_copy(module), name).isneginf().any()
    module[0].register_parameter(name, getattr(module, name))
    delattr(module, name)
    with pytest.raises(rnnx.InputError, match=f"0.{name} holds NaN or infinity"):
        checked_copy(module)
