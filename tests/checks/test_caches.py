"""Tables that a layer keeps from one call to the next."""

import pytest
import torch
from torch import nn

import notebook_harness as nh
from tests.checks.test_wrong_passes import ROWS, module, status


@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_scale_that_only_the_first_call_works_out(rebuilt):
    def forward(self, x):
        if self.scale is None or rebuilt:
            self.scale = x.shape[1] ** -0.5
        return x * self.scale

    result = nh.validate(module(forward, scale=None), ROWS, checks="purity")["purity"]
    assert result.status == ("passed" if rebuilt else "failed")
    assert rebuilt or "depends on the calls before" in result.headline


@pytest.mark.parametrize("grows", [False, True])
def test_a_table_that_is_too_short_for_a_later_call(grows):
    def forward(self, x):
        if self.table is None or (grows and len(self.table) < x.shape[1]):
            self.table = torch.arange(x.shape[1]).to(x)
        return x + self.table[: x.shape[1]]

    result = nh.validate(module(forward, table=None), ROWS, checks="purity")["purity"]
    assert result.status == ("passed" if grows else "failed")
    assert grows or "raises there after calls on other sizes" in result.headline


@pytest.mark.parametrize(("key", "expected"), [(lambda h, w: (h, w), "passed"), (lambda h, w: h * w, "failed")])
def test_a_table_of_positions_that_is_keyed_on_their_count(key, expected):
    def forward(self, x):
        height, width = x.shape[1:]
        if self.key != key(height, width):
            self.key, self.rows = key(height, width), torch.arange(height).repeat_interleave(width)
        return x.flatten(1) + self.rows

    assert status(module(forward, key=None), [("batch", "height", "width")], "purity") == expected


@pytest.mark.parametrize("rebuilt", [False, True])
def test_a_first_size_that_only_the_backward_uses(rebuilt):
    def forward(self, x):
        self.width = x.shape[1] if rebuilt or not self.width else self.width
        return x.detach().mean(1) + (x - x.detach()).sum(1) / self.width

    assert status(module(forward, width=0), ROWS, "purity") == ("passed" if rebuilt else "failed")


class Rotary(nn.Module):
    """A long call lowers the frequencies."""

    def __init__(self, restores):
        super().__init__()
        self.restores = restores
        self.register_buffer("frequencies", self.table(1))
        self.register_buffer("steps", torch.zeros(()))

    def table(self, stretch):
        return (100.0 * stretch) ** (-torch.arange(4) / 4)

    def forward(self, x):
        self.steps += 1
        if self.restores or x.shape[1] > 32:
            self.frequencies.copy_(self.table(max(x.shape[1] / 32, 1)))
        return x * (torch.arange(x.shape[1]).to(x)[:, None] * self.frequencies).cos()


@pytest.mark.parametrize("restores", [False, True])
def test_a_saved_buffer_that_follows_sizes_alone_is_no_running_state(restores):
    model = nn.Sequential(Rotary(restores), nn.Flatten(0, 1), nn.BatchNorm1d(4))
    assert status(model, [("batch", "n", 4)], "purity") == ("passed" if restores else "failed")


def test_a_count_of_the_tokens_seen_is_running_state():
    def forward(self, x):
        self.seen += x.numel()
        return x / (1 + self.seen.item() / 100)

    (layer := module(forward)).register_buffer("seen", torch.zeros(()))
    assert status(layer, ROWS, "purity") == "passed"
