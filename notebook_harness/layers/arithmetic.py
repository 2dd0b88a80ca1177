"""Sums and products with broadcasting."""

from dataclasses import dataclass

import numpy as np

from notebook_harness.core.spec import Spec
from notebook_harness.layers.base import FEW, BuiltIn, axis_of, random_weight, require
from notebook_harness.layers.strided import combined, reduced


def _spread_axes(operand: np.ndarray, grad: np.ndarray) -> tuple[int, ...]:
    """The axes along which an operand was broadcast."""
    shape = (1,) * (grad.ndim - operand.ndim) + operand.shape
    return tuple(axis for axis, size in enumerate(shape) if size != grad.shape[axis])


def _summed_to(operand: np.ndarray, grad: np.ndarray) -> np.ndarray:
    return grad.sum(_spread_axes(operand, grad)).reshape(operand.shape)


def _launch_summed_to(operand: np.ndarray, grad: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
    axes, operation = _spread_axes(operand, grad), "First" if times is None else "Times"
    return (reduced(axes, grad, times, operation) if axes else combined(operation, grad, times)).reshape(operand.shape)


class _Broadcasting(BuiltIn):
    def check(self, a: np.ndarray, b: np.ndarray) -> None:
        fits = all(m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False))
        require(fits, self, "shapes that broadcast: counted from the last axis, sizes are equal or 1", a, b)

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        variants = {
            "crossed": Spec(cls(), [("batch", 1, 37), ("batch", 11, 1)], dims=FEW),
            "long": Spec(cls(), [("batch", 300), ("batch", 1)], dims={"batch": [2]}),
            "shared": Spec(cls(), [(3, 1, 2), ("batch", 3, 5, 2)], dims=FEW),
            "scalar": Spec(cls(), [("batch", 7), ()], dims=FEW),
        }
        return Spec(cls(), [("batch", "n"), ("batch", "n")], variants=variants)


@dataclass
class Add(_Broadcasting, op="add"):
    """out = a + b, broadcast as in NumPy."""

    def formula(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a + b

    def formula_backward(self, grad: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple:
        return _summed_to(a, grad), _summed_to(b, grad)

    def launch(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return combined("Plus", a, b)

    def launch_backward(self, grad: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple:
        return _launch_summed_to(a, grad), _launch_summed_to(b, grad)


@dataclass
class Multiply(_Broadcasting, op="multiply"):
    """out = a · b, element by element, broadcast as in NumPy."""

    def formula(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a * b

    def formula_backward(self, grad: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple:
        return _summed_to(a, grad * b), _summed_to(b, grad * a)

    def launch(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return combined("Times", a, b)

    def launch_backward(self, grad: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple:
        return _launch_summed_to(a, grad, b), _launch_summed_to(b, grad, a)


class _PerChannel(BuiltIn):
    """`operation` between x and a vector that lies along one of its axes."""

    axis: int
    operation: type[_Broadcasting]

    def check(self, x: np.ndarray, vector: np.ndarray) -> None:
        fits = vector.shape == (x.shape[axis_of(self, self.axis, x)],)
        require(fits, self, f"a vector as long as axis {self.axis} of x", x, vector)

    def aligned(self, x: np.ndarray, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return x, vector.reshape(len(vector), *[1] * (x.ndim - 1 - self.axis % x.ndim))

    def formula_backward(self, grad: np.ndarray, x: np.ndarray, vector: np.ndarray) -> tuple:
        d_x, d_vector = self.operation().formula_backward(grad, *self.aligned(x, vector))
        return d_x, d_vector.ravel()

    def launch(self, x: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return self.operation().launch(*self.aligned(x, vector))

    def launch_backward(self, grad: np.ndarray, x: np.ndarray, vector: np.ndarray) -> tuple:
        d_x, d_vector = self.operation().launch_backward(grad, *self.aligned(x, vector))
        return d_x, d_vector.ravel()

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        make: type = cls
        variants = {
            "any-width": Spec(cls(), [("batch", "n"), ("n",)], dims={**FEW, "n": [1, 19, 33, 1025]}),
            "channels": Spec(make(random_weight(rng, 3), axis=1), [("batch", 3, 5, 15)], dims=FEW),
        }
        return Spec(make(random_weight(rng, 9)), [("batch", 9)], variants=variants)


@dataclass(eq=False)
class Bias(_PerChannel, op="bias"):
    """y = x + bias, where bias has one value for each position along `axis`."""

    bias: np.ndarray | None = None
    axis: int = -1
    operation = Add

    def formula(self, x: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return np.add(*self.aligned(x, bias))


@dataclass(eq=False)
class Scale(_PerChannel, op="scale"):
    """y = x · weight, where weight has one value for each position along `axis`."""

    weight: np.ndarray | None = None
    axis: int = -1
    operation = Multiply

    def formula(self, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return np.multiply(*self.aligned(x, weight))
