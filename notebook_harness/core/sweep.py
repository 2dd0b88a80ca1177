"""Which cases to run: one thing is swept at a time, under a budget on size."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from notebook_harness.core.case import Case
from notebook_harness.core.inputs import BATCH, Sizes
from notebook_harness.core.sizes import elements, from_upward, settled
from notebook_harness.core.spec import Spec
from notebook_harness.core.values import untrained_state
from notebook_harness.errors import UsageError

#: Elements over all inputs. It gives way to sizes that the spec itself asks for.
_BUDGET = 2**15
#: Starting sizes, all different so that swapped axes show. The second row is for when the first is too big.
_BASE_BATCH, _BASE_SIZES, _SMALL_SIZES = 4, (19, 13, 10, 7, 9, 6, 11, 5), (3, 5, 2, 6, 7, 9, 10, 11)
_SQUARE_SIZE = 8
#: Round a warp, a usual block and the largest block, and one long axis.
_SWEPT_SIZES = (1, 3, 31, 32, 33, 255, 256, 257, 1023, 1024, 1025, 4099)
_SWEPT_BATCHES = (1, 3, 33, 257, 1025)
#: Work grows no faster than the batch, so wide samples still get these batches, within this many elements.
_BATCH_BUDGETS = {33: 2**18, 257: 2**17}
#: Extreme values are also tried on an axis that spans several warps and tiles.
_SPANNING_SIZE = 257
_LARGEST_EXTRA, _EXTRA_TRIES = 300, 20
_LONG = 2**16
#: Where `where` rules these sizes out, the next allowed ones that are no power of two are tried as well.
_ODD_SIZES = (3, 33, 257, 1025)
_FULL_VALUES = (
    "offset+1000",
    "offset-1000",
    "offset+10",
    "scale1e-08",
    "scale0.01",
    "scale10",
    "scale100",
    "scale10000",
)
_HALF_VALUES = ("offset+10", "offset-30", "scale0.01", "scale10")


def cases(spec: Spec) -> list[Case]:
    """Every ordinary case, the plainest first."""
    if spec.case is not None:
        return [] if edge_case(spec) else [_chosen(spec, spec.case)]
    if spec.cases is not None:
        return [_chosen(spec, text) for text in spec.cases]
    found = {
        case.id: replace(case, seed=spec.seed)
        for name in ("", *spec.variants)
        for case in _variant_cases(spec.variant(name), name, spec.tested_dtypes if spec.dtypes else None)
    }
    return [*found.values(), *_extra_cases(spec, list(found.values()))]


def _extra_cases(spec: Spec, usual: list[Case]) -> Iterator[Case]:
    """Unlike the usual ones, these vary everything at once."""
    rng, seen = np.random.default_rng([spec.seed, 1]), {case.id for case in usual}
    models = list({(c.variant, c.dtype, c.values): c for c in usual if c.values != "example"}.values())
    for _ in range(spec.extra_cases):
        for _ in range(_EXTRA_TRIES):
            model = models[rng.integers(len(models))]
            variant = spec.variant(model.variant)
            wish = {
                name: int(rng.choice(variant.allowed_sizes.get(name) or [round(_LARGEST_EXTRA ** rng.random())]))
                for name in variant.size_names
            }
            sizes = settled(variant, wish)
            if sizes is None or 0 in sizes.values() or elements(variant, sizes) > _budget(variant, model.sizes):
                continue
            if (case := replace(model, sizes=sizes)).id not in seen:
                seen.add(case.id)
                yield case
                break


def swept_sizes(spec: Spec) -> list[dict[str, int]]:
    return list(_swept_sizes(spec, _base_sizes(spec)))


def sized(spec: Spec, sizes: Sequence[int]) -> list[dict[str, int]]:
    """Each name but the batch at each of these, where the spec and the budget allow that, with the others small."""
    small, budget = settled(spec, small_sizes(spec)) or _base_sizes(spec), _budget(spec, _base_sizes(spec))
    wishes = ({**small, name: size} for name in spec.size_names if name != BATCH for size in sizes)
    return [wish for wish in wishes if spec.allows(wish) and elements(spec, wish) <= budget]


def extremes(spec: Spec, like: Case, swept: list[Sizes]) -> list[Case]:
    """Cases that are as unlike one as can be: in each size, among those `swept`, and in their values."""
    ends = [pick(swept, key=operator.itemgetter(name)) for name in spec.size_names if swept for pick in (max, min)]
    names = [name for name in spec.size_names if name != BATCH][-2:]
    swapped = {**like.sizes, **{a: like.sizes[b] for a, b in zip(names, names[::-1], strict=True)}}
    ends += [swapped] if swapped != like.sizes and spec.allows(swapped) else []  # for a cache keyed on their product
    found = [replace(like, sizes=sizes, values="normal") for sizes in ends]
    found += [replace(like, values=values) for values in ("scale10", "scale0.01")]
    return list({case.id: case for case in found if case.id != like.id}.values())


def edge_case(spec: Spec) -> Case | None:
    """The one case that the spec asks for, if a layer may refuse it: an empty batch, or a long axis."""
    chosen = None if spec.case is None else _chosen(spec, spec.case)
    return chosen if chosen and (chosen.is_empty or is_long(spec, chosen)) else None


def is_long(spec: Spec, case: Case) -> bool:
    """On an axis that the spec doesn't list the sizes of."""
    listed = spec.variant(case.variant).allowed_sizes
    return any(size > _LONG and name not in listed for name, size in case.sizes.items())


