"""Runs a command under limits, and leaves none of its processes behind, even if the caller is killed.

This is a script, which imports nothing of the package so that it starts fast. `limits.Supervisor` is its other half.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

#: Files in the supervisor's folder. The caller writes the first two: a new REQUEST restarts the clock and the count of
#: output, and STOP gives a reason to end the command. The supervisor writes why the command ended, and its last output.
REQUEST, STOP, CAUSE, LAST_OUTPUT = "request", "stop", "cause", "last-output"

_TICK = 0.05
#: Listing descendants reads every process on the machine, so it is done less often than measuring them.
_TICKS_PER_LISTING = 10
_KEPT_BYTES = 2**15
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SIGNALS = {
    "SIGSEGV": "a segmentation fault",
    "SIGBUS": "a bus error",
    "SIGABRT": "an abort",
    "SIGFPE": "an arithmetic fault",
    "SIGILL": "an illegal instruction",
    "SIGKILL": "a kill from outside, as when the machine runs out of memory",
}


class _Output(threading.Thread):
    """Counts what the command prints, and keeps the end of it."""

    def __init__(self, pipe: int, echo: bool) -> None:
        super().__init__(daemon=True)
        self.pipe, self.echo, self.count, self.last = pipe, echo, 0, b""

    def run(self) -> None:
        while chunk := os.read(self.pipe, 2**16):
            self.count, self.last = self.count + len(chunk), (self.last + chunk)[-_KEPT_BYTES:]
            if self.echo:
                with contextlib.suppress(OSError):
                    sys.stdout.buffer.write(chunk)
                    sys.stdout.buffer.flush()


def _prepare_child() -> None:
    """On Linux the command dies with the supervisor, and is the first to go when memory runs out."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _resident_bytes(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - getattr(memory, "shared", 0)  # mapped libraries and files can be paged out
    return total


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"the process ended itself with exit status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"the process died of {_SIGNALS.get(name, 'a signal')} ({name})"


def _is_gone(pid: int) -> bool:
    return os.getppid() != pid if os.name == "posix" else not psutil.pid_exists(pid)


def _watch(child: subprocess.Popen, output: _Output, settings: dict, dismissed: threading.Event) -> str:
    """Why the command ended or must end; empty if it is merely no longer needed."""
    folder, family = Path(settings["folder"]), []
    started, request, ticks = time.monotonic(), None, 0
    while not dismissed.wait(_TICK) and not _is_gone(settings["parent"]):
        with contextlib.suppress(FileNotFoundError):
            status = (folder / REQUEST).stat()
            if (latest := (status.st_ino, status.st_mtime_ns)) != request:
                started, request, output.count = time.monotonic(), latest, 0
        if ticks % _TICKS_PER_LISTING == 0:
            family = psutil.Process().children(recursive=True)
        ticks += 1
        if (status_code := child.poll()) is not None:
            return _describe_exit(status_code)
        if (folder / STOP).exists():
            return (folder / STOP).read_text(encoding="utf-8")
        if time.monotonic() - started > settings["seconds"]:
            return f"it was still running after {settings['seconds']} s, and was stopped (--timeout sets the limit)"
        if output.count > settings["output"]:
            return f"it printed more than {settings['output'] // 2**20} MiB, and was stopped"
        if _resident_bytes(family) > settings["memory"]:
            limit = f"{settings['memory'] / 2**30:.3g} GiB"
            return f"it took more than {limit} of memory, and was stopped (--memory sets the limit)"
    return ""


def _kill_descendants() -> None:
    """A process may fork while it is being killed, so look again."""
    for _ in range(10):
        if not (family := psutil.Process().children(recursive=True)):
            return
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(family, timeout=1)


def main(settings: dict, command: list[str]) -> None:
    dismissed, linux, folder = threading.Event(), sys.platform == "linux", Path(settings["folder"])
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: dismissed.set())
    if linux:  # orphans of the command become the supervisor's children, even those that start a session
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    child = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, **settings["environment"], "JPY_PARENT_PID": str(os.getpid())},
        preexec_fn=_prepare_child if linux else None,
    )
    assert child.stdout is not None
    output = _Output(child.stdout.fileno(), settings["echo"])
    output.start()
    try:
        cause = _watch(child, output, settings, dismissed)
    finally:
        _kill_descendants()
        if _is_gone(settings["parent"]):
            shutil.rmtree(folder, ignore_errors=True)
    output.join(timeout=1)
    if cause:
        with contextlib.suppress(OSError):
            (folder / CAUSE).write_text(cause, encoding="utf-8")
            (folder / LAST_OUTPUT).write_bytes(output.last)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2:])
    os._exit(0)  # the thread that copies output may be stuck on a full pipe
