"""Gradient probes: upstream·(J·v) by finite differences, against (Jᵀ·upstream)·v from a backward."""

from dataclasses import dataclass, replace

import numpy as np

from notebook_harness.checks.sample import Sample
from notebook_harness.core.runner import ContractError, Runner, weight_name
from notebook_harness.numerics import differences, tolerance
from notebook_harness.numerics.differences import Slope
from notebook_harness.numerics.floats import EPS32, epsilon, finite, norm, rms, wide
from notebook_harness.numerics.tolerance import Arrays

#: Where activations saturate, float64 differences lose this share of the gradient.
_SATURATION = 0.05
#: A deep network crosses some kink on nearly every step, so a probe that finds few smooth outputs shortens it.
_SHORTER_STEPS = (2**-5, 2**-10)
_ODD_STEP, _SPLITS = 0.137, 8
#: Epsilons of float32 by which a right formula may be off, through constants typed to float32's precision.
_TYPED_CONSTANTS = 8
#: Nudges, in ulps, under which a failing reading is repeated.
_NOISE_STEPS, _NOISE_SAFETY = (2, 2, 2, 2, 4, 4, 4, 4), 8
#: On standard-normal values, measured noise may widen the bound only this far.
_NOISE_LIMIT = 100
#: A gradient or an axis this small can cancel or saturate throughout, as a norm over one element does.
_FEW_ELEMENTS, _SHORT_AXIS = 16, 3


@dataclass(frozen=True)
class Reading:
    analytic: float
    numeric: float
    allowed: float

    @property
    def ratio(self) -> float:
        error = abs(self.analytic - self.numeric)
        return 0.0 if error == 0 else error / self.allowed if self.allowed and np.isfinite(error) else np.inf

    @property
    def holds(self) -> bool:
        return self.ratio <= 1

    def widened(self, extra: float) -> "Reading":
        return Reading(self.analytic, self.numeric, self.allowed + extra)


@dataclass(frozen=True)
class Probe:
    """Differences along a direction in one or more targets. Outputs that sit on a kink get no upstream gradient."""

    directions: Arrays
    slope: Slope
    upstream: np.ndarray
    numeric: float
    uncertainty: float

    def part(self, target: str, verified: np.ndarray) -> "Probe":
        """One target's share, by a gradient that has passed the whole probe."""
        along = self.directions[target]
        return replace(self, directions={target: along}, numeric=_dot(verified, along))


