"""A progress line for long validations in Jupyter. It removes itself at the end."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

from notebook_harness.core.case import Case
from notebook_harness.judging import progress
from notebook_harness.notebook.markup import join, tag
from notebook_harness.notebook.output import in_jupyter

#: Seconds before the line first shows, and between its updates.
_PATIENCE, _INTERVAL = 1.0, 0.25


class _ProgressLine(progress.Listener):
    def __init__(self) -> None:
        self._due = time.monotonic() + _PATIENCE
        self._handle: Any = None
        self._doing, self._done, self._total = "", 0, 1

    def check_started(self, layer: str, check: str, checks: Sequence[str]) -> None:
        self._done, self._total = checks.index(check), len(checks)
        self._doing = f"Validating {layer}: {check}, check {self._done + 1} of {self._total}"
        self._update(self._doing)

    def case_started(self, case: Case) -> None:
        self._update(f"{self._doing}; {case}")

    def _update(self, text: str) -> None:
        if time.monotonic() < self._due:
            return
        from IPython.display import display

        self._due = time.monotonic() + _INTERVAL
        bar = tag("progress", value=str(self._done), max=str(self._total))
        bundle = {"text/plain": text, "text/html": join([bar, " ", text])}
        if self._handle:
            self._handle.update(bundle, raw=True)
        else:
            self._handle = display(bundle, raw=True, display_id=True)

    def erase(self) -> None:
        if self._handle:
            self._handle.update({"text/plain": "", "text/html": ""}, raw=True)


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Does nothing outside Jupyter, or when something already listens."""
    if progress.current() or not in_jupyter():
        yield
        return
    line = _ProgressLine()
    try:
        with progress.listening(line):
            yield
    finally:
        line.erase()
