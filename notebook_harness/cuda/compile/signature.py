"""A kernel's parameters, as the compiler sees them. PTX alone can't tell a pointer from a size."""

import re
from dataclasses import dataclass

from notebook_harness.cuda.compile.nvrtc import PRELUDE

HEADER = PRELUDE.with_name("nh_signature.h")
_KINDS = ("", "bool", "int", "uint", "float", "bfloat")
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_MACRO = re.compile(r"#\s*define\s+(\w+)\(\s*(\w+)((?:\\\n|.)*)")
_KERNEL = re.compile(
    r"__global__(?:\s+(?:__launch_bounds__\s*\((?:[^()]|\([^()]*\))*\)|\w+))*?\s+(?!__launch_bounds__)(\w+)\s*\(((?:[^(){;]|\([^(){;]*\))*)\)"
)


@dataclass(frozen=True)
class Parameter:
    name: str
    pointer: bool
    #: The NumPy name of the value's type, or of what it points to. Empty for `void*` and structs.
    dtype: str
    size: int
    align: int
    const: bool = False
    #: Of a PyTorch accessor, which holds a pointer, then sizes and strides. 0 for anything else.
    axes: int = 0
    #: In ready-made PTX, "u" or "s" for an integer or a pointer, and "b" for what may be a float too.
    untyped: str = ""

    def __str__(self) -> str:
        if self.untyped:
            return f".{self.untyped}{8 * self.size} {self.name}"
        type_ = self.dtype or ("void" if self.pointer else f"struct[{self.size} bytes]")
        return f"{type_}{'*' * self.pointer}{'[]' * self.axes} {self.name}"


def expression(kernel: str) -> str:
    """The C++ name whose mangled form `decode` reads."""
    return f"nh_signature<decltype(nh_describe(&{kernel}))>"


def decode(mangled: str, names: list[str]) -> tuple[Parameter, ...]:
    codes = [int(code) for code in re.findall(r"Lx(\d+)E", mangled)]
    if len(names) != len(codes):
        names = [f"argument{position}" for position in range(len(codes))]
    parameters = []
    for name, code in zip(names, codes, strict=True):
        kind, bits = _KINDS[code & 7], 8 * (code >> 3 & 31)
        dtype = kind if kind in ("", "bool") else f"{kind}{bits}"
        pointer, const = bool(code >> 8 & 1), bool(code >> 18 & 1)
        parameters.append(Parameter(name, pointer, dtype, code >> 19 & 0xFFFF, code >> 9 & 511, const, code >> 35))
    return tuple(parameters)


def short_name(symbol: str) -> str:
    """A variable's own name: the last of the length-prefixed words in a mangled one."""
    words = re.finditer(r"(?=(\d+)([A-Za-z_]\w*?)(?:_\d+|E)?$)", symbol if symbol.startswith("_Z") else "")
    return [symbol, *(word[2] for word in words if int(word[1]) == len(word[2]))][-1]


def without_comments(source: str) -> str:
    return _COMMENT.sub(" ", source)


def declared_kernels(source: str) -> dict[str, list[str]]:
    """Each `__global__` function's parameter names. For messages only: macros can hide a kernel."""
    kernels = {}
    for name, parameters in _KERNEL.findall(without_comments(source)):
        plain = parameters
        while plain != (plain := re.sub(r"<[^<>]*>|\[[^]]*\]", "", plain)):
            pass
        plain = re.sub(r"=[^,]*", "", plain)
        kernels[name] = [words[-1] for item in plain.split(",") if (words := re.findall(r"\w+", item))]
    for macro, first, body in _MACRO.findall(source):
        if first in kernels and "__global__" in body:  # each use of the macro declares a kernel
            parameter_names = kernels.pop(first)
            kernels |= {name: parameter_names for name in re.findall(rf"\b{macro}\(\s*(\w+)", source) if name != first}
    return kernels
