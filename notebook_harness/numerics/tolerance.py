"""The error that a right implementation may have, derived from the problem. docs/tolerances.md explains it."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from notebook_harness.numerics.floats import (
    EPS32,
    EPS64,
    all_finite,
    finite,
    is_float,
    is_quantised,
    norm,
    ordinary,
    scale_of,
    wide,
)
from notebook_harness.numerics.noise import factors, per_value

#: Named arrays: a call's inputs and weights, or its outputs, or its gradients.
Arrays = Mapping[str, np.ndarray]
#: It gives no results at all for arrays that have left its domain.
Function = Callable[[Arrays], Arrays]

#: Roundings allowed for at the storage precision, and at the accumulator's before any sum.
ROUNDINGS = 4
#: A step near float64's epsilon would itself be rounded away, so take this one and scale the response.
SMALLEST_STEP = 2.0**-36
#: Fewer elements than this are too few to stand for each other's errors.
_POOL = 4
#: A sum of more terms than this holds one of a random sixteenth of the elements, but for a chance of 1e-7.
SHORT_SUM, _SIXTEENTH = 256, 1 / 16
#: The share of inputs whose nudge counts the terms of longer sums, and the margin on that count.
_SPARSE, _COUNT_MARGIN = 2.0**-12, 4
_SOURCE_STEP = 2.0**-10
_NOISE_SAMPLES, _NOISE_STEP, _FLOAT64_NOISE = 12, 1e-5, 1e-11
#: A change is a jump if it is this many times the nudge, relative to its array, and this many times its mirror's.
_LARGE_RESPONSE, _ONE_SIDED = 32, 64
#: Finding the ties in a larger array would cost more than many calls.
_SORTED = 2**20


@dataclass(frozen=True)
class Arithmetic:
    """What a layer is entitled to: its storage epsilon, its smallest normal, and the user's factor."""

    eps: float
    tiny: float
    factor: float = 1.0
    #: Whether sums are kept in the storage type, even where that is narrower than float32.
    narrow_sums: bool = False

    def relative_error(self, terms: int | np.ndarray, tied: bool = False) -> float | np.ndarray:
        """For a sum of `terms`. Roundings cancel like a random walk, unless the values are alike."""
        growth = ROUNDINGS + 2 * terms**0.5 + (terms / 4 if tied else 0)
        return self.factor * (ROUNDINGS * self.eps + growth * (self.eps if self.narrow_sums else min(self.eps, EPS32)))


def pooled(values: np.ndarray) -> np.ndarray:
    """No element counts as smaller than its row's rms, since sums mix the errors of a row. Short rows pool together."""
    if values.size < 2:
        return values
    first = next((a for a in reversed(range(values.ndim)) if math.prod(values.shape[a:]) >= _POOL), 0)
    rows = ordinary(values).reshape(*values.shape[:first], -1)
    levels = np.sqrt(np.einsum("...i,...i->...", rows, rows) / rows.shape[-1])
    return np.maximum(values, levels.reshape(*values.shape[:first], *[1] * (values.ndim - first)))


def magnitude(expected: np.ndarray, response: np.ndarray | float, floor: float) -> np.ndarray:
    """The size at which each element is rounded. `response` is from `conditioning`."""
    size = np.asarray(np.abs(finite(expected)))
    return pooled(np.maximum(np.maximum(size, response, out=size), floor, out=size))


def nudged(arrays: Arrays, step: float, rng: np.random.Generator, keep_ties: bool = False) -> dict[str, np.ndarray]:
    """Each float times 1 + step·U(−1, 1), in its own dtype. Labels and masks stay, since a layer may test `== 1`."""
    moved = dict(arrays)
    for name, array in arrays.items():
        if is_float(array.dtype) and not _is_labels(array):
            tied = keep_ties and array.size <= _SORTED
            noise = per_value(array, factors((array.size,), step, rng)) if tied else factors(array.shape, step, rng)
            noise *= array if array.dtype == np.float64 else wide(array)
            moved[name] = noise.astype(array.dtype, copy=False)
    return moved


