"""What depends on the GPU, and on the host, that a kernel is compiled for."""

import sys

import numpy as np
import pytest

import notebook_harness as nh

ARCH = "__global__ void k(int* y) { *y = __CUDA_ARCH__; }"


@pytest.mark.parametrize(
    ("options", "emulated", "kilobytes"),
    [
        ("-arch=sm_80", 800, 163),
        ("-arch=sm_86", 860, 99),
        ("-arch=sm_89", 890, 99),
        ("-arch=sm_90", 890, 227),
        ("-arch=sm_90a", 900, 227),
    ],
)
def test_an_arch_option_sets_the_code_and_the_shared_memory(options, emulated, kilobytes):
    kernel, y = nh.Kernel.from_source(ARCH, "k", options=options), np.zeros(1, np.int32)
    kernel(y, block=1, shared=kilobytes * 1024)
    assert y[0] == emulated
    with pytest.raises(nh.KernelError, match=f"the limit is {kilobytes * 1024}"):
        kernel(y, block=1, shared=kilobytes * 1024 + 1)


def test_with_no_arch_a_launch_that_only_some_gpus_take_is_a_warning():
    with pytest.warns(nh.KernelWarning, match="some GPUs would refuse .* 101376 at compute capability 8.6 and 8.9"):
        nh.Kernel.from_source(ARCH, "k")(np.zeros(1, np.int32), block=1, shared=100 * 1024)


def test_float8_through_its_header():
    source = """#include <cuda_fp8.h>
    __global__ void k(float* y) { y[threadIdx.x] = float(__nv_fp8_e4m3(y[threadIdx.x])); }"""
    for options in ("", "-arch=sm_89"):
        kernel, y = nh.Kernel.from_source(source, "k", options=options), np.array([0.3, -1000, 17], np.float32)
        kernel(y, block=3)
        assert y.tolist() == [0.3125, -448, 16] and ("e4m3x2" in kernel.compile().ptx.replace("_e4m3x2", "")) == bool(
            options
        )


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it is a long long")
@pytest.mark.parametrize("header", ["stdint.h", "cuda/std/cstdint", "cuda_pipeline.h", "cuda/atomic"])
def test_int64_t_is_long_under_any_header(header):
    source = f"""#include <{header}>
    template <class, class> constexpr bool same = false;
    template <class T> constexpr bool same<T, T> = true;
    __global__ void k(bool* y) {{ *y = same<int64_t, long> && same<uint64_t, size_t> && same<uintptr_t, size_t>; }}"""
    nh.Kernel.from_source(source, "k")(y := np.zeros(1, bool), block=1)
    assert y[0]


def test_pytorchs_loop_counts_in_an_int():
    source = """#include <ATen/cuda/detail/KernelUtils.h>
    __global__ void k(char* y, long n) { CUDA_KERNEL_LOOP(i, n) y[i] = 1; CUDA_KERNEL_LOOP(i, 0) {} }"""
    with pytest.raises(nh.KernelError, match="out-of-bounds write of y") as caught:
        nh.Kernel.from_source(source, "k").sample(nh.empty(2**32, np.int8), 2**32, grid=2**21, block=1024)
    assert "touches byte -" in str(caught.value)
