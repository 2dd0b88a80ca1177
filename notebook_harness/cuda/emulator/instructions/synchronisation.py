"""Barriers and fences."""

from notebook_harness.cuda.emulator.accesses import ThreadEmitter
from notebook_harness.cuda.emulator.instructions.table import define
from notebook_harness.cuda.emulator.ptx import Instruction
from notebook_harness.cuda.emulator.state import C


@define("bar barrier", "u32 pred", "cta sync arrive aligned red popc and or")
def barrier(emit: ThreadEmitter, op: Instruction) -> None:
    reduces = "red" in op.flags
    name, *count = (emit.read(operand, "u32") for operand in (op.operands[1:-1] if reduces else op.operands))
    name = emit(f"urem i32 {name}, {C.BARRIERS}")
    if "arrive" in op.flags:
        emit.runtime("nh_arrive", "void", f"i32 {name}")
        return
    emit.put("barrier", f"i32 {name}")
    emit.put("expected", f"i32 {count[0] if count else 0}")
    vote = emit.cast(emit.read(op.operands[-1], "pred"), "pred", "u64") if reduces else "0"
    emit.wait(C.AT_BARRIER, str(int(op.opcode == "bar" or "aligned" in op.flags)), vote)
    if "popc" in op.flags:
        emit.result(emit.get("ballot"))
    elif reduces:
        emit.result(emit(f"icmp uge i32 {emit.get('ballot')}, {emit.get('group') if 'and' in op.flags else 1}"))


@define("bar", "", "warp sync")
def warp_barrier(emit: ThreadEmitter, op: Instruction) -> None:
    emit.wait(C.AT_WARP_OPERATION, emit.read(op.operands[0], "b32"))


@define("membar fence", "", "sc acq_rel acquire release cta gl gpu sys")
def fence(emit: ThreadEmitter, op: Instruction) -> None:
    """Every write is seen at once here, so a fence matters to the race check alone."""
    if "acquire" not in op.flags:
        emit.fence()


@define("nanosleep", "u32")
def sleep(emit: ThreadEmitter, op: Instruction) -> None:
    """It may sleep for no time at all."""
