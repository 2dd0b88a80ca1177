"""A stand-in for the driver's library, libcuda, on which the real PyCUDA runs."""

import ctypes
import functools
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from notebook_harness.cuda import gpu
from notebook_harness.cuda.compile import ready_made, toolchain
from notebook_harness.cuda.compile.units import Unit
from notebook_harness.cuda.patches import Patches
from notebook_harness.cuda.virtual import (
    bridge,
    device_calls,
    headers,
    kernel_calls,
    libraries,
    properties,
    runtime,
    streams,
)
from notebook_harness.cuda.virtual.bridge import Code, CudaError, Int, handles, put, put_if_wanted
from notebook_harness.cuda.virtual.kernel_calls import text_at
from notebook_harness.cuda.virtual.modules import Module
from notebook_harness.errors import IncompleteError

#: The keys in cuLaunchKernel's `extra`.
_END, _BUFFER, _BUFFER_SIZE = 0, 1, 2
#: The options of cuModuleLoadDataEx that give the size of a log, and are set to how much of it was used.
_LOG_SIZES = (4, 6)
_PRIMARY = streams.new_handle()
_CURAND = "libcurand.so.10"
#: What each PTX that we compiled for PyCUDA came from.
units: dict[str, Unit] = {}


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.stack: list[int] = []


contexts = _Contexts()


def _library() -> bytes:
    toolchain.require("PyCUDA on the virtual GPU")
    names = {
        *re.findall(r"\bcu[A-Z]\w+", headers.text("cuda.h")),
        "cuProfilerInitialize",
        "cuProfilerStart",
        "cuProfilerStop",
    }
    stubs = bridge.stubs_for(names, bridge.Host.PYCUDA)
    return libraries.link([], ["-Wl,-soname,libcuda.so.1"], "libcuda", lambda _: stubs)


@functools.cache
def load() -> None:
    """Before PyCUDA is imported, which is then bound to it for as long as the process lives."""
    library = _library()
    runtime.connect()
    libraries.load_globally(library)
    gpu.stand_ins.add(__name__)
    if (curand := toolchain.home() / "lib" / _CURAND).is_file():  # PyCUDA reads its tables
        ctypes.CDLL(str(curand))


def building_environment(folder: Path) -> dict[str, str]:
    """The variables with which pip can build PyCUDA against the wheels. The result works with a real driver too."""
    if toolchain.why_unavailable():
        return {}
    (folder / "libcuda.so").write_bytes(_library())
    (folder / "libcurand.so").symlink_to(toolchain.home() / "lib" / _CURAND)
    first = {"PATH": toolchain.home() / "bin", "LIBRARY_PATH": folder}
    return {name: os.pathsep.join(filter(None, [str(place), os.environ.get(name)])) for name, place in first.items()}


def install(patches: Patches) -> None:
    """PyCUDA turns an error code into an exception of its own, which has no room for a finding."""
    driver = sys.modules["pycuda.driver"]
    for name in dir(driver):
        if name.startswith(("memcpy_", "memset_", "module_from_")):
            patches.set(driver, name, _raising_findings(getattr(driver, name), driver.Error))
    patches.set(driver.Function, "_launch_kernel", _raising_findings(driver.Function._launch_kernel, driver.Error))


