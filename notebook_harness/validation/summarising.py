"""Runs a spec's checks, and gathers what they find."""

import re
from collections.abc import Sequence

from notebook_harness.adapters import recognised
from notebook_harness.checks import CHECKS
from notebook_harness.core.function import Function
from notebook_harness.core.runner import attempt
from notebook_harness.core.spec import Spec
from notebook_harness.core.summary import Summary
from notebook_harness.cuda import session
from notebook_harness.errors import UsageError, unknown
from notebook_harness.judging import budget, progress
from notebook_harness.judging.validation import Validation
from notebook_harness.validation import environment
from notebook_harness.validation.blame import blame
from notebook_harness.validation.progress_line import showing_progress
from notebook_harness.validation.running import allowances, isolated, run_check

_NO_NAME = re.compile(r"_*([a-z]\d*|lambda|fn|fun|func|function|forward|fwd|call|run|launch|launcher|wrapper)")
_KERNELS_NAMED = 3


def selected_checks(spec: Spec, informing: bool = False) -> list[str]:
    for name in (*(spec.checks or ()), *spec.require, *spec.expect):
        if name not in CHECKS:
            raise unknown("check", name, CHECKS)
    if spec.checks is not None and not spec.checks:
        raise UsageError(f"checks is empty. Leave it out, or choose from: {', '.join(CHECKS)}.")
    usual = [name for name, check in CHECKS.items() if _is_usual(name, spec) and (informing or not check.informs)]
    return [name for name in CHECKS if name in (*(usual if spec.checks is None else spec.checks), *spec.require)]


def summarise(spec: Spec, device: str | None = None, target: str = "", informing: bool = False) -> Summary:
    """`target` is what the command line calls this spec. `informing` adds the checks that only measure."""
    names, device = selected_checks(spec, informing), session.choose_device(device)
    with isolated(spec.precision), showing_progress(spec.title):
        spec, results = spec.mapped(recognised), []
        validation = Validation(spec.subject.covering(spec), target, whole=not (spec.case or spec.cases))
        tolerant = "gpu" in spec.known  # so that a known fault doesn't keep the other checks from the numbers
        with session.using(device=device, log=validation.launches, tolerant=tolerant):
            _check_huge_sizes(validation, names)
            for name in names:
                progress.tell().check_started(spec.title, name, names)
                validation.run_check = run_check if _judges_by_default(name, spec) else None
                results.append(run_check(name, validation))
                progress.tell().check_finished(results[-1])
            validation.run_check = None
            with session.using(log=[]):
                results = [blame(result, validation) for result in results]
                exhibits = spec.subject.exhibits(validation.spec)
    validation.close()
    not_run = [name for name in CHECKS if name not in names and _judges_by_default(name, spec)]
    home = getattr(spec.subject, "device", None)  # a torch module's
    used = environment.device_used(validation.launches, device == "cuda" == getattr(home, "type", ""))
    return Summary(
        _title(spec, validation.launches),
        tuple(results),
        description=spec.subject.description(),
        device=used or spec.subject.accelerator_name(),
        seed=spec.seed,
        allowances=allowances(spec.precision, spec.tolerance),
        not_run=(*not_run, "other cases") if spec.case or spec.cases else tuple(not_run),
        versions=environment.versions(with_cuda=bool(validation.launches)),
        target=target,
        exhibits=exhibits,
        date=environment.now(),
        largest_sizes=validation.largest_sizes,
    )


def _title(spec: Spec, launches: Sequence[session.LaunchRecord]) -> str:
    """A function that only launches kernels, under a name that says nothing, goes by theirs."""
    kernels = list(dict.fromkeys(launch.kernel for launch in launches))
    is_nameless = not spec.name and isinstance(spec.subject, Function) and _NO_NAME.fullmatch(spec.title)
    return " + ".join(kernels) if is_nameless and 0 < len(kernels) <= _KERNELS_NAMED else spec.title


def _is_usual(name: str, spec: Spec) -> bool:
    return not CHECKS[name].on_request or CHECKS[name].applies_to(spec)


def _judges_by_default(name: str, spec: Spec) -> bool:
    return _is_usual(name, spec) and not CHECKS[name].informs


def _check_huge_sizes(validation: Validation, names: list[str]) -> None:
    """Raises for a size that can't be held, unless `gpu` can run a sample of its launches."""
    if validation.huge_cases:
        attempt(lambda: validation.point(validation.cases[0]).outputs)
        if not (validation.launches and "gpu" in names):
            budget.check_fits(validation.spec, validation.huge_cases)
