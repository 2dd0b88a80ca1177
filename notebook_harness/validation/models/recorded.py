"""A call that was recorded in a model, as a validation of that one point."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from notebook_harness.core.case import Case
from notebook_harness.core.inputs import Input
from notebook_harness.core.layer import Layer
from notebook_harness.core.result import Finding, Result, Status
from notebook_harness.core.runner import attempt
from notebook_harness.core.spec import Spec
from notebook_harness.judging.backward import backward_at
from notebook_harness.judging.batch_axes import Batching
from notebook_harness.judging.effort import FULL, QUICK, Effort
from notebook_harness.judging.validation import Recording, Validation
from notebook_harness.numerics.floats import epsilon, is_float, is_quantised

#: A model has too many layers to give any but the small ones full effort. This is in elements of their arrays.
SMALL = 2**15
#: From this size on, a value stands for minus infinity.
_MASKING = 1e4


def is_mask(array: np.ndarray) -> bool:
    """It takes two values at most, so it may be a switch, with no meaning between them."""
    return not array.size or bool(((array == array.min()) | (array == array.max())).all())


def variable(inputs: Mapping[str, np.ndarray]) -> list[str]:
    """The float inputs that may be moved a little. Masks and single settings may not."""
    return [
        n
        for number, (n, x) in enumerate(inputs.items())
        if is_float(x.dtype) and x.size and not (number and is_mask(x))
    ]


def coarsest(layer: Layer, inputs: Mapping[str, np.ndarray], *others: np.dtype) -> str:
    """The float type whose rounding the call is entitled to. `others` are those of its outputs, say."""
    arrays = (*(inputs[name] for name in variable(inputs)), *layer.named_weights().values())
    dtypes = [
        dtype for dtype in (*(array.dtype for array in arrays), *others) if is_float(dtype) and not is_quantised(dtype)
    ]
    return max(dtypes, key=epsilon, default=np.dtype("float32")).name


def recorded_spec(layer: Layer, inputs: Mapping[str, np.ndarray], dtype: str, **options: Any) -> Spec:
    moving = variable(inputs)
    examples = {name: Input(x.shape, x.dtype, grad=name in moving, example=x) for name, x in inputs.items()}
    return Spec(layer, examples, dtypes=[dtype], case=Case({}, dtype, "example").id, **options)


def with_differentiable_settings(spec: Spec) -> Spec:
    """A temperature takes as few values as a mask does. It is differentiated if the layer gives it a gradient."""

    def moving(names: Collection[str]) -> Spec:
        items = zip(spec.keywords, spec.arguments.items(), strict=True)
        return replace(spec, inputs={key: replace(a, grad=True) if name in names else a for key, (name, a) in items})

    if not (settings := [name for name, a in spec.arguments.items() if not a.grad and _is_no_switch(a.example)]):
        return spec
    trial = Validation(moving(settings), recording=Recording(QUICK))
    given = attempt(lambda: backward_at(trial.point(trial.cases[0])).gradients)
    return moving([name for name in settings if name in given])


def _is_no_switch(array: np.ndarray | None) -> bool:
    if array is None or not (is_float(array.dtype) and array.size):
        return False
    return all(0 < abs(value) < _MASKING and abs(value) != 1 for value in (float(array.min()), float(array.max())))


def chosen_by_the_layer(layer: Layer, inputs: Mapping[str, np.ndarray], dtype: str) -> tuple[str, ...]:
    """What goes unverified if a call's outputs are of a coarser type than anything that it was given."""
    is_coarser = variable(inputs) and epsilon(dtype) > epsilon(coarsest(layer, inputs))
    return (f"errors finer than {dtype}, which a layer returns for finer inputs",) if is_coarser else ()


def validation_of(
    spec: Spec, batching: Batching | None = None, reference_eps: float | None = None, if_small: Effort = FULL
) -> Validation:
    examples = (argument.example for argument in spec.arguments.values() if argument.example is not None)
    elements = sum(array.size for array in (*examples, *spec.subject.named_weights().values()))
    return Validation(spec, recording=Recording(if_small if elements <= SMALL else QUICK, batching, reference_eps))


def as_a_part(result: Result) -> Result:
    """What a model's report keeps of one layer's result. A layer with nothing to compare is left to its parent."""
    if result.status == Status.XFAILED and result.verifies:
        gaps = tuple(f"{result.check}: {used.cause}" for used in result.excused)
        result = replace(result, status=Status.PASSED, unverified=(*result.unverified, *gaps))
    if result.status == Status.INCOMPLETE and not result.findings and result.comparisons:
        result = replace(skipped(result.check, result.headline, unverified=True), comparisons=result.comparisons)
    worst = sorted(result.comparisons, key=lambda c: (not c.is_blind, c.ratio))[-1:]
    findings = tuple(
        replace(finding, arrays=finding.arrays if finding.size <= SMALL else {}) for finding in result.findings[:1]
    )
    return replace(
        result, comparisons=tuple(worst), findings=findings, tables=(), agreements=(), listings=(), error_map=None
    )


def starting_a_nan(check: str) -> Result:
    headline = "it gives NaN for inputs that hold none, and the model's output has NaN too"
    return Result(check, Status.FAILED, headline, findings=(Finding(Status.FAILED, headline),))


def skipped(check: str, reason: str, unverified: bool = False) -> Result:
    """`unverified` if the check should have applied."""
    return Result(check, Status.SKIPPED, reason, unverified=(f"{check}: {reason}",) if unverified else ())
