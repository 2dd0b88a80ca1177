"""dense and batch_matmul in half precision."""

import ml_dtypes
import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.cuda import session
from notebook_harness.layers.matmul import product

each_dtype = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


def normal(dtype, *shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@each_dtype
@pytest.mark.parametrize(
    ("rows", "columns", "depth"), [(1, 1, 1), (16, 64, 136), (70, 72, 104), (33, 65, 19), (5, 3, 0)]
)
def test_the_product_is_right_and_its_bits_do_not_depend_on_the_layout(dtype, rows, columns, depth):
    a, b = normal(dtype, 2, rows, depth), normal(dtype, 1, depth, columns)
    got, exact = product(a, b), a.astype(float) @ b.astype(float)
    np.testing.assert_allclose(got.astype(float), exact, rtol=float(ml_dtypes.finfo(dtype).eps), atol=1e-5)

    def layouts(x):
        yield x.mT.copy().mT
        yield np.pad(x, ((0, 0), (0, 0), (1, 7)))[..., 1:-7]
        yield x.repeat(2, axis=2)[..., ::2]

    for order, left, right in zip(session.ORDERS, layouts(a), layouts(b), strict=True):
        with session.using(order=order):
            assert product(left, right).tobytes() == got.tobytes()


@each_dtype
def test_a_samples_bits_do_not_depend_on_the_batch(dtype):
    layer, x = nh.layers.Dense(normal(dtype, 70, 200)), normal(dtype, 130, 200)
    with session.using(log=[]) as now:
        whole = layer(x)
        for start, size in ((129, 1), (3, 8), (50, 17), (1, 65)):
            assert layer(x[start : start + size]).tobytes() == whole[start : start + size].tobytes()
    assert {launch.kernel.partition("<")[0] for launch in now.log} == {"matmul_on_tensor_cores"}
    ptx = now.log[0].coverage.kernel.ptx
    assert "mma.sync" in ptx and "cp.async" in ptx


@pytest.mark.parametrize("op", ["dense", "batch_matmul"])
def test_the_whole_sweep_in_half_precision(op):
    report = nh.validate(nh.layers.CATALOGUE[op].spec(), dtypes=["float16"], checks=["reference", "batch", "gpu"])
    assert report.ok and "but not bit for bit" not in report["batch"].message, report


def test_each_operand_is_read_once_and_with_no_bank_conflicts():
    with session.using(counters=True, log=[]) as now:
        for b in (normal(np.float16, 1, 64, 64), normal(np.float16, 1, 64, 64).mT):
            product(normal(np.float16, 1, 64, 64), b)
    for launch in now.log:
        loads = [line for line in launch.counters.lines if line.shared_requests and not line.bytes_read]
        assert loads and not any(line.bank_conflicts for line in loads)
        assert (launch.counters.bytes_read, launch.counters.flops) == (2 * 64 * 64 * 2, 2 * 64**3)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["dense", "batch_matmul"])
def test_on_a_gpu(op):
    report = nh.validate(nh.layers.CATALOGUE[op].spec(), dtypes=["float16", "bfloat16"], device="cuda")
    assert report.ok, report
