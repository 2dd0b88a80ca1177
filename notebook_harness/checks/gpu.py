"""The `gpu` check."""

import math
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from notebook_harness.checks.evidence import EXACT, Evidence, bound_on, counted, spoken
from notebook_harness.checks.sample import Sample
from notebook_harness.checks.trial import Trial
from notebook_harness.core.result import Listing, Result, Status, Table
from notebook_harness.cuda import coverage, poison, session
from notebook_harness.numerics import patterns
from notebook_harness.numerics.floats import identical
from notebook_harness.numerics.tolerance import Arrays

_LINES_NAMED, _PRINTED_SHOWN = 8, 500


def check_gpu(trial: Trial) -> Result:
    """No launch has a memory or synchronisation fault, every output element is written, results don't
    depend on the order in which threads run, and every device at hand agrees."""
    evidence = Evidence(trial, "gpu")
    for sample in trial.samples:
        with evidence.watching(sample):
            _examine(sample, evidence)
    # A tall batch is costly, so a layer that launches nothing is spared it.
    edges = [trial.sample(case) for case in trial.edge_cases if trial.launches or not trial.cases]
    for sample in edges:
        with evidence.watching(sample, may_refuse=True):
            _all_written(sample, _run(sample), evidence)
    if not trial.launches:
        evidence.findings.clear()  # the other checks report a crash that has nothing to do with a kernel
        evidence.unverified.append("kernels: none launched through nh.Kernel")
        return evidence.skip("no kernel was launched through nh.Kernel")
    _read_the_log({sample.case.id: sample for sample in (*trial.samples, *edges)}, evidence)
    ran = [launch for launch in trial.launches if launch.ran]
    if not ran and not evidence.findings:
        evidence.add(None, "no launch got as far as running, and the layer hid the error", status=Status.INCOMPLETE)
    # A fault cuts its call short, so the lines that were executed would then say little.
    (_show_faulty_lines if any(launch.faults for launch in trial.launches) else _show_coverage)(evidence)
    on_gpu = any(launch.device == "cuda" for launch in ran)
    evidence.unverified += ["never ran on a GPU"] * (not on_gpu)
    devices = "the GPU and the emulator, which agree" if on_gpu else "the emulator"
    orders = f"the same results in {len(session.ORDERS)} thread orders"
    return evidence.conclude(f"no fault in {counted(len(ran), 'launch')} on {devices}; {orders}", zeros_count=True)


def _run(sample: Sample, **settings: Any) -> dict[str, np.ndarray]:
    """Outputs and gradients, computed afresh."""
    with session.using(seed=sample.case.seed, **settings):
        outputs = sample.subject.forward(sample.point)
        if not sample.targets:
            return outputs
        gradients = sample.subject.gradients(sample.point, sample.upstream)
    return outputs | {name: gradients[name] for name in sample.targets if name in gradients}


def _examine(sample: Sample, evidence: Evidence) -> None:
    log, before = evidence.trial.launches, len(evidence.trial.launches)
    first = _run(sample)
    if len(log) == before or not _all_written(sample, first, evidence) or any(r.unchecked for r in log[before:]):
        return
    atomics = any(launch.float_atomics for launch in log[before:])
    if log[-1].device == "cuda":
        on_gpu, first = first, _run(sample, device="emulator")
        _agree(sample, on_gpu, first, evidence, False, "the emulator gives", "on the GPU, {subject} is {pattern}")
    for order in session.ORDERS[1:]:
        # The other pattern shows reads of unwritten integers, which are too narrow for a launch to spot.
        other = _run(sample, device="emulator", order=order, poison=int(order == session.ORDERS[-1]))
        headline = "{subject} depends on the order in which threads run: look for a missing barrier or atomic"
        if not atomics and not _same(other, first):
            if _same(_run(sample, device="emulator", order=order), first):
                headline = "{subject} depends on unwritten memory: it changes with what nh.empty fills arrays with"
            elif not _same(_run(sample, device="emulator"), first):
                headline = "{subject} changes from one call to the next, even with threads in the same order"
        if not _agree(sample, other, first, evidence, not atomics, f"with threads {order}; in forward order", headline):
            return


def _same(results: Arrays, others: Arrays) -> bool:
    return all(identical(results[name], others[name]) for name in others)


