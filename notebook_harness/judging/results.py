"""Collects what a check sees, point by point, and builds its result."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from notebook_harness.core.case import Case
from notebook_harness.core.result import (
    Agreement,
    Comparison,
    ErrorMap,
    Excused,
    Finding,
    Listing,
    Plot,
    Result,
    Status,
    Table,
)
from notebook_harness.core.runner import ContractError, is_out_of_memory, raised_by_layer
from notebook_harness.cuda import session
from notebook_harness.cuda.faults import Fault, KernelError
from notebook_harness.errors import IncompleteError, UsageError
from notebook_harness.judging import excuses, progress
from notebook_harness.judging.compare import Bound, Compared, compare
from notebook_harness.judging.diagnosis import WORST_FIRST, diagnose
from notebook_harness.judging.long_axes import LongPoint
from notebook_harness.judging.messages import counted, describe_exception, frames_outside
from notebook_harness.judging.point import Point
from notebook_harness.judging.sensitivity import stated_sensitivity
from notebook_harness.judging.validation import Validation
from notebook_harness.numerics import patterns
from notebook_harness.numerics.floats import wide

_MAP_ROWS, _MAP_COLUMNS = 32, 64
#: A larger array gets a map only if it fails.
_MAPPED = 2**16
#: For exceptions that come from the spec rather than from the layer.
_ADVICE = {
    r"Tensor.*numpy\.ndarray|numpy\.ndarray.*Tensor": "A plain function gets NumPy arrays: wrap it in nh.from_torch.",
    r"'numpy\.ndarray' object has no attribute": "If this function takes tensors, wrap it in nh.from_torch.",
    r"not differentiable with respect to": "Declare that input as nh.Input(shape, grad=False).",
}
_NARROW = "Fix the reference, or narrow the inputs with dims=, where= or nh.Input(low=, high=)."


class _Candidate(NamedTuple):
    """For the error map. Only the best one's cells are ever worked out."""

    rank: tuple[float, ...]
    case: Case
    compared: Compared

    def error_map(self) -> ErrorMap:
        title = f"{self.compared.record.subject}, {self.case}"
        return ErrorMap(title, self.compared.got.shape, _pooled_cells(self.compared.ratios()))


class Mark(NamedTuple):
    findings: int
    comparisons: int
    best_map: _Candidate | None


