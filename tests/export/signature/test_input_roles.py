"""An input's role follows from what the model does with it. A name only breaks a tie."""

import re

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_packed_sequence

import rnnx
from rnnx.export import export_model
from rnnx.export.options import ExportOptions
from rnnx.export.signature.input_roles import find_inputs
from rnnx.export.signature.value_ranges import ValueRanges
from rnnx.export.sources.copying import private_copy
from rnnx.export.sources.onnx.source import OnnxSource
from rnnx.export.sources.torch_module import ModuleSource

from support.comparing import assert_padded_matches
from support.user_models import pack, real

LENGTHS = torch.tensor([7, 2, 4])
RIGHT = real(LENGTHS, 7)
HOLES = torch.tensor([[1] * 7, [1, 0, 1, 1, 0, 0, 0], [0, 1, 1, 0, 1, 0, 0]]).bool()
SPAN = torch.tensor([[0, 0, 1, 1, 0, 0, 0]] * 3).bool()


class Model(nn.Module):
    """Applies a function to its own layers, a sequence and further inputs of any names."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.gru = nn.GRU(5, 6, batch_first=True)
        self.both = nn.LSTM(5, 3, 2, batch_first=True, bidirectional=True)
        self.conv, self.table = nn.Conv1d(5, 5, 5, padding=2), nn.Embedding(9, 5)
        self.flag, self.function = nn.Embedding(2, 5), function

    def forward(self, x, *others, **named):
        return self.function(self, x, *others, *named.values())


def before(n, x):
    return torch.arange(x.size(1))[None] < n[:, None]


def mean(steps, mask):
    return (steps * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def packs(m, x, n):
    return pad_packed_sequence(m.gru(pack(x, n))[0], True)[0].sum(1)


def gathers(m, x, n):
    return m.gru(x)[0][torch.arange(x.size(0)), n - 1]


def averages(m, x, mask):
    return mean(m.gru(x)[0], mask)


def averages_both_ways(m, x, mask):
    return mean(m.both(m.conv(x.mT).mT if not torch.jit.is_tracing() else x)[0], mask)


def attends_but_to(m, x, hidden):
    steps = m.gru(x)[0]
    weights = steps.sum(2).masked_fill(hidden.bool(), -1e9).softmax(1)
    return (steps * weights[..., None]).sum(1)


def flags_a_prefix(m, x, n):
    return m.gru(x + m.flag(before(n, x).long()))[0]


def forecasts(m, x, n):
    return m.gru(x * before(n, x)[..., None])[0]


def reads_observed(m, x, observed):
    return m.gru(x * observed[..., None])[0][:, -1]


def ignores(m, x, _):
    return m.gru(x)[0]


def scales(m, x, value):
    return m.gru(x)[1][0] * value.float().reshape(x.size(0), -1).mean(1, keepdim=True)


def roles(source, axes=None):
    """Returns each role after the first input's. A mask's has the value that marks padding."""
    specs = find_inputs(source, ValueRanges(source, None), axes or {}, None)[1:]
    return " ".join(f"mask{s.pad_value}" if s.role == "mask" else s.role for s in specs)


def module_roles(function, axes=None, **inputs):
    module = private_copy(Model(function))
    return roles(ModuleSource(module, "", {"x": torch.randn(3, 7, 5)} | inputs), axes)


def onnx_roles(function, name, values, path):
    axes = {"x": {0: "b", 1: "t"}, name: dict(enumerate("bt"[: values.ndim]))}
    options = {"dynamo": False, "input_names": list(axes), "dynamic_axes": axes}
    torch.onnx.export(Model(function), (torch.randn(3, 7, 5), values), path, **options)
    return roles(OnnxSource(path, None, ExportOptions.checked("fp32", None, 8, None, None, None)))


CERTAIN = {
    "packed": (packs, LENGTHS, "lengths"),
    "packed, after a leak": (lambda m, x, n: packs(m, x - x.mean(1, True), n), LENGTHS, "lengths"),
    "gathered": (gathers, LENGTHS, "lengths"),
    "float lengths": (lambda m, x, n: averages(m, x, before(n, x)), LENGTHS.float(), "lengths"),
    "full rows": (lambda m, x, n: averages(m, x, before(n, x)), torch.full((3,), 7), "lengths"),
    "masked steps": (lambda m, x, n: m.gru(x)[0] * before(n, x)[..., None], LENGTHS, "lengths"),
    "id": (lambda m, x, n: m.gru(x + m.table(n)[:, None])[0], LENGTHS, "row"),
    "mask": (averages, RIGHT, "mask0"),
    "counted mask": (lambda m, x, mask: packs(m, x, mask.sum(1)), RIGHT.long(), "mask0"),
    "counted padding": (lambda m, x, pad: packs(m, x, (1 - pad).sum(1)), 1 - RIGHT.long(), "mask1"),
    "all ones": (averages, torch.ones(3, 7), "mask0"),
    "all zeros": (attends_but_to, torch.zeros(3, 7, dtype=torch.int64), "mask1"),
    "padding": (attends_but_to, ~RIGHT, "mask1"),
    "flat": (lambda m, x, k: (m.gru(x)[0] * k[..., None]).flatten(0, 1), RIGHT, "mask0"),
    "segments": (lambda m, x, ids: m.gru(x + m.flag(ids))[0], RIGHT.long(), "step"),
}
GAPS = {
    "left": (averages, RIGHT.flip(1), "mask0"),
    "left padding": (attends_but_to, ~real(LENGTHS - 1, 7).flip(1), "mask1"),
    "holes": (averages, HOLES.float(), "mask0"),
    "padding with holes": (attends_but_to, ~HOLES, "mask1"),
    "entity": (averages, SPAN, "mask0"),
    "observed": (reads_observed, HOLES.float(), "mask0"),
}
IN_ONNX = ["packed", "gathered", "float lengths", "id", "mask", "counted mask", "all ones"]


@pytest.mark.parametrize("case", CERTAIN)
def test_a_role_is_found_under_a_misleading_name(case, caplog):
    function, values, role = CERTAIN[case]
    name = {"lengths": "user_ids", "row": "lengths", "mask0": "padding", "mask1": "valid"}
    assert module_roles(function, **{name.get(role, "attention_mask"): values}) == role
    assert not caplog.text


@pytest.mark.filterwarnings("ignore")  # The deprecated exporter has many.
@pytest.mark.parametrize("case", [*IN_ONNX, "padding", "counted padding", "segments"])
def test_a_role_is_found_in_an_onnx_file(case, tmp_path):
    function, values, role = CERTAIN[case]
    name = "lengths" if role in ("row", "step") else "input_2"
    assert onnx_roles(function, name, values, tmp_path / "m.onnx") == role


@pytest.mark.filterwarnings("ignore")
def test_an_onnx_file_may_leak_and_may_be_ambiguous(tmp_path, caplog):
    assert onnx_roles(averages_both_ways, "mask", RIGHT, tmp_path / "m.onnx") == "mask0"
    assert "mask is taken as the rows' mask" in caplog.text
    with pytest.raises(rnnx.InputError, match="prefix_len is ambiguous"):
        onnx_roles(flags_a_prefix, "prefix_len", LENGTHS, tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("function", "values", "role"),
    [
        (averages_both_ways, RIGHT, "mask0"),
        (lambda m, x, n: averages_both_ways(m, x, before(n, x)), LENGTHS, "lengths"),
        (lambda m, x, n: m.both(x)[0][torch.arange(len(x)), n - 1], LENGTHS, "lengths"),
        (lambda m, x, n: (m.gru(x)[0], gathers(m, x, n)), LENGTHS, "lengths"),
        (forecasts, torch.tensor([3, 5, 4]), "lengths"),
        (reads_observed, RIGHT.float(), "mask0"),
        (lambda m, x, n: (m.gru(x)[0], n + 0), LENGTHS, "lengths"),
        (lambda m, x, n: m.gru(x)[0].sum(1) / n[:, None], LENGTHS, "lengths"),
        (ignores, torch.full((3,), 7), "lengths"),
        (ignores, torch.ones(3, 7).bool(), "mask0"),
        (ignores, ~RIGHT, "mask1"),
    ],
)
def test_a_tie_is_broken_only_by_a_conventional_name(function, values, role, caplog):
    usual, other = ("seq_lens", "context_len") if role == "lengths" else ("mask", "answer_mask")
    assert module_roles(function, **{usual: values}) == role
    assert re.search(rf"{usual} is taken as .* of its name.*--axes {usual}=batch", caplog.text)
    with pytest.raises(rnnx.InputError, match=f"{other} is ambiguous"):
        module_roles(function, **{other: values})


@pytest.mark.parametrize("function", [ignores, scales])
def test_an_attention_mask_of_ones_is_a_mask(function, caplog):
    assert module_roles(function, attention_mask=torch.ones(3, 7).long()) == "mask0"
    assert "because of its name" in caplog.text


@pytest.mark.parametrize("case", GAPS)
def test_a_flag_with_gaps_is_plain_unless_it_is_named_as_a_mask(case, caplog):
    function, values, role = GAPS[case]
    assert module_roles(function, observed=values) == "step"
    assert not caplog.text
    assert module_roles(function, mask=values) == role
    assert "because of its name" in caplog.text


def test_a_divisor_is_the_lengths_if_the_example_is_padded_to_match(caplog):
    def masked(m, x, n, mask):
        return (m.gru(x)[0] * mask[..., None]).sum(1) / n[:, None]

    def summed(m, x, n):
        return m.gru(x)[0].sum(1) / n[:, None]

    assert module_roles(masked, a=LENGTHS, b=RIGHT) == "lengths mask0"
    assert module_roles(summed, x=torch.randn(3, 7, 5) * RIGHT[..., None], a=LENGTHS) == "lengths"
    assert caplog.text.count("the example is padded where it says") == 2


def test_lengths_and_a_mask_may_share_the_work():
    def both(m, x, mask, n):
        return mean(pad_packed_sequence(m.both(pack(x, n))[0], True)[0], mask)

    assert module_roles(both, a=RIGHT, b=LENGTHS) == "mask0 lengths"


def test_lengths_are_paired_with_their_sequences_in_any_order():
    module = private_copy(Model(lambda m, x, y, of_y, of_x: packs(m, x, of_x) * packs(m, y, of_y)))
    example = torch.randn(3, 7, 5), torch.randn(3, 7, 5), LENGTHS, LENGTHS.flip(0)
    source = ModuleSource(module, "", example)
    specs = find_inputs(source, ValueRanges(source, None), {}, None)
    assert [spec.axis for spec in specs] == ["time", "time2", "time2", "time"]


@pytest.mark.parametrize("name", ["prefix_len", "a"])
@pytest.mark.parametrize(
    ("function", "values", "stated"),
    [
        (flags_a_prefix, LENGTHS, ["lengths", "row"]),
        (lambda m, x, n: (flags_a_prefix(m, x, n), gathers(m, x, n)), LENGTHS, ["lengths", "row"]),
        (lambda m, x, at: m.both(x)[0][torch.arange(len(x)), at], LENGTHS - 1, ["lengths", "row"]),
        (scales, LENGTHS[:, None].float(), ["lengths", "row"]),
        (scales, RIGHT.long(), ["mask0", "mask1", "step"]),
        (scales, torch.zeros(3, 7).bool(), ["mask0", "mask1", "step"]),
    ],
)
def test_an_ambiguous_input_is_refused_with_options_that_settle_it(function, values, stated, name):
    with pytest.raises(rnnx.InputError, match=f"{name} is ambiguous") as raised:
        module_roles(function, **{name: values})
    options = re.findall(rf"--axes {name}=(\S+?),?(?: |$)", str(raised.value))
    assert [module_roles(function, {name: each}, **{name: values}) for each in options] == stated


@pytest.mark.parametrize(
    ("first", "cause"), [([7, 7, 7], "b is ambiguous"), ([7, 2, 4], "disagree in the example")]
)
def test_two_lengths_are_asked_about_unless_a_padded_example_shows_them_equal(first, cause):
    def two(m, x, a, b):
        return gathers(m, x * before(a, x)[..., None], b)

    with pytest.raises(rnnx.InputError, match=f"{cause}.*--axes b=batch"):
        module_roles(two, a=torch.tensor(first), b=torch.full((3,), 7))
    assert module_roles(two, a=LENGTHS, b=LENGTHS) == "lengths lengths"


def test_a_stated_masks_polarity_comes_from_the_model_then_the_example_then_the_user(caplog):
    assert module_roles(attends_but_to, {"a": "mask"}, a=torch.ones(3, 7)) == "mask1"
    assert module_roles(scales, {"a": "mask"}, a=~RIGHT) == "mask1"
    assert "If not, give --axes a=real_mask:batch,time" in caplog.text
    with pytest.raises(rnnx.InputError, match=r"which value of a marks padding.*a=padding_mask"):
        module_roles(scales, {"a": "mask"}, a=SPAN)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["left padding", "holes", "entity", "all zeros"])
def test_an_unusual_mask_exports_and_gives_the_modules_answer(case, tmp_path):
    function, values, _ = (CERTAIN | GAPS)[case]
    module, x = Model(function), torch.randn(3, 7, 5)
    example = {"x": x, "entity" if case == "entity" else "mask": values}
    path = export_model(module, tmp_path / "m", example=example, max_batch=8, max_length=30)
    assert_padded_matches(rnnx.load(path, "ort"), path, module, (x, HOLES.flip(0)[[0, 1, 1]]))
