"""One layer on one set of inputs, judged in a few calls. A model has too many layers to sweep them all."""

import contextlib
import functools
import math
import time
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from notebook_harness.adapters.batching import Batching
from notebook_harness.checks.evidence import describe_exception
from notebook_harness.core import randomness
from notebook_harness.core.layer import Layer
from notebook_harness.core.result import Comparison, Finding, Result, Status
from notebook_harness.core.runner import ContractError, named_outputs, weight_name
from notebook_harness.cuda.faults import KernelError
from notebook_harness.errors import IncompleteError
from notebook_harness.numerics import floats, patterns, tolerance
from notebook_harness.numerics.differences import random_signed
from notebook_harness.numerics.floats import as_type, finite, is_float, wide
from notebook_harness.numerics.statistics import Element, ErrorStats, absolute_error, error_ratio
from notebook_harness.numerics.tolerance import Arithmetic, Arrays

#: Noise repeats after this prime, since drawing every element of a large model costs more than running it.
_NOISE_PERIOD = 65_521
#: Error statistics are taken over about this many elements. The verdict is taken over all.
_SAMPLED = 1024
#: Values past this stand for minus infinity in a mask, and say nothing of an array's scale.
_MASKED = 1e18
#: Three times this still fits in float16.
_LOUDEST = 1e4
_NUDGED_PAIRS, _NUDGE = 2, 16
#: The roundings of a block's layers add like a random walk. Past this, its conditioning covers them.
_MOST_GROWTH = 4


class MismatchError(Exception):
    """A check's comparison failed. The arguments are the headline, then the details."""


class NotApplicableError(Exception):
    """The check says nothing about this layer, for the reason given. `unverified` if it should have."""

    def __init__(self, reason: str, unverified: bool = False) -> None:
        super().__init__(reason)
        self.unverified = unverified


