"""`nh.validate`."""

import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from notebook_harness.checks import CHECKS, progress
from notebook_harness.checks.evidence import describe_exception
from notebook_harness.checks.trial import Trial
from notebook_harness.core import randomness
from notebook_harness.core.result import Result, Status
from notebook_harness.core.spec import Spec
from notebook_harness.core.summary import Summary
from notebook_harness.cuda import session
from notebook_harness.errors import UsageError, unknown
from notebook_harness.validation import environment
from notebook_harness.validation.blame import blame
from notebook_harness.validation.report import Report
from notebook_harness.validation.watching import showing_progress


def validate(
    layer: Any, inputs: Sequence[Any] | Mapping[str, Any] | None = None, *, device: str | None = None, **options: Any
) -> Report:
    """Runs the checks on a spec, or on a layer with its inputs. The options are those of `Spec`.

    A fault in the layer never raises: it is a result. A mistake in the call raises at once.
    """
    if isinstance(layer, Spec):
        changes = options if inputs is None else {**options, "inputs": inputs}
        return run(replace(layer, **changes) if changes else layer, device)
    if inputs is None:
        raise UsageError('validate needs the layer\'s inputs too, as in validate(layer, [("batch", 64)])')
    return run(Spec(layer, inputs, **options), device)


def selected_checks(spec: Spec, informing: bool = False) -> list[str]:
    for name in (*(spec.checks or ()), *spec.require, *spec.expect):
        if name not in CHECKS:
            raise unknown("check", name, CHECKS)
    if spec.checks is not None and not spec.checks:
        raise UsageError(f"checks is empty. Leave it out, or choose from: {', '.join(CHECKS)}.")
    usual = [name for name, check in CHECKS.items() if not check.on_request and (informing or not check.informs)]
    return [name for name in CHECKS if name in (*(usual if spec.checks is None else spec.checks), *spec.require)]


def run(spec: Spec, device: str | None = None, target: str = "", informing: bool = False) -> Report:
    """`target` is what the command line calls this spec. `informing` adds the checks that only measure."""
    names, device = selected_checks(spec, informing), session.choose_device(device)
    # Extreme values are tried on purpose, and their overflows are judged rather than printed.
    with (
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore"),
        randomness.preserved(),
        showing_progress(),
    ):
        trial, results = Trial(spec.subject.covering(spec), target), []
        with session.using(device=device, log=trial.launches):
            for name in names:
                progress.tell().check_started(spec.title, name, names)
                trial.run_check = _run_check if _judges_by_default(name) else None
                results.append(_run_check(name, trial))
                progress.tell().check_finished(results[-1])
        trial.run_check = None
        with session.using(device=device):
            results = [blame(result, trial, _run_check) for result in results]
            exhibits = spec.subject.exhibits(trial.spec)
    not_run = [name for name in CHECKS if name not in names and _judges_by_default(name)]
    allowances = [f"precision {spec.precision}"] * bool(spec.precision)
    allowances += [f"tolerance × {spec.tolerance:g}"] * (spec.tolerance != 1)
    summary = Summary(
        spec.title,
        tuple(results),
        description=spec.subject.description(),
        device=environment.device_used(trial.launches),
        seed=spec.seed,
        allowances=tuple(allowances),
        not_run=tuple(not_run + ["other cases"] * bool(spec.case or spec.cases)),
        versions=environment.versions(with_cuda=bool(trial.launches)),
        target=target,
        exhibits=exhibits,
    )
    return Report(summary, spec, device)


def _judges_by_default(name: str) -> bool:
    return not (CHECKS[name].informs or CHECKS[name].on_request)


def _run_check(name: str, trial: Trial) -> Result:
    start = time.perf_counter()
    try:
        result = CHECKS[name].run(trial)
    except (Exception, SystemExit) as error:
        progress.tell().raised(error)
        result = Result(name, Status.CRASHED, "\n  ".join(describe_exception(error)))
    if result.status == Status.SKIPPED and name in trial.spec.require:
        result = replace(result, status=Status.INCOMPLETE, message=f"required, but {result.message}")
    return replace(result, seconds=time.perf_counter() - start, informs=CHECKS[name].informs)
