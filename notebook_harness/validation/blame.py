"""Which part broke? The deepest one that fails the same check, on the inputs that it really received."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from notebook_harness.checks.trial import Trial
from notebook_harness.core.case import Case
from notebook_harness.core.result import Result, Status
from notebook_harness.core.spec import Spec
from notebook_harness.cuda import session

_BLAMEABLE = (Status.FAILED, Status.CRASHED)


def blame(result: Result, trial: Trial, run_check: Callable[[str, Trial], Result]) -> Result:
    findings = sorted((f for f in result.findings if f.case and not f.known), key=lambda f: -min(f.size, 64))
    if result.status not in _BLAMEABLE or not findings:
        return result
    sample = trial.sample(Case.parse(findings[0].case, trial.spec.seed))
    try:
        layer, inputs, keywords = sample.subject.prepare(sample.point)
        parts = layer.parts(*inputs, **keywords)
    except Exception:
        return result
    for part in parts:
        examples = part.inputs if isinstance(part.inputs, Mapping) else list(part.inputs)
        options = {name: getattr(trial.spec, name) for name in ("precision", "tolerance", "bitwise", "seed")}
        inner = Trial(Spec(part.layer, examples, **options))
        with session.using(log=inner.launches):
            found = run_check(result.check, inner)
        # With examples for inputs the batch axis is a guess, under which mixing is `incomplete`.
        if found.status in _BLAMEABLE or (result.check == "batch" and found.status == Status.INCOMPLETE):
            deeper = blame(replace(found, status=Status.FAILED), inner, run_check).part
            name = f"{part.name}.{deeper}" if deeper else part.name
            return replace(
                result, part=name, message=f"{result.message}\nthe fault lies in part {name}: {found.headline}"
            )
    return result
