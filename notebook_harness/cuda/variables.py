"""`__device__` and `__constant__` variables. They live on the host between launches."""

import functools
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import DTypeLike

from notebook_harness.cuda.compile import cache
from notebook_harness.cuda.compile.signature import short_name
from notebook_harness.cuda.compile.source import Compiled
from notebook_harness.errors import UsageError, unknown
from notebook_harness.numerics.floats import dtype_of

#: Strings and the like, which are numbered anew for each kernel.
_COMPILERS_OWN = ("$", "__unnamed", "__const")
_DECLARATION = re.compile(r"^(?:\.visible |\.weak )?\.(?:global|const) [^;]*;", re.MULTILINE)


@functools.cache
def _shared_by(module: str) -> dict[str, np.ndarray]:
    """Each kernel of a file is compiled by itself, but they must see the same variables."""
    return {}


def initial_bytes(initial: bytes, size: int) -> np.ndarray:
    content = np.zeros(size, np.uint8)
    content[: len(initial)] = np.frombuffer(initial, np.uint8)
    return content


class Variables:
    """One kernel's view of its file's variables. Those that start out holding addresses are left to the device."""

    def __init__(self, ptx: str, store: dict[str, np.ndarray]) -> None:
        self._ptx, self._store = ptx, store

    def content(self, symbol: str, initial: bytes, size: int) -> np.ndarray:
        if symbol.startswith(_COMPILERS_OWN):
            return initial_bytes(initial, size)
        if symbol not in self._store:
            self._store[symbol] = initial_bytes(initial, size)
        return self._store[symbol]

    @functools.cached_property
    def _declared(self) -> dict[str, np.ndarray]:
        from notebook_harness.cuda.compile.parser import parse

        found = parse("\n".join(_DECLARATION.findall(self._ptx))).variables
        wanted = [v for v in found if not v.relocations and not v.name.startswith(_COMPILERS_OWN)]
        return {v.name: self.content(v.name, v.initial, v.size) for v in wanted}

    @functools.cached_property
    def in_use(self) -> dict[str, np.ndarray]:
        """By symbol. The toolkit's headers declare many that no code mentions."""
        return {symbol: content for symbol, content in self._declared.items() if self._ptx.count(symbol) > 1}

    def view(self, name: str, dtype: DTypeLike) -> np.ndarray:
        matches = [symbol for symbol in self._declared if name in (symbol, short_name(symbol))]
        if not matches:
            raise unknown("variable", name, map(short_name, self._declared))
        if len(matches) > 1:
            raise UsageError(f"several variables are called {name!r}. Give one of: {', '.join(matches)}.")
        content, wanted = self._declared[matches[0]], dtype_of(dtype)
        if content.size % wanted.itemsize:
            raise UsageError(f"{name} takes {content.size} bytes, so it can't hold {wanted}. Give its dtype.")
        return content.view(wanted)

    def saved(self) -> dict[str, np.ndarray]:
        """Copies of those that a launch or the user has touched."""
        return {symbol: content.copy() for symbol, content in self._store.items()}

    @contextmanager
    def restored(self) -> Iterator[None]:
        before = {symbol: content.copy() for symbol, content in self.in_use.items()} | self.saved()
        try:
            yield
        finally:
            self.load(before)

    def load(self, saved: dict[str, np.ndarray]) -> None:
        for symbol, content in saved.items():
            self._store[symbol][...] = content


_VIEWS: weakref.WeakKeyDictionary[Compiled, Variables] = weakref.WeakKeyDictionary()


def of(kernel: Compiled) -> Variables:
    if kernel not in _VIEWS:
        _VIEWS[kernel] = Variables(kernel.ptx, _shared_by(cache.key(kernel.texts, kernel.options)))
    return _VIEWS[kernel]
