"""A real GPU, through PyCUDA. Arguments are copied in and out round each launch."""

import functools
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from notebook_harness.cuda.faults import Fault, KernelError
from notebook_harness.cuda.launch import Launch
from notebook_harness.cuda.source import Compiled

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


def run(launch: Launch) -> float:
    """Runs the launch and gives the kernel's time in seconds, without the copies."""
    with _active() as driver:
        try:
            return _run(driver, launch)
        except driver.Error as error:
            advice = "after an illegal access, this process can't use the GPU again"
            fault = Fault("driver", f"the GPU failed to run {launch.kernel.name}: {error}", (advice,))
            raise KernelError([fault]) from error


def _run(driver: Any, launch: Launch) -> float:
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
        # One block of bytes, by value: PyCUDA would neither align structs nor pack a float16.
        packed = np.frombuffer(launch.arguments.pack([int(a) + _GUARD_BYTES for a in allocations]), np.uint8)
        start, end = driver.Event(), driver.Event()
        start.record()
        function(*([packed] if packed.size else []), grid=launch.grid, block=launch.block, shared=launch.shared)
        end.record()
        end.synchronize()
        for image, allocation in zip(images, allocations, strict=True):
            driver.memcpy_dtoh(image, allocation)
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
