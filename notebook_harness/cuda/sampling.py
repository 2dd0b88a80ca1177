"""Which blocks to run of a grid that is too large to run whole.

The faults that only size brings out lie at its ends, and where an offset passes 2³¹ or 2³². Nothing
says which block reaches an offset, so it is taken to be the one that is as far along the grid.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from notebook_harness.cuda.launch import Dim3, Launch

#: A launch is huge past either of these.
_MANY_THREADS, _MANY_BYTES = 2**24, 2**28
BOUNDARIES = (2**31, 2**32)
_NO_LIMIT = 2**62
#: Past the landmarks, a sample takes blocks from all over the grid, but no more than this many.
_MOST_BLOCKS = 2**14
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Sample:
    """Budgets count the emulator's steps: one for a thread, and about one for each pass through a loop."""

    #: Blocks in the order that they run, numbered with x fastest.
    blocks: np.ndarray
    #: So many of the first are run whatever the budget.
    required: int
    #: Past this, no more blocks start.
    budget: int
    #: A block that takes more than this is given up.
    limit: int
    #: The launch ends once it has touched so many pages of 4 kB. With this set, the arrays are never walked or copied.
    page_limit: int = 0
    #: If set, this is a walk, which ends after so many accesses to global memory: see emulator/walks.py.
    walk_limit: int = 0


#: A grid of 2¹⁴ threads that reads one array and writes another can go twice round 2³² elements in this.
WALK = Sample(np.zeros(1, np.uint64), 1, _NO_LIMIT, limit=2**22, walk_limit=2**20)


def is_huge(launch: Launch) -> bool:
    sizes = [buffer.size for buffer in launch.arguments.buffers]
    return math.prod(launch.grid + launch.block) > _MANY_THREADS or sum(sizes) > _MANY_BYTES


def of_huge(launch: Launch) -> Sample:
    """The landmarks alone. A page and its race history take up to 68 kB, and usually 4 to 20."""
    blocks = _landmarks(launch)
    return Sample(np.array(blocks, np.uint64), len(blocks), _NO_LIMIT, limit=2**21, page_limit=2**15)


def within(launch: Launch, budget: int, limit: int) -> Sample:
    """The landmarks, and then as many more blocks as the budget buys. A small launch runs whole."""
    count, landmarks = math.prod(launch.grid), _landmarks(launch)
    stride = next(step for step in itertools.count(round(count * _GOLDEN_RATIO)) if math.gcd(step, count) == 1)
    spread = (i * stride % count for i in range(min(count, _MOST_BLOCKS)))
    blocks = list(dict.fromkeys([*landmarks, *spread]))
    return Sample(np.array(blocks, np.uint64), min(len(landmarks), 2), budget, limit)


def _landmarks(launch: Launch) -> list[int]:
    """The first and last block come first."""
    count, (width, height, _) = math.prod(launch.grid), launch.grid
    corners = itertools.product(*((0, size - 1) for size in launch.grid))
    places = [*corners, *(place for share in _shares(launch) for place in _along_each_axis(launch.grid, share))]
    blocks = [0, count - 1, *(x + width * (y + height * z) for x, y, z in places)]
    for share in _shares(launch):
        crossing = int(share * count)
        # An unsigned offset that wraps lands on the elements of a block that much earlier.
        blocks += [crossing - 1, crossing, crossing + 1, 1, count - 1 - crossing]
    return [block for block in dict.fromkeys(blocks) if 0 <= block < count]


def _shares(launch: Launch) -> list[float]:
    """How far along the launch each boundary is passed: by threads, and by each array's elements and bytes."""
    counts = {math.prod(launch.grid + launch.block)}
    for buffer in launch.arguments.buffers:
        counts |= {buffer.size, buffer.size // buffer.itemsize}
    return sorted({boundary / count for boundary in BOUNDARIES for count in counts if boundary < count})


def _along_each_axis(grid: Dim3, share: float) -> Iterator[tuple[int, ...]]:
    """Any axis of the grid may be the one that strides furthest through memory."""
    for axis, size in enumerate(grid):
        for step in (0, 1):
            yield tuple(min(int(share * size) + step, size - 1) if i == axis else 0 for i in range(len(grid)))
