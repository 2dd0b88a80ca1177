"""On a kink there is no derivative, but the gradient must still lie between the one-sided slopes."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from notebook_harness.judging.gradients.probes import Probe
from notebook_harness.judging.gradients.readings import Reader, Reading
from notebook_harness.numerics.floats import rms

#: Where several kinks meet, a right backward may pick a slope that no one direction shows.
_SEVERAL = 2


def readings_on_kinks(reader: Reader, target: str) -> Iterator[tuple[Probe, Reading, bool]]:
    """For the outputs on one kink, and for those where several meet, which the flag tells apart."""
    prober, rng = reader.prober, reader.point.case.rng(f"kinks of {target}")
    # All elements move the same way, so that their errors add up.
    along = np.abs(prober.direction(target, rng))
    slope = prober.slope({target: along})
    if not slope.kinked.any():
        return
    part = along * rng.uniform(0.1, 0.9, along.shape)
    single = slope.kinked & slope.sides_add_up(*(prober.slope({target: v}) for v in (part, along - part)))
    ahead, behind = (np.where(slope.kinked, side, 0.0) for side in (slope.ahead, slope.behind))
    steeper = np.maximum(np.abs(ahead), np.abs(behind))
    for chosen, several in ((single, False), (slope.kinked & ~single, True)):
        if chosen.any():
            middle = 0 * ahead if several else (ahead + behind) / 2
            reach = _SEVERAL * np.maximum(steeper, rms(steeper[chosen])) if several else np.abs(ahead - behind) / 2
            upstream = np.where(ahead + behind < -steeper / 2, -1, 1) * np.abs(prober.upstream) * chosen
            probe = Probe({target: along}, replace(slope, value=middle), upstream)
            yield (
                probe,
                reader.loose_reading(probe).widened(float(np.abs(upstream) @ (reach + slope.step * steeper))),
                several,
            )
