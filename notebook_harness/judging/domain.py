"""Which cases say nothing about a layer. Only the spec or the reference can decide that; the rest are excuses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from notebook_harness.core import sweep
from notebook_harness.core.case import Case
from notebook_harness.core.inputs import BATCH
from notebook_harness.core.layer import Refusal
from notebook_harness.core.runner import ContractError, attempt, is_raised_by_hand, raised_by_layer
from notebook_harness.cuda import session
from notebook_harness.cuda.faults import KernelError
from notebook_harness.errors import IncompleteError
from notebook_harness.judging import excuses
from notebook_harness.judging.bounds import bound, least_allowed
from notebook_harness.judging.compare import compare
from notebook_harness.judging.messages import describe_exception
from notebook_harness.judging.point import Point, same_shapes
from notebook_harness.numerics import floats, tolerance
from notebook_harness.numerics.floats import all_finite, as_type, is_float, wide

#: No epsilon matters beside inputs with a larger rms.
_SMALL = 2
#: An epsilon under a root changes the result by half of itself over the mean square. This leaves a margin.
_EPSILONS = 4
_NUDGE, _STEADY = 2.0**-7, 0.25
#: Inputs this many times larger, or as large as this, leave an epsilon behind.
_LOUDER, _LOUDER_IN_HALF, _LOUDEST = 2.0**40, 2.0**8, 2.0**12


@dataclass(frozen=True)
class Dropped:
    case: Case
    reason: str
    #: None where the reference has put the case outside the domain.
    excuse: excuses.Excuse | None = None
    #: Whether the case is one that the spec asks for and that has an answer, so that losing it weakens the verdict.
    is_a_gap: bool = False
    #: Whether the layer raised by accident, on a long axis that an independent reference takes.
    is_a_limit: bool = False


def outside(point: Point) -> str:
    """Why the reference has no usable answer here; empty if it has."""
    is_real = _is_real(point)
    if is_real and not point.has_independent_reference:
        return ""
    if error := point.reference_error:
        place = f" ({describe_exception(error)[-1].partition('  ')[0]})" if point.has_independent_reference else ""
        return f"the reference raised {_first_line(error)}{place}" if place else ""
    found = point.reference.outputs.values() if point.reference else ()
    outputs = [output for output in found if is_float(output.dtype) and output.size]
    if is_real:
        return ""
    if any(floats.peak(output) > floats.largest(point.case.dtype) for output in outputs):
        return f"the right answer overflows {point.case.dtype}"
    if (
        point.case.values == "example"
        or all(map(all_finite, outputs))
        or not all(map(all_finite, point.inputs.values()))
    ):
        return ""
    # NaN and infinity must be matched, as in log(−1) or a causal mask. From extreme values they are more likely
    # the reference's own overflow.
    extreme = point.case.is_extreme
    if _has_examples(point):  # so no range is known
        extreme = point.case.values != "normal" or any(np.isnan(output).any() for output in outputs)
    return "the reference is not finite" if extreme or not any(np.isfinite(y).any() for y in outputs) else ""


def is_nan_at_this_size(point: Point) -> bool:
    """A layer's own copy gives NaN wherever the layer does, so that can't excuse a size larger than one that works."""
    plainest = point.copies.plainest
    if point.case.values != "normal" or all(size <= plainest.sizes[name] for name, size in point.case.sizes.items()):
        return False
    outputs = point.reference.outputs if point.reference else attempt(lambda: point.outputs)
    if not any(is_float(y.dtype) and 2 * np.isnan(wide(y)).sum() > y.size for y in outputs.values()):
        return False
    plain = Point(point.copies, replace(point.case, sizes=plainest.sizes))
    return all(map(all_finite, attempt(lambda: plain.outputs).values()))


def is_usable(point: Point) -> bool:
    """For arrays that a check has made up."""
    return not (point.reference_error or outside(point))


def dropped(point: Point, is_plainest: bool) -> Dropped | None:
    """The plainest case gets no excuse for an epsilon, so that a fault that is everywhere can't pass for one."""
    case, asked_for = point.case, point.case.values == "example" or not _has_examples(point)
    if (reason := outside(point)) and (point.has_independent_reference or not is_nan_at_this_size(point)):
        unexplained = case.values == "normal" and "finite" in reason
        return Dropped(case, reason, is_a_gap=asked_for and (unexplained or point.reference_error is not None))
    if (error := _own_error(point)) and point.spec.subject.refusal(error) != Refusal.NONE:
        return Dropped(case, _first_line(error), excuses.REFUSED, asked_for)
    if error and point.spec.subject.is_recorded and not asked_for and not isinstance(error, KernelError):
        return Dropped(case, f"on values that its model never gives it, it raised {_first_line(error)}")
    if not is_plainest and _epsilon_follows_dtype(point):
        return Dropped(case, "it seems to use its dtype's epsilon; pass reference=", excuses.OWN_EPSILON, asked_for)
    return None


