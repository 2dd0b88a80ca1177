"""A real GPU, through PyCUDA. Arguments are copied in and out round each launch."""

import functools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from notebook_harness.cuda import variables
from notebook_harness.cuda.compile.source import Compiled
from notebook_harness.cuda.faults import Fault, KernelError
from notebook_harness.cuda.launch import Launch

#: A multiple of 256, so that a buffer keeps the alignment that the driver gave.
_GUARD_BYTES = 1024
_GUARD_VALUE = 0xA5
_OLDEST_CAPABILITY = (8, 0)

_modules: weakref.WeakKeyDictionary[Compiled, Any] = weakref.WeakKeyDictionary()


@functools.cache
def why_unavailable() -> str:
    """Why no GPU can be used; empty if one can."""
    try:
        import pycuda.driver as driver
    except ImportError as error:
        return f"PyCUDA can't be imported ({error}); the 'gpu' extra installs it"
    try:
        driver.init()
        capability = driver.Device(0).compute_capability()
    except driver.Error as error:
        return f"the CUDA driver finds none ({error})"
    return "" if capability >= _OLDEST_CAPABILITY else f"this one has compute capability {capability}, below 8.0"


def name() -> str:
    import pycuda.driver as driver

    return str(driver.Device(0).name())


def driver_version() -> int:
    import pycuda.driver as driver

    return int(driver.get_driver_version())


@dataclass(frozen=True)
class Limits:
    #: Bytes, and float32 operations, per second.
    bandwidth: float
    flops: float


def _attribute(name: str) -> int:
    import pycuda.driver as driver

    return int(driver.Device(0).get_attribute(getattr(driver.device_attribute, name)))


def limits() -> Limits:
    """The peaks that the GPU's clocks and widths allow. The driver gives clocks in kHz."""
    import pycuda.driver as driver

    lanes = 64 if driver.Device(0).compute_capability() == (8, 0) else 128
    transfers = 2 * 1000 * _attribute("MEMORY_CLOCK_RATE")
    multiply_adds = lanes * _attribute("MULTIPROCESSOR_COUNT") * 1000 * _attribute("CLOCK_RATE")
    return Limits(transfers * _attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8, 2.0 * multiply_adds)


@functools.cache
def _primary_context() -> Any:
    import pycuda.driver as driver

    return driver.Device(0).retain_primary_context()


@contextmanager
def _active() -> Iterator[Any]:
    """The primary context is the one that torch uses. Left pushed, it aborts the process at exit."""
    import pycuda.driver as driver

    _primary_context().push()
    try:
        yield driver
    finally:
        driver.Context.pop()


def run(launch: Launch, cold_cache: bool = False) -> float:
    """Runs the launch and gives the kernel's time in seconds, without the copies."""
    with _active() as driver:
        try:
            return _run(driver, launch, cold_cache)
        except driver.Error as error:
            advice = "after an illegal access, this process can't use the GPU again"
            fault = Fault("driver", f"the GPU failed to run {launch.kernel.name}: {error}", (advice,))
            raise KernelError([fault]) from error


def _run(driver: Any, launch: Launch, cold_cache: bool) -> float:
    if launch.kernel not in _modules:
        _modules[launch.kernel] = driver.module_from_buffer(launch.kernel.ptx.encode())
    function = _modules[launch.kernel].get_function(launch.kernel.entry)
    if launch.shared:  # needed once static and dynamic together pass 48 kB, and harmless below
        function.set_attribute(driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.shared)
    images = [np.pad(buffer.bytes(), _GUARD_BYTES, constant_values=_GUARD_VALUE) for buffer in launch.arguments.buffers]
    with ExitStack() as stack:
        allocations = []
        for image in images:
            allocations.append(driver.mem_alloc(image.nbytes))
            stack.callback(allocations[-1].free)
            driver.memcpy_htod(allocations[-1], image)
        on_device = [
            (_modules[launch.kernel].get_global(name)[0], content)
            for name, content in variables.of(launch.kernel).in_use.items()
        ]
        for address, content in on_device:
            driver.memcpy_htod(address, content)
        if cold_cache:
            size = 2 * _attribute("L2_CACHE_SIZE")
            filler = driver.mem_alloc(size)
            stack.callback(filler.free)
            driver.memset_d8(filler, 0, size)
        # One block of bytes, by value: PyCUDA would neither align structs nor pack a float16.
        packed = np.frombuffer(launch.arguments.pack([int(a) + _GUARD_BYTES for a in allocations]), np.uint8)
        start, end = driver.Event(), driver.Event()
        start.record()
        function(*([packed] if packed.size else []), grid=launch.grid, block=launch.block, shared=launch.shared)
        end.record()
        end.synchronize()
        for image, allocation in zip(images, allocations, strict=True):
            driver.memcpy_dtoh(image, allocation)
        for address, content in on_device:
            driver.memcpy_dtoh(content, address)
    _copy_back(launch, images)
    return float(end.time_since(start)) / 1000


def _copy_back(launch: Launch, images: list[np.ndarray]) -> None:
    faults = []
    for buffer, image in zip(launch.arguments.buffers, images, strict=True):
        before, content, after = np.split(image, [_GUARD_BYTES, _GUARD_BYTES + buffer.size])
        if (before != _GUARD_VALUE).any() or (after != _GUARD_VALUE).any():
            faults.append(Fault("out of bounds", f"on the GPU, {launch.kernel.name} wrote outside {buffer.name}"))
        if buffer.writable:
            buffer.bytes()[...] = content
        elif not np.array_equal(buffer.bytes(), content):
            faults.append(Fault("read-only", f"on the GPU, {launch.kernel.name} wrote to read-only {buffer.name}"))
    if faults:
        raise KernelError(faults)
