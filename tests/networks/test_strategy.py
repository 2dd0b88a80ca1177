import warnings
from dataclasses import dataclass

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.layers.matmul import product
from notebook_harness.runs import targets

ROWS = [("batch", "n")]


def double(x):
    return 2 * x


def triple(x):
    return 3 * x


def on_cuda(name, layer=double, **options):
    return nh.Implementation(name, layer, target="cuda", **options)


def three_ways(**options):
    small, aligned = (
        on_cuda("small", when=lambda x: x[0] < 8),
        on_cuda("aligned", priority=20, when=lambda x: x[1] % 8 == 0),
    )
    return nh.Strategy([nh.Implementation("plain", double, priority=99), small, aligned], name="double", **options)


@pytest.mark.parametrize(
    ("options", "shape", "name", "reason"),
    [
        ({}, (2, 8), "aligned", "highest priority (small 10, aligned 20)"),
        ({}, (2, 7), "small", "only candidate"),
        ({}, (8, 7), "plain", "generic fall-back"),
        ({"target": "generic"}, (2, 8), "plain", "only candidate"),
        ({"costs": {"small": 1, "aligned": 2}}, (2, 8), "small", "lowest measured cost (small 1, aligned 2)"),
        ({"costs": {"small": 5}}, (2, 8), "small", "aligned unmeasured"),
        ({"costs": {"small": 1}}, (8, 8), "aligned", "only candidate"),
        ({"costs": {"small": float("nan")}}, (2, 8), "aligned", "priority"),
        ({"costs": {("small", ((2, 8),)): 1}}, (2, 8), "small", "measured"),
        ({"costs": {("small", ((2, 8),)): 1}}, (3, 8), "aligned", "priority"),
        ({"costs": lambda name, workload: len(name) * workload.shapes[0][0]}, (2, 8), "small", "small 10, aligned 14"),
    ],
)
def test_the_choice_and_its_reason(options, shape, name, reason):
    choice = three_ways(**options).choose(np.zeros(shape))
    assert choice.name == name
    assert reason in choice.reason


def test_the_first_wins_a_tie():
    assert nh.Strategy([on_cuda("a", triple), on_cuda("b")])(np.ones(1)) == 3


def test_only_the_fall_back_warns_and_only_once():
    strategy = three_ways()
    with warnings.catch_warnings(record=True, action="default") as caught:
        for rows in (2, 8, 9):
            strategy(np.ones((rows, 7)))
    assert [(w.category, str(w.message)) for w in caught] == [
        (nh.NotOptimisedWarning, "double is not optimised for cuda at these shapes: it runs 'plain'")
    ]


def test_conditions_get_keyword_inputs_in_the_layers_order():
    strategy = nh.Strategy([on_cuda("s", lambda a, b: a, when=lambda a, b: a == (1,)), on_cuda("t", lambda a, b: b)])
    assert strategy.choose(b=np.ones(2), a=np.ones(1)).name == "s"


def test_a_right_strategy_passes_and_the_report_says_what_ran(tmp_path):
    report = nh.validate(three_ways(), ROWS, reference=double)
    assert report.ok, report
    assert not [item for item in report.unverified if "implementation" in item]
    page = report.save(tmp_path / "report.html").read_text()
    for text in ("holds at batch=7 n=19, not at batch=8", "highest priority", "generic fall-back"):
        assert text in page


def wrong_if(condition):
    return lambda x: 2 * x + condition(x)


@pytest.mark.parametrize(
    "faulty",
    [
        pytest.param(on_cuda("faulty", triple, priority=1), id="never chosen"),
        pytest.param(on_cuda("faulty", triple, priority=20, when=lambda x: x[1] > 5000), id="beyond the sweep"),
        pytest.param(on_cuda("faulty", triple, priority=20, when=lambda x: x[0] % 16 == x[1] % 64 == 0), id="aligned"),
        pytest.param(
            on_cuda("faulty", wrong_if(lambda x: len(x) == 100), priority=20, when=lambda x: x[0] <= 100),
            id="at its last size",
        ),
        pytest.param(
            on_cuda("faulty", wrong_if(lambda x: x > 500), priority=20, when=lambda x: x[0] > 40),
            id="on extreme values only",
        ),
    ],
)
@pytest.mark.parametrize("reference", [double, None], ids=["reference", "against each other"])
def test_a_faulty_implementation_is_reached_and_named(faulty, reference):
    strategy = nh.Strategy([on_cuda("sound"), faulty])
    result = nh.validate(strategy, ROWS, reference=reference, checks="reference")["reference"]
    assert (result.status, result.part) == ("failed", "faulty")
    again = nh.validate(strategy, ROWS, reference=reference, checks="reference", case=result.findings[-1].case)
    assert not again.ok


def test_the_far_side_of_a_condition_is_run():
    rest = on_cuda("rest", wrong_if(lambda x: len(x) == 101))
    strategy = nh.Strategy([on_cuda("few", priority=20, when=lambda x: x[0] <= 100), rest])
    assert nh.validate(strategy, ROWS, reference=double, checks="reference")["reference"].part == "rest"


