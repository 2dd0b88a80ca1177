"""A failure carries got, expected and allowed, and they show the fault."""

import numpy as np
import pytest

import notebook_harness as nh


@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_an_output_that_is_not_finite_is_a_failing_comparison(junk):
    def layer(x):
        y = 2 * x
        y[2, 5] = junk
        return y

    report = nh.validate(layer, [(4, 9)], reference=lambda x: 2 * x, checks="reference", batched=False)
    result, failure = report["reference"], report.failure()
    assert result.comparisons and not any(comparison.ok for comparison in result.comparisons)
    assert np.argwhere(~(np.array(result.error_map.cells) <= 1)).tolist() == [[2, 5]]
    assert failure.worst == (2, 5)
    np.testing.assert_array_equal(
        [failure.got[2, 5], failure.expected[2, 5]], [junk, 2 * failure.inputs["input 0"][2, 5]]
    )


def test_the_worst_element_is_the_wrong_one_and_not_the_largest_error():
    scales = np.array([[1e8], [1], [1], [1]])

    def layer(x):
        y = x * scales.astype(x.dtype) / 3
        y[2, 5] += 100
        return y

    report = nh.validate(layer, [(4, 9)], reference=lambda x: x * scales / 3, checks="reference", batched=False)
    assert {failure.worst for failure in report.failing_cases()} == {(2, 5)}


@pytest.mark.parametrize("shape", [(4, 9), (300, 400)])
@pytest.mark.parametrize("in_float64_too", [True, False])
@pytest.mark.parametrize("factor", [1.5, np.nan])
def test_the_worst_element_of_a_gradient_is_the_wrong_one(shape, in_float64_too, factor):
    spot = shape[0] - 2, shape[1] // 2

    def backward(grad, x):
        d_x = grad * np.cos(x)
        d_x[spot] *= factor if in_float64_too or x.dtype == np.float32 else 1
        return d_x

    cases = ["float32,normal", "float32,negative"]
    report = nh.validate(nh.Function(np.sin, backward), [shape], checks="differential", batched=False, cases=cases)
    assert len(report.failing_cases()) == 2
    for failure in report.failing_cases():
        assert failure.got.shape == failure.expected.shape == failure.allowed.shape == shape
        assert failure.worst == spot
        assert not abs(failure.got[spot] - failure.expected[spot]) <= failure.allowed[spot]
