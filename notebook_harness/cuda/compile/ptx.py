"""A PTX module as data."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from notebook_harness.errors import IncompleteError

BITS = {
    "pred": 1,
    **{f"{kind}{bits}": bits for kind in "bsu" for bits in (8, 16, 32, 64)},
    **{"f16": 16, "bf16": 16, "f16x2": 32, "bf16x2": 32, "tf32": 32, "f32": 32, "f64": 64, "b128": 128},
    **{"e4m3": 8, "e5m2": 8, "e4m3x2": 16, "e5m2x2": 16, "s4": 4, "u4": 4},
}


class UnsupportedError(IncompleteError):
    """PTX that the emulator can't run."""


@dataclass(frozen=True)
class Register:
    name: str
    type: str


@dataclass(frozen=True)
class Immediate:
    """An integer, or the bits of a float when `type` is f32 or f64."""

    value: int
    type: str = "s64"


@dataclass(frozen=True)
class Name:
    """A label, a function, a special register or the sink `_`."""

    text: str


@dataclass(frozen=True)
class Negated:
    predicate: Operand


class Relocation(NamedTuple):
    """Bytes of a variable's initial value that hold `(address of target + addend) >> shift`."""

    position: int
    size: int
    shift: int
    target: Operand
    addend: int


@dataclass(frozen=True)
class Variable:
    name: str
    space: str
    size: int
    align: int
    initial: bytes = b""
    dynamic: bool = False
    relocations: tuple[Relocation, ...] = ()


@dataclass(frozen=True)
class Address:
    base: Operand
    offset: int


@dataclass(frozen=True)
class Group:
    """`{a, b}`, `(a, b)` or `a|b`."""

    items: tuple[Operand, ...]


Operand = Register | Immediate | Name | Negated | Variable | Address | Group
#: (file number, line) pairs, from the instruction itself out through each call that it was inlined at.
Origin = tuple[tuple[int, int], ...]


@dataclass
class Instruction:
    mnemonic: str
    operands: tuple[Operand, ...]
    guard: Operand | None = None
    origin: Origin = ()

    @cached_property
    def opcode(self) -> str:
        return self.mnemonic.partition(".")[0]

    @cached_property
    def types(self) -> tuple[str, ...]:
        return tuple(word for word in self.mnemonic.split(".")[1:] if word in BITS)

    @cached_property
    def modifiers(self) -> tuple[str, ...]:
        """In their order, which matters in `.row.col`."""
        return tuple(word.removesuffix("::cta") for word in self.mnemonic.split(".")[1:] if word not in BITS)

    @cached_property
    def flags(self) -> frozenset[str]:
        return frozenset(self.modifiers)

    @property
    def type(self) -> str:
        return self.types[0]

    @property
    def access_size(self) -> int:
        """The bytes that a load, store, atomic or copy touches."""
        if self.opcode == "cp" and not self.types:
            size = self.operands[2]
            return size.value if isinstance(size, Immediate) else 0
        return BITS[self.type] // 8 * int(self.pick("v2 v4", "v1")[1])

    def pick(self, choices: str, default: str = "") -> str:
        """Which of the space-separated modifiers this instruction has."""
        return next((choice for choice in choices.split() if choice in self.flags), default)


@dataclass
class Function:
    name: str
    is_kernel: bool
    parameters: list[Variable]
    returns: list[Variable]
    #: Instructions and labels; None for a function that is only declared.
    body: list[Instruction | Name] | None = None
    #: The largest block, which `__launch_bounds__` can lower.
    max_threads: int = 1024
    #: The only block that it may be launched with, if it says `.reqntid`.
    required_block: tuple[int, ...] = ()


@dataclass
class Module:
    functions: dict[str, Function] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)
    files: dict[int, str] = field(default_factory=dict)


def pack(variables: list[Variable], start: int = 0) -> tuple[dict[Variable, int], int]:
    """The offset of each variable when they are laid end to end, and where the last one ends."""
    offsets = {}
    for variable in variables:
        offsets[variable] = aligned(start, variable.align)
        start = offsets[variable] + variable.size
    return offsets, start


def aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment
