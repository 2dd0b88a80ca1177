"""Shuffles, votes and reductions across a warp. A lane offers a value, waits, and then reads the others'."""

from notebook_harness.cuda.compile.ptx import Instruction, Operand
from notebook_harness.cuda.emulator.accesses import ThreadEmitter
from notebook_harness.cuda.emulator.emitter import items
from notebook_harness.cuda.emulator.instructions.table import define
from notebook_harness.cuda.emulator.state import C

#: In the order of `Across` in warps.cuh, after MATCH.
_REDUCTIONS = "add min max and or xor"


def _offer(emit: ThreadEmitter, value: Operand, type_: str, mask: Operand, meeting: int = C.EXCHANGE) -> None:
    emit.offer(emit.cast(emit.read(value, type_), type_, "u64"))
    emit.wait(C.AT_WARP_OPERATION, meeting, emit.read(mask, "b32"))


def _check_width(emit: ThreadEmitter, control: str) -> None:
    """CUDA passes 32 less the width in the second byte, and 0 or 31 in the first. PTX defines other forms too."""
    clamp = emit.cast(control, "b32", "b8")
    is_cudas = emit(f"or i1 {emit(f'icmp eq i8 {clamp}, 0')}, {emit(f'icmp eq i8 {clamp}, 31')}")
    width = emit(f"sub i32 {C.WARP_SIZE}, {emit(f'ashr i32 {control}, 8')}")
    odd = emit(f"icmp ne i32 {emit.intrinsic('ctpop', 'b32', width)}, 1")
    wrong = emit(f"or i1 {odd}, {emit(f'icmp ugt i32 {width}, {C.WARP_SIZE}')}")
    emit.fault_if(emit(f"and i1 {is_cudas}, {wrong}"), C.SHUFFLE_WIDTH, emit.cast(width, "u32", "u64"))


@define("shfl", "b32", "sync up down bfly idx")
def shuffle(emit: ThreadEmitter, op: Instruction) -> None:
    targets, value, selector, control, mask = op.operands
    _offer(emit, value, "b32", mask)
    lane, packed = emit.lane(), emit.read(control, "b32")
    if not emit.kernel.is_in_library(op):
        _check_width(emit, packed)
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
    emit.fault_if(emit(f"xor i1 {took_part}, 1"), C.INACTIVE_LANE, emit.cast(source, "u32", "u64"))
    results = [(emit.select(took_part, "b32", offered, emit.get("undefined")), "b32"), (in_range, "pred")]
    for target, (result, type_) in zip(items(targets), results, strict=False):
        emit.write(target, result, type_)


@define("vote", "b32 pred", "sync all any uni ballot")
def vote(emit: ThreadEmitter, op: Instruction) -> None:
    _, predicate, mask = op.operands
    _offer(emit, predicate, "pred", mask, C.VOTE)
    ballot = emit.get("ballot")
    everyone, anyone = emit(f"icmp eq i32 {ballot}, {emit.get('group')}"), emit(f"icmp ne i32 {ballot}, 0")
    results = {"ballot": ballot, "all": everyone, "any": anyone, "uni": emit(f"icmp eq i1 {everyone}, {anyone}")}
    emit.result(results[op.pick("ballot all any uni")])


@define("activemask", "b32")
def active_mask(emit: ThreadEmitter, op: Instruction) -> None:
    emit.wait(C.AT_ACTIVE_MASK, C.EXCHANGE, "0")
    emit.result(emit.get("group"))


@define("match", "b32 b64", "sync any all")
def match(emit: ThreadEmitter, op: Instruction) -> None:
    targets, value, mask = op.operands
    _offer(emit, value, op.type, mask)
    equal = emit.cast(emit.runtime("nh_across", "i64", "i32 0"), "u64", "b32")
    everyone = emit(f"icmp eq i32 {equal}, {emit.get('group')}")
    results = [(equal if "any" in op.flags else emit.select(everyone, "b32", equal, 0), "b32"), (everyone, "pred")]
    for target, (result, type_) in zip(items(targets), results, strict=False):
        emit.write(target, result, type_)


@define("redux", "s32 u32 b32", f"sync {_REDUCTIONS}")
def reduce(emit: ThreadEmitter, op: Instruction) -> None:
    _, value, mask = op.operands
    _offer(emit, value, op.type, mask)
    operation = 1 + _REDUCTIONS.split().index(op.pick(_REDUCTIONS))
    emit.result(emit.cast(emit.runtime("nh_across", "i64", f"i32 {operation}"), "u64", op.type))
