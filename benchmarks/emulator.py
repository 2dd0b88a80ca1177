"""The emulator, with every check on, against plain C loops and Numba's CUDA simulator; and its compile cache.

Needs `cc` and numba. Times are CPU times, the best of several turns.

    python benchmarks/emulator.py
"""

import ctypes
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import notebook_harness as nh
from notebook_harness.layers.matmul import product

os.environ |= {"NUMBA_ENABLE_CUDASIM": "1", "NOTEBOOK_HARNESS_DEVICE": "emulator"}

from numba import cuda, float32  # it reads the variable above as it loads

HERE = Path(__file__).parent
SGEMM = nh.Kernel(HERE / "sgemm.cu", "sgemm")
SOFTMAX = nh.Kernel(HERE.parent / "examples" / "softmax.cu", "softmax_rows")
TILE, TURNS, SIMULATED = 16, 15, 48

LOOPS = """#include <math.h>
void sgemm(float* c, const float* a, const float* b, int m, int n, int k) {
  for (int row = 0; row < m; ++row)
    for (int column = 0; column < n; ++column) {
      float sum = 0;
      for (int i = 0; i < k; ++i) sum += a[row * k + i] * b[i * n + column];
      c[row * n + column] = sum;
    }
}
void softmax(float* y, const float* x, int rows, int n) {
  for (int row = 0; row < rows; ++row, x += n, y += n) {
    float peak = -INFINITY, total = 0;
    for (int i = 0; i < n; ++i) peak = x[i] > peak ? x[i] : peak;
    for (int i = 0; i < n; ++i) total += y[i] = expf(x[i] - peak);
    for (int i = 0; i < n; ++i) y[i] /= total;
  }
}"""

#: In a new process: the time of a first launch, and the memory that a second, larger one adds.
FIRST_LAUNCH = """import psutil, re, sys, time, numpy as np, notebook_harness as nh
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
compiling = lambda: sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children())  # NVRTC is a child
def launch(rows):
    renamed = {"partial": "partial" + sys.argv[2]}  # each version then has PTX of its own
    nh.Kernel(sys.argv[1], "softmax_rows", defines=renamed)(y, x, 1024, grid=rows, block=128)
x, y = np.ones((2, int(sys.argv[3]), 1024), np.float32)
start = time.process_time()
launch(1)
seconds, before = time.process_time() - start + compiling(), peak()
launch(len(x))
print(seconds, peak() - before)"""

