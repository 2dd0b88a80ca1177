"""Each expected value here follows from a formula, and none from running the code."""

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.judging import bounds, excuses
from notebook_harness.judging.compare import Bound, Refinement, compare
from notebook_harness.judging.validation import Validation

EPS = 2.0**-23
#: Four roundings in storage, four in the accumulator, and 2√16 for a sum over a row of 16.
RELATIVE = 16 * EPS


def point_at(layer, x, values="normal", **options):
    validation = Validation(nh.Spec(layer, [x.shape], dtypes=[x.dtype], **options))
    case = next(case for case in validation.cases if case.values == values)
    return validation.point(case, {"input 0": x})


def allowed(point, name="output"):
    return np.broadcast_to(bounds.bound(point, name).first(), {**point.arrays, **point.outputs}[name].shape)


def rows(value, dtype="float32"):
    return np.full((4, 16), value, dtype)


def triple(x):
    return 3 * x


@pytest.mark.parametrize(
    ("dtype", "options", "relative"),
    [
        ("float32", {}, RELATIVE),
        ("float32", {"tolerance": 5}, 5 * RELATIVE),
        ("float32", {"values": "ties"}, RELATIVE + 4 * EPS),
        ("float32", {"precision": "tf32"}, 4 * 2.0**-10 + 12 * EPS),
        ("float16", {}, 4 * 2.0**-10 + 12 * EPS),
    ],
)
def test_a_well_conditioned_output_is_allowed_a_share_of_its_size(dtype, options, relative):
    point = point_at(triple, rows(2, dtype), reference=triple, **options)
    np.testing.assert_allclose(allowed(point), 6 * relative)


def test_an_output_that_cancels_is_allowed_the_rounding_of_its_terms():
    def centre(x):
        return x - 1000

    share = allowed(point_at(centre, rows(1001), reference=centre)) / (1001 * RELATIVE)
    assert 0.6 < share.min() <= share.max() <= 1  # the largest of three draws from U(0, 1), or its row's rms


@pytest.mark.parametrize("fault", [lambda x: 3000 * x, lambda x: np.sin(1e6 * x), lambda x: np.nan * x])
def test_a_faulty_layer_cant_widen_its_own_bound(fault):
    point = point_at(fault, rows(2), reference=triple)
    np.testing.assert_allclose(allowed(point), 6 * RELATIVE)
    compared = compare(point.outputs["output"], rows(6), bounds.bound(point, "output"))
    assert (compared.ratios() > 1).all() and not compared.excused


@pytest.mark.parametrize(("share", "ok"), [(0.9, True), (1.1, False)])
def test_no_excuse_reaches_past_the_bound_of_a_smooth_function(share, ok):
    got = rows(6, "float64")
    got[2, 5] *= 1 + share * RELATIVE
    compared = compare(got, rows(6), bounds.bound(point_at(triple, rows(2), reference=triple), "output"))
    assert compared.ok == ok and compared.record.stats.worst.index == (2, 5)
    assert compared.record.ratio == pytest.approx(share)


@pytest.mark.parametrize(("x", "error", "ok"), [(3, 1, True), (3, 5, False), (3.5, 1, False)])
def test_a_jump_excuses_its_height_at_its_threshold_only(x, error, ok):
    inputs = rows(2.5)
    inputs[0, 0] = x
    point = point_at(np.floor, inputs, reference=np.floor)
    got = np.floor(inputs)
    got[0, 0] -= error
    compared = compare(got, np.floor(inputs), bounds.bound(point, "output"))
    assert compared.ok == ok


def test_an_index_may_differ_only_where_rounding_could_pick_another():
    def argmax(x):
        return x.argmax(-1)

    x = rows(0.5)
    x[:, 3], x[0, 7] = 2, np.nextafter(np.float32(2), np.float32(0))
    limit, right = bounds.bound(point_at(argmax, x, reference=argmax), "output"), np.full(4, 3)
    assert compare(np.array([7, 3, 3, 3]), right, limit).excused == {excuses.CHOICE: 1}
    assert not compare(np.array([3, 7, 3, 3]), right, limit).ok


def test_a_gradient_is_allowed_a_share_of_its_own_size():
    point = point_at(nh.Function(triple, lambda grad, x: 3 * grad), rows(2))
    share = allowed(point, "input 0") / (3 * RELATIVE)
    assert 0.9 < share.min() <= share.max() <= 1.5  # upstream gradients are 0.5 to 1.5 in size, with an rms near 1


def test_a_repeated_call_is_allowed_twice_the_rounding():
    assert bounds.unmeasured(point_at(triple, rows(2)), rows(6)).first() == pytest.approx(2 * 6 * RELATIVE)


def test_a_refinement_is_not_measured_until_something_misses():
    def never():
        raise AssertionError

    assert compare(np.array([1.5]), np.ones(1), Bound(lambda: 1.0, (Refinement(never),))).ok


@pytest.mark.parametrize(("wrong", "excused"), [(2, {excuses.JUMP: 2}), (3, {})])
def test_an_excuse_is_counted_and_is_refused_past_its_share(wrong, excused):
    limit = Bound(lambda: 0.1, (Refinement(lambda: 2.0, excuses.JUMP, share=1 / 8),))
    compared = compare(1.0 + (np.arange(16) < wrong), np.ones(16), limit)
    assert (compared.ok, compared.excused) == (bool(excused), excused)
    assert (compared.allowed[wrong:] == 0.1).all()