class Prober:
    """Differences are taken on the sample's ruler. Any runner's backward can be read against them."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.names = list(sample.upstream)
        self.y, self.upstream = self._flat(sample.ruler_outputs), self._flat(sample.upstream)
        self.typical = self._flat({n: np.full(sample.outputs[n].shape, sample.typical[n]) for n in self.names})
        self._size = np.maximum(np.abs(finite(self.y)), self.typical * min(1.0, sample.input_scale))
        #: Elements that no probe moves.
        self._fixed = {weight_name(name): mask for name, mask in sample.subject.layer.frozen_elements().items()}
        if not all(np.isfinite(wide(sample.outputs[name])).all() for name in self.names):
            for name, gradient in sample.gradients.items():
                self._fixed[name] = self._fixed.get(name, False) | ~np.isfinite(wide(gradient))
        self._masked: dict[Runner, tuple[np.ndarray, Arrays]] = {}
        self._nudged: tuple[np.ndarray | None, list[Arrays]] = (None, [])

    def _flat(self, outputs: Arrays) -> np.ndarray:
        if len(self.names) == 1:
            return wide(outputs[self.names[0]]).ravel()
        return np.concatenate([wide(outputs[name]).ravel() for name in self.names])

    def _shaped(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        shapes = [self.sample.outputs[name] for name in self.names]
        pieces = np.split(flat, np.cumsum([output.size for output in shapes])[:-1])
        return {name: piece.reshape(y.shape) for name, piece, y in zip(self.names, pieces, shapes, strict=True)}

    def gradient(self, runner: Runner, target: str, probe: Probe | None = None) -> np.ndarray:
        """In float64, and zero if the backward gives none. `runner` is the subject, or the sample's fine form."""
        sample, shape = self.sample, self.sample.point[target].shape
        whole = probe is None or probe.upstream is self.upstream
        if probe is None or whole:
            gradients: Arrays = sample.gradients if runner is sample.subject else sample.expected_gradients or {}
        else:
            if runner not in self._masked or not np.array_equal(self._masked[runner][0], probe.upstream):
                point = sample.point if runner is sample.subject else sample.fine_point
                self._masked[runner] = probe.upstream, runner.gradients(point, self._shaped(probe.upstream))
            gradients = self._masked[runner][1]
        if (found := gradients.get(target)) is None:
            return np.zeros(shape)
        if found.shape != shape:
            raise ContractError(f"the gradient of {target} has shape {found.shape}, but {target} has shape {shape}")
        # Zero upstream times an infinite local derivative is NaN, through no fault of the backward.
        return wide(found) if whole else finite(found)

    def probe(self, directions: Arrays) -> Probe:
        sample, step = self.sample, differences.step_size(self.sample.ruler_eps)
        directions = {target: self._within_bounds(target, along, step) for target, along in directions.items()}
        slope = self._slope(directions, step)
        for factor in _SHORTER_STEPS if sample.ruler_eps < EPS32 and not sample.tied else ():
            if 2 * slope.smooth.sum() < np.isfinite(self.y).sum():
                slope = max(slope, self._slope(directions, step * factor), key=lambda found: found.smooth.sum())
        return self._from_slope(directions, slope)

    def second_look(self, runner: Runner, probe: Probe) -> tuple[Probe, Reading]:
        """Reads a failed probe again, without outputs that only seemed smooth. A wrong gradient fails regardless."""
        point, rng = self.sample.ruler_point, self.sample.case.rng("second look")
        # The middle of three tied values is an odd function of the step, so its kink is invisible. Keep them tied.
        probe = self.probe({t: tolerance.per_value(point[t], along) for t, along in probe.directions.items()})
        # A step that spans whole periods of a wave can look smooth too.
        slope = probe.slope.if_sum_of(self._slope(probe.directions, probe.slope.step * _ODD_STEP))
        for _ in range(_SPLITS):
            probe = self._from_slope(probe.directions, slope)
            if (reading := self.read(runner, probe)).holds:
                break
            # Ties inside the layer show as slopes that don't add up.
            first = {t: v * tolerance.per_value(v, rng.random(v.size)) for t, v in probe.directions.items()}
            second = {t: v - first[t] for t, v in probe.directions.items()}
            slope = slope.if_sum_of(*(self._slope(half, slope.step) for half in (first, second)))
            if np.array_equal(slope.smooth, probe.slope.smooth):
                break
        return probe, reading

    def _from_slope(self, directions: Arrays, slope: Slope) -> Probe:
        upstream = self.upstream if slope.smooth.all() else self.upstream * slope.smooth
        return Probe(directions, slope, upstream, float(upstream @ slope.value), slope.uncertainty(upstream))

    def _within_bounds(self, target: str, along: np.ndarray, step: float) -> np.ndarray:
        if (fixed := self._fixed.get(target)) is not None:
            along = np.where(fixed, 0.0, along)
        argument = self.sample.spec.arguments.get(target)
        if argument is None or (argument.low is None and argument.high is None):
            return along
        (low, high), x = argument.bounds_for(self.sample.case.sizes), wide(self.sample.ruler_point[target])
        return np.where((x - step * np.abs(along) >= low) & (x + step * np.abs(along) < high), along, 0.0)

    def _slope(self, directions: Arrays, step: float) -> Slope:
        sample, point = self.sample, self.sample.ruler_point

        def outputs_at(t: float) -> np.ndarray:
            moved = {name: np.asarray(wide(point[name]) + t * v, point[name].dtype) for name, v in directions.items()}
            results = tolerance.attempt(sample.ruler.forward, {**point, **moved})
            usable = all(name in results and results[name].shape == sample.outputs[name].shape for name in self.names)
            return self._flat(results) if usable else np.full(self.y.shape, np.nan)

        return differences.slope(outputs_at, self.y, sample.ruler_eps, step, self._size)

    def read(self, runner: Runner, probe: Probe, settle: bool = True) -> Reading:
        """If the layer's own reading fails, `settle` measures whether rounding is to blame."""
        sample, analytic, size, stepped = self.sample, 0.0, 0.0, 0.0
        for target, along in probe.directions.items():
            gradient = self.gradient(runner, target, probe)
            analytic, size = analytic + _dot(gradient, along), size + norm(gradient * along)
            stepped += norm(gradient * (np.abs(finite(sample.ruler_point[target])) + np.abs(along)) * (along != 0))
        allowed = probe.uncertainty + differences.SAFETY * sample.ruler_eps / probe.slope.step * stepped
        allowed += _SATURATION * size * (sample.case.values not in ("normal", "ties"))
        reading = Reading(analytic, probe.numeric, allowed)
        if runner is not sample.subject:
            typed = _TYPED_CONSTANTS * sample.arithmetic.accumulator_eps * sample.arithmetic.factor
            return reading.widened(typed * (abs(analytic) + 4 * size))
        ((target, along),) = probe.directions.items()
        rounding, cancelled = self._rounding(probe, target, along, analytic)
        reading = reading.widened(rounding + cancelled * self._may_cancel(target))
        if reading.holds or not settle or target not in sample.gradients:
            return reading
        limit = _NOISE_LIMIT * (rounding + cancelled) if sample.case.values == "normal" else np.inf
        return self._settled(reading, probe, target, limit)

    def _rounding(self, probe: Probe, target: str, along: np.ndarray, analytic: float) -> tuple[float, float]:
        """What a right backward may lose in the tested dtype: in proportion to its result, and through cancellation."""
        sample, arithmetic = self.sample, self.sample.arithmetic
        gradient = self.gradient(sample.subject, target, probe)
        relative = arithmetic.relative_error(sample.terms(gradient, {**sample.point, **sample.upstream}), sample.tied)
        own = norm(np.maximum(tolerance.pooled(np.abs(finite(gradient))), arithmetic.tiny) * along)
        # A saturated derivative, such as 1 − tanh², keeps the absolute error of an unsaturated one.
        share = (np.count_nonzero(along) / along.size) ** 0.5
        saturated = relative * norm(probe.upstream * self.typical) * max(rms(along), sample.input_scale * share)
        cancelled = saturated + share * norm(probe.upstream * self._flat(sample.allowed))
        return relative * (own + abs(analytic)), cancelled

    def _may_cancel(self, target: str) -> bool:
        """Where this is false, a small gradient is held to its own size, however large the outputs are."""
        sample = self.sample
        axes = [n for name, x in sample.inputs.items() for n in x.shape[name in sample.batch_axes and x.ndim > 1 :]]
        degenerate = sample.point[target].size < _FEW_ELEMENTS or min(axes, default=1) <= _SHORT_AXIS
        return degenerate or sample.case.values != "normal" or sample.fine_is_own

    def _settled(self, reading: Reading, probe: Probe, target: str, limit: float) -> Reading:
        """Widens the bound by how much the reading jitters when the point moves by a few ulps. A wrong formula's
        reading doesn't."""
        if abs(reading.analytic - reading.numeric) > reading.allowed + limit:
            return reading
        sample, widest = self.sample, reading
        if self._nudged[0] is not probe.upstream:
            self._nudged = (probe.upstream, [])
        runs, shaped = self._nudged[1], self._shaped(probe.upstream)
        for number, ulps in enumerate(_NOISE_STEPS):
            if number == len(runs):
                rng, step = sample.case.rng(f"noise {number}"), ulps * epsilon(sample.case.dtype)
                point = tolerance.nudged(sample.point, step, rng, sample.tied)
                runs.append(tolerance.attempt(lambda point: sample.subject.gradients(point, shaped), point))
            if target in runs[number]:
                jitter = abs(_dot(finite(runs[number][target]), probe.directions[target]) - reading.analytic)
                widest = max(widest, reading.widened(min(_NOISE_SAFETY * jitter, limit)), key=lambda r: r.allowed)
            if widest.holds:
                break
        return widest


def _dot(gradient: np.ndarray, along: np.ndarray) -> float:
    """What the direction doesn't touch may be anything."""
    product = float(gradient.ravel() @ along.ravel())
    return product if np.isfinite(product) else float(np.sum(np.where(along != 0, gradient * along, 0.0)))