#: In a new process: the time to make two arrays of 2³³ elements and sample a launch over them, and the peak memory.
HUGE_LAUNCH = """import re, time, numpy as np, notebook_harness as nh
kernel = nh.Kernel.from_source('''__global__ void twice(float* y, const float* x, size_t n) {
  size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < n) y[i] = 2 * x[i];
}''', "twice")
kernel(None, None, 0, block=1)
start, n = time.process_time(), 2**33
y, x = nh.empty(n), nh.empty(n)
x[-1] = 3
blocks = kernel.sample(y, x, n, grid=n // 256, block=256)
assert y[-1] == 6 and 2**32 // 256 in blocks
print(time.process_time() - start, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""


def best(*calls, turns=TURNS):
    def seconds(call):
        start = time.process_time()
        call()
        return time.process_time() - start

    return np.min([[seconds(call) for call in calls] for _ in range(turns)], axis=0)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def pointers(*arrays):
    return [ctypes.c_void_p(array.ctypes.data) for array in arrays]


def time_sgemm(loops, rows, size=256, turns=TURNS):
    a, b, ours, theirs = normal(rows, size), normal(size, size), nh.empty((rows, size)), nh.empty((rows, size))
    times = best(
        lambda: SGEMM(ours, a, b, rows, size, size, grid=(size // TILE, rows // TILE), block=(TILE, TILE)),
        lambda: loops.sgemm(*pointers(theirs, a, b), rows, size, size),
        turns=turns,
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-3)
    return times


def time_tensor_cores(loops, size=256):
    a, b = (normal(1, size, size + extra)[..., :size].astype(np.float16) for extra in (0, 1))
    wide, theirs = [operand.astype(np.float32) for operand in (a, b)], nh.empty((size, size))
    times = best(lambda: product(a, b), lambda: loops.sgemm(*pointers(theirs, *wide), size, size, size))
    np.testing.assert_allclose(product(a, b)[0], theirs, rtol=1e-3, atol=1e-3)
    return times


def time_softmax(loops, rows, size=1024, turns=TURNS):
    x, ours, theirs = normal(rows, size), nh.empty((rows, size)), nh.empty((rows, size))
    times = best(
        lambda: SOFTMAX(ours, x, size, grid=rows, block=128),
        lambda: loops.softmax(*pointers(theirs, x), rows, size),
        turns=turns,
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    return times


def time_numba(size=SIMULATED):
    def sgemm(c, a, b):
        left = cuda.shared.array((TILE, TILE), float32)
        right = cuda.shared.array((TILE, TILE), float32)
        (column, row), x, y, total = cuda.grid(2), cuda.threadIdx.x, cuda.threadIdx.y, 0.0
        for start in range(0, size, TILE):
            left[y, x], right[y, x] = a[row, start + x], b[start + y, column]
            cuda.syncthreads()
            for i in range(TILE):
                total += left[y, i] * right[i, x]
            cuda.syncthreads()
        c[row, column] = total

    a, c = normal(size, size), np.zeros((size, size), np.float32)
    (seconds,) = best(lambda: cuda.jit(sgemm)[(size // TILE,) * 2, (TILE, TILE)](c, a, a), turns=2)
    np.testing.assert_allclose(c, a @ a, atol=1e-3)
    return seconds


def in_new_process(cache, version, rows=1):
    command = [sys.executable, "-c", FIRST_LAUNCH, SOFTMAX.source.path, str(version), str(rows)]
    # An installed package has its bytecode, so the children keep theirs.
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(cache.parent / "bytecode")}
    environment = {**os.environ, **bytecode, "NOTEBOOK_HARNESS_CACHE": str(cache)}
    return np.array(subprocess.run(command, env=environment, check=True, capture_output=True).stdout.split(), float)


def main(folder):
    library = folder / "loops.so"
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", library, "-lm"], input=LOOPS.encode(), check=True
    )
    loops, missed = ctypes.CDLL(str(library)), []

    def show(what, top, bottom, low, high, unit="ms"):
        ratio, scale = top / bottom, {"ms": 1e3, "ns": 1e9, "MB": 1e-3}[unit]
        missed.append(not low <= ratio <= high)
        target = f"at most {high}" if high < np.inf else f"at least {low}"
        figures = f"{top * scale:9.1f} /{bottom * scale:7.1f} {unit} ={ratio:8.2f}"
        print(f"{what:52}{figures}  {target}{'  MISSED' * missed[-1]}", flush=True)

    sgemm, softmax = time_sgemm(loops, 256), time_softmax(loops, 1024)
    show("SGEMM 256³, emulator / C", *sgemm, 0, 3.5)
    show("softmax 1024², emulator / C", *softmax, 0, 8)
    show("tensor-core product 256³, emulator / C", *time_tensor_cores(loops), 0, 2)
    huge = subprocess.run([sys.executable, "-c", HUGE_LAUNCH], check=True, capture_output=True).stdout.split()
    show("sampled launch of 2³³ elements / SGEMM 256³", float(huge[0]), sgemm[0], 0, 20)
    show("sampled launch of 2³³ elements, peak memory / 1 GB", float(huge[1]), 1e6, 0, 1, "MB")
    show(
        "a multiply-add, Numba's simulator / emulator",
        time_numba() / SIMULATED**3,
        sgemm[0] / 256**3,
        1000,
        np.inf,
        "ns",
    )
    show("SGEMM, time at ten times the rows", time_sgemm(loops, 2560, turns=2)[0], sgemm[0], 0, 12)
    show("softmax, time at ten times the rows", time_softmax(loops, 10240, turns=2)[0], softmax[0], 0, 12)
    in_new_process(folder / "warm-up", 0)
    cache = folder / "cache"
    empty = in_new_process(cache, 0)[0]
    uncached, cached = np.min([[in_new_process(cache, n)[0] for _ in range(2)] for n in (1, 2, 3)], axis=0)
    show("first launch, cached / with an empty cache", cached, empty, 0, 0.2)
    show("first launch, cached / only this kernel uncached", cached, uncached, 0, 0.2)
    memory = [in_new_process(cache, 0, rows)[1] for rows in (10240, 1024)]
    show("softmax, memory at ten times the rows", *memory, 0, 12, "MB")
    return int(any(missed))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
