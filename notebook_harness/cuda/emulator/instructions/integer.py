"""Integer arithmetic."""

from notebook_harness.cuda.compile.ptx import BITS, Instruction, Register
from notebook_harness.cuda.emulator.emitter import Emitter, llvm
from notebook_harness.cuda.emulator.instructions.table import INTEGERS, SIGNED, define

_CARRY = Register("carry flag", "pred")


@define("add sub", "s32", "sat")
@define("add sub", INTEGERS)
def add(emit: Emitter, op: Instruction) -> None:
    a, b = emit.sources(op.type)
    if "sat" in op.flags:
        emit.result(emit.intrinsic(f"s{op.opcode}.sat", op.type, a, b))
    else:
        emit.result(emit(f"{op.opcode} {llvm(op.type)} {a}, {b}"))


@define("mul mad", INTEGERS, "lo hi wide")
def multiply(emit: Emitter, op: Instruction) -> None:
    type_, bits = op.type, BITS[op.type]
    a, b = (emit.read(operand, type_) for operand in op.operands[1:3])
    if "lo" in op.flags:
        product = emit(f"mul i{bits} {a}, {b}")
    else:
        wide = f"b{2 * bits}"
        product = emit(f"mul {llvm(wide)} {emit.cast(a, type_, wide)}, {emit.cast(b, type_, wide)}")
        if "hi" in op.flags:
            product = emit.cast(emit(f"lshr {llvm(wide)} {product}, {bits}"), wide, type_)
        else:
            type_ = wide
    if op.opcode == "mad":
        product = emit(f"add {llvm(type_)} {product}, {emit.read(op.operands[3], type_)}")
    emit.result(product, type_)


@define("mul24 mad24", "s32 u32", "lo hi")
def multiply_24_bits(emit: Emitter, op: Instruction) -> None:
    a, b, *rest = emit.sources(op.type)
    product = emit(f"mul i64 {_field(emit, a, op.type, 0, 24)}, {_field(emit, b, op.type, 0, 24)}")
    value = emit.cast(emit(f"lshr i64 {product}, {16 * ('hi' in op.flags)}"), "b64", "b32")
    emit.result(emit(f"add i32 {value}, {rest[0] if rest else 0}"))


def _field(emit: Emitter, word: str, type_: str, start: int, bits: int) -> str:
    """Some bits of a word, extended to 64 by the type's sign."""
    part = emit(f"trunc i32 {emit(f'lshr i32 {word}, {start}')} to i{bits}")
    return emit(f"{'sext' if type_[0] == 's' else 'zext'} i{bits} {part} to i64")


@define("dp4a", "s32 u32")
@define("dp2a", "s32 u32", "lo hi")
def dot_product(emit: Emitter, op: Instruction) -> None:
    a, b, total = emit.sources("b32")
    width, skipped = (8, 0) if op.opcode == "dp4a" else (16, 2 * ("hi" in op.flags))
    for i in range(32 // width):
        x, y = _field(emit, a, op.types[0], i * width, width), _field(emit, b, op.types[1], 8 * (i + skipped), 8)
        total = emit(f"add i32 {total}, {emit.cast(emit(f'mul i64 {x}, {y}'), 'b64', 'b32')}")
    emit.result(total)


def _distance(emit: Emitter, type_: str, a: str, b: str) -> str:
    larger, smaller = (emit.intrinsic(type_[0] + name, type_, a, b) for name in ("max", "min"))
    return emit(f"sub {llvm(type_)} {larger}, {smaller}")


@define("sad", INTEGERS)
def add_distance(emit: Emitter, op: Instruction) -> None:
    a, b, total = emit.sources(op.type)
    emit.result(emit(f"add {llvm(op.type)} {total}, {_distance(emit, op.type, a, b)}"))


@define("vabsdiff4", "s32 u32", "add")
def byte_distances(emit: Emitter, op: Instruction) -> None:
    a, b, total = emit.sources("b32")
    total = total if "add" in op.flags else "0"
    for start in range(0, 32, 8):
        x, y = _field(emit, a, op.types[1], start, 8), _field(emit, b, op.types[2], start, 8)
        distance = emit.cast(_distance(emit, "s64", x, y), "b64", "b32")
        if "add" not in op.flags:
            distance = emit(f"shl i32 {emit(f'and i32 {distance}, 255')}, {start}")
        total = emit(f"add i32 {total}, {distance}")
    emit.result(total)


@define("div rem", INTEGERS)
def divide(emit: Emitter, op: Instruction) -> None:
    """A GPU doesn't trap on x / 0 or MIN / -1, and the host does: keep both away from it."""
    a, b = emit.sources(op.type)
    type_, sign = llvm(op.type), op.type[0]
    unsafe = by_zero = emit(f"icmp eq {type_} {b}, 0")
    if sign == "s":
        lowest = emit(f"icmp eq {type_} {a}, {-(1 << BITS[op.type] - 1)}")
        overflows = emit(f"and i1 {lowest}, {emit(f'icmp eq {type_} {b}, -1')}")
        unsafe = emit(f"or i1 {by_zero}, {overflows}")
    value = emit(f"{sign}{op.opcode} {type_} {a}, {emit.select(unsafe, op.type, 1, b)}")
    emit.result(emit.select(by_zero, op.type, -1, value))


@define("min max", INTEGERS)
def extreme(emit: Emitter, op: Instruction) -> None:
    emit.result(emit.intrinsic(op.type[0] + op.opcode, op.type, *emit.sources(op.type)))


@define("neg abs", SIGNED)
def negate(emit: Emitter, op: Instruction) -> None:
    (a,) = emit.sources(op.type)
    negated = emit(f"sub {llvm(op.type)} 0, {a}")
    emit.result(negated if op.opcode == "neg" else emit.intrinsic("smax", op.type, a, negated))


@define("add sub addc subc", "u32 s32 u64 s64", "cc")
@define("mad madc", "u32 s32 u64 s64", "lo hi cc")
def with_carry(emit: Emitter, op: Instruction) -> None:
    bits = BITS[op.type]
    wide = f"b{2 * bits}"
    *terms, last = emit.sources(op.type)
    first = terms[0]
    if op.opcode.startswith("mad"):
        product = emit(f"mul {llvm(wide)} {', '.join(emit.cast(term, op.type, wide) for term in terms)}")
        first = emit.cast(emit(f"lshr {llvm(wide)} {product}, {bits * ('hi' in op.flags)}"), wide, op.type)
    how = "sub" if op.opcode.startswith("sub") else "add"
    total = emit(f"{how} {llvm(wide)} {emit.cast(first, f'u{bits}', wide)}, {emit.cast(last, f'u{bits}', wide)}")
    if op.opcode.endswith("c"):
        total = emit(f"{how} {llvm(wide)} {total}, {emit.read(_CARRY, wide)}")
    emit.result(emit.cast(total, wide, op.type))
    if "cc" in op.flags:
        emit.write(_CARRY, emit.cast(emit(f"lshr {llvm(wide)} {total}, {bits}"), wide, "pred"), "pred")
