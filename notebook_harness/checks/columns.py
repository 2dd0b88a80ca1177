"""Faults in a column that is so much smaller than the rest of its rows that their tolerance hides it."""

import numpy as np

from notebook_harness.checks.evidence import Bound, Evidence, spoken
from notebook_harness.checks.sample import Sample
from notebook_harness.numerics import tolerance
from notebook_harness.numerics.floats import finite, is_float

_FEWEST_ROWS = 4
#: A column gets a bound of its own when that is this many times tighter than its rows'.
_GAIN = 16
#: Its errors may be this many times its own rounding.
_SLACK = 16
#: This nudge draws new rounding errors, and hardly changes an error in the formula.
_NUDGE, _STEADY, _TRIALS = 2.0**-7, 0.25, 8


def judge_small_columns(sample: Sample, name: str, evidence: Evidence) -> None:
    """A column may be small through cancellation, and then its error is noise of the row's size. So only an error
    that stays the same at nearby points counts."""
    got, expected = finite(sample.outputs[name]), finite(sample.ruler_outputs[name])
    if sample.case.values != "normal" or not is_float(sample.outputs[name].dtype) or got.ndim < 2:
        return
    for axis in dict.fromkeys((got.ndim - 1, 1)):  # features, and channels
        if got.size < _FEWEST_ROWS * max(got.shape[axis], 1):
            continue
        others = tuple(other for other in range(got.ndim) if other != axis)
        level = np.abs(expected).max(others, keepdims=True)
        relative = sample.arithmetic.relative_error(sample.terms(expected, sample.point))
        own = _SLACK * relative * np.maximum(level, sample.arithmetic.tiny / sample.arithmetic.eps)
        error = got - expected
        # A function that saturates, as 1 + erf(x) does, gives exactly zero for a result below its rounding.
        saturated = (got == 0) & (level < _SLACK * sample.arithmetic.eps)
        suspects = (_GAIN * own < sample.allowed[name]) & (np.abs(error) > own) & ~saturated
        if not (suspects.mean(others) >= 0.5).any():
            continue
        for trial in range(_TRIALS):
            suspects &= np.abs(_error_nearby(sample, name, trial) - error) < _STEADY * np.abs(error)
        if (wrong := suspects.mean(others, keepdims=True) >= 0.5).any():
            bound = Bound(np.where(wrong, own, sample.allowed[name]).copy)
            evidence.compare(sample, spoken(sample, name), sample.outputs[name], expected, bound, "the reference gives")
            return


def _error_nearby(sample: Sample, name: str, trial: int) -> np.ndarray:
    step = max(_NUDGE, 4 * sample.arithmetic.eps)
    near = sample.varied(tolerance.nudged(sample.inputs, step, sample.case.rng(f"columns {trial}")))
    if near.expected is None or near.expected[name].shape != sample.outputs[name].shape:
        return np.full(sample.outputs[name].shape, np.inf)
    got = finite(near.outputs[name])
    # A result that cancellation has left with a few bits may not move at all, and then neither does its error.
    stuck = (got == finite(sample.outputs[name])) & (got != 0)
    return np.where(stuck, np.inf, got - finite(near.expected[name]))
