"""Pairing the states of a model that has no time axis, and so no whole run to reproduce."""

import io
import warnings

import onnx
import onnx_ir as ir
import pytest
import torch
from torch import nn

import rnnx
from rnnx.export.graph.recording import Obstacle
from rnnx.export.parity.probes import draw_noise
from rnnx.export.streaming.pairing import check_stated
from rnnx.export.streaming.planning import plan_streams
from rnnx.runtime.bundle.manifest import Limits, Manifest, Padding, TensorSpec

from support.time_models import Formula

UNITS = 6


class OneStep(Formula):
    def forward(self, *inputs):
        return self.formula(self, *inputs)


def described(formula, inputs, outputs, narrow="", **layers):
    """Returns a graph and its manifest. Every tensor has one letter, and is `[batch, UNITS]`.

    Those in `narrow` have half as many units.
    """
    widths = {name: UNITS // 2 if name in narrow else UNITS for name in inputs + outputs}
    torch.manual_seed(0)
    module, file = OneStep(formula, **layers).eval(), io.BytesIO()
    names = {"input_names": list(inputs), "output_names": list(outputs)}
    axes = {name: {0: "batch"} for name in inputs + outputs}
    with warnings.catch_warnings(action="ignore"):
        example = tuple(torch.randn(3, widths[name]) for name in inputs)
        torch.onnx.export(module, example, file, dynamo=False, dynamic_axes=axes, **names)
    specs = [
        [TensorSpec(n, "row", "float32", ["batch", widths[n]]) for n in s] for s in names.values()
    ]
    limits, padding = Limits(8, 1), Padding(True, None)
    manifest = Manifest("m", "", "fp32", *specs, limits, padding, None, None, built_in=False)
    return ir.from_proto(onnx.load_from_string(file.getvalue())), manifest


def paired(model, manifest, **stated):
    return plan_streams(model, manifest, draw_noise, stated).stream.states


def lstm_node():
    def step(m, x, c, h):
        steps, (h, c) = m.rnn(x[None], (h[None], c[None]))
        return m.head(steps[0]), h[0], c[0]

    return described(step, "xab", "yAB", rnn=nn.LSTM(UNITS, UNITS), head=nn.Linear(UNITS, UNITS))


def two_cells():
    def step(m, x, h2, c1, c2, h1):
        h1, c1 = m.first(x, (h1, c1))
        return h1, c1, *m.second(h1, (h2, c2))

    cells = {name: nn.LSTMCell(UNITS, UNITS) for name in ("first", "second")}
    return described(step, "xabcd", "ABCD", **cells)


def test_a_recurrent_nodes_states_are_paired_by_where_they_go():
    assert paired(*lstm_node()) == {"a": "B", "b": "A"}


def test_the_states_of_written_out_cells_are_paired_by_what_they_affect():
    assert paired(*two_cells()) == {"a": "C", "b": "B", "c": "D", "d": "A"}


def test_a_frame_is_not_taken_for_a_state_although_it_passes_to_an_output():
    def step(m, frame, h):
        h = m.cell(frame, h)
        return frame * h.sigmoid(), h

    assert paired(*described(step, "xh", "yH", cell=nn.GRUCell(UNITS, UNITS))) == {"h": "H"}


def test_a_cache_that_shifts_its_values_is_a_state_beside_a_layers():
    def step(m, x, h, cache):
        return m.cell(x + cache.repeat(1, 2), h), torch.cat([x[:, :1].tanh(), cache[:, :-1]], 1)

    graph = described(step, "xhc", "HC", narrow="cC", cell=nn.GRUCell(UNITS, UNITS))
    assert paired(*graph) == {"h": "H", "c": "C"}


def test_a_delay_line_is_left_to_the_user():
    def step(m, x, first, second):
        return m.mix(second), x.tanh(), m.mix(first + x)

    graph = described(step, "xab", "yAB", mix=nn.Linear(UNITS, UNITS))
    with pytest.raises(Obstacle, match=r"the next value of .; export it with state="):
        paired(*graph)
    assert paired(*graph, a="A", b="B") == {"a": "A", "b": "B"}


def test_a_stated_pair_that_the_graph_contradicts_is_refused():
    with pytest.raises(rnnx.InputError, match=r"pairs . with ., but the model carries . on in"):
        paired(*lstm_node(), a="A", b="B")
    with pytest.raises(rnnx.InputError, match="pairs b with D, but the model carries b on in B"):
        paired(*two_cells(), a="C", b="D", c="B", d="A")


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"h": "A"}, "h, which is not an input of the model; its inputs are x, a, b"),
        ({"a": "x"}, "x, which is not an output of the model; its outputs are y, A, B"),
        ({"a": "A", "b": "A"}, "one output to several inputs"),
        ({"x": "y", "a": "B", "b": "A"}, "leaves none for a stream's data"),
    ],
)
def test_a_stated_pair_must_be_possible(stated, message):
    with pytest.raises(rnnx.InputError, match=message):
        check_stated(lstm_node()[1], stated)
