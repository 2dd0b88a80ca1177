"""Arithmetic in half and bfloat16, singly and in pairs. It is done in wider types, and rounded once."""

from notebook_harness.cuda.compile.ptx import Instruction
from notebook_harness.cuda.emulator.emitter import Emitter
from notebook_harness.cuda.emulator.instructions.floating import SMALLEST_NORMAL, clamp, evaluate, flops, zero_below
from notebook_harness.cuda.emulator.instructions.rounding import narrow, shorten, two_sum, widen
from notebook_harness.cuda.emulator.instructions.table import HALVES, define


def _flushed(emit: Emitter, op: Instruction, value: str, single: str) -> str:
    return zero_below(emit, value, "f32", SMALLEST_NORMAL[single]) if "ftz" in op.flags else value


def unpack(emit: Emitter, op: Instruction, value: str, type_: str) -> list[str]:
    """One or two floats, the low half first."""
    single = type_.removesuffix("x2")
    parts = (
        [value] if single == type_ else [emit.cast(v, "b32", single) for v in (value, emit(f"lshr i32 {value}, 16"))]
    )
    return [_flushed(emit, op, widen(emit, part, single), single) for part in parts]


def pack(emit: Emitter, parts: list[str], single: str) -> str:
    if len(parts) == 1:
        return parts[0]
    low, high = (emit.cast(part, single, "b32") for part in parts)
    return emit(f"or i32 {low}, {emit(f'shl i32 {high}, 16')}")


@define("add sub mul", "f16 f16x2", "rn ftz sat")
@define("fma", HALVES, "rn ftz sat relu")
@define("abs neg", HALVES, "ftz")
@define("min max", HALVES, "ftz NaN xorsign abs")
def arithmetic(emit: Emitter, op: Instruction) -> None:
    single, results = op.type.removesuffix("x2"), []
    for values in zip(*(unpack(emit, op, value, op.type) for value in emit.sources(op.type)), strict=True):
        if op.opcode == "fma":
            a, b, c = (emit(f"fpext float {value} to double") for value in values)
            total, remainder = two_sum(emit, emit(f"fmul double {a}, {b}"), c)
            value = narrow(emit, total, "odd", remainder)
        else:  # a float has over twice a half's digits, so rounding twice does no harm
            value = evaluate(emit, op, "f32", list(values))
        value = shorten(emit, clamp(emit, op, value, "f32"), single)
        if "ftz" in op.flags:
            value = shorten(emit, _flushed(emit, op, widen(emit, value, single), single), single)
        results.append(value)
    emit.count(flops(op) * len(results))
    emit.result(pack(emit, results, single))
