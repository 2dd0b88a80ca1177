"""Element-wise activations."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy import special

from notebook_harness.core.inputs import Input
from notebook_harness.core.result import Exhibits, Plot, Series
from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.layers.base import FEW, BuiltIn, require_numbers, require_setting
from notebook_harness.layers.launching import Template

_PLOTTED = np.linspace(-4, 4, 161)


class Activation(BuiltIn):
    """A subclass gives `formula` and `slope`. activations.cu has a functor of the same name."""

    slope: Callable[[np.ndarray], np.ndarray]
    functor: ClassVar[str]
    #: Where the domain starts.
    low: ClassVar[float | None] = None
    #: The settings of a second configuration to sweep.
    also_swept: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, op: str = "") -> None:
        super().__init_subclass__(op)
        if op:
            cls.functor = cls.__name__

    def parameter(self) -> float:
        return 0.0

    def formula_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return grad * self.slope(x)

    def _mapped(self, kernel: str, *arrays: np.ndarray) -> np.ndarray:
        out = empty(arrays[-1].shape, arrays[-1].dtype)
        Template("activations.cu", kernel, self.functor).mapped(out, *arrays, self.parameter())
        return out

    def launch(self, x: np.ndarray) -> np.ndarray:
        return self._mapped("activation_forward", x)

    def launch_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self._mapped("activation_backward", grad, x)

    def exhibits(self, spec: Spec) -> Exhibits:
        x = _PLOTTED if self.low is None else _PLOTTED[self.low + 0.1 < _PLOTTED]
        curves = {"value": self.formula(x), "derivative": self.slope(x)}
        series = tuple(Series(label, tuple(x.tolist()), tuple(y.tolist())) for label, y in curves.items())
        return Exhibits(plots=(Plot(f"{self.title()} and its derivative", "x", "y", series),))

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        variants = {name: Spec(cls(**{name: v}), [("batch", 3, 5)], dims=FEW) for name, v in cls.also_swept.items()}
        return Spec(cls(), [Input(("batch", "n"), low=cls.low)], variants=variants)


def _sigmoid_slope(x: np.ndarray) -> np.ndarray:
    return special.expit(x) * special.expit(-x)


@dataclass
class ReLU(Activation, op="relu"):
    """y = max(x, 0). Any shape. The slope at 0 is 0."""

    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x, 0)

    def slope(self, x: np.ndarray) -> np.ndarray:
        return (x > 0).astype(x.dtype)


@dataclass
class LeakyReLU(Activation, op="leaky_relu"):
    """y = x where x > 0, else alpha · x. Any shape. The slope at 0 is alpha."""

    alpha: float = 0.01
    also_swept: ClassVar = {"alpha": 1.5}

    def __post_init__(self) -> None:
        require_numbers(self, "alpha")

    def parameter(self) -> float:
        return self.alpha

    def formula(self, x: np.ndarray) -> np.ndarray:
        return x * self.slope(x)

    def slope(self, x: np.ndarray) -> np.ndarray:
        return np.where(x > 0, 1, self.alpha).astype(x.dtype)


@dataclass
class Sigmoid(Activation, op="sigmoid"):
    """y = 1 / (1 + exp(−x)). Any shape."""

    def formula(self, x: np.ndarray) -> np.ndarray:
        return special.expit(x)

    def slope(self, x: np.ndarray) -> np.ndarray:
        return _sigmoid_slope(x)


@dataclass
class Tanh(Activation, op="tanh"):
    """y = tanh(x). Any shape."""

    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.tanh(x)

    def slope(self, x: np.ndarray) -> np.ndarray:
        return 4 * _sigmoid_slope(2 * x)


@dataclass
class Softplus(Activation, op="softplus"):
    """y = log(1 + exp(beta · x)) / beta. Any shape."""

    beta: float = 1.0
    also_swept: ClassVar = {"beta": 2.5}

    def __post_init__(self) -> None:
        require_numbers(self, "beta")
        require_setting(self.beta > 0, self, "beta", "positive")

    def parameter(self) -> float:
        return self.beta

    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.logaddexp(0, self.beta * x) / self.beta

    def slope(self, x: np.ndarray) -> np.ndarray:
        return special.expit(self.beta * x)


@dataclass
class SiLU(Activation, op="silu"):
    """y = x / (1 + exp(−x)). Any shape."""

    def formula(self, x: np.ndarray) -> np.ndarray:
        return x * special.expit(x)

    def slope(self, x: np.ndarray) -> np.ndarray:
        return special.expit(x) + x * _sigmoid_slope(x)


@dataclass
class GELU(Activation, op="gelu"):
    """y = x · Φ(x), where Φ is the normal distribution function. Any shape."""

    def formula(self, x: np.ndarray) -> np.ndarray:
        return x * special.ndtr(x)

    def slope(self, x: np.ndarray) -> np.ndarray:
        return special.ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


@dataclass
class Abs(Activation, op="abs"):
    """y = |x|. Any shape. The slope at 0 is 0."""

    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.abs(x)

    def slope(self, x: np.ndarray) -> np.ndarray:
        return np.sign(x)


@dataclass
class Square(Activation, op="square"):
    """y = x². Any shape."""

    def formula(self, x: np.ndarray) -> np.ndarray:
        return x * x

    def slope(self, x: np.ndarray) -> np.ndarray:
        return 2 * x


@dataclass
class Sqrt(Activation, op="sqrt"):
    """y = √x, for x ≥ 0. Any shape."""

    low = 0

    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.sqrt(x)

    def slope(self, x: np.ndarray) -> np.ndarray:
        return 0.5 / np.sqrt(x)


@dataclass
class Log(Activation, op="log"):
    """y = ln x, for x > 0. Any shape."""

    low = 0

    def formula(self, x: np.ndarray) -> np.ndarray:
        return np.log(x)

    def slope(self, x: np.ndarray) -> np.ndarray:
        return 1 / x
