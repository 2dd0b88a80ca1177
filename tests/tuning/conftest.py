import functools
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.cuda import gpu, session
from tests.cuda.driver_stand_in import Driver

#: Each value of FAULT brings out one fault.
SCALE = """#include <cuda_bf16.h>
#include <cuda_fp16.h>
#ifndef REAL
#define REAL float
#endif
#ifndef FAULT
#define FAULT 0
#endif
static_assert(FAULT != 1, "no such variant");
__global__ void scale(REAL* y, const REAL* x, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (FAULT == 3 && i == n - 1) return;
  if (i < n || FAULT == 2) y[i] = x[i] * REAL(FAULT == 4 ? 3.001f : 3.f);
  if (FAULT == 5 && i == 256 && i < n) y[i] = 0;
}"""
X = np.random.default_rng(0).standard_normal(100)


@pytest.fixture
def scaling(tmp_path):
    """Makes a search over y = 3x, with a cache of its own and no full validation."""
    (tmp_path / "scale.cu").write_text(SCALE)

    def make(parameters, x=X, **options):
        typed = functools.partial(nh.TunablePrecision, "REAL") if "REAL" in parameters else np.float32
        defaults = {
            "arguments": [typed(nh.empty(x.shape)), typed(x), x.size],
            "expected": {"y": lambda x: 3 * x},
            "block": "THREADS" if "THREADS" in parameters else 32,
            "size": "n",
            "cache": tmp_path / "cache.sqlite",
            "validation": False,
        }
        return nh.Tuning(nh.Kernel(tmp_path / "scale.cu", "scale"), parameters=parameters, **{**defaults, **options})

    return make


@pytest.fixture
def launches(monkeypatch):
    """The keywords of every launch."""
    seen, launch = [], nh.Kernel.__call__

    def recorded(kernel, *arguments, **keywords):
        seen.append(keywords)
        launch(kernel, *arguments, **keywords)

    monkeypatch.setattr(nh.Kernel, "__call__", recorded)
    return seen


@pytest.fixture
def stand_in(monkeypatch, launches):
    """It is no GPU. Its `milliseconds` says how long a launch is reported to take, by its block size."""
    driver = Driver()
    driver.milliseconds = lambda threads: 1.0
    driver.Event = lambda: SimpleNamespace(
        record=lambda: None,
        synchronize=driver.usable,
        time_since=lambda _: driver.milliseconds(np.prod(launches[-1]["block"])),
    )
    monkeypatch.setitem(sys.modules, "pycuda", SimpleNamespace(driver=driver))
    monkeypatch.setitem(sys.modules, "pycuda.driver", driver)

    def forget():
        for held in vars(gpu).values():
            getattr(held, "cache_clear", lambda: None)()
        gpu._modules.clear()

    forget()
    with session.using(device="cuda"):
        yield driver
    forget()
