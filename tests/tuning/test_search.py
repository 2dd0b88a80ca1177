import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import notebook_harness as nh
from notebook_harness.tuning import space
from notebook_harness.tuning.tunables import precision_named


def test_every_configuration_gets_a_status_and_a_reason(scaling):
    results = nh.tune(scaling({"FAULT": [0, 1, 2, 3, 4]}))
    assert isinstance(results, pd.DataFrame)
    assert list(results.status) == ["ok", "didn't compile", "sanitizer finding", "wrong result", "wrong result"]
    assert results.reason[0] == ""
    assert results.reason[1].startswith('scale.cu:9: error: static assertion failed with "no such variant"')
    assert "scale.cu:13" in results.reason[2]
    assert results.reason[3].startswith("y is never written in its last element only")
    assert results.reason[4].startswith("y is off by a constant factor of 1.00033")
    assert math.isnan(results.error[3])
    assert results.error[4] > 1000 * results.error[0] > 0
    assert list(results.within_budget) == [True, False, False, False, False]


def test_with_no_gpu_there_are_counts_and_candidates_but_no_fastest(scaling):
    results = nh.tune(scaling({"REAL": ["double", "float", "half", "bf16"]}, metric="nrmse", budget=1e-3))
    assert list(results.status) == ["ok"] * 4
    assert list(results.bytes_moved) == [1600, 800, 400, 400]
    assert list(results.flops[:3]) == [100] * 3
    assert results.error.is_monotonic_increasing
    assert list(results.candidates.REAL) == list(results.front.REAL) == ["half", "float", "double"]
    assert results.ok
    assert results.best is None
    assert results.time_ms.isna().all()
    assert "With no GPU, none is named the fastest" in repr(results)
    assert type(results[results.within_budget]) is pd.DataFrame


def test_a_budget_that_nothing_meets_names_the_least_error(scaling):
    results = nh.tune(scaling({"REAL": ["half", "float"]}, budget=1e-12))
    assert not results.ok
    assert results.candidates.empty
    assert "NOT OK" in repr(results)
    assert "with REAL=float." in repr(results)


def test_parameters_reach_templates_macros_launch_sizes_and_arguments():
    kernel = nh.Kernel.from_source(
        """template <typename T, int STEP> __global__ void show(double* out, const T* x, T factor, int chosen) {
          extern __shared__ int spare[];
          spare[blockDim.x - 1 - threadIdx.x] = 0;
          if (threadIdx.x + blockIdx.y) return;
          out[0] = sizeof(T), out[1] = STEP, out[2] = FLAG, out[3] = blockDim.x, out[4] = gridDim.y;
          out[5] = chosen, out[6] = x[0] * factor;
        }""",
        "show<T, STEP>",
        defines={"FLAG": 7},
    )

    def expected(T, STEP, FLAG, threads):
        return np.array([np.dtype(T).itemsize, STEP, FLAG, threads, math.ceil(5 / STEP), 10 * STEP, 6], float)

    results = nh.tune(
        kernel,
        {
            "chosen": nh.Tunable("STEP", {1: 10, 2: 20}),
            "out": nh.empty(7, np.float64),
            "x": nh.Tunable("FLAG", lambda flag: nh.TunablePrecision("T", np.array([2, flag]))),
            "factor": nh.TunablePrecision("T", 3),
        },
        {"T": [np.float32, np.float64], "STEP": np.arange(1, 3), "FLAG": [False, True], "threads": [8, 16]},
        restrictions=["threads == 8 * STEP", lambda p: p["FLAG"] == (p["T"] == "float64")],
        block="threads",
        grid=(1, "ceil(5 / STEP)"),
        shared=lambda p: 4 * p["threads"],
        expected={"out": expected},
        cache=False,
    )
    assert list(results.status) == ["ok"] * 4
    assert list(results.error) == [0] * 4


def test_the_callers_arrays_are_left_alone_and_one_given_twice_stays_one(scaling):
    x = np.arange(100, dtype=np.float32)
    tuning = scaling({"THREADS": [32, 64]}, arguments=[x, x, 100], expected=[3 * x, None, None])
    twice = nh.Kernel.from_source(
        "__global__ void f(float* y, float* x, int n) { int i = blockIdx.x * blockDim.x + threadIdx.x;"
        " if (i < n) { x[i] *= 2; y[i] *= 1.5f; } }",
        "f",
    )
    assert list(nh.tune(replace(tuning, kernel=twice)).status) == ["ok", "ok"]
    assert x[1] == 1


def test_observers_add_columns_and_never_turn_verification_off(scaling):
    class Bias(nh.OutputObserver):
        def observe(self, expected, outputs):
            with pytest.raises(ValueError, match="read-only"):
                outputs["y"][0] = 0
            return {"ratio": np.median(outputs["y"] / expected["y"])}

    observers = [Bias(), nh.AccuracyObserver("max rel"), nh.AccuracyObserver(lambda a, b: a.size, "count")]
    options = {"observers": observers, "derived": {"percent": "100 * ratio"}, "budget": {"maximum relative": 1}}
    results = nh.tune(scaling({"FAULT": [1, 0, 4]}, **options))
    assert list(results.status) == ["didn't compile", "ok", "wrong result"]
    assert list(results.percent[1:]) == pytest.approx([100, 100.0333])
    assert results["maximum relative"][2] == pytest.approx(1 / 3000, rel=1e-2)
    assert results["count"][1] == 100
    assert list(results.within_budget) == [False, True, False]


