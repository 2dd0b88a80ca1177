"""Float types, and the few array measures that every other module needs."""

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
#: The epsilon of each arithmetic that `precision=` can name.
PRECISIONS = {"tf32": 2.0**-10, **{name: float(ml_dtypes.finfo(name).eps) for name in FLOAT_TYPES}}
EPS32, EPS64 = PRECISIONS["float32"], PRECISIONS["float64"]


def is_float(dtype: DTypeLike) -> bool:
    return np.dtype(dtype).kind == "f" or np.dtype(dtype) == ml_dtypes.bfloat16


def epsilon(dtype: DTypeLike) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def smallest_normal(dtype: DTypeLike) -> float:
    return float(ml_dtypes.finfo(dtype).smallest_normal)


def largest(dtype: DTypeLike) -> float:
    return float(ml_dtypes.finfo(dtype).max)


def wide(values: ArrayLike) -> np.ndarray:
    return np.asarray(values, np.float64)


def as_type(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """A fresh copy: of a float array in `dtype`, of any other as it is."""
    with np.errstate(over="ignore"):
        return np.array(array, dtype if is_float(array.dtype) else None, order="C")


def finite(values: ArrayLike) -> np.ndarray:
    """In float64, with zero for NaN and infinity."""
    array = wide(values)
    return np.where(np.isfinite(array), array, 0.0)


def norm(values: ArrayLike) -> float:
    return float(np.linalg.norm(finite(values).ravel()))


def rms(values: ArrayLike) -> float:
    return norm(values) / max(np.size(values), 1) ** 0.5


def same_bits(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Element by element. NaNs count as equal whatever their payload, and -0 differs from +0."""
    if not is_float(a.dtype):
        return np.asarray(a == b)
    a, b = wide(a), wide(b)
    return np.asarray(((a == b) & (np.signbit(a) == np.signbit(b))) | (np.isnan(a) & np.isnan(b)))


def identical(a: np.ndarray, b: np.ndarray) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    return a.tobytes() == b.tobytes() or bool(same_bits(a, b).all())
