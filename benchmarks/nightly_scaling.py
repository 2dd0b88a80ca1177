"""How a nightly run scales. Each mode compares two sides in one run.

    python benchmarks/nightly_scaling.py layers [N]    # real runs of N layers and of a tenth as many; default 500
    python benchmarks/nightly_scaling.py keeping [N]   # the same, but every notebook is a copy of one real outcome
    python benchmarks/nightly_scaling.py history [N]   # a summary after N runs and after a tenth as many; default 365
    python benchmarks/nightly_scaling.py jobs [N]      # N layers with --jobs 1 and --jobs 2; default 16

Targets: no more CPU time per layer, or per run, on the larger side; --jobs 2 at least 1.7 times as fast.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from notebook_harness.runs.nightly.archive import Archive
from notebook_harness.runs.nightly.night import Night
from notebook_harness.runs.process.limits import Limits
from notebook_harness.runs.process.sandbox import Sandbox
from notebook_harness.runs.reports.execution import Outcome, execute
from notebook_harness.runs.reports.planning import Plan, make_plan
from notebook_harness.runs.request import Request

SPEED_UP = 1.7
HISTORY_LAYERS = 30
LAYERS = """
import numpy as np, notebook_harness as nh
layer = nh.Function(np.sin, lambda grad, x: grad * np.cos(x))
specs = [nh.Spec(layer, [("batch", "n")], reference=np.sin, name=f"sin{{i}}") for i in range({count})]
"""


def cpu_seconds(work: Callable[[], object]) -> float:
    """Of this process and its descendants."""
    before = sum(os.times()[:4])
    work()
    return sum(os.times()[:4]) - before


def write_layers(count: int) -> str:
    Path(name := f"layers{count}.py").write_text(LAYERS.format(count=count))
    return name


def command(count: int, jobs: int) -> None:
    words = ["nightly", write_layers(count), "--out", tempfile.mkdtemp(dir="."), "--jobs", str(jobs), "--seed", "0"]
    subprocess.run([sys.executable, "-m", "notebook_harness", *words], check=True, capture_output=True)


def plan(count: int) -> Plan:
    with Sandbox(Limits()) as sandbox:
        return make_plan(sandbox, [write_layers(count)], Request(""), Limits())


def night_of_copies(archive: Archive, planned: Plan, outcome: Outcome) -> Night:
    night = Night.start(archive, planned, 0)
    night.work(lambda jobs: ((job, outcome) for job in jobs), lambda _: None)
    night.conclude()
    return night


def compare(size: int, unit: str, cost: Callable[[int], float]) -> bool:
    each = []
    for count in (max(size // 10, 1), size):
        seconds = cost(count)
        each.append(seconds / count)
        print(f"{count:4} {unit}s: {seconds:7.2f} s of CPU, {each[-1] * 1e3:7.1f} ms per {unit}", flush=True)
    print(f"ratio {each[1] / each[0]:.2f}, target 1 or less")
    return each[1] <= each[0]


def layers(size: int = 500) -> bool:
    return compare(size, "layer", lambda count: cpu_seconds(lambda: command(count, 2)))


def keeping(size: int = 500) -> bool:
    outcome = execute(plan(1).jobs[0])
    return compare(
        size, "layer", lambda n: cpu_seconds(lambda: night_of_copies(Archive(Path(f"{n}")), plan(n), outcome))
    )


def history(size: int = 365) -> bool:
    planned = plan(HISTORY_LAYERS)
    outcome, first = execute(planned.jobs[0]), Archive(Path("first"))
    for _ in range(2):  # the second draws trends, which loads matplotlib
        night_of_copies(first, planned, outcome)
    digest = first.history().runs[-1]

    def last_night(count: int) -> float:
        archive = Archive(Path(f"{count}"))
        for number in range(1, count):
            archive.finish(replace(digest, run=f"{number:04}_2026-01-01"))
        return cpu_seconds(lambda: night_of_copies(archive, planned, outcome))

    return compare(size, "run", last_night)


def jobs(size: int = 16) -> bool:
    command(1, 1)  # warms the caches
    seconds = []
    for count in (1, 2):
        start = time.perf_counter()
        command(size, count)
        seconds.append(time.perf_counter() - start)
        print(f"--jobs {count}: {seconds[-1]:.1f} s for {size} layers", flush=True)
    print(f"speed-up {seconds[0] / seconds[1]:.2f}, target {SPEED_UP}")
    return seconds[0] / seconds[1] >= SPEED_UP


if __name__ == "__main__":
    modes = {mode.__name__: mode for mode in (layers, keeping, history, jobs)}
    if len(sys.argv) < 2 or sys.argv[1] not in modes:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        met = modes[sys.argv[1]](*map(int, sys.argv[2:]))
    sys.exit(0 if met else 1)
