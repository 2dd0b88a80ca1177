"""The `differential` check."""

from dataclasses import replace

import numpy as np

from notebook_harness.checks import backward_rules
from notebook_harness.checks.evidence import Evidence, bound_on, counted, spoken
from notebook_harness.checks.locating import Miss
from notebook_harness.checks.oracle import is_truly_float64
from notebook_harness.checks.probes import Probe, Prober, Reading
from notebook_harness.checks.sample import Sample
from notebook_harness.checks.trial import Trial
from notebook_harness.core.result import Agreement, Comparison, Result
from notebook_harness.core.runner import Runner
from notebook_harness.numerics import differences
from notebook_harness.numerics.floats import EPS32, finite, norm
from notebook_harness.numerics.statistics import ErrorStats, absolute_error, error_ratio, sensitivity

#: Targets share their probes if none has less than this share of the group's gradient.
_FAIR_SHARE = 1 / 300
_TARGETS_DIAGNOSED, _TARGETS_PLOTTED = 3, 6
_TELLING_SIZE = 16


def check_differential(trial: Trial) -> Result:
    """Input and weight gradients match finite differences under random upstream gradients, and frozen
    weights get none."""
    evidence = Evidence(trial, "differential")
    if not trial.spec.subject.has_backward():
        evidence.unverified.append("gradients: the layer has no backward")
        return evidence.skip("the layer has no backward")
    exams: list[_Exam] = []
    for sample in _samples(trial, evidence):
        with evidence.watching(sample):
            if sample.targets and backward_rules.outputs_agree(sample, evidence):
                exams.append(exam := _Exam(sample, evidence))
                exam.run()
                if not exam.misses and sum(e.key == exam.key for e in exams) == 1:
                    backward_rules.scales_with_upstream(sample, evidence)
    if trial.samples and not exams:
        evidence.unverified.append("gradients: none is expected")
        return evidence.skip("no float output depends on a float input or weight that takes a gradient")
    _report([miss for exam in exams for miss in exam.misses], evidence)
    evidence.agreements = evidence.agreements or _agreements(exams)
    _note_weaknesses(exams, evidence)
    return evidence.conclude(f"gradients match finite differences on {evidence.cases_compared()}", zeros_count=True)


def _samples(trial: Trial, evidence: Evidence) -> list[Sample]:
    """A layer whose float64 copy draws other random numbers can't be differenced against it, but the copy can."""
    if trial.oracle() or not trial.cases or trial.spec.variants or not is_truly_float64(trial.spec):
        return trial.samples
    evidence.unverified.append("gradients below float64: the layer's random numbers depend on the dtype")
    return trial.narrowed(list({c.id: c for c in (replace(c, dtype="float64") for c in trial.cases)}.values())).samples


