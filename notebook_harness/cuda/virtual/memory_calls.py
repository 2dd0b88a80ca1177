"""Allocation, copies and fills, for both the runtime's names and the driver's."""

import ctypes

import numpy as np

from notebook_harness.cuda import mapping
from notebook_harness.cuda.virtual import headers, memory, properties
from notebook_harness.cuda.virtual.bridge import Code, CudaError, Host, Int, call, handles, put, put_if_wanted, refuse
from notebook_harness.cuda.virtual.memory import Allocation

#: By cudaMemcpyKind: whether the target, and the source, is said to be on the device.
_DIRECTIONS = {0: (False, False), 1: (True, False), 2: (False, True), 3: (True, True), 4: (False, False)}
_PITCH = 512
#: cudaMemoryType, by an allocation's kind.
_TYPES = {"pinned": 1, "registered": 1, "device": 2, "variable": 2, "tensor": 2, "managed": 3}


def _allocate(result: int, size: int, kind: str) -> None:
    if size > properties.MEMORY:
        raise CudaError(Code.OUT_OF_MEMORY)
    if not size and call.host == Host.PYCUDA:
        raise CudaError(Code.INVALID_VALUE)
    # Torch may wrap the memory in a tensor, which is the CPU's.
    visible = kind != "device" or call.host == Host.TORCH
    put(result, memory.allocate(size, kind, call.site, visible).address if size else 0)


@handles("cudaMalloc cudaMallocAsync cudaMallocFromPoolAsync cuMemAlloc cuMemAllocAsync")
def allocate(result: int, size: int) -> None:
    _allocate(result, size, "device")


@handles("cudaMallocManaged cuMemAllocManaged")
def allocate_managed(result: int, size: int) -> None:
    _allocate(result, size, "managed")


@handles("cudaMallocHost cudaHostAlloc cuMemAllocHost cuMemHostAlloc")
def allocate_pinned(result: int, size: int) -> None:
    _allocate(result, size, "pinned")


@handles("cudaMallocPitch cuMemAllocPitch")
def allocate_rows(result: int, pitch: int, width: int, height: int) -> None:
    put(pitch, padded := width + -width % _PITCH)
    _allocate(result, padded * height, "device")


def _free(address: int, *kinds: str) -> None:
    found = memory.find(address)
    if found and found.address == address and found.freed_at:
        refuse(Code.INVALID_VALUE, "double free", "second free of an allocation", found.history())
    if not found or found.address != address or found.kind not in kinds:
        refuse(Code.INVALID_VALUE, "invalid free", "free of what is not the start of such an allocation")
    memory.free(found, call.site)


@handles("cudaFree cudaFreeAsync cuMemFree cuMemFreeAsync")
def free(address: int) -> None:
    if address:
        _free(address, "device", "managed")


@handles("cudaFreeHost cuMemFreeHost")
def free_pinned(address: int) -> None:
    if address:
        _free(address, "pinned")


@handles("cudaHostRegister cuMemHostRegister")
def register(address: int, size: int) -> None:
    if not (address and size):
        raise CudaError(Code.INVALID_VALUE)
    memory.add(Allocation(address, address, size, lambda: True, "registered", made_at=call.site))


@handles("cudaHostUnregister cuMemHostUnregister")
def unregister(address: int) -> None:
    _free(address, "registered")


def _alive(address: int) -> Allocation:
    if (found := memory.find(address)) is None or found.owner() is None:
        raise CudaError(Code.INVALID_VALUE)
    return found


@handles("cudaHostGetDevicePointer cuMemHostGetDevicePointer")
def device_pointer(result: int, address: int) -> None:
    _alive(address)
    put(result, address)


@handles("cuMemGetAddressRange")
def address_range(start: int, size: int, address: int) -> None:
    found = _alive(address)
    put_if_wanted(start, found.address)
    put_if_wanted(size, found.size)


@handles("cudaPointerGetAttributes")
def pointer_attributes(result: int, address: int) -> None:
    found = memory.find(address)
    kind = _TYPES[found.kind] if found and found.owner() is not None else 0
    values = {"type": kind, "device": 0 if kind else -2, "devicePointer": address if kind else None}
    headers.write_struct(result, "cudaPointerAttributes", values | {"hostPointer": None if kind == 2 else address})


@handles("cudaMemGetInfo cuMemGetInfo")
def room(free: int, total: int) -> None:
    put(free, max(properties.MEMORY - sum(found.size for found in memory.alive("device", "managed")), 0))
    put(total, properties.MEMORY)


