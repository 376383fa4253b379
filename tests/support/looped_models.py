"""Loops and branches in the ways that people spell them. Each is a `forward` for `Layers`."""

import collections
import dataclasses

import torch
import torch.nn.functional as F
from torch import nn

LOOPS, BRANCHES, DECODERS, ONE_ROW_DECODERS = {}, {}, {}, {}


def among(kind):
    return lambda function: kind.setdefault(function.__name__, function)


class Layers(nn.Module):
    """Has the layers that the functions here use, and runs one of them."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(3)
        self.function = function
        self.cell, self.lstm_cell = nn.GRUCell(5, 5), nn.LSTMCell(5, 5)
        self.cells = nn.ModuleList(nn.GRUCell(5, 5) for _ in range(2))
        self.gru = nn.GRU(5, 5, batch_first=True)
        self.conv = nn.Conv2d(3, 8, 3, padding=1)
        self.embed, self.head = nn.Embedding(4, 5), nn.Linear(5, 4, bias=False)
        self.moves = nn.Parameter(torch.randn(4, 4))

    def forward(self, x, lengths=None):
        return self.function(self, *[x] if lengths is None else [x, lengths])


def zeros(x):
    return x.new_zeros(x.size(0), 5)


@among(LOOPS)
def by_range(m, x):
    h, c, steps = zeros(x), zeros(x), []
    for t in range(x.size(1)):
        h, c = m.lstm_cell(x[:, t], (h, c))
        steps.append(h)
    return torch.stack(steps, dim=1), c


@among(LOOPS)
def state_starts_as_none(m, x):
    state, steps = None, []
    for x_t in x.unbind(1):
        state = m.lstm_cell(x_t, state)
        steps += [state[0].unsqueeze(1)]
    return torch.cat(steps, 1), steps[-1], steps[0]


@among(LOOPS)
def both_directions(m, x):
    ahead, back, h, g = [], [], zeros(x), zeros(x)
    for x_t in x.transpose(0, 1):
        h = m.cell(x_t, h)
        ahead.append(h)
    for t in reversed(range(x.shape[1])):
        g = m.cells[0](x[:, t, :], g)
        back.insert(0, g)
    return torch.stack([torch.cat(pair, 1) for pair in zip(ahead, back, strict=True)], 1)


@among(LOOPS)
def counts_down(m, x):
    h, steps = zeros(x), []
    for t in range(x.size(1) - 1, -1, -1):
        h = m.cell(x.select(1, t), h)
        steps = steps + [h]  # noqa: RUF005
    return torch.stack(steps[::-1]).transpose(0, 1), sum(steps) / len(steps)


@among(LOOPS)
def layers_inside_time(m, x):
    states, steps = [None] * len(m.cells), []
    for t, step in enumerate(x.split(1, dim=1)):
        below = step.squeeze(1) + 0.1 * t
        for layer, cell in enumerate(m.cells):
            below = states[layer] = cell(below, states[layer])
        steps.append(below)
    return torch.stack(steps, 1), torch.stack(states, 1)


@among(LOOPS)
def time_inside_layers(m, x):
    steps = list(x.chunk(x.size(1), 1))
    for cell in m.cells:
        h, above = zeros(x), []
        for t in range(len(steps)):
            h = cell(steps[t][:, 0], h)
            above.append(h[:, None])
        steps = above
    return torch.cat(steps, dim=1)


@among(LOOPS)
def writes_into_a_tensor(m, x):
    out, h = x.new_zeros(x.size(0), x.size(1), 10), zeros(x)
    whole = torch.zeros(x.size(1), x.size(0), 5)
    for t in range(x.size(1)):
        h = m.cell(x[:, t], h)
        out[:, t, :5] = h
        whole[t] = h
    return out, whole.transpose(0, 1)


@among(LOOPS)
def reads_what_it_wrote(m, x):
    out = x.clone()
    for t in range(1, x.size(1)):
        out[:, t].add_(0.5 * out[:, t - 1])
    return out


@among(LOOPS)
def tests_for_the_first_step(m, x):
    for t in range(x.size(1)):
        if t == 0:
            h = m.cell(x[:, t])
            out = h.unsqueeze(1)
        else:
            h = m.cell(x[:, t], h)
            out = torch.cat((out, h.unsqueeze(1)), 1)
    return out


@among(LOOPS)
def tests_the_index(m, x):
    h, total = zeros(x), 0
    for t in range(x.size(1)):
        if t % 3 == 1:
            continue
        following = x[:, t + 1] if t < x.size(1) - 1 else zeros(x)
        h = m.cell(x[:, t] + following + x[:, max(t - 2, 0)], h)
        total += h
    return total


@among(LOOPS)
def masked_by_lengths(m, x, lengths):
    h, steps = zeros(x), []
    for t in range(x.size(1)):
        real = (t < lengths).float().unsqueeze(1)
        h = real * m.cell(x[:, t], h) + (1 - real) * h
        steps.append((h * real, real))
    values, reals = zip(*steps, strict=True)
    return torch.stack(values, 1), h / torch.cat(reals, 1).sum(1, keepdim=True)


@among(LOOPS)
def up_to_the_longest(m, x, lengths):
    h = zeros(x)
    for t in range(lengths.max()):
        h = torch.where((lengths > t)[:, None], m.cell(x[:, t], h), h)
    return h


@among(LOOPS)
def by_while(m, x):
    t, state, steps = 0, None, []
    while t < x.size(1):
        step, state = m.gru(x[:, t : t + 1], state)
        steps.append(step)
        t += 1
    return torch.cat(steps, 1)


@among(LOOPS)
def tests_at_the_end(m, x):
    t, steps = 0, [zeros(x)]
    while True:
        steps.append(m.cell(x[:, t], steps[-1]))
        t += 1
        if t >= x.size(1):
            break
    return torch.stack(steps[1:], 1)


@among(LOOPS)
def in_blocks(m, x):
    state, pieces = None, []
    for start in range(0, x.size(1), 3):
        piece, state = m.gru(x[:, start : min(start + 3, x.size(1))], state)
        pieces.append(piece + piece.mean(1, keepdim=True))
    return torch.cat(pieces, 1)


@among(LOOPS)
def in_split_blocks(m, x):
    return torch.cat([m.gru(block)[0] for block in x.split(16, 1)], 1) + x


@among(LOOPS)
def in_one_block(m, x):
    return torch.cat([m.gru(x[:, at : at + 5000])[0] for at in range(0, x.size(1), 5000)], 1)


@among(LOOPS)
def convolutional(m, x):
    frames, steps = x[:, :, None, :, None] * x[:, :, None, None, :], []
    h = c = torch.zeros(x.size(0), 2, 5, 5)
    for t in range(frames.size(1)):
        i, f, o, g = torch.split(m.conv(torch.cat([frames[:, t, ...], h], 1)), 2, dim=1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        h = torch.sigmoid(o) * torch.tanh(c)
        steps.append(h)
    return torch.stack(steps, 1)


@dataclasses.dataclass
class State:
    hidden: torch.Tensor
    count: int


@among(LOOPS)
def state_in_objects(m, x):
    m.kept, state, log = zeros(x), State(zeros(x), 0), collections.defaultdict(list)
    for x_t in x.unbind(1):
        m.kept = m.cell(x_t, m.kept)
        state = State(0.5 * state.hidden + m.kept, state.count + 1)
        log["hidden"].append(state.hidden / state.count)
    return torch.stack(log["hidden"], 1)


@among(LOOPS)
def fills_a_list(m, x):
    steps, h = [None] * x.size(1), None
    for t in range(x.size(1))[::-1]:
        steps[t] = h = m.cell(x[:, t], h)
    return torch.stack(steps, 1)


@among(LOOPS)
def attends_while_decoding(m, x):
    h, steps = zeros(x), []
    for _ in range(40):
        weights = F.softmax(x @ h[:, :, None], 1)
        h = m.cell((weights * x).sum(1), h)
        steps.append(h)
    return torch.stack(steps, 1)


@among(LOOPS)
def attends_to_earlier_inputs(m, x):
    return torch.stack([x[:, : t + 1].mean(1) for t in range(x.size(1))], 1)


@among(LOOPS)
def viterbi(m, x):
    emitted = m.head(x)
    best, trail = emitted[:, 0], []
    for emitted_t in emitted[:, 1:].unbind(1):
        best, source = (best[:, :, None] + m.moves).max(dim=1)
        best = best + emitted_t
        trail.append(source)
    path = [best.argmax(1, keepdim=True)]
    for source in trail[::-1]:
        path.append(source.gather(1, path[-1]))
    path.reverse()
    return torch.cat(path, dim=1)


@among(LOOPS)
def by_rows(m, x, lengths):
    steps, mask = m.gru(x)[0], torch.zeros(x.shape[:2])
    for row, length in enumerate(lengths):
        mask[row, :length] = 1
    last = torch.stack([steps[row, lengths[row] - 1] for row in range(len(x))])
    return last + (steps * mask[..., None]).sum(1)


@among(LOOPS)
def viterbi_by_rows(m, x, lengths):
    emitted = m.head(x)
    best, trail, paths = emitted[:, 0], [], []
    for t in range(1, x.size(1)):
        scores, source = (best[:, :, None] + m.moves).max(dim=1)
        best = torch.where((t < lengths)[:, None], scores + emitted[:, t], best)
        trail.append(source)
    for row in range(len(x)):
        path = [best[row].argmax().item()]
        for source in reversed(trail[: lengths[row] - 1]):
            path.append(source[row][path[-1]].item())
        paths.append(path[::-1])
    return paths


@among(BRANCHES)
def on_a_weight(m, x):
    return m.gru(x)[0] if m.moves.abs().sum() > 0 else x.mean(1)


@among(BRANCHES)
def on_the_input(m, x):
    if x.mean() > 0.1:
        x = -x
    elif not (x < 2).all() and x.min().item() < -2:
        x = x / x.abs().max()
    return m.gru(x)[0]


@among(BRANCHES)
def returns_early(m, x):
    h = m.gru(x)[1][0]
    if h.sum() > 0:
        return h
    return m.cell(h, h)


@among(BRANCHES)
def in_each_step(m, x):
    h = zeros(x)
    for x_t in x.unbind(1):
        if x_t.max() > 1:
            h[:, :2] = 0
        h = m.cell(x_t, h)
    return h


def start(m, x):
    return 4 * m.gru(x)[1][0], torch.ones(len(x), dtype=torch.long)


def advance(m, h, token):
    h = torch.sin(3 * m.cell(m.embed(token), h))
    return h, m.head(h).argmax(1)


@among(DECODERS)
def until_all_end(m, x):
    (h, token), written = start(m, x), []
    for _ in range(6):
        h, token = advance(m, h, token)
        written.append(token)
        if (token == 0).all():
            break
    return torch.stack(written, 1), h


@among(DECODERS)
def while_some_go_on(m, x):
    h, token = start(m, x)
    written, done = token[:, None], torch.zeros(len(x), dtype=torch.bool)
    while written.size(1) < 7 and done.sum() < len(x):
        h, token = advance(m, h, written[:, -1])
        written = torch.cat([written, token[:, None]], 1)
        done |= token == 0
    return written


@among(DECODERS)
def into_a_tensor(m, x):
    (h, token), scores = start(m, x), x.new_zeros(len(x), 6, 4)
    for t in range(6):
        h, token = advance(m, h, token)
        scores[:, t] = m.head(h)
        if not token.any():
            break
    return scores[:, : t + 1].softmax(2)


@among(ONE_ROW_DECODERS)
def without_the_end(m, x):
    (h, token), written = start(m, x), []
    for _ in range(2 * x.size(1)):
        h, token = advance(m, h, token)
        if token.item() == 0:
            return written
        written.append(token.item())
    return written


@among(ONE_ROW_DECODERS)
def may_end_in_its_first_pass(m, x):
    """Its first pass is traced apart, as `token` changes shape."""
    h, token, written = start(m, x)[0], torch.tensor([[1]]), []
    for _ in range(6):
        h, best = advance(m, h, token.view(1))
        if best.item() == 0:
            break
        written.append(best.item())
        token = best.squeeze()
    return written


@among(DECODERS)
def collapses_repeats(m, x):
    rows = []
    for scores in m.head(x):
        written, last = [], 0
        for token in scores.argmax(1).tolist():
            if token not in (last, 0):
                written.append(token)
            last = token
        rows.append(written)
    return rows
