"""Reads a source file, and tells later whether it has been edited, made or removed."""

import os
import time
from pathlib import Path

from notebook_harness.errors import UsageError

#: File systems keep time in steps of up to 2 s, so an edit this soon after another may leave every time as it was.
_CLOCK_STEP_NS = 2_500_000_000


class Stamp:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._status = self._trusted_status()
        #: None if there is no such file.
        self.content = self._read()

    @property
    def text(self) -> str:
        if self.content is None:
            raise UsageError(f"there is no file {self.path}")
        if b"\0" in self.content:
            raise UsageError(f"{self.path} holds zero bytes, as UTF-16 does. Save it as UTF-8.")
        return self.content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n").replace("\r", "\n")

    def is_stale(self) -> bool:
        """Each launch asks, so the file is read only if its status leaves a doubt."""
        if (status := self._trusted_status()) is not None and status == self._status:
            return False
        if self._read() != self.content:
            return True
        self._status = status
        return False

    def _trusted_status(self) -> tuple[int, ...] | None:
        """No program can set the time of a status change, as it can that of an edit. Windows doesn't keep it."""
        try:
            status = self.path.stat()
        except OSError:
            return ()
        if os.name != "posix" or time.time_ns() - status.st_ctime_ns < _CLOCK_STEP_NS:
            return None
        return status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size

    def _read(self) -> bytes | None:
        return self.path.read_bytes() if os.path.isfile(self.path) else None  # noqa: PTH113 (it never raises)
