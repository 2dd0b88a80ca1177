"""LLVM IR to machine code, and machine code into this process."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from notebook_harness.cuda.compile import cache, nvrtc
from notebook_harness.errors import IncompleteError

_HERE = Path(__file__).parent


@functools.cache
def _host_cpu() -> tuple[str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def host_has(feature: str) -> bool:
    return f"+{feature}" in _host_cpu()[1].split(",")


def _target_machine(level: int) -> Any:
    cpu, features = _host_cpu()
    return llvm.Target.from_default_triple().create_target_machine(cpu=cpu, features=features, opt=level, jit=True)


@functools.cache
def fingerprint() -> str:
    """Changes whenever the same PTX could give other machine code."""
    sources = sorted([*_HERE.glob("*.py"), *_HERE.glob("instructions/*.py"), *_HERE.glob("runtime/*.cu*")])
    host = (llvmlite.__version__, llvm.get_process_triple(), _host_cpu(), nvrtc.fingerprint())
    return cache.key(*host, hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest())


def machine_code(ir: str, runs_briefly: bool = False) -> bytes:
    machine = _target_machine(0 if runs_briefly else 2)
    try:
        module = llvm.parse_assembly(ir)
        module.verify()
    except RuntimeError as error:
        raise IncompleteError(f"the emulator could not lower the PTX: {error}") from error
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    if not runs_briefly:
        _tidy(module, machine)
    return bytes(machine.emit_object(module))


def _tidy(module: Any, machine: Any) -> None:
    passes = llvm.create_new_module_pass_manager()
    # NVRTC has optimised already. These passes only tidy what lowering adds.
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_sccp_pass()
    passes.add_dead_code_elimination_pass()
    passes.add_tail_call_elimination_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2)))


class Library:
    """Loaded machine code. Its addresses hold for as long as this object lives."""

    def __init__(self, code: bytes) -> None:
        # This engine only links, so it is spared the time that setting up an optimising one takes.
        _host_cpu()
        machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))
