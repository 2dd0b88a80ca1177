"""Collects what a check sees, case by case, and draws the conclusion."""

import contextlib
import functools
import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from notebook_harness.checks import progress
from notebook_harness.checks.diagnosis import WORST_FIRST, diagnose
from notebook_harness.checks.sample import Sample
from notebook_harness.checks.trial import Trial
from notebook_harness.core.case import Case
from notebook_harness.core.result import Agreement, Comparison, ErrorMap, Finding, Listing, Plot, Result, Status, Table
from notebook_harness.core.runner import ContractError
from notebook_harness.cuda import session
from notebook_harness.cuda.compile.nvrtc import CompileError
from notebook_harness.cuda.faults import KernelError
from notebook_harness.errors import IncompleteError, UsageError
from notebook_harness.numerics import patterns
from notebook_harness.numerics.floats import identical
from notebook_harness.numerics.statistics import Element, ErrorStats, Moments, absolute_error, error_ratio, sensitivity

_MAP_ROWS, _MAP_COLUMNS = 32, 64
_LONGEST_EXCEPTION = 2000
_PACKAGE = Path(__file__).parents[1]
#: For exceptions that come from the spec rather than from the layer.
_ADVICE = {
    r"Tensor.*numpy\.ndarray|numpy\.ndarray.*Tensor": "A plain function gets NumPy arrays: wrap it in nh.from_torch.",
    r"'numpy\.ndarray' object has no attribute": "If this function takes tensors, wrap it in nh.from_torch.",
    r"not differentiable with respect to": "Declare that input as nh.Input(shape, grad=False).",
}
_PLUMBING = (contextlib.__file__, functools.__file__)


@dataclass(frozen=True)
class Bound:
    """The error allowed in one array. Both parts cost calls, so they are computed only when needed."""

    allowed: Callable[[], np.ndarray]
    #: How far each element could leap through rounding alone; zero for most.
    jumps: Callable[[], np.ndarray] | None = None

    def mapped(self, change: Callable[[np.ndarray], np.ndarray]) -> "Bound":
        jumps = self.jumps
        return Bound(lambda: change(self.allowed()), (lambda: change(jumps())) if jumps else None)


EXACT = Bound(lambda: np.zeros(()))


def bound_on(sample: Sample, name: str, sides: int = 1) -> Bound:
    """For an output, or a gradient by its target's name. With two `sides`, both values carry rounding."""
    if name in sample.point:
        return Bound(lambda: sides * sample.gradient_allowed[name], lambda: sample.gradient_jumps[name])
    return Bound(lambda: sides * sample.allowed[name], lambda: sample.jumps[name])


def spoken(sample: Sample, name: str) -> str:
    return f"the gradient of {name}" if name in sample.point else "the output" if name == "output" else name


