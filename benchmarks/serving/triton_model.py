"""The second baseline: the `model.py` of Triton's Python back end, around ONNX Runtime.

It is given ragged batches, which Triton's own ONNX back end could not merge, and runs them sorted,
in padded groups of similar length.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        parameters = json.loads(arguments["model_config"])["parameters"]
        self._group = int(parameters["group"]["string_value"])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(parameters["threads"]["string_value"])
        graph = Path(arguments["model_repository"], "1", "model.onnx")
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])

    def execute(self, requests: list[Any]) -> list[Any]:
        rows = [triton.get_input_tensor_by_name(each, "ids").as_numpy()[0] for each in requests]
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        responses: list[Any] = [None] * len(rows)
        for start in range(0, len(order), self._group):
            group = order[start : start + self._group]
            lengths = [len(rows[index]) for index in group]
            ids = np.zeros((len(group), lengths[-1]), np.int32)
            for place, index in enumerate(group):
                ids[place, : lengths[place]] = rows[index]
            feed = {"ids": ids, "lengths": np.array(lengths, np.int32)}
            scores, attention = self._session.run(None, feed)
            for place, index in enumerate(group):
                own = slice(place, place + 1)
                responses[index] = triton.InferenceResponse(
                    [
                        triton.Tensor("scores", scores[own]),
                        triton.Tensor("attention", attention[own, : lengths[place]]),
                    ]
                )
        return responses
