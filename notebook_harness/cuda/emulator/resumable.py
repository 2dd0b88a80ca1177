"""Lowers a kernel's functions so that a thread can stop, and go on later.

Each becomes `i32 f(launch, thread, frame)`, which gives a ThreadState. To stop, it saves its live
registers in its frame and returns. A call's frame lies after its caller's, so barriers inside
calls and recursion need nothing more.
"""

from __future__ import annotations

import ctypes
from typing import TYPE_CHECKING

from notebook_harness.cuda.emulator import ptx
from notebook_harness.cuda.emulator.analysis import Analysis
from notebook_harness.cuda.emulator.emitter import Block, Emitter, llvm
from notebook_harness.cuda.emulator.ptx import BITS, Operand, UnsupportedError
from notebook_harness.cuda.emulator.state import C, Launch, Thread, base_address

if TYPE_CHECKING:
    from notebook_harness.cuda.emulator.lowering import KernelLowering

# A frame starts with the point to resume at, then where the call's local memory starts.
_LOCAL_BASE, _FRAME_HEADER = 8, 16
_FRAME_ALIGNMENT = 16
#: These change only while the thread is stopped.
_READ_ON_ENTRY = {"floor": "i64", "shared": "ptr", "shared_readers": "ptr"}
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
        #: For each place that a thread can stop: the block that saves, and the block to go on at.
        self.stops: list[tuple[Block, str]] = []
        #: Each label met so far, and how many instructions came before it.
        self.labels: dict[str, int] = {}
        self.lowered = self.last_call = 0
        self.in_run = False

    def field(self, name: str, index: int = 0, owner: str = "") -> str:
        """A pointer to a field of the thread, or else of the launch."""
        if hasattr(Thread, name):
            return self.offset(owner or "%thread", getattr(Thread, name).offset + 4 * index)
        return self.offset("%launch", getattr(Launch, name).offset + 4 * index)

    def get(self, name: str, type_: str = "i32", index: int = 0, owner: str = "") -> str:
        return self(f"load {type_}, ptr {self.field(name, index, owner)}")

    def put(self, name: str, typed_value: str) -> None:
        self.do(f"store {typed_value}, ptr {self.field(name)}")

    def runtime(self, name: str, result: str, *arguments: str) -> str:
        return self.call(name, result, "ptr %launch", "ptr %thread", *arguments)

    def site(self, *access: int) -> str:
        return f"i32 {self.kernel.add_site(self.instruction, *access)}"

    def fault(self, kind: int, detail: str = "0") -> None:
        self.runtime("nh_fault", "void", f"i32 {kind}", self.site(), f"i64 {detail}")

    def abort(self, kind: int) -> None:
        self.fault(kind)
        self.end(f"ret i32 {C.ABORTED}")

    def begin(self, statement: ptx.Instruction | ptx.Name) -> None:
        """Also flags each run of instructions as it is entered, which gives the lines that were executed."""
        super().begin(statement)
        if isinstance(statement, ptx.Name):
            self.labels[statement.text] = self.lowered
            self.in_run = False
            return
        self.lowered += 1
        if not self.in_run:
            self.do(f"store i8 1, ptr {self.offset(self.get('executed', 'ptr'), len(self.kernel.runs))}")
            self.kernel.runs.append({})
        self.kernel.runs[-1] |= dict.fromkeys(self.kernel.user_lines(statement))
        self.in_run = statement.opcode not in ("bra", "ret", "exit")

    def lane(self) -> str:
        return self(f"urem i32 {self.get('index')}, {C.WARP_SIZE}")

    def snapshot_of(self, lane: str) -> str:
        """What another lane of this warp offered to the warp operation that just ended."""
        distance = self.cast(self(f"sub i32 {lane}, {self.lane()}"), "s32", "s64")
        other = self.offset("%thread", self(f"mul i64 {distance}, {ctypes.sizeof(Thread)}"))
        return self.get("snapshot", "i64", owner=other)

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
            case "laneid":
                return self.lane()
            case "warpid":
                return self(f"udiv i32 {self.get('index')}, {C.WARP_SIZE}")
            case "dynamic_smem_size":
                return self.get("dynamic_bytes")
            case _ if stem in _CONSTANTS:
                return str(_CONSTANTS[stem])
        raise UnsupportedError(
            "a cooperative launch, as `grid.sync()` needs," if "envreg" in stem else f"the operand {name}"
        )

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
            return self.offset(self.get("parameters", "ptr"), self.kernel.parameters[variable])
        return self.offset("%frame", self.passed[variable]) if variable in self.passed else self.slot(variable)

    def stop(self, state: object, resume_at: str = "") -> None:
        """Hands control to the scheduler. Only registers survive this: other values must be read again."""
        label = resume_at or self.fresh("resume")
        self.stops.append((self.blocks[-1], label))
        self.do(f"store i32 {len(self.stops)}, ptr %frame")
        self.end(f"ret i32 {state}", label)
        if not resume_at:
            self.blocks[-1].label = label

    def wait(self, state: int, mask: str, offered: str = "0") -> None:
        """Waits at a barrier or a warp operation."""
        self.put("site", self.site())
        self.put("mask", f"i32 {mask}")
        self.put("offered", f"i64 {offered}")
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
        restores = self._save_and_restore()
        targets = " ".join(f"i32 {n}, label %restore{n}" for n in range(1, len(self.stops) + 1))
        name, linkage = self.function.name, "" if self.function.is_kernel else "internal"
        return "\n".join(
            [
                f'@"{name}.frame_bytes" = private constant i64 {self.frame_bytes}',
                f'define {linkage} i32 @"{name}"(ptr %launch, ptr %thread, ptr %frame) nounwind {{',
                *self.prologue(),
                *(
                    line
                    for field, type_ in _READ_ON_ENTRY.items()
                    for line in (
                        f"%{field}.at = getelementptr i8, ptr %launch, i64 {getattr(Launch, field).offset}",
                        f"%{field} = load {type_}, ptr %{field}.at",
                    )
                ),
                "%resume_point = load i32, ptr %frame",
                f"switch i32 %resume_point, label %enter [{targets}]",
                *restores,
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

    def _save_and_restore(self) -> list[str]:
        live, first, restores = _live_registers(self.blocks), ptx.aligned(self.frame_bytes, 8), []
        for number, (block, label) in enumerate(self.stops, 1):
            restores.append(f"restore{number}:")
            saves, position = [], first
            for register in sorted(live[label], key=lambda r: (-BITS[r.type], r.name)):
                type_, slot, name = llvm(register.type), f'%"{register.name}"', f"%{self.fresh('kept')}"
                place = f"getelementptr i8, ptr %frame, i64 {position}"
                saves += [f"{name}.to = {place}", f"{name}.out = load {type_}, ptr {slot}"]
                saves.append(f"store {type_} {name}.out, ptr {name}.to, align 1")
                restores += [f"{name}.from = {place}", f"{name}.in = load {type_}, ptr {name}.from, align 1"]
                restores.append(f"store {type_} {name}.in, ptr {slot}")
                position += max(BITS[register.type] // 8, 1)
            block.lines[-1:-1] = saves
            restores.append(f'br label %"{label}"')
            self.frame_bytes = max(self.frame_bytes, position)
        self.frame_bytes = ptx.aligned(self.frame_bytes, _FRAME_ALIGNMENT)
        return restores


def _live_registers(blocks: list[Block]) -> dict[str, set[ptx.Register]]:
    """For each block, the registers whose values on entry may still be read."""
    live = {block.label: set(block.reads) for block in blocks}
    changed = True
    while changed:
        changed = False
        for block in reversed(blocks):
            known = len(live[block.label])
            for successor in block.successors:
                live[block.label] |= live[successor] - block.writes
            changed |= len(live[block.label]) > known
    return live
