"""The search itself: measures each configuration that the cache lacks, then validates the cheapest."""

import functools
import math
import platform
import statistics
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from notebook_harness.cuda import gpu, session
from notebook_harness.cuda.compile import nvrtc
from notebook_harness.errors import UsageError, unknown
from notebook_harness.numerics.metrics import error_metric
from notebook_harness.tuning import rules, space
from notebook_harness.tuning.cache import Cache, cache_path
from notebook_harness.tuning.fingerprint import fingerprint
from notebook_harness.tuning.layer import KernelLayer
from notebook_harness.tuning.measure import measure, observe_again
from notebook_harness.tuning.measurement import Measurement, Verdict
from notebook_harness.tuning.plan import Plan, Planner
from notebook_harness.tuning.results import BYTES, FLOPS, OWN_COLUMNS, SPREAD, TIME, Row, Search
from notebook_harness.tuning.spec import ERROR, Tuning
from notebook_harness.tuning.winner import find_winner
from notebook_harness.validation.environment import EMULATOR

_PACKAGES = ("notebook-harness", "numpy", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime", "llvmlite")


class Searcher:
    def __init__(self, tuning: Tuning, device: str | None = None) -> None:
        """Raises for a mistake in the call. Nothing is compiled yet."""
        self.tuning, self.device = tuning, session.choose_device(device)
        self.planner = Planner(tuning)
        self.plans = self.planner.plans()
        self.planner.expected(self.plans[0])
        KernelLayer(self.plans[0])
        self._check_columns([ERROR, *tuning.derived])
        self.observers = {fingerprint(observer): observer for observer in tuning.all_observers}
        self.path = cache_path(tuning.cache, tuning.kernel_name)

    @functools.cached_property
    def _setting(self) -> tuple[str, dict[str, str]]:
        """The device's name, and the versions of what takes part."""
        nvrtc.version()  # says so where there is no compiler
        versions = {"python": platform.python_version(), **{name: metadata.version(name) for name in _PACKAGES}}
        if self.device == "cuda":
            return gpu.name(), {**versions, "CUDA driver": str(gpu.driver_version())}
        return EMULATOR, versions

    def key(self, plan: Plan) -> str:
        return self.planner.key(plan, (self._setting, _own_code(), self.tuning.repeats * (self.device == "cuda")))

    def run(self, progress: bool = False) -> Search:
        with session.using(device=self.device), Cache(self.path) as cache, progress_bar(progress) as bar:
            task = bar.add_task(f"tuning {self.tuning.title}", total=len(self.plans))
            rows = []
            for row in self.rows(cache):
                rows.append(row)
                bar.update(task, advance=1, refresh=True)
            bar.update(task, description=f"validating {self.tuning.title}", refresh=True)
            search = find_winner(self._search(rows), self.planner, self.device)
            self._check_unedited()
            for plan, before, after in zip(self.plans, rows, search.rows, strict=False):
                if after.measurement.valid != before.measurement.valid:
                    cache.put(self.key(plan), replace(before.measurement, valid=after.measurement.valid))
        return search

    def rows(self, cache: Cache) -> Iterator[Row]:
        """Cached measurements count towards `seconds`, so that a resumed search stops where a whole one would."""
        spent = 0.0
        for plan in self.plans:
            key, expected = self.key(plan), self.planner.expected(plan)
            found = known = cache.get(key)
            if found is None:
                found = measure(plan, expected, self.observers)
            elif found.ran and (new := {k: o for k, o in self.observers.items() if k not in found.observed}):
                found = observe_again(plan, expected, new, found)
            # A GPU that was busy or full may not be so the next time.
            if found is not known and (found.ran or found.status != Verdict.INCOMPLETE):
                self._check_unedited()
                cache.put(key, found)
            yield self.row(plan, found, cached=known is not None)
            if (spent := spent + found.spent) >= (self.tuning.seconds or math.inf):
                return

    def _check_unedited(self) -> None:
        if self.tuning.kernel.source.read()[0] != self.planner.texts:
            raise UsageError(f"the source of {self.tuning.kernel_name} was edited during the search. Run it again.")

    def row(self, plan: Plan, found: Measurement, cached: bool) -> Row:
        observed = [item for key in self.observers for item in found.observed.get(key, {}).items()]
        costs = {
            BYTES: found.bytes_moved,
            FLOPS: found.flops,
            TIME: 1000 * statistics.median(found.times) if found.times else None,
            SPREAD: 1000 * (max(found.times) - min(found.times)) if found.times else None,
        }
        values = {ERROR: math.nan, **dict(observed), **{c: math.nan if v is None else v for c, v in costs.items()}}
        if not found.ran:
            return Row(plan.configuration, found, values | dict.fromkeys(self.tuning.derived, math.nan), cached)
        self._check_columns([*(column for column, _ in observed), *self.tuning.derived])
        for column, rule in self.tuning.derived.items():
            scope = {**plan.scope(), **{name: np.float64(value) for name, value in values.items()}}
            with np.errstate(all="ignore"):
                (values[column],) = np.asarray([rules.evaluate(rule, scope, f"derived[{column!r}]")], float).tolist()
        for column in self.tuning.limits:
            if column not in values:
                raise unknown("column in budget:", column, values)
        return Row(plan.configuration, found, values, cached)

    def _check_columns(self, added: list[str]) -> None:
        columns = [*self.tuning.parameters, *OWN_COLUMNS, *added]
        if repeated := [column for column in columns if columns.count(column) > 1]:
            raise UsageError(f"two columns are named {repeated[0]!r}: rename the parameter, observer or derived metric")

    def _search(self, rows: list[Row]) -> Search:
        tuning, (device, versions) = self.tuning, self._setting
        total = space.combinations(dict(tuning.parameters))
        if len(rows) < len(self.plans) or len(rows) == (tuning.sample or space.MOST_CONFIGURATIONS) != total:
            coverage = f"a random {len(rows):,} of {total:,} combinations, with seed {tuning.seed}"
        else:
            pruned = total - len(rows)
            coverage = f"all {total:,} combinations" + (
                f", less {pruned:,} that restrictions rule out" if pruned else ""
            )
        metric, on_gpu = error_metric(tuning.metric).__name__, self.device == "cuda"
        parameters = dict(tuning.parameters)
        return Search(tuning.title, parameters, rows, metric, tuning.limits, device, on_gpu, coverage, versions)


@functools.cache
def _own_code() -> str:
    """An install from a checkout keeps its version, and a sanitizer that has since improved must get its say."""
    package = Path(__file__).parents[1]
    files = [path for folder in ("numerics", "cuda", "tuning") for path in sorted((package / folder).rglob("*"))]
    return fingerprint([path.read_bytes() for path in files if path.suffix in (".py", ".cu", ".cuh", ".h")])


def progress_bar(wanted: bool) -> Progress:
    """It redraws between measurements only: a thread that did so during them would disturb the timings."""
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        disable=not (wanted and (console.is_terminal or console.is_jupyter)),
    )
