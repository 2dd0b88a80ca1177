"""`cvt`, between every pair of integer and float types."""

from notebook_harness.cuda.compile.ptx import BITS, Instruction, UnsupportedError
from notebook_harness.cuda.emulator.accesses import ThreadEmitter
from notebook_harness.cuda.emulator.emitter import Emitter, llvm, real
from notebook_harness.cuda.emulator.instructions.floating import clamp, flush
from notebook_harness.cuda.emulator.instructions.half import pack, unpack
from notebook_harness.cuda.emulator.instructions.rounding import DIRECTED, narrow, on_host, shorten, widen
from notebook_harness.cuda.emulator.instructions.table import FLOATS, INTEGERS, define

_TO_INTEGER = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_LARGEST = {"f16": 65504, "bf16": (2 - 2**-7) * 2**127, "tf32": (2 - 2**-10) * 2**127, "e4m3": 448, "e5m2": 57344}
#: Bits of fraction, and the exponent's bias.
_FLOAT8 = {"e4m3": (3, 7), "e5m2": (2, 15)}
_ALL_INTEGERS = f"{INTEGERS} s8 u8"


@define("cvt", "s32 s16 u16 s8 u8 s4 u4 b32", "pack sat", needs="pack")
def saturate_and_pack(emit: Emitter, op: Instruction) -> None:
    """The first operand goes above the second, and the low bits of any third above both."""
    high, low, *rest = emit.sources("s32")
    bits, result = BITS[op.type], rest[0] if rest else "0"
    lowest = -(1 << bits - 1) if op.type[0] == "s" else 0
    for value in (high, low):
        value = emit.intrinsic(
            "smin", "s32", emit.intrinsic("smax", "s32", value, str(lowest)), str(lowest + 2**bits - 1)
        )
        result = emit(f"or i32 {emit(f'shl i32 {result}, {bits}')}, {emit(f'and i32 {value}, {2**bits - 1}')}")
    emit.result(result, "b32")


@define("cvt", _ALL_INTEGERS, "sat")
def between_integers(emit: Emitter, op: Instruction) -> None:
    target, source = op.types
    (value,) = emit.sources(source)
    if "sat" in op.flags:
        lowest = -(1 << BITS[target] - 1) if target[0] == "s" else 0
        value = emit.intrinsic("smax", "b128", emit.cast(value, source, "b128"), str(lowest))
        value, source = emit.intrinsic("smin", "b128", value, str(lowest + (1 << BITS[target]) - 1)), "b128"
    emit.result(emit.cast(value, source, target), target)


@define("cvt", f"{_ALL_INTEGERS} {FLOATS} f16 bf16", f"rn {DIRECTED} {' '.join(_TO_INTEGER)} ftz sat relu satfinite")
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
        emit.result(shorten(emit, _limited(emit, op, value, target), target, op.pick(DIRECTED)), target)
    else:
        value = clamp(emit, op, _to_float(emit, value, source, target, op.pick(DIRECTED)), target)
        emit.result(flush(emit, op, value, target) if target == "f32" else value, target)


@define("cvt", "f16x2 bf16x2 f32", "rn rz relu satfinite")
def to_pair(emit: Emitter, op: Instruction) -> None:
    single = op.type.removesuffix("x2")
    high, low = (
        shorten(emit, _limited(emit, op, value, single), single, op.pick("rz")) for value in emit.sources("f32")
    )
    emit.result(pack(emit, [low, high], single))


@define("cvt", "tf32 f32", "rna satfinite")
def to_tf32(emit: ThreadEmitter, op: Instruction) -> None:
    """Ten bits of fraction, with ties away from zero."""
    value = _limited(emit, op, emit.sources("f32")[0], "tf32")
    bits = emit.cast(value, "f32", "b32")
    rounded = emit(f"and i32 {emit(f'add i32 {bits}, 4096')}, -8192")
    rounded = emit.select(emit(f"fcmp uno float {value}, {real(0)}"), "b32", 0x7FFFE000, rounded)
    emit.result(emit.select(emit.is_exact(), "b32", bits, rounded))


