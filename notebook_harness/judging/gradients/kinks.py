"""On a kink there is no derivative, but the gradient must still lie between the one-sided slopes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from notebook_harness.judging.gradients.probes import Probe
from notebook_harness.judging.gradients.readings import Reader, Reading
from notebook_harness.numerics.differences import SAFETY, Slope
from notebook_harness.numerics.floats import rms

#: Where several kinks meet, a right backward may pick a slope that no one direction shows.
_SEVERAL = 2
#: One split of the direction can take several kinks for one, so a miss is tried on this many.
_SPLITS = 5
_SHORTER = 8


def misses_on_kinks(reader: Reader, target: str) -> list[tuple[Probe, Reading, bool]]:
    """For the outputs on one kink, and for those where several meet, which the flag tells apart."""
    prober, rng = reader.prober, reader.point.case.rng(f"kinks of {target}")
    # All elements move the same way, so that their errors add up.
    along = np.abs(prober.direction(target, rng))
    slope = prober.slope({target: along})
    kinked, doubt, adds_up, misses = slope.kinked, np.zeros(slope.value.shape), np.ones_like(slope.kinked), []
    for number in range(_SPLITS if kinked.any() else 0):
        if number == 1:
            kinked, doubt = _resolved(slope, prober.slope({target: along}, slope.step / _SHORTER))
        part = along * rng.uniform(0.1, 0.9, along.shape)
        adds_up = adds_up & slope.sides_add_up(*(prober.slope({target: v}) for v in (part, along - part)))
        readings = _readings(reader, Probe({target: along}, slope, prober.upstream), kinked, adds_up, doubt)
        if not (misses := [found for found in readings if not found[1].holds]):
            break
    return misses


def _resolved(slope: Slope, shorter: Slope) -> tuple[np.ndarray, np.ndarray]:
    """The kinks whose one-sided slopes hardly depend on the step, and the error of those slopes.

    A smooth stretch that is narrower than the step, as a norm's is at zero, only looks like a kink.
    """
    change = np.abs(slope.ahead - shorter.ahead) + np.abs(slope.behind - shorter.behind)
    resolved = change <= (np.abs(slope.ahead) + np.abs(slope.behind)) / _SHORTER + SAFETY * shorter.floor
    return slope.kinked & resolved, np.where(resolved, change, 0.0)


def _readings(
    reader: Reader, whole: Probe, kinked: np.ndarray, single: np.ndarray, doubt: np.ndarray
) -> Iterator[tuple[Probe, Reading, bool]]:
    slope = whole.slope
    ahead, behind = (np.where(kinked, side, 0.0) for side in (slope.ahead, slope.behind))
    steeper = np.maximum(np.abs(ahead), np.abs(behind))
    for chosen, several in ((kinked & single, False), (kinked & ~single, True)):
        if chosen.any():
            middle = 0 * ahead if several else (ahead + behind) / 2
            reach = _SEVERAL * np.maximum(steeper, rms(steeper[chosen])) if several else np.abs(ahead - behind) / 2
            upstream = np.where(ahead + behind < -steeper / 2, -1, 1) * np.abs(whole.upstream) * chosen
            probe = Probe(whole.directions, replace(slope, value=middle), upstream)
            yield (
                probe,
                reader.loose_reading(probe).widened(float(np.abs(upstream) @ (reach + doubt + slope.step * steeper))),
                several,
            )
