"""Lowers a kernel's memory accesses. Most reads are cleared inline; the rest go to runtime/memory.cuh."""

import ctypes

from notebook_harness.cuda.emulator import ptx
from notebook_harness.cuda.emulator.analysis import polls
from notebook_harness.cuda.emulator.emitter import RARE, items, parameter_at
from notebook_harness.cuda.emulator.ptx import BITS, Operand, UnsupportedError
from notebook_harness.cuda.emulator.resumable import ResumableEmitter
from notebook_harness.cuda.emulator.state import Allocation, C, Meter

_SIZES = (1, 2, 4, 8, 16)
#: As many as `Launch::settled` holds.
_CELLS_INLINE = 4
_STRONG = "volatile relaxed acquire release"


class ThreadEmitter(ResumableEmitter):
    def access(self, address: Operand, action: str, values: tuple[str, ...] = ()) -> str:
        op = self.instruction
        size = op.access_size
        if found := parameter_at(address, size):
            if action != "read" and found[0] in self.kernel.parameters:
                raise UnsupportedError("a write to a kernel's parameter")
            return self.offset(self.parameter(found[0]), found[1])
        if size not in _SIZES or not isinstance(address, ptx.Address):
            raise UnsupportedError("an access of this form")
        if op.pick("release acq_rel"):
            self.fence()
        flags, pointer = self._flags(action), self.read(address, "u64")
        used = [self.analysis.is_used(item) for item in items(op.operands[0])] if action == "read" else []
        # An exchange may be the first write. A load that nothing uses is volatile, and so is meant.
        mask = sum(bit << i for i, bit in enumerate(used)) or int(bool(flags & C.READS))
        request = (self.site(size, BITS[op.type] // 8, mask, flags), f"i64 {pointer}")
        if self.kernel.metered and not op.pick("local const param"):
            meter = self.kernel.add_meter(op, size * (action != "write"), size * (action != "read"), 0)
            self.runtime("nh_meter", "void", f"i32 {meter}", f"i32 {size}", f"i64 {pointer}")
        if action == "write":
            return self.runtime("nh_write", "ptr", *request, *self._words(values))
        if action == "update":
            # Compare-and-swap and exchange are how kernels build the float atomics that PTX lacks.
            self.kernel.float_atomics |= "f" in op.type or bool(op.pick("cas exch"))
            return self.runtime("nh_update", "ptr", *request)
        if flags & C.STRONG or "local" in op.flags:
            return self.runtime("nh_read", "ptr", *request)
        return self._read_inline(address, pointer, request)

    def fence(self) -> None:
        self.runtime("nh_fence", "void", f"i32 {int('cta' not in self.instruction.flags)}")

    def count(self, flops: int) -> None:
        if self.kernel.metered and flops:
            number = self.kernel.add_meter(self.instruction, 0, 0, flops)
            counter = self.offset(self.get("meters", "ptr"), number * ctypes.sizeof(Meter) + Meter.executions.offset)
            self.do(f"store i64 {self('add i64 1, ' + self(f'load i64, ptr {counter}'))}, ptr {counter}")

    def _flags(self, action: str) -> int:
        op = self.instruction
        strong = action == "update" or bool(op.pick(_STRONG))
        if action == "read" and op.flags >= {"volatile", "shared"}:
            # Volatile doesn't make lanes run in step. Only a flag that a loop waits on is meant to change.
            strong = op.origin in self.analysis.flag_reads
        acquires = strong and polls(op) and any(map(self.analysis.is_used, items(op.operands[0])))
        wanted = {
            C.READS: action != "write" and "exch" not in op.flags,
            C.WRITES: action != "read",
            C.STRONG: strong or (action == "read" and self.analysis.is_peek(op)),
            C.BLOCK_SCOPE: "cta" in op.flags,
            C.ACQUIRES: acquires,
            C.SPECULATIVE: action == "read" and not op.pick(f"{_STRONG} const") and self.analysis.has_fixed_address(op),
            C.IN_LIBRARY: self.kernel.is_in_library(op),
        }
        return sum(flag for flag, holds in wanted.items() if holds)

    def _words(self, values: tuple[str, ...]) -> list[str]:
        """What a store writes, as two 64-bit arguments."""
        type_, whole = self.instruction.type, "0"
        for i, value in enumerate(values):
            bits = self.cast(self.cast(value, type_, f"b{BITS[type_]}"), f"b{BITS[type_]}", "b128")
            whole = self(f"or i128 {whole}, {self(f'shl i128 {bits}, {i * BITS[type_]}')}")
        return [f"i64 {self.cast(half, 'b128', 'b64')}" for half in (whole, self(f"lshr i128 {whole}, 64"))]

    def _read_inline(self, address: ptx.Address, pointer: str, request: tuple[str, str]) -> str:
        """Guesses which allocation is meant. A wrong guess only costs a call to the runtime."""
        op = self.instruction
        shared = [r for r in self.analysis.roots(address) if isinstance(r, ptx.Variable) and r.space == "shared"]
        in_shared = bool(shared) and not op.pick("global const param")
        shift = self.kernel.shifts["shared" if in_shared else "global"]
        cells = max(op.access_size >> shift, 1)
        if cells > _CELLS_INLINE or (len(shared) != 1 if in_shared else "shared" in op.flags):
            return self.runtime("nh_read", "ptr", *request)
        slow, done = self.fresh("slow"), self.fresh("checked")
        if in_shared:
            host, readers = self._in_shared(shared[0], pointer, shift, slow)
        else:
            host, readers = self._in_table(pointer, shift, slow)
        for cell in range(cells):
            reader = self(f"load i64, ptr {self.offset(readers, 8 * cell)}")
            self._leave_if(self(f"icmp slt i64 {reader}, %floor"), slow)
        fast = self.blocks[-1].label
        self.jump(done)
        self.blocks[-1].label = slow
        resolved = self.runtime("nh_read", "ptr", *request)
        self.place(done)
        return self(f'phi ptr [{host}, %"{fast}"], [{resolved}, %"{slow}"]')

    def _leave_if(self, condition: str, label: str) -> None:
        after = self.fresh("fine")
        self.end(f"br i1 {condition}, label %{label}, label %{after}{RARE}", label, after)
        self.blocks[-1].label = after

    def _element(self, offset: str, limit: str, slow: str) -> str:
        """Rotating right moves misaligned low bits to the top, so that one comparison tests bounds and alignment."""
        power = str(self.instruction.access_size.bit_length() - 1)
        element = self.intrinsic("fshr", "u64", offset, offset, power)
        self._leave_if(self(f"icmp uge i64 {element}, {self(f'lshr i64 {limit}, {power}')}"), slow)
        return element

    def _cell(self, element: str, shift: int) -> str:
        change = self.instruction.access_size.bit_length() - 1 - shift
        return self(f"{'shl' if change > 0 else 'lshr'} i64 {element}, {abs(change)}") if change else element

    def _in_shared(self, variable: ptx.Variable, pointer: str, shift: int, slow: str) -> tuple[str, str]:
        start = self.kernel.dynamic_offset if variable.dynamic else self.kernel.shared_offsets[variable]
        limit = self.cast(self.get("dynamic_bytes"), "u32", "u64") if variable.dynamic else str(variable.size)
        element = self._element(self(f"sub i64 {pointer}, {self.kernel.address_of(variable)}"), limit, slow)
        host = self(f"getelementptr [{self.instruction.access_size} x i8], ptr %shared, i64 {element}")
        readers = self(f"getelementptr i64, ptr %shared_readers, i64 {self._cell(element, shift)}")
        return self.offset(host, start), self.offset(readers, 8 * (start >> shift))

    def _in_table(self, pointer: str, shift: int, slow: str) -> tuple[str, str]:
        near = self.instruction.pick("const param")
        number = self(
            f"and i64 {self(f'lshr i64 {pointer}, {C.NEAR_SHIFT if near else C.FAR_SHIFT}')}, {C.ALLOCATIONS - 1}"
        )
        entry = self.offset(self.field("allocations"), self(f"mul i64 {number}, {ctypes.sizeof(Allocation)}"))

        def load(name: str, type_: str = "i64") -> str:
            return self(f"load {type_}, ptr {self.offset(entry, getattr(Allocation, name).offset)}")

        if near:  # the table's entry for shared memory holds no host address
            self._leave_if(self(f"icmp ne i8 {load('space', 'i8')}, {C.CONST_SPACE}"), slow)
        offset = self(f"sub i64 {pointer}, {load('address')}")
        element = self._element(offset, load("size"), slow)
        cell = self(f"and i64 {self._cell(element, shift)}, {load('cell_mask')}")
        return self.offset(load("host", "ptr"), offset), self(
            f"getelementptr i64, ptr {load('readers', 'ptr')}, i64 {cell}"
        )
