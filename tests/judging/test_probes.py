"""Each expected value here follows from a formula, and none from running the code."""

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.judging.backward import Backward
from notebook_harness.judging.gradients import directions, kinks
from notebook_harness.judging.gradients.probes import Prober
from notebook_harness.judging.gradients.readings import Reader
from notebook_harness.judging.validation import Validation

X = "input 0"


def prober_at(forward, backward, *inputs, upstream=None, **bounds):
    arrays = {f"input {n}": np.array([x], np.float32) for n, x in enumerate(inputs)}
    shapes = [nh.Input(x.shape, **bounds) for x in arrays.values()]
    validation = Validation(nh.Spec(nh.Function(forward, backward), shapes))
    point = validation.point(validation.cases[0], arrays)
    return Prober(Backward(point, upstream and {"output": np.array([upstream], np.float64)}))


def squares(factor=1.0):
    return prober_at(np.square, lambda grad, x: factor * 2 * grad * x, [1, 2, 3], upstream=[1, -1, 2])


ALONG = {X: np.array([[1.0, 1, 0.5]])}


@pytest.mark.parametrize("factor", [1, -3.5, np.nan])
def test_a_probe_is_upstream_times_slope_whatever_the_backward_says(factor):
    probe = squares(factor).probe(ALONG)
    assert abs(probe.numeric - (2 - 4 + 6)) <= probe.uncertainty < 1e-7


@pytest.mark.parametrize("finer", [False, True])
@pytest.mark.parametrize(("factor", "holds"), [(1, True), (1.0001, False), (0, False), (np.nan, False)])
def test_a_reading_holds_for_the_right_backward_only(factor, holds, finer):
    prober = squares(factor)
    reading = Reader(prober, finer).read(prober.probe(ALONG))
    assert reading.analytic == pytest.approx(4 * factor, nan_ok=True)
    assert reading.holds == holds


def test_a_glance_gives_the_same_slope():
    assert squares().glance(ALONG).numeric == pytest.approx(4, rel=1e-6)


def test_an_output_on_a_kink_gets_no_upstream_gradient():
    probe = prober_at(np.abs, lambda grad, x: grad * np.sign(x), [-2, 0, 3], upstream=[1, 5, 4]).probe(ALONG)
    assert probe.upstream.tolist() == [1, 0, 4]
    assert probe.numeric == pytest.approx(-1 + 2)


def test_a_direction_moves_every_element_on_the_scale_of_the_spread():
    along = prober_at(np.sin, np.multiply, [990, 1010] * 50).direction(X, np.random.default_rng(0))
    assert 5 <= np.abs(along).min() <= np.abs(along).max() <= 15
    assert along.min() < 0 < along.max()


def test_a_direction_leaves_elements_that_are_on_a_bound():
    along = prober_at(np.sqrt, np.multiply, [0, 0.5, 1], low=0, high=1).direction(X, np.random.default_rng(0))
    assert (along != 0).tolist() == [[False, True, False]]


def test_a_hidden_kink_is_left_out():
    prober = prober_at(lambda x: np.median(x, -1), np.multiply, [2, 2, 2])
    probe, rng = prober.probe({X: np.array([[1.0, 2, 3]])}), np.random.default_rng(0)
    assert probe.slope.smooth.all()
    assert not all(prober.without_hidden_kinks(probe, rng).slope.smooth.all() for _ in range(8))


@pytest.mark.parametrize(("scale", "wanted"), [(0.5, [[X, "input 1"]]), (1e-4, [[X], ["input 1"]])])
def test_a_small_gradient_gets_probes_of_its_own(scale, wanted):
    prober = prober_at(lambda x, y: x + scale * y, lambda grad, x, y: (grad, scale * grad), [1, 2, 3], [4, 5, 6])
    assert directions.groups(Reader(prober, finer=True), [X, "input 1"]) == wanted


@pytest.mark.parametrize(("at_zero", "holds"), [(0, True), (0.5, True), (1, True), (1.1, False), (-0.1, False)])
def test_on_a_kink_a_reading_holds_between_the_two_slopes(at_zero, holds):
    prober = prober_at(lambda x: np.maximum(x, 0), lambda grad, x: grad * np.where(x == 0, at_zero, x > 0), [-1, 0, 2])
    misses = kinks.misses_on_kinks(Reader(prober, finer=False), X)
    assert [several for *_, several in misses] == ([] if holds else [False])
