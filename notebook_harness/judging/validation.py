"""One validation in progress: the spec, and the points that its checks share."""

import copy
import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from notebook_harness.core import rare_cases, sweep
from notebook_harness.core.case import Case
from notebook_harness.core.inputs import BATCH, Sizes
from notebook_harness.core.result import Result
from notebook_harness.core.runner import attempt
from notebook_harness.core.spec import Spec
from notebook_harness.cuda import session
from notebook_harness.cuda.session import LaunchRecord
from notebook_harness.judging import budget, domain, long_axes, progress
from notebook_harness.judging.batch_axes import Batching
from notebook_harness.judging.copies import Copies
from notebook_harness.judging.effort import QUICK, Effort
from notebook_harness.judging.long_axes import LongPoint
from notebook_harness.judging.point import Point
from notebook_harness.judging.reference import Reference, float64_form
from notebook_harness.numerics.tolerance import Arrays, nudged

#: Options that a variant takes from the spec that holds it.
_INHERITED = ("precision", "tolerance", "bitwise", "seed", "strict")
#: A point with more elements in its arrays keeps nothing between checks, if there are others.
_LARGE = 2**19
#: Nor does one with more than this, in any case.
_HUGE = 2**24
#: In elements of one input.
_UNHOLDABLE = 2**31


@dataclass(frozen=True)
class Recording:
    """What is known of a call that was recorded in a model. The spec holds its inputs, as examples."""

    effort: Effort
    batching: Batching | None = None
    #: The epsilon of its reference, where that is known, as from the model round it.
    reference_eps: float | None = None


@dataclass
class _Sweep:
    points: list[Point] = field(default_factory=list)
    dropped: list[domain.Dropped] = field(default_factory=list)
    over_budget: list[Case] = field(default_factory=list)


