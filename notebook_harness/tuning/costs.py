"""`nh.cached_costs`: what searches have measured, as the costs of a `Strategy`."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from notebook_harness.errors import UsageError, unknown
from notebook_harness.layers.strategy import Workload
from notebook_harness.tuning.cache import Cache
from notebook_harness.tuning.layer import KernelLayer
from notebook_harness.tuning.results import BYTES, FLOPS, TIME
from notebook_harness.tuning.search import Searcher
from notebook_harness.tuning.spec import Tuning


def cached_costs(
    tunings: Mapping[str, Tuning | Sequence[Tuning]], column: str = TIME, *, device: str | None = None
) -> Callable[[str, Workload], float | None]:
    """`tunings` gives each implementation's searches, one per workload. This reads their caches, and runs no kernel.

    A cost is the least among the configurations that are right and within budget, as the kernel is now.
    It applies to a workload with the shapes and dtypes of the search's first inputs.
    """
    if column not in (TIME, BYTES, FLOPS):
        raise unknown("cost", column, (TIME, BYTES, FLOPS))
    measured: dict[str, list[tuple[list[np.ndarray], float]]] = {}
    for name, given in tunings.items():
        for tuning in given if isinstance(given, list | tuple) else [given]:
            if not isinstance(tuning, Tuning):
                raise UsageError(f"the costs of {name!r} come from an nh.Tuning; got {type(tuning).__name__}")
            measured.setdefault(name, []).extend(_measured(Searcher(tuning, device), column))

    def cost(name: str, workload: Workload) -> float | None:
        wanted = list(zip(workload.shapes, workload.dtypes, strict=True))
        fitting = (
            value
            for inputs, value in measured.get(name, ())
            if [(array.shape, array.dtype.name) for array in inputs[: len(wanted)]] == wanted
        )
        return min(fitting, default=None)

    return cost


def _measured(searcher: Searcher, column: str) -> list[tuple[list[np.ndarray], float]]:
    measured = []
    with Cache(searcher.path if searcher.path and searcher.path.exists() else None) as cache:
        for plan in searcher.plans:
            found = cache.get(searcher.key(plan))
            if found is None or found.valid is False or not set(searcher.observers) <= set(found.observed):
                continue
            row = searcher.row(plan, found, cached=True)
            if row.fits(plan.tuning.limits) and math.isfinite(row.value(column)):
                measured.append(([plan.given[name] for name in KernelLayer(plan).inputs], row.value(column)))
    return measured
