"""Launching the kernels in kernels/."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from notebook_harness.cuda.kernel import Kernel
from notebook_harness.errors import UsageError
from notebook_harness.files import shipped

_C_TYPES = {
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
    "int32": "int",
    "int64": "long long",
}
WARP, BLOCK = 32, 256
#: As in common.cuh.
_ITEMS = 4
#: A reduction gets more threads only once each has this many terms.
_TERMS = 8
_TILES = (4, 8, 16)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def block_for(threads: int) -> int:
    """Whole warps, up to a full block."""
    return min(BLOCK, WARP * blocks(max(threads, 1), WARP))


def accumulator(dtype: np.dtype) -> np.dtype:
    """`Wide<T>` in common.cuh."""
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


@functools.cache
def _instance(file: str, name: str, storage: np.dtype, more: str, across: bool) -> Kernel:
    dtype = storage.name
    if dtype not in _C_TYPES:
        raise UsageError(f"{name} takes {', '.join(_C_TYPES)}; got {dtype}")
    instance = f"{name}<{_C_TYPES[dtype]}, {more}>" if more else f"{name}<{_C_TYPES[dtype]}>"
    defines = {f"WITH_{dtype.upper()}": None, **({"ACROSS": True} if across else {})}
    return Kernel(shipped("kernels") / file, instance, defines=defines)


@dataclass(frozen=True)
class Template:
    """A kernel over the dtype of its first argument. A launch with nothing to do is left out."""

    file: str
    name: str
    #: The template arguments after the type, such as a functor.
    more: str = ""
    #: How teams.cuh lays out its teams.
    across: bool = False

    def launch(
        self, out: np.ndarray, *arguments: object, grid: int, block: int | tuple[int, int], shared: int = 0
    ) -> None:
        if grid:
            kernel = _instance(self.file, self.name, out.dtype, self.more, self.across)
            kernel(out, *arguments, grid=grid, block=block, shared=shared)

    def per_thread(self, threads: int, out: np.ndarray, *arguments: object) -> None:
        self.launch(out, *arguments, grid=blocks(threads, BLOCK), block=block_for(threads))

    def per_element(self, out: np.ndarray, *arguments: object) -> None:
        self.per_thread(out.size, out, *arguments)

    def mapped(self, out: np.ndarray, *arguments: object) -> None:
        """For `map_elements`. The kernel takes the number of elements last."""
        self.per_thread(blocks(out.size, _ITEMS), out, *arguments, out.size)

    def per_reduction(self, count: int, length: int, out: np.ndarray, *arguments: object) -> None:
        """A block each for `count` sums. Its size follows their length alone, which keeps their order fixed."""
        self.launch(out, *arguments, grid=count, block=block_for(blocks(length, _TERMS)))

    def per_team(self, count: int, length: int, across: bool, out: np.ndarray, *arguments: object) -> None:
        """A `Team` each for `count` sums; see teams.cuh. The kernel takes a `Teams` last."""
        teams, lanes = np.array([count, length], np.int64), blocks(length, _TERMS)
        grid, threads = (blocks(count, WARP), lanes * WARP) if across else (count, lanes)
        replace(self, across=across).launch(out, *arguments, teams, grid=grid, block=block_for(threads))

    def per_tile(self, problems: int, rows: int, columns: int, out: np.ndarray, *arguments: object) -> None:
        tile = next((tile for tile in _TILES if min(rows, columns) <= tile), _TILES[-1])
        self.launch(out, *arguments, grid=problems * blocks(rows, tile) * blocks(columns, tile), block=(tile, tile))
