"""`cvt`, between every pair of integer and float types."""

from notebook_harness.cuda.emulator.emitter import Emitter, llvm, real
from notebook_harness.cuda.emulator.instructions.floating import clamp, flush
from notebook_harness.cuda.emulator.instructions.half import pack
from notebook_harness.cuda.emulator.instructions.rounding import DIRECTED, narrow, on_host, shorten, widen
from notebook_harness.cuda.emulator.instructions.table import FLOATS, INTEGERS, define
from notebook_harness.cuda.emulator.ptx import BITS, Instruction, UnsupportedError

_TO_INTEGER = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_ALL_INTEGERS = f"{INTEGERS} s8 u8"


@define("cvt", _ALL_INTEGERS, "sat")
def between_integers(emit: Emitter, op: Instruction) -> None:
    target, source = op.types
    (value,) = emit.sources(source)
    if "sat" in op.flags:
        lowest = -(1 << BITS[target] - 1) if target[0] == "s" else 0
        value = emit.intrinsic("smax", "b128", emit.cast(value, source, "b128"), str(lowest))
        value, source = emit.intrinsic("smin", "b128", value, str(lowest + (1 << BITS[target]) - 1)), "b128"
    emit.result(emit.cast(value, source, target), target)


@define("cvt", f"{_ALL_INTEGERS} {FLOATS} f16 bf16", f"rn {DIRECTED} {' '.join(_TO_INTEGER)} ftz sat relu")
def with_floats(emit: Emitter, op: Instruction) -> None:
    target, source = op.types
    (value,) = emit.sources(source)
    if source == "f32":
        value = flush(emit, op, value, source)
    elif source in ("f16", "bf16"):
        value, source = widen(emit, value, source), "f32"
    if rounding := op.pick(" ".join(_TO_INTEGER)):
        value = emit.intrinsic(_TO_INTEGER[rounding], source, value)
    if target[0] in "su":
        emit.result(_to_integer(emit, value, source, target), target)
    elif target in ("f16", "bf16"):
        if target == "bf16" and source[0] != "f":
            raise UnsupportedError("")
        if source != "f32":  # a 64-bit integer that a double can't hold overflows a half anyway
            value = narrow(emit, _to_float(emit, value, source, "f64", ""), "odd")
        emit.result(shorten(emit, clamp(emit, op, value, "f32"), target, op.pick(DIRECTED)), target)
    else:
        value = clamp(emit, op, _to_float(emit, value, source, target, op.pick(DIRECTED)), target)
        emit.result(flush(emit, op, value, target) if target == "f32" else value, target)


@define("cvt", "f16x2 bf16x2 f32", "rn rz relu")
def to_pair(emit: Emitter, op: Instruction) -> None:
    single = op.type.removesuffix("x2")
    high, low = (shorten(emit, clamp(emit, op, value, "f32"), single, op.pick("rz")) for value in emit.sources("f32"))
    emit.result(pack(emit, [low, high], single))


@define("cvt", "tf32 f32", "rna")
def to_tf32(emit: Emitter, op: Instruction) -> None:
    """Ten bits of fraction, with ties away from zero."""
    (value,) = emit.sources("f32")
    rounded = emit(f"and i32 {emit('add i32 4096, ' + emit.cast(value, 'f32', 'b32'))}, -8192")
    emit.result(emit.select(emit(f"fcmp uno float {value}, {real(0)}"), "b32", 0x7FFFE000, rounded))


def _to_integer(emit: Emitter, value: str, source: str, target: str) -> str:
    """It saturates. A NaN gives 0, or the top bit alone if either type has 64 bits."""
    result = emit.call(f"llvm.fpto{target[0]}i.sat.{llvm(target)}.{source}", llvm(target), f"{llvm(source)} {value}")
    if 64 not in (BITS[source], BITS[target]):
        return result
    return emit.select(emit(f"fcmp uno {llvm(source)} {value}, {real(0)}"), target, -(1 << BITS[target] - 1), result)


def _to_float(emit: Emitter, value: str, source: str, target: str, directed: str) -> str:
    if source == target:
        return value
    if directed and source in ("s64", "u64"):
        return _from_long(emit, value, source, target, directed)
    if directed and target == "f32":
        return narrow(emit, _to_float(emit, value, source, "f64", ""), directed)
    how = f"{source[0]}itofp" if source[0] in "su" else "fpext" if target == "f64" else "fptrunc"
    return emit(f"{how} {llvm(source)} {value} to {llvm(target)}")


def _from_long(emit: Emitter, value: str, source: str, target: str, directed: str) -> str:
    """Each half of the integer is exact in a double, so only their sum rounds. Twice one way is as good as once."""
    high = emit(f"{source[0]}itofp i64 {emit(f'and i64 {value}, {-(2**32)}')} to double")
    low = emit(f"uitofp i32 {emit.cast(value, source, 'u32')} to double")
    total = on_host(emit, "fadd", directed, "f64", "f64", high, low)
    return total if target == "f64" else narrow(emit, total, directed)
