"""The precision table of a layer's report: what each float type costs in accuracy. It informs, and never judges."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from notebook_harness.core.result import Table
from notebook_harness.core.runner import Runner
from notebook_harness.cuda import session
from notebook_harness.errors import IncompleteError
from notebook_harness.judging.point import Point, same_shapes
from notebook_harness.judging.validation import Validation
from notebook_harness.numerics.floats import as_type, is_float, wide
from notebook_harness.numerics.metrics import METRICS, error_metric, largest_error
from notebook_harness.numerics.tolerance import Arrays

_WIDEST_FIRST = ("float64", "float32", "float16", "bfloat16")
_LOGARITHMIC = ("male", "rmsle")
#: Rounding to no float type moves an output this far, as a share of its rms.
_UNRELATED = 0.5
#: An iteration that converges in float32 may never do so in float16.
_CPU_SECONDS = 10.0
_LONGEST_NOTE = 120


def precision_tables(validation: Validation) -> list[Table]:
    """One table, from the plainest case and one more call of the layer per other dtype; none if no floats go in."""
    if not validation.points or not any(is_float(array.dtype) for array in validation.points[0].arrays.values()):
        return []
    point = validation.points[0]
    try:
        with session.using(case=point.case.id):
            outputs = point.outputs
    except (Exception, SystemExit):  # the check reports it
        return []
    with session.using(log=[]):
        results = _in_every_dtype(point, outputs)
    baseline: Arrays
    if point.reference and point.has_independent_reference:
        baseline, source = point.reference.outputs, "the reference"
    else:
        widest, baseline = next((dtype, got) for dtype, got in results.items() if not isinstance(got, str))
        source = f"the layer's own {widest} result"
    signed = any((wide(output) < 0).any() for output in baseline.values())
    metrics = [name for name in METRICS if not (signed and name in _LOGARITHMIC)]
    rows = tuple(_row(dtype, got, baseline, metrics) for dtype, got in results.items())
    title = f"Precision: error against {source}, with the values of case {point.case} converted to each dtype"
    return [Table(title, ("dtype", *metrics, "note"), rows)]


def _in_every_dtype(point: Point, own: Arrays) -> dict[str, Arrays | str]:
    """The outputs, or why there are none."""
    results: dict[str, Arrays | str] = {}
    for dtype in _WIDEST_FIRST:
        if dtype == point.case.dtype:
            results[dtype] = own
        elif _misreads(results.get("float64", ""), own) and point.case.dtype != "float64":
            # Native code that takes any buffer for its own type would run past the end of a narrower one.
            results[dtype] = "not tried, since the layer misreads float64 arrays"
        else:
            results[dtype] = _attempt(point, dtype)
    return results


def _misreads(widest: Arrays | str, own: Arrays) -> bool:
    if isinstance(widest, str) or not same_shapes(widest, own):
        return False
    finite = [name for name, output in own.items() if np.isfinite(wide(output)).all()]
    return not all(error_metric("nrmse")(own[name], widest[name]) < _UNRELATED for name in finite)


def _attempt(point: Point, dtype: str) -> Arrays | str:
    following = [name for name, array in point.inputs.items() if array.dtype.name == point.case.dtype]
    inputs = {**point.inputs, **{name: as_type(point.inputs[name], dtype) for name in following}}
    try:
        with _time_limit():
            return Runner(point.runner.source.astype(dtype), point.spec, point.case.seed).forward(inputs)
    except _OutOfTime:
        return f"not measured: stopped after {_CPU_SECONDS:g} s"
    except (Exception, SystemExit) as error:
        verb = "not measured" if isinstance(error, IncompleteError) else "refused"
        note = f"{verb}: {str(error).strip() or type(error).__name__}".partition("\n")[0]
        return note[:_LONGEST_NOTE] + ("…" if len(note) > _LONGEST_NOTE else "")


def _row(dtype: str, got: Arrays | str, baseline: Arrays, metrics: list[str]) -> tuple[str, ...]:
    if isinstance(got, str) or not same_shapes(got, baseline):
        return (dtype, *["–"] * len(metrics), got if isinstance(got, str) else "gives another shape")
    errors = [largest_error(map(error_metric(name), baseline.values(), got.values())) for name in metrics]
    others = sorted({output.dtype.name for output in got.values() if is_float(output.dtype)} - {dtype})
    note = "the baseline" if got is baseline else f"gives {' and '.join(others)}" if others else ""
    return (dtype, *(f"{error:.1e}" if error else "0" for error in errors), note)


class _OutOfTime(BaseException):
    """Not an Exception, which the layer might catch."""


@contextmanager
def _time_limit() -> Iterator[None]:
    """Counts CPU time, so a busy machine changes nothing. Only the main thread on POSIX can have one."""
    if not hasattr(signal, "SIGVTALRM") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def stop(*_: object) -> None:
        raise _OutOfTime

    handler = signal.signal(signal.SIGVTALRM, stop)
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        signal.signal(signal.SIGVTALRM, signal.SIG_DFL if handler is None else handler)
