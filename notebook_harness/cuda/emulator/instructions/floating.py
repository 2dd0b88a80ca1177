"""Float arithmetic. `.approx` forms use the host's maths, so their last bits differ from a GPU's."""

from notebook_harness.cuda.emulator.emitter import Emitter, llvm, real
from notebook_harness.cuda.emulator.instructions.table import FLOATS, define
from notebook_harness.cuda.emulator.ptx import Instruction

DIRECTED = "rz rm rp"
_SMALLEST_NORMAL = {"f32": 2.0**-126, "f64": 2.0**-1022}
_FUNCTIONS = {"sqrt": "sqrt", "abs": "fabs", "ex2": "exp2", "lg2": "log2", "sin": "sin", "cos": "cos"}


def flush(emit: Emitter, op: Instruction, value: str, type_: str) -> str:
    """Under `.ftz`, a subnormal becomes a zero of the same sign."""
    if "ftz" not in op.flags:
        return value
    size = emit.intrinsic("fabs", type_, value)
    tiny = emit(f"fcmp olt {llvm(type_)} {size}, {real(_SMALLEST_NORMAL[type_])}")
    return emit.select(tiny, type_, emit.intrinsic("copysign", type_, real(0), value), value)


def finish(emit: Emitter, op: Instruction, value: str, type_: str) -> None:
    if "sat" in op.flags:
        positive = emit.select(emit(f"fcmp ogt {llvm(type_)} {value}, {real(0)}"), type_, value, real(0))
        value = emit.intrinsic("minnum", type_, positive, real(1))
    emit.result(flush(emit, op, value, type_) if type_ in _SMALLEST_NORMAL else value, type_)


def operands(emit: Emitter, op: Instruction) -> list[str]:
    return [flush(emit, op, value, op.type) for value in emit.sources(op.type)]


def narrow(emit: Emitter, value: str, mode: str, remainder: str = real(0)) -> str:
    """Rounds the exact sum of two doubles, `value + remainder`, to a float in a directed mode."""
    nearest = emit(f"fptrunc double {value} to float")
    gap = emit(f"fsub double {value}, {emit(f'fpext float {nearest} to double')}")
    gap = emit(f"fadd double {gap}, {remainder}")
    too_high, too_low = (emit(f"fcmp {test} double {gap}, {real(0)}") for test in ("olt", "ogt"))
    bits = emit.cast(nearest, "f32", "b32")
    negative = emit(f"icmp slt i32 {bits}, 0")
    if mode == "rz":
        wrong, step = emit.select(negative, "pred", too_low, too_high), "-1"
    else:
        wrong, towards = (too_high, 1) if mode == "rm" else (too_low, -1)
        step = emit.select(negative, "s32", towards, -towards)
    return emit.cast(emit.select(wrong, "b32", emit(f"add i32 {bits}, {step}"), bits), "b32", "f32")


def _directed(emit: Emitter, op: Instruction, values: list[str]) -> str:
    """A product of floats is exact in double, and Knuth's two-sum gives what an addition loses."""
    mode = op.pick(DIRECTED)
    a, b, *rest = (emit(f"fpext float {value} to double") for value in values)
    if op.opcode == "mul":
        return narrow(emit, emit(f"fmul double {a}, {b}"), mode)
    if op.opcode == "sub":
        b = emit(f"fneg double {b}")
    if rest:
        a, b = emit(f"fmul double {a}, {b}"), rest[0]
    total = emit(f"fadd double {a}, {b}")
    if mode == "rm":  # an exact cancellation gives -0 in this mode alone
        total = emit("fneg double " + emit(f"fsub double {emit(f'fneg double {a}')}, {b}"))
    b_share = emit(f"fsub double {total}, {a}")
    a_lost = emit(f"fsub double {a}, {emit(f'fsub double {total}, {b_share}')}")
    return narrow(emit, total, mode, emit(f"fadd double {a_lost}, {emit(f'fsub double {b}, {b_share}')}"))


@define("add sub mul fma mad", "f32", f"rn {DIRECTED} ftz sat")
@define("add sub mul fma mad", "f64", "rn")
@define("div", FLOATS, "rn approx full ftz")
def arithmetic(emit: Emitter, op: Instruction) -> None:
    values = operands(emit, op)
    if op.pick(DIRECTED):
        value = _directed(emit, op, values)
    elif op.opcode in ("fma", "mad"):
        value = emit.intrinsic("fma", op.type, *values)
    else:
        value = emit(f"f{op.opcode} {llvm(op.type)} {', '.join(values)}")
    finish(emit, op, value, op.type)


@define("sqrt rcp rsqrt", FLOATS, "rn approx ftz")
@define("ex2 lg2 sin cos tanh", "f32", "approx ftz")
@define("abs neg", FLOATS, "ftz")
def function(emit: Emitter, op: Instruction) -> None:
    (a,), type_ = operands(emit, op), llvm(op.type)
    match op.opcode:
        case "neg":
            value = emit(f"fneg {type_} {a}")
        case "rcp" | "rsqrt":
            divisor = a if op.opcode == "rcp" else emit.intrinsic("sqrt", op.type, a)
            value = emit(f"fdiv {type_} {real(1)}, {divisor}")
        case "tanh":
            value = emit.call("tanhf", "float", f"float {a}")
        case _:
            value = emit.intrinsic(_FUNCTIONS[op.opcode], op.type, a)
    finish(emit, op, value, op.type)


@define("min max", FLOATS, "ftz NaN")
def extreme(emit: Emitter, op: Instruction) -> None:
    """A NaN loses to a number unless `.NaN` is given, and -0 is below +0."""
    a, b = operands(emit, op)
    emit.result(emit.intrinsic(f"{op.opcode}imum" + ("" if "NaN" in op.flags else "num"), op.type, a, b))


@define("copysign", FLOATS)
def copysign(emit: Emitter, op: Instruction) -> None:
    sign, size = emit.sources(op.type)
    emit.result(emit.intrinsic("copysign", op.type, size, sign))
