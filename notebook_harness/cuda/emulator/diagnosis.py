"""The runtime's fault records, in words."""

from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from notebook_harness.cuda.arguments import Buffer
from notebook_harness.cuda.emulator.program import Program, Site
from notebook_harness.cuda.emulator.state import C, allocation_of, base_address
from notebook_harness.cuda.faults import Fault
from notebook_harness.cuda.launch import Dim3, Launch
from notebook_harness.errors import IncompleteError

#: For each kind: its name, what the thread did, and what the other party did, if there is one.
_WORDS = {
    C.DEADLOCK: ("deadlock", "waits for threads that never come", "waits here"),
    C.DIVERGENT_BARRIER: ("divergent barrier", "waits at this barrier", "is in the same warp, and waits at this one"),
    C.SPLIT_BARRIER: ("warps at different barriers", "waits at this barrier", "waits at this one"),
    C.FAILED_ASSERT: ("failed assert", "fails", ""),
    C.TRAP: ("trap", "traps", ""),
    C.ENDLESS_LOOP: ("endless loop", "is still looping", ""),
    C.STACK_OVERFLOW: ("stack overflow", "recurses too deeply", ""),
    C.WILD_CALL: ("call through a wild pointer", "calls", ""),
    C.INACTIVE_LANE: ("shuffle from an inactive lane", "gets NaN from lane {}", ""),
}
_WRITERS = {
    C.GLOBAL_SPACE: "it still holds what nh.empty filled it with",
    C.SHARED_SPACE: "no thread of the block has written it yet",
    C.LOCAL_SPACE: "the thread has not written it",
}


