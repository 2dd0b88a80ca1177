"""Cases that failed on earlier nights: how they are remembered, and run again."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from notebook_harness.core.case import Case
from notebook_harness.core.result import Result, Status, Table
from notebook_harness.core.spec import Spec
from notebook_harness.core.summary import Summary
from notebook_harness.errors import UsageError
from notebook_harness.validation.report import Report
from notebook_harness.validation.validate import run

_TITLE = "Cases that failed on earlier nights, replayed"
_FAILING = (Status.FAILED, Status.CRASHED)
#: While this many of a check's stored cases still fail, more failures are the same unfixed fault, and aren't stored.
_ENOUGH = 64


class Replay(NamedTuple):
    check: str
    case: str
    seed: int


def with_replays(report: Report, stored: Sequence[Sequence[Any]]) -> Report:
    """A replayed case that still fails makes its check fail."""
    assert report.spec is not None
    replays, results = [Replay(*item) for item in stored], []
    for result in report.results:
        mine = [replay for replay in replays if replay.check == result.check]
        outcomes = [(replay, _run(replay, report.spec, report.device, report.summary.target)) for replay in mine]
        results.append(_merged(result, outcomes) if outcomes else result)
    report.summary = replace(report.summary, results=tuple(results))
    return report


def _run(replay: Replay, spec: Spec, device: str | None, target: str) -> Result:
    try:
        narrowed = replace(spec, checks=[replay.check], require=(), case=replay.case, seed=replay.seed)
        return run(narrowed, device, target)[replay.check]
    except UsageError as error:
        return Result(replay.check, Status.SKIPPED, f"the spec has changed: {error}")


def _merged(result: Result, outcomes: list[tuple[Replay, Result]]) -> Result:
    rows = [(replay.case, str(replay.seed), str(found.status), found.headline) for replay, found in outcomes]
    rows.sort(key=lambda row: row[2] not in _FAILING)
    result = replace(result, tables=(*result.tables, Table(_TITLE, ("case", "seed", "status", "finding"), tuple(rows))))
    failing = [found for _, found in outcomes if found.status in _FAILING]
    if not failing or result.status in _FAILING:
        return result
    first = failing[0]
    count = f"tonight's cases found nothing, but {len(failing)} of {len(outcomes)} from earlier nights still fail"
    return replace(result, status=first.status, message=f"{first.message}\n{count}", part=first.part)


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
