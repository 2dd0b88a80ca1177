"""Layers as people call them: nests, settings, caches, autocast, checkpoints and narrow types."""

import collections
import threading

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import notebook_harness as nh

Rope = collections.namedtuple("Rope", "cos sin")


def rotated(x, rope, options, scale=None):
    return (x * rope.cos + x[:, ::-1] * rope.sin) * options["gain"] if options["on"] == "yes" and scale is None else x


@pytest.mark.parametrize("sign", [1, -1])
def test_a_numpy_backward_gives_its_gradients_in_the_same_nests(sign):
    def backward(grad, x, rope, options, scale):
        grad = grad * options["gain"]
        return grad * rope.cos + (grad * rope.sin)[:, ::-1], (grad * x, sign * grad * x[:, ::-1]), None, None

    inputs = [("batch", 4), Rope(("batch", 4), ("batch", 4)), {"gain": 2.0, "on": "yes"}, None]
    report = nh.validate(nh.Function(rotated, backward), inputs)
    assert report.ok == (sign == 1)
    assert report.ok or "the gradient of input 1[1]" in report["differential"].headline


def test_a_list_of_numbers_is_passed_as_it_is_and_a_tuple_is_a_shape():
    seen = set()
    nh.validate(lambda x, axes, y: seen.add((tuple(axes), y.shape)) or x, [(2, 3), [1, 0], (1, 5)], checks="purity")
    assert seen == {((1, 0), (1, 5))}


def test_overwrites_and_pairs_follow_the_nests():
    def add(x, others):
        others[0] += x
        return others[0]

    pair = ((np.ones((1, 2)), [np.full((1, 2), 2.0)]), np.full((1, 2), 3.0))
    assert not nh.validate(add, [("batch", 2), [("batch", 2)]]).ok
    report = nh.validate(add, [("batch", 2), [("batch", 2)]], overwrites=["others"], pairs=[pair])
    assert report.ok and report["pairs"].status == "passed"


class Cache:
    def __init__(self, keys):
        self.keys = [keys]


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.key = nn.Linear(4, 4)

    def forward(self, x, cache, heads):
        cache.keys.append(self.key(x))
        return (x @ cache.keys[0].mT).softmax(-1) @ cache.keys[0] + torch.cat(cache.keys, 1).mean(1, True) * heads


def test_each_call_gets_its_own_copy_of_a_cache():
    layer = Cached()
    cache = Cache(layer.key(torch.randn(2, 5, 4)))
    report = nh.validate(layer, {"x": torch.randn(2, 1, 4), "cache": cache, "heads": 3}, dtypes=["float32", "bfloat16"])
    assert report.ok and report["reference"].status == "passed", report
    assert len(cache.keys) == 1 and cache.keys[0].dtype == torch.float32
    assert any("within other objects" in gap for gap in report.unverified)


class Mixed(nn.Linear):
    slip = 1.0

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x).float() * self.slip


def linear(x, weight, bias):
    return x @ weight.T + bias


def test_autocast_inside_sets_the_precision_and_hides_no_gross_fault():
    report = nh.validate(layer := Mixed(8, 8), [("batch", 8)], reference=linear)
    assert report.ok and "precision bfloat16" in report.summary.verdict, report
    assert nh.validate_model(nn.Sequential(layer, nn.Tanh()), [torch.randn(3, 8)]).ok
    layer.slip = 1.2
    assert nh.validate(layer, [("batch", 8)], reference=linear)["reference"].status == "failed"


@pytest.mark.parametrize("slip", [1.0, 1.001])
def test_autocast_hides_no_small_fault_after_it(slip):
    (layer := Mixed(8, 8)).slip = slip
    result = nh.validate(layer, [("batch", 8)], reference=linear, checks="reference")["reference"]
    assert result.status == ("passed" if slip == 1 else "failed"), result
    assert slip == 1 or result.message.startswith("with autocast turned off, ")
    assert nh.validate(layer, [("batch", 8)], reference=linear, checks="reference", precision="bfloat16").ok


@pytest.mark.parametrize("stable", [True, False])
def test_autocast_loosens_no_output_beside_it(stable):
    class WithVariance(Mixed):
        def forward(self, x):
            variance = x.var(-1, correction=0) if stable else (x * x).mean(-1) - x.mean(-1) ** 2
            return super().forward(x), variance

    layer = WithVariance(8, 8)
    assert nh.validate(layer, [("batch", 8)], checks="reference").ok == stable
    assert nh.validate_model(nn.Sequential(layer), [torch.randn(3, 8)], checks="reference").ok == stable
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(torch.ones(1, 8))[0].dtype == torch.float32 and torch.is_autocast_enabled("cpu")


