"""Whether compiled code keeps a sum in 16 bits. One addition in such a type, as of a bias, is no sum."""

import re
from collections import defaultdict

from notebook_harness.numerics.tolerance import ROUNDINGS

_INSTRUCTION = re.compile(r"\b([a-z]+)((?:\.[\w:]+)+)\s+(\{[^}]*\}|\[[^]]*\]|[^,;]+),([^;]*);")
_REGISTER = re.compile(r"%?[a-zA-Z_][\w$]*")
_ALWAYS_A_SUM = re.compile(r"\b(?:atom|red)\.[\w.:]*?f16|mma\.\S*?(?:row|col)\.f16\.")
_COMPARE_AND_SWAP = re.compile(r"\batom\.[\w.:]*?cas\.")
#: A sum may be rescaled on its way, as an online softmax's is.
_ADDING, _MOVING = ("add", "sub", "fma"), ("mov", "selp", "shfl", "prmt", "mul", "ld", "st")


def keeps_a_sum_in_16_bits(ptx: str) -> bool:
    """In an atomic, in a tensor core, or by a longer chain of additions than any bound allows for. A loop is one."""
    if _ALWAYS_A_SUM.search(ptx):
        return True
    additions, moves = list[tuple[set[str], set[str]]](), defaultdict[str, set[str]](set)
    for name, modifiers, first, others in _INSTRUCTION.findall(ptx):
        results, operands = set(_REGISTER.findall(first)), set(_REGISTER.findall(others))
        if name in _ADDING and "f16" in modifiers:
            additions.append((results, operands))
        elif name in _MOVING and ".global" not in modifiers:
            # Shared and local memory count as one more register.
            for operand in {"memory"} if name == "ld" else operands:
                moves[operand] |= {"memory"} if name == "st" else results
    if additions and _COMPARE_AND_SWAP.search(ptx):  # which is how an atomic addition is built where none exists
        return True
    sums = set[str]().union(*(results for results, _ in additions))
    for _ in range(ROUNDINGS):
        copies = _reached(sums, moves)
        sums = set[str]().union(*(results for results, operands in additions if operands & copies))
    return bool(sums)


def _reached(registers: set[str], moves: defaultdict[str, set[str]]) -> set[str]:
    found, waiting = set(registers), list(registers)
    while waiting:
        waiting += (new := moves[waiting.pop()] - found)
        found |= new
    return found
