"""`report.explore()`: widgets to look into each failing case."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import ipywidgets as widgets
import numpy as np

from notebook_harness.core.result import Finding, Result
from notebook_harness.core.summary import Summary
from notebook_harness.notebook import markup, tensors
from notebook_harness.notebook.badges import banner
from notebook_harness.notebook.markup import join, tag
from notebook_harness.notebook.sections import marked_source

_COMPARISON = "got and expected"
_PLACE = re.compile(r"([^\s:]+):(\d+)")
_NO_ARRAYS = "This finding has no arrays to show. Results that were loaded from a file have none: validate again."


class Explorer(widgets.VBox):
    def __init__(self, summary: Summary) -> None:
        self._summary, self._busy = summary, False
        self._arrays: dict[str, np.ndarray] = {}
        results = sorted((r for r in summary.results if r.findings or r.status.is_failure), key=_rank)
        self._results = {result.check: result for result in results}
        self._findings: list[Finding] = []
        self.check = _menu("check", [(f"{r.check} ({r.status})", r.check) for r in results], "17em")
        self.case = _menu("case", [], "44em")
        self.array = _menu("show", [], "17em")
        self.rows, self.columns = _menu("rows", [], "11em"), _menu("columns", [], "11em")
        self.worst = widgets.Button(description="Jump to worst")
        self.sliders = widgets.Box(layout={"flex_flow": "row wrap"})
        self.diagnosis, self.values, self.source = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self.picture = widgets.Image(format="png", layout={"max_width": "100%", "align_self": "flex-start"})
        self._viewer = widgets.VBox(
            [_row(self.array, self.rows, self.columns, self.worst), self.sliders, self.values, self.picture]
        )
        head = widgets.HTML(banner(summary.verdict, summary.ok))
        if not results:
            super().__init__([head, widgets.HTML(tag("p", "No case failed, so there is nothing to explore."))])
            return
        super().__init__([head, _row(self.check, self.case), self.diagnosis, self.source, self._viewer])
        self._on(self.check, self._choose_check)
        self._on(self.case, self._choose_case)
        self._on(self.array, self._choose_array)
        self._on(self.rows, lambda: self._keep_apart(self.rows, self.columns))
        self._on(self.columns, lambda: self._keep_apart(self.columns, self.rows))
        self.worst.on_click(lambda _: self._update(self._jump))
        self._update(self._choose_check)

    def __repr__(self) -> str:
        return f"{self._summary.verdict}\nThe explorer shows in a running Jupyter notebook."

    @property
    def finding(self) -> Finding:
        return self._findings[self.case.value]

    @property
    def index(self) -> tuple[int, ...]:
        """The element under the cursor."""
        return tuple(slider.value for slider in self.sliders.children)

    def _on(self, widget: Any, change: Callable[[], None]) -> None:
        widget.observe(lambda _: self._update(change), "value")

    def _update(self, change: Callable[[], None]) -> None:
        """One choice sets many widgets, and the picture is drawn once."""
        if not self._busy:
            with self._changing():
                change()
            self._draw()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        self._busy = True
        try:
            yield
        finally:
            self._busy = False

    def _choose_check(self) -> None:
        result = self._results[self.check.value]
        self._findings = tensors.smallest_first(result) or [Finding(result.status, result.message)]
        labels = (f"{f.case.replace(',', ' ') or 'no case'}: {f.headline}"[:160] for f in self._findings)
        _offer(self.case, [(label, number) for number, label in enumerate(labels)])
        self._choose_case()

    def _choose_case(self) -> None:
        finding = self.finding
        known = tag("p", f"Known: {finding.known}") if finding.known else ""
        missing = tag("p", _NO_ARRAYS) if finding.case and not finding.arrays else ""
        self.diagnosis.value = join(
            [tag("pre", finding, style="line-height: 1.4; white-space: pre-wrap"), known, missing]
        )
        self.source.value = join(self._sources(finding))
        names = [name for name, array in finding.arrays.items() if array.size and name != tensors.ALLOWED]
        if tensors.worst_index(finding) is not None:
            names = [_COMPARISON, *(name for name in names if name not in (tensors.GOT, tensors.EXPECTED))]
        names.sort(key=lambda name: name != tensors.GOT)
        _offer(self.array, [(name, name) for name in names])
        self._viewer.layout.display = None if names else "none"
        self._choose_array()

    def _sources(self, finding: Finding) -> Iterator[markup.Html]:
        """The files that this finding names, with its lines marked."""
        places = _PLACE.findall(str(finding))
        results = (self._results[self.check.value], *self._summary.results)
        shown = set()
        for listing in (listing for result in results for listing in result.listings):
            marks = tuple(
                int(line) for file, line in places if listing.title.startswith(file) and int(line) in listing.marks
            )
            if marks and listing.text not in shown:
                shown.add(listing.text)
                source = marked_source(replace(listing, marks=marks))
                yield join([tag("b", listing.title), tag("div", source, style="line-height: 1.35")])

    def _choose_array(self) -> None:
        arrays, name = self.finding.arrays, self.array.value
        errors = tensors.ratios(self.finding) if name == _COMPARISON else None
        if errors is None:
            self._arrays = {name: arrays[name]} if name else {}
        else:
            self._arrays = {**{side: arrays[side] for side in (tensors.GOT, tensors.EXPECTED)}, tensors.ERROR: errors}
        shape = next((array.shape for array in self._arrays.values()), ())
        for old in self.sliders.children:
            old.close()
        self.sliders.children = [
            widgets.IntSlider(max=size - 1, description=f"axis {axis}", continuous_update=False, disabled=size == 1)
            for axis, size in enumerate(shape)
        ]
        for slider in self.sliders.children:
            self._on(slider, lambda: None)
        for menu, last in ((self.rows, 2), (self.columns, 1)):
            _offer(menu, [(f"axis {axis}", axis) for axis in range(len(shape))], len(shape) - last)
            menu.layout.display = None if len(shape) > 2 else "none"
        self.worst.disabled = errors is None
        if errors is not None:
            self._jump()

    def _jump(self) -> None:
        for slider, position in zip(self.sliders.children, tensors.worst_index(self.finding) or (), strict=True):
            slider.value = position

    def _keep_apart(self, changed: Any, other: Any) -> None:
        if other.value == changed.value:
            other.value = max(axis for axis in range(len(self.index)) if axis != changed.value)

    def _draw(self) -> None:
        if not self._arrays:
            return
        index = self.index
        axes = (self.rows.value, self.columns.value) if len(index) > 1 else tuple(range(len(index)))
        cut = tuple(slice(None) if axis in axes else position for axis, position in enumerate(index))
        order = np.argsort(np.argsort(axes))
        planes = {name: np.atleast_2d(np.transpose(array[cut], order)) for name, array in self._arrays.items()}
        *_, row, column = 0, 0, *(index[axis] for axis in axes)
        *_, down, across = "", "", *(f"axis {axis}" for axis in axes)
        self.picture.value = tensors.heat_maps(planes, (row, column), (down, across))
        figures = (
            f"{name} {float(array[index]):.{3 if name == tensors.ERROR else 9}g}"
            for name, array in self._arrays.items()
        )
        self.values.value = join([tag("b", f"at {list(index)}"), f": {', '.join(figures)}"])


def _rank(result: Result) -> tuple[bool, bool]:
    return not result.status.is_failure, not result.findings


def _menu(description: str, options: list[tuple[str, Any]], width: str) -> Any:
    style, layout = {"description_width": "4.5em"}, {"width": width, "max_width": "100%"}
    return widgets.Dropdown(options=options, description=description, style=style, layout=layout)


def _offer(menu: Any, options: list[tuple[str, Any]], chosen: int = 0) -> None:
    menu.options = options
    menu.index = max(chosen, 0) if options else None


def _row(*children: Any) -> Any:
    return widgets.Box(children, layout={"flex_flow": "row wrap"})