def test_a_nan_error_is_within_no_budget(scaling):
    results = nh.tune(scaling({"FAULT": [0]}, metric="male", budget=math.inf))
    assert (results.status[0], results.within_budget[0]) == ("ok", False)


def test_a_sample_is_seeded_and_a_larger_one_extends_it(scaling):
    tuning = scaling({"THREADS": range(1, 1000)}, restrictions="THREADS % 2 == 0")
    few, more, other = (list(nh.tune(tuning, sample=n, seed=seed).THREADS) for n, seed in ((3, 0), (6, 0), (3, 1)))
    assert few == more[:3] != other
    assert len(set(more)) == 6
    assert all(threads % 2 == 0 for threads in more)
    assert list(nh.tune(tuning, seconds=1e-9).THREADS) == few[:1]


def test_sampling_covers_a_small_space_and_needs_no_list_of_a_huge_one():
    small = space.configurations({"a": [1, 2, 3], "b": [1, 2]}, lambda _: True, 99, 0)
    assert sorted(tuple(found.values()) for found in small) == [(a, b) for a in (1, 2, 3) for b in (1, 2)]
    huge = {f"p{n}": list(range(10)) for n in range(30)}
    assert len(space.configurations(huge, lambda _: True, 5, 0)) == 5
    with pytest.raises(nh.UsageError, match="Pass sample="):
        space.configurations(huge, lambda _: True, None, None)


def test_the_names_of_the_precisions():
    spellings = {
        "float16": ["HALF", "f16", "__half", "kHalf", 16],
        "bfloat16": ["bf16", "kBFloat16", "__nv_bfloat16"],
        "float32": ["float", "single", "f32", "kFloat", 32, "f4"],
        "float64": ["double", "f64", "kDouble", 64],
    }
    assert {dtype: {precision_named(name, "T") for name in names} for dtype, names in spellings.items()} == {
        dtype: {dtype} for dtype in spellings
    }


@pytest.mark.parametrize(
    ("parameters", "options", "message"),
    [
        ({}, {}, "the search space is empty"),
        ({"THREADS": []}, {}, "empty: parameter THREADS has no values"),
        ({"THREADS": [1, 2]}, {"restrictions": "THREADS > 2"}, "empty: the restrictions rule out all 2 combinations"),
        ({"REAL": ["float", "hlaf"]}, {}, "unknown precision for REAL: 'hlaf'. Did you mean 'half'"),
        ({"REAL": [8]}, {}, "unknown precision for REAL: 8"),
        ({"THREADS": [1]}, {"restrictions": "THREAD > 2"}, "'THREAD'. Did you mean 'THREADS'"),
        ({"THREADS": [1]}, {"block": lambda p: p["THREAD"]}, "unknown name in block: 'THREAD'"),
        ({"THREADS": [3]}, {"block": "THREADS / 2"}, "block must give whole numbers"),
        ({"THREADS": [1]}, {"grid": 1}, "either grid= or size="),
        ({"FAULTS": [0, 1]}, {}, "parameter FAULTS changes nothing"),
        ({"FAULT": [0]}, {"expected": {}}, "every configuration is verified"),
        ({"FAULT": [0]}, {"expected": {"z": 1}}, "unknown argument in expected: 'z'"),
        ({"FAULT": [0]}, {"expected": {"y": lambda z: z}}, r"unknown argument of expected\['y'\]: 'z'"),
        ({"FAULT": [0]}, {"expected": {"y": np.ones(3)}}, r"has shape \(3,\), but the argument has shape \(100,\)"),
        ({"FAULT": [0]}, {"arguments": [1]}, r"scale\(y, x, n\) was given 1 argument"),
        ({"FAULT": [0]}, {"expected": {"y": lambda x: x[999]}}, r"expected\['y'\] failed: IndexError"),
        ({"FAULT": [0]}, {"validation": {"dim": {}}}, "in validation: 'dim'. Did you mean 'dims'"),
        ({"FAULT": [0]}, {"arguments": [np.ones(9)[::2], np.ones(5), 5]}, "argument y is a strided view"),
        ({"FAULT": [0]}, {"arguments": [np.ones(5), np.ones(5), 5]}, "with FAULT=0: .* must be a float32 array"),
        ({"FAULT": [0]}, {"arguments": [nh.Tunable("FAULT", {1: 0}), 0, 0]}, "has no choice for 0; it has: 1"),
        ({"FAULT": [0]}, {"budget": {"eror": 1}}, "unknown column in budget: 'eror'"),
        ({"FAULT": [0]}, {"derived": {"error": "1"}}, "two columns are named 'error'"),
        ({"FAULT": [0]}, {"shapes": {"x": ("n",)}}, "lacks y"),
        ({"FAULT": [0]}, {"shapes": {"y": (7,), "x": ("n",)}}, r"shapes gives y as \(7,\)"),
        ({"FAULT": [0]}, {"sample": 0}, "sample must be an integer, 1 or more"),
        ({"FAULT": [0]}, {"budgets": 1}, "Did you mean 'budget'"),
    ],
)
def test_a_mistake_gets_a_clear_message(scaling, parameters, options, message):
    with pytest.raises(nh.UsageError, match=message):
        nh.tune(scaling(parameters, **options))


