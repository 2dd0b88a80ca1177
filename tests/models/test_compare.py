import copy

import pytest
import torch
from torch import nn

import notebook_harness as nh
from tests.models.nets import SLOT, Net, batch, blamed


def rows(report):
    table = report["compare"].tables[0]
    return {row[1]: dict(zip(table.columns, row, strict=True)) for row in table.rows}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_a_copy_in_any_precision_is_within_tolerance(dtype):
    report = nh.compare(Net(), Net().to(dtype), [batch(8)])
    assert report.ok, report
    error = float(rows(report)["the whole model"]["accumulated error"])
    assert error == 0 if dtype == torch.float32 else 0 < error < 8 * max(torch.finfo(dtype).eps, 2**-23)
    assert [series.label for series in report["compare"].plots[0].series] == ["own error", "accumulated error"]


def test_a_changed_formula_is_named_and_later_layers_only_inherit_its_error():
    report = nh.compare(Net(nn.GELU()), Net(nn.GELU("tanh")), [batch(8)])
    assert blamed(report) == {SLOT}
    assert f"first layer beyond its tolerance is {SLOT} " in report["compare"].headline
    assert "also beyond" not in report["compare"].message
    assert float(rows(report)["head"]["own error"]) == 0 < float(rows(report)["head"]["accumulated error"])
    assert float(rows(report)["stages.0"]["accumulated error"]) == 0


@pytest.mark.parametrize(("dtype", "change"), [(torch.float32, 1e-3), (torch.float16, 0.1)])
def test_one_changed_weight_is_named(dtype, change):
    other = Net().to(dtype)
    other.stages[1].body.linear.weight.data[2, 3] += change
    report = nh.compare(Net(), other, [batch(8)])
    assert blamed(report) == {"stages.1.body.linear"}
    assert "differ in: weight" in report["compare"].message


def test_a_layer_that_overflows_in_half_precision_is_named():
    class Norm(nn.Module):
        def forward(self, x):
            return 1e3 * x / (1e3 * x).square().sum(-1, keepdim=True).sqrt()

    assert blamed(nh.compare(Net(Norm()), Net(Norm()).half(), [batch()])) == {SLOT}


def test_a_swapped_layer_of_another_structure_is_judged_whole():
    report = nh.compare(Net(nn.Tanh()), Net(nn.Sequential(nn.Identity(), nn.Tanh())), [batch()])
    assert report.ok and rows(report)[SLOT]["class"] == "Tanh → Sequential"
    assert f"{SLOT}.0" in report.unverified[0]


def test_a_changed_weight_that_the_inputs_never_reach_is_listed():
    model = nn.Sequential(nn.Embedding(5, 3))
    other = copy.deepcopy(model)
    other[0].weight.data[4] += 1
    assert "0 (weight)" in nh.compare(model, other, [torch.tensor([[0, 1]])]).unverified[0]


def test_a_form_that_raises_is_a_result_and_names_the_layer():
    result = nh.compare(Net(), Net(nn.Linear(5, 6)), [batch()])["compare"]
    assert (result.status, result.part) == ("crashed", SLOT)


def test_a_compiled_form_is_sent_to_the_compile_check():
    with pytest.raises(nh.UsageError, match="compile"):
        nh.compare(Net(), torch.compile(Net(), backend="eager"), [batch()])
