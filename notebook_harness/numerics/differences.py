"""Finite differences along one direction, with an estimate of their own error."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from notebook_harness.numerics.floats import finite, norm, rms, wide
from notebook_harness.numerics.tolerance import per_value

#: An error this many times the rounding floor comes from curvature or a kink, not from rounding.
_ABOVE_ROUNDING = 16
SAFETY = 8


def random_signed(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """From ±U(0.5, 1.5), so no element is too small to matter."""
    unit = rng.uniform(-1, 1, shape)
    return np.asarray(unit + np.copysign(0.5, unit))


def spread(x: np.ndarray) -> float:
    """The scale on which to move `x`."""
    values = finite(x)
    return rms(values - values.mean()) or rms(values) or 1.0


def direction(x: np.ndarray, rng: np.random.Generator, keep_ties: bool = False) -> np.ndarray:
    """A random direction on the scale of `x`."""
    unit = random_signed(x.shape, rng)
    return np.asarray(spread(x) * (per_value(x, unit) if keep_ties else unit) * np.isfinite(wide(x)))


def step_size(eps: float) -> float:
    return float(eps ** (1 / 3))


@dataclass(frozen=True)
class Slope:
    """The derivative of each output, flattened, along one direction. It is zero where not `smooth`."""

    step: float
    value: np.ndarray
    error: np.ndarray
    floor: np.ndarray
    #: False for outputs that sit on a kink.
    smooth: np.ndarray

    def uncertainty(self, upstream: np.ndarray) -> float:
        """Of upstream·slope. Rounding errors cancel between outputs; those of curvature may not."""
        one_sided = np.abs(upstream * self.error)[self.error > _ABOVE_ROUNDING * self.floor].sum()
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


def slope(function: Callable[[float], np.ndarray], y: np.ndarray, eps: float, h: float, size: np.ndarray) -> Slope:
    """Richardson's extrapolation of central differences at h and h/2.

    `y` is `function(0)`, and `size` the magnitude at which each output is rounded.
    """
    ahead, behind, half_ahead, half_behind = (function(step) - y for step in (h, -h, h / 2, -h / 2))
    coarse, fine = (ahead - behind) / (2 * h), (half_ahead - half_behind) / h
    value = (4 * fine - coarse) / 3
    error = np.abs(coarse - fine) + np.abs(4 * (half_ahead + half_behind) - (ahead + behind)) / h
    floor = size * (eps / h)
    smooth = np.isfinite(value) & (error <= step_size(eps) * (np.abs(value) + rms(value)) + _ABOVE_ROUNDING * floor)
    return Slope(h, value, error, floor, np.ones_like(smooth)).where(smooth)
