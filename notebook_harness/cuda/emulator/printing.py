"""Device `printf`. The runtime keeps each call's arguments, and they are formatted here after the launch."""

import re
import struct
from typing import Any

from notebook_harness.cuda.arguments import Buffer
from notebook_harness.cuda.emulator.state import C, Print, allocation_of, base_address

_CONVERSION = re.compile(r"%([-+ #0]*(?:\*|\d{0,4})(?:\.(?:\*|\d{0,4}))?)(hh|h|ll|l|z|t|j|L)?([%diuoxXcspeEfFgGaA])")
_WIDEST = 9999
_LONGEST_STRING = 65536


def render(shared: Any, regions: dict[int, Buffer]) -> str:
    def string_at(address: int) -> str:
        number = allocation_of(address)
        region, offset = regions.get(number), address - base_address(number)
        # Shared and local memory are gone by now.
        if region is None or shared.allocations[number].space not in (C.GLOBAL_SPACE, C.CONST_SPACE) or offset < 0:
            return "(unreadable string)" if address else "(null)"
        return region.bytes()[offset : offset + _LONGEST_STRING].tobytes().partition(b"\0")[0].decode(errors="replace")

    kept = min(shared.print_count, C.MAX_PRINTS)
    calls = (Print * kept).from_address(shared.prints)
    text = "".join(_format(string_at(call.format), bytes(call.arguments), string_at) for call in calls)
    return f"{text}… and {shared.print_count - kept} more calls of printf\n" if shared.print_count > kept else text


def _format(template: str, arguments: bytes, string_at: Any) -> str:
    position = 0

    def take(code: str) -> Any:
        nonlocal position
        size = struct.calcsize(code)
        position += -position % size + size
        return struct.unpack(code, arguments[position - size : position].ljust(size, b"\0"))[0]

    def convert(match: re.Match[str]) -> str:
        length, letter = match[2] or "", match[3]
        layout = re.sub(r"\*", lambda _: str(max(-_WIDEST, min(take("<i"), _WIDEST))), match[1])
        layout = re.sub(r"\.-\d+", "", layout).replace("0-", "-")
        if letter in "diuoxX":
            code = {"": "i", "h": "i", "hh": "i"}.get(length, "q")
            return f"%{layout}{letter}" % take(f"<{code if letter in 'di' else code.upper()}")
        if letter in "eEfFgG":
            return f"%{layout}{letter}" % take("<d")
        words = {
            "c": lambda: chr(take("<I") & 0xFF),
            "s": lambda: string_at(take("<Q")),
            "p": lambda: hex(take("<Q")),
            "a": lambda: take("<d").hex(),
            "%": lambda: "%",
        }
        return f"%{layout}s" % words[letter.lower()]()

    return _CONVERSION.sub(convert, template)
