"""The orders in which a launch's threads and blocks can run."""

import functools
import math

import numpy as np

from notebook_harness.cuda.emulator.state import C


@functools.lru_cache(maxsize=256)
def of_threads(count: int, order: str, seed: int) -> tuple[np.ndarray, int]:
    """The order, and its address."""
    threads = np.arange(count, dtype=np.uint32)
    if order == "shuffled":
        rng = np.random.default_rng(seed)
        warp_rank = rng.permutation(-(-count // C.WARP_SIZE))[threads // C.WARP_SIZE]
        threads = threads[np.lexsort((rng.permutation(count), warp_rank))]
    elif order == "reversed":
        threads = threads[::-1].copy()
    return threads, threads.ctypes.data


def of_blocks(count: int, order: str, seed: int) -> tuple[int, int]:
    """The first block, and the step to the next."""
    if order != "shuffled" or count == 1:
        return (count - 1, count - 1) if order == "reversed" else (0, 1)
    rng = np.random.default_rng(seed)
    stride = int(rng.integers(1, count + 1))
    while math.gcd(stride, count) != 1:
        stride += 1
    return int(rng.integers(count)), stride
