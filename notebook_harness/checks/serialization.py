"""The `serialization` check."""

import numpy as np

from notebook_harness.checks.evidence import EXACT, Evidence, bound_on, spoken
from notebook_harness.checks.sample import Sample
from notebook_harness.checks.trial import Trial
from notebook_harness.core import storage
from notebook_harness.core.function import Function, as_layer
from notebook_harness.core.layer import Layer, Saved
from notebook_harness.core.result import Result, Table
from notebook_harness.core.runner import Runner
from notebook_harness.numerics.floats import as_type, finite, identical, is_float, rms, wide
from notebook_harness.numerics.statistics import absolute_error
from notebook_harness.numerics.tolerance import Arrays, attempt

_REPEATS = 4
_STORED_TYPES = {64: "float64", 32: "float32", 16: "float16", 8: "int8"}


def check_serialization(trial: Trial) -> Result:
    """Saved as JSON settings and safetensors weights, and loaded into a fresh object, the layer behaves identically."""
    evidence = Evidence(trial, "serialization")
    if isinstance(trial.spec.subject, Function) and not trial.spec.rebuild:
        return evidence.skip("a plain function has nothing to save")
    first_sizes: dict[str, object] = {}
    for sample in trial.samples:
        # A lost setting may matter only for small or large values. Other sizes would add nothing.
        if first_sizes.setdefault(sample.case.variant, sample.case.sizes) == sample.case.sizes:
            with evidence.watching(sample):
                _judge(sample, evidence)
    for sample in trial.samples[:1]:
        with evidence.watching(sample):
            _show_what_is_stored(sample, evidence)
    return evidence.conclude(
        f"a fresh copy loaded from what was saved gives the same outputs on {evidence.cases_compared()}"
    )


def _round_trip(sample: Sample, layer: Layer) -> Layer:
    saved = storage.load(*storage.dump(layer.save()))
    if sample.spec.rebuild is None:
        return layer.rebuilt(saved)
    fresh = as_layer(sample.spec.rebuild(), "result of rebuild")
    natural = any(weight.dtype == sample.case.dtype for weight in fresh.named_weights().values())
    return (fresh if natural else fresh.astype(sample.case.dtype)).loaded(saved)


def _judge(sample: Sample, evidence: Evidence) -> None:
    layer = sample.runners.unused(sample.case).layer  # as it was before any call moved its state
    if not sample.spec.rebuild:
        evidence.unverified += [f"serialization: {item} is not saved" for item in layer.save().unsaved]
    held = _survives(sample, layer, sample.outputs, "after saving and loading, {subject} is {pattern}", evidence)
    if held and sample.case.values == "normal" and layer.named_state():
        # State that is left out may still have its starting value, so let a call move it first.
        (used := sample.runners.unused(sample.case)).forward(sample.point)
        expected = Runner(used.layer.with_arrays({}), sample.spec, sample.case.seed).forward(sample.inputs)
        _survives(sample, used.layer, expected, "after a call, saving and loading, {subject} is {pattern}", evidence)


def _survives(sample: Sample, layer: Layer, original: Arrays, headline: str, evidence: Evidence) -> bool:
    loaded, held = Runner(_round_trip(sample, layer), sample.spec, sample.case.seed).forward(sample.inputs), True
    for name, expected in original.items():
        # A layer that doesn't repeat its own bits, through float atomics say, can't be held to them.
        exact = identical(loaded[name], expected) or (_repeats(sample, name) and not _uses_atomics(evidence))
        bound, subject = EXACT if exact else bound_on(sample, name, 2), spoken(sample, name)
        if not evidence.compare(sample, subject, loaded[name], expected, bound, "the original gives", headline):
            evidence.notes.append(f"Saved: {_inventory(layer.save())}. Something else shapes the output.")
            held = False
    return held


def _repeats(sample: Sample, name: str) -> bool:
    """On several copies, since a BLAS may round by where in memory its operands lie."""
    copies = [sample.runners.unused(sample.case) for _ in range(_REPEATS)]
    return all(identical(runner.forward(sample.point)[name], sample.outputs[name]) for runner in copies)


def _uses_atomics(evidence: Evidence) -> bool:
    return any(launch.float_atomics and launch.device == "cuda" for launch in evidence.trial.launches)


def _inventory(saved: Saved) -> str:
    return ", ".join([*saved.settings, *saved.arrays]) or "nothing"


def _show_what_is_stored(sample: Sample, evidence: Evidence) -> None:
    saved = sample.subject.layer.save()
    rows = [(name, "setting", repr(value)) for name, value in saved.settings.items()]
    rows += [(name, "array", f"{array.dtype} {array.shape}") for name, array in saved.arrays.items()]
    if rows:
        evidence.tables.append(Table("What is saved", ("name", "kind", "value"), tuple(rows)))
    if sample.subject.weights:
        columns = ("bits", "stored as", "bytes", "largest weight error", "output error, relative rms")
        rows_by_width = tuple(_at_width(sample, bits, dtype) for bits, dtype in _STORED_TYPES.items())
        evidence.tables.append(Table("Weights stored at other widths", columns, rows_by_width))


def _at_width(sample: Sample, bits: int, dtype: str) -> tuple[str, ...]:
    stored: dict[str, np.ndarray] = {}
    restored = {}
    for name, weight in sample.subject.weights.items():
        if dtype == "int8":
            scale = np.abs(finite(weight)).max(initial=0) / 127 or 1.0
            stored |= {name: np.round(finite(weight) / scale).astype(dtype), f"{name} scale": np.array(scale)}
            restored[name] = as_type(np.asarray(stored[name] * scale), weight.dtype)
        else:
            stored[name] = as_type(weight, dtype)
            restored[name] = as_type(stored[name], weight.dtype)
    outputs = attempt(sample.subject.forward, {**sample.inputs, **restored})
    moved = [
        rms(wide(outputs[n]) - wide(y)) / (rms(y) or 1)
        for n, y in sample.outputs.items()
        if n in outputs and is_float(y.dtype) and outputs[n].shape == y.shape
    ]
    broken = not outputs or any(
        np.isfinite(wide(outputs[n])).sum() < np.isfinite(wide(y)).sum() for n, y in sample.outputs.items()
    )
    worst = max(absolute_error(restored[n], w).max(initial=0) for n, w in sample.subject.weights.items())
    size = len(storage.dump(Saved({}, stored))[1])
    return (str(bits), dtype, f"{size:,}", f"{worst:.2g}", "not finite" if broken else f"{max(moved, default=0):.2g}")
