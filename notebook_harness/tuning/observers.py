"""Observers: what is measured on each configuration's outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

import numpy as np

from notebook_harness.errors import unknown
from notebook_harness.numerics.metrics import error_metric, largest_error


class OutputObserver(ABC):
    """Subclass this to add columns to the results. An observer never decides whether a result is right."""

    @abstractmethod
    def observe(self, expected: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]) -> Mapping[str, float]:
        """Numbers by column name, for one configuration that ran. The arrays are read-only, by argument name."""


class AccuracyObserver(OutputObserver):
    """Records an error metric, by default in a column of its name: the largest over the outputs, or that of one."""

    def __init__(
        self,
        metric: str | Callable[[np.ndarray, np.ndarray], float] = "rmse",
        name: str | None = None,
        *,
        output: str | None = None,
        eps: float = 1e-8,
    ) -> None:
        self.metric, self.output = error_metric(metric, eps), output
        self.name = name or self.metric.__name__

    def observe(self, expected: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]) -> Mapping[str, float]:
        if self.output not in (None, *expected):
            raise unknown("output for AccuracyObserver:", self.output, expected)
        names = [self.output] if self.output else expected
        return {self.name: largest_error(self.metric(expected[name], outputs[name]) for name in names)}