def test_a_backward_that_turns_autocast_on_again_is_no_false_alarm():
    class Gram(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x @ x.mT

        @staticmethod
        def backward(ctx, grad):
            with torch.autocast("cpu", torch.bfloat16):
                return (grad + grad.mT) @ ctx.saved_tensors[0]

    layer = nh.from_torch(torch.autocast("cpu", torch.bfloat16)(lambda x: Gram.apply(x).float()))
    result = nh.validate(layer, [("batch", 3, 4)], checks="differential")["differential"]
    assert result.status == "passed" and any("autocast turned off" in note for note in result.notes), result


def test_a_cast_by_hand_under_autocast_leaves_fine_errors_unverified():
    class ByHand(Mixed):
        def forward(self, x):
            return super().forward(x.bfloat16().to(x.dtype))

    report = nh.validate(ByHand(8, 8), [("batch", 8)], reference=linear, checks="reference")
    assert report.ok and any("finer than bfloat16" in gap for gap in report.unverified), report


def test_a_reference_may_round_as_autocast_does():
    def rounding(x, weight, bias):
        return linear(*(torch.tensor(a).bfloat16().double().numpy() for a in (x, weight, bias)))

    report = nh.validate(Mixed(8, 8), [("batch", 8)], reference=rounding, checks="reference")
    assert report.ok and any("finer than bfloat16" in gap for gap in report.unverified), report


@pytest.mark.parametrize("slip", [1.0, 1.001])
def test_a_reference_in_float32_still_judges_a_layer_without_autocast(slip):
    (layer := Mixed(8, 8)).slip = slip

    def in_float32(x, weight, bias):
        return linear(x, weight, bias).astype("float32")

    assert nh.validate(layer, [("batch", 8)], reference=in_float32, checks="reference").ok == (slip == 1)


@pytest.mark.parametrize("validate", [nh.validate, nh.validate_model])
def test_strict_is_true_or_false(validate):
    with pytest.raises(nh.UsageError, match="strict must be True or False; got 'false'"):
        validate(nn.ReLU(), [torch.ones(2, 3)], strict="false")


def test_autocast_round_the_validation():
    with torch.autocast("cpu", torch.bfloat16):
        report = nh.validate(nn.Sequential(nn.Linear(8, 8), nn.GELU()), [("batch", 8)])
    assert report.ok and report["differential"].status == "passed", report


@pytest.mark.parametrize("detached", [False, True])
def test_weights_inside_a_reentrant_checkpoint_are_judged(detached):
    class Block(nn.Linear):
        def forward(self, x):
            def inner(x):
                return nn.functional.linear(x, self.weight.detach() if detached else self.weight, self.bias).tanh()

            return torch.utils.checkpoint.checkpoint(inner, x, use_reentrant=True)

    report = nh.validate(block := Block(4, 4), [("batch", 4)])
    assert report.ok != detached and block.weight.grad is None, report
    assert report.ok or "weight 'weight' is missing" in report["differential"].message


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", torch.float8_e5m2])
@pytest.mark.parametrize("slip", [1, 1.01])
def test_float8_inputs(dtype, slip):
    layer = nh.from_torch(lambda q, scale: q.to(scale.dtype) * scale * slip)
    report = nh.validate(layer, [nh.Input(("batch", 8), dtype), ("batch", 1)], reference=lambda q, scale: q * scale)
    assert report.ok == (slip == 1), report


def test_float8_is_no_type_to_compute_in():
    with pytest.raises(nh.UsageError, match=r"nh\.Input"):
        nh.Spec(np.tanh, [(2, 3)], dtypes=["float8_e4m3fn"])


def test_a_numpy_backward_gets_a_complex_upstream_gradient():
    layer = nh.Function(lambda x: np.exp(1j * x), lambda grad, x: (grad.conj() * 1j * np.exp(1j * x)).real)
    assert nh.validate(layer, [("batch", 4)])["differential"].status == "passed"


def test_a_surrogate_with_no_reference_fails_with_a_hint():
    result = nh.validate(nh.from_torch(lambda x: x + (x.round() - x).detach()), [("batch", 8)])["differential"]
    assert result.status == "failed" and "give a reference=" in result.message
    plain = nh.validate(nh.Function(np.sin, lambda grad, x: grad), [("batch", 8)])["differential"]
    assert plain.status == "failed" and "surrogate" not in plain.message


def test_a_reference_that_shares_a_wrong_backward_excuses_nothing():
    layer = nh.Function(np.sin, lambda grad, x: grad * np.cos(x) * 1.1)
    assert nh.validate(layer, [("batch", 8)], reference=layer)["differential"].status == "failed"


def test_sensitivity_is_stated_for_each_dtype():
    message = nh.validate(nn.Tanh(), [("batch", 8)], dtypes=["float32", "float16"])["differential"].message
    assert "in float32" in message and "in float16" in message


def test_a_cache_that_holds_a_lock_is_still_copied():
    cache = Cache(torch.randn(2, 5, 4))
    cache.lock = threading.Lock()
    report = nh.validate(Cached(), {"x": torch.randn(2, 1, 4), "cache": cache, "heads": 3}, checks="reference")
    assert report.ok and len(cache.keys) == 1 and cache.keys[0].dtype == torch.float32, report


def straight_through(x):
    return x + (x.round() - x).detach()


@pytest.mark.parametrize(
    ("layer", "reference"),
    [(torch.round, straight_through), (lambda x: x * 1, lambda x: 2 * x.detach() - x)],
    ids=["straight through", "reversed"],
)
def test_a_layer_that_leaves_out_its_references_surrogate(layer, reference):
    options = {"reference": nh.from_torch(reference), "checks": "differential"}
    result = nh.validate(nh.from_torch(layer), [("batch", 8)], **options)["differential"]
    assert result.status == "failed" and "which is a surrogate" in result.message, result
    assert nh.validate(nh.from_torch(reference), [("batch", 8)], **options).ok


@pytest.mark.parametrize("rounded", [torch.round, torch.trunc])
def test_int8_that_is_computed_in_bfloat16(rounded):
    def quantiser(rounded):
        return nh.from_torch(
            lambda x: rounded(x / (x.abs().amax(-1, True).clamp(min=1e-6) / 127)).clamp(-127, 127).char()
        )

    inputs, reference = [nh.Input(("batch", 16), "bfloat16", grad=False)], quantiser(torch.round)
    report = nh.validate(quantiser(rounded), inputs, reference=reference, checks="reference")
    assert report.ok == (rounded is torch.round), report


def test_a_shape_that_cannot_be_held_is_refused_before_any_call():
    with pytest.raises(nh.UsageError, match="too large"):
        nh.validate(nn.Tanh(), [("batch", 10**12)])
