"""The error that a right implementation may have, derived from the problem. docs/tolerances.md explains it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from notebook_harness.numerics.floats import EPS32, EPS64, finite, is_float, rms, wide

#: Named arrays: a call's inputs and weights, or its outputs, or its gradients.
Arrays = Mapping[str, np.ndarray]
Function = Callable[[Arrays], Arrays]

_TRIALS = 3
#: Roundings allowed for at the storage precision, and at the accumulator's before any sum.
_ROUNDINGS = 4
#: A step near float64's epsilon would itself be rounded away, so take this one and scale the response.
SMALLEST_STEP = 2.0**-36
#: Nudges that look for jumps, in epsilons. In half precision the large ones bend everything, and blur small jumps.
_JUMP_STEPS = (16, 16, 16, 4, 4, 2)
#: A jump is at least this many epsilons of the result's rms. It excuses an error of a few times its height.
_JUMP_SIZE, _JUMP_REACH = 1000, 4
_JITTER_TRIALS, _JITTER_STEP, _JITTER_SAFETY = 5, 2, 3
_SOURCE_SHARE, _SOURCE_STEP, SHORT_SUM = 1 / 16, 2.0**-10, 256


@dataclass(frozen=True)
class Arithmetic:
    """What a layer is entitled to: its storage epsilon, its smallest normal, and the user's factor."""

    eps: float
    tiny: float
    factor: float = 1.0

    @property
    def accumulator_eps(self) -> float:
        return min(self.eps, EPS32)

    def relative_error(self, terms: int, tied: bool = False) -> float:
        """For a sum of `terms`. Roundings cancel like a random walk, unless the values are alike."""
        growth = _ROUNDINGS + 2 * terms**0.5 + (terms / 4 if tied else 0)
        return self.factor * (_ROUNDINGS * self.eps + growth * self.accumulator_eps)


def pooled(values: np.ndarray) -> np.ndarray:
    """No element counts as smaller than its row's rms, since sums mix the errors of a row."""
    if not values.ndim or not values.size:
        return values
    with np.errstate(over="ignore"):
        return np.maximum(values, finite(np.sqrt(np.mean(values**2, axis=-1, keepdims=True))))


def allowed_error(
    expected: np.ndarray, response: np.ndarray, typical: float, relative_error: float, tiny: float
) -> np.ndarray:
    """`response` is from `conditioning`. `typical` allows for cancellation, as in 1 + erf(x)."""
    return relative_error * pooled(np.maximum(np.maximum(np.abs(finite(expected)), response), max(typical, tiny)))


def nudged(point: Arrays, step: float, rng: np.random.Generator, keep_ties: bool = False) -> dict[str, np.ndarray]:
    """Each float times 1 + step·U(−1, 1), in its own dtype. Labels and masks stay, since a layer may test `== 1`."""
    moved = dict(point)
    for name, array in point.items():
        if is_float(array.dtype) and not _is_labels(array):
            noise = per_value(array, rng.uniform(-1, 1, array.size)) if keep_ties else rng.uniform(-1, 1, array.shape)
            moved[name] = np.asarray(wide(array) * (1 + step * noise)).astype(array.dtype)
    return moved


def _is_labels(array: np.ndarray) -> bool:
    return bool(array.size) and float(array.flat[0]) in (-1, 0, 1) and bool(np.isin(wide(array), (-1, 0, 1)).all())


