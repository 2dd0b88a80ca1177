"""Cases for the triggers of rare faults. Unlike those of the sweep, they go only through the checks of values."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from notebook_harness.core import sweep
from notebook_harness.core.case import Case
from notebook_harness.core.inputs import BATCH, Input, Sizes
from notebook_harness.core.sizes import at_least, elements, settled
from notebook_harness.core.spec import Spec
from notebook_harness.core.values import follows_the_case, is_drawn_integer, is_mask_or_bytes

#: Squares overflow float16 from 256 on, and −10,000 is a common stand-in for −inf.
_LOUD_IN_HALF = ("scale100", "scale400", "scale4000", "offset-1000")
#: A fault that needs one loud value far from another shows, but for a small chance, among so many.
_ENOUGH_DRAWS = 64
#: So many inputs are each zeroed alone.
_ZEROED_ALONE = 4
#: Standard-normal values, or uniform ones in their place, cover a narrower range well enough.
_WIDE_RANGE = 8
#: Sizes of a head or a tile, for which launchers have special paths.
_ROUND_SIZES = (16, 64, 128, 512)
#: The shorter lengths at which a long axis's work is measured.
_RUNGS = (32, 128, 512, 2048)
#: A grid's y and z axes hold 65,535, and 16 bits count to that. An output may be a window shorter than its input.
_TALL_BATCH, _LONG_AXIS = 65_537, 65_601


def of_values(spec: Spec) -> list[Case]:
    """Zeros, large values in half precision, the ends of declared ranges, round sizes, and skewed indices."""
    plain, found = sweep.plainest(spec), []
    swept = [plain.sizes, *sweep.swept_sizes(spec)]
    most_indices = max(swept, key=lambda sizes: _indices(spec, sizes))
    roomy = _with_enough_draws(spec, swept)
    round_sizes = sweep.sized(spec, _ROUND_SIZES)
    for dtype in spec.tested_dtypes:
        for values in _kinds(spec, dtype):
            found.append(
                Case(roomy if values.startswith("scale") else plain.sizes, dtype, values, plain.random_weights)
            )
        like = replace(plain, dtype=dtype, values="zero-rows")
        found += [replace(like, sizes=sizes) for sizes in sweep.spanning(spec, swept) if _floats(spec)]
        found += [replace(like, sizes=sizes, values="normal") for sizes in round_sizes if sizes not in swept]
        found += [replace(like, sizes=most_indices, values="skewed")] if _indices(spec, most_indices) > 1 else []
    return [replace(case, seed=spec.seed) for case in found]


def _with_enough_draws(spec: Spec, swept: list[Sizes]) -> Sizes:
    """The plainest sizes, or if those hold few values, a larger batch of them."""
    taller = [sizes for sizes in swept if {**sizes, BATCH: 0} == {**swept[0], BATCH: 0}]
    return next((sizes for sizes in taller if elements(spec, sizes) >= _ENOUGH_DRAWS), swept[0])


def _floats(spec: Spec) -> list[Input]:
    return list(filter(follows_the_case, spec.arguments.values()))


def _indices(spec: Spec, sizes: Sizes) -> int:
    drawn = [argument for argument in spec.arguments.values() if is_drawn_integer(argument)]
    return sum(math.prod(a.shape_for(sizes)) for a in drawn if a.bounds_for(sizes)[1] > 2)


def _kinds(spec: Spec, dtype: str) -> Iterator[str]:
    floats, is_half = _floats(spec), "16" in dtype
    if floats:
        yield from ("zeros", "zero-rows", *(_LOUD_IN_HALF if is_half else ()))
    elif any(map(is_mask_or_bytes, spec.arguments.values())):
        yield "zero-rows"
    if len(floats) > 1:
        yield from (f"zeros{number}" for number in range(min(len(floats), _ZEROED_ALONE)))
        yield "opposite100" if is_half else "opposite1000"
    ends = [(argument.low, argument.high) for argument in floats]
    spans = [high - low for low, high in ends if isinstance(low, int | float) and isinstance(high, int | float)]
    has_bytes = any(is_drawn_integer(a) and a.dtype == "int8" for a in spec.arguments.values())
    if has_bytes or any(_WIDE_RANGE < span < math.inf for span in spans):
        yield "range"
    for side, kind in enumerate(("range-low", "range-high")):
        if has_bytes or any(pair[side] not in (None, math.inf, -math.inf) for pair in ends):
            yield kind


@dataclass(frozen=True)
class LongAxis:
    name: str
    case: Case
    #: The same case, with that axis shorter.
    rungs: tuple[Case, ...]


def long_axes(spec: Spec, name: str, dtype: str) -> Iterator[LongAxis]:
    """Ways to take one axis past 65,536, best first. The other axes may have to be longer than 1 to mean anything."""
    plain = replace(sweep.plainest(spec), dtype=dtype, values="normal")
    smallest, small = (settled(spec, wish) for wish in (dict.fromkeys(spec.size_names, 1), sweep.small_sizes(spec)))
    for others in filter(None, (small, smallest) if name == BATCH else (smallest, small)):
        if longest := at_least(spec, others, name, _TALL_BATCH if name == BATCH else _LONG_AXIS):
            shorter = (at_least(spec, others, name, rung) for rung in _RUNGS)
            rungs = {sizes[name]: sizes for sizes in shorter if sizes and sizes[name] < longest[name]}
            yield LongAxis(name, replace(plain, sizes=longest), tuple(replace(plain, sizes=s) for s in rungs.values()))


def empty_axes(spec: Spec) -> dict[str, Case]:
    """By name. A size that bounds some values can't be zero."""
    plain = replace(sweep.plainest(spec), values="normal")
    bounds = {bound for argument in spec.arguments.values() for bound in (argument.low, argument.high)}
    emptied = {name: {**plain.sizes, name: 0} for name in spec.size_names if name not in bounds}
    return {name: replace(plain, sizes=sizes) for name, sizes in emptied.items() if spec.allows(sizes)}
