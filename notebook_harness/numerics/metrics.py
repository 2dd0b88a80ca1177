"""`nh.error_metric`: one number for how far a result lies from its reference."""

import math
import numbers
import re
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import ArrayLike

from notebook_harness.errors import UsageError, unknown
from notebook_harness.numerics.floats import wide

Metric = Callable[[ArrayLike, ArrayLike], float]
#: Takes the reference and the result, in float64 and not empty, and eps.
_Formula = Callable[[np.ndarray, np.ndarray, float], float]


def _rms(values: np.ndarray) -> float:
    """Scaled first, so that the squares neither overflow nor vanish."""
    scale = np.abs(values).max()
    return float(scale * np.sqrt(np.mean((values / scale) ** 2)) if 0 < scale < math.inf else scale)


def _relative(a: np.ndarray, b: np.ndarray, eps: float) -> np.ndarray:
    return np.where(a == b, 0.0, np.abs(a - b) / np.maximum(np.abs(a), eps))


def _logarithmic(a: np.ndarray, b: np.ndarray, eps: float) -> np.ndarray:
    return np.abs(np.log10(a + eps) - np.log10(b + eps))


def _normalized(a: np.ndarray, b: np.ndarray, _: float) -> float:
    return (error := _rms(a - b)) and np.divide(error, _rms(a))


#: The first of a metric's names is the one that reports show.
_FORMULAS: dict[tuple[str, ...], _Formula] = {
    ("mse", "mean squared"): lambda a, b, _: np.mean((a - b) ** 2),
    ("rmse", "root mean squared"): lambda a, b, _: _rms(a - b),
    ("nrmse", "normalized root mean squared"): _normalized,
    ("mae", "absolute", "mean absolute"): lambda a, b, _: np.abs(a - b).mean(),
    ("mre", "relative", "mean relative"): lambda a, b, eps: _relative(a, b, eps).mean(),
    ("rmsre", "root mean squared relative"): lambda a, b, eps: _rms(_relative(a, b, eps)),
    ("male", "mean absolute logarithmic"): lambda a, b, eps: _logarithmic(a, b, eps).mean(),
    ("rmsle", "root mean squared logarithmic"): lambda a, b, eps: _rms(_logarithmic(a, b, eps)),
    ("maximum", "maximum absolute"): lambda a, b, _: np.abs(a - b).max(),
    ("maximum relative",): lambda a, b, eps: _relative(a, b, eps).max(),
}
METRICS = tuple(names[0] for names in _FORMULAS)
_NAMES = {name: names for names in _FORMULAS for name in names}
_FULL_WORDS = {
    "average": "mean",
    "avg": "mean",
    "square": "squared",
    "sq": "squared",
    "max": "maximum",
    "rel": "relative",
    "abs": "absolute",
    "log": "logarithmic",
    "normalised": "normalized",
}


def metric_name(name: str) -> str:
    """The short name of the metric that `name` spells: "mse" for "Mean_Squared_Error"."""
    words = [_FULL_WORDS.get(word, word) for word in re.split(r"[\s_-]+", name.lower()) if word not in ("", "error")]
    if (spelt := " ".join(words)) not in _NAMES:
        raise unknown("error metric", name, _NAMES)
    return _NAMES[spelt][0]


def error_metric(name: str | Callable[[np.ndarray, np.ndarray], float] = "rmse", eps: float = 1e-8) -> Metric:
    """A function `(reference, result) -> float`, from a metric's name or from a function of your own.

    Both arrays are taken in float64, and must have one shape. A NaN in the result alone gives NaN, whatever
    the metric. `eps` is the least that a relative error divides by, and is added before a logarithm.
    """
    if not (isinstance(eps, numbers.Real) and 0 <= eps < math.inf):
        raise UsageError(f"eps must be a number, 0 or more; got {eps!r}")
    if not (callable(name) or isinstance(name, str)):
        raise UsageError(f'a metric is a name such as "rmse", or a function (reference, result); got {name!r}')
    formula = None if callable(name) else _FORMULAS[_NAMES[metric_name(name)]]

    def metric(reference: ArrayLike, result: ArrayLike) -> float:
        a, b = _comparable(reference, result)
        if (np.isnan(b) & ~np.isnan(a)).any():
            return math.nan
        if callable(name):
            return float(name(a, b))
        assert formula is not None
        masked = np.isinf(a) & (a == b)  # as in a causal mask: a match, though their difference is NaN
        with np.errstate(all="ignore"):
            return float(formula(np.where(masked, 0, a), np.where(masked, 0, b), eps)) if a.size else 0.0

    metric.__name__ = metric_name(name) if isinstance(name, str) else getattr(name, "__name__", type(name).__name__)
    return metric


def _comparable(reference: ArrayLike, result: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    if np.iscomplexobj(reference) or np.iscomplexobj(result):
        raise UsageError("an error metric takes real numbers: compare the real and imaginary parts apart")
    a, b = wide(reference), wide(result)
    if a.shape != b.shape:
        raise UsageError(f"the reference has shape {a.shape}, but the result has shape {b.shape}; they must be equal")
    return a, b


def largest_error(errors: Iterable[float]) -> float:
    """Over several outputs. Python's `max` would drop a NaN that isn't first."""
    return float(np.max(list(errors)))
