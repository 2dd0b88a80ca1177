"""What a launch needs to know about a lowered kernel, besides its code."""

import re
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Site:
    """An instruction that a fault can name. `size` and `action` describe a memory access."""

    file: str
    line: int
    action: str = ""
    size: int = 0


@dataclass(frozen=True)
class Static:
    """A `__shared__`, `__constant__` or `__device__` variable."""

    name: str
    space: str
    allocation: int
    size: int
    initial_hex: str

    @cached_property
    def short_name(self) -> str:
        """The variable's own name: the last of the length-prefixed words in a mangled one."""
        name = self.name
        if name.startswith("_Z"):
            for word in re.finditer(r"(?=(\d+)([A-Za-z_]\w*?)(?:_\d+|E)?$)", self.name):
                if int(word[1]) == len(word[2]):
                    name = word[2]
        return name


@dataclass(frozen=True)
class Program:
    sites: tuple[Site, ...]
    statics: tuple[Static, ...]
    #: Per thread, for call frames and for local memory.
    frame_bytes: int
    local_bytes: int
    max_threads: int
    float_atomics: bool
