"""Layers that move values without changing them."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from notebook_harness.core.layer import Gradients
from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.layers.base import FEW, BuiltIn, axis_of, is_list, require, require_setting
from notebook_harness.layers.strided import copied, copy_into, reduced, reframed

_PLANES = {"h": [3, 7, 33], "w": [3, 13, 32, 257]}


@dataclass
class Reshape(BuiltIn, op="reshape"):
    """y holds x's values in the same order, in a new `shape`.

    A size of 0 keeps that axis's size, such as the batch. One size may be −1, for whatever is left.
    """

    shape: Sequence[int] = (0, -1)

    def __post_init__(self) -> None:
        sizes = is_list(self.shape, numbers.Integral) and min(self.shape, default=0) >= -1
        require_setting(sizes and self.shape.count(-1) < 2, self, "shape", "a list of sizes, with −1 at most once")

    def _resolved(self, x: np.ndarray) -> list[int]:
        fits = 0 not in self.shape[x.ndim :]
        moved = math.prod(size for axis, size in enumerate(x.shape) if axis >= len(self.shape) or self.shape[axis])
        known = math.prod(size for size in self.shape if size > 0)
        fits &= moved % known == 0 if -1 in self.shape else moved == known
        require(fits, self, f"an input that fills the shape {tuple(self.shape)}", x)
        return [moved // known if size < 0 else size or x.shape[axis] for axis, size in enumerate(self.shape)]

    def formula(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self._resolved(x)).copy()

    def formula_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return grad.reshape(x.shape).copy()

    def launch(self, x: np.ndarray) -> np.ndarray:
        return copied(x.reshape(self._resolved(x)))

    def launch_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return copied(grad.reshape(x.shape))

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        split = Spec(cls((0, 0, 3, -1)), [("batch", 5, 12)], dims=FEW)
        return Spec(cls(), [("batch", "h", "w")], dims=_PLANES, variants={"split": split})


@dataclass
class Transpose(BuiltIn, op="transpose"):
    """Axis i of y is axis `axes[i]` of x. By default the last two axes swap."""

    axes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        require_setting(self.axes is None or is_list(self.axes, numbers.Integral), self, "axes", "a list of axes")

    def _order(self, x: np.ndarray) -> list[int]:
        order = [axis_of(self, axis, x) for axis in ([*range(x.ndim - 2), -1, -2] if self.axes is None else self.axes)]
        require(sorted(order) == list(range(x.ndim)), self, f"axes that list each of x's once, not {self.axes}", x)
        return order

    def formula(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self._order(x)).copy()

    def formula_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return grad.transpose(np.argsort(self._order(x))).copy()

    def launch(self, x: np.ndarray) -> np.ndarray:
        return copied(x.transpose(self._order(x)))

    def launch_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return copied(grad.transpose(np.argsort(self._order(x))))

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        variants = {
            "heads": Spec(cls((0, 2, 1, 3)), [("batch", 5, 3, 6)], dims=FEW),
            "cycle": Spec(cls((3, 0, 2, 1)), [("batch", 35, 2, 33)], dims={"batch": [1, 2]}),
        }
        return Spec(cls(), [("batch", "h", "w")], dims=_PLANES, variants=variants)


@dataclass
class Concat(BuiltIn, op="concat"):
    """y is the inputs, any number of them, joined along `axis`."""

    axis: int = -1

    def named_operands(self, inputs: tuple, keywords: dict[str, Any]) -> dict[str, Any]:
        return {f"input {number}": x for number, x in enumerate((*inputs, *keywords.values()))}

    def share_out(self, returned: Any, inputs: tuple, keywords: dict[str, Any]) -> Gradients:
        return Gradients(tuple(returned))

    def check(self, *inputs: np.ndarray) -> None:
        require(inputs, self, "at least one input")
        others = {(x.ndim, *np.delete(x.shape, axis_of(self, self.axis, x))) for x in inputs}
        require(len(others) == 1, self, f"shapes that differ only along axis {self.axis}", *inputs)

    def _pieces(self, whole: np.ndarray, inputs: tuple[np.ndarray, ...]) -> list[np.ndarray]:
        return np.split(whole, np.cumsum([x.shape[self.axis] for x in inputs[:-1]], dtype=int), self.axis)

    def formula(self, *inputs: np.ndarray) -> np.ndarray:
        return np.concatenate(inputs, self.axis)

    def formula_backward(self, grad: np.ndarray, *inputs: np.ndarray) -> list[np.ndarray]:
        return [piece.copy() for piece in self._pieces(grad, inputs)]

    def launch(self, *inputs: np.ndarray) -> np.ndarray:
        shape = list(inputs[0].shape)
        shape[self.axis] = sum(x.shape[self.axis] for x in inputs)
        out = empty(shape, inputs[0].dtype)
        for piece, x in zip(self._pieces(out, inputs), inputs, strict=True):
            copy_into(piece, x)
        return out

    def launch_backward(self, grad: np.ndarray, *inputs: np.ndarray) -> list[np.ndarray]:
        return [copied(piece) for piece in self._pieces(grad, inputs)]

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        three = Spec(cls(1), [("batch", 2, 5), ("batch", 1, 5), ("batch", 3, 5)], dims=FEW)
        return Spec(cls(), [("batch", "h"), ("batch", "w")], dims=_PLANES, variants={"three": three})


@dataclass
class _Framing(BuiltIn):
    margins: Sequence[Sequence[int]] = ((1, 1),)

    def __post_init__(self) -> None:
        pairs = is_list(self.margins, Sequence) and all(
            is_list(pair, numbers.Integral) and len(pair) == 2 and min(pair) >= 0 for pair in self.margins
        )
        require_setting(pairs, self, "margins", "(before, after) pairs of integers, 0 or more, such as ((1, 2),)")

    def check(self, x: np.ndarray) -> None:
        require(x.ndim >= max(len(self.margins), 1), self, f"an axis for each of the margins {self.margins}", x)

    def padded(self, x: np.ndarray, value: float = 0) -> np.ndarray:
        return np.pad(x, [(0, 0)] * (x.ndim - len(self.margins)) + list(self.margins), constant_values=value)

    def cropped(self, x: np.ndarray) -> np.ndarray:
        return x[..., *(slice(before, -after or None) for before, after in self.margins)].copy()

    def launch_framed(self, x: np.ndarray, sign: int, value: float = 0) -> np.ndarray:
        return reframed(x, [(sign * before, sign * after) for before, after in self.margins], value)


@dataclass
class Pad(_Framing, op="pad"):
    """y is x inside a margin of `value`. `margins` holds (before, after) for each of the last axes."""

    value: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_setting(isinstance(self.value, numbers.Real), self, "value", "a number")

    def formula(self, x: np.ndarray) -> np.ndarray:
        return self.padded(x, self.value)

    def formula_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self.cropped(grad)

    def launch(self, x: np.ndarray) -> np.ndarray:
        return self.launch_framed(x, 1, self.value)

    def launch_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self.launch_framed(grad, -1)

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        filled = Spec(cls(((0, 1), (0, 0), (3, 0)), -1.5), [("batch", 2, 3, 5)], dims=FEW)
        return Spec(cls(((1, 0), (0, 2))), [("batch", "h", "w")], dims=_PLANES, variants={"filled": filled})


@dataclass
class Crop(_Framing, op="crop"):
    """y is x without a margin. `margins` holds (before, after) for each of the last axes."""

    def check(self, x: np.ndarray) -> None:
        super().check(x)
        fits = all(sum(pair) <= size for pair, size in zip(self.margins[::-1], x.shape[::-1], strict=False))
        require(fits, self, f"an input at least as large as the margins {self.margins}", x)

    def formula(self, x: np.ndarray) -> np.ndarray:
        return self.cropped(x)

    def formula_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self.padded(grad)

    def launch(self, x: np.ndarray) -> np.ndarray:
        return self.launch_framed(x, -1)

    def launch_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self.launch_framed(grad, 1)

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        volume = Spec(cls(((0, 1), (0, 0), (3, 1))), [("batch", 3, 2, 9)], dims=FEW)
        return Spec(cls(((1, 0), (0, 2))), [("batch", "h", "w")], dims=_PLANES, variants={"volume": volume})


@dataclass
class Tile(BuiltIn, op="tile"):
    """y is x repeated end to end. `reps` holds the number of copies along each of the last axes."""

    reps: Sequence[int] = (2,)

    def __post_init__(self) -> None:
        counts = is_list(self.reps, numbers.Integral) and min(self.reps, default=0) >= 1
        require_setting(counts, self, "reps", "a list of integers, each at least 1")

    def check(self, x: np.ndarray) -> None:
        require(x.ndim >= len(self.reps), self, f"an axis for each of the reps {self.reps}", x)

    def _unfolded(self, x: np.ndarray) -> np.ndarray:
        """The output's shape as a table: copies and size, for each axis."""
        return np.array([(1,) * (x.ndim - len(self.reps)) + tuple(self.reps), x.shape]).T

    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.tile(x, self.reps)

    def formula_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return grad.reshape(self._unfolded(x).ravel()).sum(tuple(range(0, 2 * x.ndim, 2)))

    def launch(self, x: np.ndarray) -> np.ndarray:
        table, spaced = self._unfolded(x), np.expand_dims(x, tuple(range(0, 2 * x.ndim, 2)))
        return copied(np.broadcast_to(spaced, table.ravel())).reshape(table.prod(1))

    def launch_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return reduced(range(0, 2 * x.ndim, 2), grad.reshape(self._unfolded(x).ravel())).reshape(x.shape)

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        planes = Spec(cls((3, 1, 4)), [("batch", 2, 3, 5)], dims=FEW)
        return Spec(cls(), [("batch", "n")], variants={"planes": planes})
