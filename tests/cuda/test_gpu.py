"""The PyCUDA device: on a real GPU where there is one, and always against a stand-in for the driver.

These tests import no notebook package, so that they run on a bare GPU host.
"""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.cuda import gpu, session
from tests.cuda.driver_stand_in import Driver

SOURCE = """#include <cuda_fp16.h>
struct Line { float slope; double offset; };
__global__ void apply(char skip, float* y, __half factor, const float* x, Line line, int n) {
  extern __shared__ float staged[];
  int i = threadIdx.x;
  if (i < skip || i >= n) return;
  staged[i] = x[i];
  y[i] = float(factor) * line.slope * staged[i] + line.offset;
}"""
LINE = np.array((2, 1), np.dtype([("slope", "f4"), ("offset", "f8")], align=True))


def forget_the_driver():
    gpu.why_unavailable.cache_clear()
    gpu._primary_context.cache_clear()
    gpu._modules.clear()


@pytest.fixture
def stand_in(monkeypatch):
    driver = Driver()
    monkeypatch.setitem(sys.modules, "pycuda", SimpleNamespace(driver=driver))
    monkeypatch.setitem(sys.modules, "pycuda.driver", driver)
    forget_the_driver()
    with session.using(device="cuda"):
        yield driver
    forget_the_driver()
    assert driver.pushed == 0, "a context left pushed aborts the process at exit"
    assert not driver.memory


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def cuda(request):
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
    with session.using(device="cuda"):
        yield


def apply(y, x, n, shared=1024):
    nh.Kernel.from_source(SOURCE, "apply")(1, y, 1.5, x, LINE, n, block=32, shared=shared)


def test_views_structs_halves_and_large_shared_memory(cuda):
    base = np.arange(10, dtype=np.float32)
    apply(base[6:], base[1:], 3, shared=100_000)
    assert base.tolist() == [0, 1, 2, 3, 4, 5, 6, 7, 10, 9]


def test_a_faulty_kernel_never_reaches_the_gpu(cuda):
    y, x = np.zeros(4, np.float32), np.ones(4, np.float32)
    with pytest.raises(nh.KernelError, match="<source>:7"):
        apply(y, x, 32)
    assert not y.any()
    apply(y, x, 4)
    assert y.tolist() == [0, 4, 4, 4]


def test_the_events_enclose_the_launch_alone(stand_in):
    apply(np.zeros(4, np.float32), np.ones(4, np.float32), 4)
    assert stand_in.events == ["copy", "copy", "event", "launch", "event", "copy", "copy"]


def test_a_timed_launch_has_no_rehearsal_and_a_cold_cache(stand_in):
    log = []
    with session.using(timing=True, log=log):
        apply(np.zeros(4, np.float32), np.ones(4, np.float32), 4)
    assert stand_in.events[2:5] == ["memset", "event", "launch"]
    assert log[0].coverage is None
    assert (round(gpu.limits().bandwidth / 1e10), round(gpu.limits().flops / 1e12)) == (335, 67)  # an H100's


def test_variables_go_in_and_out_and_the_rehearsal_leaves_them(cuda):
    kernel = nh.Kernel.from_source("__constant__ int by; __device__ int sum; __global__ void k() { sum += by; }", "k")
    kernel.variable("by", np.int32)[0], kernel.variable("sum", np.int32)[0] = 5, 1
    kernel(block=1)
    assert kernel.variable("sum", np.int32)[0] == 6


def test_guard_bands_catch_a_stray_write(stand_in):
    stand_in.tamper = lambda: next(iter(stand_in.memory.values())).put(-1, 0)
    with pytest.raises(nh.KernelError, match="on the GPU, apply wrote outside"):
        apply(np.zeros(4, np.float32), np.ones(4, np.float32), 4)


def test_a_late_driver_error_is_a_kernel_error(stand_in):
    stand_in.tamper = lambda: setattr(stand_in, "dead", True)
    with pytest.raises(nh.KernelError, match="illegal memory access"):
        apply(np.zeros(4, np.float32), np.ones(4, np.float32), 4)


def test_devices_that_disagree_fail_the_check(stand_in):
    def zero_everything():
        for array in stand_in.memory.values():
            array[1024:1028] = 0

    spec = nh.Spec(nh.layers.GELU(), [(2, 3)], checks=["gpu"], case="float32,normal")
    assert nh.validate(spec, device="cuda").summary.device == "stand-in"
    stand_in.tamper = zero_everything
    assert "on the GPU, the output is zero" in nh.validate(spec, device="cuda")["gpu"].message


def test_asking_for_a_missing_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(gpu, "why_unavailable", lambda: "there is none")
    with pytest.raises(nh.UsageError, match="needs a GPU, but there is none"):
        nh.validate(np.sin, [(3,)], device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("op", nh.layers.CATALOGUE)
def test_a_built_in_layer_on_the_gpu(op):
    report = nh.validate(nh.layers.CATALOGUE[op].spec(), device="cuda")
    assert report.ok, report
    assert "never ran on a GPU" not in report.unverified
