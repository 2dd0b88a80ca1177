"""Python values to kernel arguments. A view reaches the kernel as it lies in memory."""

import ctypes
import functools
import numbers
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from notebook_harness.cuda.signature import Parameter
from notebook_harness.errors import UsageError
from notebook_harness.numerics.floats import dtype_of, is_float


@dataclass(frozen=True)
class Buffer:
    """A whole host allocation. On either device it starts on a 256-byte boundary."""

    name: str
    host: int
    size: int
    writable: bool
    itemsize: int

    def bytes(self) -> np.ndarray:
        if not self.size:
            return np.empty(0, np.uint8)
        return np.ctypeslib.as_array((ctypes.c_uint8 * self.size).from_address(self.host))


@dataclass(frozen=True)
class Pointer:
    buffer: int
    offset: int


def bind(
    kernel: str, parameters: tuple[Parameter, ...], values: tuple[object, ...]
) -> tuple[list[Buffer], list[Pointer | bytes]]:
    """Checks and converts the arguments. The caller must keep `values` alive while it uses the buffers."""

    def declaration() -> str:
        return f"{kernel}({', '.join(map(str, parameters))})"

    if len(values) != len(parameters):
        raise UsageError(f"{declaration()} takes {len(parameters)} arguments, but got {len(values)}")
    arguments: list[Pointer | bytes] = [bytes(parameter.size) for parameter in parameters]
    views = {}
    for position, (parameter, value) in enumerate(zip(parameters, values, strict=True)):
        try:
            if not parameter.pointer:
                arguments[position] = _by_value(parameter, value)
            elif value is not None:
                views[position] = _locate(parameter, value)
        except UsageError as error:
            raise UsageError(f"argument {position} ({parameter.name}) of {declaration()} {error}") from None
    buffers: list[Buffer] = []
    for position, (buffer, start) in sorted(views.items(), key=lambda item: item[1][0].host):
        last = buffers[-1] if buffers else None
        if last and buffer.size and buffer.host < last.host + last.size:
            size = max(last.size, buffer.host + buffer.size - last.host)
            name = f"{last.name}/{buffer.name}"
            buffers[-1] = replace(last, name=name, size=size, writable=last.writable or buffer.writable)
        else:
            buffers.append(buffer)
        arguments[position] = Pointer(len(buffers) - 1, start - buffers[-1].host)
    return buffers, arguments


def _locate(parameter: Parameter, value: object) -> tuple[Buffer, int]:
    """The allocation that `value` is a view of, and the address of its first element."""
    if not isinstance(value, np.ndarray):
        raise UsageError(f"must be an array, or None for a null pointer; got {type(value).__name__}")
    if value.dtype.hasobject or not value.dtype.isnative or not _fits(parameter.dtype, value.dtype):
        wanted = parameter.dtype or "plain"
        raise UsageError(f"must be a {wanted} array, but got {value.dtype}. Convert it with .astype().")
    owner: object = value
    low, high = byte_bounds(value)
    while (owner := getattr(owner, "base", None)) is not None:  # as_strided puts a non-array in the chain
        if isinstance(owner, np.ndarray):
            low, high = byte_bounds(owner)
    size = high - low if value.size else 0
    start = value.ctypes.data if value.size else low
    return Buffer(parameter.name, low, size, value.flags.writeable, value.itemsize), start


@functools.cache
def _fits(declared: str, given: np.dtype) -> bool:
    """Signedness may differ, as it may in a C cast; kind and width may not."""
    names = declared.removeprefix("u"), given.name.removeprefix("u")
    return names[0] in ("", names[1]) or names == ("int8", "bool")


def _by_value(parameter: Parameter, value: object) -> bytes:
    dtype = dtype_of(parameter.dtype or np.uint8)
    if not parameter.dtype or dtype.itemsize != parameter.size:
        content = bytes(value) if isinstance(value, bytes | ctypes.Structure) else b""
        if isinstance(value, np.ndarray | np.generic):
            content = value.tobytes()
        if len(content) != parameter.size:
            raise UsageError(f"must be {parameter.size} bytes: a NumPy record, a ctypes structure or bytes")
        return content
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if is_float(dtype):
        if not isinstance(value, numbers.Real) and not (isinstance(value, np.generic) and is_float(value.dtype)):
            raise UsageError(f"must be a number, but got {type(value).__name__}")
        return np.array(value).astype(dtype).tobytes()
    if not isinstance(value, numbers.Integral | np.bool_):
        raise UsageError(f"must be an integer, but got {type(value).__name__}")
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not low <= int(value) <= high:
        raise UsageError(f"must lie in [{low}, {high}], but got {value}")
    return np.array(int(value), dtype).tobytes()
