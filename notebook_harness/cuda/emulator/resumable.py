"""Lowers a kernel's functions so that a thread can stop, and go on later.

Each becomes `i32 f(launch, thread, frame)`, which gives a ThreadState. A register that outlives a
stop is kept in the frame throughout, so to stop is only to return. A call's frame lies after its
caller's, so barriers inside calls and recursion need nothing more.
"""

from __future__ import annotations

import functools
import operator
from typing import TYPE_CHECKING

from notebook_harness.cuda.compile import ptx
from notebook_harness.cuda.compile.ptx import BITS, Operand, UnsupportedError
from notebook_harness.cuda.emulator.analysis import Analysis
from notebook_harness.cuda.emulator.emitter import Block, Emitter, unset
from notebook_harness.cuda.emulator.state import C, Launch, Thread, Warp, base_address

if TYPE_CHECKING:
    from notebook_harness.cuda.emulator.lowering import KernelLowering

# A frame starts with the point to resume at, then where the call's local memory starts.
_LOCAL_BASE, _FRAME_HEADER = 8, 16
_FRAME_ALIGNMENT = 16
#: A long loop burns fuel faster, so that it is not that much slower to be called endless.
_INSTRUCTIONS_PER_STEP, _MOST_STEPS = 32, 16
_CONSTANTS = {"WARP_SZ": C.WARP_SIZE, "nwarpid": 64, "smid": 0, "nsmid": 1}
_LANE_MASKS = {"eq": (1, 0), "lt": (1, -1), "le": (2, -1), "ge": (-1, 0), "gt": (-2, 0)}


def _frame_layout(function: ptx.Function) -> tuple[dict[ptx.Variable, int], int]:
    passed = [] if function.is_kernel else function.parameters + function.returns
    return ptx.pack(passed, _FRAME_HEADER)


def _words(arguments: list[ptx.Variable]) -> list[ptx.Variable]:
    if [argument.size for argument in arguments] != [8, 8]:
        raise UnsupportedError("these arguments")
    return arguments


