"""Where the samples lie in an array inside a model, as told by running it with one sample more."""

import math
from dataclasses import dataclass

import numpy as np

from notebook_harness.numerics.floats import finite

#: Two copies of one sample differ by rounding only. This leaves room for half precision, deep in a model.
_ALIKE = 0.05


@dataclass(frozen=True)
class BatchAxis:
    """The axis may be folded with others: it then unfolds to (outer, batch, rest)."""

    axis: int
    outer: int = 1

    def unfolded(self, array: np.ndarray, size: int) -> np.ndarray:
        rest = array.shape[self.axis] // (self.outer * size)
        return array.reshape(*array.shape[: self.axis], self.outer, size, rest, *array.shape[self.axis + 1 :])

    def take(self, array: np.ndarray, size: int, rows: np.ndarray) -> np.ndarray:
        taken = np.take(self.unfolded(array, size), rows, self.axis + 1)
        length = math.prod(taken.shape[self.axis : self.axis + 3])
        return taken.reshape(*array.shape[: self.axis], length, *array.shape[self.axis + 1 :])


#: An array's batch axes: none for one that all samples share, two for a table of pairs.
Axes = tuple[BatchAxis, ...]


def one_more(size: int) -> np.ndarray:
    """The rows of the larger batch: each sample, then the first again."""
    return np.arange(size + 1) % size


def find_axes(array: np.ndarray, larger: np.ndarray, size: int) -> Axes | None:
    """`larger` is the same array under `one_more`. None if the samples can't be told apart."""
    if array.ndim != larger.ndim:
        return None
    found = []
    for axis, (length, longer) in enumerate(zip(array.shape, larger.shape, strict=True)):
        if length == longer:
            continue
        if length * (size + 1) != longer * size:
            return None
        folds = [BatchAxis(axis, outer) for outer in range(1, length // size + 1) if length // size % outer == 0]
        if len(folds) > 1:
            folds = _likeliest_first(folds, array, larger, size)
        if not folds:
            return None
        found.append(folds[0])
    return tuple(found)


def _likeliest_first(folds: list[BatchAxis], array: np.ndarray, larger: np.ndarray, size: int) -> list[BatchAxis]:
    """Under the right fold the first and last samples are twins, and the samples are those of the smaller batch."""
    scores = {}
    for fold in folds:
        twins = _gap(*(fold.take(larger, size + 1, np.array([row])) for row in (0, size)))
        if twins <= _ALIKE:
            shared = fold.take(larger, size + 1, np.arange(size))[tuple(map(slice, array.shape))]
            scores[fold] = twins + _gap(shared, array), fold not in (folds[0], folds[-1])
    return sorted(scores, key=scores.__getitem__)


def _gap(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.abs(finite(a) - finite(b)).max(initial=0) / (np.abs(finite(a)).max(initial=0) or 1))


def take(array: np.ndarray, axes: Axes, size: int, rows: np.ndarray) -> np.ndarray:
    for axis in axes:
        array = axis.take(array, size, rows)
    return array


def blended(array: np.ndarray, others: np.ndarray, axes: Axes, size: int, kept: np.ndarray) -> np.ndarray:
    """The samples `kept` from `array`, and the rest from `others`."""
    mine = np.ones((), bool)
    for axis in axes:
        rest = array.shape[axis.axis] // (axis.outer * size)
        along = np.tile(np.repeat(np.isin(np.arange(size), kept), rest), axis.outer)
        mine = mine & along.reshape(-1, *[1] * (array.ndim - axis.axis - 1))
    return np.where(mine, array, others)


@dataclass(frozen=True)
class Batching:
    """How one call's arrays hold their samples. An output's entry is None where that isn't known."""

    size: int
    inputs: tuple[Axes, ...]
    outputs: tuple[Axes | None, ...]
    #: False if another argument, such as a size, would have to change with the batch.
    resizable: bool = True
    #: Whether an argument that can't be opened, such as a cache, may hold samples too.
    opaque: bool = False
