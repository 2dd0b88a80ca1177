"""Compiler options in any of nvcc's spellings, as NVRTC takes them."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from notebook_harness.errors import UsageError

PRE_INCLUDE, TARGET = "--pre-include=", "--gpu-architecture=compute_"
#: The emulator has the instructions up to this compute capability.
LAST_EMULATED = 89
#: nvcc's options that take a value, as short:long. These bear on device code.
_KEPT = dict(
    pair.split(":")
    for pair in """I:include-path isystem:system-include include:pre-include D:define-macro U:undefine-macro
    optf:options-file Xcompiler:compiler-options std:std maxrregcount:maxrregcount rdc:relocatable-device-code ftz:ftz
    prec-div:prec-div prec-sqrt:prec-sqrt fmad:fmad Ofc:Ofast-compile dopt:dopt jtd:jump-table-density
    diag-error:diag-error diag-suppress:diag-suppress diag-warn:diag-warn""".split()
)
#: These are for host code, for ptxas or for the linker. Of those that name GPUs, only the oldest GPU counts.
_IGNORED = dict(
    pair.split(":")
    for pair in """O:optimize arch:gpu-architecture code:gpu-code gencode:generate-code Xptxas:ptxas-options
    Xlinker:linker-options Xarchive:archive-options Xnvlink:nvlink-options Xcudafe:cudafe-options Xfatbin:fatbin-options
    ccbin:compiler-bindir o:output-file odir:output-directory l:library L:library-path x:x m:machine t:threads
    cudart:cudart cudadevrt:cudadevrt default-stream:default-stream Werror:Werror keep-dir:keep-dir
    MF:dependency-output MT:dependency-target-name ftemplate-depth:ftemplate-depth compress-mode:compress-mode
    ftemplate-backtrace-limit:ftemplate-backtrace-limit split-compile:split-compile""".split()
)
_LONG_NAMES = {spelt: long for short, long in (_KEPT | _IGNORED).items() for spelt in (short, long)}
_IGNORED_FLAGS = re.compile(
    r"""--?(g|debug|pg|profile|c|compile|ptx|cubin|fatbin|shared|lineinfo|generate-line-info|expt-.*|extended-lambda|m64
    |v|verbose|keep|save-temps|res-usage|resource-usage|src-in-ptx|source-in-ptx|forward-unknown-.*|W[\w-]+|MM?D|MP
    |allow-unsupported-compiler|fPIC|pthread)""",
    re.VERBOSE,
)
#: The options whose value may follow with no space or equals sign, as in -Iinclude.
_JOINED = re.compile(r"-(isystem|[IDULl]|[Omt](?=\d))(.+)", re.DOTALL)
_NAME_AND_VALUE = re.compile(r"--?([\w-]+)(?:(?:=|\s+)(.*))?", re.DOTALL)
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")
_MACRO = re.compile(r"[A-Za-z_]\w*(=[^()<>{}\"']*)?")
_NAME_GPUS = ("gpu-architecture", "generate-code")
_GPU = re.compile(r"(?:sm|compute)_(\d+)([af]?)")
_OLDEST_GPU = 80
_DEEPEST_FILE = 16


def split(line: str) -> list[str]:
    """Quotes hold a word together, and stay in it, since a macro's value may need them."""
    return _WORD.findall(line)


def takes_value(word: str) -> bool:
    """Whether the next word belongs to this one."""
    return word.startswith("-") and word.lstrip("-") in _LONG_NAMES


def parse(given: Sequence[str] | str) -> tuple[list[Path], list[str]]:
    """The folders to search for headers, in order, and the other options. Paths start from the working folder."""
    folders, system_folders, flags = list[Path](), list[Path](), list[str]()
    gpus = []
    for name, value in _options(split(given) if isinstance(given, str) else list(map(str, given))):
        if name in ("include-path", "system-include"):
            (folders if name == "include-path" else system_folders).extend(path.resolve() for path in _paths(value))
        elif name == "pre-include":  # one that isn't here is looked for in the folders
            flags += [f"{PRE_INCLUDE}{path.absolute() if path.is_file() else path}" for path in _paths(value)]
        elif name in ("define-macro", "undefine-macro"):
            macros = value.split(",") if all(map(_MACRO.fullmatch, value.split(","))) else [value]
            flags += [f"-{name[0].upper()}{macro}" for macro in macros]
        elif name in _NAME_GPUS:
            gpus += [(int(number), suffix) for number, suffix in _GPU.findall(value) if int(number) >= _OLDEST_GPU]
        elif name not in _IGNORED.values():
            flags.append(f"--{name}={value}" if name else value)
    return folders + system_folders, flags + [f"{TARGET}{number}{suffix}" for number, suffix in sorted(gpus)[:1]]


def register_cap(flags: Sequence[str]) -> list[str]:
    """Of options as `parse` gives them, the one that limits a thread's registers, if there is one."""
    return [flag for flag in flags if flag.startswith("--maxrregcount=")][-1:]


def without(words: Sequence[str], unwanted: Collection[str]) -> list[str]:
    """nvcc's options, less those of these long names and their values."""
    kept, remaining = [], iter(words)
    for word in remaining:
        found = _NAME_AND_VALUE.fullmatch(word)
        if not (found and found[1] in _LONG_NAMES):
            found = _JOINED.fullmatch(word) or found
        value = list(itertools.islice(remaining, int(takes_value(word))))
        if not (found and _LONG_NAMES.get(found[1], found[1]) in unwanted):
            kept += [word, *value]
    return kept


def _options(words: list[str], depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each option's long name and value. One that takes no value, or that we don't know, has an empty name."""
    remaining, wants_cap = iter(words), False
    for word in map(str.strip, remaining):
        found = _NAME_AND_VALUE.fullmatch(word)
        if not (found and found[1] in _LONG_NAMES) and not (found := _JOINED.fullmatch(word)):
            if word and not _IGNORED_FLAGS.fullmatch(word):
                yield "", word
            continue
        name, value = _LONG_NAMES[found[1]], next(remaining, None) if found[2] is None else found[2]
        if value is None:
            raise UsageError(f"the compiler option {word} needs a value after it")
        if name == "compiler-options":  # the host's preprocessor reads device code too
            inner = _options(split(_unquoted(value).replace(",", " ")), depth)
            yield from (option for option in inner if option[0].endswith(("macro", "include", "include-path")))
        elif name == "ptxas-options":  # a lone -maxrregcount has its number in the next of these
            pending = f"-maxrregcount {value}" if wants_cap else value
            yield from (("maxrregcount", cap) for cap in re.findall(r"-maxrregcount[=, ]+(\d+)", pending))
            wants_cap = pending.endswith("-maxrregcount")
        elif name == "options-file":
            for path in _paths(value):
                if not path.is_file() or depth == _DEEPEST_FILE:
                    raise UsageError(f"the options file {path} is missing, or names itself")
                yield from _options(split(path.read_text(encoding="utf-8-sig")), depth + 1)
        else:
            yield name, value


def _unquoted(value: str) -> str:
    return value[1:-1] if value[:1] in ("'", '"') and value[0] == value[-1] else value


def _paths(value: str) -> list[Path]:
    whole = _unquoted(value)
    return [Path(whole)] if Path(whole).exists() else [Path(_unquoted(part)) for part in whole.split(",") if part]