def per_value(array: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """One of `draws` for each element, the same one wherever the array is the same."""
    _, which = np.unique(wide(array), return_inverse=True)
    return np.asarray(draws.ravel()[which.reshape(array.shape)])


def attempt(function: Function, point: Arrays) -> Arrays:
    """No results at all, for a point that has left the function's domain."""
    try:
        return function(point)
    except Exception:
        return {}


def _nearby(function: Function, point: Arrays, at: Arrays) -> dict[str, np.ndarray]:
    """Results at a nudged point. One that is missing or has another shape says nothing, so it counts as `at`."""
    results = attempt(function, point)
    usable = {name: value for name, value in results.items() if name in at and value.shape == at[name].shape}
    return {name: wide(usable.get(name, value)) for name, value in at.items()}


def conditioning(
    function: Function, point: Arrays, results: Arrays, step: float, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """How far each result moves, per unit of relative change in the point."""
    step = max(step, SMALLEST_STEP)
    response = {name: np.zeros(value.shape) for name, value in results.items()}
    for _ in range(_TRIALS):
        for name, value in _nearby(function, nudged(point, step, rng), results).items():
            response[name] = np.maximum(response[name], np.abs(finite(value - wide(results[name]))) / step)
    return response


def jitter(
    function: Function, point: Arrays, results: Arrays, eps: float, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """A bound on the noise in each result, from how it bends under nudges of an ulp or two. A formula's error is
    smooth, and adds nothing to this."""
    noise = {name: np.zeros(value.shape) for name, value in results.items()}
    for _ in range(_JITTER_TRIALS):
        seed = rng.integers(2**32)
        above, below = (
            _nearby(function, nudged(point, sign * _JITTER_STEP * eps, np.random.default_rng(seed)), results)
            for sign in (1, -1)
        )
        for name, value in results.items():
            noise[name] = np.maximum(noise[name], np.abs(finite(above[name] + below[name] - 2 * wide(value))))
    return {name: _JITTER_SAFETY * value for name, value in noise.items()}


def few_sources(function: Function, point: Arrays, results: Arrays, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """The results that don't move when a random few of the point's elements do. Each comes from no more than
    `SHORT_SUM` of them, but for a chance of 1e-7."""
    moved = nudged(point, _SOURCE_STEP, rng)
    sparse = {name: np.where(rng.random(x.shape) < _SOURCE_SHARE, moved[name], x) for name, x in point.items()}
    found = attempt(function, sparse)
    usable = {name: value for name, value in results.items() if name in found and found[name].shape == value.shape}
    return {name: found[name] == value if name in usable else np.zeros((), bool) for name, value in results.items()}


def near_jumps(
    function: Function, point: Arrays, results: Arrays, eps: float, rng: np.random.Generator, keep_ties: bool
) -> dict[str, np.ndarray]:
    """The results that rounding alone could flip: at a threshold, a rounding or a sort."""
    return {name: leap > 0 for name, leap in leaps(function, point, results, eps, rng, keep_ties).items()}


def leaps(
    function: Function, point: Arrays, results: Arrays, eps: float, rng: np.random.Generator, keep_ties: bool
) -> dict[str, np.ndarray]:
    """How far rounding alone could throw each result that lies near a jump. It is zero for the others."""
    flagged = {name: np.zeros(value.shape, bool) for name, value in results.items()}
    reach = {name: np.zeros(value.shape) for name, value in results.items()}
    for step in _JUMP_STEPS:
        seed = rng.integers(2**32)
        above, below = (
            _nearby(function, nudged(point, sign * step * eps, np.random.default_rng(seed), keep_ties), results)
            for sign in (1, -1)
        )
        for name, value in results.items():
            floor = _JUMP_SIZE * min(eps, EPS32) * rms(value) if is_float(value.dtype) else 0
            up, down = above[name] - wide(value), below[name] - wide(value)
            flagged[name] |= np.abs(up + down) > np.maximum(np.abs(up - down) / 2, floor)
            reach[name] = np.maximum(reach[name], np.abs(finite(up)) + np.abs(finite(down)))
    # An index that flips can land anywhere.
    return {
        name: np.where(flagged[name], _JUMP_REACH * reach[name] if is_float(value.dtype) else np.inf, 0.0)
        for name, value in results.items()
    }


def effective_epsilon(function: Function, point: Arrays, rng: np.random.Generator) -> float | None:
    """The arithmetic behind a function of float64 arrays: float64's, float32's, or None if coarser still.

    Over small steps, the third difference of a smooth function is nothing but its rounding.
    """
    seed, here = rng.integers(2**32), function(point)

    def at(step: float) -> np.ndarray:
        results = _nearby(function, nudged(point, step, np.random.default_rng(seed)), here)
        floats = [finite(value) / (rms(here[n]) or 1) for n, value in results.items() if is_float(here[n].dtype)]
        return np.concatenate([np.zeros(0), *(value.ravel() for value in floats)])

    y0, y1, y2, y3 = (at(k * 1e-5) for k in range(4))
    moved = y3 != y0
    if moved.sum() < (at(1e-2) != y0).sum() / 4:
        return None
    noise = np.median(np.abs(y3 - 3 * y2 + 3 * y1 - y0)[moved]) if moved.any() else 0.0
    return EPS64 if noise < 1e-11 else EPS32
