"""Faults in a column that is so much smaller than the rest of its array that their bound hides it."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from notebook_harness.judging.compare import Bound, Compared, compare
from notebook_harness.judging.point import Point
from notebook_harness.numerics import tolerance
from notebook_harness.numerics.floats import finite, is_float
from notebook_harness.numerics.tolerance import Arrays

_FEWEST_ROWS = 4
#: An error counts as a column's own if it is this many times that column's rounding.
SLACK = 16
#: This nudge draws new rounding errors, and changes an error in the formula by less than `_STEADY` of itself.
_NUDGE, _STEADY, _NUDGES = 2.0**-7, 0.25, 8

#: Gives what the layer gives at a nearby point, and what it should; None if either is missing there. Its second
#: argument nudges any other arrays that the result depends on.
Measure = Callable[[Point, Callable[[Arrays], Arrays]], tuple[np.ndarray, np.ndarray] | None]


def column_axes(shape: tuple[int, ...], is_weight: bool) -> Iterator[tuple[int, ...]]:
    """For features, for channels, and for a weight's rows: the axes that run along a column."""
    size = int(np.prod(shape))
    for axis in dict.fromkeys((len(shape) - 1, 1, *([0] if is_weight else []))):
        if 0 <= axis < len(shape) and (size >= _FEWEST_ROWS * max(shape[axis], 1) or (is_weight and len(shape) == 1)):
            yield tuple(other for other in range(len(shape)) if other != axis)


def steady(point: Point, measure: Measure, got: np.ndarray, error: np.ndarray, suspects: np.ndarray) -> np.ndarray:
    """The suspects whose error stays the same at nearby points, as that of a formula does and rounding doesn't.

    In bfloat16 a short step may leave a result as it was, and a long one may change a steep function. Both are tried.
    """
    found = np.zeros_like(suspects)
    for step in sorted({_NUDGE, max(_NUDGE, 4 * point.arithmetic.eps)}):
        found = found | _steady(point, measure, got, error, suspects & ~found, step)
    return found


def _steady(
    point: Point, measure: Measure, got: np.ndarray, error: np.ndarray, suspects: np.ndarray, step: float
) -> np.ndarray:
    for number in range(_NUDGES):
        if not suspects.any():
            break
        nudge = functools.partial(tolerance.nudged, step=step, rng=point.case.rng(f"steady {number}"))
        found = measure(point.with_inputs(nudge(point.inputs)), nudge)
        if found is None or found[0].shape != got.shape:
            return np.zeros_like(suspects)
        near, expected = map(finite, found)
        # A result that cancellation has left with a few bits may not move at all, and then neither does its error.
        stuck = (near == got) & (got != 0) & (expected != got - error)
        suspects = suspects & ~stuck & (np.abs(near - expected - error) < _STEADY * np.abs(error))
    return suspects


def with_small_columns(point: Point, name: str, compared: Compared, measure: Measure, least: float = 0.0) -> Compared:
    """A comparison that has passed, or in its place one that some small column fails.

    A column may be small through cancellation, and then its error is noise of the array's size. So only a steady
    error counts, and one under `least` only if it is a large share of its column.
    """
    wanted = compared.ok and point.has_ordinary_values and point.effort.measures_first
    if not (wanted and is_float(compared.got.dtype) and compared.record.ratio):
        return compared
    got, expected, arithmetic = finite(compared.got), finite(compared.expected), point.arithmetic
    error, relative = got - expected, arithmetic.relative_error(point.most_terms(expected, point.arrays))
    for along in column_axes(got.shape, name in point.runner.weights):
        level = np.abs(expected).max(along, keepdims=True)
        own = np.maximum(np.maximum(SLACK * relative * level, np.minimum(least, level / 4)), arithmetic.tiny)
        suspects = np.abs(error) > own
        if not suspects.any():
            continue
        # A function that saturates, as 1 + erf(x) does, gives exactly zero for a result below its rounding.
        suspects &= (own < compared.allowed) & ((got != 0) | (level >= SLACK * max(arithmetic.eps, least)))
        suspects = steady(point, measure, got, error, suspects & (suspects.mean(along, keepdims=True) >= 0.5))
        if (wrong := suspects.mean(along, keepdims=True) >= 0.5).any():
            tighter = Bound(np.where(wrong, own, compared.allowed).copy)
            return compare(compared.got, compared.expected, tighter, compared.record.case, compared.record.subject)
    return compared
