"""What a layer may use, and the supervisor that holds it to that."""

import errno
import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from notebook_harness.files import write_atomically
from notebook_harness.runs.process import supervisor_main
from notebook_harness.validation.frames import is_users

DEFAULT_SECONDS = 600
#: Room for a `print` left in a layer that is called thousands of times.
_OUTPUT_BYTES = 16 * 2**20
_LINES_SHOWN, _LINE_WIDTH = 12, 160
_FRAME = re.compile(r'^  File "(.+)", line (\d+) in (.+)$', re.MULTILINE)


def is_full_disk(error: BaseException | None) -> bool:
    """That is no fault of a layer's: it stops the run, which can be resumed."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@dataclass(frozen=True)
class Limits:
    seconds: int = DEFAULT_SECONDS
    #: In GiB. None is half the memory of the machine that runs the layer.
    memory: float | None = None


@dataclass(frozen=True)
class Supervisor:
    #: A scratch folder, which the supervisor removes if this process is killed.
    folder: Path
    limits: Limits
    environment: Mapping[str, str] = field(default_factory=dict)
    #: Whether the command's output reaches ours.
    echo: bool = False

    def command(self, *python_arguments: str) -> list[str]:
        """Runs this interpreter under the supervisor. Start it as a direct child, in a session of its own."""
        memory = self.limits.memory * 2**30 if self.limits.memory else psutil.virtual_memory().total / 2
        settings = {
            "folder": str(self.folder),
            "parent": os.getpid(),
            "seconds": self.limits.seconds,
            "memory": memory,
            "output": _OUTPUT_BYTES,
            "echo": self.echo,
            "environment": dict(self.environment),
        }
        return [sys.executable, "-P", supervisor_main.__file__, json.dumps(settings), sys.executable, *python_arguments]

    def stop(self, cause: str) -> None:
        write_atomically(self.folder / supervisor_main.STOP, cause)

    def cause(self) -> str:
        """Why the command ended, with the user's last line if Python could tell. Empty if it was dismissed."""
        if not (cause := self._read(supervisor_main.CAUSE)):
            return ""
        for file, line, function in _FRAME.findall(self._printed_and_stack()[1]):
            if is_users(file):
                return f"{cause}, in {function} at {Path(file).name}:{line}"
        return cause

    def last_output(self) -> str:
        """The last lines printed, and after a fatal signal the innermost calls."""
        printed, stack = (text.strip("\n").splitlines() for text in self._printed_and_stack())
        return "\n".join(line[:_LINE_WIDTH] for line in (*printed[-_LINES_SHOWN:], *stack[:_LINES_SHOWN]))

    def _printed_and_stack(self) -> tuple[str, str]:
        printed, _, dump = self._read(supervisor_main.LAST_OUTPUT).partition("Fatal Python error")
        stack = re.search(r"^Current thread.*\n((?:  .*\n?)*)", dump, re.MULTILINE)
        return printed, f"Calls, the most recent first:\n{stack[1]}" if stack else ""

    def _read(self, name: str) -> str:
        path = self.folder / name
        return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
