"""A finding's arrays: where they differ, and slices of them as heat maps."""

import io
from collections.abc import Mapping

import numpy as np

from notebook_harness.core.result import Finding, Result
from notebook_harness.numerics.statistics import absolute_error, error_ratio

GOT, EXPECTED, ALLOWED = "got", "expected", "allowed"
ERROR = "error ÷ allowed"
#: Past this many cells along an axis, one would be narrower than a pixel.
_MOST_CELLS = 200
_LEAST_RATIO, _MOST_RATIO = 1e-2, 1e2
_NOT_FINITE = "#e040fb"


def smallest_first(result: Result) -> list[Finding]:
    """Findings that aren't known come first, and among them the smallest case."""
    return sorted(result.findings, key=lambda finding: (bool(finding.known), not finding.case, finding.size))


def inputs(finding: Finding) -> dict[str, np.ndarray]:
    return {name: array for name, array in finding.arrays.items() if name not in (GOT, EXPECTED, ALLOWED)}


def ratios(finding: Finding) -> np.ndarray | None:
    """Error over allowed error, element by element. None unless the finding compared two arrays."""
    got, expected = finding.arrays.get(GOT), finding.arrays.get(EXPECTED)
    if got is None or expected is None or got.shape != expected.shape:
        return None
    allowed = np.broadcast_to(finding.arrays.get(ALLOWED, 0.0), got.shape)
    with np.errstate(all="ignore"):
        return np.asarray(error_ratio(absolute_error(got, expected), allowed))


def worst_index(finding: Finding) -> tuple[int, ...] | None:
    if (found := ratios(finding)) is None or not found.size:
        return None
    return tuple(map(int, np.unravel_index(np.argmax(found), found.shape)))


def heat_maps(planes: Mapping[str, np.ndarray], cursor: tuple[int, int], labels: tuple[str, str]) -> bytes:
    """A PNG of 2-D arrays of one shape, round the cursor. All but the error share a colour scale."""
    from matplotlib import colormaps
    from matplotlib.colors import ListedColormap, LogNorm, Normalize
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle
    from matplotlib.ticker import FuncFormatter, MaxNLocator

    rows, columns = map(_window, cursor, next(iter(planes.values())).shape)
    shown = {name: plane[rows, columns].astype(np.float64) for name, plane in planes.items()}
    # The expected values set the scale, so that one wild element doesn't wash the rest out.
    scale = shown.get(EXPECTED, next(iter(shown.values())))
    finite = np.clip(scale[np.isfinite(scale)], -1e300, 1e300)
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    margin = (abs(low) or 1) * (low == high)
    shades = np.vstack([colormaps["Blues"](np.linspace(0.03, 0.7, 64)), colormaps["Reds"](np.linspace(0.5, 0.95, 64))])
    figure = Figure((3.3 * len(shown), 3), dpi=100, facecolor="white", layout="constrained")
    extent = (columns.start - 0.5, columns.stop - 0.5, rows.stop - 0.5, rows.start - 0.5)
    for axes, (name, cells) in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown.items(), strict=True):
        colours, norm = colormaps["viridis"].with_extremes(bad=_NOT_FINITE), Normalize(low - margin, high + margin)
        if name == ERROR:
            cells = np.clip(cells, _LEAST_RATIO, _MOST_RATIO)
            colours, norm = ListedColormap(shades), LogNorm(_LEAST_RATIO, _MOST_RATIO)
        image = axes.imshow(cells, colours, norm, aspect="auto", interpolation="nearest", extent=extent)
        for colour, width in (("white", 3.5), ("black", 1.5)):
            corner = (cursor[1] - 0.5, cursor[0] - 0.5)
            axes.add_patch(Rectangle(corner, 1, 1, fill=False, edgecolor=colour, linewidth=width, clip_on=False))
        axes.set_title(name, fontsize=11, parse_math=False)
        axes.set(xlabel=labels[1], ylabel=labels[0] if axes is figure.axes[0] else "")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        figure.colorbar(image, ax=axes, format=FuncFormatter(lambda value, _: f"{value:.4g}")).minorticks_off()
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()


def _window(centre: int, size: int) -> slice:
    start = max(0, min(centre - _MOST_CELLS // 2, size - _MOST_CELLS))
    return slice(start, min(size, start + _MOST_CELLS))
