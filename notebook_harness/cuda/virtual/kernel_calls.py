"""The runtime's calls about kernels and their variables, from the registration that nvcc generates to the launch."""

import ctypes
import struct
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from notebook_harness.cuda.compile.stamps import Stamp
from notebook_harness.cuda.compile.units import Unit
from notebook_harness.cuda.launch import Dim3
from notebook_harness.cuda.virtual import headers, launches, memory_calls, properties, stream_calls, streams, symbols
from notebook_harness.cuda.virtual.bridge import Code, CudaError, Host, Int, call, handles, put, refuse
from notebook_harness.cuda.virtual.call_sites import CallSite
from notebook_harness.cuda.virtual.memory import Allocation
from notebook_harness.cuda.virtual.modules import Function, Module
from notebook_harness.errors import IncompleteError

_MAX_DYNAMIC_SHARED = 8
_PTX_IMAGE, _FAT_HEADER = 1, 16
#: cudaLaunchAttribute: its size, and the identifiers that bear on what a launch computes.
_ATTRIBUTE_BYTES, _COOPERATIVE, _CLUSTER = 72, 2, 4

modules: dict[int, Module] = {}
#: By the address of the host's function or variable that stands for each.
functions: dict[int, Function] = {}
_variables: dict[int, tuple[Module, str]] = {}
#: Of the library that is being loaded, in the order that their modules are registered.
_units: list[Unit] = []
_by_library: dict[str, list[Module]] = {}
_loading = threading.RLock()

#: By thread. Python forgets a `threading.local` between the calls of a thread that it didn't start.
_configurations: defaultdict[int, list[tuple[Dim3, Dim3, int, int, CallSite]]] = defaultdict(list)
#: Likewise: where the `<<<…>>>` is, whose launch nvcc's own code is about to make.
_sites: dict[int, CallSite] = {}


@contextmanager
def loading(library: str, units: Sequence[Unit], stamps: Sequence[Stamp] = ()) -> Iterator[None]:
    """Round the loading of a library that was built from these. An edit may have left it as it was."""
    with _loading:
        _units[:], before = [unit for unit in units if unit.is_cuda], set(modules)
        try:
            yield
        finally:
            _units.clear()
        for module in _by_library.setdefault(library, [modules[handle] for handle in modules.keys() - before]):
            module.stamps = stamps


def text_at(address: int) -> str:
    return ctypes.string_at(address).decode(errors="replace")


@handles("__cudaRegisterFatBinary")
def register_module(wrapper: int) -> int:
    """Ours hold one image, which is PTX as text. An object that was compiled elsewhere may hold none."""
    image = ctypes.c_uint64.from_address(wrapper + 8).value + _FAT_HEADER
    kind, _, header, size = struct.unpack("<HHIQ", ctypes.string_at(image, 16))
    text = ctypes.string_at(image + header, size).partition(b"\0")[0] if kind == _PTX_IMAGE else b""
    modules[handle := streams.new_handle()] = Module(text.decode(errors="replace"), _units.pop(0) if _units else None)
    return handle


@handles("__cudaRegisterFatBinaryEnd __cudaUnregisterFatBinary __cudaInitModule")
def finish_module() -> int:
    return 1


@handles("__cudaRegisterFunction")
def register_function(module: int, stub: int, _: int, symbol: int) -> None:
    functions[stub] = modules[module].function(text_at(symbol))


@handles("__cudaRegisterVar")
def register_variable(module: int, shadow: int, _: int, symbol: int) -> None:
    _variables[shadow] = modules[module], text_at(symbol)


@handles("__cudaRegisterManagedVar")
def register_managed(module: int, pointer: int, _: int, symbol: int) -> None:
    if variable := modules[module].variable(text_at(symbol)):
        put(pointer, variable.address)
        _variables[variable.address] = modules[module], text_at(symbol)


def _variable(shadow: int) -> Allocation:
    module, symbol = _variables.get(shadow, (None, ""))
    if not (module and (variable := module.variable(symbol))):
        refuse(Code.INVALID_SYMBOL, "invalid symbol", "what is no __device__ or __constant__ variable,")
    return variable


@handles("cudaMemcpyToSymbol cudaMemcpyToSymbolAsync")
def copy_to_variable(shadow: int, source: int, size: int, offset: int, kind: Int) -> None:
    memory_calls.copy(_variable(shadow).address + offset, source, size, kind)


@handles("cudaMemcpyFromSymbol cudaMemcpyFromSymbolAsync")
def copy_from_variable(target: int, shadow: int, size: int, offset: int, kind: Int) -> None:
    memory_calls.copy(target, _variable(shadow).address + offset, size, kind)


@handles("cudaGetSymbolAddress")
def variable_address(result: int, shadow: int) -> None:
    put(result, _variable(shadow).address)


