"""From findings to a message: the clearest failure of each kind, and the smallest case that fails the same way."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from notebook_harness.checks.trial import Trial
from notebook_harness.core.case import Case
from notebook_harness.core.result import Finding, Result, Status
from notebook_harness.cuda import session

WORST_FIRST = (Status.CRASHED, Status.FAILED, Status.INCOMPLETE)
_KINDS_SHOWN = 3
#: Runs of a check on one case that shrinking may spend, over all kinds of failure.
_SHRINKING_RUNS = 32
#: In a case with fewer input elements, the errors have no pattern to see.
_TELLING_SIZE = 16


def diagnose(trial: Trial, check: str, findings: list[Finding]) -> tuple[str, list[Finding]]:
    """The message, and the findings that shrinking added."""
    kinds: dict[str, list[Finding]] = {}
    for finding in sorted(findings, key=lambda f: (WORST_FIRST.index(f.status), f.size)):
        kinds.setdefault(finding.kind, []).append(finding)
    shrinker = _Shrinker(trial, check)
    paragraphs = [_paragraph(same, shrinker) for same in list(kinds.values())[:_KINDS_SHOWN]]
    more = len(kinds) - len(paragraphs)
    return "\n".join(paragraphs + [f"… and {more} more kind(s) of failure"] * bool(more)), shrinker.added


def _paragraph(same: list[Finding], shrinker: "_Shrinker") -> str:
    trial, check = shrinker.trial, shrinker.check
    runnable = [case.id for case in (*trial.cases, *trial.edge_cases)]
    if same[0].case not in runnable:
        return f"{same[0]}\n  rerun: {trial.rerun(check, '')}"
    smallest, passing = shrinker.shrink(same[0])
    plainest = [finding for finding in same if finding.case == runnable[0]]
    clearest = next((finding for finding in (*plainest, smallest, *same) if finding.size >= _TELLING_SIZE), smallest)
    clearest = smallest if smallest.headline == clearest.headline else clearest
    count = len({finding.case for finding in same})
    lines = [
        str(clearest),
        *[f"seen on: {Case.parse(clearest.case, 0)}"] * (clearest.case != smallest.case),
        f"smallest failing case: {Case.parse(smallest.case, 0)}"
        + f"; {passing} passes" * bool(passing)
        + f" ({count} cases fail)" * (count > 1),
        f"rerun: {trial.rerun(check, smallest.case)}",
    ]
    return "\n  ".join(lines)


@dataclass
class _Shrinker:
    trial: Trial
    check: str
    added: list[Finding] = field(default_factory=list)
    _runs: dict[str, Result] = field(default_factory=dict)

    def shrink(self, finding: Finding) -> tuple[Finding, str]:
        """The finding on the smallest case that fails the same way, and the size just under it, if that passes."""
        spec, start = self.trial.spec, next((c for c in self.trial.cases if c.id == finding.case), None)
        if not (self.trial.run_check and start) or spec.case or finding.known or finding.status == Status.INCOMPLETE:
            return finding, ""

        def fails(case: Case) -> bool:
            if case.id not in self._runs and len(self._runs) < _SHRINKING_RUNS:
                self._runs[case.id] = self._run(case, in_a_hurry=True)
            return case.id in self._runs and _alike(finding, self._runs[case.id]) is not None

        case = start
        if case.values not in ("normal", "example") and fails(plain := replace(case, values="normal")):
            case = plain
        below = {}
        for name in sorted(case.sizes, key=case.sizes.__getitem__, reverse=True):
            case, below[name] = self._smallest(case, name, fails)
        shrunk = finding if case == start and case.id == start.id else _alike(finding, self._run(case))
        if shrunk is None:
            return finding, ""
        self.added += [shrunk] * (shrunk is not finding)
        return shrunk, self._passing_neighbour(case, below, fails)

    def _smallest(self, case: Case, name: str, fails: Callable[[Case], bool]) -> tuple[Case, int | None]:
        """Bisects one size, and also gives the next smaller one."""
        spec = self.trial.spec.variant(case.variant)
        sizes = [size for size in range(1, case.sizes[name]) if spec.allows({**case.sizes, name: size})]
        low, high = 0, len(sizes)
        while low < high:
            middle = (low + high) // 2 if low else 0
            low, high = (low, middle) if fails(_resized(case, name, sizes[middle])) else (middle + 1, high)
        return _resized(case, name, [*sizes, case.sizes[name]][high]), sizes[high - 1] if high else None

    def _passing_neighbour(self, case: Case, below: dict[str, int | None], fails: Callable[[Case], bool]) -> str:
        spec = self.trial.spec.variant(case.variant)
        for name, size in below.items():
            if size and spec.allows((neighbour := _resized(case, name, size)).sizes) and not fails(neighbour):
                passed = neighbour.id in self._runs and self._runs[neighbour.id].status == Status.PASSED
                return f"{name}={size}" if passed else ""
        return ""

    def _run(self, case: Case, in_a_hurry: bool = False) -> Result:
        assert self.trial.run_check
        narrowed = self.trial.narrowed([case], in_a_hurry)
        with session.using(log=narrowed.launches):
            return self.trial.run_check(self.check, narrowed)


def _resized(case: Case, name: str, size: int) -> Case:
    return replace(case, sizes={**case.sizes, name: size})


def _alike(finding: Finding, result: Result) -> Finding | None:
    same = (f for f in result.findings if (f.kind, f.status) == (finding.kind, finding.status) and not f.known)
    return next(same, None)
