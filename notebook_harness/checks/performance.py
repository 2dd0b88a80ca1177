"""The `performance` check."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from notebook_harness.core import nests
from notebook_harness.core.case import Case
from notebook_harness.core.inputs import BATCH, Sizes
from notebook_harness.core.layer import Layer, Part
from notebook_harness.core.result import Plot, Result, Series, Table, Timing
from notebook_harness.core.runner import named_outputs, upstream_for
from notebook_harness.core.sizes import elements
from notebook_harness.core.spec import Spec
from notebook_harness.cuda import gpu, session
from notebook_harness.judging.messages import left_to_others
from notebook_harness.judging.point import Point
from notebook_harness.judging.results import ResultBuilder
from notebook_harness.judging.stopwatch import Reading, is_by_events, measure
from notebook_harness.judging.validation import Validation
from notebook_harness.numerics.floats import is_float

#: Elements over all inputs that sizes grow to, by where the layer's kernels run, if it has any.
_ELEMENTS = {"": 2**15, "emulator": 2**12, "cuda": 2**22}
#: Counted bytes and flops after which no larger size is tried, since each size is emulated once.
_WORK = {"": 0, "emulator": 2**20, "cuda": 2**26}
_SIZES_SHOWN, _PARTS_SHOWN, _LINES_SHOWN = 4, 40, 3

#: Gives a layer with fresh positional and keyword arguments.
Prepare = Callable[[], tuple[Layer, tuple, dict[str, Any]]]


@dataclass(frozen=True)
class _Row:
    """One pass of one layer, or of one part, at one size."""

    label: str
    subject: str
    elements: int
    #: Bytes in the arrays that it must read and write at least once.
    needed: int
    reading: Reading


def check_performance(validation: Validation) -> Result:
    """Forward and backward time as sizes grow, beside the reference, and for each part. Kernels on the
    emulator are counted, never timed. This informs, and doesn't judge."""
    builder = ResultBuilder(validation, "performance")
    if not validation.cases:
        return builder.skip("an edge case isn't measured")
    rows, launches = list[_Row](), list[session.LaunchRecord]()
    point = validation.point(validation.cases[0])
    try:
        with session.using(log=launches):
            point.runner.forward(point.arrays)
    except (Exception, SystemExit) as error:
        return builder.skip(left_to_others(error))
    device = launches[0].device if launches else ""
    with session.using(log=[]):
        for sizes in [point.case.sizes] if validation.spec.case else _ladder(point.spec, point.case.sizes, device):
            try:
                larger = validation.point(replace(point.case, sizes=sizes))
                measured = _measure_whole(larger)
            except (Exception, SystemExit) as error:
                builder.notes.append(f"At {_spelt(sizes)}, {left_to_others(error)}.")
                break
            rows, point = rows + measured, larger
            if max(row.reading.total("bytes_moved") + row.reading.total("flops") for row in measured) > _WORK[device]:
                break
        parts = _measure_parts(point, builder) if rows else []
    if not rows:
        return builder.skip("the layer raised, which is for the other checks to judge")
    _show(builder, rows, parts, point.case)
    timings = tuple(row.reading.timing for row in (*rows, *parts) if row.reading.timing)
    return replace(builder.inform(_headline(rows)), timings=timings)


def _ladder(spec: Spec, start: Sizes, device: str) -> list[Sizes]:
    """A few sizes that the spec allows. All axes double together while they can, then one at a time."""

    def grown(name: str, size: int) -> int:
        listed = spec.allowed_sizes.get(name)
        return next((other for other in listed if other >= 2 * size), max(listed)) if listed else 2 * size

    def fits(sizes: Sizes) -> bool:
        return sizes != ladder[-1] and spec.allows(sizes) and elements(spec, sizes) <= _ELEMENTS[device]

    ladder = [start]
    for _ in range(_ELEMENTS[device].bit_length()):  # a size may be only a bound, and add no elements
        doubled = {name: grown(name, size) for name, size in ladder[-1].items()}
        options = [doubled, *({**ladder[-1], name: size} for name, size in doubled.items())]
        ladder += list(filter(fits, options))[:1]
    if len(ladder) < _SIZES_SHOWN and start.get(BATCH, 1) > 1 and spec.allows(single := {**start, BATCH: 1}):
        ladder.insert(0, single)
    return [ladder[i] for i in np.unique(np.linspace(0, len(ladder) - 1, _SIZES_SHOWN).round().astype(int))]


def _forward(prepare: Prepare) -> Callable[[], Any]:
    layer, inputs, keywords = prepare()
    return functools.partial(layer.forward, *inputs, **keywords)


