"""Asynchronous copies to shared memory, and mbarriers. runtime/copies.cuh does the work."""

from notebook_harness.cuda.compile import ptx
from notebook_harness.cuda.compile.ptx import Instruction, Operand, UnsupportedError
from notebook_harness.cuda.emulator.accesses import ThreadEmitter
from notebook_harness.cuda.emulator.instructions.table import define
from notebook_harness.cuda.emulator.state import C

_SIZES = {"ca": (4, 8, 16), "cg": (16,)}
_MBARRIER_BYTES = 8


@define("cp", "", "async ca cg shared global L2::cache_hint L2::64B L2::128B L2::256B", needs="ca cg")
def start_copy(emit: ThreadEmitter, op: Instruction) -> None:
    target, source, _, *limit = op.operands[:-1] if "L2::cache_hint" in op.flags else op.operands
    if (size := op.access_size) not in _SIZES[op.pick("ca cg")]:
        raise UnsupportedError("this size")
    if limit and (isinstance(limit[0], ptx.Negated) or getattr(limit[0], "type", "") == "pred"):
        taken = emit.select(emit.read(limit[0], "pred"), "u32", 0, size)
    else:
        taken = emit.read(limit[0], "u32") if limit else str(size)
    to, from_ = emit.read(target, "u64"), emit.read(source, "u64")
    emit.meter(to, size, "write")
    if emit.kernel.metered:
        with emit.when(emit(f"icmp ne i32 {taken}, 0")):
            emit.meter(from_, size, "read")
    library = C.IN_LIBRARY if emit.kernel.is_in_library(op) else 0
    write, read = (
        emit.site(size, size, 1, flag | library) for flag in (C.WRITES | C.NAMES_SHARED, C.READS | C.NAMES_GLOBAL)
    )
    emit.runtime("nh_start_copy", "void", write, f"i64 {to}", read, f"i64 {from_}", f"i32 {taken}")


@define("cp", "", "async commit_group wait_group wait_all", needs="commit_group wait_group wait_all")
def commit_or_wait(emit: ThreadEmitter, op: Instruction) -> None:
    if "wait_group" not in op.flags:
        emit.runtime("nh_commit_copies", "void")
    if "commit_group" not in op.flags:
        emit.runtime("nh_await_copies", "void", f"i32 {emit.read(op.operands[0], 'u32') if op.operands else 0}")


def _on_mbarrier(emit: ThreadEmitter, address: Operand, operation: int, operand: str) -> str:
    flags = C.WRITES if operation == C.INITIALISE else C.READS | C.STRONG
    site = emit.site(_MBARRIER_BYTES, _MBARRIER_BYTES, 1, flags | C.NAMES_SHARED)
    emit.held.pop("floor", None)
    pointer = emit.read(address, "u64")
    return emit.runtime("nh_mbarrier", "i64", site, f"i64 {pointer}", f"i32 {operation}", f"i64 {operand}")


def _count(emit: ThreadEmitter, operands: tuple[Operand, ...]) -> str:
    return emit.cast(emit.read(operands[0], "u32"), "u32", "u64") if operands else "1"


@define("cp", "b64", "async mbarrier arrive noinc shared", needs="mbarrier")
def track_copies(emit: ThreadEmitter, op: Instruction) -> None:
    """Without `.noinc` it adds an arrival to those expected, and so on balance makes none."""
    _on_mbarrier(emit, op.operands[0], C.TRACK_COPIES, str(int("noinc" in op.flags)))


@define("mbarrier", "b64", "init inval shared", needs="init inval")
def initialise(emit: ThreadEmitter, op: Instruction) -> None:
    _on_mbarrier(
        emit, op.operands[0], C.INITIALISE if "init" in op.flags else C.INVALIDATE, _count(emit, op.operands[1:])
    )


@define("mbarrier", "b64", "arrive arrive_drop noComplete release cta shared", needs="arrive arrive_drop")
def arrive(emit: ThreadEmitter, op: Instruction) -> None:
    operation = C.ARRIVE | (C.DROPS if "arrive_drop" in op.flags else 0)
    operation |= C.MUST_NOT_COMPLETE if "noComplete" in op.flags else 0
    emit.result(_on_mbarrier(emit, op.operands[1], operation, _count(emit, op.operands[2:])))


@define("mbarrier", "b64", "test_wait parity acquire cta shared", needs="test_wait")
def test_phase(emit: ThreadEmitter, op: Instruction) -> None:
    _, address, state = op.operands
    if "parity" in op.flags:
        complete = _on_mbarrier(emit, address, C.TEST_PARITY, _count(emit, (state,)))
    else:
        complete = _on_mbarrier(emit, address, C.TEST_STATE, emit.read(state, "b64"))
    emit.result(emit.cast(complete, "u64", "pred"), "pred")


@define("mbarrier", "b64", "pending_count", needs="pending_count")
def pending_count(emit: ThreadEmitter, op: Instruction) -> None:
    emit.result(emit(f"lshr i64 {emit.sources('b64')[0]}, 32"))
