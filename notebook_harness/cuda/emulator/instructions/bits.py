"""Logic, shifts and bit fields. PTX clamps shift counts, which LLVM leaves undefined."""

from notebook_harness.cuda.emulator.emitter import Emitter, llvm
from notebook_harness.cuda.emulator.instructions.table import INTEGERS, WORDS, define
from notebook_harness.cuda.emulator.ptx import BITS, Instruction, Operand


def _shift(emit: Emitter, how: str, type_: str, value: object, count: str) -> str:
    """Shifts by a 32-bit count of any size."""
    limit = BITS[type_] - 1
    clamped = emit.cast(emit.intrinsic("umin", "u32", count, str(limit)), "u32", type_)
    shifted = emit(f"{how} {llvm(type_)} {value}, {clamped}")
    return shifted if how == "ashr" else emit.select(emit(f"icmp ugt i32 {count}, {limit}"), type_, 0, shifted)


def _low_byte(emit: Emitter, operand: Operand) -> str:
    return emit(f"and i32 {emit.read(operand, 'u32')}, 255")


def _low_ones(emit: Emitter, type_: str, count: str) -> str:
    return emit(f"xor {llvm(type_)} {_shift(emit, 'shl', type_, -1, count)}, -1")


@define("and or xor", f"{WORDS} pred")
def logic(emit: Emitter, op: Instruction) -> None:
    a, b = emit.sources(op.type)
    emit.result(emit(f"{op.opcode} {llvm(op.type)} {a}, {b}"))


@define("not", f"{WORDS} pred")
def invert(emit: Emitter, op: Instruction) -> None:
    emit.result(emit(f"xor {llvm(op.type)} {emit.sources(op.type)[0]}, -1"))


@define("shl shr", f"{WORDS} {INTEGERS}")
def shift(emit: Emitter, op: Instruction) -> None:
    how = "shl" if op.opcode == "shl" else "ashr" if op.type[0] == "s" else "lshr"
    emit.result(_shift(emit, how, op.type, emit.read(op.operands[1], op.type), emit.read(op.operands[2], "u32")))


@define("shf", "b32", "l r wrap clamp")
def funnel_shift(emit: Emitter, op: Instruction) -> None:
    low, high, count = emit.sources("b32")
    left = "l" in op.flags
    value = emit.intrinsic("fshl" if left else "fshr", "b32", high, low, count)
    if "clamp" in op.flags:
        value = emit.select(emit(f"icmp ugt i32 {count}, 31"), "b32", low if left else high, value)
    emit.result(value)


@define("popc brev", "b32 b64")
def count_or_reverse(emit: Emitter, op: Instruction) -> None:
    name = "ctpop" if op.opcode == "popc" else "bitreverse"
    emit.result(emit.intrinsic(name, op.type, *emit.sources(op.type)))


@define("clz", "b32 b64")
@define("bfind", "u32 u64 s32 s64", "shiftamt")
def leading_zeros(emit: Emitter, op: Instruction) -> None:
    (a,), type_, bits = emit.sources(op.type), llvm(op.type), BITS[op.type]
    if op.type[0] == "s":
        a = emit(f"xor {type_} {a}, {emit(f'ashr {type_} {a}, {bits - 1}')}")
    zeros = emit.call(f"llvm.ctlz.{type_}", type_, f"{type_} {a}", "i1 0")
    if op.opcode == "bfind":
        position = zeros if "shiftamt" in op.flags else emit(f"sub {type_} {bits - 1}, {zeros}")
        zeros = emit.select(emit(f"icmp eq {type_} {a}, 0"), op.type, -1, position)
    emit.result(zeros)


@define("bfe", "u32 u64 s32 s64")
def extract_field(emit: Emitter, op: Instruction) -> None:
    type_, signed = llvm(op.type), op.type[0] == "s"
    start, length = _low_byte(emit, op.operands[2]), _low_byte(emit, op.operands[3])
    moved = _shift(emit, "ashr" if signed else "lshr", op.type, emit.read(op.operands[1], op.type), start)
    value = emit(f"and {type_} {moved}, {_low_ones(emit, op.type, length)}")
    if signed:
        spare = emit.intrinsic("usub.sat", "u32", str(BITS[op.type]), length)
        value = _shift(emit, "ashr", op.type, _shift(emit, "shl", op.type, value, spare), spare)
    emit.result(value)


@define("bfi", "b32 b64")
def insert_field(emit: Emitter, op: Instruction) -> None:
    type_ = llvm(op.type)
    field, base = (emit.read(operand, op.type) for operand in op.operands[1:3])
    start, length = _low_byte(emit, op.operands[3]), _low_byte(emit, op.operands[4])
    mask = _shift(emit, "shl", op.type, _low_ones(emit, op.type, length), start)
    changes = emit(f"xor {type_} {base}, {_shift(emit, 'shl', op.type, field, start)}")
    emit.result(emit(f"xor {type_} {base}, {emit(f'and {type_} {changes}, {mask}')}"))


@define("prmt", "b32")
def permute_bytes(emit: Emitter, op: Instruction) -> None:
    low, high, selectors = (emit.cast(value, "u32", "u64") for value in emit.sources("b32"))
    both, result = emit(f"or i64 {low}, {emit(f'shl i64 {high}, 32')}"), "0"
    for position in range(4):
        selector = emit(f"lshr i64 {selectors}, {4 * position}")
        start = emit(f"shl i64 {emit(f'and i64 {selector}, 7')}, 3")
        byte = emit.cast(emit(f"lshr i64 {both}, {start}"), "u64", "u8")
        wants_sign = emit(f"icmp ne i64 {emit(f'and i64 {selector}, 8')}, 0")
        byte = emit.cast(emit.select(wants_sign, "u8", emit(f"ashr i8 {byte}, 7"), byte), "u8", "u32")
        result = emit(f"or i32 {result}, {emit(f'shl i32 {byte}, {8 * position}')}")
    emit.result(result)
