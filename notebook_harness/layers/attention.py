"""Rotary position embedding and causal attention."""

import functools
from dataclasses import dataclass

import numpy as np

from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.layers.base import FEW, BuiltIn, require, require_numbers, require_setting
from notebook_harness.layers.launching import WARP, Template, accumulator, blocks
from notebook_harness.layers.softmax import Softmax

#: As in attention.cu.
_WARPS, _MAX_DEPTH = 4, 128


@functools.lru_cache(maxsize=16)
def _turns(base: float, offset: int, positions: int, depth: int, dtype: np.dtype) -> np.ndarray:
    """Cosines and sines. Angles are taken in float64: in float32, position 4,000's would be off by 1e-4."""
    angles = np.outer(np.arange(offset, offset + positions), float(base) ** (-np.arange(0, depth, 2) / depth))
    return np.array([np.cos(angles), np.sin(angles)], dtype)


@dataclass
class RotaryEmbedding(BuiltIn, op="rotary_embedding"):
    """(a, b) → (a·cos θ − b·sin θ, a·sin θ + b·cos θ), with θ = (offset + position) · base^(−2i / depth) for pair i.

    x is [..., positions, depth], with an even depth. Pair i is (x[i], x[i + depth/2]) as in Llama, or with
    `interleaved` (x[2i], x[2i + 1]) as in GPT-J.
    """

    base: float = 10000.0
    interleaved: bool = False
    offset: int = 0

    def __post_init__(self) -> None:
        require_numbers(self, "base", low=1)
        require_numbers(self, "offset", low=0, whole=True)

    def check(self, x: np.ndarray) -> None:
        require(x.ndim >= 2 and x.shape[-1] % 2 == 0, self, "x [..., positions, depth] with an even depth", x)

    def _table(self, x: np.ndarray) -> np.ndarray:
        return _turns(self.base, self.offset, *x.shape[-2:], accumulator(x.dtype))

    def _turned(self, x: np.ndarray, direction: int) -> np.ndarray:
        (cosine, sine), half, y = self._table(x), x.shape[-1] // 2, np.empty_like(x)
        a, b = (np.s_[..., ::2], np.s_[..., 1::2]) if self.interleaved else (np.s_[..., :half], np.s_[..., half:])
        y[a], y[b] = x[a] * cosine - direction * x[b] * sine, direction * x[a] * sine + x[b] * cosine
        return y

    def _launch_turned(self, x: np.ndarray, direction: int) -> np.ndarray:
        y, pairs = empty(x.shape, x.dtype), x.size // 2
        Template("attention.cu", "rotate").per_thread(
            pairs, y, x, self._table(x), x.shape[-2], x.shape[-1] // 2, self.interleaved, direction, pairs
        )
        return y

    def formula(self, x: np.ndarray) -> np.ndarray:
        return self._turned(x, 1)

    def formula_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self._turned(grad, -1)

    def launch(self, x: np.ndarray) -> np.ndarray:
        return self._launch_turned(x, 1)

    def launch_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self._launch_turned(grad, -1)

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        variants = {"interleaved": Spec(cls(500.0, True, 30_000), [("batch", 3, 5, 8)], dims=FEW)}
        sizes = {"positions": [1, 3, 19, 33, 1025], "depth": [2, 6, 12, 66, 128]}
        return Spec(cls(), [("batch", "positions", "depth")], dims=sizes, variants=variants)


@dataclass
class CausalAttention(BuiltIn, op="causal_attention"):
    """out[i] = Σ over j ≤ i of softmax_j(scale · query[i]·key[j]) · value[j]

    All are [..., positions, depth], such as [batch, heads, positions, depth]. `scale` defaults to 1/√depth.
    The kernels use an online softmax, so their memory is linear in the positions. They take depths up to 128.
    """

    scale: float | None = None

    def __post_init__(self) -> None:
        if self.scale is not None:
            require_numbers(self, "scale")
            require_setting(self.scale > 0, self, "scale", "positive")

    def check(self, query: np.ndarray, key: np.ndarray, value: np.ndarray) -> None:
        fits = query.ndim >= 2 and all(query.shape[-2:]) and query.shape == key.shape == value.shape
        require(fits, self, "query, key and value of one shape, [..., positions, depth]", query, key, value)

    def _scale(self, query: np.ndarray) -> float:
        return self.scale or query.shape[-1] ** -0.5

    def _probabilities(self, query: np.ndarray, key: np.ndarray) -> np.ndarray:
        seen = np.tri(query.shape[-2], dtype=bool)
        return Softmax().formula(np.where(seen, self._scale(query) * (query @ key.mT), -np.inf))

    def formula(self, query: np.ndarray, key: np.ndarray, value: np.ndarray) -> np.ndarray:
        return self._probabilities(query, key) @ value

    def formula_backward(self, grad: np.ndarray, query: np.ndarray, key: np.ndarray, value: np.ndarray) -> tuple:
        p, d_p = self._probabilities(query, key), grad @ value.mT
        d_scores = self._scale(query) * p * (d_p - (p * d_p).sum(-1, keepdims=True))
        return d_scores @ key, d_scores.mT @ query, p.mT @ grad

    def _per_position(self, kernel: str, out: np.ndarray, *arrays: np.ndarray) -> None:
        positions, depth = out.shape[-2:]
        require(depth <= _MAX_DEPTH, self, f"a depth of at most {_MAX_DEPTH} for its kernels", out)
        shared = (WARP * (depth | 1) + _WARPS * (WARP + 2 * depth)) * accumulator(out.dtype).itemsize
        grid = out.size // (positions * depth) * blocks(positions, _WARPS)
        Template("attention.cu", kernel).launch(
            out, *arrays, positions, depth, self._scale(out), grid=grid, block=_WARPS * WARP, shared=shared
        )

    def launch(self, query: np.ndarray, key: np.ndarray, value: np.ndarray) -> np.ndarray:
        self._per_position("attention_forward", out := empty(query.shape, query.dtype), query, key, value)
        return out

    def launch_backward(self, grad: np.ndarray, query: np.ndarray, key: np.ndarray, value: np.ndarray) -> tuple:
        d_query, d_key, d_value = (empty(query.shape, query.dtype) for _ in range(3))
        summaries = empty((*query.shape[:-1], 3), accumulator(query.dtype))
        self._per_position("attention_backward_query", d_query, summaries, grad, query, key, value)
        self._per_position("attention_backward_key", d_key, d_value, summaries, grad, query, key, value)
        return d_query, d_key, d_value

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        variants = {"heads": Spec(cls(0.7), [("batch", 2, 5, 3)] * 3, dims={"batch": [2]})}
        sizes = {"batch": [1, 2, 3], "positions": [1, 3, 7, 32, 33, 70], "depth": [1, 4, 6, 33, 128]}
        return Spec(cls(), [("batch", "positions", "depth")] * 3, dims=sizes, variants=variants)
