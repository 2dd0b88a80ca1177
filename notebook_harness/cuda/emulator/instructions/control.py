"""Branches, calls and the ways that a thread ends."""

from notebook_harness.cuda.compile import ptx
from notebook_harness.cuda.compile.ptx import Instruction, Operand, UnsupportedError
from notebook_harness.cuda.emulator.accesses import ThreadEmitter
from notebook_harness.cuda.emulator.emitter import Emitter, items
from notebook_harness.cuda.emulator.instructions.table import define
from notebook_harness.cuda.emulator.state import C


def _name(operand: Operand) -> str:
    if not isinstance(operand, ptx.Name):
        raise UnsupportedError("an indirect target")
    return operand.text


def _parameters(operand: Operand) -> list[ptx.Variable]:
    found = [item for item in items(operand) if isinstance(item, ptx.Variable)]
    if len(found) != len(items(operand)):
        raise UnsupportedError("arguments in registers")
    return found


@define("bra", "", "uni")
def branch(emit: Emitter, op: Instruction) -> None:
    emit.branch(_name(op.operands[0]))


@define("call", "", "uni")
def call(emit: Emitter, op: Instruction) -> None:
    nothing = ptx.Group(())
    operands = op.operands if isinstance(op.operands[0], ptx.Group) else (nothing, *op.operands)
    results, target, arguments = (*operands, nothing)[:3]
    if isinstance(target, ptx.Name):
        emit.call_function(target.text, _parameters(arguments), _parameters(results))
    else:
        emit.call_indirect(target, _parameters(arguments), _parameters(results))


@define("ret", "", "uni")
def leave(emit: Emitter, op: Instruction) -> None:
    emit.leave()


@define("exit")
def exit_thread(emit: ThreadEmitter, op: Instruction) -> None:
    emit.end(f"ret i32 {C.EXITED}")


@define("trap brkpt")
def trap(emit: ThreadEmitter, op: Instruction) -> None:
    emit.abort(C.TRAP)
