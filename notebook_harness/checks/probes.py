"""Gradient probes: upstream·(J·v) by finite differences, against (Jᵀ·upstream)·v from a backward."""

from dataclasses import dataclass

import numpy as np

from notebook_harness.checks.sample import Sample
from notebook_harness.core.runner import ContractError, Runner
from notebook_harness.numerics import differences, tolerance
from notebook_harness.numerics.differences import Slope
from notebook_harness.numerics.floats import epsilon, finite, norm, rms, wide
from notebook_harness.numerics.tolerance import Arrays

#: Where activations saturate, float64 differences lose this share of the gradient.
_SATURATION = 0.05
_NOISE_TRIALS, _NOISE_SAFETY, _NOISE_STEP = 3, 8, 2
#: On standard-normal values, measured noise may widen the bound only this far.
_NOISE_LIMIT = 100


@dataclass(frozen=True)
class Reading:
    analytic: float
    numeric: float
    allowed: float

    @property
    def ratio(self) -> float:
        error = abs(self.analytic - self.numeric)
        return 0.0 if error == 0 else error / self.allowed if self.allowed and np.isfinite(error) else np.inf


class Prober:
    """Differences are taken on the sample's ruler. Any runner's backward can be read against them."""

    def __init__(self, sample: Sample) -> None:
        self.sample = sample
        self.names = list(sample.upstream)
        self.y = self._flat(sample.ruler_outputs)
        self.typical = self._flat({n: np.full(sample.outputs[n].shape, sample.typical[n]) for n in self.names})
        self._gradients: dict[tuple[bool, bytes], Arrays] = {}

    def _flat(self, outputs: Arrays) -> np.ndarray:
        return np.concatenate([wide(outputs[name]).ravel() for name in self.names])

    def _shaped(self, flat: np.ndarray) -> dict[str, np.ndarray]:
        shapes = [self.sample.outputs[name] for name in self.names]
        pieces = np.split(flat, np.cumsum([output.size for output in shapes])[:-1])
        return {name: piece.reshape(y.shape) for name, piece, y in zip(self.names, pieces, shapes, strict=True)}

    def upstream(self, number: int) -> np.ndarray:
        return self._flat(self.sample.draw_upstream(f"upstream {number}") if number else self.sample.upstream)

    def gradient(self, runner: Runner, target: str, upstream: np.ndarray) -> np.ndarray | None:
        is_subject = runner is self.sample.subject
        key = (is_subject, upstream.tobytes())
        if key not in self._gradients:
            point = self.sample.point if is_subject else self.sample.ruler_point
            self._gradients[key] = runner.gradients(point, self._shaped(upstream))
        found, shape = self._gradients[key].get(target), self.sample.point[target].shape
        if found is not None and found.shape != shape:
            raise ContractError(f"the gradient of {target} has shape {found.shape}, but {target} has shape {shape}")
        return found

    def slope(self, target: str, along: np.ndarray) -> Slope:
        sample, x = self.sample, self.sample.ruler_point[target]
        if target in sample.spec.arguments:
            low, high = sample.spec.arguments[target].bounds_for(sample.case.sizes)
            reach = differences.step_size(sample.ruler_eps) * np.abs(along)
            along = np.where((wide(x) - reach >= low) & (wide(x) + reach < high), along, 0.0)

        def outputs_at(moved: np.ndarray) -> np.ndarray:
            results = tolerance.attempt(sample.ruler.forward, {**sample.ruler_point, target: moved})
            usable = results and all(results[name].shape == sample.outputs[name].shape for name in self.names)
            return self._flat(results) if usable else np.full(self.y.shape, np.nan)

        floor = self.typical * min(1.0, sample.input_scale)
        return differences.slope(outputs_at, x, self.y, along, sample.ruler_eps, floor)

    def read(self, runner: Runner, target: str, upstream: np.ndarray, slope: Slope) -> Reading:
        upstream = np.where(slope.smooth, upstream, 0.0)
        found = self.gradient(runner, target, upstream)
        gradient = np.zeros(slope.x.shape) if found is None else wide(found)
        # Zero upstream times an infinite local derivative is NaN, through no fault of the backward.
        gradient = gradient if slope.smooth.all() else finite(gradient)
        reading = Reading(
            _along(gradient, slope), float(upstream @ slope.value), slope.allowed(upstream, finite(gradient))
        )
        extra = _SATURATION * norm(gradient * slope.direction) * (self.sample.case.values not in ("normal", "ties"))
        reading = Reading(reading.analytic, reading.numeric, reading.allowed + extra)
        if runner is not self.sample.subject:
            return reading
        rounding = self._rounding(target, upstream, gradient, slope)
        reading = Reading(reading.analytic, reading.numeric, reading.allowed + rounding)
        if reading.ratio > 1 and found is not None:
            noise = self._noise(target, upstream, slope, reading.analytic)
            noise = min(noise, _NOISE_LIMIT * rounding) if self.sample.case.values == "normal" else noise
            reading = Reading(reading.analytic, reading.numeric, reading.allowed + noise)
        return reading

    def _rounding(self, target: str, upstream: np.ndarray, gradient: np.ndarray, slope: Slope) -> float:
        """What a right backward may lose in the tested dtype."""
        sample, arithmetic = self.sample, self.sample.arithmetic
        relative = arithmetic.relative_error(sample.terms(gradient, {**sample.point, **sample.upstream}))
        own = norm(np.maximum(tolerance.pooled(np.abs(finite(gradient))), arithmetic.tiny) * slope.direction)
        # A saturated derivative, such as 1 − tanh², keeps the absolute error of an unsaturated one.
        cancelled = norm(upstream * self.typical) * max(rms(slope.direction), sample.input_scale)
        return relative * (own + cancelled) + norm(upstream * self._flat(sample.allowed))

    def _noise(self, target: str, upstream: np.ndarray, slope: Slope, analytic: float) -> float:
        """How much the reading jitters when the point moves by an ulp or two. A wrong formula doesn't."""
        sample, rng, shaped = self.sample, self.sample.case.rng("noise"), self._shaped(upstream)
        step, ties = _NOISE_STEP * epsilon(sample.case.dtype), sample.case.values == "ties"
        points = [tolerance.nudged(sample.point, step, rng, ties) for _ in range(_NOISE_TRIALS)]
        found = [tolerance.attempt(lambda point: sample.subject.gradients(point, shaped), point) for point in points]
        jitter = finite([_along(wide(each[target]), slope) - analytic for each in found if target in each])
        return _NOISE_SAFETY * float(np.abs(jitter).max(initial=0))


def _along(gradient: np.ndarray, slope: Slope) -> float:
    return float(np.sum(np.where(slope.direction != 0, gradient * slope.direction, 0.0)))
