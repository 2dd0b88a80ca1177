"""The plots of a report. They use no pyplot, so they leave the user's figures and backend alone."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from notebook_harness.core.result import Agreement, ErrorMap, Plot

_GOOD, _BAD, _GREY = "#2166ac", "#c62828", "#666666"
#: Ratios of error to allowed error are drawn within these. Exact zeros and infinities sit at the ends.
_LEAST, _MOST = 1e-4, 1e4
# Plain labels, since typesetting powers of ten takes longer than drawing the plot.
_PLAIN = FuncFormatter(lambda value, _: f"{value:g}")


def _axes(width: float = 8.6, height: float = 2.9) -> Axes:
    figure = Figure((width, height), dpi=100, facecolor="white")
    axes = figure.add_axes((0.85 / width, 0.55 / height, 1 - 1.05 / width, 1 - 0.7 / height))
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _literal(text: str) -> str:
    return text.replace("$", r"\$")


def lines(plot: Plot) -> Axes:
    axes = _axes()
    for series in plot.series:
        axes.plot(series.x, series.y, marker="o" if len(series.x) <= 12 else "", label=_literal(series.label))
    axes.set(xlabel=_literal(plot.x_label), ylabel=_literal(plot.y_label))
    axes.set(xscale="log" if plot.log_x else "linear", yscale="log" if plot.log_y else "linear")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set(major_formatter=_PLAIN, minor_locator=NullLocator())
    axes.legend(frameon=False)
    return axes


def error_by_case(ratios: Mapping[int, float]) -> Axes:
    """`ratios` maps each case's number to its worst error over allowed error."""
    axes = _axes()
    numbers, values = np.array(list(ratios)), np.clip(list(ratios.values()), _LEAST, _MOST)
    for chosen, colour, marker in ((values <= 1, _GOOD, "o"), (values > 1, _BAD, "X")):
        axes.plot(numbers[chosen], values[chosen], marker, color=colour, markersize=6, clip_on=False)
    axes.axhline(1, color=_GREY, linestyle="--", linewidth=1)
    axes.annotate("allowed", (1, 1), (0, 3), ("axes fraction", "data"), "offset points", ha="right", color=_GREY)
    axes.set(yscale="log", ylim=(_LEAST, max(10, 2 * values.max())), xlabel="case", ylabel="error ÷ allowed error")
    axes.yaxis.set(major_formatter=_PLAIN, minor_locator=NullLocator())
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return axes


def error_map(record: ErrorMap) -> Axes:
    axes, cells = _axes(), np.clip(record.cells, 1e-2, 1e2)
    columns = record.shape[-1] if record.shape else 1
    rows = int(np.prod(record.shape)) // columns
    # The colours jump from blue to red at 1, where an error stops being allowed.
    shades = np.vstack([colormaps["Blues"](np.linspace(0.03, 0.7, 64)), colormaps["Reds"](np.linspace(0.5, 0.95, 64))])
    colours = LinearSegmentedColormap.from_list("allowed", shades, len(shades))
    extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
    image = axes.imshow(cells, colours, LogNorm(1e-2, 1e2), aspect="auto", interpolation="nearest", extent=extent)
    axes.set(xlabel="last axis", ylabel="the other axes")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    bar = axes.figure.colorbar(image, ax=axes, label="error ÷ allowed error", format=_PLAIN, pad=0.02, fraction=0.1)
    bar.minorticks_off()
    return axes


def agreement(series: Sequence[Agreement]) -> Axes:
    axes = _axes(5.2, 3.6)
    axes.axline((0, 0), slope=1, color=_GREY, linestyle="--", linewidth=1)
    for one, marker in zip(series, "os^vDP" * len(series), strict=False):
        axes.plot(one.expected, one.got, marker, markersize=5, fillstyle="none", label=_literal(one.label))
    axes.set(xlabel="numeric gradient", ylabel="analytic gradient")
    axes.legend(frameon=False, loc="upper left")
    return axes
