"""The wider sweep of a model's layers: drawn values on small inputs, shared by layers that are alike."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from notebook_harness.core import sweep
from notebook_harness.core.case import Case
from notebook_harness.core.inputs import BATCH, Input, Sizes
from notebook_harness.core.result import Result, Status
from notebook_harness.core.runner import attempt
from notebook_harness.cuda import session
from notebook_harness.judging import progress
from notebook_harness.judging.batch_axes import Axes
from notebook_harness.judging.effort import QUICK
from notebook_harness.judging.point import Point
from notebook_harness.judging.validation import Recording, Validation
from notebook_harness.validation.models.recorded import SMALL, as_a_part, skipped, variable
from notebook_harness.validation.running import run_check

#: Axes are cut to these sizes, which differ so that swapped axes show.
_SMALL_SIZES = (5, 3, 7, 6, 4)
_BATCHES = (1, 3)
#: A plain layer that is too large for the full sweep gets these values, if it has no more weights than this.
_VALUES, _MOST_WEIGHTS = ("normal", "negative", "scale0.01"), 2**24
#: A block's parts get every kind of values, so a few are enough for the code that joins them.
_BLOCK_VALUES = ("normal", "ties", "scale0.01", "scale10", "scale100", "offset+10", "offset+1000")
_TOO_LARGE = "it is too large for the full sweep"
_FAULTS = (Status.FAILED, Status.CRASHED)


class Sweeps:
    def __init__(self) -> None:
        self._clean: dict[Hashable, tuple[str, dict[str, Result]]] = {}

    def results(
        self, name: str, real: Point, fingerprint: Hashable, checks: Sequence[str], plain: bool
    ) -> dict[str, Result]:
        """A block is not `plain`. Only a clean sweep is shared, so no layer is blamed for another's fault."""
        weights = sum(weight.size for weight in real.runner.weights.values())
        if not checks:
            return {}
        if weights > _MOST_WEIGHTS:
            return {checks[0]: skipped(checks[0], _TOO_LARGE)}
        small = _shrunk(real)
        key = (fingerprint, *((x.shape, x.dtype) for x in small.values()), *checks)
        if key in self._clean:
            first, found = self._clean[key]
            return {c: replace(r, message=f"{r.message}, shared with {first}", seconds=0) for c, r in found.items()}
        full = weights + sum(x.size for x in small.values()) <= SMALL
        with progress.listening(progress.Listener()):  # a crash journal would take these results for the model's
            found = _swept(real, small, checks, full, plain)
        if not any(result.status in _FAULTS for result in found.values()):
            self._clean[key] = name, found
        return found


def _swept(
    real: Point, small: Mapping[str, np.ndarray], checks: Sequence[str], full: bool, plain: bool
) -> dict[str, Result]:
    axes = _batch_axes(real)
    inputs = {
        key: _drawn(real, name, small[name], axes.get(name, ()))
        for key, name in zip(real.spec.keywords, small, strict=True)
    }
    spec = replace(real.spec, inputs=inputs, case=None, dims={BATCH: _BATCHES} if axes else {}, batched=bool(axes))
    # Weights that are all zeros, as an adapter's start out, hide what lies behind them.
    hidden = not full and sweep.plainest(spec).random_weights
    if not full:
        sizes, dtype = dict.fromkeys(spec.size_names, _BATCHES[-1]), real.case.dtype
        kinds = list(_VALUES if plain else ["normal"] if hidden else [])
        kinds += [] if plain and spec.subject.is_stock() else [real.case.loud_values]
        spec = replace(spec, cases=[Case(sizes, dtype, values, hidden).id for values in kinds])
    if full and not plain:
        spec = replace(spec, cases=[case.id for case in sweep.cases(spec) if case.values in _BLOCK_VALUES])
    if not any(argument.grad for argument in inputs.values()):  # then the kinds of values are all the same
        spec = replace(spec, cases=[case.id for case in sweep.cases(spec) if case.values == "normal"] or spec.cases)
    reference = real.copies.reference
    validation = Validation(
        spec,
        recording=None if full else Recording(QUICK, None, reference.eps if reference else None),
        whole=full and plain and not spec.subject.is_stock(),
    )
    validation.run_check, found = run_check if full else None, {}
    with session.using(log=validation.launches):
        for check in checks:
            one_case = not full and check not in ("reference", "differential")
            if full or (check != "layout" if plain else check == "reference" or (hidden and check == "differential")):
                result = run_check(check, validation.narrowed(validation.cases[:1]) if one_case else validation)
                lines = [line for line in result.message.splitlines() if not line.strip().startswith("rerun:")]
                found[check] = as_a_part(replace(result, message="\n".join(lines)))
    validation.close()
    for check in [] if full else [check for check in checks if check not in found][:1]:
        found[check] = skipped(check, _TOO_LARGE)
    return found


