"""Pairs the calls of two torch models by name, and measures each pair's own and accumulated error."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from notebook_harness.adapters.torch.known_differences import KnownDifferences
from notebook_harness.adapters.torch.layer import ModuleCall
from notebook_harness.adapters.torch.model import as_arguments, checked_model, float_type, misfit, shapes_of
from notebook_harness.adapters.torch.recording import Call, RecordingError, as_it_ran, record
from notebook_harness.adapters.torch.tensors import to_array
from notebook_harness.core.inputs import as_dtype
from notebook_harness.core.layer import Layer
from notebook_harness.core.result import Plot, Result, Series, Status, Table
from notebook_harness.core.runner import Runner
from notebook_harness.core.summary import PartSummary
from notebook_harness.judging import columns
from notebook_harness.judging.bounds import bound
from notebook_harness.judging.compare import compare
from notebook_harness.judging.messages import counted, describe_exception, some_of, spoken
from notebook_harness.judging.point import Point
from notebook_harness.judging.results import ResultBuilder
from notebook_harness.numerics.floats import (
    as_type,
    epsilon,
    identical,
    is_float,
    largest,
    ordinary,
    rms,
    scale_of,
    smallest_normal,
    wide,
)
from notebook_harness.numerics.statistics import absolute_error
from notebook_harness.validation.models import verdict
from notebook_harness.validation.models.recorded import (
    as_a_part,
    chosen_by_the_layer,
    coarsest,
    is_mask,
    recorded_spec,
    skipped,
    validation_of,
)

_ROUTER = re.compile("router|gate|gating|moe|expert", re.IGNORECASE)
CHECK = "compare"
_NOTES_SHOWN = 3
_FIRST_GIVES = "the first model gives"
_COLUMNS = ("depth", "layer", "class", "own error", "accumulated error", "verdict")


#: Of each side, by name.
_Inputs = tuple[dict[str, np.ndarray], dict[str, np.ndarray]]


@dataclass(frozen=True)
class _Pair:
    call: Call
    result: Result
    #: Relative rms errors.
    own: float
    accumulated: float


class TwoForms:
    def __init__(self, model: Any, other: Any, inputs: Any, seed: int, precision: str | None, tolerance: float) -> None:
        self.model, self.other = checked_model(model), checked_model(other, "other model")
        #: Before any forward pass has cast a part, which brings back none of its digits.
        self.as_given = self.model, self.other
        self.arguments, self.seed = as_arguments(model, inputs, seed), seed
        self.precision, self.tolerance = precision, tolerance
        self.unexercised: list[str] = []
        self.one_sided: list[str] = []
        self.notes: list[str] = []
        self.gaps: dict[str, list[str]] = defaultdict(list)
        self.known = KnownDifferences()
        try:
            self.root = record(self.model, self.arguments.passed_to, seed)
        except RecordingError as error:
            raise misfit(model, self.arguments, error) from error.__cause__
        self.model = as_it_ran(self.model, self.root)

    def description(self) -> str:
        forms = [f"{type(m).__name__} in {float_type(m) or 'no float type'}" for m in self.as_given]
        text = f"{forms[0]} against {forms[1]}, on inputs of shape {shapes_of(self.arguments.tensors)}"
        return text.replace("torch.", "")

    def compared(self, known: str | Mapping[str, str]) -> tuple[Result, tuple[PartSummary, ...]]:
        mine, theirs = map(float_type, self.as_given)
        device = next((p.device for p in self.other.parameters()), None)
        cast = [_cast(x, theirs if theirs and x.dtype == mine else x.dtype).to(device) for x in self.arguments.tensors]
        try:
            other_root = record(self.other, self.arguments.holding(cast).passed_to, self.seed)
        except RecordingError as error:
            cause = "\n  ".join(describe_exception(error.__cause__ or error))
            message = f"the other model raised in {error.call.path or 'its own forward'}: {cause}"
            return Result(CHECK, Status.CRASHED, message, error.call.path or None), ()
        self.other, twins = as_it_ran(self.other, other_root), {call.name: call for call in other_root.family()}
        calls = [call for call in _in_order_of_return(self.root) if call.outputs]
        pairs = {call: self._pair(call, twins[call.name], known) for call in calls if call.name in twins}
        in_order = [call for call in self.root.family() if call in pairs]
        parts = [
            PartSummary(
                c.path, self._kind(c), f"→ {shapes_of(c.outputs)}", c.depth, twins[c.name].seconds, (pairs[c].result,)
            )
            for c in in_order
        ]
        parts = verdict.assign_blame(parts, {CHECK: known}, [c.path for c in pairs if self.known.covers(twins[c.name])])
        pairs |= {
            call: replace(pairs[call], result=part.results[0]) for call, part in zip(in_order, parts, strict=True)
        }
        names = {call.name for call in self.root.family()}
        alone = [call.name for call in calls if call not in pairs] + [name for name in twins if name not in names]
        result = replace(
            self._conclusion(list(pairs.values()), alone),
            excused=verdict.excused_in([(p, p.results[0]) for p in parts]),
        )
        return result, verdict.without_evidence(parts)

    def _kind(self, call: Call) -> str:
        kinds = dict.fromkeys(type(model.get_submodule(call.path)).__name__ for model in (self.model, self.other))
        return " → ".join(kinds) + (f", call {call.number}" if call.number > 1 else "")

    def _pair(self, call: Call, twin: Call, known: str | Mapping[str, str]) -> _Pair:
        shared = _shared_outputs(call, twin)
        if len(shared) < max(len(call.outputs), len(twin.outputs)):
            self.one_sided.append(call.name or "the whole model")
        sides = [to_array(call.outputs[n]) for n in shared], [to_array(twin.outputs[n]) for n in shared.values()]
        accumulated = _relative_error(sides[1], sides[0])
        self._note_other_choices(call, *sides)
        if not shared or (inputs := _same_inputs(call, twin)) is None:
            why = (
                "the two sides don't call it with inputs of the same shapes"
                if shared
                else "the two sides share no output"
            )
            return _Pair(call, skipped(CHECK, why), np.nan, accumulated)
        assert call.arguments and twin.arguments
        mine = ModuleCall(self.model.get_submodule(call.path), call.arguments, self.model.training)
        theirs = ModuleCall(self.known.taken_out(self.other, twin), twin.arguments, self.other.training)
        dtypes = [
            coarsest(layer, given, *(y.dtype for y in found), *_weight_types(stored.get_submodule(call.path)))
            for layer, given, found, stored in zip((mine, theirs), inputs, sides, self.as_given, strict=True)
        ]
        result, own, gaps = self._judge((mine, theirs), inputs, dtypes, shared)
        if result.status == Status.FAILED and verdict.known_reason(known, call.path, self._kind(call)) is not None:
            self.known.add(twin, gaps if len(gaps) == len(shared) else None)
        if call.starts_a_nan(self.root):
            self.gaps["outputs that are NaN in the first model, from"].append(call.name or "the whole model")
        for gap in chosen_by_the_layer(theirs, inputs[1], dtypes[1]) if dtypes[0] != dtypes[1] else ():
            self.gaps[gap].append(call.name or "the whole model")
        if not call.children and (changed := _changed_weights(mine, theirs)):
            if result.status.is_failure:
                result = replace(result, message=f"{result.message}\n  the two sides differ in: {changed}")
            else:
                self.unexercised.append(f"{call.path or 'the model'} ({changed})")
        return _Pair(call, result, own, accumulated)

    def _judge(
        self, layers: tuple[Layer, Layer], inputs: _Inputs, dtypes: list[str], shared: dict[int, int]
    ) -> tuple[Result, float, dict[int, np.ndarray]]:
        """The first side is the point, and its bound is the coarser side's. Also gives the pair's own error and,
        after a miss, what each of the other side's outputs lacks."""
        options = {"precision": self.precision, "tolerance": self.tolerance, "seed": self.seed}
        validation = validation_of(recorded_spec(layers[0], inputs[0], max(dtypes, key=epsilon), **options))
        point, builder, own = validation.point(validation.cases[0]), ResultBuilder(validation, CHECK), np.nan
        gaps: dict[int, np.ndarray] = {}
        with builder.catching(point):
            other = recorded_spec(layers[1], inputs[1], dtypes[1], **options)
            runner, given = (
                Runner(layers[1], other, self.seed),
                dict(zip(other.arguments, inputs[1].values(), strict=True)),
            )

            def paired(at: Point) -> dict[str, tuple[np.ndarray, np.ndarray]]:
                same = {
                    name: x
                    for name, x in at.inputs.items()
                    if at is not point and name in given and identical(given[name], point.inputs[name])
                }
                got = list(runner.forward(given | same).values())
                return {name: (got[shared[n]], y) for n, (name, y) in enumerate(at.outputs.items()) if n in shared}

            def both(name: str, near: Point, _: object) -> tuple[np.ndarray, np.ndarray]:
                return paired(near)[name]

            pairs = paired(point)
            own = _relative_error(*zip(*pairs.values(), strict=True))
            for name, (theirs, expected) in pairs.items():
                # Beside half precision, float32's own rounding is nothing.
                limit = bound(point, name).times(2 if dtypes[0] == dtypes[1] else 1)
                if theirs.shape != expected.shape:
                    builder.compare(point, spoken(name), theirs, expected, limit, _FIRST_GIVES)
                    continue
                compared = compare(_same_masking(theirs, expected), expected, limit, point.case.id, spoken(name))
                if dtypes[0] == dtypes[1]:
                    compared = columns.with_small_columns(point, name, compared, functools.partial(both, name))
                builder.keep(point, compared, _FIRST_GIVES)
            for number, (theirs, expected) in zip(shared.values(), pairs.values(), strict=True):
                if builder.findings and theirs.shape == expected.shape:
                    gaps[number] = ordinary(wide(expected) - wide(theirs))
        point.forget()
        return as_a_part(builder.conclude(f"own error {own:.2g}", zeros_count=True)), own, gaps

    def _note_other_choices(self, call: Call, mine: list[np.ndarray], theirs: list[np.ndarray]) -> None:
        """Each side has run from the model's inputs, so these may follow from rounding anywhere before."""
        for a, b in (
            zip(mine, theirs, strict=True)
            if not call.children and _ROUTER.search(f"{call.path} {self._kind(call)}")
            else ()
        ):
            if (
                a.dtype.kind in "iu"
                and a.shape == b.shape
                and a.ndim
                and (moved := (np.sort(a) != np.sort(b)).any(-1)).any()
            ):
                dtype = str(float_type(self.as_given[1])).removeprefix("torch.")
                self.notes.append(
                    f"In {call.name}, {moved.sum()} of {counted(moved.size, 'token')} go to another expert in {dtype}."
                )

    def _conclusion(self, pairs: list[_Pair], alone: list[str]) -> Result:
        unjudged = [pair.call.name or "the whole model" for pair in pairs if pair.result.status == Status.SKIPPED]
        gaps = {
            "layers that only one side calls, judged only through their parents": alone,
            "layers that could not be judged on their own": unjudged,
            "outputs that only one side gives": self.one_sided,
            "weights that differ, but too little to show on these inputs": self.unexercised,
            "blocks' own faults, behind a known difference that could not be taken out": [
                pair.call.name or "the whole model"
                for pair in pairs
                if pair.result.status == Status.XFAILED and (pair.result.part or "") != pair.call.path
            ],
            **self.gaps,
        }
        rows = [(str(depth), *self._cells(pair)) for depth, pair in enumerate(pairs, 1)]
        result = Result(
            CHECK,
            Status.INCOMPLETE,
            "no layer could be compared",
            tables=(Table("Relative rms errors, in the order in which the layers return", _COLUMNS, tuple(rows)),),
            plots=_plots(pairs),
            unverified=tuple(f"{what}: {some_of(names)}" for what, names in gaps.items() if names),
            notes=tuple(self.notes),
        )
        if failing := [pair for pair in pairs if pair.result.status.is_failure]:
            first = failing[0]
            name = f"{first.call.name or 'the model itself'} ({self._kind(first.call)})"
            errors = (
                f"its own error is {first.own:.2g}, and the accumulated error {first.accumulated:.2g} (relative rms)"
            )
            later = [p.result.part for p in failing if p.result.part and p.result.part != first.result.part]
            lines = [f"the first layer beyond its tolerance is {name}: {first.result.message}", errors]
            lines += [f"also beyond theirs: {some_of(later)}"] if later else []
            findings = first.result.findings
            return replace(
                result,
                status=first.result.status,
                message="\n  ".join(lines),
                part=first.result.part,
                findings=findings,
            )
        whole = next((pair.result for pair in pairs if pair.call is self.root), None)
        # A tolerance that is too wide for a deep model leaves its parts to speak. No output at all doesn't.
        if whole is None or (whole.status == Status.SKIPPED and not any(c.is_blind for c in whole.comparisons)):
            return replace(
                result,
                message=f"the models' outputs were not compared: {whole.headline if whole else 'there are none'}",
            )
        if passed := sum(pair.result.status == Status.PASSED for pair in pairs):
            at_the_end = f"the error at the output is {pairs[-1].accumulated:.2g} (relative rms)"
            lines = [f"{counted(passed, 'layer')} within tolerance; {at_the_end}", *self.notes[:_NOTES_SHOWN]]
            for pair in pairs:
                if pair.result.status == Status.XFAILED and (pair.result.part or "") == pair.call.path:
                    lines.append(f"{pair.call.name or 'the model itself'} differs, as is {pair.result.headline}")
            return replace(result, status=Status.PASSED, message="\n  ".join(lines))
        return result

    def _cells(self, pair: _Pair) -> tuple[str, ...]:
        figures = ("–" if np.isnan(value) else f"{value:.2g}" for value in (pair.own, pair.accumulated))
        inside = pair.result.status.is_failure and (pair.result.part or "") != pair.call.path
        status = f"fails through {pair.result.part}" if inside else str(pair.result.status)
        return pair.call.name or "the whole model", self._kind(pair.call), *figures, status


