"""Rounding that LLVM has no plain instruction for: the directed modes, and the 16-bit formats."""

from collections.abc import Callable

from notebook_harness.cuda.compile.ptx import BITS
from notebook_harness.cuda.emulator.emitter import Emitter, llvm, real

DIRECTED = "rz rm rp"
_HOST_MODES = {"rz": 0, "rp": 2, "rm": 3}
_IN_MODE = """define internal {result} @"{name}"({parameters}) noinline strictfp {{
  call void @llvm.set.rounding(i32 {mode}) strictfp
  %value = call {result} @llvm.experimental.constrained.{operation}({parameters},
    metadata !"round.dynamic", metadata !"fpexcept.strict") strictfp
  store volatile {result} %value, ptr @nh.rounded
  call void @llvm.set.rounding(i32 1) strictfp
  ret {result} %value
}}"""


def on_host(emit: Emitter, operation: str, mode: str, target: str, source: str, *values: str) -> str:
    """Switches the CPU's own rounding mode round one operation. That is exact, but slow."""
    name = f"nh.{operation}.{mode}.{target}.{source}"
    parameters = ", ".join(f"{llvm(source)} %x{i}" for i in range(len(values)))
    fields = {"result": llvm(target), "parameters": parameters, "mode": _HOST_MODES[mode], "operation": operation}
    # The volatile store keeps the operation ahead of the switch back.
    emit.declarations |= {_IN_MODE.format(name=name, **fields), "@nh.rounded = internal global i64 0"}
    return emit(f'call {llvm(target)} @"{name}"({", ".join(f"{llvm(source)} {value}" for value in values)})')


def two_sum(emit: Emitter, a: str, b: str) -> tuple[str, str]:
    """The sum of two doubles, and what rounding it lost, by Knuth's method."""
    total = emit(f"fadd double {a}, {b}")
    b_share = emit(f"fsub double {total}, {a}")
    a_lost = emit(f"fsub double {a}, {emit(f'fsub double {total}, {b_share}')}")
    return total, emit(f"fadd double {a_lost}, {emit(f'fsub double {b}, {b_share}')}")


def _corrected(emit: Emitter, nearest: str, type_: str, gap: str, mode: str) -> str:
    """Moves the nearest value a step, if that is the wrong side of the exact one. `gap` is exact less nearest."""
    word = f"b{BITS[type_]}"
    too_high, too_low = (emit(f"fcmp {test} double {gap}, {real(0)}") for test in ("olt", "ogt"))
    bits = emit.cast(nearest, type_, word)
    negative = emit(f"icmp slt {llvm(word)} {bits}, 0")
    if mode in ("rz", "odd"):
        wrong, step = emit.select(negative, "pred", too_low, too_high), "-1"
    else:
        wrong, towards = (too_high, 1) if mode == "rm" else (too_low, -1)
        step = emit.select(negative, word, towards, -towards)
    bits = emit(f"add {llvm(word)} {bits}, {emit.select(wrong, word, step, 0)}")
    if mode == "odd":
        bits = emit(f"or {llvm(word)} {bits}, {emit.cast(emit(f'or i1 {too_high}, {too_low}'), 'pred', word)}")
    return emit.cast(bits, word, type_)


def narrow(emit: Emitter, value: str, mode: str, remainder: str = "") -> str:
    """Rounds the exact sum of two doubles, `value + remainder`, to a float.

    The mode is directed, or "odd", after which rounding again to a narrower type does no harm.
    """
    nearest = emit(f"fptrunc double {value} to float")
    gap = emit(f"fsub double {value}, {emit(f'fpext float {nearest} to double')}")
    return _corrected(emit, nearest, "f32", emit(f"fadd double {gap}, {remainder}") if remainder else gap, mode)


def narrow_quickly(emit: Emitter, value: str, mode: str, otherwise: Callable[[], str]) -> str:
    """Rounds a double, itself rounded to nearest, in a directed mode. Between two normal floats, that rounding did no
    harm, and cutting off bits is enough. `otherwise` is for the rest."""
    bits, step = emit.cast(value, "f64", "b64"), 1 << 29
    cut = emit(f"and i64 {bits}, {-step}")
    result = cut
    if mode != "rz":
        outwards = emit(f"icmp {'slt' if mode == 'rm' else 'sge'} i64 {bits}, 0")
        result = emit(f"add i64 {cut}, {emit.select(outwards, 'b64', step, 0)}")
    exponent = emit(f"and i64 {emit(f'lshr i64 {bits}, 52')}, 2047")
    is_extreme = emit(f"icmp ugt i64 {emit(f'sub i64 {exponent}, {1023 - 126}')}, {126 + 126}")
    in_doubt = emit(f"or i1 {is_extreme}, {emit(f'icmp eq i64 {cut}, {bits}')}")
    return emit.usually(emit(f"fptrunc double {emit.cast(result, 'b64', 'f64')} to float"), "f32", in_doubt, otherwise)


def widen(emit: Emitter, value: str, type_: str) -> str:
    """A half or a bfloat16 as a float."""
    if type_ == "f16":
        return emit(f"fpext half {value} to float")
    return emit.cast(emit(f"shl i32 {emit.cast(value, 'u16', 'u32')}, 16"), "b32", "f32")


def shorten(emit: Emitter, value: str, type_: str, directed: str = "") -> str:
    """A float as a half or a bfloat16. Every NaN becomes 0x7fff, as on a GPU."""
    if type_ == "f16":
        result = emit(f"fptrunc float {value} to half")
    else:
        bits = emit.cast(value, "f32", "b32")
        odd = emit(f"and i32 {emit(f'lshr i32 {bits}, 16')}, 1")
        result = emit.cast(
            emit(f"lshr i32 {emit(f'add i32 {bits}, ' + emit(f'add i32 {odd}, 32767'))}, 16"), "b32", "b16"
        )
    if directed:
        exact, nearest = (emit(f"fpext float {x} to double") for x in (value, widen(emit, result, type_)))
        result = _corrected(emit, result, type_, emit(f"fsub double {exact}, {nearest}"), directed)
    return emit.select(emit(f"fcmp uno float {value}, {real(0)}"), type_, emit.cast("32767", "b16", type_), result)
