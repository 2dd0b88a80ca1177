"""A gradient differenced element by element, to show which elements are wrong.

Most layers treat the slices along some axes apart: samples, or every element. One probe then measures an element in
each slice at once.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from notebook_harness.judging.gradients.probes import Probe, Prober
from notebook_harness.judging.gradients.readings import Reader
from notebook_harness.numerics import differences
from notebook_harness.numerics.differences import Slope

#: Probes that one gradient may cost, and the elements that all their calls may hold.
_MOST_PROBES, _MOST_ELEMENTS, _FEWEST_PROBES = 512, 2**21, 8


@dataclass(frozen=True)
class Elements:
    """On a kink, `expected` lies midway between the one-sided slopes, and `uncertainty` reaches to both."""

    #: NaN where it wasn't measured.
    expected: np.ndarray
    #: Infinite there.
    uncertainty: np.ndarray

    @property
    def unmeasured(self) -> int:
        return int(np.isinf(self.uncertainty).sum())


class _Differencer:
    def __init__(self, prober: Prober, target: str) -> None:
        self.prober, self.target = prober, target
        self.along = np.abs(prober.direction(target, prober.point.case.rng("elements")))
        self.shape = self.along.shape
        #: For each axis of the target whose slices are treated apart: that axis in each output.
        self.apart = {axis: found for axis in range(len(self.shape)) if (found := self._matching_axes(axis))}
        if any(len(set(axes)) < len(axes) for axes in zip(*self.apart.values(), strict=True)):
            self.apart = dict(list(self.apart.items())[:1])

    def _matching_axes(self, axis: int) -> tuple[int, ...]:
        """Moving some slices must move only those slices of each output, whichever they are."""
        size = self.shape[axis]
        outputs = self.prober.backward.upstream
        candidates = {name: [a for a, n in enumerate(u.shape) if n == size] for name, u in outputs.items()}
        first = self.prober.point.case.rng(f"slices {axis}").permutation(size) < size // 2
        for chosen in (first, ~first) if size > 1 else ():
            if not all(candidates.values()):
                return ()
            mask = chosen.reshape(-1, *[1] * (len(self.shape) - axis - 1))
            for name, moved in self.prober.shaped(self.prober.moved({self.target: self.along * mask})).items():
                candidates[name] = [a for a in candidates[name] if not np.compress(~chosen, moved, a).any()]
        return tuple(found[0] for found in candidates.values()) if size > 1 and all(candidates.values()) else ()

    @property
    def joint(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.apart]

    def _per_slice(self, terms: np.ndarray) -> np.ndarray:
        """Sums a value of every output over all but the axes that are apart."""
        total = np.zeros([self.shape[axis] for axis in self.apart])
        for number, piece in enumerate(self.prober.shaped(terms).values()):
            kept = [axes[number] for axes in self.apart.values()]
            total += np.moveaxis(piece, kept, range(len(kept))).reshape(*total.shape, -1).sum(-1)
        return total

    def measure(self, index: tuple[int, ...]) -> tuple[tuple[int | slice, ...], np.ndarray, np.ndarray]:
        """The elements with this index along the joint axes: their place, their values and their uncertainty."""
        at = dict(zip(self.joint, index, strict=True))
        place = tuple(at.get(axis, slice(None)) for axis in range(len(self.shape)))
        direction = np.zeros(self.shape)
        direction[place] = self.along[place]
        middle, reach = _interval(self.prober.slope({self.target: direction}))
        upstream, step = self.prober.upstream, self.along[place]
        with np.errstate(all="ignore"):
            value, uncertainty = (
                self._per_slice(upstream * middle) / step,
                self._per_slice(np.abs(upstream) * reach) / step,
            )
        return place, np.where(step > 0, value, np.nan), np.where(step > 0, uncertainty, np.inf)


def _interval(slope: Slope) -> tuple[np.ndarray, np.ndarray]:
    """Where each output's slope may lie: the middle, and the distance to the ends."""
    kinked = slope.kinked
    middle = np.where(kinked, (slope.ahead + slope.behind) / 2, slope.value)
    error = differences.SAFETY * (slope.error + slope.floor * slope.moved)
    return middle, error + np.where(kinked, np.abs(slope.ahead - slope.behind) / 2, 0.0)


def measure_elements(reader: Reader, target: str, failed: Probe | None, share: float = 1.0) -> Elements:
    """All of them, if a `share` of the budget pays for that. Else those round the one that most fails the probe."""
    prober, differencer = reader.prober, _Differencer(reader.prober, target)
    cost = prober.y.size + sum(array.size for array in prober.form.arrays.values())
    affordable = max(int(share * min(_MOST_PROBES, _MOST_ELEMENTS / cost)), _FEWEST_PROBES)
    lengths = [differencer.shape[axis] for axis in differencer.joint]
    if math.prod(lengths) <= affordable:
        indices = list(itertools.product(*map(range, lengths)))
    else:
        culprit = np.unravel_index(_most_wrong(reader, target, failed), differencer.shape)
        first = tuple(int(culprit[axis]) for axis in differencer.joint)
        drawn = prober.point.case.rng("spots").integers(lengths, size=(affordable, len(lengths))).tolist()
        # Half of the others share all but one index with it, so that a wrong row or column shows as one.
        lines = [(*first[:n], at[n], *first[n + 1 :]) for k, at in enumerate(drawn[::2]) for n in [k % len(first)]]
        indices = list(dict.fromkeys([first, *lines, *map(tuple, drawn[1::2])]))
    expected, uncertainty = np.full(differencer.shape, np.nan), np.full(differencer.shape, np.inf)
    for index in indices:
        place, expected[place], uncertainty[place] = differencer.measure(index)
    return Elements(expected, uncertainty)


def _most_wrong(reader: Reader, target: str, failed: Probe | None) -> int:
    """By bisection. By linearity, the part of the discrepancy that one half lacks, the other has."""
    if failed is None:
        return int(np.argmin(np.isfinite(np.asarray(reader.gradient(target), np.float64))))
    direction, reading = failed.directions[target], reader.read(failed)
    suspects, gap = np.flatnonzero(direction), reading.analytic - reading.numeric
    while suspects.size > 1:
        first, second = np.array_split(suspects, 2)
        along = np.zeros(direction.shape)
        along.flat[first] = direction.flat[first]
        half = reader.read(reader.prober.probe({target: along}))
        share = half.analytic - half.numeric
        suspects, gap = (first, share) if abs(share) >= abs(gap - share) else (second, gap - share)
    return int(suspects[0]) if suspects.size else 0
