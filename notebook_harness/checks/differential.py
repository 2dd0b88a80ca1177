"""The `differential` check."""

from dataclasses import dataclass

import numpy as np

from notebook_harness.checks.evidence import Evidence, bound_on, counted, spoken
from notebook_harness.checks.probes import Prober, Reading
from notebook_harness.checks.sample import Sample
from notebook_harness.checks.trial import Trial
from notebook_harness.core.result import Agreement, Comparison, Result, Status
from notebook_harness.core.runner import Runner, weight_name
from notebook_harness.numerics import differences, patterns
from notebook_harness.numerics.floats import EPS32, finite, identical, largest, wide
from notebook_harness.numerics.statistics import ErrorStats, error_ratio, sensitivity

_PROBES = 3
#: A wrong gradient up to this size is differenced element by element, to show its pattern.
_SMALL_GRADIENT = 512
_PLOTTED_ELEMENTS = 24
_WRONG = "{subject} is {pattern}"


@dataclass(frozen=True)
class _Probe:
    prober: Prober
    runner: Runner
    target: str
    upstream: np.ndarray
    direction: np.ndarray
    reading: Reading


def check_differential(trial: Trial) -> Result:
    """Input and weight gradients match finite differences under random upstream gradients, and frozen
    weights get none."""
    evidence, misses = Evidence(trial, "differential"), []
    if not trial.spec.subject.has_backward():
        evidence.unverified.append("gradients: the layer has no backward")
        return evidence.skip("the layer has no backward")
    probed: list[Prober] = []
    for sample in trial.samples:
        with evidence.watching(sample):
            if sample.targets and _outputs_agree(sample, evidence):
                probed.append(Prober(sample))
                misses += _examine(probed[-1], evidence)
    if trial.samples and not probed:
        return evidence.skip("no float output depends on a float input or weight")
    _report(misses, evidence)
    for prober in probed[:1] if not evidence.agreements else ():
        with evidence.watching(prober.sample):
            _plot_some_elements(prober, evidence)
    _note_weaknesses(probed, evidence)
    return evidence.conclude(f"gradients match finite differences on {evidence.cases_compared()}", zeros_count=True)


def _outputs_agree(sample: Sample, evidence: Evidence) -> bool:
    """A layer's training path must give what its inference path does, and freeze what it says it does."""
    if [y.shape for y in sample.outputs.values()] != [y.shape for y in sample.ruler_outputs.values()]:
        evidence.add(
            sample,
            "the outputs' shapes differ from the reference's, so there is nothing to difference",
            status=Status.INCOMPLETE,
        )
        return False
    outputs, gradients = sample.subject.vjp(sample.point, sample.upstream)
    for name in map(weight_name, sample.subject.layer.frozen_weights()):
        if name in gradients and wide(gradients[name]).any():
            evidence.add(sample, f"{name} is frozen, but backward gives it a gradient")
    headline = "{subject} is not the same from vjp as from forward"
    return all(
        identical(outputs[name], y)
        or evidence.compare(
            sample, spoken(sample, name), outputs[name], y, bound_on(sample, name, 2), "forward gives", headline
        )
        for name, y in sample.outputs.items()
    )


def _examine(prober: Prober, evidence: Evidence) -> list[_Probe]:
    sample, misses = prober.sample, []
    twin = sample.ruler if sample.expected_gradients is not None else None
    for target in sample.targets:
        by_runner = _probe(prober, target, [sample.subject, *filter(None, [twin])])
        if not by_runner[0]:
            continue
        readings, subject = [probe.reading for probe in by_runner[0]], spoken(sample, target)
        evidence.comparisons.append(_comparison(sample, subject, readings))
        twin_misses = [probe for probes in by_runner[1:] for probe in probes if probe.reading.ratio > 1]
        own_twin = not (sample.oracle and sample.oracle.independent)
        found = [probe for probe in by_runner[0] if probe.reading.ratio > 1] + twin_misses * own_twin
        if not _is_finite(prober, target, evidence):
            continue
        misses += found[:1]
        verified = sample.expected_gradients if not twin_misses else None
        if verified and target in verified and not found and sample.case.values == "normal":
            got, source = (sample.gradients[target], "the float64 backward, which matches finite differences, gives")
            evidence.compare(sample, subject, got, verified[target], bound_on(sample, target), source)
    return misses


