from dataclasses import dataclass

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.core import storage

RNG = np.random.default_rng(0)


@dataclass(frozen=True)
class Affine(nh.Layer):
    weight: np.ndarray
    calls: np.ndarray
    axes: tuple = (0, 1)

    def __post_init__(self):
        object.__setattr__(self, "transposed", self.weight.T.copy())

    def forward(self, x):
        self.calls[...] += 1
        return x @ self.transposed * int(self.calls)

    def backward(self, grad, x):
        return grad @ self.weight * int(self.calls), {"weight": grad.T @ x * int(self.calls)}


def affine(rows=3, columns=5):
    return Affine(RNG.standard_normal((rows, columns)).astype(np.float32), np.array(0))


def test_fields_divide_into_weights_state_and_settings():
    layer = affine()
    assert (list(layer.weights), list(layer.state), layer.save().settings) == (["weight"], ["calls"], {"axes": [0, 1]})


def test_state_is_restored_derived_arrays_follow_and_the_users_object_is_untouched():
    layer = affine()
    before = layer.weight.copy()
    assert nh.validate(layer, [("batch", 5)], reference=lambda x, weight: x @ weight.T)
    assert layer.calls == 0
    assert np.array_equal(layer.weight, before)


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_a_saved_layer_comes_back_whole(dtype):
    layer = affine().astype(nh.Input((), dtype).dtype)
    fresh = layer.rebuilt(storage.load(*storage.dump(layer.save())))
    assert fresh.axes == (0, 1)
    assert fresh.weight.dtype == dtype
    assert fresh.weight.tobytes() == layer.weight.tobytes()


def test_a_reference_that_ignores_the_weights_is_refused():
    with pytest.raises(nh.UsageError, match="weights by keyword"):
        nh.validate(affine(), [("batch", 5)], reference=lambda x: x)


def residual(slope=1.0):
    tanh = nh.Function(np.tanh, lambda grad, x: slope * grad * (1 - np.tanh(x) ** 2))
    inner = nh.Graph.chain(up=affine(4, 5), squash=tanh, down=affine(5, 4))
    return nh.Graph(["x"], {"block": (inner, "x"), "sum": (nh.Function(np.add, lambda g, a, b: (g, g)), "block", "x")})


def test_a_graph_is_a_layer():
    graph = residual()
    assert list(graph.weights) == ["block.up.weight", "block.down.weight"]
    report = nh.validate(graph, [("batch", 5)])
    assert [r.check for r in report.results if r.status == "passed"][:4] == [
        "reference",
        "batch",
        "serialization",
        "differential",
    ]
    assert report.ok


def test_the_deepest_broken_part_gets_the_blame():
    assert nh.validate(residual(slope=1.1), [("batch", 5)])["differential"].part == "block.squash"


def test_a_graph_names_a_misspelt_source():
    with pytest.raises(nh.UsageError, match="Did you mean 'hidden'"):
        nh.Graph(["x"], {"hidden": (np.tanh, "x"), "y": (np.tanh, "hiden")})
