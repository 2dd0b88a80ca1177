"""Follows the first block of a huge launch round its loops, as far as where an index would wrap.

A thread of a grid-stride loop touches a new page on each pass, so a sample runs out of memory long before 2³¹. A walk
keeps no race history for global memory, and leaves the arrays as they are. An index that wraps then either lands out of
bounds, or never gets further: a negative one ends a loop whose count is unsigned, and an unsigned one starts again.
"""

import math
from collections.abc import Iterator

from notebook_harness.cuda import sampling
from notebook_harness.cuda.emulator.loading import Loaded, Reach
from notebook_harness.cuda.faults import Fault
from notebook_harness.cuda.launch import Launch
from notebook_harness.cuda.session import LaunchRecord, Session, Stall

#: A loop that has made fewer strides than this is too coarse to say where it stops.
_FEWEST_STRIDES = 16


def follow(launch: Launch, loaded: Loaded, session: Session, record: LaunchRecord) -> list[Fault]:
    """Gives the accesses that are out of bounds, and notes in the record where the block stalled."""
    outcome = loaded.run(launch, session, sampling.WALK)
    record.arrays = frozenset(buffer.host for buffer in launch.arguments.buffers)
    record.strides = any(reach.stride >= math.prod(launch.grid) for reach in outcome.reaches)
    record.stalls = tuple(_stalls(launch, outcome.reaches))
    # An earlier launch was only sampled, so indices that it should have written are mostly not there.
    earlier = {host for other in session.log or () if other is not record for host in other.arrays}
    if any(buffer.host in earlier and "int" in buffer.dtype for buffer in launch.arguments.buffers):
        return []
    return [fault for fault in outcome.findings.certain if fault.kind == "out of bounds"]


def _stalls(launch: Launch, reaches: tuple[Reach, ...]) -> Iterator[Stall]:
    for buffer, (end, stride, is_final) in zip(launch.arguments.buffers, reaches, strict=True):
        boundary = max(1 << (end - 1).bit_length(), min(sampling.BOUNDARIES))
        if is_final and boundary < min(end + stride, buffer.size) and stride * _FEWEST_STRIDES <= boundary:
            yield Stall(buffer.host, buffer.name, boundary // buffer.itemsize)
