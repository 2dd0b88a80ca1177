"""Torch's norm of a single value leaves noise where the answer is a constant. A miss is judged again without that."""

from collections.abc import Callable
from dataclasses import replace

from notebook_harness.checks import CHECKS
from notebook_harness.core.result import Excused, Result, Status
from notebook_harness.cuda import session
from notebook_harness.judging import excuses
from notebook_harness.judging.validation import Validation

_CAUSE = "torch's norm of a single value leaves rounding noise where the answer is a constant"


def with_exact_norms(result: Result, validation: Validation, run: Callable[[Validation], Result]) -> Result:
    """Only if the first case that failed takes such a norm."""
    failed = {finding.case for finding in result.findings if "expected" in finding.arrays}
    if result.status != Status.FAILED or not failed or CHECKS[result.check].on_request:
        return result
    cases = [case for case in validation.runnable_cases if case.id in failed][:1]
    with session.using(log=[]):
        if not any(p.runner.ask("normalises_single_values", p.arrays) for p in map(validation.point, cases)):
            return result
    with validation.spec.subject.with_exact_norms():
        result = run(exact := validation.of(validation.spec))
    exact.close()
    return replace(result, excused=(*result.excused, Excused(excuses.QUIRK.name, _CAUSE)))
