"""Softmax."""

from dataclasses import dataclass

import numpy as np

from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.layers.base import BuiltIn, require
from notebook_harness.layers.launching import Template


@dataclass
class Softmax(BuiltIn, op="softmax"):
    """y = exp(x) / Σ exp(x), with the sum along `axis`. Any shape."""

    axis: int = -1

    def check(self, x: np.ndarray) -> None:
        require(-x.ndim <= self.axis < x.ndim and x.shape[self.axis], self, f"a non-empty axis {self.axis}", x)

    def formula(self, x: np.ndarray) -> np.ndarray:
        powers = np.exp(x - x.max(self.axis, keepdims=True))
        return powers / powers.sum(self.axis, keepdims=True)

    def formula_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        y = self.formula(x)
        return y * (grad - (grad * y).sum(self.axis, keepdims=True))

    def _by_rows(self, kernel: str, *arrays: np.ndarray) -> np.ndarray:
        rows = [np.ascontiguousarray(np.swapaxes(array, self.axis, -1)) for array in arrays]
        out, n = empty(rows[0].shape, rows[0].dtype), rows[0].shape[-1]
        Template("softmax.cu", kernel).per_reduction(out.size // n, n, out, *rows, n)
        return np.swapaxes(out, self.axis, -1)

    def launch(self, x: np.ndarray) -> np.ndarray:
        return self._by_rows("softmax_forward", x)

    def launch_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self._by_rows("softmax_backward", grad, x)

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        middle = Spec(cls(axis=1), [("batch", 7, 3)], dims={"batch": [1, 2, 4]})
        return Spec(cls(), [("batch", "n")], variants={"middle-axis": middle})
