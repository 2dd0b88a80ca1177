from dataclasses import dataclass

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.numerics.optimisers import OPTIMISERS

ROWS = [("batch", 3)]


@dataclass
class Scale(nh.Layer):
    weight: np.ndarray
    sign: float = 1.0

    def forward(self, x):
        return x * self.weight

    def backward(self, grad, x):
        return self.sign * grad * self.weight, {"weight": self.sign * (grad * x).sum(0)}


def scale(**settings):
    return Scale(np.array([1, 1.5, -2], np.float32), **settings)


def trained(layer, inputs=ROWS, **options):
    return nh.validate(layer, inputs, checks="training", **options)["training"]


def curves(result):
    return {(plot.title, s.label): s.y for plot in result.plots if plot.x_label == "step" for s in plot.series}


def test_each_optimiser_recovers_the_input_the_weights_and_both_and_runs_repeat():
    result = trained(scale())
    assert result.status == "passed"
    problems = ("the input", "the weights", "both")
    assert set(curves(result)) == {(f"recovering {p}", name) for p in problems for name in OPTIMISERS}
    assert all(losses[0] == 1 and losses[-1] < 0.2 and len(losses) <= 17 for losses in curves(result).values())
    assert curves(result)["recovering the weights", "L-BFGS"][-1] < 1e-9
    assert [(plot.x_label, plot.log_y) for plot in result.plots] == [("step", True)] * 3 + [("ms", True)] * 3
    again = trained(scale())
    assert (curves(again), again.tables, again.message) == (curves(result), result.tables, result.message)


def test_a_wrong_gradient_shows_but_does_not_fail():
    result = trained(scale(sign=-1))
    assert result.status == "passed"
    assert curves(result)["recovering the input", "gradient descent"][-1] == 1


def test_frozen_weights_are_not_trained():
    layer = scale()
    layer.frozen = ("weight",)
    assert {title for title, _ in curves(trained(layer))} == {"recovering the input"}


@pytest.mark.parametrize(
    ("layer", "reference", "message"),
    [
        (nh.Function(np.tanh, lambda g, x: g * np.nan), None, "the gradient of input 0 is not finite"),
        (
            nh.Function(np.tanh, lambda g, x: g / np.round(np.abs(g).max())),
            None,
            "the gradient of input 0 is not finite",
        ),
        (nh.Function(lambda x: x * np.nan, lambda g, x: g), None, "the output is not finite"),
        (nh.Function(lambda x: np.sqrt(x) ** 2, lambda g, x: g), lambda x: x, "the output is not finite"),
    ],
)
def test_a_value_that_is_not_finite_fails(layer, reference, message):
    result = trained(layer, reference=reference)
    assert result.status == "failed"
    assert result.headline.startswith(message)


def checked_log(x):
    if (x <= 0).any():
        raise ValueError("negative")
    return np.log(x)


POSITIVE = np.random.default_rng(0).uniform(0.01, 3, (4, 3)).astype(np.float32)


@pytest.mark.parametrize(
    ("layer", "inputs"),
    [
        (nh.Function(np.log, lambda g, x: g / x), [POSITIVE]),
        (nh.Function(checked_log, lambda g, x: g / x), [POSITIVE]),
        (nh.Function(np.sqrt, lambda g, x: g / (2 * np.sqrt(x))), [nh.Input(ROWS[0], low=0)]),
        (nh.Function(lambda x: np.exp(8 * x), lambda g, x: 8 * g * np.exp(8 * x)), ROWS),
        (nh.Function(lambda x: np.where([1, 1, 0], x, -np.inf), lambda g, x: g * np.float32([1, 1, 0])), ROWS),
    ],
    ids=["log", "log that raises", "root at its bound", "overflow", "mask"],
)
@pytest.mark.parametrize("seed", range(3))
def test_an_optimiser_that_leaves_the_domain_is_no_fault_of_the_layers(layer, inputs, seed):
    assert trained(layer, inputs, seed=seed).status == "passed"


def test_what_cannot_be_trained_is_skipped():
    assert trained(np.tanh).message == "the layer has no backward"
    assert trained(nh.Function(np.tanh, lambda g, x: 1 / 0)).status == "skipped"


def test_time_on_the_emulator_is_labelled():
    assert "emulator" in trained(nh.layers.GELU(), [(2, 3)]).plots[-1].x_label
