"""Hands jobs to a Dask scheduler, and runs them on its workers."""

import contextlib
import os
import queue
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

from notebook_harness.errors import UsageError
from notebook_harness.runs.cluster import upload
from notebook_harness.runs.process.limits import is_full_disk
from notebook_harness.runs.reports.execution import Job, Outcome, crashed, execute
from notebook_harness.runs.reports.workers import Outcomes

#: Seconds to wait for the scheduler, and for a worker that can take the jobs.
CONNECTING, PATIENCE = 15, 120
_LOOK_EVERY = 2
_GPU = "GPU"


def run_on_cluster(jobs: Sequence[Job], address: str, opened: Sequence[str] = (), send: Sequence[str] = ()) -> Outcomes:
    """Dask gives the jobs of a worker that dies to another."""
    packed = upload.pack(jobs, opened, send)
    with _connect(address) as client:
        needs = {_GPU: 1} if any(_await_workers(client, gpu=False)) else None
        with warnings.catch_warnings(action="ignore"):  # of a large task: scattered data would die with its worker
            files = client.submit(bytes, packed, pure=False)
        done: queue.SimpleQueue = queue.SimpleQueue()
        running = {client.submit(_work, job, files, resources=needs, pure=False): job for job in jobs}
        for future in running:
            future.add_done_callback(done.put)
        while running:
            try:
                future = done.get(timeout=_LOOK_EVERY)
            except queue.Empty:
                _await_workers(client, gpu=bool(needs))
                continue
            job = running.pop(future)
            outcome = _outcome(client, future, job, bool(needs))
            future.release()
            yield job, outcome


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise UsageError("--scheduler needs Dask: pip install distributed") from None
    try:
        return Client(address, timeout=CONNECTING, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"no Dask scheduler answers at {address} ({error}). Give it as tcp://HOST:8786.") from None


def _await_workers(client: Any, gpu: bool) -> list[int]:
    """How many GPUs each worker has, once there is a worker that can take jobs."""
    deadline, ours = time.monotonic() + PATIENCE, metadata.version("notebook-harness")
    while True:
        if client.status != "running":
            raise ConnectionError("the connection to the Dask scheduler was lost")
        answers = client.run(_introduce, on_error="return")
        alive = {worker: answer for worker, answer in answers.items() if not isinstance(answer, OSError)}
        for worker, answer in alive.items():
            if isinstance(answer, BaseException) or answer[0] != ours:
                found = repr(answer) if isinstance(answer, BaseException) else f"it has {answer[0]}"
                raise UsageError(f"install notebook-harness {ours} on the worker {worker}: {found}")
        if counts := [gpus for _, gpus in alive.values() if gpus or not gpu]:
            return counts
        if time.monotonic() > deadline:
            raise ConnectionError(f"the Dask cluster has had no worker{' with a GPU' * gpu} for {PATIENCE} s")
        time.sleep(_LOOK_EVERY)


def _outcome(client: Any, future: Any, job: Job, gpu: bool) -> Outcome:
    while True:
        if future.cancelled():
            raise ConnectionError("the Dask scheduler dropped the run's jobs, or the connection to it was lost")
        try:
            return future.result(timeout=PATIENCE)
        except TimeoutError:  # the worker died with the result, which is being made again
            _await_workers(client, gpu)
        except Exception as error:
            if is_full_disk(error):
                raise
            if not future.cancelled():
                return crashed(job, f"its Dask worker failed: {type(error).__name__}: {error}")


# The rest runs on the workers.

_busy_gpus: set[str] = set()
_choosing = threading.Lock()


def _introduce(dask_worker: Any) -> tuple[str, int]:
    return metadata.version("notebook-harness"), _gpu_count(dask_worker)


def _gpu_count(worker: Any) -> int:
    return int(worker.state.total_resources.get(_GPU, 0))


def _work(job: Job, files: bytes) -> Outcome:
    from distributed import get_worker

    worker = get_worker()
    key = worker.get_current_task()

    def abandoned() -> bool:
        task = worker.state.tasks.get(key)
        return task is None or task.state == "cancelled"

    with tempfile.TemporaryDirectory(dir=worker.local_directory) as scratch, _own_gpu(_gpu_count(worker)) as chosen:
        moved = upload.unpack(files, job, Path(scratch).resolve())
        return execute(replace(moved, environment=chosen), abandoned)


@contextlib.contextmanager
def _own_gpu(count: int) -> Iterator[dict[str, str]]:
    """The environment that shows a job one GPU, which no other job of this worker has."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    with _choosing:
        names = (visible.split(",") if visible is not None else [str(number) for number in range(count)])[:count]
        free = [name for name in names if name not in _busy_gpus][:1] or names[:1]
        _busy_gpus.update(free)
    try:
        yield {"CUDA_VISIBLE_DEVICES": free[0]} if free else {}
    finally:
        _busy_gpus.difference_update(free)