@define("cvt", "e4m3x2 e5m2x2 f32 f16x2", "rn satfinite relu", needs="satfinite")
def to_float8(emit: Emitter, op: Instruction) -> None:
    (target, source), result = op.types, "0"
    values = emit.sources(source)
    for value in values if source == "f32" else unpack(emit, op, values[0], source)[::-1]:
        single = target.removesuffix("x2")
        result = emit(
            f"or i32 {emit(f'shl i32 {result}, 8')}, {_float8(emit, _limited(emit, op, value, single), single)}"
        )
    emit.result(result, "b32")


@define("cvt", "f16x2 e4m3x2 e5m2x2", "rn relu")
def from_float8(emit: Emitter, op: Instruction) -> None:
    if op.type != "f16x2":
        raise UnsupportedError("")
    both, halves = emit.cast(emit.sources("b16")[0], "b16", "b32"), []
    for byte in (emit(f"and i32 {both}, 255"), emit(f"lshr i32 {both}, 8")):
        bits = emit(f"shl i32 {byte}, 8")  # an e5m2 is the upper byte of a half
        if op.types[1] == "e4m3x2":  # in a half's fields this is 256 times too small. It has one NaN, and no infinity
            size = emit(f"shl i32 {emit(f'and i32 {byte}, 127')}, 7")
            size = emit.select(emit(f"icmp eq i32 {size}, {127 << 7}"), "b32", 0x7FFF, size)
            bits = emit(f"or i32 {emit(f'and i32 {bits}, 32768')}, {size}")
        value = widen(emit, emit.cast(bits, "b32", "f16"), "f16")
        value = emit(f"fmul float {value}, {real(256 if op.types[1] == 'e4m3x2' else 1)}")
        halves.append(shorten(emit, clamp(emit, op, value, "f32"), "f16"))
    emit.result(pack(emit, halves, "f16"))


def _limited(emit: Emitter, op: Instruction, value: str, target: str) -> str:
    """A float after `.sat`, `.relu` and `.satfinite`. The last keeps a NaN."""
    value = clamp(emit, op, value, "f32")
    if "satfinite" not in op.flags:
        return value
    largest = real(_LARGEST[target])
    beyond = emit(f"fcmp ogt float {emit.intrinsic('fabs', 'f32', value)}, {largest}")
    return emit.select(beyond, "f32", emit.intrinsic("copysign", "f32", largest, value), value)


def _float8(emit: Emitter, value: str, type_: str) -> str:
    """The byte for a float that is within range, to nearest with ties to even."""
    fraction, bias = _FLOAT8[type_]
    size, dropped = emit.intrinsic("fabs", "f32", value), 23 - fraction
    bits = emit(f"sub i32 {emit.cast(size, 'f32', 'b32')}, {127 - bias << 23}")
    odd = emit(f"and i32 {emit(f'lshr i32 {bits}, {dropped}')}, 1")
    normal = emit(f"lshr i32 {emit(f'add i32 {bits}, ' + emit(f'add i32 {odd}, {(1 << dropped - 1) - 1}'))}, {dropped}")
    steps = emit.intrinsic("roundeven", "f32", emit(f"fmul float {size}, {real(2.0 ** (bias - 1 + fraction))}"))
    is_subnormal = emit(f"fcmp olt float {size}, {real(2.0 ** (1 - bias))}")
    byte = emit.select(is_subnormal, "b32", emit(f"fptoui float {steps} to i32"), normal)
    sign = emit(f"and i32 {emit('lshr i32 ' + emit.cast(value, 'f32', 'b32') + ', 24')}, 128")
    return emit.select(emit(f"fcmp uno float {value}, {real(0)}"), "b32", 127, emit(f"or i32 {sign}, {byte}"))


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
