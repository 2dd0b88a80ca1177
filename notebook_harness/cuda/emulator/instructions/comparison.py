"""Comparisons and selection."""

from notebook_harness.cuda.compile.ptx import Instruction
from notebook_harness.cuda.emulator.emitter import Emitter, items, llvm, real
from notebook_harness.cuda.emulator.instructions.floating import flush
from notebook_harness.cuda.emulator.instructions.half import pack, unpack
from notebook_harness.cuda.emulator.instructions.table import FLOATS, INTEGERS, WORDS, define

_ORDER = ("eq", "ne", "lt", "le", "gt", "ge")
_FLOAT_TESTS = {**{t: f"o{t}" for t in _ORDER}, **{f"{t}u": f"u{t}" for t in _ORDER}, "num": "ord", "nan": "uno"}
_UNSIGNED_TESTS = {"lo": "ult", "ls": "ule", "hi": "ugt", "hs": "uge"}
_COMBINERS = "and or xor"
_FLOAT_FLAGS = f"{' '.join(_FLOAT_TESTS)} {_COMBINERS} ftz"
_INTEGER_FLAGS = f"{' '.join([*_ORDER, *_UNSIGNED_TESTS])} {_COMBINERS}"
_ONE = {"f16": 0x3C00, "f32": 0x3F800000}


def _compare(emit: Emitter, op: Instruction) -> list[str]:
    """One answer, or two for a pair of halves."""
    type_, test = op.types[-1], op.pick(" ".join([*_FLOAT_TESTS, *_UNSIGNED_TESTS]))
    a, b = (emit.read(operand, type_) for operand in op.operands[1:3])
    if "f16" in type_:
        pairs = zip(unpack(emit, op, a, type_), unpack(emit, op, b, type_), strict=True)
        return [emit(f"fcmp {_FLOAT_TESTS[test]} float {x}, {y}") for x, y in pairs]
    if type_[0] == "f":
        return [
            emit(f"fcmp {_FLOAT_TESTS[test]} {llvm(type_)} {flush(emit, op, a, type_)}, {flush(emit, op, b, type_)}")
        ]
    condition = _UNSIGNED_TESTS.get(test, test if test in ("eq", "ne") else type_[0] + test)
    return [emit(f"icmp {condition} {llvm(type_)} {a}, {b}")]


def _combine(emit: Emitter, op: Instruction, values: list[str]) -> list[str]:
    combiner = op.pick(_COMBINERS)
    return [emit(f"{combiner} i1 {v}, {emit.read(op.operands[3], 'pred')}") if combiner else v for v in values]


@define("setp", f"{FLOATS} f16 f16x2", _FLOAT_FLAGS)
@define("setp", f"{INTEGERS} {WORDS}", _INTEGER_FLAGS)
def set_predicate(emit: Emitter, op: Instruction) -> None:
    values = _compare(emit, op)
    values = _combine(emit, op, values if len(values) == 2 else [*values, emit(f"xor i1 {values[0]}, 1")])
    for destination, value in zip(items(op.operands[0]), values, strict=False):
        emit.write(destination, value, "pred")


@define("set", f"{INTEGERS} {WORDS} {FLOATS} f16 f16x2", f"{_FLOAT_FLAGS} {_INTEGER_FLAGS}")
def set_value(emit: Emitter, op: Instruction) -> None:
    """True is 1.0 in a float, and all ones in an integer."""
    target, values = op.type, _combine(emit, op, _compare(emit, op))
    word = "b16" if len(values) == 2 or target in ("f16", "u16", "s16") else "b32"
    parts = [emit.select(value, word, _ONE.get(target.removesuffix("x2"), -1), 0) for value in values]
    emit.result(pack(emit, parts, word), "b32" if len(parts) == 2 else word)


@define("selp", f"{INTEGERS} {WORDS} {FLOATS}")
def select(emit: Emitter, op: Instruction) -> None:
    yes, no = (emit.read(operand, op.type) for operand in op.operands[1:3])
    emit.result(emit.select(emit.read(op.operands[3], "pred"), op.type, yes, no))


@define("slct", f"{INTEGERS} {WORDS} {FLOATS}", "ftz")
def select_by_sign(emit: Emitter, op: Instruction) -> None:
    yes, no = (emit.read(operand, op.type) for operand in op.operands[1:3])
    sign = emit.read(op.operands[3], op.types[1])
    test = (
        f"icmp sge i32 {sign}, 0"
        if op.types[1] == "s32"
        else f"fcmp oge float {flush(emit, op, sign, 'f32')}, {real(0)}"
    )
    emit.result(emit.select(emit(test), op.type, yes, no))
