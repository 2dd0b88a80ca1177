"""Validates each call in a torch model's forward pass."""

from dataclasses import replace

import numpy as np

from notebook_harness.adapters.batching import Batching
from notebook_harness.adapters.torch_model import RecordedModel, as_arguments, checked_model, misfit, shapes_of
from notebook_harness.adapters.torch_parts import Arguments, Call, ModuleCall, RecordingError
from notebook_harness.checks import progress
from notebook_harness.checks.evidence import counted, describe_exception
from notebook_harness.core.inputs import Input
from notebook_harness.core.result import Result, Status
from notebook_harness.core.spec import Spec
from notebook_harness.core.summary import PartSummary, Summary
from notebook_harness.cuda import session
from notebook_harness.cuda.faults import KernelError
from notebook_harness.errors import IncompleteError, unknown
from notebook_harness.validation.models import spot_checks, verdict
from notebook_harness.validation.models.spec import ModelSpec
from notebook_harness.validation.models.spot import MismatchError, NotApplicableError, Spot, is_mask
from notebook_harness.validation.models.spot_gradients import differential
from notebook_harness.validation.models.sweep import Sweeps, joined
from notebook_harness.validation.validate import run
from notebook_harness.validation.watching import showing_progress

_EXAMINERS = {
    "reference": spot_checks.reference,
    "batch": spot_checks.batch,
    "serialization": spot_checks.serialization,
    "differential": differential,
    "purity": spot_checks.purity,
}
_DECLARE = "If the batch lies along another axis, pass batch_axis=. If there is none, pass batched=False."


def arguments_of(spec: ModelSpec) -> Arguments:
    """Raises for a mistake in the spec. Nothing of the model runs yet."""
    arguments = as_arguments(checked_model(spec.model), spec.inputs, spec.seed)
    paths = [path for path, _ in spec.model.named_modules()]
    if spec.case is not None and spec.case not in paths:
        raise unknown("layer", spec.case, paths[1:])
    if "compile" in spec.selected_checks:
        from notebook_harness.adapters import compile_timing

        compile_timing.settings(spec.backends, spec.modes)
    return arguments


def validate_layers(spec: ModelSpec, target: str) -> Summary:
    arguments = arguments_of(spec)
    try:
        recorded = RecordedModel(spec.model, arguments, spec.seed, spec.batch_axis, spec.batched)
    except RecordingError as error:
        if not isinstance(error.__cause__, KernelError):
            raise misfit(spec.model, arguments, error) from error.__cause__
        message = f"in {error.call.path or spec.title}: {error.__cause__}"
        return Summary(spec.title, (Result("gpu", Status.FAILED, message, error.call.path or None),))
    tops = [call for call in recorded.calls if call.path == (spec.case or "")]
    chosen = {call for top in tops for call in top.family()}
    inspection = _Inspection(spec, recorded)
    parts = inspection.parts([call for call in recorded.calls if call in chosen]) if inspection.checks else []
    parts = verdict.assign_blame(parts, spec)
    results = [verdict.conclude(check, parts, spec, target) for check in inspection.checks]
    if results:
        results[0] = replace(results[0], unverified=(*results[0].unverified, *_gaps(spec, recorded)))
    if "compile" in spec.selected_checks:
        results += [_compiled(spec, recorded, call, target) for call in tops[:1]]
    weights = sum(parameter.numel() for parameter in spec.model.parameters())
    mode = "training" if spec.model.training else "evaluation"
    description = (
        f"{type(spec.model).__name__} in {mode} mode: {counted(len(recorded.calls) - 1, 'layer call')}, "
        f"{weights:,} weights, inputs of shape {shapes_of(arguments.tensors)}"
    )
    return Summary(spec.title, tuple(results), description, parts=verdict.without_evidence(parts))


def _gaps(spec: ModelSpec, recorded: RecordedModel) -> list[str]:
    gaps = ["formulas: no independent reference (nh.compare sets one model against another)"]
    if idle := recorded.never_called():
        gaps.append(f"layers that the forward pass never called: {verdict.some_of(idle)}")
    return gaps + ["other inputs than the real ones: sweep=False"] * (not spec.sweep)


def _compiled(spec: ModelSpec, recorded: RecordedModel, call: Call, target: str) -> Result:
    if call.arguments is None:
        return Result("compile", Status.INCOMPLETE, "its arguments can't be copied, so it can't be called again")
    options = {name: getattr(spec, name) for name in ("backends", "modes", "precision", "tolerance", "seed", "batched")}
    inputs = [Input(x.shape, example=x, grad=not (number and is_mask(x))) for number, x in enumerate(call.inputs)]
    layer = ModuleCall(recorded.module(call), call.arguments)
    expect = {check: why for check, why in spec.expect.items() if check == "compile" and isinstance(why, str)}
    compiling = Spec(layer, inputs, checks=["compile"], expect=expect, **options)
    result = run(compiling, session.current().device, target)["compile"]
    return replace(result, part=".".join(filter(None, (call.path, result.part))) or None)


