"""Loads a compiled kernel, and runs launches of it in place on host memory."""

import ctypes
import functools
import math
import weakref
from dataclasses import replace
from typing import Any

import numpy as np

from notebook_harness.cuda import poison, variables
from notebook_harness.cuda.arguments import Buffer
from notebook_harness.cuda.compile import cache, nvrtc
from notebook_harness.cuda.compile.signature import short_name
from notebook_harness.cuda.compile.source import Compiled
from notebook_harness.cuda.coverage import Coverage
from notebook_harness.cuda.emulator import jit, printing, state
from notebook_harness.cuda.emulator.counting import read_meters
from notebook_harness.cuda.emulator.program import Program
from notebook_harness.cuda.emulator.speculation import Snapshot
from notebook_harness.cuda.emulator.state import C
from notebook_harness.cuda.faults import Fault, KernelError
from notebook_harness.cuda.launch import Launch
from notebook_harness.cuda.session import LaunchRecord, Session
from notebook_harness.errors import IncompleteError

#: A block is endless after this many loop steps, plus so many per byte of its arguments, with no thread ending.
_STEPS, _STEPS_PER_BYTE = 2**27, 64
#: Once a validation has met an endless loop, that kernel's later launches get this much less.
_IMPATIENCE = 128
_MAX_BLOCKS, _MAX_THREADS = 2**24, 2**30
_MAX_BUFFERS = (C.ALLOCATIONS - C.FIRST_FAR_ALLOCATION) // 2
#: Of an A100, which bound how many blocks can wait for each other.
_MULTIPROCESSORS, _RESIDENT_BLOCKS, _RESIDENT_THREADS = 108, 32, 2048
_FATAL = ("deadlock", "failed assert", "trap", "endless loop", "stack overflow", "call through a wild pointer")
_SPACES = {"global": C.GLOBAL_SPACE, "shared": C.SHARED_SPACE, "const": C.CONST_SPACE}

_loaded: weakref.WeakKeyDictionary[Compiled, dict[bool, "_Loaded"]] = weakref.WeakKeyDictionary()


def run(launch: Launch, session: Session, record: LaunchRecord) -> None:
    """Fills in the record, and raises `KernelError` for any fault."""
    loaded = _load(launch.kernel, session.counters)
    before = Snapshot(launch, loaded.written_buffers(launch)) if loaded.speculates else None
    faults, doubtful = loaded.run(launch, session, record)
    if before and doubtful:
        refuted = _refuted(doubtful, before, session, replace(record))
        faults = [fault for fault in faults if fault not in refuted]
    record.warnings = tuple(fault for fault in faults if fault.is_warning)
    # A read that comes too early finds nothing written. The race is the cause, so it speaks for both.
    raced = {place for fault in faults if fault.kind == "race" for place in fault.places}
    if errors := [f for f in faults if not f.is_warning and not (f.kind == "unwritten read" and f.places[0] in raced)]:
        record.faults = tuple(errors)
        if not session.tolerant or any(error.kind in _FATAL for error in errors):
            raise KernelError(errors)


def _refuted(doubtful: list[Fault], before: Snapshot, session: Session, record: LaunchRecord) -> list[Fault]:
    """Those that the launch doesn't have when it is run again with no optimisation. If it can't be, none."""
    try:
        with before.replayed() as launch:
            faults, _ = _load(launch.kernel, False).run(launch, session, record)
    except (IncompleteError, KernelError, nvrtc.CompileError):
        return []
    if any(fault.kind in ("stack overflow", "endless loop") for fault in faults):
        return []
    return [fault for fault in doubtful if fault.headline not in {confirmed.headline for confirmed in faults}]


def _load(kernel: Compiled, metered: bool) -> "_Loaded":
    modes = _loaded.setdefault(kernel, {})
    if metered not in modes:
        modes[metered] = _Loaded(kernel, metered)
    return modes[metered]


def _build(kernel: Compiled, metered: bool) -> bytes:
    # A cached kernel needs neither of these, and they take time to import.
    from notebook_harness.cuda.emulator.lowering import KernelLowering
    from notebook_harness.cuda.emulator.parser import parse

    try:
        ir, program = KernelLowering(parse(kernel.ptx), kernel.entry, nvrtc.is_user_file, metered).lower()
        return program.to_json().encode() + b"\n" + jit.machine_code(ir)
    except IncompleteError as error:  # kept too, or every case of a validation would find it out again
        return b"\n" + str(error).encode()
    except (LookupError, ValueError) as error:  # inline assembly can hold anything, and NVRTC doesn't check it
        return f"\nthe emulator could not lower the PTX of {kernel.name}, which is malformed ({error!r})".encode()


