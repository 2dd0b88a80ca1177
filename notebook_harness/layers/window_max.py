"""Maxima over a sliding window: pooling, and grey-scale dilation."""

import math
from dataclasses import dataclass

import numpy as np

from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.layers.base import FEW, BuiltIn, random_weight, require
from notebook_harness.layers.launching import Template
from notebook_harness.layers.strided import contiguous
from notebook_harness.layers.window import IMAGE_SIZES, Pair, Pooling, Window, check_steps

#: For each data layout: its kernel layout, and the axes that bring data and weight to NCHW and IHW.
_LAYOUTS = {"NCHW": ("IHW", (0, 1, 2, 3), (0, 1, 2)), "NHWC": ("HWI", (0, 3, 1, 2), (2, 0, 1))}


def _to_winners(grad: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Gives each upstream element to its window's first largest tap."""
    taps = np.arange(candidates.shape[2])[:, None, None]
    return (taps == candidates.argmax(2, keepdims=True)) * grad[:, :, None]


def _maxima(window: Window, data: np.ndarray, weight: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    out, winners = (empty((*data.shape[:2], *window.out), dtype) for dtype in (data.dtype, np.int32))
    Template("window_max.cu", "window_max_forward", "false" if weight is None else "true").per_element(
        out, winners, data, weight, window.struct, data.shape[1], out.size
    )
    return out, winners


def _data_gradient(window: Window, grad: np.ndarray, winners: np.ndarray) -> np.ndarray:
    d_data = empty((*grad.shape[:2], *window.image), grad.dtype)
    Template("window_max.cu", "window_max_backward_data").per_element(d_data, grad, winners, window.struct, d_data.size)
    return d_data


@dataclass
class MaxPool2d(Pooling, op="max_pool2d"):
    """out[b, c, y, x] = max over i, j of data[b, c, y·sh + i − top, x·sw + j − left]

    data is [batch, channels, H, W]. Padding never wins. Strides default to the pool's size.
    On a tie, the first cell in row-major order gets the gradient.
    """

    def formula(self, data: np.ndarray) -> np.ndarray:
        return self.window(data).gather(data, -np.inf).max(2)

    def formula_backward(self, grad: np.ndarray, data: np.ndarray) -> np.ndarray:
        window = self.window(data)
        return window.scatter(_to_winners(grad, window.gather(data, -np.inf)))

    def launch(self, data: np.ndarray) -> np.ndarray:
        return _maxima(self.window(data), data, None)[0]

    def launch_backward(self, grad: np.ndarray, data: np.ndarray) -> np.ndarray:
        window = self.window(data)
        return _data_gradient(window, grad, _maxima(window, data, None)[1])

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        variants = {
            "disjoint": Spec(cls(), [("batch", 3, 7, 8)], dims=FEW),
            "uneven": Spec(cls((2, 3), (3, 1), (1, 0, 0, 2)), [("batch", 2, 8, 7)], dims=FEW),
        }
        return Spec(cls(3, 2, 1), [("batch", 2, "h", "w")], dims=IMAGE_SIZES, variants=variants)


@dataclass(eq=False)
class Dilation2d(BuiltIn, op="dilation2d"):
    """out[b, c, y, x] = max over i, j of P[b, c, y·sh + i·dh, x·sw + j·dw] + weight[c, i, j]

    P is the data padded with zeros, as in TVM; TensorFlow pads with −∞. The filter is not flipped.
    NCHW data goes with an IHW weight, and NHWC with HWI. On a tie, the first tap gets the gradient.
    """

    weight: np.ndarray | None = None
    strides: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilations: Pair = (1, 1)
    data_layout: str = "NCHW"
    kernel_layout: str = "IHW"
    out_dtype: str = ""

    def __post_init__(self) -> None:
        paired = any(
            (self.data_layout, self.kernel_layout) == (data, kernel) for data, (kernel, _, _) in _LAYOUTS.items()
        )
        require(
            paired, self, f"layouts NCHW with IHW, or NHWC with HWI, not {self.data_layout} with {self.kernel_layout}"
        )
        check_steps(self.strides, self.dilations, self.padding)

    def check(self, data: np.ndarray, weight: np.ndarray) -> None:
        rule = f"{self.data_layout} data and an {self.kernel_layout} weight with as many channels"
        ranks = (data.ndim, weight.ndim) == (4, 3)
        require(
            ranks and data.shape[self.data_layout.index("C")] == weight.shape[self.kernel_layout.index("I")],
            self,
            rule,
            data,
            weight,
        )

    def _planar(self, array: np.ndarray, undo: bool = False) -> np.ndarray:
        _, data_axes, weight_axes = _LAYOUTS[self.data_layout]
        axes = data_axes if array.ndim == 4 else weight_axes
        return array.transpose(np.argsort(axes) if undo else axes)

    def _problem(self, data: np.ndarray, weight: np.ndarray) -> tuple[Window, np.ndarray, np.ndarray]:
        data, weight = self._planar(data), self._planar(weight)
        return Window.over(data, weight.shape[1:], self.strides, self.dilations, self.padding), data, weight

    def formula(self, data: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return self._planar(_candidates(*self._problem(data, weight)).max(2), undo=True)

    def formula_backward(self, grad: np.ndarray, data: np.ndarray, weight: np.ndarray) -> tuple:
        window, data, weight = self._problem(data, weight)
        by_tap = _to_winners(self._planar(grad), _candidates(window, data, weight))
        d_weight = by_tap.sum((0, 3, 4)).reshape(weight.shape)
        return self._planar(window.scatter(by_tap), undo=True), self._planar(d_weight, undo=True)

    def launch(self, data: np.ndarray, weight: np.ndarray) -> np.ndarray:
        window, *operands = self._problem(data, weight)
        return contiguous(self._planar(_maxima(window, *map(contiguous, operands))[0], undo=True))

    def launch_backward(self, grad: np.ndarray, data: np.ndarray, weight: np.ndarray) -> tuple:
        window, data, weight = self._problem(data, weight)
        grad, data, weight = map(contiguous, (self._planar(grad), data, weight))
        winners, d_weight = _maxima(window, data, weight)[1], empty(weight.shape, weight.dtype)
        arguments = (d_weight, grad, winners, window.struct, len(weight), len(data))
        Template("window_max.cu", "dilation2d_backward_weight").per_reduction(
            weight.size, len(data) * math.prod(window.out), *arguments
        )
        return tuple(contiguous(self._planar(d, undo=True)) for d in (_data_gradient(window, grad, winners), d_weight))

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        channels_last = cls(None, (2, 1), (1, 0, 2, 1), (1, 2), "NHWC", "HWI")
        variants = {"NHWC": Spec(channels_last, [("batch", 7, 8, 3), (3, 2, 3)], dims=FEW)}
        return Spec(
            cls(random_weight(rng, 2, 3, 3), padding=1), [("batch", 2, "h", "w")], dims=IMAGE_SIZES, variants=variants
        )


def _candidates(window: Window, data: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return window.gather(data) + weight.reshape(len(weight), -1, 1, 1)
