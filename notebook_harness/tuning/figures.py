"""The plots of a tuning report. They use no pyplot, so they leave the user's figures and backend alone."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullLocator

from notebook_harness.tuning.results import TIME, Row, Search
from notebook_harness.tuning.spec import ERROR

_WITHIN, _OUTSIDE, _INK = "#2166ac", "#999999", "#222222"
#: The ratio of largest to smallest past which an axis is logarithmic.
_WIDE_RANGE = 8
_MOST_TICKS = 8


def plottable(search: Search) -> list[Row]:
    return [row for row in search.right if math.isfinite(row.value(ERROR) + row.value(search.cost))]


def pareto(search: Search) -> Figure:
    figure, rows = Figure((8.6, 3.8), dpi=100, facecolor="white", layout="constrained"), plottable(search)
    axes = figure.subplots()
    _scatter(axes, search, rows, [row.value(search.cost) for row in rows], ERROR)
    front = [(row.value(search.cost), row.value(ERROR)) for row in search.front]
    axes.step(*zip(*front, strict=True), where="post", color=_INK, linewidth=1, label="Pareto front", zorder=1)
    for number, point in enumerate(front, 1):
        axes.annotate(str(number), point, (-5, -5), textcoords="offset points", ha="right", va="top", color=_INK)
    if (limit := search.limits.get(ERROR)) is not None:
        axes.axhline(limit, color=_WITHIN, linestyle="--", linewidth=1, label="budget")
    _scale(axes.xaxis, search, search.cost)
    _scale(axes.yaxis, search, ERROR)
    axes.margins(0.08)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def effects(search: Search, parameters: Sequence[str]) -> Figure:
    """A column of panels per parameter: cost above, error below."""
    figure, rows = Figure((9.8, 4.2), dpi=100, facecolor="white", layout="constrained"), plottable(search)
    widths = [min(len(search.parameters[name]), _MOST_TICKS) + 1 for name in parameters]
    panels = figure.subplots(2, len(parameters), sharex="col", sharey="row", squeeze=False, width_ratios=widths)
    jitter = np.random.default_rng(0).uniform(-0.22, 0.22, len(rows))
    for name, pair in zip(parameters, panels.T, strict=True):
        tried = {row.configuration[name] for row in search.rows}
        position = {value: at for at, value in enumerate(v for v in search.parameters[name] if v in tried)}
        places = np.array([position[row.configuration[name]] for row in rows])
        for axes, column in zip(pair, (search.cost, ERROR), strict=True):
            _scatter(axes, search, rows, places + jitter, column)
            values = np.array([row.value(column) for row in rows])
            for place in np.unique(places):
                axes.plot([place - 0.35, place + 0.35], [np.median(values[places == place])] * 2, color=_INK)
        ticks = list(position)[:: math.ceil(len(position) / _MOST_TICKS)]
        pair[1].set_xticks([position[value] for value in ticks], [_literal(value) for value in ticks], fontsize=9)
        pair[1].set(xlabel=name, xlim=(-0.6, len(position) - 0.4))
    _scale(panels[0, 0].yaxis, search, search.cost)
    _scale(panels[1, 0].yaxis, search, ERROR)
    return figure


def _scatter(axes: Axes, search: Search, rows: list[Row], x: Sequence[float] | np.ndarray, column: str) -> None:
    y, fits = np.array([row.value(column) for row in rows]), np.array([row.fits(search.limits) for row in rows])
    kinds = [(~fits, "x", _OUTSIDE, "over budget"), (fits, "o", _WITHIN, "within budget" if search.limits else "right")]
    for chosen, marker, colour, label in kinds:
        if chosen.any():
            axes.plot(np.asarray(x)[chosen], y[chosen], marker, color=colour, markersize=4.5, alpha=0.8, label=label)
    axes.spines[["top", "right"]].set_visible(False)


def _scale(axis: Axis, search: Search, column: str) -> None:
    values = np.array([row.value(column) for row in plottable(search)])
    positive, scale = values[values > 0], getattr(axis.axes, f"set_{'x' if axis is axis.axes.xaxis else 'y'}scale")
    if positive.size and positive.max() > _WIDE_RANGE * positive.min():
        if positive.size < values.size:  # exact results have a place too
            scale("symlog", linthresh=10 ** math.floor(math.log10(positive.min())))
        else:
            scale("log")
            axis.set_major_locator(LogLocator(subs=(1, 2, 5) if positive.max() < 100 * positive.min() else (1,)))
    plain = FuncFormatter(lambda value, _: f"{value:.4g}")
    axis.set(major_formatter=plain if column in (ERROR, TIME) else EngFormatter(), minor_locator=NullLocator())
    axis.set_label_text(_literal(search.label(column)))


def _literal(value: object) -> str:
    return str(value).replace("$", r"\$")