class _Loaded:
    """Machine code, and all of a launch's state that is the same every time."""

    def __init__(self, kernel: Compiled, metered: bool) -> None:
        self._runtime, self._metered = jit.runtime(), metered
        entry = cache.key("emulator", kernel.ptx, kernel.entry, metered, jit.fingerprint())
        header, _, code = cache.remember(entry, lambda: _build(kernel, metered)).partition(b"\n")
        if not header:
            raise IncompleteError(code.decode())
        self._program = program = Program.from_json(header)
        self._library = jit.Library(code)
        self._accesses = np.array([site[-4:] for site in program.sites], np.uint32)
        self._static_shared = sum(static.size for static in program.statics if static.space == "shared")
        self.speculates = any(site.flags & C.SPECULATIVE for site in program.sites)
        self._endless_in: object = None
        self._template = state.Launch(
            kernel=self._library.address(kernel.entry),
            accesses=self._accesses.ctypes.data,
            frame_bytes=program.frame_bytes,
            local_bytes=program.local_bytes,
            global_shift=program.global_shift,
            shared_shift=program.shared_shift,
        )
        self._regions = {C.LOCAL_ALLOCATION: Buffer("local memory", 0, 0)}
        _enter(self._template, C.LOCAL_ALLOCATION, self._regions[C.LOCAL_ALLOCATION], C.LOCAL_SPACE)
        self._contents = []
        for static in program.statics:
            name, host, initial = short_name(static.name), static.offset, bytes.fromhex(static.initial_hex)
            if static.space != "shared":
                shared = functools.partial(variables.of(kernel).content, static.name)
                make = variables.initial_bytes if static.relocated else shared
                self._contents.append(make(initial, static.size))
                host = self._contents[-1].ctypes.data
            name = name if static.space == "global" else f"{static.space.replace('const', 'constant')} {name}"
            region = self._regions[static.allocation] = Buffer(name, host, static.size, static.space != "const")
            _enter(self._template, static.allocation, region, _SPACES[static.space], static.space == "global")

    def run(self, launch: Launch, session: Session, record: LaunchRecord) -> tuple[list[Fault], list[Fault]]:
        """Gives what `Diagnosis.faults` does."""
        program, buffers = self._program, launch.arguments.buffers
        launch.check_limits(self._static_shared, program.max_threads)
        record.float_atomics = program.float_atomics
        shared = state.Launch.from_buffer_copy(self._template)
        order = self._schedule(shared, launch, session)
        addresses = [state.base_address(C.FIRST_FAR_ALLOCATION + i) for i in range(len(buffers))]
        packed = launch.arguments.pack(addresses)
        if len(packed) != program.parameter_bytes:
            raise IncompleteError(f"the parameters of {launch.kernel.name} are laid out otherwise in its PTX")
        parameters, executed = ctypes.create_string_buffer(packed), ctypes.create_string_buffer(len(program.runs))
        meters = (state.Meter * (len(program.meters)))() if self._metered else None
        shared.order, shared.parameters = order, ctypes.addressof(parameters)
        shared.executed, shared.meters = ctypes.addressof(executed), ctypes.addressof(meters or executed)
        shared.poison = poison.word(session.poison)
        regions = self._regions | self._enter_arguments(shared, launch, len(packed))
        try:
            self._runtime.launch(ctypes.addressof(shared))
            if shared.print_count:
                record.printed = printing.render(shared, regions)
        finally:
            self._runtime.release(ctypes.addressof(shared))
        record.coverage = Coverage(launch.kernel, program.runs, executed.raw)
        if meters is not None:
            record.counters = read_meters(meters, program.meters, launch.kernel)
        if not shared.fault_count:
            return [], []
        from notebook_harness.cuda.emulator.diagnosis import Diagnosis

        faults, doubtful = Diagnosis(shared, launch, program, regions).faults()
        if any(fault.kind == "endless loop" for fault in faults):
            self._endless_in = session.log
        return faults, doubtful

    def written_buffers(self, launch: Launch) -> set[int]:
        """Those that the kernel is expected to write to."""
        program, arguments = self._program, launch.arguments
        written = {pointer.buffer for pointer in arguments.pointers if pointer.position in program.written}
        return written | {
            i for i, buffer in enumerate(arguments.buffers) if program.writes_elsewhere and not buffer.const
        }

    def _schedule(self, shared: Any, launch: Launch, session: Session) -> int:
        """Sets the launch's shape, order and budget. Gives the address of the thread order."""
        threads, blocks, buffers = math.prod(launch.block), math.prod(launch.grid), launch.arguments.buffers
        if blocks > _MAX_BLOCKS or blocks * threads > _MAX_THREADS or len(buffers) > _MAX_BUFFERS:
            raise IncompleteError(
                f"this launch of {launch.kernel.name} has {blocks:,} blocks of {threads} threads and {len(buffers)} "
                f"arrays. The emulator takes {_MAX_BLOCKS:,} blocks, {_MAX_THREADS:,} threads and {_MAX_BUFFERS} "
                "arrays at most: check the kernel on a smaller problem."
            )
        shared.nctaid, shared.ntid, shared.thread_count, shared.blocks = launch.grid, launch.block, threads, blocks
        shared.block_shift = 63 - blocks.bit_length()
        shared.max_resident = _MULTIPROCESSORS * min(_RESIDENT_BLOCKS, _RESIDENT_THREADS // threads)
        seed = session.seed if session.order == "shuffled" else 0
        shared.first_block, shared.block_stride = _block_order(blocks, session.order, seed)
        steps = _STEPS + _STEPS_PER_BYTE * sum(buffer.size for buffer in buffers)
        impatient = session.log is not None and session.log is self._endless_in
        shared.poll_budget = steps // C.FUEL_PER_POLL // (_IMPATIENCE if impatient else 1)
        return _thread_order(threads, session.order, seed)[1]

    def _enter_arguments(self, shared: Any, launch: Launch, parameter_bytes: int) -> dict[int, Buffer]:
        program, arguments = self._program, launch.arguments
        shared.dynamic_bytes = launch.shared
        shared.shared_bytes = program.dynamic_offset + launch.shared + -launch.shared % 16
        regions = {
            C.PARAMETER_ALLOCATION: Buffer("the parameters", shared.parameters, parameter_bytes, False),
            C.DYNAMIC_ALLOCATION: Buffer("dynamic shared memory", program.dynamic_offset, launch.shared),
        }
        _enter(shared, C.PARAMETER_ALLOCATION, regions[C.PARAMETER_ALLOCATION], C.CONST_SPACE)
        _enter(shared, C.DYNAMIC_ALLOCATION, regions[C.DYNAMIC_ALLOCATION], C.SHARED_SPACE)
        written = self.written_buffers(launch)
        for i, buffer in enumerate(arguments.buffers):
            width = poison.telling_width(buffer.dtype, buffer.itemsize)
            regions[C.FIRST_FAR_ALLOCATION + i] = buffer
            _enter(shared, C.FIRST_FAR_ALLOCATION + i, buffer, C.GLOBAL_SPACE, i in written, width)
        return regions


def _enter(shared: Any, number: int, region: Buffer, space: int, expects_writes: bool = False, width: int = 0) -> None:
    place = (state.base_address(number), region.size, region.host)
    shared.allocations[number] = (*place, None, None, 0, space, region.writable, expects_writes, width)


@functools.lru_cache(maxsize=256)
def _thread_order(count: int, order: str, seed: int) -> tuple[np.ndarray, int]:
    """The order, and its address."""
    threads = np.arange(count, dtype=np.uint32)
    if order == "shuffled":
        rng = np.random.default_rng(seed)
        warp_rank = rng.permutation(-(-count // C.WARP_SIZE))[threads // C.WARP_SIZE]
        threads = threads[np.lexsort((rng.permutation(count), warp_rank))]
    elif order == "reversed":
        threads = threads[::-1].copy()
    return threads, threads.ctypes.data


def _block_order(count: int, order: str, seed: int) -> tuple[int, int]:
    """The first block, and the step to the next."""
    if order != "shuffled" or count == 1:
        return (count - 1, count - 1) if order == "reversed" else (0, 1)
    rng = np.random.default_rng(seed)
    stride = int(rng.integers(1, count + 1))
    while math.gcd(stride, count) != 1:
        stride += 1
    return int(rng.integers(count)), stride
