"""Measures one call: by the wall clock, by a GPU's events, or by the emulator's counters."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from notebook_harness.core.result import Timing
from notebook_harness.cuda import gpu, session
from notebook_harness.cuda.counters import Counters

CPU = "CPU"
_REPEATS, _FEW_REPEATS = 9, 3
#: A call that takes more seconds than this gets the few repeats.
_SLOW = 0.01

#: Does all that shouldn't be timed, such as copying the inputs, and gives the call that should be.
Ready = Callable[[], Callable[[], Any]]


@dataclass(frozen=True)
class Reading:
    #: None if a kernel ran on the emulator, whose time says nothing about the kernel.
    timing: Timing | None
    #: Of each launch.
    counters: tuple[Counters, ...]

    def total(self, counter: str) -> int:
        return sum(getattr(counters, counter) for counters in self.counters)


def is_by_events(timing: Timing) -> bool:
    return not timing.device.startswith(CPU)


def measure(ready: Ready, subject: str, case: str, part: str = "", accelerator: str = "") -> Reading:
    """The first call compiles and counts, and the emulator checks it before a GPU is trusted to repeat it.

    Work on an `accelerator` that a framework chose is timed by the wall clock, along with the CPU's.
    """
    _, launches = _once(ready, counters=True)
    counters = tuple(launch.counters for launch in launches if launch.counters)
    if any(launch.device == "emulator" for launch in launches):
        return Reading(None, counters)
    with session.using(timing=True):
        warm_up, _ = _once(ready)
        seconds = [_once(ready)[0] for _ in range(_FEW_REPEATS if warm_up > _SLOW else _REPEATS)]
    low, median, high = map(float, np.percentile(seconds, (25, 50, 75)))
    device = gpu.name() if launches else f"{CPU} and {accelerator}" if accelerator else CPU
    return Reading(Timing(subject, case, device, median, high - low, min(seconds), len(seconds), part), counters)


def _once(ready: Ready, **settings: Any) -> tuple[float, list[session.LaunchRecord]]:
    launches: list[session.LaunchRecord] = []
    with session.using(log=[]):
        call = ready()
    with session.using(log=launches, **settings):
        start = time.perf_counter()
        call()
        elapsed = time.perf_counter() - start
    return sum(launch.gpu_seconds or 0.0 for launch in launches) if launches else elapsed, launches
