from dataclasses import dataclass

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.cuda import session
from notebook_harness.judging import precision_table as precision
from notebook_harness.judging.validation import Validation
from notebook_harness.numerics.floats import epsilon
from notebook_harness.numerics.metrics import METRICS


def table_of(layer, **options):
    validation = Validation(nh.Spec(layer, [("batch", 64)], **options))
    with session.using(log=validation.launches), np.errstate(all="ignore"):
        (table,) = precision.precision_tables(validation)
    return {row[0]: dict(zip(table.columns, row, strict=True)) for row in table.rows}, validation


def test_each_dtype_has_its_own_error_in_every_metric():
    rows, _ = table_of(np.exp, reference=np.exp)
    assert list(rows["float32"]) == ["dtype", *METRICS, "note"]
    assert rows["float64"]["maximum"] == "0"
    for dtype in ("float32", "float16", "bfloat16"):
        assert epsilon(dtype) / 20 < float(rows[dtype]["mre"]) < epsilon(dtype)


def test_weights_follow_the_dtype_and_the_layer_is_called_once_for_each():
    seen = []

    @dataclass
    class Scale(nh.Layer):
        weight: np.ndarray

        def forward(self, x):
            seen.append((x.dtype.name, self.weight.dtype.name))
            return (x * self.weight).astype(np.float32)

    rows, _ = table_of(Scale(np.linspace(1, 2, 64, dtype=np.float32)), reference=lambda x, weight: x * weight)
    assert sorted(seen) == [(dtype, dtype) for dtype in ("bfloat16", "float16", "float32", "float64")]
    assert rows["float16"]["note"] == "gives float32"
    assert "male" not in rows["float16"], "negative values have no logarithm"


def test_a_refusal_is_a_row_and_no_logged_fault():
    copy = nh.Kernel.from_source(
        "__global__ void copy(float* y, const void* x) { y[threadIdx.x] = ((float*)x)[threadIdx.x]; }", "copy"
    )

    def layer(x):
        if x.dtype == np.float64:
            raise TypeError("no doubles")
        y = nh.empty(x.shape, np.float32)
        copy(y, x, block=x.size)
        return y

    rows, validation = table_of(layer)
    assert rows["float64"]["note"] == "refused: no doubles"
    assert rows["float32"]["note"] == "the baseline"
    assert rows["float16"]["note"].startswith("refused: out")
    assert [launch.faults for launch in validation.launches] == [()]


def test_code_that_ignores_the_dtype_never_gets_a_narrower_array():
    widths = set()

    def layer(x):
        widths.add(x.itemsize)
        return np.frombuffer(x.tobytes(), np.float32, x.size).reshape(x.shape)

    rows, _ = table_of(layer, reference=lambda x: x)
    assert rows["float16"]["note"].startswith("not tried")
    assert min(widths) == 4


@pytest.mark.skipif(not hasattr(precision.signal, "SIGVTALRM"), reason="needs POSIX timers")
def test_an_iteration_that_never_converges_in_a_narrow_type_is_stopped(monkeypatch):
    monkeypatch.setattr(precision, "_CPU_SECONDS", 0.2)

    def layer(x):
        while float(x.dtype.type(1) + x.dtype.type(2**-9)) == 1:
            pass
        return x

    rows, _ = table_of(layer, reference=lambda x: x)
    assert rows["bfloat16"]["note"] == "not measured: stopped after 0.2 s"


def test_every_report_has_the_table_and_a_refused_dtype_fails_nothing():
    def layer(x):
        assert x.itemsize > 2
        return np.tanh(x)

    report = nh.validate(layer, [("batch", 8)], reference=np.tanh)
    (table,) = (table for table in report["reference"].tables if table.title.startswith("Precision"))
    assert [row[-1].startswith("refused") for row in table.rows] == [False, False, True, True]
    assert report.ok
