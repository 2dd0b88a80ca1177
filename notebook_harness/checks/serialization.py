"""The `serialization` check."""

import numpy as np

from notebook_harness.core import randomness, storage
from notebook_harness.core.function import Function, as_layer
from notebook_harness.core.layer import Layer, Saved
from notebook_harness.core.result import Result, Table
from notebook_harness.core.runner import Runner, attempt, call_layer
from notebook_harness.judging.bounds import bound
from notebook_harness.judging.compare import EXACT
from notebook_harness.judging.messages import spoken
from notebook_harness.judging.point import Point
from notebook_harness.judging.results import ResultBuilder
from notebook_harness.judging.validation import Validation
from notebook_harness.numerics.floats import as_type, finite, identical, is_float, rms, wide
from notebook_harness.numerics.statistics import absolute_error
from notebook_harness.numerics.tolerance import Arrays

_REPEATS = 4
_STORED_TYPES = {64: "float64", 32: "float32", 16: "float16", 8: "int8"}


def check_serialization(validation: Validation) -> Result:
    """Saved as JSON settings and safetensors weights, and loaded into a fresh object, the layer behaves identically."""
    builder = ResultBuilder(validation, "serialization")
    if isinstance(validation.spec.subject, Function) and not validation.spec.rebuild:
        return builder.skip("a plain function has nothing to save")
    first_sizes: dict[str, object] = {}
    for point in builder.each_point():
        # A lost setting may matter only for small or large values. Other sizes would add nothing.
        if first_sizes.setdefault(point.case.variant, point.case.sizes) == point.case.sizes and (
            point.effort.thorough or point.has_ordinary_values
        ):
            with builder.catching(point):
                _judge(point, builder)
    for point in [] if validation.recording else validation.points[:1]:
        with builder.catching(point):
            _show_what_is_stored(point, builder)
    return builder.conclude(
        f"a fresh copy loaded from what was saved gives the same outputs on {builder.cases_compared()}"
    )


def _round_trip(point: Point, layer: Layer) -> Layer:
    saved = storage.round_trip(call_layer(layer.save))
    with randomness.preserved():
        # Under a seed that people use, a constructor would draw the very numbers that were never saved.
        randomness.seed_globals(int(point.case.rng("rebuild").integers(2**31, 2**32)))
        if point.spec.rebuild is None:
            return call_layer(layer.rebuilt, saved)
        fresh = as_layer(call_layer(point.spec.rebuild), "result of rebuild")
    natural = any(weight.dtype == point.case.dtype for weight in fresh.named_weights().values())
    return call_layer((fresh if natural else fresh.astype(point.case.dtype)).loaded, saved)


def _judge(point: Point, builder: ResultBuilder) -> None:
    layer = point.runner.source  # as it was before any call moved its state
    if not point.spec.rebuild:
        builder.unverified += [f"serialization: {item} is not saved" for item in layer.save().unsaved]
    held = _survives(point, layer, point.outputs, "after saving and loading, {subject} is {pattern}", builder)
    if held and point.has_ordinary_values and point.effort.thorough and layer.named_state():
        # State that is left out may still have its starting value, so let a call move it first.
        (used := point.runner.unused()).forward(point.arrays)
        expected = Runner(used.layer, point.spec, point.case.seed).forward(point.inputs)
        _survives(point, used.layer, expected, "after a call, saving and loading, {subject} is {pattern}", builder)


def _survives(point: Point, layer: Layer, original: Arrays, headline: str, builder: ResultBuilder) -> bool:
    runner = Runner(_round_trip(point, layer), point.spec, point.case.seed)
    loaded, held = runner.on(runner.source).forward(point.inputs), True
    for name, expected in original.items():
        # A layer that doesn't repeat its own bits, through float atomics say, can't be held to them.
        exact = identical(loaded[name], expected) or (_repeats(point, name) and not _uses_atomics(builder))
        limit, subject = EXACT if exact else bound(point, name).times(2), spoken(name, point.arrays)
        if not builder.compare(point, subject, loaded[name], expected, limit, "the original gives", headline):
            builder.notes.append(f"Saved: {_inventory(layer.save())}. Something else shapes the output.")
            held = False
    return held


def _repeats(point: Point, name: str) -> bool:
    """On several copies, since a BLAS may round by where in memory its operands lie."""
    copies = (point.runner.unused() for _ in range(_REPEATS))
    return all(identical(runner.forward(point.arrays)[name], point.outputs[name]) for runner in copies)


def _uses_atomics(builder: ResultBuilder) -> bool:
    return any(launch.float_atomics and launch.device == "cuda" for launch in builder.validation.launches)


def _inventory(saved: Saved) -> str:
    return ", ".join([*saved.settings, *saved.arrays]) or "nothing"


def _show_what_is_stored(point: Point, builder: ResultBuilder) -> None:
    saved = point.runner.source.save()
    rows = [(name, "setting", repr(value)) for name, value in saved.settings.items()]
    rows += [(name, "array", f"{array.dtype} {array.shape}") for name, array in saved.arrays.items()]
    if rows:
        builder.tables.append(Table("What is saved", ("name", "kind", "value"), tuple(rows)))
    if point.runner.weights and point.effort.thorough:
        columns = ("bits", "stored as", "bytes", "largest weight error", "output error, relative rms")
        rows_by_width = tuple(_at_width(point, bits, dtype) for bits, dtype in _STORED_TYPES.items())
        builder.tables.append(Table("Weights stored at other widths", columns, rows_by_width))


def _at_width(point: Point, bits: int, dtype: str) -> tuple[str, ...]:
    stored: dict[str, np.ndarray] = {}
    restored = {}
    for name, weight in point.runner.weights.items():
        if dtype == "int8":
            scale = np.abs(finite(weight)).max(initial=0) / 127 or 1.0
            stored |= {name: np.round(finite(weight) / scale).astype(dtype), f"{name} scale": np.array(scale)}
            restored[name] = as_type(np.asarray(stored[name] * scale), weight.dtype)
        else:
            stored[name] = as_type(weight, dtype)
            restored[name] = as_type(stored[name], weight.dtype)
    outputs = attempt(point.runner.forward, {**point.inputs, **restored})
    moved = [
        rms(wide(outputs[n]) - wide(y)) / (rms(y) or 1)
        for n, y in point.outputs.items()
        if n in outputs and is_float(y.dtype) and outputs[n].shape == y.shape
    ]
    broken = not outputs or any(
        np.isfinite(wide(outputs[n])).sum() < np.isfinite(wide(y)).sum() for n, y in point.outputs.items()
    )
    worst = max(absolute_error(restored[n], w).max(initial=0) for n, w in point.runner.weights.items())
    size = len(storage.dump(Saved({}, stored))[1])
    return (str(bits), dtype, f"{size:,}", f"{worst:.2g}", "not finite" if broken else f"{max(moved, default=0):.2g}")
