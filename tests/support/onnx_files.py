"""Writes small ONNX files from text, and runs them on ONNX Runtime as their own users would."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

GRU_WEIGHTS = {"W": (1, 18, 5), "R": (1, 18, 6)}  # These take 5 features to 6 units.


def graph_of(signature, body, opset=17, dtype=np.float32, **weights):
    """Returns a model. A weight is a shape to fill at random, or a list or a number as it is."""
    header = f'<ir_version: 8, opset_import: ["": {opset}]>'
    model, rng = (
        onnx.parser.parse_model(f"{header} g {signature} {{{body}}}"),
        np.random.default_rng(0),
    )
    for name, given in weights.items():
        is_shape = isinstance(given, tuple)
        values = rng.normal(0, 0.4, given).astype(dtype) if is_shape else np.array(given)
        values = values.astype(dtype) if values.dtype.kind == "f" else values
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    return model


def plain_session(model):
    """Returns a function from inputs by name to outputs by name, for a model or its path."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    data = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def assert_calls_match(model, manifest, original, calls, atol=2e-5):
    """Checks that one batch of these calls gives what the original file gives for each call."""

    def joined(spec, parts):
        has_batch = parts[0].ndim == len(spec.shape)
        return (np.concatenate if has_batch else np.stack)(parts, spec.batch_axis)

    feed = {s.name: joined(s, [call[s.name] for call in calls]) for s in manifest.inputs}
    outputs, wanted = model.run_padded(**feed), [original(call) for call in calls]
    for spec in manifest.outputs:
        whole = joined(spec, [each[spec.name] for each in wanted])
        assert outputs[spec.name].shape == whole.shape
        np.testing.assert_allclose(outputs[spec.name], whole, rtol=1e-4, atol=atol)
