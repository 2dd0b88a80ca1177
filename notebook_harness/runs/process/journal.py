"""Notes each step of a validation in a file, so that the results so far outlive the process."""

import contextlib
import json
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from notebook_harness.checks import progress
from notebook_harness.core.case import Case
from notebook_harness.core.result import Finding, Result, Status
from notebook_harness.core.summary import Summary

#: The environment variable that names the file.
VARIABLE = "NOTEBOOK_HARNESS_JOURNAL"
#: Stands for a check where a crash belongs to none.
WHOLE_RUN = "run"


class _Writer(progress.Listener):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def check_started(self, layer: str, check: str, checks: Sequence[str]) -> None:
        self._write(check=check, case="")

    def case_started(self, case: Case) -> None:
        self._write(case=case.id, seed=case.seed)

    def check_finished(self, result: Result) -> None:
        self._write(check="", case="", finished=Summary("", (result,)).to_json())

    def _write(self, **entry: object) -> None:
        with contextlib.suppress(OSError):  # or a full disk would be blamed on the layer
            self._file.write(f"{json.dumps(entry)}\n".encode())


@contextlib.contextmanager
def keeping() -> Iterator[None]:
    """Does nothing unless a caller has asked for a journal."""
    if not (path := os.environ.get(VARIABLE)):
        yield
        return
    with Path(path).open("wb", buffering=0) as file, progress.listening(_Writer(file)):
        yield


def after_crash(blank: Summary, checks: Sequence[str], cause: str, journal: Path | None = None) -> Summary:
    """The checks that finished keep their results. The others are `crashed`, the one that was running with its case."""
    results: dict[str, Result] = {}
    state: dict = {"check": "", "case": "", "seed": blank.seed}
    lines = journal.read_text(encoding="utf-8").split("\n")[:-1] if journal and journal.exists() else []
    for entry in map(json.loads, lines):
        state |= entry
        if "finished" in entry:
            (result,) = Summary.from_json(entry["finished"]).results
            results.setdefault(result.check, result)  # a replayed case runs its check again
    if running := state["check"]:
        words = ["notebook-harness", "check", blank.target, "--checks", running]
        words += ["--case", state["case"]] * bool(state["case"]) + ["--seed", str(state["seed"])]
        lines = [cause, *[f"last case started: {state['case']}"] * bool(state["case"]), f"rerun: {shlex.join(words)}"]
        finding = Finding(Status.CRASHED, cause, case=state["case"] if state["seed"] == blank.seed else "")
        results[running] = Result(running, Status.CRASHED, "\n  ".join(lines), findings=(finding,))
    if not running and all(check in results for check in checks):
        results[WHOLE_RUN] = Result(WHOLE_RUN, Status.CRASHED, cause)
    missed = f"no result: the run ended in the {running} check" if running else f"no result: {cause}"
    results |= {check: Result(check, Status.CRASHED, missed) for check in checks if check not in results}
    return replace(blank, results=tuple(results.values()))
