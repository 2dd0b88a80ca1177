"""Plots over the last runs."""

from collections.abc import Callable, Iterator, Sequence

from notebook_harness.core.result import Plot, Series
from notebook_harness.runs.nightly.changes import Change, Kind
from notebook_harness.runs.nightly.digest import LayerDigest, RunDigest

_LINES = 6


def trends(history: Sequence[RunDigest], changes: Sequence[Change]) -> Iterator[Plot]:
    if len(history) < 2:
        return
    numbers, now = tuple(float(run.number) for run in history), history[-1]
    counts = [
        Series(label, numbers, tuple(float(sum(layer.ok == ok for layer in run.layers.values())) for run in history))
        for label, ok in (("ok", True), ("not ok", False))
    ]
    yield Plot("Layers, run by run.", "run", "layers", tuple(counts))

    def chosen(kind: Kind, measure: Callable[[LayerDigest], float | None]) -> list[str]:
        """The layers that changed in this way, then those that measure highest."""
        changed = {change.target for change in changes if change.kind == kind}
        measured = {target: value for target, layer in now.layers.items() if (value := measure(layer))}
        return sorted(measured, key=lambda target: (target not in changed, -measured[target]))[:_LINES]

    def series(target: str, measure: Callable[[LayerDigest, LayerDigest], float | None]) -> Series:
        latest = now.layers[target]
        runs = [run for run in history if target in run.layers]
        points = {float(run.number): value for run in runs if (value := measure(run.layers[target], latest))}
        return Series(latest.name, tuple(points), tuple(points.values()))

    if errors := [series(target, lambda layer, _: layer.error) for target in chosen(Kind.ERROR, lambda x: x.error)]:
        caption = "The worst error among each layer's passing checks: layers whose error grew, then the largest."
        yield Plot(caption, "run", "error ÷ allowed error", tuple(errors), log_y=True)
    if times := [series(target, _milliseconds) for target in chosen(Kind.SLOWER, lambda x: _milliseconds(x, x))]:
        caption = "Each layer's slowest timed call, on this run's device: layers that slowed, then the slowest."
        yield Plot(caption, "run", "milliseconds", tuple(times), log_y=True)


def _milliseconds(layer: LayerDigest, latest: LayerDigest) -> float | None:
    own = [label for label in latest.times if not label.startswith("reference ")]
    label = max(own, key=lambda label: latest.times[label].median, default="")
    return layer.times[label].median * 1e3 if label in layer.times and layer.processor == latest.processor else None
