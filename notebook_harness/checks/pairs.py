"""The `pairs` check."""

from dataclasses import replace
from typing import Any

import numpy as np

from notebook_harness.checks.evidence import Bound, Evidence, bound_on, counted, spoken
from notebook_harness.checks.sample import Sample
from notebook_harness.checks.trial import Trial
from notebook_harness.core import sweep, values
from notebook_harness.core.inputs import as_array
from notebook_harness.core.pairs import Pair
from notebook_harness.core.result import Result, Table
from notebook_harness.numerics.floats import as_type, epsilon, finite, is_float, wide

#: Values typed with fewer decimals than this are taken as exact.
_ROUNDED_DECIMALS = range(3, 13)
_PAIRS_SHOWN = 5


def check_pairs(trial: Trial) -> Result:
    """Stored inputs give the stored outputs."""
    evidence, pairs = Evidence(trial, "pairs"), trial.spec.stored_pairs
    if not pairs:
        for sample in trial.samples[:1]:
            with evidence.watching(sample, may_refuse=True):  # the other checks report a crash
                evidence.tables.append(_table(f"An example: {sample.case}", sample))
        evidence.findings.clear()
        return evidence.skip("no pairs are stored")
    for number, pair in enumerate(pairs):
        with evidence.watching(sample := _sample(trial, pair)):
            _judge(pair, sample, evidence)
            evidence.tables += [_table(pair.name, sample)] * (number < _PAIRS_SHOWN)
    return evidence.conclude(f"{counted(len(pairs), 'stored pair')} held", zeros_count=True)


def _sample(trial: Trial, pair: Pair) -> Sample:
    spec, case = trial.spec, replace(sweep.plainest(trial.spec), values="example", random_weights=False)
    like, inputs, sizes = values.draw_inputs(spec, case), {}, dict(case.sizes)
    for (name, argument), given in zip(spec.arguments.items(), pair.inputs, strict=True):
        inputs[name] = as_array(given).astype(like[name].dtype)
        sizes |= {item: n for item, n in zip(argument.shape, inputs[name].shape, strict=False) if isinstance(item, str)}
    return trial.sample(replace(case, sizes=sizes), inputs)


def _judge(pair: Pair, sample: Sample, evidence: Evidence) -> None:
    if len(sample.outputs) != len(pair.outputs):
        evidence.add(
            sample,
            f"{pair.name} stores {counted(len(pair.outputs), 'output')}, but the layer gives {len(sample.outputs)}",
        )
        return
    for (name, got), given in zip(sample.outputs.items(), pair.outputs, strict=True):
        expected = as_array(given)
        bound = _bound(pair, sample, name, given, evidence)
        evidence.compare(sample, f"{spoken(sample, name)} of {pair.name}", got, expected, bound, "the pair stores")


def _bound(pair: Pair, sample: Sample, name: str, given: Any, evidence: Evidence) -> Bound:
    size = np.abs(finite(as_array(given)))
    if not is_float(sample.outputs[name].dtype):
        return Bound(lambda: np.zeros(()))
    if pair.rtol is not None or pair.atol is not None:
        return Bound(lambda: (pair.atol or 0) + (pair.rtol or 0) * size)
    derived, stored_rounding = bound_on(sample, name, sides=2), _rounding(as_array(given))
    if np.max(stored_rounding, initial=0) > 1e-6 * np.max(size, initial=0):
        evidence.notes.append(f"{pair.name} is stored to within {np.max(stored_rounding):.0e}, which is allowed for.")
    return Bound(lambda: derived.allowed() + stored_rounding)


def _rounding(stored: np.ndarray) -> np.ndarray:
    """What the stored values lost to their dtype, or to being typed with a few decimals."""
    if not is_float(stored.dtype):
        return np.zeros(())
    lost, numbers = epsilon(stored.dtype) * np.abs(finite(stored)), finite(stored)
    for decimals in range(_ROUNDED_DECIMALS.stop if stored.dtype == np.float64 else 7):
        if np.array_equal(as_type(np.round(numbers, decimals), stored.dtype), as_type(numbers, stored.dtype)):
            return lost + 0.5 * 10.0**-decimals * (decimals in _ROUNDED_DECIMALS)
    return lost


def _table(title: str, sample: Sample) -> Table:
    rows = []
    for name, array in {**sample.point, **sample.outputs}.items():
        shown = ", ".join(f"{value:.5g}" for value in wide(array).ravel()[:8]) + ", …" * (array.size > 8)
        rows.append((name, str(array.shape), array.dtype.name, shown))
    return Table(title, ("array", "shape", "dtype", "values"), tuple(rows))
