import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from notebook_harness.judging.compare import Bound, compare
from notebook_harness.numerics import patterns
from notebook_harness.numerics.statistics import Moments, absolute_error


@given(st.lists(st.lists(st.floats(0, 1e6), max_size=8), max_size=5))
def test_moments_combine_as_if_computed_at_once(groups):
    combined = sum((Moments.of(np.array(group)) for group in groups), Moments())
    whole = Moments.of(np.array([value for group in groups for value in group]))
    assert (combined.count, combined.maximum) == (whole.count, whole.maximum)
    assert (combined.mean, combined.spread) == pytest.approx((whole.mean, whole.spread), abs=1e-6)


def test_errors_are_measured_in_ulps_of_the_tested_dtype():
    expected = np.array([1.0, 4.0, 0.0])
    got = np.array([1 + 2**-23, 4 + 3 * 2**-21, 0], np.float32)
    stats = compare(got, expected, Bound(lambda: np.array([1e-7, 1e-5, 1]))).record.stats
    assert (stats.ulp.maximum, stats.absolute.count, stats.relative.count) == (3, 3, 2)
    assert stats.worst.index == (0,)


def test_a_nan_never_slips_through():
    got = np.array([np.nan, 1, np.nan, np.inf, np.inf])
    expected = np.array([1, np.nan, np.nan, np.inf, -np.inf])
    assert absolute_error(got, expected).tolist() == [np.inf, np.inf, 0, 0, np.inf]


def test_large_integers_are_compared_exactly():
    assert absolute_error(np.array([2**62]), np.array([2**62 + 1])) == 1


@pytest.mark.parametrize(
    ("index", "words"),
    [
        (np.s_[:, -1], "in its last column only"),
        (np.s_[1:], "in every row but the first"),
        (np.s_[:, :3], "in its first 3 columns"),
        (np.s_[2, 3], "in one element"),
        (np.s_[:], "throughout"),
    ],
)
def test_where_errors_lie(index, words):
    wrong = np.zeros((5, 8), bool)
    wrong[index] = True
    assert patterns.where(wrong) == words