def _is_labels(array: np.ndarray) -> bool:
    return bool(array.size) and float(array.flat[0]) in (-1, 0, 1) and bool(np.isin(wide(array), (-1, 0, 1)).all())


def _changes(function: Function, arrays: Arrays, results: Arrays) -> dict[str, np.ndarray]:
    """From `results` to those at `arrays`. One that is missing or not finite says nothing, and counts as no change."""
    found = function(arrays)
    return {
        name: np.asarray(finite(wide(found[name]) - wide(old)))
        if name in found and found[name].shape == old.shape
        else np.zeros(old.shape)
        for name, old in results.items()
    }


def conditioning(
    function: Function, arrays: Arrays, results: Arrays, step: float, rng: np.random.Generator, nudges: int
) -> dict[str, np.ndarray]:
    """How far each result moves, per unit of relative change in the arrays."""
    return next(itertools.islice(responses(function, arrays, results, step, rng), nudges - 1, None))


def responses(
    function: Function,
    arrays: Arrays,
    results: Arrays,
    step: float,
    rng: np.random.Generator,
    jumps: dict[str, np.ndarray] | None = None,
    keep_ties: bool = False,
) -> Iterator[dict[str, np.ndarray]]:
    """The `conditioning` after one nudge, after two, and so on.

    A large change that the opposite nudge doesn't mirror is a jump. Given `jumps`, its height goes there instead.
    """
    step = max(step, SMALLEST_STEP)
    largest: dict[str, np.ndarray] = {}
    while True:
        same_draws = copy.deepcopy(rng)
        sizes = {
            name: np.abs(c, out=c)
            for name, c in _changes(function, nudged(arrays, step, rng, keep_ties), results).items()
        }
        large = (
            {name: size > _LARGE_RESPONSE * step * scale_of(results[name]) for name, size in sizes.items()}
            if jumps is not None
            else {}
        )
        if jumps is not None and any(mask.any() for mask in large.values()):
            for name, mirrored in _changes(function, nudged(arrays, -step, same_draws, keep_ties), results).items():
                jumped = large[name] & (sizes[name] > _ONE_SIDED * np.abs(mirrored))
                jumps[name] = np.maximum(jumps.get(name, 0.0), sizes[name] * jumped)
                np.copyto(sizes[name], np.abs(mirrored), where=jumped)
        for name, size in sizes.items():
            size /= step
            largest[name] = np.maximum(largest.get(name, size), size, out=size)
        yield dict(largest)


def bends(
    function: Function,
    arrays: Arrays,
    results: Arrays,
    steps: Sequence[tuple[float, float]],
    rng: np.random.Generator,
    keep_ties: bool,
    most: Mapping[str, float] | None = None,
) -> dict[str, np.ndarray]:
    """How far each result is from straight, between a nudge and its opposite: at a jump, the jump's height.

    Each of `steps` is a nudge's size and a weight, and the largest weighted bend counts, none as more than
    `most`. An integer result that changes at all bends without limit, since an index that flips can land anywhere.
    An 8-bit one is a quantised value, and bends as far as it moves.
    """
    found = {name: np.zeros(result.shape) for name, result in results.items()}
    for step, weight in steps:
        seed = rng.integers(2**32)
        up, down = (
            _changes(function, nudged(arrays, sign * step, np.random.default_rng(seed), keep_ties), results)
            for sign in (1, -1)
        )
        for name, result in results.items():
            if is_float(result.dtype):
                found[name] = np.maximum(
                    found[name], weight * np.abs(up[name] + down[name]).clip(0, (most or {}).get(name))
                )
            elif is_quantised(result.dtype):
                found[name] = np.maximum.reduce([found[name], np.abs(up[name]), np.abs(down[name])])
            else:
                found[name] = np.where((up[name] != 0) | (down[name] != 0), np.inf, found[name])
    return found


