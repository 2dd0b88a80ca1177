"""Loads a compiled kernel as machine code, and hands the runtime one launch of it."""

import ctypes
import enum
import functools
import math
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from notebook_harness.cuda import mapping, poison, variables
from notebook_harness.cuda.arguments import Buffer
from notebook_harness.cuda.compile import cache, nvrtc
from notebook_harness.cuda.compile.signature import short_name
from notebook_harness.cuda.compile.source import Compiled
from notebook_harness.cuda.counters import Counters
from notebook_harness.cuda.coverage import Coverage
from notebook_harness.cuda.emulator import jit, order, printing, scheduler, state
from notebook_harness.cuda.emulator.counting import read_meters
from notebook_harness.cuda.emulator.program import Findings, Program
from notebook_harness.cuda.emulator.state import C
from notebook_harness.cuda.launch import Launch, Needs
from notebook_harness.cuda.sampling import Sample
from notebook_harness.cuda.session import Approximation, Session
from notebook_harness.errors import IncompleteError

#: A block is endless after this many loop steps, plus so many per byte of its arguments, with no thread ending.
_STEPS, _STEPS_PER_BYTE = 2**27, 64
#: Once a validation has met an endless loop, that kernel's later launches get this much less.
_IMPATIENCE = 128
_MAX_BLOCKS, _MAX_THREADS = 2**24, 2**30
_MAX_BUFFERS, _MAX_BYTES = (C.ALLOCATIONS - C.FIRST_FAR_ALLOCATION) // 2, 1 << C.FAR_SHIFT - 1
#: Race history of this many bytes is mapped here. The runtime allocates less for itself.
_LARGE_HISTORY = 2**21
_SPACES = {"global": C.GLOBAL_SPACE, "shared": C.SHARED_SPACE, "const": C.CONST_SPACE}
ALL_ONES = 0xFFFFFFFF


class Mode(enum.Enum):
    PLAIN = enum.auto()
    METERED = enum.auto()
    #: See tracing.py. In a debug build, each branch is one that the source has.
    TRACED = enum.auto()
    TRACED_DEBUG = enum.auto()


class Reach(NamedTuple):
    """How far a walk got in one buffer, in bytes."""

    end: int
    stride: int
    #: The block ended, or has worked as long again since its last stride.
    is_final: bool


@dataclass(frozen=True)
class Outcome:
    findings: Findings
    #: A fault ended it early.
    stopped: bool
    printed: str
    coverage: Coverage
    counters: Counters | None
    approximations: tuple[Approximation, ...]
    sampled_blocks: tuple[int, ...] | None
    steps: int
    #: With `StandIns`: whether any was read, and a digest of the addresses written.
    took_stand_ins: bool
    footprint: int
    #: Of a walk, for each buffer.
    reaches: tuple[Reach, ...]


@dataclass(frozen=True)
class StandIns:
    """For a replay in which a read that races doesn't get what memory holds."""

    #: By the buffer's position, the bytes that it gets instead.
    contents: dict[int, np.ndarray]
    #: Such a value may bound a loop, which counts as endless after this many steps.
    most_steps: int = 2**62


_loaded: weakref.WeakKeyDictionary[Compiled, dict[Mode, "Loaded"]] = weakref.WeakKeyDictionary()


def load(kernel: Compiled, mode: Mode) -> "Loaded":
    modes = _loaded.setdefault(kernel, {})
    if mode not in modes:
        modes[mode] = Loaded(kernel, mode)
    return modes[mode]


def _build(kernel: Compiled, mode: Mode) -> bytes:
    # A cached kernel needs neither of these, and they take time to import.
    from notebook_harness.cuda.compile.parser import parse
    from notebook_harness.cuda.emulator.lowering import KernelLowering

    try:
        module = parse(kernel.ptx)
        module.files = module.files or {0: next(iter(kernel.texts), "")}
        traced, debug = mode in (Mode.TRACED, Mode.TRACED_DEBUG), mode == Mode.TRACED_DEBUG
        lowering = KernelLowering(module, kernel.entry, nvrtc.is_user_file, mode == Mode.METERED, traced, debug)
        ir, program = lowering.lower(kernel.text_of)
        return program.to_json().encode() + b"\n" + jit.machine_code(ir, runs_briefly=traced)
    except IncompleteError as error:  # kept too, or every case of a validation would find it out again
        return b"\n" + str(error).encode()
    except (LookupError, ValueError) as error:  # inline assembly can hold anything, and NVRTC doesn't check it
        return f"\nthe emulator could not lower the PTX of {kernel.name}, which is malformed ({error!r})".encode()


