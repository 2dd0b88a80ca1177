"""The `purity` check."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from notebook_harness.checks.evidence import EXACT, Bound, Evidence, spoken
from notebook_harness.checks.sample import Sample
from notebook_harness.checks.trial import Trial
from notebook_harness.core import sweep, values
from notebook_harness.core.result import Result
from notebook_harness.core.runner import Runner, snapshot, upstream_for, weight_name
from notebook_harness.numerics.floats import as_type, finite, identical, is_float, rms
from notebook_harness.numerics.tolerance import Arrays, attempt

_DECLARE = "If that is by design, list it in overwrites=."


def check_purity(trial: Trial) -> Result:
    """Inputs, weights, upstream gradients and earlier results are left untouched, and calls A, B, A give A's answer
    twice."""
    evidence, seen = Evidence(trial, "purity"), set()
    for sample in trial.samples:
        first = (sample.case.variant, sample.case.dtype) not in seen
        seen.add((sample.case.variant, sample.case.dtype))
        with evidence.watching(sample):
            before = len(evidence.findings)
            _leaves_its_arguments(sample, evidence)
            if first and len(evidence.findings) == before:
                _remembers_nothing(sample, evidence)
    for sample in trial.samples[:1] if not evidence.findings else ():
        if sample.is_random:
            evidence.notes.append("The layer draws random numbers. Every call was replayed under one seed.")
    claim = f"arguments are left untouched on {evidence.cases_compared()}, and no call changes a later one"
    return evidence.conclude(claim, zeros_count=True)


def _leaves_its_arguments(sample: Sample, evidence: Evidence) -> None:
    runner = sample.subject
    spoiled = _spoiled(sample, runner)
    if spoiled and (twin := runner.layer.out_of_place()):
        evidence.notes.append("Its writes in place are declared with inplace=True.")
        spoiled = _spoiled(sample, runner.on(twin))
    for headline, got, expected in spoiled:
        before = len(evidence.findings)
        evidence.compare(sample, headline, got, expected, EXACT, "before the call it was", "{subject}")
        evidence.findings[before:] = [replace(f, details=(*f.details, _DECLARE)) for f in evidence.findings[before:]]
    if not spoiled:
        for name in sample.inputs.keys() - sample.spec.spoiled:
            evidence.record_identical(sample, f"{name}, after a call", sample.inputs[name], EXACT)


def _spoiled(sample: Sample, runner: Runner) -> list[tuple[str, np.ndarray, np.ndarray]]:
    """What was overwritten, in words, with its new and its old values."""
    found: dict[str, tuple[str, np.ndarray, np.ndarray]] = {}

    def look(culprit: str, live: Arrays, old: Arrays, words: Callable[[str], str] = str) -> None:
        for name in old:
            if name not in sample.spec.spoiled and name in live and not identical(live[name], old[name]):
                found.setdefault(words(name), (f"{culprit} overwrites {words(name)}", live[name].copy(), old[name]))

    runner.live_forward(point := runner.copied(sample.point))
    look("forward", point, sample.inputs)
    if sample.targets:
        outputs, pull = runner.live_vjp(point := runner.copied(sample.point))
        look("forward", point, sample.inputs)
        given, upstream = snapshot(outputs), upstream_for(outputs, sample.upstream)
        pull(live := snapshot(upstream))
        look("backward", point, sample.inputs)
        if "grad" not in sample.spec.spoiled:
            look("backward", live, upstream, lambda name: "its upstream gradient" + f" of {name}" * (name != "output"))
        look("backward", _own(outputs, point, sample), given, lambda name: f"{spoken(sample, name)} of forward")
    return list(found.values())


def _own(results: Arrays, point: Arrays, sample: Sample) -> dict[str, np.ndarray]:
    """The results that aren't views of an input, and so aren't bound to change with it."""
    inputs = [point[name] for name in sample.inputs]
    return {name: y for name, y in results.items() if not any(np.may_share_memory(y, x) for x in inputs)}


def _answers(sample: Sample, runner: Runner) -> dict[str, np.ndarray]:
    outputs = runner.forward(sample.point)
    return outputs | (runner.gradients(sample.point, sample.upstream) if sample.targets else {})


def _same(sample: Sample, got: Arrays, expected: Arrays, evidence: Evidence, headline: str) -> bool:
    names = [name for name in expected if name in sample.outputs or name in sample.targets]
    return all(
        evidence.compare(
            sample, spoken(sample, n), got[n], expected[n], _rounding(sample, expected[n]), "it was", headline
        )
        for n in names
        if n in got
    )


def _rounding(sample: Sample, expected: np.ndarray) -> Bound:
    """Atomics and some BLAS don't repeat their bits. The usual bound is no use here: it is measured by calling the
    layer, so one that drifts would widen it."""
    if not is_float(expected.dtype):
        return EXACT
    sources = {**sample.point, **sample.upstream}
    relative = 2 * sample.arithmetic.relative_error(sample.terms(expected, sources))
    size = max(rms(expected), sample.arithmetic.tiny, *(rms(y) for y in sample.outputs.values() if is_float(y.dtype)))
    return Bound(lambda: relative * np.maximum(np.abs(finite(expected)), size))


def _remembers_nothing(a: Sample, evidence: Evidence) -> None:
    runner, b = a.runners.unused(a.case), _other_values(a)
    first = _answers(a, runner)
    steps = (
        lambda: _keeps_its_weights(a, runner, evidence),
        lambda: _same(a, _answers(a, runner), first, evidence, "{subject} changes when the same call is repeated"),
        lambda: b is None or _keeps_earlier_results(a, b, runner, evidence),
        lambda: b is None or _follows_its_inputs(a, b, runner, evidence),
        lambda: _same(a, _answers(a, runner), first, evidence, "{subject} changes after a call on other values"),
        lambda: _forgets_other_cases(a, runner, first, evidence),
        lambda: _same(a, first, a.outputs, evidence, "{subject} is not what the very first call gave"),
    )
    all(step() for step in steps)


def _other_values(a: Sample) -> Sample | None:
    drawn = values.draw_inputs(a.spec, replace(a.case, values="normal"), "second call")
    if any(drawn[name].shape != x.shape for name, x in a.inputs.items()):
        return None
    b = a.varied({name: as_type(np.array(drawn[name]), x.dtype) for name, x in a.inputs.items()})
    b.subject = a.runners.unused(a.case)
    return None if b.outside_domain or not attempt(lambda _: b.outputs, {}) else b


def _keeps_its_weights(sample: Sample, runner: Runner, evidence: Evidence) -> bool:
    now = {weight_name(name): weight for name, weight in runner.layer.named_weights().items()}
    changed = [name for name, old in runner.weights.items() if name in now and not identical(now[name], old)]
    for name in changed:
        if name not in sample.spec.spoiled:
            advice = "If that is by design, make it state, or list it in overwrites=."
            evidence.add(sample, f"a call overwrites {name}", advice, arrays={"got": now[name].copy()})
    return not changed


def _keeps_earlier_results(a: Sample, b: Sample, runner: Runner, evidence: Evidence) -> bool:
    """Buffers that are reused, and values saved for a backward that a later call replaces."""
    held = runner.live_forward(point := runner.copied(a.point))
    if a.targets:
        outputs, pull = runner.live_vjp(runner.copied(a.point))
        held |= pull(upstream_for(outputs, a.upstream))
    held |= {name: point[name] for name in a.inputs if name not in held}
    kept = snapshot(held)
    if not _same(
        b, _answers(b, runner), {**b.outputs, **b.gradients}, evidence, "{subject} depends on the call before"
    ):
        return False
    for name, old in kept.items():
        if not identical(held[name], old):
            subject = name if name in a.inputs and name not in a.gradients else spoken(a, name)
            headline = "a later call overwrites {subject} of an earlier one"
            return evidence.compare(a, subject, held[name].copy(), old, EXACT, "it was", headline)
    if not (a.targets and runner.layer.has_own_pullback()):
        return True
    outputs, pull = runner.live_vjp(runner.copied(a.point))
    runner.live_vjp(runner.copied(b.point))
    headline = "{subject} changes when another forward runs before its backward"
    return _same(a, pull(upstream_for(outputs, a.upstream)), a.gradients, evidence, headline)


def _follows_its_inputs(a: Sample, b: Sample, runner: Runner, evidence: Evidence) -> bool:
    """A cache keyed on an array's identity or address goes stale when the array is refilled."""
    runner.live_forward(point := runner.copied(a.point))
    for name, x in b.inputs.items():
        point[name][...] = x
    headline = "{subject} is stale when an input array is refilled and passed again"
    return _same(b, snapshot(runner.live_forward(point)), b.outputs, evidence, headline)


def _forgets_other_cases(a: Sample, runner: Runner, first: Arrays, evidence: Evidence) -> bool:
    for case in sweep.extremes(a.spec, a.case):
        attempt(runner.forward, values.draw_inputs(a.spec, case))
        headline = f"{{subject}} changes after a call on {case}"
        if not _same(a, runner.forward(a.point), first, evidence, headline):
            return False
    return True
