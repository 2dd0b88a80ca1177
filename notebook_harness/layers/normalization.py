"""Normalisation layers."""

from dataclasses import dataclass

import numpy as np

from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.layers.base import BuiltIn, random_weight, require
from notebook_harness.layers.launching import Template, accumulator

Optional = np.ndarray | None


@dataclass(eq=False)
class LayerNorm(BuiltIn, op="layer_norm"):
    """y = (x − mean) / √(variance + eps) · weight + bias, over the last axis, with the biased variance.

    x is [..., n]. weight and bias are [n], and optional.
    """

    weight: Optional = None
    bias: Optional = None
    eps: float = 1e-5

    def check(self, x: np.ndarray, weight: Optional, bias: Optional) -> None:
        fits = x.ndim and x.shape[-1] and all(a is None or a.shape == x.shape[-1:] for a in (weight, bias))
        require(fits, self, "x [..., n] with weight and bias [n]", x, weight, bias)

    def _normalised(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scale = 1 / np.sqrt(x.var(-1, keepdims=True) + self.eps)
        return (x - x.mean(-1, keepdims=True)) * scale, scale

    def formula(self, x: np.ndarray, weight: Optional = None, bias: Optional = None) -> np.ndarray:
        return self._normalised(x)[0] * (1 if weight is None else weight) + (0 if bias is None else bias)

    def formula_backward(self, grad: np.ndarray, x: np.ndarray, weight: Optional, bias: Optional) -> tuple:
        (normal, scale), rows = self._normalised(x), tuple(range(x.ndim - 1))
        g = grad if weight is None else grad * weight
        d_x = (g - g.mean(-1, keepdims=True) - normal * (g * normal).mean(-1, keepdims=True)) * scale
        return d_x, (grad * normal).sum(rows), grad.sum(rows)

    def launch(self, x: np.ndarray, weight: Optional, bias: Optional) -> np.ndarray:
        y, n = empty(x.shape, x.dtype), x.shape[-1]
        Template("normalization.cu", "layer_norm_forward").per_reduction(
            x.size // n, n, y, x, weight, bias, n, self.eps
        )
        return y

    def launch_backward(self, grad: np.ndarray, x: np.ndarray, weight: Optional, bias: Optional) -> tuple:
        n, rows = x.shape[-1], x.size // x.shape[-1]
        d_x, d_weight, d_bias = (empty(shape, x.dtype) for shape in (x.shape, n, n))
        moments = empty((rows, 2), accumulator(x.dtype))
        Template("normalization.cu", "layer_norm_backward").per_reduction(
            rows, n, d_x, moments, grad, x, weight, n, self.eps
        )
        Template("normalization.cu", "layer_norm_backward_weights").per_element(
            d_weight, d_bias, moments, grad, x, rows, n
        )
        return d_x, d_weight, d_bias

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        variants = {
            "any-width": Spec(cls(), [("batch", "n"), ("n",), ("n",)]),
            "plain": Spec(cls(eps=1e-3), [("batch", 3, 9)], dims={"batch": [1, 2, 4]}),
        }
        return Spec(cls(random_weight(rng, 40), random_weight(rng, 40)), [("batch", 40)], variants=variants)
