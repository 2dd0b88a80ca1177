"""The `purity` check."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from notebook_harness.core import sweep, values
from notebook_harness.core.case import Case
from notebook_harness.core.result import Result
from notebook_harness.core.runner import Runner, attempt, snapshot, upstream_for, weight_name
from notebook_harness.judging import bounds, domain
from notebook_harness.judging.backward import backward_at
from notebook_harness.judging.compare import EXACT, compare
from notebook_harness.judging.messages import some_of, spoken
from notebook_harness.judging.point import Point, same_shapes
from notebook_harness.judging.results import ResultBuilder
from notebook_harness.judging.validation import Validation
from notebook_harness.numerics.floats import as_type, identical
from notebook_harness.numerics.tolerance import Arrays

_DECLARE = (
    "If that is by design, list it in overwrites=. A torch module may declare it with the attribute inplace=True."
)


def check_purity(validation: Validation) -> Result:
    """Inputs, weights, upstream gradients and earlier results are left untouched, and calls A, B, A give A's answer
    twice."""
    builder, seen = ResultBuilder(validation, "purity"), set()
    for point in builder.each_point():
        first = (point.case.variant, point.case.dtype) not in seen
        seen.add((point.case.variant, point.case.dtype))
        with builder.catching(point):
            before = len(builder.findings)
            _leaves_its_arguments(point, builder)
            blank = first and len(builder.findings) == before and _Memory(point, builder).is_blank()
            if blank and point.effort.thorough and point.is_random:
                builder.notes.append("The layer draws random numbers. Every call was replayed under one seed.")
    claim = f"arguments are left untouched on {builder.cases_compared()}, and no call changes a later one"
    return builder.conclude(claim, zeros_count=True)


def _leaves_its_arguments(point: Point, builder: ResultBuilder) -> None:
    spoiled = _spoiled(point, point.runner)
    if spoiled and (twin := point.runner.source.out_of_place()):
        builder.notes.append("Its writes in place are declared with inplace=True.")
        spoiled = _spoiled(point, point.runner.on(twin))
    for headline, got, expected in spoiled:
        compared = compare(got, expected, EXACT, point.case.id, headline)
        builder.keep(point, compared, "before the call it was", "{subject}", details=(_DECLARE,))
    for name in [] if spoiled else [name for name in point.inputs if name not in point.spec.spoiled]:
        builder.keep(
            point, compare(point.inputs[name], point.inputs[name], EXACT, point.case.id, f"{name}, after a call"), ""
        )


def _spoiled(point: Point, runner: Runner) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """What was overwritten, in words, with its new and its old values."""
    found: dict[str, tuple[str, np.ndarray, np.ndarray]] = {}

    def look(culprit: str, live: Arrays, old: Arrays, words: Callable[[str], str] = str) -> None:
        for name in old:
            if name not in point.spec.spoiled and name in live and not identical(live[name], old[name]):
                found.setdefault(words(name), (f"{culprit} overwrites {words(name)}", live[name].copy(), old[name]))

    runner.live_forward(arrays := runner.copied(point.arrays))
    look("forward", arrays, point.inputs)
    if (backward := backward_at(point)).targets:
        outputs, pull = runner.live_vjp(arrays := runner.copied(point.arrays))
        look("forward", arrays, point.inputs)
        given, upstream = snapshot(outputs), upstream_for(outputs, backward.upstream)
        pull(live := snapshot(upstream))
        look("backward", arrays, point.inputs)
        if "grad" not in point.spec.spoiled:
            look("backward", live, upstream, lambda n: "its upstream gradient" + ("" if n == "output" else f" of {n}"))
        # An output that is a view of an input is bound to change with it.
        own = {n: y for n, y in outputs.items() if not any(np.may_share_memory(y, arrays[x]) for x in point.inputs)}
        look("backward", own, given, lambda name: f"{spoken(name)} of forward")
    return list(found.values())


class _Memory:
    """Calls one copy of the layer on a point A and on other values B. Only running state is restored between calls."""

    def __init__(self, a: Point, builder: ResultBuilder) -> None:
        self.a, self.builder = a, builder
        self.others = (
            sweep.extremes(a.spec, a.case, builder.validation.affordable_sizes(a.case)) if a.effort.thorough else []
        )
        self.running = _without_tables(a, a.runner.source.running_state(), self.others)
        self.runner = a.runner.remembering(self.running)
        #: The points of `others`, with what the used copy gave on each.
        self.later_calls: list[tuple[Point, Arrays]] = []
        backward = backward_at(a)
        self.upstream = backward.upstream if a.effort.thorough and backward.targets else {}

    def is_blank(self) -> bool:
        a, runner = self.a, self.runner
        b, second = self._other_values()
        first = self._answers(runner, a.arrays) if a.effort.thorough else a.outputs
        steps: list[Callable[[], bool]] = []
        if a.effort.thorough:
            steps.append(self._keeps_its_weights)
            steps.append(
                lambda: self._same(a, self._answers(runner, a.arrays), first, "changes when the same call is repeated")
            )
        if b:
            steps.append(lambda: self._keeps_earlier_results(b, second, first))
        if b and a.effort.thorough:
            steps += [
                lambda: self._follows_its_inputs(b, second),
                lambda: self._has_no_cache_among_its_state(b, second, first),
            ]
        steps.append(
            lambda: self._same(a, self._answers(runner, a.arrays), first, "changes after a call on other values")
        )
        if a.effort.thorough:
            steps.append(lambda: self._forgets_other_cases(first))
            steps.append(lambda: self._same(a, first, a.outputs, "is not what the very first call gave"))
            steps.append(lambda: all(self._is_as_when_unused(*call) for call in self.later_calls))
        else:
            steps.append(self._keeps_its_weights)
        return all(step() for step in steps)

    def _answers(self, runner: Runner, arrays: Arrays) -> dict[str, np.ndarray]:
        outputs = runner.forward(arrays)
        return outputs | (runner.gradients(arrays, self.upstream) if self.upstream else {})

    def _same(self, point: Point, got: Arrays, expected: Arrays, change: str) -> bool:
        names = [name for name in expected if name in got and name in (*self.a.outputs, *backward_at(self.a).targets)]
        return all(
            self.builder.compare(
                point,
                spoken(n, point.arrays),
                got[n],
                expected[n],
                bounds.unmeasured(self.a, expected[n]),
                "it was",
                f"{{subject}} {change}",
            )
            for n in names
        )

    def _other_values(self) -> tuple[Point | None, Arrays]:
        """B, and what an unused copy of the layer gives for it."""
        a = self.a
        drawn = values.draw_inputs(a.spec, replace(a.case, values="normal"), "second call")
        choices = (
            [{name: as_type(drawn[name], x.dtype) for name, x in a.inputs.items()}]
            if same_shapes(drawn, a.inputs)
            else []
        )
        for inputs in [*values.unlike(a.spec, a.inputs), *choices] if a.case.values == "example" else choices:
            b, fresh = a.with_inputs(inputs), a.runner.unused()
            if (not a.effort.thorough or domain.is_usable(b)) and same_shapes(
                outputs := attempt(fresh.forward, b.arrays), a.outputs
            ):
                return b, {**outputs, **(fresh.gradients(b.arrays, self.upstream) if self.upstream else {})}
        return None, {}

    def _keeps_its_weights(self) -> bool:
        now = {weight_name(name): weight for name, weight in self.runner.layer.named_weights().items()}
        changed = [name for name, old in self.runner.weights.items() if name in now and not identical(now[name], old)]
        for name in changed:
            if name not in self.a.spec.spoiled:
                advice = "If that is by design, make it state, or list it in overwrites=."
                compared = compare(now[name].copy(), self.runner.weights[name], EXACT, self.a.case.id, name)
                self.builder.keep(self.a, compared, "it was", "a call overwrites {subject}", details=(advice,))
        return not changed

    def _keeps_earlier_results(self, b: Point, second: Arrays, first: Arrays) -> bool:
        """Buffers that are reused, and values saved for a backward that a later call replaces."""
        a, runner = self.a, self.runner
        held = runner.live_forward(arrays := runner.copied(a.arrays))
        if self.upstream:
            outputs, pull = runner.live_vjp(runner.copied(a.arrays))
            held |= pull(upstream_for(outputs, self.upstream))
        inputs = {name: arrays[name] for name in a.inputs if name not in held}
        kept = snapshot(held := held | inputs)
        if not self._same(b, self._answers(runner, b.arrays), second, "depends on the call before"):
            return False
        for name, old in kept.items():
            if not identical(held[name], old):
                subject, headline = (
                    name if name in inputs else spoken(name, a.arrays),
                    "a later call overwrites {subject} of an earlier one",
                )
                return self.builder.compare(a, subject, held[name].copy(), old, EXACT, "it was", headline)
        if not (self.upstream and runner.layer.has_own_pullback()):
            return True
        outputs, pull = runner.live_vjp(runner.copied(a.arrays))
        runner.live_vjp(runner.copied(b.arrays))
        return self._same(
            a,
            pull(upstream_for(outputs, self.upstream)),
            first,
            "changes when another forward runs before its backward",
        )

    def _follows_its_inputs(self, b: Point, second: Arrays) -> bool:
        """A cache keyed on an array's identity or address goes stale when the array is refilled."""
        self.runner.live_forward(arrays := self.runner.copied(self.a.arrays))
        for name, x in b.inputs.items():
            arrays[name][...] = x
        outputs = snapshot(self.runner.live_forward(arrays))
        return self._same(b, outputs, second, "is stale when an input array is refilled and passed again")

    def _has_no_cache_among_its_state(self, b: Point, second: Arrays, first: Arrays) -> bool:
        """Running state may shape later outputs. It may not stand in for them."""
        if not self.running:
            return True
        (runner := self.a.runner.remembering(())).forward(self.a.arrays)
        outputs = attempt(runner.forward, b.arrays)
        moved = {name: y for name, y in outputs.items() if not identical(y, second[name])}
        if stale := {name: y for name, y in moved.items() if identical(y, first[name])}:
            return self._same(b, stale, second, "is that of the call before, which the layer's state has kept")
        if moved:
            self.builder.unverified.append(
                f"purity: calls change later outputs through running state ({some_of(sorted(self.running))})"
            )
        return True

    def _forgets_other_cases(self, first: Arrays) -> bool:
        a, swept = self.a, {point.case.id: point for point in self.builder.validation.points}
        for case in self.others:
            other = swept.get(case.id) or self.builder.validation.point(case)
            used = dict(attempt(self.runner.forward, other.inputs))
            is_cheap = used and self.upstream and other.size < a.size
            if is_cheap and same_shapes(used, attempt(lambda point: point.outputs, other)):
                used |= attempt(self.runner.gradients, other.inputs, backward_at(other).upstream)
            self.later_calls.append((other, used))
            if not self._same(a, self.runner.forward(a.arrays), first, f"changes after a call on {case}"):
                return False
        return True

    def _is_as_when_unused(self, other: Point, used: Arrays) -> bool:
        """A table that the first call builds suits that call alone."""
        if not attempt(lambda: other.outputs):
            return True
        change = f"on {other.case} depends on the calls before"
        if not used:
            self.builder.add(self.a, f"it runs on {other.case}, but raises there after calls on other sizes")
        gradients = attempt(lambda: backward_at(other).gradients) if used.keys() - other.outputs.keys() else {}
        return bool(used) and all(
            identical(used.get(name, y), y)
            or self.builder.compare(
                self.a.with_inputs(other.inputs),
                spoken(name, other.arrays),
                used[name],
                y,
                bounds.unmeasured(other, y),
                "an unused copy gives",
                f"{{subject}} {change}",
            )
            for name, y in {**other.outputs, **gradients}.items()
        )


def _without_tables(a: Point, running: set[str], others: list[Case]) -> set[str]:
    """An array is a table, and so a cache, if it follows the inputs' sizes but neither their values nor the number of
    calls."""

    def after(case: Case, *purposes: str) -> dict[str, np.ndarray]:
        runner = a.runner.remembering(())
        for purpose in purposes:
            attempt(runner.forward, values.draw_inputs(a.spec, case, purpose))
        return {name: array for name, array in runner.layer.named_state().items() if name in running}

    def differing(first: Arrays, second: Arrays) -> set[str]:
        return {name for name, x in first.items() if not identical(x, second.get(name, x))}

    tables, states = set(running), list[Arrays]()
    for case in (replace(a.case, values="normal"), *others):
        if tables and others:
            states.append(after(case, "first"))
            tables -= differing(states[-1], after(case, "second", "third"))
    return running - (tables & set[str]().union(*(differing(state, states[0]) for state in states)))
