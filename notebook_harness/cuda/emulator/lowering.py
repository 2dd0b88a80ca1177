"""A kernel, and the functions that it calls, as LLVM IR."""

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from notebook_harness.cuda.compile import ptx
from notebook_harness.cuda.compile.ptx import UnsupportedError
from notebook_harness.cuda.emulator import instructions
from notebook_harness.cuda.emulator.accesses import ThreadEmitter
from notebook_harness.cuda.emulator.analysis import Analysis, address_in, polls, written_space
from notebook_harness.cuda.emulator.declarations import declares_unset, makes_nan
from notebook_harness.cuda.emulator.program import Approximate, Metered, Product, Program, Site, Static
from notebook_harness.cuda.emulator.state import C, base_address
from notebook_harness.cuda.emulator.tracing import TracingEmitter

#: Stack per thread for recursive kernels, whose need can't be known. A GPU's default is 1 kB.
_RECURSION_BYTES = 16 * 1024
_MAX_LOCAL_BYTES = 512 * 1024
_WIDEST_ACCESS = 16
#: Function pointers count up from here. No allocation lies this low.
_FIRST_FUNCTION = 0x1000
_GRID_WORKSPACE = ptx.Variable("the grid's barrier", "global", 8, 8)


class KernelLowering:
    """What the functions of one kernel share: sites, variables and the call graph."""

    def __init__(
        self,
        module: ptx.Module,
        name: str,
        is_user_file: Callable[[str], bool],
        metered: bool,
        traced: bool,
        follows_source: bool,
    ) -> None:
        if name not in module.functions or not module.functions[name].is_kernel:
            raise UnsupportedError(f"the PTX holds no kernel {name}")
        self.module, self.entry, self.metered = module, module.functions[name], metered
        self._emitter, self.follows_source = TracingEmitter if traced else ThreadEmitter, follows_source
        self._user_files = {number for number, file in module.files.items() if is_user_file(file)}
        paths = {number: Path(file).as_posix() for number, file in module.files.items()}
        self._library_files = {n for n, path in paths.items() if "/cub/" in path or "/cooperative_groups" in path}
        self.parameters, self._parameter_bytes = ptx.pack(self.entry.parameters)
        self.declarations: set[str] = set()
        self.sites: list[Site] = []
        self._site_numbers: dict[Site, int] = {}
        self.meters: list[Metered] = []
        self._products: list[Product] = []
        self._approximations: list[Approximate] = []
        self._operations: dict[tuple[str, frozenset[str], tuple[str, ...]], int] = {}
        self.runs: list[dict[tuple[str, int], None]] = []
        self.float_atomics = self.nan_means_unset = False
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
            (analysis, op) for analysis in self.analyses.values() for op in analysis.instructions if written_space(op)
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
        sizes = [op.access_size for _, op in self._writes if written_space(op) != but]
        return max(min([*sizes, _WIDEST_ACCESS]), 1).bit_length() - 1

    def lower(self, text_of: Callable[[str], str]) -> tuple[str, Program]:
        """`text_of` gives the source of a file that the PTX names."""
        self.nan_means_unset = self.follows_source and not any(
            makes_nan(text_of(f)) for f in self.module.files.values()
        )
        emitters = [self._emitter(analysis, self) for analysis in self.analyses.values()]
        if lacking := [problem for emitter in emitters for problem in instructions.lower_body(emitter)]:
            raise UnsupportedError(self._lacks(lacking))
        texts = [emitter.text() for emitter in emitters]
        frame_bytes = sum(emitter.frame_bytes for emitter in emitters)
        local_bytes = sum(ptx.aligned(emitter.local_bytes, 16) for emitter in emitters)
        if local_bytes > _MAX_LOCAL_BYTES:
            raise UnsupportedError(f"a thread needs {local_bytes} bytes of local memory; a GPU has {_MAX_LOCAL_BYTES}")
        spare = _RECURSION_BYTES if self._is_recursive() else 0
        written, writes_elsewhere = self._written_parameters()
        program = Program(
            sites=self.sites,
            statics=[self._static(variable) for variable in self.allocations],
            meters=self.meters,
            products=self._products,
            approximations=self._approximations,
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
            required_block=list(self.entry.required_block),
            cooperative=self.allocations.get(_GRID_WORKSPACE, 0),
            float_atomics=self.float_atomics,
            shuffles=any(opcode == "shfl" for opcode, *_ in self._operations),
            may_read_unset=any(emitter.may_read_unset for emitter in emitters),
            declares_unset=any(declares_unset(text_of(file), lines) for file, lines in self._lines_by_file().items()),
        )
        return "\n".join([*texts, *sorted(self.declarations)]), program

    def _lines_by_file(self) -> dict[str, set[int]]:
        lines = defaultdict(set)
        for file, line in itertools.chain(*self.runs):
            lines[file].add(line)
        return lines

    def _written_parameters(self) -> tuple[list[int], bool]:
        offsets, elsewhere = set(), False
        for analysis, op in self._writes:
            if written_space(op) != "shared" and (address := address_in(op)):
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
        return Static(name, *place, content.hex(), bool(variable.relocations) or variable == _GRID_WORKSPACE)

    def _lacks(self, lacking: list[tuple[ptx.Instruction, str]]) -> str:
        """Each thing once, at the first line that needs it."""
        places: dict[str, str] = {}
        for instruction, detail in lacking:
            file, line = self.user_lines(instruction)[0]
            what = f"{detail} in `{instruction.mnemonic}`" if detail else f"the instruction `{instruction.mnemonic}`"
            places.setdefault(what, f"{Path(file).name}:{line}")
        first, *rest = places
        others = [f"{places[what]}: nor {what}" for what in rest]
        return "\n".join([f"{places[first]}: the emulator does not support {first}", *others])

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

    def is_users(self, instruction: ptx.Instruction) -> bool:
        return any(file in self._user_files for file, _ in instruction.origin)

    def is_in_library(self, instruction: ptx.Instruction) -> bool:
        """In CUB or cooperative groups, and not in a function of the user's that they call."""
        inner = itertools.takewhile(lambda place: place[0] not in self._user_files, instruction.origin)
        return any(file in self._library_files for file, _ in inner)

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

    def add_product(self, product: Product) -> int:
        if product not in self._products:
            self._products.append(product)
        return self._products.index(product)

    def add_approximation(self, instruction: ptx.Instruction, error: float, relative: bool) -> None:
        place = self.user_lines(instruction)[0]
        self._approximations.append(Approximate(len(self.runs) - 1, instruction.mnemonic, *place, error, relative))

    def operation_number(self, instruction: ptx.Instruction) -> int:
        """Lanes wait for each other at any instructions that have the same qualifiers."""
        return self._operations.setdefault(
            (instruction.opcode, instruction.flags, instruction.types), len(self._operations)
        )

    def grid_workspace(self) -> int:
        if _GRID_WORKSPACE not in self.allocations:
            self.allocations[_GRID_WORKSPACE] = self._free_allocation(far=True)
        return self.address_of(_GRID_WORKSPACE)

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
