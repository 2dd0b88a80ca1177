"""The check of gradients, for one layer on its real inputs.

The float64 backward is held to finite differences along one direction through every input and weight at once, which
takes one extra call. The backward in the layer's own dtype is then held to that one. Only a miss costs more.
"""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from notebook_harness.core.layer import Layer, as_gradients
from notebook_harness.core.result import Comparison
from notebook_harness.core.runner import named_outputs, weight_name
from notebook_harness.numerics import floats, tolerance
from notebook_harness.numerics.floats import as_type, finite, identical, is_float, wide
from notebook_harness.numerics.statistics import ErrorStats
from notebook_harness.numerics.tolerance import Arrays
from notebook_harness.validation.models.spot import (
    MismatchError,
    NotApplicableError,
    Spot,
    noise,
    ordinary,
    scale_of,
    widened,
)

#: So short that hardly one in a hundred million units crosses a kink.
_QUICK_STEP = 1e-8
#: The long ones are for layers that take float64 and compute in float32.
_STEPS = (1e-7, 1e-5, 1e-3, 3e-2)
#: The share of a slope that a right float64 backward may miss.
_AGREEMENT = 1e-5
_SAFETY = 8
#: Real inputs sit on kinks, as the zeros from a ReLU do in a max pool. A move of this much of their scale frees them.
_JITTER = 1e-3
#: Inside a block, rounding tips some units over a kink, and each changes many gradients. Its parts are judged finely.
_BLOCK_AGREEMENT = 0.02
_NOISE_STEP = 4
_TARGETS_NAMED = 12


def differential(spot: Spot) -> str:
    frozen = spot.source.frozen_weights()
    weights = {weight_name(name): weight for name, weight in spot.weights.items() if name not in frozen and weight.size}
    targets, rng = [*spot.variable, *weights], spot.rng("upstream")
    upstream = {name: noise(y.shape, rng) for name, y in spot.outputs.items() if is_float(y.dtype)}
    if not (targets and upstream):
        raise NotApplicableError("no float output depends on a float input or a trainable weight")
    if any(np.isnan(array).any() for array in (*spot.inputs.values(), *spot.outputs.values())):
        raise NotApplicableError("its inputs or outputs hold NaN", unverified=True)
    outputs, own = _backward(spot, spot.layer, spot.inputs, upstream)
    spot.compare_outputs(outputs, spot.outputs, "without them it is", "{subject} changes when gradients are on", 2)
    spot.comparisons.clear()
    if not all(np.isfinite(x).all() for x in (*outputs.values(), *(spot.inputs[name] for name in spot.variable))):
        own = {name: finite(gradient) for name, gradient in own.items()}
    for name in targets:
        if name in own and not np.isfinite(own[name]).all():
            raise MismatchError(f"the gradient of {name} is not finite, although the inputs and outputs are")
    point = {**spot.inputs, **weights}
    try:
        exact = _Line(spot, spot.wide_layer, widened(point), targets, upstream)
    except Exception:
        spot.unverified.append("with no float64 form, small gradient errors would not show")
        _hold_to_differences(_Line(spot, spot.layer, point, targets, upstream))
    else:
        _hold_to_differences(exact)
        _hold_to_float64(spot, own, exact)
    return "gradients match finite differences"


def _backward(spot: Spot, layer: Layer, point: Arrays, upstream: Arrays) -> tuple[Arrays, dict[str, np.ndarray]]:
    called, inputs = spot.prepared(layer, point)
    returned, pullback = called.vjp(*inputs)
    outputs = named_outputs(returned)
    grads = [as_type(upstream[name], y.dtype) if name in upstream else None for name, y in outputs.items()]
    found = as_gradients(pullback(tuple(grads) if isinstance(returned, tuple) else grads[0]))
    named = dict(zip(spot.inputs, found.inputs, strict=False)) | {weight_name(n): g for n, g in found.weights.items()}
    return outputs, {name: gradient for name, gradient in named.items() if gradient is not None}


@dataclass(frozen=True)
class _Reading:
    analytic: float
    numeric: float
    allowed: float
    #: The size that a slope of these outputs typically has.
    size: float
    step: float

    @property
    def holds(self) -> bool:
        return abs(self.analytic - self.numeric) <= self.allowed