def dropped_if_rare(point: Point) -> Dropped | None:
    """A layer may also refuse a rare case on purpose. Any exception will do for a long axis, and for rare values that
    no independent reference takes."""
    if found := dropped(point, is_plainest=False):
        return replace(found, is_a_gap=False)
    if (error := _raised(point)) is None or isinstance(error, KernelError | ContractError):
        return None
    is_deliberate = is_raised_by_hand(error) or point.spec.subject.refusal(error) != Refusal.NONE
    is_long, is_vouched_for = sweep.is_long(point.spec, point.case), point.has_independent_reference
    if is_deliberate or (not is_vouched_for and (is_long or point.case.values != "normal")):
        return Dropped(point.case, f"it refused {point.case} ({_first_line(error)})")
    return Dropped(point.case, f"on {point.case} it raised {_first_line(error)}", is_a_limit=True) if is_long else None


def is_an_accident(point: Point, ran: Sequence[Case]) -> bool:
    """A size that `dims` lists can't be refused. And a stock part that refuses a size between sizes that work, or a
    batch, was handed the wrong shape."""
    error, case = _own_error(point), point.case
    others = [other.sizes for other in ran if other.variant == case.variant]
    if error is None or case.values != "normal":
        return False
    listed = () if point.spec.subject.is_recorded else point.spec.allowed_sizes
    if any(all(sizes[name] != case.sizes[name] for sizes in others) for name in listed):
        return True
    if point.spec.subject.refusal(error) != Refusal.BY_A_PART:
        return False
    return all(
        any(sizes[name] <= size for sizes in others) and any(sizes[name] >= size for sizes in others)
        for name, size in case.sizes.items()
        if name != BATCH
    )


def _own_error(point: Point) -> BaseException | None:
    """What the layer raises here, if no independent reference vouches for the case."""
    is_real = _is_real(point)
    if point.has_independent_reference or not point.spec.subject.may_refuse() or (not is_real and point.reference):
        return None
    return _raised(point)


def _is_real(point: Point) -> bool:
    """Whether it is a call that was recorded in a model, on the very values that it got there."""
    return point.spec.subject.is_recorded and point.case.values == "example"


def _raised(point: Point) -> BaseException | None:
    try:
        with session.using(case=point.case.id):
            _ = point.outputs
    except (Exception, SystemExit) as error:
        if not raised_by_layer(error):
            raise
        return None if isinstance(error, IncompleteError) else error
    return None


def _has_examples(point: Point) -> bool:
    given = any(argument.example is not None for argument in point.spec.arguments.values())
    return given or point.spec.subject.is_recorded


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def _epsilon_follows_dtype(point: Point) -> bool:
    """Whether the layer's float64 copy is another function here, because it adds `finfo(dtype).eps` to something.

    Such a difference, unlike rounding, stays the same at a nearby point. Unlike a fault, it is gone for larger inputs.
    """
    if point.has_independent_reference or not point.effort.measures_first or point.input_scale > _SMALL:
        return False
    with session.using(case=point.case.id):
        if point.reference is None or not _runs_alike(point):
            return False
        return any(_differs_by_epsilon(point, name) for name, y in point.outputs.items() if is_float(y.dtype))


def _runs_alike(point: Point) -> bool:
    return point.reference is not None and same_shapes(attempt(lambda: point.outputs), point.reference.outputs)


def _differs_by_epsilon(point: Point, name: str) -> bool:
    error, got = _error(point, name), wide(point.outputs[name])
    if not (np.abs(error) > least_allowed(point, name)).any():
        return False
    wrong = compare(point.outputs[name], point.finest.outputs[name], bound(point, name)).ratios() > 1
    if not (wrong.any() and np.isfinite(error[wrong]).all() and got[wrong].all()):
        return False
    rows = [np.mean(wide(x) ** 2, -1).min() for x in point.inputs.values() if is_float(x.dtype) and x.ndim and x.size]
    share = _EPSILONS * point.arithmetic.eps / max(min(rows, default=1.0), np.finfo(np.float64).tiny)
    if (np.abs(error) > share * tolerance.magnitude(point.finest.outputs[name], np.abs(got), 0.0))[wrong].any():
        return False
    near = point.with_inputs(
        tolerance.nudged(point.inputs, max(_NUDGE, 2 * point.arithmetic.eps), point.case.rng("eps"))
    )
    if (
        not _runs_alike(near)
        or np.mean((np.abs(_error(near, name) - error) < _STEADY * np.abs(error))[wrong]) < 1 - _STEADY
    ):
        return False
    factor = min(_LOUDER_IN_HALF if "16" in point.case.dtype else _LOUDER, _LOUDEST / (point.input_scale or 1))
    moving = {n: x for n, x in point.inputs.items() if is_float(x.dtype) and point.spec.arguments[n].grad}
    loud = point.with_inputs({n: as_type(np.asarray(wide(x) * factor), x.dtype) for n, x in moving.items()})
    if not (moving and _runs_alike(loud)):
        return False
    # Agreeing on nothing but zeros, as after an overflow, clears nobody.
    allowed = np.asarray(bound(loud, name).first())
    telling = allowed < np.abs(wide(loud.finest.outputs[name]))
    return bool(telling[wrong].any() and np.all((np.abs(_error(loud, name)) <= allowed)[wrong]))


def _error(point: Point, name: str) -> np.ndarray:
    return np.asarray(wide(point.outputs[name]) - wide(point.finest.outputs[name]))
