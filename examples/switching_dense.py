"""A switch between two right kernels that breaks bitwise batch invariance, and one that doesn't.

notebook-harness check examples/switching_dense.py:switching    # fails `batch`
notebook-harness check examples/switching_dense.py:steady       # ok
"""

import numpy as np

import notebook_harness as nh


def dense_with(name: str, outputs_per_block: int) -> nh.Function:
    kernel = nh.Kernel("switching_dense.cu", name)

    def dense(data: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """out = data · weightᵀ"""
        out = nh.empty((len(data), len(weight)), data.dtype)
        if out.size:
            arrays = map(np.ascontiguousarray, (data, weight))
            kernel(out, *arrays, *out.shape, data.shape[1], grid=-(-out.size // outputs_per_block), block=32)
        return out

    return nh.Function(dense)


def spec_with(few_rows_kernel: str) -> nh.Spec:
    few_rows, many_rows = dense_with(few_rows_kernel, 1), dense_with("per_thread", 32)
    implementations = [
        nh.Implementation("few_rows", few_rows, target="cuda", priority=15, when=lambda data, weight: data[0] < 12),
        nh.Implementation("many_rows", many_rows, target="cuda"),
    ]
    strategy = nh.Strategy(implementations, name="dense")
    return nh.Spec(strategy, [("batch", 40), (3, 40)], reference=nh.layers.Dense(), bitwise=True)


switching = spec_with("per_warp")
steady = spec_with("per_warp_in_order")
