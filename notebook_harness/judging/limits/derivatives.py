"""Second derivatives and forward-mode derivatives, which a gradient penalty or a Hessian needs.

A framework that raises for either has refused it. Only a wrong answer is a limit.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from notebook_harness.core.runner import attempt, weight_name
from notebook_harness.cuda import session
from notebook_harness.judging.backward import backward_at
from notebook_harness.judging.gradients.probes import Prober
from notebook_harness.judging.point import Evaluation, Point
from notebook_harness.judging.results import ResultBuilder
from notebook_harness.numerics import differences
from notebook_harness.numerics.floats import EPS32, all_finite, as_type, norm, scale_of, wide
from notebook_harness.numerics.noise import random_signed
from notebook_harness.numerics.tolerance import Arrays

SECOND, FORWARD = "second derivative", "forward mode"
#: A miss counts only if it is there in each of so many directions.
_DIRECTIONS = 2
#: Terms of a second derivative that cancel may be this many times the gradient's size.
_TERMS = 16


def look_for_wrong_derivatives(point: Point, builder: ResultBuilder, is_surrogate: bool) -> None:
    """The first derivative has passed, so both are held to the backward. A surrogate is no function's derivative."""
    backward = backward_at(point)
    if not (
        point.spec.subject.has_autodiff and backward.gradients and all(map(all_finite, backward.gradients.values()))
    ):
        return
    with session.using(log=[]):
        own = _Derivatives(point, point.float64_copy)
        for topic, miss in ((SECOND, own.second), (FORWARD, own.forward))[is_surrogate:]:
            found = (miss(np.random.default_rng([point.case.seed, number])) for number in range(_DIRECTIONS))
            if (first := next(found)) and all(found):
                builder.limit(topic, f"{first}, on {point.case}")


class _Derivatives:
    def __init__(self, point: Point, float64_copy: Evaluation | None) -> None:
        self.point, self.backward = point, backward_at(point)
        self.form = float64_copy or Evaluation(point.runner, point.arrays, point.outputs, point.arithmetic.eps)
        self.prober = Prober(self.backward, self.form)
        self.gradients = self._gradients(self.form.arrays, self.backward.upstream)
        positions: dict[str, int | str] = {name: number for number, name in enumerate(point.inputs)}
        weights = {weight_name(name): name for name in self.form.runner.source.named_weights()}
        self.keys = {name: key for name, key in (positions | weights).items() if name in self.gradients}
        #: As in the first derivative, a float64 backward may have constants of float32's precision.
        self.relative = (
            float(point.arithmetic.relative_error(point.size)) * max(self.form.eps, EPS32) / point.arithmetic.eps
        )

    def _gradients(self, arrays: Arrays, upstream: Arrays) -> Arrays:
        found = attempt(self.form.runner.gradients, arrays, upstream)
        return {name: found[name] for name in self.backward.gradients if name in found}

    def _asked(self, method: str, *first: Any) -> Any:
        return self.form.runner.unused().ask(method, self.form.arrays, *first)

    def forward(self, rng: np.random.Generator) -> str:
        along = {name: self.prober.direction(name, rng) for name in self.gradients if name in self.point.inputs}
        tangents = {self.keys[name]: as_type(v, self.form.arrays[name].dtype) for name, v in along.items()}
        if not along or (slopes := self._asked("forward_mode", tangents)) is None:
            return ""
        got = [wide(slope) * u for slope, u in zip(slopes, self.backward.upstream.values(), strict=True)]
        expected = [wide(self.gradients[name]) * wide(tangents[self.keys[name]]) for name in along]
        size = norm([norm(terms) for terms in (*got, *expected)])
        total, right = (sum(float(terms.sum()) for terms in side) for side in (got, expected))
        if abs(total - right) <= _TERMS * self.relative * (size + 1):
            return ""
        return f"along a random direction it gives {total:.6g}, and the backward {right:.6g}"

    def second(self, rng: np.random.Generator) -> str:
        if not self.gradients or self.form.eps > EPS32:
            return ""
        along = {name: self.prober.direction(name, rng) for name in self.gradients}
        along_upstream = {name: random_signed(u.shape, rng) for name, u in self.backward.upstream.items()}
        flat = np.concatenate([wide(g).ravel() for g in self.gradients.values()])
        size = np.maximum(np.abs(flat), _TERMS * scale_of(flat))
        slope = differences.slope(self._change(along, along_upstream, flat), self.form.eps, self.prober.step, size)
        weights = random_signed(flat.shape, rng) * slope.smooth
        pieces = np.split(weights, np.cumsum([g.size for g in self.gradients.values()])[:-1])
        cotangents = {
            self.keys[name]: as_type(piece.reshape(g.shape), g.dtype)
            for (name, g), piece in zip(self.gradients.items(), pieces, strict=True)
        }
        upstream = [as_type(u, self.form.outputs[name].dtype) for name, u in self.backward.upstream.items()]
        if not weights.any() or (found := self._asked("second_derivative", upstream, cotangents)) is None:
            return ""
        terms = [wide(found.arrays[self.keys[name]]) * v for name, v in along.items()]
        terms += [wide(g) * v for g, v in zip(found.upstream, along_upstream.values(), strict=True)]
        got, expected = sum(float(t.sum()) for t in terms), float(weights @ slope.value)
        spread = norm([norm(weights * slope.value), *map(norm, terms)])
        if abs(got - expected) <= slope.uncertainty(weights) + _TERMS * (self.relative * spread + EPS32):
            return ""
        return f"along a random direction it is {got:.6g}, and finite differences of the backward give {expected:.6g}"

    def _change(self, along: Arrays, along_upstream: Arrays, flat: np.ndarray) -> Callable[[float], np.ndarray]:
        def change(t: float) -> np.ndarray:
            arrays = self.form.arrays
            moved = {name: np.asarray(wide(arrays[name]) + t * v, arrays[name].dtype) for name, v in along.items()}
            upstream = {name: u + t * along_upstream[name] for name, u in self.backward.upstream.items()}
            found = self._gradients({**arrays, **moved}, upstream)
            if found.keys() != self.gradients.keys():
                return np.full(flat.shape, np.nan)
            return np.concatenate([wide(g).ravel() for g in found.values()]) - flat

        return change