class Validation:
    def __init__(self, spec: Spec, target: str = "", recording: Recording | None = None, whole: bool = False) -> None:
        """Raises for a mistake in the spec. Nothing of the layer runs yet.

        A `whole` validation goes beyond the sweep: to the rare cases, and in search of limits.
        """
        self.spec, self.target, self.recording, self.is_whole = spec, target, recording, whole
        #: The largest that each named size has been, in a case that the layer didn't refuse.
        self.largest_sizes: dict[str, int] = {}
        self.launches: list[LaunchRecord] = []
        #: Runs a check by name. With it, failures are shrunk and their diagnoses confirmed.
        self.run_check: Callable[[str, Validation], Result] | None = None
        #: Set while shrinking, when it only matters whether a case fails.
        self.in_a_hurry = False
        self._precision: str | None = None
        self._nudge = 0.0
        inherited = {option: getattr(spec, option) for option in _INHERITED}
        specs = {"": spec, **{name: replace(variant, **inherited) for name, variant in spec.variants.items()}}
        self._copies = {
            name: Copies(one, recording.reference_eps if recording else None) for name, one in specs.items()
        }
        self._budgets = {name: budget.Budget(one) for name, one in specs.items()}
        for variant in specs.values():
            if variant.reference is not None:
                float64_form(variant, variant.subject)
        self.cases, self.edge_case = sweep.cases(spec), sweep.edge_case(spec)
        #: Those of `dims` that no machine could hold. Only a kernel can be run on them, and only in part.
        self.huge_cases = [case for case in self.cases if whole and _is_huge(spec, case)]
        self.cases = [case for case in self.cases if case not in self.huge_cases] or self.cases
        budget.check_fits(spec, self.cases)
        self.rare_cases = rare_cases.of_values(spec) if whole else []

    def narrowed(
        self, cases: list[Case], in_a_hurry: bool = False, precision: str | None = None, nudge: float = 0.0
    ) -> "Validation":
        """The same validation on other cases, with a launch log of its own."""
        other = copy.copy(self)
        for computed in ("_sweep", "_rare", "_long"):
            vars(other).pop(computed, None)
        other.cases, other.launches, other.largest_sizes = cases, [], {}
        other.is_whole, other.edge_case, other.rare_cases, other.huge_cases = False, None, [], []
        other.run_check, other.in_a_hurry, other._precision, other._nudge = None, in_a_hurry, precision, nudge
        return other

    def neutralised(self, check: str) -> "Validation":
        """Without the layer's quirks for this check, and so without its reference, which has them still."""

        def changed(spec: Spec) -> Spec:
            return replace(spec, layer=spec.subject.neutralised(check), name=spec.title, reference=None)

        return self.of(self.spec.mapped(changed))

    def of(self, spec: Spec) -> "Validation":
        """The same cases, on another form of the spec."""
        other = Validation(spec, self.target, self.recording, self.is_whole)
        other.cases, other.launches, other.largest_sizes = self.cases, self.launches, self.largest_sizes
        other.run_check, other.in_a_hurry = self.run_check, self.in_a_hurry
        return other

    def copies(self, variant: str = "") -> Copies:
        return self._copies[variant]

    @property
    def reference(self) -> Reference | None:
        return self.copies().reference

    def point(self, case: Case, inputs: Arrays | None = None) -> Point:
        found = Point(self._copies[case.variant], case, inputs, precision=self._precision)
        if self.recording:
            found.effort, found.recorded_batching = self.recording.effort, self.recording.batching
        return found.with_inputs(nudged(found.inputs, self._nudge, case.rng("nudge"))) if self._nudge else found

    @property
    def points(self) -> list[Point]:
        """The ordinary cases that lie in the layer's domain and within the budget, the plainest first."""
        return self._sweep.points

    @property
    def dropped(self) -> list[domain.Dropped]:
        return self._sweep.dropped

    @property
    def over_budget(self) -> list[Case]:
        return self._sweep.over_budget

    @property
    def rare_points(self) -> list[Point]:
        return self._rare.points

    @property
    def rarely_dropped(self) -> list[domain.Dropped]:
        """Of the rare cases and the long ones, as far as they have been asked for."""
        return [*self._rare.dropped, *(self._long[1] if "_long" in vars(self) else ())]

    @property
    def long_points(self) -> list[LongPoint]:
        """Each with an axis past 65,536. They keep what they have computed, since their launches are slow."""
        return self._long[0]

    @property
    def empty_batch(self) -> Case | None:
        if self.edge_case:
            return self.edge_case if self.edge_case.is_empty else None
        return rare_cases.empty_axes(self.spec).get(BATCH) if self.is_whole else None

    @property
    def runnable_cases(self) -> list[Case]:
        """Those that `case=` would run as they ran here."""
        long = [one.point.case for one in self._long[0]] if "_long" in vars(self) else []
        return [*self.cases, *self.rare_cases, *long, *filter(None, [self.empty_batch])]

    def plain_point(self) -> Point | None:
        """The first on ordinary values, on which limits are looked for."""
        return next((p for p in self.points if self.is_whole and p.has_ordinary_values and not p.case.variant), None)

    def affordable_sizes(self, like: Case) -> list[Sizes]:
        """Those that the whole sweep would reach with this case's variant, whichever cases are being run."""
        limit, found = self._budgets[like.variant], []
        for sizes in [self._copies[like.variant].plainest.sizes, *sweep.swept_sizes(limit.spec)]:
            if limit.admits(case := replace(like, sizes=sizes, values="normal")):
                limit.effort(self.point(case), is_plainest=False)
                found += [sizes] if limit.admits(case) else []
        return found[1:]

    def release(self, point: Point) -> None:
        """To be called when a check is done with a point."""
        size = sum(array.size for array in point.arrays.values())
        if size > _HUGE or (size > _LARGE and len(self.cases) > 1):
            point.forget()

    def close(self) -> None:
        """Points refer to what refers to them, so Python would free their arrays only much later."""
        swept = (point for name in ("_sweep", "_rare") if name in vars(self) for point in vars(self)[name].points)
        for point in (*swept, *(one.point for one in (self._long[0] if "_long" in vars(self) else ()))):
            point.forget()

    @cached_property
    def _rare(self) -> _Sweep:
        found, limit = _Sweep(), self._budgets[""]
        for case in filter(limit.admits, self.rare_cases if self.points else ()):
            progress.tell().case_started(case)
            point = self.point(case)
            point.effort = limit.effort(point, is_plainest=False)
            if verdict := domain.dropped_if_rare(point):
                found.dropped.append(verdict)
            else:
                found.points.append(point)
            self.release(point)
        return found

    @cached_property
    def _long(self) -> tuple[list[LongPoint], list[domain.Dropped]]:
        def quick_point(case: Case) -> Point:
            progress.tell().case_started(case)
            return replace(self.point(case), effort=QUICK)

        found = list(long_axes.affordable(self.spec, quick_point)) if self.is_whole and self.points else []
        found += [LongPoint(quick_point(self.edge_case))] if self.edge_case and not self.edge_case.is_empty else []
        verdicts = [(one, one.is_compared and domain.dropped_if_rare(one.point)) for one in found]
        return [one for one, verdict in verdicts if not verdict], [verdict for _, verdict in verdicts if verdict]

    @cached_property
    def _sweep(self) -> _Sweep:
        found, budgets = _Sweep(), self._budgets
        verdicts: list[tuple[Point, domain.Dropped | None]] = []
        chosen = bool(self.spec.case or self.spec.cases) or len(self.cases) == 1
        for case in self.cases:
            progress.tell().case_started(case)  # running the reference can be the slowest part of a validation
            if not (chosen or budgets[case.variant].admits(case)):
                found.over_budget.append(case)
                continue
            point = self.point(case)
            if not verdicts and not domain.outside(point):
                # The first answer is taken before any other case runs, so `purity` can see what those leave behind.
                with session.using(case=case.id):
                    attempt(lambda first: first.outputs, point)
            is_plainest = case.sizes == point.copies.plainest.sizes and case.values in ("normal", "example")
            if not self.recording:
                point.effort = budgets[case.variant].effort(point, is_plainest)
            if chosen or budgets[case.variant].admits(case):
                verdicts.append((point, domain.dropped(point, is_plainest)))
            else:
                found.over_budget.append(case)
            self.release(point)
        ran = [point.case for point, verdict in verdicts if not verdict]
        for point, verdict in verdicts:
            if verdict and not (verdict.excuse and domain.is_an_accident(point, ran or [point.case])):
                found.dropped.append(verdict)
            else:
                found.points.append(point)
        return found

    def rerun(self, check: str, case: str) -> str:
        """The line that runs one check on one case again."""
        return rerun_line("validate", self.target, check, case, self.spec.seed, self.spec.strict)


def _is_huge(spec: Spec, case: Case) -> bool:
    arguments = spec.variant(case.variant).arguments.values()
    return any(math.prod(argument.shape_for(case.sizes)) >= _UNHOLDABLE for argument in arguments)


def rerun_line(function: str, target: str, check: str, case: str, seed: int, strict: bool = False) -> str:
    options = {name: value for name, value in {"case": case, "seed": seed, "strict": strict}.items() if value}
    if target:
        flags = [
            word for name, value in options.items() for word in (f"--{name}", str(value))[: 1 if value is True else 2]
        ]
        return shlex.join(["notebook-harness", "check", target, "--checks", check, *map(str, flags)])
    return f"nh.{function}(..., {', '.join(f'{k}={v!r}' for k, v in {'checks': [check], **options}.items())})"
