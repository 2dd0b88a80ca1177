"""What a failure says, and what a pass claims."""

import io
import random
import re

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.numerics import patterns
from notebook_harness.numerics.views import layouts
from notebook_harness.validation.failing_arrays import failing_arrays

ROWS = [("batch", "n")]


def wrong_from(size):
    return lambda x: np.where(np.arange(x.shape[1]) < size, x, 0)


def test_a_failure_is_shrunk_to_a_case_that_the_sweep_lacks_and_its_arrays_are_kept():
    report = nh.validate(wrong_from(100), ROWS, reference=lambda x: x, checks=["reference"])
    assert "zero in its last column only" in report["reference"].message
    assert "smallest failing case: batch=1 n=101 float32 normal; n=100 passes" in report["reference"].message
    arrays = np.load(io.BytesIO(failing_arrays(report.summary)))
    assert arrays["reference.case"] == "batch=1,n=101,float32,normal"
    assert np.array_equal(wrong_from(100)(arrays["reference.input_0"]), arrays["reference.got"])


def test_shrinking_obeys_where():
    spec = nh.Spec(wrong_from(100), ROWS, reference=lambda x: x, where=lambda sizes: sizes["n"] % 8 == 0)
    assert "n=104 float32 normal; n=96 passes" in nh.validate(spec, checks=["reference"])["reference"].message


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_fault_a_few_times_the_stated_size_is_caught(dtype):
    def report(forward_fault=0.0, backward_fault=0.0):
        def forward(x):
            return np.sin(x) * (1 + forward_fault)

        layer = nh.Function(forward, lambda grad, x: grad * np.cos(x) * (1 + backward_fault))
        return nh.validate(
            layer, [("batch", 40)], reference=np.sin, dtypes=[dtype], checks=["reference", "differential"]
        )

    stated = {r.check: float(re.search(r"fault of (\S+) would", r.message)[1]) for r in report().results}
    assert report(forward_fault=2 * stated["reference"])["reference"].status == "failed"
    assert report(backward_fault=2 * stated["differential"])["differential"].status == "failed"


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda y: y * (np.arange(9) % 3 > 0), "zero in columns 0, 3, 6 and so on"),
        (lambda y: y + (np.arange(9) > 0)[:, None], "off by a constant +1 in every row but the first"),
        (lambda y: y / 3, "off by a constant factor of 0.333333 throughout"),
        (np.transpose, "transposed"),
        (np.flip, "in the wrong order"),
    ],
)
def test_patterns_in_words(spoil, words):
    expected = np.random.default_rng(0).standard_normal((9, 9))
    assert patterns.describe(spoil(expected), expected, spoil(expected) != expected) == words


@pytest.mark.parametrize("shape", [(), (1,), (5,), (1, 4), (3, 1, 4), (2, 3, 4, 5)])
def test_every_layout_holds_its_values_in_other_memory(shape):
    array = np.random.default_rng(0).standard_normal(shape)
    for layout in layouts(shape):
        view = layout.hold(values := layout.values_for(array))
        assert np.array_equal(view.array, values)
        assert not view.array.flags.c_contiguous or view.array.ctypes.data != view.memory.ctypes.data
        assert not view.spilled


def test_a_refused_view_is_no_failure():
    def dense_only(x):
        assert x.flags.c_contiguous, "dense arrays only"
        return 2 * x

    result = nh.validate(dense_only, ROWS, checks=["layout"])["layout"]
    assert result.status == "passed"
    assert "dense arrays only" in result.tables[0].rows[0][1]


def test_overwrites_excuses_only_what_it_names():
    layer = nh.Function(lambda x: np.multiply(x, 2, out=x), lambda grad, x: np.multiply(grad, 2, out=grad))
    assert nh.validate(layer, [(3, 4)], overwrites=[0, "grad"])
    assert "its upstream gradient" in nh.validate(layer, [(3, 4)], overwrites=["x"])["purity"].message
    with pytest.raises(nh.UsageError, match="overwrites"):
        nh.Spec(layer, [(3, 4)], overwrites=[1])


def test_a_layer_that_drifts_cannot_widen_its_own_tolerance():
    calls = iter(range(10**6))
    assert nh.validate(lambda x: x + 1e-3 * next(calls), [(3, 4)], checks=["purity"])["purity"].status == "failed"


def test_the_global_generators_are_put_back():
    before = random.getstate(), np.random.get_state()[1].tolist()
    assert nh.validate(lambda x: x * np.random.random() * random.random(), [(3, 4)])
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_an_output_without_a_batch_axis_is_listed_as_unverified():
    report = nh.validate(lambda x: (2 * x, x.std()), ROWS, checks=["batch"])
    assert any("output 1 has no batch axis" in item for item in report.unverified)


def test_extra_cases_are_new_and_obey_the_spec():
    def cases(**options):
        spec = nh.Spec(np.sin, ROWS, where=lambda sizes: sizes["n"] % 2 == 0, checks=["reference"], **options)
        return {comparison.case for comparison in nh.validate(spec)["reference"].comparisons}

    extra = cases(extra_cases=6) - cases()
    assert len(extra) == 6
    assert all(int(re.search(r"n=(\d+)", case)[1]) % 2 == 0 for case in extra)


@pytest.mark.parametrize("size", [32, 256, 1024])
def test_a_fault_on_one_round_size_is_found(size):
    report = nh.validate(lambda x: x * (x.shape[1] != size), ROWS, reference=lambda x: x, checks=["reference"])
    assert f"batch=1 n={size} " in report["reference"].message
