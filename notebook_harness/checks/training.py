"""The `training` check."""

import contextlib
import time
from collections.abc import Callable

import numpy as np

from notebook_harness.checks.evidence import Evidence, counted, spoken
from notebook_harness.checks.informing import informed, left_to_others
from notebook_harness.checks.sample import Sample
from notebook_harness.checks.trial import Trial
from notebook_harness.core import values
from notebook_harness.core.result import Plot, Result, Series, Table
from notebook_harness.core.runner import upstream_for
from notebook_harness.cuda import session
from notebook_harness.numerics import floats
from notebook_harness.numerics.floats import as_type, is_float, rms, wide
from notebook_harness.numerics.optimisers import OPTIMISERS
from notebook_harness.numerics.tolerance import Arrays, attempt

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


def check_training(trial: Trial) -> Result:
    """How fast four optimisers recover the input, the weights, and both, from a target output. This
    informs, and fails only on a value that isn't finite."""
    evidence = Evidence(trial, "training")
    if not trial.spec.subject.has_backward():
        return evidence.skip("the layer has no backward")
    # With no reference, a layer that gives nothing but NaN has put all its cases outside its own domain.
    samples = trial.samples or [sample for sample in trial.dropped if not _has_reference(sample)]
    if not samples:
        return evidence.skip("no case lies in the layer's domain")
    sample, launches = samples[0], list[session.LaunchRecord]()
    try:
        with session.using(log=[]):
            upstream, targets = sample.upstream, sample.targets
        with session.using(log=launches):
            outputs, gradients = sample.subject.vjp(sample.point, upstream) if targets else ({}, {})
    except (Exception, SystemExit) as error:
        return evidence.skip(left_to_others(error))
    learnable = [name for name in targets if name in gradients and gradients[name].shape == sample.point[name].shape]
    if not learnable:
        return evidence.skip("no input or weight gets a gradient")
    if spoilt := _spoilt_outputs(sample):
        evidence.add(sample, f"{spoken(sample, spoilt[0])} is not finite, so there is no target to train towards")
        return informed(evidence, "")
    elements = sum(array.size for array in (*sample.point.values(), *outputs.values()))
    affordable = min(_ELEMENT_BUDGET // elements, _LAUNCH_BUDGET // max(len(launches), 1))
    steps = min(max(affordable, _FEWEST_STEPS), _MOST_STEPS)
    with session.using(log=[]):
        runs = {
            problem: [_Run(sample, evidence, problem, names, optimiser, steps).train() for optimiser in OPTIMISERS]
            for problem, names in _problems(sample, learnable).items()
        }
    return _conclude(evidence, runs, steps, launches[0].device if launches else "")


def _has_reference(sample: Sample) -> bool:
    return bool(sample.oracle and sample.oracle.independent)


def _spoilt_outputs(sample: Sample) -> list[str]:
    """An infinity may be meant, as in a causal mask."""
    expected = (sample.expected if _has_reference(sample) else None) or {}
    spoilt = []
    for name, output in sample.outputs.items():
        known = name in expected and expected[name].shape == output.shape
        meant = ~np.isfinite(wide(expected[name])) if known else np.isinf(wide(output))
        spoilt += [name] * (not (np.isfinite(wide(output)) | meant).all())
    return spoilt


def _problems(sample: Sample, learnable: list[str]) -> dict[str, list[str]]:
    inputs = [name for name in learnable if name in sample.inputs]
    weights = [name for name in learnable if name not in sample.inputs]
    problems = {"the input": inputs, "the weights": weights, "both": learnable if inputs and weights else []}
    return {problem: names for problem, names in problems.items() if names}


class _EndOfRunError(Exception):
    """The only way to stop SciPy between two trials of a line search."""


class _Run:
    """One optimiser on one problem. The loss is the squared error, as a share of what it was at the start."""

    def __init__(
        self, sample: Sample, evidence: Evidence, problem: str, names: list[str], optimiser: str, steps: int
    ) -> None:
        self.sample, self.evidence, self.problem, self.names = sample, evidence, problem, names
        self.optimiser, self.steps = optimiser, steps
        self.targets = {name: wide(y) for name, y in sample.outputs.items() if is_float(y.dtype)}
        self.low = self._flat(lambda name: self._bounds(name)[0])
        self.high = self._flat(lambda name: self._bounds(name)[1])
        #: The least loss so far, and the time taken, after each step.
        self.losses: list[float] = []
        self.seconds: list[float] = []
        self.stopped, self.strays = "", 0
        self._first_loss = self._began = 0.0

    def _flat(self, take: Callable[[str], np.ndarray | float]) -> np.ndarray:
        shapes = {name: self.sample.point[name].shape for name in self.names}
        return np.concatenate([np.broadcast_to(wide(take(name)), shape).ravel() for name, shape in shapes.items()])

    def _bounds(self, name: str) -> tuple[float, float]:
        if name not in self.sample.inputs:
            return -np.inf, np.inf
        low, high = self.sample.spec.arguments[name].bounds_for(self.sample.case.sizes)
        margin = _MARGIN * min(rms(self.sample.point[name]), high - low)
        return low + margin, high - margin

    def _start(self) -> np.ndarray:
        """Inputs are drawn again. Weights and examples keep their signs, which the layer may need."""
        sample, rng = self.sample, self.sample.case.rng("training weights")
        drawn = values.draw_inputs(sample.spec, sample.case, "training inputs")

        def start(name: str) -> np.ndarray:
            true = wide(sample.point[name])
            if name in drawn and drawn[name].shape == true.shape and not np.array_equal(drawn[name], true):
                return drawn[name]
            return true * rng.uniform(0.25, 1.75, true.shape) if true.any() else rng.normal(0, 0.5, true.shape)

        return np.clip(self._flat(start), self.low, self.high)

    def _point(self, x: np.ndarray) -> dict[str, np.ndarray]:
        point = dict(self.sample.point)
        ends = np.cumsum([point[name].size for name in self.names])
        for name, piece in zip(self.names, np.split(x, ends[:-1]), strict=True):
            point[name] = as_type(piece.reshape(point[name].shape), point[name].dtype)
        return point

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
        point = self._point(inside)
        try:
            errors, gradients = self._errors_and_gradients(point)
            gradient = self._flat(gradients.__getitem__)
        except (Exception, SystemExit):
            return self._stray(x)
        if not self._is_finite(point, errors, gradients):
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

    def _errors_and_gradients(self, point: Arrays) -> tuple[Arrays, Arrays]:
        outputs, pull = self.sample.subject.live_vjp(self.sample.subject.copied(point))
        errors = {name: np.where(np.isfinite(y), wide(outputs[name]) - y, 0) for name, y in self.targets.items()}
        gradients = pull(upstream_for(outputs, errors))
        return errors, {name: wide(gradients[name]) for name in self.names}

    def _is_finite(self, point: Arrays, errors: Arrays, gradients: Arrays) -> bool:
        """If not, and through the layer's own fault, that is a finding and ends the run."""
        spoilt = [name for name, array in {**errors, **gradients}.items() if not np.isfinite(wide(array)).all()]
        if not spoilt or self._is_outside_domain(point, errors, spoilt[0]):
            return not spoilt
        subject = spoken(self.sample, spoilt[0])
        detail = f"at step {len(self.losses)} of {self.optimiser}, recovering {self.problem}"
        self.evidence.add(self.sample, f"{subject} is not finite", detail, arrays=dict(point))
        raise self._stop(f"{subject} is not finite")

    def _is_outside_domain(self, point: Arrays, errors: Arrays, spoilt: str) -> bool:
        """Whether the optimiser is at fault: it went where the right answer isn't finite either."""
        sample, limit = self.sample, floats.largest(self.sample.case.dtype)
        for name in self.names:
            if not np.abs(wide(point[name])).max() <= _ASTRAY * max(np.abs(wide(sample.point[name])).max(), 1):
                return True
        if sample.expected is None:  # then only declared bounds, or the spec's own kind of values, are a promise
            return spoilt in errors and bool(self.losses)
        there = {name: as_type(array, np.float64) for name, array in point.items()}
        if spoilt in errors:
            right, counted_in = attempt(sample.ruler.forward, there), np.isfinite(self.targets[spoilt])
            comparable = spoilt in right and right[spoilt].shape == counted_in.shape
            return not (comparable and (np.abs(right[spoilt][counted_in]) < limit).all())
        right = attempt(lambda arrays: sample.ruler.gradients(arrays, errors), there) if _has_reference(sample) else {}
        return spoilt in right and not (np.abs(right[spoilt]) < limit).all()


def _conclude(evidence: Evidence, runs: dict[str, list[_Run]], steps: int, device: str) -> Result:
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
                evidence.plots.append(Plot(f"recovering {problem}", label, "loss", series, log_y=True, group=caption))
    rows = tuple((problem, *map(_outcome, listed)) for problem, listed in runs.items())
    title = f"The loss after {steps} steps, as a share of the first"
    evidence.tables.append(Table(title, ("recovering", *OPTIMISERS), rows))
    trained = [run for listed in runs.values() for run in listed if len(run.losses) > 1]
    if not trained:
        return evidence.skip(f"no run could take a step: {next(iter(runs.values()))[0].stopped or 'no slope'}")
    best = min(trained, key=lambda run: run.losses[-1])
    outcome = f"{best.optimiser} does best, recovering {best.problem} to {best.losses[-1]:.1e} of the first loss"
    message = f"all values are finite in {counted(len(trained), 'run')} of up to {steps} steps; "
    return informed(evidence, message + (outcome if best.losses[-1] < 1 else "no optimiser lowers the loss"))


def _outcome(run: _Run) -> str:
    reached = f"{run.losses[-1]:.1e}" if run.losses else "–"
    remark = run.stopped or (run.strays and f"{counted(run.strays, 'step')} outside the layer's domain")
    return f"{reached} ({remark})" if remark else reached
