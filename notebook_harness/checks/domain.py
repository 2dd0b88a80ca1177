"""Which cases say nothing about a layer."""

import numpy as np

from notebook_harness.checks.sample import Sample
from notebook_harness.core.case import Case
from notebook_harness.core.inputs import BATCH
from notebook_harness.cuda import session
from notebook_harness.numerics import tolerance
from notebook_harness.numerics.floats import as_type, is_float, wide

#: No epsilon matters beside inputs with a larger rms.
_SMALL = 2
_NUDGE, _STEADY = 2.0**-7, 0.25
#: Inputs this many times larger leave an epsilon behind.
_LOUDER, _LOUDER_IN_HALF = 2.0**40, 2.0**8


def is_accident(sample: Sample, ran: list[Case]) -> bool:
    """A layer's own float64 copy may set the limits of its sizes. Between sizes that work, an exception is a crash."""
    error, case = sample.oracle_error, sample.case
    if error is None or (sample.oracle and sample.oracle.independent) or sample.subject.layer.is_refusal(error):
        return False
    others = [other.sizes for other in ran if other.variant == case.variant]
    return case.values == "normal" and all(
        any(sizes[name] <= size for sizes in others) and any(sizes[name] >= size for sizes in others)
        for name, size in case.sizes.items()
        if name != BATCH
    )


def epsilon_follows_dtype(sample: Sample) -> bool:
    """Whether the layer's float64 copy is another function here, because it adds `finfo(dtype).eps` to something.

    Such a difference, unlike rounding, stays the same at a nearby point. Unlike a fault, it is gone for larger inputs.
    """
    if sample.oracle is None or sample.oracle.independent or sample.expected is None or sample.input_scale > _SMALL:
        return False
    try:
        with session.using(case=sample.case.id):
            return any(_differs_by_epsilon(sample, name) for name, y in sample.outputs.items() if is_float(y.dtype))
    except (Exception, SystemExit):  # the checks report it
        return False


def _differs_by_epsilon(sample: Sample, name: str) -> bool:
    error, got = _error(sample, name), wide(sample.outputs[name])
    wrong = np.abs(error) > sample.allowed[name]
    if not (wrong.any() and np.isfinite(error[wrong]).all() and got[wrong].all()):
        return False
    step = max(_NUDGE, 2 * sample.arithmetic.eps)
    near = sample.varied(tolerance.nudged(sample.inputs, step, sample.case.rng("epsilon")))
    if np.mean((np.abs(_error(near, name) - error) < _STEADY * np.abs(error))[wrong]) < 1 - _STEADY:
        return False
    factor = min(_LOUDER_IN_HALF if "16" in sample.case.dtype else _LOUDER, 2**12 / (sample.input_scale or 1))
    moving = {n: x for n, x in sample.inputs.items() if is_float(x.dtype) and sample.spec.arguments[n].grad}
    loud = sample.varied({n: as_type(np.asarray(wide(x) * factor), x.dtype) for n, x in moving.items()})
    # Agreeing on nothing but zeros, as after an overflow, clears nobody.
    telling = loud.allowed[name] < np.abs(wide(loud.ruler_outputs[name]))
    return bool(moving and telling[wrong].any() and np.all((np.abs(_error(loud, name)) <= loud.allowed[name])[wrong]))


def _error(sample: Sample, name: str) -> np.ndarray:
    return np.asarray(wide(sample.outputs[name]) - wide(sample.ruler_outputs[name]))
