"""One seed of two architectures. benchmarks/tiny_models.py runs seven, on five seeds."""

import copy

import pytest
import torch

import notebook_harness as nh

pytest.importorskip("transformers")
from tests.models import architectures

each_model = pytest.mark.parametrize("name", ["Mixtral", "ViT"])


@each_model
def test_no_layer_raises_an_alarm(name):
    report = architectures.layers(name, 0, sweep=False)
    assert report.ok, report
    assert [report[check].status for check in ("reference", "batch", "differential")] == ["passed"] * 3


@each_model
@pytest.mark.parametrize("question", ["fused", "bfloat16"])
def test_another_form_raises_no_alarm(name, question):
    report = architectures.QUESTIONS[question](name, 0)
    assert report["compare"].status == "passed", report


def test_a_token_that_goes_to_another_expert_is_said_in_those_words():
    model = architectures.build("Mixtral", 0)
    gate = model.model.layers[0].mlp.gate.weight.data
    gate[1:] = gate[0] * (1 + 1e-3 * torch.arange(1, 4)[:, None])  # scores that bfloat16 can't tell apart
    report = nh.compare(model, copy.deepcopy(model).bfloat16(), architectures.inputs("Mixtral", 0))
    assert report.ok, report
    assert "go to another expert in bfloat16" in str(report)


def test_a_router_with_two_experts_swapped_is_not_excused_as_rounding():
    model = architectures.build("Mixtral", 0)
    other = copy.deepcopy(model).bfloat16()
    gate = other.model.layers[1].mlp.gate.weight.data
    gate[[0, 1]] = gate[[1, 0]]
    result = nh.compare(model, other, architectures.inputs("Mixtral", 0))["compare"]
    assert (result.status, result.part) == ("failed", "model.layers.1.mlp.gate")


def test_fused_attention_with_another_scale_is_named():
    fused = architectures.build("Mixtral", 0, "sdpa")
    fused.model.layers[1].self_attn.scaling *= 2
    result = nh.compare(architectures.build("Mixtral", 0), fused, architectures.inputs("Mixtral", 0))["compare"]
    assert (result.status, result.part) == ("failed", "model.layers.1.self_attn")


def test_a_known_difference_excuses_its_layers_and_no_other():
    model, inputs = architectures.build("Mixtral", 0), architectures.inputs("Mixtral", 0)
    other, known = copy.deepcopy(model), {"*.input_layernorm": "another epsilon"}
    for layer in other.model.layers:
        layer.input_layernorm.variance_epsilon *= 10
    assert nh.compare(model, other, inputs)["compare"].part == "model.layers.0.input_layernorm"

    report = nh.compare(model, other, inputs, expect=known)
    assert report.ok and "another epsilon" in str(report)

    other.model.layers[1].self_attn.o_proj.weight.data *= 1.01
    result = nh.compare(model, other, inputs, expect=known)["compare"]
    assert (result.status, result.part) == ("failed", "model.layers.1.self_attn.o_proj")
