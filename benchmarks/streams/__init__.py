"""The benchmark of streams, against plain ONNX Runtime making a call for each stream."""