@handles("cudaGetSymbolSize")
def variable_size(result: int, shadow: int) -> None:
    put(result, _variable(shadow).size)


def function_at(stub: int) -> Function:
    if stub not in functions:
        raise CudaError(Code.INVALID_HANDLE if call.host == Host.PYCUDA else Code.INVALID_FUNCTION)
    return functions[stub]


def attributes_of(function: Function) -> dict[str, int]:
    """In the order that the driver numbers them."""
    needs, capability = launches.needs_of(function), function.kernel.capability or 80
    return {
        "maxThreadsPerBlock": launches.largest_block(function),
        "sharedSizeBytes": needs.static_shared,
        "constSizeBytes": 0,
        "localSizeBytes": 0,
        "numRegs": properties.REGISTERS,
        "ptxVersion": capability,
        "binaryVersion": capability,
        "cacheModeCA": 0,
        "maxDynamicSharedSizeBytes": launches.most_dynamic_shared(function),
    }


@handles("cudaFuncGetAttributes")
def get_attributes(result: int, stub: int) -> None:
    headers.write_struct(result, "cudaFuncAttributes", attributes_of(function_at(stub)))


@handles("cudaFuncSetAttribute cuFuncSetAttribute")
def set_attribute(stub: int, attribute: Int, value: Int) -> None:
    function = function_at(stub)
    if attribute == _MAX_DYNAMIC_SHARED:
        if not 0 <= value <= properties.CAPACITY.shared - launches.needs_of(function).static_shared:
            raise CudaError(Code.INVALID_VALUE)
        function.opted_in = value


@handles("cudaOccupancyMaxActiveBlocksPerMultiprocessor cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags")
@handles("cuOccupancyMaxActiveBlocksPerMultiprocessor")
def occupancy(result: int, stub: int, threads: Int, shared: int) -> None:
    if threads < 1:
        raise CudaError(Code.INVALID_VALUE)
    put(result, launches.blocks_per_multiprocessor(function_at(stub), threads, shared), ctypes.c_int)


@handles("__cudaGetKernel cudaGetKernel")
def get_kernel(result: int, stub: int) -> None:
    put(result, stub)


@handles("__cudaPushCallConfiguration")
def push_configuration(grid: Dim3, block: Dim3, shared: int, stream: int) -> None:
    _configurations[threading.get_ident()].append((grid, block, shared, stream, call.site))


@handles("__cudaPopCallConfiguration")
def pop_configuration(grid: int, block: int, shared: int, stream: int) -> None:
    *shapes, shared_bytes, handle, _sites[threading.get_ident()] = _configurations[threading.get_ident()].pop()
    for place, shape in zip((grid, block), shapes, strict=True):
        ctypes.memmove(place, struct.pack("<3I", *shape), 12)
    put(shared, shared_bytes)
    put(stream, handle)


def gathered(function: Function, pointers: int) -> bytes:
    """The parameter block, from an array with a pointer to each argument."""
    sizes = [parameter.size for parameter in function.kernel.parameters]
    places = (ctypes.c_uint64 * len(sizes)).from_address(pointers)
    return function.pack([ctypes.string_at(place, size) for place, size in zip(places, sizes, strict=True)])


def run(function: Function, grid: Dim3, block: Dim3, shared: int, stream: int, given: bytes, together: bool) -> None:
    stream_calls.check_stream(stream)
    limits = streams.limits_of(symbols.describe(function.symbol)[0], stream) if call.host == Host.TORCH else ()
    ctypes.CDLL(None).fflush(None)  # so that the kernel's printf follows the host's
    try:
        launches.launch(function, grid, block, shared, given, together, limits, call.site)
    finally:
        sys.stdout.flush()


@handles("__cudaLaunchKernel cudaLaunchKernel cudaLaunchCooperativeKernel")
def launch(stub: int, grid: Dim3, block: Dim3, arguments: int, shared: int, stream: int) -> None:
    call.site = _sites.pop(threading.get_ident(), call.site)
    function = function_at(stub)
    run(function, grid, block, shared, stream, gathered(function, arguments), "Cooperative" in call.name)


@handles("cudaLaunchKernelExC")
def launch_configured(configuration: int, stub: int, arguments: int) -> None:
    x, y, z, width, height, depth, shared, stream, first, count = struct.unpack(
        "<6I3QI", ctypes.string_at(configuration, 52)
    )
    places = range(first, first + count * _ATTRIBUTE_BYTES, _ATTRIBUTE_BYTES)
    attributes = dict(struct.unpack("<i4xi", ctypes.string_at(place, 12)) for place in places)
    if attributes.get(_CLUSTER, 1) > 1:
        raise IncompleteError(f"{call.site}: the virtual GPU does not have clusters of blocks")
    function, together = function_at(stub), bool(attributes.get(_COOPERATIVE))
    run(function, (x, y, z), (width, height, depth), shared, stream, gathered(function, arguments), together)
