import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.core import sweep, values
from notebook_harness.core.case import Case

ROWS = [("batch", "n")]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (("batch", 4), {}, "'batch' is not a shape"),
        ([("batch", -1)], {}, "because of -1"),
        ([("batch", 2.5)], {}, "because of 2.5"),
        ([], {}, "inputs must be a list"),
        (ROWS * 2, {}, "don't fit"),
        (ROWS, {"checks": ["bacth"]}, "Did you mean 'batch'"),
        (ROWS, {"expect": {"diferential": "x"}}, "Did you mean 'differential'"),
        (ROWS, {"refrence": np.sin}, "Did you mean 'reference'"),
        (ROWS, {"dtypes": ["flaot32"]}, "Did you mean 'float32'"),
        (ROWS, {"dims": {"m": [1]}}, "unknown size"),
        (ROWS, {"where": lambda sizes: False}, "no sizes"),
        (ROWS, {"tolerance": 0}, "positive factor"),
        (ROWS, {"case": "3f9a"}, "not a case id"),
        (ROWS, {"pairs": [np.ones(3)]}, "pair 0 must be"),
        (ROWS, {"reference": lambda a, b: a}, "the reference must take"),
        (ROWS, {"device": "gpu"}, "unknown device"),
    ],
)
def test_a_mistake_in_the_call_raises_at_once(inputs, options, message):
    with pytest.raises(nh.UsageError, match=message):
        nh.validate(lambda x: x, inputs, **options)


def test_the_sweep_covers_the_edges_and_names_get_different_sizes():
    cases = sweep.cases(nh.Spec(np.add, [("batch", "m", "n"), ("n",)]))
    assert len(set(cases[0].sizes.values())) == 3
    assert {1, 3, 31, 32, 33, 255, 256, 257, 1023, 1024, 1025, 4099} <= {case["n"] for case in cases}
    assert {"negative", "ties", "offset+1000", "scale1e-08"} <= {case.values for case in cases}


def test_dims_and_where_hold_for_every_call():
    seen = []

    def layer(x):
        seen.append(x.shape)
        return 2 * x

    nh.validate(layer, [("batch", "n")], dims={"batch": [2, 4, 6]}, where=lambda sizes: sizes["n"] % 8 == 0)
    assert {batch for batch, _ in seen} == {2, 4, 6}
    assert all(n % 8 == 0 for _, n in seen)
    assert max(n for _, n in seen) > 1000


def test_a_case_id_and_seed_give_the_same_arrays():
    spec = nh.Spec(np.sin, ROWS, seed=5)
    for case in sweep.cases(spec):
        drawn = values.draw_inputs(spec, case)["input 0"]
        assert np.array_equal(drawn, values.draw_inputs(spec, Case.parse(case.id, 5))["input 0"])
        assert not np.array_equal(drawn, values.draw_inputs(spec, Case.parse(case.id, 6))["input 0"])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_values_stay_within_their_bounds(dtype):
    spec = nh.Spec(np.add, [nh.Input(("n",), low=0.25, high=1), nh.Input(("n",), "int32", 0, "n")], dtypes=[dtype])
    for case in sweep.cases(spec):
        floats, integers = values.draw_inputs(spec, case).values()
        assert (floats.dtype, integers.dtype) == (dtype, "int32")
        assert 0.25 <= floats.min() <= floats.max() < 1
        assert 0 <= integers.min() <= integers.max() < case["n"]


def test_an_example_is_always_one_of_the_cases():
    example = np.array([[1.0, 7.0], [2.0, 3.0]])
    result = nh.validate(lambda x: np.where(x == 7, 0, x), [example], reference=lambda x: x)["reference"]
    assert "float64 example" in result.message
