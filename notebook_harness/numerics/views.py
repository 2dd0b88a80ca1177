"""The same values, laid out in memory in the ways that slicing, transposing and broadcasting give."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from notebook_harness.numerics.floats import identical, is_float

#: Elements between the rows of a padded view. It is odd, so that rows start misaligned too.
_PADDING = 3


@dataclass(frozen=True)
class Layout:
    #: Completes "when the input is …".
    words: str
    #: Of the dense array that is viewed.
    shape: tuple[int, ...]
    select: Callable[[np.ndarray], np.ndarray]
    #: Axes that a broadcast repeats. The values must already be equal along them.
    repeated: tuple[int, ...] = ()
    permutes: bool = False

    def values_for(self, array: np.ndarray) -> np.ndarray:
        """Dense values that this layout can hold."""
        return np.array(np.broadcast_to(array[self._first(array.ndim)], array.shape), order="C")

    def _first(self, ndim: int) -> tuple[slice, ...]:
        return tuple(slice(1 if axis in self.repeated else None) for axis in range(ndim))

    def hold(self, array: np.ndarray) -> "View":
        # Code that takes the view for a dense array reads and writes this far, and must not leave the memory.
        count = math.prod(self.shape)
        filler = np.full(1, np.nan, array.dtype) if is_float(array.dtype) else np.flip(array).ravel()
        memory = np.empty(count + array.size, array.dtype)
        memory[:] = np.resize(filler, memory.size) if filler.size > 1 else filler
        view = self.select(memory[:count].reshape(self.shape))
        view[...] = array[self._first(array.ndim)]
        unused = np.ones(memory.size, bool)
        self.select(unused[:count].reshape(self.shape))[...] = False
        return View(np.broadcast_to(view, array.shape) if self.repeated else view, memory, unused, memory[unused])


@dataclass(frozen=True)
class View:
    array: np.ndarray
    memory: np.ndarray
    unused: np.ndarray
    filling: np.ndarray

    @property
    def spilled(self) -> bool:
        """Whether something wrote to the memory that lies round the view's elements."""
        return not identical(self.memory[self.unused], self.filling)


def layouts(shape: tuple[int, ...]) -> Iterator[Layout]:
    """Those that differ from the dense one for this shape."""
    size, ndim = math.prod(shape), len(shape)
    long = [axis for axis in range(ndim) if shape[axis] > 1]
    if not size:
        return
    yield Layout("a view at an offset of one element", (size + 1,), lambda flat: flat[1:].reshape(shape))
    if not long:
        return
    yield Layout("a strided view", (*shape[:-1], 2 * shape[-1]), lambda base: base[..., ::2])
    yield Layout("a reversed view", shape, lambda base: np.flip(base, long[-1]), permutes=True)
    if long[0] < ndim - 1:
        padded = (*shape[:-1], shape[-1] + _PADDING)
        yield Layout("a slice of wider rows", padded, lambda base: base[..., : shape[-1]])
    if ndim > 2:
        yield Layout("a view of every second row", (2 * shape[0], *shape[1:]), lambda base: base[::2])
    yield from _permutations(shape, long)
    for axes in dict.fromkeys([(long[0],), tuple(long)]):
        words = "a broadcast scalar" if len(axes) == len(long) else f"broadcast along axis {axes[0]}"
        yield Layout(words, tuple(1 if axis in axes else n for axis, n in enumerate(shape)), np.asarray, axes)


def _permutations(shape: tuple[int, ...], long: list[int]) -> Iterator[Layout]:
    axes = tuple(range(len(shape)))
    orders = {
        "a transposed view": axes[::-1],
        "a view with its last two axes transposed": (*axes[:-2], *axes[-2:][::-1]),
        "a view with its first two axes transposed": (*axes[:2][::-1], *axes[2:]),
        "a channels-last view": (*axes[:1], *axes[2:], *axes[1:2]),
    }
    seen = [long]
    for words, order in orders.items():
        if (effect := [axis for axis in order if axis in long]) not in seen:
            seen.append(effect)
            yield Layout(words, tuple(shape[axis] for axis in order), _transposer(order), permutes=True)


def _transposer(order: tuple[int, ...]) -> Callable[[np.ndarray], np.ndarray]:
    return lambda base: base.transpose(np.argsort(order))
