"""Bounds for outputs that were stored, whether in a spec's pairs or in a file of them."""

import numpy as np

from notebook_harness.judging.compare import EXACT, Bound
from notebook_harness.numerics.floats import as_type, epsilon, finite, is_float

#: Values typed with fewer decimals than this are taken as exact.
_ROUNDED_DECIMALS = range(3, 13)
_DECIMALS_OF_FLOAT32 = 7


def declared(expected: np.ndarray, dtype: np.dtype, rtol: float, atol: float) -> Bound:
    """By the pair's own tolerances, for an output of `dtype`."""
    return Bound(lambda: atol + rtol * np.abs(finite(expected))) if is_float(dtype) else EXACT


def with_its_rounding(derived: Bound, stored: np.ndarray) -> Bound:
    """Adds what the stored values lost to their dtype, and to being typed."""
    lost = epsilon(stored.dtype) * np.abs(finite(stored)) + half_a_digit(stored) if is_float(stored.dtype) else 0.0
    return derived.mapped(lambda allowed: allowed + lost)


def half_a_digit(stored: np.ndarray) -> float:
    """Zero unless the values were typed with a few decimals."""
    most = _ROUNDED_DECIMALS.stop if stored.dtype == np.float64 else _DECIMALS_OF_FLOAT32
    numbers = finite(stored)
    for decimals in range(most if is_float(stored.dtype) else 0):
        if np.array_equal(as_type(np.round(numbers, decimals), stored.dtype), as_type(numbers, stored.dtype)):
            return 0.5 * 10.0**-decimals if decimals in _ROUNDED_DECIMALS else 0.0
    return 0.0
