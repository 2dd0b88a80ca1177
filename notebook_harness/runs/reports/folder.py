"""Many reports at once, and their index."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from notebook_harness.core.summary import Summary
from notebook_harness.errors import UsageError
from notebook_harness.files import write_atomically
from notebook_harness.notebook.output import NotebookOutput
from notebook_harness.notebook.sections import write_index
from notebook_harness.runs.reports.execution import Job, Outcome
from notebook_harness.runs.reports.planning import INDEX
from notebook_harness.runs.reports.workers import Runner
from notebook_harness.validation.report import ARRAYS_SUFFIX


def write_reports(
    jobs: Sequence[Job], folder: Path, runner: Runner, finished: Callable[[Summary], None]
) -> list[Summary]:
    """Writes each report as it finishes, and then index.html."""
    # Were this run stopped, an old index would vouch for reports that have since been replaced.
    (folder / f"{INDEX}.html").unlink(missing_ok=True)
    summaries = {}
    with contextlib.closing(runner(jobs)) as outcomes:
        for job, outcome in outcomes:
            save(job, outcome, folder)
            summaries[job.stem] = outcome.summary
            finished(outcome.summary)
    index = NotebookOutput(title="Layer reports", display=False)
    write_index(index, {job.stem: summaries[job.stem] for job in jobs})
    index.save(folder / f"{INDEX}.html")
    return [summaries[job.stem] for job in jobs]


def save(job: Job, outcome: Outcome, folder: Path) -> None:
    (folder / f"{job.stem}{ARRAYS_SUFFIX}").unlink(missing_ok=True)  # of an earlier report, which may have failed
    for suffix, content in outcome.files.items():
        path = folder / f"{job.stem}{suffix}"
        if not path.resolve().is_relative_to(folder.resolve()):
            raise UsageError(f"the report of {job.name} has a file outside {folder}: {path}")
        write_atomically(path, content)


@contextlib.contextmanager
def alone_in(folder: Path, say: Callable[[str], None]) -> Iterator[None]:
    """Waits for any other run into this folder. The system frees the lock of one that was killed."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say(f"waiting for another run into {folder} to end")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