def _agree(
    sample: Sample, got: Arrays, expected: Arrays, evidence: Evidence, exact: bool, source: str, headline: str
) -> bool:
    # Element by element, a gradient has a known tolerance on standard-normal values only.
    names = [name for name in expected if exact or name in sample.outputs or sample.case.values == "normal"]
    bounds = {name: EXACT if exact else bound_on(sample, name, 2) for name in names}
    return all(
        evidence.compare_twins(sample, spoken(sample, name), got[name], expected[name], bound, source, headline)
        for name, bound in bounds.items()
    )


def _all_written(sample: Sample, results: Arrays, evidence: Evidence) -> bool:
    """A right answer might equal one poison pattern by chance, but never both."""
    suspects = {name: mask for name, result in results.items() if (mask := poison.is_poison(result)).any()}
    second, clean = _run(sample, poison=1) if suspects else {}, True
    for name, mask in suspects.items():
        if (unwritten := mask & poison.is_poison(second[name], 1)).any():
            clean, subject = False, spoken(sample, name)
            detail = f"first at {np.argwhere(unwritten)[0].tolist()}: it still holds what nh.empty filled it with"
            headline = f"{subject} is never written {patterns.where(unwritten)}".strip()
            evidence.add(sample, headline, detail, kind=f"{subject} unwritten", arrays={"got": results[name]})
    return clean


def _read_the_log(samples: dict[str, Sample], evidence: Evidence) -> None:
    """A fault counts whichever check met it, even if the layer caught the error."""
    launches, seen = evidence.trial.launches, {(finding.case, finding.kind) for finding in evidence.findings}
    for launch in launches:
        sample = samples.get(launch.case)
        for fault in launch.faults:
            if (key := (launch.case, f"{fault.kind} {fault.places}")) not in seen:
                seen.add(key)
                evidence.add(sample, fault.headline, *fault.details, kind=key[1])
        if launch.unchecked and (launch.case, launch.unchecked) not in seen:
            seen.add((launch.case, launch.unchecked))
            evidence.add(sample, launch.unchecked, status=Status.INCOMPLETE)
    warnings = {(warning.headline, warning.places): warning for launch in launches for warning in launch.warnings}
    evidence.notes += [f"Warning: {warning}" for warning in warnings.values()]
    if talker := next((launch for launch in launches if launch.printed), None):
        evidence.notes.append(f"{talker.kernel} printed: {talker.printed[:_PRINTED_SHOWN].rstrip()}")
    rows = []
    for (kernel, device), count in Counter((launch.kernel, launch.device) for launch in launches).items():
        mine = [launch for launch in launches if (launch.kernel, launch.device) == (kernel, device)]
        biggest = max(mine, key=lambda launch: math.prod(launch.grid + launch.block))
        faulty = sum(bool(launch.faults) for launch in mine)
        rows.append((kernel, device, str(count), str(faulty), f"grid {biggest.grid}, block {biggest.block}"))
    evidence.tables.append(
        Table("Kernels", ("kernel", "device", "launches", "with a fault", "largest launch"), tuple(rows))
    )


def _show_faulty_lines(evidence: Evidence) -> None:
    marks: dict[tuple[str, str], set[int]] = defaultdict(set)
    for launch in evidence.trial.launches:
        for name, text, line in (source for fault in launch.faults for source in fault.sources):
            marks[name, text].add(line)
    for (name, text), lines in marks.items():
        if text:
            evidence.listings.append(Listing(f"{name}: the lines that a fault names", text, tuple(sorted(lines))))


def _show_coverage(evidence: Evidence) -> None:
    for file in coverage.by_file(launch.coverage for launch in evidence.trial.launches if launch.coverage):
        title = f"{file.name}: {file.lines - len(file.missed)} of {counted(file.lines, 'line')} executed"
        evidence.listings.append(Listing(title + "; the rest are marked" * bool(file.missed), file.text, file.missed))
        if file.missed:
            named = ", ".join(map(str, file.missed[:_LINES_NAMED])) + ", …" * (len(file.missed) > _LINES_NAMED)
            evidence.unverified.append(f"{file.name}: no case executed line{'s' * (len(file.missed) > 1)} {named}")
