"""Right layers, as people write them today, that a derived bound or a probe could take for wrong."""

import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy import special
from torch import nn
from torch.nn import functional

import notebook_harness as nh
from tests.checks.test_wrong_passes import FEATURES, ROWS, module, status
from tests.faults import right_layers


@pytest.mark.parametrize("seed", range(4))
def test_a_group_norm_of_two_values(seed):
    nh.validate(nn.GroupNorm(2, 4), [(16, 4, 1)], seed=seed, checks=["reference", "differential"]).raise_for_failures()


@pytest.mark.parametrize("seed", range(6))
def test_a_scalar_loss_that_computes_in_float32(seed):
    loss = nh.from_torch(lambda x, labels: functional.cross_entropy(x.float(), labels))
    inputs = [(4, 10), nh.Input((4,), "int64", 0, 10)]
    nh.validate(loss, inputs, seed=seed, checks="differential").raise_for_failures()


def test_an_output_that_cancels_to_a_constant_on_small_inputs():
    nh.validate(nh.from_torch(lambda x: (1 + torch.erf((x - 0.7071) / 0.3989)) / 2), FEATURES).raise_for_failures()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("takes_float64", [True, False])
def test_attention_whose_backward_starts_from_the_stored_output(dtype, takes_float64):
    def weights(q, k):
        return special.softmax(q @ k.swapaxes(1, 2) / 2, -1)

    def inner(*arrays):
        return [x.astype(np.float64 if x.dtype == np.float64 and takes_float64 else np.float32) for x in arrays]

    def forward(q, k, v):
        return (weights(*inner(q, k)) @ inner(v)[0]).astype(q.dtype)

    def backward(grad, *inputs):
        grad, y, q, k, v = inner(grad, forward(*inputs), *inputs)
        d_scores = weights(q, k) * (grad @ v.swapaxes(1, 2) - (grad * y).sum(-1, keepdims=True)) / 2
        found = d_scores @ k, d_scores.swapaxes(1, 2) @ q, weights(q, k).swapaxes(1, 2) @ grad
        return tuple(g.astype(inputs[0].dtype) for g in found)

    options = {"reference": lambda q, k, v: weights(q, k) @ v, "dtypes": [dtype], "checks": "differential"}
    nh.validate(nh.Function(forward, backward), [(3, 6, 4)] * 3, **options).raise_for_failures()


def test_a_buffer_that_is_sized_at_the_first_call():
    def forward(self, x):
        if self.table is None or self.length < x.shape[1]:
            self.length = x.shape[1]
            self.table = torch.arange(self.length, dtype=x.dtype).cos()
        return x * self.table[: x.shape[1]]

    layer = module(forward, length=0)
    layer.register_buffer("table", None, persistent=False)
    nh.validate(layer, ROWS).raise_for_failures()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_graph_of_torch_nodes_in_half_precision(dtype):
    torch.manual_seed(0)
    graph = nh.Graph.chain(up=nn.Linear(16, 24), act=nn.GELU(), norm=nn.LayerNorm(24), down=nn.Linear(24, 4))
    nh.validate(graph, FEATURES, dtypes=[dtype], checks=["reference", "differential"]).raise_for_failures()


def test_validations_in_two_threads_leave_each_other_and_the_warnings_alone():
    before, started = list(warnings.filters), threading.Barrier(2)

    def verdict(seed):
        started.wait()
        return nh.validate(lambda x: x * (np.random.random(x.shape) < 0.5), [(4, 8)], seed=seed).ok

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(verdict, range(2)))
    assert warnings.filters == before


@pytest.mark.parametrize(("precision", "allowed"), [(None, False), ("tf32", True)])
def test_tf32_is_off_unless_it_is_declared(precision, allowed):
    seen = set()
    nh.validate(lambda x: seen.add(torch.backends.cudnn.allow_tf32) or x, [(2, 3)], precision=precision)
    assert seen == {allowed} and torch.backends.cudnn.allow_tf32


