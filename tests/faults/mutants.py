"""Faults drawn at random: a region of a right layer's output or gradient is scaled, zeroed or scrambled."""

import functools
import re
from dataclasses import dataclass, field

import numpy as np
from scipy import special

import notebook_harness as nh
from notebook_harness.judging.validation import Validation
from notebook_harness.numerics.floats import wide
from notebook_harness.validation.running import isolated, run_check

ROWS = [("batch", "n")]
MATRIX = np.random.default_rng(0).standard_normal((24, 24)) / 5


def normalised(x):
    centred = x - x.mean(-1, keepdims=True)
    scale = np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
    return centred / scale, scale


def layer_norm_backward(grad, x):
    y, scale = normalised(x)
    return (grad - grad.mean(-1, keepdims=True) - y * (grad * y).mean(-1, keepdims=True)) / scale


def softmax_backward(grad, x):
    y = special.softmax(x, -1)
    return y * (grad - (grad * y).sum(-1, keepdims=True))


def matrix(x):
    return MATRIX.astype(np.float32).astype(x.dtype)


#: By name: forward, backward and inputs. Each output has its input's shape.
LAYERS = {
    "tanh": (np.tanh, lambda g, x: g * (1 - np.tanh(x) ** 2), ROWS),
    "softplus": (lambda x: np.logaddexp(0, x), lambda g, x: g * special.expit(x), ROWS),
    "gelu": (
        lambda x: x * special.ndtr(x),
        lambda g, x: g * (special.ndtr(x) + x * np.exp(-x * x / 2) * 0.3989422804),
        ROWS,
    ),
    "relu": (lambda x: np.maximum(x, 0), lambda g, x: g * (x > 0), ROWS),
    "cube": (lambda x: x * x * x, lambda g, x: 3 * g * x * x, ROWS),
    "softmax": (lambda x: special.softmax(x, -1), softmax_backward, ROWS),
    "layer norm": (lambda x: normalised(x)[0], layer_norm_backward, ROWS),
    "dense": (lambda x: x @ matrix(x), lambda g, x: g @ matrix(x).T, [("batch", 24)]),
    "dense, then relu": (
        lambda x: np.maximum(x @ matrix(x), 0),
        lambda g, x: g * (x @ matrix(x) > 0) @ matrix(x).T,
        [("batch", 24)],
    ),
}
#: The tested dtype, and whether the layer runs in float64 too, so that its own backward can be verified there.
FORMS = (("float32", True), ("float32", False), ("float16", True), ("bfloat16", True))
CHECKS = {"output": "reference", "gradient": "differential"}


@dataclass
class Mutant:
    layer: str
    dtype: str
    takes_float64: bool
    side: str
    change: str = ""
    region: str = ""
    #: Whether the fault is in the tested dtype's code alone.
    one_dtype: bool = False
    seed: int = 0
    size: float = 0.0
    #: The largest change to an element, as a share of its size or its array's rms.
    largest: float = field(default=0.0, repr=False)

    def where(self, x):
        rng, (rows, columns) = np.random.default_rng(self.seed), x.shape
        low, high = np.sort(rng.random(2))
        row, column = np.arange(rows)[:, None], np.arange(columns)
        if self.region == "value":
            start = rng.uniform(-3, 3)
            return (x > start) & (x < start + rng.choice([0.2, 1, np.inf]))
        if self.region == "size":
            axis = rng.integers(2)
            return np.full(x.shape, x.shape[axis] > rng.choice([4, 20, 32, 256, 1024]))
        masks = (
            row == int(low * rows),
            column == int(high * columns),
            (column >= low * columns) & (column < high * columns),
        )
        return np.broadcast_to((*masks, masks[0] & masks[1])[rng.integers(4)], x.shape)

    def spoil(self, y, x):
        if not (self.change and y.size) or (self.one_dtype and x.dtype.name != self.dtype):
            return y
        exact = wide(y)
        size = np.maximum(np.abs(exact), np.sqrt(np.mean(exact**2)))
        noise = np.random.default_rng(self.seed).choice([-1, 1], y.shape) * np.sign(np.sin(1e4 * wide(x)))
        changes = {"scaled": exact * self.size, "zeroed": -exact, "scrambled": noise * size * self.size}
        spoilt = np.where(self.where(wide(x)), exact + changes[self.change], exact).astype(y.dtype)
        if x.dtype.name == self.dtype:
            self.largest = max(self.largest, np.nan_to_num(np.abs(wide(spoilt) - exact) / size, posinf=0).max())
        return spoilt

    def spec(self):
        forward, backward, inputs = LAYERS[self.layer]

        def stored(function, *arrays):
            """Half precision is storage only."""
            x = arrays[-1]
            if x.dtype == np.float64 and not self.takes_float64:
                raise TypeError("float32 only")
            return function(*(a if a.itemsize > 2 else a.astype(np.float32) for a in arrays)).astype(x.dtype)

        def mutant_forward(x):
            return self.spoil(y, x) if (y := stored(forward, x)) is not None and self.side == "output" else y

        def mutant_backward(grad, x):
            return self.spoil(g, x) if (g := stored(backward, grad, x)) is not None and self.side == "gradient" else g

        return nh.Spec(nh.Function(mutant_forward, mutant_backward), inputs, reference=forward, dtypes=[self.dtype])

    def status(self):
        """Of its check, with no time spent on a diagnosis."""
        validation = Validation(self.spec())
        with isolated(None):
            return run_check(CHECKS[self.side], validation.narrowed(validation.cases, in_a_hurry=True)).status


@functools.cache
def stated(layer, dtype, takes_float64, side):
    """The sensitivity that the right layer's pass states: for a whole array, and for one element if it states that."""
    result = nh.validate(Mutant(layer, dtype, takes_float64, side).spec(), checks=CHECKS[side])[CHECKS[side]]
    assert result.status == "passed", result
    found = re.search(r"fault of (\S+) would show(?: \((\S+) in one element\))?", result.message)
    return tuple(figure and float(figure) for figure in found.groups()) if found else (None, None)


def draw(seed, margin=10):
    """None if the right layer states no figure for one element."""
    rng = np.random.default_rng(seed)

    def one_of(choices):
        return list(choices)[rng.integers(len(choices))]

    what = one_of(LAYERS), *one_of(FORMS), one_of(CHECKS)
    how = one_of(("scaled", "zeroed", "scrambled")), one_of(("position", "size", "value")), one_of((True, False))
    return Mutant(*what, *how, seed, margin * figure) if (figure := stated(*what)[1]) else None
