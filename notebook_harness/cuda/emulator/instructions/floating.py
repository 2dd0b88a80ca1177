"""Float arithmetic."""

from notebook_harness.cuda.compile.ptx import Instruction
from notebook_harness.cuda.emulator import jit
from notebook_harness.cuda.emulator.emitter import Emitter, llvm, real
from notebook_harness.cuda.emulator.instructions.rounding import DIRECTED, narrow, narrow_quickly, on_host, two_sum
from notebook_harness.cuda.emulator.instructions.table import FLOATS, define

SMALLEST_NORMAL = {"f16": 2.0**-14, "bf16": 2.0**-126, "f32": 2.0**-126, "f64": 2.0**-1022}
_FUNCTIONS = {"sqrt": "sqrt", "abs": "fabs", "ex2": "exp2", "lg2": "log2", "sin": "sin", "cos": "cos"}
_AVX512_MODES = {"rm": 9, "rp": 10, "rz": 11}
# Masks for llvm.is.fpclass. PTX counts zeros as normal.
_CLASSES = {"finite": 0x1F8, "infinite": 0x204, "number": 0x3FC, "notanumber": 0x3, "normal": 0x168, "subnormal": 0x90}


def zero_below(emit: Emitter, value: str, type_: str, limit: float) -> str:
    tiny = emit(f"fcmp olt {llvm(type_)} {emit.intrinsic('fabs', type_, value)}, {real(limit)}")
    return emit.select(tiny, type_, emit.intrinsic("copysign", type_, real(0), value), value)


def flush(emit: Emitter, op: Instruction, value: str, type_: str) -> str:
    """Under `.ftz`, a subnormal becomes a zero of the same sign."""
    return zero_below(emit, value, type_, SMALLEST_NORMAL[type_]) if "ftz" in op.flags else value


def clamp(emit: Emitter, op: Instruction, value: str, type_: str) -> str:
    """`.sat` clamps to [0, 1] and turns NaN into 0. `.relu` clamps below, and keeps NaN."""
    if mode := op.pick("sat relu"):
        keep = emit(f"fcmp {'ogt' if mode == 'sat' else 'ugt'} {llvm(type_)} {value}, {real(0)}")
        value = emit.select(keep, type_, value, real(0))
    if mode == "sat":
        value = emit.select(emit(f"fcmp olt {llvm(type_)} {value}, {real(1)}"), type_, value, real(1))
    return value


def flops(op: Instruction) -> int:
    return 0 if op.opcode in ("abs", "neg") else 2 if op.opcode in ("fma", "mad") else 1


def _extreme(emit: Emitter, op: Instruction, type_: str, a: str, b: str) -> str:
    name = f"{op.opcode}imum" + ("" if "NaN" in op.flags else "num")
    if "xorsign" not in op.flags:
        plain = emit.select(emit(f"fcmp {'olt' if op.opcode == 'min' else 'ogt'} {llvm(type_)} {a}, {b}"), type_, a, b)
        return emit.usually(
            plain, type_, emit(f"fcmp ueq {llvm(type_)} {a}, {b}"), lambda: emit.intrinsic(name, type_, a, b)
        )
    size = emit.intrinsic(name, type_, *(emit.intrinsic("fabs", type_, value) for value in (a, b)))
    signs = emit(f"xor i32 {emit.cast(a, type_, 'b32')}, {emit.cast(b, type_, 'b32')}")
    return emit.intrinsic("copysign", type_, size, emit.cast(signs, "b32", type_))


def evaluate(emit: Emitter, op: Instruction, type_: str, values: list[str]) -> str:
    """The instruction's operation, rounded to nearest."""
    match op.opcode:
        case "add" | "sub" | "mul" | "div":
            return emit(f"f{op.opcode} {llvm(type_)} {', '.join(values)}")
        case "fma" | "mad":
            return emit.intrinsic("fma", type_, *values)
        case "min" | "max":  # a NaN loses to a number unless .NaN is given, and -0 is below +0
            return _extreme(emit, op, type_, *values)
        case "neg":
            return emit(f"fneg {llvm(type_)} {values[0]}")
        case "rcp" | "rsqrt":
            divisor = values[0] if op.opcode == "rcp" else emit.intrinsic("sqrt", type_, *values)
            return emit(f"fdiv {llvm(type_)} {real(1)}, {divisor}")
        case "tanh":
            return emit.call("tanh", "double", f"double {values[0]}")
    return emit.intrinsic(_FUNCTIONS[op.opcode], type_, *values)


def _directed(emit: Emitter, op: Instruction, values: list[str], mode: str) -> str:
    if op.type == "f64" or op.opcode in ("div", "rcp", "sqrt"):
        name = {"rcp": "fdiv", "sqrt": "sqrt", "fma": "fma", "mad": "fma"}.get(op.opcode, f"f{op.opcode}")
        return on_host(emit, name, mode, op.type, op.type, *([real(1), *values] if op.opcode == "rcp" else values))
    # `expf` needs this case, so it has faster ways. AVX-512 has the very instruction.
    if len(values) == 3 and jit.host_has("avx512f"):
        return emit.call(
            "llvm.x86.avx512.vfmadd.f32", "float", *(f"float {v}" for v in values), f"i32 {_AVX512_MODES[mode]}"
        )
    # A product of floats is exact in double.
    a, b, *rest = (emit(f"fpext float {value} to double") for value in values)
    if op.opcode == "mul":
        return narrow(emit, emit(f"fmul double {a}, {b}"), mode)
    if op.opcode == "sub":
        b = emit(f"fneg double {b}")
    if rest:
        a, b = emit(f"fmul double {a}, {b}"), rest[0]

    def with_remainder() -> str:
        total, remainder = two_sum(emit, a, b)
        if mode == "rm":  # an exact cancellation gives -0 in this mode alone
            opposite = emit(f"fsub double {emit(f'fneg double {a}')}, {b}")
            total = emit.cast(emit(f"xor i64 {emit.cast(opposite, 'f64', 'b64')}, {-(2**63)}"), "b64", "f64")
        return narrow(emit, total, mode, remainder)

    return narrow_quickly(emit, emit(f"fadd double {a}, {b}"), mode, with_remainder)


@define("add sub mul fma mad", FLOATS, f"rn {DIRECTED} ftz sat")
@define("div sqrt rcp", FLOATS, f"rn {DIRECTED} ftz")
@define("rcp rsqrt", "f64", "approx ftz")
@define("abs neg", FLOATS, "ftz")
@define("min max", "f32", "ftz NaN xorsign abs")
@define("min max", "f64")
def arithmetic(emit: Emitter, op: Instruction) -> None:
    values = [flush(emit, op, value, op.type) for value in emit.sources(op.type)]
    mode = op.pick(DIRECTED)
    value = _directed(emit, op, values, mode) if mode else evaluate(emit, op, op.type, values)
    emit.count(flops(op))
    emit.result(flush(emit, op, clamp(emit, op, value, op.type), op.type))


@define("copysign", FLOATS)
def copysign(emit: Emitter, op: Instruction) -> None:
    sign, size = emit.sources(op.type)
    emit.result(emit.intrinsic("copysign", op.type, size, sign))


@define("testp", FLOATS, " ".join(_CLASSES))
def test_class(emit: Emitter, op: Instruction) -> None:
    value, wanted = f"{llvm(op.type)} {emit.sources(op.type)[0]}", _CLASSES[op.pick(" ".join(_CLASSES))]
    emit.result(emit.call(f"llvm.is.fpclass.{op.type}", "i1", value, f"i32 {wanted}"), "pred")
