"""Sums, means and maxima along axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from notebook_harness.core.spec import Spec
from notebook_harness.layers.base import FEW, BuiltIn, axis_of, require
from notebook_harness.layers.strided import combined, reduced


@dataclass
class _Reduction(BuiltIn):
    axis: int | Sequence[int] | None = None
    keepdims: bool = False

    def axes(self, x: np.ndarray) -> tuple[int, ...]:
        given = range(x.ndim) if self.axis is None else self.axis if isinstance(self.axis, Sequence) else [self.axis]
        return tuple(axis_of(self, axis, x) for axis in given)

    def terms(self, x: np.ndarray) -> int:
        return math.prod(x.shape[axis] for axis in self.axes(x))

    def check(self, x: np.ndarray) -> None:
        require(len(set(self.axes(x))) == len(self.axes(x)), self, f"each axis once, not {self.axis}", x)
        require(self.terms(x) or isinstance(self, Sum), self, "at least one value to reduce", x)

    def shaped(self, out: np.ndarray, x: np.ndarray) -> np.ndarray:
        """From a result that still has every axis."""
        return np.asarray(out if self.keepdims else out.squeeze(self.axes(x)))

    def restored(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return np.asarray(grad) if self.keepdims else np.expand_dims(grad, self.axes(x))

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        variants = {
            "middle-axis": Spec(cls(1), [("batch", "n", 3)], dims={**FEW, "n": [1, 19, 300]}),
            "two-axes": Spec(cls((1, -1), keepdims=True), [("batch", 5, 3, 7)], dims=FEW),
            "everything": Spec(cls(), [(6, 7)], batched=False),
        }
        return Spec(cls(-1), [("batch", "n")], variants=variants)


@dataclass
class Sum(_Reduction, op="sum"):
    """y = Σ x along `axis`: one axis, several, or by default all."""

    def factor(self, x: np.ndarray) -> float:
        return 1

    def formula(self, x: np.ndarray) -> np.ndarray:
        return self.shaped(x.sum(self.axes(x), keepdims=True), x)

    def formula_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self.restored(grad, x) * np.full_like(x, self.factor(x))

    def launch(self, x: np.ndarray) -> np.ndarray:
        return self.shaped(reduced(self.axes(x), x, factor=self.factor(x)), x)

    def launch_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return combined("First", np.broadcast_to(self.restored(grad, x), x.shape), factor=self.factor(x))


@dataclass
class Mean(Sum, op="mean"):
    """y = Σ x / n, over the n values along `axis`: one axis, several, or by default all."""

    def factor(self, x: np.ndarray) -> float:
        require(self.terms(x), self, "at least one value to reduce", x)
        return 1 / self.terms(x)

    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(super().formula(x) * self.factor(x))


@dataclass
class Max(_Reduction, op="max"):
    """y = max x along `axis`: one axis, several, or by default all.

    Tied maxima share the gradient equally. A NaN wins.
    """

    def formula(self, x: np.ndarray) -> np.ndarray:
        return self.shaped(x.max(self.axes(x), keepdims=True), x)

    def formula_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        winners = x == x.max(self.axes(x), keepdims=True)
        return winners * self.restored(grad, x) / winners.sum(self.axes(x), x.dtype, keepdims=True)

    def launch(self, x: np.ndarray) -> np.ndarray:
        return self.shaped(reduced(self.axes(x), x, combine="Max"), x)

    def launch_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        winners = combined("Equal", x, reduced(self.axes(x), x, combine="Max"))
        return combined("Times", winners, combined("Over", self.restored(grad, x), reduced(self.axes(x), winners)))
