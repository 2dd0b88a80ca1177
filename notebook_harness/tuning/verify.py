"""Whether a configuration's outputs are right, for the precision that it works in. The budget is another matter."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from notebook_harness.core.case import Case
from notebook_harness.core.inputs import Input
from notebook_harness.core.layer import Layer
from notebook_harness.core.spec import Spec
from notebook_harness.cuda import poison, session
from notebook_harness.judging import bounds, columns, excuses
from notebook_harness.judging.compare import Compared, compare
from notebook_harness.judging.copies import Copies
from notebook_harness.judging.effort import QUICK_BUT_MEASURED
from notebook_harness.judging.point import Point
from notebook_harness.numerics import floats, patterns
from notebook_harness.numerics.floats import EPS32, EPS64, PRECISIONS, is_float
from notebook_harness.numerics.tolerance import Arrays
from notebook_harness.tuning.half_sums import keeps_a_sum_in_16_bits
from notebook_harness.tuning.measurement import Measurement, Verdict
from notebook_harness.tuning.plan import Plan, is_array, is_unwritten

#: An array with no more distinct values than this, among its first so many, counts as tied.
_TIED_VALUES, _TIE_WINDOW = 4, 1000


@dataclass(frozen=True)
class Rounding:
    """What a configuration is entitled to."""

    #: The float types that it stores or computes in.
    dtypes: tuple[str, ...]
    #: The coarsest arithmetic among those and `precision=`.
    coarsest: str
    #: Whether it sums in 16 bits: a parameter names such a type for no argument, or the compiled code does so.
    narrow_sums: bool

    @classmethod
    def of(cls, plan: Plan) -> "Rounding":
        compiled = plan.kernel.compile()
        declared = [p.dtype for p in compiled.parameters if p.dtype in floats.FLOAT_TYPES and not p.pointer]
        dtypes = tuple(sorted({*plan.dtypes.values(), *plan.inner_dtypes, *declared} & set(floats.FLOAT_TYPES)))
        coarsest = max(filter(None, (*dtypes, plan.precision)), key=PRECISIONS.__getitem__, default="float32")
        narrow = any(PRECISIONS[dtype] > EPS32 for dtype in plan.inner_dtypes) or keeps_a_sum_in_16_bits(compiled.ptx)
        return cls(dtypes, coarsest, narrow and PRECISIONS[coarsest] > EPS32)


class _OneOutput(Layer):
    """A configuration as a function of its float arrays, as they were before any change of precision."""

    is_recorded, has_finer_copy = True, False

    def __init__(self, plan: Plan, name: str, as_expected: bool = False) -> None:
        self._plan, self._name, self._as_expected = plan, name, as_expected

    def forward(self, **arrays: np.ndarray) -> Any:
        changes = {name: array for name, array in arrays.items() if name in self._plan.given}
        return self._plan.answer(self._name, changes) if self._as_expected else self._plan.launch(changes)[self._name]

    def with_arrays(self, arrays: Mapping[str, np.ndarray]) -> Self:
        return self

    def independent_reference(self) -> Layer | None:
        """With only an array to go by, there is nothing to nudge but the kernel."""
        return (
            _OneOutput(self._plan, self._name, as_expected=True) if callable(self._plan.sources[self._name]) else None
        )


def verify(plan: Plan, outputs: Arrays, expected: Arrays) -> Measurement:
    """Its `sensitivity` is the smallest relative fault that would have shown in every output."""
    with np.errstate(all="ignore"), session.using(log=[]):
        found = [_judge(plan, name, outputs[name], expected[name]) for name in expected]
    for verdict in (Verdict.WRONG, Verdict.INCOMPLETE):
        if rejected := [one for one in found if one.status == verdict]:
            return rejected[0]
    return max(found, key=lambda one: one.sensitivity or 0)


def _point(plan: Plan, rounding: Rounding, name: str, got: np.ndarray, expected: np.ndarray) -> Point:
    arrays = {key: x for key, x in plan.given.items() if is_array(x) and is_float(x.dtype) and not is_unwritten(x)}
    inputs = {key: floats.wide(x) for key, x in arrays.items()} or {"": np.zeros(0)}
    dtype = max(rounding.dtypes or ["float32"], key=floats.smallest_normal)
    own = floats.epsilon(expected.dtype) if is_float(expected.dtype) else EPS64
    precision = max((rounding.coarsest, expected.dtype.name if own > EPS64 else "float64"), key=PRECISIONS.__getitem__)
    examples = {key: Input(x.shape, x.dtype, example=x) for key, x in inputs.items()}
    spec = Spec(_OneOutput(plan, name), examples, dtypes=[dtype], precision=precision, tolerance=plan.tuning.tolerance)
    windows = (x.flat[:_TIE_WINDOW] for x in inputs.values())
    tied = any(window.any() and len(np.unique(window)) <= _TIED_VALUES < window.size for window in windows)
    # Not the search's seed, which only picks configurations: a verdict must not depend on it.
    point = Point(
        Copies(spec, own),
        Case({}, dtype, "example"),
        dict(zip(spec.arguments, inputs.values(), strict=True)),
        tied=tied,
    )
    point.effort = QUICK_BUT_MEASURED
    point.has_given({"output": got}, {"output": expected})
    return point


def _judge(plan: Plan, name: str, got: np.ndarray, expected: np.ndarray) -> Measurement:
    rounding = Rounding.of(plan)
    point = _point(plan, rounding, name, got, expected)
    compared = compare(got, expected, bounds.bound(point, "output"))
    gap = ""
    if not rounding.narrow_sums:
        compared = columns.with_small_columns(point, "output", compared, _nearby)
    elif not compared.ok:
        compared = compare(got, expected, bounds.with_narrow_sums(point, "output"))
        gap = f"small errors in {name}, which needs the excuse of {excuses.NARROW_SUMS.name}"
    point.forget()
    if not compared.ok:
        return _failed(name, compared)
    if not np.isfinite(floats.wide(expected)).any():
        why = "no expected value is finite"
    elif compared.record.is_blind:
        why = "the error that its precision allows would accept all zeros"
    else:
        return Measurement(Verdict.OK, gap, sensitivity=compared.record.sensitivity)
    return Measurement(Verdict.INCOMPLETE, f"{name} can't be verified: {why}", why)


def _nearby(near: Point, _: object) -> tuple[np.ndarray, np.ndarray] | None:
    return (near.outputs["output"], near.reference.outputs["output"]) if near.reference else None


def _failed(name: str, compared: Compared) -> Measurement:
    if (unwritten := (compared.ratios() > 1) & poison.is_poison(compared.got)).any():
        reason = f"{name} is never written {patterns.where(unwritten)}".strip()
        detail = f"first at {np.argwhere(unwritten)[0].tolist()}: it still holds what nh.empty filled it with"
        return Measurement(Verdict.WRONG, f"{reason}\n  {detail}", f"{name} unwritten")
    reason = f"{name} is {compared.pattern()}\n  {compared.worst_element('expected')}"
    return Measurement(Verdict.WRONG, reason, f"{name} {'wrong' if np.isfinite(compared.record.ratio) else 'far off'}")
