"""`notebook-harness run`: a script, a module or a `.cu` program, in a process of its own on the virtual GPU."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from notebook_harness.cuda.recording import FINDINGS_VARIABLE, RAN_MARK, VALIDATED_MARK
from notebook_harness.cuda.virtual import switch
from notebook_harness.errors import UsageError, unknown

_STARTUP = Path(__file__).with_name("startup")
_MOST_SHOWN = 10


@dataclass(frozen=True)
class Ending:
    status: int
    #: To print after the program's own output.
    remarks: list[str]


def run(target: str, arguments: Sequence[str], is_module: bool, nvcc_options: Sequence[str]) -> Ending:
    switch.require_linux()
    is_cuda = not is_module and target.endswith(".cu")
    if nvcc_options and not is_cuda:
        raise UsageError("--nvcc and -I are for a .cu program. An extension takes its options from its own Python.")
    if not is_module and not Path(target).is_file():
        raise unknown(
            "file", target, sorted(str(f) for f in Path(target).parent.glob("*") if f.suffix in (".py", ".cu"))
        )
    if not is_module and Path(target).suffix in (".ipynb", ".ptx", ".cuh", ".h", ".c", ".cc", ".cpp"):
        raise UsageError(f"run takes a Python script, a .cu program or -m MODULE; got {target}")
    words = ["-m", target] if is_module else ["--", target]
    if is_cuda:
        # With -P, a random.py that lies in the working folder is not imported in place of Python's.
        words = ["-P", "-m", "notebook_harness.cuda.virtual.program", json.dumps(list(nvcc_options)), target]
    with tempfile.TemporaryDirectory(prefix="nh") as folder:
        (findings := Path(folder, "findings")).touch()
        environment = os.environ | {
            FINDINGS_VARIABLE: str(findings),
            "NOTEBOOK_HARNESS_PYTHON": sys.prefix,
            "NOTEBOOK_HARNESS_DEVICE": "emulator",
            "PIP_NO_CACHE_DIR": "1",  # what is built for a GPU that isn't there must not serve a later install
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])),
        }
        if is_module and target == "pip":  # to build PyCUDA
            from notebook_harness.cuda.virtual import pycuda_driver

            environment |= pycuda_driver.building_environment(Path(folder))
        status = _wait(subprocess.Popen([sys.executable, *words, *arguments], env=environment))
        found = [json.loads(line) for line in findings.read_text(encoding="utf-8").splitlines()]
        marks = {path.name for path in Path(folder).iterdir()}
    return _ending(status, found, is_cuda, marks)


def _wait(process: subprocess.Popen) -> int:
    """Ctrl-C reaches the program by itself, and it decides what to do."""
    before = {
        signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: process.terminate()),
    }
    try:
        return process.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _ending(status: int, found: list[list], is_cuda: bool, marks: set[str]) -> Ending:
    """A `.cu` program has been told its findings as they came. Python code may have caught and hidden them."""
    distinct = list({tuple(key): f"{verdict.upper()}  {text}" for verdict, text, key in reversed(found)}.values())[::-1]
    remarks = [] if is_cuda else distinct[:_MOST_SHOWN]
    if status < 0:
        remarks.append(f"the program was ended by {signal.Signals(-status).name}")
        if is_cuda and status == -signal.SIGSEGV:
            remarks[-1] += ". Host code that follows a pointer from cudaMalloc ends so, as it does beside a GPU."
    if distinct:
        remarks.append(f"NOT OK on the virtual GPU: {len(distinct)} finding{'s' if distinct[1:] else ''}")
    elif not status and VALIDATED_MARK in marks:
        remarks.append("the code ran validations, whose own reports say whether their kernels are right.")
    elif not status and RAN_MARK not in marks:
        remarks.append("no kernel was launched on the virtual GPU, so none was checked.")
        remarks[-1] += "" if is_cuda else " Code may have fallen back on the CPU, or run under TRITON_INTERPRET."
    elif not status:
        remarks.append("no finding on the virtual GPU. Kernels ran on the CPU's emulator: no time here is a GPU's.")
    return Ending(1 if distinct else 128 - status if status < 0 else status, remarks)