def _backward(prepare: Prepare) -> Callable[[], Any]:
    layer, inputs, keywords = prepare()
    returned, pullback = layer.vjp(*inputs, **keywords)
    outputs, rng = named_outputs(returned), np.random.default_rng(0)
    upstream = upstream_for(outputs, {name: rng.standard_normal(y.shape) for name, y in outputs.items()})
    grads = tuple(map(upstream.get, outputs))
    return functools.partial(pullback, grads if isinstance(returned, tuple | list) else grads[0])


def _measure_passes(prepare: Prepare, label: str, case: Case, with_backward: bool, part: str = "") -> list[_Row]:
    layer, inputs, keywords = prepare()
    arguments = list(nests.leaves((inputs, keywords)).values())
    elements = sum(argument.size for argument in arguments)
    read = sum(array.nbytes for array in (*arguments, *layer.named_weights().values()))
    outputs = named_outputs(layer.forward(*inputs, **keywords)).values()
    written = sum(output.nbytes for output in outputs)
    passes = {"forward": (_forward, read + written)}
    if with_backward and layer.has_backward() and any(is_float(output.dtype) for output in outputs):
        passes["backward"] = (_backward, 2 * read + written)
    timed = functools.partial(measure, case=case.id, part=part, accelerator=layer.accelerator_name())
    return [
        _Row(label, subject, elements, needed, timed(functools.partial(ready, prepare), subject))
        for subject, (ready, needed) in passes.items()
    ]


def _measure_whole(point: Point) -> list[_Row]:
    label, prepare = _spelt(point.case.sizes), functools.partial(point.runner.prepare, point.arrays)
    rows = _measure_passes(
        prepare, label, point.case, any(a.grad for a in point.spec.arguments.values()) or bool(point.runner.weights)
    )
    if point.has_independent_reference and (reference := point.reference):
        ready = functools.partial(_forward, functools.partial(reference.runner.prepare, reference.arrays))
        reading = measure(ready, "reference", point.case.id, accelerator=reference.runner.layer.accelerator_name())
        rows.append(_Row(label, "reference", point.size, 0, Reading(reading.timing, ())))
    return rows


def _measure_parts(point: Point, builder: ResultBuilder) -> list[_Row]:
    def prepare(part: Part) -> tuple[Layer, tuple, dict[str, Any]]:
        if isinstance(part.inputs, Mapping):
            return part.layer, (), {name: np.array(x) for name, x in part.inputs.items()}
        return part.layer, tuple(map(np.array, part.inputs)), {}

    rows: list[_Row] = []
    try:
        layer, inputs, keywords = point.runner.prepare(point.arrays)
        parts = layer.parts(*inputs, **keywords)
        for part in parts[:_PARTS_SHOWN] if len(parts) > 1 else []:
            ready = functools.partial(prepare, part)
            rows += _measure_passes(ready, part.name, point.case, layer.has_backward(), part.name)
    except (Exception, SystemExit) as error:
        builder.notes.append(f"Not every part could be run alone: {type(error).__name__}: {error}")
        return rows
    if len(parts) > _PARTS_SHOWN:
        builder.notes.append(f"Only the first {_PARTS_SHOWN} of {len(parts)} parts are measured.")
    return rows


def _spelt(sizes: Sizes) -> str:
    return " ".join(f"{name}={size}" for name, size in sizes.items()) or "the given shapes"


def _scaled(value: float, units: tuple[str, ...]) -> str:
    power = int(np.clip(np.log10(max(value, 1) * 1.0005) // 3, 0, len(units) - 1))
    return (
        f"{value / 1000**power:.3g} {units[power]}".strip() if value < 1000 ** len(units) else f"{value:.3g} {units[0]}"
    )


def _duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "µs", "ms", "s")) if seconds < 1000 else f"{seconds:.0f} s"


def _bytes(count: int) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB"))


def _count(count: int) -> str:
    return _scaled(count, ("", "k", "M", "G"))


def _timed(rows: Iterable[_Row]) -> list[tuple[_Row, Timing]]:
    return [(row, row.reading.timing) for row in rows if row.reading.timing]


def _headline(rows: list[_Row]) -> str:
    last = [row for row in rows if row.label == rows[-1].label]
    if not last[0].reading.timing:
        counts = (
            f"{_bytes(last[0].reading.total('bytes_moved'))} and does {_count(last[0].reading.total('flops'))} flops"
        )
        return f"not timed, since the kernels ran on the emulator; at {last[0].label}, forward moves {counts}"
    times = (f"{row.subject} {_duration(timing.median)} on the {timing.device}" for row, timing in _timed(last))
    return f"at {last[0].label}: {', '.join(times)}"


