"""The `reference` check."""

from collections import Counter

import numpy as np

from notebook_harness.checks.columns import judge_small_columns
from notebook_harness.checks.evidence import Evidence, bound_on, counted, spoken
from notebook_harness.checks.precision import precision_tables
from notebook_harness.checks.sample import Sample
from notebook_harness.checks.trial import Trial
from notebook_harness.core.result import Result
from notebook_harness.numerics.floats import as_type, epsilon, is_float, wide
from notebook_harness.numerics.tolerance import attempt

_NO_REFERENCE = "formula: no independent reference"


def check_reference(trial: Trial) -> Result:
    """Outputs match a float64 reference on every case: in shape, dtype and finiteness first, then in value."""
    evidence = Evidence(trial, "reference")
    for sample in trial.samples:
        with evidence.watching(sample):
            _judge(sample, evidence)
    for case in filter(lambda case: case.is_empty, trial.edge_cases):
        with evidence.watching(sample := trial.sample(case), may_refuse=True):
            _judge_shapes(sample, evidence)
    for reason, count in Counter(sample.outside_domain for sample in trial.dropped).items():
        evidence.unverified.append(f"{counted(count, 'case')} outside the layer's domain: {reason}")
    evidence.tables += [] if trial.in_a_hurry else precision_tables(trial)
    oracle = trial.oracle()
    if oracle and oracle.independent:
        return evidence.conclude(f"matches the reference on {evidence.cases_compared()}", zeros_count=True)
    evidence.unverified.append(_NO_REFERENCE)
    if not oracle or (trial.samples and not any(map(_has_finer_form, trial.samples))):
        return evidence.skip("no reference was given, and the layer has no finer float64 form to test its rounding")
    cases = evidence.cases_compared()
    return evidence.conclude(
        f"matches its own {oracle.dtype} form on {cases}, which tests rounding and not the formula"
    )


def _has_finer_form(sample: Sample) -> bool:
    if sample.oracle is None or sample.expected is None:
        return False
    return sample.oracle.independent or sample.oracle.eps < epsilon(sample.case.dtype)


def _judge_shapes(sample: Sample, evidence: Evidence) -> bool:
    got = [output.shape for output in sample.outputs.values()]
    expected = [output.shape for output in (sample.expected or sample.outputs).values()]
    if got != expected:
        shapes = [" and ".join(map(str, side)) for side in (got, expected)]
        evidence.add(sample, f"the layer gives shape {shapes[0]}, but the reference gives {shapes[1]}", kind="shape")
    return got == expected


def _judge(sample: Sample, evidence: Evidence) -> None:
    if not _judge_shapes(sample, evidence):
        return
    if sample.expected is None or not _has_finer_form(sample):
        if not all(np.isfinite(wide(output)).all() for output in sample.outputs.values()):
            evidence.unverified.append(
                "some outputs are not finite, and only a reference could say whether they should be"
            )
        return
    assert sample.oracle
    source = "the reference gives" if sample.oracle.independent else f"its {sample.oracle.dtype} form gives"
    for name, expected in sample.expected.items():
        got, subject = sample.outputs[name], spoken(sample, name)
        if wanted := _other_dtype(sample, name):
            evidence.add(sample, f"{subject} is {got.dtype}, but should be {wanted}")
        held = evidence.compare(sample, subject, got, expected, bound_on(sample, name), source)
        if held and sample.oracle.independent:
            judge_small_columns(sample, name, evidence)


def _other_dtype(sample: Sample, name: str) -> str:
    """The dtype that an output should have, if it has another."""
    got, expected, tested = (sample.outputs[name].dtype, sample.ruler_outputs[name].dtype, np.dtype(sample.case.dtype))
    if is_float(got) != is_float(expected):
        return tested.name if is_float(expected) else expected.name
    given = {array.dtype for array in sample.point.values() if is_float(array.dtype)}
    # Half-precision layers often give float32 on purpose, for a loss or a sum.
    if not is_float(got) or not given or got in given or (tested.itemsize == 2 and got == np.float32):
        return ""
    if not (sample.oracle and sample.oracle.independent):
        return tested.name if got.itemsize < tested.itemsize else ""
    narrow = attempt(sample.ruler.forward, {key: as_type(x, tested) for key, x in sample.point.items()})
    return "" if name in narrow and narrow[name].dtype == got else tested.name
