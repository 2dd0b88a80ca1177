"""Huge launches, of which a sample of the blocks runs over memory that is mapped but untouched."""

import subprocess
import sys

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.cuda import mapping, poison

pytestmark = pytest.mark.skipif(not mapping.IS_LAZY, reason="needs Linux")

SOURCE = """template <class Index> __global__ void number(int* y, size_t n) {
  Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (size_t(blockIdx.x) * blockDim.x + threadIdx.x < n) y[i] = blockIdx.x;
}
template <class Index> __global__ void rows(int* y, int width) {
  y[Index(blockIdx.x) * width + Index(blockIdx.y * blockDim.x + threadIdx.x)] = blockIdx.x;
}
__global__ void stride(int* y, size_t n) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x) y[i] = 1;
}
__global__ void chain(volatile int* y) {
  if (threadIdx.x) return;
  while (blockIdx.x && y[blockIdx.x - 1] != 1) {}
  y[blockIdx.x] = 1;
}
template <class Index> __global__ void copy(int* y, const int* x) {
  Index i = (Index(blockIdx.y) * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
  y[i] = x[i];
}
template <class Index> __global__ void hop(volatile Index* y, long long n) {
  for (Index i = 0; i < n; i = y[i]) y[i] = size_t(i) + (1 << 15);
}
__global__ void stamp(int* y) { if (!threadIdx.x) y[0] = 1; }"""
N = 2**33


def kernel(name):
    return nh.Kernel.from_source(SOURCE, name)


def test_a_huge_empty_array_is_unwritten_and_can_be_written():
    y = nh.empty((2, N // 2), np.float16)
    y[1, 5] = 2
    assert y[1, 5] == 2 and all(poison.is_poison(part).all() for part in (y[0, :9], y[1, :5], y[1, -9:]))


def test_the_sample_has_the_ends_and_the_blocks_at_each_boundary():
    y = nh.empty(N, np.int32)
    blocks = kernel("number<size_t>").sample(y, N, grid=N // 256, block=256)
    boundaries = [2**power // 256 for power in (29, 30, 31, 32)]
    assert {0, N // 256 - 1, *boundaries, *(block - 1 for block in boundaries)} <= set(blocks) and len(blocks) < 40
    assert all((y[256 * block : 256 * (block + 1)] == block).all() for block in blocks)


@pytest.mark.parametrize(("index", "message"), [("int", "out-of-bounds write of y"), ("unsigned", "race on global")])
def test_an_offset_that_wraps_is_found(index, message):
    with pytest.raises(nh.KernelError, match=rf"{message}.*\n  <source>:3 "):
        kernel(f"number<{index}>").sample(nh.empty(N, np.int32), N, grid=N // 256, block=256)
    with pytest.raises(nh.KernelError, match=rf"{message}.*\n  <source>:6 "):
        kernel(f"rows<{index}>").sample(nh.empty(N, np.int32), 2**14, grid=(2**19, 2**7), block=128)


@pytest.mark.parametrize("grid", [N // 256, (2**12, 2**13)])
def test_a_wrapped_offset_is_found_though_every_value_is_the_same(grid):
    assert kernel("copy<size_t>").sample(nh.empty(N, np.int32), nh.empty(N, np.int32), grid=grid, block=256)
    with pytest.raises(nh.KernelError, match="an offset that wraps"):
        kernel("copy<unsigned>").sample(nh.empty(N, np.int32), nh.empty(N, np.int32), grid=grid, block=256)


def test_a_block_that_is_followed_past_its_sample_reads_what_it_wrote():
    assert kernel("hop<long long>").sample(nh.empty(2**32, np.int64), 2**32, block=1)
    with pytest.raises(nh.KernelError, match="out-of-bounds write of y"):
        kernel("hop<int>").sample(nh.empty(2**32, np.int32), 2**32, block=1)


def test_a_value_that_every_block_writes_is_no_wrapped_offset():
    with pytest.warns(nh.KernelWarning, match="same value"):
        kernel("stamp").sample(nh.empty(N, np.int32), grid=N // 256, block=256)


def test_blocks_that_wait_for_others_outside_the_sample_are_no_fault():
    assert 0 in kernel("chain").sample(nh.empty(2**20, np.int32), grid=2**20, block=32)


def test_a_small_launch_runs_whole():
    assert kernel("number<int>").sample(y := nh.empty(6, np.int32), 6, grid=3, block=2) == (0, 1, 2)
    assert y.tolist() == [0, 0, 1, 1, 2, 2]


def test_blocks_that_stride_over_a_huge_array_stop_before_memory_fills():
    script = f"""import re, notebook_harness as nh
nh.Kernel.from_source({SOURCE!r}, "stride").sample(nh.empty({N}, "int32"), {N}, grid=64, block=256)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""
    assert int(subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout) < 10**6
