"""What a launch needs to know about a lowered kernel, besides its code."""

import json
from dataclasses import dataclass
from typing import NamedTuple, Self


class Site(NamedTuple):
    """An instruction that a fault can name. The last four fields are those of `Access` in state.cuh."""

    file: str
    line: int
    #: The user's own lines that this one was inlined into, as `file:line`, innermost first.
    callers: str = ""
    size: int = 0
    element_size: int = 0
    used: int = 0
    flags: int = 0


class Static(NamedTuple):
    """A `__shared__`, `__constant__` or `__device__` variable."""

    name: str
    space: str
    allocation: int
    size: int
    #: Of a shared variable, in its block's memory.
    offset: int
    initial_hex: str
    #: Its initial value holds addresses, which mean something to this kernel alone.
    relocated: bool


class Metered(NamedTuple):
    """An instruction that is counted, and what one thread's execution of it adds."""

    file: str
    line: int
    bytes_read: int
    bytes_written: int
    flops: int


@dataclass(frozen=True)
class Program:
    sites: list[Site]
    statics: list[Static]
    meters: list[Metered]
    #: For each run of instructions with no branch in or out, its source lines as [file, line].
    runs: list[list[tuple[str, int]]]
    #: Offsets in the parameter block of the pointers that get written through, as far as can be told.
    written: list[int]
    #: Whether some write goes through a pointer of unknown origin.
    writes_elsewhere: bool
    #: Log2 of the smallest write to each space, which is what one cell of race history stands for.
    global_shift: int
    shared_shift: int
    #: Where dynamic shared memory starts, after the variables.
    dynamic_offset: int
    #: Per thread, for call frames and for local memory.
    frame_bytes: int
    local_bytes: int
    parameter_bytes: int
    max_threads: int
    float_atomics: bool

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        fields = json.loads(text)
        for name, record in (("sites", Site), ("statics", Static), ("meters", Metered)):
            fields[name] = [record(*row) for row in fields[name]]
        return cls(**fields)