def _probe(prober: Prober, target: str, runners: list[Runner]) -> list[list[_Probe]]:
    sample, rng = prober.sample, prober.sample.case.rng(f"directions of {target}")
    by_runner: list[list[_Probe]] = [[] for _ in runners]
    for number in range(_PROBES):
        upstream = prober.upstream(number)
        # Moving tied values together stays on a kink, where the gradient must still be right.
        along = differences.direction(sample.ruler_point[target], rng, sample.case.values == "ties" and number == 2)
        if number == 1 and (gradient := prober.gradient(sample.subject, target, upstream)) is not None:
            along = np.where(finite(gradient) != 0, np.copysign(along, finite(gradient)), along)  # small errors add up
        slope = prober.slope(target, along)
        for runner, probes in zip(runners, by_runner, strict=True) if slope.smooth.any() else ():
            probes.append(_Probe(prober, runner, target, upstream, along, prober.read(runner, target, upstream, slope)))
    return by_runner


def _comparison(sample: Sample, subject: str, readings: list[Reading]) -> Comparison:
    analytic, numeric, allowed = np.array([(r.analytic, r.numeric, r.allowed) for r in readings]).T
    stats = ErrorStats.of(analytic, numeric, allowed, sample.case.dtype)
    return Comparison(sample.case.id, f"{subject}, probed", stats, sensitivity(numeric, allowed))


def _is_finite(prober: Prober, target: str, evidence: Evidence) -> bool:
    """Even on a kink, which the probes leave out, a gradient must be finite."""
    sample, gradient = prober.sample, prober.sample.gradients.get(target)
    if gradient is None or np.isfinite(wide(gradient)).all():
        return True
    near_overflow = np.abs(finite(gradient)).max() > largest(gradient.dtype) / 16
    reference = sample.expected_gradients if sample.oracle and sample.oracle.independent else None
    meant = not np.isfinite(prober.y).all() or (reference and not np.isfinite(reference[target]).all())
    if near_overflow or meant:
        evidence.comparisons.pop()
    else:
        broken = ~np.isfinite(wide(gradient))
        pattern = patterns.describe(gradient, np.zeros(gradient.shape), broken)
        detail = f"at {np.argwhere(broken)[0].tolist()}, although the outputs are finite"
        evidence.add(
            sample,
            f"the gradient of {target} is {pattern}",
            detail,
            kind=f"{target} not finite",
            arrays={"got": gradient},
        )
    return False


def _report(misses: list[_Probe], evidence: Evidence) -> None:
    """Naming the wrong elements costs many calls, so only each target's smallest failure gets that."""
    diagnosed = set()
    for miss in sorted(misses, key=lambda miss: miss.prober.sample.size):
        sample, subject = miss.prober.sample, f"the gradient of {miss.target}"
        with evidence.watching(sample):
            reading, pattern = miss.reading, "wrong"
            arrays: dict[str, np.ndarray] = {}
            where = "along a random direction"
            if miss.prober.gradient(miss.runner, miss.target, miss.upstream) is None:
                pattern = "missing, although the output depends on it (nh.Input(grad=False) declares that)"
            elif miss.target not in diagnosed:
                diagnosed.add(miss.target)
                pattern, where, reading, arrays = _locate(miss, evidence) or (pattern, where, reading, arrays)
            values = f"backward gave {reading.analytic:.7g}, finite differences give {reading.numeric:.7g}"
            detail = f"{where}: {values} (allowed error {reading.allowed:.2g})"
            evidence.add(sample, f"{subject} is {pattern}", detail, kind=f"{subject} {_WRONG}", arrays=arrays)


