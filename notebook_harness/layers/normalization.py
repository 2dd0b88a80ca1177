"""Normalisation layers."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.layers.base import FEW, BuiltIn, random_weight, require, require_numbers
from notebook_harness.layers.launching import Template, accumulator

Optional = np.ndarray | None


def _affine(normal: np.ndarray, weight: Optional, bias: Optional) -> np.ndarray:
    return normal * (1 if weight is None else weight) + (0 if bias is None else bias)


class _RowNorm(BuiltIn):
    centred: ClassVar[bool]
    eps: float

    def __post_init__(self) -> None:
        require_numbers(self, "eps", low=0)

    def check(self, x: np.ndarray, *vectors: Optional) -> None:
        fits = x.ndim and x.shape[-1] and all(v is None or v.shape == x.shape[-1:] for v in vectors)
        require(fits, self, "x [..., n] with weights [n]", x, *vectors)

    def _centre(self, x: np.ndarray) -> np.ndarray:
        return x - x.mean(-1, keepdims=True) if self.centred else x

    def normalised(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        centred = self._centre(x)
        scale = 1 / np.sqrt((centred * centred).mean(-1, keepdims=True) + self.eps)
        return centred * scale, scale

    def formula_backward(self, grad: np.ndarray, x: np.ndarray, weight: Optional, bias: Optional = None) -> tuple:
        (normal, scale), rows, g = self.normalised(x), tuple(range(x.ndim - 1)), _affine(grad, weight, None)
        d_x = (self._centre(g) - normal * (g * normal).mean(-1, keepdims=True)) * scale
        return d_x, (grad * normal).sum(rows), grad.sum(rows)

    def launch(self, x: np.ndarray, weight: Optional, bias: Optional = None) -> np.ndarray:
        y, n = empty(x.shape, x.dtype), x.shape[-1]
        Template("normalization.cu", "row_norm_forward").per_team(
            x.size // n, n, False, y, x, weight, bias, self.centred, self.eps
        )
        return y

    def launch_backward(self, grad: np.ndarray, x: np.ndarray, weight: Optional, bias: Optional = None) -> tuple:
        n, rows = x.shape[-1], x.size // x.shape[-1]
        d_x, d_weight, d_bias = (empty(shape, x.dtype) for shape in (x.shape, n, n))
        saved = empty((rows, 2), accumulator(x.dtype))
        Template("normalization.cu", "row_norm_backward").per_team(
            rows, n, False, d_x, saved, grad, x, weight, self.centred, self.eps
        )
        Template("normalization.cu", "row_norm_backward_weights").per_team(
            n, rows, True, d_weight, d_bias, saved, grad, x
        )
        return d_x, d_weight, d_bias


@dataclass(eq=False)
class LayerNorm(_RowNorm, op="layer_norm"):
    """y = (x − mean) / √(variance + eps) · weight + bias, over the last axis, with the biased variance.

    x is [..., n]. weight and bias are [n], and optional.
    """

    weight: Optional = None
    bias: Optional = None
    eps: float = 1e-5
    centred = True

    def formula(self, x: np.ndarray, weight: Optional = None, bias: Optional = None) -> np.ndarray:
        return _affine(self.normalised(x)[0], weight, bias)

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        variants = {
            "any-width": Spec(cls(), [("batch", "n"), ("n",), ("n",)], dims=FEW),
            "plain": Spec(cls(eps=1e-3), [("batch", 3, 9)], dims=FEW),
        }
        return Spec(cls(random_weight(rng, 40), random_weight(rng, 40)), [("batch", 40)], variants=variants)


@dataclass(eq=False)
class RMSNorm(_RowNorm, op="rms_norm"):
    """y = x / √(mean(x²) + eps) · weight, over the last axis.

    x is [..., n]. weight is [n], and optional.
    """

    weight: Optional = None
    eps: float = 1e-6
    centred = False

    def formula(self, x: np.ndarray, weight: Optional = None) -> np.ndarray:
        return _affine(self.normalised(x)[0], weight, None)

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        variants = {
            "any-width": Spec(cls(), [("batch", "n"), ("n",)], dims=FEW),
            "plain": Spec(cls(eps=1e-3), [("batch", 3, 9)], dims=FEW),
        }
        return Spec(cls(random_weight(rng, 40)), [("batch", 40)], variants=variants)


@dataclass(eq=False)
class BatchNorm(BuiltIn, op="batch_norm"):
    """y = (x − mean) / √(variance + eps) · weight + bias, for each channel.

    x is [batch, channels, ...]. The others are [channels], and weight and bias are optional. The mean and
    variance are the running ones. With `training` they are the batch's own, which mixes its samples by
    design; the running ones, if any, then move by `momentum` towards its mean and unbiased variance.
    """

    weight: Optional = None
    bias: Optional = None
    running_mean: Optional = None
    running_var: Optional = None
    eps: float = 1e-5
    momentum: float = 0.1
    training: bool = False
    stateful = ("running_mean", "running_var")

    def __post_init__(self) -> None:
        require_numbers(self, "eps", low=0)
        require_numbers(self, "momentum", low=0, high=1)

    def check(self, x: np.ndarray, weight: Optional, bias: Optional) -> None:
        vectors = (weight, bias, self.running_mean, self.running_var)
        fits = x.ndim > 1 and x.shape[1] and all(v is None or v.shape == x.shape[1:2] for v in vectors)
        require(fits, self, "x [batch, channels, ...] with weights and statistics [channels]", x, *vectors)
        if self.training:
            require(x.size > x.shape[1], self, "more than one value per channel in training", x)
        else:
            known = self.running_mean is not None and self.running_var is not None
            require(known, self, "running_mean and running_var, or training=True")

    def _running(self, dtype: np.dtype) -> np.ndarray:
        return np.stack([np.asarray(v, dtype) for v in (self.running_mean, self.running_var)], 1)

    def _track(self, moments: np.ndarray, x: np.ndarray) -> None:
        count = x.size // x.shape[1]
        for name, seen in zip(self.stateful, (moments[:, 0], moments[:, 1] * count / (count - 1)), strict=True):
            if (old := getattr(self, name)) is not None:
                setattr(self, name, ((1 - self.momentum) * old + self.momentum * seen).astype(old.dtype))

    def _moments(self, x: np.ndarray) -> np.ndarray:
        """[channels, 2]: the mean and the variance."""
        others = (0, *range(2, x.ndim))
        return np.stack([x.mean(others), x.var(others)], 1) if self.training else self._running(x.dtype)

    def _launch_moments(self, x: np.ndarray) -> np.ndarray:
        if not self.training:
            return self._running(accumulator(x.dtype))
        moments = empty((x.shape[1], 2), accumulator(x.dtype))
        self._per_channel("batch_norm_moments", x, x, moments, math.prod(x.shape[2:]))
        return moments

    def _per_channel(self, kernel: str, x: np.ndarray, first: np.ndarray, *arguments: object) -> None:
        Template("normalization.cu", kernel).per_team(x.shape[1], x.size // x.shape[1], x.ndim == 2, first, *arguments)

    def formula(self, x: np.ndarray, weight: Optional = None, bias: Optional = None) -> np.ndarray:
        mean, variance = (moments := self._moments(x)).T
        if self.training:
            self._track(moments, x)
        return _affine((x.swapaxes(1, -1) - mean) / np.sqrt(variance + self.eps), weight, bias).swapaxes(1, -1)

    def formula_backward(self, grad: np.ndarray, x: np.ndarray, weight: Optional, bias: Optional) -> tuple:
        (mean, variance), g, others = self._moments(x).T, grad.swapaxes(1, -1), tuple(range(x.ndim - 1))
        scale = 1 / np.sqrt(variance + self.eps)
        normal = (x.swapaxes(1, -1) - mean) * scale
        direct = g - g.mean(others) - normal * (g * normal).mean(others) if self.training else g
        return _affine(direct * scale, weight, None).swapaxes(1, -1), (g * normal).sum(others), g.sum(others)

    def launch(self, x: np.ndarray, weight: Optional, bias: Optional) -> np.ndarray:
        y, moments = empty(x.shape, x.dtype), self._launch_moments(x)
        if self.training:
            self._track(moments, x)
        Template("normalization.cu", "batch_norm_forward").mapped(
            y, x, moments, weight, bias, x.shape[1], math.prod(x.shape[2:]), self.eps
        )
        return y

    def launch_backward(self, grad: np.ndarray, x: np.ndarray, weight: Optional, bias: Optional) -> tuple:
        d_x, d_weight, d_bias = (empty(shape, x.dtype) for shape in (x.shape, x.shape[1], x.shape[1]))
        arguments = (grad, x, self._launch_moments(x), weight, self.training, math.prod(x.shape[2:]), self.eps)
        self._per_channel("batch_norm_backward", x, d_x, d_weight, d_bias, *arguments)
        return d_x, d_weight, d_bias

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        weight, bias, mean, spread = (random_weight(rng, 3) for _ in range(4))
        arrays, lengths = (weight, bias, mean, np.exp(spread)), {"n": [3, 19, 33, 257]}
        variants = {
            "training": Spec(cls(*arrays, training=True), [(5, 3, "n")], dims=lengths, batched=False),
            "training-rows": Spec(cls(eps=1e-3, training=True), [("n", 35)], dims=lengths, batched=False),
        }
        return Spec(cls(*arrays), [("batch", 3, "n")], dims=lengths, variants=variants)
