"""Barriers and fences."""

from notebook_harness.cuda.compile.ptx import Instruction
from notebook_harness.cuda.emulator.accesses import ThreadEmitter
from notebook_harness.cuda.emulator.instructions.table import define
from notebook_harness.cuda.emulator.state import C

_LARGEST_FIELD = (1 << C.BARRIER_SHIFT) - 1


@define("bar", "", "warp sync", needs="warp")
def warp_barrier(emit: ThreadEmitter, op: Instruction) -> None:
    emit.wait(C.AT_WARP_OPERATION, C.WARP_SYNC, emit.read(op.operands[0], "b32"))


@define("bar barrier", "u32 pred", "cta sync arrive aligned red popc and or")
def barrier(emit: ThreadEmitter, op: Instruction) -> None:
    reduces = "red" in op.flags
    given = [emit.read(operand, "u32") for operand in (op.operands[1:-1] if reduces else op.operands)]
    name, count = (emit.intrinsic("umin", "u32", value, str(_LARGEST_FIELD)) for value in [*given, "0"][:2])
    if reduces:
        emit.offer(emit.cast(emit.read(op.operands[-1], "pred"), "pred", "u64"))
    meeting = C.BARRIER_REDUCE if reduces else C.BARRIER_ARRIVE if "arrive" in op.flags else C.BARRIER_SYNC
    meeting |= C.ALIGNED if op.opcode == "bar" or "aligned" in op.flags else 0
    emit.wait(C.AT_BARRIER, meeting, emit(f"or i32 {emit(f'shl i32 {name}, {C.BARRIER_SHIFT}')}, {count}"))
    if "popc" in op.flags:
        emit.result(emit.get("ballot"))
    elif reduces:
        emit.result(emit(f"icmp uge i32 {emit.get('ballot')}, {emit.get('group') if 'and' in op.flags else 1}"))


@define("membar fence", "", "sc acq_rel acquire release cta gl gpu sys")
def fence(emit: ThreadEmitter, op: Instruction) -> None:
    """Every write is seen at once here, so a fence matters to the race check alone."""
    flags = {"acquire": C.ACQUIRES, "release": C.RELEASES}.get(op.pick("acquire release"), C.ACQUIRES | C.RELEASES)
    emit.fence(flags | C.BLOCK_SCOPE if "cta" in op.flags else flags)


@define("nanosleep", "u32")
def sleep(emit: ThreadEmitter, op: Instruction) -> None:
    """It may sleep for no time at all."""
