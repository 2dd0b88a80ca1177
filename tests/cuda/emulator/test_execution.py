import math

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.cuda import session

LANES = np.arange(64, dtype=np.int32)


def run(body, prelude="", block=64, grid=1, x=LANES, **launch):
    source = f"{prelude}\n__global__ void k(int* y, const int* x) {{ int t = threadIdx.x;\n{body}\n}}"
    y = np.zeros(64, np.int32)
    nh.Kernel.from_source(source, "k")(y, x, block=block, grid=grid, **launch)
    return y


@pytest.mark.parametrize("order", session.ORDERS)
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("__shared__ int s[64]; s[t] = x[t]; __syncthreads(); y[t] = s[63 - t];", LANES[::-1]),
        ("y[t] = __shfl_xor_sync(~0u, x[t], 5);", LANES ^ 5),
        ("y[t] = __shfl_down_sync(~0u, x[t], 3, 8);", np.where(LANES % 8 < 5, LANES + 3, LANES)),
        ("y[t] = __shfl_up_sync(~0u, x[t], 2);", np.where(LANES % 32 >= 2, LANES - 2, LANES)),
        ("y[t] = __shfl_sync(~0u, x[t], 19, 16);", LANES // 16 * 16 + 3),
        ("y[t] = t % 2 ? __shfl_sync(0xaaaaaaaa, t, 1) : __shfl_sync(0x55555555, t, 0);", LANES // 32 * 32 + LANES % 2),
        ("y[t] = __ballot_sync(~0u, x[t] < 3);", 7 * (LANES < 32)),
        ("y[t] = __syncthreads_count(x[t] % 4 == 0);", np.full(64, 16)),
        ("atomicAdd(y + t % 2, x[t]);", np.pad([992, 1024], (0, 62))),
        ("if (t >= 40) return; __syncthreads(); y[t] = 1;", LANES < 40),
        ("y[t] = 7 / x[t] * (t > 0);", np.pad(7 // LANES[1:], (1, 0))),
        ("if (t == 63) atomicExch(y, 1); else while (!atomicAdd(y, 0)) {}", np.pad([1], (0, 63))),
    ],
)
def test_threads_cooperate_in_any_order(body, expected, order):
    with session.using(order=order):
        np.testing.assert_array_equal(run(body), expected)


@pytest.mark.parametrize("order", session.ORDERS)
def test_every_block_runs_once(order):
    with session.using(order=order, seed=3):
        y = run("y[blockIdx.x + 4 * blockIdx.y + 12 * blockIdx.z] += 1;", block=1, grid=(4, 3, 5))
    np.testing.assert_array_equal(y, LANES < 60)


def test_calls_may_recurse_and_hold_barriers():
    prelude = """
    __device__ __noinline__ int fib(int n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }
    __device__ __noinline__ int mirror(int v) {
      __shared__ int s[64]; s[threadIdx.x] = v; __syncthreads(); return s[63 - threadIdx.x]; }
    """
    fibonacci = np.array([0, 1, 1, 2, 3, 5, 8, 13])
    np.testing.assert_array_equal(run("y[t] = t + mirror(fib(x[t] % 8));", prelude), LANES + fibonacci[LANES[::-1] % 8])


@pytest.mark.parametrize("name", ["exp", "log", "sin", "cos", "tanh", "erf", "sqrt"])
@pytest.mark.parametrize(("c_type", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_the_maths_library_is_accurate(name, c_type, dtype):
    x = np.geomspace(1e-3, 1e6 if name in ("sin", "cos") else 80, 256).astype(dtype)
    y = nh.empty(x.shape, dtype)
    source = f"__global__ void k({c_type}* y, {c_type}* x) {{ y[threadIdx.x] = {name}(x[threadIdx.x]); }}"
    nh.Kernel.from_source(source, "k")(y, x, block=256)
    np.testing.assert_allclose(y, [getattr(math, name)(value) for value in x.tolist()], rtol=3 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[t + 1] = 0;", "out-of-bounds write of y"),
        ("y[t] = x[t - 1];", "out-of-bounds read of x"),
        ("__shared__ int s[32]; s[t] = t; __syncthreads(); y[t] = s[x[0]];", "out-of-bounds write of shared s"),
        ("extern __shared__ int s[]; s[t] = t;", "dynamic shared memory"),
        ("int a[4]; for (int i = 0; i < 4; ++i) a[i] = x[i]; y[t] = a[x[t]];", "local memory"),
        ("y[t] = *(int*)(size_t)(4 * x[0]);", "null pointer"),
        ("y[t] = ((int2*)(x + 1))->x + ((int2*)(x + 1))->y;", "misaligned"),
        ("assert(x[t] < 9);", "failed assert"),
        ("if (t < 16) __syncthreads(); else y[t] = __shfl_sync(~0u, t, 0);", "deadlock"),
        ("if (t == 0) for (unsigned i = 0; i != 1; i += 2 * x[1]) y[0] += i;", "endless loop"),
    ],
)
def test_a_fault_names_its_line(body, message):
    with pytest.raises(nh.KernelError, match=rf"{message}.*\n  <source>:3 "):
        run(body)


def test_a_read_only_array_is_protected():
    x = LANES.copy()
    x.flags.writeable = False
    with pytest.raises(nh.KernelError, match="write to read-only x"):
        run("const_cast<int*>(x)[t] = 0;", x=x)
    np.testing.assert_array_equal(x, LANES)


def test_an_unknown_instruction_is_named_and_makes_the_check_incomplete():
    source = '__global__ void k(float* y) {\n asm volatile("wgmma.fence.sync.aligned;"); }'
    kernel = nh.Kernel.from_source(source, "k")
    result = nh.validate(lambda x: kernel(x, block=1) or x, [("batch",)])["gpu"]
    assert result.status == "incomplete"
    assert "<source>:2" in result.message
    assert "wgmma.fence" in result.message
