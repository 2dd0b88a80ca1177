"""Your own kernel, once right and once with faults.

notebook-harness check examples/softmax.py:softmax
notebook-harness report examples/softmax.py
"""

import numpy as np
import scipy.special

import notebook_harness as nh


def layer_of(kernel: nh.Kernel):
    def softmax(x):
        """y = exp(x) / Σ exp(x), along each row of x [batch, n]."""
        x = np.ascontiguousarray(x)
        y = nh.empty(x.shape, x.dtype)  # elements that the kernel never writes get caught
        if len(x):
            kernel(y, x, x.shape[1], grid=len(x), block=128)
        return y

    return softmax


def reference(x):
    return scipy.special.softmax(x, axis=-1)


right = nh.Spec(
    layer_of(nh.Kernel("softmax.cu", "softmax_rows")), [("batch", "n")], reference=reference, name="softmax"
)
faulty = nh.Spec(
    layer_of(nh.Kernel("softmax.cu", "softmax_rows_faulty")),
    [("batch", "n")],
    reference=reference,
    name="softmax_faulty",
)
