"""A launch belongs to the validation that it was made for, whichever thread makes it."""

import contextlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.pool import ThreadPool

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.cuda import session

SOURCE = "__global__ void twice(float* y, const float* x) { y[blockIdx.x] = 2 * x[blockIdx.x]; }"
KERNEL = nh.Kernel.from_source(SOURCE, "twice")
PATIENCE = 60


@contextlib.contextmanager
def new_threads():
    def hand_over(task):
        (thread := threading.Thread(target=task)).start()
        thread.join()

    yield hand_over


@contextlib.contextmanager
def warm_executor():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda task: wait([pool.submit(task)])


@contextlib.contextmanager
def thread_pool():
    with ThreadPool(1) as pool:
        yield pool.apply


@contextlib.contextmanager
def queue_worker():
    tasks = queue.Queue()

    def serve():
        for task, done in iter(tasks.get, None):
            task()
            done.set()

    def hand_over(task):
        tasks.put((task, done := threading.Event()))
        done.wait(PATIENCE)

    threading.Thread(target=serve, daemon=True).start()
    yield hand_over
    tasks.put(None)


def gpu_result(hand_over, overrun, pause=lambda: None):
    def layer(x):
        x, y = x.copy(), np.zeros(x.shape, x.dtype)

        def launch():
            with contextlib.suppress(nh.KernelError, nh.UsageError):  # the second is for float64
                KERNEL(y, x, grid=x.size + overrun, block=1)

        pause()
        hand_over(launch)
        return y

    return nh.validate(layer, [(2, 4)], checks=["gpu"], case="float32,normal")["gpu"]


def side_by_side(hand_over):
    """The logs of two sessions, whose grids are 1 and 2. Neither session ends before both have launched."""
    both, x = threading.Barrier(2, timeout=PATIENCE), np.zeros(2, np.float32)

    def logged(grid):
        with session.using(log=(log := [])):
            both.wait()
            hand_over(lambda: KERNEL(x.copy(), x, grid=grid, block=1))
            both.wait()
        return log

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(logged, (1, 2)))


@pytest.mark.parametrize("workers", [new_threads, warm_executor, thread_pool, queue_worker])
def test_a_worker_threads_launch_is_judged(workers):
    with workers() as hand_over:
        assert [gpu_result(hand_over, overrun).status for overrun in (1, 0)] == ["failed", "passed"]


@pytest.mark.parametrize("workers", [lambda: contextlib.nullcontext(lambda task: task()), new_threads, warm_executor])
def test_two_sessions_see_only_their_own_launches(workers):
    with workers() as hand_over:
        logs = side_by_side(hand_over)
    assert [[(launch.grid[0], launch.ran) for launch in log] for log in logs] == [[(1, True)], [(2, True)]]


def test_a_launch_that_could_be_either_sessions_counts_as_unchecked_in_both():
    with queue_worker() as hand_over:
        first, second = side_by_side(hand_over)
    assert len(first) == len(second) == 2
    assert all("Validate one layer at a time" in launch.unchecked for launch in first + second)


def test_two_validations_in_two_threads_keep_their_verdicts():
    with warm_executor() as hand_over, ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda overrun: gpu_result(hand_over, overrun), (1, 0, 0, 1))
        assert [result.status for result in results] == ["failed", "passed", "passed", "failed"]


def test_a_validation_in_the_background_claims_no_launch_of_the_main_thread():
    started, launched = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(gpu_result, lambda task: task(), 0, lambda: started.set() or launched.wait(PATIENCE))
        started.wait(PATIENCE)
        with pytest.raises(nh.KernelError):
            KERNEL(np.zeros(1, np.float32), np.zeros(1, np.float32), grid=2, block=1)
        launched.set()
        assert result.result().status == "passed"


def test_the_standard_library_is_left_as_it_was():
    before = threading.Thread.start, ThreadPoolExecutor.submit
    with session.using(order="reversed"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(session.current).result().order == "reversed"
    assert (threading.Thread.start, ThreadPoolExecutor.submit) == before
