"""Runs NVRTC for each request on standard input, and answers on standard output.

This is a script, which imports nothing of the package so that it starts fast. `process.ask` is its other half.
"""

import contextlib
import ctypes
import marshal
import signal
import sys


def _strings(items: list[bytes]) -> ctypes.Array:
    return (ctypes.c_char_p * len(items))(*items)


def _text(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, kind: str) -> bytes:
    getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
    getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer := ctypes.create_string_buffer(size.value + 1))
    return buffer.value


def compile_program(
    libraries: list[str],
    source: bytes,
    filename: bytes,
    files: dict[bytes, bytes],
    flags: list[bytes],
    names: list[bytes],
) -> tuple[int, bytes, list[bytes | None]]:
    """NVRTC's status, then the PTX or else the log, then the mangled names."""
    *_, nvrtc = (ctypes.CDLL(library) for library in libraries)
    program, headers = ctypes.c_void_p(), (len(files), _strings(list(files.values())), _strings(list(files)))
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, filename, *headers)
    for name in names:
        nvrtc.nvrtcAddNameExpression(program, name)
    if status := nvrtc.nvrtcCompileProgram(program, len(flags), _strings(flags)):
        return status, _text(nvrtc, program, "ProgramLog"), []
    lowered = [ctypes.c_char_p() for _ in names]
    for name, result in zip(names, lowered, strict=True):
        nvrtc.nvrtcGetLoweredName(program, name, ctypes.byref(result))
    return status, _text(nvrtc, program, "PTX"), [result.value for result in lowered]


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the caller
    alarm = getattr(signal, "alarm", lambda _: None)  # ends a compilation whose caller was killed
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            seconds, request = marshal.load(sys.stdin.buffer)
            alarm(2 * seconds)
            marshal.dump(compile_program(*request), sys.stdout.buffer)
            sys.stdout.buffer.flush()
            alarm(0)
