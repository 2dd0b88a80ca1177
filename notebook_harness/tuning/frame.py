"""`nh.tune`, and the DataFrame that it gives."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from notebook_harness.errors import UsageError
from notebook_harness.notebook import markup
from notebook_harness.tuning.results import Row, Search
from notebook_harness.tuning.search import Searcher
from notebook_harness.tuning.space import Configuration
from notebook_harness.tuning.spec import ERROR, Tuning
from notebook_harness.tuning.views import OVER_BUDGET, overview, write_tuning
from notebook_harness.validation.progress_line import stopping_in_one_line
from notebook_harness.validation.report import Report


class TuningFrame(pd.DataFrame):
    """A row per configuration. Whatever is derived from it is a plain DataFrame."""

    _metadata: ClassVar[list[str]] = ["search"]
    search: Search

    @property
    def ok(self) -> bool:
        """Some configuration is right, within budget, and passed the full validation."""
        return self.search.chosen is not None

    @property
    def best(self) -> Configuration | None:
        """The fastest such configuration. With no GPU there is none."""
        return dict(self.search.chosen.configuration) if self.search.chosen and self.search.on_gpu else None

    @property
    def candidates(self) -> pd.DataFrame:
        """Right and within budget: the fastest first, or with no GPU those that move the fewest bytes."""
        return self._of(self.search.candidates)

    @property
    def front(self) -> pd.DataFrame:
        """The Pareto front of error against time, or with no GPU against bytes moved."""
        return self._of(self.search.front)

    @property
    def report(self) -> Report | None:
        """The full validation of the first candidate."""
        return self.search.report

    def _of(self, rows: list[Row]) -> pd.DataFrame:
        numbers = {id(row): number for number, row in enumerate(self.search.rows)}
        return pd.DataFrame(self.search.records()).loc[[numbers[id(row)] for row in rows]]

    def save(self, path: str | os.PathLike[str]) -> Path:
        """The tuning report, as `.html` or `.ipynb`."""
        return write_tuning(self.search, display=False).save(path)

    def __repr__(self) -> str:
        """A terminal is too narrow for every column, and pandas would drop the status first."""
        main = [c for c in self if c in (*self.search.parameters, "status", "within_budget", ERROR, self.search.cost)]
        others = ", ".join(str(column) for column in self if column not in main)
        return f"{self.search}\n\n{self[main]!r}\nother columns: {others}"

    def _repr_html_(self) -> str:
        shown = pd.DataFrame(self)
        if {"status", "within_budget"} <= set(shown):
            shown = shown.assign(status=shown.status.mask((shown.status == "ok") & ~shown.within_budget, OVER_BUDGET))
        with pd.option_context("display.html.use_mathjax", False):
            return markup.join([overview(self.search), markup.Html(shown._repr_html_() or "")])


def tune(
    kernel: Any,
    arguments: Sequence[Any] | Mapping[str, Any] | None = None,
    parameters: Mapping[str, Any] | None = None,
    *,
    device: str | None = None,
    progress: bool = True,
    **options: Any,
) -> TuningFrame:
    """Searches a `Tuning`, or a kernel with its arguments and parameters. The options are those of `Tuning`.

    A fault in a configuration never raises: it is a row. A mistake in the call raises.
    """
    if isinstance(kernel, Tuning):
        given: dict[str, Any] = {"arguments": arguments, "parameters": parameters}
        tuning = replace(kernel, **options, **{name: value for name, value in given.items() if value is not None})
    elif arguments is None or parameters is None:
        raise UsageError('tune needs arguments and parameters too, as in tune(kernel, [y, x, n], {"TILE": [8, 16]})')
    else:
        tuning = Tuning(kernel, arguments, parameters, **options)
    with stopping_in_one_line(f"Tuning {tuning.title}: what was measured is kept, if it has a cache"):
        search = Searcher(tuning, device).run(progress)
    frame = TuningFrame(search.records())
    frame.search = search
    return frame
