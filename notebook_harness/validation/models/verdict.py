"""From the results of every layer to one result per check. The deepest failing part gets the blame."""

import fnmatch
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from notebook_harness.core.result import Excused, Result, Status
from notebook_harness.core.summary import PartSummary
from notebook_harness.judging.messages import counted, some_of
from notebook_harness.judging.validation import rerun_line
from notebook_harness.validation.models.spec import ModelSpec

_WORST_FIRST = (Status.CRASHED, Status.FAILED, Status.INCOMPLETE, Status.XFAILED)
_DIAGNOSED = 3
#: By check: a reason, or reasons by layer name or class.
Expected = Mapping[str, str | Mapping[str, str]]


def label(part: PartSummary) -> str:
    return f"{part.name} ({part.kind})" if part.name else f"{part.kind} itself"


def assign_blame(
    parts: Sequence[PartSummary], expect: Expected, without_known: Collection[str] = ()
) -> list[PartSummary]:
    """`parts` come in the order of their calls, each before its own. A bad result's `part` then names its cause.

    Those named in `without_known` were judged with their parts' known failures taken out, which then excuse nothing.
    """
    done: list[PartSummary] = []
    for part in reversed(parts):
        inner = list(itertools.takewhile(lambda other: other.depth > part.depth, reversed(done)))  # noqa: B023
        bad = [r for other in inner for r in other.results if r.status in _WORST_FIRST]
        bad = [r for r in bad if r.status != Status.XFAILED or part.name not in without_known]
        done.append(replace(part, results=tuple(_blamed(result, part, bad, expect) for result in part.results)))
    return done[::-1]


def _blamed(result: Result, part: PartSummary, bad: list[Result], expect: Expected) -> Result:
    """`bad` are the results of the parts within it."""
    if not result.status.is_failure:
        return result
    # A part that overwrites or remembers something can break its parent in any way. It excuses that check alone.
    impure = [r for r in bad if r.check == "purity" and r.status != Status.XFAILED]
    if causes := [r for r in bad if r.check == result.check] or impure:
        cause = min(causes, key=lambda r: r.status == Status.XFAILED)
        if cause.status != Status.XFAILED:
            return replace(result, part=cause.part)
        gap = f"{result.check}: a block's own faults, behind a known failure of its part"
        return replace(result, part=cause.part, status=Status.XFAILED, unverified=(*result.unverified, gap))
    reason = known_reason(expect.get(result.check, {}), part.name, part.kind)
    if result.status == Status.FAILED and reason is not None:
        result = replace(result, status=Status.XFAILED, message=f"known: {reason}\n{result.message}")
    return replace(result, part=result.part or part.name or None)


def known_reason(known: str | Mapping[str, str], name: str, kind: str) -> str | None:
    reasons, names = {"*": known} if isinstance(known, str) else known, (name, kind.partition(",")[0])
    return next((why for pattern, why in reasons.items() if any(fnmatch.fnmatchcase(n, pattern) for n in names)), None)


def conclude(check: str, parts: Sequence[PartSummary], spec: ModelSpec, target: str, noun: str = "layer") -> Result:
    """`parts` are from `assign_blame`."""
    found = [(part, result) for part in parts for result in part.results if result.check == check]
    bad = sorted(((p, r) for p, r in found if r.status in _WORST_FIRST), key=lambda pair: pair[1].status == "xfailed")
    counts = Counter(result.status for _, result in found)
    by_reason = defaultdict(list)
    for part, result in found:
        for item in result.unverified:
            by_reason[item].append(part.name or "the whole model")
    outline = Result(
        check,
        Status.PASSED,
        "",
        comparisons=tuple(
            replace(comparison, case=part.name or "the whole model")
            for part, result in found
            for comparison in result.comparisons
        ),
        notes=tuple(dict.fromkeys(note for _, result in found for note in result.notes)),
        unverified=tuple(f"{item} ({some_of(names)})" for item, names in by_reason.items()),
        excused=excused_in(found),
        limits=_limits_in(found),
        seconds=sum(result.seconds for _, result in found),
    )
    if bad:
        return _failure(outline, bad, spec, target)
    if not counts[Status.PASSED]:
        unswept = "no layer launched a kernel" if check == "gpu" and spec.sweep else f"no {noun} was swept for it"
        reason = found[0][1].message if found else unswept
        if check in spec.require:
            return replace(outline, status=Status.INCOMPLETE, message=f"required, but {reason}")
        vacuous = any(result.comparisons for _, result in found)
        return replace(outline, status=Status.INCOMPLETE if vacuous else Status.SKIPPED, message=reason)
    whole = next((r for part, r in found if not part.name and r.status == Status.PASSED), None)
    inner = counts[Status.PASSED] - bool(whole)
    where = [words for words in (whole and "the whole model", inner and counted(inner, noun)) if isinstance(words, str)]
    skipped = f"; {counts[Status.SKIPPED]} skipped" if counts[Status.SKIPPED] else ""
    return replace(outline, message=f"holds for {' and '.join(where)}{skipped}")


