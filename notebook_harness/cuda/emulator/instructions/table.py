"""The table of instructions. A modifier that no row lists is refused, never ignored."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from notebook_harness.cuda.compile.ptx import Instruction, UnsupportedError

#: Takes an `Emitter`, or a `ThreadEmitter` if only kernels have the instruction.
Lowering = Callable[[Any, Instruction], None]

SIGNED = "s16 s32 s64"
INTEGERS = f"{SIGNED} u16 u32 u64"
WORDS = "b16 b32 b64"
FLOATS = "f32 f64"
HALVES = "f16 f16x2 bf16 bf16x2"
BYTES = "b8 s8 u8"


@dataclass(frozen=True)
class Row:
    types: frozenset[str]
    flags: frozenset[str]
    lower: Lowering
    #: If there are any, the instruction must have one of these modifiers.
    needs: frozenset[str]


TABLE: dict[str, list[Row]] = defaultdict(list)


def define(opcodes: str, types: str = "", flags: str = "", needs: str = "") -> Callable[[Lowering], Lowering]:
    """Adds a row for each opcode. All the arguments are space-separated lists."""

    def add(lower: Lowering) -> Lowering:
        for opcode in opcodes.split():
            TABLE[opcode].append(
                Row(frozenset(types.split()), frozenset(flags.split()), lower, frozenset(needs.split()))
            )
        return lower

    return add


def find(instruction: Instruction) -> Row:
    for row in TABLE.get(instruction.opcode, ()):
        fits = row.types.issuperset(instruction.types) and row.flags >= instruction.flags
        if fits and (not row.needs or row.needs & instruction.flags):
            return row
    raise UnsupportedError("")


def as_markdown() -> str:
    """The table, for docs/instructions.md."""
    opcodes: dict[Row, list[str]] = defaultdict(list)
    for opcode, rows in TABLE.items():
        for row in rows:
            opcodes[row].append(opcode)
    lines = []
    for row, names in opcodes.items():
        family = row.lower.__module__.rpartition(".")[2]
        cells = (family, f"`{' '.join(sorted(names))}`", " ".join(sorted(row.types)), " ".join(sorted(row.flags)))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(["| family | instructions | types | modifiers |", "|---|---|---|---|", *sorted(lines)])
