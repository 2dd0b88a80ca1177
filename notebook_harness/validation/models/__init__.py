"""Whole models, layer by layer. Importing this loads neither torch nor ONNX."""
