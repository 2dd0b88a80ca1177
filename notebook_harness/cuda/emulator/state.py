"""The constants and structs of state.cuh, as Python sees them."""

import ctypes
import re
from pathlib import Path
from types import SimpleNamespace
from typing import Any

_HEADER = Path(__file__).with_name("runtime").joinpath("state.cuh").read_text(encoding="utf-8")
_FIELD = re.compile(r"^\s*(\w+)(\**) (\w+)(?:\[(\w+)\])?;", re.MULTILINE)

C = SimpleNamespace(**{name: int(value) for name, value in re.findall(r"(\w+) = (\d+),", _HEADER)})


def _structs() -> dict[str, Any]:
    types: dict[str, Any] = {"u8": ctypes.c_uint8, "u32": ctypes.c_uint32, "u64": ctypes.c_uint64}
    for struct, body in re.findall(r"^struct (\w+) \{(.*?)^\};", _HEADER, re.MULTILINE | re.DOTALL):
        fields = []
        for type_, pointer, name, length in _FIELD.findall(body):
            item = ctypes.c_void_p if pointer else types[type_]
            fields.append((name, item * int(getattr(C, length, length)) if length else item))
        types[struct] = type(struct, (ctypes.Structure,), {"_fields_": fields})
    return types


Allocation, Block, Cell, Launch, Meter, Print, Product, Thread, Warp = map(
    _structs().__getitem__, ("Allocation", "Block", "Cell", "Launch", "Meter", "Print", "Product", "Thread", "Warp")
)


def base_address(allocation: int) -> int:
    """The address of an allocation's first byte."""
    shift = C.FAR_SHIFT if allocation >= C.FIRST_FAR_ALLOCATION else C.NEAR_SHIFT
    return allocation << shift | 1 << shift - 1


def allocation_of(address: int) -> int:
    return address >> (C.FAR_SHIFT if address >> 32 else C.NEAR_SHIFT)
