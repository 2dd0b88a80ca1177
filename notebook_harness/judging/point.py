"""A layer on concrete arrays, with its float64 reference: drawn from a case, or recorded in a model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from notebook_harness.core import values
from notebook_harness.core.case import Case
from notebook_harness.core.runner import Runner, attempt, raised_by_layer
from notebook_harness.judging import copies as copying
from notebook_harness.judging.batch_axes import Batching, batching_of, sample_size
from notebook_harness.judging.copies import Copies
from notebook_harness.judging.effort import FULL, Effort
from notebook_harness.judging.memo import Memo
from notebook_harness.judging.reference import Reference
from notebook_harness.numerics import floats
from notebook_harness.numerics.floats import is_float, scale_of
from notebook_harness.numerics.tolerance import Arithmetic, Arrays


@dataclass(frozen=True)
class Evaluation:
    """One form of the layer, run at a point."""

    runner: Runner
    #: Its inputs and weights.
    arrays: Arrays
    outputs: Arrays
    #: Of the arithmetic that it uses.
    eps: float

    def at(self, arrays: Arrays) -> Arrays:
        """Its outputs elsewhere; none if it raises there."""
        return attempt(self.runner.forward, arrays)


@dataclass(eq=False)
class Point(Memo):
    """What it computes is kept, and shared by the checks. Don't write to its arrays."""

    copies: Copies
    case: Case
    #: In place of those that the case draws.
    given: Arrays | None = None
    effort: Effort = FULL
    #: In place of the batch axes that the spec names, or that are guessed.
    recorded_batching: Batching | None = None
    #: In place of the spec's.
    precision: str | None = None
    #: Errors on equal values are alike, and so don't cancel.
    tied: bool = False

    def __post_init__(self) -> None:
        self.spec = self.copies.spec
        self.tied = self.tied or self.case.values == "ties"
        #: Outputs that are known to be right.
        self.stored: Arrays | None = None

    def with_inputs(self, inputs: Arrays, tied: bool = False) -> "Point":
        """This case and this copy of the layer, with some inputs replaced."""
        options = self.effort, self.recorded_batching, self.precision, self.tied or tied
        other = Point(self.copies, self.case, {**self.inputs, **inputs}, *options)
        other.runner = self.runner
        return other

    def has_given(self, outputs: dict[str, np.ndarray], expected: Arrays) -> None:
        """Takes outputs that were computed elsewhere, and what they should be, so that neither is computed again.

        If there is no reference to run, the bound is derived from `expected`, and only nudges go to the layer.
        """
        self.outputs, self.stored = outputs, expected
        if reference := self.copies.reference:
            runner = self.copies.runner_of(reference, self.case)
            self._reference = Evaluation(runner, self.inputs, expected, reference.eps)

    @cached_property
    def runner(self) -> Runner:
        return self.copies.runner(self.case)

    @cached_property
    def inputs(self) -> dict[str, np.ndarray]:
        return dict(values.draw_inputs(self.spec, self.case) if self.given is None else self.given)

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """The inputs and the weights."""
        return {**self.inputs, **self.runner.weights}

    @property
    def size(self) -> int:
        return sum(array.size for array in self.inputs.values())

    @property
    def has_ordinary_values(self) -> bool:
        return self.case.values in ("normal", "example")

    @cached_property
    def input_scale(self) -> float:
        return max((scale_of(array) for array in self.inputs.values() if is_float(array.dtype)), default=1.0)

    @cached_property
    def outputs(self) -> dict[str, np.ndarray]:
        return self.runner.forward(self.arrays)

    @cached_property
    def is_random(self) -> bool:
        small = self.effort.thorough and self.copies.is_random
        return small or copying.is_random(self.runner, self.arrays, self.outputs, seeds=1)

    @cached_property
    def _reference(self) -> Evaluation | BaseException | None:
        return self._evaluate(self.copies.reference)

    def _evaluate(self, reference: Reference | None) -> Evaluation | BaseException | None:
        if reference is None:
            return None
        runner = self.copies.runner_of(reference, self.case)
        arrays = {**reference.widened(self.inputs), **runner.weights}
        try:
            return Evaluation(runner, arrays, runner.forward(arrays), reference.eps)
        except (Exception, SystemExit) as error:
            if raised_by_layer(error):
                return error
            raise

    @property
    def reference(self) -> Evaluation | None:
        """If there is one, and it ran."""
        return self._reference if isinstance(self._reference, Evaluation) else None

    @property
    def reference_error(self) -> BaseException | None:
        return self._reference if isinstance(self._reference, BaseException) else None

    @property
    def has_independent_reference(self) -> bool:
        return self.copies.reference is not None and self.copies.reference.independent

    @cached_property
    def float64_copy(self) -> Evaluation | None:
        """The layer's own, which may be the reference too."""
        own = self.copies.float64_copy
        found = self._reference if own is self.copies.reference else self._evaluate(own)
        return found if isinstance(found, Evaluation) and same_shapes(found.outputs, self.outputs) else None

    @cached_property
    def finest(self) -> Evaluation:
        """What bounds and finite differences are measured on: the reference, or failing that the layer itself."""
        if self.reference and same_shapes(self.reference.outputs, self.outputs):
            return self.reference
        return Evaluation(self.runner, self.arrays, self.outputs, self.arithmetic.eps)

    @cached_property
    def arithmetic(self) -> Arithmetic:
        declared, reference = self.precision or self.spec.precision or self.case.dtype, self.copies.reference
        eps = max(floats.epsilon(self.case.dtype), floats.PRECISIONS[declared], reference.eps if reference else 0)
        tiny = max(floats.smallest_normal(name) for name in (self.case.dtype, declared) if name in floats.FLOAT_TYPES)
        return Arithmetic(eps, tiny, self.spec.tolerance)

    @cached_property
    def batching(self) -> Batching | None:
        return self.recorded_batching or batching_of(self.spec, self.inputs)

    def most_terms(self, result: np.ndarray, sources: Arrays) -> int:
        """A bound on the length of the longest sum that makes `result` out of `sources`, from their shapes."""
        batching, counts = self.batching, [1]
        per_sample = batching is not None and batching.size in result.shape
        for name, array in sources.items():
            counts += array.shape
            if batching and per_sample and name in batching.inputs:
                counts.append(sample_size(array, batching.inputs[name], batching.size or 1))
            elif per_sample and array.ndim > (name in self.inputs):
                counts.append(array.size // (array.shape[0] or 1))
            else:
                counts.append(array.size)
        return max(counts)


def same_shapes(a: Arrays, b: Arrays) -> bool:
    return [array.shape for array in a.values()] == [array.shape for array in b.values()]
