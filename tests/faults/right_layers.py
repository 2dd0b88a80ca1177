"""Correct code that a fixed tolerance, an exact comparison or `gradcheck` fails."""

import random

import numpy as np
import torch
from scipy import special
from torch import nn

import notebook_harness as nh
from tests.faults import ROWS, right
from tests.faults.torch_layers import seeded


@right
def clamp_on_its_kinks():
    layer = nh.Function(lambda x: np.clip(x, 0, 1), lambda grad, x: grad * ((x > 0) & (x < 1)))
    return nh.Spec(layer, [np.array([[0, 1, 1e-7, 0.5], [-1e-7, 0, 2, 1]], np.float32)])


@right
def sorting_with_ties():
    def backward(grad, x):
        np.put_along_axis(d_x := np.zeros_like(x), np.argsort(x, kind="stable"), grad, -1)
        return d_x

    return nh.Spec(nh.Function(np.sort, backward), ROWS, dtypes=["float16", "float32"])


@right
def textbook_gelu_with_typed_constants():
    def backward(grad, x):
        return grad * (0.5 * (1 + special.erf(x * 0.70710678)) + x * 0.3989423 * np.exp(-0.5 * x * x))

    layer = nh.Function(lambda x: 0.5 * x * (1 + special.erf(x * 0.70710678)), backward)
    return nh.Spec(layer, ROWS, reference=lambda x: x * special.ndtr(x))


@right
def saturated_sigmoid_gradient():
    def backward(grad, x):
        return 8 * grad * (y := special.expit(8 * x)) * (1 - y)

    return nh.Spec(nh.Function(lambda x: special.expit(8 * x), backward), ROWS, dtypes=["float16", "float32"])


@right
def column_deep_in_the_tail_of_gelu():
    bias = np.array([0, -4.5, -7, 1], np.float32)

    def gelu(x):
        return 0.5 * (x / 8 + bias) * (1 + special.erf((x / 8 + bias) * 0.5**0.5))

    return nh.Spec(gelu, [("batch", 4)], reference=lambda x: (x / 8 + bias) * special.ndtr(x / 8 + bias))


@right
def computes_in_float32_whatever_it_is_given():
    def rms_norm(x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    return nh.Spec(nh.from_torch(rms_norm), ROWS, dtypes=["float32", "bfloat16"])


@right
def only_the_backward_computes_in_float32():
    def backward(grad, x):
        return (grad * (1 - np.tanh(x.astype(np.float32)) ** 2)).astype(x.dtype)

    return nh.Spec(nh.Function(np.tanh, backward), ROWS)


@right
def float32_only_norm_with_a_reference():
    def forward(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-8)

    def backward(grad, x):
        y, scale = forward(x), np.sqrt((x * x).mean(-1, keepdims=True) + 1e-8)
        return (grad - y * (grad * y).mean(-1, keepdims=True)) / scale

    return nh.Spec(nh.Function(lambda x: forward(x.astype(np.float32)), backward), ROWS, reference=forward)


@right
def relu_in_place():
    return nh.Spec(nn.Sequential(nn.Flatten(), nn.ReLU(inplace=True)), [("batch", 3, 4)])


@right
def sequence_first_lstm():
    return nh.Spec(seeded(lambda: nn.LSTM(4, 3)), [torch.linspace(-9, 9, 60).reshape(5, 3, 4)])


@right
def long_sequential_sum():
    inputs = [nh.Input(("batch", 16384))]
    return nh.Spec(lambda x: np.cumsum(x, -1)[:, -1], inputs, reference=lambda x: x.sum(-1), dims={"batch": [1, 2, 4]})


@right
def float16_storage_with_float32_sums():
    def product(a, b):
        return (a.astype(np.float32) @ b.astype(np.float32)).astype(a.dtype)

    layer = nh.Function(product, lambda grad, a, b: (product(grad, b.T), product(a.T, grad)))
    return nh.Spec(layer, [("batch", "k"), ("k", 5)], reference=np.matmul, dtypes=["float16"])


@right
def blas_picks_its_algorithm_by_batch_size():
    return nh.Spec(seeded(lambda: nn.Linear(300, 20)), [("batch", 300)])


@right
def dropout_and_batch_norm_in_training():
    return nh.Spec(seeded(lambda: nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Dropout())), [(8, 5)])


@right
def noise_that_depends_on_the_dtype():
    return nh.Spec(nh.from_torch(lambda x: x * (1 + torch.randn_like(x) / 10)), ROWS, dtypes=["bfloat16"])


@right
def draws_from_the_global_generators():
    return nh.Spec(lambda x: x * (np.random.random(x.shape) < 0.5) * (1 + random.random()), ROWS)


@right
def deep_relu_network_in_half_precision():
    blocks = seeded(lambda: [part for _ in range(4) for part in (nn.Linear(24, 24), nn.ReLU())])
    return nh.Spec(nn.Sequential(*blocks), [("batch", 24)], dtypes=["float16"])
