"""Small modules that mix steps in each of the ways that the passes over time must follow."""

import functools
import io
import warnings

import onnx
import onnx_ir as ir
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from rnnx.export import scan
from rnnx.runtime.bundle.manifest import Limits, Manifest, Padding, TensorSpec

from support.comparing import results

FEATURES = 4


class Formula(nn.Module):
    """A module whose `forward` is a function of the module and of its input, `[batch, time, 4]`."""

    def __init__(self, formula, **layers):
        super().__init__()
        self.formula = formula
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.formula(self, x)


class WithLengths(Formula):
    def forward(self, x, lengths):
        return self.formula(self, x, lengths)


class WithStates(Formula):
    def forward(self, x, a, b):
        return self.formula(self, x, a, b)


def lstm(**options):
    return nn.LSTM(FEATURES, options.pop("units", FEATURES), batch_first=True, **options)


def gru(**options):
    return nn.GRU(FEATURES, FEATURES, batch_first=True, **options)


def conv(kernel, **options):
    return nn.Conv1d(FEATURES, FEATURES, kernel, **options)


def over_time(layer, x):
    """Applies a layer that wants time as its last axis."""
    return layer(x.transpose(1, 2)).transpose(1, 2)


def padded(x, before, after=0, **options):
    return over_time(lambda steps: functional.pad(steps, (before, after), **options), x)


