"""Which tile and which precisions keep a matrix product within an error budget?

notebook-harness tune examples/mixed_matmul.py
"""

import numpy as np

import notebook_harness as nh

m, n, k = 48, 40, 200
rng = np.random.default_rng(0)

matmul = nh.Tuning(
    nh.Kernel("mixed_matmul.cu", "matmul<A, B, C, SUM>"),
    arguments=[
        nh.TunablePrecision("C", nh.empty((m, n))),
        nh.TunablePrecision("A", rng.standard_normal((m, k))),
        nh.TunablePrecision("B", rng.standard_normal((k, n))),
        m,
        n,
        k,
    ],
    parameters={
        "TILE": [4, 8, 10, 16, 32, 64],
        "A": ["half", "bfloat16", "float"],
        "B": ["half", "float"],
        "C": ["half", "float"],
        "SUM": ["half", "float"],
    },
    restrictions=["TILE * TILE <= 1024"],
    block=("TILE", "TILE"),
    size=("n", "m"),
    expected={"c": lambda a, b: a @ b},
    metric="nrmse",
    budget=5e-4,
    observers=[nh.AccuracyObserver("max abs", "largest error")],
    derived={"flops per byte": "flops / bytes_moved", "GFLOP/s": "2 * m * n * k / time_ms / 1e6"},
    shapes={"a": ("m", "k"), "b": ("k", "n"), "c": ("m", "n")},  # lets the full validation sweep the sizes
)

if __name__ == "__main__":
    print(nh.tune(matmul))
