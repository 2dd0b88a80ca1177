"""Matrix products."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from notebook_harness.core.result import Exhibits
from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.errors import unknown
from notebook_harness.layers import strategy_cases
from notebook_harness.layers.arithmetic import Bias
from notebook_harness.layers.base import BuiltIn, random_weight, require
from notebook_harness.layers.launching import Template, blocks
from notebook_harness.layers.strategy import Costs, Implementation, Strategy
from notebook_harness.layers.strided import reduced

# As in matmul.cu.
_LARGE_TILE, _LARGE_BLOCK = 64, (16, 16)
_WARP, _FEW_ROWS = 32, 8
# As in tensor_cores.cu.
_TENSOR_ROWS, _TENSOR_COLUMNS, _TENSOR_BLOCK = (16, 64), 64, 128
_DENSE_KERNELS = ("small_batch", "tiled")


def _strides(view: np.ndarray) -> np.ndarray:
    batch, row, column = (stride // view.itemsize for stride in view.strides)
    return np.array([batch * (len(view) > 1), row, column], np.int64)


def _batch_of(a: np.ndarray, b: np.ndarray) -> int:
    return len(b) if len(a) == 1 else len(a)


def _suits_tensor_cores(array: np.ndarray) -> bool:
    return array.dtype.name in ("float16", "bfloat16")


def product(a: np.ndarray, b: np.ndarray, batch: int | None = None) -> np.ndarray:
    """a[p]·b[p] for 3-D views with any strides; summed over p if `batch` is 1."""
    problems, (rows, depth), columns = _batch_of(a, b), a.shape[1:], b.shape[2]
    c = empty((problems if batch is None else batch, rows, columns), a.dtype)
    arguments = (c, a, b, _strides(a), _strides(b), rows, columns, depth)
    if len(c) == problems and _suits_tensor_cores(a):
        tile = _TENSOR_ROWS[rows > _TENSOR_ROWS[0]]
        grid = problems * blocks(rows, tile) * blocks(columns, _TENSOR_COLUMNS)
        Template("tensor_cores.cu", "matmul_on_tensor_cores", str(tile)).launch(
            *arguments, grid=grid, block=_TENSOR_BLOCK
        )
    elif len(c) == problems and min(rows, columns) >= _LARGE_TILE:
        grid = problems * blocks(rows, _LARGE_TILE) * blocks(columns, _LARGE_TILE)
        Template("matmul.cu", "matmul_large").launch(*arguments, grid=grid, block=_LARGE_BLOCK)
    elif len(c) == problems:
        Template("matmul.cu", "matmul").per_tile(problems, rows, columns, *arguments)
    else:
        Template("matmul.cu", "matmul_summed").per_tile(1, rows, columns, *arguments, problems)
    return c


@dataclass(eq=False)
class Dense(BuiltIn, op="dense"):
    """out = data · weightᵀ + bias

    data is [..., k], weight is [units, k], out is [..., units]. bias is [units], and optional.
    Up to 8 rows run on the `small_batch` kernel and more on `tiled`. Both give the same bits.
    In float16 and bfloat16 both are one kernel on tensor cores, whose tile has 16 rows or 64.
    """

    weight: np.ndarray | None = None
    units: int | None = None
    out_dtype: str = ""
    #: "small_batch" or "tiled", in place of the strategy's choice.
    implementation: str = ""
    bias: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.implementation not in ("", *_DENSE_KERNELS):
            raise unknown("implementation of Dense:", self.implementation, _DENSE_KERNELS)

    def strategy(self, costs: Costs | None = None) -> Strategy:
        """This layer as a strategy, in which measured costs can decide."""
        small, tiled = ((name, replace(self, implementation=name)) for name in _DENSE_KERNELS)
        implementations = [
            Implementation(*small, target="cuda", priority=15, when=_has_few_rows),
            Implementation(*tiled, target="cuda", priority=10),
        ]
        strategy = Strategy(implementations, name="dense", costs=costs)
        return strategy.pinned(self.implementation) if self.implementation else strategy

    def covering(self, spec: Spec) -> Spec:
        return strategy_cases.covering(spec)

    def exhibits(self, spec: Spec) -> Exhibits:
        return strategy_cases.exhibits(spec)

    def check(self, data: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> None:
        fits = weight.ndim == 2 and data.shape[-1:] == weight.shape[1:] and self.units in (None, len(weight))
        require(fits and weight.size, self, f"data [..., k] and weight [{self.units or 'units'}, k]", data, weight)
        require(bias is None or bias.shape == weight.shape[:1], self, "a bias for each unit", weight, bias)

    def formula(self, data: np.ndarray, weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        return data @ weight.T if bias is None else data @ weight.T + bias

    def formula_backward(
        self, grad: np.ndarray, data: np.ndarray, weight: np.ndarray, bias: np.ndarray | None
    ) -> tuple:
        return grad @ weight, _rows(grad)[0].T @ _rows(data)[0], _rows(grad)[0].sum(0)

    def launch(self, data: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
        out = self._product(data, weight)
        return out if bias is None else Bias()(out, bias)

    def _product(self, data: np.ndarray, weight: np.ndarray) -> np.ndarray:
        if _suits_tensor_cores(data) or (self.implementation or _dense_rule().choose(data).name) == "tiled":
            return product(_rows(data), weight.T[None]).reshape(*data.shape[:-1], len(weight))
        (units, depth), rows = weight.shape, math.prod(data.shape[:-1])
        out, grid = empty((*data.shape[:-1], units), data.dtype), blocks(rows, _FEW_ROWS) * blocks(units, _WARP)
        kernel = Template("matmul.cu", "dense_small_batch")
        kernel.launch(out, data, weight, rows, units, depth, grid=grid, block=(_WARP, _FEW_ROWS))
        return out

    def launch_backward(self, grad: np.ndarray, data: np.ndarray, weight: np.ndarray, bias: np.ndarray | None) -> tuple:
        rows = _rows(grad)
        d_bias = None if bias is None else reduced((0, 1), rows).ravel()
        return product(rows, weight[None]).reshape(data.shape), product(rows.mT, _rows(data))[0], d_bias

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        variants = {
            "any-size": Spec(cls(), [("batch", "k"), ("units", "k")]),
            "large-tiles": Spec(
                cls(random_weight(rng, 65, 18), implementation="tiled", bias=random_weight(rng, 65)), [(67, 18)]
            ),
        }
        return Spec(cls(random_weight(rng, 7, 20)), [("batch", 20)], variants=variants)


def _has_few_rows(data: tuple[int, ...], *_: tuple[int, ...]) -> bool:
    return math.prod(data[:-1]) <= _FEW_ROWS


@functools.cache
def _dense_rule() -> Strategy:
    return Dense().strategy()


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(1, -1, array.shape[-1])


@dataclass
class BatchMatmul(BuiltIn, op="batch_matmul"):
    """out[p] = A[p] · B[p]

    a is [batch, m, k], or [batch, k, m] with `transpose_a`. b is [batch, n, k] with `transpose_b`,
    which is the default, or else [batch, k, n]. An operand with a batch of 1 is reused. out is [batch, m, n].
    In float16 and bfloat16 it runs on tensor cores.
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
