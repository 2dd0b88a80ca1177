"""Dropout and noise."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.layers.base import FEW, BuiltIn, require_numbers
from notebook_harness.layers.launching import Template
from notebook_harness.layers.strided import copied


def _uniform(bits: np.ndarray) -> np.ndarray:
    return (bits & np.uint64(0xFFFFFF)) * 2.0**-24


class _Seeded(BuiltIn):
    """Draws are a function of the seed and the position alone, so backward always sees what forward drew."""

    seed: int
    _harness_seed = 0

    def reset(self, state: Mapping[str, np.ndarray], seed: int) -> None:
        self._harness_seed = seed

    def key(self) -> np.uint64:
        return np.random.SeedSequence([self.seed, self._harness_seed]).generate_state(1, np.uint64)[0]

    def bits(self, x: np.ndarray) -> np.ndarray:
        """`random_bits` in random.cu."""
        z = self.key() + np.arange(1, x.size + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return (z ^ (z >> np.uint64(31))).reshape(x.shape)


@dataclass
class Dropout(_Seeded, op="dropout"):
    """y = 0 with probability `rate`, else x / (1 − rate). Any shape.

    The mask follows from `seed`: for a new one, give a new seed.
    """

    rate: float = 0.5
    seed: int = 0

    def __post_init__(self) -> None:
        require_numbers(self, "rate", low=0, high=1)
        require_numbers(self, "seed", low=0, whole=True)

    @property
    def _gain(self) -> float:
        return 1 / (1 - self.rate) if self.rate < 1 else 0.0

    def formula(self, x: np.ndarray) -> np.ndarray:
        return (x * np.where(_uniform(self.bits(x)) < np.float32(self.rate), 0, self._gain)).astype(x.dtype)

    def formula_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self.formula(grad)

    def launch(self, x: np.ndarray) -> np.ndarray:
        Template("random.cu", "dropout").mapped(y := empty(x.shape, x.dtype), x, self.key(), self.rate, self._gain)
        return y

    def launch_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self.launch(grad)

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        light = Spec(cls(0.1, seed=7), [("batch", 5, 9)], dims=FEW)
        return Spec(cls(0.3), [("batch", "n")], variants={"light": light})


@dataclass
class GaussianNoise(_Seeded, op="gaussian_noise"):
    """y = x + std · z, where z is standard normal. Any shape.

    z follows from `seed`: for new noise, give a new seed.
    """

    std: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        require_numbers(self, "std", low=0)
        require_numbers(self, "seed", low=0, whole=True)

    def formula(self, x: np.ndarray) -> np.ndarray:
        bits = self.bits(x)
        z = np.sqrt(-2 * np.log1p(-_uniform(bits))) * np.cos(2 * np.pi * _uniform(bits >> np.uint64(32)))
        return (x + self.std * z).astype(x.dtype)

    def formula_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return grad.copy()

    def launch(self, x: np.ndarray) -> np.ndarray:
        Template("random.cu", "gaussian_noise").mapped(y := empty(x.shape, x.dtype), x, self.key(), self.std)
        return y

    def launch_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return copied(grad)

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        faint = Spec(cls(0.1, seed=7), [("batch", 5, 9)], dims=FEW)
        return Spec(cls(), [("batch", "n")], variants={"faint": faint})
