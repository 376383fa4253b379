"""What published modules do that PyTorch's exporter does not take as it is."""

import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, rnn

import rnnx
from rnnx.export import export_model
from rnnx.export.signature.value_ranges import ValueRanges
from rnnx.export.sources.copying import private_copy
from rnnx.export.sources.torch_module import ModuleSource
from rnnx.runtime.bundle.reader import read_bundle

from support.comparing import assert_close, assert_padded_matches, assert_rows_match, results
from support.user_models import features

slow = pytest.mark.slow
LENGTHS = [3, 17, 1, 8]


class Around(nn.Module):
    """Any function of these layers and the arguments."""

    def __init__(self, function):
        super().__init__()
        self.gru, self.cell = nn.GRU(5, 6, batch_first=True), nn.GRUCell(5, 6)
        self.mix, self.function = nn.Linear(6, 6), function

    def forward(self, x, other=None):
        return self.function(self, *[x] if other is None else [x, other])


@pytest.fixture
def export(tmp_path):
    def run(module, example, **options):
        options |= {"example": example, "max_batch": 4, "max_length": 40}
        path = export_model(module, tmp_path / "m", **options)
        return rnnx.load(path), path

    torch.manual_seed(0)
    return run


def accumulates(m, x):
    # These sums fall so fast that the exponential of a late one is zero in float32.
    decay = -(5 + x.abs()).cumsum(1)
    mingru = (decay + torch.logcumsumexp(x - decay, 1)).exp()
    late = torch.cummin((x > 0) + 2**40, dim=1).values - 2**40
    return mingru, x.sigmoid().cumprod(axis=1), *x.cummax(1), late


@slow
def test_cumulative_functions_become_loops(export):
    model, path = export(module := Around(accumulates), features)
    assert "batch" not in read_bundle(path).manifest.obstacles
    assert_padded_matches(model, path, module, features(2, 31))


def summarizes(m, x):
    first = torch.from_numpy(np.ones((1, x.size(0), 6), np.float32))
    steps = m.gru(x + functional.pad(x[:, :-2], (0, 0, 2, 0)), first)[0]
    pooled = functional.adaptive_avg_pool1d(steps.mT, 4), nn.AdaptiveMaxPool2d((3, 4))(steps)
    near = torch.cdist(steps[np.arange(x.size(0)), -1], m.mix.weight)
    return steps, *pooled, near, steps.median(1).values


@slow
def test_functions_that_onnx_lacks_follow_the_length(export):
    model, path = export(module := Around(summarizes), features)
    limits = read_bundle(path).manifest.limits
    assert (limits.max_batch, limits.min_length) == (4, 2)
    assert_rows_match(model, path, module, features, [2, 3, 17, 8, 30])


def takes_the_first_step_apart(m, x):
    steps = enumerate(x.transpose(0, 1))
    _, first = next(steps)
    state, best = m.cell(first), torch.LongTensor(x.size(1), x.size(0))
    best[0] = torch.LongTensor([2] * x.size(0))
    for t, step in steps:
        state = m.cell(step, state)
        best[t] = state.argmax(1)
    (flags := state > 0)[state > 0.2] = False
    state[state < 0] = -1
    return best, state * flags.logical_not()


@slow
def test_an_iterator_may_be_advanced_before_its_loop(export):
    model, path = export(module := Around(takes_the_first_step_apart), features)
    assert not {"batch", "trt"} & read_bundle(path).manifest.obstacles.keys()
    for shape in (1, 1), (4, 19):
        assert_padded_matches(model, path, module, features(*shape))


def test_no_probe_has_a_row_of_padding_ids_if_that_gives_nan():
    def averages(m, ids, lengths):
        real = (ids != 0)[..., None]
        return (m.mix.weight[ids] * real).sum(1) / real.sum(1)

    example = torch.randint(1, 6, (3, 7)), torch.tensor([7, 5, 2])
    source = ModuleSource(private_copy(Around(averages)), "", example)
    assert ValueRanges(source, None).ids("x").rejected_pads == [0]


class Regularized(Around):
    """Drops weights, keeps a matrix orthogonal, and reaches a layer through a closure."""

    def __init__(self):
        super().__init__(None)
        parametrizations.orthogonal(self.mix)
        self.raw = nn.Parameter(self.gru.weight_hh_l0.detach().clone())
        self.finish = lambda steps: self.mix(steps)

    def forward(self, x):
        self.gru.weight_hh_l0 = functional.dropout(self.raw, 0.5, self.training)
        square = 0.1 * self.raw[:6]
        discrete = torch.linalg.solve(torch.eye(6) - square, torch.matrix_exp(square))
        return self.finish(self.gru(x)[0]) @ discrete / np.shape(x)[2]


@slow
def test_work_on_the_weights_is_folded_into_the_graph(export):
    model, path = export(module := Regularized().eval(), features)
    assert_rows_match(model, path, module, features, LENGTHS)


def test_a_copys_closures_run_the_copys_layers():
    module, steps = Regularized(), torch.randn(2, 6)
    wanted, copy = module.finish(steps), private_copy(module)
    nn.init.zeros_(module.mix.bias)
    assert torch.equal(copy.finish(steps), wanted)


