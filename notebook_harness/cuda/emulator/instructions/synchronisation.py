"""Barriers, shuffles and votes: where a thread waits for others."""

from notebook_harness.cuda.emulator.emitter import items
from notebook_harness.cuda.emulator.instructions.table import define
from notebook_harness.cuda.emulator.ptx import Instruction, UnsupportedError
from notebook_harness.cuda.emulator.resumable import ThreadEmitter
from notebook_harness.cuda.emulator.state import C


@define("bar barrier", "u32 pred", "cta sync aligned red popc and or")
def barrier(emit: ThreadEmitter, op: Instruction) -> None:
    reduces = "red" in op.flags
    if len(op.operands) != (3 if reduces else 1):
        raise UnsupportedError("a thread count")
    vote = emit.cast(emit.read(op.operands[2], "pred"), "pred", "u64") if reduces else "0"
    emit.wait(C.AT_BARRIER, str(int(op.opcode == "bar" or "aligned" in op.flags)), vote)
    if "popc" in op.flags:
        emit.result(emit.get("barrier_votes"))
    elif reduces:
        needed = emit.get("barrier_arrivals") if "and" in op.flags else "1"
        emit.result(emit(f"icmp uge i32 {emit.get('barrier_votes')}, {needed}"))


@define("bar", "", "warp sync")
def warp_barrier(emit: ThreadEmitter, op: Instruction) -> None:
    emit.wait(C.AT_WARP_OPERATION, emit.read(op.operands[0], "b32"))


@define("shfl", "b32", "sync up down bfly idx")
def shuffle(emit: ThreadEmitter, op: Instruction) -> None:
    targets, value, selector, control, mask = op.operands
    emit.wait(C.AT_WARP_OPERATION, emit.read(mask, "b32"), emit.cast(emit.read(value, "b32"), "b32", "u64"))
    lane, packed = emit.lane(), emit.read(control, "b32")
    distance = emit(f"and i32 {emit.read(selector, 'b32')}, 31")
    segment = emit(f"and i32 {emit(f'lshr i32 {packed}, 8')}, 31")
    inside, first = emit(f"xor i32 {segment}, 31"), emit(f"and i32 {lane}, {segment}")
    limit = emit(f"or i32 {first}, {emit(f'and i32 {packed}, {inside}')}")
    if mode := {"up": "sub", "down": "add", "bfly": "xor"}.get(op.pick("up down bfly")):
        source = emit(f"{mode} i32 {lane}, {distance}")
    else:
        source = emit(f"or i32 {first}, {emit(f'and i32 {distance}, {inside}')}")
    in_range = emit(f"icmp {'sge' if 'up' in op.flags else 'sle'} i32 {source}, {limit}")
    source = emit.select(in_range, "s32", source, lane)
    took_part = emit.cast(emit(f"lshr i32 {emit.get('group')}, {source}"), "b32", "pred")
    offered = emit.cast(emit.snapshot_of(emit.select(took_part, "s32", source, lane)), "u64", "b32")
    # What an inactive lane gives is undefined. All ones is a NaN, which shows if it gets used.
    results = [(emit.select(took_part, "b32", offered, -1), "b32"), (in_range, "pred")]
    for target, (result, type_) in zip(items(targets), results, strict=False):
        emit.write(target, result, type_)


@define("vote", "b32 pred", "sync all any uni ballot")
def vote(emit: ThreadEmitter, op: Instruction) -> None:
    _, predicate, mask = op.operands
    emit.wait(C.AT_WARP_OPERATION, emit.read(mask, "b32"), emit.cast(emit.read(predicate, "pred"), "pred", "u64"))
    ballot = emit.get("ballot")
    everyone, anyone = emit(f"icmp eq i32 {ballot}, {emit.get('group')}"), emit(f"icmp ne i32 {ballot}, 0")
    results = {"ballot": ballot, "all": everyone, "any": anyone, "uni": emit(f"icmp eq i1 {everyone}, {anyone}")}
    emit.result(results[op.pick("ballot all any uni")])
