"""Stands in for pycuda.driver, and is as strict as the real one is known to be. It is no GPU.

It runs the PTX that it is given on the emulator, on memory of its own, so that packing and copying are tested.
"""

import re
from types import SimpleNamespace

import numpy as np

from notebook_harness.cuda import variables
from notebook_harness.cuda.arguments import Arguments, Buffer, Pointer
from notebook_harness.cuda.compile.parser import parse
from notebook_harness.cuda.compile.ptx import pack
from notebook_harness.cuda.compile.source import Compiled
from notebook_harness.cuda.emulator import device
from notebook_harness.cuda.faults import KernelError
from notebook_harness.cuda.launch import CAPACITIES, Launch
from notebook_harness.cuda.session import LaunchRecord, Session


class Error(Exception):
    pass


class Driver:
    Error = Error
    function_attribute = SimpleNamespace(MAX_DYNAMIC_SHARED_SIZE_BYTES=8)
    device_attribute = SimpleNamespace(
        MEMORY_CLOCK_RATE=2_619_000,
        GLOBAL_MEMORY_BUS_WIDTH=5120,
        MULTIPROCESSOR_COUNT=132,
        CLOCK_RATE=1_980_000,
        L2_CACHE_SIZE=4096,
        MAX_SHARED_MEMORY_PER_BLOCK_OPTIN=101376,
        MAX_THREADS_PER_MULTIPROCESSOR=1536,
    )

    def __init__(self):
        self.variables = {}
        self.memory, self.events = {}, []
        self.pushed = self.launches = self.allocated = 0
        self.dead = False
        self.capability, self.version = (9, 0), 13000
        #: What "the hardware" does, for a kernel that the emulator can't run or that would take it too long.
        self.instead = None
        #: Lets a test make "the hardware" misbehave after a launch.
        self.tamper = lambda: None
        self.Context = SimpleNamespace(pop=lambda: self._push(-1))

    def _push(self, step):
        self.pushed += step
        assert self.pushed >= 0, "pop without a push"

    def usable(self):
        assert self.pushed, "no context is current"
        if self.dead:
            raise Error("an illegal memory access was encountered")

    def init(self):
        pass

    def Device(self, _):
        context = SimpleNamespace(push=lambda: self._push(1))
        return SimpleNamespace(
            get_attribute=int,
            name=lambda: "stand-in",
            compute_capability=lambda: self.capability,
            retain_primary_context=lambda: context,
        )

    def get_driver_version(self):
        return self.version

    def memset_d8(self, address, value, size):
        self.usable()
        self.events.append("memset")
        self.memory[address][:size] = value

    def Event(self):
        return SimpleNamespace(
            record=lambda: self.events.append("event"), synchronize=self.usable, time_since=lambda _: 1.0
        )

    def mem_alloc(self, size):
        self.usable()
        assert size > 0, "cuMemAlloc refuses 0 bytes"
        self.allocated += 1
        address = _Allocation(0x7F << 40 | self.allocated << 28)
        address.free = lambda: self.memory.pop(address)
        self.memory[address] = np.full(size, 0xCD, np.uint8)
        return address

    def memcpy_htod(self, address, array):
        self.usable()
        self.events.append("copy")
        (self.memory | self.variables)[address][:] = array

    def memcpy_dtoh(self, array, address):
        self.usable()
        self.events.append("copy")
        array[:] = (self.memory | self.variables)[address]

    def module_from_buffer(self, content):
        self.usable()
        assert re.search(rb"\.version (9\.0|8\.\d)", content), "a 13.0 driver rejects later PTX"
        text = content.decode()

        def get_global(name):
            self.variables[name] = variables.of(Compiled("", "", (), text, {"on the GPU": text}, {})).view(
                name, np.uint8
            )
            return name, self.variables[name].size

        return SimpleNamespace(get_function=lambda entry: _Function(self, text, entry), get_global=get_global)


class _Allocation(int):
    pass


class _Function:
    def __init__(self, driver, text, entry):
        self.driver, self.text, self.entry, self.shared_limit = driver, text, entry, 48 * 1024

    def set_attribute(self, attribute, value):
        assert attribute == Driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.shared_limit = value

    def __call__(self, *arguments, grid, block, shared):
        driver = self.driver
        driver.usable()
        assert len(grid) == len(block) == 3
        assert all(type(size) is int and size > 0 for size in (*grid, *block))
        assert shared <= self.shared_limit, "set MAX_DYNAMIC_SHARED_SIZE_BYTES first"
        assert not any(isinstance(argument, np.float16) for argument in arguments), "PyCUDA can't pack a float16"
        packed = b"".join(argument.tobytes() for argument in arguments)  # a bare array goes by value
        offsets, size = pack(parse(self.text).functions[self.entry].parameters)
        assert len(packed) == size, "the parameter block has the wrong size"
        buffers = [Buffer("device memory", array.ctypes.data, array.size, True, 1) for array in driver.memory.values()]
        pointers = [
            p for variable, start in offsets.items() if variable.size == 8 for p in self._pointer(packed, start)
        ]
        compiled = Compiled(self.entry, self.entry, (), self.text, {"on the GPU": self.text}, {})
        launch = Launch(compiled, grid, block, shared, Arguments(packed, buffers, pointers), CAPACITIES[90])
        driver.events.append("launch")
        driver.launches += 1
        try:
            if driver.instead:
                driver.instead(*(array[1024:-1024] for array in driver.memory.values()))
            else:
                device.run(launch, Session(), LaunchRecord(self.entry, "emulator", "", grid, block))
        except KernelError:
            driver.dead = True  # it shows at the next synchronise
        driver.tamper()

    def _pointer(self, packed, start):
        number = int.from_bytes(packed[start : start + 8], "little")
        for position, (address, array) in enumerate(self.driver.memory.items()):
            if 0 <= number - address < array.size:
                yield Pointer(start, position, number - address)
