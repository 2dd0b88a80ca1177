"""Each module runs in one dtype here. benchmarks/torch_modules.py runs every dtype, on ten seeds."""

import itertools

import pytest
import torch

import notebook_harness as nh
from tests.adapters import torch_zoo


@pytest.mark.parametrize(("name", "dtype"), list(zip(torch_zoo.ZOO, itertools.cycle(torch_zoo.DTYPES))))
def test_a_stock_module_is_ok_with_its_gradients_compared(name, dtype):
    assert not torch_zoo.problem(nh.validate(torch_zoo.spec(name, dtype)))


def test_torch_sums_a_weight_gradient_in_half_precision_and_the_report_says_so():
    table = torch.nn.Embedding(1, 1, dtype=torch.bfloat16)
    table(torch.zeros(1000, dtype=torch.long)).sum().backward()
    assert table.weight.grad.item() == 256  # not 1000
    report = nh.validate(torch_zoo.spec("Embedding", "bfloat16"), checks=["differential"])
    assert report.ok and "16-bit sums" in [used.excuse for used in report["differential"].excused]


def test_cosine_embedding_loss_is_truly_wrong_in_float16():
    x = torch.full((1, 12), 10, dtype=torch.float16)
    assert torch.nn.CosineEmbeddingLoss()(x, x, torch.ones(1, dtype=x.dtype)) == 1  # equal vectors should give 0
    report = nh.validate(torch_zoo.spec("CosineEmbeddingLoss", "float16"), checks=["reference"])
    assert report["reference"].status == "xfailed"
