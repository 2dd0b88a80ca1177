"""Moves, loads, stores and atomics. Threads take turns, so any update is already atomic."""

from notebook_harness.cuda.emulator import ptx
from notebook_harness.cuda.emulator.emitter import Emitter, items, llvm
from notebook_harness.cuda.emulator.instructions.table import BYTES, FLOATS, INTEGERS, WORDS, define
from notebook_harness.cuda.emulator.ptx import BITS, Instruction

_SPACES = "global shared local const param"
_VALUES = f"{BYTES} {INTEGERS} {WORDS} {FLOATS} b128"
_ORDERING = "weak volatile relaxed acquire release acq_rel cta gpu sys"
_CACHE_HINTS = "nc ca cg cs lu cv wb wt L1::evict_first L1::evict_last L1::no_allocate L2::64B L2::128B L2::256B"
_UPDATES = "add min max and or xor exch cas inc dec"


@define("mov", f"{_VALUES} pred f16")
def move(emit: Emitter, op: Instruction) -> None:
    target, source = op.operands
    pieces = items(target) if isinstance(target, ptx.Group) else items(source)
    if len(pieces) == 1:
        emit.write(items(target)[0], emit.read(items(source)[0], op.type), op.type)
        return
    width, whole = BITS[op.type] // len(pieces), llvm(op.type)
    piece_type = f"b{width}"
    if isinstance(target, ptx.Group):
        value = emit.read(source, op.type)
        for i, piece in enumerate(pieces):
            moved = emit(f"lshr {whole} {value}, {i * width}")
            emit.write(piece, emit.cast(moved, op.type, piece_type), piece_type)
    else:
        value = "0"
        for i, piece in enumerate(pieces):
            wide = emit.cast(emit.read(piece, piece_type), piece_type, op.type)
            value = emit(f"or {whole} {value}, {emit(f'shl {whole} {wide}, {i * width}')}")
        emit.result(value)


@define("cvta", "u32 u64", f"to {_SPACES}")
def convert_address(emit: Emitter, op: Instruction) -> None:
    """A pointer names its own allocation, so it is the same in every space."""
    emit.result(emit.sources(op.type)[0])


@define("ld ldu", _VALUES, f"{_SPACES} v2 v4 {_ORDERING} {_CACHE_HINTS}")
def load(emit: Emitter, op: Instruction) -> None:
    targets, size = items(op.operands[0]), BITS[op.type] // 8
    pointer = emit.access(op.operands[1], op.pick(_SPACES), size * len(targets), "read")
    for i, target in enumerate(targets):
        emit.write(target, emit(f"load {llvm(op.type)}, ptr {emit.offset(pointer, i * size)}, align 1"), op.type)


@define("st", _VALUES, f"{_SPACES} v2 v4 {_ORDERING} {_CACHE_HINTS}")
def store(emit: Emitter, op: Instruction) -> None:
    sources, size = items(op.operands[1]), BITS[op.type] // 8
    pointer = emit.access(op.operands[0], op.pick(_SPACES), size * len(sources), "write")
    for i, source in enumerate(sources):
        emit.do(f"store {llvm(op.type)} {emit.read(source, op.type)}, ptr {emit.offset(pointer, i * size)}, align 1")


@define("atom red", f"{INTEGERS} {WORDS} {FLOATS}", f"global shared {_UPDATES} {_ORDERING}")
def atomic(emit: Emitter, op: Instruction) -> None:
    address, *operands = op.operands[op.opcode == "atom" :]
    pointer = emit.access(address, op.pick(_SPACES), BITS[op.type] // 8, "update")
    old = emit(f"load {llvm(op.type)}, ptr {pointer}, align 1")
    new = _updated(emit, op, old, *(emit.read(operand, op.type) for operand in operands))
    emit.do(f"store {llvm(op.type)} {new}, ptr {pointer}, align 1")
    if op.opcode == "atom":
        emit.result(old)


def _updated(emit: Emitter, op: Instruction, old: str, operand: str, replacement: str = "") -> str:
    type_ = llvm(op.type)
    match update := op.pick(_UPDATES):
        case "exch":
            return operand
        case "cas":
            return emit.select(emit(f"icmp eq {type_} {old}, {operand}"), op.type, replacement, old)
        case "min" | "max":
            return emit.intrinsic(op.type[0] + update, op.type, old, operand)
        case "inc":
            wraps = emit(f"icmp uge {type_} {old}, {operand}")
            return emit.select(wraps, op.type, 0, emit(f"add {type_} {old}, 1"))
        case "dec":  # zero wraps round to the largest value, which is never below the operand
            return emit.intrinsic("umin", op.type, emit(f"sub {type_} {old}, 1"), operand)
    return emit(f"{'fadd' if op.type[0] == 'f' else update} {type_} {old}, {operand}")


@define("membar fence", "", f"sc gl {_ORDERING}")
def fence(emit: Emitter, op: Instruction) -> None:
    """Every write is seen at once, so there is nothing to wait for."""
