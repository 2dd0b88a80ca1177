"""Where the wrong elements lie, and how they are wrong, in words."""

import numpy as np

from notebook_harness.numerics.floats import norm, wide

#: How far values may scatter, as a share of their effect, and still count as one constant.
_SPREAD, _ROUGH_SPREAD = 5e-3, 0.1
_ENOUGH = 8


def describe(got: np.ndarray, expected: np.ndarray, wrong: np.ndarray) -> str:
    """Completes "the output is …"."""
    got, expected = wide(got), wide(expected)
    if moved := _moved(got, expected, wrong):
        return moved
    return f"{how(got[wrong], expected[wrong])} {where(wrong)}".strip()


def how(got: np.ndarray, expected: np.ndarray) -> str:
    if np.isnan(got).all():
        return "NaN"
    if np.isinf(got).all():
        return "infinite"
    if not np.isfinite(expected).any() and np.isfinite(got).all():
        return "finite, though it should be " + ("NaN," if np.isnan(expected).all() else "infinite,")
    if not got.any():
        return "zero"
    if got.size > 2 and (got == got.flat[0]).all() and not (expected == expected.flat[0]).all():
        return f"stuck at {got.flat[0]:.6g}"
    if got.size > 2:
        with np.errstate(all="ignore"):
            (factor, scatter), (offset, offset_scatter) = _constant(got / expected, 1), _constant(got - expected, 0)
        if scatter < _SPREAD and not offset_scatter < scatter:
            return f"off by a constant factor of {factor:.6g}"
        if offset_scatter < _SPREAD:
            return f"off by a constant {offset:+.4g}"
        if scatter < _ROUGH_SPREAD and got.size >= _ENOUGH:
            return f"off by a constant factor of about {1 + float(f'{factor - 1:.2g}'):.7g}"
    return "wrong"


def _constant(values: np.ndarray, neutral: float) -> tuple[float, float]:
    """The median, and the scatter round it as a share of its distance from `neutral`."""
    middle = np.median(values)
    return float(middle), float(np.quantile(np.abs(values - middle), 0.75) / np.abs(middle - neutral))


def constant_factor(got: np.ndarray, expected: np.ndarray) -> float | None:
    """The one factor that takes `expected` to `got`, if there is one."""
    with np.errstate(all="ignore"):
        factor, scatter = _constant(wide(got) / wide(expected), 1)
    return factor if scatter < _SPREAD else None


def slips(factor: float, name: str, n: int) -> set[str]:
    """The usual slips with a size, such as 1/batch, that would give this factor."""
    known = {name: n, f"1/{name}": 1 / n, f"√{name}": n**0.5, f"1/√{name}": n**-0.5}
    known |= {f"{name}/({name} − 1)": n / (n - 1), f"({name} − 1)/{name}": 1 - 1 / n} if n > 1 else {}
    return {words for words, value in known.items() if abs(factor - value) < _SPREAD * min(value, abs(value - 1))}


def _moved(got: np.ndarray, expected: np.ndarray, wrong: np.ndarray) -> str:
    """Words for right values in the wrong places."""
    if wrong.sum() < max(wrong.size / 2, 8) or not (np.isfinite(got).all() and np.isfinite(expected).all()):
        return ""
    close = _SPREAD * norm(got - expected)
    if got.ndim > 1 and got.shape[-1] == got.shape[-2] and norm(got - expected.swapaxes(-1, -2)) < close:
        return "transposed"
    return "in the wrong order" if norm(np.sort(got, None) - np.sort(expected, None)) < close else ""


def where(wrong: np.ndarray) -> str:
    count = int(wrong.sum())
    if count == wrong.size:
        return "throughout" if count > 1 else ""
    for axis in sorted(range(wrong.ndim), key=lambda axis: axis != wrong.ndim - 1):
        hit = np.moveaxis(wrong, axis, 0).reshape(wrong.shape[axis], -1).sum(axis=1) > 0
        filled = count >= 0.5 * hit.mean() * wrong.size and (count > 1 or hit[0] or hit[-1])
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
    places = np.flatnonzero(hit)
    if count == 1 and hit.size > 1:
        return f"in {name} {places[0]} only"
    steps = np.unique(np.diff(places))
    if count > 2 and steps.size == 1 and count < hit.size:
        if steps[0] == 1:
            return f"in {name}s {places[0]} to {places[-1]}"
        return f"in {name}s {places[0]}, {places[1]}, {places[2]} and so on"
    return ""
