"""The models that the benchmark streams, each with the graph that its users would run by hand."""

import importlib.metadata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from rnnx.export import export_model
from rnnx.runtime.inputs.ragged import Array


@dataclass(frozen=True)
class Subject:
    name: str
    bundle: Path
    chunk_shape: tuple[int, ...]
    # The peer's graph gives the answer and then the next states. Their batch axis is the second.
    graph: bytes
    input: str
    batch_axis: int  # That of the graph's input and of its answer.
    states: dict[str, tuple[int, int]]  # The size of each state before and after its batch axis.
    constants: dict[str, Array] = field(default_factory=dict)


class Lstm(nn.Module):
    """An ordinary model, which knows nothing of streams."""

    def __init__(self, features: int, units: int) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(features, units, batch_first=True), nn.Linear(units, 1)

    def forward(self, x: torch.Tensor) -> Any:
        return self.head(self.lstm(x)[0])


def lstm(folder: Path, module: Lstm, steps: int) -> Subject:
    features, units = module.lstm.input_size, module.lstm.hidden_size
    example = (torch.randn(3, 7, features),)
    bundle = export_model(module, folder / f"lstm{units}.rnnx", example=example, max_length=256)
    name = f"LSTM {units}, {steps} step{'s' * (steps > 1)} a push"
    states = {"h": (1, units), "c": (1, units)}
    return Subject(name, bundle, (steps, features), _written_to_stream(module), "x", 1, states)


def silero_file() -> Path | None:
    """Returns the ONNX file of the silero-vad package, if that is installed."""
    for package in importlib.metadata.distributions(name="silero-vad"):
        return Path(str(package.locate_file("silero_vad/data/silero_vad.onnx")))
    return None


def silero(folder: Path, file: Path) -> Subject:
    rate = {"sr": np.array(16000)}
    frames = np.random.default_rng(0).uniform(-0.5, 0.5, (3, 576)).astype(np.float32)
    example = {"input": frames, "state": np.zeros((2, 3, 128), np.float32), **rate}
    bundle = export_model(file, folder / "silero.rnnx", example=example)
    states = {"state": (2, 128)}
    return Subject("silero-vad", bundle, (576,), file.read_bytes(), "input", 0, states, rate)


def _written_to_stream(module: Lstm) -> bytes:
    """Returns the shortest graph that passes the module's states. It has no transposes."""
    stored = {name: value.numpy() for name, value in module.state_dict().items()}

    def gates(name: str) -> Array:
        i, f, g, o = np.split(stored[f"lstm.{name}_l0"], 4)
        return np.concatenate([i, o, f, g])[None]

    weights = {
        "W": gates("weight_ih"),
        "R": gates("weight_hh"),
        "B": np.hstack([gates("bias_ih"), gates("bias_hh")]),
        "head": stored["head.weight"].T,
        "bias": stored["head.bias"],
    }
    inputs, units = ["x", "W", "R", "B", "", "h", "c"], module.lstm.hidden_size
    nodes = [
        helper.make_node("LSTM", inputs, ["all", "h1", "c1"], hidden_size=units),
        helper.make_node("MatMul", ["all", "head"], ["product"]),
        helper.make_node("Add", ["product", "bias"], ["y"]),
    ]
    values = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        for name in ("x", "h", "c", "y", "h1", "c1")
    ]
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "lstm", values[:3], values[3:], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    data: bytes = model.SerializeToString()
    return data
