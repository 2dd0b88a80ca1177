"""The one bound: the error that a right layer may have at a point. docs/tolerances.md explains it."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from notebook_harness.core import values
from notebook_harness.core.runner import Runner, attempt, weight_name
from notebook_harness.judging import excuses
from notebook_harness.judging.backward import Backward, backward_at
from notebook_harness.judging.compare import EXACT, Bound, Refinement
from notebook_harness.judging.point import Evaluation, Point
from notebook_harness.numerics import differences, tolerance
from notebook_harness.numerics.floats import EPS32, finite, is_float, ordinary, peak, rms, scale_of, wide
from notebook_harness.numerics.tolerance import ROUNDINGS, SHORT_SUM, Arithmetic, Arrays

_NUDGES = 3
#: An output's typical size is taken over at least this many elements, in at most so many draws.
_TYPICAL_ELEMENTS, _TYPICAL_DRAWS = 32, 8
#: Where shapes allow a longer sum than this, two calls are spent on counting its terms.
_COUNTED_TERMS = 5000
#: A form that is no finer than the layer is nudged by this many times the allowed error, so that its own noise
#: earns it only a fraction of itself.
_NOISE_DISCOUNT = 8
#: No nudge for conditioning is larger than this share of a value.
_WIDEST = 1 / 8
#: Nudges that look for jumps, in ulps, and the margin on a jump's height.
_JUMP_STEPS, _JUMP_MARGIN = (16, 16, 16, 16, 4, 4), 2
#: A bend of fewer roundings than this, in a float32 sum, is the noise of the form that shows it.
_LEAST_JUMP = 1000
#: A function that bends by this share of how far it moves, over the widest of those steps, is far from linear.
_BENT = 1 / 3
#: A result with more elements is measured on its own, and only if it must be.
_HUGE = 2**22
#: Inputs with a smaller rms saturate nothing that standard-normal ones don't.
_SATURATING = 1 / 4
#: A gradient is saturated below this share of how far other inputs move it.
_SATURATED = 1 / 8
_STEEP_STEPS = tuple(4.0**-power for power in range(1, 7))


@dataclass(frozen=True)
class _Gauge:
    """Results as a function of arrays, in the form that their bounds are measured on."""

    form: Evaluation
    #: Takes a runner of that form, and arrays.
    call: Callable[[Runner, Arrays], Arrays]
    arrays: Arrays
    results: Arrays

    def of(self, names: Collection[str]) -> "_Gauge":
        return replace(self, results={name: self.results[name] for name in names})

    def on(self, runner: Runner) -> tolerance.Function:
        return functools.partial(attempt, self.call, runner)

    @property
    def function(self) -> tolerance.Function:
        return self.on(self.form.runner)

    def function_of_some(self, changed: Arrays) -> Arrays:
        return self.function({**self.arrays, **changed})


class _Bounds:
    """For all the outputs of a point, or all its gradients. Each measurement serves every array, and is made once."""

    #: Whether nudges that look for jumps move equal values equally.
    keeps_ties: bool

    def __init__(self, point: Point, got: Arrays, sources: Arrays) -> None:
        self.point, self.got, self.arithmetic = point, got, point.arithmetic
        self._most_terms = {name: point.most_terms(result, sources) for name, result in got.items()}
        self._derived: dict[tuple[str, bool], np.ndarray] = {}
        #: The heights of the jumps that nudges for conditioning have met; None where those aren't told apart.
        self._jumps_met: dict[str, np.ndarray] | None = None

    def _make_gauge(self, form: Evaluation | None = None) -> _Gauge:
        """On `form`, or else on the finest there is."""
        raise NotImplementedError

    def _floor(self, name: str) -> float:
        """The size below which no element counts as rounded more finely."""
        raise NotImplementedError

    def _least(self, name: str) -> np.ndarray | float:
        """What the derived bound is at the least, at the cost of no call."""
        raise NotImplementedError

    @property
    def _measures_first(self) -> bool:
        return self.point.effort.measures_first

    def __getitem__(self, name: str) -> Bound:
        def stage(excuse: excuses.Excuse, measure: Callable[[], Arrays], share: float = 1.0) -> Refinement:
            return Refinement(lambda: measure().get(name, 0.0), excuse, share)

        def derived() -> np.ndarray:
            return self.derived(name)

        own = self._is_self_measured
        share = excuses.SELF_MEASURED_SHARE if own else 1.0
        if not is_float(self.got[name].dtype):
            return EXACT if own and self.point.stored else EXACT.then(stage(excuses.CHOICE, lambda: self._jumps, share))
        bound = Bound(derived) if self._measures_first else Bound(lambda: self._least(name), (Refinement(derived),))
        jump = stage(excuses.JUMP, lambda: self._jumps, share)
        if own:  # against a stored answer, a layer's own jumps might be the very fault
            bound = bound.then(stage(excuses.SELF_MEASURED, lambda: self._self_measured))
            return bound if self.point.stored else bound.then(jump)
        return bound.then(stage(excuses.PARTS, lambda: self._parts), jump)

    def derived(self, name: str, narrow_sums: bool = False) -> np.ndarray:
        if (name, narrow_sums) not in self._derived:
            relative = self._relative(
                name, self._terms[name], replace(self.arithmetic, narrow_sums=True) if narrow_sums else None
            )
            response = 0.0 if self._is_self_measured else self._response_of(name)
            self._derived[name, narrow_sums] = self._allowed(name, relative, response)
        return self._derived[name, narrow_sums]

    def _allowed(self, name: str, relative: np.ndarray | float, response: np.ndarray | float) -> np.ndarray:
        floor = max(self._floor(name), self.arithmetic.tiny)
        expected = (self.point.stored or {}).get(name, self._gauge.results[name])
        return np.asarray(relative * tolerance.magnitude(expected, response, floor))

    def _relative(self, name: str, terms: int | np.ndarray, arithmetic: Arithmetic | None = None) -> np.ndarray | float:
        return (arithmetic or self.arithmetic).relative_error(terms, self.point.tied)

    def _shortest(self, name: str) -> float:
        """The relative error if its sums turn out to be short."""
        return float(self._relative(name, min(self._most_terms[name], SHORT_SUM)))

    @cached_property
    def _gauge(self) -> _Gauge:
        return self._make_gauge()

    @property
    def _is_self_measured(self) -> bool:
        return self._gauge.form.runner is self.point.runner

    @cached_property
    def _terms(self) -> Mapping[str, int | np.ndarray]:
        """In a large sample, shapes say little about the sums: an activation has none."""
        if self._is_self_measured or self.arithmetic.eps > EPS32 or max(self._most_terms.values()) <= _COUNTED_TERMS:
            return self._most_terms
        gauge, rng = self._gauge, self.point.case.rng("terms")
        moving = {
            name: x for name, x in gauge.arrays.items() if name in self.point.inputs or name in self.point.outputs
        }
        if not any(is_float(x.dtype) for x in moving.values()):
            moving = dict(gauge.arrays)
        return tolerance.counted_terms(gauge.function_of_some, moving, gauge.results, self._most_terms, rng)

    def _conditioning(self, gauge: _Gauge, with_parts: bool, nudges: int = _NUDGES) -> dict[str, np.ndarray]:
        step = max(self.arithmetic.eps, tolerance.SMALLEST_STEP)
        if gauge.form.eps >= self.arithmetic.eps:
            step = max(step, min(_NOISE_DISCOUNT * max(map(self._shortest, self.got)), _WIDEST))
        runner = gauge.form.runner
        rough = runner.layer.roughened(step) if with_parts else None
        function = gauge.on(runner.on(rough) if rough else runner)
        rng = self.point.case.rng("conditioning")
        return tolerance.conditioning(function, gauge.arrays, gauge.results, step, rng, nudges, self._jumps_met)

    @cached_property
    def _response(self) -> dict[str, np.ndarray]:
        small = [name for name, result in self.got.items() if result.size <= _HUGE]
        return self._conditioning(self._gauge.of(small), with_parts=not self._is_self_measured)

    def _response_of(self, name: str) -> np.ndarray:
        if self.got[name].size <= _HUGE:
            return self._response[name]
        return self._conditioning(self._gauge.of([name]), with_parts=True)[name]

    def _capped(self, response: Arrays, cap: float) -> dict[str, np.ndarray]:
        return {
            name: np.minimum(
                self._allowed(name, self._relative(name, self._terms[name]), found), cap * self.derived(name)
            )
            for name, found in response.items()
        }

    @cached_property
    def _self_measured(self) -> dict[str, np.ndarray]:
        floats = [x for x in self.point.inputs.values() if is_float(x.dtype) and x.size]
        offset = max([1.0, *(scale_of(x) / differences.spread(x) for x in floats)])
        return self._capped(self._response, excuses.SELF_MEASURED_CAP * offset)

    @cached_property
    def _parts(self) -> dict[str, np.ndarray]:
        """No nudge of inputs or weights stands for this when, say, a batch norm follows a large bias."""
        own = self.point.float64_copy
        if own is None or own is self._gauge.form or own.runner.layer.roughened(EPS32) is None:
            return {}
        cap = excuses.SELF_MEASURED_CAP / min(self.point.input_scale or 1, 1)  # a bias doesn't shrink with the inputs
        return self._capped(self._conditioning(self._make_gauge(own), with_parts=True), cap)

    @cached_property
    def _jumps(self) -> dict[str, np.ndarray]:
        eps = self.arithmetic.eps
        gauge, steps = self._gauge, [(min(ulps * eps, _WIDEST / 2), _JUMP_MARGIN) for ulps in _JUMP_STEPS]
        found = tolerance.bends(
            gauge.function, gauge.arrays, gauge.results, steps, self.point.case.rng("jumps"), self.keeps_ties
        )
        least = {name: _LEAST_JUMP * min(eps, EPS32) * scale_of(result) for name, result in self._gauge.results.items()}
        met = self._jumps_met or {}
        return {
            name: np.maximum(np.where(height > least[name], height, 0.0), _JUMP_MARGIN * met.get(name, 0.0))
            for name, height in found.items()
        }


class _OutputBounds(_Bounds):
    keeps_ties = True

    def __init__(self, point: Point) -> None:
        super().__init__(point, point.outputs, point.arrays)
        self._jumps_met = {}

    def _make_gauge(self, form: Evaluation | None = None) -> _Gauge:
        form = form or self.point.finest
        return _Gauge(
            form,
            type(form.runner).forward,
            {**form.runner.worth_nudging(form.arrays), **form.runner.state},
            form.outputs,
        )

    def __getitem__(self, name: str) -> Bound:
        steep = Refinement(lambda: self._steep[name], excuses.STEEP)
        applies = is_float(self.got[name].dtype) and not self._is_self_measured
        found = super().__getitem__(name)
        if applies and not found.is_measured:
            found = Bound(found.first, (Refinement(lambda: self._by_one_nudge[name]), *found.refinements))
        return found.then(steep) if applies else found

    @cached_property
    def _by_one_nudge(self) -> dict[str, np.ndarray]:
        """A large block often misses its first bound, and the first of the derivation's calls is often enough."""
        response = self._conditioning(self._gauge, with_parts=True, nudges=1)
        tiny, results = self.arithmetic.tiny, self._gauge.results
        return {
            name: self._shortest(name) * tolerance.magnitude(results[name], s, tiny) for name, s in response.items()
        }

    @cached_property
    def _steep(self) -> dict[str, np.ndarray]:
        """A group norm of two nearly equal values gives ±1 whatever they are, but is computed from their gap."""
        gauge, relative = self._gauge, max(map(self._shortest, self.got))
        # Shorter steps are those of the search for jumps.
        sizes = [step for step in _STEEP_STEPS if step > max(_JUMP_STEPS) * self.arithmetic.eps]
        steps = [(step, min(relative / step, 1)) for step in sizes for _ in range(_NUDGES)]
        # Only a flip counts: a result that grows far past its size, as a variance does, has not saturated.
        heights = {name: 2 * peak(result) for name, result in gauge.results.items()}
        rng = self.point.case.rng("steep")
        return tolerance.bends(gauge.function, gauge.arrays, gauge.results, steps, rng, self.keeps_ties, heights)

    @cached_property
    def is_far_from_linear(self) -> bool:
        """As attention or a norm is on large inputs, and as a ReLU network never is."""
        gauge, rng = self._gauge, self.point.case.rng("linearity")
        inputs = {name: gauge.arrays[name] for name in self.point.inputs}
        function = gauge.function_of_some
        bent = (tolerance.nonlinearity(function, inputs, gauge.results, _STEEP_STEPS[0], rng) for _ in range(_NUDGES))
        return any(share > _BENT for share in bent)

    @cached_property
    def steepness(self) -> float:
        """How many times steeper than it is here, some saturated output gets nearby."""
        floats = [] if self._is_self_measured else [name for name, y in self.got.items() if is_float(y.dtype)]
        return max([1.0, *(_JUMP_MARGIN * peak(self._steep[name] / self.derived(name)) for name in floats)])

    def _floor(self, name: str) -> float:
        """A result that cancels, as 1 + erf(x) does, keeps the rounding of its usual size."""
        point = self.point
        if point.stored or point.input_scale >= 1:
            return typical_outputs(point)[name]
        # Small inputs make small terms, unless the output has settled on a constant.
        y = point.finest.outputs[name]
        settled = y.size > 1 and differences.spread(y) < scale_of(y) / 4
        return typical_outputs(point)[name] * (1.0 if settled else point.input_scale)

    def _least(self, name: str) -> np.ndarray:
        return self._shortest(name) * tolerance.magnitude(self.point.finest.outputs[name], 0.0, self.arithmetic.tiny)


