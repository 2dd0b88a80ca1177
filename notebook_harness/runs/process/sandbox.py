"""Calls functions in a supervised process, so that nothing a user's code does can pass for success, or end ours."""

import builtins
import contextlib
import faulthandler
import importlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from notebook_harness.errors import UsageError
from notebook_harness.files import write_atomically
from notebook_harness.runs.process import journal, supervisor_main
from notebook_harness.runs.process.limits import Limits, Supervisor

_ANSWER, _POLL = "answer", 0.01


class DiedError(Exception):
    """The process ended during a call. The message is the cause."""


class Sandbox:
    """The process starts at the first call, and again after a death. Arguments and results are JSON."""

    def __init__(self, limits: Limits) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="nh")
        folder = Path(self._scratch.name)
        self.journal = folder / "journal"
        self._supervisor = Supervisor(folder, limits, {journal.VARIABLE: str(self.journal)}, echo=True)
        self._process: subprocess.Popen | None = None
        self._calls, self._owner = 0, ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end()
        self._scratch.cleanup()

    def reserve_for(self, owner: str) -> None:
        """Ends the process if it has run another's code, whose modules and settings would linger."""
        if owner != self._owner:
            self._end()
        self._owner = owner

    def _end(self) -> None:
        if self._process:
            self._process.terminate()
            self._process.wait()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """A `UsageError` there is raised here."""
        folder, self._calls = self._supervisor.folder, self._calls + 1
        for stale in (self.journal, folder / _ANSWER, folder / supervisor_main.CAUSE):
            stale.unlink(missing_ok=True)
        write_atomically(
            folder / supervisor_main.REQUEST,
            json.dumps([self._calls, function.__module__, function.__name__, arguments]),
        )
        if self._process is None or self._process.poll() is not None:
            command = self._supervisor.command("-u", "-P", "-m", __name__, str(folder))
            self._process = subprocess.Popen(command, start_new_session=True)
        while not (folder / _ANSWER).exists():
            if self._process.poll() is not None:
                raise DiedError(self._supervisor.cause() or "the process was stopped from outside")
            time.sleep(_POLL)
        answer = json.loads((folder / _ANSWER).read_text(encoding="utf-8"))
        if "mistake" in answer:
            raise UsageError(answer["mistake"])
        return answer["result"]


def _serve(folder: Path) -> None:
    faulthandler.enable()
    served = 0
    while True:
        number, module, name, arguments = json.loads((folder / supervisor_main.REQUEST).read_text(encoding="utf-8"))
        if number == served:
            time.sleep(_POLL)
            continue
        try:
            with contextlib.chdir(Path.cwd()):  # comes back, wherever the user's code goes
                answer = {"result": getattr(importlib.import_module(module), name)(*arguments)}
        except UsageError as error:
            answer = {"mistake": str(error)}
        write_atomically(folder / _ANSWER, json.dumps(answer))
        served = number


if __name__ == "__main__":
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # the usual ones close standard input too
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    _serve(Path(sys.argv[1]))
