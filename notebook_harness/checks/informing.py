"""What the checks that only inform share."""

from dataclasses import replace

from notebook_harness.checks.evidence import Evidence
from notebook_harness.core.result import Result, Status


def informed(evidence: Evidence, message: str) -> Result:
    """A pass with no comparison behind it, unless there are findings."""
    result = evidence.skip(message)
    return replace(result, status=Status.PASSED) if result.status == Status.SKIPPED else result


def left_to_others(error: BaseException) -> str:
    return f"the layer raised {type(error).__name__}, which is for the other checks to judge"
