"""Each expected value here follows from a formula, and none from running the code."""

import numpy as np
import pytest

from notebook_harness.numerics import tolerance
from notebook_harness.numerics.tolerance import Arithmetic

HALF, SINGLE, DOUBLE = 2.0**-10, 2.0**-23, 2.0**-52


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def at(formula, x):
    """A function, its arrays and its results, as the measurements take them."""

    def function(arrays):
        return {"y": formula(arrays["x"])}

    arrays = {"x": np.asarray(x, np.float64)}
    return function, arrays, function(arrays)


@pytest.mark.parametrize(
    ("arithmetic", "tied", "wanted"),
    [
        (Arithmetic(SINGLE, 0), False, (4 + 4 + 20) * SINGLE),
        (Arithmetic(SINGLE, 0), True, (4 + 4 + 20 + 25) * SINGLE),
        (Arithmetic(SINGLE, 0, factor=3), False, 84 * SINGLE),
        (Arithmetic(DOUBLE, 0), False, 28 * DOUBLE),
        (Arithmetic(HALF, 0), False, 4 * HALF + 24 * SINGLE),
        (Arithmetic(HALF, 0, narrow_sums=True), False, 28 * HALF),
    ],
)
def test_the_relative_error_of_a_sum_of_a_hundred_terms(arithmetic, tied, wanted):
    assert arithmetic.relative_error(100, tied) == wanted


def test_an_element_counts_as_no_smaller_than_its_own_rows_rms():
    assert tolerance.pooled(np.array([[6.0, 8, 0, 0], [0, 0, 0, 2]])).tolist() == [[6, 8, 5, 5], [1, 1, 1, 2]]


def test_short_rows_pool_together():
    assert tolerance.pooled(np.array([[6.0, 8], [0, 0]])).tolist() == [[6, 8], [5, 5]]


def test_a_masks_huge_value_doesnt_raise_its_row():
    assert tolerance.pooled(np.array([3e38, 0, 0, 2])).tolist() == [3e38, 1, 1, 2]


def test_a_magnitude_is_the_largest_of_size_response_and_floor():
    found = tolerance.magnitude(np.array([-7.0, 0, np.inf, np.nan]), np.array([0, 7.0, 0, 0]), floor=1)
    assert found.tolist() == [7, 7, 5, 5]  # √((49 + 49 + 1 + 1) / 4)


def test_a_nudge_moves_floats_within_its_step_and_leaves_labels(rng):
    arrays = {"x": np.full(500, 8, np.float32), "labels": np.array([1.0, -1, 0]), "indices": np.array([5, 9])}
    moved = tolerance.nudged(arrays, 1 / 8, rng)
    assert moved["x"].dtype == np.float32
    assert 7 <= moved["x"].min() < 7.1 and 8.9 < moved["x"].max() <= 9
    assert moved["labels"].tolist() == [1, -1, 0] and moved["indices"].tolist() == [5, 9]
    assert (arrays["x"] == 8).all()


@pytest.mark.parametrize(("keep_ties", "distinct"), [(True, 2), (False, 4)])
def test_a_nudge_can_keep_ties(rng, keep_ties, distinct):
    assert len(set(tolerance.nudged({"x": np.array([2.0, 3, 2, 3])}, 0.01, rng, keep_ties)["x"])) == distinct


@pytest.mark.parametrize("step", [SINGLE, DOUBLE])
def test_conditioning_is_x_times_the_derivative(rng, step):
    found = tolerance.conditioning(*at(lambda x: x**3, [2, -10]), step, rng, nudges=200)
    np.testing.assert_allclose(found["y"], [24, 3000], rtol=0.03)


def test_a_difference_is_conditioned_by_its_terms(rng):
    found = tolerance.conditioning(*at(lambda x: x[:1] - x[1:], [1000, 999]), SINGLE, rng, nudges=500)
    assert 0.9 * 1999 < found["y"][0] <= 1999


@pytest.mark.parametrize("elsewhere", [{}, {"y": np.array([np.inf])}, {"y": np.ones(2)}])
def test_a_nudge_that_leaves_the_domain_earns_nothing(rng, elsewhere):
    found = tolerance.conditioning(lambda _: elsewhere, {"x": np.array([2.0])}, {"y": np.array([5.0])}, SINGLE, rng, 3)
    assert found["y"].tolist() == [0]


@pytest.mark.parametrize(("most", "height"), [(None, 10), ({"y": 3}, 6)])
def test_a_bend_is_a_jumps_weighted_height_and_nothing_on_a_slope(rng, most, height):
    found = tolerance.bends(*at(lambda x: 100 * x + 5 * (x > 2), [2, 3]), [(1e-3, 2)], rng, False, most)
    np.testing.assert_allclose(found["y"], [height, 0], atol=1e-9)


@pytest.mark.parametrize(("keep_ties", "first"), [(False, np.inf), (True, 0)])
def test_an_index_that_flips_bends_without_limit(rng, keep_ties, first):
    found = tolerance.bends(*at(lambda x: x.argmax(-1), [[2, 2], [2, 3]]), [(1e-3, 1)], rng, keep_ties)
    assert found["y"].tolist() == [first, 0]


def test_an_activation_sums_few_terms_and_a_total_sums_all(rng):
    x = rng.standard_normal((4, 8192))
    assert np.median(tolerance.counted_terms(*at(np.tanh, x), {"y": 8192}, rng)["y"]) == tolerance.SHORT_SUM
    assert tolerance.counted_terms(*at(lambda x: x.sum(-1), x), {"y": 8192}, rng)["y"].tolist() == [8192] * 4


def test_nonlinearity_is_none_on_a_line_and_the_step_on_a_parabola(rng):
    x = np.full(20_000, 2.0)
    assert tolerance.nonlinearity(*at(lambda x: 3 * x + 1, x), 0.25, rng) < 1e-12
    # (1 ± su)² bends by 2s²u² and moves by 4su, and the rms of u² and u are 1/√5 and 1/√3.
    assert tolerance.nonlinearity(*at(np.square, x), 0.25, rng) == pytest.approx(0.25 / 2 * 0.6**0.5, rel=0.02)


@pytest.mark.parametrize(("inside", "wanted"), [("float64", DOUBLE), ("float32", SINGLE), ("float16", None)])
def test_the_arithmetic_inside_a_float64_function_is_found(rng, inside, wanted):
    measured = at(lambda x: np.sin(x.astype(inside)).astype(np.float64), rng.standard_normal(200))
    assert tolerance.effective_epsilon(*measured, rng) == wanted
