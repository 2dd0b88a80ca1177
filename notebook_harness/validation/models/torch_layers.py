"""Validates each call in a torch model's forward pass."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from notebook_harness.adapters.torch.layer import ModuleCall
from notebook_harness.adapters.torch.model import RecordedModel, as_arguments, checked_model, misfit, shapes_of
from notebook_harness.adapters.torch.recording import Arguments, Call, RecordingError
from notebook_harness.adapters.torch.tensors import to_array
from notebook_harness.core.inputs import Input
from notebook_harness.core.result import Result, Status
from notebook_harness.core.spec import Spec, UnderAutocast
from notebook_harness.core.summary import PartSummary, Summary
from notebook_harness.cuda import session
from notebook_harness.cuda.faults import KernelError
from notebook_harness.errors import UsageError, unknown
from notebook_harness.judging import progress
from notebook_harness.judging.batch_axes import Batching
from notebook_harness.judging.messages import counted, describe_exception, some_of
from notebook_harness.judging.validation import Validation, rerun_line
from notebook_harness.numerics.floats import EPS64, epsilon, is_float
from notebook_harness.validation.models import verdict
from notebook_harness.validation.models.recorded import (
    SMALL,
    as_a_part,
    chosen_by_the_layer,
    coarsest,
    is_mask,
    recorded_spec,
    skipped,
    starting_a_nan,
    validation_of,
    with_differentiable_settings,
)
from notebook_harness.validation.models.spec import ModelSpec
from notebook_harness.validation.models.sweep import Sweeps, joined
from notebook_harness.validation.progress_line import ProgressLine
from notebook_harness.validation.running import run_check
from notebook_harness.validation.validate import run

#: The model's verdict says these once, or has no use for them.
_SAID_OF_THE_MODEL = ("formula:", "gradients: none", "serialization: anything outside")
_ONLY_WIRES = "it only hands tensors from part to part; those, and the block round it, are judged"
_DECLARE = "If the batch lies along another axis, pass batch_axis=. If there is none, pass batched=False."


def arguments_of(spec: ModelSpec) -> Arguments:
    """Raises for a mistake in the spec. Nothing of the model runs yet."""
    arguments = as_arguments(checked_model(spec.model), spec.inputs, spec.seed)
    paths = [path for path, _ in spec.model.named_modules()]
    if spec.case is not None and spec.case not in paths:
        raise unknown("layer", spec.case, paths[1:])
    if "compile" in spec.selected_checks:
        from notebook_harness.adapters.torch import compile_timing

        compile_timing.settings(spec.backends, spec.modes)
    sequence_options(spec, arguments)
    return arguments


def sequence_options(spec: ModelSpec, arguments: Arguments) -> dict[str, Any]:
    """`causal` and `padding`, for a spec whose inputs are the recorded tensors."""
    causal, first = spec.causal, arguments.tensors[0]
    if isinstance(causal, str):
        if (names := _first_named_shape(spec.inputs)) and causal not in names:
            raise unknown("size of the first input in causal:", causal, map(str, names))
        causal = names.index(causal) if names else int(spec.batched and spec.batch_axis != 1)
    if causal is not None and causal not in range(-first.ndim, first.ndim):
        raise UsageError(
            f"causal must be an axis of the first input, whose shape is {tuple(first.shape)}; got {spec.causal!r}"
        )
    keys: dict[Any, str] = {name: name for name in arguments.by_name}
    for number, name in enumerate(list(inspect.signature(spec.model.forward).parameters)[: len(arguments.args)]):
        keys |= dict.fromkeys((number, name), str(number)) if str(number) in arguments.by_name else {}
    if spec.padding is not None and spec.padding not in keys:
        raise unknown("input in padding:", spec.padding, map(str, keys))
    return {"causal": causal, "padding": keys.get(spec.padding)}


def _first_named_shape(inputs: Any) -> tuple[int | str, ...]:
    """Empty unless the first input is given as a shape that has names."""
    items = list(inputs.values()) if isinstance(inputs, Mapping) else inputs
    first = items[0] if isinstance(items, list | tuple) and items else ()
    shape = first.shape if isinstance(first, Input) else first
    return shape if isinstance(shape, tuple) and any(isinstance(size, str) for size in shape) else ()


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
    parts = verdict.assign_blame(parts, spec.expect)
    results = [verdict.conclude(check, parts, spec, target) for check in inspection.checks]
    if results:
        results[0] = replace(results[0], unverified=(*results[0].unverified, *_gaps(spec, recorded)))
    if "sequence" in spec.selected_checks:
        results.append(inspection.sequence(target))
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
        gaps.append(f"layers that the forward pass never called: {some_of(idle)}")
    return gaps if spec.sweep else [*gaps, "other inputs than the real ones: sweep=False"]


def _compiled(spec: ModelSpec, recorded: RecordedModel, call: Call, target: str) -> Result:
    if call.arguments is None:
        return Result("compile", Status.INCOMPLETE, "its arguments can't be copied, so it can't be called again")
    options = {name: getattr(spec, name) for name in ("backends", "modes", "precision", "tolerance", "seed", "batched")}
    inputs = [Input(x.shape, example=x, grad=not (number and is_mask(x))) for number, x in enumerate(call.inputs)]
    layer = ModuleCall(recorded.module(call), call.arguments, spec.model.training)
    expect = {check: why for check, why in spec.expect.items() if check == "compile" and isinstance(why, str)}
    compiling = Spec(layer, inputs, checks=["compile"], expect=expect, **options)
    result = run(compiling, session.current().device, target)["compile"]
    return replace(result, part=".".join(filter(None, (call.path, result.part))) or None)


class _Inspection:
    def __init__(self, spec: ModelSpec, recorded: RecordedModel) -> None:
        self.spec, self.recorded, self.sweeps = spec, recorded, Sweeps()
        self.checks = [check for check in spec.selected_checks if check not in ("compile", "sequence")]
        self.no_batching = "" if recorded.batch_size else "the model has no batch axis"
        self.unresizable = ""
        #: The calls whose float64 copies compute in float64 throughout, as do then those of their parts.
        self.exact: set[Call | None] = set()
        #: The calls that no check found fault with on their real inputs.
        self.sound: set[Call | None] = set()
        try:
            if recorded.batch_size:
                _ = recorded.larger
        except RecordingError as error:
            cause = describe_exception(error.__cause__ or error)[0]
            self.no_batching = "the model doesn't run on a larger batch"
            self.unresizable = f"with one more sample in its batch it raises {cause}\n  {_DECLARE}"

    def parts(self, calls: list[Call]) -> list[PartSummary]:
        names, found = [call.name or "the whole model" for call in calls], []
        line = progress.current()  # a crash journal expects the names of checks, not of layers
        for name, call in zip(names, calls, strict=True):
            if isinstance(line, ProgressLine):
                line.check_started(self.spec.title, name, names)
            found.append(self._part(call))
        return found

    def _part(self, call: Call) -> PartSummary:
        kind = type(self.recorded.module(call)).__name__ + (f", call {call.number}" if call.number > 1 else "")
        shapes = f"{shapes_of(call.arguments.tensors) if call.arguments else '?'} → {shapes_of(call.outputs) or 'none'}"
        return PartSummary(call.path, kind, shapes, call.depth, call.seconds, self._results(call))

    def sequence(self, target: str) -> Result:
        """On the model as a whole. The check names the layer that leaks."""
        spec, root = self.spec, self.recorded.root
        if root.arguments is None:
            return Result("sequence", Status.INCOMPLETE, "its arguments can't be copied, so it can't be called again")
        plain, _ = self._validation(root)
        batching = plain.recording.batching if plain.recording else None
        expect = {check: why for check, why in spec.expect.items() if check == "sequence" and isinstance(why, str)}
        options: dict[str, Any] = {**sequence_options(spec, root.arguments), "expect": expect, "require": spec.require}
        validation = validation_of(replace(plain.spec, **options), batching, EPS64 if root in self.exact else None)
        with session.using(log=validation.launches):
            result = run_check("sequence", validation)
        validation.close()
        if not result.status.is_failure:
            return result
        place = (
            f"{result.part} ({type(spec.model.get_submodule(result.part)).__name__})"
            if result.part
            else f"{spec.title} itself"
        )
        rerun = rerun_line("validate_model", target, "sequence", "", spec.seed)
        return replace(result, message=f"in {place}: {result.message}\n  rerun: {rerun}")

    def _results(self, call: Call) -> tuple[Result, ...]:
        if call.arguments is None or not call.outputs:
            why = "it returns no tensor" if call.arguments else "its arguments can't be copied"
            return tuple(
                Result(c, Status.SKIPPED, why, unverified=(f"a layer on its own: {why}",)) for c in self.checks
            )
        only_wires = self.recorded.only_wires(call)
        if only_wires and call.parent in self.sound and self._is_large(call):
            self.sound.add(call)
            self.exact |= {call} if call.parent in self.exact else set()
            return tuple(skipped(check, _ONLY_WIRES) for check in self.checks if check not in ("layout", "gpu"))
        validation, no_batch = self._validation(call)
        with session.using(log=validation.launches):
            real = {check: self._on_real_inputs(check, validation, call, no_batch) for check in self.checks}
        if (reference := validation.reference) and reference.eps == EPS64:
            self.exact.add(call)
        if not any(
            result and (result.status.is_failure or result.status == Status.XFAILED) for result in real.values()
        ):
            self.sound.add(call)
        swept = {}
        if self.spec.sweep and validation.points and not only_wires:
            checks = [check for check in self.checks if check != "gpu" or validation.launches]
            fingerprint = self.recorded.fingerprint(call)
            swept = self.sweeps.results(call.path, validation.points[0], fingerprint, checks, not call.children)
        validation.close()
        if (log := session.current().log) is not None:
            log += validation.launches
        return tuple(filter(None, (joined(real[check], swept.get(check)) for check in self.checks)))

    def _validation(self, call: Call) -> tuple[Validation, Result | None]:
        """With the result of `batch`, if that can't be run."""
        assert call.arguments is not None
        layer, inputs = (
            self.recorded.layer(call),
            dict(zip(call.arguments.by_name, map(to_array, call.arguments.tensors), strict=True)),
        )
        batching = self._batching(call)
        dtype = coarsest(layer, inputs, *(to_array(y).dtype for y in call.outputs))
        options = {name: getattr(self.spec, name) for name in ("precision", "tolerance", "seed", "strict")}
        if self.spec.precision is None and call.autocast_types - {dtype}:
            options["precision"] = UnderAutocast(max(call.autocast_types, key=epsilon))
        spec = recorded_spec(layer, inputs, dtype, batched=isinstance(batching, Batching), **options)
        with session.using(log=[]):
            spec = with_differentiable_settings(spec)
        known = EPS64 if self._is_large(call) and call.parent in self.exact else None
        if isinstance(batching, Batching):
            return validation_of(spec, batching, known), None
        return validation_of(spec, None, known), batching

    def _is_large(self, call: Call) -> bool:
        tensors = (*(call.arguments.tensors if call.arguments else ()), *self.recorded.module(call).parameters())
        return sum(tensor.numel() for tensor in tensors) > SMALL

    def _batching(self, call: Call) -> Batching | Result:
        if self.unresizable and call is self.recorded.root:
            return Result("batch", Status.INCOMPLETE, self.unresizable)
        if self.no_batching:
            return skipped("batch", self.no_batching)
        if (batching := self.recorded.batching(call)) is None:
            return skipped("batch", "its samples can't be told apart by its inputs' shapes", unverified=True)
        return batching if batching.inputs else skipped("batch", "its inputs have no batch axis")

    def _on_real_inputs(self, check: str, validation: Validation, call: Call, no_batch: Result | None) -> Result | None:
        """Views are left to the sweep, whose inputs are small."""
        if check == "batch" and no_batch:
            return no_batch
        if check == "layout" or (check == "gpu" and not (validation.points and validation.launches)):
            return None
        if check == "reference" and call.starts_a_nan(self.recorded.root):
            return starting_a_nan(check)
        arrays = (*call.inputs, *map(to_array, call.outputs)) if check == "reference" else ()
        if arrays and not any(is_float(array.dtype) for array in arrays):
            return skipped(check, "it does no float arithmetic")
        with progress.listening(progress.Listener()):  # a crash journal would take this result for the model's
            result = as_a_part(run_check(check, validation))
        gaps = [gap for gap in result.unverified if not gap.startswith(_SAID_OF_THE_MODEL)]
        if check == "reference" and call.arguments and not call.autocast_types:
            inputs = dict(zip(call.arguments.by_name, map(to_array, call.arguments.tensors), strict=True))
            gaps += chosen_by_the_layer(validation.spec.subject, inputs, validation.cases[0].dtype)
        return replace(result, unverified=tuple(gaps))
