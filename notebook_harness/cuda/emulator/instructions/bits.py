"""Logic, shifts and bit fields. PTX clamps shift counts, which LLVM leaves undefined."""

from notebook_harness.cuda.compile.ptx import BITS, Immediate, Instruction, Operand, UnsupportedError
from notebook_harness.cuda.emulator.emitter import Emitter, llvm
from notebook_harness.cuda.emulator.instructions.table import INTEGERS, WORDS, define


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


@define("cnot", WORDS)
def logical_not(emit: Emitter, op: Instruction) -> None:
    emit.result(emit(f"icmp eq {llvm(op.type)} {emit.sources(op.type)[0]}, 0"), "pred")


@define("lop3", "b32")
def truth_table(emit: Emitter, op: Instruction) -> None:
    *values, _ = emit.sources("b32")
    table, result = op.operands[4], "0"
    if not isinstance(table, Immediate):
        raise UnsupportedError("a table in a register")
    for row in (row for row in range(8) if table.value >> row & 1):
        a, b, c = (emit(f"xor i32 {value}, {(row >> 2 - i & 1) - 1}") for i, value in enumerate(values))
        result = emit(f"or i32 {result}, {emit(f'and i32 {a}, ' + emit(f'and i32 {b}, {c}'))}")
    emit.result(result)


@define("bmsk", "b32", "clamp wrap")
def bit_mask(emit: Emitter, op: Instruction) -> None:
    start, length = (emit(f"and i32 {value}, {31 if 'wrap' in op.flags else -1}") for value in emit.sources("b32"))
    emit.result(_shift(emit, "shl", "b32", _low_ones(emit, "b32", length), start))


@define("szext", "u32 s32", "clamp wrap")
def extend_field(emit: Emitter, op: Instruction) -> None:
    value, length = emit.sources("b32")
    length = emit(f"and i32 {length}, {31 if 'wrap' in op.flags else -1}")
    spare = emit.intrinsic("usub.sat", "u32", "32", length)
    emit.result(
        _shift(emit, "ashr" if op.type == "s32" else "lshr", "b32", _shift(emit, "shl", "b32", value, spare), spare)
    )


@define("fns", "b32")
def find_nth_set(emit: Emitter, op: Instruction) -> None:
    """Searches up from the base for a positive count, and down for a negative one. A count of 0 tests the base."""
    mask, base, count = emit.sources("b32")
    down = emit(f"icmp slt i32 {count}, 0")
    mask = emit.select(down, "b32", emit.intrinsic("bitreverse", "b32", mask), mask)
    start = emit.select(down, "b32", emit(f"sub i32 31, {base}"), base)
    window = emit.select(emit(f"icmp eq i32 {count}, 0"), "b32", 1, -1)
    mask = emit(f"and i32 {mask}, {_shift(emit, 'shl', 'b32', window, start)}")
    wanted = emit.intrinsic("umax", "u32", emit.select(down, "b32", emit(f"sub i32 0, {count}"), count), "1")
    position = "0"
    for step in (16, 8, 4, 2, 1):  # the highest position with fewer than `wanted` ones below it
        higher = emit(f"add i32 {position}, {step}")
        below = emit.intrinsic("ctpop", "b32", emit(f"and i32 {mask}, {_low_ones(emit, 'b32', higher)}"))
        position = emit.select(emit(f"icmp ult i32 {below}, {wanted}"), "b32", higher, position)
    found = emit(f"icmp uge i32 {emit.intrinsic('ctpop', 'b32', mask)}, {wanted}")
    emit.result(emit.select(found, "b32", emit.select(down, "b32", emit(f"sub i32 31, {position}"), position), -1))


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
