"""Matrix products."""

from dataclasses import dataclass

import numpy as np

from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.layers.base import BuiltIn, random_weight, require
from notebook_harness.layers.launching import Template


def _strides(view: np.ndarray) -> np.ndarray:
    batch, row, column = (stride // view.itemsize for stride in view.strides)
    return np.array([batch * (len(view) > 1), row, column], np.int64)


def _batch_of(a: np.ndarray, b: np.ndarray) -> int:
    return len(b) if len(a) == 1 else len(a)


def product(a: np.ndarray, b: np.ndarray, batch: int | None = None) -> np.ndarray:
    """a[p]·b[p] for 3-D views with any strides; summed over p if `batch` is 1."""
    problems, (rows, depth), columns = _batch_of(a, b), a.shape[1:], b.shape[2]
    c = empty((problems if batch is None else batch, rows, columns), a.dtype)
    arguments = (c, a, b, _strides(a), _strides(b), rows, columns, depth)
    if len(c) == problems:
        Template("matmul.cu", "matmul").per_tile(problems, rows, columns, *arguments)
    else:
        Template("matmul.cu", "matmul_summed").per_tile(1, rows, columns, *arguments, problems)
    return c


@dataclass(eq=False)
class Dense(BuiltIn, op="dense"):
    """out = data · weightᵀ

    data is [..., k], weight is [units, k], out is [..., units].
    """

    weight: np.ndarray | None = None
    units: int | None = None
    out_dtype: str = ""

    def check(self, data: np.ndarray, weight: np.ndarray) -> None:
        fits = weight.ndim == 2 and data.shape[-1:] == weight.shape[1:] and self.units in (None, len(weight))
        require(fits and weight.size, self, f"data [..., k] and weight [{self.units or 'units'}, k]", data, weight)

    def formula(self, data: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return data @ weight.T

    def formula_backward(self, grad: np.ndarray, data: np.ndarray, weight: np.ndarray) -> tuple:
        return grad @ weight, _rows(grad)[0].T @ _rows(data)[0]

    def launch(self, data: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return product(_rows(data), weight.T[None]).reshape(*data.shape[:-1], len(weight))

    def launch_backward(self, grad: np.ndarray, data: np.ndarray, weight: np.ndarray) -> tuple:
        return product(_rows(grad), weight[None]).reshape(data.shape), product(_rows(grad).mT, _rows(data))[0]

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        any_size = Spec(cls(), [("batch", "k"), ("units", "k")])
        return Spec(cls(random_weight(rng, 7, 20)), [("batch", 20)], variants={"any-size": any_size})


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(1, -1, array.shape[-1])


@dataclass
class BatchMatmul(BuiltIn, op="batch_matmul"):
    """out[p] = A[p] · B[p]

    a is [batch, m, k], or [batch, k, m] with `transpose_a`. b is [batch, n, k] with `transpose_b`,
    which is the default, or else [batch, k, n]. An operand with a batch of 1 is reused. out is [batch, m, n].
    """

    transpose_a: bool = False
    transpose_b: bool = True
    out_dtype: str = ""

    def _oriented(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return a.mT if self.transpose_a else a, b.mT if self.transpose_b else b

    def check(self, a: np.ndarray, b: np.ndarray) -> None:
        require(a.ndim == b.ndim == 3, self, "3-D operands", a, b)
        left, right = self._oriented(a, b)
        require(left.shape[2] == right.shape[1], self, "operands that agree in k", a, b)
        require(len(a) == len(b) or 1 in (len(a), len(b)), self, "equal batches, or a batch of 1", a, b)

    def formula(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.matmul(*self._oriented(a, b))

    def formula_backward(self, grad: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple:
        left, right = self._oriented(a, b)
        pairs = zip(self._oriented(grad @ right.mT, left.mT @ grad), (a, b), strict=True)
        return tuple(d.sum(0, keepdims=True) if len(operand) == 1 else d for d, operand in pairs)

    def launch(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return product(*self._oriented(a, b))

    def launch_backward(self, grad: np.ndarray, a: np.ndarray, b: np.ndarray) -> tuple:
        left, right = self._oriented(a, b)
        return self._oriented(product(grad, right.mT, len(a)), product(left.mT, grad, len(b)))

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        few = {"batch": [1, 2, 4]}
        variants = {
            "transposed-a": Spec(cls(True, False), [("batch", 18, 5), ("batch", 18, 17)], dims=few),
            "shared-a": Spec(cls(False, False), [(1, 5, 18), ("batch", 18, 7)], dims=few),
            "shared-b": Spec(cls(True, True), [("batch", 18, 5), (1, 7, 18)], dims=few),
        }
        return Spec(cls(), [("batch", "m", "k"), ("batch", "n", "k")], variants=variants)
