"""CUDA C++ to PTX, with the compiler and headers that pip installs."""

import functools
import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from notebook_harness.cuda.compile import cache
from notebook_harness.errors import IncompleteError

#: For later architectures, the optimiser deletes some faulty reads before the emulator can see them.
ARCHITECTURE = "compute_80"
PRELUDE = Path(__file__).parents[1] / "include" / "nh_prelude.h"


class CompileError(RuntimeError):
    """A kernel's source doesn't compile. The message is the compiler's."""


@functools.cache
def _wheels() -> dict[str, tuple[str, Path]]:
    """Each `nvidia-cuda-*` wheel's version and folder. `importlib.metadata` would double a cached launch's time."""
    spec, found = importlib.util.find_spec("nvidia"), {}
    for folder in map(Path, reversed(list(spec.submodule_search_locations or ())) if spec else ()):
        for entry in os.listdir(folder.parent):  # noqa: PTH208 (a Path for each package takes milliseconds)
            if entry.startswith("nvidia_cuda_") and entry.endswith(".dist-info"):
                name, _, number = entry.removeprefix("nvidia_cuda_").removesuffix(".dist-info").partition("-")
                found[name] = number, folder
    return found


def _wheel(name: str) -> tuple[str, Path]:
    if name not in _wheels():
        missing = f"nvidia-cuda-{name} is not installed. It exists for Linux and Windows only."
        raise IncompleteError(f"CUDA kernels can't be compiled here: {missing}")
    return _wheels()[name]


def version() -> str:
    return _wheel("nvrtc")[0]


@functools.cache
def toolkit_headers() -> Path:
    return (_wheel("runtime")[1] / "cu13" / "include").resolve()


@functools.cache
def fingerprint() -> str:
    """Changes whenever the same source could give other PTX."""
    headers = [_wheel(name)[0] for name in ("runtime", "crt", "cccl")]
    own = [
        path.read_text(encoding="utf-8")
        for path in (*sorted(PRELUDE.parent.glob("*.h")), *sorted(Path(__file__).parent.glob("*.py")))
    ]
    return cache.key(version(), str(toolkit_headers()), str(PRELUDE), *headers, *own)


def is_user_file(path: str) -> bool:
    return not any(Path(path).is_relative_to(folder) for folder in (toolkit_headers(), PRELUDE.parent))


def compile_to_ptx(
    source: str,
    filename: str,
    options: Sequence[str],
    names: Sequence[str] = (),
    files: Mapping[str, str] | None = None,
) -> tuple[str, list[str]]:
    """The PTX, and the mangled form of each C++ name in `names`. `files` are headers, by included name."""
    headers = toolkit_headers()
    from cuda.bindings import nvrtc

    standard = [f"-arch={ARCHITECTURE}", "-lineinfo", f"-I{headers}", f"-I{headers / 'cccl'}", f"-include={PRELUDE}"]
    flags = [flag.encode() for flag in (*options, *standard, "--disable-warnings")]
    texts, included = [f"{text}\n".encode() for text in (files or {}).values()], [name.encode() for name in files or {}]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), filename.encode(), len(texts), texts, included)
    try:
        for name in names:
            nvrtc.nvrtcAddNameExpression(program, name.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _text(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise CompileError("\n".join(line for line in log.splitlines() if line.strip()))
        lowered = [nvrtc.nvrtcGetLoweredName(program, name.encode())[1].decode() for name in names]
        return _text(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), lowered
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _text(program: Any, get_size: Any, get: Any) -> str:
    buffer = bytearray(get_size(program)[1])
    get(program, buffer)
    return buffer.rstrip(b"\0").decode(errors="replace")
