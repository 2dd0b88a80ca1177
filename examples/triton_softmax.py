"""A Triton kernel, under Triton's interpreter where there is no GPU.

pip install triton
notebook-harness check examples/triton_softmax.py
"""

import os

import torch

import notebook_harness as nh

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

import triton  # noqa: E402
import triton.language as tl  # noqa: E402


@triton.jit
def softmax_row(y, x, n, block: tl.constexpr):
    places = tl.program_id(0) * n + tl.arange(0, block)
    inside = tl.arange(0, block) < n
    values = tl.load(x + places, mask=inside, other=-float("inf"))
    powers = tl.exp(values - tl.max(values, 0))
    tl.store(y + places, powers / tl.sum(powers, 0), mask=inside)


def softmax(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    softmax_row[(len(x),)](y, x, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y


spec = nh.Spec(
    nh.from_torch(softmax, device=DEVICE),
    [nh.Input(("batch", "n"), grad=False)],  # there is no backward
    reference=lambda x: torch.softmax(x, -1),
    dims={"batch": [1, 2, 3, 4]},  # the interpreter takes milliseconds per row
)
