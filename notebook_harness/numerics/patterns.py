"""Where the wrong elements lie, and how they are wrong, in words."""

import numpy as np

from notebook_harness.numerics.floats import wide

_FACTOR_SPREAD = 1e-3


def describe(got: np.ndarray, expected: np.ndarray, wrong: np.ndarray) -> str:
    """Completes "the output is …"."""
    return f"{_how(wide(got)[wrong], wide(expected)[wrong])} {where(wrong)}".strip()


def _how(got: np.ndarray, expected: np.ndarray) -> str:
    if np.isnan(got).all():
        return "NaN"
    if np.isinf(got).all():
        return "infinite"
    if not got.any():
        return "zero"
    with np.errstate(all="ignore"):
        factors = got / expected
        factor = float(np.median(factors))
        if got.size > 2 and np.median(np.abs(factors - factor)) < _FACTOR_SPREAD * abs(factor - 1):
            return f"off by a constant factor of {factor:.6g}"
    return "wrong"


def where(wrong: np.ndarray) -> str:
    count = int(wrong.sum())
    if count == wrong.size:
        return "throughout" if count > 1 else ""
    for axis in sorted(range(wrong.ndim), key=lambda axis: axis != wrong.ndim - 1):
        hit = np.moveaxis(wrong, axis, 0).reshape(wrong.shape[axis], -1).sum(axis=1) > 0
        filled = count >= 0.5 * hit.mean() * wrong.size
        if filled and (span := _span(hit, _slice_name(axis, wrong.ndim))):
            return span
    return "in one element" if count == 1 else f"in {count} of {wrong.size} elements"


def _slice_name(axis: int, ndim: int) -> str:
    if ndim == 1:
        return "element"
    return "column" if axis == ndim - 1 else "row" if axis == 0 else f"axis-{axis} slice"


def _span(hit: np.ndarray, name: str) -> str:
    """Words for a run of slices at either end."""
    count = int(hit.sum())
    for end, other, run in (("last", "first", hit[-count:]), ("first", "last", hit[:count])):
        if count < hit.size and run.all():
            if count == 1:
                return f"in its {end} {name} only"
            return f"in every {name} but the {other}" if count == hit.size - 1 else f"in its {end} {count} {name}s"
    return ""