def resolve(address: int, size: int, on_device: bool, role: str) -> np.ndarray:
    """The bytes at an address that the call was given. `role` is "source" or "target"."""
    found = memory.find(address, near=on_device)
    is_hosts = found is not None and found.address == found.host and not on_device
    if found and is_hosts and (found.owner() is None or address == found.end):
        found = None  # the host's heap has used that address again
    if found is None:
        if on_device or not address:
            what = "is not device memory" if address else "is a null pointer"
            refuse(Code.INVALID_VALUE, "invalid pointer", f"a {role} that {what}", f"the address is {address:#x}")
        return mapping.at(address, size)
    if found.owner() is None:
        refuse(Code.INVALID_VALUE, "use after free", f"use of a {role} after it was freed", found.history())
    if (offset := address - found.address) < 0 or offset + size > found.size:
        touched = f"it touches bytes {offset} to {offset + size - 1}, but the {role} has {found.size}"
        history = [found.history()] if found.made_at else []
        action = "read" if role == "source" else "write"
        refuse(Code.INVALID_VALUE, "out of bounds", f"out-of-bounds {action}", touched, *history)
    return mapping.at(found.host + offset, size)


def _rows(address: int, pitch: int, width: int, height: int, on_device: bool, role: str) -> np.ndarray:
    if width > pitch and height > 1:
        refuse(Code.INVALID_PITCH, "invalid pitch", f"rows of {width} bytes, with a pitch of {pitch},")
    content = resolve(address, pitch * (height - 1) + width, on_device, role)
    return np.lib.stride_tricks.as_strided(content, (height, width), (pitch, 1))


@handles("cudaMemcpy2D cudaMemcpy2DAsync")
def copy_rows(target: int, target_pitch: int, source: int, pitch: int, width: int, height: int, kind: Int) -> None:
    if kind not in _DIRECTIONS:
        refuse(Code.INVALID_DIRECTION, "invalid direction", f"an unknown direction, {kind},")
    if width and height:
        to_device, from_device = _DIRECTIONS[kind]
        rows = _rows(target, target_pitch, width, height, to_device, "target")
        rows[...] = _rows(source, pitch, width, height, from_device, "source")


@handles("cudaMemcpy cudaMemcpyAsync")
def copy(target: int, source: int, size: int, kind: Int) -> None:
    copy_rows(target, size, source, size, size, 1, kind)


def _copying(kind: int, names: str) -> None:
    @handles(names)
    def copy_one_way(target: int, source: int, size: int) -> None:
        copy(target, source, size, Int(kind))


_copying(1, "cuMemcpyHtoD cuMemcpyHtoDAsync")
_copying(2, "cuMemcpyDtoH cuMemcpyDtoHAsync")
_copying(3, "cuMemcpyDtoD cuMemcpyDtoDAsync")
_copying(4, "cuMemcpy cuMemcpyAsync")


@handles("cuMemcpy2D cuMemcpy2DAsync cuMemcpy2DUnaligned")
def copy_described(description: int) -> None:
    """A CUDA_MEMCPY2D: for each side x, y, its kind, a host pointer, a device pointer, an array and a pitch."""
    words = (ctypes.c_uint64 * 16).from_address(description)
    sides = []
    for x, y, kind, host, device, _, pitch in (words[7:14], words[:7]):
        on_device = kind & 0xFFFFFFFF != _TYPES["pinned"]
        sides.append(((device if on_device else host) + y * pitch + x, pitch, on_device))
    (target, target_pitch, to_device), (source, pitch, from_device) = sides
    copy_rows(target, target_pitch, source, pitch, words[14], words[15], Int(to_device + 2 * from_device))


def _fill(target: int, pitch: int, value: int, width: int, height: int, itemsize: int = 1) -> None:
    if width and height:
        pattern = np.frombuffer((value % (1 << 8 * itemsize)).to_bytes(itemsize, "little"), np.uint8)
        rows = _rows(target, pitch, width * itemsize, height, True, "target")
        for byte in range(itemsize):
            rows[:, byte::itemsize] = pattern[byte]


def _filling(itemsize: int, lines: str, rectangles: str) -> None:
    @handles(lines)
    def fill(target: int, value: Int, count: int) -> None:
        _fill(target, count * itemsize, value, count, 1, itemsize)

    @handles(rectangles)
    def fill_rows(target: int, pitch: int, value: Int, width: int, height: int) -> None:
        _fill(target, pitch, value, width, height, itemsize)


_filling(1, "cudaMemset cudaMemsetAsync", "cudaMemset2D cudaMemset2DAsync")
for _bits in (8, 16, 32):
    _filling(_bits // 8, f"cuMemsetD{_bits} cuMemsetD{_bits}Async", f"cuMemsetD2D{_bits} cuMemsetD2D{_bits}Async")
