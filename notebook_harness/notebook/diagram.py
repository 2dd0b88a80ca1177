"""A graph's diagram, which flows downwards."""

import itertools
from collections.abc import Collection, Sequence

from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path

from notebook_harness.core.result import Box

#: In inches: a box, the cell that holds it, and the gap between two arrows that run side by side.
_BOX, _CELL, _LANE = (2.3, 0.3), (2.6, 0.47), 0.11
_LONGEST_TEXT = 32
_INK, _RED = "#59636e", "#c62828"


def _ranks(boxes: Sequence[Box]) -> dict[str, int]:
    """A box lies one row below its lowest source, and an input just above its first use."""
    ranks: dict[str, int] = {}
    for box in boxes:
        ranks[box.name] = max((ranks[source] + 1 for source in box.sources), default=0)
    for box in boxes:
        if not box.sources:
            ranks[box.name] = min((ranks[user.name] - 1 for user in boxes if box.name in user.sources), default=0)
    return ranks


def _places(boxes: Sequence[Box], ranks: dict[str, int]) -> dict[str, tuple[float, float]]:
    """The boxes' centres. A box keeps near the sources just above it, and rows don't overlap."""
    places: dict[str, tuple[float, float]] = {}
    for rank, group in itertools.groupby(sorted(boxes, key=lambda box: ranks[box.name]), lambda box: ranks[box.name]):
        wishes = {}
        for box in group:
            above = [places[source][0] for source in box.sources if ranks[source] == rank - 1]
            wishes[box.name] = sum(above) / len(above) if above else 0.0
        row, xs = sorted(wishes, key=wishes.__getitem__), list[float]()
        for name in row:
            xs.append(max(wishes[name], xs[-1] + _CELL[0]) if xs else wishes[name])
        shift = (sum(wishes.values()) - sum(xs)) / len(xs)
        places |= {name: (x + shift, -rank * _CELL[1]) for name, x in zip(row, xs, strict=True)}
    return places


def _route(start: tuple[float, float], end: tuple[float, float], others: Collection, lanes: list) -> list:
    """Straight to the next row. Further down, through the nearest lane that no box or arrow has taken."""
    (x0, y0), (x1, y1), half = start, end, _BOX[1] / 2
    passed = [x for x, y in others if y1 < y < y0]
    if not passed:
        return [(x0, y0 - half), (x1 + (x0 - x1) * 0.15, y1 + half)]
    taken = [x for x, top, bottom in lanes if bottom <= y0 and y1 <= top]
    tries = (x0 + sign * step * _LANE for step in itertools.count() for sign in (1, -1))
    lane = next(
        x
        for x in tries
        if all(abs(x - box) > _BOX[0] / 2 + 0.9 * _LANE for box in passed)
        and all(abs(x - t) > 0.9 * _LANE for t in taken)
    )
    lanes.append((lane, y0, y1))

    def towards(x: float, y: float, down: int) -> list:
        if abs(lane - x) < _BOX[0] / 2:
            return [(lane, y - down * half)]
        side = x + _BOX[0] / 2 * (1 if lane > x else -1)
        if not any(
            oy == y and min(side, lane) - _BOX[0] / 2 < ox < max(side, lane) + _BOX[0] / 2
            for ox, oy in others
            if ox != x
        ):
            return [(side, y - down * half / 2), (lane, y - down * half / 2)]
        return [(x + (side - x) * 0.7, y - down * half), (lane, y - down * (_CELL[1] - half))]

    return [*towards(x0, y0, 1), *towards(x1, y1, -1)[::-1]]


def diagram(boxes: Sequence[Box], broken: Collection[str] = ()) -> Figure:
    places, lanes = _places(boxes, _ranks(boxes)), list[tuple[float, float, float]]()
    routes = [_route(places[s], places[box.name], places.values(), lanes) for box in boxes for s in box.sources]
    xs = [x + side * _CELL[0] / 2 for x, _ in places.values() for side in (-1, 1)]
    xs += [x + side * _LANE for x, _, _ in lanes for side in (-1, 1)]
    top, bottom = _CELL[1] / 2, min(y for _, y in places.values()) - _CELL[1] / 2
    figure = Figure((max(xs) - min(xs), top - bottom), dpi=100, facecolor="white")
    axes = figure.add_axes((0, 0, 1, 1), xlim=(min(xs), max(xs)), ylim=(bottom, top))
    axes.set_axis_off()
    for route in routes:
        axes.add_artist(
            FancyArrowPatch(path=Path(route), arrowstyle="-|>", mutation_scale=8, color=_INK, linewidth=0.9)
        )
    for box in boxes:
        (x, y), is_broken = places[box.name], box.name in broken
        fill = "#fdf0f0" if is_broken else "#e8f1fa" if box.label else "white"
        shape = FancyBboxPatch((x - _BOX[0] / 2, y - _BOX[1] / 2), *_BOX, "round,pad=0,rounding_size=0.06")
        shape.set(facecolor=fill, edgecolor=_RED if is_broken else _INK, linewidth=2 if box.is_output else 0.9)
        axes.add_artist(shape)
        text = "✗ " * is_broken + (f"{box.name}: {box.label}" if box.label else box.name)
        text = text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 1]}…"
        axes.text(
            x,
            y,
            text,
            ha="center",
            va="center_baseline",
            size=9,
            color=_RED if is_broken else "black",
            parse_math=False,
        )
    return figure