def test_a_name_that_nvidias_headers_use_is_explained():
    kernel = nh.Kernel.from_source("__global__ void f(T* y) { *y = 1; }", "f")
    results = nh.tune(kernel, [nh.empty(1)], {"T": ["float"]}, expected=[np.ones(1)], block=1, grid=1, cache=False)
    assert "make it a template argument" in results.reason[0]


def test_a_candidate_that_fails_at_other_sizes_gives_way_to_the_next(scaling):
    options = {"shapes": {"x": ("n",), "y": ("n",)}, "validation": {"checks": ["reference", "gpu"]}}
    results = nh.tune(scaling({"FAULT": [5, 0], "THREADS": [32, 64]}, **options))
    assert list(results.status) == ["wrong result", "wrong result", "ok", "ok"]
    assert all(reason.startswith("in the full validation, the output is zero") for reason in results.reason[:2])
    assert "n=257" in results.reason[0]
    assert results.ok
    assert results.report["gpu"].status == "passed"
    alone = nh.tune(scaling({"FAULT": [5]}, **options))
    assert not alone.ok
    assert alone.report["reference"].status == "failed"


@pytest.mark.parametrize("precision", ["half", "bfloat16", "double"])
@pytest.mark.parametrize("by_array", [False, True])
def test_a_right_kernel_passes_the_full_validation_in_any_precision(scaling, precision, by_array):
    x = np.random.default_rng(1).standard_normal(100)
    options = {"expected": {"y": 3 * x}} if by_array else {}
    results = nh.tune(scaling({"REAL": [precision]}, x, validation=True, **options))
    assert results.report.ok, str(results.report)
    assert "unverified: other sizes" in repr(results)


def test_the_validation_can_be_a_spec_of_your_own(scaling):
    results = nh.tune(
        scaling(
            {"THREADS": [32, 64]},
            validation=lambda p: nh.Spec(
                np.sin if p["THREADS"] == 64 else np.cos, [(4,)], reference=np.sin, checks=["reference"]
            ),
        )
    )
    assert list(results.candidates.THREADS) == [64]


def test_tensors_serve_as_arguments(scaling):
    torch = pytest.importorskip("torch")
    x = torch.linspace(-1, 1, 100)
    results = nh.tune(scaling({"FAULT": [0, 4]}, arguments=[torch.zeros(100), x, 100], expected={"y": 3 * x}))
    assert list(results.status) == ["ok", "wrong result"]


def test_constant_memory_is_set_for_each_configuration_and_is_part_of_the_key(scaling):
    kernel = nh.Kernel.from_source(
        "__constant__ float factor[2]; __global__ void f(float* y, const float* x, int n) {"
        " int i = blockIdx.x * THREADS + threadIdx.x; if (i < n) y[i] = factor[1] * x[i]; }",
        "f",
    )
    tuning = replace(scaling({"THREADS": [32, 64]}), kernel=kernel)
    assert list(nh.tune(tuning, variables={"factor": np.float32([0, 3])}).status) == ["ok"] * 2
    assert list(nh.tune(tuning, variables={"factor": np.float32([0, 4])}).status) == ["wrong result"] * 2


def test_the_full_validation_sees_a_kernel_write_to_its_input(scaling):
    kernel = nh.Kernel.from_source(
        "__global__ void f(float* y, float* x, int n) {"
        " int i = blockIdx.x * THREADS + threadIdx.x; if (i < n) y[i] = x[i] *= 3; }",
        "f",
    )
    results = nh.tune(replace(scaling({"THREADS": [32]}), kernel=kernel), validation=True)
    assert [failure.check for failure in results.report.failures] == ["purity"]


def test_a_half_accumulator_that_the_budget_accepts_can_pass_the_full_validation():
    kernel = nh.Kernel.from_source(
        """#include <cuda_fp16.h>
        __global__ void rows(float* y, const float* x, int n) {
          SUM total = 0.f;
          for (int i = 0; i < n; ++i) total += SUM(x[blockIdx.x * n + i]);
          y[blockIdx.x] = total;
        }""",
        "rows",
    )
    results = nh.tune(
        kernel,
        [np.zeros(8, np.float32), np.random.default_rng(0).standard_normal((8, 3000), np.float32), 3000],
        {"SUM": "half"},
        expected={"y": lambda x: x.sum(axis=1)},
        block=1,
        grid="batch",
        shapes={"x": ("batch", "n"), "y": ("batch",)},
        validation={"dims": {"n": [7, 3000]}},
        cache=False,
    )
    assert results.report.ok, str(results.report)
    assert "tolerance ×" in results.report.summary.verdict
    assert results.report["batch"].status == "passed"