class _NarrowOutputBounds(_OutputBounds):
    def __init__(self, point: Point) -> None:
        super().__init__(point)
        self.arithmetic = replace(self.arithmetic, narrow_sums=True)


class _GradientBounds(_Bounds):
    keeps_ties = False

    def __init__(self, backward: Backward) -> None:
        super().__init__(backward.point, backward.gradients, {**backward.point.arrays, **backward.upstream})
        self.backward = backward
        self._floors: dict[str, float] = {}

    def _make_gauge(self, form: Evaluation | None = None) -> _Gauge:
        point, backward, finer = self.point, self.backward, self.backward.finer
        if finer:
            form, found = finer.form, finer.gradients
        else:
            form, found = (
                Evaluation(point.runner, point.arrays, point.outputs, point.arithmetic.eps),
                backward.gradients,
            )
        arrays = {**form.runner.worth_nudging(form.arrays), **form.runner.state, **backward.upstream}
        return _Gauge(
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
        if point.case.values == "normal" and self.got[name].size >= _TYPICAL_ELEMENTS:
            return 0.0
        steepest, normal = 0.0, replace(point.case, values="normal")
        for number in range(min(math.ceil(_TYPICAL_ELEMENTS / self.got[name].size), _TYPICAL_DRAWS)):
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

    def _least(self, name: str) -> float:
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
        if self.point.effort.thorough or self._is_self_measured or self.got[name].size > _HUGE:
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
        gauge = self._gauge.of([name for name, result in self.got.items() if result.size <= _HUGE])
        step = min(max(_JUMP_STEPS) * self.arithmetic.eps, _WIDEST / 2)
        found = tolerance.conditioning(
            gauge.function, gauge.arrays, gauge.results, step, self.point.case.rng("one nudge"), 1
        )
        return step, {name: response * step for name, response in found.items()}

    def _is_jump(self, name: str) -> bool:
        return peak(self._one_nudge[1][name]) > _LEAST_JUMP * self.arithmetic.eps * peak(self._gauge.results[name])

    def _by_one_nudge(self, name: str) -> np.ndarray | float:
        step, moved = self._one_nudge
        return 0.0 if self._is_jump(name) else self._allowed(name, self._shortest(name), moved[name] / step)

    def _kinks_crossed(self, name: str) -> float:
        """Among millions of units, rounding tips a few over their kinks, and the nudge tips others, and more."""
        moved, error = self._one_nudge[1][name], finite(wide(self.got[name]) - self._gauge.results[name])
        explained = self._is_jump(name) and rms(error) <= _JUMP_MARGIN * rms(moved)
        return _JUMP_MARGIN**2 * peak(moved) if explained else 0.0

    @cached_property
    def _stock(self) -> set[str]:
        layer, inputs, keywords = self.point.runner.prepare(self.point.arrays)
        names = list(self.point.spec.arguments)
        return {names[k] if isinstance(k, int) else weight_name(k) for k in layer.stock_gradients(*inputs, **keywords)}


def bound(point: Point, name: str, backward: Backward | None = None) -> Bound:
    """For an output, or for a gradient by its target's name."""
    if name in point.arrays:
        return (backward or backward_at(point)).once(_GradientBounds)[name]
    return point.once(_OutputBounds)[name]


def least_allowed(point: Point, name: str) -> np.ndarray:
    """What an output's bound is at the least, at the cost of no call."""
    return point.once(_OutputBounds)._least(name)


def with_narrow_sums(point: Point, name: str) -> Bound:
    """For an output whose sums are declared to be kept in 16 bits."""
    return point.once(_NarrowOutputBounds)[name]


def unmeasured(point: Point, expected: np.ndarray) -> Bound:
    """For a call that is repeated, since atomics and some BLAS don't repeat their bits. It makes no call: every form
    of a layer that drifts would drift too, and pass that off as conditioning."""
    if not is_float(expected.dtype):
        return EXACT
    floats = [y for y in point.outputs.values() if is_float(y.dtype)]
    relative = 2 * point.arithmetic.relative_error(point.most_terms(expected, {**point.arrays, **point.outputs}))
    size = max(scale_of(expected), point.arithmetic.tiny, *map(scale_of, floats))
    return Bound(lambda: relative * size, (Refinement(lambda: relative * np.abs(finite(expected))),))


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
    point, scale, outputs = backward.point, max(1.0, backward.point.input_scale), backward.point.once(_OutputBounds)
    uses = sum(u.size for u in backward.upstream.values()) / point.arrays[target].size
    terms = max(upstream * max(output, 1.0) for upstream, output in backward.once(_term_factors)) * uses**0.5
    # Beside a steep stretch, the terms are as large as its slope, and what was saved for them is that sensitive too.
    growth = outputs.steepness**2
    if point.case.values == "normal" and (x := point.inputs.get(target)) is not None and x.ndim > 1:
        # A short row can lie near zero, which is such a stretch for whatever divides by its norm.
        growth = max(growth, 1 / (np.sqrt(np.mean(finite(x) ** 2, -1)).min() or 1.0))
    if point.case.values != "normal" and outputs.is_far_from_linear:  # so inputs are multiplied together inside
        growth *= scale * (1.0 if target in point.inputs else scale)
    elif growth <= _JUMP_MARGIN**2:
        return 0.0
    return ROUNDINGS * arithmetic.factor * arithmetic.eps * terms * growth


def typical_outputs(point: Point) -> Mapping[str, float]:
    """Each output's size on standard-normal inputs."""
    return point.once(_typical_outputs)


def _typical_outputs(point: Point) -> dict[str, float]:
    if point.stored:
        return {name: scale_of(point.stored.get(name, y)) for name, y in point.outputs.items()}
    form, normal = point.finest, replace(point.case, values="normal")
    smallest = min(output.size for output in form.outputs.values()) or _TYPICAL_ELEMENTS
    draws = [form.outputs] if point.case.values == "normal" else []
    for number in range(len(draws), min(math.ceil(_TYPICAL_ELEMENTS / smallest), _TYPICAL_DRAWS)):
        drawn = values.draw_inputs(point.spec, normal, f"typical {number}")
        draws.append(
            {**form.outputs, **form.at({name: x.astype(form.arrays[name].dtype) for name, x in drawn.items()})}
        )
    return {name: rms([scale_of(draw[name]) for draw in draws]) for name in form.outputs}
