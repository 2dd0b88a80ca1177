"""Pairs the calls of two torch models by name, and measures each pair's own and accumulated error."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from notebook_harness.adapters.tensors import to_array
from notebook_harness.adapters.torch_model import as_arguments, checked_model, float_type, misfit, shapes_of
from notebook_harness.adapters.torch_parts import Arguments, Call, ModuleCall, RecordingError, record, steady_copy
from notebook_harness.checks.evidence import counted, describe_exception
from notebook_harness.core.result import Plot, Result, Series, Status, Table
from notebook_harness.core.summary import PartSummary
from notebook_harness.numerics.floats import as_type, epsilon, rms, smallest_normal, wide
from notebook_harness.numerics.statistics import absolute_error
from notebook_harness.validation.models import verdict
from notebook_harness.validation.models.spot import NotApplicableError, Spot, ordinary, scale_of

CHECK = "compare"
_COLUMNS = ("depth", "layer", "class", "own error", "accumulated error", "verdict")


@dataclass(frozen=True)
class _Pair:
    call: Call
    result: Result
    #: Relative rms errors.
    own: float
    accumulated: float


class TwoForms:
    def __init__(self, model: Any, other: Any, inputs: Any, seed: int, precision: str | None, tolerance: float) -> None:
        self.model, self.other = steady_copy(checked_model(model)), steady_copy(checked_model(other, "other model"))
        self.arguments, self.seed = as_arguments(model, inputs, seed), seed
        self.precision, self.tolerance = precision, tolerance
        self.unexercised: list[str] = []
        try:
            self.root = record(self.model, self.arguments.passed_to, seed)
        except RecordingError as error:
            raise misfit(model, self.arguments, error) from error.__cause__

    def description(self) -> str:
        forms = [f"{type(m).__name__} in {float_type(m) or 'no float type'}" for m in (self.model, self.other)]
        text = f"{forms[0]} against {forms[1]}, on inputs of shape {shapes_of(self.arguments.tensors)}"
        return text.replace("torch.", "")

    def compared(self) -> tuple[Result, tuple[PartSummary, ...]]:
        mine, theirs = float_type(self.model), float_type(self.other)
        device = next((p.device for p in self.other.parameters()), None)
        cast = [_cast(x, theirs if theirs and x.dtype == mine else x.dtype).to(device) for x in self.arguments.tensors]
        try:
            other_root = record(self.other, self.arguments.holding(cast).passed_to, self.seed)
        except RecordingError as error:
            cause = "\n  ".join(describe_exception(error.__cause__ or error))
            message = f"the other model raised in {error.call.path or 'its own forward'}: {cause}"
            return Result(CHECK, Status.CRASHED, message, error.call.path or None), ()
        twins = {call.name: call for call in other_root.family()}
        calls = [call for call in _in_order_of_return(self.root) if call.outputs]
        pairs = {call: self._pair(call, twins[call.name]) for call in calls if call.name in twins}
        for call, pair in pairs.items():
            if pair.result.status.is_failure:
                inner = [pairs[c].result for c in call.family() if c in pairs and pairs[c].result.part]
                pairs[call] = replace(
                    pair, result=replace(pair.result, part=inner[0].part if inner else call.path or None)
                )
        names = {call.name for call in self.root.family()}
        alone = [call.name for call in calls if call not in pairs] + [name for name in twins if name not in names]
        parts = [
            PartSummary(c.path, self._kind(c), f"→ {shapes_of(c.outputs)}", c.depth, twins[c.name].seconds, (p.result,))
            for c in self.root.family()
            if (p := pairs.get(c))
        ]
        return self._conclusion(list(pairs.values()), alone), verdict.without_evidence(parts)

    def _kind(self, call: Call) -> str:
        kinds = dict.fromkeys(type(model.get_submodule(call.path)).__name__ for model in (self.model, self.other))
        return " → ".join(kinds) + f", call {call.number}" * (call.number > 1)

    def _pair(self, call: Call, twin: Call) -> _Pair:
        accumulated = _relative_error(map(to_array, twin.outputs), map(to_array, call.outputs))
        if not (call.arguments and twin.arguments and _alike(call.arguments, twin.arguments)):
            why = "the two sides don't call it with inputs of the same shapes"
            return _Pair(call, Result(CHECK, Status.SKIPPED, why, unverified=(why,)), np.nan, accumulated)
        # Both sides get values that both can hold.
        given = [_cast(x, y.dtype) for x, y in zip(call.arguments.tensors, twin.arguments.tensors, strict=True)]
        rounded = [x.to(y.dtype) for x, y in zip(given, call.arguments.tensors, strict=True)]
        mine = self._spot(self.model, call, rounded)
        theirs = self._spot(self.other, twin, given)
        own = [np.nan]
        result = mine.conclude(CHECK, functools.partial(self._examine, theirs=theirs, own=own))
        if not call.children and (changed := _changed_weights(mine, theirs)):
            if result.status.is_failure:
                result = replace(result, message=f"{result.message}\n  the two sides differ in: {changed}")
            else:
                self.unexercised.append(f"{call.path or 'the model'} ({changed})")
        return _Pair(call, result, own[0], accumulated)

    def _spot(self, model: torch.nn.Module, call: Call, tensors: list[torch.Tensor]) -> Spot:
        assert call.arguments is not None
        layer = ModuleCall(model.get_submodule(call.path), call.arguments)
        inputs = dict(zip(call.arguments.names, map(to_array, tensors), strict=True))
        leaves = sum(not inner.children for inner in call.family())
        return Spot(layer, inputs, self.seed, self.precision, self.tolerance, leaves=leaves)

    def _examine(self, mine: Spot, theirs: Spot, own: list[float]) -> str:
        mine.arithmetic = max(mine.arithmetic, theirs.arithmetic, key=lambda arithmetic: arithmetic.eps)
        own[0] = _relative_error(theirs.outputs.values(), mine.outputs.values())
        if not any(y.size for y in mine.outputs.values()):
            raise NotApplicableError("its outputs are empty")
        mine.compare_outputs(theirs.outputs, mine.outputs, "the first model gives", sides=_sides(mine, theirs))
        return f"own error {own[0]:.2g}"

    def _conclusion(self, pairs: list[_Pair], alone: list[str]) -> Result:
        skipped = [pair.call.name or "the whole model" for pair in pairs if pair.result.status == Status.SKIPPED]
        gaps = {
            "layers that only one side calls, judged only through their parents": alone,
            "layers that could not be judged on their own": skipped,
            "weights that differ, but too little to show on these inputs": self.unexercised,
        }
        rows = [(str(depth), *self._cells(pair)) for depth, pair in enumerate(pairs, 1)]
        result = Result(
            CHECK,
            Status.INCOMPLETE,
            "no layer could be compared",
            tables=(Table("Relative rms errors, in the order in which the layers return", _COLUMNS, tuple(rows)),),
            plots=_plots(pairs),
            unverified=tuple(f"{what}: {verdict.some_of(names)}" for what, names in gaps.items() if names),
        )
        if failing := [pair for pair in pairs if pair.result.status.is_failure]:
            first = failing[0]
            name = f"{first.call.name or 'the model itself'} ({self._kind(first.call)})"
            errors = (
                f"its own error is {first.own:.2g}, and the accumulated error {first.accumulated:.2g} (relative rms)"
            )
            later = [p.result.part for p in failing if p.result.part and p.result.part != first.result.part]
            lines = [f"the first layer beyond its tolerance is {name}: {first.result.message}", errors]
            lines += [f"also beyond theirs: {verdict.some_of(later)}"] * bool(later)
            findings = first.result.findings
            return replace(
                result,
                status=first.result.status,
                message="\n  ".join(lines),
                part=first.result.part,
                findings=findings,
            )
        if passed := sum(pair.result.status == Status.PASSED for pair in pairs):
            at_the_end = f"the error at the output is {pairs[-1].accumulated:.2g} (relative rms)"
            return replace(
                result, status=Status.PASSED, message=f"{counted(passed, 'layer')} within tolerance; {at_the_end}"
            )
        return result

    def _cells(self, pair: _Pair) -> tuple[str, ...]:
        figures = ("–" if np.isnan(value) else f"{value:.2g}" for value in (pair.own, pair.accumulated))
        inside = pair.result.status.is_failure and (pair.result.part or "") != pair.call.path
        status = f"fails through {pair.result.part}" if inside else str(pair.result.status)
        return pair.call.name or "the whole model", self._kind(pair.call), *figures, status


def _sides(mine: Spot, theirs: Spot) -> int:
    """Beside half precision, float32's own rounding is nothing."""
    dtypes = [{y.dtype for y in spot.outputs.values()} for spot in (mine, theirs)]
    return 2 if dtypes[0] == dtypes[1] else 1


