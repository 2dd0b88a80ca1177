"""`cvt`, between every pair of integer and float types."""

from notebook_harness.cuda.emulator.emitter import Emitter, llvm, real
from notebook_harness.cuda.emulator.instructions.floating import DIRECTED, finish, flush, narrow
from notebook_harness.cuda.emulator.instructions.table import FLOATS, INTEGERS, define
from notebook_harness.cuda.emulator.ptx import BITS, Instruction, UnsupportedError

_TO_INTEGER = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_ALL_INTEGERS = f"{INTEGERS} s8 u8"


def widen(emit: Emitter, value: str, type_: str) -> str:
    """A half or a bfloat16 as a float."""
    if type_ == "f16":
        return emit(f"fpext half {value} to float")
    return emit.cast(emit(f"shl i32 {emit.cast(value, 'u16', 'u32')}, 16"), "b32", "f32")


def shorten(emit: Emitter, value: str, type_: str) -> str:
    """A float as the nearest half or bfloat16, ties to even."""
    if type_ == "f16":
        return emit(f"fptrunc float {value} to half")
    bits = emit.cast(value, "f32", "b32")
    odd = emit(f"and i32 {emit(f'lshr i32 {bits}, 16')}, 1")
    rounded = emit(f"lshr i32 {emit(f'add i32 {bits}, ' + emit(f'add i32 {odd}, 32767'))}, 16")
    is_nan = emit(f"fcmp uno float {value}, {real(0)}")
    return emit.cast(emit.select(is_nan, "b32", 0x7FFF, rounded), "b32", "b16")


@define("cvt", _ALL_INTEGERS, "sat")
def between_integers(emit: Emitter, op: Instruction) -> None:
    target, source = op.types
    (value,) = emit.sources(source)
    if "sat" in op.flags:
        lowest = -(1 << BITS[target] - 1) if target[0] == "s" else 0
        value = emit.intrinsic("smax", "b128", emit.cast(value, source, "b128"), str(lowest))
        value, source = emit.intrinsic("smin", "b128", value, str(lowest + (1 << BITS[target]) - 1)), "b128"
    emit.result(emit.cast(value, source, target), target)


@define("cvt", f"{_ALL_INTEGERS} {FLOATS} f16 bf16", f"rn {DIRECTED} {' '.join(_TO_INTEGER)} ftz sat")
def with_floats(emit: Emitter, op: Instruction) -> None:
    target, source = op.types
    (value,) = emit.sources(source)
    if source in ("f16", "bf16"):
        value, source = widen(emit, value, source), "f32"
    if source == "f32":
        value = flush(emit, op, value, source)
    if rounding := op.pick(" ".join(_TO_INTEGER)):
        value = emit.intrinsic(_TO_INTEGER[rounding], source, value)
    if target[0] in "su":
        name = f"llvm.fpto{target[0]}i.sat.{llvm(target)}.{source}"
        emit.result(emit.call(name, llvm(target), f"{llvm(source)} {value}"), target)
    elif target in ("f16", "bf16"):
        if source != "f32" or op.pick(f"{DIRECTED} sat"):
            raise UnsupportedError("")
        emit.result(shorten(emit, value, target), target)
    else:
        finish(emit, op, _to_float(emit, value, source, target, op.pick(DIRECTED)), target)


def _to_float(emit: Emitter, value: str, source: str, target: str, directed: str) -> str:
    if source == target:
        return value
    if directed and source != "f64" and BITS[source] == 64:
        raise UnsupportedError("")
    if directed and target == "f32":
        return narrow(emit, _to_float(emit, value, source, "f64", ""), directed)
    how = f"{source[0]}itofp" if source[0] in "su" else "fpext" if target == "f64" else "fptrunc"
    return emit(f"{how} {llvm(source)} {value} to {llvm(target)}")
