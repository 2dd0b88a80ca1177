"""Finite differences along one direction, with an estimate of their own error."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from notebook_harness.numerics.floats import finite, norm, rms, wide
from notebook_harness.numerics.tolerance import per_value

#: An error this many times the rounding floor comes from curvature or a kink, not from rounding.
_ABOVE_ROUNDING = 16
_SAFETY = 8


def random_signed(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """From ±U(0.5, 1.5), so no element is too small to matter."""
    unit = rng.uniform(-1, 1, shape)
    return np.asarray(unit + np.copysign(0.5, unit))


def direction(x: np.ndarray, rng: np.random.Generator, keep_ties: bool = False) -> np.ndarray:
    """A random direction on the scale of `x`."""
    values, unit = finite(x), random_signed(x.shape, rng)
    scale = float(values.std()) or rms(values) or 1.0
    return np.asarray(np.where(np.isfinite(wide(x)), scale * (per_value(x, unit) if keep_ties else unit), 0.0))


def step_size(eps: float) -> float:
    return float(eps ** (1 / 3))


@dataclass(frozen=True)
class Slope:
    """The derivative of each output, flattened, along `direction`."""

    x: np.ndarray
    direction: np.ndarray
    eps: float
    value: np.ndarray
    error: np.ndarray
    floor: np.ndarray
    #: False for outputs that sit on a kink.
    smooth: np.ndarray

    def allowed(self, upstream: np.ndarray, gradient: np.ndarray) -> float:
        """How far upstream·slope may lie from gradient·direction, through the differences' own error."""
        rounded_step = (
            self.eps / step_size(self.eps) * norm(gradient * (np.abs(finite(self.x)) + np.abs(self.direction)))
        )
        one_sided = np.abs(upstream * self.error)[self.error > _ABOVE_ROUNDING * self.floor].sum()
        return float(_SAFETY * (norm(upstream * (self.error + self.floor)) + rounded_step) + one_sided)


def slope(
    function: Callable[[np.ndarray], np.ndarray],
    x: np.ndarray,
    y: np.ndarray,
    along: np.ndarray,
    eps: float,
    typical: np.ndarray,
) -> Slope:
    """Richardson's extrapolation of central differences at h and h/2. `y` is `function(x)`."""
    h = step_size(eps)
    estimates, bends = [], []
    for step in (h, h / 2):
        ahead, behind = (function(np.asarray(wide(x) + s * along).astype(x.dtype)) for s in (step, -step))
        estimates.append((ahead - behind) / (2 * step))
        bends.append((ahead - 2 * y + behind) / step)
    value = (4 * estimates[1] - estimates[0]) / 3
    error = np.abs(estimates[0] - estimates[1]) + np.abs(2 * bends[1] - bends[0])
    floor = eps * np.maximum(np.abs(finite(y)), typical) / h
    smooth = np.isfinite(value) & (error <= h * (np.abs(value) + rms(value)) + _ABOVE_ROUNDING * floor)
    return Slope(x, along, eps, np.where(smooth, value, 0), np.where(smooth, error, 0), floor, smooth)