def _in_order_of_return(call: Call) -> Iterator[Call]:
    for child in call.children:
        yield from _in_order_of_return(child)
    yield call


def _alike(mine: Arguments, theirs: Arguments) -> bool:
    return [x.shape for x in mine.tensors] == [x.shape for x in theirs.tensors]


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A mask's lowest float stays the lowest. Any other value that overflows is a finding."""
    if tensor.dtype == dtype or not (tensor.is_floating_point() and dtype.is_floating_point):
        return tensor.to(dtype)
    lowest = tensor == torch.finfo(tensor.dtype).min
    return tensor.to(dtype).masked_fill(lowest, max(torch.finfo(dtype).min, torch.finfo(tensor.dtype).min))


def _relative_error(got: Iterable[np.ndarray], expected: Iterable[np.ndarray]) -> float:
    """The largest among the outputs. NaN if their shapes differ."""
    sides = list(got), list(expected)
    if [y.shape for y in sides[0]] != [y.shape for y in sides[1]]:
        return np.nan
    errors = [0.0]
    for a, b in zip(*sides, strict=True):
        gaps = np.where(ordinary(b) == wide(b), absolute_error(a, b), 0)
        errors.append(rms(gaps) / (scale_of(b) or 1) if np.isfinite(gaps).all() else np.inf)
    return max(errors)


