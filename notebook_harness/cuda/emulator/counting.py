"""The runtime's meters, added up by source line."""

from collections import defaultdict
from typing import Any

from notebook_harness.cuda.counters import Counters, LineCounts
from notebook_harness.cuda.emulator.program import Metered
from notebook_harness.cuda.source import Compiled


def _totals(rows: list[tuple[int, ...]]) -> list[Any]:
    return [sum(column) for column in zip(*rows, strict=True)]


def read_meters(meters: Any, metered: list[Metered], kernel: Compiled) -> Counters:
    by_line: dict[tuple[str, int], list[tuple[int, ...]]] = defaultdict(list)
    for meter, (file, line, *each) in zip(meters, metered, strict=True):
        if meter.executions or meter.shared_requests:
            requests = (meter.requests, meter.sectors, meter.shared_requests, meter.bank_conflicts)
            by_line[file, line].append((*(meter.executions * amount for amount in each), *requests))
    lines = [LineCounts(*_totals(rows), *kernel.quote(*place)) for place, rows in sorted(by_line.items())]
    return Counters(*_totals([(0,) * 7, *(row for rows in by_line.values() for row in rows)]), *[tuple(lines)])
