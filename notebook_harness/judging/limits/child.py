"""Runs probes in a forked process, since host code may crash on odd shapes, or copy an array of 16 GB."""

import contextlib
import faulthandler
import json
import os
import resource
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import psutil

from notebook_harness.judging import progress

#: Host code that touches more pages than this in one call is walking a huge array.
_PAGES, _WALKED = 2**16, 3
#: For native code, which keeps the child from watching itself: the memory that it may gain, and its CPU time.
_BYTES, _SECONDS = 2**31, 120
#: A child that has taken no CPU time for so many seconds is waiting for a thread that the fork left behind.
_IDLE, _POLL = 10, 0.02
_UNCOUNTED = ("notebook_harness.cuda.emulator", "notebook_harness.cuda.compile")


class StoppedError(Exception):
    """The child ended early. The message completes "its host code …"."""

    def __init__(self, why: str, crashed: bool = False) -> None:
        super().__init__(why)
        self.crashed = crashed


def results(work: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """What `work` yields there, which must be JSON-able."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        os.close(reading)
        _serve(work, writing)
    os.close(writing)
    child, pending, status = psutil.Process(pid), b"", None
    try:
        for chunk in _chunks(reading, child):
            *lines, pending = (pending + chunk).split(b"\n")
            for message in map(json.loads, lines):
                if "error" in message:
                    raise RuntimeError(message["error"])
                yield message["value"]
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    finally:
        os.close(reading)
        if status is None:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    if status == _WALKED:
        raise StoppedError("walks the whole array")
    if status:
        how = signal.Signals(-status).name if status < 0 else f"status {status}"
        raise StoppedError(f"ends the process with {how}", crashed=status not in (-signal.SIGKILL, -signal.SIGINT))


def _chunks(pipe: int, child: psutil.Process) -> Iterator[bytes]:
    most, spent, last_seen = _own_memory(psutil.Process()) + _BYTES, 0.0, time.monotonic()
    while True:
        if select.select([pipe], [], [], _POLL)[0]:
            if not (chunk := os.read(pipe, 2**16)):
                return
            yield chunk
        if _own_memory(child) > most:
            raise StoppedError("walks the whole array")
        if (now := sum(child.cpu_times()[:4])) > spent or child.children():
            spent, last_seen = now, time.monotonic()
        if spent > _SECONDS or time.monotonic() - last_seen > _IDLE:
            raise StoppedError("doesn't finish in a forked process")


def _own_memory(process: psutil.Process) -> int:
    """A huge array's pattern is one small file, whose pages count as resident at each place that they are read."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))  # only Linux tells them apart


def _serve(work: Callable[[], Iterator[Any]], pipe: int) -> None:
    """Never returns. Nothing that the layer prints or raises may reach the parent's terminal or notebook."""
    try:
        with os.fdopen(pipe, "w", buffering=1) as out, open(os.devnull, "w") as nowhere:  # noqa: PTH123
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            sys.stdout = sys.stderr = nowhere
            for descriptor in (1, 2):
                os.dup2(nowhere.fileno(), descriptor)
            if torch := sys.modules.get("torch"):  # OpenMP's threads don't survive a fork
                torch.set_num_threads(1)
            try:
                with progress.listening(progress.Listener()):
                    for value in work():
                        print(json.dumps({"value": value}), file=out)
            except Exception:
                print(json.dumps({"error": traceback.format_exc()}), file=out)
    finally:
        os._exit(0)


@contextlib.contextmanager
def without_walking() -> Iterator[None]:
    """In the child: ends it once host code has touched too many pages."""
    done, caller = threading.Event(), threading.get_ident()

    def watch() -> None:
        pages, before = 0, resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        while not done.wait(_POLL / 4):
            now = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            pages, before = pages + (0 if _is_ours(sys._current_frames()[caller]) else now - before), now
            if pages > _PAGES:
                os._exit(_WALKED)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _is_ours(frame: FrameType) -> bool:
    """The emulator has its own limit on pages."""
    return any(str(outer.f_globals.get("__name__")).startswith(_UNCOUNTED) for outer, _ in traceback.walk_stack(frame))
