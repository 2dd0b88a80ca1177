"""Compiles and loads runtime/: the scheduler and the checks, which every kernel links against."""

import ctypes
import functools
from pathlib import Path

import llvmlite.binding as llvm

from notebook_harness.cuda.compile import cache, nvrtc
from notebook_harness.cuda.emulator.jit import Library, fingerprint, machine_code

_EXPORTS = """across await_copies commit_copies copy_origins fault fence first_read mbarrier meter origin plain_read
plain_write print read refuel set_origin space start_copy unset update write""".split()


def _compile_runtime() -> bytes:
    from notebook_harness.cuda.compile.parser import parse
    from notebook_harness.cuda.emulator.native import lower_runtime

    source = Path(__file__).with_name("runtime") / "scheduler.cu"
    options = ["-rdc=true", "-default-device", f"-I{source.parent}"]
    text, _ = nvrtc.compile_to_ptx(source.read_text(encoding="utf-8"), str(source), options)
    return machine_code(lower_runtime(parse(text)))


class Runtime:
    """Load this before any kernel."""

    def __init__(self) -> None:
        check_signals = ctypes.cast(ctypes.pythonapi.PyErr_CheckSignals, ctypes.c_void_p)
        llvm.add_symbol("PyErr_CheckSignals", check_signals.value)
        self._library = Library(cache.remember(cache.key("runtime", fingerprint()), _compile_runtime))
        for name in _EXPORTS:
            llvm.add_symbol(f"nh_{name}", self._library.address(f"nh_{name}"))
        # PYFUNCTYPE keeps the GIL, which the scheduler needs to see Ctrl-C, and raises what a handler raised.
        entry = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)
        self.launch = entry(self._library.address("nh_launch"))
        self.release = entry(self._library.address("nh_release"))


runtime = functools.cache(Runtime)
