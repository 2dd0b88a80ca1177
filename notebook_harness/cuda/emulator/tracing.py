"""Lowers a kernel so that each value carries its origin: whether it comes from a variable that was never set.

Right code copies such values about, and even computes with them and then drops the result. So one is
reported only where it matters: in a store to global memory, an address or a branch. `Origin` in
state.cuh has the encoding. A register starts as all ones, which reads as unset and not yet used.
"""

import functools
from collections.abc import Callable
from typing import Any

from notebook_harness.cuda.compile import ptx
from notebook_harness.cuda.compile.ptx import BITS, Instruction, Operand, Register
from notebook_harness.cuda.emulator.accesses import ThreadEmitter
from notebook_harness.cuda.emulator.analysis import address_in, destinations, leaves
from notebook_harness.cuda.emulator.emitter import items
from notebook_harness.cuda.emulator.state import C

#: Their results come from other threads, by ways that are not traced.
_UNTRACED = frozenset("vote match redux activemask bar barrier atom mbarrier ldmatrix movmatrix wmma".split())
#: These put several values in one register, which counts as set if any of them is.
_PACKS = frozenset({"mov", "prmt", "bfi"})
#: Even a debug build folds arithmetic on a variable that can't have been set into one of these.
_FOLDED = frozenset(
    ptx.Immediate(bits, written_as)
    for bits, type_ in ((0x7FC00000, "f32"), (0x7FF8000000000000, "f64"))
    for written_as in (type_, "s64")
)


def _shadow(register: Register) -> Register:
    return Register(f"{register.name} origin", "u32")


