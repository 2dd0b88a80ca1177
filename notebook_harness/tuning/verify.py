"""Whether a configuration's outputs are right, for the precision that it works in. The budget is another matter."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from notebook_harness.cuda import poison, session
from notebook_harness.numerics import floats, patterns, tolerance
from notebook_harness.numerics.floats import EPS32, EPS64, PRECISIONS, is_float, rms
from notebook_harness.numerics.statistics import absolute_error, error_ratio, sensitivity
from notebook_harness.numerics.tolerance import Arithmetic, Arrays
from notebook_harness.tuning.measurement import Measurement, Verdict
from notebook_harness.tuning.plan import Plan, is_array, is_unwritten

_HALF_SUM = re.compile(r"^\s*\{?\s*(?:add|sub|fma|atom|red)\.[\w.]*?f16|mma\.\S*?(?:row|col)\.f16\.", re.MULTILINE)
#: In epsilons: a nudge that the kernel's own types won't round away.
_OWN_DTYPE_STEP = 4
_TIED_VALUES, _TIE_WINDOW = 4, 1000
#: Below this many terms, a tighter bound is not worth a call.
_LONG_SUM = 256


class _NarrowSums(Arithmetic):
    @property
    def accumulator_eps(self) -> float:
        return self.eps


@dataclass(frozen=True)
class Rounding:
    """What a configuration is entitled to."""

    #: The float types that it stores or computes in.
    dtypes: tuple[str, ...]
    #: The coarsest arithmetic among those and `precision=`.
    coarsest: str
    #: Whether it adds in 16 bits: a parameter names such a type for no argument, or the compiled code does so.
    narrow_sums: bool
    factor: float

    @classmethod
    def of(cls, plan: Plan) -> "Rounding":
        compiled = plan.kernel.compile()
        declared = [p.dtype for p in compiled.parameters if p.dtype in floats.FLOAT_TYPES and not p.pointer]
        dtypes = tuple(sorted({*plan.dtypes.values(), *plan.inner_dtypes, *declared} & set(floats.FLOAT_TYPES)))
        coarsest = max(filter(None, (*dtypes, plan.precision)), key=PRECISIONS.__getitem__, default="float32")
        narrow = any(PRECISIONS[dtype] > EPS32 for dtype in plan.inner_dtypes) or bool(_HALF_SUM.search(compiled.ptx))
        return cls(dtypes, coarsest, narrow and PRECISIONS[coarsest] > EPS32, plan.tuning.tolerance)

    def arithmetics(self, least_eps: float = EPS64) -> list[Arithmetic]:
        """The strictest first: sums in float32 or better, and then, if it has them, in 16 bits."""
        eps = max(PRECISIONS[self.coarsest], least_eps)
        tiny = max(map(floats.smallest_normal, self.dtypes or ["float32"]))
        return [kind(eps, tiny, self.factor) for kind in (Arithmetic, _NarrowSums)[: 1 + self.narrow_sums]]


def longest_sum(plan: Plan, output: np.ndarray, elementwise: bool = False) -> int:
    """A bound, from the shapes. If `elementwise`, nothing is summed over arrays of the output's shape."""
    arrays = [a for a in plan.given.values() if is_array(a) and not (elementwise and a.shape == output.shape)]
    rows = output.shape[0] if output.ndim else 1
    counts = [array.size // (max(array.shape[0], 1) if array.ndim > 1 and rows > 1 else 1) for array in arrays]
    return max([1, *counts, *(size for array in arrays for size in array.shape)])


def verify(plan: Plan, outputs: Arrays, expected: Arrays) -> Measurement:
    """Its `sensitivity` is the smallest relative fault that would have shown in every output."""
    with np.errstate(all="ignore"), session.using(log=[]):
        found = [_Output(plan, name, outputs[name], expected[name]).judge() for name in expected]
    for verdict in (Verdict.WRONG, Verdict.INCOMPLETE):
        if rejected := [one for one in found if one.status == verdict]:
            return rejected[0]
    return max(found, key=lambda one: one.sensitivity or 0)


@dataclass
class _Output:
    plan: Plan
    name: str
    got: np.ndarray
    expected: np.ndarray

    def judge(self) -> Measurement:
        """Each wider allowance costs calls or sharpness, so it is tried only when the one before has failed."""
        errors = absolute_error(self.got, self.expected)
        ladder = [(self._arithmetics[0], False), *((arithmetic, True) for arithmetic in self._arithmetics)]
        for arithmetic, conditioned in ladder:
            allowed = self._allowed(arithmetic, conditioned)
            if not (error_ratio(errors, allowed) > 1).any():
                return self._passed(allowed)
        if self._has_function:
            allowed = np.maximum(allowed, np.where(np.isfinite(errors), self._leaps(), 0))
        ratios = error_ratio(errors, allowed)
        return self._failed(ratios, allowed) if (ratios > 1).any() else self._passed(allowed)

    def _passed(self, allowed: np.ndarray) -> Measurement:
        caught = sensitivity(self.expected, allowed)
        if not np.isfinite(floats.wide(self.expected)).any():
            why = "no expected value is finite"
        elif caught is not None and caught >= 1:
            why = "the error that its precision allows would accept all zeros"
        else:
            return Measurement(Verdict.OK, sensitivity=caught)
        return Measurement(Verdict.INCOMPLETE, f"{self.name} can't be verified: {why}", why)

    def _failed(self, ratios: np.ndarray, allowed: np.ndarray) -> Measurement:
        wrong = ratios > 1
        if (unwritten := wrong & poison.is_poison(self.got)).any():
            reason = f"{self.name} is never written {patterns.where(unwritten)}".strip()
            detail = f"first at {np.argwhere(unwritten)[0].tolist()}: it still holds what nh.empty filled it with"
            return Measurement(Verdict.WRONG, f"{reason}\n  {detail}", f"{self.name} unwritten")
        at = np.unravel_index(np.argmax(ratios), ratios.shape)
        values = f"got {float(self.got[at]):.9g}, expected {float(self.expected[at]):.9g}"
        detail = f"at {list(map(int, at))}: {values} (allowed error {float(allowed[at]):.2g})"
        reason = f"{self.name} is {patterns.describe(self.got, self.expected, wrong)}\n  {detail}"
        return Measurement(Verdict.WRONG, reason, f"{self.name} {'wrong' if np.isfinite(ratios[at]) else 'far off'}")

    @cached_property
    def _arithmetics(self) -> list[Arithmetic]:
        own = floats.epsilon(self.expected.dtype) if is_float(self.expected.dtype) else EPS64
        return Rounding.of(self.plan).arithmetics(own)

    def _allowed(self, arithmetic: Arithmetic, conditioned: bool) -> np.ndarray:
        if not is_float(self.got.dtype):
            return np.zeros(self.got.shape)
        windows = (floats.wide(array.flat[:_TIE_WINDOW]) for array in self._point.values())
        tied = any(window.any() and len(np.unique(window)) <= _TIED_VALUES < window.size for window in windows)
        relative = arithmetic.relative_error(self._terms, tied)
        response = self._response if conditioned else np.zeros(self.got.shape)
        bound = tolerance.allowed_error(self.expected, response, rms(self.expected), relative, arithmetic.tiny)
        return np.asarray(bound)

    @cached_property
    def _terms(self) -> int:
        """A long array need not mean a long sum: see whether changing half its elements leaves the others' outputs."""
        bound = longest_sum(self.plan, self.got)
        alike = {name: array for name, array in self._point.items() if array.shape == self.got.shape}
        if bound < _LONG_SUM or not (alike and self._has_function):
            return bound
        kept = self._rng().random(self.got.shape) < 0.5
        point = {name: np.where(kept, array, array * 1.01) for name, array in alike.items()}
        moved = tolerance.attempt(self._at, point).get(self.name)
        same = moved is not None and moved.shape == kept.shape and floats.identical(moved[kept], self.expected[kept])
        return longest_sum(self.plan, self.got, elementwise=same)

    @property
    def _has_function(self) -> bool:
        return callable(self.plan.sources[self.name])

    @cached_property
    def _point(self) -> dict[str, np.ndarray]:
        arrays = {name: value for name, value in self.plan.given.items() if is_array(value) and is_float(value.dtype)}
        return {name: floats.wide(array) for name, array in arrays.items() if not is_unwritten(array)}

    def _at(self, point: Arrays) -> Arrays:
        """The expected output at other inputs. With only an array to go by, the kernel itself has to say."""
        if self._has_function:
            return {self.name: self.plan.answer(self.name, point)}
        return {self.name: self.plan.launch(point)[self.name]}

    @cached_property
    def _response(self) -> np.ndarray:
        eps = self._arithmetics[0].eps
        here, step = (self.expected, eps) if self._has_function else (self.got, _OWN_DTYPE_STEP * eps)
        return tolerance.conditioning(self._at, self._point, {self.name: here}, step, self._rng())[self.name]

    def _leaps(self) -> np.ndarray:
        """Where rounding alone could flip an element, as at a threshold, how far that could move it."""
        eps, here = self._arithmetics[0].eps, {self.name: self.expected}
        return tolerance.leaps(self._at, self._point, here, eps, self._rng(), keep_ties=True)[self.name]

    @staticmethod
    def _rng() -> np.random.Generator:
        """Not the search's seed, which only picks configurations: a verdict must not depend on it."""
        return np.random.default_rng(0)
