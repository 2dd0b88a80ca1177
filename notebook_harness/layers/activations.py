"""Element-wise activations."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.layers.base import BuiltIn
from notebook_harness.layers.launching import Template


@dataclass
class GELU(BuiltIn, op="gelu"):
    """y = x · Φ(x), where Φ is the normal distribution function. Any shape."""

    def formula(self, x: np.ndarray) -> np.ndarray:
        return x * special.ndtr(x)

    def formula_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return grad * (special.ndtr(x) + x * np.exp(-x * x / 2) / np.sqrt(2 * np.pi))

    def launch(self, x: np.ndarray) -> np.ndarray:
        y = empty(x.shape, x.dtype)
        Template("activations.cu", "gelu_forward").per_element(y, x, x.size)
        return y

    def launch_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        d_x = empty(x.shape, x.dtype)
        Template("activations.cu", "gelu_backward").per_element(d_x, grad, x, x.size)
        return d_x

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        return Spec(cls(), [("batch", "n")])
