import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.judging import budget

SEQUENCES = [("batch", "n")]


def never(x):
    raise AssertionError("the layer ran")


@pytest.mark.parametrize(
    ("shape", "dims", "words"),
    [
        ((10**6, 10**6), {}, "1,000,000,000,000 input elements"),
        (("batch", "n"), {"n": [8, 10**12]}, "n=1000000000000"),
    ],
)
def test_a_shape_that_cant_be_held_is_refused_before_the_layer_runs(shape, dims, words):
    with pytest.raises(nh.UsageError, match=f"too large.*{words}.*smaller shapes"):
        nh.validate(never, [shape], dims=dims)


@pytest.fixture
def small_budget(monkeypatch):
    """About a thirtieth of the real one, so that passing it is quick."""
    monkeypatch.setattr(budget, "_MOST_WORK", 2**20)


def pairwise(**options):
    """The lengths that a layer of quadratic cost ran on, and the report."""
    lengths = set()

    def nearest(x):
        lengths.add(x.shape[1])
        return (x[:, :, None] + x[:, None, :]).max(-1)

    report = nh.validate(nearest, SEQUENCES, checks="reference", **options)
    assert report.ok, report
    return lengths, [item for item in report.unverified if "budget" in item]


def test_a_costly_sweep_is_cut_the_same_way_each_time_and_the_verdict_says_so(small_budget):
    lengths, (said,) = pairwise()
    assert 33 <= max(lengths) < 4099
    assert "n=4099" in said and "dims=" in said
    assert pairwise() == (lengths, [said])


def test_a_cheap_sweep_is_whole():
    report = nh.validate(np.tanh, SEQUENCES, checks="reference")
    assert any("n=4099" in comparison.case for comparison in report["reference"].comparisons)
    assert not any("budget" in item for item in report.unverified)


def test_a_size_in_dims_is_run_whatever_it_costs(small_budget):
    lengths, said = pairwise(dims={"n": [4, 40, 400, 800], "batch": [2]})
    assert lengths == {4, 40, 400, 800} and not said