def _raising_findings(function: Callable[..., Any], failure: type[Exception]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        bridge.call.pending = None
        try:
            return function(*arguments, **options)
        except failure:
            if bridge.call.pending is None:
                raise
        raise bridge.call.pending

    return call


@handles("cuInit cuDevicePrimaryCtxRelease cuModuleUnload")
def _nothing_to_do() -> None:
    """A module's variables may outlive it, in arrays."""


@handles("cuGetProcAddress")
def _look_up() -> int:
    """NVIDIA's own runtime asks, when it is loaded for its error messages."""
    return Code.NOT_FOUND


@handles("cuDeviceGet")
def _get_device(result: int, number: Int) -> None:
    device_calls.check_device(number)
    put(result, 0, ctypes.c_int)


@handles("cuDeviceGetName")
def _name(result: int, size: Int) -> None:
    put(result, properties.NAME.encode()[: size - 1], ctypes.c_char * size)


@handles("cuDeviceGetPCIBusId")
def _bus(result: int, size: Int) -> None:
    put(result, b"0000:00:00.0"[: size - 1], ctypes.c_char * size)


@handles("cuDeviceComputeCapability")
def _capability(major: int, minor: int) -> None:
    for place, number in zip((major, minor), properties.CAPABILITY, strict=True):
        put(place, number, ctypes.c_int)


@handles("cuDeviceTotalMem")
def _memory(result: int) -> None:
    put(result, properties.MEMORY)


@handles("cuDevicePrimaryCtxRetain")
def _primary_context(result: int) -> None:
    put(result, _PRIMARY)


@handles("cuCtxCreate")
def _create_context(result: int) -> None:
    contexts.stack.append(streams.new_handle())
    put(result, contexts.stack[-1])


@handles("cuCtxPushCurrent")
def _push(context: int) -> None:
    contexts.stack.append(context)


@handles("cuCtxGetCurrent cuCtxAttach")
def _current(result: int) -> None:
    put(result, contexts.stack[-1] if contexts.stack else 0)


@handles("cuCtxPopCurrent")
def _pop(result: int) -> None:
    if not contexts.stack:
        raise CudaError(Code.INVALID_CONTEXT)
    put_if_wanted(result, contexts.stack.pop())


@handles("cuCtxDetach cuCtxDestroy")
def _destroy_context(context: int) -> None:
    contexts.stack[:] = [other for other in contexts.stack if other != context]


@handles("cuCtxGetDevice")
def _context_device(result: int) -> None:
    if not contexts.stack:
        raise CudaError(Code.INVALID_CONTEXT)
    put(result, 0, ctypes.c_int)


@handles("cuCtxGetApiVersion")
def _api_version(_: int, result: int) -> None:
    device_calls.version(result)


def _load_module(result: int, text: str) -> None:
    if not ready_made.is_ptx(text):
        raise IncompleteError("the virtual GPU runs PTX, and this is machine code: give the source to SourceModule")
    kernel_calls.modules[handle := streams.new_handle()] = Module(text, units.get(text))
    put(result, handle)


@handles("cuModuleLoadData")
def _load_data(result: int, image: int) -> None:
    _load_module(result, text_at(image))


@handles("cuModuleLoadDataEx")
def _load_data_with_options(result: int, image: int, count: Int, options: int, values: int) -> None:
    for position in range(count):
        if ctypes.c_int.from_address(options + 4 * position).value in _LOG_SIZES:
            put(values + 8 * position, 0)
    _load_data(result, image)


@handles("cuModuleLoad")
def _load_file(result: int, name: int) -> None:
    if not (path := Path(os.fsdecode(ctypes.string_at(name)))).is_file():
        raise CudaError(Code.FILE_NOT_FOUND)
    _load_module(result, path.read_text(encoding="utf-8", errors="replace"))


@handles("cuModuleGetFunction")
def _get_function(result: int, module: int, name: int) -> None:
    if (symbol := text_at(name)) not in kernel_calls.modules[module].kernels:
        raise CudaError(Code.NOT_FOUND)
    function = kernel_calls.modules[module].function(symbol)
    kernel_calls.functions[id(function)] = function
    put(result, id(function))


@handles("cuModuleGetGlobal")
def _get_variable(address: int, size: int, module: int, name: int) -> None:
    if not (variable := kernel_calls.modules[module].variable(text_at(name))):
        raise CudaError(Code.NOT_FOUND)
    put_if_wanted(address, variable.address)
    put_if_wanted(size, variable.size)


@handles("cuFuncGetAttribute")
def _function_attribute(result: int, number: Int, function: int) -> None:
    values = dict(enumerate(kernel_calls.attributes_of(kernel_calls.function_at(function)).values()))
    put(result, values.get(number, 0), ctypes.c_int)


@handles("cuFuncSetBlockShape cuFuncSetSharedSize")
def _old_setting() -> None:
    """PyCUDA still calls these, and then gives the same to cuLaunchKernel."""


@handles("cuLaunchKernel")
def _launch(
    handle: int,
    x: Int,
    y: Int,
    z: Int,
    width: Int,
    height: Int,
    depth: Int,
    shared: Int,
    stream: int,
    each: int,
    extra: int,
) -> None:
    function, settings = kernel_calls.function_at(handle), {}
    while extra and (key := ctypes.c_uint64.from_address(extra).value) != _END:
        settings[key], extra = ctypes.c_uint64.from_address(extra + 8).value, extra + 16
    if settings:
        given = ctypes.string_at(settings[_BUFFER], ctypes.c_size_t.from_address(settings[_BUFFER_SIZE]).value)
    else:
        given = kernel_calls.gathered(function, each)
    kernel_calls.run(function, (x, y, z), (width, height, depth), shared, stream, given, together=False)
