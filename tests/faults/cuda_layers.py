import contextlib

import numpy as np

import notebook_harness as nh
from tests.faults import planted

ROWS = [("batch", "n")]

DOUBLE = """__global__ void twice(float* y, const float* x, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < LIMIT) y[i] = 2 * x[i];
}"""


def twice(limit="n", guard_empty=True, swallow=False):
    kernel = nh.Kernel.from_source(DOUBLE, "twice", defines={"LIMIT": limit})

    def layer(x):
        x = np.ascontiguousarray(x)
        y = nh.empty(x.shape, x.dtype)
        with contextlib.suppress(nh.KernelError if swallow else ()):
            if x.size or not guard_empty:
                kernel(y, x, x.size, grid=-(-x.size // 64), block=64)
        return y

    return nh.Spec(layer, ROWS, reference=lambda x: 2 * x)


@planted("gpu", r"out-of-bounds (read of x|write of y) in twice\n  <source>:3")
def guard_off_by_one(faulty):
    return twice("n+1" if faulty else "n")


@planted("gpu", r"out-of-bounds")
def layer_swallows_the_kernel_error(faulty):
    return twice("n+1" if faulty else "n", swallow=True)


@planted("gpu", r"the output is never written")
def tail_is_never_written(faulty):
    return twice("n/4*4" if faulty else "n")


@planted("gpu", r"grid\.x is 0")
def empty_batch_launches_an_empty_grid(faulty):
    return twice(guard_empty=not faulty)


@planted("gpu", r"grid\.y is 65537")
def batch_on_the_grids_y_axis(faulty):
    source = "__global__ void copy(float* y, const float* x) { int i = blockIdx.x + blockIdx.y; y[i] = x[i]; }"
    kernel = nh.Kernel.from_source(source, "copy")

    def layer(x):
        y = nh.empty(x.shape, x.dtype)
        if len(x):
            kernel(y, np.ascontiguousarray(x), grid=(1, len(x)) if faulty else len(x), block=1)
        return y

    return nh.Spec(layer, [("batch",)], reference=lambda x: x)


@planted("gpu", r"order in which threads run|race")
def missing_barrier_that_forward_order_hides(faulty):
    source = """__global__ void centre(float* y, const float* x) {
      __shared__ float first;
      if (threadIdx.x == 0) first = x[blockIdx.x * 64];
      BARRIER;
      y[blockIdx.x * 64 + threadIdx.x] = x[blockIdx.x * 64 + threadIdx.x] - first;
    }"""
    kernel = nh.Kernel.from_source(
        source, "centre", defines={"BARRIER": "__threadfence_block()" if faulty else "__syncthreads()"}
    )

    def layer(x):
        y = nh.empty(x.shape, x.dtype)
        if len(x):
            kernel(y, np.ascontiguousarray(x), grid=len(x), block=64)
        return y

    return nh.Spec(layer, [("batch", 64)], reference=lambda x: x - x[:, :1], dims={"batch": [1, 2, 5]})


@planted("gpu", r"never written|unwritten")
def atomics_into_an_uncleared_output(faulty):
    source = """__global__ void total(float* y, const float* x) {
      atomicAdd(y + blockIdx.x, x[blockIdx.x * 96 + threadIdx.x]);
    }"""
    kernel = nh.Kernel.from_source(source, "total")

    def layer(x):
        y = (nh.empty if faulty else np.zeros)(len(x), x.dtype)
        if len(x):
            kernel(y, np.ascontiguousarray(x), grid=len(x), block=96)
        return y

    return nh.Spec(layer, [("batch", 96)], reference=lambda x: x.sum(-1), dims={"batch": [1, 2, 5]})
