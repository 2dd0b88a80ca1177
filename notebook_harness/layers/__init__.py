"""The built-in layers. Each runs CUDA kernels, and serves as a float64 reference for yours."""

from notebook_harness.layers.activations import GELU
from notebook_harness.layers.base import CATALOGUE, BuiltIn
from notebook_harness.layers.convolution import Conv2d
from notebook_harness.layers.matmul import BatchMatmul, Dense
from notebook_harness.layers.normalization import LayerNorm
from notebook_harness.layers.softmax import Softmax
from notebook_harness.layers.window_max import Dilation2d, MaxPool2d

__all__ = [
    "CATALOGUE",
    "GELU",
    "BatchMatmul",
    "BuiltIn",
    "Conv2d",
    "Dense",
    "Dilation2d",
    "LayerNorm",
    "MaxPool2d",
    "Softmax",
]
