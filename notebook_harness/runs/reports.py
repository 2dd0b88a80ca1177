"""Many reports at once, and their index."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from notebook_harness.core.summary import Summary
from notebook_harness.files import safe_stem, write_atomically
from notebook_harness.notebook.output import NotebookOutput
from notebook_harness.notebook.sections import write_index
from notebook_harness.runs.execution import Job, Outcome, crashed, execute

INDEX = "index"


def write_reports(
    jobs: Sequence[Job], folder: Path, workers: int, finished: Callable[[Summary], None]
) -> list[Summary]:
    """Writes each report as it finishes, and then index.html."""
    taken = {INDEX}
    stems = [safe_stem(job.name, taken) for job in jobs]
    summaries = {}
    for number, outcome in _outcomes(jobs, min(workers, len(jobs))):
        for suffix, content in outcome.files.items():
            write_atomically(folder / f"{stems[number]}{suffix}", content)
        summaries[stems[number]] = outcome.summary
        finished(outcome.summary)
    index = NotebookOutput(title="Layer reports", display=False)
    write_index(index, {stem: summaries[stem] for stem in stems})
    index.save(folder / f"{INDEX}.html")
    return [summaries[stem] for stem in stems]


def _outcomes(jobs: Sequence[Job], workers: int) -> Iterator[tuple[int, Outcome]]:
    if workers == 1:  # the layer runs in its notebook's kernel, so this process is safe from it
        yield from enumerate(map(_attempt, jobs))
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        numbers = {pool.submit(_attempt, job): number for number, job in enumerate(jobs)}
        for future in as_completed(numbers):
            number, error = numbers[future], future.exception()
            yield (number, crashed(jobs[number], f"its worker process failed: {error!r}") if error else future.result())
    finally:
        pool.shutdown(cancel_futures=True)


def _attempt(job: Job) -> Outcome:
    try:
        return execute(job)
    except Exception as error:
        return crashed(job, f"the notebook could not be run: {type(error).__name__}: {error}")
