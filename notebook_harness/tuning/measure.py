"""Compiles, runs, verifies, observes and times one configuration."""

import numbers
import re
import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from notebook_harness.cuda import session
from notebook_harness.cuda.compile.nvrtc import CompileError, is_user_file
from notebook_harness.cuda.faults import KernelError
from notebook_harness.cuda.kernel import Kernel
from notebook_harness.errors import IncompleteError, UsageError
from notebook_harness.numerics.tolerance import Arrays
from notebook_harness.tuning.measurement import Measurement, Verdict
from notebook_harness.tuning.observers import OutputObserver
from notebook_harness.tuning.plan import Plan
from notebook_harness.tuning.rules import spell
from notebook_harness.tuning.verify import verify

_CLASH = "If a parameter has a name that NVIDIA's headers use, such as T, rename it or make it a template argument."


def measure(plan: Plan, expected: Arrays, observers: Mapping[str, OutputObserver]) -> Measurement:
    """A fault in the kernel never raises. `observers` are keyed by their fingerprints."""
    if session.choose_device() == "cuda":
        _check_the_gpu_works()
    start = time.perf_counter()
    try:
        outputs, record = _run(plan, counters=True)
        found = verify(plan, outputs, expected)
        if record.unchecked and found.status == Verdict.OK:
            found = replace(found, reason=f"races and memory accesses: {record.unchecked}")
        elif record.sampled_blocks is not None and found.status == Verdict.OK:
            found = replace(
                found, reason="races and memory accesses: only some blocks were checked, so counts are estimates"
            )
        if record.counters:
            found = replace(found, bytes_moved=int(record.counters.bytes_moved), flops=int(record.counters.flops))
        if record.device == "cuda" and found.status == Verdict.OK:
            found = replace(found, times=_times(plan))
    except CompileError as error:
        found = _not_compiled(str(error))
    except KernelError as error:
        found = Measurement(Verdict.FINDING, str(error), f"{error.faults[0].kind} {error.faults[0].places}")
    except IncompleteError as error:
        found = Measurement(Verdict.INCOMPLETE, str(error), str(error))
    else:
        found = replace(found, ran=True, observed=_observe(observers, expected, outputs))
    return replace(found, spent=time.perf_counter() - start)


def observe_again(
    plan: Plan, expected: Arrays, observers: Mapping[str, OutputObserver], known: Measurement
) -> Measurement:
    """For new observers of a cached configuration: one more launch, and no other figure changes."""
    return replace(known, observed={**known.observed, **_observe(observers, expected, _run(plan)[0])})


def _run(plan: Plan, **settings: bool) -> tuple[dict[str, np.ndarray], session.LaunchRecord]:
    log: list[session.LaunchRecord] = []
    try:
        with session.using(log=log, **settings):
            values = plan.launch()
    except UsageError as error:
        raise UsageError(f"with {spell(plan.configuration)}: {error}") from None
    return {name: values[name] for name in plan.sources}, log[-1]


def _times(plan: Plan) -> list[float]:
    """The checked launch was the warm-up. These repeat it, so the emulator needn't rehearse them."""
    records = (_run(plan, timing=True)[1] for _ in range(plan.tuning.repeats))
    return [record.gpu_seconds for record in records if record.gpu_seconds is not None]


def _check_the_gpu_works() -> None:
    """After an illegal access every launch fails, and right configurations must not be blamed for that."""
    try:
        with session.using(log=[]):
            Kernel.from_source("__global__ void nothing() {}", "nothing")(block=1)
    except (KernelError, IncompleteError) as error:
        advice = "Run the search again in a new process: with a cache, it resumes where it stopped."
        raise IncompleteError(f"this process can't use the GPU: {str(error).splitlines()[0]}. {advice}") from error


def _not_compiled(log: str) -> Measurement:
    first = next((line for line in log.splitlines() if "error" in line), log.partition("\n")[0])
    file = re.match(r"(.*?):\d+:", first)
    in_a_header = file and (file[1].startswith("__nv_") or not is_user_file(file[1]))
    headline = re.sub(r"^.*[/\\](?=[^/\\]*?:\d+: )", "", first)
    details = log.partition(first)[2].strip("\n").splitlines()
    return Measurement(
        Verdict.NOT_COMPILED, "\n  ".join([headline, *([_CLASH] if in_a_header else []), *details]), headline
    )


def _observe(observers: Mapping[str, OutputObserver], expected: Arrays, outputs: Arrays) -> dict[str, dict[str, float]]:
    observed = {}
    for key, observer in observers.items():
        columns = observer.observe(_read_only(expected), _read_only(outputs))
        if not isinstance(columns, Mapping) or not all(
            isinstance(name, str) and isinstance(value, numbers.Real | np.generic) for name, value in columns.items()
        ):
            raise UsageError(f"{type(observer).__name__}.observe must return numbers by column name; got {columns!r}")
        observed[key] = {name: float(value) for name, value in columns.items()}
    return observed


def _read_only(arrays: Arrays) -> dict[str, np.ndarray]:
    return {name: np.broadcast_to(array, array.shape) for name, array in arrays.items()}
