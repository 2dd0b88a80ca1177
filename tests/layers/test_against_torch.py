"""The float64 formulas against torch, in every configuration that a layer's spec sweeps."""

from dataclasses import replace

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.core import sweep, values

torch = pytest.importorskip("torch")
FORMS = pytest.importorskip("benchmarks.torch_forms").FORMS

#: test_by_hand.py and test_boxes.py cover these.
NOT_IN_TORCH = {
    "dropout",
    "gaussian_noise",
    "sparse_transpose",
    "multibox_prior",
    "multibox_transform_loc",
    "get_valid_counts",
    "non_max_suppression",
}


def compare(layer, inputs):
    operands = layer.operands(inputs, {})
    tensors = [None if x is None else torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in operands]
    expected = FORMS[layer.op](layer, *tensors)
    got, pullback = layer.independent_reference().vjp(*inputs)
    first = got[0] if isinstance(got, tuple) else got
    assert first.shape == expected.shape
    np.testing.assert_allclose(first, expected.detach().numpy(), rtol=1e-11, atol=1e-11)
    if not expected.requires_grad:
        assert not layer.has_backward()
        return
    upstream = np.asarray(np.random.default_rng(0).standard_normal(first.shape))
    gradients = pullback((upstream, None) if isinstance(got, tuple) else upstream)
    mine = [g for g in (*gradients.inputs, *gradients.weights.values()) if g is not None]
    wanted = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    for ours, theirs in zip(mine, torch.autograd.grad(expected, wanted, torch.tensor(upstream)), strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs.numpy(), rtol=1e-11, atol=1e-11)


def in_float64(spec, kind="normal"):
    case = replace(sweep.plainest(spec), dtype="float64", values=kind)
    return spec.subject.astype(np.float64), tuple(values.draw_inputs(spec, case).values())


def test_every_layer_is_compared_or_known_to_be_missing_from_torch():
    layers = {op for op, kind in nh.layers.CATALOGUE.items() if issubclass(kind, nh.layers.BuiltIn)}
    assert layers == set(FORMS) | NOT_IN_TORCH


@pytest.mark.parametrize("op", FORMS)
def test_the_formula_agrees_with_torch(op):
    spec = nh.layers.CATALOGUE[op].spec()
    for variant in (spec, *spec.variants.values()):
        compare(*in_float64(variant))


@pytest.mark.parametrize("op", ["relu", "leaky_relu", "abs", "max", "max_pool2d", "argsort"])
def test_zeros_and_ties_are_settled_as_in_torch(op):
    compare(*in_float64(nh.layers.CATALOGUE[op].spec(), "ties"))


def test_batch_norm_tracks_its_statistics_as_torch_does():
    x = np.random.default_rng(0).normal(3, 2, (5, 2, 3))
    module = torch.nn.BatchNorm1d(2, momentum=0.3, affine=False).double()
    module(torch.tensor(x))
    for form in (lambda layer: layer, lambda layer: layer.independent_reference()):
        layer = form(nh.layers.BatchNorm(None, None, np.zeros(2), np.ones(2), momentum=0.3, training=True))
        layer(x)
        for name, value in layer.state.items():
            np.testing.assert_allclose(value, getattr(module, name), rtol=1e-12)


def test_a_reference_gets_a_modules_weights_and_running_statistics():
    module = torch.nn.BatchNorm2d(3).eval()
    module.running_mean += 2
    for layer, reference in ((module, nh.layers.BatchNorm()), (torch.nn.Conv2d(3, 2, 3), nh.layers.Conv2d())):
        report = nh.validate(layer, [(2, 3, 4, 4)], reference=reference, checks=["reference"])
        assert report.ok, report
