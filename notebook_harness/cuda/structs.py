"""A struct argument, given as a dictionary or a tuple, taken apart into its numbers and pointers."""

import ctypes
import re
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from notebook_harness.cuda.compile.layouts import Field, Layout
from notebook_harness.cuda.compile.source import Compiled
from notebook_harness.errors import UsageError, unknown

#: Stands for the value of a field that a dictionary leaves out.
OMITTED = object()


def leaves(name: str, layout: Layout, value: object) -> list[tuple[Field, Any]]:
    """Each field's name is its whole path, and its offset is from the struct's start."""
    return list(_assign(Field(name, 0, layout), value))


def bytes_read(kernel: Compiled, position: int) -> set[int]:
    """Those that the kernel loads straight from one of its parameters, and then uses."""
    code, entry, found = kernel.entry_ptx, kernel.entry, set[int]()
    mentions = Counter(re.findall(r"%\w+", code))
    load = rf"ld\.param(?:\.v\d)?\.[a-z](\d+)\s([^;]*)\[{re.escape(entry)}_param_{position}(?:\+(\d+))?\]"
    for bits, registers, start in re.findall(load, code):
        size = int(bits) // 8
        for i, register in enumerate(re.findall(r"%\w+", registers)):
            first = int(start or 0) + i * size
            found.update(range(first, first + size) if mentions[register] > 1 else ())
    return found


def _within(outer: Field) -> list[Field]:
    return [
        inner._replace(
            name=f"{outer.name}{'' if inner.name[0] == '[' else '.'}{inner.name}", offset=outer.offset + inner.offset
        )
        for inner in outer.layout.fields
    ]


def _is_array(field: Field) -> bool:
    return field.layout.fields[0].name == "[0]"


def _is_whole(field: Field, value: object) -> bool:
    """Whether the value is for all of a struct or an array, and not for its first field."""
    if isinstance(value, np.ndarray) and value.ndim and _is_array(field):
        return not field.layout.fields[0].layout.pointer
    return isinstance(value, Mapping | tuple | list | bytes | np.void | ctypes.Structure)


def _assign(field: Field, value: Any) -> Iterator[tuple[Field, Any]]:
    if not field.layout.fields or isinstance(value, bytes | np.void | ctypes.Structure):
        yield field, value
    elif value is OMITTED or isinstance(value, Mapping):
        yield from _by_name(field, value if isinstance(value, Mapping) else {})
    else:
        values = deque(value if _is_whole(field, value) else [value])
        count = len(values)
        yield from _in_order(field, values)
        if values:
            names = ", ".join(inner.name for inner in field.layout.fields if not inner.is_alternative)
            raise UsageError(f"has {count} values for {field.name}, which takes {count - len(values)} ({names})")


def _by_name(struct: Field, values: Mapping[str, Any]) -> Iterator[tuple[Field, Any]]:
    # A derived struct's field hides its base's of the same name.
    fields = dict(zip((inner.name for inner in struct.layout.fields), _within(struct), strict=True))
    for name in values:
        if name not in fields:
            raise UsageError(f"has an {unknown(f'field of {struct.name}:', name, fields)}")
    for name, field in fields.items():
        yield from _assign(field, values.get(name, OMITTED))


def _in_order(struct: Field, values: deque[Any]) -> Iterator[tuple[Field, Any]]:
    """As in C, an inner struct or array may have a tuple of its own, or take the next values."""
    for field in (inner for inner in _within(struct) if not inner.is_alternative):
        if not values:
            raise UsageError(f"has no value for {field.name}. A dictionary can give the fields by name.")
        if field.layout.fields and not _is_whole(field, values[0]):
            yield from _in_order(field, values)
        else:
            yield from _assign(field, values.popleft())
