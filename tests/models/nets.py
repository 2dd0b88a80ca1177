"""Small models with a slot, deep inside, for a planted fault."""

import torch
from torch import nn

SLOT = "stages.1.body.act"


class Block(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.body = nn.Sequential()
        self.body.add_module("linear", nn.Linear(6, 6))
        self.body.add_module("act", act)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x, *, gain=1.0):
        return self.relu(self.relu(self.body(x) + 0.3) * gain + x)


class Net(nn.Module):
    def __init__(self, act=None, sibling=None):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(4, 6)
        self.stages = nn.ModuleList([Block(sibling or nn.Tanh()), Block(act or nn.Tanh())])
        self.head = nn.Linear(6, 3)
        self.eval()

    def forward(self, x):
        x = self.stem(x)
        for stage in self.stages:
            x = stage(x, gain=0.5)
        return self.head(x)


def batch(size=3):
    return torch.randn(size, 4, generator=torch.Generator().manual_seed(1))


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, fault):
        ctx.save_for_backward(x)
        ctx.fault = fault
        return x.tanh()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        result = grad * (1 - x.tanh() ** 2)
        if ctx.fault == "last column":
            result[..., -1] *= 1.01
        if ctx.fault == "float32 only" and x.dtype == torch.float32:
            result = result * 1.01
        if ctx.fault == "large inputs":
            result = torch.where(x.abs() > 50, grad, result)
        return result, None


class Act(nn.Module):
    """tanh, with the named fault."""

    def __init__(self, fault=""):
        super().__init__()
        self.fault, self.calls, self.first = fault, 0, None

    def forward(self, x):
        y = _Tanh.apply(x, self.fault)
        if self.fault == "batch mean":
            return y - 1e-2 * y.mean(0)
        if self.fault == "previous sample":
            return y + 1e-2 * torch.cat([y[:1] * 0, y[:-1]])
        if self.fault == "batch size":
            return y / len(y)
        if self.fault == "overwrites":
            x.data.mul_(2)
        if self.fault == "counts calls":
            self.calls += 1
            return y * (1 + 1e-2 * self.calls)
        if self.fault == "caches":
            self.first = float(x.detach().abs().max()) if self.first is None else self.first
            return y * self.first
        if self.fault == "detaches":
            return y + x.detach()
        if self.fault == "NaN":
            return y * (x - 100).sqrt()
        return y


def blamed(report):
    return {result.part for result in report.failures}
