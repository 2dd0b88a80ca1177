"""Which lane holds which element of a tensor-core operand.

The ISA fixes this for `mma`. It leaves `wmma` open, and here that is tiled in the same way.
"""

import itertools
import re
from dataclasses import dataclass
from typing import NamedTuple, Self

from notebook_harness.cuda.compile.ptx import BITS, Instruction, UnsupportedError
from notebook_harness.cuda.emulator.program import Product
from notebook_harness.cuda.emulator.state import C

_HALF_WMMA = "m16n16k16 m8n32k16 m32n8k16"


class _Family(NamedTuple):
    """Types of A and B that go together."""

    factors: str
    sums: str
    mma_shapes: str
    wmma_shapes: str


_FAMILIES = (
    _Family("f16", "f16 f32", "m8n8k4 m16n8k8 m16n8k16", _HALF_WMMA),
    _Family("bf16", "f32", "m16n8k8 m16n8k16", _HALF_WMMA),
    _Family("tf32", "f32", "m16n8k4 m16n8k8", "m16n16k8"),
    _Family("f64", "f64", "m8n8k4", "m8n8k4"),
    _Family("e4m3 e5m2", "f16 f32", "m16n8k16 m16n8k32", ""),
    _Family("s8 u8", "s32", "m8n8k16 m16n8k16 m16n8k32", _HALF_WMMA),
    _Family("s4 u4", "s32", "m8n8k32 m16n8k32 m16n8k64", "m8n8k32"),
)
MMA_SHAPES = " ".join(family.mma_shapes for family in _FAMILIES)
WMMA_SHAPES = " ".join(family.wmma_shapes for family in _FAMILIES)
#: A register's share of a fragment is a tile of 8 lines, with 4 lanes along each.
_LINES, _LANES_ALONG = 8, 4


@dataclass(frozen=True)
class Fragment:
    """`role` is "a", "b", or "c" for either of C and D."""

    role: str
    type: str
    m: int
    n: int
    k: int

    @classmethod
    def of(cls, op: Instruction, role: str, type_: str) -> Self:
        shape = op.pick(f"{MMA_SHAPES} {WMMA_SHAPES}")
        for family in _FAMILIES:
            shapes = family.wmma_shapes if op.opcode == "wmma" else family.mma_shapes
            if type_ in (family.sums if role == "c" else family.factors).split() and shape in shapes.split():
                return cls(role, type_, *map(int, re.findall(r"\d+", shape)))
        raise UnsupportedError("")

    @property
    def shape(self) -> tuple[int, int]:
        return {"a": (self.m, self.k), "b": (self.k, self.n), "c": (self.m, self.n)}[self.role]

    @property
    def word(self) -> str:
        """The type of its registers."""
        return "b64" if self.type == "f64" else "b32"

    @property
    def per_register(self) -> int:
        return BITS[self.word] // BITS[self.type]

    @property
    def per_lane(self) -> int:
        return self.shape[0] * self.shape[1] // C.WARP_SIZE

    def place(self, lane: int, element: int) -> tuple[int, int]:
        """The row and column of one of a lane's elements."""
        line, position = divmod(lane, _LANES_ALONG)
        together = 2 if self.role == "c" else self.per_register
        tile, along = element // together, position * together + element % together
        width = _LANES_ALONG * together
        if self.role == "b":
            across, down = divmod(tile, self.k // width)
            return down * width + along, across * _LINES + line
        across, down = divmod(tile, self.m // _LINES)
        return down * _LINES + line, across * width + along


def _voltas_place(fragment: Fragment, layout: str, lane: int, element: int) -> tuple[int, int]:
    """Half-precision m8n8k4 makes four products, each in lanes 4i to 4i + 3 and those 16 above."""
    low, high = lane % 4, lane // 16 * 4
    if fragment.role == "c" and fragment.type == "f32":
        return (lane & 1) + (element & 2) + high, (element & 4) + (lane & 2) + (element & 1)
    if fragment.role == "c" or layout == {"a": "row", "b": "col"}[fragment.role]:
        line, depth = low + high, element
    else:
        line, depth = element + high, low
    return (depth, line) if fragment.role == "b" else (line, depth)


def product_of(op: Instruction, counts: list[int]) -> tuple[Product, list[Fragment]]:
    """`counts` has how many registers hold each of A, B, C and D. The first three lie end to end."""
    d, a, b, c = op.types if len(op.types) == 4 else (op.types[0], "f16", "f16", op.types[1])
    fragments = [Fragment.of(op, role, type_) for role, type_ in zip("abcc", (a, b, c, d), strict=True)]
    layouts = [word for word in op.modifiers if word in ("row", "col")]
    first = fragments[0]
    is_voltas = (a, first.k) == ("f16", 4)
    fits = any({a, b} <= set(f.factors.split()) and {c, d} <= set(f.sums.split()) for f in _FAMILIES)
    if not fits or (op.opcode == "mma" and not is_voltas and layouts != ["row", "col"]):
        raise UnsupportedError("")
    problems = 4 if is_voltas else 1
    tables: list[list[int]] = []
    start = 0
    for i, (fragment, count) in enumerate(zip(fragments, counts, strict=True)):
        start, stride = (0, C.RESULT_BYTES) if i == 3 else (start, C.OPERAND_BYTES)
        (rows, columns), end = fragment.shape, start + count * BITS[fragment.word]
        if count * fragment.per_register < problems * fragment.per_lane or end > 8 * stride:
            raise UnsupportedError("this many registers")
        tables.append([0] * (problems * rows * columns))
        for lane, element in itertools.product(range(C.WARP_SIZE), range(problems * fragment.per_lane)):
            if is_voltas:
                row, column = _voltas_place(fragment, layouts[i % 2], lane, element)
                row += lane // 4 % 4 * rows
            else:
                row, column = fragment.place(lane, element)
            tables[-1][row * columns + column] = 8 * stride * lane + start + element * BITS[fragment.type]
        start = end
    places = [
        place
        for problem in range(problems)
        for table in tables
        for place in table[problem * len(table) // problems : (problem + 1) * len(table) // problems]
    ]
    types = [getattr(C, type_.upper()) for type_ in (a, b, c, d)]
    return Product(places, problems, first.m, first.n, first.k, types, "satfinite" in op.flags), fragments
