"""From a failed probe to the wrong elements of a gradient, and their pattern."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from notebook_harness.checks.probes import Probe, Prober, Reading
from notebook_harness.core.runner import Runner
from notebook_harness.numerics import differences, patterns
from notebook_harness.numerics.statistics import absolute_error, error_ratio

#: A wrong gradient up to this size is differenced element by element.
_SMALL_GRADIENT = 256
#: Of a larger one, this many elements are, to see whether they are wrong alike.
_SPOT_CHECKS = 8


@dataclass(frozen=True)
class Located:
    pattern: str
    index: tuple[int, ...]
    reading: Reading
    #: "got", "expected" and "allowed". Elements that were not differenced are NaN in the last two.
    arrays: dict[str, np.ndarray] = field(repr=False)


@dataclass(frozen=True)
class Miss:
    """A probe of one target that a backward failed."""

    prober: Prober
    runner: Runner
    target: str
    probe: Probe
    reading: Reading

    def locate(self) -> Located | None:
        along = self.probe.directions[self.target]
        got = self.prober.gradient(self.runner, self.target).copy()
        expected, allowed = np.full(along.shape, np.nan), np.full(along.shape, np.nan)

        def measure(indices: np.ndarray) -> np.ndarray:
            for index in indices:
                got.flat[index], expected.flat[index], allowed.flat[index] = self._element(index)
            return np.where(np.isnan(allowed), 0, error_ratio(absolute_error(got, expected), allowed))

        small = along.size <= _SMALL_GRADIENT
        ratios = measure(np.arange(along.size) if small else self._bisect())
        index = tuple(int(i) for i in np.unravel_index(np.argmax(ratios), along.shape))
        if ratios[index] <= 1:
            return None
        sizes = self.prober.sample.case.sizes
        if small:
            pattern = patterns.describe(got, expected, ratios > 1, sizes)
        else:
            region = self._region(index)
            suspects = np.flatnonzero(np.ones(along.shape) if region is None else region)
            wrong = measure(self.prober.sample.case.rng("spots").permutation(suspects)[:_SPOT_CHECKS]) > 1
            everywhere = "throughout" if wrong.sum() >= _SPOT_CHECKS else "in several places"
            place = everywhere if region is None else patterns.where(region)
            pattern = f"{patterns.how(got[wrong], expected[wrong], sizes)} {place}"
        reading = Reading(float(got[index]), float(expected[index]), float(allowed[index]))
        return Located(pattern, index, reading, {"got": got, "expected": expected, "allowed": allowed})

    def _read(self, along: np.ndarray, settle: bool = False) -> Reading:
        return self.prober.read(self.runner, self.prober.probe({self.target: along}), settle)

    def _element(self, index: int) -> tuple[float, float, float]:
        x = self.prober.sample.ruler_point[self.target]
        along, scale = np.zeros(x.shape), float(np.abs(self.probe.directions[self.target]).max())
        along.flat[index] = scale
        reading = self._read(along)
        return reading.analytic / scale, reading.numeric / scale, reading.allowed / scale

    def _bisect(self) -> np.ndarray:
        """The element that carries most of the discrepancy. By linearity, what one half lacks the other has."""
        direction = self.probe.directions[self.target]
        suspects, gap = np.arange(direction.size), self.reading.analytic - self.reading.numeric
        while suspects.size > 1:
            first, second = np.array_split(suspects, 2)
            along = np.zeros(direction.shape)
            along.flat[first] = direction.flat[first]
            reading = self._read(along)
            share = reading.analytic - reading.numeric
            suspects, gap = (first, share) if abs(share) >= abs(gap - share) else (second, gap - share)
        return suspects

    def _region(self, index: tuple[int, ...]) -> np.ndarray | None:
        """The element, or a slice through it, outside which the gradient is right."""
        x = self.prober.sample.ruler_point[self.target]
        slices: list[Any] = [
            (*[slice(None)] * axis, index[axis]) for axis in reversed(range(x.ndim)) if 1 < x.shape[axis] < x.size
        ]
        gap = abs(self.reading.analytic - self.reading.numeric)
        for place in (index, *slices):
            region = np.zeros(x.shape, bool)
            region[place] = True
            fresh = differences.direction(x, self.prober.sample.case.rng("region"))
            rest = [self._read(along * ~region) for along in (self.probe.directions[self.target], fresh)]
            if all(reading.holds and abs(reading.analytic - reading.numeric) < gap / 4 for reading in rest):
                return region
        return None