def _elements(prober: Prober, runner: Runner, target: str, upstream: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Rows of analytic value, numeric value and allowed error, for the given flat indices."""
    x, rows = prober.sample.ruler_point[target], []
    scale = float(np.abs(differences.direction(x, prober.sample.case.rng("scale"))).mean()) or 1.0
    for index in indices:
        along = np.zeros(x.shape)
        along.flat[index] = scale
        reading = prober.read(runner, target, upstream, prober.slope(target, along))
        rows.append((reading.analytic / scale, reading.numeric / scale, reading.allowed / scale))
    return np.array(rows).T


def _bisect(miss: _Probe) -> np.ndarray:
    """The element that carries most of the discrepancy. By linearity, what one half lacks the other has."""
    suspects, gap = np.arange(miss.direction.size), miss.reading.analytic - miss.reading.numeric
    while suspects.size > 1:
        first, second = np.array_split(suspects, 2)
        along = np.zeros(miss.direction.shape)
        along.flat[first] = miss.direction.flat[first]
        reading = miss.prober.read(miss.runner, miss.target, miss.upstream, miss.prober.slope(miss.target, along))
        share = reading.analytic - reading.numeric
        suspects, gap = (first, share) if abs(share) >= abs(gap - share) else (second, gap - share)
    return suspects


def _locate(miss: _Probe, evidence: Evidence) -> tuple[str, str, Reading, dict[str, np.ndarray]] | None:
    shape, whole = miss.direction.shape, miss.direction.size <= _SMALL_GRADIENT
    indices = np.arange(miss.direction.size) if whole else _bisect(miss)
    analytic, numeric, allowed = _elements(miss.prober, miss.runner, miss.target, miss.upstream, indices)
    ratios = error_ratio(np.abs(analytic - numeric), allowed)
    worst = int(np.argmax(ratios))
    if ratios[worst] <= 1:
        return None
    evidence.agreements.append(Agreement(miss.target, tuple(numeric.tolist()), tuple(analytic.tolist())))
    where = f"at {[int(i) for i in np.unravel_index(indices[worst], shape)]}"
    reading = Reading(analytic[worst], numeric[worst], allowed[worst])
    if not whole:
        return "wrong", where, reading, {}
    evidence.offer_map(miss.prober.sample, f"the gradient of {miss.target}", ratios.reshape(shape))
    arrays = {"got": analytic.reshape(shape), "expected": numeric.reshape(shape), "allowed": allowed.reshape(shape)}
    return (patterns.describe(arrays["got"], arrays["expected"], ratios.reshape(shape) > 1), where, reading, arrays)


def _plot_some_elements(prober: Prober, evidence: Evidence) -> None:
    sample = prober.sample
    for target in sample.targets[:6]:
        indices = sample.case.rng("plot").permutation(sample.point[target].size)[:_PLOTTED_ELEMENTS]
        analytic, numeric, _ = _elements(prober, sample.subject, target, prober.upstream(0), indices)
        evidence.agreements.append(Agreement(target, tuple(numeric.tolist()), tuple(analytic.tolist())))


def _note_weaknesses(probed: list[Prober], evidence: Evidence) -> None:
    if any(prober.sample.ruler_eps >= EPS32 for prober in probed):
        evidence.unverified.append("small gradient errors: with no true float64 form, the differences are coarse")
    for target in dict.fromkeys(target for prober in probed for target in prober.sample.targets):
        mine = [c for c in evidence.comparisons if c.subject.startswith(f"the gradient of {target},")]
        if all(comparison.is_blind for comparison in mine):
            why = "it is too small to tell from zero" if mine else "every output sits on a kink"
            evidence.unverified.append(f"the gradient of {target}: {why}")
    if unprobed := len(probed) - len({comparison.case for comparison in evidence.comparisons}):
        evidence.notes.append(
            f"On {counted(unprobed, 'case')}, every output sits on a kink or overflows, so nothing was compared."
        )
