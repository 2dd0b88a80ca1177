"""Loads a compiled kernel, and runs launches of it in place on host memory."""

import ctypes
import json
import math
import weakref
from dataclasses import asdict

import numpy as np

from notebook_harness.cuda import cache, nvrtc
from notebook_harness.cuda.arguments import Buffer
from notebook_harness.cuda.emulator import jit, state
from notebook_harness.cuda.emulator.diagnosis import describe_faults
from notebook_harness.cuda.emulator.lowering import KernelLowering
from notebook_harness.cuda.emulator.parser import parse
from notebook_harness.cuda.emulator.program import Program, Site, Static
from notebook_harness.cuda.emulator.ptx import UnsupportedError, aligned
from notebook_harness.cuda.emulator.state import C
from notebook_harness.cuda.faults import KernelError
from notebook_harness.cuda.launch import Launch
from notebook_harness.cuda.source import Compiled

#: A block counts as endless after this many backward branches, plus so many per byte of its arguments.
_BRANCHES_PER_BLOCK, _BRANCHES_PER_BYTE = 2**27, 64
_MAX_BUFFERS = (C.ALLOCATIONS - C.FIRST_FAR_ALLOCATION) // 2
_UNWRITTEN = 0xFF

_loaded: weakref.WeakKeyDictionary[Compiled, "Loaded"] = weakref.WeakKeyDictionary()


def load(kernel: Compiled) -> "Loaded":
    if kernel not in _loaded:
        _loaded[kernel] = Loaded(kernel.ptx, kernel.entry)
    return _loaded[kernel]


def _build(text: str, entry: str) -> bytes:
    ir, program = KernelLowering(parse(text), entry, nvrtc.is_user_file).lower()
    return json.dumps(asdict(program)).encode() + b"\n" + jit.machine_code(ir)


class Loaded:
    """Machine code, with the `__device__` and `__constant__` variables that outlive a launch."""

    def __init__(self, text: str, entry: str) -> None:
        _, self._enter = jit.runtime()
        built = cache.remember(cache.key("emulator", text, entry, jit.fingerprint()), lambda: _build(text, entry))
        header, _, code = built.partition(b"\n")
        fields = json.loads(header)
        fields["sites"] = tuple(Site(**site) for site in fields["sites"])
        fields["statics"] = tuple(Static(**static) for static in fields["statics"])
        self.program = Program(**fields)
        self._library = jit.Library(code)
        self._address = self._library.address(entry)
        self._shared = [static for static in self.program.statics if static.space == "shared"]
        self._variables = {
            static: np.frombuffer(bytearray.fromhex(static.initial_hex).ljust(static.size, b"\0"), np.uint8)
            for static in self.program.statics
            if static.space != "shared"
        }

    def run(self, launch: Launch, order: str, seed: int) -> None:
        launch.check_limits(sum(static.size for static in self._shared), self.program.max_threads)
        if len(launch.arguments.buffers) > _MAX_BUFFERS:
            raise UnsupportedError(f"the emulator takes at most {_MAX_BUFFERS} arrays in one launch")
        threads = math.prod(launch.block)
        addresses = [state.base_address(C.FIRST_FAR_ALLOCATION + i) for i in range(len(launch.arguments.buffers))]
        shared_bytes = sum(aligned(size, 16) for size in (launch.shared, *(s.size for s in self._shared)))
        memory = {
            "parameters": np.frombuffer(launch.arguments.pack(addresses), np.uint8),
            "shared": np.empty(shared_bytes, np.uint8),
            "frames": np.empty(threads * self.program.frame_bytes, np.uint8),
            "locals": np.full(threads * self.program.local_bytes, _UNWRITTEN, np.uint8),
            "threads": np.zeros(threads * ctypes.sizeof(state.Thread), np.uint8),
            "order": _thread_order(threads, order, seed),
        }
        first_block, block_stride = _block_order(math.prod(launch.grid), order, seed)
        budget = _BRANCHES_PER_BLOCK + _BRANCHES_PER_BYTE * sum(buffer.size for buffer in launch.arguments.buffers)
        shared = state.Launch(
            **{name: array.ctypes.data for name, array in memory.items()},
            kernel=self._address,
            shared_bytes=shared_bytes,
            frame_bytes=self.program.frame_bytes,
            local_bytes=self.program.local_bytes,
            first_block=first_block,
            block_stride=block_stride,
            polls_per_block=budget // C.FUEL_PER_POLL,
            nctaid=launch.grid,
            ntid=launch.block,
            thread_count=threads,
            dynamic_bytes=launch.shared,
        )
        regions = self._regions(launch, memory["parameters"], memory["shared"])
        for number, region in regions.items():
            entry = (state.base_address(number), region.size, region.size * region.writable, region.host)
            shared.allocations[number] = entry
        self._enter(ctypes.addressof(shared))
        if shared.fault_count:
            raise KernelError(describe_faults(shared.faults[: shared.fault_count], launch, self.program, regions))

    def _regions(self, launch: Launch, parameters: np.ndarray, shared: np.ndarray) -> dict[int, Buffer]:
        """Everything that the kernel may address, by allocation number."""
        regions = {
            C.LOCAL_ALLOCATION: Buffer("local memory", 0, 0, True, 1),
            C.PARAMETER_ALLOCATION: Buffer("the parameters", parameters.ctypes.data, parameters.size, False, 1),
            C.DYNAMIC_ALLOCATION: Buffer("dynamic shared memory", shared.ctypes.data, launch.shared, True, 1),
            **dict(enumerate(launch.arguments.buffers, C.FIRST_FAR_ALLOCATION)),
        }
        host = shared.ctypes.data + aligned(launch.shared, 16)
        for static in self._shared:
            regions[static.allocation] = Buffer(f"shared {static.short_name}", host, static.size, True, 1)
            host += aligned(static.size, 16)
        for static, array in self._variables.items():
            writable = static.space == "global"
            regions[static.allocation] = Buffer(static.short_name, array.ctypes.data, static.size, writable, 1)
        return regions


def _thread_order(count: int, order: str, seed: int) -> np.ndarray:
    threads = np.arange(count, dtype=np.uint32)
    if order == "shuffled":
        rng = np.random.default_rng(seed)
        warp_rank = rng.permutation(-(-count // C.WARP_SIZE))[threads // C.WARP_SIZE]
        return threads[np.lexsort((rng.permutation(count), warp_rank))]
    return threads[::-1].copy() if order == "reversed" else threads


def _block_order(count: int, order: str, seed: int) -> tuple[int, int]:
    """The first block, and the step to the next."""
    if order != "shuffled":
        return (count - 1, count - 1) if order == "reversed" else (0, 1)
    rng = np.random.default_rng(seed)
    stride = int(rng.integers(1, count + 1))
    while math.gcd(stride, count) != 1:
        stride += 1
    return int(rng.integers(count)), stride
