"""Cases that failed on earlier nights: how they are remembered, and run again."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from notebook_harness.core import sweep
from notebook_harness.core.case import Case
from notebook_harness.core.result import Result, Status, Table
from notebook_harness.core.spec import Spec
from notebook_harness.core.summary import Summary
from notebook_harness.errors import UsageError
from notebook_harness.validation.report import Report
from notebook_harness.validation.validate import run

_TITLE = "Cases that failed on earlier nights, replayed"
STILL_FAILING = "tonight's cases found nothing, but cases from earlier nights still fail"
_FAILING = (Status.FAILED, Status.CRASHED)
#: While this many of a check's stored cases still fail, more failures are the same unfixed fault, and aren't stored.
_ENOUGH = 64


class Replay(NamedTuple):
    check: str
    case: str
    seed: int


class _Outcome(NamedTuple):
    replay: Replay
    status: Status
    headline: str
    #: Of the run that this case was part of.
    result: Result | None = None


def with_replays(report: Report, stored: Sequence[Sequence[Any]]) -> Report:
    """A replayed case that still fails makes its check fail."""
    if not stored or report.spec is None:
        return report
    replays, covered = [Replay(*item) for item in stored], report.spec.subject.covering(report.spec)
    results = []
    for result in report.results:
        by_seed: dict[int, list[Replay]] = {}
        for replay in replays:
            if replay.check == result.check:
                by_seed.setdefault(replay.seed, []).append(replay)
        outcomes = [outcome for group in by_seed.values() for outcome in _replay(group, report, covered)]
        results.append(_merged(result, outcomes) if outcomes else result)
    report.summary = replace(report.summary, results=tuple(results))
    return report


def _replay(group: list[Replay], report: Report, covered: Spec) -> Iterator[_Outcome]:
    """Of one check and seed. They run together, which is quicker, and then alone if the check passed one over."""

    def attempt(**cases: Any) -> Result:
        assert report.spec is not None
        check, _, seed = group[0]
        spec = replace(report.spec, checks=[check], require=(), seed=seed, **cases)
        return run(spec, report.device, report.summary.target)[check]

    fitting, ordinary = [], []
    for replay in group:
        try:
            ordinary += sweep.cases(replace(covered, case=replay.case))  # an edge case gives none, and may be refused
            fitting.append(replay)
        except UsageError as error:
            yield _Outcome(replay, Status.SKIPPED, f"the spec has changed: {error}")
    together = attempt(cases=[case.id for case in ordinary]) if len(ordinary) > 1 else None
    reached = {f.case for f in together.findings} | {c.case for c in together.comparisons} if together else set()
    for replay in fitting:
        if not together or replay.case not in reached:
            alone = attempt(case=replay.case)
            yield _Outcome(replay, alone.status, alone.headline * (alone.status != Status.PASSED), alone)
        elif findings := [finding for finding in together.findings if finding.case == replay.case]:
            worst = min(findings, key=lambda finding: (bool(finding.known), finding.status not in _FAILING))
            yield _Outcome(replay, Status.XFAILED if worst.known else worst.status, worst.headline, together)
        else:
            yield _Outcome(replay, Status.PASSED, "", together)


def _merged(result: Result, outcomes: list[_Outcome]) -> Result:
    outcomes.sort(key=lambda outcome: outcome.status not in _FAILING)
    rows = tuple((o.replay.case, str(o.replay.seed), str(o.status), o.headline) for o in outcomes)
    result = replace(result, tables=(*result.tables, Table(_TITLE, ("case", "seed", "status", "finding"), rows)))
    first = next((o.result for o in outcomes if o.result and o.result.status in _FAILING), None)
    if first is None or result.status in _FAILING:
        return result
    message = f"{first.message}\n{STILL_FAILING}"
    return replace(result, status=first.status, message=message, part=first.part)


def remembered(stored: Sequence[Replay], summary: Summary) -> list[Replay]:
    """`stored`, and tonight's failures. A case that still fails on a stored seed needs no second one."""
    kept = dict.fromkeys(stored)
    for result in summary.results:
        table = next((table for table in result.tables if table.title == _TITLE), None)
        if table:
            still_failing = {case for case, _, status, _ in table.rows if status in _FAILING}
        else:  # the process died before the replays
            still_failing = {replay.case for replay in stored if replay.check == result.check}
        if len(still_failing) < _ENOUGH:
            cases = (f.case for f in result.findings if _is_case(f.case) and not f.known and f.status in _FAILING)
            kept |= {Replay(result.check, case, summary.seed): None for case in cases if case not in still_failing}
    return list(kept)


def _is_case(text: str) -> bool:
    """A finding may instead name a stored pair, or a layer of a model, which run every night anyway."""
    try:
        Case.parse(text, 0)
    except UsageError:
        return False
    return True