def test_a_few_elements_that_are_all_saturated():
    def backward(grad, x):
        return 8 * grad * (y := special.expit(8 * x)) * (1 - y)

    layer = nh.Function(lambda x: special.expit(8 * x), backward)
    for seed in range(30):
        nh.validate(
            layer, [("batch", "n")], case="batch=4,n=1,float32,normal", seed=seed, checks="differential"
        ).raise_for_failures()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_norm_that_takes_a_bias_off_tiny_inputs(dtype):
    def reference(x, linear_weight, linear_bias):
        y = x @ linear_weight.T + linear_bias
        return (y - y.mean(0)) / np.sqrt(y.var(0) + 1e-5)

    torch.manual_seed(0)
    layer = nn.Sequential()
    layer.linear, layer.norm = nn.Linear(4, 4), nn.BatchNorm1d(4, affine=False)
    nh.validate(layer, [(64, 4)], reference=reference, dtypes=[dtype], checks="reference").raise_for_failures()


@pytest.mark.parametrize(("seed", "case"), [(5, "batch=2,n=1025,float16,normal"), (6, "batch=4,n=19,float32,ties")])
def test_a_sort_with_many_equal_values(seed, case):
    nh.validate(right_layers.sorting_with_ties(), checks="differential", seed=seed, case=case).raise_for_failures()


@pytest.mark.parametrize("seed", range(4))
def test_a_float32_norm_on_rows_of_zeros(seed):
    norm = nh.from_torch(lambda x: (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype))
    nh.validate(norm, [(200, 2)], checks="differential", seed=seed, case="float32,ties").raise_for_failures()


@pytest.mark.parametrize("seed", [10, 12, 70])
def test_a_bias_before_a_batch_norm_that_sums_on_two_threads(seed):
    torch.manual_seed(seed)
    layer, threads = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        nh.validate(layer, [(6, 4)], seed=seed, checks="layout").raise_for_failures()
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("seed", [6, 7])
def test_a_saturated_gate_on_large_values(seed):
    case = "batch=4,float32,scale100"
    nh.validate(nn.GLU(), [("batch", 12)], seed=seed, case=case, checks="differential").raise_for_failures()


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.GroupNorm(4, 4), ("batch", 4, "n")),
        (lambda: nn.Sequential(nn.Linear(8, 1), nn.LayerNorm(1), nn.Linear(1, 8)), ("batch", 8)),
    ],
)
def test_a_stock_norm_of_a_single_value(make, shape):
    torch.manual_seed(0)
    report = nh.validate(make(), [shape], dims={"n": [1, 3]} if "n" in shape else {})
    assert report.ok and any("single value" in used.cause for used in report["differential"].excused), report


def test_a_norm_of_a_single_value_excuses_nothing_beside_it():
    layer = module(lambda self, x: self.norm(x[:, :1]) + x * x.detach(), norm=nn.LayerNorm(1))
    assert status(layer, FEATURES, "differential") == "failed"


def test_a_squeezed_batch_of_one_is_no_refusal():
    layer = module(lambda self, x: self.norm(x.squeeze() if x.shape[-1] == 1 else x), norm=nn.BatchNorm1d(6)).eval()
    assert status(layer, [("batch", 6, "n")], "batch") == "crashed"


@pytest.mark.parametrize("seed", range(2))
def test_a_router_that_renormalises_its_one_choice(seed):
    def forward(self, x):
        share, expert = (x @ self.weight.T).float().softmax(-1).topk(1)
        return (share / share.sum(-1, keepdim=True)).to(x.dtype), expert

    torch.manual_seed(0)
    router = module(forward, weight=nn.Parameter(0.02 * torch.randn(8, 24)))
    report = nh.validate_model(router, [torch.randn(12, 24)], checks="differential", seed=seed)
    assert report["differential"].status != "failed" and not report.limits, report
