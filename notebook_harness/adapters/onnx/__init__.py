"""ONNX graphs and nodes as layers. Importing any module here loads onnx and onnxruntime."""