class ResumableEmitter(Emitter):
    def __init__(self, analysis: Analysis, kernel: KernelLowering) -> None:
        super().__init__(analysis.function, kernel.declarations)
        self.analysis, self.kernel = analysis, kernel
        self.passed, self.frame_bytes = _frame_layout(self.function)
        self.locals: list[ptx.Variable] = []
        #: For each place that a thread can stop, the block to go on at.
        self.stops: list[str] = []
        #: Each label met so far, and how many instructions came before it.
        self.labels: dict[str, int] = {}
        self.lowered = self.last_call = 0
        self.in_run = False
        #: Known once `text` has been called: whether some way through the function reads a register before writing it.
        self.may_read_unset = False

    def field(self, name: str, index: int = 0) -> str:
        """A pointer to a field of the thread, or else of the launch."""
        owner, struct = ("%thread", Thread) if hasattr(Thread, name) else ("%launch", Launch)
        return self.offset(owner, getattr(struct, name).offset + 4 * index)

    def get(self, name: str, type_: str = "i32", index: int = 0) -> str:
        return self(f"load {type_}, ptr {self.field(name, index)}")

    def fixed(self, name: str, type_: str = "i32") -> str:
        """A field that changes only while the thread is stopped."""
        return self.once(name, lambda: self.get(name, type_))

    def read(self, operand: Operand, type_: str) -> str:
        if isinstance(operand, ptx.Register) and (constant := self.analysis.constant(operand)):
            value, given_as = constant
            return self.cast(self.cast(super().read(value, given_as), given_as, operand.type), operand.type, type_)
        return super().read(operand, type_)

    def put(self, name: str, typed_value: str) -> None:
        self.do(f"store {typed_value}, ptr {self.field(name)}")

    def runtime(self, name: str, result: str, *arguments: str) -> str:
        return self.call(name, result, "ptr %launch", "ptr %thread", *arguments)

    def site(self, *access: int) -> str:
        return f"i32 {self.kernel.add_site(self.instruction, *access)}"

    def fault(self, kind: int, detail: str = "0") -> None:
        self.runtime("nh_fault", "void", f"i32 {kind}", self.site(), f"i64 {detail}")

    def fault_if(self, condition: str, kind: int, detail: str = "0") -> None:
        with self.when(condition, rare=True):
            self.fault(kind, detail)

    def abort(self, kind: int) -> None:
        self.fault(kind)
        self.end(f"ret i32 {C.ABORTED}")

    def begin(self, statement: ptx.Instruction | ptx.Name) -> None:
        """Also flags each run of instructions as it is entered, which gives the lines that were executed."""
        if isinstance(statement, ptx.Name) and statement not in self.analysis.branch_targets:
            return
        super().begin(statement)
        if isinstance(statement, ptx.Name):
            self.labels[statement.text] = self.lowered
            self.in_run = False
            return
        self.lowered += 1
        if not self.in_run:
            self.do(f"store i8 1, ptr {self.offset(self.fixed('executed', 'ptr'), len(self.kernel.runs))}")
            self.kernel.runs.append({})
        self.kernel.runs[-1] |= dict.fromkeys(self.kernel.user_lines(statement))
        self.in_run = statement.opcode not in ("bra", "ret", "exit")

    def lane(self) -> str:
        return self.fixed("lane")

    def in_warp(self, name: str, lane: str = "") -> str:
        """A pointer to a field of the warp; if that is an array, to this lane's or another's share of it."""
        field = getattr(Warp, name)
        start = self.offset(self.fixed("warp", "ptr"), field.offset)
        if field.size < C.WARP_SIZE:
            return start
        index = self.cast(lane or self.lane(), "u32", "u64")
        return self(f"getelementptr [{field.size // C.WARP_SIZE} x i8], ptr {start}, i64 {index}")

    def offer(self, value: str) -> None:
        """Gives 64 bits to the barrier or warp operation that the thread is about to wait at."""
        self.do(f"store i64 {value}, ptr {self.in_warp('offered')}")

    def snapshot_of(self, lane: str) -> str:
        """What another lane of this warp offered to the warp operation that just ended."""
        return self(f"load i64, ptr {self.in_warp('snapshot', lane)}")

    def note_approximation(self, error: float, relative: bool) -> None:
        self.kernel.add_approximation(self.instruction, error, relative)

    def is_exact(self) -> str:
        return self(f"icmp ne i32 {self.fixed('exact')}, 0")

    def special(self, name: str) -> tuple[str, str]:
        if name in self.kernel.targets:
            return str(self.kernel.targets[name]), "u64"
        if name in ("%clock", "%clock64", "%globaltimer"):  # it only has to advance, so that timed waits end
            self.put("clock", f"i64 {self('add i64 100, ' + self.get('clock', 'i64'))}")
            return self.get("clock", "i64"), "u64"
        return self._special_word(name), "u32"

    def _special_word(self, name: str) -> str:
        stem, _, axis = name.lstrip("%").partition(".")
        if stem in ("tid", "ntid", "ctaid", "nctaid") and axis in ("x", "y", "z"):
            return self.get(stem, index="xyz".index(axis))
        if stem.startswith("lanemask_") and (mask := _LANE_MASKS.get(stem.removeprefix("lanemask_"))):
            return self(f"add i32 {self(f'shl i32 {mask[0]}, {self.lane()}')}, {mask[1]}")
        match stem:
            case "envreg1" | "envreg2":  # the two halves of the address of the word that `grid.sync()` counts in
                return str(self.kernel.grid_workspace() >> 32 * (stem == "envreg1") & 0xFFFFFFFF)
            case "total_smem_size":
                return self.cast(self.get("shared_bytes", "i64"), "u64", "u32")
            case "laneid":
                return self.lane()
            case "warpid":
                return self(f"udiv i32 {self.get('index')}, {C.WARP_SIZE}")
            case "dynamic_smem_size":
                return self.get("dynamic_bytes")
            case _ if stem in _CONSTANTS:
                return str(_CONSTANTS[stem])
        raise UnsupportedError(f"the operand {name}")

    def address_of(self, variable: ptx.Variable) -> str:
        if variable.space == "local":
            if variable not in self.locals:
                self.locals.append(variable)
            start = base_address(C.LOCAL_ALLOCATION) + ptx.pack(self.locals)[0][variable]
            return self(f"add i64 {self._local_base()}, {start}")
        return str(self.kernel.address_of(variable))

    def _local_base(self) -> str:
        return self(f"load i64, ptr {self.offset('%frame', _LOCAL_BASE)}")

    def parameter(self, variable: ptx.Variable) -> str:
        if variable in self.kernel.parameters:
            return self.offset(self.fixed("parameters", "ptr"), self.kernel.parameters[variable])
        return self.offset("%frame", self.passed[variable]) if variable in self.passed else self.slot(variable)

    def stop(self, state: object, resume_at: str = "") -> None:
        """Hands control to the scheduler. Only registers survive this: other values must be read again."""
        label = resume_at or self.fresh("resume")
        self.stops.append(label)
        self.do(f"store i32 {len(self.stops)}, ptr %frame")
        self.end(f"ret i32 {state}", label)
        if not resume_at:
            self.blocks[-1].label, self.held = label, {}

    def wait(self, state: int, meeting: int, group: str) -> None:
        """Waits at a barrier or a warp operation, for the threads that pass the same `meeting` and `group`."""
        site = self.kernel.add_site(self.instruction)
        by_site = state == C.AT_BARRIER or meeting & C.ALIGNED
        operation = site if by_site else self.kernel.operation_number(self.instruction)
        self.put("site", f"i32 {site}")
        # One store, since the scheduler loads both as one word.
        awaited = f"or i64 {self.cast(group, 'u32', 'u64')}, {(operation << C.OPERATION_SHIFT | meeting) << 32}"
        self.put("group", f"i64 {self(awaited)}")
        self.stop(state)

    def branch(self, label: str) -> None:
        if label not in self.labels:
            self.jump(label)
            return
        self._burn(min(1 + (self.lowered - self.labels[label]) // _INSTRUCTIONS_PER_STEP, _MOST_STEPS))
        if self.analysis.may_wait(self.instruction) or (
            self.kernel.callees_poll and self.last_call > self.labels[label]
        ):
            self.stop(C.SPINNING, resume_at=label)
        else:
            self.jump(label)

    def _burn(self, steps: int) -> None:
        """Loops and calls cost fuel. When it runs out, the runtime looks at the budget and for Ctrl-C."""
        fuel = self(f"sub i64 {self.get('fuel', 'i64')}, {steps}")
        self.put("fuel", f"i64 {fuel}")
        with self.when(self(f"icmp sle i64 {fuel}, 0"), rare=True):
            stopped = self.runtime("nh_refuel", "i32", self.site())
            with self.when(self(f"icmp ne i32 {stopped}, 0")):
                self.end(f"ret i32 {C.ABORTED}")

    def call_function(self, name: str, arguments: list[ptx.Variable], results: list[ptx.Variable]) -> None:
        if name == "__assertfail":
            self.abort(C.FAILED_ASSERT)
            return
        if name == "vprintf":
            self.runtime(
                "nh_print", "void", *(f"i64 {self(f'load i64, ptr {self.slot(a)}')}" for a in _words(arguments))
            )
            for result in results:
                self.call(
                    "llvm.memset.p0.i64", "void", f"ptr {self.slot(result)}", "i8 0", f"i64 {result.size}", "i1 0"
                )
            return
        callee = self.kernel.callee(name, caller=self.function.name)
        offsets, _ = _frame_layout(callee)
        self._burn(1)
        self.last_call = self.lowered
        end = self.offset(self._child_frame(), self(f'load i64, ptr @"{name}.frame_bytes"'))
        with self.when(self(f"icmp ugt ptr {end}, {self.get('frames_end', 'ptr')}"), rare=True):
            self.abort(C.STACK_OVERFLOW)
        self.do(f"store i32 0, ptr {self._child_frame()}")
        for argument, parameter in zip(arguments, callee.parameters, strict=True):
            self._copy(self.offset(self._child_frame(), offsets[parameter]), self.slot(argument), argument, parameter)
        again = self.fresh("call")
        self.place(again)
        state = self(f'call i32 @"{name}"(ptr %launch, ptr %thread, ptr {self._child_frame()})')
        with self.when(self(f"icmp ne i32 {state}, {C.RETURNED}")):
            self.stop(state, resume_at=again)
        for result, returned in zip(results, callee.returns, strict=False):
            self._copy(self.slot(result), self.offset(self._child_frame(), offsets[returned]), result, returned)

    def call_indirect(self, target: Operand, arguments: list[ptx.Variable], results: list[ptx.Variable]) -> None:
        """Tries each function whose address is taken and whose signature fits."""
        done = self.fresh("called")
        for name, address in self.kernel.targets.items():
            callee = self.kernel.module.functions[name]
            if not callee.is_kernel and (len(callee.parameters), len(callee.returns)) == (len(arguments), len(results)):
                with self.when(self(f"icmp eq i64 {self.read(target, 'u64')}, {address}")):
                    self.call_function(name, arguments, results)
                    self.jump(done)
        self.abort(C.WILD_CALL)
        self.place(done)

    def _child_frame(self) -> str:
        return self.offset("%frame", self(f'load i64, ptr @"{self.function.name}.frame_bytes"'))

    def _copy(self, target: str, source: str, *variables: ptx.Variable) -> None:
        size = min(variable.size for variable in variables)
        self.call("llvm.memcpy.p0.p0.i64", "void", f"ptr {target}", f"ptr {source}", f"i64 {size}", "i1 0")

    def leave(self) -> None:
        self.jump("leave")

    @property
    def local_bytes(self) -> int:
        return ptx.pack(self.locals)[1]

    def text(self) -> str:
        """The finished function. Call this once, after the body has been lowered."""
        self._claim_local_memory()
        homes = self._house_registers()
        targets = " ".join(f'i32 {n}, label %"{label}"' for n, label in enumerate(self.stops, 1))
        # A thread often runs only a few instructions between stops, so the kernel saves no registers for its caller.
        name, linkage = self.function.name, "preserve_nonecc" if self.function.is_kernel else "internal"
        return "\n".join(
            [
                f'@"{name}.frame_bytes" = private constant i64 {self.frame_bytes}',
                f'define {linkage} i32 @"{name}"(ptr %launch, ptr %thread, ptr %frame) nounwind {{',
                *self.prologue(homes),
                "%resume_point = load i32, ptr %frame",
                f"switch i32 %resume_point, label %enter [{targets}]",
                *self.body(),
                "}",
            ]
        )

    def _claim_local_memory(self) -> None:
        self.start("enter")
        if self.locals:
            previous = self.get("local_size", "i64")
            base = self(f"and i64 {self(f'add i64 {previous}, {_FRAME_ALIGNMENT - 1}')}, {-_FRAME_ALIGNMENT}")
            top = self(f"add i64 {base}, {self.local_bytes}")
            self.do(f"store i64 {base}, ptr {self.offset('%frame', _LOCAL_BASE)}")
            with self.when(self(f"icmp ugt i64 {top}, {self.get('local_bytes', 'i64')}"), rare=True):
                self.abort(C.STACK_OVERFLOW)
            self.put("local_size", f"i64 {top}")
            start = self.offset(self.get("local", "ptr"), base)
            # The memory reads as NaN, and its flags say that it is unwritten.
            for pointer, byte in ((start, -1), (self.offset(start, self.get("local_bytes", "i64")), 0)):
                self.call(
                    "llvm.memset.p0.i64", "void", f"ptr {pointer}", f"i8 {byte}", f"i64 {self.local_bytes}", "i1 0"
                )
        self.jump("start")
        self.start("leave")
        if self.locals:
            self.put("local_size", f"i64 {self._local_base()}")
        self.end(f"ret i32 {C.RETURNED}")

    def _house_registers(self) -> dict[ptx.Register, str]:
        """Gives each register that outlives a stop its place in the frame."""
        bits = {register: 1 << i for i, register in enumerate(self.registers)}
        live = _live_registers(self.blocks, bits)
        kept = functools.reduce(operator.or_, (live[label] for label in self.stops), 0)
        entry = next(block for block in self.blocks if block.label == "enter")
        homes = {}
        for register in (register for register, bit in bits.items() if kept & bit):
            size = max(BITS[register.type] // 8, 1)
            position = ptx.aligned(self.frame_bytes, size)
            homes[register], self.frame_bytes = f"getelementptr i8, ptr %frame, i64 {position}", position + size
            if live["start"] & bits[register]:
                entry.lines.insert(0, unset(register))
        self.frame_bytes = ptx.aligned(self.frame_bytes, _FRAME_ALIGNMENT)
        self.may_read_unset |= bool(live["start"])
        return homes


def _live_registers(blocks: list[Block], bits: dict[ptx.Register, int]) -> dict[str, int]:
    """For each block, the bits of the registers whose values on entry may still be read."""
    live = {block.label: sum(map(bits.__getitem__, block.reads)) for block in blocks}
    kept = {block.label: ~sum(map(bits.__getitem__, block.writes)) for block in blocks}
    changed = True
    while changed:
        changed = False
        for block in reversed(blocks):
            known = live[block.label]
            for successor in block.successors:
                live[block.label] |= live[successor] & kept[block.label]
            changed |= live[block.label] != known
    return live
