"""The `pairs` check."""

from dataclasses import replace
from functools import partial

import numpy as np

from notebook_harness.core import sweep, values
from notebook_harness.core.inputs import as_array
from notebook_harness.core.pairs import Pair
from notebook_harness.core.result import Result, Table
from notebook_harness.judging import columns, excuses, stored
from notebook_harness.judging.bounds import bound, unmeasured
from notebook_harness.judging.compare import EXACT, Bound, compare
from notebook_harness.judging.messages import counted, spoken
from notebook_harness.judging.point import Point
from notebook_harness.judging.results import ResultBuilder
from notebook_harness.judging.validation import Validation
from notebook_harness.numerics.floats import EPS32, epsilon, identical, is_float, is_quantised, wide

_PAIRS_SHOWN = 5
_STORES = "the pair stores"


def check_pairs(validation: Validation) -> Result:
    """Stored inputs give the stored outputs."""
    builder, pairs = ResultBuilder(validation, "pairs"), validation.spec.stored_pairs
    if not pairs:
        for point in validation.points[:1]:
            with builder.catching(point, may_refuse=True):  # the other checks report a crash
                builder.tables.append(_table(f"An example: {point.case}", point))
        builder.findings.clear()
        return builder.skip("no pairs are stored")
    for number, pair in enumerate(pairs):
        with builder.catching(point := _point(validation, pair)):
            _judge(pair, point, builder)
            if number < _PAIRS_SHOWN:
                builder.tables.append(_table(pair.name, point))
    return builder.conclude(f"{counted(len(pairs), 'stored pair')} held", zeros_count=True)


def _point(validation: Validation, pair: Pair) -> Point:
    spec, case = validation.spec, replace(sweep.plainest(validation.spec), values="example", random_weights=False)
    like, inputs, sizes = values.draw_inputs(spec, case), {}, dict(case.sizes)
    for (name, argument), given in zip(spec.arguments.items(), pair.inputs, strict=True):
        inputs[name] = as_array(given).astype(like[name].dtype)
        sizes |= {item: n for item, n in zip(argument.shape, inputs[name].shape, strict=False) if isinstance(item, str)}
    return validation.point(replace(case, sizes=sizes), inputs)


def _judge(pair: Pair, point: Point, builder: ResultBuilder) -> None:
    if len(point.outputs) != len(pair.outputs):
        builder.add(
            point,
            f"{pair.name} stores {counted(len(pair.outputs), 'output')}, but the layer gives {len(point.outputs)}",
        )
        return
    if point.reference is None:  # then the layer's own outputs must not size its bound
        point.stored = {
            name: y
            for name, y in zip(point.outputs, map(as_array, pair.outputs), strict=True)
            if y.shape == point.outputs[name].shape
        }
    for (name, got), given in zip(point.outputs.items(), pair.outputs, strict=True):
        expected = as_array(given)
        if pair.rtol is None and pair.atol is None:
            limit = _float_bound(point, name, expected) if is_float(got.dtype) else EXACT
            if is_quantised(got.dtype) and _is_unrounded(expected, got):  # only the layer has rounded to 8 bits
                limit = bound(point, name) if is_float(got.dtype) else unmeasured(point, expected).mapped(_plus_a_half)
            if stored.half_a_digit(expected):
                builder.excuse(excuses.STORED_DIGITS, elements=expected.size)
        else:
            limit = stored.declared(expected, got.dtype, pair.rtol or 0, pair.atol or 0)
        subject = f"{spoken(name)} of {pair.name}"
        if (
            got.shape != expected.shape
            or pair.rtol is not None
            or pair.atol is not None
            or not _is_finer(expected, got)
        ):
            builder.compare(point, subject, got, expected, limit, _STORES)
            continue
        compared, nearby = (
            compare(got, expected, limit, point.case.id, subject),
            partial(_nearby, point, name, expected),
        )
        builder.keep(point, columns.with_small_columns(point, name, compared, nearby), _STORES)


def _float_bound(point: Point, name: str, expected: np.ndarray) -> Bound:
    """People type inputs that lie on a threshold. So in full precision, a jump counts only where rounding is seen to
    cross one: between the layer and its float64 copy, or between the pair and an independent reference."""
    limit = stored.with_its_rounding(bound(point, name).times(2), expected)
    got, strict = point.outputs[name], limit.without(excuses.JUMP)
    if point.arithmetic.eps > EPS32 or got.shape != expected.shape or point.finest is not point.reference:
        return limit
    sides = [(got, point.float64_copy or point.finest)]
    sides += [(expected, point.finest)] if point.has_independent_reference else []
    return strict if all(compare(y, form.outputs[name], strict).ok for y, form in sides) else limit


def _plus_a_half(allowed: np.ndarray) -> np.ndarray:
    return allowed + 0.5


def _is_unrounded(expected: np.ndarray, got: np.ndarray) -> bool:
    return is_float(expected.dtype) and not identical(wide(expected.astype(got.dtype)), wide(expected))


def _is_finer(expected: np.ndarray, got: np.ndarray) -> bool:
    """Otherwise a small column may hold the noise of whatever computed it, which can't be run again."""
    floats = is_float(expected.dtype) and is_float(got.dtype)
    return floats and epsilon(expected.dtype) < epsilon(got.dtype) and not stored.half_a_digit(expected)


def _nearby(
    point: Point, name: str, expected: np.ndarray, near: Point, _: object
) -> tuple[np.ndarray, np.ndarray] | None:
    """Nothing is stored there, so the stored values move as the reference does."""
    if not (point.reference and near.reference):
        return None
    return near.outputs[name], wide(expected) + near.reference.outputs[name] - point.reference.outputs[name]


def _table(title: str, point: Point) -> Table:
    rows = []
    for name, array in {**point.arrays, **point.outputs}.items():
        shown = ", ".join(f"{value:.5g}" for value in wide(array.flat[:8])) + (", …" if array.size > 8 else "")
        rows.append((name, str(array.shape), array.dtype.name, shown))
    return Table(title, ("array", "shape", "dtype", "values"), tuple(rows))