def plainest(spec: Spec) -> Case:
    """The first case of the full sweep, whichever case the spec asks for."""
    return replace(next(_variant_cases(spec, "", None)), seed=spec.seed)


def _chosen(spec: Spec, text: str) -> Case:
    case = Case.parse(text, spec.seed)
    variant = spec.variant(case.variant)
    if set(case.sizes) != set(variant.size_names) or not variant.allows(case.sizes):
        names = ", ".join(variant.size_names) or "none"
        raise UsageError(f"case {text!r} doesn't fit {spec.title}: check its sizes ({names}), dims and where")
    return case


def _variant_cases(spec: Spec, variant: str, dtypes: list[str] | None) -> Iterator[Case]:
    base = _base_sizes(spec)
    weights, frozen = spec.subject.named_weights(), spec.subject.frozen_weights()
    trainable = [weight for name, weight in weights.items() if name not in frozen]
    # Weights that are all ones or all zeros hide faults, so then the sweep runs with random ones.
    untrained = bool(untrained_state(spec, spec.subject))
    randomise = untrained or any(weight.size and (weight == weight.flat[0]).all() for weight in trainable)
    infinite = ["infinite"] if any(argument.low == -math.inf for argument in spec.arguments.values()) else []
    examples = [argument.example is not None for argument in spec.arguments.values()]
    for dtype in dtypes if dtypes and not spec.dtypes else spec.tested_dtypes:
        plain = Case(base, dtype, "normal", randomise, variant)
        if any(examples):
            yield replace(plain, values="example", random_weights=False)
        yield plain
        if trainable or untrained:
            yield replace(plain, random_weights=not randomise)
        far = () if variant else _HALF_VALUES if "16" in dtype else _FULL_VALUES
        yield from (replace(plain, values=values) for values in ("negative", "ties", *infinite, *far))
        swept = list(_swept_sizes(spec, base))
        yield from (replace(plain, sizes=sizes) for sizes in swept)
        for sizes in spanning(spec, [base, *swept]) if far else ():
            yield replace(plain, sizes=sizes, values="scale10" if "16" in dtype else "scale1000")


def spanning(spec: Spec, swept: Sequence[Sizes]) -> list[Sizes]:
    """Of the plainest sizes and those swept, the one whose last name spans several warps and tiles, if any does."""
    last = [name for name in spec.size_names if name != BATCH][-1:]
    found = [(sizes[n], sizes) for n in last for sizes in swept if swept[0][n] < sizes[n] <= _SPANNING_SIZE]
    return [max(found, key=operator.itemgetter(0))[1]] if found else []


def _starting_sizes(spec: Spec, batch: int, others: tuple[int, ...]) -> dict[str, int]:
    pool = itertools.cycle(others)
    return {name: batch if name == BATCH else next(pool) for name in spec.size_names}


def small_sizes(spec: Spec) -> dict[str, int]:
    return _starting_sizes(spec, 2, _SMALL_SIZES)


def _base_sizes(spec: Spec) -> dict[str, int]:
    wishes = [_starting_sizes(spec, _BASE_BATCH, pool) for pool in (_BASE_SIZES, _SMALL_SIZES)]
    found = [sizes for wish in wishes if (sizes := settled(spec, wish)) is not None]
    if not found:
        raise UsageError("found no sizes that satisfy where=. List some that do in dims=.")
    return next((sizes for sizes in found if elements(spec, sizes) <= _BUDGET // 4), found[-1])


def _budget(spec: Spec, base: Sizes) -> int:
    return max(_BUDGET, 2 * elements(spec, base))


def _swept_sizes(spec: Spec, base: dict[str, int]) -> Iterator[dict[str, int]]:
    budget = _budget(spec, base)
    for name in spec.size_names:
        usual = _SWEPT_BATCHES if name == BATCH else _SWEPT_SIZES
        listed = spec.allowed_sizes.get(name, [])
        asked = listed if len(listed) <= len(_SWEPT_SIZES) else []
        for size in filter(None, asked or usual):
            found = [sizes for rest in (base, small_sizes(spec)) if (sizes := settled(spec, rest, name, size))]
            # Beside a long axis the others stay small, which keeps a product of two axes cheap.
            found = found[-1:] if size > 2 * max(_BASE_SIZES) else found
            affordable = [sizes for sizes in found if elements(spec, sizes) <= budget]
            tall = _BATCH_BUDGETS.get(size, 0) if name == BATCH else 0
            yield from affordable[:1] or [sizes for sizes in found[-1:] if asked or elements(spec, sizes) <= tall]
        if not listed:
            yield from (sizes for sizes in _odd_multiples(spec, base, name) if elements(spec, sizes) <= budget)
    # Code that tells axes apart by their sizes goes wrong only when those are equal.
    square = dict.fromkeys(base, _SQUARE_SIZE)
    if len(base) > 1 and spec.allows(square) and elements(spec, square) <= budget:
        yield square


def _odd_multiples(spec: Spec, base: Sizes, name: str) -> Iterator[dict[str, int]]:
    """The sizes nearest to the usual ones that a rule such as n % 8 == 0 allows are all powers of two."""
    for size in _ODD_SIZES if spec.where else ():
        others = (size > 2 * max(_BASE_SIZES) and settled(spec, small_sizes(spec))) or base
        if not spec.allows({**others, name: size}):
            uneven = (sizes for sizes in from_upward(spec, others, name, size) if sizes[name].bit_count() > 1)
            yield from itertools.islice(uneven, 1)
