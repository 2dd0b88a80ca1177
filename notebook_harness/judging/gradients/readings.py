"""A backward read against a probe, with the error that a right one may have."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from notebook_harness.core.runner import Runner, attempt
from notebook_harness.judging import columns, domain
from notebook_harness.judging.backward import Backward
from notebook_harness.judging.bounds.gradients import cancellation, cancelling_terms
from notebook_harness.judging.gradients.probes import Probe, Prober
from notebook_harness.judging.point import Point
from notebook_harness.judging.reference import weights_key
from notebook_harness.numerics import differences
from notebook_harness.numerics.floats import EPS32, EPS64, finite, norm, peak, scale_of, wide
from notebook_harness.numerics.statistics import CHUNK
from notebook_harness.numerics.tolerance import ROUNDINGS, Arithmetic, Arrays, effective_epsilon

#: On the spread of a sum of independent errors, each of which is already at its bound.
_MARGIN = 2
#: Each split of a direction shows a hidden kink four times in five.
_SPLITS = 16
#: The search ends after this many splits that show none: more if some values are equal, where such kinks are common.
_IDLE, _IDLE_ON_TIES = 3, 8
#: In float64, even terms that are this many times their outputs leave no error worth the name.
_HUGE_TERMS = 1e3


@dataclass(frozen=True)
class Reading:
    analytic: float
    numeric: float
    allowed: float
    #: Whether it holds only by the excuse of cancelling terms.
    cancels: bool = False

    @property
    def error(self) -> float:
        return abs(self.analytic - self.numeric) if np.isfinite(self.analytic) else np.inf

    @property
    def holds(self) -> bool:
        return self.error <= self.allowed

    def widened(self, extra: float) -> "Reading":
        return replace(self, allowed=self.allowed + extra)


class Reader:
    """Reads the layer's own backward, or with `finer` the float64 one that may stand in for the differences."""

    def __init__(self, prober: Prober, finer: bool) -> None:
        self.prober, self.backward, self.point, self.is_finer = prober, prober.backward, prober.point, finer
        self._runner, self._arrays, self.gradients = _side(self.backward, finer)
        own = self.point.arithmetic
        # A float64 backward may have constants that were typed to float32's precision, or compute in float32.
        self.arithmetic = Arithmetic(EPS32, 0.0 if finer else own.tiny, own.factor) if finer or own.eps < EPS32 else own
        self._in_float64 = all(g.dtype == np.float64 for g in self.gradients.values())
        self._drifts: dict[object, float] = {}
        self._masked: tuple[np.ndarray, Arrays] | None = None

    def gradient(self, target: str, probe: Probe | None = None) -> np.ndarray:
        """Under the probe's upstream gradient. It is zero if the backward gives none."""
        if probe is None or probe.upstream is self.prober.upstream:
            found = self.gradients.get(target)
        else:
            if self._masked is None or not np.array_equal(self._masked[0], probe.upstream):
                gradients = self._runner.gradients(self._arrays, self.prober.shaped(probe.upstream))
                # Zero upstream times an infinite local derivative is NaN, through no fault of the backward.
                self._masked = probe.upstream, {name: finite(g) for name, g in gradients.items()}
            found = self._masked[1].get(target)
        return np.broadcast_to(0.0, self.point.arrays[target].shape) if found is None else found

    def read(self, probe: Probe) -> Reading:
        """With no room for terms that cancel."""
        analytic, allowed, form = 0.0, probe.uncertainty, self.prober.form
        for target, along in probe.directions.items():
            total, size, stepped = _products(self.gradient(target, probe), along, form.arrays[target])
            analytic += total
            allowed += differences.SAFETY * form.eps / probe.slope.step * stepped  # the step itself is rounded
            allowed += self.relative_error(target, self._in_float64) * (_MARGIN * size + abs(total))
        return Reading(
            analytic, probe.numeric, allowed + self._cancelled(probe) * _HUGE_TERMS * EPS64 / self.arithmetic.eps
        )

    def relative_error(self, target: str, no_sums: bool = False) -> float:
        sources = {**self.point.arrays, **self.backward.upstream}
        terms = 0 if no_sums else self.point.most_terms(self.point.arrays[target], sources)
        return float(self.arithmetic.relative_error(terms, self.point.tied))

    def _cancelled(self, probe: Probe) -> float:
        floors = {
            target: max(
                cancellation(self.backward, target, 0.0, self.arithmetic), self.arithmetic.eps * self.arithmetic.tiny
            )
            for target in probe.directions
        }
        return sum(floor * self._length(probe.directions[target]) for target, floor in floors.items())

    @staticmethod
    def _length(along: np.ndarray) -> float:
        return float(np.linalg.norm(along.ravel()))

    def _loosely(self, probe: Probe, reading: Reading) -> Reading:
        """With room for terms that cancel, and for a float64 backward whose sums are kept in float32."""
        extra = self._cancelled(probe)
        for target, along in probe.directions.items():
            gradient = self.gradient(target, probe)
            extra += (
                cancellation(self.backward, target, peak(gradient), self.arithmetic) * self._length(along) / _MARGIN
            )
            if self._in_float64:
                total, size, _ = _products(gradient, along, gradient)
                extra += self.relative_error(target) * (_MARGIN * size + abs(total))
        return reading.widened(extra)

    def loose_reading(self, probe: Probe) -> Reading:
        """With all the room that rounding could ever need."""
        return self._loosely(probe, self.read(probe)).widened(self._cancelling_terms(probe))

    def _cancelling_terms(self, probe: Probe) -> float:
        return sum(
            cancelling_terms(self.backward, t, self.arithmetic) * self._length(v) for t, v in probe.directions.items()
        )

    def sensitivity(self, settled: list[tuple[Probe, Reading]]) -> tuple[float, float] | tuple[None, None]:
        """The smallest relative fault that these readings would show in each target, and in each element of one."""
        whole, single = list[float](), list[float]()
        for target in settled[0][0].directions:
            if not (size := scale_of(self.gradient(target))):
                continue
            totals = [
                abs(_products(self.gradient(target, p), p.directions[target], self._arrays[target])[0])
                for p, _ in settled
            ]
            whole.append(
                min(r.allowed / total if total else np.inf for (_, r), total in zip(settled, totals, strict=True))
            )
            # No element of a direction is less than a third of the largest.
            single.append(min(3 * r.allowed / (size * peak(p.directions[target]) or np.nan) for p, r in settled))
        return (max(whole), float(np.nan_to_num(max(single), nan=np.inf))) if whole else (None, None)

    def settle(self, probe: Probe) -> tuple[Probe, Reading]:
        """The final reading. All that widens it is measured on the reference, and a wrong gradient fails regardless."""
        point, rng = self.point, self.point.case.rng("hidden kinks")
        stated = point.effort.measures_first and point.case.values == "normal"
        reading = self._settled(probe, self._drift(probe) if stated else 0.0)
        if reading.holds or not np.isfinite(reading.analytic):
            return probe, reading
        drift, unchanged = self._drift(probe), 0
        tied = any(np.unique(x := wide(point.arrays[t].flat[:CHUNK])).size < x.size for t in probe.directions)
        for number in range(1 + _SPLITS):
            if (reading := self._settled(probe, drift)).holds or unchanged >= (_IDLE_ON_TIES if tied else _IDLE):
                break
            narrower = self.prober.without_hidden_kinks(probe, rng) if number else self.prober.without_waves(probe)
            probe, unchanged = narrower, unchanged + 1 if narrower is probe else 0
        if reading.holds or (self._is_exact and point.has_ordinary_values):
            return probe, reading
        share = _HUGE_TERMS * EPS64 / self.arithmetic.eps if self._is_exact else 1
        excused = replace(reading.widened(share * self._cancelling_terms(probe)), cancels=True)
        return probe, excused if excused.holds and not self._is_steady(probe, reading) else reading

    def _drift(self, probe: Probe) -> float:
        """A float64 backward has no rounding for conditioning to amplify, but large inputs amplify its constants."""
        if self._in_float64 and self.point.has_ordinary_values and self._is_exact:
            return 0.0
        # Probes that move the same elements drift alike.
        key = tuple((target, int(np.count_nonzero(along))) for target, along in probe.directions.items())
        if key not in self._drifts:
            self._drifts[key] = _MARGIN * self.prober.drift(probe, max(map(self.relative_error, probe.directions)))
        return self._drifts[key]

    def _settled(self, probe: Probe, drift: float) -> Reading:
        tight = self.read(probe).widened(drift)
        if self._in_float64 and ((tight.holds and not self.point.effort.measures_first) or self._is_exact):
            return tight
        loose = self._loosely(probe, tight)
        if tight.holds or not loose.holds or not self.point.has_ordinary_values:
            return loose
        return (
            tight
            if any(target not in self.gradients for target in probe.directions)
            else self.steady_miss(probe, drift) or loose
        )

    def steady_miss(self, probe: Probe, drift: float = 0.0) -> Reading | None:
        """A gradient that is small by design, and not through cancellation, is held to its own size."""
        tight = self.read(probe).widened(drift)
        least = least_error(self.backward, self.arithmetic) * sum(map(self._length, probe.directions.values()))
        strict = replace(tight, allowed=max(columns.SLACK * tight.allowed, least))
        # Saturation gives exactly zero for a slope that is nearly zero.
        saturated = not strict.analytic and abs(strict.numeric) <= columns.SLACK * least
        return strict if not (strict.holds or saturated) and self._is_steady(probe, strict) else None

    @cached_property
    def _is_exact(self) -> bool:
        """A forward may keep float64 while its backward drops to float32. That is measured on the plainest case."""
        point, known = self.point, self.point.copies.exact_backwards
        if self._in_float64 and (key := (self.is_finer, *weights_key(point.case))) not in known:
            backward, plainest = self.backward, point.copies.plainest
            if (point.case.sizes, point.case.values) != (plainest.sizes, plainest.values):
                plain = Point(point.copies, replace(point.case, sizes=plainest.sizes, values=plainest.values))
                backward = (
                    Backward(plain)
                    if domain.is_usable(plain) and attempt(lambda: Backward(plain).gradients)
                    else backward
                )
            runner, arrays, gradients = _side(backward, self.is_finer)
            function = functools.partial(attempt, lambda at: runner.gradients(at, backward.upstream))
            measured = effective_epsilon(
                function, runner.worth_nudging(arrays), gradients, backward.point.case.rng("eps")
            )
            is_telling = any(g.any() for g in gradients.values())  # terms may cancel to zero in any arithmetic
            known[key] = measured == EPS64 and is_telling and bool(backward.finer or not self.is_finer)
        return self._in_float64 and known[self.is_finer, *weights_key(point.case)]

    def _is_steady(self, probe: Probe, reading: Reading) -> bool:
        """Whether its error stays the same at nearby points, as that of a formula does and rounding doesn't."""

        def measure(point: Point, nudge: Callable[[Arrays], Arrays]) -> tuple[np.ndarray, np.ndarray] | None:
            near = Backward(point, nudge(self.prober.shaped(probe.upstream)))
            if not attempt(lambda: near.training_run[0]) or (self.is_finer and not near.finer):
                return None
            prober = Prober(near)
            found = Reader(prober, self.is_finer).read(prober.probe(probe.directions))
            return np.array(found.analytic), np.array(found.numeric)

        got, error = np.array(reading.analytic), np.array(reading.analytic - reading.numeric)
        return bool(columns.steady(self.point, measure, got, error, np.array(True)))