def _weight_types(module: torch.nn.Module) -> list[np.dtype]:
    return [as_dtype(dtype) for dtype in {p.dtype for p in module.parameters() if p.is_floating_point()}]


def _in_order_of_return(call: Call) -> Iterator[Call]:
    for child in call.children:
        yield from _in_order_of_return(child)
    yield call


def _shared_outputs(call: Call, twin: Call) -> dict[int, int]:
    """From the first side's outputs to the other's, by number. Eager attention gives its weights, and fused doesn't."""
    theirs = {path: number for number, path in enumerate(twin.output_paths)}
    found = {number: theirs[path] for number, path in enumerate(call.output_paths) if path in theirs}
    # What each side has left over may be the same outputs under other names.
    mine, others = (
        [n for n in range(len(call.outputs)) if n not in found],
        [n for n in theirs.values() if n not in found.values()],
    )
    renamed = [call.outputs[n].shape for n in mine] == [twin.outputs[n].shape for n in others]
    return (
        dict(sorted((found | dict(zip(mine, others, strict=True))).items()))
        if renamed or (not found and len(mine) == len(others))
        else found
    )


def _same_inputs(call: Call, twin: Call) -> _Inputs | None:
    """What the first side received, in values that both can hold. A mask of another convention stays each side's own.

    None if they differ in anything else.
    """
    if not (call.arguments and twin.arguments and call.arguments.tensors and twin.arguments.tensors):
        return None
    mine, theirs = dict(call.arguments.by_name), dict(twin.arguments.by_name)
    alike = [x.shape for x in mine.values()] == [x.shape for x in theirs.values()]
    matched = dict(zip(mine, theirs, strict=True)) if alike else {name: name for name in mine if name in theirs}
    for a, b in list(matched.items()):
        x, y = mine[a], theirs[b]
        if (
            x.shape != y.shape
            or x.is_floating_point() != y.is_floating_point()
            or (x.dtype == torch.bool) != (y.dtype == torch.bool)
        ):
            del matched[a]
        else:
            theirs[b] = _cast(x, y.dtype).to(y.device)
            mine[a] = _cast(theirs[b], x.dtype).to(x.device)
    sides = {name: to_array(x) for name, x in mine.items()}, {name: to_array(x) for name, x in theirs.items()}
    own = [
        x
        for side, paired in zip(sides, (set(matched), set(matched.values())), strict=True)
        for n, x in side.items()
        if n not in paired
    ]
    return sides if matched and all(map(is_mask, own)) else None


def _same_masking(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """A float type's lowest value stands for minus infinity, whichever type that is."""
    if got.shape != expected.shape or not (is_float(got.dtype) and is_float(expected.dtype)):
        return got
    masked = (wide(got) <= -largest(got.dtype) / 2) & (wide(expected) <= -largest(expected.dtype) / 2)
    return np.where(masked, wide(expected), wide(got)) if masked.any() else got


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


def _changed_weights(mine: Layer, theirs: Layer) -> str:
    """The weights and buffers of one name that differ by more than rounding."""
    ours, others = ({**layer.named_weights(), **layer.named_state()} for layer in (mine, theirs))
    changed = []
    for name in filter(others.__contains__, ours):
        a, b = ours[name], others[name]
        if a.shape == b.shape and a.dtype != b.dtype and a.dtype.kind not in "iub":
            coarse = max(a.dtype, b.dtype, key=lambda dtype: (epsilon(dtype), smallest_normal(dtype)))
            a, b = as_type(a, coarse), as_type(b, coarse)
        changed += [] if np.array_equal(a, b) else [name]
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
