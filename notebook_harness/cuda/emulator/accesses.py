"""Lowers a kernel's memory accesses. Most are cleared inline; the rest go to runtime/memory.cuh."""

import ctypes
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

from notebook_harness.cuda.compile import ptx
from notebook_harness.cuda.compile.ptx import BITS, Operand, UnsupportedError
from notebook_harness.cuda.emulator.analysis import polls
from notebook_harness.cuda.emulator.emitter import RARE, items, parameter_at
from notebook_harness.cuda.emulator.resumable import ResumableEmitter
from notebook_harness.cuda.emulator.state import Allocation, Block, C, Cell, Meter

_SIZES = (1, 2, 4, 8, 16)
_STRONG = "volatile relaxed acquire release"
#: As in clocks.cuh. Only memory that has no race history has a reader this late.
_FOREVER = 2**63 - 1
#: A modifier of our own, on the plain accesses that a matrix instruction is lowered to.
COLLECTIVE = "collective"


class _Window(NamedTuple):
    """Where a run of loads from one register lands, if `inside` holds."""

    inside: str
    #: Of the first load, in the allocation.
    offset: str
    host: str
    cells: str
    #: Empty where there are sure to be cells.
    cell_mask: str


class _Guess(NamedTuple):
    """Which memory an access is taken to be for. A wrong guess only costs a call to the runtime."""

    shared: bool
    near: bool
    variable: ptx.Variable | None
    shift: int
    #: How many cells the access covers.
    cells: int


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
        flags, pointer, count = self._flags(action), self.read(address, "u64"), size * 8 // BITS[op.type]
        used = [self.analysis.is_used(item) for item in items(op.operands[0])] if action == "read" else []
        if flags & C.COLLECTIVE:
            used = [True] * count
        # An exchange may be the first write. A load that nothing uses is volatile, and so is meant.
        mask = sum(bit << i for i, bit in enumerate(used)) or int(bool(flags & C.READS))
        site = self.kernel.add_site(op, size, BITS[op.type] // 8, mask, flags)
        request = (f"i32 {site}", f"i64 {pointer}")
        if not op.pick("local const param"):
            self.meter(pointer, size, action)
        if flags & C.STRONG:
            self.held.pop("floor", None)
        if action == "write":
            if flags & C.STRONG or "local" in op.flags:
                return self.runtime("nh_write", "ptr", *request, *self._words(values))
            return self._write_inline(address, site, request, values)
        if action == "update":
            # Compare-and-swap and exchange are how kernels build the float atomics that PTX lacks.
            self.kernel.float_atomics |= "f" in op.type or bool(op.pick("cas exch"))
            return self.runtime("nh_update", "ptr", *request)
        if flags & C.STRONG or "local" in op.flags:
            return self.runtime("nh_read", "ptr", *request)
        return self._read_inline(address, request, all(used), bool(flags & C.READ_ONLY))

    def fence(self, flags: int) -> None:
        self.runtime("nh_fence", "void", f"i32 {flags}")
        self.held.pop("floor", None)

    def meter(self, pointer: str, size: int, action: str) -> None:
        if self.kernel.metered:
            meter = self.kernel.add_meter(self.instruction, size * (action != "write"), size * (action != "read"), 0)
            self.runtime("nh_meter", "void", f"i32 {meter}", f"i32 {size}", f"i64 {pointer}")

    def count(self, flops: int) -> None:
        if self.kernel.metered and flops:
            number = self.kernel.add_meter(self.instruction, 0, 0, flops)
            counter = self.offset(self.get("meters", "ptr"), number * ctypes.sizeof(Meter) + Meter.executions.offset)
            self.do(f"store i64 {self('add i64 1, ' + self(f'load i64, ptr {counter}'))}, ptr {counter}")

    def _flags(self, action: str) -> int:
        op, analysis, reads = self.instruction, self.analysis, action == "read"
        waits = polls(op) and op.origin in analysis.flag_reads
        strong = action == "update" or bool(op.pick(_STRONG))
        if reads and op.flags >= {"volatile", "shared"}:
            # Volatile doesn't make lanes run in step. Only a flag that a loop waits on is meant to change.
            strong = waits
        amount = analysis.constant(op.operands[-1]) if action == "update" else None
        wanted = {
            C.READS: action != "write" and "exch" not in op.flags,
            C.WRITES: not reads,
            C.STRONG: strong or (reads and analysis.is_peek(op)),
            C.ATOMIC: action == "update",
            C.NAMES_GLOBAL: "global" in op.flags,
            C.NAMES_SHARED: "shared" in op.flags,
            C.BLOCK_SCOPE: "cta" in op.flags,
            C.OBSERVES: strong and polls(op) and self._learns(),
            C.ACQUIRES: op.pick("acquire acq_rel"),
            C.RELEASES: op.pick("release acq_rel"),
            C.POLLS: waits,
            C.TICKET: op.pick("add inc dec") and not waits and not (amount and amount[0].value == 0),
            C.VOLATILE: "volatile" in op.flags,
            C.VOLATILE_DATA: reads and "volatile" in op.flags and not analysis.steers(op),
            C.UNCACHED: reads and op.pick("cg cv"),
            C.READ_ONLY: "nc" in op.flags or op.opcode == "ldu",
            C.CONSTANT_VALUE: strong and action == "write" and all(map(analysis.constant, items(op.operands[1]))),
            C.COLLECTIVE: COLLECTIVE in op.flags,
            C.SPECULATIVE: reads and not op.pick(f"{_STRONG} const") and analysis.has_fixed_address(op),
            C.IN_LIBRARY: self.kernel.is_in_library(op),
        }
        summed = [analysis.summed_lanes(value) for value in items(op.operands[1])] if action == "write" else [0]
        return sum(flag for flag, holds in wanted.items() if holds) | functools.reduce(operator.and_, summed) * C.SUMMED

    def _learns(self) -> bool:
        op = self.instruction
        return bool(op.pick("acquire acq_rel")) or any(map(self.analysis.is_used, items(op.operands[0])))

    def _words(self, values: tuple[str, ...]) -> list[str]:
        """What a store writes, as two 64-bit arguments."""
        type_, whole = self.instruction.type, "0"
        if len(values) == 1 and BITS[type_] <= 64:
            return [f"i64 {self.cast(values[0], type_, 'b64')}", "i64 0"]
        for i, value in enumerate(values):
            bits = self.cast(self.cast(value, type_, f"b{BITS[type_]}"), f"b{BITS[type_]}", "b128")
            whole = self(f"or i128 {whole}, {self(f'shl i128 {bits}, {i * BITS[type_]}')}")
        return [f"i64 {self.cast(half, 'b128', 'b64')}" for half in (whole, self(f"lshr i128 {whole}, 64"))]

    def _guess(self, address: ptx.Address) -> _Guess:
        op = self.instruction
        roots = [r for r in self.analysis.roots(address) if isinstance(r, ptx.Variable) and r.space == "shared"]
        shared = "shared" in op.flags or (bool(roots) and not op.pick("global const param"))
        near, variable = shared or bool(op.pick("const param")), roots[0] if shared and len(roots) == 1 else None
        shift = self.kernel.shifts["shared" if near else "global"]  # no other near memory has cells
        return _Guess(shared, near, variable, shift, max(op.access_size >> shift, 1))

    def _read_inline(self, address: ptx.Address, request: tuple[str, str], uses_all: bool, read_only: bool) -> str:
        op, guess = self.instruction, self._guess(address)
        is_plain = uses_all and not read_only
        call = ("nh_plain_read", "ptr", *request, f"i32 {op.access_size}") if is_plain else ("nh_read", "ptr", *request)
        # A warp has nearly always met since a tile's last reader, so the inline test would fail.
        if guess.shared and (guess.cells > C.CELLS_INLINE or COLLECTIVE in op.flags):
            return self.runtime(*call)
        (low, high), base = self.analysis.span(op, address), self.read(address.base, "u64")
        key = (base, low, high, op.access_size, guess)
        window = self.once(key, lambda: self._window(self(f"add i64 {base}, {low}"), high - low, guess, "plain_reads"))
        has_no_history = read_only or guess.cells > C.CELLS_INLINE
        floor = str(_FOREVER) if has_no_history else self.fixed("floor", "i64")
        first, host = (
            self._cell(window, address.offset - low, guess.shift),
            self.offset(window.host, address.offset - low),
        )

        def test(slow: str) -> None:
            for cell in range(1 if has_no_history else guess.cells):
                reader = self(f"load i64, ptr {self.offset(first, cell * ctypes.sizeof(Cell) + Cell.reader.offset)}")
                self._leave_unless(self(f"icmp sge i64 {reader}, {floor}"), slow)

        def ask() -> str:
            if not (is_plain and guess.variable and guess.cells == 1):
                return self.runtime(*call)
            cell = self(f"select i1 {window.inside}, ptr {first}, ptr null")
            return self.runtime("nh_first_read", "ptr", *request, f"ptr {cell}", f"ptr {host}")

        return self._inline(window.inside, test, host, ask)

    def _write_inline(self, address: ptx.Address, site: int, request: tuple[str, str], values: tuple[str, ...]) -> str:
        """Clears a write to one cell that is untouched, or in shared memory untouched since the last barrier."""
        guess = self._guess(address)

        def ask() -> str:
            return self.runtime("nh_plain_write", "ptr", *request, *self._words(values))

        def of_block(name: str) -> str:
            return self(f"load i64, ptr {self.offset(self.get('block', 'ptr'), getattr(Block, name).offset)}")

        if self.instruction.access_size != 1 << guess.shift:
            return ask()
        window = self._window(self.read(address, "u64"), 0, guess, "plain_writes")._replace(cell_mask="")
        cell = self._cell(window, 0, guess.shift)
        reader, writer = (self.offset(cell, field.offset) for field in (Cell.reader, Cell.writer))

        def test(slow: str) -> None:
            latest = self.intrinsic("umax", "u64", *(self(f"load i64, ptr {place}") for place in (reader, writer)))
            self._leave_unless(self(f"icmp ult i64 {latest}, {of_block('barrier') if guess.shared else 1}"), slow)
            thread = self(f"shl i64 {self.cast(self.get('index'), 'u32', 'u64')}, {C.SITE_BITS}")
            self.do(f"store i64 0, ptr {reader}")
            self.do(
                f"store i64 {self('or i64 ' + of_block('now') + ', ' + self(f'or i64 {thread}, {site}'))}, ptr {writer}"
            )

        return self._inline(window.inside, test, window.host, ask)

    def _inline(self, inside: str, test: Callable[[str], None], host: str, ask: Callable[[], str]) -> str:
        """`host`, if the access is inside its window and `test` doesn't leave for its label. Else what `ask` gives."""
        slow, done, held = self.fresh("slow"), self.fresh("checked"), self.held
        self._leave_unless(inside, slow)
        test(slow)
        fast = self.blocks[-1].label
        self.jump(done)
        self.blocks[-1].label = slow
        resolved = ask()
        self.place(done)
        self.held = held
        return self(f'phi ptr [{host}, %"{fast}"], [{resolved}, %"{slow}"]')

    def _leave_unless(self, condition: str, label: str) -> None:
        after = self.fresh("fine")
        self.end(f"br i1 {self(f'xor i1 {condition}, 1')}, label %{label}, label %{after}{RARE}", label, after)
        self.blocks[-1].label = after

    def _cell(self, window: _Window, further: int, shift: int) -> str:
        def cell_at(offset: str) -> str:
            index = self(f"lshr i64 {offset}, {shift}")
            index = self(f"and i64 {index}, {window.cell_mask}") if window.cell_mask else index
            return self(f"getelementptr [{ctypes.sizeof(Cell)} x i8], ptr {window.cells}, i64 {index}")

        if window.cell_mask or further % (1 << shift):
            return cell_at(self(f"add i64 {window.offset}, {further}"))
        return self.offset(cell_at(window.offset), (further >> shift) * ctypes.sizeof(Cell))

    def _window(self, pointer: str, span: int, guess: _Guess, size_field: str) -> _Window:
        if variable := guess.variable:
            start = self.kernel.dynamic_offset if variable.dynamic else self.kernel.shared_offsets[variable]
            size = self.cast(self.fixed("dynamic_bytes"), "u32", "u64") if variable.dynamic else str(variable.size)
            address, mask = str(self.kernel.address_of(variable)), ""
            host = self.offset(self.fixed("shared", "ptr"), start)
            skipped = (start >> self.kernel.shifts["shared"]) * ctypes.sizeof(Cell)
            cells = self.offset(self.fixed("shared_cells", "ptr"), skipped)
        else:
            number = self(f"lshr i64 {pointer}, {C.NEAR_SHIFT if guess.near else C.FAR_SHIFT}")
            number = self(f"and i64 {number}, {(C.FIRST_FAR_ALLOCATION if guess.near else C.ALLOCATIONS) - 1}")
            entry = self(
                f"getelementptr [{ctypes.sizeof(Allocation)} x i8], ptr {self.field('allocations')}, i64 {number}"
            )
            fields = {"address": "i64", size_field: "i64", "cell_mask": "i64", "host": "ptr", "cells": "ptr"}
            address, size, mask, host, cells = (
                self(f"load {type_}, ptr {self.offset(entry, getattr(Allocation, name).offset)}")
                for name, type_ in fields.items()
            )
        offset, power = self(f"sub i64 {pointer}, {address}"), self.instruction.access_size.bit_length() - 1
        # Rotating right moves misaligned low bits to the top, so that one comparison tests bounds and alignment.
        element = self.intrinsic("fshr", "u64", offset, offset, str(power))
        limit = self(f"lshr i64 {size}, {power}")
        limit = self.intrinsic("usub.sat", "u64", limit, str(span >> power)) if span else limit
        return _Window(self(f"icmp ult i64 {element}, {limit}"), offset, self.offset(host, offset), cells, mask)
