"""Which directions to probe, so that no gradient, and no column of one, can hide behind a larger."""

from collections.abc import Iterator

import numpy as np

from notebook_harness.judging.columns import column_axes
from notebook_harness.judging.gradients.probes import Probe
from notebook_harness.judging.gradients.readings import Reader
from notebook_harness.numerics.floats import EPS32, finite, scale_of

#: Targets share their probes if none has less than this share of the largest one's gradient.
_FAIR_SHARE = 1 / 300
#: Columns that are this many times smaller than the largest get a probe of their own, as do those smaller again.
_BAND, _BANDS = 64, 3


def groups(reader: Reader, targets: list[str]) -> list[list[str]]:
    """Only float64 differences are fine enough to be shared."""
    if not reader.is_finer or reader.prober.form.eps >= EPS32:
        return [[target] for target in targets]
    sizes, found = {target: _size(reader, target) for target in targets}, list[list[str]]()
    for target in sorted(targets, key=lambda target: -sizes[target]):
        if found and sizes[target] >= _FAIR_SHARE * sizes[found[-1][0]]:
            found[-1].append(target)
        else:
            found.append([target])
    return [sorted(group, key=targets.index) for group in found]


def _size(reader: Reader, target: str) -> float:
    """What the target adds to a probe, by the backward's own account. Any direction is a fair test."""
    gradient = reader.gradient(target)
    return scale_of(gradient) * gradient.size**0.5 * reader.prober.spreads[target]


def random_directions(reader: Reader, group: list[str], number: int, keep_ties: bool = False) -> dict[str, np.ndarray]:
    """Scaled so that every target adds as much as the others."""
    rng = reader.point.case.rng(f"direction {number} of {group}")
    sizes = {target: _size(reader, target) for target in group} if len(group) > 1 else {}
    scales = {target: min(sizes.values()) / size for target, size in sizes.items() if size}
    return {target: reader.prober.direction(target, rng, keep_ties, scales.get(target, 1.0)) for target in group}


def probes(reader: Reader, group: list[str]) -> Iterator[Probe]:
    """A random direction, and one with the gradient's signs, in which small errors add up."""
    point, prober = reader.point, reader.prober
    # A tight bound leaves no room for errors that cancel by chance.
    tight = reader.is_finer and prober.form.eps < EPS32
    if not (tight and point.effort.thorough and not (point.has_ordinary_values or point.tied)):
        yield prober.probe(random_directions(reader, group, 0))
    if point.effort.thorough:
        directions = random_directions(reader, group, 1)
        for target, along in directions.items():
            gradient = finite(reader.gradient(target))
            directions[target] = np.where(gradient != 0, np.copysign(along, gradient), along)
        yield prober.probe(directions)
    # Moving tied values together stays on a kink, where the gradient must still be right.
    if point.tied or (point.effort.thorough and not tight):
        yield prober.probe(random_directions(reader, group, 2, keep_ties=point.tied))


def small_columns(reader: Reader, target: str) -> Iterator[Probe]:
    size, point, prober = np.abs(finite(reader.gradient(target))), reader.point, reader.prober
    for along in column_axes(size.shape, target in point.runner.weights):
        levels = size.max(along, keepdims=True)
        top = levels.max()
        for band in range(_BANDS):
            if not (small := levels * _BAND < top).any():
                break
            direction = prober.direction(target, point.case.rng(f"columns {band} of {target}")) * small
            if direction.any():
                yield prober.on_moved_outputs(prober.probe({target: direction}))
            top = levels[small].max()
