"""Runs nvcc, from its wheels, and the g++ that it needs."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from notebook_harness.cuda.compile import nvrtc, options
from notebook_harness.cuda.compile.process import TIME_VARIABLE
from notebook_harness.errors import IncompleteError, positive_setting

#: Headers that torch's include, and that its CPU build or the extra lacks. A real one is found first.
FALLBACK_HEADERS = nvrtc.PRELUDE.parent / "fallback"
_DEFAULT_SECONDS = 1800
#: The compilers take options and folders from these.
_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")
#: We choose the target and the output. And a warning about our additions must not be an error.
_OVERRIDDEN = """gpu-architecture gpu-code generate-code threads Werror relocatable-device-code cudart ptxas-options
output-file compress-mode fatbin-options compiler-bindir split-compile dlto dc device-c c compile G device-debug
keep keep-dir maxrregcount""".split()
_ERROR = re.compile(r"\b(error|fatal)\b[^:\n]*:|undefined reference|multiple definition|cannot find -l")
_NOT_THE_SOURCES_FAULT = re.compile(r"Killed|died due to signal|[Oo]ut of memory|No space left|internal compiler error")
_LINES_AFTER_ERROR = 12


def why_unavailable() -> str:
    """What to install; empty if nothing."""
    if sys.platform != "linux":
        return "notebook-harness uses nvcc on Linux only"
    lacking = [] if "nvcc" in nvrtc.wheels() else ['nvcc is not installed: in a clone, pip install ".[nvcc]"']
    if not shutil.which("g++"):
        lacking.append("g++ is not on PATH: install it, as with apt install g++")
    return "; and ".join(lacking)


def require(what: str) -> None:
    if missing := why_unavailable():
        raise IncompleteError(f"{what} needs a compiler, but {missing}")


def home() -> Path:
    """The wheels' toolkit."""
    return nvrtc.wheels()["nvcc"][1]


@functools.cache
def host_version() -> str:
    return run(["g++", "-dumpfullversion", "-dumpversion"], "g++")[1].strip()


def fingerprint() -> tuple[object, ...]:
    """What bears on a build, besides its options and the files that it reads."""
    return str(home()), nvrtc.wheels()["nvcc"][0], host_version(), *map(os.environ.get, _VARIABLES)


def header_options() -> list[str]:
    """For g++. The wheels share one folder, unless they were installed into different environments."""
    return [*(f"-isystem{folder}" for folder in nvrtc.include_folders()), f"-idirafter{FALLBACK_HEADERS}"]


def for_emulator(words: Sequence[str]) -> list[str]:
    """A user's options for nvcc, aimed at the oldest GPU that they name, or the nearest that the emulator can be."""
    flags = options.parse(words)[1]
    named = [o.removeprefix(options.TARGET) for o in flags if o.startswith(options.TARGET)]
    target = named[0] if named else "80"
    target = str(min(int(target), options.LAST_EMULATED)) if target.isdecimal() else target
    return [*options.without(words, _OVERRIDDEN), *options.register_cap(flags), f"{options.TARGET}{target}"]


def nvcc(words: Sequence[str]) -> list[str]:
    always = ["-lineinfo", "-w", "--expt-relaxed-constexpr", "--extended-lambda", "-allow-unsupported-compiler"]
    folders = [f"-isystem={folder}" for folder in nvrtc.include_folders()]
    return [
        str(home() / "bin" / "nvcc"),
        "-ccbin=g++",
        *words,
        *always,
        *folders,
        f"-Xcompiler=-idirafter{FALLBACK_HEADERS}",
    ]


def run(command: Sequence[str], what: str, scratch: Path | None = None) -> tuple[bool, str]:
    """Whether it succeeded, and what it printed."""
    seconds = positive_setting(TIME_VARIABLE, _DEFAULT_SECONDS)
    environment = os.environ | {"LC_ALL": "C"} | ({"TMPDIR": str(scratch)} if scratch else {})
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, **pipes) as process:  # type: ignore[call-overload]
        try:
            log = process.communicate(timeout=seconds)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            raise IncompleteError(
                f"compiling {what} took more than {seconds} s, and was stopped ({TIME_VARIABLE} sets that)"
            ) from None
        finally:
            if process.poll() is None:
                _kill(psutil.Process(process.pid))
    if process.returncode < 0 or (process.returncode and _NOT_THE_SOURCES_FAULT.search(log)):
        raise IncompleteError(f"the compiler could not finish {what} (status {process.returncode}): {log[-400:]}")
    return not process.returncode, log


def _kill(compiler: psutil.Process) -> None:
    """nvcc and g++ leave their work to children."""
    with contextlib.suppress(psutil.Error):
        for process in (compiler, *compiler.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                process.kill()


def first_error(log: str) -> str:
    """With the lines that quote its code. One that lies in a library's header is led by the user's line behind it."""
    lines = re.sub(r"^(\S[^\n:]*?)\((\d+)\): ", r"\1:\2: ", log, flags=re.MULTILINE).splitlines()
    start = next((n for n, line in enumerate(lines) if _ERROR.search(line) and not line[:1].isspace()), 0)
    end = next((n for n in range(start + 1, len(lines)) if not lines[n][:1].isspace()), len(lines))
    shown = lines[start : min(end, start + _LINES_AFTER_ERROR)]
    # g++ gives the way to an error before it, and nvcc after it.
    places = re.findall(r"([^\s:]+):(\d+)[:,]", "\n".join([*shown[:1], *reversed(lines[:start])]))
    places += [(file, line) for line, file in re.findall(r"at line (\d+) of (\S+)", "\n".join(lines[start:end]))]
    own = next((place for place in places if nvrtc.is_user_file(place[0])), None)
    return "\n".join(([f"{own[0]}:{own[1]}: from here:"] if own and own != places[0] else []) + shown)