def _show(builder: ResultBuilder, rows: list[_Row], parts: list[_Row], largest: Case) -> None:
    builder.plots += _plots(rows)
    of_parts = f" of each part, at {_spelt(largest.sizes)}"
    for listed, first, suffix in ((rows, "sizes", ""), (parts, "part", of_parts)):
        tables = [_counters_table(listed, first, suffix), _time_table(listed, first, suffix)]
        builder.tables += [table for table in (tables[::-1] if rows[0].reading.timing else tables) if table.rows]
    builder.tables += [
        table for table in [_lines_table([row for row in rows if row.label == rows[-1].label])] if table.rows
    ]
    if any(is_by_events(timing) for _, timing in _timed(rows)):
        builder.notes.append(
            "GPU times add up the kernels' events, each from a cold cache. Copies and Python are left out."
        )


def _plots(rows: list[_Row]) -> list[Plot]:
    def plot(title: str, unit: str, chosen: Iterable[tuple[str, _Row, float]]) -> Plot:
        points: dict[str, dict[int, float]] = {}
        for label, row, value in filter(lambda item: item[2] > 0, chosen):
            points.setdefault(label, {})[row.elements] = value
        series = tuple(
            Series(label, tuple(line), tuple(line.values())) for label, line in points.items() if len(line) > 1
        )
        return Plot(title, "elements in the inputs", unit, series, True, True, "How the cost grows with size.")

    if rows[0].reading.timing:
        plots = [plot("median time", "µs", ((f"{r.subject}, {t.device}", r, 1e6 * t.median) for r, t in _timed(rows)))]
    else:
        kinds = (("global memory traffic", "bytes", "bytes_moved"), ("arithmetic", "flops", "flops"))
        plots = [
            plot(title, unit, ((r.subject, r, r.reading.total(name)) for r in rows)) for title, unit, name in kinds
        ]
    return [one for one in plots if one.series]


def _time_table(rows: list[_Row], first: str, suffix: str) -> Table:
    timed = _timed(rows)
    on_gpu = any(is_by_events(timing) for _, timing in timed)
    cells = []
    for row, timing in timed:
        figures = (_duration(timing.median), _duration(timing.spread), str(timing.repeats))
        cells.append((row.label, row.subject, timing.device, *figures, *(_shares(row, timing) if on_gpu else ())))
    columns = (
        first,
        "pass",
        "device",
        "median",
        "spread",
        "repeats",
        *(("of bandwidth", "of float32 peak") if on_gpu else ()),
    )
    only_reference = all(row.subject == "reference" for row, _ in timed)
    return Table("Time of the float64 reference alone" if only_reference else f"Time{suffix}", columns, tuple(cells))


def _shares(row: _Row, timing: Timing) -> tuple[str, str]:
    if not (is_by_events(timing) and timing.median and row.needed):
        return "–", "–"
    limits = gpu.limits()
    peak = f"{row.reading.total('flops') / timing.median / limits.flops:.1%}" if row.reading.counters else "–"
    return f"{row.needed / timing.median / limits.bandwidth:.1%}", peak


def _counters_table(rows: list[_Row], first: str, suffix: str) -> Table:
    cells = []
    for row in filter(lambda row: row.reading.counters, rows):
        total = row.reading.total
        traffic = (_bytes(total("bytes_moved")), _bytes(row.needed), _count(total("flops")))
        access = (f"{total('sectors') / max(total('requests'), 1):.1f}", _count(total("bank_conflicts")))
        cells.append((row.label, row.subject, str(len(row.reading.counters)), *traffic, *access))
    columns = (first, "pass", "launches", "moved", "arrays' size", "flops", "sectors per request", "bank conflicts")
    return Table(f"The emulator's counts{suffix}", columns, tuple(cells))


def _lines_table(rows: list[_Row]) -> Table:
    """The source lines with the most sectors, and the one with the most bank conflicts, over all launches."""
    totals: dict[tuple[str, str], np.ndarray] = {}
    for line in (line for row in rows for counters in row.reading.counters for line in counters.lines):
        key = (line.place, line.text)
        totals[key] = totals.get(key, 0) + np.array([line.sectors, line.requests, line.bank_conflicts])
    busiest = dict(sorted(totals.items(), key=lambda item: -item[1][0])[:_LINES_SHOWN])
    busiest |= sorted(totals.items(), key=lambda item: -item[1][2])[:1]
    cells = tuple(
        (*key, _count(sectors), f"{sectors / max(requests, 1):.1f}", _count(conflicts))
        for key, (sectors, requests, conflicts) in busiest.items()
        if sectors or conflicts
    )
    columns = ("line", "source", "sectors", "sectors per request", "bank conflicts")
    return Table(f"The lines with the most memory traffic, at {rows[0].label}", columns, cells)