class _Exam:
    """All the gradients of one sample.

    A float64 backward, where there is one, is probed first: on many targets at once, since its bound is tight.
    Once it has passed, it stands in for the differences.
    """

    def __init__(self, sample: Sample, evidence: Evidence) -> None:
        self.sample, self.evidence, self.key = sample, evidence, (sample.case.variant, sample.case.dtype)
        self.misses: list[Miss] = []
        #: The targets that were probed, and whether a probe could tell the gradient from zero.
        self.seen: dict[str, bool] = {}
        #: Per target, (numeric, analytic) for each probe, as slopes along a direction of unit length.
        self.points: dict[str, list[tuple[float, float]]] = {}

    def run(self) -> None:
        sample, prober = self.sample, Prober(self.sample)
        for target in sample.targets:
            prober.gradient(sample.subject, target)  # raises for a wrong shape
        targets = [target for target in sample.targets if backward_rules.can_be_probed(sample, target, self.evidence)]
        for group in _groups(prober, targets):
            self._examine(prober, group)

    def _examine(self, prober: Prober, group: list[str]) -> None:
        sample, fine = self.sample, _finer_backward(self.sample)
        probes = _probes(prober, group)
        readings = [prober.read(fine, probe) for probe in probes] if fine else []
        verified = bool(readings) and all(reading.holds for reading in readings)
        if len(group) > 1 and not verified:
            self._examine(prober, group[: len(group) // 2])
            self._examine(prober, group[len(group) // 2 :])
            return
        if fine and sample.fine_is_own and probes:
            missed = [probe for probe, reading in zip(probes, readings, strict=True) if not reading.holds]
            if verified or any(self._own_form_fails(prober, group[0], probe) for probe in missed):
                others = f" with {len(group) - 1} more" * (len(group) > 1)
                self._record(group, f"{spoken(sample, group[0])}{others}, probed in float64", readings)
                if not verified:
                    return
        for target in group if probes else ():
            mine = [p.part(target, prober.gradient(fine, target, p)) if fine and group[1:] else p for p in probes]
            if self._own_dtype_holds(prober, target, mine) and fine and verified and sample.case.values == "normal":
                got = sample.gradients.get(target, np.zeros(sample.point[target].shape))
                source = "the float64 backward, which matches finite differences, gives"
                subject, expected = spoken(sample, target), prober.gradient(fine, target)
                if target in sample.gradients and np.isfinite(expected).all():
                    bound, kind = bound_on(sample, target), f"{target} wrong"
                    self.evidence.compare(sample, subject, got, expected, bound, source, kind=kind)

    def _own_form_fails(self, prober: Prober, target: str, probe: Probe) -> bool:
        """The layer's float64 backward is at fault if it really works in float64, and fits no forward."""
        sample, fine = self.sample, self.sample.fine
        assert fine
        if not sample.fine_backward_is_exact:
            return False
        if sample.ruler is not fine:
            own = Prober(sample.on_own_form())
            if own.read(fine, own.probe(probe.directions)).holds:
                return False
        probe, reading = prober.second_look(fine, probe)
        if not reading.holds:
            self.misses.append(Miss(prober, fine, target, probe, reading))
        return not reading.holds

    def _own_dtype_holds(self, prober: Prober, target: str, probes: list[Probe]) -> bool:
        subject, readings = self.sample.subject, []
        for probe in probes:
            if not (reading := prober.read(subject, probe)).holds:
                probe, reading = prober.second_look(subject, probe)
            readings.append(reading)
            if length := norm(probe.directions[target]):
                self.points.setdefault(target, []).append((reading.numeric / length, reading.analytic / length))
            if not reading.holds:
                self.misses.append(Miss(prober, subject, target, probe, reading))
                break
        self._record([target], f"{spoken(self.sample, target)}, probed", readings)
        return readings[-1].holds

    def _record(self, targets: list[str], subject: str, readings: list[Reading]) -> None:
        analytic, numeric, allowed = np.array([(r.analytic, r.numeric, r.allowed) for r in readings]).T
        stats = ErrorStats.of(analytic, numeric, allowed, self.sample.case.dtype)
        comparison = Comparison(self.sample.case.id, subject, stats, sensitivity(numeric, allowed))
        self.evidence.comparisons.append(comparison)
        self.seen |= {target: self.seen.get(target, False) or not comparison.is_blind for target in targets}


def _finer_backward(sample: Sample) -> Runner | None:
    """Differences that are no finer than the tested dtype can't vouch for another backward."""
    return sample.fine if sample.ruler_eps < max(EPS32, sample.arithmetic.eps) else None


def _groups(prober: Prober, targets: list[str]) -> list[list[str]]:
    """Targets whose gradients are of a size, so that none can hide another."""
    sample, fine = prober.sample, _finer_backward(prober.sample)
    if not fine or len(targets) == 1 or sample.ruler_eps >= EPS32:
        return [[target] for target in targets]
    sizes = {
        t: float(np.abs(finite(prober.gradient(fine, t))).sum()) * differences.spread(sample.point[t]) for t in targets
    }
    groups: list[list[str]] = []
    for target in sorted(targets, key=lambda target: -sizes[target]):
        if groups and sizes[target] >= _FAIR_SHARE * sum(map(sizes.__getitem__, groups[-1])):
            groups[-1].append(target)
        else:
            groups.append([target])
    return [sorted(group, key=targets.index) for group in groups]


def _probes(prober: Prober, group: list[str]) -> list[Probe]:
    """Two random directions, and one with the gradient's signs, in which small errors add up."""
    sample, probes = prober.sample, []
    rng = sample.case.rng(f"directions of {group}")
    for number in range(3):
        # Moving tied values together stays on a kink, where the gradient must still be right.
        keep_ties = sample.tied and number == 2
        if number == 2 and not keep_ties and sample.fine and sample.ruler_eps < EPS32:
            break  # its tight bound leaves no room for errors that cancel by chance
        directions = {t: differences.direction(sample.ruler_point[t], rng, keep_ties) for t in group}
        for target in group if number == 1 else ():
            gradient = finite(prober.gradient(sample.subject, target))
            directions[target] = np.where(gradient != 0, np.copysign(directions[target], gradient), directions[target])
        probes.append(prober.probe(directions))
    return [probe for probe in probes if probe.slope.smooth.any()]


def _report(misses: list[Miss], evidence: Evidence) -> None:
    """Naming the wrong elements costs many calls, so only the failures that a message might show get that."""
    trial, chosen = evidence.trial, set()
    for target in list(dict.fromkeys(m.target for m in sorted(misses, key=_size)))[:_TARGETS_DIAGNOSED]:
        mine = [miss for miss in misses if miss.target == target]
        plainest = [miss for miss in mine if miss.prober.sample is trial.samples[0]]
        telling = [miss for miss in (*plainest, *sorted(mine, key=_size)) if _size(miss) >= _TELLING_SIZE]
        chosen |= {id(miss) for miss in (min(mine, key=_size), *telling[:1]) if not trial.in_a_hurry}
    for miss in misses:
        with evidence.watching(miss.prober.sample):
            _add_finding(miss, id(miss) in chosen, evidence)


def _size(miss: Miss) -> int:
    return miss.prober.sample.size


def _add_finding(miss: Miss, locate: bool, evidence: Evidence) -> None:
    sample, subject = miss.prober.sample, f"the gradient of {miss.target}"
    pattern, where, reading, arrays = "wrong", "along a random direction", miss.reading, {}
    if miss.target not in sample.gradients:
        pattern = "missing, although the output depends on it"
        pattern += " (nh.Input(grad=False) declares that)" if miss.target in sample.inputs else " and it isn't frozen"
    elif locate and (found := miss.locate()):
        pattern, where, reading, arrays = found.pattern, f"at {list(found.index)}", found.reading, found.arrays
        known = ~np.isnan(arrays["allowed"])
        values = (tuple(arrays[side][known].tolist()) for side in ("expected", "got"))
        if all(agreement.label != miss.target for agreement in evidence.agreements):
            evidence.agreements.append(Agreement(miss.target, *values))
        if known.all():
            errors = absolute_error(arrays["got"], arrays["expected"])
            evidence.offer_map(sample, subject, error_ratio(errors, arrays["allowed"]))
    arrays = {**{f"upstream of {name}": u for name, u in sample.upstream.items()}, **arrays}
    values_seen = f"backward gave {reading.analytic:.7g}, finite differences give {reading.numeric:.7g}"
    detail = f"{where}: {values_seen} (allowed error {reading.allowed:.2g})"
    evidence.add(sample, f"{subject} is {pattern}", detail, kind=f"{miss.target} wrong", arrays=arrays)


def _agreements(exams: list[_Exam]) -> list[Agreement]:
    points: dict[str, list[tuple[float, float]]] = {}
    for exam in [exam for exam in exams if exam.sample.case.values in ("normal", "negative", "ties")] or exams:
        for target, found in exam.points.items():
            points.setdefault(target, []).extend(found)
    return [Agreement(target, *zip(*found, strict=True)) for target, found in list(points.items())[:_TARGETS_PLOTTED]]


def _note_weaknesses(exams: list[_Exam], evidence: Evidence) -> None:
    if any(exam.sample.ruler_eps >= EPS32 for exam in exams):
        evidence.unverified.append("small gradient errors: with no true float64 form, the differences are coarse")
    for target in dict.fromkeys(target for exam in exams for target in exam.sample.targets):
        if not any(seen := [exam.seen[target] for exam in exams if target in exam.seen]):
            why = "it is too small to tell from zero" if seen else "every output sits on a kink, or it is not finite"
            evidence.unverified.append(f"the gradient of {target}: {why}")
    if left_out := sum(comparison.left_out for comparison in evidence.comparisons):
        half = ", or are sums that torch keeps in half precision" * any("16" in e.sample.case.dtype for e in exams)
        evidence.notes.append(f"{counted(left_out, 'element')} of gradients were left out: they lie near a kink{half}.")
    if unprobed := len(exams) - len({comparison.case for comparison in evidence.comparisons}):
        evidence.notes.append(
            f"On {counted(unprobed, 'case')}, every output sits on a kink or overflows, so nothing was compared."
        )
