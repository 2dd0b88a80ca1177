"""How many registers a kernel's threads take. PTX has as many as it likes, so only ptxas can say."""

import contextlib
import re
import tempfile
import weakref
from pathlib import Path

from notebook_harness.cuda.compile import cache, nvrtc, options, toolchain
from notebook_harness.cuda.compile.source import Compiled
from notebook_harness.errors import IncompleteError

_counts: weakref.WeakKeyDictionary[Compiled, int] = weakref.WeakKeyDictionary()


def count(kernel: Compiled) -> int:
    """0 if it isn't known, or needn't be: ptxas keeps a kernel that declares its largest block within what fits."""
    if kernel not in _counts:
        _counts[kernel] = 0
        if "nvcc" in nvrtc.wheels() and not re.search(r"\.(maxntid|reqntid)\b", kernel.entry_ptx):
            suffix = "".join(re.findall(r"\.target\s+sm_\d+([af])", kernel.ptx)[:1])
            words = [
                f"-arch=sm_{kernel.capability or 80}{suffix}",
                "-e",
                kernel.entry,
                *options.register_cap(kernel.options),
            ]
            entry = cache.key("registers", kernel.ptx, words, nvrtc.wheels()["nvcc"][0])
            with contextlib.suppress(IncompleteError):
                _counts[kernel] = int(cache.remember(entry, lambda: _ask_ptxas(kernel, words), kernel.name))
    return _counts[kernel]


def _ask_ptxas(kernel: Compiled, words: list[str]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="nh") as folder:
        (source := Path(folder, "kernel.ptx")).write_text(kernel.ptx, encoding="utf-8", errors="replace")
        command = [str(toolchain.home() / "bin" / "ptxas"), "-v", *words, str(source), "-o", f"{source}.cubin"]
        succeeded, log = toolchain.run(command, kernel.name)
    used = re.search(r"Used (\d+) registers", log)
    return used[1].encode() if succeeded and used else b"0"
