"""The wider sweep of a model's plain layers: drawn values on small inputs, shared by layers that are alike."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from notebook_harness.adapters.batching import BatchAxis, Batching
from notebook_harness.checks import progress
from notebook_harness.core import values
from notebook_harness.core.case import Case
from notebook_harness.core.inputs import BATCH, Input, Sizes
from notebook_harness.core.result import Result, Status
from notebook_harness.core.spec import Spec
from notebook_harness.cuda import session
from notebook_harness.numerics.tolerance import attempt
from notebook_harness.validation.models.spot import Spot
from notebook_harness.validation.validate import run

#: Axes are cut to these sizes, which differ so that swapped axes show.
_SMALL_SIZES = (5, 3, 7, 6, 4)
_BATCHES = (1, 3)
#: The full sweep makes about a thousand calls, so it takes layers up to this many weights and input elements.
_MOST_ELEMENTS = 2**15
#: A larger layer gets its real inputs' checks again, on these values.
_VALUES = ("normal", "negative", "scale0.01")
_MOST_WEIGHTS = 2**24
_FAULTS = (Status.FAILED, Status.CRASHED)


class Sweeps:
    def __init__(self, examiners: Mapping[str, Callable[[Spot], str]]) -> None:
        self._examiners = examiners
        self._clean: dict[Hashable, tuple[str, dict[str, Result]]] = {}

    def results(self, name: str, spot: Spot, fingerprint: Hashable, checks: Sequence[str]) -> dict[str, Result]:
        """Only a sweep that found nothing is shared, so no layer is blamed for another's fault."""
        if not checks:
            return {}
        if sum(weight.size for weight in spot.weights.values()) > _MOST_WEIGHTS:
            why = "it is too large to sweep"
            return {checks[0]: Result(checks[0], Status.SKIPPED, why, notes=(f"{name} is too large to sweep.",))}
        small = _shrunk(spot)
        key = (fingerprint, *((x.shape, x.dtype) for x in small.inputs.values()), *checks)
        if key in self._clean:
            first, found = self._clean[key]
            return {c: replace(r, message=f"{r.message}, shared with {first}", seconds=0) for c, r in found.items()}
        size = sum(array.size for array in (*small.inputs.values(), *spot.weights.values()))
        found = _full(small, checks) if size <= _MOST_ELEMENTS else self._light(small, checks)
        if not any(result.status in _FAULTS for result in found.values()):
            self._clean[key] = name, found
        return found

    def _light(self, small: Spot, checks: Sequence[str]) -> dict[str, Result]:
        spec, found = Spec(small.source, [_drawn(small, name) for name in small.inputs]), dict[str, Result]()
        size = small.batching.size if isinstance(small.batching, Batching) else 0
        for kind in _VALUES:
            case = Case(
                dict.fromkeys(spec.size_names, size), (_dtypes(small) or spec.tested_dtypes)[0], kind, seed=small.seed
            )
            drawn = small.with_inputs(dict(zip(small.inputs, values.draw_inputs(spec, case).values(), strict=True)))
            if not drawn.expected or not all(np.isfinite(y).all() for y in drawn.expected.values()):
                continue  # outside the layer's domain
            for check in filter(self._examiners.__contains__, checks):
                if check in found and (found[check].status in _FAULTS or check not in ("reference", "differential")):
                    continue
                result = drawn.conclude(check, self._examiners[check])
                message = f"{result.message}\n  values: {kind}" if result.status in _FAULTS else "3 kinds of values"
                seconds = result.seconds + (found[check].seconds if check in found else 0)
                found[check] = replace(result, message=message, seconds=seconds)
        return found


