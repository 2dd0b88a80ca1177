"""A window sliding over padded images, in NumPy and as window.cuh takes it."""

import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from notebook_harness.errors import UsageError
from notebook_harness.layers.base import BuiltIn, require

Pair = int | Sequence[int]
IMAGE_SIZES = {"batch": [1, 2, 3, 4, 33], "h": [3, 10, 33], "w": [3, 5, 13, 31, 32, 257]}


def integers(name: str, given: Pair, least: int, lengths: tuple[int, ...] = (2,)) -> tuple[int, ...]:
    values = tuple(given) if isinstance(given, Sequence) else (given, given)
    if len(values) not in lengths or not all(isinstance(v, numbers.Integral) and v >= least for v in values):
        counts = " or ".join(map(str, lengths))
        raise UsageError(f"{name} must be an integer, or {counts} of them, each at least {least}; got {given!r}")
    return values


def check_steps(strides: Pair, dilations: Pair, padding: Pair) -> tuple[tuple[int, ...], ...]:
    """Gives them in full, with the padding as top, left, bottom, right."""
    sides = (integers("padding", padding, 0, (2, 4)) * 2)[:4]
    return integers("strides", strides, 1), integers("dilations", dilations, 1), sides


@dataclass(frozen=True)
class Window:
    image: tuple[int, ...]
    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    #: Top, left, bottom, right.
    padding: tuple[int, ...]

    @classmethod
    def over(cls, data: np.ndarray, taps: Pair, strides: Pair, dilations: Pair, padding: Pair) -> Self:
        if data.ndim != 4:
            raise UsageError(f"images must be 4-D; got shape {data.shape}")
        window = cls(data.shape[2:], integers("the window's size", taps, 1), *check_steps(strides, dilations, padding))
        if min(window.out) < 1:
            raise UsageError(
                f"a window of {window.taps}, dilated by {window.dilations}, "
                f"doesn't fit an image of {window.image} padded by {window.padding}"
            )
        return window

    @property
    def out(self) -> tuple[int, ...]:
        padded = (self.image[i] + self.padding[i] + self.padding[i + 2] for i in (0, 1))
        return tuple(
            (size - (self.taps[i] - 1) * self.dilations[i] - 1) // self.strides[i] + 1 for i, size in enumerate(padded)
        )

    @property
    def struct(self) -> np.ndarray:
        return np.array([self.image, self.out, self.taps, self.strides, self.dilations, self.padding[:2]], np.int32).T

    def _padded(self, images: np.ndarray, fill: float) -> np.ndarray:
        top, left, bottom, right = self.padding
        return np.pad(images, ((0, 0), (0, 0), (top, bottom), (left, right)), constant_values=fill)

    def _slices(self) -> Iterator[tuple[Any, ...]]:
        for tap in np.ndindex(self.taps):
            starts = [tap[i] * self.dilations[i] for i in (0, 1)]
            yield (
                ...,
                *(
                    slice(s, s + (n - 1) * step + 1, step)
                    for s, n, step in zip(starts, self.out, self.strides, strict=True)
                ),
            )

    def gather(self, images: np.ndarray, fill: float = 0) -> np.ndarray:
        """What each tap reads: [batch, channels, taps, out height, out width]."""
        padded = self._padded(images, fill)
        return np.stack([padded[index] for index in self._slices()], axis=2)

    def scatter(self, by_tap: np.ndarray) -> np.ndarray:
        """The transpose of `gather`."""
        padded = self._padded(np.zeros((*by_tap.shape[:2], *self.image), by_tap.dtype), 0)
        for tap, index in enumerate(self._slices()):
            padded[index] += by_tap[:, :, tap]
        (top, left, _, _), (height, width) = self.padding, self.image
        return padded[..., top : top + height, left : left + width]


@dataclass
class Pooling(BuiltIn):
    pool_size: Pair = (2, 2)
    strides: Pair | None = None
    padding: Pair = (0, 0)

    def __post_init__(self) -> None:
        taps = integers("pool_size", self.pool_size, 1)
        _, _, sides = check_steps(self._strides, 1, self.padding)
        require(all(np.less(sides, taps * 2)), self, f"padding smaller than the pool, {taps}; got {self.padding}")

    @property
    def _strides(self) -> Pair:
        return self.pool_size if self.strides is None else self.strides

    def window(self, data: np.ndarray) -> Window:
        return Window.over(data, self.pool_size, self._strides, 1, self.padding)
