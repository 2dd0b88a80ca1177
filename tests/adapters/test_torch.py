import pytest
import torch

import notebook_harness as nh


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: torch.nn.LayerNorm(64), ("batch", 64)),
        (lambda: torch.nn.Sequential(torch.nn.Linear(8, 5), torch.nn.ReLU(inplace=True)), ("batch", 8)),
        (lambda: torch.nn.LSTM(4, 3), (5, "batch", 4)),
    ],
)
def test_a_module_needs_nothing_else(build, shape):
    torch.manual_seed(0)
    report = nh.validate(build(), [shape])
    assert report.ok, report
    assert all(report[check].status == "passed" for check in ("reference", "batch", "serialization", "differential"))
    assert "formula: no independent reference" in report.unverified


def test_the_users_module_and_the_global_generator_are_left_alone():
    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())
    weight, generator = module[0].weight.detach().clone(), torch.get_rng_state()
    assert nh.validate(module, [("batch", 4)])
    assert torch.equal(module[0].weight, weight)
    assert module[0].weight.grad is None
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_reference_layer_gets_the_modules_weights_by_name():
    module, inputs = torch.nn.LayerNorm(16), [("batch", 16)]
    assert nh.validate(module, inputs, reference=nh.layers.LayerNorm())
    assert nh.validate(module, inputs, reference=nh.layers.LayerNorm(eps=1e-6))["reference"].status == "failed"


def test_rebuild_finds_state_that_is_missing_from_the_state_dict():
    class Scaled(torch.nn.Module):
        def __init__(self, persistent):
            super().__init__()
            self.register_buffer("scale", torch.ones(4), persistent)

        def forward(self, x):
            return x * self.scale

    for persistent, status in ((True, "passed"), (False, "failed")):
        module = Scaled(persistent)
        module.scale *= 3
        report = nh.validate(module, [("batch", 4)], rebuild=lambda persistent=persistent: Scaled(persistent))
        assert report["serialization"].status == status


def test_a_graph_can_mix_torch_and_cuda():
    assert nh.validate(nh.Graph.chain(linear=torch.nn.Linear(6, 4), gelu=nh.layers.GELU()), [(3, 6)])
