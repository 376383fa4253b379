import numpy as np
import onnx
import torch

import rnnx
from rnnx.runtime.bundle.pruning import pruned

from support.reference import assert_close
from support.user_models import KINDS

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
g (float[2, 2] x, bool flag) => (float[2, 2] chosen, float[2, 2] squared, float[2, 2] negated) {
    inner = Relu(x)
    squared = MatMul(x, x)
    negated = Neg(squared)
    chosen = If(flag) <
        then_branch = yes () => (float[2, 2] y) { y = Abs(inner) },
        else_branch = no () => (float[2, 2] n) { n = Identity(x) }
    >
}
"""


def test_a_cut_keeps_what_subgraphs_read_and_is_made_only_if_it_saves_much():
    whole = onnx.parser.parse_model(GRAPH).SerializeToString()
    cut = onnx.load_from_string(pruned(whole, ["chosen"]))
    onnx.checker.check_model(cut, full_check=True)
    assert [node.op_type for node in cut.graph.node] == ["Relu", "If"]
    assert [value.name for value in cut.graph.output] == ["chosen"]
    assert pruned(whole, ["chosen", "squared"]) is None


def test_ort_gives_a_language_models_state_without_computing_its_scores(users_bundle):
    kind, model = KINDS["LanguageModel"], rnnx.load(users_bundle("LanguageModel"), "ort")
    tokens, hidden = kind.arguments(3, 5)
    with torch.no_grad():
        wanted = kind.module()(tokens, hidden)[1].numpy()
    inputs = {"tokens": tokens.numpy(), "hidden": hidden.numpy()}
    assert_close(model.run_padded(inputs, outputs=["output_1"])["output_1"], wanted)
    rows = inputs | {"tokens": list(np.transpose(inputs["tokens"]))}
    assert_close(model.run(rows, outputs=["output_1"])["output_1"], wanted)
    session = model.executor.engine._plan(3, 5, ("output_1",)).graph.session
    assert [value.name for value in session.get_outputs()] == ["output_1"]
