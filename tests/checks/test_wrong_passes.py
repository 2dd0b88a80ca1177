"""Wrong layers that an allowance, a dropped case or a neutralised module could let through, and their twins."""

import math

import numpy as np
import pytest
import torch
from scipy import special
from torch import nn
from torch.nn import functional

import notebook_harness as nh
from tests.faults import torch_layers
from tests.faults.torch_layers import custom

ROWS, FEATURES = [("batch", "n")], [("batch", 16)]


def module(forward, **parts):
    torch.manual_seed(0)
    made = type("Made", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(made, name, part)
    return made


def status(layer, inputs, check, **options):
    return nh.validate(layer, inputs, checks=[check], **options)[check].status


def noise(x):
    return np.sin(1e4 * x.astype(np.float64)) ** 2 * 2


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("factor", [noise, lambda x: 0, lambda x: 0.7], ids=["junk", "zero", "scaled"])
def test_a_gradient_that_is_wrong_for_large_inputs_in_one_dtype(dtype, factor):
    def backward(grad, x):
        return (grad * (x > 0) * np.where((x > 6) & (x.dtype != np.float64), factor(x), 1)).astype(x.dtype)

    layer = nh.Function(lambda x: np.where(x > 0, x, 0 * x), backward)
    assert status(layer, [(4, 16)], "differential", dtypes=[dtype]) == "failed"


def test_infinity_in_one_element_excuses_no_other():
    def backward(grad, x):
        found = grad * np.cos(x)
        found[0, 0], found[-1, -1] = np.finfo(x.dtype).max, np.inf
        return found

    assert status(nh.Function(np.sin, backward), [(4, 16)], "differential") == "failed"


@pytest.mark.parametrize(
    ("slope", "wanted"), [(0.1, "passed"), (0.5, "passed"), (1, "passed"), (0, "failed"), (1.5, "failed")]
)
def test_on_a_kink_a_gradient_lies_between_the_slopes(slope, wanted):
    def backward(grad, x):
        return (grad * np.select([x > 0, x < 0], [1, 0.1], slope)).astype(x.dtype)

    result = nh.validate(nh.Function(lambda x: np.maximum(x, x / 10), backward), [(6, 8)], checks="differential")[
        "differential"
    ]
    assert result.status == wanted
    assert ("on a kink" in result.headline) == (wanted == "failed")


@pytest.mark.parametrize("inside", [np.float64, np.float32])
@pytest.mark.parametrize("factor", [1, 0, 1.5])
def test_a_small_column_of_a_gradient_is_held_to_its_own_size(inside, factor):
    scales = np.array([1e3, 1, 1e-4, 1, 1, 1])
    layer = nh.Function(
        lambda x: (x.astype(inside) * scales.astype(inside)).astype(x.dtype),
        lambda grad, x: (grad * scales * np.where(scales < 1, factor, 1)).astype(x.dtype),
    )
    assert status(layer, [(4, 6)], "differential") == ("passed" if factor == 1 else "failed")


def test_a_small_column_of_an_output_is_too_on_examples_and_between_two_models():
    scales = torch.tensor([1, 1, 1e-6, 1])
    right, wrong = (
        module(lambda self, x, s=s: x * s.to(x.dtype)) for s in (scales, scales * torch.tensor([1, 1, 2, 1]))
    )
    x = [torch.linspace(-2, 2, 32).reshape(8, 4)]
    assert status(wrong, x, "reference", reference=lambda x: x * scales.numpy(), case="float32,example") == "failed"
    assert not nh.compare(right, wrong, x)


@pytest.mark.parametrize("one_pass", [False, True])
def test_cancellation_in_a_backward_alone(one_pass):
    def backward(grad, x):
        mean = x.mean(-1, keepdim=True)
        variance = (x * x).mean(-1, keepdim=True) - mean * mean if one_pass else x.var(-1, correction=0, keepdim=True)
        scale = (variance.abs() + 1e-5).rsqrt()
        y = (x - mean) * scale
        return scale * (grad - grad.mean(-1, keepdim=True) - y * (grad * y).mean(-1, keepdim=True))

    layer = custom(lambda x: functional.layer_norm(x, x.shape[-1:]), backward)
    assert status(layer, [(4, 16)], "differential") == ("failed" if one_pass else "passed")


@pytest.mark.parametrize(
    "leak",
    [lambda x: (x.amax() > 5).to(x.dtype), lambda x: 1e-5 * x.mean(0), lambda x: 1 / len(x)],
    ids=["through a threshold", "slight", "by the batch size"],
)
def test_a_random_layer_that_mixes_samples(leak):
    assert status(nh.from_torch(lambda x: functional.dropout(x, 0.3) + leak(x)), FEATURES, "batch") == "failed"


def test_a_dropout_of_the_users_is_not_switched_off():
    class Scaled(nn.Dropout):
        def forward(self, x):
            return super().forward(x) * x.abs().mean() if self.training and self.p else x

    assert status(Scaled(0.3), FEATURES, "batch") == "failed"


@pytest.mark.parametrize(("persistent", "training"), [(False, True), (True, False)])
def test_a_cache_in_a_buffer(persistent, training):
    def forward(self, x):
        self.peak.copy_(torch.where(self.peak == 0, x.detach().abs().max(), self.peak))
        return x / self.peak

    layer = module(forward).train(training)
    layer.register_buffer("peak", torch.zeros(()), persistent)
    assert status(layer, [(4, 6)], "purity") == "failed"


@pytest.mark.parametrize(
    ("stock", "check", "fault"),
    [
        (lambda: nn.BatchNorm1d(16), "batch", lambda self, x: x.roll(1, 0)),
        (lambda: nn.BatchNorm1d(16, track_running_stats=False), "batch", lambda self, x: x / len(x)),
        (lambda: nn.utils.spectral_norm(nn.Linear(16, 16)), "differential", lambda self, x: x * x.detach()),
    ],
)
@pytest.mark.parametrize("entry", [nh.validate, nh.validate_model])
def test_a_stock_quirk_excuses_itself_and_not_its_neighbour(stock, check, fault, entry):
    torch.manual_seed(0)
    inputs = [torch.randn(6, 16)] if entry is nh.validate_model else [nh.Input(("batch", 16))]
    options = {"checks": [check], **({"dims": {"batch": [3, 6]}} if entry is nh.validate else {"sweep": False})}
    right = entry(nn.Sequential(stock(), nn.Tanh()), inputs, **options)
    assert right.ok and "stock quirk" in right.summary.verdict
    assert entry(nn.Sequential(stock(), module(fault)), inputs, **options)[check].status == "failed"


def test_an_epsilon_excuses_no_more_than_an_epsilon_can_do():
    def padded_with_zeros(self, x):
        n = x.shape[-1]
        return functional.pad(x, (0, -n % 64 if x.dtype == torch.float32 and n > 64 else 0)).softmax(-1)[:, :n]

    assert status(module(padded_with_zeros), ROWS, "reference") == "failed"


def test_a_layers_own_nan_puts_no_size_outside_its_domain():
    assert status(lambda x: np.tanh(x) * (np.nan if x.shape[1] > 64 else 1), ROWS, "reference") == "incomplete"


def refusing(error):
    def forward(self, x):
        if x.shape[-1] > 257:
            error(x)
        return x.tanh()

    return module(forward)


def raises(kind):
    def error(x):
        raise kind("too long")

    return error


def unpacks(x):
    (_,) = x.shape


@pytest.mark.parametrize("error", [raises(AssertionError), raises(ValueError), lambda x: torch._check(False)])
def test_a_deliberate_refusal_is_an_excuse_unless_dims_lists_the_size(error):
    report = nh.validate(refusing(error), ROWS, checks="reference")
    assert report.ok and "excuses used: refused" in report.summary.verdict
    assert status(refusing(error), ROWS, "reference", dims={"n": [8, 300]}) == "crashed"


@pytest.mark.parametrize("error", [raises(RuntimeError), unpacks, lambda x: x.view(7, 7, 7)])
def test_any_other_exception_on_a_size_is_a_crash_that_gives_the_dims_to_declare(error):
    result = nh.validate(refusing(error), ROWS, checks="reference")["reference"]
    assert result.status == "crashed" and "dims={'n': [1, 3, 8, 19, 31, 32, 33, 255, 256, 257]}" in result.message


def test_refusing_most_cases_is_no_pass():
    def forward(self, x):
        assert x.shape[-1] % 32 == 0
        return x.tanh()

    result = nh.validate(module(forward), ROWS, checks="reference")["reference"]
    assert result.status == "incomplete" and "where=" in result.message


def test_a_slip_in_our_own_code_is_neither_swallowed_nor_blamed_on_the_layer(monkeypatch):
    monkeypatch.setattr("notebook_harness.core.runner.snapshot", {}.__getitem__)
    result = nh.validate(np.tanh, FEATURES, reference=special.expit, checks="reference")["reference"]
    assert result.status == "incomplete" and "notebook-harness itself raised" in result.message


def test_two_models_whose_outputs_were_not_compared_are_not_ok():
    x = [torch.ones(2, 3)]

    def model(change):
        return module(lambda self, x: change(self.act(x)), act=nn.Tanh())

    assert not nh.compare(model(lambda y: y * np.nan), model(lambda y: y * np.nan), x)
    assert not nh.compare(model(lambda y: y), model(lambda y: None), x)
    assert not nh.compare(model(lambda y: {"h": y, "logits": y}), model(lambda y: {"h": y, "scores": 2 * y}), x)


def test_a_large_block_is_tried_on_large_values_too():
    def forward(self, x):
        powers = self.linear(x).exp()
        return powers / powers.sum(-1, keepdim=True)

    report = nh.validate_model(
        module(forward, linear=nn.Linear(256, 256)), [torch.randn(4, 256)], checks=["reference", "purity"]
    )
    assert report["reference"].status == "failed"
    assert any("too large for the full sweep" in gap for gap in report.unverified)


def test_junk_on_a_threshold_is_not_its_conditioning():
    x = np.linspace(2.1, 2.9, 64, dtype=np.float32).reshape(4, 16)
    x[0, 0] = 3
    options = {"reference": np.floor, "checks": "reference", "case": "float32,example"}
    assert nh.validate(lambda x: np.floor(x) + np.float32(5) * (x == 3), [x], **options)["reference"].status == "failed"


def test_a_narrow_sum_in_a_linear_backward_is_no_saturation():
    spec = torch_layers.handwritten_bias_gradient_is_summed_in_float16(faulty=True)
    assert nh.validate(spec, checks="differential", seed=2)["differential"].status == "failed"


@pytest.mark.parametrize("skips_ties", [False, True])
def test_a_tie_excuses_only_an_index_that_ties(skips_ties):
    def top_two(x):
        order = 15 - np.argsort(-x[:, ::-1], -1, kind="stable")
        below = (x == x.max(-1, keepdims=True)).sum(-1).clip(1, 15) if skips_ties else np.ones(len(x), int)
        return np.stack([order[:, 0], order[np.arange(len(x)), below]], -1)

    found = status(top_two, FEATURES, "reference", reference=lambda x: np.argsort(-x, -1, kind="stable")[:, :2])
    assert found == ("failed" if skips_ties else "passed")


@pytest.mark.parametrize("reference", [None, lambda x: 2 * x])
def test_an_accident_at_a_round_size_is_no_refusal(reference):
    def layer(x):
        return x[:, :64] + x if x.shape[1] == 128 else 2 * x

    assert status(layer, ROWS, "reference", reference=reference) == "crashed"


@pytest.mark.parametrize("least", [0, 1e-30])
def test_an_accident_on_zeros_is_no_refusal(least):
    def layer(x):
        scale = 2.0 ** math.ceil(math.log2(np.abs(x).max(initial=least)))
        return x / scale * scale

    assert status(layer, FEATURES, "reference", reference=lambda x: x) == ("passed" if least else "crashed")


def unseen(part, x):
    """As an extension's call is, which torch's function modes don't hear of."""
    y = part(x)
    with torch._C.DisableTorchFunction():
        return y - y.mean(0)


def without_a_graph(part, x):
    with torch.no_grad():
        return part(x)


@pytest.mark.parametrize(("call", "check"), [(unseen, "batch"), (without_a_graph, "differential")])
def test_a_block_that_does_more_than_hand_tensors_on_is_judged(call, check):
    block = module(lambda self, x: self.b(call(self.a, x)), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    result = nh.validate_model(nn.Sequential(block, nn.Tanh()), [torch.randn(3, 4)], checks=[check], sweep=False)[check]
    assert (result.status, result.part) == ("failed", "0"), result


@pytest.mark.parametrize("least", [0, 1])
@pytest.mark.parametrize(
    "argument",
    [nh.Input(("batch", 40), "bool"), nh.Input(("batch", 40), "int64", 0, 2), nh.Input(("batch", 40), "int8")],
)
def test_a_row_of_zeros_in_a_mask_or_in_bytes(argument, least):
    def shares(m, least=1):
        return m / np.maximum(np.abs(m * 1.0).sum(1, keepdims=True), least)

    found = status(lambda m: shares(m, least), [argument], "reference", reference=shares, dims={"batch": [4]})
    assert found == ("passed" if least else "failed")


@pytest.mark.parametrize("square", [lambda x: (x * x.clone()).sum(-1), lambda x: torch.einsum("bi,bi->b", x, x)])
@pytest.mark.parametrize("widens", [False, True])
def test_a_square_that_overflows_is_no_mere_limit_however_it_is_spelt(square, widens):
    layer = nh.from_torch(lambda x: square(x.double() if widens else x).sqrt().to(x.dtype))
    found = status(layer, FEATURES, "reference", dtypes="float16", dims={"batch": [4]})
    assert found == ("passed" if widens else "failed")


@pytest.mark.parametrize("least", [0, 1e-6])
def test_a_sum_with_no_constant_terms_may_not_drop_small_ones(least):
    def layer(x):
        return np.where(np.abs(x) < (least if x.dtype == np.float32 else 0), 0, x).sum(1)

    assert status(layer, FEATURES, "reference") == ("failed" if least else "passed")


def test_a_fault_that_is_gone_at_a_second_look_gets_no_second_opinion():
    seen = set()

    def layer(x):
        is_new = x.dtype == torch.float32 and x.numel() and x.abs().max() > 5000 and float(x.sum()) not in seen
        seen.add(float(x.sum()) if is_new else None)
        return x * (2 if is_new else 1)

    assert status(nh.from_torch(layer), FEATURES, "reference", reference=lambda x: x) == "failed"


@pytest.mark.parametrize("guarded", [False, True])
def test_a_masked_logit_excuses_no_nan_in_another_elements_gradient(guarded):
    def logits(x):
        power = torch.where(x > -1, (x + 1).clamp(min=0) ** 2.5 if guarded else (x + 1) ** 2.5, 0.0)
        return power.masked_fill(torch.arange(16) == 0, -torch.inf)

    assert status(nh.from_torch(logits), FEATURES, "differential") == ("passed" if guarded else "failed")


@pytest.mark.parametrize("guarded", [False, True])
def test_nor_does_an_additive_mask_that_every_input_reaches(guarded):
    def forward(self, x):
        root = torch.where(x > 0, (x.clamp(min=1e-6) if guarded else x).sqrt(), x)
        return self.head(root) + torch.zeros(8).to(x).masked_fill(torch.arange(8) == 0, -torch.inf)

    assert status(module(forward, head=nn.Linear(16, 8)), FEATURES, "differential") == (
        "passed" if guarded else "failed"
    )


def test_the_logarithm_of_zero_may_have_an_infinite_gradient_beside_other_outputs():
    result = nh.validate(nh.from_torch(lambda x: ((x * x).log(), x * x)), FEATURES, checks="differential")[
        "differential"
    ]
    assert result.status == "passed" and "not finite" in [used.excuse for used in result.excused], result


@pytest.mark.parametrize(("sign", "expected"), [(1, "passed"), (-1, "failed")])
def test_a_small_branchs_weight_gradient_in_bfloat16(sign, expected):
    def forward(self, x):
        slope = sign if x.dtype == torch.bfloat16 else 1
        return x + 1e-4 * x @ (self.weight.detach() + slope * (self.weight - self.weight.detach()))

    torch.manual_seed(0)
    layer = module(forward, weight=nn.Parameter(torch.randn(16, 16) / 4))
    assert status(layer, FEATURES, "differential", dtypes="bfloat16") == expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("on_the_kink", "expected"), [(0.5, "passed"), (1000, "failed")])
def test_a_kink_that_half_precision_hits_by_chance(dtype, on_the_kink, expected):
    def backward(grad, x):
        return (grad * np.where(x == 1, on_the_kink, x > 1)).astype(x.dtype)

    assert status(nh.Function(lambda x: np.maximum(x, 1), backward), ROWS, "differential", dtypes=dtype) == expected


@pytest.mark.parametrize(("factor", "expected"), [(1, "passed"), (0, "failed"), (-1, "failed")])
def test_a_steady_error_in_bfloat16_is_not_taken_for_cancelling_terms(factor, expected):
    def forward(x):
        return special.softmax(x.astype(np.float64), -1).astype(x.dtype)

    def backward(grad, x):
        y, grad = forward(x.astype(np.float64)), grad.astype(np.float64)
        slip = np.where((x > 6) & (x.itemsize == 2), factor, 1)
        return (slip * y * (grad - (grad * y).sum(-1, keepdims=True))).astype(x.dtype)

    assert status(nh.Function(forward, backward), FEATURES, "differential", dtypes="bfloat16") == expected


@pytest.mark.parametrize("answer", [lambda x: x * np.nan, lambda x: x.reshape(len(x), 19)])
def test_a_reference_with_no_answer_for_most_sizes_gives_no_pass(answer):
    def reference(x):
        return np.tanh(x if x.shape[-1] <= 19 else answer(x))

    assert status(lambda x: np.tanh(x) * (x.shape[-1] <= 32), ROWS, "reference", reference=reference) == "incomplete"
    assert status(np.tanh, ROWS, "reference", reference=reference, dims={"n": range(1, 20)}) == "passed"


@pytest.mark.parametrize(("dim", "expected"), [(1, "passed"), (2, "crashed")])
def test_a_wrong_dim_is_no_refusal_of_a_size(dim, expected):
    layer = module(lambda self, x: x.tanh() if x.shape[-1] <= 32 else functional.softmax(x, dim))
    assert status(layer, ROWS, "reference") == expected


@pytest.mark.parametrize(("test", "expected"), [(torch.ge, "passed"), (torch.gt, "failed")])
def test_a_stored_pair_on_a_threshold(test, expected):
    pair = np.float32([[0.3, 0.75, 0.9, -1]]), np.float32([[0, 0.75, 0.9, 0]])
    assert status(nh.from_torch(lambda x: x * test(x, 0.75)), ROWS, "pairs", pairs=[pair]) == expected


def test_a_quantiser_with_its_own_forward_is_no_stock_quirk():
    class Backwards(torch.ao.quantization.FakeQuantize):
        def forward(self, x):
            y = super().forward(x)
            return y.detach() - 3 * (x - x.detach()) if self.fake_quant_enabled[0] else y

    assert status(Backwards(), [(4, 8)], "differential") == "failed"
    assert status(torch.ao.quantization.FakeQuantize(), [(4, 8)], "differential") == "passed"


@pytest.mark.parametrize("seed", range(2))
def test_a_rebuilt_layer_does_not_draw_what_the_users_seed_drew(seed):
    def build():
        return type("Projection", (nn.Module,), {"matrix": torch.randn(16, 3), "forward": project})()

    def project(self, x):
        return x @ self.matrix.to(x.dtype)

    torch.manual_seed(seed)
    assert status(build(), FEATURES, "serialization", rebuild=build, seed=seed) == "failed"
