"""Convolution."""

import math
from dataclasses import dataclass

import numpy as np

from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.layers.base import FEW, BuiltIn, random_weight, require, require_numbers
from notebook_harness.layers.launching import Template
from notebook_harness.layers.strided import reduced
from notebook_harness.layers.window import Pair, Window, check_steps


@dataclass(eq=False)
class Conv2d(BuiltIn, op="conv2d"):
    """out[b, o, y, x] = Σ over c, i, j of P[b, c, y·sh + i·dh, x·sw + j·dw] · weight[o, c, i, j] + bias[o]

    P is the data padded with zeros, and c runs over the channels of o's group. The filter is not flipped.
    data is [batch, channels, H, W], weight is [outputs, channels / groups, KH, KW]. bias is optional.
    """

    weight: np.ndarray | None = None
    strides: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilations: Pair = (1, 1)
    groups: int = 1
    bias: np.ndarray | None = None

    def __post_init__(self) -> None:
        check_steps(self.strides, self.dilations, self.padding)
        require_numbers(self, "groups", low=1, whole=True)

    def check(self, data: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> None:
        fits = data.ndim == weight.ndim == 4 and data.shape[1] == weight.shape[1] * self.groups > 0
        rule = f"data [batch, {self.groups}·c, H, W] and weight [{self.groups}·o, c, KH, KW]"
        require(fits and len(weight) % self.groups == 0, self, rule, data, weight)
        require(bias is None or bias.shape == weight.shape[:1], self, "a bias for each filter", weight, bias)

    def _window(self, data: np.ndarray, weight: np.ndarray) -> Window:
        return Window.over(data, weight.shape[2:], self.strides, self.dilations, self.padding)

    def _matrices(self, data: np.ndarray, weight: np.ndarray) -> tuple[Window, np.ndarray, np.ndarray]:
        """Filters [groups, o, c·taps] and patches [batch, groups, c·taps, positions]."""
        window, depth = self._window(data, weight), weight[0].size
        patches = window.gather(data).reshape(len(data), self.groups, depth, math.prod(window.out))
        return window, weight.reshape(self.groups, -1, depth), patches

    def formula(self, data: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        window, filters, patches = self._matrices(data, weight)
        out = (filters @ patches).reshape(len(data), len(weight), *window.out)
        return out if bias is None else out + bias[:, None, None]

    def formula_backward(
        self, grad: np.ndarray, data: np.ndarray, weight: np.ndarray, bias: np.ndarray | None
    ) -> tuple:
        window, filters, patches = self._matrices(data, weight)
        d_bias, grad = grad.sum((0, 2, 3)), grad.reshape(len(data), *filters.shape[:2], patches.shape[-1])
        by_tap = (filters.mT @ grad).reshape(*data.shape[:2], math.prod(window.taps), *window.out)
        return window.scatter(by_tap), (grad @ patches.mT).sum(0).reshape(weight.shape), d_bias

    def _geometry(self, data: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        channels = np.array([self.groups, weight.shape[1], len(weight) // self.groups], np.int32)
        return self._window(data, weight).struct, channels, len(data)

    def launch(self, data: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        out = empty((len(data), len(weight), *self._window(data, weight).out), data.dtype)
        Template("convolution.cu", "conv2d_forward").per_tile(
            self.groups,
            len(weight) // self.groups,
            out.size // len(weight),
            out,
            data,
            weight,
            bias,
            *self._geometry(data, weight),
        )
        return out

    def launch_backward(self, grad: np.ndarray, data: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> tuple:
        d_data, d_weight, geometry = (
            empty(data.shape, data.dtype),
            empty(weight.shape, data.dtype),
            self._geometry(data, weight),
        )
        Template("convolution.cu", "conv2d_backward_data").per_tile(
            self.groups, weight.shape[1], data.size // data.shape[1], d_data, grad, weight, *geometry
        )
        Template("convolution.cu", "conv2d_backward_weight").per_tile(
            self.groups, len(weight) // self.groups, weight[0].size, d_weight, grad, data, *geometry
        )
        return d_data, d_weight, None if bias is None else reduced((0, 2, 3), grad).ravel()

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        strided = cls(random_weight(rng, 18, 3, 3, 2), (2, 3), (1, 0, 2, 1), (2, 1))
        variants = {
            "strided": Spec(strided, [("batch", 3, 9, 11)], dims=FEW),
            "grouped": Spec(cls(groups=2), [("batch", 6, 5, 6), (4, 3, 2, 3), (4,)], dims=FEW),
        }
        sizes = {"batch": [1, 2, 3, 4, 33], "h": [1, 3, 6, 33], "w": [1, 5, 7, 31, 32, 257]}
        return Spec(
            cls(random_weight(rng, 4, 2, 3, 3), padding=1, bias=random_weight(rng, 4)),
            [("batch", 2, "h", "w")],
            dims=sizes,
            variants=variants,
        )
