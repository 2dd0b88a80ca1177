"""What each status means, and that nothing passes for want of a comparison."""

from dataclasses import dataclass

import numpy as np
import pytest

import notebook_harness as nh

ROWS = [("batch", "n")]


def centred(x):
    return x - x.mean(0)


def test_an_exception_is_a_crash_that_names_the_users_line():
    def brittle(x):
        if x.shape[1] == 33:
            raise RuntimeError("no tail handling")
        return 2 * x

    report = nh.validate(brittle, ROWS, reference=lambda x: x + x)
    assert report["reference"].status == "crashed"
    assert "RuntimeError: no tail handling" in report["reference"].message
    assert "test_statuses.py" in report["reference"].message
    assert "n=33" in report["reference"].message


def test_a_crash_in_one_check_leaves_the_others():
    report = nh.validate(nh.Function(np.sin, lambda grad, x: 1 / 0), ROWS)
    assert (report["differential"].status, report["reference"].status) == ("crashed", "passed")


def test_sys_exit_in_a_layer_is_a_crash():
    def leaves(x):
        raise SystemExit(0)

    assert nh.validate(leaves, ROWS)["reference"].status == "crashed"


def test_an_empty_batch_may_be_refused():
    report = nh.validate(lambda x: x * (len(x) / len(x)), ROWS)
    assert report.ok
    assert any("Refused batch=0" in note for note in report["reference"].notes)


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_a_constant_answer_with_no_reference_is_not_ok(value):
    assert not nh.validate(lambda x: np.full_like(x, value), ROWS).ok


def test_a_broken_reference_is_incomplete():
    result = nh.validate(np.sin, ROWS, reference=lambda x: np.sinn(x))["reference"]
    assert result.status == "incomplete"
    assert "sinn" in result.message


def test_cases_outside_the_domain_are_dropped_and_counted():
    report = nh.validate(np.exp, ROWS, reference=np.exp)
    assert report.ok
    assert any("outside the layer's domain" in item for item in report.unverified)


def test_mixing_along_a_guessed_axis_is_incomplete():
    result = nh.validate(centred, [(6, 5)])["batch"]
    assert result.status == "incomplete"
    assert "batched=False" in result.message
    assert nh.validate(centred, [(6, 5)], batched=False).ok


def test_an_outputs_batch_axis_is_found():
    assert nh.validate(lambda x: (x.T * 2, x.sum(1)), [("batch", 4)])["batch"].status == "passed"


def test_a_mean_loss_is_only_reordered():
    loss = nh.Function(lambda x: (x * x).mean(), lambda grad, x: grad * 2 * x / x.size)
    assert nh.validate(loss, ROWS).ok


def test_a_required_skip_is_incomplete():
    assert nh.validate(np.sin, ROWS, require=["differential"])["differential"].status == "incomplete"


def test_a_known_failure_hides_nothing_else():
    assert nh.validate(centred, ROWS, expect={"batch": "by design"})["batch"].status == "xfailed"
    for known in (nh.Known("wide", when=lambda case: case["n"] > 100), nh.Known("other", match="bit for bit")):
        assert nh.validate(centred, ROWS, expect={"batch": known})["batch"].status == "failed"
    assert nh.validate(lambda x: 1 / 0, ROWS, expect={"batch": "any"})["batch"].status == "crashed"


def test_allowances_show_in_the_verdict():
    def coarse(x):
        return x.astype(np.float16).astype(x.dtype)

    spec = nh.Spec(coarse, [nh.Input(("batch", 8), low=1, high=2)], reference=lambda x: x)
    assert not nh.validate(spec).ok
    report = nh.validate(spec, precision="tf32", tolerance=2)
    assert report.ok
    assert "precision tf32; tolerance × 2" in str(report)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_kinks_and_jumps_raise_no_alarm(dtype):
    relu = nh.Function(lambda x: np.where(x > 0, x, 0 * x), lambda grad, x: grad * (x > 0))
    assert nh.validate(relu, ROWS, dtypes=[dtype])
    assert nh.validate(lambda x: np.floor(x * 3), ROWS, dtypes=[dtype], reference=lambda x: np.floor(x * 3))


def test_a_layer_that_computes_in_float32_is_not_held_to_float64():
    def forward(x):
        return np.tanh(x.astype(np.float32)).astype(x.dtype)

    report = nh.validate(nh.Function(forward, lambda grad, x: grad * (1 - forward(x) ** 2)), ROWS)
    assert report.ok
    assert (report["reference"].status, report["differential"].status) == ("skipped", "passed")


def test_a_random_layer_is_replayed():
    @dataclass
    class Dropout(nh.Layer):
        def forward(self, x):
            return x * (self.rng.random(x.shape) < 0.5)

        def backward(self, grad, x):
            return self.forward(grad)

    assert nh.validate(Dropout(), ROWS)


@dataclass
class Shift(nh.Layer):
    bias: np.ndarray
    leaks: bool = False
    frozen = ("bias",)

    def forward(self, x):
        return x + self.bias

    def backward(self, grad, x):
        return grad, {"bias": grad.sum(0)} if self.leaks else {}


def test_frozen_weights_get_no_gradient():
    bias = np.arange(3, dtype=np.float32)
    assert nh.validate(Shift(bias), [("batch", 3)], reference=lambda x, bias: x + bias)
    assert "is frozen" in nh.validate(Shift(bias, leaks=True), [("batch", 3)])["differential"].message


def test_a_missing_gradient_is_a_fault_unless_declared():
    layer = nh.Function(np.multiply, lambda grad, x, y: (grad * y, None))
    assert "input 1 is missing" in nh.validate(layer, ROWS * 2)["differential"].message
    assert nh.validate(layer, [*ROWS, nh.Input(("batch", "n"), grad=False)])


def test_vjp_must_agree_with_forward():
    class TwoPaths(nh.Layer):
        def forward(self, x):
            return 2 * x

        def vjp(self, x):
            return 2 * x + 0.01, lambda grad: 2 * grad

    assert "from vjp" in nh.validate(TwoPaths(), ROWS)["differential"].message


def test_weights_are_shown_at_four_widths():
    result = nh.validate(Shift(np.linspace(0, 1, 300, dtype=np.float32)), [("batch", 300)])["serialization"]
    rows = result.tables[-1].rows
    assert [row[0] for row in rows] == ["64", "32", "16", "8"]
    sizes, errors = [int(row[2].replace(",", "")) for row in rows], [float(row[3]) for row in rows]
    assert sizes == sorted(sizes, reverse=True)
    assert errors[:2] == [0, 0]
    assert 0 < errors[2] < errors[3] <= 1 / 254 * 1.01
