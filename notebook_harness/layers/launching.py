"""Launching the kernels in kernels/."""

import functools
from dataclasses import dataclass

import numpy as np

from notebook_harness.cuda.kernel import Kernel
from notebook_harness.errors import UsageError
from notebook_harness.files import shipped

_C_TYPES = {"float16": "__half", "bfloat16": "__nv_bfloat16", "float32": "float", "float64": "double", "int32": "int"}
_WARP, _BLOCK = 32, 256
_TILES = (4, 8, 16)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def accumulator(dtype: np.dtype) -> np.dtype:
    """`Wide<T>` in common.cuh."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


@functools.cache
def _instance(file: str, name: str, storage: np.dtype) -> Kernel:
    dtype = storage.name
    if dtype not in _C_TYPES:
        raise UsageError(f"{name} takes {', '.join(_C_TYPES)}; got {dtype}")
    return Kernel(shipped("kernels") / file, f"{name}<{_C_TYPES[dtype]}>", defines={f"WITH_{dtype.upper()}": None})


@dataclass(frozen=True)
class Template:
    """A kernel over the dtype of its first argument. A launch with nothing to do is left out."""

    file: str
    name: str

    def launch(self, out: np.ndarray, *arguments: object, grid: int, block: int | tuple[int, int]) -> None:
        if grid:
            _instance(self.file, self.name, out.dtype)(out, *arguments, grid=grid, block=block)

    def per_element(self, out: np.ndarray, *arguments: object) -> None:
        self.launch(out, *arguments, grid=blocks(out.size, _BLOCK), block=_BLOCK)

    def per_reduction(self, count: int, length: int, out: np.ndarray, *arguments: object) -> None:
        """A block each for `count` sums. Its size follows their length alone, which keeps their order fixed."""
        block = min(_BLOCK, _WARP * blocks(max(length, 1), 8 * _WARP))
        self.launch(out, *arguments, grid=count, block=block)

    def per_tile(self, problems: int, rows: int, columns: int, out: np.ndarray, *arguments: object) -> None:
        tile = next((tile for tile in _TILES if min(rows, columns) <= tile), _TILES[-1])
        self.launch(out, *arguments, grid=problems * blocks(rows, tile) * blocks(columns, tile), block=(tile, tile))
