"""The bounds of a point's gradients."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from notebook_harness.core import values
from notebook_harness.core.runner import weight_name
from notebook_harness.judging import excuses
from notebook_harness.judging.backward import Backward
from notebook_harness.judging.bounds.derivation import HUGE, JUMP_MARGIN, JUMP_STEPS, LEAST_JUMP, WIDEST, Bounds, Gauge
from notebook_harness.judging.bounds.outputs import TYPICAL_DRAWS, TYPICAL_ELEMENTS, OutputBounds, typical_outputs
from notebook_harness.judging.compare import Bound, Refinement
from notebook_harness.judging.point import Evaluation, Point
from notebook_harness.numerics import tolerance
from notebook_harness.numerics.floats import finite, is_float, ordinary, peak, rms, scale_of, wide
from notebook_harness.numerics.tolerance import ROUNDINGS, Arithmetic

#: Inputs with a smaller rms saturate nothing that standard-normal ones don't.
_SATURATING = 1 / 4
#: A gradient is saturated below this share of how far other inputs move it.
_SATURATED = 1 / 8
#: A whole gradient has cancelled below this share of its terms.
_VANISHED = 1 / 64
#: Doubling an input moves a linear function half as far as negating it does, and a norm less than this.
_SCALE_FREE = 1 / 4


class GradientBounds(Bounds):
    keeps_ties = False

    def __init__(self, backward: Backward) -> None:
        super().__init__(backward.point, backward.gradients, {**backward.point.arrays, **backward.upstream})
        self.backward = backward
        self._floors: dict[str, float] = {}

    def _make_gauge(self, form: Evaluation | None = None) -> Gauge:
        point, backward, finer = self.point, self.backward, self.backward.finer
        if finer:
            form, found = finer.form, finer.gradients
        else:
            form, found = (
                Evaluation(point.runner, point.arrays, point.outputs, point.arithmetic.eps),
                backward.gradients,
            )
        arrays = {**form.runner.worth_nudging(form.arrays), **form.runner.state, **backward.upstream}
        return Gauge(
            form, lambda runner, at: runner.gradients(at, at), arrays, {name: found[name] for name in self.got}
        )

    def _floor(self, name: str) -> float:
        if name not in self._floors:
            expected = self._gauge.results[name]
            saturated = cancellation(self.backward, name, peak(expected), self.arithmetic) / self._shortest(name)
            self._floors[name] = max(scale_of(expected), saturated)
        return self._floors[name]

    def _beside_the_steep(self, name: str) -> np.ndarray | float:
        """The terms of 8·y·(1 − y) are as large as it gets unsaturated, which may be nowhere at this point."""
        point, gauge = self.point, self._gauge.of([name])
        if (
            name not in point.inputs
            or self._is_self_measured
            or point.case.values == "example"
            or point.input_scale < _SATURATING
        ):
            return 0.0
        if point.case.values == "normal" and self.got[name].size >= TYPICAL_ELEMENTS:
            return 0.0
        steepest, normal = 0.0, replace(point.case, values="normal")
        for number in range(min(math.ceil(TYPICAL_ELEMENTS / self.got[name].size), TYPICAL_DRAWS)):
            drawn, rng = values.draw_inputs(point.spec, normal, f"typical {number}"), point.case.rng(f"mixed {number}")
            # A gate's terms are as large as what it gates, so half of the values also stay as they are.
            mixed = {
                n: np.where(rng.random(x.shape) < 0.5, x, point.inputs[n]) if point.spec.arguments[n].grad else x
                for n, x in drawn.items()
            }
            for inputs in (drawn, mixed):
                found = gauge.function_of_some({n: x.astype(gauge.arrays[n].dtype) for n, x in inputs.items()})
                steepest = max(steepest, peak(found[name] - gauge.results[name]) if name in found else 0.0)
        return np.where(np.abs(gauge.results[name]) < _SATURATED * steepest, self._relative(name, 0) * steepest, 0.0)

    @property
    def _measures_first(self) -> bool:
        """No sensitivity is stated for extreme values."""
        return self.point.effort.measures_first and self.point.has_ordinary_values

    def least(self, name: str) -> float:
        return self._shortest(name) * max(self._floor(name), self.arithmetic.tiny)

    def __getitem__(self, name: str) -> Bound:
        def half_sums() -> np.ndarray | float:
            return self.derived(name, narrow_sums=True) if name in self._stock else 0.0

        cancelling = Refinement(lambda: cancelling_terms(self.backward, name, self.arithmetic), excuses.CANCELLING)
        narrow = [Refinement(half_sums, excuses.NARROW_SUMS)] if "16" in self.point.case.dtype else []
        found = (
            super()
            .__getitem__(name)
            .then(*narrow, Refinement(lambda: self._beside_the_steep(name), excuses.STEEP), cancelling)
        )
        if self.point.effort.thorough or self._is_self_measured or self.got[name].size > HUGE:
            return found
        one_nudge = (
            Refinement(lambda: self._by_one_nudge(name)),
            Refinement(lambda: self._kinks_crossed(name), excuses.JUMP),
        )
        return Bound(found.first, found.refinements if found.is_measured else (*one_nudge, *found.refinements))

    # A large point nearly always misses its first bound, and one call nearly always shows why.

    @cached_property
    def _one_nudge(self) -> tuple[float, dict[str, np.ndarray]]:
        """Its size, and how far it moves each gradient."""
        gauge = self._gauge.of([name for name, result in self.got.items() if result.size <= HUGE])
        step = min(max(JUMP_STEPS) * self.arithmetic.eps, WIDEST / 2)
        found = tolerance.conditioning(
            gauge.function, gauge.arrays, gauge.results, step, self.point.case.rng("one nudge"), 1
        )
        return step, {name: response * step for name, response in found.items()}

    def _is_jump(self, name: str) -> bool:
        return peak(self._one_nudge[1][name]) > LEAST_JUMP * self.arithmetic.eps * peak(self._gauge.results[name])

    def _by_one_nudge(self, name: str) -> np.ndarray | float:
        step, moved = self._one_nudge
        return 0.0 if self._is_jump(name) else self._allowed(name, self._shortest(name), moved[name] / step)

    def _kinks_crossed(self, name: str) -> float:
        """Among millions of units, rounding tips a few over their kinks, and the nudge tips others, and more."""
        moved, error = self._one_nudge[1][name], finite(wide(self.got[name]) - self._gauge.results[name])
        explained = self._is_jump(name) and rms(error) <= JUMP_MARGIN * rms(moved)
        return JUMP_MARGIN**2 * peak(moved) if explained else 0.0

    @cached_property
    def _stock(self) -> set[str]:
        layer, inputs, keywords = self.point.runner.prepare(self.point.arrays)
        names = list(self.point.spec.arguments)
        return {names[k] if isinstance(k, int) else weight_name(k) for k in layer.stock_gradients(*inputs, **keywords)}


class TiedGradientBounds(GradientBounds):
    keeps_ties = never_parts_ties = True


def cancellation(backward: Backward, target: str, steepest: float, arithmetic: Arithmetic) -> float:
    """The error left in a gradient whose terms cancel, as in 1 − tanh². Those terms are as large as the gradient gets
    where it doesn't saturate, or as an upstream gradient times an output, summed as often as the target is used."""
    point = backward.point
    uses = sum(u.size for u in backward.upstream.values()) / point.arrays[target].size
    terms = backward.once(_largest_term) * (uses**0.5 if uses > 1 else uses)
    terms *= 1.0 if target in point.inputs else max(1.0, point.input_scale)
    return ROUNDINGS / 2 * arithmetic.factor * arithmetic.eps * max(steepest, terms)