class _Line:
    """A layer along a random line through a point."""

    def __init__(
        self, spot: Spot, layer: Layer, point: Arrays, targets: list[str], upstream: Arrays, number: int = 0
    ) -> None:
        self.spot, self.layer, self.point, self.targets, self.upstream = spot, layer, point, targets, upstream
        self.outputs, self.gradients = _backward(spot, layer, point, upstream)
        self.eps = max(floats.epsilon(point[name].dtype) for name in targets)
        rng = spot.rng(f"direction {number}")
        self.along = {name: (scale_of(point[name]) or 1.0) * noise(point[name].shape, rng) for name in targets}
        for name, row in spot.padding_rows.items():
            if weight_name(name) in self.along:
                self.along[weight_name(name)][row] = 0

    def _moved(self, step: float, names: list[str]) -> Arrays:
        moved = {n: np.asarray(self.point[n] + step * self.along[n], self.point[n].dtype) for n in names}
        return {**self.point, **moved}

    def jittered(self, number: int) -> "_Line":
        """Upwards only, so that what was not negative stays so."""
        point = {
            name: np.asarray(x + _JITTER * np.abs(self.along[name]), x.dtype) if name in self.along else x
            for name, x in self.point.items()
        }
        return _Line(self.spot, self.layer, point, self.targets, self.upstream, number)

    def _change(self, step: float, names: list[str]) -> np.ndarray:
        """The change in each output, times its upstream gradient."""
        outputs = self.spot.run(self._moved(step, names), self.layer)
        changes = [((wide(outputs[n]) - self.outputs[n]) * u).ravel() for n, u in self.upstream.items()]
        flat = changes[0] if len(changes) == 1 else np.concatenate(changes)
        return flat if np.isfinite(flat.sum()) else finite(flat)

    def _reading(self, slope: np.ndarray, error: float, step: float, names: list[str]) -> _Reading:
        terms = [np.vdot(_finite(self.gradients[name]), self.along[name]) for name in names if name in self.gradients]
        size = float(np.linalg.norm(slope))
        rounding = self.eps / step * sum(scale_of(self.outputs[n]) * u.size**0.5 for n, u in self.upstream.items())
        allowed = _SAFETY * (error + rounding) + max(_AGREEMENT, _SAFETY * self.eps) * size
        return _Reading(float(sum(terms)), float(slope.sum()), self.spot.tolerance * allowed, size, step)

    def glance(self) -> _Reading:
        return self._reading(self._change(_QUICK_STEP, self.targets) / _QUICK_STEP, 0, _QUICK_STEP, self.targets)

    def read(self, step: float, names: list[str]) -> _Reading:
        """Central differences at two steps. Rounding shows in their gap, and a kink in how they bend."""
        ahead, behind, half_ahead, half_behind = (self._change(s * step, names) for s in (1, -1, 0.5, -0.5))
        far, near = (ahead - behind) / (2 * step), (half_ahead - half_behind) / step
        bend = (4 * (half_ahead + half_behind) - (ahead + behind)) / step
        error = float(np.linalg.norm(far - near) + np.linalg.norm(bend))
        return self._reading((4 * near - far) / 3, error, step, names)

    def best(self) -> _Reading:
        """The sharpest reading that the next longer step bears out. A short one may be rounded away."""
        readings = [self.read(step, self.targets) for step in _STEPS if step > 8 * self.eps]
        borne_out = [
            short
            for short, long in itertools.pairwise(readings)
            if abs(short.numeric - long.numeric) <= short.allowed + long.allowed
        ]
        return min([*borne_out, *readings[-1:]], key=lambda reading: reading.allowed)


def _finite(array: np.ndarray) -> np.ndarray:
    return array if array.dtype == np.float64 and np.isfinite(array.sum()) else finite(array)


def _hold_to_differences(line: _Line) -> None:
    if _STEPS[-1] <= 8 * line.eps:
        raise NotApplicableError("it runs in neither float32 nor float64, so it can't be differenced", unverified=True)
    try:
        reading = line.glance() if line.eps < floats.EPS32 else None
        for number in (1, 2):
            if reading and reading.holds:
                break
            line = line.jittered(number)
            reading = line.glance() if line.eps < floats.EPS32 else None
            reading = reading if reading and reading.holds else line.best()
    except Exception as error:
        raise NotApplicableError(f"it raises near its real inputs ({type(error).__name__})", unverified=True) from None
    assert reading is not None
    analytic, numeric, allowed = np.array([[reading.analytic], [reading.numeric], [reading.allowed]])
    stats = ErrorStats.of(analytic, numeric, allowed, np.float64)
    sensitivity = reading.allowed / reading.size if reading.size else None
    line.spot.comparisons.append(Comparison("", "the gradients, probed", stats, sensitivity))
    if not reading.holds:
        raise _diagnosis(line, reading)
    if sensitivity and sensitivity >= 1:
        raise NotApplicableError("it is too rough at its real inputs to be differenced", unverified=True)


def _diagnosis(line: _Line, reading: _Reading) -> MismatchError:
    headline = "the gradient of a weight is wrong"
    for name in line.targets[:_TARGETS_NAMED]:
        alone = line.read(reading.step, [name]) if len(line.targets) > 1 else reading
        if not alone.holds:
            how = "wrong" if name in line.gradients else "missing, although the output depends on it"
            headline, reading = f"the gradient of {name} is {how}", alone
            break
    values = f"backward gave {reading.analytic:.7g}, finite differences give {reading.numeric:.7g}"
    return MismatchError(headline, f"along a random direction: {values} (allowed error {reading.allowed:.2g})")


def _hold_to_float64(spot: Spot, own: Arrays, exact: _Line) -> None:
    @functools.cache
    def jitter() -> Arrays:
        """Rounding and kinks make a gradient jitter when the point moves by a few ulps. A wrong formula doesn't."""
        point = {**spot.inputs, **{weight_name(name): weight for name, weight in spot.weights.items()}}
        step = _NOISE_STEP * spot.arithmetic.eps
        return spot.response(lambda at: _backward(spot, spot.layer, at, exact.upstream)[1], point, own, step)

    def slack(name: str) -> np.ndarray:
        # A weight's gradient sums over every position, and a saturated derivative keeps an unsaturated one's error.
        summed = spot.arithmetic.relative_error(max(u.size for u in exact.upstream.values()))
        floor = max(scale_of(exact.gradients[name]), min(1.0, max(map(scale_of, exact.outputs.values()))))
        moved = jitter().get(name, np.zeros(()))
        return _SAFETY * np.maximum(tolerance.pooled(moved), scale_of(moved)) + summed * floor

    for name in filter(exact.gradients.__contains__, exact.targets):
        expected = _finite(exact.gradients[name])
        got = own[name] if name in own else np.zeros(expected.shape)
        if identical(got, expected) or (
            spot.leaves > 1 and scale_of(ordinary(got) - expected) <= _BLOCK_AGREEMENT * scale_of(expected)
        ):
            continue
        source = "the float64 backward, which matches finite differences, gives"
        spot.compare(f"the gradient of {name}", got, expected, functools.partial(slack, name), source)
