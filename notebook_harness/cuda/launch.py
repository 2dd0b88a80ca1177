"""One launch, as both devices get it, and the limits that both hold it to."""

import math
import operator
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from notebook_harness.cuda.arguments import Arguments
from notebook_harness.cuda.compile.ptx import aligned
from notebook_harness.cuda.compile.source import Compiled
from notebook_harness.cuda.faults import Fault, KernelError
from notebook_harness.errors import UsageError

Dim3 = tuple[int, int, int]

# These are the same on every GPU since compute capability 8.0.
_MAX_THREADS = 1024
_MAX_BLOCK = (1024, 1024, 64)
_MAX_GRID = (2**31 - 1, 65535, 65535)
#: A block can have more shared memory than this only if it is dynamic, and the launcher opts in.
PLAIN_SHARED = 48 * 1024
#: Each resident block takes this much more shared memory than it asks for.
_RESERVED_SHARED = 1024
#: A block's warps are dealt out to four files of registers, and a thread takes those eight at a time.
_REGISTER_FILES, _FILE_REGISTERS, _REGISTER_STEP = 4, 2**14, 8
#: So many threads fit even with 255 registers each, which is the most.
ALWAYS_FIT = 256


class Capacity(NamedTuple):
    """The limits that differ from one GPU to another."""

    name: str
    #: Bytes that one block can have, once its launcher has opted in.
    shared: int
    multiprocessors: int
    #: On each multiprocessor at once.
    blocks: int
    threads: int


#: By compute capability. The multiprocessors are those of an A100, an RTX 3090, an RTX 4090 and an H100.
CAPACITIES = {
    80: Capacity("compute capability 8.0", 163 * 1024, 108, 32, 2048),
    86: Capacity("compute capability 8.6", 99 * 1024, 82, 16, 1536),
    89: Capacity("compute capability 8.9", 99 * 1024, 128, 24, 1536),
    90: Capacity("compute capability 9.0", 227 * 1024, 132, 32, 2048),
}


def capacity_of(capability: int | None) -> Capacity | None:
    """8.7 has the shared memory of 8.0, 10.0 and 11.0 that of 9.0, and 8.8 and 12.0 that of 8.9."""
    if capability is None:
        return None
    like = 80 if capability == 87 else 90 if 90 <= capability < 120 else 89
    known = CAPACITIES.get(capability, CAPACITIES[like])
    return known._replace(name=f"compute capability {capability / 10}")


class Needs(NamedTuple):
    """What a kernel's code asks of every launch."""

    static_shared: int = 0
    max_threads: int = _MAX_THREADS
    required_block: tuple[int, ...] = ()
    #: All of its blocks must be resident at once.
    cooperative: int = False
    #: Of each thread; 0 if they haven't been counted.
    registers: int = 0

    @property
    def largest_block(self) -> int:
        per_warp = 32 * aligned(max(self.registers, 1), _REGISTER_STEP)
        return min(self.max_threads, 32 * _REGISTER_FILES * (_FILE_REGISTERS // per_warp))


@dataclass(frozen=True)
class Launch:
    kernel: Compiled
    grid: Dim3
    block: Dim3
    shared: int
    arguments: Arguments
    #: None if no GPU is present and the kernel names none. An A100's then hold.
    capacity: Capacity | None = None

    def resident_blocks(self, static_shared: int) -> int:
        """How many the GPU holds at once, if registers set no limit."""
        capacity, whole_warps = self.capacity or CAPACITIES[80], -(-math.prod(self.block) // 32) * 32
        by_shared = (capacity.shared + _RESERVED_SHARED) // (self.shared + static_shared + _RESERVED_SHARED)
        return capacity.multiprocessors * max(min(capacity.blocks, capacity.threads // whole_warps, by_shared), 1)

    def check_limits(self, needs: Needs = Needs()) -> list[Fault]:  # noqa: B008 (a tuple)
        """Raises if the GPU would refuse the launch. Gives a warning if only some would."""
        capacity, shared = self.capacity or CAPACITIES[80], self.shared + needs.static_shared
        broken = [
            f"{what}.{axis} is {size}, and must lie in [1, {limit}]"
            for what, sizes, limits in (("grid", self.grid, _MAX_GRID), ("block", self.block, _MAX_BLOCK))
            for axis, size, limit in zip("xyz", sizes, limits, strict=True)
            if not 1 <= size <= limit
        ]
        if (threads := math.prod(self.block)) > needs.max_threads:
            broken.append(f"a block has {threads} threads, and the limit is {needs.max_threads}")
        elif threads > needs.largest_block:
            broken.append(
                f"a block has {threads} threads, and at {needs.registers} registers each only {needs.largest_block} "
                f"fit ({capacity.name}). Launch fewer, or declare __launch_bounds__({threads})"
            )
        if needs.required_block not in ((), self.block):
            broken.append(f"the kernel was compiled for a block of {needs.required_block}")
        if (static := needs.static_shared) > PLAIN_SHARED:
            broken.append(f"static shared memory takes {static} bytes, and the limit is {PLAIN_SHARED}")
        if self.shared < 0 or shared > capacity.shared:
            broken.append(f"shared memory takes {shared} bytes, and the limit is {capacity.shared} ({capacity.name})")
        if needs.cooperative and not broken and math.prod(self.grid) > (most := self.resident_blocks(static)):
            broken.append(
                f"grid.sync() needs all {math.prod(self.grid)} blocks at once, and {most} fit ({capacity.name})"
            )
        if broken:
            raise KernelError([self.refusal("a GPU", *broken)])
        if self.capacity or shared <= (least := CAPACITIES[86].shared):
            return []
        reason = f"shared memory takes {shared} bytes, and the limit is {least} at compute capability 8.6 and 8.9"
        advice = 'to check it for one kind of GPU, give options=["-arch=sm_80"]'
        return [replace(self.refusal("some GPUs", reason, advice), is_warning=True)]

    def refusal(self, who: str, reason: str, *more: str) -> Fault:
        place = self._declaration()
        details = (f"{place}  grid={self.grid} block={self.block} shared={self.shared}", *more)
        return Fault(
            "launch limit", f"{who} would refuse this launch of {self.kernel.name}: {reason}", details, (place,)
        )

    def _declaration(self) -> str:
        plain_name = self.kernel.name.partition("<")[0].split("::")[-1].strip()
        for file, text in self.kernel.texts.items():
            if found := re.search(rf"__global__[^;{{]*?\b{re.escape(plain_name)}\b", text):
                return self.kernel.quote(file, text.count("\n", 0, found.end()) + 1)[0]
        return self.kernel.name


def dim3(what: str, value: Any) -> Dim3:
    try:
        sizes = [operator.index(size) for size in (value if isinstance(value, tuple | list) else [value])]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3:
        raise UsageError(f"{what} must be an integer, or a tuple of up to three; got {value!r}")
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z
