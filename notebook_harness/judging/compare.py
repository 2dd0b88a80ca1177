"""The one comparison: an array against its expected values, under a bound that is refined only after a miss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from notebook_harness.core.result import Comparison
from notebook_harness.judging.excuses import Excuse
from notebook_harness.numerics import patterns
from notebook_harness.numerics.floats import is_float, peak
from notebook_harness.numerics.statistics import CHUNK, Element, ErrorStats, absolute_error, error_ratio, sensitivity

#: Of a larger array, statistics are taken over about this many elements. The verdict is taken over all.
_SAMPLED = 2**12

#: The error allowed in each element, or in all alike. It may cost calls.
Allowance = Callable[[], np.ndarray | float]


@dataclass(frozen=True)
class Refinement:
    allowance: Allowance
    #: None for a part of the derivation that was put off.
    excuse: Excuse | None = None
    #: It is refused if a larger share of the array would need it.
    share: float = 1.0


@dataclass(frozen=True)
class Bound:
    first: Allowance
    #: Tried in order, while some element still misses.
    refinements: tuple[Refinement, ...] = ()

    @property
    def is_measured(self) -> bool:
        """Whether `first` is the whole derived bound."""
        return all(refinement.excuse for refinement in self.refinements)

    def mapped(self, change: Callable[[np.ndarray], np.ndarray]) -> "Bound":
        def changed(allowance: Allowance) -> Allowance:
            return lambda: change(np.asarray(allowance()))

        return Bound(changed(self.first), tuple(replace(r, allowance=changed(r.allowance)) for r in self.refinements))

    def times(self, factor: float) -> "Bound":
        """Two runs of one layer both carry rounding, so they are allowed twice the error."""
        return self.mapped(lambda allowed: factor * allowed)

    def without(self, excuse: Excuse) -> "Bound":
        return Bound(self.first, tuple(r for r in self.refinements if r.excuse is not excuse))

    def then(self, *refinements: Refinement) -> "Bound":
        return Bound(self.first, self.refinements + refinements)


EXACT = Bound(lambda: 0.0)


@dataclass(frozen=True)
class Compared:
    """A comparison's record, with its arrays."""

    record: Comparison
    got: np.ndarray
    expected: np.ndarray
    allowed: np.ndarray
    #: How many elements needed each excuse.
    excused: Mapping[Excuse, int] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return self.record.ok

    @property
    def is_mostly_excused(self) -> bool:
        return 2 * self.record.left_out > self.got.size

    def ratios(self) -> np.ndarray:
        return error_ratio(absolute_error(self.got, self.expected), self.allowed)

    def pattern(self) -> str:
        """Completes "the output is …"."""
        return patterns.describe(self.got, self.expected, self.ratios() > 1)

    def worst_element(self, source: str, verb: str = "got") -> str:
        """`source` completes "got 1, … 2", as in "the reference gives"."""
        worst = self.record.stats.worst
        assert worst is not None
        values = f"{verb} {worst.got:.9g}, {source} {worst.expected:.9g} (allowed error {worst.allowed:.2g})"
        return f"at {list(worst.index)}: {values}"


def compare(got: np.ndarray, expected: np.ndarray, bound: Bound, case: str = "", subject: str = "") -> Compared:
    """The arrays have one shape."""
    allowed, excused = np.asarray(bound.first(), np.float64), dict[Excuse, int]()
    derived, worst = allowed, _worst(got, expected, allowed)
    errors = absolute_error(got, expected) if worst and worst.ratio > 1 and bound.refinements else None
    for refinement in bound.refinements if errors is not None else ():
        assert errors is not None
        if not (missed := error_ratio(errors, allowed) > 1).any():
            break
        wider = np.asarray(refinement.allowance())
        if refinement.excuse is None:
            derived = allowed = np.maximum(allowed, wider)
        elif 0 < (count := int((covered := missed & (errors <= wider)).sum())) <= max(refinement.share * got.size, 1):
            allowed = np.where(covered, wider, allowed)
            excused[refinement.excuse] = excused.get(refinement.excuse, 0) + count
    worst = worst if errors is None else _worst(got, expected, allowed)
    some_got, some_expected = _sample(got, got.shape), _sample(expected, got.shape)
    dtype = got.dtype if is_float(got.dtype) else expected.dtype
    stats = ErrorStats.of(absolute_error(some_got, some_expected), some_expected, dtype, worst)
    whole, single = (None, None) if bound.is_measured else sensitivity(some_expected, _sample(derived, got.shape))
    if whole is None:  # it is to be stated, or a sparse array was sampled at its zeros
        whole, single = sensitivity(expected, derived) if derived.any() or not peak(some_expected) else (0.0, 0.0)
    record = Comparison(case, subject, stats, whole, sum(excused.values()), single if bound.is_measured else None)
    return Compared(record, got, expected, np.broadcast_to(allowed, got.shape), excused)


def _sample(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    whole = array if array.shape == shape else np.broadcast_to(array, shape)
    flat = whole.reshape(-1) if whole.flags.c_contiguous else whole.flat
    return whole if whole.size <= _SAMPLED else flat[:: whole.size // _SAMPLED | 1]


def _worst(got: np.ndarray, expected: np.ndarray, allowed: np.ndarray) -> Element | None:
    flat_got, flat_expected = got.reshape(-1), expected.reshape(-1)
    flat_allowed = np.broadcast_to(allowed, got.shape).reshape(-1)
    worst = None
    for start in range(0, got.size, CHUNK):
        piece = slice(start, start + CHUNK)
        errors = absolute_error(flat_got[piece], flat_expected[piece])
        ratios = error_ratio(errors, flat_allowed[piece])
        if ratios[at := int(np.argmax(ratios))] > (worst.ratio if worst else -1):
            index = tuple(map(int, np.unravel_index(start + at, got.shape)))
            values = (float(array[start + at]) for array in (flat_got, flat_expected, flat_allowed))
            worst = Element(index, *values, float(errors[at]), float(ratios[at]))  # type: ignore[call-arg]
    return worst
