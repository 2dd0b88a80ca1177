"""One launch, as both devices get it, and the limits that both hold it to."""

import math
import operator
import re
from dataclasses import dataclass
from typing import Any

from notebook_harness.cuda.arguments import Arguments
from notebook_harness.cuda.compile.source import Compiled
from notebook_harness.cuda.faults import Fault, KernelError
from notebook_harness.errors import UsageError

Dim3 = tuple[int, int, int]

# Compute capability 8.0.
_MAX_THREADS = 1024
_MAX_BLOCK = (1024, 1024, 64)
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_SHARED = 163 * 1024
_MAX_STATIC_SHARED = 48 * 1024


@dataclass(frozen=True)
class Launch:
    kernel: Compiled
    grid: Dim3
    block: Dim3
    shared: int
    arguments: Arguments

    def check_limits(self, static_shared: int = 0, launch_bound: int = _MAX_THREADS) -> None:
        broken = [
            f"{what}.{axis} is {size}, and must lie in [1, {limit}]"
            for what, sizes, limits in (("grid", self.grid, _MAX_GRID), ("block", self.block, _MAX_BLOCK))
            for axis, size, limit in zip("xyz", sizes, limits, strict=True)
            if not 1 <= size <= limit
        ]
        if (threads := math.prod(self.block)) > launch_bound:
            broken.append(f"a block has {threads} threads, and the limit is {launch_bound}")
        if static_shared > _MAX_STATIC_SHARED:
            broken.append(f"static shared memory takes {static_shared} bytes, and the limit is {_MAX_STATIC_SHARED}")
        if not 0 <= self.shared <= _MAX_SHARED - static_shared:
            broken.append(f"shared memory takes {self.shared + static_shared} bytes, and the limit is {_MAX_SHARED}")
        if broken:
            place = self._declaration()
            headline = f"a GPU would refuse this launch of {self.kernel.name}: {broken[0]}"
            details = (f"{place}  grid={self.grid} block={self.block} shared={self.shared}", *broken[1:])
            raise KernelError([Fault("launch limit", headline, details, (place,))])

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
