"""The search space: which configurations there are, and in what order they are tried."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from notebook_harness.core.inputs import as_dtype
from notebook_harness.errors import UsageError

Value = bool | int | float | str
Configuration = dict[str, Value]
Parameters = dict[str, list[Value]]

#: Combinations that one search looks through, and configurations that it can hold.
MOST_COMBINATIONS, MOST_CONFIGURATIONS = 1_000_000, 100_000


def checked_parameters(given: object) -> Parameters:
    if not isinstance(given, Mapping) or not given:
        raise UsageError('the search space is empty: parameters must map names to values, as in {"TILE": [8, 16]}')
    parameters = {}
    for name, values in given.items():
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise UsageError(f"a parameter's name must be usable as a macro, such as TILE; got {name!r}")
        listed = values if isinstance(values, Iterable) and not isinstance(values, str | type) else [values]
        listed = list(itertools.islice(listed, MOST_COMBINATIONS + 1))
        if not listed:
            raise UsageError(f"the search space is empty: parameter {name} has no values")
        if len(listed) > MOST_COMBINATIONS:
            raise UsageError(f"parameter {name} has more than {MOST_COMBINATIONS:,} values, which is the limit")
        plain = list(dict.fromkeys(_plain(name, value) for value in listed))
        parameters[name] = sorted(plain, key=str) if isinstance(values, set | frozenset) else plain
    return parameters


def _plain(name: str, value: Any) -> Value:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, np.dtype) or str(value).startswith(("torch.", "<class 'numpy.", "<class 'ml_dtypes.")):
        return as_dtype(value).name
    if isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise UsageError(f"parameter {name} has the value {value!r}; values are finite numbers, strings or dtypes")


def combinations(parameters: Parameters) -> int:
    return math.prod(map(len, parameters.values()))


def configurations(
    parameters: Parameters, allows: Callable[[Configuration], bool], sample: int | None, seed: int | None
) -> list[Configuration]:
    """In the order of the product; with a seed, shuffled, so that a larger sample extends a smaller one."""
    total = combinations(parameters)
    too_large = "Pass sample= to try some of them, or remove values."
    if seed is None and total > MOST_COMBINATIONS:
        raise UsageError(f"the space has {total:,} combinations, and the limit is {MOST_COMBINATIONS:,}. {too_large}")
    indices = range(total) if seed is None else itertools.islice(_shuffled(total, seed), MOST_COMBINATIONS)
    allowed = filter(allows, (_at(index, parameters) for index in indices))
    found = list(itertools.islice(allowed, min(sample or total, MOST_CONFIGURATIONS + 1)))
    if len(found) > MOST_CONFIGURATIONS:
        raise UsageError(f"a search holds at most {MOST_CONFIGURATIONS:,} configurations. {too_large}")
    if not found:
        tried = f"{total:,}" if total <= MOST_COMBINATIONS else f"{MOST_COMBINATIONS:,} sampled"
        raise UsageError(f"the search space is empty: the restrictions rule out all {tried} combinations")
    return found


def _at(index: int, parameters: Parameters) -> Configuration:
    chosen = {}
    for name, values in reversed(parameters.items()):
        index, position = divmod(index, len(values))
        chosen[name] = values[position]
    return dict(reversed(chosen.items()))


def _shuffled(total: int, seed: int) -> Iterator[int]:
    """Fisher-Yates, storing only the entries that have moved. `random` takes totals past 2⁶⁴, which NumPy doesn't."""
    rng = random.Random(seed)
    moved: dict[int, int] = {}
    for position in range(total):
        other = rng.randrange(position, total)
        yield moved.get(other, other)
        moved[other] = moved.get(position, position)
