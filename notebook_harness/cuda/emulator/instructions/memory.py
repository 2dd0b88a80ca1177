"""Moves, loads, stores and atomics. Threads take turns, so any update is already atomic."""

from notebook_harness.cuda.compile import ptx
from notebook_harness.cuda.compile.ptx import BITS, Instruction, Operand, UnsupportedError
from notebook_harness.cuda.emulator.accesses import ThreadEmitter
from notebook_harness.cuda.emulator.emitter import Emitter, items, llvm
from notebook_harness.cuda.emulator.instructions.floating import SMALLEST_NORMAL, zero_below
from notebook_harness.cuda.emulator.instructions.half import pack, unpack
from notebook_harness.cuda.emulator.instructions.rounding import shorten
from notebook_harness.cuda.emulator.instructions.table import BYTES, FLOATS, INTEGERS, WORDS, define
from notebook_harness.cuda.emulator.state import C

_SPACES = "global shared local const param"
_VALUES = f"{BYTES} {INTEGERS} {WORDS} {FLOATS} b128"
_ORDERING = "weak volatile relaxed acquire release acq_rel cta gpu sys"
_EVICTION = "L1::evict_first L1::evict_last L1::evict_normal L1::evict_unchanged L1::no_allocate"
_PRIORITIES = "L2::evict_first L2::evict_last L2::evict_normal L2::evict_unchanged"
_CACHE_HINTS = f"nc ca cg cs lu cv wb wt {_EVICTION} L2::cache_hint L2::64B L2::128B L2::256B"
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


@define("isspacep", "", "global shared local const")
def is_in_space(emit: ThreadEmitter, op: Instruction) -> None:
    space = emit.runtime("nh_space", "i32", f"i64 {emit.sources('u64')[0]}")
    emit.result(emit(f"icmp eq i32 {space}, {vars(C)[op.pick(_SPACES).upper() + '_SPACE']}"), "pred")


@define("prefetch prefetchu", "", "global local L1 L2 L2::evict_last L2::evict_normal")
def prefetch(emit: Emitter, op: Instruction) -> None:
    """A hint, which may have any address."""


@define("createpolicy", "b64", f"fractional range global {_PRIORITIES}")
def cache_policy(emit: Emitter, op: Instruction) -> None:
    """An opaque hint, for `.L2::cache_hint`."""
    emit.result("0")


def _elements(op: Instruction, operand: Operand) -> tuple[Operand, ...]:
    if len(items(operand)) * BITS[op.type] != 8 * op.access_size:
        raise UnsupportedError("this many elements")
    return items(operand)


@define("ld ldu", _VALUES, f"{_SPACES} v2 v4 {_ORDERING} {_CACHE_HINTS}")
def load(emit: Emitter, op: Instruction) -> None:
    size, pointer = BITS[op.type] // 8, emit.access(op.operands[1], "read")
    for i, target in enumerate(_elements(op, op.operands[0])):
        emit.write(target, emit(f"load {llvm(op.type)}, ptr {emit.offset(pointer, i * size)}, align 1"), op.type)


@define("st", _VALUES, f"{_SPACES} v2 v4 {_ORDERING} {_CACHE_HINTS}")
def store(emit: Emitter, op: Instruction) -> None:
    if op.pick("volatile relaxed release") and isinstance(emit, ThreadEmitter) and emit.analysis.claims_flag(op):
        emit.stop(C.GIVING_WAY)  # on a GPU, every thread that was polling may have seen the same value
    values = tuple(emit.read(source, op.type) for source in _elements(op, op.operands[1]))
    size, pointer = BITS[op.type] // 8, emit.access(op.operands[0], "write", values)
    for i, value in enumerate(values):
        emit.do(f"store {llvm(op.type)} {value}, ptr {emit.offset(pointer, i * size)}, align 1")


@define("atom red", "s32 u32 s64 u64", f"global shared add min max inc dec L2::cache_hint {_ORDERING}")
@define("atom red", WORDS, f"global shared and or xor exch cas L2::cache_hint {_ORDERING}")
@define("atom red", FLOATS, f"global shared add L2::cache_hint {_ORDERING}")
@define("atom red", "f16 f16x2", f"global shared add noftz L2::cache_hint {_ORDERING}")
def atomic(emit: Emitter, op: Instruction) -> None:
    address, *operands = op.operands[op.opcode == "atom" : -1 if "L2::cache_hint" in op.flags else None]
    pointer = emit.access(address, "update")
    old = emit(f"load {llvm(op.type)}, ptr {pointer}, align 1")
    new = _updated(emit, op, old, *(emit.read(operand, op.type) for operand in operands))
    emit.do(f"store {llvm(op.type)} {new}, ptr {pointer}, align 1")
    if op.opcode == "atom":
        emit.result(old)


def _float_sum(emit: Emitter, op: Instruction, a: str, b: str) -> str:
    emit.count(2 if op.type == "f16x2" else 1)
    if "f16" in op.type:
        pairs = zip(unpack(emit, op, a, op.type), unpack(emit, op, b, op.type), strict=True)
        return pack(emit, [shorten(emit, emit(f"fadd float {x}, {y}"), "f16") for x, y in pairs], "f16")
    if op.type == "f64" or "shared" in op.flags:
        return emit(f"fadd {llvm(op.type)} {a}, {b}")
    a, b = (zero_below(emit, value, "f32", SMALLEST_NORMAL["f32"]) for value in (a, b))  # in global memory alone
    return zero_below(emit, emit(f"fadd float {a}, {b}"), "f32", SMALLEST_NORMAL["f32"])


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
        case "add" if op.type[0] == "f":
            return _float_sum(emit, op, old, operand)
    return emit(f"{update} {type_} {old}, {operand}")
