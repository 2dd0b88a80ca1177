import dataclasses
import runpy
import threading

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


def test_a_modules_mode_buffers_and_gradients_are_left_alone():
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout().eval())
    module[0].weight.grad = torch.ones(4, 4)
    report = nh.validate(module.forward, [(6, 4)])
    assert report.ok, report
    assert report["batch"].status == "xfailed"
    assert [part.training for part in module] == [True, True, False]
    assert module[1].num_batches_tracked == 0
    assert torch.equal(module[0].weight.grad, torch.ones(4, 4))


def test_views_keep_their_strides_and_offsets():
    seen = set()

    def double(x):
        seen.add((x.stride(), x.storage_offset(), x.requires_grad))
        return 2 * x

    assert nh.validate(nh.from_torch(double), [(4, 6)], checks=["layout"], dtypes=["bfloat16"])
    views = {((6, 1), 1), ((12, 2), 0), ((1, 4), 0), ((0, 1), 0), ((0, 0), 0)}
    assert {(*view, tracked) for view in views for tracked in (False, True)} <= seen


def test_nested_outputs_and_mixed_keyword_inputs():
    @dataclasses.dataclass
    class Output:
        scores: torch.Tensor
        extra: dict
        absent: None = None

    def lookup(rows, table, keep):
        return Output(table[rows] * keep[:, None], {"best": table[rows].argmax(-1), "pair": (table[rows].sin(), 3)})

    inputs = {"keep": nh.Input(("batch",), "bool"), "table": (7, 3), "rows": nh.Input(("batch",), "int64", 0, 7)}
    report = nh.validate(nh.from_torch(lookup), inputs, dims={"batch": [1, 2, 4]})
    assert report.ok, report
    assert {c.subject for c in report["reference"].comparisons} == {"output 0", "output 1", "output 2"}


def test_a_reference_over_tensors_gets_the_weights_and_lends_its_backward():
    def reference(x, weight, bias):
        return torch.nn.functional.linear(x, weight, bias)

    assert nh.validate(torch.nn.Linear(5, 3), [(4, 5)], reference=reference)
    assert not nh.validate(
        torch.nn.Linear(5, 3), [(4, 5)], reference=lambda x, weight, bias: reference(x, weight, None)
    )


def test_a_function_over_tensors_that_is_not_wrapped_gets_advice():
    assert "nh.from_torch" in nh.validate(lambda x: torch.sin(x), [(2, 3)], checks=["reference"])["reference"].message


def test_an_exception_on_a_size_is_a_crash_until_dims_declares_it():
    class Positions(torch.nn.Module):
        def __init__(self, squeezes):
            super().__init__()
            self.squeezes = squeezes

        def forward(self, x):
            x = x.squeeze(0) if self.squeezes else x
            return x + torch.ones(100, dtype=x.dtype)[: x.shape[1]]

    limited, broken = (nh.validate(Positions(s), [("batch", "n")], checks=["reference"]) for s in (False, True))
    assert "declare dims={'n': [1, 3, " in limited["reference"].message
    assert nh.validate(Positions(False), [("batch", "n")], dims={"n": range(1, 101)}, checks=["reference"])
    assert broken["reference"].status == "crashed"
    assert "batch=1" in broken["reference"].message


def test_an_epsilon_that_follows_the_dtype_is_no_fault():
    layer = nh.from_torch(lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + torch.finfo(x.dtype).eps))
    report = nh.validate(layer, [("batch", 16)])
    assert report.ok, report
    assert any("its dtype's epsilon" in item for item in report.unverified)


@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.nn.RReLU(),
        lambda: torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(6, 6)),
        lambda: torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(6, 6)),
        lambda: torch.nn.utils.spectral_norm(torch.nn.Linear(6, 6)),
    ],
)
def test_modules_with_unusual_insides_are_ok(build):
    torch.manual_seed(0)
    module = build()
    module.lock = threading.Lock()
    report = nh.validate(module, [(4, 6)])
    assert report.ok, report


def test_rebuild_keeps_the_mode_and_extra_state():
    class Scaled(torch.nn.Sequential):
        scale = 1.0

        def forward(self, x):
            return self.scale * super().forward(x)

        def get_extra_state(self):
            return {"scale": self.scale}

        def set_extra_state(self, state):
            self.scale = state["scale"]

    module = Scaled(torch.nn.Dropout()).eval()
    module.scale = 3.0
    assert nh.validate(module, [(4, 6)], rebuild=lambda: Scaled(torch.nn.Dropout()), checks=["serialization"])


def test_a_lazy_module_is_refused_with_advice():
    with pytest.raises(nh.UsageError, match="call a lazy module once"):
        nh.validate(torch.nn.LazyLinear(3), [(2, 4)])


def test_the_example_launches_its_kernels_from_autograd(root):
    report = nh.validate(runpy.run_path(root / "examples" / "torch_softplus.py")["spec"], dims={"n": [5, 130]})
    assert report.ok, report
    assert {row[0] for row in report["gpu"].tables[0].rows} == {"softplus", "softplus_backward"}
