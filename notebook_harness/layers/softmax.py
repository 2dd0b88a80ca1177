"""Softmax and its logarithm."""

import math
from dataclasses import dataclass

import numpy as np

from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.layers.base import FEW, BuiltIn, axis_of, require
from notebook_harness.layers.launching import Template


def launch_on_lines(kernel: str, x: np.ndarray, axis: int, out: np.ndarray, *arguments: object) -> None:
    """A kernel of softmax.cu, with a team for each line of x along `axis`."""
    n, after = x.shape[axis], x.shape[axis % x.ndim + 1 :]
    Template("softmax.cu", kernel).per_team(x.size // n, n, bool(after), out, *arguments, math.prod(after))


def log_softmax(x: np.ndarray, axis: int) -> np.ndarray:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@dataclass
class _AlongAxis(BuiltIn):
    axis: int = -1

    def check(self, x: np.ndarray) -> None:
        require(x.shape[axis_of(self, self.axis, x)], self, f"a non-empty axis {self.axis}", x)

    def launch(self, x: np.ndarray) -> np.ndarray:
        launch_on_lines(f"{self.op}_forward", x, self.axis, y := empty(x.shape, x.dtype), x)
        return y

    def launch_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        launch_on_lines(f"{self.op}_backward", x, self.axis, d_x := empty(x.shape, x.dtype), grad, x)
        return d_x

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        middle = Spec(cls(axis=1), [("batch", 19, 11)], dims=FEW)
        return Spec(cls(), [("batch", "n")], variants={"middle-axis": middle})


@dataclass
class Softmax(_AlongAxis, op="softmax"):
    """y = exp(x) / Σ exp(x), with the sum along `axis`. Any shape."""

    def formula(self, x: np.ndarray) -> np.ndarray:
        powers = np.exp(x - x.max(self.axis, keepdims=True))
        return powers / powers.sum(self.axis, keepdims=True)

    def formula_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        y = self.formula(x)
        return y * (grad - (grad * y).sum(self.axis, keepdims=True))


@dataclass
class LogSoftmax(_AlongAxis, op="log_softmax"):
    """y = x − log Σ exp(x), with the sum along `axis`. Any shape."""

    def formula(self, x: np.ndarray) -> np.ndarray:
        return log_softmax(x, self.axis)

    def formula_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return grad - np.exp(self.formula(x)) * grad.sum(self.axis, keepdims=True)