def counted_terms(
    function: Function, arrays: Arrays, results: Arrays, most: Mapping[str, int], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """How many terms each result sums, up to `most`, from which results stay put when a random few elements move."""
    moved = nudged(arrays, _SOURCE_STEP, rng)

    def unmoved(share: float) -> dict[str, np.ndarray]:
        found = function({n: np.where(rng.random(x.shape, np.float32) < share, moved[n], x) for n, x in arrays.items()})
        usable = {name for name, y in results.items() if name in found and found[name].shape == y.shape}
        return {name: found[name] == y if name in usable else np.zeros(y.shape, bool) for name, y in results.items()}

    short, terms = unmoved(_SIXTEENTH), {}
    sparse = short if all(mask.all() for mask in short.values()) else unmoved(_SPARSE)
    for name, result in results.items():
        # A zero that stays put may be a long sum behind a ReLU.
        telling, longest = wide(result) != 0, float(most[name])
        long = telling & ~short[name]
        if long.sum() * _SPARSE >= 1 and (still := sparse[name][long].mean()) > 0.1:
            longest = min(longest, max(SHORT_SUM, -_COUNT_MARGIN * math.log(still) / _SPARSE))
        terms[name] = np.where(telling & short[name], min(SHORT_SUM, longest), longest)
    return terms


def nonlinearity(function: Function, arrays: Arrays, results: Arrays, step: float, rng: np.random.Generator) -> float:
    """How much the float results bend between a nudge and its opposite, as a share of how much they move."""
    seed, floats = rng.integers(2**32), {name: y for name, y in results.items() if is_float(y.dtype)}
    up, down = (
        _changes(function, nudged(arrays, sign * step, np.random.default_rng(seed)), floats) for sign in (1, -1)
    )
    moves = {name: norm(ordinary(up[name] - down[name])) for name in floats}
    return max((norm(ordinary(up[name] + down[name])) / moved for name, moved in moves.items() if moved), default=0.0)


def changes_by_factors(
    function: Function, arrays: Arrays, results: Arrays, name: str, by: Sequence[float]
) -> list[float]:
    """How far the results move, taken together, when one array is multiplied by each factor. NaN where that
    leaves the domain."""
    found = (function({**arrays, name: np.asarray(arrays[name] * factor)}) for factor in by)
    return [
        norm([norm(wide(new[key]) - wide(y)) for key, y in results.items()])
        if all(key in new and new[key].shape == y.shape and all_finite(new[key]) for key, y in results.items())
        else math.nan
        for new in found
    ]


def effective_epsilon(function: Function, arrays: Arrays, results: Arrays, rng: np.random.Generator) -> float | None:
    """The arithmetic behind a function of float64 arrays: float64's, float32's, or None if coarser still.

    Over small steps, the third difference of a smooth function is nothing but its rounding. That of one float32
    number is often zero, so a small result is tried along several directions.
    """
    floats = {name: y for name, y in results.items() if is_float(y.dtype) and y.size}
    seeds = rng.integers(2**32, size=math.ceil(_NOISE_SAMPLES / min((y.size for y in floats.values()), default=1)))

    def change(step: float) -> list[np.ndarray]:
        each = [_changes(function, nudged(arrays, step, np.random.default_rng(seed)), floats) for seed in seeds]
        return [
            np.concatenate([found[name].ravel()[:: y.size >> 16 | 1] for found in each]) for name, y in floats.items()
        ]

    def noise(step: float) -> tuple[float, list[np.ndarray]]:
        first, second, third = (change(k * step) for k in (1, 2, 3))
        sides = zip(floats.values(), first, second, third, strict=True)
        levels = [
            np.quantile(np.abs(c - 3 * b + 3 * a)[c != 0], 0.75) / (scale_of(y) or 1) for y, a, b, c in sides if c.any()
        ]
        return float(max(levels, default=0.0)), third

    level, changes = noise(_NOISE_STEP)
    moved = sum(map(np.count_nonzero, changes))
    if 4 * moved < sum(found.size for found in changes) and 4 * moved < sum(map(np.count_nonzero, change(1e-2))):
        return None
    # The kinks that a deep network crosses look like noise too, but fade faster than the step does.
    return EPS64 if level < _FLOAT64_NOISE or 0 < noise(_NOISE_STEP / 32)[0] < level / 32 else EPS32
