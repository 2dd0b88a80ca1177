"""A window sliding over padded images, in NumPy and as window.cuh takes it."""

import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from notebook_harness.errors import UsageError

Pair = int | Sequence[int]


def integers(name: str, given: Pair, least: int, lengths: tuple[int, ...] = (2,)) -> tuple[int, ...]:
    values = tuple(given) if isinstance(given, Sequence) else (given, given)
    if len(values) not in lengths or not all(isinstance(v, numbers.Integral) and v >= least for v in values):
        counts = " or ".join(map(str, lengths))
        raise UsageError(f"{name} must be an integer, or {counts} of them, each at least {least}; got {given!r}")
    return values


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
        sides = (integers("padding", padding, 0, (2, 4)) * 2)[:4]
        steps = integers("strides", strides, 1), integers("dilations", dilations, 1)
        window = cls(data.shape[2:], integers("the window's size", taps, 1), *steps, sides)
        if min(window.out) < 1:
            raise UsageError(
                f"a window of {window.taps}, dilated by {window.dilations}, "
                f"doesn't fit an image of {window.image} padded by {sides}"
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
