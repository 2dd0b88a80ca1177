"""Error statistics that can be combined across cases without keeping the arrays."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from notebook_harness.numerics.floats import epsilon, finite, is_float, scale_of, smallest_normal, wide

#: Elements of a large array that are taken at a time, so that it needs no copies of its own size.
CHUNK = 2**16


@dataclass(frozen=True)
class Moments:
    count: int = 0
    mean: float = 0.0
    #: The standard deviation.
    spread: float = 0.0
    maximum: float = 0.0

    @classmethod
    def of(cls, errors: np.ndarray) -> Self:
        flat = errors.ravel()
        if not flat.size or not (maximum := float(flat.max())):
            return cls(flat.size)
        mean = float(flat.sum()) / flat.size
        centred = flat - mean
        return cls(flat.size, mean, math.sqrt(float(centred @ centred) / flat.size), maximum)

    def __add__(self, other: Self) -> Self:
        if not (self.count and other.count):
            return self if self.count else other
        count = self.count + other.count
        mine, theirs = self.count / count, other.count / count
        between = (self.mean - other.mean) * math.sqrt(mine * theirs)
        spread = math.hypot(self.spread * math.sqrt(mine), other.spread * math.sqrt(theirs), between)
        return type(self)(count, self.mean * mine + other.mean * theirs, spread, max(self.maximum, other.maximum))


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    got: float
    expected: float
    allowed: float
    error: float
    #: Error over allowed error. Above 1 is a failure.
    ratio: float


@dataclass(frozen=True)
class ErrorStats:
    absolute: Moments = Moments()
    #: Leaves out elements whose expected value is zero.
    relative: Moments = Moments()
    ulp: Moments = Moments()
    #: The element that is furthest past, or nearest to, its allowed error.
    worst: Element | None = None

    @classmethod
    def of(cls, errors: np.ndarray, expected: np.ndarray, dtype: DTypeLike, worst: Element | None) -> Self:
        size = np.abs(wide(expected))
        nonzero = (size > 0) & np.isfinite(size)
        with np.errstate(all="ignore"):
            relative, ulps = errors[nonzero] / size[nonzero], errors / ulp(size, dtype)
            return cls(Moments.of(errors), Moments.of(relative), Moments.of(ulps), worst)

    def __add__(self, other: Self) -> Self:
        worst = max(filter(None, (self.worst, other.worst)), key=lambda element: element.ratio, default=None)
        return type(self)(self.absolute + other.absolute, self.relative + other.relative, self.ulp + other.ulp, worst)


def absolute_error(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Zero where NaN meets NaN or an infinity its like, and infinite for any other non-finite value."""
    with np.errstate(all="ignore"):
        errors = np.abs(wide(got) - wide(expected))
        if not (is_float(got.dtype) or is_float(expected.dtype)):  # float64 can't tell large integers apart
            return np.where(got == expected, 0.0, np.maximum(errors, 1))
        if np.isfinite(errors).all():
            return np.asarray(errors)
        got, expected = wide(got), wide(expected)
        matched = (got == expected) | (np.isnan(got) & np.isnan(expected))
    return np.where(matched, 0.0, np.where(np.isnan(errors), np.inf, errors))


def error_ratio(errors: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """An infinite allowance marks an element that is left out."""
    with np.errstate(all="ignore"):
        ratios = np.asarray(errors / allowed)
    if np.isnan(ratios).any():
        return np.where((errors == 0) | np.isinf(allowed), 0.0, np.where(allowed > 0, ratios, np.inf))
    return ratios


def ulp(size: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """The spacing of `dtype` at each magnitude."""
    if not is_float(dtype):
        return np.ones_like(size)
    _, exponent = np.frexp(np.maximum(np.where(np.isfinite(size), size, 1), smallest_normal(dtype)))
    return np.ldexp(epsilon(dtype), exponent - 1)


def sensitivity(expected: np.ndarray, allowed: np.ndarray) -> tuple[float, float] | tuple[None, None]:
    """The smallest relative fault past the allowed error: in the whole array, and in any one element. An element
    counts there as no smaller than the array's rms. None for an array with no value but zero."""
    whole, single, rms = np.inf, 0.0, scale_of(expected)
    flat_expected, flat_allowed = expected.reshape(-1), np.broadcast_to(allowed, expected.shape).reshape(-1)
    found = False
    with np.errstate(all="ignore"):
        for start in range(0, expected.size, CHUNK):
            size, limit = np.abs(finite(flat_expected[start : start + CHUNK])), flat_allowed[start : start + CHUNK]
            found = found or bool(size.any())
            whole = min(whole, float(np.fmin.reduce(limit / size, initial=np.inf)))
            single = max(single, float(np.fmax.reduce(limit / np.maximum(size, rms), initial=0.0)))
    return (whole, single) if found else (None, None)
