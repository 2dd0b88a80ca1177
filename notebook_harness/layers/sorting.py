"""Stable sorts."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from notebook_harness.core.inputs import as_dtype
from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.layers.base import FEW, BuiltIn, axis_of, require, require_numbers, require_setting
from notebook_harness.layers.launching import Template, block_for, blocks
from notebook_harness.layers.strided import contiguous
from notebook_harness.numerics.floats import is_float

#: As in sort.cu.
_RUN = 256
_INDEX_TYPES = ("int32", "int64", "float32", "float64")
_RETURNED = {"both": ("values", "indices"), "values": ("values",), "indices": ("indices",)}
_LENGTHS = {"n": [1, 3, 19, 32, 33, 256, 257, 1025]}


def stable_order(rows: np.ndarray, ascending: bool) -> np.ndarray:
    """Along the last axis. Equal values keep their order in both directions, and a NaN is the largest."""
    keys = rows.astype(np.float64) if is_float(rows.dtype) else rows
    if ascending:
        return np.argsort(keys, kind="stable")
    return rows.shape[-1] - 1 - np.argsort(keys[..., ::-1], kind="stable")[..., ::-1]


def launch_order(rows: np.ndarray, ascending: bool) -> np.ndarray:
    """`stable_order` by the kernels, in int32."""
    n, order, width = rows.shape[-1], empty(rows.shape, np.int32), _RUN
    runs = math.prod(rows.shape[:-1]) * blocks(n, _RUN)
    Template("sort.cu", "sort_runs").launch(rows, order, n, ascending, grid=runs, block=block_for(n))
    while width < n:
        merged = empty(rows.shape, np.int32)
        Template("sort.cu", "merge_runs").per_element(rows, merged, order, n, width, ascending, rows.size)
        order, width = merged, 2 * width
    return order


def launch_gather(data: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Picks along the axis of data that is order's last. A negative position gives −1."""
    k, (n, *trailing) = order.shape[-1], data.shape[order.ndim - 1 :]
    out = empty((*order.shape, *trailing), data.dtype)
    Template("sort.cu", "gather").per_element(out, data, order, k, n, math.prod(trailing), out.size)
    return out


def launch_scatter(grad: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The gradient of picking the first of a whole `order`, along the last axis."""
    d_data = empty(order.shape, grad.dtype)
    Template("sort.cu", "scatter").per_element(d_data, grad, order, grad.shape[-1], order.shape[-1], d_data.size)
    return d_data


class _Sorting(BuiltIn):
    axis: int
    dtype: str
    takes_integers = True

    def __post_init__(self) -> None:
        require_setting(as_dtype(self.dtype).name in _INDEX_TYPES, self, "dtype", " or ".join(_INDEX_TYPES))

    def check(self, data: np.ndarray) -> None:
        axis_of(self, self.axis, data)

    def swapped(self, array: np.ndarray) -> np.ndarray:
        return array.swapaxes(self.axis, -1)

    def launch_swapped(self, array: np.ndarray) -> np.ndarray:
        return contiguous(self.swapped(array))


@dataclass
class Argsort(_Sorting, op="argsort"):
    """indices holds the positions along `axis` that put data in order.

    Equal values keep the lower position first, in both directions. A NaN counts as the largest value.
    """

    axis: int = -1
    is_ascend: bool = True
    dtype: str = "int32"

    def output_names(self) -> tuple[str, ...]:
        return ("indices",)

    def formula(self, data: np.ndarray) -> np.ndarray:
        return self.swapped(stable_order(self.swapped(data), self.is_ascend)).astype(self.dtype)

    def launch(self, data: np.ndarray) -> np.ndarray:
        return self.launch_swapped(launch_order(self.launch_swapped(data), self.is_ascend)).astype(self.dtype)

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        descending = Spec(cls(1, False, "int64"), [("batch", 300, 2)], dims={"batch": [1, 2]})
        return Spec(cls(), [("batch", "n")], dims=_LENGTHS, variants={"descending": descending})


@dataclass
class TopK(_Sorting, op="topk"):
    """(values, indices) are the k largest along `axis`, in order; with `is_ascend`, the smallest.

    Equal values keep the lower position first. A NaN counts as the largest value. k < 1 means the whole axis.
    `ret_type` is "both", "values" or "indices".
    """

    k: int = 1
    axis: int = -1
    ret_type: str = "both"
    is_ascend: bool = False
    dtype: str = "int32"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_numbers(self, "k", whole=True)
        require_setting(self.ret_type in tuple(_RETURNED), self, "ret_type", '"both", "values" or "indices"')

    def check(self, data: np.ndarray) -> None:
        fits = self.k <= data.shape[axis_of(self, self.axis, data)]
        require(fits, self, f"at least k = {self.k} values along axis {self.axis}", data)

    def output_names(self) -> tuple[str, ...]:
        return _RETURNED[self.ret_type]

    def has_backward(self) -> bool:
        return self.ret_type != "indices"

    def _first(self, order: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(order[..., : self.k] if self.k > 0 else order)

    def _returned(self, values: np.ndarray, indices: np.ndarray) -> Any:
        both = values, indices.astype(self.dtype)
        return both if self.ret_type == "both" else both[self.ret_type == "indices"]

    def _upstream(self, grad: Any) -> np.ndarray:
        return grad[0] if self.ret_type == "both" else grad

    def formula(self, data: np.ndarray) -> Any:
        indices = self.swapped(self._first(stable_order(self.swapped(data), self.is_ascend)))
        return self._returned(np.take_along_axis(data, indices, self.axis), indices)

    def formula_backward(self, grad: Any, data: np.ndarray) -> np.ndarray:
        d_data, indices = np.zeros_like(data), self._first(stable_order(self.swapped(data), self.is_ascend))
        np.put_along_axis(d_data, self.swapped(indices), self._upstream(grad), self.axis)
        return d_data

    def launch(self, data: np.ndarray) -> Any:
        rows = self.launch_swapped(data)
        indices = self._first(launch_order(rows, self.is_ascend))
        return self._returned(self.launch_swapped(launch_gather(rows, indices)), self.launch_swapped(indices))

    def launch_backward(self, grad: Any, data: np.ndarray) -> np.ndarray:
        order = launch_order(self.launch_swapped(data), self.is_ascend)
        return self.launch_swapped(launch_scatter(self.launch_swapped(self._upstream(grad)), order))

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        variants = {
            "smallest": Spec(cls(2, 1, is_ascend=True, dtype="int64"), [("batch", 7, 3)], dims=FEW),
            "all-values": Spec(cls(0, ret_type="values"), [("batch", 9)], dims=FEW),
            "one-index": Spec(cls(ret_type="indices"), [("batch", 9)], dims=FEW),
        }
        sizes = {"batch": [1, 2, 3, 4, 33], "n": [3, 19, 33, 257, 600]}
        return Spec(cls(3), [("batch", "n")], dims=sizes, variants=variants)
