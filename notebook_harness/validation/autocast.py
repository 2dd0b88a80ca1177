"""Autocast excuses its own rounding and nothing else, so a layer that passes under it is judged again without it."""

from collections.abc import Callable
from dataclasses import replace

from notebook_harness.core.result import Result, Status
from notebook_harness.core.spec import Spec, UnderAutocast
from notebook_harness.judging.point import Point, same_shapes
from notebook_harness.judging.validation import Validation
from notebook_harness.numerics.floats import as_type, epsilon, is_float
from notebook_harness.numerics.tolerance import nudged

#: The others compare bits, or one run with another like it.
_CHECKS = ("reference", "batch", "differential", "sequence")
#: In epsilons.
_UNHELD = 1 / 32


def also_without_it(result: Result, validation: Validation, run: Callable[[Validation], Result]) -> Result:
    """Only where the precision was found. One that the spec declares may stand for more than autocast."""
    spec, check = validation.spec, result.check
    if not (check in _CHECKS and result.status == Status.PASSED and isinstance(spec.precision, UnderAutocast)):
        return result
    with spec.subject.without_autocast():
        other = _at_its_dtypes_precision(validation)
        found = run(other) if other else None
    if other:
        other.close()
    if found and found.status == Status.FAILED:
        return replace(found, message=f"with autocast turned off, {found.message}")
    if other and found and found.status == Status.PASSED and other.spec.reference is spec.reference:
        return replace(
            result, notes=(*result.notes, "It holds with autocast turned off too, to the dtype's precision.")
        )
    gap = f"{check}: errors finer than {spec.precision}, since it or its reference rounds so without autocast too"
    return replace(result, unverified=(*result.unverified, gap))


def _at_its_dtypes_precision(validation: Validation) -> Validation | None:
    """None if the layer doesn't run so, or casts to a coarser type by hand."""

    def changed(spec: Spec) -> Spec:
        return replace(spec, precision=None)

    other = validation.of(validation.spec.mapped(changed))
    if other.points and _rounds_as_autocast_does(other.points[0], str(validation.spec.precision)):
        other = other.of(other.spec.mapped(lambda spec: replace(spec, reference=None)))
    for point in {point.case.dtype: point for point in reversed(other.points)}.values():
        used = point.runner.ask("float_types", point.arrays)
        if not used or max(map(epsilon, used)) > epsilon(point.case.dtype):
            return None
    return other


def _rounds_as_autocast_does(point: Point, dtype: str) -> bool:
    """Whether the reference does: then most of its outputs ignore a nudge that `dtype` can't hold."""
    if not (point.has_independent_reference and (form := point.reference)):
        return False
    floats = {name: x for name, x in point.inputs.items() if is_float(x.dtype)} or form.runner.weights
    held = {name: as_type(as_type(x, dtype), form.arrays[name].dtype) for name, x in floats.items()}
    first, second = (
        form.at({**form.arrays, **x}) for x in (held, nudged(held, _UNHELD * epsilon(dtype), point.case.rng("held")))
    )
    moving = (y[y != 0] == second[name][y != 0] for name, y in first.items() if is_float(y.dtype))
    return same_shapes(first, second) and any(2 * same.sum() > same.size for same in moving)