def joined(real: Result | None, swept: Result | None) -> Result | None:
    """One result from those on real and on drawn inputs. A sweep that could compare nothing adds nothing."""
    if swept is None or swept.status not in (Status.PASSED, *_FAULTS):
        gaps = (f"drawn inputs, in some checks: {_TOO_LARGE}",) if swept and swept.message == _TOO_LARGE else ()
        found = real or (swept and Result(swept.check, Status.SKIPPED, swept.message))
        return found and replace(found, unverified=(*found.unverified, *gaps))
    real = real and replace(real, limits=real.limits or swept.limits)
    seconds = swept.seconds + (real.seconds if real else 0)
    drawn = replace(swept, message=f"on drawn inputs, {swept.message}", seconds=seconds, notes=(), unverified=())
    if real is None or (swept.status in _FAULTS and not real.status.is_failure):
        return drawn
    if real.status == Status.SKIPPED:
        return replace(drawn, unverified=real.unverified)
    if real.status == Status.PASSED or swept.status in _FAULTS:
        return replace(
            real, message=f"{real.message}\n{drawn.message}", seconds=seconds, excused=real.excused + swept.excused
        )
    return replace(real, seconds=seconds)


def _batch_axes(real: Point) -> Mapping[str, Axes]:
    """Empty unless the batch can take any size, along axes of its own."""
    batching = real.recorded_batching
    if batching is None or not batching.resizable or batching.opaque:
        return {}
    unfolded = all(
        real.inputs[name].shape[a.index] == batching.size for name, axes in batching.inputs.items() for a in axes
    )
    return batching.inputs if unfolded else {}


def _drawn(real: Point, name: str, example: np.ndarray, axes: Axes) -> Input:
    """Integers, masks and settings have rules that can't be guessed, so they keep their real values."""
    indices = [axis.index for axis in axes]
    shape = tuple(BATCH if index in indices else size for index, size in enumerate(example.shape))
    if name in variable(real.inputs):
        return Input(shape, example.dtype)

    def repeated(_: np.random.Generator, sizes: Sizes) -> np.ndarray:
        return functools.reduce(lambda x, axis: np.take(x, range(sizes[BATCH]), axis, mode="wrap"), indices, example)

    return Input(shape, example.dtype, make=repeated, grad=False)


def _shrunk(real: Point) -> dict[str, np.ndarray]:
    """Cuts each size in turn, in every input that has it, and keeps the cuts that the layer accepts."""
    batch = real.recorded_batching.inputs if real.recorded_batching else {}
    fixed = {(name, axis.index) for name, axes in batch.items() for axis in axes}
    inputs, runner = real.inputs, real.runner.unused()
    first = next(iter(inputs))
    for axis, small in zip(reversed(range(inputs[first].ndim)), _SMALL_SIZES, strict=False):
        size = inputs[first].shape[axis]
        if size <= small or (first, axis) in fixed:
            continue
        cut = {}
        for name, x in inputs.items():
            same = [
                n == size and (name, i) not in fixed and (name != first or i == axis) for i, n in enumerate(x.shape)
            ]
            cut[name] = x[(*(slice(small if is_cut else None) for is_cut in same), ...)]
        with session.using(log=None):
            inputs = cut if attempt(runner.forward, cut) else inputs
    return {name: np.array(x, order="C") for name, x in inputs.items()}
