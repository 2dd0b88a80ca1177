"""Comparisons and selection."""

from notebook_harness.cuda.emulator.emitter import Emitter, items, llvm
from notebook_harness.cuda.emulator.instructions.floating import flush
from notebook_harness.cuda.emulator.instructions.table import FLOATS, INTEGERS, WORDS, define
from notebook_harness.cuda.emulator.ptx import Instruction

_ORDER = ("eq", "ne", "lt", "le", "gt", "ge")
_FLOAT_TESTS = {**{t: f"o{t}" for t in _ORDER}, **{f"{t}u": f"u{t}" for t in _ORDER}, "num": "ord", "nan": "uno"}
_UNSIGNED_TESTS = {"lo": "ult", "ls": "ule", "hi": "ugt", "hs": "uge"}
_COMBINERS = "and or xor"


@define("setp", FLOATS, f"{' '.join(_FLOAT_TESTS)} {_COMBINERS} ftz")
@define("setp", f"{INTEGERS} {WORDS}", f"{' '.join([*_ORDER, *_UNSIGNED_TESTS])} {_COMBINERS}")
def set_predicate(emit: Emitter, op: Instruction) -> None:
    a, b = (flush(emit, op, emit.read(operand, op.type), op.type) for operand in op.operands[1:3])
    test = op.pick(" ".join([*_FLOAT_TESTS, *_UNSIGNED_TESTS]))
    if op.type[0] == "f":
        comparison = f"fcmp {_FLOAT_TESTS[test]}"
    else:
        comparison = "icmp " + _UNSIGNED_TESTS.get(test, test if test in ("eq", "ne") else op.type[0] + test)
    holds = emit(f"{comparison} {llvm(op.type)} {a}, {b}")
    values = [holds, emit(f"xor i1 {holds}, 1")]
    if combiner := op.pick(_COMBINERS):
        other = emit.read(op.operands[3], "pred")
        values = [emit(f"{combiner} i1 {value}, {other}") for value in values]
    for destination, value in zip(items(op.operands[0]), values, strict=False):
        emit.write(destination, value, "pred")


@define("selp", f"{INTEGERS} {WORDS} {FLOATS}")
def select(emit: Emitter, op: Instruction) -> None:
    yes, no = (emit.read(operand, op.type) for operand in op.operands[1:3])
    emit.result(emit.select(emit.read(op.operands[3], "pred"), op.type, yes, no))
