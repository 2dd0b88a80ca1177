"""The Gram matrix, as style transfer uses it."""

import math
from dataclasses import dataclass

import numpy as np

from notebook_harness.core.spec import Spec
from notebook_harness.cuda.poison import empty
from notebook_harness.layers.base import FEW, BuiltIn, require
from notebook_harness.layers.launching import Template


def _flat(x: np.ndarray) -> np.ndarray:
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:]))


@dataclass
class Gramian(BuiltIn, op="gramian"):
    """out[b, i, j] = mean over cells of x[b, i, cell] · x[b, j, cell]

    x is [batch, channels, ...], such as images. out is [batch, channels, channels].
    """

    def check(self, x: np.ndarray) -> None:
        require(x.ndim > 2 and all(x.shape[2:]), self, "x [batch, channels, ...] with at least one cell", x)

    def formula(self, x: np.ndarray) -> np.ndarray:
        flat = _flat(x)
        return flat @ flat.mT / flat.shape[2]

    def formula_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        flat = _flat(x)
        return ((grad + grad.mT) @ flat / flat.shape[2]).reshape(x.shape)

    def launch(self, x: np.ndarray) -> np.ndarray:
        batch, channels, cells = _flat(x).shape
        out = empty((batch, channels, channels), x.dtype)
        Template("gramian.cu", "gramian_forward").per_tile(batch, channels, channels, out, x, channels, cells)
        return out

    def launch_backward(self, grad: np.ndarray, x: np.ndarray) -> np.ndarray:
        (batch, channels, cells), d_x = _flat(x).shape, empty(x.shape, x.dtype)
        Template("gramian.cu", "gramian_backward").per_tile(batch, channels, cells, d_x, grad, x, channels, cells)
        return d_x

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        sizes = {"batch": [1, 2, 3, 4, 33], "channels": [1, 3, 7, 33], "cells": [1, 5, 13, 32, 257]}
        images = Spec(cls(), [("batch", 3, 4, 5)], dims=FEW)
        return Spec(cls(), [("batch", "channels", "cells")], dims=sizes, variants={"images": images})