def test_a_copys_closures_still_share_their_variables():
    module, seen = Around(None), None

    def remember(layer, inputs, output):
        nonlocal seen
        seen = output

    module.mix.register_forward_hook(remember)
    module.recall = lambda: module.mix.bias if seen is None else seen
    copy = private_copy(module)
    assert copy.recall() is copy.mix.bias
    assert copy.mix(torch.ones(6)) is copy.recall()


def test_an_object_beside_a_tensor_is_a_constant_and_a_results_attributes_are_all_outputs():
    def configured(m, settings, x):
        steps, state = m.gru(x - settings.mean)
        share = torch.distributions.Beta(state.exp(), 1)
        return types.SimpleNamespace(steps=steps, state=(state, -state), share=share)

    example = types.SimpleNamespace(mean=torch.ones(5)), torch.randn(3, 7, 5)
    source = ModuleSource(private_copy(Around(configured)), "", example)
    assert list(source.example) == ["other"]
    names = ["steps", "state_0", "state_1", "concentration1", "concentration0"]
    assert list(source.run(source.example)) == names


@pytest.mark.parametrize("horizons", [[4, 5, 2], [4, 4, 4]])
def test_a_loop_up_to_the_largest_of_a_rows_integers_is_seen_to_mix_rows(horizons, export):
    def forecasts(m, x, horizon):
        state = m.gru(x)[1][0]
        for _ in range(horizon.max()):
            state = m.mix(state)
        return state

    example = torch.randn(3, 7, 5), torch.tensor(horizons)
    with pytest.raises(rnnx.Error, match="depends on the other rows"):
        export(Around(forecasts), example, axes={"other": "batch"})


def test_an_integer_that_follows_the_examples_sizes_is_never_fixed(export):
    def example(batch, time):
        return torch.randn(batch, time, 5), torch.tensor([time])

    with pytest.raises(rnnx.InputError, match="other has no batch axis"):
        export(Around(lambda m, x, steps: m.gru(x)[0].sum(1) / steps), example)


def test_a_module_that_fails_in_float64_is_its_own_reference():
    def insists(m, x):
        assert x.element_size() == 4
        return m.gru(x)[0]

    source = ModuleSource(private_copy(module := Around(insists)), "", features)
    (wanted,) = results(module, (torch.from_numpy(source.example["x"]),))
    assert_close(source.run(source.example)["output"], wanted)


def scores_and_loss(m, x, adjacency):
    steps = m.gru(x @ adjacency)[0]
    return {"last": steps[:, -2:], "loss": steps.mean()}


@slow
def test_a_shared_input_is_fixed_and_a_loss_is_left_out(export, caplog):
    module, adjacency = Around(scores_and_loss), torch.randn(5, 5)
    model, path = export(module, (torch.randn(3, 7, 5), adjacency))
    assert "other: with no batch axis" in caplog.text
    assert "loss is left out" in caplog.text
    assert read_bundle(path).manifest.limits.min_length == 2
    (x,) = features(4, 9)
    (got,) = model.run(list(x.numpy())).values()
    assert_close(got, module(x, adjacency)["last"].detach().numpy())


def shrinks_its_batch(m, x):
    state, start = x.data.new_zeros(x.batch_sizes[0], 6), 0
    for rows in x.batch_sizes:
        state = torch.cat([m.cell(x.data[start : start + rows], state[:rows]), state[rows:]])
        start = start + rows
    return state


@slow
@pytest.mark.parametrize(
    ("function", "max_batch"), [(lambda m, x: m.gru(x)[1][0], 4), (shrinks_its_batch, 1)]
)
def test_a_module_may_take_a_packed_sequence(function, max_batch, export):
    example = rnn.pack_sequence([torch.randn(length, 5) for length in (7, 4, 2)])
    model, path = export(module := Around(function), example)
    assert read_bundle(path).manifest.limits.max_batch == max_batch
    rows = [torch.randn(length, 5) for length in LENGTHS]
    wanted = np.concatenate([results(module, (rnn.pack_sequence([x]),))[0] for x in rows])
    assert_close(model.run([x.numpy() for x in rows])["output"], wanted)


def acts(m, batch):
    state = m.gru(batch.frames * batch.gain)[1][0]
    move = torch.distributions.Normal(m.mix(state), state.exp())
    return types.SimpleNamespace(key=torch.distributions.Categorical(logits=state), move=move)


@slow
def test_tensors_may_be_attributes_of_an_object_or_parameters_of_a_distribution(export):
    def batch(rows, time):
        return types.SimpleNamespace(frames=torch.randn(rows, time, 5), gain=2)

    model, _ = export(module := Around(acts).requires_grad_(False), batch)
    wanted = module(given := batch(4, 9))
    got = model.run(frames=list(given.frames.numpy()))
    assert list(got) == ["logits", "loc", "scale"]
    for pair in zip(
        got.values(), (wanted.key.logits, wanted.move.loc, wanted.move.scale), strict=True
    ):
        assert_close(pair[0], pair[1].numpy())