def _largest_term(backward: Backward) -> float:
    """What saturates is bounded, so no output counts as larger than 1."""
    return max(upstream * (min(1.0, output) or 1.0) for upstream, output in backward.once(_term_factors))


def _term_factors(backward: Backward) -> list[tuple[float, float]]:
    """For each output: its largest upstream gradient, and its own largest or else usual size."""
    point = backward.point
    usual = typical_outputs(point) if point.input_scale < 1 and not point.has_ordinary_values else {}
    outputs = point.finest.outputs
    return [(peak(u), max(peak(ordinary(outputs[n])), usual.get(n, 0.0))) for n, u in backward.upstream.items()]


def cancelling_terms(backward: Backward, target: str, arithmetic: Arithmetic) -> float:
    """The most that the excuse of that name allows an element of a gradient. The reference must show a cause."""
    point, scale, outputs = backward.point, max(1.0, backward.point.input_scale), backward.point.once(OutputBounds)
    uses = sum(u.size for u in backward.upstream.values()) / point.arrays[target].size
    terms = max(upstream * max(output, 1.0) for upstream, output in backward.once(_term_factors)) * uses**0.5
    # Beside a steep stretch, the terms are as large as its slope, and what was saved for them is that sensitive too.
    growth = max(outputs.steepness**2, by_norm := _over_the_least_norm(point, target))
    if point.case.values != "normal" and outputs.is_far_from_linear:  # so inputs are multiplied together inside
        growth *= scale * (1.0 if target in point.inputs else scale)
    elif growth <= JUMP_MARGIN**2:
        # The gradient's own size covers so mild a growth, unless all of it cancels, as for the norm of one element.
        if not backward.finer or peak(backward.finer.gradients[target]) >= _VANISHED * backward.once(_largest_term):
            return 0.0
        # Where the outputs ignore the target, as v / v does, each element may hold the rounding of a whole term.
        by_nothing = 0.0 if any(point.once(_changes)(target)) else 1 / min(uses or 1, 1)
        return cancellation(backward, target, 0.0, arithmetic) * max(by_norm, by_nothing)
    return ROUNDINGS * arithmetic.factor * arithmetic.eps * terms * growth


def _changes(point: Point) -> Callable[[str], list[float]]:
    """How far the reference's float outputs move when a target is doubled, and when it is negated."""
    form = point.finest
    floats = {name: y for name, y in form.outputs.items() if is_float(y.dtype)}
    return cache(lambda target: tolerance.changes_by_factors(form.at, form.arrays, floats, target, (2, -1)))


def _over_the_least_norm(point: Point, target: str) -> float:
    """A short row can lie near zero, which is a steep stretch for whatever divides by its norm. On any but
    standard-normal values, the reference must show that it does: doubling the input then changes little."""
    if (x := point.inputs.get(target)) is None or x.ndim < 2:
        return 0.0
    if point.case.values != "normal":
        doubled, negated = point.once(_changes)(target)
        if not doubled < _SCALE_FREE * negated:
            return 0.0
    return float(1 / (np.sqrt(np.mean(finite(x) ** 2, -1)).min() or 1.0))
