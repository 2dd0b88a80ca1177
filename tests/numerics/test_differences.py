"""Each expected value here follows from a formula, and none from running the code."""

import numpy as np
import pytest

from notebook_harness.numerics import differences
from notebook_harness.numerics.differences import Slope

EPS = 2.0**-52
STEP = differences.step_size(EPS)


def change_of(function, x, along=1.0):
    x = np.asarray(x, np.float64)
    return lambda t: np.ravel(function(x + t * np.asarray(along)) - function(x))


def slope(function, x, along=1.0, step=STEP):
    change = change_of(function, x, along)
    return differences.slope(change, EPS, step, np.ones(change(0).shape))


@pytest.mark.parametrize(("x", "wanted"), [([997, 1003], 3), ([-5, -5], 5), ([0, 0], 1)])
def test_the_spread_is_the_deviation_or_else_the_size_or_else_one(x, wanted):
    assert differences.spread(np.array(x, np.float64)) == pytest.approx(wanted)


def test_the_step_is_the_cube_root_of_epsilon():
    assert differences.step_size(2.0**-24) == pytest.approx(2.0**-8)


def test_extrapolation_is_exact_for_a_cubic():
    h = 2.0**-10
    found = slope(lambda x: x**3, [2], step=h)
    # Central differences give 12 + h² and 12 + h²/4, and both one-sided ones 12 − h²/2.
    assert (found.value[0], found.error[0]) == (12, 0.75 * h**2)
    assert found.ahead[0] == found.behind[0] == 12 - h**2 / 2
    assert found.floor[0] == EPS / h and found.smooth[0]


def test_the_true_slope_lies_within_the_uncertainty_which_is_small():
    x, upstream = np.random.default_rng(0).standard_normal((2, 100))
    found = slope(np.sin, x)
    assert abs(upstream @ (found.value - np.cos(x))) < found.uncertainty(upstream) < 1e-7


def test_a_kink_gives_its_two_slopes_and_no_value():
    found = slope(lambda x: np.maximum(3 * x, -x), [0, 1, -1])
    assert found.kinked.tolist() == [True, False, False]
    np.testing.assert_allclose([found.value, found.ahead, found.behind], [[0, 3, -1], [3, 3, -1], [-1, 3, -1]])


@pytest.mark.parametrize("distance", [0.1, 0.4, 0.9])
def test_a_kink_anywhere_within_the_step_is_not_smooth(distance):
    assert not slope(np.abs, [distance * STEP]).smooth[0]


def test_an_output_that_is_not_finite_is_neither_smooth_nor_a_kink():
    with np.errstate(invalid="ignore"):
        found = slope(np.sqrt, [-1, 4])
    assert (found.smooth.tolist(), found.kinked.tolist()) == ([False, True], [False, False])
    np.testing.assert_allclose(found.value, [0, 0.25])


def test_an_output_that_ignores_the_direction_has_not_moved():
    assert slope(np.sin, [1, 2], along=[0, 1]).moved.tolist() == [False, True]


@pytest.mark.parametrize(("floor", "error", "wanted"), [(1, 1, 8 * 5 * 2), (0, 1, 8 * 5 + 7)])
def test_rounding_errors_add_in_squares_and_those_of_curvature_add_up(floor, error, wanted):
    zeros = np.zeros(2)
    found = Slope(STEP, zeros, zeros + error, zeros + floor, zeros == 0, zeros, zeros)
    assert found.uncertainty(np.array([3.0, -4])) == pytest.approx(wanted)


@pytest.mark.parametrize(("function", "smooth"), [(np.mean, True), (np.median, False)])
def test_the_median_of_a_tie_looks_smooth_until_its_parts_are_added(function, smooth):
    whole, *parts = (slope(function, [1, 1, 1], along) for along in ([1, 2, 3], [1, 0, 0], [0, 2, 0], [0, 0, 3]))
    assert whole.smooth[0] and whole.value[0] == pytest.approx(2)
    assert whole.if_sum_of(*parts).smooth[0] == smooth


@pytest.mark.parametrize(("function", "single"), [(lambda x: np.abs(x.sum()), True), (np.max, False)])
def test_one_sided_slopes_add_up_on_one_kink_only(function, single):
    whole, *parts = (slope(function, [0, 0], along) for along in ([1, 1], [1, 0], [0, 1]))
    assert whole.sides_add_up(*parts)[0] == single


def test_a_one_sided_slope_is_off_by_its_step_on_a_parabola():
    found = differences.one_sided_slope(change_of(np.square, [0, 1, np.nan]), EPS, np.ones(3))
    assert found.step == 2.0**-26
    assert found.value.tolist() == [2.0**-26, 2 + 2.0**-26, 0] and found.smooth.tolist() == [True, True, False]
