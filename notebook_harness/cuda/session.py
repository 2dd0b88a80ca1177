"""What launches share during a validation: the device, the thread order and a log."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from notebook_harness.cuda import gpu
from notebook_harness.cuda.counters import Counters
from notebook_harness.cuda.coverage import Coverage
from notebook_harness.cuda.faults import Fault
from notebook_harness.cuda.launch import Dim3
from notebook_harness.cuda.threads import Scopes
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


@dataclass(frozen=True)
class Stall:
    """A block strode through a huge array up to a power of two, and no further. That alone is no fault."""

    #: The array's address, and its parameter's name.
    array: int
    name: str
    #: The element that it did not reach.
    boundary: int


@dataclass
class LaunchRecord:
    kernel: str
    device: str
    #: The id of the case being run, if any.
    case: str
    grid: Dim3
    block: Dim3
    #: Bytes of dynamic shared memory.
    shared: int = 0
    ran: bool = False
    faults: tuple[Fault, ...] = ()
    warnings: tuple[Fault, ...] = ()
    #: What would go wrong only in uses that no spec asks for, such as on another stream: (topic, what happened).
    limits: tuple[tuple[str, str], ...] = ()
    printed: str = ""
    counters: Counters | None = None
    coverage: Coverage | None = field(default=None, repr=False)
    #: Why the emulator could not check this launch. If it `ran` all the same, that was on a GPU.
    unchecked: str = ""
    #: If the emulator ran only a sample of the grid, those blocks, numbered with x fastest.
    sampled_blocks: tuple[int, ...] | None = None
    #: For a huge launch: the addresses of its arrays, whether its first block strides through one, and where it stalls.
    arrays: frozenset[int] = frozenset()
    strides: bool = False
    stalls: tuple[Stall, ...] = ()
    #: Those that the emulator executed.
    approximations: tuple[Approximation, ...] = ()
    #: Or anything else whose last bits rightly depend on the order of threads.
    float_atomics: bool = False
    #: The emulator's: one for a thread, and about one for each pass through a loop.
    steps: int = 0
    #: The user's own launcher made it, so its opting in to more shared memory has been checked.
    by_launcher: bool = False
    #: For a kernel that tunes itself: all its configurations, and the position of the one that ran.
    configurations: tuple[str, ...] = ()
    configuration: int = 0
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
    #: Which configuration a kernel that tunes itself runs with, counting round.
    configuration: int = 0
    #: Somebody has said where launches are to be logged, even if that is nowhere, and answers for their faults.
    is_claimed: bool = False
    case: str = ""
    log: list[LaunchRecord] | None = field(default=None, repr=False)


class _Unattributed(list[LaunchRecord]):
    """The log of a thread that may be working for any of several validations."""

    def __init__(self, sessions: list[Session]) -> None:
        self._sessions = sessions

    def append(self, record: LaunchRecord) -> None:
        reason = (
            f"a worker thread launched {record.kernel} while {len(self._sessions)} validations ran, and nothing says "
            "for which. Validate one layer at a time, or hand the work over with a ThreadPoolExecutor."
        )
        for session in self._sessions:
            if session.log is not None:
                session.log.append(replace(record, case=session.case, unchecked=reason))


_SCOPES = Scopes[Session]()
#: The emulator's state and a GPU's context serve one launch at a time.
_launch_lock = threading.RLock()


def current() -> Session:
    """This thread's, or that of the validation that it works for."""
    if session := _SCOPES.current():
        return session
    # Nothing ties a thread that was started earlier, and takes its work from a queue, to whoever fills the queue.
    running = [] if threading.current_thread() is threading.main_thread() else _SCOPES.advertised()
    return running[0] if len(running) == 1 else Session(log=_Unattributed(running) if running else None)


def using(**changes: Any) -> AbstractContextManager[Session]:
    """Holds for worker threads too. Give a `log`, even one that nobody reads, to claim those started earlier."""
    if "log" in changes:
        changes["is_claimed"] = True
    return _SCOPES.opened(replace(_SCOPES.current() or Session(), **changes), advertised="log" in changes)


@contextmanager
def launching(**changes: Any) -> Iterator[None]:
    """Around a launch: waits for those of other threads, and keeps one session from its start to its end."""
    with _SCOPES.pinned(replace(current(), **changes) if changes else current()), _launch_lock:
        yield


def _free_launch_lock() -> None:
    global _launch_lock
    _launch_lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # the thread that held it doesn't exist in the child
    os.register_at_fork(after_in_child=_free_launch_lock)


def device_asked_for(requested: str | None = None) -> str:
    """One of `DEVICES`, whether or not this machine has it."""
    name = requested or (_SCOPES.current() or Session()).device or os.environ.get("NOTEBOOK_HARNESS_DEVICE") or "auto"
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
