"""PTX that a program has loaded: its kernels and its variables."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from notebook_harness.cuda import variables
from notebook_harness.cuda.compile import options, ready_made, signature
from notebook_harness.cuda.compile.ptx import aligned
from notebook_harness.cuda.compile.slicing import Slicer
from notebook_harness.cuda.compile.source import Compiled
from notebook_harness.cuda.compile.stamps import Stamp
from notebook_harness.cuda.compile.units import Unit
from notebook_harness.cuda.virtual import memory, pointers, snippets, symbols
from notebook_harness.errors import IncompleteError, UsageError

_numbers = itertools.count()


@dataclass(frozen=True, eq=False)
class _Kernel(Compiled):
    without_optimisation: Callable[[], Compiled] | None = field(default=None, repr=False)

    @cached_property
    def unoptimised(self) -> Compiled:
        return self.without_optimisation() if self.without_optimisation else self


class Module:
    """`unit` is what it was compiled from, where that is known. `texts` are sources that no file may hold."""

    def __init__(self, ptx: str, unit: Unit | None = None, texts: dict[str, str] | None = None) -> None:
        self._ptx, in_snippets = snippets.in_ptx(ptx)
        self._texts = ready_made.sources(self._ptx) | in_snippets | (texts or {}) or {"PTX": ptx}
        #: Kernels share their variables if their texts and options are equal. Each load has its own.
        self._options = (f"module {next(_numbers)}", *options.register_cap(unit.options if unit else ()))
        self._unit = unit
        #: Of the files that its library was built from.
        self.stamps: Sequence[Stamp] = ()
        self._functions: dict[str, Function] = {}

    @cached_property
    def _slicer(self) -> Slicer:
        return Slicer(self._ptx)

    @cached_property
    def _declared(self) -> dict[str, list[str]]:
        return signature.declared_kernels("\n".join(self._texts.values()))

    @cached_property
    def _unoptimised(self) -> Slicer:
        assert self._unit is not None
        built = replace(self._unit, options=(*self._unit.options, "--Ofast-compile=max")).ptx()
        return Slicer(snippets.in_ptx(built.content.decode(errors="replace"))[0])

    @property
    def kernels(self) -> list[str]:
        return self._slicer.kernels

    def function(self, symbol: str) -> "Function":
        if symbol not in self._functions:
            self._functions[symbol] = Function(self, symbol)
        return self._functions[symbol]

    def compiled(self, symbol: str, names: list[str] | None) -> Compiled:
        name, dtypes = symbols.describe(symbol)
        if symbol not in self.kernels:
            raise IncompleteError(f"the PTX holds no kernel {name}")
        # With no line information, findings quote the PTX by its own lines.
        ptx = self._ptx if "PTX" in self._texts else self._slicer.kernel(symbol)
        untyped = ready_made.find_kernel(ptx, symbol, name)[1]
        numbered = [f"argument {n}" for n in range(len(untyped))]
        declared = [] if names else self._declared.get(ready_made.plain_name(symbol).split("::")[-1], [])
        names = [*(names or (declared if len(declared) == len(untyped) else ())), *numbered][: len(untyped)]
        dtypes = dtypes if len(dtypes) == len(untyped) else [""] * len(untyped)
        parameters = tuple(
            replace(parameter, name=called, pointer=bool(dtype), dtype=dtype)
            for parameter, called, dtype in zip(untyped, names, dtypes, strict=True)
        )
        kernel = _Kernel(name, symbol, parameters, ptx, self._texts, {}, self._options)

        def rebuild() -> Compiled:
            is_there = symbol in self._unoptimised.kernels  # an unnamed namespace is named anew in each build
            return replace(kernel, ptx=self._unoptimised.kernel(symbol)) if is_there else kernel

        return replace(kernel, without_optimisation=rebuild if self._unit else None)

    @cached_property
    def _variables(self) -> variables.Variables:
        return variables.of(Compiled("", "", (), self._slicer.variables, self._texts, {}, self._options))

    def variable(self, name: str) -> memory.Allocation | None:
        """None if there is no such variable."""
        if f" {name}" not in self._slicer.variables:
            return None
        try:
            content = self._variables.view(name, np.uint8)
        except UsageError:
            if f" {name} =" in self._slicer.variables or f" {name}[" in self._slicer.variables:
                problem = "holds the address of a function or a variable, which the host can't take from the emulator"
                raise IncompleteError(f"{signature.short_name(name)} {problem}") from None
            return None
        address = content.ctypes.data
        return memory.add(memory.Allocation(address, address, content.size, lambda: content, "variable"))


@dataclass(eq=False)
class Function:
    module: Module
    symbol: str
    #: Of the parameters, if the source isn't C++.
    names: list[str] | None = None
    #: The dynamic shared memory that its launcher has opted in to.
    opted_in: int | None = None

    @cached_property
    def kernel(self) -> Compiled:
        return self.module.compiled(self.symbol, self.names)

    @cached_property
    def offsets(self) -> list[int]:
        """Of each parameter in the block, and then of its end."""
        offsets, end = [], 0
        for parameter in self.kernel.parameters:
            offsets.append(aligned(end, parameter.align))
            end = offsets[-1] + parameter.size
        return [*offsets, end]

    @cached_property
    def moves_pointers(self) -> bool:
        return pointers.may_be_in_memory(self.kernel.ptx)

    def pack(self, values: list[bytes]) -> bytes:
        block = b""
        for offset, value in zip(self.offsets[:-1], values, strict=True):
            block = block.ljust(offset, b"\0") + value
        return block
