"""The `.approx` instructions, made as coarse as the ISA allows.

Each is computed well, and then rounded to fewer bits. So a result that is exact on a GPU, such as
2⁰ or 1/4, stays exact, and a rising function still rises.
"""

import math

import numpy as np

from notebook_harness.cuda.compile.ptx import Instruction
from notebook_harness.cuda.emulator.accesses import ThreadEmitter
from notebook_harness.cuda.emulator.emitter import llvm, real
from notebook_harness.cuda.emulator.instructions.floating import evaluate, flush
from notebook_harness.cuda.emulator.instructions.half import pack, unpack
from notebook_harness.cuda.emulator.instructions.rounding import shorten
from notebook_harness.cuda.emulator.instructions.table import define

#: Rounding to n significant bits errs by 2⁻ⁿ of the value at most. The ISA would let ex2 have one bit fewer,
#: but `expf` is built on it, and CUDA promises that to 2 ulp.
_SIGNIFICANT_BITS = {"rcp": 23, "sqrt": 23, "rsqrt": 23, "ex2": 23, "div": 22, "lg2": 22, "tanh": 11}
_DOUBLES_BITS = 53
#: Taylor's series for (2ˣ − 1) / x. Within ±1/2, what it leaves out is under a tenth of a float's ulp.
_POWER_SERIES = [math.log(2) ** n / math.factorial(n) for n in range(1, 8)]
#: Within this, 2ˣ is a normal float.
_NORMAL_POWER = 125
#: The ISA's absolute errors: of sin and cos within ±2π and beyond it, and of lg2 between 1/2 and 2.
_SINE_NEAR, _SINE_FAR, _LOGARITHM = 2**-20.5, 2**-14.7, 2**-22
#: In half precision, ex2's relative error and tanh's absolute one.
_HALF_POWER, _HALF_TANH = 2**-9.9, 2**-10.987


def _to_bits(emit: ThreadEmitter, value: str, significant: int) -> str:
    """A double, to nearest. The largest floats are left alone, so that none becomes infinite."""
    step = 1 << _DOUBLES_BITS - significant
    raised = emit(f"add i64 {emit.cast(value, 'f64', 'b64')}, {step // 2}")
    rounded = emit.cast(emit(f"and i64 {raised}, {-step}"), "b64", "f64")
    return emit.select(_is_within(emit, value, "f64", 2.0**127), "f64", rounded, value)


def _to_within(emit: ThreadEmitter, value: str, error: float) -> str:
    """A double, to the nearest multiple of the largest power of two that keeps within an absolute error."""
    step = real(2.0 ** math.floor(math.log2(2 * error)))
    return emit(f"fmul double {emit.intrinsic('roundeven', 'f64', emit(f'fdiv double {value}, {step}'))}, {step}")


def _is_within(emit: ThreadEmitter, value: str, type_: str, limit: float) -> str:
    return emit(f"fcmp ole {llvm(type_)} {emit.intrinsic('fabs', type_, value)}, {real(limit)}")


def _coarse(emit: ThreadEmitter, op: Instruction, argument: str, value: str) -> str:
    if op.opcode in ("sin", "cos"):
        emit.note_approximation(_SINE_FAR, relative=False)
        near, far = (_to_within(emit, value, error) for error in (_SINE_NEAR, _SINE_FAR))
        return emit.select(_is_within(emit, argument, "f64", 2 * math.pi), "f64", near, far)
    rounded = _to_bits(emit, value, _SIGNIFICANT_BITS[op.opcode])
    if op.opcode == "tanh":
        emit.note_approximation(2.0 ** -_SIGNIFICANT_BITS["tanh"], relative=True)
    elif op.opcode == "lg2":
        emit.note_approximation(_LOGARITHM, relative=False)
        return emit.select(_is_within(emit, value, "f64", 1), "f64", _to_within(emit, value, _LOGARITHM), rounded)
    return rounded


@define("rcp sqrt rsqrt lg2 sin cos tanh", "f32", "approx ftz", needs="approx")
@define("div", "f32", "approx full ftz", needs="approx full")
def single(emit: ThreadEmitter, op: Instruction) -> None:
    emit.count(1)
    emit.result(_by_the_hosts_maths(emit, op))


@define("ex2", "f32", "approx ftz")
def power_of_two(emit: ThreadEmitter, op: Instruction) -> None:
    """Every `expf` has one, so the usual case is worked out inline, in floats. Their rounding is its 1 ulp."""
    (argument,) = emit.sources("f32")
    # Adding this rounds to a whole number, and leaves that power's exponent field in the sum's low bits.
    shifter = real(1.5 * 2**23 + 127)
    whole = emit(f"fadd float {argument}, {shifter}")
    fraction = power = emit(f"fsub float {argument}, {emit(f'fsub float {whole}, {shifter}')}")
    terms = [real(float(np.float32(term))) for term in _POWER_SERIES]
    while len(terms) > 1:  # Estrin's scheme, whose steps don't wait for each other
        pairs = [terms[i : i + 2] for i in range(0, len(terms), 2)]
        terms = [emit.intrinsic("fmuladd", "f32", high[0], power, low) if high else low for low, *high in pairs]
        power = emit(f"fmul float {power}, {power}")
    scale = emit.cast(emit(f"shl i32 {emit.cast(whole, 'f32', 'b32')}, 23"), "b32", "f32")
    value = emit(f"fmul float {emit.intrinsic('fmuladd', 'f32', terms[0], fraction, real(1))}, {scale}")
    unusual = emit(f"xor i1 {_is_within(emit, argument, 'f32', _NORMAL_POWER)}, 1")
    emit.count(1)
    emit.result(emit.usually(value, "f32", unusual, lambda: _by_the_hosts_maths(emit, op)))


def _by_the_hosts_maths(emit: ThreadEmitter, op: Instruction) -> str:
    values = [flush(emit, op, value, "f32") for value in emit.sources("f32")]
    if op.opcode == "div" and "approx" in op.flags:  # it multiplies by a reciprocal, which underflows to zero
        huge = emit(f"fcmp ogt float {emit.intrinsic('fabs', 'f32', values[1])}, {real(2.0**126)}")
        values[1] = emit.select(huge, "f32", emit.intrinsic("copysign", "f32", real(math.inf), values[1]), values[1])
    values = [emit(f"fpext float {value} to double") for value in values]
    value = evaluate(emit, op, "f64", values)
    value = emit.select(emit.is_exact(), "f64", value, _coarse(emit, op, values[0], value))
    return flush(emit, op, emit(f"fptrunc double {value} to float"), "f32")


@define("ex2 tanh", "f16 f16x2", "approx")
def half(emit: ThreadEmitter, op: Instruction) -> None:
    is_power, results = op.opcode == "ex2", []
    emit.note_approximation(_HALF_POWER if is_power else _HALF_TANH, relative=is_power)
    for argument in unpack(emit, op, emit.sources(op.type)[0], op.type):
        value = evaluate(emit, op, "f64", [emit(f"fpext float {argument} to double")])
        coarse = _to_bits(emit, value, 10) if is_power else _to_within(emit, value, _HALF_TANH)
        chosen = emit.select(emit.is_exact(), "f64", value, coarse)
        results.append(shorten(emit, emit(f"fptrunc double {chosen} to float"), "f16"))
    emit.count(len(results))
    emit.result(pack(emit, results, "f16"))