class _Inspection:
    def __init__(self, spec: ModelSpec, recorded: RecordedModel) -> None:
        self.spec, self.recorded, self.sweeps = spec, recorded, Sweeps(_EXAMINERS)
        self.checks = [check for check in spec.selected_checks if check != "compile"]
        self.spoils_output = False
        self.no_batching = "" if recorded.batch_size else "the model has no batch axis"
        self.unresizable: IncompleteError | None = None
        try:
            if recorded.batch_size:
                _ = recorded.larger
        except RecordingError as error:
            cause = describe_exception(error.__cause__ or error)[0]
            self.no_batching = "the model doesn't run on a larger batch"
            self.unresizable = IncompleteError(f"with one more sample in its batch it raises {cause}\n  {_DECLARE}")

    def parts(self, calls: list[Call]) -> list[PartSummary]:
        names, found = [call.name or "the whole model" for call in calls], []
        outer = progress.current()  # a crash journal expects the names of checks, not of layers
        with showing_progress():
            line = progress.Listener() if outer else progress.tell()
            for name, call in zip(names, calls, strict=True):
                line.check_started(self.spec.title, name, names)
                found.append(self._part(call))
        return found

    def _part(self, call: Call) -> PartSummary:
        kind = type(self.recorded.module(call)).__name__ + f", call {call.number}" * (call.number > 1)
        shapes = f"{shapes_of(call.arguments.tensors) if call.arguments else '?'} → {shapes_of(call.outputs) or 'none'}"
        return PartSummary(call.path, kind, shapes, call.depth, call.seconds, self._results(call))

    def _results(self, call: Call) -> tuple[Result, ...]:
        if call.arguments is None or not call.outputs:
            why = "it returns no tensor" if call.arguments else "its arguments can't be copied"
            return tuple(
                Result(c, Status.SKIPPED, why, unverified=(f"a layer on its own: {why}",)) for c in self.checks
            )
        names = call.arguments.names
        spot = Spot(
            self.recorded.layer(call),
            dict(zip(names, call.inputs, strict=True)),
            self.spec.seed,
            self.spec.precision,
            self.spec.tolerance,
            self._batching(call),
            frozenset(names[number] for number in call.overwrites),
            leaves=sum(not inner.children for inner in call.family()),
            padding_rows=self.recorded.padding_rows(call),
        )
        launched = len(session.current().log or ())
        real = {check: self._on_real_inputs(check, spot, call) for check in self.checks if check in _EXAMINERS}
        idle = {"gpu"} if len(session.current().log or ()) == launched else set()
        idle |= {"batch"} if self.recorded.mixes_by_design(call) else set()
        idle |= {"differential"} if spot.padding_rows else set()
        swept = {}
        if self.spec.sweep and not call.children:
            checks = [check for check in self.checks if check not in idle]
            swept = self.sweeps.results(call.path, spot, self.recorded.fingerprint(call), checks)
        return tuple(filter(None, (joined(real.get(check), swept.get(check)) for check in self.checks)))

    def _batching(self, call: Call) -> Batching | NotApplicableError:
        if self.no_batching:
            return NotApplicableError(self.no_batching)
        if (batching := self.recorded.batching(call)) is None:
            return NotApplicableError("its samples can't be told apart by its inputs' shapes", unverified=True)
        return batching if any(batching.inputs) else NotApplicableError("its inputs have no batch axis")

    def _on_real_inputs(self, check: str, spot: Spot, call: Call) -> Result:
        if check == "reference":
            return spot.conclude(check, lambda spot: self._finite_reference(spot, call))
        if check != "batch":
            return spot.conclude(check, _EXAMINERS[check])
        if self.unresizable and call is self.recorded.root:
            return Result(check, Status.INCOMPLETE, str(self.unresizable))
        if not self.recorded.mixes_by_design(call):
            return spot.conclude(check, spot_checks.batch)
        if not call.children:
            why = "a batch norm mixes samples by design while the model is in training mode"
            return Result(check, Status.SKIPPED, why, unverified=(f"batch: {why}",))
        steady = replace(spot, source=self.recorded.layer(call, running_statistics=True))
        return steady.conclude(check, spot_checks.batch)

    def _finite_reference(self, spot: Spot, call: Call) -> str:
        """A NaN inside a model may be masked later. One that reaches the output is blamed on where it began."""
        gives_nan = any(np.isnan(y).any() for y in spot.outputs.values())
        self.spoils_output = gives_nan if call is self.recorded.root else self.spoils_output
        if self.spoils_output and gives_nan and not any(np.isnan(x).any() for x in spot.inputs.values()):
            raise MismatchError("it gives NaN for inputs that hold none, and the model's output has NaN too")
        return spot_checks.reference(spot)
