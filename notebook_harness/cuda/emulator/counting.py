"""The runtime's meters, added up by source line."""

from collections import defaultdict
from dataclasses import fields
from typing import Any

from notebook_harness.cuda.compile.source import Compiled
from notebook_harness.cuda.counters import Counters, Counts, LineCounts
from notebook_harness.cuda.emulator.program import Metered


def _totals(rows: list[tuple[int, ...]]) -> dict[str, Any]:
    return {field.name: sum(row[i] for row in rows) for i, field in enumerate(fields(Counts))}


def read_meters(meters: Any, metered: list[Metered], kernel: Compiled) -> Counters:
    by_line: dict[tuple[str, int], list[tuple[int, ...]]] = defaultdict(list)
    for meter, (file, line, *each) in zip(meters, metered, strict=True):
        if meter.executions or meter.shared_requests:
            requests = (meter.requests, meter.sectors, meter.shared_requests, meter.bank_conflicts)
            by_line[file, line].append((*(meter.executions * amount for amount in each), *requests))
    lines = []
    for where, rows in sorted(by_line.items()):
        place, text = kernel.quote(*where)
        lines.append(LineCounts(**_totals(rows), place=place, text=text))
    return Counters(**_totals([row for rows in by_line.values() for row in rows]), lines=tuple(lines))
