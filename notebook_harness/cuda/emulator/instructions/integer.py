"""Integer arithmetic."""

from notebook_harness.cuda.emulator.emitter import Emitter, llvm
from notebook_harness.cuda.emulator.instructions.table import INTEGERS, SIGNED, define
from notebook_harness.cuda.emulator.ptx import BITS, Instruction, Register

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
