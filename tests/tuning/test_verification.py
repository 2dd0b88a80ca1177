"""The derived tolerance, from both sides: rounding must pass in every precision, and a small fault must not."""

import numpy as np
import pytest

import notebook_harness as nh

ROWS = """#include <cuda_bf16.h>
#include <cuda_fp16.h>
__global__ void rows(REAL* y, const REAL* x, int n) {
  x += threadIdx.x * n;
  %s
}"""
SUM = "%s total = 0.f; for (int i = SKIP; i < n; ++i) total += decltype(total)(x[i]); y[threadIdx.x] = total;"


def statuses(body, x, expected, **parameters):
    arguments = [nh.TunablePrecision("REAL", array) for array in (nh.empty(len(x)), x)]
    options = {"block": len(x), "grid": 1, "cache": False, "validation": False, "expected": {"y": expected}}
    results = nh.tune(nh.Kernel.from_source(ROWS % body, "rows"), [*arguments, x.shape[1]], parameters, **options)
    return list(results.status)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def row_sums(x):
    return x.sum(axis=1)


def test_one_term_in_thousands_is_missed_by_no_storage_type():
    found = statuses(SUM % "float", normal(64, 2000), row_sums, SKIP=[0, 1], REAL=["half", "float"])
    assert found == ["ok", "ok", "wrong result", "wrong result"]


@pytest.mark.parametrize(("total", "more"), [("REAL", {}), ("TOTAL", {"TOTAL": "half"})])
def test_a_half_accumulator_is_right_for_its_precision(total, more):
    found = statuses(SUM % total, normal(256, 500), row_sums, SKIP=[0, 20], REAL=["half"], **more)
    assert found == ["ok", "wrong result"]


def test_half_arithmetic_that_nothing_declares_is_wrong():
    assert statuses(SUM % "__half", normal(64, 100), row_sums, SKIP=[0], REAL=["float"]) == ["wrong result"]


def test_a_tolerance_that_would_accept_zeros_verifies_nothing():
    assert statuses(SUM % "REAL", normal(64, 8000), row_sums, SKIP=[0], REAL=["bfloat16"]) == ["incomplete"]


@pytest.mark.parametrize("by_array", [False, True])
def test_cancellation_is_no_fault(by_array):
    x = 100 + normal(64, 2)

    def difference(x):
        return x[:, 0] - x[:, 1]

    body = "y[threadIdx.x] = SIGN * (float(x[0]) - float(x[1]));"
    found = statuses(body, x, difference(x) if by_array else difference, SIGN=[1, -1], REAL=["half", "float"])
    assert found == ["ok", "ok", "wrong result", "wrong result"]


def test_a_threshold_that_rounding_crosses_is_no_fault():
    x = np.linspace(0, 2, 64).reshape(-1, 1)
    x[0] = 1 + 1e-5
    body = "y[threadIdx.x] = float(x[0]) > LIMIT;"
    found = statuses(body, x, lambda x: (x[:, 0] > 1).astype(float), LIMIT=[1, 1.1], REAL=["half"])
    assert found == ["ok", "wrong result"]


def test_an_unwritten_output_never_passes_for_an_expected_nan():
    assert statuses("", normal(4, 1), np.full(4, np.nan), REAL=["float"]) == ["incomplete"]


def test_a_long_array_widens_the_tolerance_only_if_it_is_summed(scaling):
    x = normal(100_000)
    alone = nh.tune(scaling({"FAULT": [0]}, x, expected={"y": lambda x: 3.0001 * x}))
    assert alone.status[0] == "wrong result"
    summed = nh.tune(scaling({"FAULT": [0]}, x, expected={"y": lambda x: 3.0001 * x + 1e-4 * x.mean()}))
    assert summed.status[0] == "ok"