@dataclass
class Evidence:
    trial: Trial
    check: str
    findings: list[Finding] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    agreements: list[Agreement] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    listings: list[Listing] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unverified: list[str] = field(default_factory=list)
    _maps: list[tuple[tuple[float, ...], ErrorMap]] = field(default_factory=list)

    @contextlib.contextmanager
    def watching(self, sample: Sample, may_refuse: bool = False) -> Iterator[None]:
        """Turns whatever the layer raises into a finding, so that the next case still runs."""
        progress.tell().case_started(sample.case)
        try:
            with session.using(case=sample.case.id):
                yield
        except KernelError as error:
            progress.tell().raised(error)
            for fault in error.faults:
                self.add(sample, fault.headline, *fault.details, kind=f"{fault.kind} {fault.places}")
        except ContractError as error:
            self.add(sample, str(error))
        except IncompleteError as error:
            self.add(sample, str(error), status=Status.INCOMPLETE)
        except (Exception, SystemExit) as error:
            headline, *details = describe_exception(error)
            if may_refuse:
                self.notes.append(f"Refused {sample.case}: {headline}")
            else:
                progress.tell().raised(error)
                advice = [words for pattern, words in _ADVICE.items() if re.search(pattern, headline)]
                kind = f"{type(error)} {details[-1:]}"
                self.add(sample, headline, *details, *advice, status=Status.CRASHED, kind=kind)

    def add(
        self,
        sample: Sample | None,
        headline: str,
        *details: str,
        status: Status = Status.FAILED,
        kind: str = "",
        arrays: dict[str, np.ndarray] | None = None,
    ) -> None:
        finding = Finding(status, headline, details, kind=kind or headline)
        if sample:
            finding = replace(finding, case=sample.case.id, size=sample.size, arrays={**sample.point, **(arrays or {})})
        self.findings.append(finding)

    def compare(
        self,
        sample: Sample,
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
            self.add(sample, f"{subject} has shape {got.shape}, but {source} {expected.shape}", kind=f"{subject} shape")
            return False
        if identical(got, expected):
            self.record_identical(sample, subject, expected, bound)
            return True
        allowed, left_out = np.broadcast_to(bound.allowed(), got.shape), 0
        errors = absolute_error(got, expected)
        if bound.jumps and (error_ratio(errors, allowed) > 1).any():
            excused = (errors > allowed) & (errors <= bound.jumps()) & np.isfinite(errors)
            allowed, left_out = np.where(excused, np.inf, allowed), int(excused.sum())
        ratios = error_ratio(errors, allowed)
        stats = ErrorStats.of(got, expected, allowed, got.dtype, errors, ratios)
        comparison = Comparison(sample.case.id, subject, stats, sensitivity(expected, allowed), left_out)
        self.comparisons.append(comparison)
        self.offer_map(sample, subject, ratios)
        if stats.worst and not comparison.ok:
            worst, pattern = stats.worst, patterns.describe(got, expected, ratios > 1, sample.case.sizes)
            values = f"got {worst.got:.9g}, {source} {worst.expected:.9g} (allowed error {worst.allowed:.2g})"
            self.add(
                sample,
                headline.format(subject=subject, pattern=pattern),
                f"at {list(worst.index)}: {values}",
                kind=kind or f"{subject} {headline}",
                arrays={"got": got, "expected": expected, "allowed": allowed},
            )
        return comparison.ok

    #: For two runs of the layer.
    compare_twins = compare

    def record_identical(self, sample: Sample, subject: str, array: np.ndarray, bound: Bound) -> None:
        """A comparison that found no difference. The bound is still what its sensitivity comes from."""
        allowed, none = np.broadcast_to(bound.allowed(), array.shape), Moments(array.size)
        first = (0,) * array.ndim
        worst = Element(first, x := float(array[first]), x, float(allowed[first]), 0.0, 0.0) if array.size else None
        stats = ErrorStats(none, none, none, worst)
        self.comparisons.append(Comparison(sample.case.id, subject, stats, sensitivity(array, allowed)))

    def offer_map(self, sample: Sample, subject: str, ratios: np.ndarray) -> None:
        """The report shows one map: of the smallest failure with a pattern to see, else of the nearest miss."""
        worst, telling = float(ratios.max(initial=0)), ratios.size > 16 and min(ratios.shape[-2:]) > 1
        rank = (worst > 1, telling, -ratios.size if worst > 1 else worst)
        if worst and not self.trial.in_a_hurry and (not self._maps or rank > self._maps[0][0]):
            self._maps[:] = [(rank, ErrorMap(f"{subject}, {sample.case}", ratios.shape, _pooled_cells(ratios)))]

    def skip(self, reason: str) -> Result:
        return self._failure() or self._result(Status.SKIPPED, reason)

    def conclude(self, passed: str, zeros_count: bool = False) -> Result:
        """A pass needs a comparison that could have failed. Zeros count only if something independent gave them."""
        if failure := self._failure():
            return failure
        sharp = [c for c in self.comparisons if c.sensitivity is not None and not c.is_blind]
        all_zero = zeros_count and self.comparisons and all(c.sensitivity is None for c in self.comparisons)
        if not sharp and not all_zero:
            return self._result(Status.INCOMPLETE, self._why_nothing_held())
        if blind := sum(comparison.is_blind for comparison in self.comparisons):
            self.notes.append(f"{blind} comparison(s) would have accepted all zeros, and don't count.")
        return self._result(Status.PASSED, passed + self._sensitivity(sharp))

    def _sensitivity(self, sharp: list[Comparison]) -> str:
        """The median over standard-normal cases, since the extreme ones are there to provoke and not to measure."""
        normal = {case.id for case in self.trial.cases if case.values == "normal"}
        inexact = [c for c in sharp if c.sensitivity]
        if not inexact:
            return "; any fault would show" * bool(sharp)
        typical = np.median([c.sensitivity or 0 for c in [c for c in inexact if c.case in normal] or inexact])
        return f"; a relative fault of {typical:.0e} would show"

    def _why_nothing_held(self) -> str:
        if self.comparisons or self.trial.samples or not self.trial.dropped:
            return "nothing could be compared: the values were zero or not finite, or the tolerance would accept zeros"
        advice = "Fix the reference, or narrow the inputs with nh.Input(low=, high=) or dims=."
        return f"every case is outside the layer's domain: {self.trial.dropped[0].outside_domain}\n  {advice}"

    def _failure(self) -> Result | None:
        self.findings = [self._excused(finding) for finding in self.findings]
        if open_ := [finding for finding in self.findings if not finding.known]:
            status = next(status for status in WORST_FIRST if any(finding.status == status for finding in open_))
            return self._result(status, self._diagnosis(open_))
        if self.findings:
            return self._result(Status.XFAILED, f"known: {self.findings[0].known}\n{self._diagnosis(self.findings)}")
        return None

    def _excused(self, finding: Finding) -> Finding:
        case = Case.parse(finding.case, self.trial.spec.seed) if finding.case else None
        for known in self.trial.spec.known.get(self.check, ()):
            if finding.status == Status.FAILED and known.covers(case, str(finding)):
                return replace(finding, known=known.reason)
        return finding

    def _diagnosis(self, findings: list[Finding]) -> str:
        message, shrunk = diagnose(self.trial, self.check, findings)
        self.findings = [*self.findings, *shrunk]
        return message

    def _result(self, status: Status, message: str) -> Result:
        if status == Status.PASSED and self.check in self.trial.spec.known:
            self.notes.append("This check is listed in expect=, but it passed.")
        return Result(
            self.check,
            status,
            message,
            findings=tuple(self.findings),
            comparisons=_merged(self.comparisons),
            tables=tuple(self.tables),
            error_map=self._maps[0][1] if self._maps else None,
            agreements=tuple(self.agreements),
            plots=tuple(self.plots),
            listings=tuple(self.listings),
            notes=tuple(dict.fromkeys(self.notes)),
            unverified=tuple(dict.fromkeys(self.unverified)),
        )

    def cases_compared(self) -> str:
        return counted(len({c.case for c in self.comparisons if not c.is_blind}), "case")


def _merged(comparisons: list[Comparison]) -> tuple[Comparison, ...]:
    """One record for each array of each case, however many runs it was compared in."""
    merged: dict[tuple[str, str], Comparison] = {}
    for new in comparisons:
        if old := merged.get((new.case, new.subject)):
            weakest = max((c.sensitivity for c in (old, new) if c.sensitivity is not None), default=None)
            new = replace(new, stats=old.stats + new.stats, sensitivity=weakest, left_out=old.left_out + new.left_out)
        merged[new.case, new.subject] = new
    return tuple(merged.values())


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")


def describe_exception(error: BaseException) -> list[str]:
    """The exception's lines, then the deepest place in the user's own code that it passed through."""
    text = str(error) if isinstance(error, UsageError | CompileError) else f"{type(error).__name__}: {error}"
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if not Path(f.filename).is_relative_to(_PACKAGE) and f.filename not in _PLUMBING]
    places = [f for f in theirs if "site-packages" not in f.filename] or theirs or frames
    lines = text[:_LONGEST_EXCEPTION].splitlines() or [type(error).__name__]
    return lines + [f"{Path(f.filename).name}:{f.lineno}  {f.line}" for f in places[-1:]]


def _pooled_cells(ratios: np.ndarray) -> tuple[tuple[float, ...], ...]:
    cells = ratios.reshape(-1, ratios.shape[-1] if ratios.ndim else 1)
    for axis, most in enumerate((_MAP_ROWS, _MAP_COLUMNS)):
        starts = np.linspace(0, cells.shape[axis], min(most, cells.shape[axis]), endpoint=False).astype(int)
        cells = np.maximum.reduceat(cells, starts, axis)
    return tuple(tuple(float(f"{cell:.3g}") for cell in row) for row in cells)