def _side(backward: Backward, finer: bool) -> tuple[Runner, Arrays, Arrays]:
    """The runner, arrays and gradients of the finer backward, or of the layer's own."""
    if finer and backward.finer:
        return backward.finer.form.runner, backward.finer.form.arrays, backward.finer.gradients
    return backward.point.runner, backward.point.arrays, backward.gradients


def least_error(backward: Backward, arithmetic: Arithmetic) -> float:
    """A derivative of size 1 that saturates may lose this much, and lose it steadily."""
    return ROUNDINGS / 2 * arithmetic.factor * arithmetic.eps * max(map(peak, backward.upstream.values()))


def _products(gradient: np.ndarray, along: np.ndarray, x: np.ndarray) -> tuple[float, float, float]:
    """Σ g·v, the norm of g·v, and that of g·(|x| + |v|) where v isn't zero. Elsewhere g may be anything."""
    total, sizes, stepped = 0.0, [], []
    flat = [array.reshape(-1) for array in (gradient, along, x)]
    for start in range(0, along.size, CHUNK):
        g, v, at = (wide(array[start : start + CHUNK]) for array in flat)
        g = g if v.all() else np.where(v != 0, g, 0.0)
        total += float(g @ v)
        sizes.append(norm(g * v))
        stepped.append(norm(g * (np.abs(at) + np.abs(v))))
    return total, norm(sizes), norm(stepped)