def joined(real: Result | None, swept: Result | None) -> Result | None:
    """One result from those on real and on drawn inputs. A sweep that could compare nothing adds nothing."""
    if swept is None or swept.status not in (Status.PASSED, *_FAULTS):
        if real:
            return replace(real, notes=swept.notes) if swept and swept.status == Status.SKIPPED else real
        return swept and Result(swept.check, Status.SKIPPED, swept.message)
    worst = tuple(sorted(swept.comparisons, key=lambda c: (not c.is_blind, c.ratio))[-1:])
    drawn = Result(swept.check, swept.status, f"on drawn inputs, {swept.message}", comparisons=worst)
    drawn = replace(drawn, findings=swept.findings[:1], seconds=swept.seconds + (real.seconds if real else 0))
    if real is None or (swept.status in _FAULTS and not real.status.is_failure):
        return drawn
    if real.status == Status.SKIPPED:
        return replace(drawn, unverified=real.unverified)
    if real.status == Status.PASSED or swept.status in _FAULTS:
        return replace(real, message=f"{real.message}\n{drawn.message}", seconds=drawn.seconds)
    return replace(real, seconds=drawn.seconds)


def _full(small: Spot, checks: Sequence[str]) -> dict[str, Result]:
    inputs = [_drawn(small, name) for name in small.inputs]
    batched = any(BATCH in argument.shape for argument in inputs)
    spec = Spec(
        small.source,
        inputs,
        dims={BATCH: _BATCHES} if batched else {},
        batched=batched,
        dtypes=_dtypes(small),
        precision=small.precision,
        tolerance=small.tolerance,
        seed=small.seed,
        checks=checks,
        overwrites=[number for number, name in enumerate(small.inputs) if name in small.overwrites],
    )
    with progress.listening(progress.Listener()):  # a crash journal would take these results for the model's
        results = run(spec, session.current().device).results
    return {r.check: replace(r, message="\n".join(_without_rerun(r.message))) for r in results}


def _dtypes(spot: Spot) -> list[str] | None:
    return [spot.inputs[name].dtype.name for name in spot.variable[:1]] or None


def _without_rerun(message: str) -> list[str]:
    return [line for line in message.splitlines() if not line.strip().startswith("rerun:")]


def _batch_axes(spot: Spot) -> dict[str, tuple[BatchAxis, ...]]:
    """Empty unless the batch can take any size, along axes of its own."""
    batching = spot.batching
    if not isinstance(batching, Batching) or not batching.resizable or batching.opaque:
        return {}
    axes = dict(zip(spot.inputs, batching.inputs, strict=True))
    unfolded = all(spot.inputs[name].shape[a.axis] == batching.size for name in axes for a in axes[name])
    return axes if unfolded else {}


def _drawn(spot: Spot, name: str) -> Input:
    """Integers and masks have rules that can't be guessed, so they keep their real values."""
    example, axes = spot.inputs[name], [found.axis for found in _batch_axes(spot).get(name, ())]
    shape = tuple(BATCH if axis in axes else size for axis, size in enumerate(example.shape))
    if name in spot.variable:
        return Input(shape, example.dtype if example.dtype != spot.inputs[spot.variable[0]].dtype else None)

    def repeated(_: np.random.Generator, sizes: Sizes) -> np.ndarray:
        return functools.reduce(lambda x, axis: np.take(x, range(sizes[BATCH]), axis, mode="wrap"), axes, example)

    return Input(shape, example.dtype, make=repeated, grad=False)


def _shrunk(spot: Spot) -> Spot:
    """Cuts each size in turn, in every input that has it, and keeps the cuts that the layer accepts."""
    batch = spot.batching.inputs if isinstance(spot.batching, Batching) else [()] * len(spot.inputs)
    fixed = {(name, found.axis) for name, axes in zip(spot.inputs, batch, strict=True) for found in axes}
    inputs, layer = spot.inputs, spot.source.with_arrays({})
    first = next(iter(inputs))
    for axis, small in zip(reversed(range(inputs[first].ndim)), _SMALL_SIZES, strict=False):
        size = inputs[first].shape[axis]
        if size <= small or (first, axis) in fixed:
            continue
        cut = {
            name: x[
                tuple(
                    slice(small if n == size and (name, i) not in fixed and (name != first or i == axis) else None)
                    for i, n in enumerate(x.shape)
                )
                or ...
            ]
            for name, x in inputs.items()
        }
        with session.using(log=None):
            inputs = cut if attempt(functools.partial(spot.run, layer=layer), cut) else inputs
    return spot.with_inputs({name: np.array(x, order="C") for name, x in inputs.items()})
