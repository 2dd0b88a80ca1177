"""An excuse is recorded only where a verdict would differ without it. Each has a right layer that needs it."""

import numpy as np
import pytest
import torch
from torch import nn

import notebook_harness as nh
from notebook_harness.judging import excuses


class BiasThenNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False)

    def forward(self, x):
        return self.norm(self.linear(x))


def bias_then_norm(x, linear_weight, linear_bias):
    y = x @ linear_weight.T
    return (y - y.mean(0)) / np.sqrt(y.var(0) + 1e-5)


def noise_where_positive(x):
    y = x.copy()
    y[x > 0] *= 1 + np.random.rand((x > 0).sum()).astype(x.dtype)
    return y


def centred(x):
    assert x.dtype == np.float32
    return x - x.mean(-1, keepdims=True)


def centred_pair(offset, rows):
    x = np.random.default_rng(0).normal(offset, 1, (rows, 64)).astype(np.float32)
    return (x,), x - x.mean(-1, keepdims=True, dtype=float)


X = np.linspace(-2, 2, 12).reshape(3, 4).astype(np.float32)
NEEDED_BY = {
    excuses.JUMP: lambda: nh.Spec(
        lambda x: np.floor(x * x.dtype.type(0.1)),
        [("batch", "n")],
        reference=lambda x: np.floor(x * 0.1),
        dtypes=["float16"],
        checks=["reference"],
    ),
    excuses.CHOICE: lambda: nh.Spec(
        nh.from_torch(lambda x: (x + 1).argmax(-1)), [("batch", "n")], dtypes=["bfloat16"], checks=["reference"]
    ),
    excuses.STEEP: lambda: nh.Spec(nn.GroupNorm(2, 4), [("batch", 4, "n")], seed=1, checks=["reference"]),
    excuses.CANCELLING: lambda: nh.Spec(
        nh.from_torch(lambda x: nn.functional.scaled_dot_product_attention(x, x, x)),
        [("batch", 2, 5, 8)],
        checks=["differential"],
    ),
    excuses.CONSTANTS: lambda: nh.Spec(
        nh.from_torch(lambda x: x.softmax(-1) @ torch.linspace(-1, 1, 64, dtype=x.dtype)),
        [("batch", 64)],
        checks=["reference"],
    ),
    excuses.PARTS: lambda: nh.Spec(BiasThenNorm(), [(64, 4)], reference=bias_then_norm, checks=["reference"]),
    excuses.SELF_MEASURED: lambda: nh.Spec(
        centred, [("batch", 64)], pairs=[centred_pair(0, 2), centred_pair(1000, 3)], checks=["pairs"]
    ),
    excuses.NARROW_SUMS: lambda: nh.Spec(
        nn.Embedding(2, 4), [nh.Input(("batch",), "int64", 0, 2)], dtypes=["bfloat16"], checks=["differential"]
    ),
    excuses.KINK: lambda: nh.Spec(nn.ReLU(), [("batch", 8)], checks=["differential"]),
    excuses.SURROGATE: lambda: nh.Spec(
        nh.from_torch(lambda x: x + (x.round() - x).detach()),
        [("batch", 8)],
        reference=nh.from_torch(lambda x: x.round().detach() + (x - x.detach())),
        checks=["differential"],
    ),
    excuses.NOT_FINITE: lambda: nh.Spec(
        nh.from_torch(lambda x: x.abs().sqrt()),
        [("batch", 8)],
        reference=nh.from_torch(lambda x: x.abs() ** 0.5),
        checks=["differential"],
    ),
    excuses.REFUSED: lambda: nh.Spec(nn.MaxPool1d(3), [("batch", 2, "n")], checks=["reference"]),
    excuses.OWN_EPSILON: lambda: nh.Spec(
        nh.from_torch(lambda x: x * (x.square().mean(-1, keepdim=True) + torch.finfo(x.dtype).eps).rsqrt()),
        [("batch", 8)],
        checks=["reference"],
    ),
    excuses.QUIRK: lambda: nh.Spec(
        nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)), [("batch", 4)], checks=["differential"]
    ),
    excuses.SHIFTED_DRAWS: lambda: nh.Spec(noise_where_positive, [("batch", 8)], checks=["batch"]),
    excuses.STORED_DIGITS: lambda: nh.Spec(
        np.tanh, [X], pairs=[((X,), np.tanh(X.astype(float)).round(4))], checks=["pairs"]
    ),
}


@pytest.mark.parametrize("excuse", excuses.EXCUSES, ids=lambda excuse: excuse.name)
def test_a_right_layer_needs_it(excuse):
    torch.manual_seed(0)
    report = nh.validate(NEEDED_BY[excuse]())
    assert report.ok, report
    assert excuse.name in {used.excuse for result in report.results for used in result.excused}


@pytest.mark.parametrize("seed", range(3))
def test_shifted_draws_raise_no_alarm_and_hide_no_mixing(seed):
    def status(layer):
        return nh.validate(layer, [("batch", 8)], checks=["batch"], seed=seed)["batch"].status

    assert status(noise_where_positive) == "passed"
    assert status(nn.Sequential(nn.RReLU(), nn.Linear(8, 8), nn.RReLU())) == "passed"
    assert status(lambda x: noise_where_positive(x) + x.mean(0) / 100) == "failed"


def test_an_excuse_that_several_checks_use_is_listed_once():
    report = nh.validate(nn.MaxPool1d(3), [("batch", 2, "n")], checks=["reference", "purity"])
    assert report.summary.excused == ["refused: a torch layer refuses a case on purpose (1 case), in reference, purity"]


@pytest.mark.parametrize("share", [1.0, 1.0001])
def test_a_norm_of_one_element_may_round_its_cancelled_terms_and_no_more(share):
    def scale_of(x):
        return torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)

    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * scale_of(x)

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            scale, taken = scale_of(x), share if x.dtype == torch.float32 else 1.0
            return (grad - x * scale * (grad * x * scale).mean(-1, keepdim=True) * taken) * scale

    for seed in range(8):
        report = nh.validate(
            Norm.apply, [("batch", 1)], checks=["differential"], case="batch=3,float32,normal", seed=seed
        )
        assert report.ok == (share == 1), report
    for seed in range(6):
        report = nh.validate(Norm.apply, [("batch", 1)], checks=["differential"], seed=seed)
        assert report.ok == (share == 1), report