def packed(rnn, x, lengths):
    steps, final = rnn(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(steps, batch_first=True, total_length=x.shape[1])[0], final


def real(x, lengths):
    return (torch.arange(x.shape[1]) < lengths[:, None])[..., None]


def looped(cell, x, first, reverse=False):
    def step(state, given):
        state = cell(given, state)
        return state, state

    last, steps = scan(step, first.expand(x.shape[0], -1), x.transpose(0, 1), reverse=reverse)
    return steps.transpose(0, 1), last


def after_gru(head, **layers):
    return Formula(lambda m, x: head(m.rnn(x)[0]), rnn=gru(), **layers)


def before_gru(*front, crop=None):
    """A GRU's steps and last state, after layers that want time as their last axis."""

    def formula(m, x):
        steps, last = m.rnn(over_time(m.front, x)[:, :crop])
        return steps, last[0]

    return Formula(formula, front=nn.Sequential(*front), rnn=gru())


def learned(*shape):
    return nn.Parameter(torch.randn(*shape))


def _speaker(m, x):
    embedding = m.linear(m.lstm(x)[1][0][-1]).relu() + 0.1
    return embedding / embedding.norm(dim=1, keepdim=True)


def _crnn(m, x):
    columns = m.front(x.transpose(1, 2)[:, None]).flatten(1, 2).transpose(1, 2)
    return m.encoder(columns)[0].log_softmax(2)


def _causal_2d(m, x):
    image = m.conv(functional.pad(x[:, None], (1, 1, 2, 0)))
    return m.rnn(m.back(image)[:, 0, : x.shape[1]])[0]


def _stacked_frames(m, x):
    frames = x.shape[1] // 2
    return m.rnn(x[:, : 2 * frames].reshape(x.shape[0], frames, 2 * FEATURES))[1][0]


def _sub_bands(m, x):
    """Runs one layer across the features of each step, and one along time for each feature."""
    rows, time, _ = x.shape
    across = m.across(x.reshape(rows * time, FEATURES, 1))[0].reshape(rows, time, FEATURES, 2)
    along = m.along(across.transpose(1, 2).reshape(rows * FEATURES, time, 2))[0]
    return along.reshape(rows, FEATURES, time).transpose(1, 2)


def _learned_states(m, x):
    states = (m.h.expand(-1, x.shape[0], -1), m.c.expand(-1, x.shape[0], -1))
    return m.rnn(x, tuple(state.contiguous() for state in states))[0]


def _self_attention(steps):
    return (steps @ steps.transpose(1, 2)).softmax(2) @ steps


def _masked_mean(m, x, lengths):
    steps = m.rnn(over_time(m.conv, padded(x, 2)))[0]
    return (steps * real(x, lengths)).sum(1) / lengths[:, None]


def _cached(m, x, cache, h):
    joined = torch.cat([cache, x], 1)
    steps, h = m.rnn(over_time(m.conv, joined), h)
    return steps, h, joined[:, -2:]


def _swapped(m, x, c, h):
    steps, (h, c) = m.rnn(x, (h, c))
    return steps, h, c


def _forgets_history(m, x, h, c):
    steps, (h, c) = m.rnn(over_time(m.conv, padded(x, 2)), (h, c))
    return steps, h, c


# The models that stream. Each function gives a new one.
ONE_WAY = {
    "speaker": lambda: Formula(_speaker, lstm=lstm(num_layers=3), linear=nn.Linear(4, 3)),
    "last step": lambda: after_gru(lambda steps: steps[:, -1]),
    "last two steps": lambda: after_gru(lambda steps: steps[:, -2] * steps[:, -1]),
    "plain rnn": lambda: Formula(lambda m, x: m.rnn(x)[0], rnn=nn.RNN(4, 3, batch_first=True)),
    "learned states": lambda: Formula(
        _learned_states, rnn=lstm(num_layers=2), h=learned(2, 1, 4), c=learned(2, 1, 4)
    ),
    "state from the first step": lambda: Formula(
        lambda m, x: m.rnn(x, x[:, 0].tanh()[None])[0], rnn=gru()
    ),
    "projection": lambda: Formula(
        _learned_states, rnn=lstm(units=5, proj_size=3), h=learned(1, 1, 3), c=learned(1, 1, 5)
    ),
    "padded on the left": lambda: before_gru(
        nn.ConstantPad1d((2, 0), 0), conv(3), nn.ConstantPad1d((18, 0), 0.5), conv(3, dilation=9)
    ),
    "padded and cropped": lambda: before_gru(conv(3, padding=4, dilation=2), nn.Tanh(), crop=-4),
    "first step repeated": lambda: before_gru(nn.ReplicationPad1d((2, 0)), nn.MaxPool1d(3, 1)),
    "zeros in front": lambda: Formula(
        lambda m, x: over_time(m.conv, torch.cat([x.new_zeros(x.shape[0], 2, 4), x], 1)),
        conv=conv(3),
    ),
    "difference": lambda: after_gru(lambda steps: steps - padded(steps, 1)[:, :-1]),
    "cropped and then padded": lambda: after_gru(
        lambda s: s - functional.pad(s[:, :-1], (0, 0, 1, 0))
    ),
    "cropped after a first step": lambda: Formula(
        lambda m, x: m.rnn(torch.cat([torch.ones_like(x[:, :1]), x[:, :-1]], 1))[0], rnn=gru()
    ),
    "pre-emphasis": lambda: Formula(
        lambda m, x: m.rnn(torch.cat([x[:, :1], x[:, 1:] - 0.97 * x[:, :-1]], 1))[0], rnn=gru()
    ),
    "padded afterwards": lambda: before_gru(
        conv(3), nn.Tanh(), nn.ConstantPad1d((4, 0), 1), conv(3)
    ),
    "recent maximum": lambda: after_gru(
        lambda steps: over_time(nn.MaxPool1d(4, 1), padded(steps, 3, value=-torch.inf))
    ),
    "two dimensions": lambda: Formula(
        _causal_2d, conv=nn.Conv2d(1, 2, 3), back=nn.ConvTranspose2d(2, 1, (2, 1)), rnn=gru()
    ),
    "frames": lambda: before_gru(conv(3, stride=3), nn.ConstantPad1d((1, 0), 0), conv(3, stride=2)),
    "stacked frames": lambda: Formula(_stacked_frames, rnn=nn.GRU(8, 3, batch_first=True)),
    "running": lambda: after_gru(lambda s: (s.mean(1), s.sum(1), s.amax(1), s.cumsum(1))),
    "cumulative mean": lambda: after_gru(
        lambda steps: steps - steps.cumsum(1) / torch.arange(1, steps.shape[1] + 1)[:, None]
    ),
    "sum over length": lambda: after_gru(lambda steps: steps.sum(1) / steps.shape[1]),
    "sub-bands": lambda: Formula(
        _sub_bands,
        across=nn.GRU(1, 1, batch_first=True, bidirectional=True),
        along=nn.GRU(2, 1, batch_first=True),
    ),
    "loop": lambda: Formula(
        lambda m, x: looped(m.cell, x, m.first), cell=nn.GRUCell(4, 3), first=learned(1, 3)
    ),
    "packed": lambda: WithLengths(lambda m, x, n: packed(m.rnn, x, n)[0], rnn=lstm(num_layers=2)),
    "gathered by length": lambda: WithLengths(
        lambda m, x, n: m.rnn(x)[0][torch.arange(x.shape[0]), n - 1], rnn=gru()
    ),
    "one-hot last step": lambda: WithLengths(
        lambda m, x, n: (m.rnn(x)[0] * (real(x, n) & ~real(x, n - 1))).sum(1), rnn=gru()
    ),
    "masked maximum": lambda: WithLengths(
        lambda m, x, n: m.rnn(x)[0].masked_fill(~real(x, n), -torch.inf).amax(1), rnn=gru()
    ),
    "masked mean": lambda: WithLengths(_masked_mean, conv=conv(3), rnn=gru()),
}
# The models that pass states `a` and `b`, with those states' shapes for one row.
OWN_STATES = {
    "swapped": (lambda: WithStates(_swapped, rnn=lstm()), (1, -1, 4), (1, -1, 4)),
    "cached": (lambda: WithStates(_cached, conv=conv(3), rnn=gru()), (-1, 2, 4), (1, -1, 4)),
    "forgets history": (
        lambda: WithStates(_forgets_history, conv=conv(3), rnn=lstm()),
        *[(1, -1, 4)] * 2,
    ),
}
# The models that need later steps, with why each cannot stream.
TWO_WAY = {
    "crnn": (
        lambda: Formula(
            _crnn,
            front=nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            encoder=lstm(bidirectional=True),
        ),
        "the layer `encoder` is bidirectional",
    ),
    "centred": (
        lambda: before_gru(conv(5, padding=2, stride=2), nn.Tanh(), conv(3, padding=1, stride=2)),
        "the layer `front.0` looks at later steps",
    ),
    "unpadded": (lambda: before_gru(conv(3)), "`front.0` gives fewer steps than it takes"),
    "pooled": (
        lambda: before_gru(nn.MaxPool1d(3, 2, 1), nn.AvgPool1d(3, 1, 1, count_include_pad=False)),
        "`front.1` looks at later steps",
    ),
    "reflected": (lambda: before_gru(nn.ReflectionPad1d(1), conv(3)), "`front.1` looks at later"),
    "normalised": (lambda: before_gru(nn.InstanceNorm1d(4, eps=0.1)), "looks at later steps"),
    "in groups": (lambda: before_gru(nn.GroupNorm(2, 4, eps=0.1)), "looks at later steps"),
    "statistics": (lambda: after_gru(lambda s: s.var(1, correction=0) + s.amin(1)), "later steps"),
    "attention": (lambda: after_gru(lambda s: s.softmax(1).transpose(1, 2) @ s), "later steps"),
    "self-attention": (lambda: after_gru(_self_attention), "later steps"),
    "flipped": (
        lambda: Formula(lambda m, x: m.rnn(x.flip(1))[0].flip(1), rnn=gru()),
        "later steps",
    ),
    "last step again": (lambda: after_gru(lambda s: torch.cat([s, s[:, -1:]], 1)), "later steps"),
    "never cropped": (lambda: after_gru(lambda s: padded(s, 1)), "more steps"),
    "loop backwards": (
        lambda: Formula(
            lambda m, x: looped(m.cell, x, m.first, True),
            cell=nn.GRUCell(4, 3),
            first=learned(1, 3),
        ),
        "the layer `cell` runs backwards",
    ),
    "positions": (
        lambda: after_gru(lambda s: (s + torch.arange(s.shape[1]).float()[:, None].sin()).amax(1)),
        "depends on the position of each step",
    ),
}

# These mix steps only where the input has a peak, which no random probe has.
ONE_WAY |= {
    "peaks counted": lambda: _on_peaks(lambda x, peaks: (peaks.sum(1), peaks.long().cumsum(1))),
    "any peak": lambda: _on_peaks(lambda x, peaks: (peaks.any(1).long(), (~peaks).all(1).long())),
    "shifted peaks": lambda: _on_peaks(
        lambda x, peaks: x + functional.pad(peaks[:, :-1], (0, 0, 1, 0)).float()
    ),
    "after a peak": lambda: _on_peaks(lambda x, peaks: x + padded(peaks.long(), 1)[:, :-1]),
}
TWO_WAY |= {
    "near a peak": (
        lambda: _on_peaks(
            lambda x, peaks: over_time(nn.MaxPool1d(3, 1), padded(1.0 * peaks, 1, 1))
        ),
        "looks at later steps",
    ),
    "scaled by the peak": (
        lambda: _on_peaks(lambda x, _: x / x.amax(1, keepdim=True).clamp(min=50)),
        "looks at later steps",
    ),
}


def _on_peaks(formula):
    module = Formula(lambda m, x: formula(x, x > 50))
    module.needs_peaks = True
    return module


def made(name):
    """Returns a seeded model, and a function of `(batch, time)` that gives its arguments."""
    torch.manual_seed(0)
    make, *rest = (ONE_WAY[name],) if name in ONE_WAY else (OWN_STATES | TWO_WAY)[name]
    module, shapes = make().eval(), rest if name in OWN_STATES else []

    def example(batch, time):
        rng = torch.Generator().manual_seed(1000 * batch + time)
        sizes = [[batch if size < 0 else size for size in shape] for shape in shapes]
        arguments = [torch.randn(size, generator=rng) for size in [(batch, time, FEATURES), *sizes]]
        if hasattr(module, "needs_peaks"):
            arguments[0][arguments[0] > 1] = 100
        if isinstance(module, WithLengths):
            arguments.append(torch.tensor([max(1, time - 2 * row) for row in range(batch)]))
        return tuple(arguments)

    return module, example


# The older exporter cannot trace these, or traces them for one shape only.
NEED_RNNX_TRACER = ("projection", "loop", "loop backwards", "packed")


@functools.cache
def traced(name):
    """Returns a model's graph from PyTorch's older exporter, which is quick, and its inputs."""
    module, example = made(name)
    arguments, file = example(3, 13), io.BytesIO()
    specs = [TensorSpec("x", "step", "float32", ["batch", "time", FEATURES], 0, 1)]
    if isinstance(module, WithLengths):
        specs.append(TensorSpec("lengths", "lengths", "int64", ["batch"]))
    axes = {s.name: {i: a for i, a in enumerate(s.shape) if isinstance(a, str)} for s in specs}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, arguments, file, dynamo=False, input_names=list(axes), dynamic_axes=axes
        )
    shortest = next(time for time in range(1, 13) if _accepts(module, example(2, time)))
    limits, padding = Limits(8, 64, shortest), Padding(False, None)
    manifest = Manifest(name, "", "fp32", specs, [], limits, padding, None, None, built_in=False)
    graph = onnx.load_from_string(file.getvalue())
    for output in graph.graph.output:
        output.type.tensor_type.ClearField("shape")
    return ir.from_proto(graph), manifest


def _accepts(module, arguments):
    try:
        return all(output.size for output in results(module, arguments))
    except (RuntimeError, ValueError, IndexError):
        return False