class Loaded:
    """Machine code, and all of a launch's state that is the same every time."""

    def __init__(self, kernel: Compiled, mode: Mode) -> None:
        self._runtime, self._mode = scheduler.runtime(), mode
        entry = cache.key("emulator", kernel.ptx, kernel.texts, kernel.entry, mode.name, jit.fingerprint())
        header, _, code = cache.remember(entry, lambda: _build(kernel, mode), kernel.name).partition(b"\n")
        if not header:
            raise IncompleteError(code.decode())
        self.program = program = Program.from_json(header)
        self._library = jit.Library(code)
        self._accesses = np.array([site[-4:] for site in program.sites], np.uint32).tobytes()
        self._places = [np.array(product.places, np.uint32) for product in program.products]
        self._products = (state.Product * len(self._places))()
        for i, (places, (_, *shape, types, saturates)) in enumerate(zip(self._places, program.products, strict=True)):
            self._products[i] = (places.ctypes.data, *shape, tuple(types), saturates)
        static_shared = sum(static.size for static in program.statics if static.space == "shared")
        self.needs = Needs(static_shared, program.max_threads, tuple(program.required_block), program.cooperative)
        doubtful = C.SPECULATIVE | C.COLLECTIVE | C.IN_LIBRARY
        self.may_replay = kernel.is_tritons or program.shuffles or any(site.flags & doubtful for site in program.sites)
        self._endless_in: object = None
        self._template = state.Launch(
            kernel=self._library.address(kernel.entry),
            products=ctypes.addressof(self._products),
            frame_bytes=program.frame_bytes,
            local_bytes=program.local_bytes,
            global_shift=program.global_shift,
            shared_shift=program.shared_shift,
            grid_barrier=program.cooperative,
            tracing=mode in (Mode.TRACED, Mode.TRACED_DEBUG),
            near_allocations=C.FIRST_NEAR_ALLOCATION + sum(static.space != "global" for static in program.statics),
        )
        self._regions = {C.LOCAL_ALLOCATION: Buffer("local memory", 0, 0)}
        _enter(self._template, C.LOCAL_ALLOCATION, self._regions[C.LOCAL_ALLOCATION], C.LOCAL_SPACE)
        self._contents: list[np.ndarray] = []
        self._enter_statics(kernel)

    def _enter_statics(self, kernel: Compiled) -> None:
        for static in self.program.statics:
            name, host, initial = short_name(static.name), 0, bytes.fromhex(static.initial_hex)
            if static.space != "shared":
                shared = functools.partial(variables.of(kernel).content, static.name)
                self._contents.append((variables.initial_bytes if static.private else shared)(initial, static.size))
                host = self._contents[-1].ctypes.data
            name = name if static.space == "global" else f"{static.space.replace('const', 'constant')} {name}"
            region = self._regions[static.allocation] = Buffer(name, host, static.size, static.space != "const")
            entry = _enter(self._template, static.allocation, region, _SPACES[static.space])
            entry.offset, entry.expects_writes = static.offset, static.space == "global"

    def run(
        self,
        launch: Launch,
        session: Session,
        sample: Sample | None,
        undefined: int = ALL_ONES,
        stand_ins: StandIns | None = None,
    ) -> Outcome:
        program, buffers = self.program, launch.arguments.buffers
        shared = state.Launch.from_buffer_copy(self._template)
        self._schedule(shared, launch, session, sample)
        addresses = [state.base_address(C.FIRST_FAR_ALLOCATION + i) for i in range(len(buffers))]
        packed = launch.arguments.pack(addresses)
        if len(packed) != program.parameter_bytes:
            raise IncompleteError(f"the parameters of {launch.kernel.name} are laid out otherwise in its PTX")
        parameters, executed = ctypes.create_string_buffer(packed), ctypes.create_string_buffer(len(program.runs))
        accesses = ctypes.create_string_buffer(self._accesses)  # the runtime adds flags to these
        meters = (state.Meter * (len(program.meters)))() if self._mode == Mode.METERED else None
        shared.parameters, shared.accesses = ctypes.addressof(parameters), ctypes.addressof(accesses)
        shared.executed, shared.meters = ctypes.addressof(executed), ctypes.addressof(meters or executed)
        shared.poison, shared.undefined, shared.exact = poison.word(session.poison), undefined, session.exact
        histories: list[np.ndarray] = []
        regions = self._regions | self._enter_arguments(shared, launch, sample, histories)
        if stand_ins:
            shared.poll_budget = min(shared.poll_budget, stand_ins.most_steps // C.FUEL_PER_POLL + 1)
            for i, content in stand_ins.contents.items():
                shared.allocations[C.FIRST_FAR_ALLOCATION + i].stand_in = content.ctypes.data
        if program.cooperative:  # an earlier launch may have ended inside the grid's barrier
            regions[program.cooperative].bytes()[...] = 0
        try:
            self._runtime.launch(ctypes.addressof(shared))
            printed = printing.render(shared, regions) if shared.print_count else ""
        finally:
            self._runtime.release(ctypes.addressof(shared))
        findings = Findings([], [], [], [], [], [])
        if shared.fault_count:
            from notebook_harness.cuda.emulator.diagnosis import Diagnosis

            findings = Diagnosis(shared, launch, program, regions, sample).findings()
        if findings.has_endless_loop and not stand_ins:
            self._endless_in = session.log
        is_partial = sample and (shared.cut_short or shared.started < math.prod(launch.grid))
        return Outcome(
            findings,
            bool(shared.stopped),
            printed,
            Coverage(launch.kernel, program.runs, executed.raw),
            None if meters is None else read_meters(meters, program.meters, launch.kernel),
            self._approximations(launch.kernel, executed.raw),
            tuple(sample.blocks[: shared.started].tolist()) if sample and is_partial else None,
            shared.steps + C.FUEL_PER_POLL - shared.fuel,
            bool(shared.raced_bytes),
            shared.footprint,
            _reaches(shared, len(buffers)) if shared.walk_limit else (),
        )

    def _approximations(self, kernel: Compiled, executed: bytes) -> tuple[Approximation, ...]:
        found = (
            Approximation(one.instruction, kernel.quote(one.file, one.line)[0], one.error, one.relative)
            for one in self.program.approximations
            if executed[one.run]
        )
        return tuple(dict.fromkeys(found))

    def written_buffers(self, launch: Launch) -> set[int]:
        """Those that the kernel is expected to write to."""
        program, arguments = self.program, launch.arguments
        written = {pointer.buffer for pointer in arguments.pointers if pointer.position in program.written}
        return written | {
            i for i, buffer in enumerate(arguments.buffers) if program.writes_elsewhere and not buffer.const
        }

    def _schedule(self, shared: Any, launch: Launch, session: Session, sample: Sample | None) -> None:
        """Sets the launch's shape, order and budget."""
        threads, buffers = math.prod(launch.block), launch.arguments.buffers
        blocks = len(sample.blocks) if sample else math.prod(launch.grid)
        sizes = [buffer.size for buffer in buffers]
        if blocks > _MAX_BLOCKS or blocks * threads > _MAX_THREADS:
            raise IncompleteError(
                f"this launch of {launch.kernel.name} has {blocks:,} blocks of {threads} threads. The emulator takes "
                f"{_MAX_BLOCKS:,} blocks and {_MAX_THREADS:,} threads at most: check the kernel on a smaller problem, "
                "or on some of its blocks with Kernel.sample."
            )
        if len(buffers) > _MAX_BUFFERS or max(sizes, default=0) >= _MAX_BYTES:
            raise IncompleteError(
                f"this launch of {launch.kernel.name} has {len(buffers)} arrays, of up to {max(sizes):,} bytes. The "
                f"emulator takes {_MAX_BUFFERS}, of under {_MAX_BYTES:,}: check the kernel on a smaller problem."
            )
        shared.nctaid, shared.ntid, shared.thread_count, shared.blocks = launch.grid, launch.block, threads, blocks
        shared.block_shift = 63 - blocks.bit_length()
        shared.max_resident = launch.resident_blocks(self.needs.static_shared)
        seed = session.seed if session.order == "shuffled" else 0
        shared.order = order.of_threads(threads, session.order, seed)[1]
        shared.first_block, shared.block_stride = order.of_blocks(blocks, session.order, seed)
        impatient = session.log is not None and session.log is self._endless_in
        steps = _STEPS + _STEPS_PER_BYTE * sum(sizes)
        shared.poll_budget = steps // C.FUEL_PER_POLL // (_IMPATIENCE if impatient else 1)
        if sample:
            shared.sample, shared.required_blocks = sample.blocks.ctypes.data, sample.required
            shared.step_budget, shared.block_limit, shared.page_limit = sample.budget, sample.limit, sample.page_limit
            shared.grid_blocks, shared.step_limit, shared.walk_limit = math.prod(launch.grid), 2**63, sample.walk_limit

    def _enter_arguments(
        self, shared: Any, launch: Launch, sample: Sample | None, histories: list[np.ndarray]
    ) -> dict[int, Buffer]:
        """Memory that must outlive the launch is added to `histories`."""
        program, arguments = self.program, launch.arguments
        shared.dynamic_bytes = launch.shared
        shared.shared_bytes = program.dynamic_offset + launch.shared + -launch.shared % 16
        regions = {
            C.PARAMETER_ALLOCATION: Buffer("the parameters", shared.parameters, program.parameter_bytes, False),
            C.DYNAMIC_ALLOCATION: Buffer("dynamic shared memory", 0, launch.shared),
        }
        _enter(shared, C.PARAMETER_ALLOCATION, regions[C.PARAMETER_ALLOCATION], C.CONST_SPACE)
        _enter(
            shared, C.DYNAMIC_ALLOCATION, regions[C.DYNAMIC_ALLOCATION], C.SHARED_SPACE
        ).offset = program.dynamic_offset
        written = self.written_buffers(launch)
        for i, buffer in enumerate(arguments.buffers):
            regions[C.FIRST_FAR_ALLOCATION + i] = buffer
            entry = _enter(shared, C.FIRST_FAR_ALLOCATION + i, buffer, C.GLOBAL_SPACE)
            entry.expects_writes = i in written
            history_bytes = ((buffer.size >> program.global_shift) + 1) * ctypes.sizeof(state.Cell)
            if history_bytes >= _LARGE_HISTORY and mapping.IS_LAZY:
                histories.append(mapping.zeros(history_bytes, dense=not sample))
                entry.reserved = histories[-1].ctypes.data
            if (
                sample and sample.page_limit
            ):  # an earlier sample left most of its outputs unwritten, so that is no fault
                histories.append(mapping.zeros((buffer.size >> C.PAGE_SHIFT) + 1))
                entry.touched = histories[-1].ctypes.data
            else:
                entry.poison_width = buffer.poison_width or poison.telling_width(buffer.dtype, buffer.itemsize)
        return regions


def _reaches(shared: Any, count: int) -> tuple[Reach, ...]:
    entries = shared.allocations[C.FIRST_FAR_ALLOCATION :][:count]
    has_ended = not (shared.cut_short or shared.stopped)
    return tuple(Reach(e.reach, e.stride, has_ended or shared.walked >= 2 * e.last_stride) for e in entries)


def _enter(shared: Any, number: int, region: Buffer, space: int) -> Any:
    entry = shared.allocations[number]
    entry.address, entry.size, entry.host = state.base_address(number), region.size, region.host
    entry.space, entry.writable = space, region.writable
    return entry
