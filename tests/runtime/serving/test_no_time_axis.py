"""A model that takes one step a call, on every way of serving it."""

import numpy as np
import pytest
import torch
from torch import nn

import rnnx

from support.reference import assert_close
from support.served import in_thread, tensors

pytestmark = pytest.mark.slow
INFER = "/v2/models/m/infer"


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory, self.act = nn.GRU(5, 6), nn.Linear(6, 2)

    def forward(self, seen, state):
        out, state = self.memory(seen[None], state)
        return {"action": self.act(out[0]), "next": state}


@pytest.fixture(scope="module")
def policy(exported):
    torch.manual_seed(0)
    module, example = Policy().requires_grad_(False), (torch.randn(9, 5), torch.randn(1, 9, 6))
    path = exported("policy", module, example=example, max_batch=4)
    return module, dict(zip(("seen", "state"), example, strict=True)), path


@pytest.mark.parametrize("engine", ["ort", "ort-cuda", "trt"])
def test_the_batcher_splits_its_rows_on_each_graph_engine(policy, machine, engine):
    module, inputs, path = policy
    with rnnx.load(path, engine) as model, rnnx.Batcher(model, max_tokens=7) as batcher:
        for got in model.run_padded(inputs), batcher.run(inputs):
            for name, wanted in module(**inputs).items():
                assert_close(got[name], wanted)


def test_the_server_takes_its_state_from_the_request_or_from_the_sequence(policy):
    module, inputs, path = policy
    state = torch.zeros(1, 1, 6)
    with in_thread({"m": path}, "ort") as server:
        server.app.endpoints[0].executor.engine.run = server.tap._run  # The tap reads lengths.
        for index, seen in enumerate(inputs["seen"].split(1)):
            plain = server.call(INFER, tensors(seen=seen.numpy(), state=np.asarray(state)))
            place = {"parameters": {"sequence_id": 1, "sequence_start": index == 0}}
            pushed = server.call(INFER, tensors(seen=seen.numpy()) | place)
            action, state = module(seen, state).values()
            assert_close(plain.outputs["action"], action)
            assert_close(pushed.outputs["action"], action)
