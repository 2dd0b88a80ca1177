"""Runs a launch on the CPU, in place on host memory, and settles what its findings come to."""

import math
from dataclasses import replace

from notebook_harness.cuda import sampling
from notebook_harness.cuda.compile import registers
from notebook_harness.cuda.emulator import replays, walks
from notebook_harness.cuda.emulator.loading import Mode, load
from notebook_harness.cuda.faults import Fault, KernelError
from notebook_harness.cuda.launch import ALWAYS_FIT, Launch
from notebook_harness.cuda.sampling import Sample
from notebook_harness.cuda.session import LaunchRecord, Session

#: Causes come before what they can lead to. Any kind that is not here is a misuse of an instruction, and goes first.
_ORDER = (
    *(
        "unset variable",
        "use after free",
        "out of bounds",
        "misaligned",
        "read-only",
        "divergent barrier",
        "unfinished copy",
    ),
    *("lost update", "race", "unwritten read", "call through a wild pointer", "stack overflow", "failed assert"),
    *("trap", "deadlock", "endless loop"),
)


def run(launch: Launch, session: Session, record: LaunchRecord, sample: Sample | None = None) -> None:
    """Fills in the record, and raises `KernelError` for any fault. With a `sample`, only those blocks run."""
    # A real GPU counts the registers of its own build.
    may_not_fit = math.prod(launch.block) > ALWAYS_FIT and record.device == "emulator"
    taken = registers.count(launch.kernel) if may_not_fit else 0
    launch = replace(launch, kernel=launch.kernel.for_emulator or launch.kernel)
    loaded = load(launch.kernel, Mode.METERED if session.counters else Mode.PLAIN)
    warnings = launch.check_limits(loaded.needs._replace(registers=taken))
    far: list[Fault] = []
    if not sample and session.sampled and sampling.is_huge(launch):
        sample, far = sampling.of_huge(launch), walks.follow(launch, loaded, session, record)
    can_copy = not (sample and sample.page_limit)
    unset = replays.unset_variables(launch, loaded, session) if can_copy else []
    before = replays.Snapshot(launch, loaded, session, sample) if can_copy and loaded.may_replay else None
    outcome = loaded.run(launch, session, sample)
    faults = [*unset, *replays.settled(outcome, before), *warnings]
    seen = {(fault.headline, fault.places) for fault in faults}
    faults += [fault for fault in far if (fault.headline, fault.places) not in seen]
    record.float_atomics, record.steps = loaded.program.float_atomics, outcome.steps
    record.float_atomics |= bool(outcome.findings.copies_of_sums)
    record.printed, record.coverage, record.counters = outcome.printed, outcome.coverage, outcome.counters
    record.approximations, record.sampled_blocks = outcome.approximations, outcome.sampled_blocks
    if outcome.counters and outcome.sampled_blocks:
        record.counters = outcome.counters.scaled(math.prod(launch.grid) / len(outcome.sampled_blocks))
    record.warnings = tuple(fault for fault in faults if fault.is_warning)
    record.faults = tuple(_causes_first([fault for fault in faults if not fault.is_warning]))
    if record.faults and (outcome.stopped or not session.tolerant):
        raise KernelError(record.faults)


def _causes_first(errors: list[Fault]) -> list[Fault]:
    # A read that comes too early finds nothing written. The race is the cause, so it speaks for both.
    raced = {place for fault in errors if fault.kind in ("race", "unfinished copy") for place in fault.places}
    # An unset array that stays in local memory is found twice.
    unwritten = {fault.places[0] for fault in errors if fault.kind == "unwritten read"}
    kept = [
        fault
        for fault in errors
        if not (fault.kind == "unwritten read" and fault.places[0] in raced)
        and not (fault.kind == "unset variable" and unwritten.intersection(fault.places))
    ]
    return sorted(kept, key=lambda fault: _ORDER.index(fault.kind) if fault.kind in _ORDER else -1)
