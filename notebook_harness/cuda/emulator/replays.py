"""Running a launch again, on copies, to settle what one run leaves in doubt.

- A read at a fixed address can't fail on a GPU, so the optimiser turns `ready ? total : 0` into a read
  in every thread and a selection. That read can race, or find nothing written, in a kernel that is
  right. A build with no optimisation tells the source's reads from the compiler's.
- Right code loads undefined values, and then drops them. They are NaN in the first run and numbers in
  later ones, which shows whether any reaches an output.
- Triton gives each element of a small block to several threads. All load it, and one stores the result, so a kernel
  that works in place races with loads whose values are dropped. Giving those loads other values shows whether any is
  kept. Runs are compared within one thread order, in which float atomics always add up alike.
- The optimiser puts whatever suits it in place of a variable that was never set. A debug build keeps it.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from notebook_harness.cuda import sampling, variables
from notebook_harness.cuda.arguments import Buffer
from notebook_harness.cuda.compile.nvrtc import CompileError
from notebook_harness.cuda.compile.source import Compiled
from notebook_harness.cuda.emulator.loading import ALL_ONES, Loaded, Mode, Outcome, StandIns, load
from notebook_harness.cuda.faults import Fault, KernelError
from notebook_harness.cuda.launch import Launch
from notebook_harness.cuda.sampling import Sample
from notebook_harness.cuda.session import Session
from notebook_harness.errors import IncompleteError
from notebook_harness.numerics.floats import FLOAT_TYPES, dtype_of

#: In steps, for a traced run. Those cost some twenty times as much as ordinary ones.
_TRACE_BUDGET, _TRACE_LIMIT = 2**15, 2**18
#: In characters. A debug build of more than this, as of CUTLASS, takes minutes.
_LARGEST_SOURCE = 200_000
#: For unwritten memory: zero, and in any type a large number of each sign, which a maximum or a minimum can't drop.
_STAND_INS = (0, 0x7B7B7B7B, 0xFBFBFBFB)


class Snapshot:
    """What a launch is about to overwrite."""

    def __init__(self, launch: Launch, loaded: Loaded, session: Session, sample: Sample | None) -> None:
        self.launch, self.loaded, self.session, self.sample = launch, loaded, session, sample
        self.written = {i: launch.arguments.buffers[i].bytes().copy() for i in loaded.written_buffers(launch)}
        self._variables = variables.of(launch.kernel).saved()

    @contextmanager
    def replayed(self) -> Iterator[Launch]:
        """The launch as it began, on copies."""
        launch = self.launch
        buffers = enumerate(launch.arguments.buffers)
        copies = [self.written.get(i, buffer.bytes()).copy() for i, buffer in buffers]
        with variables.of(launch.kernel).restored():
            variables.of(launch.kernel).load(self._variables)
            yield replace(launch, arguments=launch.arguments.moved_to(copies))


def settled(outcome: Outcome, before: Snapshot | None) -> list[Fault]:
    """The faults that stand. With no snapshot, those in doubt don't."""
    found = outcome.findings
    faults = [*found.certain, *(_confirmed(found.speculative, before) if before and found.speculative else ())]
    if before and found.replicated:
        # A store that races with a load comes before it in one of these orders.
        faults += found.replicated if any(_keeps_a_racing_load(before, o) for o in ("forward", "reversed")) else ()
    undefined = [*found.undefined, *(found.in_library if found.in_library and before and _has_nan(before) else ())]
    is_clean = all(fault.is_warning for fault in faults)
    stand_ins = (0,) if all(fault.is_warning for fault in undefined) else _STAND_INS
    differences = (_first_difference(before, value) for value in stand_ins) if before and undefined and is_clean else ()
    if reached := next(filter(None, differences), ""):
        note = f"its value is undefined, and reaches {reached}"
        return faults + [replace(fault, details=(*fault.details, note), reaches_output=True) for fault in undefined]
    return faults + [fault for fault in undefined if fault.is_warning]


def _confirmed(doubtful: list[Fault], before: Snapshot) -> list[Fault]:
    """Those that the launch also has with no optimisation. If it can't be run so, all."""
    try:
        with before.replayed() as launch:
            plain = replace(launch, kernel=launch.kernel.unoptimised)
            found = load(plain.kernel, Mode.PLAIN).run(plain, before.session, before.sample).findings
    except (IncompleteError, KernelError, CompileError):
        return doubtful
    if any(fault.kind in ("stack overflow", "endless loop") for fault in found.certain):
        return doubtful
    headlines = {fault.headline for fault in (*found.certain, *found.speculative)}
    return [fault for fault in doubtful if fault.headline in headlines]


