"""What a launch did, counted by the emulator. The figures are the same on any machine."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self


@dataclass(frozen=True)
class Counts:
    #: Bytes that threads asked of global memory. An atomic counts as a read and a write.
    bytes_read: int = 0
    bytes_written: int = 0
    #: A fused multiply-add counts as two.
    flops: int = 0
    #: Global loads, stores and atomics of whole warps, and the 32-byte sectors that they touched.
    requests: int = 0
    sectors: int = 0
    shared_requests: int = 0
    #: The extra passes that shared-memory requests needed, because lanes wanted different words of one bank.
    bank_conflicts: int = 0

    @property
    def bytes_moved(self) -> int:
        return self.bytes_read + self.bytes_written

    @property
    def sectors_per_request(self) -> float:
        """4 when a warp reads consecutive floats, 32 when each lane reads elsewhere."""
        return self.sectors / self.requests if self.requests else 0.0


@dataclass(frozen=True)
class LineCounts(Counts):
    #: `file:line`
    place: str = ""
    text: str = ""


@dataclass(frozen=True)
class Counters(Counts):
    """A launch's totals, and each source line's share."""

    lines: tuple[LineCounts, ...] = ()

    def scaled(self, factor: float) -> Self:
        """An estimate for a whole grid, from a sample of its blocks."""

        def times(counts: Any) -> Any:
            return replace(
                counts, **{field.name: round(factor * getattr(counts, field.name)) for field in fields(Counts)}
            )

        return replace(times(self), lines=tuple(map(times, self.lines)))

    def __str__(self) -> str:
        rows = [*((line.place, line, line.text) for line in self.lines), ("total", self, "")]
        width = max(len(place) for place, _, _ in rows)
        table = [f"{'':{width}}  {'bytes':>12}  {'flops':>12}  sectors/request  bank conflicts"]
        for place, counts, text in rows:
            memory = f"{counts.sectors_per_request:15.1f}  {counts.bank_conflicts:14,}"
            table.append(f"{place:{width}}  {counts.bytes_moved:12,}  {counts.flops:12,}  {memory}  {text}".rstrip())
        return "\n".join(table)
