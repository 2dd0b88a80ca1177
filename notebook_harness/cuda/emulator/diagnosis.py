"""The scheduler's fault records, in words."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from notebook_harness.cuda.arguments import Buffer
from notebook_harness.cuda.emulator.program import Program, Site
from notebook_harness.cuda.emulator.state import C, allocation_of, base_address
from notebook_harness.cuda.faults import Fault
from notebook_harness.cuda.launch import Dim3, Launch

#: For each kind: its name, what the thread did, and what the other party did, if there is one.
_WORDS = {
    C.DEADLOCK: ("deadlock", "waits for lanes that never come", "they wait here"),
    C.DIVERGENT_BARRIER: ("divergent barrier", "waits at this barrier", "lanes of the same warp wait at this one"),
    C.FAILED_ASSERT: ("failed assert", "fails", ""),
    C.TRAP: ("trap", "traps", ""),
    C.ENDLESS_LOOP: ("endless loop", "is still looping", ""),
    C.STACK_OVERFLOW: ("stack overflow", "recurses too deeply", ""),
}


def describe_faults(
    records: Sequence[Any], launch: Launch, program: Program, regions: dict[int, Buffer]
) -> list[Fault]:
    faults: dict[tuple[str, ...], Fault] = {}
    for record in records:
        fault = _describe(record, launch, program, regions)
        faults.setdefault((fault.headline, *fault.places), fault)  # an unrolled line has many sites
    return list(faults.values())


def _describe(record: Any, launch: Launch, program: Program, regions: dict[int, Buffer]) -> Fault:
    site = program.sites[record.site]
    place, text = launch.kernel.quote(site.file, site.line)
    who = f"thread {_position(record.thread, launch.block)} of block {_position(record.block, launch.grid)}"
    if record.kind == C.BAD_ACCESS:
        kind, what, explanation = _bad_access(site, record.address, regions)
        details = (f"{place}  {who} {site.action}s    {text}", explanation)
        return Fault(kind, f"{what} in {launch.kernel.name}", details, (place,))
    kind, action, other_action = _WORDS[record.kind]
    lines, places = [f"{place}  {who} {action}    {text}"], [place]
    if other_action:
        other = program.sites[record.other_site]
        place, text = launch.kernel.quote(other.file, other.line)
        lines.append(f"{place}  {other_action}    {text}")
        places.append(place)
    return Fault(kind, f"{kind} in {launch.kernel.name}", tuple(lines), tuple(places))


def _position(index: int, sizes: Dim3) -> str:
    if sizes[1:] == (1, 1):
        return str(index)
    return str(tuple(int(i) for i in np.unravel_index(index, sizes, order="F")))


def _bad_access(site: Site, address: int, regions: dict[int, Buffer]) -> tuple[str, str, str]:
    """The fault's kind, its headline and a line of figures."""
    number = allocation_of(address)
    if number not in regions:
        what = "a null pointer" if number == 0 else "a wild pointer"
        return "out of bounds", f"out-of-bounds {site.action} through {what}", f"the address is {address:#x}"
    region, offset = regions[number], address - base_address(number)
    local = number == C.LOCAL_ALLOCATION
    if offset % site.size and (local or 0 <= offset <= region.size - site.size):
        explanation = f"a {site.size}-byte access needs an address that is a multiple of {site.size}"
        return ("misaligned", f"misaligned {site.action} of {region.name}", f"{explanation}; this is byte {offset}")
    if 0 <= offset <= region.size - site.size:
        return "read-only", f"write to read-only {region.name}", f"at byte {offset}"
    unit = "element" if region.itemsize > 1 else "byte"
    first, last = offset // region.itemsize, (offset + site.size - 1) // region.itemsize
    span = f"{unit} {first}" if first == last else f"{unit}s {first} to {last}"
    extent = "past the thread's arrays" if local else f"but {region.name} has {region.size // region.itemsize}"
    return "out of bounds", f"out-of-bounds {site.action} of {region.name}", f"it touches {span}, {extent}"
