"""How the compiler lays out a kernel's struct parameters, read from the DWARF of a debug build."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

#: DWARF's numbers for tags, attributes, forms and encodings.
_ARRAY, _CLASS, _ENUM, _PARAMETER, _MEMBER, _POINTER, _STRUCT, _FUNCTION_TYPE, _UNION = 1, 2, 4, 5, 13, 15, 19, 21, 23
_BASE_TYPE, _CONST = 36, 38
_NAME, _BYTES, _BIT_OFFSET, _BITS, _COUNT, _LOCATION, _ENCODING, _TYPE = 3, 11, 12, 13, 55, 56, 62, 73
_FIXED_FORMS = {1: 8, 5: 2, 6: 4, 7: 8, 11: 1, 12: 1, 16: 8, 19: 4}
_STRING_FORM, _BLOCK_FORM, _UNIT_HEADER = 8, 10, 11
_KINDS = {2: "bool", 4: "float", 5: "int", 6: "int", 7: "uint", 8: "uint"}
_HALVES = {"__half": "float16", "__nv_bfloat16": "bfloat16"}
#: The compiler makes a base class a member with this prefix, and names an anonymous struct or union with the other.
_BASE_PREFIX, _ANONYMOUS_PREFIX = "__b_", "__v_"
_POINTER_BYTES = 8
#: The parameter of `nh_probe`, in nh_signature.h.
_PROBED = "nh_kernel"


class Field(NamedTuple):
    name: str
    offset: int
    layout: "Layout"
    #: For a bit field: its lowest bit, and how many it has.
    bits: tuple[int, int] | None = None
    #: It shares its bytes with an earlier field, in a union.
    is_alternative: bool = False


@dataclass(frozen=True)
class Layout:
    """A number, a pointer, a struct, or an array, whose fields are called "[0]", "[1]" and so on."""

    size: int
    #: The NumPy name of a number's type, or of what a pointer points to if that is a number.
    dtype: str = ""
    pointer: bool = False
    const: bool = False
    #: With those of its bases first.
    fields: tuple[Field, ...] = ()


_EMPTY = Layout(1)


@dataclass
class _Entry:
    tag: int
    attributes: dict[int, Any]
    children: list["_Entry"] = field(default_factory=list)


def probe_name(kernel: str) -> str:
    """A kernel with no code, whose debug build describes the parameters of this one."""
    return f"nh_probe<decltype(&{kernel})>"


def of_parameters(debug_ptx: str) -> list[Layout]:
    entries = _entries(debug_ptx)
    function = next(entry for entry in entries.values() if entry.attributes.get(_NAME) == _PROBED)
    while function.tag != _FUNCTION_TYPE:
        function = entries[function.attributes[_TYPE]]
    return [_layout(entries, child.attributes[_TYPE]) for child in function.children if child.tag == _PARAMETER]


def _layout(entries: dict[int, _Entry], position: int | None, pointee: bool = False) -> Layout:
    """Of a `pointee`, only the type and whether it is const."""
    entry = entries[position] if position is not None else _Entry(_STRUCT, {})
    size, inner = entry.attributes.get(_BYTES, 0), entry.attributes.get(_TYPE)
    if entry.tag == _POINTER:
        target = Layout(0) if pointee else _layout(entries, inner, pointee=True)
        return Layout(_POINTER_BYTES, target.dtype, pointer=True, const=target.const)
    if entry.tag in (_BASE_TYPE, _ENUM):
        kind = _KINDS.get(entry.attributes.get(_ENCODING, 5), "") if size <= 8 else ""
        return Layout(size, kind if kind in ("", "bool") else f"{kind}{8 * size}")
    if entry.tag in (_STRUCT, _CLASS, _UNION):
        dtype = _HALVES.get(entry.attributes.get(_NAME, ""), "")
        return Layout(size, dtype, fields=() if dtype or pointee else tuple(_fields(entries, entry)))
    if inner is None:
        return Layout(0)
    layout = _layout(entries, inner, pointee)
    if entry.tag == _ARRAY and not pointee:
        for count in reversed([child.attributes.get(_COUNT, 0) for child in entry.children]):
            layout = Layout(
                count * layout.size, fields=tuple(Field(f"[{i}]", i * layout.size, layout) for i in range(count))
            )
    return replace(layout, const=True) if pointee and entry.tag == _CONST else layout


def _fields(entries: dict[int, _Entry], struct: _Entry) -> Iterator[Field]:
    members = [child.attributes for child in struct.children if child.tag == _MEMBER and _LOCATION in child.attributes]
    for number, member in enumerate(members):
        name, layout = member.get(_NAME, ""), _layout(entries, member[_TYPE])
        offset, is_alternative = _Reader(member[_LOCATION], 1).number(), struct.tag == _UNION and number > 0
        if not name or name.startswith((_BASE_PREFIX, _ANONYMOUS_PREFIX)):
            for inner in layout.fields:
                yield inner._replace(
                    offset=offset + inner.offset, is_alternative=is_alternative or inner.is_alternative
                )
        elif width := member.get(_BITS):  # DWARF counts from the highest bit
            yield Field(name, offset, layout, (8 * layout.size - member[_BIT_OFFSET] - width, width), is_alternative)
        elif layout != _EMPTY and not name.startswith("__nv_no_debug_dummy"):
            yield Field(name, offset, layout, None, is_alternative)


@dataclass
class _Reader:
    content: bytes
    position: int = 0

    def take(self, count: int) -> bytes:
        self.position += count
        return self.content[self.position - count : self.position]

    def number(self) -> int:
        """In LEB128: seven bits to a byte, the lowest first."""
        byte = self.take(1)[0]
        return byte if byte < 0x80 else byte - 0x80 + (self.number() << 7)

    def value(self, form: int) -> Any:
        if form == _STRING_FORM:
            return self.take(self.content.index(0, self.position) + 1 - self.position)[:-1].decode(errors="replace")
        if form == _BLOCK_FORM:
            return self.take(self.take(1)[0])
        return int.from_bytes(self.take(_FIXED_FORMS[form]), "little") if form in _FIXED_FORMS else self.number()


def _section(ptx: str, name: str) -> bytes:
    """Addresses are left to the linker, and read as zero."""
    body = ptx.partition(f".section\t.{name}")[2].partition("}")[0]
    return b"".join(
        (int(item) if item.strip().isdigit() else 0).to_bytes(int(bits) // 8, "little")
        for bits, items in re.findall(r"\.b(\d+) ([^\n]*)", body)
        for item in items.split(",")
    )


def _entries(ptx: str) -> dict[int, _Entry]:
    """By position, which is how they refer to each other."""
    shapes, reader = {}, _Reader(_section(ptx, "debug_abbrev"))
    while code := reader.number():
        tag, has_children = reader.number(), reader.number()
        shapes[code] = tag, has_children, list(iter(lambda: (reader.number(), reader.number()), (0, 0)))
    entries, parents, reader = {}, [_Entry(0, {})], _Reader(_section(ptx, "debug_info"), _UNIT_HEADER)
    while (position := reader.position) < len(reader.content):
        if not (code := reader.number()):
            parents.pop()
            continue
        tag, has_children, forms = shapes[code]
        entries[position] = _Entry(tag, {attribute: reader.value(form) for attribute, form in forms})
        parents[-1].children.append(entries[position])
        if has_children:
            parents.append(entries[position])
    return entries
