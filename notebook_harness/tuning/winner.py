"""Puts candidates through the full validation, the cheapest first, until one passes."""

from dataclasses import replace

from notebook_harness.core import sweep
from notebook_harness.core.case import Case
from notebook_harness.core.result import Status
from notebook_harness.core.spec import Spec
from notebook_harness.tuning.layer import KernelLayer
from notebook_harness.tuning.measurement import Verdict
from notebook_harness.tuning.plan import Planner
from notebook_harness.tuning.results import Row, Search
from notebook_harness.validation.report import Report
from notebook_harness.validation.validate import validate

_MOST_VALIDATIONS = 5


def find_winner(search: Search, planner: Planner, device: str) -> Search:
    """Each candidate first meets the cases that sank those before it, which is quicker than all the checks."""
    tuning, failed = planner.tuning, list[Report]()
    unverified = [] if search.on_gpu else ["speed: never ran on a GPU"]
    unverified += dict.fromkeys(row.measurement.reason for row in search.candidates if row.measurement.reason)
    for row in search.candidates:
        if not (specs := KernelLayer(planner.plan(row.configuration)).specs()):
            why = "validation is off" if tuning.validation is False else "the kernel has no input to vary"
            return replace(search, chosen=row, unverified=[*unverified, f"other values and sizes: {why}"])
        if (report := _replay(failed, specs[-1], device)) is None:
            if len(failed) == _MOST_VALIDATIONS:
                break
            report = validate(specs[0], device=device)
            if not report.ok and len(specs) > 1:
                report = validate(specs[1], device=device)
            if report.ok:
                chosen = replace(row, measurement=replace(row.measurement, valid=True))
                unverified += [] if specs[0].size_names else ["other sizes: shapes= was not given"]
                unverified += ["the other candidates, on other values and sizes"] if len(search.candidates) > 1 else []
                return replace(_with(search, row, chosen), chosen=chosen, report=report, unverified=unverified)
            failed.append(report)
        search = _with(search, row, _rejected(row, report))
    return replace(search, report=failed[0] if failed else None, unverified=unverified)


def _with(search: Search, old: Row, new: Row) -> Search:
    return replace(search, rows=[new if row is old else row for row in search.rows])


def _replay(failed: list[Report], spec: Spec, device: str) -> Report | None:
    """A report, if this spec fails where an earlier one did."""
    own = {(tuple(case.sizes.items()), case.values, case.variant): case for case in sweep.cases(spec)}
    for result in (result for report in failed for result in report.failures[:1]):
        for finding in sorted((f for f in result.findings if f.case), key=lambda f: f.size)[:1]:
            sank = Case.parse(finding.case, spec.seed)
            if case := own.get((tuple(sank.sizes.items()), sank.values, sank.variant)):
                report = validate(spec, device=device, checks=[result.check], case=case.id)
                if any(failure.status != Status.INCOMPLETE for failure in report.failures):
                    return report
    return None


def _rejected(row: Row, report: Report) -> Row:
    worst = min(report.failures, key=lambda result: result.status == Status.INCOMPLETE, default=None)
    if worst is None or worst.status == Status.INCOMPLETE:
        status = Verdict.INCOMPLETE
    else:
        by_sanitizer = worst.check == "gpu" or any(".cu" in f.kind or "<source>" in f.kind for f in worst.findings)
        status = Verdict.FINDING if by_sanitizer else Verdict.WRONG
    lines = [line for line in (worst.message if worst else report.summary.verdict).split("\n") if "rerun:" not in line]
    reason, kind = "in the full validation, " + "\n".join(lines), f"validation {worst and worst.check}"
    return replace(row, measurement=replace(row.measurement, status=status, reason=reason, kind=kind, valid=False))
