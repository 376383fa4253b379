"""One small recurrent model, in each of the forms in which a bundle can be called."""

import torch
from torch import nn


class Speaker(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(6, 16, batch_first=True), nn.Linear(16, 4)

    def forward(self, x):
        return self.out(self.lstm(x)[0]).relu()


class OneRow(Speaker):
    """It is exported with `max_batch` 1."""


class OneStep(Speaker):
    def forward(self, x, h, c):
        y, (h, c) = self.lstm(x[:, None], (h, c))
        return self.out(y[:, 0]), h, c


EXAMPLES = {
    Speaker: [(3, 7, 6)],
    OneRow: [(3, 7, 6)],
    OneStep: [(3, 6), (1, 3, 16), (1, 3, 16)],
}


_LIMITS = {Speaker: {"max_length": 40}, OneRow: {"max_length": 40, "max_batch": 1}}


def module_of(kind):
    torch.manual_seed(0)
    return kind().eval()


def bundle_of(exported, kind, precision="fp32"):
    module, example = module_of(kind), tuple(map(torch.randn, EXAMPLES[kind]))
    key = "call form", kind.__name__, precision
    return exported(key, module, example=example, precision=precision, **_LIMITS.get(kind, {}))
