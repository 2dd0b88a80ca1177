"""Which source lines the launches executed."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from notebook_harness.cuda.compile.source import Compiled


class Coverage(NamedTuple):
    """One launch's flag for each run of instructions, beside the lines of those runs."""

    kernel: Compiled
    runs: list[list[tuple[str, int]]]
    executed: bytes


@dataclass(frozen=True)
class FileCoverage:
    name: str
    text: str
    #: Lines that the launched kernels have instructions for, and those of them that no thread reached.
    lines: int
    missed: tuple[int, ...]


def by_file(launches: Iterable[Coverage]) -> list[FileCoverage]:
    """A line counts as executed if any of its instructions was, in any kernel."""
    reached: dict[tuple[str, str], dict[int, bool]] = defaultdict(dict)
    programs: dict[int, list[Coverage]] = defaultdict(list)
    for launch in launches:
        programs[id(launch.runs)].append(launch)
    for same in programs.values():
        kernel, runs, _ = same[0]
        executed = np.any([np.frombuffer(flags, np.uint8) for flags in {launch.executed for launch in same}], axis=0)
        texts = {file: kernel.text_of(file) for file in {file for run in runs for file, _ in run}}
        for run, hit in zip(runs, executed.tolist(), strict=True):
            for file, line in run:
                if texts[file]:
                    lines = reached[Path(file).name, texts[file]]
                    lines[line] = lines.get(line, False) or hit
    return [
        FileCoverage(name, text, len(lines), tuple(sorted(line for line, hit in lines.items() if not hit)))
        for (name, text), lines in reached.items()
    ]
