"""Means over a sliding window."""

import math
from dataclasses import dataclass

import numpy as np

from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.layers.base import FEW
from notebook_harness.layers.launching import Template
from notebook_harness.layers.window import IMAGE_SIZES, Pooling, Window


@dataclass
class AvgPool2d(Pooling, op="avg_pool2d"):
    """out[b, c, y, x] = mean over i, j of P[b, c, y·sh + i, x·sw + j]

    P is the data, [batch, channels, H, W], padded with zeros. Those count in the mean, as in torch, unless
    `count_include_pad` is false. Strides default to the pool's size.
    """

    count_include_pad: bool = True

    def _divisors(self, window: Window, dtype: np.dtype) -> np.ndarray:
        return window.gather(np.ones((1, 1, *window.image), dtype), self.count_include_pad).sum(2)

    def formula(self, data: np.ndarray) -> np.ndarray:
        window = self.window(data)
        return window.gather(data).sum(2) / self._divisors(window, data.dtype)

    def formula_backward(self, grad: np.ndarray, data: np.ndarray) -> np.ndarray:
        window = self.window(data)
        shares = grad / self._divisors(window, data.dtype)
        return window.scatter(shares[:, :, None].repeat(math.prod(window.taps), 2))

    def launch(self, data: np.ndarray) -> np.ndarray:
        window = self.window(data)
        out = empty((*data.shape[:2], *window.out), data.dtype)
        Template("window_mean.cu", "window_mean_forward").per_element(
            out, data, window.struct, self.count_include_pad, out.size
        )
        return out

    def launch_backward(self, grad: np.ndarray, data: np.ndarray) -> np.ndarray:
        d_data = empty(data.shape, data.dtype)
        Template("window_mean.cu", "window_mean_backward").per_element(
            d_data, grad, self.window(data).struct, self.count_include_pad, d_data.size
        )
        return d_data

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        variants = {
            "disjoint": Spec(cls(), [("batch", 3, 7, 8)], dims=FEW),
            "uneven": Spec(cls((2, 3), (3, 1), (1, 0, 0, 2), False), [("batch", 2, 8, 7)], dims=FEW),
        }
        return Spec(cls(3, 2, 1), [("batch", 2, "h", "w")], dims=IMAGE_SIZES, variants=variants)