def _failure(outline: Result, bad: list[tuple[PartSummary, Result]], spec: ModelSpec, target: str) -> Result:
    culprits: dict[str | None, list[tuple[PartSummary, Result]]] = defaultdict(list)
    for part, result in bad:
        culprits[result.part].append((part, result))
    paragraphs, findings = [], []
    for name, affected in culprits.items():
        own = [pair for pair in affected if (pair[0].name or None) == name]
        part, result = own[0] if own else max(affected, key=lambda pair: pair[0].depth)
        place = label(part) if own else f"{name}, as seen from {part.name or 'the whole model'}"
        layer = "" if spec.is_onnx else part.name
        rerun = rerun_line("validate_model", target, outline.check, layer, spec.seed, spec.strict)
        crashes = [(p, r) for p, r in affected if r.status == Status.CRASHED and result.status != Status.CRASHED]
        also = "".join(f"\n  {p.name or 'the whole model'} then crashes: {r.headline}" for p, r in crashes[-1:])
        paragraphs.append(f"in {place}: {result.message}{also}\n  rerun: {rerun}")
        findings += [replace(finding, case=name or "the whole model") for finding in result.findings[:1]]
    others = [name or "the model itself" for name in list(culprits)[_DIAGNOSED:]]
    message = "\n".join(paragraphs[:_DIAGNOSED] + ([f"… and in {some_of(others)}"] if others else []))
    status = next(status for status in _WORST_FIRST if any(result.status == status for _, result in bad))
    return replace(outline, status=status, message=message, part=next(iter(culprits)), findings=tuple(findings))


def _limits_in(found: Sequence[tuple[PartSummary, Result]]) -> tuple[str, ...]:
    """One for each topic, as its deepest layer tells it."""
    by_topic: dict[str, list[tuple[PartSummary, str]]] = defaultdict(list)
    for part, result in sorted(found, key=lambda pair: -pair[0].depth):
        for limit in result.limits:
            by_topic[limit.partition(": ")[0]].append((part, limit))
    return tuple(
        f"{same[0][1]} (in {some_of([part.name or 'the whole model' for part, _ in same])})"
        for same in by_topic.values()
    )


def excused_in(found: Sequence[tuple[PartSummary, Result]]) -> tuple[Excused, ...]:
    """One entry for each excuse, naming the layers that used it."""
    uses: dict[tuple[str, str], list[tuple[str, int]]] = defaultdict(list)
    for part, result in found:
        for used in result.excused:
            uses[used.excuse, used.cause].append((part.name or "the whole model", used.elements))
    return tuple(
        Excused(excuse, f"{cause}, in {some_of([name for name, _ in users])}", elements=sum(n for _, n in users))
        for (excuse, cause), users in uses.items()
    )


def without_evidence(parts: Sequence[PartSummary]) -> tuple[PartSummary, ...]:
    """The model's results hold each layer's comparison, so the layer's own keep only their words."""
    return tuple(
        replace(part, results=tuple(Result(r.check, r.status, r.message, r.part) for r in part.results))
        for part in parts
    )
