"""Writes the LLVM IR of one PTX function: registers, operands and basic blocks."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

from notebook_harness.cuda.compile import ptx
from notebook_harness.cuda.compile.ptx import BITS, Operand, UnsupportedError

T = TypeVar("T")
_FLOATS = {"f16": "half", "f32": "float", "f64": "double"}
RARE = ', !prof !{!"branch_weights", i32 1, i32 100000}'


def llvm(type_: str) -> str:
    """The LLVM type that holds a PTX type."""
    return _FLOATS.get(type_, f"i{BITS[type_]}")


def real(value: float) -> str:
    """A float constant, in the one spelling that LLVM takes for every float type."""
    return f"0x{struct.pack('>d', value).hex()}"


@dataclass
class Block:
    label: str
    lines: list[str] = field(default_factory=list)
    successors: list[str] = field(default_factory=list)
    #: Registers read before this block writes them, and those it writes.
    reads: set[ptx.Register] = field(default_factory=set)
    writes: set[ptx.Register] = field(default_factory=set)


class Emitter(ABC):
    """What the instruction table writes to. Values are the names of LLVM values, or literals.

    Registers are stack slots, which LLVM promotes. Subclasses decide how memory and calls work.
    """

    def __init__(self, function: ptx.Function, declarations: set[str]) -> None:
        self.function = function
        self.declarations = declarations
        self.blocks = [Block("start")]
        self.registers: dict[ptx.Register, None] = {}
        self.slots: dict[ptx.Variable, None] = {}
        self.instruction = ptx.Instruction("ret", ())
        #: Values that are still at hand: of registers, and of whatever else has been worked out once.
        self.held: dict[Hashable, Any] = {}
        self._count = 0

    @abstractmethod
    def access(self, address: Operand, action: str, values: tuple[str, ...] = ()) -> str:
        """A host pointer for the current instruction to "read", "update", or "write" `values` to."""

    @abstractmethod
    def address_of(self, variable: ptx.Variable) -> str: ...

    @abstractmethod
    def special(self, name: str) -> tuple[str, str]:
        """The value and type of a special register, such as %tid.x, or of a function's address."""

    @abstractmethod
    def call_function(self, name: str, arguments: list[ptx.Variable], results: list[ptx.Variable]) -> None: ...

    @abstractmethod
    def leave(self) -> None:
        """Returns to the caller."""

    def call_indirect(self, target: Operand, arguments: list[ptx.Variable], results: list[ptx.Variable]) -> None:
        raise UnsupportedError("an indirect call")

    def begin(self, statement: ptx.Instruction | ptx.Name) -> None:
        """Called before each label or instruction is lowered."""
        if isinstance(statement, ptx.Name):
            self.place(statement.text)
        else:
            self.instruction = statement

    def execute(self, lower: Callable[[Any, ptx.Instruction], None], op: ptx.Instruction) -> None:
        with self.when(self.read(op.guard, "pred")) if op.guard else nullcontext():
            lower(self, op)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` emits, or else what it emitted on every way here."""
        if key not in self.held:
            self.held[key] = make()
        return self.held[key]

    def count(self, flops: int) -> None:  # noqa: B027 (only a metered kernel counts)
        """Counts floating-point operations."""

    def branch(self, label: str) -> None:
        self.jump(label)

    def __call__(self, operation: str) -> str:
        """Emits an operation, and gives its value."""
        name = f"%{self.fresh('v')}"
        self.do(f"{name} = {operation}")
        return name

    def do(self, line: str) -> None:
        self.blocks[-1].lines.append(line)

    def fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def call(self, name: str, result: str, *arguments: str) -> str:
        """Calls an intrinsic or the runtime. Each argument is written "type value"."""
        types = ", ".join(argument.split()[0] for argument in arguments)
        self.declarations.add(f"declare {result} @{name}({types})")
        text = f"call {result} @{name}({', '.join(arguments)})"
        if result != "void":
            return self(text)
        self.do(text)
        return ""

    def intrinsic(self, name: str, type_: str, *values: str) -> str:
        """An LLVM intrinsic whose operands and result are all of one PTX type."""
        suffix = type_ if type_ in _FLOATS else llvm(type_)
        return self.call(f"llvm.{name}.{suffix}", llvm(type_), *(f"{llvm(type_)} {v}" for v in values))

    def select(self, condition: str, type_: str, yes: object, no: object) -> str:
        return self(f"select i1 {condition}, {llvm(type_)} {yes}, {llvm(type_)} {no}")

    def offset(self, pointer: str, count: object) -> str:
        return self(f"getelementptr i8, ptr {pointer}, i64 {count}")

    def cast(self, value: str, source: str, target: str) -> str:
        """The same bits as another type: cut short, or extended by the source's sign."""
        have, want = BITS[source], BITS[target]
        if have == want:
            return value if llvm(source) == llvm(target) else self(f"bitcast {llvm(source)} {value} to {llvm(target)}")
        how = "trunc" if want < have else "sext" if source[0] == "s" else "zext"
        bits = value if have == 1 else self.cast(value, source, f"b{have}")
        resized = self(f"{how} i{have} {bits} to i{want}")
        return resized if want == 1 else self.cast(resized, f"b{want}", target)

    def read(self, operand: Operand, type_: str) -> str:
        match operand:
            case ptx.Register():
                return self.cast(self.once(operand, lambda: self._load(operand)), operand.type, type_)
            case ptx.Immediate():
                return self._constant(operand, type_)
            case ptx.Negated():
                return self(f"xor i1 {self.read(operand.predicate, 'pred')}, 1")
            case ptx.Variable():
                return self.cast(self.address_of(operand), "u64", type_)
            case ptx.Name():
                return self.cast(*self.special(operand.text), type_)
            case ptx.Address():
                return self(f"add i64 {self.read(operand.base, 'u64')}, {operand.offset}")
        raise UnsupportedError("an operand of this form")

    def _load(self, register: ptx.Register) -> str:
        self.registers[register] = None
        if register not in self.blocks[-1].writes:
            self.blocks[-1].reads.add(register)
        return self(f'load {llvm(register.type)}, ptr %"{register.name}"')

    def _constant(self, operand: ptx.Immediate, type_: str) -> str:
        if type_ == "pred":
            return str(int(operand.value != 0))
        if operand.type != "s64" and type_ in _FLOATS and operand.type != type_:
            how = "fpext" if BITS[type_] > BITS[operand.type] else "fptrunc"
            return self(f"{how} {llvm(operand.type)} {self._constant(operand, operand.type)} to {llvm(type_)}")
        return self.cast(str(operand.value % (1 << BITS[type_])), f"b{BITS[type_]}", type_)

    def sources(self, type_: str) -> list[str]:
        """Every operand of the current instruction but its destination."""
        return [self.read(operand, type_) for operand in self.instruction.operands[1:]]

    def write(self, operand: Operand, value: str, type_: str) -> None:
        if operand == ptx.Name("_"):
            return
        if not isinstance(operand, ptx.Register):
            raise UnsupportedError("a destination of this form")
        self.registers[operand] = None
        self.held[operand] = self.cast(value, type_, operand.type)
        self.do(f'store {llvm(operand.type)} {self.held[operand]}, ptr %"{operand.name}"')
        self.blocks[-1].writes.add(operand)

    def result(self, value: str, type_: str = "") -> None:
        """Writes the current instruction's destination."""
        self.write(self.instruction.operands[0], value, type_ or self.instruction.type)

    def slot(self, variable: ptx.Variable) -> str:
        """Host stack space for a variable, such as an argument on its way into a call."""
        self.slots[variable] = None
        return f'%"{variable.name}"'

    def start(self, label: str) -> None:
        self.blocks.append(Block(label))

    def end(self, terminator: str, *successors: str) -> None:
        """Ends the block. What follows is unreachable, unless a new block is started."""
        self.do(terminator)
        self.blocks[-1].successors += successors
        self.start(self.fresh("dead"))

    def jump(self, label: str) -> None:
        self.end(f'br label %"{label}"', label)

    def place(self, label: str) -> None:
        """Falls through into a new block, which other blocks may lead to as well."""
        self.jump(label)
        self.blocks[-1].label = label
        self.held = {}

    @contextmanager
    def when(self, condition: str, rare: bool = False) -> Iterator[None]:
        then, after = self.fresh("then"), self.fresh("after")
        weights = RARE if rare else ""
        self.end(f"br i1 {condition}, label %{then}, label %{after}{weights}", then, after)
        self.blocks[-1].label = then
        before = dict(self.held)
        yield
        unchanged = before if before == self.held else dict(before.items() & self.held.items())
        self.place(after)
        self.held = unchanged

    def usually(self, value: str, type_: str, unless: str, otherwise: Callable[[], str]) -> str:
        """`value`, but in the rare case what `otherwise` emits. Unlike in a selection, that is computed only then."""
        usual = self.blocks[-1].label
        with self.when(unless, rare=True):
            other, rare = otherwise(), self.blocks[-1].label
        return self(f'phi {llvm(type_)} [{value}, %"{usual}"], [{other}, %"{rare}"]')

    def prologue(self, homes: Mapping[ptx.Register, str] = {}) -> list[str]:
        """Stack slots, but for registers that have `homes`. One that is read before any write is all ones, a NaN."""
        lines = [f'%"{slot.name}" = alloca [{slot.size} x i8], align 16' for slot in self.slots]
        for register in self.registers:
            lines.append(f'%"{register.name}" = {homes.get(register) or f"alloca {llvm(register.type)}"}')
            lines += [] if register in homes else [unset(register)]
        return lines

    def body(self) -> list[str]:
        lines = []
        for block in self.blocks:
            lines += [f'"{block.label}":', *(block.lines or ["unreachable"])]
        return lines


def unset(register: ptx.Register) -> str:
    return f'store i{BITS[register.type]} -1, ptr %"{register.name}"'


def items(operand: Operand) -> tuple[Operand, ...]:
    return operand.items if isinstance(operand, ptx.Group) else (operand,)


def parameter_at(address: Operand, size: int) -> tuple[ptx.Variable, int] | None:
    """The parameter and offset that an address names directly, if it does."""
    match address:
        case ptx.Address(ptx.Variable(space="param") as variable, offset):
            if not 0 <= offset <= variable.size - size:
                raise UnsupportedError("an access outside a parameter")
            return variable, offset
    return None
