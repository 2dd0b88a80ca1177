import pytest

import notebook_harness as nh
from notebook_harness.core import sweep

each_layer = pytest.mark.parametrize("op", nh.layers.CATALOGUE)


@each_layer
def test_the_layer_is_ok_and_batch_invariant_bit_for_bit(op):
    report = nh.validate(spec := nh.layers.CATALOGUE[op].spec())
    assert report.ok, report
    applies = {"batch": spec.batched, "differential": spec.subject.has_backward()}
    for check in ("reference", "batch", "differential", "serialization", "gpu"):
        assert report[check].status == ("passed" if applies.get(check, True) else "skipped")
    assert "but not bit for bit" not in report["batch"].message


@each_layer
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_the_kernels_work_in_other_float_types(op, dtype):
    spec = nh.layers.CATALOGUE[op].spec()
    case = sweep.plainest(spec).id.replace("float32", dtype)
    report = nh.validate(spec, dtypes=[dtype], case=case, checks=["reference", "differential"])
    assert report.ok, report