def _changed_weights(mine: Spot, theirs: Spot) -> str:
    """The weights and buffers of one name that differ by more than rounding."""
    ours, others = ({**spot.weights, **spot.source.named_state()} for spot in (mine, theirs))
    changed = []
    for name in filter(others.__contains__, ours):
        a, b = ours[name], others[name]
        if a.shape == b.shape and a.dtype != b.dtype and a.dtype.kind not in "iub":
            coarse = max(a.dtype, b.dtype, key=lambda dtype: (epsilon(dtype), smallest_normal(dtype)))
            a, b = as_type(a, coarse), as_type(b, coarse)
        changed += [name] * (not np.array_equal(a, b))
    return ", ".join(changed)


def _plots(pairs: list[_Pair]) -> tuple[Plot, ...]:
    series = []
    for label, errors in (("own", [p.own for p in pairs]), ("accumulated", [p.accumulated for p in pairs])):
        # A block's own error is that of its parts again, and would hide them.
        points = [
            (float(depth), error)
            for depth, (pair, error) in enumerate(zip(pairs, errors, strict=True), 1)
            if np.isfinite(error) and (label != "own" or not pair.call.children or pair.result.part == pair.call.path)
        ]
        series.append(Series(f"{label} error", tuple(x for x, _ in points), tuple(y for _, y in points)))
    positive = [y for one in series for y in one.y if y > 0]
    floor = min(positive, default=1e-8) / 10
    series = [replace(one, y=tuple(max(y, floor) for y in one.y)) for one in series]
    title = f"Error against depth, as numbered in the table. No error at all is drawn at {floor:.0e}."
    return (Plot(title, "depth", "relative rms error", tuple(series), log_y=True),)
