"""An existing ONNX file as the model to export. `source.py` puts the other modules together."""