@dataclass(frozen=True)
class Diagnosis:
    shared: Any
    launch: Launch
    program: Program
    regions: dict[int, Buffer]

    def faults(self) -> tuple[list[Fault], list[Fault]]:
        """All of them, and those that a speculative read may explain.

        An unrolled line has many sites, and a race can be met from either side. Those are merged.
        """
        merged: dict[tuple[str, ...], list[tuple[Fault, Any]]] = defaultdict(list)
        for record in self.shared.faults[: self.shared.fault_count]:
            fault = self._describe(record)
            merged[fault.headline, *fault.places].append((fault, record))
        found, doubtful = [], []
        for same in merged.values():
            fault, count = same[0][0], sum(record.count for _, record in same)
            found.append(replace(fault, details=(*fault.details, *[f"seen {count:,} times"] * (count > 1))))
            doubtful += found[-1:] * all(self._may_be_speculative(record) for _, record in same)
        return found, doubtful

    def _may_be_speculative(self, record: Any) -> bool:
        sites = {C.UNWRITTEN_READ: [record.site], C.RACE: [record.site, record.other_site]}.get(record.kind, [])
        return any(self.program.sites[site].flags & C.SPECULATIVE for site in sites)

    def _describe(self, record: Any) -> Fault:
        if record.kind == C.OUT_OF_MEMORY:
            problem = f"the emulator could not get {record.address:,} bytes to check {self.launch.kernel.name} with"
            raise IncompleteError(f"{problem}: check the kernel on a smaller problem")
        site, other = self.program.sites[record.site], self.program.sites[record.other_site]
        notes: list[str] = []
        if record.kind in _WORDS:
            kind, action, other_action = _WORDS[record.kind]
            headline, action = kind, action.format(record.address)
            other_action *= record.thread != record.other_thread
        elif record.kind in (C.RACE, C.SAME_VALUE_RACE):
            kind, headline, notes = self._race(record)
            action, other_action = _verb(site), _verb(other)
        else:
            kind, headline, notes = (self._bad_access if record.kind == C.BAD_ACCESS else self._unwritten)(record, site)
            action, other_action = _verb(site), ""
        sides = [self._side(site, record.thread, record.block, action)]
        if other_action:
            sides.append(self._side(other, record.other_thread, record.other_block, other_action))
        details = (*(line for _, line in sides), *notes)
        places = tuple(sorted(place for place, _ in sides))
        kernel = self.launch.kernel
        sources = tuple((Path(s.file).name, kernel.text_of(s.file), s.line) for s in (site, other)[: len(sides)])
        return Fault(kind, f"{headline} in {kernel.name}", details, places, sources, record.kind >= C.FIRST_WARNING)

    def _side(self, site: Site, thread: int, started: int, action: str) -> tuple[str, str]:
        place, text = self.launch.kernel.quote(site.file, site.line)
        block = (self.shared.first_block + started * self.shared.block_stride) % self.shared.blocks
        who = f"thread {_position(thread, self.launch.block)} of block {_position(block, self.launch.grid)}"
        return place, f"{place}  {who} {action}    {text}" + f"    (called from {site.callers})" * bool(site.callers)

    def _locate(self, address: int) -> tuple[Buffer, int, int]:
        """The region, its space, and the offset in it."""
        number = allocation_of(address)
        return self.regions[number], self.shared.allocations[number].space, address - base_address(number)

    def _race(self, record: Any) -> tuple[str, str, list[str]]:
        region, space, offset = self._locate(record.address)
        where = f"{'shared' if space == C.SHARED_SPACE else 'global'} memory"
        both = f"both touch {_span(region, offset, 1)} of {region.name}"
        if record.kind == C.SAME_VALUE_RACE:
            return "same-value race", f"racing writes of the same value to {where}", [both]
        if record.block != record.other_block:
            reason = "only a fence followed by an atomic can order two blocks"
        elif record.thread // C.WARP_SIZE == record.other_thread // C.WARP_SIZE:
            reason = "no barrier or __syncwarp lies between them"
        else:
            reason = "no barrier lies between them"
        return "race", f"race on {where}", [f"{both}, and {reason}"]

    def _unwritten(self, record: Any, site: Site) -> tuple[str, str, list[str]]:
        region, space, offset = self._locate(record.address)
        return (
            "unwritten read",
            f"read of unwritten {region.name}",
            [f"at {_span(region, offset, 1)}: {_WRITERS[space]}"],
        )

    def _bad_access(self, record: Any, site: Site) -> tuple[str, str, list[str]]:
        action = {C.READS: "read", C.WRITES: "write"}.get(site.flags & (C.READS | C.WRITES), "update")
        if allocation_of(record.address) not in self.regions:
            what = "a null pointer" if allocation_of(record.address) == 0 else "a wild pointer"
            return "out of bounds", f"out-of-bounds {action} through {what}", [f"the address is {record.address:#x}"]
        region, space, offset = self._locate(record.address)
        inside = 0 <= offset <= region.size - site.size
        if offset % site.size and (space == C.LOCAL_SPACE or inside):
            explanation = f"a {site.size}-byte access needs an address that is a multiple of {site.size}"
            return "misaligned", f"misaligned {action} of {region.name}", [f"{explanation}; this is byte {offset}"]
        if inside:
            return "read-only", f"write to read-only {region.name}", [f"at {_span(region, offset, site.size)}"]
        extent = f"but {region.name} has {region.size // region.itemsize}"
        extent = "outside the thread's arrays" if space == C.LOCAL_SPACE else extent
        touched = f"it touches {_span(region, offset, site.size)}, {extent}"
        return "out of bounds", f"out-of-bounds {action} of {region.name}", [touched]


def _verb(site: Site) -> str:
    return "reads" if not site.flags & C.WRITES else "updates" if site.flags & C.READS else "writes"


def _span(region: Buffer, offset: int, size: int) -> str:
    unit = "element" if region.itemsize > 1 else "byte"
    first, last = offset // region.itemsize, (offset + size - 1) // region.itemsize
    return f"{unit} {first}" if first == last else f"{unit}s {first} to {last}"


def _position(index: int, sizes: Dim3) -> str:
    if sizes[1:] == (1, 1):
        return str(index)
    return str(tuple(int(i) for i in np.unravel_index(index, sizes, order="F")))
