"""Runs jobs side by side on this machine."""

import multiprocessing
import os
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from multiprocessing.connection import Connection

import psutil

from notebook_harness.runs.process.limits import is_full_disk
from notebook_harness.runs.reports.execution import Job, Outcome, crashed, execute

#: Each job with its outcome, as they finish. Closing it stops the jobs that are running.
Outcomes = Generator[tuple[Job, Outcome], None, None]
Runner = Callable[[Sequence[Job]], Outcomes]


def default_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 8)


def run_locally(jobs: Sequence[Job], count: int) -> Outcomes:
    """Each worker is a pool of its own, because a pool fails all its jobs when one of its processes dies."""
    context = multiprocessing.get_context("spawn")
    lifeline, held = context.Pipe(duplex=False)
    waiting, pools = deque(jobs), []
    running: dict[Future[Outcome], tuple[Job, ProcessPoolExecutor]] = {}

    def start_next(pool: ProcessPoolExecutor | None) -> None:
        if waiting:
            if pool is None:
                pools.append(pool := ProcessPoolExecutor(1, context, _follow, (lifeline,)))
            job = waiting.popleft()
            running[pool.submit(execute, job)] = job, pool

    try:
        for _ in range(count):
            start_next(None)
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                (job, pool), error = running.pop(future), future.exception()
                if error and is_full_disk(error):
                    raise error
                start_next(None if error else pool)
                yield job, crashed(job, f"its worker process failed: {error!r}") if error else future.result()
    finally:
        held.close()
        for pool in pools:
            pool.shutdown(cancel_futures=True)
        lifeline.close()


def _follow(lifeline: Connection) -> None:
    """Makes a worker end when the caller lets go of the lifeline, as it does by dying."""
    if os.name == "posix":
        os.setsid()  # Ctrl-C is for the caller: here it would look like a crash of the layer
    scratch = tempfile.tempdir = tempfile.mkdtemp(prefix="nh")

    def end() -> None:
        lifeline.poll(None)
        supervisors = psutil.Process().children()
        try:
            for supervisor in supervisors:
                supervisor.terminate()
            psutil.wait_procs(supervisors, timeout=10)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            os._exit(0)

    threading.Thread(target=end).start()
