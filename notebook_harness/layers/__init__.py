"""The built-in layers. Each runs CUDA kernels, and serves as a float64 reference for yours."""

from notebook_harness.layers.activations import (
    GELU,
    Abs,
    LeakyReLU,
    Log,
    ReLU,
    Sigmoid,
    SiLU,
    Softplus,
    Sqrt,
    Square,
    Tanh,
)
from notebook_harness.layers.arithmetic import Add, Bias, Multiply, Scale
from notebook_harness.layers.attention import CausalAttention, RotaryEmbedding
from notebook_harness.layers.base import CATALOGUE, BuiltIn
from notebook_harness.layers.boxes import GetValidCounts, MultiboxPrior, MultiboxTransformLoc
from notebook_harness.layers.convolution import Conv2d
from notebook_harness.layers.gramian import Gramian
from notebook_harness.layers.losses import CrossEntropyLoss, MSELoss
from notebook_harness.layers.matmul import BatchMatmul, Dense
from notebook_harness.layers.networks import GetValidCountsNMS, MultiboxDetection, ResidualBlock, TransformerBlock
from notebook_harness.layers.normalization import BatchNorm, LayerNorm, RMSNorm
from notebook_harness.layers.reductions import Max, Mean, Sum
from notebook_harness.layers.shapes import Concat, Crop, Pad, Reshape, Tile, Transpose
from notebook_harness.layers.softmax import LogSoftmax, Softmax
from notebook_harness.layers.sorting import Argsort, TopK
from notebook_harness.layers.sparse import Embedding, SparseDense, SparseDensePadded, SparseTranspose, pad_sparse
from notebook_harness.layers.stochastic import Dropout, GaussianNoise
from notebook_harness.layers.suppression import NonMaxSuppression
from notebook_harness.layers.window_max import Dilation2d, MaxPool2d
from notebook_harness.layers.window_mean import AvgPool2d

__all__ = [
    "CATALOGUE",
    "GELU",
    "Abs",
    "Add",
    "Argsort",
    "AvgPool2d",
    "BatchMatmul",
    "BatchNorm",
    "Bias",
    "BuiltIn",
    "CausalAttention",
    "Concat",
    "Conv2d",
    "Crop",
    "CrossEntropyLoss",
    "Dense",
    "Dilation2d",
    "Dropout",
    "Embedding",
    "GaussianNoise",
    "GetValidCounts",
    "GetValidCountsNMS",
    "Gramian",
    "LayerNorm",
    "LeakyReLU",
    "Log",
    "LogSoftmax",
    "MSELoss",
    "Max",
    "MaxPool2d",
    "Mean",
    "MultiboxDetection",
    "MultiboxPrior",
    "MultiboxTransformLoc",
    "Multiply",
    "NonMaxSuppression",
    "Pad",
    "RMSNorm",
    "ReLU",
    "Reshape",
    "ResidualBlock",
    "RotaryEmbedding",
    "Scale",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "SparseDense",
    "SparseDensePadded",
    "SparseTranspose",
    "Sqrt",
    "Square",
    "Sum",
    "Tanh",
    "Tile",
    "TopK",
    "TransformerBlock",
    "Transpose",
    "pad_sparse",
]
