"""What `validate` fails, a whole model's shortcuts must not pass."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import notebook_harness as nh
from tests.checks.test_wrong_passes import module


def model_status(model, inputs, check, **options):
    return nh.validate_model(model, inputs, checks=check, **options)[check].status


def with_slope(x, slope):
    return x.detach() + slope * (x - x.detach())


@pytest.mark.parametrize("as_a_block", [False, True])
@pytest.mark.parametrize(("slope", "expected"), [(1, "passed"), (-3.5, "failed")])
def test_a_wrong_gradient_behind_a_large_layers_zero_weights(as_a_block, slope, expected):
    def forward(self, x):
        return (self.base(x) if as_a_block else x @ self.base.weight) + with_slope(x @ self.down, slope) @ self.up

    down, up = nn.Parameter(torch.randn(256, 4) / 16), nn.Parameter(torch.zeros(4, 256))
    adapter = module(forward, base=nn.Linear(256, 256), down=down, up=up)
    assert model_status(adapter, [torch.randn(4, 256)], "differential") == expected


@pytest.mark.parametrize("stable", [False, True])
def test_a_large_layer_gets_large_values(stable):
    def forward(self, x):
        scores = x @ self.weight
        return scores.softmax(-1) if stable else scores.exp() / scores.exp().sum(-1, keepdim=True)

    head = module(forward, weight=nn.Parameter(torch.randn(256, 256) / 16))
    assert model_status(head, [torch.randn(4, 256)], "reference") == ("passed" if stable else "failed")


@pytest.mark.parametrize("cut", [False, True])
def test_a_block_that_uses_its_parts_weight(cut):
    def forward(self, x):
        return self.encoder(x).tanh() @ (self.encoder.weight.data if cut else self.encoder.weight)

    model = module(forward, encoder=nn.Linear(16, 8))
    assert model_status(model, [torch.randn(4, 16)], "differential", sweep=False) == ("failed" if cut else "passed")


@pytest.mark.parametrize(
    ("temperature", "expected"),
    [(lambda t: t, "passed"), (lambda t: with_slope(t, 0.5), "failed"), (lambda t: t.item(), "passed")],
)
def test_a_scalar_input_is_differentiated_if_it_gets_a_gradient(temperature, expected):
    model = module(lambda self, x, t: x * temperature(t))
    assert model_status(model, [torch.randn(4, 16), torch.tensor(0.7)], "differential") == expected


def test_a_scalar_input_keeps_its_value_in_the_sweep():
    pooling = module(lambda self, x, power: x.clamp(min=1e-6).pow(power).mean(-1).pow(1 / power))
    nh.validate_model(
        pooling, [torch.rand(4, 16), torch.tensor(3.0)], checks=["reference", "differential"]
    ).raise_for_failures()


def test_a_layer_that_returns_a_coarser_type_is_listed():
    plain, cast, x = module(lambda self, x: x.tanh()), module(lambda self, x: x.tanh().bfloat16()), [torch.randn(4, 16)]
    for report in (nh.validate_model(cast, x, checks="reference"), nh.compare(plain, cast, x)):
        assert any("errors finer than bfloat16" in gap for gap in report.unverified), report
    assert not any("finer" in gap for gap in nh.validate_model(plain, x, checks="reference").unverified)


def block(form, residual):
    torch.manual_seed(0)
    return module(lambda self, x: self.act(self.act(self.up(x))) + residual * x, up=nn.Linear(8, 8), act=nn.GELU(form))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("residual", [0, 1])
def test_a_known_difference_in_a_part_hides_no_fault_of_its_block(residual, dtype):
    first, other = nn.Sequential(block("none", 1)), nn.Sequential(block("tanh", residual)).to(dtype)
    result = nh.compare(first, other, [torch.randn(4, 8)], expect={"*.act": "the tanh form"})["compare"]
    assert (result.status, result.part) == (("passed", None) if residual else ("failed", "0")), result


@pytest.mark.parametrize("mixes", [False, True])
def test_a_parts_known_impurity_excuses_no_other_check_of_its_block(mixes):
    def forward(self, x):
        y = self.double_it(x + 1)
        return y - y.mean(0 if mixes else 1, keepdim=True)

    model, known = module(forward, double_it=module(lambda self, x: x.mul_(2))), {"purity": {"double_it": "in place"}}
    report = nh.validate_model(model, [torch.randn(4, 8)], checks=["batch", "purity"], expect=known)
    assert [result.check for result in report.failures] == (["batch"] if mixes else [])


def test_two_forms_that_are_nan_alike_say_so():
    model = nn.Sequential(nn.Tanh(), nn.Linear(3, 3), nn.Tanh())
    model[1].weight.data[0, 0] = torch.nan
    report = nh.compare(model, copy.deepcopy(model).half(), [torch.randn(2, 3)])
    assert any("NaN in the first model, from: 1" in gap for gap in report["compare"].unverified), report


def test_a_router_that_casts_its_own_classifier():
    def forward(self, x):
        return self.classifier.to(torch.float32)(x.float()).softmax(-1).to(x.dtype)

    half, x = copy.deepcopy(model := module(forward, classifier=nn.Linear(8, 4))).bfloat16(), torch.randn(5, 8)
    nh.compare(model, half, [x]).raise_for_failures()
    nh.validate_model(half, [x.bfloat16()], checks=["reference", "batch"]).raise_for_failures()
    assert half.classifier.weight.dtype == torch.bfloat16


def test_a_forward_that_narrows_its_own_weights_is_not_ok():
    model = module(lambda self, x: self.part.bfloat16()(x.bfloat16()).float(), part=nn.Linear(8, 4))
    assert not nh.validate_model(model, [torch.randn(5, 8)], sweep=False).ok


def test_a_known_difference_in_a_part_that_works_in_place():
    def forward(self, x):
        self.act(doubled := 2 * x)
        return doubled + x

    first, other = (module(forward, act=kind(inplace=True)) for kind in (nn.ReLU, nn.LeakyReLU))
    nh.compare(first, other, [torch.randn(4, 8)], expect={"act": "it leaks"}).raise_for_failures()


def test_a_quantiser_whose_buffers_take_their_size_from_the_first_call():
    from torch.ao.nn import qat

    layer = qat.Linear(8, 8, qconfig=torch.ao.quantization.get_default_qat_qconfig("x86"))
    assert model_status(layer, [torch.randn(4, 8)], "purity") == "passed"


def test_a_shape_that_cannot_be_held_is_refused():
    with pytest.raises(nh.UsageError, match="1,000,000,000,000 input elements need about"):
        nh.validate_model(module(lambda self, x: functional.relu(x)), [(10**6, 10**6)])
