"""What launches share during a validation: the device, the thread order and a log."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from notebook_harness.cuda import gpu
from notebook_harness.cuda.counters import Counters
from notebook_harness.cuda.coverage import Coverage
from notebook_harness.cuda.faults import Fault
from notebook_harness.cuda.launch import Dim3
from notebook_harness.errors import UsageError, unknown

DEVICES = ("auto", "cuda", "emulator")
ORDERS = ("forward", "reversed", "shuffled")


@dataclass(frozen=True)
class Approximation:
    """An instruction that is far coarser than its type, such as `tanh.approx.f32` or a TF32 product."""

    instruction: str
    #: `file:line`
    place: str
    #: The largest error that the PTX ISA allows it.
    error: float
    #: Whether that error is relative to the result. If not, it is absolute.
    relative: bool

    def __str__(self) -> str:
        kind = "a relative" if self.relative else "an absolute"
        return f"{self.instruction} at {self.place} may have {kind} error of {self.error:.1e}"


@dataclass
class LaunchRecord:
    kernel: str
    device: str
    #: The id of the case being run, if any.
    case: str
    grid: Dim3
    block: Dim3
    ran: bool = False
    faults: tuple[Fault, ...] = ()
    warnings: tuple[Fault, ...] = ()
    printed: str = ""
    counters: Counters | None = None
    coverage: Coverage | None = field(default=None, repr=False)
    #: Why the emulator could not check this launch. If it `ran` all the same, that was on a GPU.
    unchecked: str = ""
    #: If the emulator ran only a sample of the grid, those blocks, numbered with x fastest.
    sampled_blocks: tuple[int, ...] | None = None
    #: Those that the emulator executed.
    approximations: tuple[Approximation, ...] = ()
    float_atomics: bool = False
    #: From events round the launch. The emulator never sets this.
    gpu_seconds: float | None = None


@dataclass(frozen=True)
class Session:
    #: None leaves the choice to NOTEBOOK_HARNESS_DEVICE.
    device: str | None = None
    order: str = "forward"
    seed: int = 0
    #: Which of the two patterns `nh.empty` fills with.
    poison: int = 0
    #: Fill each record's `counters`. This compiles the kernel again, and runs it several times slower.
    counters: bool = False
    #: On a GPU, skip the rehearsal and evict the L2 cache. Only for a launch that has been checked before.
    timing: bool = False
    #: A launch that runs to its end raises nothing, so its results can be judged. Its faults are still in the log.
    tolerant: bool = False
    #: The emulator computes each `Approximation` in full precision, which shows whether they explain a miss.
    exact: bool = False
    #: The emulator runs a sample of the blocks of a launch that is too large to run whole.
    sampled: bool = False
    case: str = ""
    log: list[LaunchRecord] | None = field(default=None, repr=False)


_CURRENT = ContextVar("session", default=Session())  # noqa: B039 (a Session is frozen)


def current() -> Session:
    return _CURRENT.get()


@contextmanager
def using(**changes: Any) -> Iterator[Session]:
    token = _CURRENT.set(replace(current(), **changes))
    try:
        yield current()
    finally:
        _CURRENT.reset(token)


def device_asked_for(requested: str | None = None) -> str:
    """One of `DEVICES`, whether or not this machine has it."""
    name = requested or current().device or os.environ.get("NOTEBOOK_HARNESS_DEVICE") or "auto"
    if name not in DEVICES:
        raise unknown("device", name, DEVICES)
    return name


def choose_device(requested: str | None = None) -> str:
    """ "cuda" or "emulator". Asking for a GPU that isn't there is an error, never a fall-back."""
    if (name := device_asked_for(requested)) == "emulator":
        return name
    missing = gpu.why_unavailable()
    if missing and name == "cuda":
        raise UsageError(f"device 'cuda' needs a GPU, but {missing}. Device 'emulator' runs kernels on the CPU.")
    return "emulator" if missing else "cuda"
