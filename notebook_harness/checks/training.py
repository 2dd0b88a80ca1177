"""The `training` check."""

import contextlib
import time
from collections.abc import Callable

import numpy as np

from notebook_harness.core import values
from notebook_harness.core.result import Plot, Result, Series, Table
from notebook_harness.core.runner import attempt, upstream_for
from notebook_harness.cuda import session
from notebook_harness.judging.backward import backward_at
from notebook_harness.judging.messages import counted, left_to_others, spoken
from notebook_harness.judging.point import Point
from notebook_harness.judging.results import ResultBuilder
from notebook_harness.judging.validation import Validation
from notebook_harness.numerics import floats
from notebook_harness.numerics.floats import as_type, is_float, rms, wide
from notebook_harness.numerics.optimisers import OPTIMISERS
from notebook_harness.numerics.tolerance import Arrays

#: A step is one evaluation of the loss and its gradient, so that a line search pays for its trials.
_MOST_STEPS, _FEWEST_STEPS = 16, 4
#: Steps times the elements, or times the launches, of one step. Counts, and not a clock, so that runs repeat.
_ELEMENT_BUDGET, _LAUNCH_BUDGET = 2**15, 48
#: Past this many times its true size, an array says more about the optimiser than about the layer.
_ASTRAY = 100
#: Inputs stay this share of their size inside their bounds, since a root's slope is infinite at 0.
_MARGIN = 1e-3
#: Where a loss of exactly 0 is drawn on a logarithmic axis.
_LEAST_LOSS = 1e-16
_STRAY_LOSS = 10.0


