"""What a launch needs to know about a lowered kernel, besides its code."""

import json
from dataclasses import dataclass
from typing import NamedTuple, Self

from notebook_harness.cuda.faults import Fault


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
    #: No other kernel shares it: its initial value holds addresses, or it is the emulator's own.
    private: bool


class Metered(NamedTuple):
    """An instruction that is counted, and what one thread's execution of it adds."""

    file: str
    line: int
    bytes_read: int
    bytes_written: int
    flops: int


class Product(NamedTuple):
    """As in state.cuh."""

    places: list[int]
    problems: int
    m: int
    n: int
    k: int
    types: list[int]
    saturates: bool


class Approximate(NamedTuple):
    """A coarse instruction, and the run of instructions that it is in."""

    run: int
    instruction: str
    file: str
    line: int
    error: float
    relative: bool


class Findings(NamedTuple):
    """Of one run. replays.py settles all but the first."""

    certain: list[Fault]
    #: A read that the compiler made may explain these.
    speculative: list[Fault]
    #: These took a value that CUDA leaves undefined; the second kind inside CUB or cooperative groups.
    undefined: list[Fault]
    in_library: list[Fault]
    #: Races in which the reader may be one of Triton's spare threads.
    replicated: list[Fault]
    #: Triton's threads each store their copy of a sum, and those can lie a rounding apart.
    copies_of_sums: list[Fault]

    @property
    def has_endless_loop(self) -> bool:
        return any(fault.kind == "endless loop" for fault in self.certain)


@dataclass(frozen=True)
class Program:
    sites: list[Site]
    statics: list[Static]
    meters: list[Metered]
    products: list[Product]
    approximations: list[Approximate]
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
    required_block: list[int]
    #: If its blocks wait for each other in `grid.sync()`, the allocation that they count in; else 0.
    cooperative: int
    float_atomics: bool
    shuffles: bool
    #: Whether a register may be read before it is written, and whether the source leaves a variable without a value.
    may_read_unset: bool
    declares_unset: bool

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        fields = json.loads(text)
        records = {
            "sites": Site,
            "statics": Static,
            "meters": Metered,
            "products": Product,
            "approximations": Approximate,
        }
        for name, record in records.items():
            fields[name] = [record(*row) for row in fields[name]]
        return cls(**fields)
