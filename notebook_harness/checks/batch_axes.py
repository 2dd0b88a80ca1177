"""Where the samples of a batch lie, in each input and output."""

from dataclasses import dataclass

import numpy as np

from notebook_harness.checks.evidence import spoken
from notebook_harness.checks.sample import Sample
from notebook_harness.core.inputs import BATCH
from notebook_harness.core.runner import ContractError
from notebook_harness.errors import IncompleteError
from notebook_harness.numerics.floats import finite, norm


@dataclass(frozen=True)
class Axis:
    """An axis of length outer × batch × inner, as flattening gives."""

    index: int
    outer: int = 1
    inner: int = 1

    def take(self, array: np.ndarray, rows: np.ndarray) -> np.ndarray:
        places = np.arange(array.shape[self.index]).reshape(self.outer, -1, self.inner)
        return np.take(array, places[:, rows].ravel(), self.index)


class BatchAxes:
    """An output's batch axes are those that follow the batch size. A gradient has its target's."""

    def __init__(self, sample: Sample) -> None:
        self.sample, self.size = sample, sample.batch_size or 0
        self._axes = {name: tuple(map(Axis, axes)) for name, axes in sample.batch_axes.items()}
        #: Another batch size that the spec allows.
        self.other_size = self._other_size()
        if self.other_size is None:
            for name, y in sample.outputs.items():
                self._axes[name] = (Axis(y.shape.index(self.size)),) if self.size in y.shape else ()
            return
        rows = np.arange(self.other_size) % self.size
        resized = sample.subject.forward(self.point(rows))
        self._axes |= {name: self._find(name, resized[name], rows) for name in sample.outputs}

    def __getitem__(self, name: str) -> tuple[Axis, ...]:
        return self._axes.get(name, ())

    def allows(self, size: int) -> bool:
        name, axes = next(iter(self.sample.batch_axes.items()))
        item = self.sample.spec.arguments[name].shape[axes[0]]
        return self.sample.spec.allows({**self.sample.case.sizes, **({item: size} if isinstance(item, str) else {})})

    def take(self, name: str, array: np.ndarray, rows: np.ndarray) -> np.ndarray:
        for axis in self[name]:
            array = axis.take(array, rows)
        return array

    def point(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: self.take(name, array, rows) for name, array in self.sample.point.items()}

    def _other_size(self) -> int | None:
        listed = self.sample.spec.allowed_sizes.get(BATCH, [])
        candidates = (*range(2, 10), *listed, 2 * self.size, 1)
        return next((size for size in candidates if size and size != self.size and self.allows(size)), None)

    def _find(self, name: str, resized: np.ndarray, rows: np.ndarray) -> tuple[Axis, ...]:
        output = self.sample.outputs[name]
        seen = f"has shape {output.shape} for {self.size} sample(s) and {resized.shape} for {len(rows)}"
        if output.ndim != resized.ndim:
            raise ContractError(f"{spoken(self.sample, name)} {seen}")
        changed = [axis for axis in range(output.ndim) if output.shape[axis] != resized.shape[axis]]
        multiples = [output.shape[axis] // self.size for axis in changed]
        for axis, multiple in zip(changed, multiples, strict=True):
            proportional = (output.shape[axis], resized.shape[axis]) == (multiple * self.size, multiple * len(rows))
            if not proportional or (multiple > 1 and len(changed) > 1):
                raise IncompleteError(f"{spoken(self.sample, name)} {seen}, so its samples can't be told apart")
        if max(multiples, default=1) == 1:
            return tuple(map(Axis, changed))
        ways = [Axis(changed[0], n, multiples[0] // n) for n in range(1, multiples[0] + 1) if multiples[0] % n == 0]
        return (min(ways, key=lambda axis: norm(finite(axis.take(output, rows)) - finite(resized))),)
