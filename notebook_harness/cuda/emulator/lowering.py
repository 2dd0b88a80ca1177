"""A kernel, and the functions that it calls, as LLVM IR."""

import graphlib
import itertools
from collections.abc import Callable
from pathlib import Path

from notebook_harness.cuda.emulator import instructions, ptx
from notebook_harness.cuda.emulator.accesses import ThreadEmitter
from notebook_harness.cuda.emulator.analysis import Analysis, address_in, polls
from notebook_harness.cuda.emulator.program import Metered, Program, Site, Static
from notebook_harness.cuda.emulator.ptx import UnsupportedError
from notebook_harness.cuda.emulator.state import C, base_address

#: Stack per thread for recursive kernels, whose need can't be known. A GPU's default is 1 kB.
_RECURSION_BYTES = 16 * 1024
_MAX_LOCAL_BYTES = 512 * 1024
_WIDEST_ACCESS = 16
#: Function pointers count up from here. No allocation lies this low.
_FIRST_FUNCTION = 0x1000


class KernelLowering:
    """What the functions of one kernel share: sites, variables and the call graph."""

    def __init__(self, module: ptx.Module, name: str, is_user_file: Callable[[str], bool], metered: bool) -> None:
        if name not in module.functions or not module.functions[name].is_kernel:
            raise UnsupportedError(f"the PTX holds no kernel {name}")
        self.module, self.entry, self.metered = module, module.functions[name], metered
        self._user_files = {number for number, file in module.files.items() if is_user_file(file)}
        self.parameters, self._parameter_bytes = ptx.pack(self.entry.parameters)
        self.declarations: set[str] = set()
        self.sites: list[Site] = []
        self._site_numbers: dict[Site, int] = {}
        self.meters: list[Metered] = []
        self.runs: list[dict[tuple[str, int], None]] = []
        self.float_atomics = False
        self.analyses: dict[str, Analysis] = {}
        self.allocations: dict[ptx.Variable, int] = {}
        #: Functions whose address is taken, and that address.
        self.targets: dict[str, int] = {}
        self._explore()
        callees = [analysis for analysis in self.analyses.values() if not analysis.function.is_kernel]
        #: If so, a loop may be waiting for another thread through any call.
        self.callees_poll = any(polls(op) for analysis in callees for op in analysis.instructions)
        self.calls: dict[str, set[str]] = {name: set() for name in self.analyses}
        self.shared_offsets, self.dynamic_offset = {}, 0
        for variable in (v for v in self.allocations if v.space == "shared"):
            self.shared_offsets[variable] = self.dynamic_offset
            self.dynamic_offset += ptx.aligned(variable.size, _WIDEST_ACCESS)
        self._writes = [
            (analysis, op)
            for analysis in self.analyses.values()
            for op in analysis.instructions
            if op.opcode in ("st", "atom", "red") and op.types and not op.pick("param local")
        ]
        self.shifts = {"global": self._shift(but="shared"), "shared": self._shift(but="global")}

    def _explore(self) -> None:
        """Finds the functions and variables that the kernel can reach."""
        pending: list[ptx.Operand] = [ptx.Name(self.entry.name)]
        while pending:
            match found := pending.pop():
                case ptx.Name(name) if name not in self.analyses and self.has_body(name):
                    analysis = self.analyses[name] = Analysis(self.module.functions[name])
                    pending += analysis.mentioned
                    self._note_targets([op.operands[-1] for op in analysis.instructions if op.opcode == "mov"])
                case ptx.Variable(space="global" | "const" | "shared", dynamic=False) if found not in self.allocations:
                    self.allocations[found] = self._free_allocation(far=found.space == "global")
                    pointed_at = [relocation.target for relocation in found.relocations]
                    pending += pointed_at
                    self._note_targets(pointed_at)

    def _note_targets(self, operands: list[ptx.Operand]) -> None:
        for operand in operands:
            if isinstance(operand, ptx.Name) and self.has_body(operand.text):
                self.targets.setdefault(operand.text, _FIRST_FUNCTION + len(self.targets))

    def has_body(self, name: str) -> bool:
        return name in self.module.functions and self.module.functions[name].body is not None

    def _free_allocation(self, far: bool) -> int:
        # Arguments are numbered up from the first far allocation, so variables count down from the last.
        halfway = (C.FIRST_FAR_ALLOCATION + C.ALLOCATIONS) // 2
        near = range(C.FIRST_NEAR_ALLOCATION, C.FIRST_FAR_ALLOCATION)
        taken = set(self.allocations.values())
        for number in range(C.ALLOCATIONS - 1, halfway, -1) if far else near:
            if number not in taken:
                return number
        raise UnsupportedError("the emulator does not support this many variables and strings in one kernel")

    def _shift(self, but: str) -> int:
        sizes = [op.access_size for _, op in self._writes if but not in op.flags]
        return max(min([*sizes, _WIDEST_ACCESS]), 1).bit_length() - 1

    def lower(self) -> tuple[str, Program]:
        texts, frame_bytes, local_bytes = [], 0, 0
        for analysis in self.analyses.values():
            emitter = ThreadEmitter(analysis, self)
            try:
                instructions.lower_body(emitter)
            except UnsupportedError as error:
                raise UnsupportedError(self._lacks(emitter.instruction, str(error))) from error
            texts.append(emitter.text())
            frame_bytes += emitter.frame_bytes
            local_bytes += ptx.aligned(emitter.local_bytes, 16)
        if local_bytes > _MAX_LOCAL_BYTES:
            raise UnsupportedError(f"a thread needs {local_bytes} bytes of local memory; a GPU has {_MAX_LOCAL_BYTES}")
        spare = _RECURSION_BYTES if self._is_recursive() else 0
        written, writes_elsewhere = self._written_parameters()
        program = Program(
            sites=self.sites,
            statics=[self._static(variable) for variable in self.allocations],
            meters=self.meters,
            runs=[list(run) for run in self.runs],
            written=written,
            writes_elsewhere=writes_elsewhere,
            global_shift=self.shifts["global"],
            shared_shift=self.shifts["shared"],
            dynamic_offset=self.dynamic_offset,
            frame_bytes=frame_bytes + spare,
            local_bytes=local_bytes + spare,
            parameter_bytes=self._parameter_bytes,
            max_threads=self.entry.max_threads,
            float_atomics=self.float_atomics,
        )
        return "\n".join([*texts, *sorted(self.declarations)]), program

    def _written_parameters(self) -> tuple[list[int], bool]:
        offsets, elsewhere = set(), False
        for analysis, op in self._writes:
            if "shared" not in op.flags and (address := address_in(op)):
                for root in analysis.roots(address) or {None}:
                    if isinstance(root, ptx.Address) and isinstance(root.base, ptx.Variable):
                        offsets.add(self.parameters[root.base] + root.offset)
                    elsewhere |= root is None or root in self.parameters
        return sorted(offsets), elsewhere

    def _static(self, variable: ptx.Variable) -> Static:
        content = bytearray(variable.initial)
        for position, size, shift, target, addend in variable.relocations:
            address = (self.address_of(target) + addend) >> shift
            content[position : position + size] = (address % (1 << 8 * size)).to_bytes(size, "little")
        name, offset = variable.name.partition(".")[0], self.shared_offsets.get(variable, 0)
        place = (variable.space, self.allocations[variable], variable.size, offset)
        return Static(name, *place, content.hex(), bool(variable.relocations))

    def _lacks(self, instruction: ptx.Instruction, detail: str) -> str:
        file, line = self.user_lines(instruction)[0]
        what = f"{detail} in `{instruction.mnemonic}`" if detail else f"the instruction `{instruction.mnemonic}`"
        return f"{Path(file).name}:{line}: the emulator does not support {what}"

    def _is_recursive(self) -> bool:
        try:
            graphlib.TopologicalSorter(self.calls).prepare()
        except graphlib.CycleError:
            return True
        return False

    def user_lines(self, instruction: ptx.Instruction) -> list[tuple[str, int]]:
        """The lines that the user wrote, innermost first. If there are none, the outermost of the rest."""
        own = [place for place in instruction.origin if place[0] in self._user_files] or instruction.origin[-1:]
        return [(self.module.files.get(file, "?"), line) for file, line in own] or [("?", 0)]

    def is_in_library(self, instruction: ptx.Instruction) -> bool:
        """In CUB or cooperative groups, and not in a function of the user's that they call."""
        inner = itertools.takewhile(lambda place: place[0] not in self._user_files, instruction.origin)
        files = [Path(self.module.files.get(number, "")).as_posix() for number, _ in inner]
        return any("/cub/" in file or "/cooperative_groups" in file for file in files)

    def add_site(self, instruction: ptx.Instruction, *access: int) -> int:
        """Like accesses of one line share a site. Anything else gets its own, numbered in program order."""
        (file, line), *outer = self.user_lines(instruction)
        site = Site(file, line, ", ".join(f"{Path(file).name}:{line}" for file, line in outer), *access)
        if not access or site not in self._site_numbers:
            if len(self.sites) == 1 << C.SITE_BITS:
                raise UnsupportedError("a kernel this large")
            self._site_numbers[site] = len(self.sites)
            self.sites.append(site)
        return self._site_numbers[site]

    def add_meter(self, instruction: ptx.Instruction, bytes_read: int, bytes_written: int, flops: int) -> int:
        self.meters.append(Metered(*self.user_lines(instruction)[0], bytes_read, bytes_written, flops))
        return len(self.meters) - 1

    def callee(self, name: str, caller: str) -> ptx.Function:
        if name not in self.analyses or self.module.functions[name].is_kernel:
            raise UnsupportedError(f"the function {name}")
        self.calls[caller].add(name)
        return self.module.functions[name]

    def address_of(self, target: ptx.Operand) -> int:
        if isinstance(target, ptx.Name):  # a function with no body, such as a pure virtual one, is null
            return self.targets.get(target.text, 0)
        if isinstance(target, ptx.Variable):
            if target in self.parameters:
                return base_address(C.PARAMETER_ALLOCATION) + self.parameters[target]
            if target.dynamic or target in self.allocations:
                return base_address(C.DYNAMIC_ALLOCATION if target.dynamic else self.allocations[target])
        raise UnsupportedError("an address of this kind")
