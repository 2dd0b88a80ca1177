"""Finite differences along one direction, with an estimate of their own error."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from notebook_harness.numerics.floats import EPS32, finite, norm, ordinary, rms

#: An error this many times the rounding floor comes from curvature or a kink, not from rounding.
_ABOVE_ROUNDING = 16
#: A layer may amplify its rounding this much. In float64 that is still far below any kink.
_AMPLIFIED = 4096
#: Standard deviations by which a sum of independent errors may exceed its estimate.
SAFETY = 8


def spread(x: np.ndarray) -> float:
    """The scale on which to move `x`."""
    values = ordinary(x.ravel()[:: x.size >> 16 | 1])
    return rms(values - values.mean()) or rms(values) or 1.0


def step_size(eps: float) -> float:
    """It balances rounding against curvature, in central differences."""
    return float(eps ** (1 / 3))


@dataclass(frozen=True)
class Slope:
    """The derivative of each output, flattened, along one direction. It is zero where not `smooth`."""

    step: float
    value: np.ndarray
    error: np.ndarray
    #: What rounding the outputs does to `value`.
    floor: np.ndarray
    #: False for outputs that sit on a kink, or aren't finite.
    smooth: np.ndarray
    #: The one-sided slopes, which differ on a kink.
    ahead: np.ndarray
    behind: np.ndarray

    @cached_property
    def kinked(self) -> np.ndarray:
        if self.smooth.all():
            return ~self.smooth
        return ~self.smooth & np.isfinite(self.ahead) & np.isfinite(self.behind)

    @property
    def moved(self) -> np.ndarray:
        return (self.ahead != 0) | (self.behind != 0)

    def uncertainty(self, upstream: np.ndarray) -> float:
        """Of upstream·slope. Rounding errors cancel between outputs; those of curvature may not."""
        one_sided = np.abs(upstream) @ (self.error * (self.error > _ABOVE_ROUNDING * self.floor))
        return float(SAFETY * norm(upstream * (self.error + self.floor)) + one_sided)

    def where(self, smooth: np.ndarray) -> "Slope":
        if smooth.all():
            return self
        value, error = np.where(smooth, self.value, 0), np.where(smooth, self.error, 0)
        return replace(self, value=value, error=error, smooth=self.smooth & smooth)

    def if_sum_of(self, *parts: "Slope") -> "Slope":
        """Leaves out the outputs whose slope is not the sum of its parts', taken separately."""
        errors = sum(slope.error + slope.floor for slope in (self, *parts))
        margin = SAFETY * errors + self.step * sum(np.abs(part.value) for part in parts)
        adds_up = np.abs(self.value - sum(part.value for part in parts)) <= margin
        return self.where(np.logical_and.reduce([adds_up, *(part.smooth for part in parts)]))

    def sides_add_up(self, *parts: "Slope") -> np.ndarray:
        """Whether both one-sided slopes are the sums of the parts'. They are on one kink, not where several meet."""
        margin = SAFETY * (1 + len(parts)) * self.floor + self.step**0.5 * (np.abs(self.ahead) + np.abs(self.behind))
        ahead, behind = sum(part.ahead for part in parts), sum(part.behind for part in parts)
        return np.asarray((np.abs(self.ahead - ahead) <= margin) & (np.abs(self.behind - behind) <= margin))


def slope(change: Callable[[float], np.ndarray], eps: float, h: float, size: np.ndarray) -> Slope:
    """Richardson's extrapolation of central differences at h and h/2.

    `change(t)` is how far each output moves in a step of t, and `size` the magnitude at which it is rounded.
    """
    ahead, behind, half_ahead, half_behind = map(change, (h, -h, h / 2, -h / 2))
    coarse, fine = (ahead - behind) / (2 * h), (half_ahead - half_behind) / h
    right, left = (4 * half_ahead - ahead) / h, (behind - 4 * half_behind) / h
    value, error, floor = (4 * fine - coarse) / 3, np.abs(coarse - fine) + np.abs(right - left), size * (eps / h)
    noise = np.maximum(floor, rms(floor)) * _AMPLIFIED if eps < EPS32 else floor * _ABOVE_ROUNDING
    smooth = np.isfinite(value) & (error <= step_size(eps) * (np.abs(value) + rms(value)) + noise)
    return Slope(h, value, error, floor, np.ones_like(smooth), right, left).where(smooth)


def one_sided_slope(change: Callable[[float], np.ndarray], eps: float, size: np.ndarray) -> Slope:
    """From one call, at a step so short that hardly one unit in a hundred million crosses a kink.

    It has no measure of its own error, so a reading that misses by it proves nothing.
    """
    h = eps**0.5
    value = change(h) / h
    usable = np.isfinite(value)
    value = finite(value)
    return Slope(h, value, np.zeros_like(value), size * (eps / h), usable, value, value)