def check_training(validation: Validation) -> Result:
    """How fast four optimisers recover the input, the weights, and both, from a target output. This
    informs, and fails only on a value that isn't finite."""
    builder = ResultBuilder(validation, "training")
    if not validation.spec.subject.has_backward():
        return builder.skip("the layer has no backward")
    # With no reference, a layer that gives nothing but NaN has put all its cases outside its own domain.
    points = validation.points or [
        p for one in validation.dropped if not (p := validation.point(one.case)).has_independent_reference
    ]
    if not points:
        return builder.skip("no case lies in the layer's domain")
    point, launches = points[0], list[session.LaunchRecord]()
    try:
        with session.using(log=[]):
            upstream, targets = backward_at(point).upstream, backward_at(point).targets
        with session.using(log=launches):
            outputs, gradients = point.runner.vjp(point.arrays, upstream) if targets else ({}, {})
    except (Exception, SystemExit) as error:
        return builder.skip(left_to_others(error))
    learnable = [name for name in targets if name in gradients and gradients[name].shape == point.arrays[name].shape]
    if not learnable:
        return builder.skip("no input or weight gets a gradient")
    if spoilt := _spoilt_outputs(point):
        builder.add(point, f"{spoken(spoilt[0], point.arrays)} is not finite, so there is no target to train towards")
        return builder.inform("")
    elements = sum(array.size for array in (*point.arrays.values(), *outputs.values()))
    affordable = min(_ELEMENT_BUDGET // elements, _LAUNCH_BUDGET // max(len(launches), 1))
    steps = min(max(affordable, _FEWEST_STEPS), _MOST_STEPS)
    with session.using(log=[]):
        runs = {
            problem: [_Run(point, builder, problem, names, optimiser, steps).train() for optimiser in OPTIMISERS]
            for problem, names in _problems(point, learnable).items()
        }
    return _conclude(builder, runs, steps, launches[0].device if launches else "")


def _spoilt_outputs(point: Point) -> list[str]:
    """An infinity may be meant, as in a causal mask."""
    expected = point.reference.outputs if point.reference and point.has_independent_reference else {}
    spoilt = []
    for name, output in point.outputs.items():
        known = name in expected and expected[name].shape == output.shape
        meant = ~np.isfinite(wide(expected[name])) if known else np.isinf(wide(output))
        spoilt += [] if (np.isfinite(wide(output)) | meant).all() else [name]
    return spoilt


def _problems(point: Point, learnable: list[str]) -> dict[str, list[str]]:
    inputs = [name for name in learnable if name in point.inputs]
    weights = [name for name in learnable if name not in point.inputs]
    problems = {"the input": inputs, "the weights": weights, "both": learnable if inputs and weights else []}
    return {problem: names for problem, names in problems.items() if names}


class _EndOfRunError(Exception):
    """The only way to stop SciPy between two trials of a line search."""


class _Run:
    """One optimiser on one problem. The loss is the squared error, as a share of what it was at the start."""

    def __init__(
        self, point: Point, builder: ResultBuilder, problem: str, names: list[str], optimiser: str, steps: int
    ) -> None:
        self.point, self.builder, self.problem, self.names = point, builder, problem, names
        self.optimiser, self.steps = optimiser, steps
        self.targets = {name: wide(y) for name, y in point.outputs.items() if is_float(y.dtype)}
        self.low = self._flat(lambda name: self._bounds(name)[0])
        self.high = self._flat(lambda name: self._bounds(name)[1])
        #: The least loss so far, and the time taken, after each step.
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self.stopped, self.strays = "", 0
        self._first_loss = self._began = 0.0

    def _flat(self, take: Callable[[str], np.ndarray | float]) -> np.ndarray:
        shapes = {name: self.point.arrays[name].shape for name in self.names}
        return np.concatenate([np.broadcast_to(wide(take(name)), shape).ravel() for name, shape in shapes.items()])

    def _bounds(self, name: str) -> tuple[float, float]:
        if name not in self.point.inputs:
            return -np.inf, np.inf
        low, high = self.point.spec.arguments[name].bounds_for(self.point.case.sizes)
        margin = _MARGIN * min(rms(self.point.arrays[name]), high - low)
        return low + margin, high - margin

    def _start(self) -> np.ndarray:
        """Inputs are drawn again. Weights and examples keep their signs, which the layer may need."""
        point, rng = self.point, self.point.case.rng("training weights")
        drawn = values.draw_inputs(point.spec, point.case, "training inputs")

        def start(name: str) -> np.ndarray:
            true = wide(point.arrays[name])
            if name in drawn and drawn[name].shape == true.shape and not np.array_equal(drawn[name], true):
                return drawn[name]
            return true * rng.uniform(0.25, 1.75, true.shape) if true.any() else rng.normal(0, 0.5, true.shape)

        return np.clip(self._flat(start), self.low, self.high)

    def _arrays(self, x: np.ndarray) -> dict[str, np.ndarray]:
        arrays = dict(self.point.arrays)
        ends = np.cumsum([arrays[name].size for name in self.names])
        for name, piece in zip(self.names, np.split(x, ends[:-1]), strict=True):
            arrays[name] = as_type(piece.reshape(arrays[name].shape), arrays[name].dtype)
        return arrays

    def train(self) -> "_Run":
        with contextlib.suppress(_EndOfRunError):
            OPTIMISERS[self.optimiser](self._objective, self._start(), self.steps)
        return self

    def _stop(self, reason: str) -> _EndOfRunError:
        self.stopped = reason
        return _EndOfRunError()

    def _objective(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        if len(self.losses) > self.steps:
            raise _EndOfRunError
        self._began = self._began or time.perf_counter()
        inside = np.clip(x, self.low, self.high)
        arrays = self._arrays(inside)
        try:
            errors, gradients = self._errors_and_gradients(arrays)
            gradient = self._flat(gradients.__getitem__)
        except (Exception, SystemExit):
            return self._stray(x)
        if not self._is_finite(arrays, errors, gradients):
            return self._stray(x)
        loss = sum(float(np.sum(error**2)) for error in errors.values()) / 2
        if not (first := self._first_loss or loss):
            raise self._stop("the output is on target from the start")
        self._first_loss = first
        self._record(loss / first)
        return loss / first, np.where((x - inside) * gradient < 0, 0, gradient) / first

    def _record(self, loss: float) -> None:
        self.losses.append(min([loss, *self.losses[-1:]]))
        self.seconds.append(time.perf_counter() - self._began)

    def _stray(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        """Outside the layer's domain the loss counts as high, so that a line search backs off."""
        if not self.losses:
            raise self._stop("it starts outside the layer's domain")
        self.strays += 1
        self._record(_STRAY_LOSS)
        return _STRAY_LOSS, np.zeros_like(x)

    def _errors_and_gradients(self, arrays: Arrays) -> tuple[Arrays, Arrays]:
        outputs, pull = self.point.runner.live_vjp(self.point.runner.copied(arrays))
        errors = {name: np.where(np.isfinite(y), wide(outputs[name]) - y, 0) for name, y in self.targets.items()}
        gradients = pull(upstream_for(outputs, errors))
        return errors, {name: wide(gradients[name]) for name in self.names}

    def _is_finite(self, arrays: Arrays, errors: Arrays, gradients: Arrays) -> bool:
        """If not, and through the layer's own fault, that is a finding and ends the run."""
        spoilt = [name for name, array in {**errors, **gradients}.items() if not np.isfinite(wide(array)).all()]
        if not spoilt or self._is_outside_domain(arrays, errors, spoilt[0]):
            return not spoilt
        subject = spoken(spoilt[0], self.point.arrays)
        detail = f"at step {len(self.losses)} of {self.optimiser}, recovering {self.problem}"
        self.builder.add(self.point, f"{subject} is not finite", detail, arrays=dict(arrays))
        raise self._stop(f"{subject} is not finite")

    def _is_outside_domain(self, arrays: Arrays, errors: Arrays, spoilt: str) -> bool:
        """Whether the optimiser is at fault: it went where the right answer isn't finite either."""
        point, limit = self.point, floats.largest(self.point.case.dtype)
        for name in self.names:
            if not np.abs(wide(arrays[name])).max() <= _ASTRAY * max(np.abs(wide(point.arrays[name])).max(), 1):
                return True
        if point.reference is None:  # then only declared bounds, or the spec's own kind of values, are a promise
            return spoilt in errors and bool(self.losses)
        there = {name: as_type(array, np.float64) for name, array in arrays.items()}
        if spoilt in errors:
            right, counted_in = point.reference.at(there), np.isfinite(self.targets[spoilt])
            comparable = spoilt in right and right[spoilt].shape == counted_in.shape
            return not (comparable and (np.abs(right[spoilt][counted_in]) < limit).all())
        right = attempt(point.reference.runner.gradients, there, errors) if point.has_independent_reference else {}
        return spoilt in right and not (np.abs(right[spoilt]) < limit).all()


def _conclude(builder: ResultBuilder, runs: dict[str, list[_Run]], steps: int, device: str) -> Result:
    clocks = {"": "ms", "emulator": "ms on the emulator (no GPU time)", "cuda": "ms, copies and checks included"}
    caption = "The least loss so far, as a share of the first. A step is one forward and one backward."
    axes: dict[str, Callable[[_Run], list]] = {
        "step": lambda run: list(range(len(run.losses))),
        clocks[device]: lambda run: [1000 * seconds for seconds in run.seconds],
    }
    for label, along in axes.items():
        for problem, listed in runs.items():
            series = tuple(
                Series(run.optimiser, tuple(along(run)), tuple(max(loss, _LEAST_LOSS) for loss in run.losses))
                for run in listed
            )
            if any(run.losses for run in listed):
                builder.plots.append(Plot(f"recovering {problem}", label, "loss", series, log_y=True, group=caption))
    rows = tuple((problem, *map(_outcome, listed)) for problem, listed in runs.items())
    title = f"The loss after {steps} steps, as a share of the first"
    builder.tables.append(Table(title, ("recovering", *OPTIMISERS), rows))
    trained = [run for listed in runs.values() for run in listed if len(run.losses) > 1]
    if not trained:
        return builder.skip(f"no run could take a step: {next(iter(runs.values()))[0].stopped or 'no slope'}")
    best = min(trained, key=lambda run: run.losses[-1])
    outcome = f"{best.optimiser} does best, recovering {best.problem} to {best.losses[-1]:.1e} of the first loss"
    message = f"all values are finite in {counted(len(trained), 'run')} of up to {steps} steps; "
    return builder.inform(message + (outcome if best.losses[-1] < 1 else "no optimiser lowers the loss"))


def _outcome(run: _Run) -> str:
    reached = f"{run.losses[-1]:.1e}" if run.losses else "–"
    remark = run.stopped or (run.strays and f"{counted(run.strays, 'step')} outside the layer's domain")
    return f"{reached} ({remark})" if remark else reached