class TracingEmitter(ThreadEmitter):
    _host = ""

    def access(self, address: Operand, action: str, values: tuple[str, ...] = ()) -> str:
        self._host = super().access(address, action, values)
        return self._host

    def execute(self, lower: Callable[[Any, Instruction], None], op: Instruction) -> None:
        # The optimiser makes branches of its own. And CUB runs users' functions on the unset part of a tile.
        if op.guard and self.kernel.follows_source and self.kernel.is_users(op):
            origin = self._origin(op.guard)
            self._report_if(self(f"icmp uge i32 {origin}, {C.FROM_REGISTER}"), origin)
        super().execute(functools.partial(TracingEmitter._trace, lower=lower), op)

    def offer(self, value: str) -> None:
        """A shuffle carries its value's origin in the upper half of what it offers."""
        if self.instruction.opcode == "shfl":
            origin = self.cast(self._origin(self.instruction.operands[1]), "u32", "u64")
            value = self(f"or i64 {value}, {self(f'shl i64 {origin}, 32')}")
        super().offer(value)

    def snapshot_of(self, lane: str) -> str:
        offered = super().snapshot_of(lane)
        self._set(items(self.instruction.operands[0])[0], self.cast(self(f"lshr i64 {offered}, 32"), "u64", "u32"))
        return offered

    def _copy(self, target: str, source: str, *variables: ptx.Variable) -> None:
        super()._copy(target, source, *variables)
        size = min(variable.size for variable in variables)
        self.runtime("nh_copy_origins", "void", f"ptr {target}", f"ptr {source}", f"i32 {size}")

    def _trace(self, op: Instruction, lower: Callable[[Any, Instruction], None]) -> None:
        if (address := address_in(op)) and not self.kernel.is_in_library(op):
            origin = self._origin(address.base)
            self._report_if(self(f"icmp ne i32 {origin}, 0"), origin)
        if op.opcode in ("st", "atom", "red") or "store" in op.flags:
            self._trace_store(op, lower)
        elif op.opcode in ("ld", "ldu"):
            lower(self, op)
            size = BITS[op.type] // 8
            for i, target in enumerate(items(op.operands[0])):
                place = f"ptr {self.offset(self._host, i * size)}"
                self._set(target, self.runtime("nh_origin", "i32", place, f"i32 {size}"))
        else:
            for target, origin in self._results(op):  # first, since the instruction may stop the thread
                self._set(target, origin)
            lower(self, op)

    def _results(self, op: Instruction) -> list[tuple[Operand, str]]:
        targets = destinations(op)
        if op.opcode == "mma" or "mma" in op.flags:  # an unset row of A spoils only that row, so only C is followed
            return list(zip(targets, [*map(self._used, items(op.operands[3]))] * 2, strict=False))
        if op.opcode == "shfl":
            return [(target, "0") for target in targets[1:]]
        inputs = [leaf for operand in op.operands[1:] for leaf in leaves(operand) if isinstance(leaf, Register)]
        if self.kernel.nan_means_unset and self.kernel.is_users(op) and not _FOLDED.isdisjoint(op.operands):
            origin, self.may_read_unset = str(C.FROM_REGISTER + self.kernel.add_site(op, 0) + 1), True
        elif not targets or not inputs or op.opcode in _UNTRACED or self.analysis.clears_a_field(op):
            origin = "0"
        elif op.opcode in _PACKS:
            origin = self._combined("umin", [self._origin(operand) for operand in inputs])
        elif op.opcode == "selp":
            yes, no, choice = op.operands[1:]
            chosen = self.select(self.read(choice, "pred"), "u32", self._origin(yes), self._origin(no))
            origin = self._combined("umax", [chosen, self._used(choice)])
        else:
            origin = self._combined("umax", [self._used(operand) for operand in inputs])
        return [(target, origin) for target in targets]

    def _trace_store(self, op: Instruction, lower: Callable[[Any, Instruction], None]) -> None:
        address, *values = op.operands[op.opcode == "atom" :]
        # Passing a variable to a function is the last that the user's own lines see of it.
        find = self._passed if "param" in op.flags else self._origin
        origins = [find(item) for item in items(values[0])]
        if not op.pick("param local shared") and not self.kernel.is_in_library(op):
            origin, pointer = self._combined("umax", origins), self.read(address, "u64")
            is_padding = self._may_be_padding(origin)
            with self.when(self(f"icmp ne i32 {self.select(is_padding, 'u32', 0, origin)}, 0"), rare=True):
                space = self.runtime("nh_space", "i32", f"i64 {pointer}")
                self._report_if(self(f"icmp eq i32 {space}, {C.GLOBAL_SPACE}"), origin, pointer)
        for target in destinations(op):
            self._set(target, "0")
        lower(self, op)
        if op.opcode == "st":
            size = BITS[op.type] // 8
            for i, item in enumerate(items(values[0])):
                place = f"ptr {self.offset(self._host, i * size)}"
                self.runtime("nh_set_origin", "void", place, f"i32 {size}", f"i32 {find(item)}")

    def _origin(self, operand: Operand) -> str:
        register = next((leaf for leaf in leaves(operand) if isinstance(leaf, Register)), None)
        return self.read(_shadow(register), "u32") if register else "0"

    def _used(self, operand: Operand) -> str:
        """The operand's origin, which is this line if no line of the user's has computed with it before."""
        origin = self._origin(operand)
        if origin == "0" or not self.kernel.is_users(self.instruction):
            return origin
        site = self.kernel.add_site(self.instruction, 0)
        here = self(f"or i32 {self(f'and i32 {origin}, {C.FROM_REGISTER}')}, {site + 1}")
        return self.select(self(f"icmp eq i32 {self(f'and i32 {origin}, {C.NOT_YET_USED}')}, 0"), "u32", origin, here)

    def _passed(self, operand: Operand) -> str:
        origin = self._origin(operand)
        return self.select(self._may_be_padding(origin), "u32", origin, self._used(operand))

    def _may_be_padding(self, origin: str) -> str:
        """A struct's padding is unset memory that is only ever copied, as integers, along with its neighbours."""
        op = self.instruction
        is_blind = op.type[0] != "f" and (
            BITS[op.type] == 8 or op.pick("v2 v4 param") or self.analysis.is_one_of_many(op)
        )
        return self(f"icmp eq i32 {origin}, {C.NOT_YET_USED if is_blind else 0}")

    def _combined(self, how: str, origins: list[str]) -> str:
        return functools.reduce(functools.partial(self.intrinsic, how, "u32"), origins)

    def _set(self, target: Operand, origin: str) -> None:
        if isinstance(target, Register):
            self.write(_shadow(target), origin, "u32")

    def _report_if(self, condition: str, origin: str, address: str = "0") -> None:
        with self.when(condition, rare=True):
            self.runtime("nh_unset", "void", self.site(0), f"i32 {origin}", f"i64 {address}")
