"""CUDA C++ to PTX, with the compiler and headers that pip installs."""

import functools
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from notebook_harness.errors import IncompleteError

#: For later architectures, the optimiser deletes some faulty reads before the emulator can see them.
ARCHITECTURE = "compute_80"
PRELUDE = Path(__file__).with_name("include") / "nh_prelude.h"
#: NVRTC builds in, or the prelude supplies, what device code takes from these.
_EMPTY_HEADERS = (
    "assert.h cassert float.h cfloat limits.h climits math.h cmath stddef.h cstddef "
    "stdint.h cstdint stdio.h cstdio stdlib.h cstdlib cuda.h cuda_runtime.h"
).split()
_LOG_LINES = 30


class CompileError(RuntimeError):
    """A kernel's source doesn't compile. The message is the compiler's."""


def _distribution(name: str) -> metadata.Distribution:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        raise IncompleteError(
            f"CUDA kernels can't be compiled here: {name} is not installed. It exists for Linux and Windows only."
        ) from None


@functools.cache
def version() -> str:
    return _distribution("nvidia-cuda-nvrtc").version


@functools.cache
def toolkit_headers() -> Path:
    return Path(str(_distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include"))).resolve()


@functools.cache
def fingerprint() -> tuple[str, ...]:
    """Changes whenever the same source could give other PTX."""
    headers = [_distribution(f"nvidia-cuda-{name}").version for name in ("runtime", "crt", "cccl")]
    own = [path.read_text(encoding="utf-8") for path in (PRELUDE, Path(__file__))]
    return (version(), str(toolkit_headers()), str(PRELUDE), *headers, *own)


def is_user_file(path: str) -> bool:
    return not any(Path(path).is_relative_to(folder) for folder in (toolkit_headers(), PRELUDE.parent))


def compile_to_ptx(
    source: str, filename: str, options: Sequence[str], names: Sequence[str] = ()
) -> tuple[str, list[str]]:
    """The PTX, and the mangled form of each C++ name in `names`."""
    headers = toolkit_headers()
    from cuda.bindings import nvrtc

    standard = [f"-arch={ARCHITECTURE}", "-lineinfo", f"-I{headers}", f"-I{headers / 'cccl'}", f"-include={PRELUDE}"]
    flags = [flag.encode() for flag in (*options, *standard)]
    empty = [name.encode() for name in _EMPTY_HEADERS]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), filename.encode(), len(empty), [b"\n"] * len(empty), empty)
    try:
        for name in names:
            nvrtc.nvrtcAddNameExpression(program, name.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _text(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise CompileError("\n".join([line for line in log.splitlines() if line.strip()][:_LOG_LINES]))
        lowered = [nvrtc.nvrtcGetLoweredName(program, name.encode())[1].decode() for name in names]
        return _text(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), lowered
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _text(program: Any, get_size: Any, get: Any) -> str:
    buffer = bytearray(get_size(program)[1])
    get(program, buffer)
    return buffer.rstrip(b"\0").decode(errors="replace")
