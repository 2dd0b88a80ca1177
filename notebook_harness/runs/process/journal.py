"""Notes each step of a validation in a file, so that the results so far outlive the process."""

import contextlib
import json
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from notebook_harness.core.case import Case
from notebook_harness.core.result import Finding, Result, Status
from notebook_harness.core.summary import Summary
from notebook_harness.judging import progress

#: The environment variable that names the file.
VARIABLE = "NOTEBOOK_HARNESS_JOURNAL"
#: Stands for a check where a crash belongs to none.
WHOLE_RUN = "run"
#: Starts the message of a check that a crash kept from running.
NO_RESULT = "no result: "


class _Writer(progress.Listener):
    def __init__(self, file: BinaryIO, unjudging: Sequence[str]) -> None:
        self._file, self._unjudging = file, unjudging

    def check_started(self, layer: str, check: str, checks: Sequence[str]) -> None:
        self._write(check=WHOLE_RUN if check in self._unjudging else check, case="")

    def case_started(self, case: Case) -> None:
        self._write(case=case.id, seed=case.seed)

    def check_finished(self, result: Result) -> None:
        self._write(check="", case="", finished=Summary("", (result,)).to_json())

    def _write(self, **entry: object) -> None:
        with contextlib.suppress(OSError):  # or a full disk would be blamed on the layer
            self._file.write(f"{json.dumps(entry)}\n".encode())


@contextlib.contextmanager
def keeping(unjudging: Sequence[str] = ()) -> Iterator[None]:
    """Does nothing unless a caller has asked for a journal. `unjudging` checks call the layer only to show it."""
    if not (path := os.environ.get(VARIABLE)):
        yield
        return
    with Path(path).open("wb", buffering=0) as file, progress.listening(_Writer(file, unjudging)):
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
    running, case = state["check"] or WHOLE_RUN, state["case"]
    lines = [cause, *([f"last case started: {case}"] if case else [])]
    findings: tuple[Finding, ...] = ()
    if state["check"]:
        words = ["notebook-harness", "check", blank.target, *(["--checks", running] if running != WHOLE_RUN else [])]
        words += [*(["--case", case] if case else []), "--seed", str(state["seed"])]
        lines.append(f"rerun: {shlex.join(words)}")
        replayable = state["seed"] == blank.seed and running != WHOLE_RUN
        findings = (Finding(Status.CRASHED, cause, case=case if replayable else ""),)
    results[running] = Result(running, Status.CRASHED, "\n  ".join(lines), findings=findings)
    missed = NO_RESULT + (cause if running == WHOLE_RUN else f"the run ended in the {running} check")
    results |= {check: Result(check, Status.CRASHED, missed) for check in checks if check not in results}
    return replace(blank, results=tuple(results.values()))