def test_an_implementation_is_never_run_outside_its_condition():
    def only_even(x):
        assert len(x) % 2 == 0
        return 2 * x

    strategy = nh.Strategy([on_cuda("any"), on_cuda("even", only_even, priority=1, when=lambda x: x[0] % 2 == 0)])
    assert nh.validate(strategy, ROWS, reference=double).ok


def test_an_implementation_is_not_blamed_for_sizes_that_it_never_gets():
    def only_many(x):
        assert len(x) >= 20
        return np.nextafter(2 * x, np.inf)

    strategy = nh.Strategy([on_cuda("many", only_many, when=lambda x: x[0] >= 20), on_cuda("few", priority=1)])
    result = nh.validate(strategy, [("batch", 5)], reference=double, bitwise=True, checks="batch")["batch"]
    assert (result.status, result.part) == ("failed", None)


def test_an_unreachable_implementation_is_unverified():
    report = nh.validate(three_ways(), [("batch", 7)], reference=double, checks="reference")
    assert any("'aligned': it never ran" in item for item in report.unverified)


def test_a_condition_that_raises_is_a_result():
    strategy = nh.Strategy([on_cuda("a", when=lambda x: 1 / (x[0] - 3) > 0), on_cuda("b")])
    assert nh.validate(strategy, ROWS, reference=double, checks="reference")["reference"].status == "crashed"


@dataclass
class Scale(nh.Layer):
    weight: np.ndarray
    slope: float = 1.0

    def forward(self, x):
        return x * self.weight

    def backward(self, grad, x):
        return grad * self.weight, {"weight": self.slope * (grad * x).sum(0)}


@pytest.mark.parametrize(("slope", "part"), [(1.0, None), (1.01, "spare")])
def test_implementations_share_weights_and_each_backward_is_checked(slope, part):
    weight = np.arange(1, 4, dtype=np.float32)
    strategy = nh.Strategy([on_cuda("usual", Scale(weight)), nh.Implementation("spare", Scale(weight, slope))])
    report = nh.validate(strategy, [("batch", 3)])
    assert (report.ok, report["differential"].part, report["serialization"].status) == (not part, part, "passed")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nh.Strategy([double]), "list of implementations"),
        (lambda: nh.Strategy([on_cuda("a"), on_cuda("a")]), "name of its own"),
        (lambda: nh.Implementation(double, "a"), "starts with its name"),
        (lambda: on_cuda("a", when="x[0] < 8"), "function of shapes"),
        (lambda: three_ways(costs={"smal": 1}), "Did you mean 'small'"),
        (lambda: nh.Strategy([on_cuda("a", Scale(np.ones(2))), on_cuda("b")]), "same weights"),
        (lambda: nh.Strategy([on_cuda("a", Scale(np.ones(2))), on_cuda("b", Scale(np.zeros(2)))]), "'weight' differs"),
        (lambda: nh.Strategy([on_cuda("a", when=lambda x: False)])(np.ones(3)), r"takes shapes \(3,\) on cuda"),
        (lambda: nh.layers.Dense(implementation="tile"), "Did you mean 'tiled'"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(nh.UsageError, match=message):
        build()


def test_a_switch_that_changes_the_bits_is_caught_and_blamed_on_neither_kernel(root):
    specs = {target.spec.name: target.spec for target in targets.resolve(str(root / "examples/switching_dense.py"))}
    report = nh.validate(specs["switching"], checks=["reference", "batch"])
    assert [(result.check, result.part) for result in report.failures] == [("batch", None)]
    assert "not the same bit for bit" in report["batch"].message
    assert nh.validate(specs["steady"], checks=["reference", "batch"]).ok


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_all_of_denses_kernels_give_the_same_bits(dtype):
    rng = np.random.default_rng(0)
    data, weight = (rng.standard_normal(shape).astype(dtype) for shape in ((70, 131), (67, 131)))
    large = nh.layers.Dense(weight)(data)
    np.testing.assert_allclose(
        large, data.astype(float) @ weight.astype(float).T, atol=1e-4, rtol=2 * np.finfo(dtype).eps
    )
    for implementation in ("small_batch", "tiled"):
        assert np.array_equal(nh.layers.Dense(weight, implementation=implementation)(data[:11]), large[:11])
    by_columns = [np.asfortranarray(data)[None], np.ascontiguousarray(weight.T)[None]]
    assert np.array_equal(product(*by_columns)[0], large)


def test_measured_costs_move_dense_off_its_usual_kernel():
    dense, data = nh.layers.Dense(np.ones((2, 3), np.float32)), np.ones((8, 3), np.float32)
    assert dense.strategy().choose(data).name == "small_batch"
    assert dense.strategy({"tiled": 1.0, "small_batch": 2.0}).choose(data).name == "tiled"