@dataclass
class ResultBuilder:
    validation: Validation
    check: str
    findings: list[Finding] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    agreements: list[Agreement] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    listings: list[Listing] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unverified: list[str] = field(default_factory=list)
    #: By topic.
    _limits: dict[str, str] = field(default_factory=dict)
    _excused: dict[tuple[str, str], Excused] = field(default_factory=dict)
    #: Cases on which most of some array needed an excuse.
    _weak: set[str] = field(default_factory=set)
    _best_map: _Candidate | None = None
    _walked = _walked_further = False

    def each_point(self) -> Iterator[Point]:
        """The sweep. A check that takes it answers for the cases that are missing from it."""
        self._walked = True
        for point in self.validation.points:
            yield point
            self.validation.release(point)

    def each_rare_point(self) -> Iterator[Point]:
        self._walked_further = True
        for point in self.validation.rare_points:
            yield point
            self.validation.release(point)

    def long_points(self) -> list[LongPoint]:
        """None once the check has failed, since they are slow."""
        has_failed = any(not self._marked_if_known(finding).known for finding in self.findings)
        return [] if has_failed else self.validation.long_points

    def mark(self) -> Mark:
        return Mark(len(self.findings), len(self.comparisons), self._best_map)

    def go_back_to(self, mark: Mark) -> None:
        """Forgets what has been found and compared since."""
        del self.findings[mark.findings :], self.comparisons[mark.comparisons :]
        self._best_map = mark.best_map

    @contextlib.contextmanager
    def as_a_limit(self, point: Point, topic_of: Callable[[], tuple[str, str] | None]) -> Iterator[None]:
        """What fails within the block is a limit instead, if `topic_of` then gives a topic and a cause."""
        mark = self.mark()
        yield
        if (new := self.findings[mark.findings :]) and (found := topic_of()):
            self.go_back_to(mark)
            self.limit(found[0], f"{new[0].headline}, on {point.case}: {found[1]}", point)

    @contextlib.contextmanager
    def catching(self, point: Point, may_refuse: bool = False) -> Iterator[None]:
        """Turns whatever the layer raises into a finding, so that the next case still runs."""
        progress.tell().case_started(point.case)
        largest = self.validation.largest_sizes
        before = dict(largest)
        largest |= {name: max(size, largest.get(name, 0)) for name, size in point.case.sizes.items()}
        try:
            with session.using(case=point.case.id):
                yield
        except KernelError as error:
            progress.tell().raised(error)
            for fault in error.faults:
                self.add_fault(point, fault)
        except ContractError as error:
            self.add(point, str(error))
        except IncompleteError as error:
            self.add(point, str(error), status=Status.INCOMPLETE)
        except (Exception, SystemExit) as error:
            if may_refuse and raised_by_layer(error):
                largest |= before
                self.notes.append(f"Refused {point.case}: {describe_exception(error)[0]}")
            else:
                progress.tell().raised(error)
                status, (headline, *details) = explain(error)
                self.add(point, headline, *details, status=status, kind=f"{type(error)} {details[-1:]}")

    def add(
        self,
        point: Point | None,
        headline: str,
        *details: str,
        status: Status = Status.FAILED,
        kind: str = "",
        arrays: dict[str, np.ndarray] | None = None,
        factor: float | None = None,
    ) -> None:
        finding = Finding(status, headline, details, kind=kind or headline, factor=factor)
        if point:
            finding = replace(finding, case=point.case.id, size=point.size, arrays={**point.arrays, **(arrays or {})})
        self.findings.append(finding)
        progress.tell().found(finding)

    def limit(self, topic: str, what: str, point: Point | None = None) -> None:
        """A fault outside what the spec asks for. Each topic is said once."""
        if topic not in self._limits and self.validation.spec.strict:
            self.add(point, f"{topic}: {what}", "This is a limit, and strict=True makes it a failure.", kind=topic)
        self._limits.setdefault(topic, what)

    @property
    def has_limits(self) -> bool:
        return bool(self._limits)

    def add_fault(self, point: Point | None, fault: Fault, prefix: str = "") -> None:
        self.add(point, prefix + fault.headline, *fault.details, kind=f"{fault.kind} {fault.places}")

    def compare(
        self,
        point: Point,
        subject: str,
        got: np.ndarray,
        expected: np.ndarray,
        bound: Bound,
        source: str,
        headline: str = "{subject} is {pattern}",
        kind: str = "",
    ) -> bool:
        """`source` completes "got 1, … 2", as in "the reference gives". One `kind` is reported once."""
        if got.shape != expected.shape:
            self.add(point, f"{subject} has shape {got.shape}, but {source} {expected.shape}", kind=f"{subject} shape")
            return False
        return self.keep(point, compare(got, expected, bound, point.case.id, subject), source, headline, kind)

    def keep(
        self,
        point: Point,
        compared: Compared,
        source: str,
        headline: str = "{subject} is {pattern}",
        kind: str = "",
        verb: str = "got",
        details: tuple[str, ...] = (),
        arrays: dict[str, np.ndarray] | None = None,
    ) -> bool:
        """Records a comparison, with a finding if it fails."""
        subject = compared.record.subject
        self.record(point, compared)
        if not compared.ok:
            wrong = compared.ratios() > 1
            self.add(
                point,
                headline.replace("{pattern}", compared.pattern()).replace("{subject}", subject),
                compared.worst_element(source, verb),
                *details,
                kind=kind or f"{subject} {headline}",
                arrays={
                    **(arrays or {}),
                    "got": compared.got,
                    "expected": compared.expected,
                    "allowed": np.array(compared.allowed),
                },
                factor=patterns.constant_factor(compared.got[wrong], compared.expected[wrong]),
            )
        return compared.ok

    def record(self, point: Point, compared: Compared) -> None:
        self.comparisons.append(compared.record)
        for excuse, count in compared.excused.items():
            self.excuse(excuse, point.case, count, mostly=compared.is_mostly_excused)
        self._offer_map(point, compared)

    def excuse(
        self, excuse: excuses.Excuse, case: Case | None = None, elements: int = 0, cause: str = "", mostly: bool = False
    ) -> None:
        key = (excuse.name, cause or excuse.cause)
        old = self._excused.get(key) or Excused(*key)
        cases = tuple(dict.fromkeys((*old.cases, case.id))) if case else old.cases
        self._excused[key] = replace(old, cases=cases, elements=old.elements + elements)
        if mostly and case:
            self._weak.add(case.id)

    def has_used(self, excuse: excuses.Excuse) -> bool:
        return any(name == excuse.name for name, _ in self._excused)

    def _offer_map(self, point: Point, compared: Compared) -> None:
        """The report shows one map: of the smallest failure with a pattern to see, else of the nearest miss."""
        worst, shape, size = compared.record.ratio, compared.got.shape, compared.got.size
        rank = (worst > 1, size > 16 and min(shape[-2:]) > 1, -size if worst > 1 else worst)
        wanted = (
            worst
            and not self.validation.in_a_hurry
            and (worst > 1 or (size <= _MAPPED and not self.validation.recording))
        )
        if wanted and (not self._best_map or rank > self._best_map.rank):
            self._best_map = _Candidate(rank, point.case, compared)

    def skip(self, reason: str) -> Result:
        """Unless the sweep lost so many cases that the check might have applied."""
        lost = self._too_few_cases()
        return self._failure() or self._result(Status.INCOMPLETE if lost else Status.SKIPPED, lost or reason)

    def inform(self, message: str) -> Result:
        """A pass with no comparison behind it, unless there are findings."""
        return self._failure() or self._result(Status.PASSED, message)

    def conclude(self, passed: str, zeros_count: bool = False) -> Result:
        """A pass needs a comparison that could have failed. Zeros count only if something independent gave them."""
        if failure := self._failure():
            return failure
        sharp = [c for c in self.comparisons if c.sensitivity is not None and not c.is_blind]
        zeros = [c for c in self.comparisons if c.stats.worst and np.isfinite(c.stats.worst.expected)]
        all_zero = zeros_count and zeros and all(c.sensitivity is None for c in self.comparisons)
        if gap := self._too_little(bool(sharp or all_zero)):
            return self._result(Status.INCOMPLETE, gap)
        if blind := sum(comparison.is_blind for comparison in self.comparisons):
            self.notes.append(f"{blind} comparison(s) would have accepted all zeros, and don't count.")
        held = [comparison for comparison in sharp if comparison.case not in self._weak]
        return self._result(Status.PASSED, passed + stated_sensitivity(held, self.validation.cases))

    def _too_few_cases(self) -> str:
        dropped = self.validation.dropped if self._walked else []
        if dropped and not self.validation.points:
            return f"every case is outside the layer's domain: {dropped[0].reason}\n  {_NARROW}"
        if (gaps := [one for one in dropped if one.is_a_gap]) and len(gaps) > (count := len(self.validation.points)):
            lost = f"only {count} of {count + len(gaps)} cases could be judged"
            return f"{lost}: on {gaps[0].case}, {gaps[0].reason}\n  {_NARROW}"
        # One size has many kinds of values, which would outvote all the other sizes.
        unanswered = [one for one in gaps if not one.excuse and not one.case.variant]
        for name in self.validation.spec.size_names if unanswered else ():
            judged = {point.case.sizes[name] for point in self.validation.points if not point.case.variant}
            missed = {one.case.sizes[name]: one for one in reversed(unanswered) if one.case.sizes[name] not in judged}
            if len(missed) > len(judged):
                lost, first = f"only {len(judged)} of {len(judged) + len(missed)} sizes of {name}", missed[min(missed)]
                return f"{lost} could be judged: on {first.case}, {first.reason}\n  {_NARROW}"
        return ""

    def _too_little(self, any_held: bool) -> str:
        """Why the comparisons, though none failed, don't make a pass."""
        if lost := self._too_few_cases():
            return lost
        if not any_held:
            return "nothing could be compared: the values were zero or not finite, or the tolerance would accept zeros"
        compared = {comparison.case for comparison in self.comparisons} | self._weak
        # A recorded call is the only case, so there one comparison that needed no excuse is enough.
        plain = self.validation.recording and any(
            c.sensitivity and not (c.left_out or c.is_blind) for c in self.comparisons
        )
        if 4 * len(compared - self._weak) < len(compared) and not plain:
            names = ", ".join(dict.fromkeys(name for name, _ in self._excused))
            return f"most elements needed an excuse ({names}) on {len(self._weak)} of {counted(len(compared), 'case')}"
        return ""

    def _failure(self) -> Result | None:
        self.findings = [self._marked_if_known(finding) for finding in (*self.findings, *self._tolerated_faults())]
        if open_ := [finding for finding in self.findings if not finding.known]:
            status = next(status for status in WORST_FIRST if any(finding.status == status for finding in open_))
            return self._result(status, self._diagnosis(open_))
        if self.findings:
            return self._result(Status.XFAILED, f"known: {self.findings[0].known}\n{self._diagnosis(self.findings)}")
        return None

    def _tolerated_faults(self) -> list[Finding]:
        """Where `expect` covers kernel faults, launches don't raise for any. Those it doesn't cover still count."""
        if self.check == "gpu" or not session.current().tolerant:
            return []
        found = {
            (launch.case, kind): Finding(Status.FAILED, fault.headline, tuple(fault.details), launch.case, kind)
            for launch in self.validation.launches
            for fault in launch.faults
            for kind in [f"{fault.kind} {fault.places}"]
        }
        return [finding for finding in found.values() if not self._marked_if_known(finding, "gpu").known]

    def _marked_if_known(self, finding: Finding, check: str = "") -> Finding:
        case = Case.parse(finding.case, self.validation.spec.seed) if finding.case else None
        for known in self.validation.spec.known.get(check or self.check, ()):
            if finding.status == Status.FAILED and known.covers(case, str(finding)):
                return replace(finding, known=known.reason)
        return finding

    def _diagnosis(self, findings: list[Finding]) -> str:
        message, shrunk = diagnose(self.validation, self.check, findings)
        self.findings = [*self.findings, *shrunk]
        return message

    def _result(self, status: Status, message: str) -> Result:
        if status == Status.PASSED and self.check in self.validation.spec.known:
            self.notes.append("This check is listed in expect=, but it passed.")
        if self._walked:
            self._account_for_missing_cases()
        return Result(
            self.check,
            status,
            message,
            findings=tuple(self.findings),
            comparisons=_merged(self.comparisons),
            tables=tuple(self.tables),
            error_map=self._best_map.error_map() if self._best_map else None,
            agreements=tuple(self.agreements),
            plots=tuple(self.plots),
            listings=tuple(self.listings),
            notes=tuple(dict.fromkeys(self.notes)),
            unverified=tuple(dict.fromkeys(self.unverified)),
            excused=tuple(self._excused.values()),
            limits=tuple(f"{topic}: {what}" for topic, what in self._limits.items()),
        )

    def _account_for_missing_cases(self) -> None:
        reasons: dict[str, int] = {}
        for one in (*self.validation.dropped, *(self.validation.rarely_dropped if self._walked_further else ())):
            # Messages that differ only in their sizes are one reason.
            reason = next((r for r in reasons if _NUMBER.sub("", r) == _NUMBER.sub("", one.reason)), one.reason)
            reasons[reason] = reasons.get(reason, 0) + 1
            if one.excuse:
                self.excuse(one.excuse, one.case)
        self.unverified += [f"{counted(n, 'case')} outside the layer's domain: {why}" for why, n in reasons.items()]
        if left_out := self.validation.over_budget:
            longest = dict.fromkeys("{}={}".format(*max(c.sizes.items(), key=lambda item: item[1])) for c in left_out)
            self.unverified.append(
                f"sizes past the budget on work: {', '.join(longest)}; list them in dims= to run them"
            )

    def cases_compared(self) -> str:
        return counted(len({c.case for c in self.comparisons if not c.is_blind}), "case")


