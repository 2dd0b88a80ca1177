"""Float types, and the few array measures that every other module needs."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

FLOAT_TYPES = ("float16", "bfloat16", "float32", "float64")
#: The epsilon of each arithmetic that `precision=` can name.
PRECISIONS = {"tf32": 2.0**-10, "float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}
EPS32, EPS64 = PRECISIONS["float32"], PRECISIONS["float64"]


def dtype_of(given: DTypeLike) -> np.dtype:
    """`np.dtype`, which knows bfloat16 only once ml_dtypes is loaded. That takes most of a second, so it waits."""
    if isinstance(given, str) and given == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(given)


def is_float(dtype: DTypeLike) -> bool:
    found = dtype if isinstance(dtype, np.dtype) else dtype_of(dtype)
    return found.kind == "f" or found.type.__name__ == "bfloat16"


@functools.cache
def _limits(found: np.dtype) -> Any:
    if found.kind == "f":
        return np.finfo(found)
    import ml_dtypes

    return ml_dtypes.finfo(found)


def epsilon(dtype: DTypeLike) -> float:
    return float(_limits(dtype_of(dtype)).eps)


def smallest_normal(dtype: DTypeLike) -> float:
    return float(_limits(dtype_of(dtype)).smallest_normal)


def largest(dtype: DTypeLike) -> float:
    return float(_limits(dtype_of(dtype)).max)


def wide(values: ArrayLike) -> np.ndarray:
    return np.asarray(values, np.float64)


def as_type(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """A fresh copy: of a float array in `dtype`, of any other as it is."""
    with np.errstate(over="ignore"):
        return np.array(array, dtype_of(dtype) if is_float(array.dtype) else None, order="C")


def finite(values: ArrayLike) -> np.ndarray:
    """In float64, with zero for NaN and infinity. It may be the given array itself."""
    array = wide(values)
    usable = np.isfinite(array)
    return array if usable.all() else np.where(usable, array, 0.0)


def norm(values: ArrayLike) -> float:
    """Of the finite values."""
    flat = wide(values).ravel()
    with np.errstate(all="ignore"):
        if math.isfinite(squares := float(flat @ flat)):
            return math.sqrt(squares)
    scale = float(np.abs(flat := finite(flat)).max()) or 1.0
    return scale * float(np.linalg.norm(flat / scale))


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
