"""A kernel, and the functions that it calls, as LLVM IR."""

import graphlib
from collections.abc import Callable
from pathlib import Path

from notebook_harness.cuda.emulator import instructions, ptx
from notebook_harness.cuda.emulator.program import Program, Site, Static
from notebook_harness.cuda.emulator.ptx import UnsupportedError
from notebook_harness.cuda.emulator.resumable import ThreadEmitter
from notebook_harness.cuda.emulator.state import C, base_address

#: Stack per thread for recursive kernels, whose need can't be known. A GPU's default is 1 kB.
_RECURSION_BYTES = 16 * 1024


class KernelLowering:
    """What the functions of one kernel share: sites, variables and the call graph."""

    def __init__(self, module: ptx.Module, name: str, is_user_file: Callable[[str], bool]) -> None:
        self.module = module
        self.is_user_file = is_user_file
        self.parameters, _ = ptx.pack(module.functions[name].parameters)
        self.max_threads = module.functions[name].max_threads
        self.declarations: set[str] = set()
        self.sites: list[Site] = []
        self.statics: dict[ptx.Variable, Static] = {}
        self.calls: dict[str, set[str]] = {name: set()}
        self.pending = [name]
        self.float_atomics = False

    def lower(self) -> tuple[str, Program]:
        texts, frame_bytes, local_bytes = [], 0, 0
        while self.pending:
            emitter = ThreadEmitter(self.module.functions[self.pending.pop()], self)
            try:
                instructions.lower_body(emitter)
            except UnsupportedError as error:
                raise UnsupportedError(self._lacks(emitter.instruction, str(error))) from error
            texts.append(emitter.text())
            frame_bytes += emitter.frame_bytes
            local_bytes += ptx.aligned(emitter.local_bytes, 16)
        spare = _RECURSION_BYTES if self._is_recursive() else 0
        program = Program(
            tuple(self.sites),
            tuple(self.statics.values()),
            frame_bytes + spare,
            local_bytes + spare,
            self.max_threads,
            self.float_atomics,
        )
        return "\n".join([*texts, *sorted(self.declarations)]), program

    def _lacks(self, instruction: ptx.Instruction, detail: str) -> str:
        file, line = self._locate(instruction)
        what = f"{detail} in `{instruction.mnemonic}`" if detail else f"the instruction `{instruction.mnemonic}`"
        return f"{Path(file).name}:{line}: the emulator does not support {what}"

    def _is_recursive(self) -> bool:
        try:
            graphlib.TopologicalSorter(self.calls).prepare()
        except graphlib.CycleError:
            return True
        return False

    def _locate(self, instruction: ptx.Instruction) -> tuple[str, int]:
        """The innermost line that the user wrote."""
        chain = [(self.module.files.get(file, "?"), line) for file, line in instruction.origin] or [("?", 0)]
        return next((place for place in chain if self.is_user_file(place[0])), chain[-1])

    def add_site(self, instruction: ptx.Instruction, action: str, size: int) -> int:
        # Compare-and-swap and exchange are how kernels build the float atomics that PTX lacks.
        self.float_atomics |= action == "update" and bool("f" in instruction.type or instruction.pick("cas exch"))
        self.sites.append(Site(*self._locate(instruction), action, size))
        return len(self.sites) - 1

    def require(self, name: str, caller: str) -> ptx.Function:
        function = self.module.functions.get(name)
        if function is None or function.body is None:
            raise UnsupportedError(f"the function {name}")
        if name not in self.calls:
            self.calls[name] = set()
            self.pending.append(name)
        self.calls[caller].add(name)
        return function

    def address_of(self, variable: ptx.Variable) -> int:
        if variable in self.parameters:
            return base_address(C.PARAMETER_ALLOCATION) + self.parameters[variable]
        if variable.dynamic:
            return base_address(C.DYNAMIC_ALLOCATION)
        if variable.space == "param" or variable.relocated:
            raise UnsupportedError(f"the address of {variable.name}")
        if variable not in self.statics:
            number = self._free_allocation(far=variable.space == "global")
            name = variable.name.partition(".")[0]
            self.statics[variable] = Static(name, variable.space, number, variable.size, variable.initial.hex())
        return base_address(self.statics[variable].allocation)

    def _free_allocation(self, far: bool) -> int:
        # Arguments are numbered up from the first far allocation, so variables count down from the last.
        halfway = (C.FIRST_FAR_ALLOCATION + C.ALLOCATIONS) // 2
        near = range(C.FIRST_NEAR_ALLOCATION, C.FIRST_FAR_ALLOCATION)
        taken = {static.allocation for static in self.statics.values()}
        for number in range(C.ALLOCATIONS - 1, halfway, -1) if far else near:
            if number not in taken:
                return number
        raise UnsupportedError("this many variables")