def _elements(buffer: Buffer) -> np.ndarray:
    return buffer.bytes()[: buffer.size - buffer.size % buffer.itemsize]


def _has_nan(before: Snapshot) -> bool:
    written = (before.launch.arguments.buffers[i] for i in before.written)
    return any(np.isnan(_elements(b).view(dtype_of(b.dtype))).any() for b in written if b.dtype in FLOAT_TYPES)


def _keeps_a_racing_load(before: Snapshot, order: str) -> bool:
    """Whether the values of racing loads decide what is written, or where."""

    def replay(stand_ins: StandIns) -> tuple[Outcome, list[bytes]]:
        with before.replayed() as launch:
            outcome = before.loaded.run(
                launch, replace(before.session, order=order), before.sample, stand_ins=stand_ins
            )
            return outcome, [launch.arguments.buffers[i].bytes().tobytes() for i in before.written]

    first, results = replay(StandIns(before.written))
    if first.stopped or not first.took_stand_ins:
        return first.stopped
    others = (replay(StandIns(contents, 2 * first.steps)) for contents in _other_contents(before))
    return any(
        (outcome.footprint, again) != (first.footprint, results)
        for outcome, again in others
        if not outcome.findings.has_endless_loop  # a spare thread that takes a large number for a count
    )


def _other_contents(before: Snapshot) -> Iterator[dict[int, np.ndarray]]:
    """For the written buffers: NaN and the other stand-ins, each element's neighbouring value, and the results."""
    buffers = before.launch.arguments.buffers
    for word in (ALL_ONES, *_STAND_INS):
        yield {i: np.full(old.size // 4 + 1, word, np.uint32) for i, old in before.written.items()}
    nudged = {i: old.copy() for i, old in before.written.items()}
    for i, content in nudged.items():
        content[:: buffers[i].itemsize] ^= 1
    yield nudged
    yield {i: buffers[i].bytes() for i in before.written}


def _first_difference(before: Snapshot, stand_in: int) -> str:
    """The first element that changes when undefined values are `stand_in`; empty if none."""
    with before.replayed() as launch:
        before.loaded.run(launch, before.session, before.sample, undefined=stand_in)
        for first, second in zip(before.launch.arguments.buffers, launch.arguments.buffers, strict=True):
            if (differs := first.bytes() != second.bytes()).any():
                return f"element {int(differs.argmax()) // first.itemsize} of {first.name}"
    return ""


@dataclass
class _Traceable:
    """A build in which unset variables can be followed. `kernel` is None if it is the ordinary one."""

    kernel: Compiled | None
    loaded: Loaded
    #: The shapes and scalar arguments of launches that had no such finding.
    clean: set[tuple] = field(default_factory=set)


_traceable: weakref.WeakKeyDictionary[Compiled, _Traceable | None] = weakref.WeakKeyDictionary()


def unset_variables(launch: Launch, loaded: Loaded, session: Session) -> list[Fault]:
    """Traces a sample of the blocks, on copies, if the kernel has a variable that could be read before it is set."""
    if launch.kernel not in _traceable:
        _traceable[launch.kernel] = _build_to_trace(launch.kernel, loaded)
    build = _traceable[launch.kernel]
    shape = (launch.grid, launch.block, launch.shared, launch.arguments.block)
    if not build or shape in build.clean:
        return []
    copies = [buffer.bytes().copy() for buffer in launch.arguments.buffers]
    traced = replace(launch, kernel=build.kernel or launch.kernel, arguments=launch.arguments.moved_to(copies))
    with variables.of(launch.kernel).restored():
        sample = sampling.within(launch, _TRACE_BUDGET, _TRACE_LIMIT)
        found = build.loaded.run(traced, session, sample).findings.certain
    # Which elements of an array get set seldom hangs on the data. Whether a lone variable does, often.
    if not found and not build.loaded.program.may_read_unset:
        build.clean.add(shape)
    return found


def _build_to_trace(kernel: Compiled, loaded: Loaded) -> _Traceable | None:
    try:
        if kernel.source is None or sum(map(len, kernel.texts.values())) > _LARGEST_SOURCE:
            return _Traceable(None, load(kernel, Mode.TRACED)) if loaded.program.may_read_unset else None
        if not loaded.program.declares_unset:
            return None
        debug = kernel.rebuilt(*kernel.source.options, "-G")
        traced = load(debug, Mode.TRACED_DEBUG)
    except (IncompleteError, CompileError):  # some inline assembly compiles only when optimised
        return None
    return _Traceable(debug, traced) if traced.program.may_read_unset or traced.program.local_bytes else None
