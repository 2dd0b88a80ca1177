import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.tuning.half_sums import keeps_a_sum_in_16_bits

SOURCE = """#include <cuda_bf16.h>
#include <cuda_fp16.h>
__global__ void k(REAL* y, const REAL* x, int n) { int i = threadIdx.x; %s }"""
IN_FLOAT = "float s = 0; for (int j = 0; j < n; j++) s += float(x[i * 4096 + j]);"
BODIES = {
    f"{IN_FLOAT} y[i] = __hadd(REAL(s), x[i]);": False,
    f"{IN_FLOAT} y[i] = __hadd(__hadd(REAL(s), x[i]), y[i]);": False,
    "for (; i < n; i += blockDim.x) y[i] = __hadd(y[i], x[i]);": False,
    "REAL s = x[0]; for (int j = 1; j < n; j++) s = __hadd(s, x[j]); y[i] = s;": True,
    "for (int j = 0; j < n; j++) y[i] = __hfma(x[j], x[j], y[i]);": True,
    "REAL s = x[i]; for (int d = 16; d; d /= 2) s = __hadd(s, __shfl_down_sync(~0u, s, d)); y[i] = s;": True,
    """__shared__ REAL t[64]; t[i] = x[i];
    for (int d = n; d; d /= 2) { __syncthreads(); if (i < d) t[i] = __hadd(t[i], t[i + d]); } y[i] = t[0];""": True,
    "REAL s = x[0]; for (int j = 1; j < n; j++) s = s * x[n] + x[j]; y[i] = s;": True,
    "atomicAdd(y, x[i]);": True,
}


@pytest.mark.parametrize("real", ["__half", "__nv_bfloat16"])
@pytest.mark.parametrize("body", BODIES)
def test_a_sum_is_told_from_an_addition(body, real):
    kernel = nh.Kernel.from_source(SOURCE % body, "k", defines={"REAL": real})
    assert keeps_a_sum_in_16_bits(kernel.compile().ptx) == BODIES[body]


def test_a_bias_added_in_half_precision_excuses_no_skipped_terms():
    x = np.random.default_rng(0).random((8, 4096)).astype(np.float16)
    results = nh.tune(
        nh.Kernel.from_source(SOURCE % next(iter(BODIES)), "k", defines={"REAL": "__half"}),
        [nh.empty(8, np.float16), x, nh.Tunable("TERMS", int)],
        {"TERMS": [4096, 3584]},
        block=8,
        grid=1,
        expected={"y": x.sum(1, np.float64) + x[0, :8]},
        cache=False,
        validation=False,
        progress=False,
    )
    assert list(results.status) == ["ok", "wrong result"]


def test_a_configuration_says_that_it_needed_the_excuse():
    x = np.full(1024, 0.7, np.float16)  # rounding leans one way on equal terms
    body = "REAL s = x[0]; for (int j = 1; j < n; j++) s = __hadd(s, x[j]); y[i] = s;"
    results = nh.tune(
        nh.Kernel.from_source(SOURCE % body, "k", defines={"REAL": "__half"}),
        [nh.empty(1, np.float16), x, nh.Tunable("TERMS", int)],
        {"TERMS": [4, 1024]},
        block=1,
        grid=1,
        expected={"y": lambda x, TERMS: x[:TERMS].sum(keepdims=True)},
        cache=False,
        validation=False,
        progress=False,
    )
    assert list(results.status) == ["ok", "ok"]
    assert ["16-bit sums" in reason for reason in results.reason] == [False, True]
