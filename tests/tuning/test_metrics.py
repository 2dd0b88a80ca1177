import json
import math

import numpy as np
import pytest

from notebook_harness.errors import UsageError
from notebook_harness.numerics.metrics import error_metric, largest_error

REFERENCE, RESULT = [1, 10, 100, 1000], [1, 100, 10, 1000]
#: The differences are 0, 90, 90 and 0; relatively 0, 9, 0.9 and 0; in powers of ten 0, 1, 1 and 0.
BY_HAND = {
    "mse": 4050,
    "rmse": 4050**0.5,
    "nrmse": (16200 / 1010101) ** 0.5,
    "mae": 45,
    "mre": 9.9 / 4,
    "rmsre": (81.81 / 4) ** 0.5,
    "male": 0.5,
    "rmsle": 0.5**0.5,
    "maximum": 90,
    "maximum relative": 9,
}
ALIASES = {
    "mean_squared_error": "mse",
    " Root-Mean-Square  Error": "rmse",
    "normalized root mean sq": "nrmse",
    "avg abs error": "mae",
    "absolute": "mae",
    "rel": "mre",
    "average_relative_error": "mre",
    "root mean square rel": "rmsre",
    "mean abs log error": "male",
    "root_mean_squared_log_error": "rmsle",
    "max_error": "maximum",
    "MAX ABS": "maximum",
    "max-rel": "maximum relative",
}


@pytest.mark.parametrize("name", [*BY_HAND, *ALIASES])
def test_each_name_gives_its_formula(name):
    short = ALIASES.get(name, name)
    assert error_metric(name)(REFERENCE, RESULT) == pytest.approx(BY_HAND[short])
    assert error_metric(name).__name__ == short


def test_the_published_values_hold(root):
    golden = root.parent / "shared" / "golden" / "error_metric.json"
    if not golden.is_file():
        pytest.skip("needs the golden values beside the checkout")
    cases = json.loads(golden.read_text())
    assert cases
    for case in cases:
        got = error_metric(case["attrs"]["metric"], case["attrs"].get("eps", 1e-8))(**case["inputs"])
        assert got == pytest.approx(case["expected"]["out"], rel=case["rtol"], abs=case["atol"]), case["name"]


@pytest.mark.parametrize("name", ["mre", "rmsre", "maximum relative"])
def test_a_negative_reference_counts_by_its_size(name):
    assert error_metric(name)([-2.0], [-1.0]) == 0.5


@pytest.mark.parametrize("name", [*BY_HAND, lambda a, b: np.nanmax(abs(a - b))])
def test_a_nan_is_never_lost_and_shapes_must_match(name):
    assert math.isnan(error_metric(name)([1, 2, 3], [1, np.nan, 3]))
    assert callable(name) or math.isnan(error_metric(name)([1, np.nan], [1, 2]))
    with pytest.raises(UsageError, match=r"shape \(3, 1\), but the result has shape \(3,\)"):
        error_metric(name)(np.ones((3, 1)), np.ones(3))


def test_a_nan_in_any_output_is_the_largest_error():
    assert math.isnan(largest_error([1.0, math.nan, 2.0]))


def test_extremes():
    assert error_metric("rmse")(np.float16([6e4]), np.float16([-6e4])) == 12e4
    assert error_metric("mae")(np.uint8([0]), np.uint8([1])) == 1
    assert error_metric("nrmse")([1e-200], [2e-200]) == error_metric("nrmse")([1e200], [2e200]) == 1
    assert error_metric("nrmse")([-np.inf, 2], [-np.inf, 1]) == 0.5
    assert error_metric("maximum")([1], [np.inf]) == error_metric("nrmse")([0], [1]) == math.inf
    assert error_metric("nrmse")([0], [0]) == error_metric("maximum")([], []) == 0


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="Did you mean 'rmse'"):
        error_metric("rmsee")
    with pytest.raises(UsageError, match="eps must be"):
        error_metric("mre", -1)
    with pytest.raises(UsageError, match="real numbers"):
        error_metric()(np.ones(1), np.array([1 + 1j]))