def noise(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    size = math.prod(shape)
    return np.resize(random_signed((min(size, _NOISE_PERIOD),), rng), size).reshape(shape)


def ordinary(array: np.ndarray) -> np.ndarray:
    """In float64, with zero for masked and non-finite elements."""
    values = wide(array)
    return np.where(np.abs(values) < _MASKED, values, 0.0)


def scale_of(array: np.ndarray) -> float:
    """The rms of the ordinary elements."""
    flat = (array if array.dtype in (np.float32, np.float64) else wide(array)).ravel()
    size = float(np.linalg.norm(flat))
    size = size if 1 / _MASKED < size < _MASKED else float(np.linalg.norm(ordinary(flat)))
    return size / max(flat.size, 1) ** 0.5


def is_mask(array: np.ndarray) -> bool:
    """It takes two values at most, so it may be a switch, with no meaning between them."""
    return not array.size or bool(((array == array.min()) | (array == array.max())).all())


def judge(
    subject: str,
    got: np.ndarray,
    expected: np.ndarray,
    relative: float,
    slack: Callable[[], np.ndarray | float],
    tiny: float = 0.0,
) -> tuple[Comparison, np.ndarray | None]:
    """The comparison, and which elements are wrong if any are.

    Each may be off by `relative` of its size or its array's. `slack` costs calls, so only a miss asks for it.
    """
    if not got.size:
        return Comparison("", subject, ErrorStats(), None), None
    exact = not is_float(expected.dtype)
    floor = 0.0 if exact else relative * max(scale_of(expected), tiny)
    plain = not exact and min(got.itemsize, expected.itemsize) >= 4
    errors = np.abs(got - expected) if plain else absolute_error(got, expected)
    allowed, ratios, at = np.broadcast_to(floor, got.shape), None, int(np.argmax(errors))
    if not errors.flat[at] <= floor:
        errors = absolute_error(got, expected)
        sizes = np.maximum(tolerance.pooled(np.abs(ordinary(expected))), np.abs(finite(expected)))
        allowed = allowed if exact else np.maximum(relative * sizes, floor)
        if (errors > allowed).any():
            allowed = allowed + slack()
        ratios = np.where(np.isinf(errors), np.inf, error_ratio(errors, allowed))
        at = int(np.argmax(ratios))
    some = slice(None, None, got.size // _SAMPLED | 1)
    sampled = [np.asarray(array).flat[some] for array in (got, expected, allowed)]
    values = [float(np.asarray(array).flat[at]) for array in (got, expected, allowed, errors)]
    ratio = float(ratios.flat[at]) if ratios is not None else values[3] and values[3] / values[2]
    worst = Element(tuple(map(int, np.unravel_index(at, got.shape))), values[0], values[1], values[2], values[3], ratio)
    stats = replace(ErrorStats.of(sampled[0], sampled[1], sampled[2], got.dtype), worst=worst)
    size = scale_of(expected)
    sensitivity = float(np.median(sampled[2])) / size if size else None
    return Comparison("", subject, stats, sensitivity), ratios > 1 if ratios is not None and ratio > 1 else None


@dataclass
class Spot:
    """A point names the inputs, and any weights that stand in for the layer's own."""

    #: It is copied before it is called.
    source: Layer
    inputs: dict[str, np.ndarray]
    seed: int = 0
    precision: str | None = None
    tolerance: float = 1.0
    #: Where the samples lie, or else why the batch check doesn't apply.
    batching: Batching | NotApplicableError = field(default_factory=lambda: NotApplicableError("it has no batch axis"))
    #: The inputs that it overwrites by design.
    overwrites: frozenset[str] = frozenset()
    #: How many plain layers it is made of.
    leaves: int = 1
    #: By weight, a row that gets no gradient by design.
    padding_rows: Mapping[str, int] = field(default_factory=dict)
    #: Error that is known to be rounding, by output.
    rounding: Mapping[str, float] = field(default_factory=dict)
    comparisons: list[Comparison] = field(default_factory=list, init=False)
    unverified: list[str] = field(default_factory=list, init=False)

    def rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(purpose.encode())])

    def with_inputs(self, inputs: Arrays) -> "Spot":
        """The same layer elsewhere. The copies of it, which may be large, are shared."""
        twin = replace(self, inputs=dict(inputs))
        vars(twin).update(
            {name: vars(self)[name] for name in ("weights", "_state", "wide_layer") if name in vars(self)}
        )
        return twin

    @cached_property
    def layer(self) -> Layer:
        return self.source.with_arrays({})

    @cached_property
    def weights(self) -> dict[str, np.ndarray]:
        return self.source.named_weights()

    @cached_property
    def _state(self) -> dict[str, np.ndarray]:
        return self.source.named_state()

    def prepared(self, layer: Layer, point: Arrays, seed: int = 0) -> tuple[Layer, list[np.ndarray]]:
        """The layer to call, back in its first state, and fresh copies of its inputs."""
        moved = {name: point[weight_name(name)] for name in self.weights if weight_name(name) in point}
        is_wide = layer is vars(self).get("wide_layer")
        layer = layer.with_arrays(moved) if moved else layer
        layer.reset(widened(self._state) if is_wide else self._state, self.seed + seed)
        randomness.seed_globals(self.seed + seed)
        return layer, [point[name].copy() for name in self.inputs]

    def run(self, point: Arrays, layer: Layer | None = None, seed: int = 0) -> dict[str, np.ndarray]:
        called, inputs = self.prepared(layer or self.layer, point, seed)
        return named_outputs(called.forward(*inputs))

    @cached_property
    def outputs(self) -> dict[str, np.ndarray]:
        return self.run(self.inputs)

    @cached_property
    def wide_layer(self) -> Layer:
        return (self.source.independent_reference() or self.source).astype(np.float64)

    @cached_property
    def expected(self) -> Arrays:
        """The float64 form's outputs; none if it doesn't run."""
        return tolerance.attempt(lambda point: self.run(point, self.wide_layer), widened(self.inputs))

    @cached_property
    def variable(self) -> list[str]:
        """The float inputs that may be moved a little. Masks and single settings may not."""
        return [
            name
            for number, (name, x) in enumerate(self.inputs.items())
            if is_float(x.dtype) and x.size and not (number and is_mask(x))
        ]

    @cached_property
    def arithmetic(self) -> Arithmetic:
        arrays = (*(self.inputs[name] for name in self.variable), *self.weights.values(), *self.outputs.values())
        dtype = max({a.dtype for a in arrays if is_float(a.dtype)}, key=floats.epsilon, default=np.dtype("float32"))
        eps = max(floats.epsilon(dtype), floats.PRECISIONS.get(self.precision or "", 0))
        return Arithmetic(eps, floats.smallest_normal(dtype), self.tolerance)

    @cached_property
    def relative(self) -> float:
        """The longest sum runs along an axis, over a weight's fan-in, or over all that one output pools."""
        sizes = [x.size for x in self.inputs.values()]
        pooled = max(sizes, default=1) // max(1, *(y.size for y in self.outputs.values()))
        axes = [length for x in self.inputs.values() for length in x.shape]
        fan_ins = [w.size // min(w.shape[:2]) for w in self.weights.values() if w.ndim > 1 and w.size]
        growth = min(self.leaves**0.5, _MOST_GROWTH)
        return growth * self.arithmetic.relative_error(max(1, pooled, *axes, *fan_ins))

    def response(self, function: Callable[[Arrays], Arrays], point: Arrays, at: Arrays, step: float) -> Arrays:
        """How far each result moves when the point does, by `step` of itself. Steps both ways find a jump."""
        rng, moved = self.rng("response"), {name: np.zeros(value.shape) for name, value in at.items()}
        again = tolerance.attempt(function, point)
        # A layer that drifts from call to call would pass that off as conditioning.
        if any(n in again and judge(n, again[n], y, self.relative, lambda: 0)[1] is not None for n, y in at.items()):
            return moved
        names = [name for name in point if name in self.variable or name not in self.inputs]
        for _ in range(_NUDGED_PAIRS):
            along = {name: step / 1.5 * noise(point[name].shape, rng) for name in names}
            for sign in (1, -1):
                nudged = {n: as_type(np.asarray(point[n] * (1 + sign * v)), point[n].dtype) for n, v in along.items()}
                for name, value in tolerance.attempt(function, {**point, **nudged}).items():
                    if name in at and value.shape == at[name].shape:
                        moved[name] = np.maximum(moved[name], np.abs(ordinary(value) - ordinary(at[name])))
        return moved

    @cached_property
    def slack(self) -> dict[str, np.ndarray]:
        """What each output may lose to its conditioning, to cancellation, and at a jump."""
        point = {**self.inputs, **{weight_name(name): weight for name, weight in self.weights.items()}}
        exact = [y.shape for y in self.expected.values()] == [y.shape for y in self.outputs.values()]
        function = functools.partial(self.run, layer=self.wide_layer) if exact else self.run
        point, at = (widened(point), self.expected) if exact else (point, self.outputs)
        step = min(self.relative, _NUDGE * self.arithmetic.eps) / self.tolerance
        moved = self.response(function, point, at, step)
        size = min(1.0, max((scale_of(self.inputs[name]) for name in self.variable[:1]), default=0))
        rng = self.rng("typical")
        plain = {name: as_type(noise(point[name].shape, rng), point[name].dtype) for name in self.variable[:1]}
        typical = {n: size * min(1, scale_of(y)) for n, y in tolerance.attempt(function, {**point, **plain}).items()}
        # A block spreads its errors over all outputs, even those that its last ReLU happens to hold at zero.
        spread = {name: scale_of(change) / step * (self.leaves > 1) for name, change in moved.items()}
        return {
            name: self.relative
            * np.maximum(tolerance.pooled(moved[name]) / step, max(typical.get(name, 0), spread[name]))
            + self.rounding.get(name, 0)
            if is_float(y.dtype)
            else np.where(moved[name] > 0, np.inf, 0)
            for name, y in at.items()
        }

    def compare(
        self,
        subject: str,
        got: np.ndarray,
        expected: np.ndarray,
        slack: Callable[[], np.ndarray | float],
        source: str,
        headline: str = "{subject} is {pattern}",
        sides: int = 1,
    ) -> None:
        """`source` completes "got 1, … 2". With two `sides`, both values carry rounding."""
        if got.shape != expected.shape:
            raise MismatchError(f"{subject} has shape {got.shape}, but {source} shape {expected.shape}")
        bounds = sides * self.relative, lambda: sides * slack(), self.arithmetic.tiny
        comparison, wrong = judge(subject, got, expected, *bounds)
        self.comparisons.append(comparison)
        if wrong is not None and (worst := comparison.stats.worst):
            values = f"got {worst.got:.9g}, {source} {worst.expected:.9g} (allowed error {worst.allowed:.2g})"
            pattern = patterns.describe(got, expected, np.asarray(wrong))
            raise MismatchError(headline.format(subject=subject, pattern=pattern), f"at {list(worst.index)}: {values}")

    def compare_outputs(
        self, got: Arrays, expected: Arrays, source: str, headline: str = "{subject} is {pattern}", sides: int = 1
    ) -> None:
        if len(got) != len(expected):
            raise MismatchError(f"there are {len(got)} output(s), but {source} {len(expected)}")
        for name, y in expected.items():
            slack = functools.partial(lambda name: self.slack[name], name)
            self.compare(spoken(name), got[name], y, slack, source, headline, sides)

    def conclude(self, check: str, examine: Callable[["Spot"], str]) -> Result:
        """`examine` gives the message of a pass, and raises for anything else."""
        self.comparisons, self.unverified, start = [], [], time.perf_counter()
        try:
            status, lines = Status.PASSED, [examine(self)]
            if self.comparisons and all(comparison.is_blind for comparison in self.comparisons):
                raise NotApplicableError("its tolerance would accept zeros", unverified=True)
        except NotApplicableError as reason:
            status, lines = Status.SKIPPED, [str(reason)]
            self.unverified += lines * reason.unverified
        except (MismatchError, ContractError) as error:
            status, lines = Status.FAILED, list(error.args)
        except KernelError as error:
            status, lines = Status.FAILED, str(error).splitlines()
        except IncompleteError as error:
            status, lines = Status.INCOMPLETE, [str(error)]
        except (Exception, SystemExit) as error:
            status, lines = Status.CRASHED, describe_exception(error)
        worst = max(self.comparisons, key=lambda c: (not c.is_blind, c.ratio), default=None)
        return Result(
            check,
            status,
            "\n  ".join(lines),
            findings=(Finding(status, lines[0], tuple(lines[1:])),) * status.is_failure,
            comparisons=(worst,) if worst else (),
            unverified=tuple(f"{check}: {item}" for item in self.unverified),
            seconds=time.perf_counter() - start,
        )

    @cached_property
    def other(self) -> tuple[Arrays, Arrays]:
        """Inputs unlike the real ones but as valid, and what a fresh copy of the layer gives for them."""
        changed = self.variable or list(self.inputs)[:1]
        turned = {name: np.array(np.flip(self.inputs[name]), order="C") for name in changed}
        louder = {n: as_type(np.asarray(3 * x.clip(-_LOUDEST, _LOUDEST)), x.dtype) for n, x in turned.items()}
        for inputs in (louder if self.variable else turned, turned):
            with contextlib.suppress(Exception):
                return {**self.inputs, **inputs}, self.run({**self.inputs, **inputs}, self.source.with_arrays({}))
        return self.inputs, self.outputs


def widened(arrays: Arrays) -> dict[str, np.ndarray]:
    return {name: as_type(array, np.float64) for name, array in arrays.items()}


def spoken(name: str) -> str:
    return "the output" if name == "output" else name