_NUMBER = re.compile(r"\d+")


def explain(error: BaseException) -> tuple[Status, list[str]]:
    """An exception as a finding's status and lines. Only one from the user's code is a crash."""
    headline, *details = describe_exception(error)
    if is_out_of_memory(error):
        return Status.INCOMPLETE, [f"this machine ran out of memory ({headline})", "Give smaller shapes or dims=."]
    if not (raised_by_layer(error) or isinstance(error, UsageError) or _passed_through_users_code(error)):
        return Status.INCOMPLETE, [f"notebook-harness itself raised {headline}", *details]
    advice = [words for pattern, words in _ADVICE.items() if re.search(pattern, headline)]
    return Status.CRASHED, [headline, *details, *advice]


def _passed_through_users_code(error: BaseException) -> bool:
    return any("site-packages/numpy" not in frame.filename for frame in frames_outside(error))


def _merged(comparisons: list[Comparison]) -> tuple[Comparison, ...]:
    """One record for each array of each case, however many runs it was compared in."""

    def weaker(a: float | None, b: float | None) -> float | None:
        return max((value for value in (a, b) if value is not None), default=None)

    merged: dict[tuple[str, str], Comparison] = {}
    for new in comparisons:
        if old := merged.get((new.case, new.subject)):
            new = replace(
                new,
                stats=old.stats + new.stats,
                sensitivity=weaker(old.sensitivity, new.sensitivity),
                left_out=old.left_out + new.left_out,
                element_sensitivity=weaker(old.element_sensitivity, new.element_sensitivity),
            )
        merged[new.case, new.subject] = new
    return tuple(merged.values())


def _pooled_cells(ratios: np.ndarray) -> tuple[tuple[float, ...], ...]:
    cells = wide(ratios).reshape(-1, ratios.shape[-1] if ratios.ndim else 1)
    for axis, most in enumerate((_MAP_ROWS, _MAP_COLUMNS)):
        starts = np.linspace(0, cells.shape[axis], min(most, cells.shape[axis]), endpoint=False).astype(int)
        cells = np.maximum.reduceat(cells, starts, axis)
    return tuple(tuple(float(f"{cell:.3g}") for cell in row) for row in cells.tolist())
