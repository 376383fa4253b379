"""Batches that are already flat, the choice of outputs, and inputs in a dict."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

import rnnx

from support import zoo
from support.reference import assert_close, assert_matches

LENGTHS = [3, 1, 7, 2]


def flat(rows):
    return rnnx.Ragged(np.concatenate(rows), np.cumsum([0, *map(len, rows)]))


def jagged(rows):
    return torch.nested.nested_tensor(list(map(torch.from_numpy, rows)), layout=torch.jagged)


def with_gaps(rows):
    padded = torch.from_numpy(zoo.poisoned(rows, 9))
    lengths = torch.tensor(list(map(len, rows)))
    return torch.nested.narrow(padded, 1, 0 * lengths, lengths, layout=torch.jagged)


def arrow(rows, outer=pa.list_, fixed=False):
    item = pa.from_numpy_dtype(rows[0].dtype)
    if rows[0].ndim == 2:
        item = pa.list_(item, rows[0].shape[1] if fixed else -1)
    return pa.array([row.tolist() for row in rows], outer(item))


FORMS = {
    "jagged": jagged,
    "jagged with gaps": with_gaps,
    "arrow": arrow,
    "large arrow of fixed steps": lambda rows: arrow(rows, pa.large_list, fixed=True),
    "arrow view": lambda rows: arrow(rows, pa.list_view),
    "arrow slice": lambda rows: arrow([rows[2], *rows, rows[0]])[1:-1],
    "arrow chunks": lambda rows: pa.chunked_array([arrow(rows[:1]), arrow(rows[1:])]),
}


@pytest.fixture(scope="module")
def models(bundle):
    return {name: rnnx.load(bundle(name)) for name in ("attbilstm-ids", "attbilstm-deep")}


def test_a_ragged_is_a_sequence_of_its_rows():
    batch = rnnx.Ragged(np.arange(6), np.array([0, 2, 3, 6]))
    assert len(batch) == 3
    assert [row.tolist() for row in batch] == [[0, 1], [2], [3, 4, 5]]
    assert batch[-1].tolist() == batch[np.int64(2)].tolist() == [3, 4, 5]
    assert (batch[1:].values.tolist(), batch[1:].offsets.tolist()) == ([2, 3, 4, 5], [0, 1, 4])
    assert len(batch[5:]) == len(batch[2:1]) == 0
    with pytest.raises(IndexError):
        batch[3]


def test_every_engine_takes_a_ragged_and_gives_the_chosen_outputs_in_that_form(bundle, load):
    model, module = load(bundle("attbilstm-ids")), zoo.module("attbilstm-ids")
    rows = zoo.rows_for(module, LENGTHS)
    batch = flat(rows)
    out = model.run(batch)
    assert isinstance(out["attention"], rnnx.Ragged)
    assert out["attention"].offsets.tolist() == batch.offsets.tolist()
    assert_matches(module, rows, out | {"attention": list(out["attention"])})
    for name in out:
        chosen = model.run(batch, outputs=[name])
        assert list(chosen) == [name]
        assert_close(
            getattr(chosen[name], "values", chosen[name]), getattr(out[name], "values", out[name])
        )
    padded = model.run_padded({"ids": zoo.padded(rows, 7, 0)}, lengths=LENGTHS, outputs="scores")
    assert list(padded) == ["scores"]
    assert_close(padded["scores"], out["scores"])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["attbilstm-ids", "attbilstm-deep"])
def test_nested_tensors_and_arrow_arrays_give_lists(models, name, form):
    rows = zoo.rows_for(zoo.module(name), LENGTHS)
    out = models[name].run(FORMS[form](rows))
    assert type(out["attention"]) is list
    assert_matches(zoo.module(name), rows, out)


def test_flat_values_of_the_models_own_type_are_not_copied(models):
    rows = zoo.rows_for(zoo.module("attbilstm-deep"), LENGTHS)
    executor = models["attbilstm-deep"].executor
    batch, nested, column = flat(rows), jagged(rows), arrow(rows, fixed=True)
    for given, memory in [
        (batch, batch.values),
        (nested, nested.values().numpy()),
        (column, column.values.values.to_numpy()),
    ]:
        assert np.shares_memory(executor.check_rows(given, {}).tensors["x"].values, memory)


def test_an_empty_flat_batch_gives_empty_outputs(models):
    for empty in rnnx.Ragged([], [0]), pa.array([], pa.list_(pa.int32())):
        out = models["attbilstm-ids"].run(empty)
        assert (out["scores"].shape, len(out["attention"])) == ((0, 5), 0)


@pytest.mark.parametrize(
    ("name", "batch", "message"),
    [
        ("ids", rnnx.Ragged([1, 2, 3], [1, 3]), "run from 1 to 3; they must run from 0"),
        ("ids", rnnx.Ragged([1, 2, 3], [0, 2]), "the number of steps, 3"),
        ("ids", rnnx.Ragged([1, 2, 3], [0, 2, 1, 3]), "^row 1: the offsets of ids decrease"),
        ("ids", rnnx.Ragged([1, 2, 3], [0, 2**62, -(2**63), 3]), "offsets of ids decrease"),
        ("ids", rnnx.Ragged([1, 2, 3], [0, 2, 2, 3]), "^row 1: the sequence is empty"),
        ("ids", rnnx.Ragged([1, 2, 3], [0.0, 3.0]), "give a vector of integers"),
        ("ids", rnnx.Ragged([1, 2, 3], []), "one more entry than there are rows"),
        ("ids", rnnx.Ragged([1, 2, 50], [0, 2, 3]), "^row 1: token id 50 is outside"),
        ("ids", rnnx.Ragged([1] * 302, [0, 1, 302]), "^row 1: its length, 301, is past"),
        ("deep", rnnx.Ragged(np.zeros((3, 8)), [0, 3]), r"\[3, 8\], not \[all steps, 9\]"),
        ("ids", pa.array([[1], None]), "^row 1: ids holds a null"),
        ("ids", pa.array([[1], [2, 3], [None]]), "^row 2: ids holds a null"),
        ("ids", pa.array([1, 2]), "give an Arrow array of lists"),
        ("ids", pa.array([[[1]]]), "nested too deep"),
        ("ids", pa.array([["a"]]), "give integers or floats"),
        ("deep", pa.array([[[0.0] * 9] * 2, [[0.0] * 8]]), "^row 1: a step of x is not 9 wide"),
        ("deep", pa.array([[[0.0] * 9], [[0.0] * 8 + [None]]]), "^row 1: x holds a null"),
    ],
)
def test_a_bad_flat_batch_is_refused_with_its_cause(models, name, batch, message):
    with pytest.raises(rnnx.InputError, match=message):
        models[f"attbilstm-{name}"].run(batch)


@pytest.mark.parametrize("outputs", [[], ["scores", "score"], 3, [["scores"]]])
def test_a_bad_choice_of_outputs_lists_the_models_own(models, outputs):
    with pytest.raises(rnnx.InputError, match="choose from scores, attention"):
        models["attbilstm-ids"].run([[1]], outputs=outputs)


class NamedLikeOptions(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 4, batch_first=True, bidirectional=True)

    def forward(self, outputs, timeout):
        steps = self.gru(outputs)[0]
        return {"steps": steps * timeout[:, None], "first": steps[:, 0]}


def test_inputs_may_have_the_names_of_options(exported):
    torch.manual_seed(0)
    module, x, scale = NamedLikeOptions(), torch.randn(3, 7, 3), torch.randn(3, 8)
    path = exported("named like options", module, example=(x, scale), max_batch=4, max_length=16)
    wanted = module(x, scale)["steps"].detach().numpy()
    with rnnx.load(path) as model, rnnx.Batcher(model) as batcher:
        assert_close(np.stack(model.run(outputs=x, timeout=scale)["steps"]), wanted)
        out = batcher.run({"outputs": flat(list(x.numpy())), "timeout": scale}, timeout=60)
        assert_close(out["steps"].values, wanted.reshape(21, 8))
        assert list(batcher.run({"outputs": x, "timeout": scale}, outputs=["first"])) == ["first"]
        with pytest.raises(rnnx.InputError, match="timeout is given twice"):
            model.run({"outputs": x, "timeout": scale}, timeout=scale)
