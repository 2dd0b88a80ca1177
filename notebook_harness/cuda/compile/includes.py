"""Finds a source's headers, and hands them to NVRTC, which is kept from the user's folders.

So the compiler reads nothing that isn't known here, and what is known here is the key of every cache.
"""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from notebook_harness.cuda.compile import headers, signature
from notebook_harness.cuda.compile.options import PRE_INCLUDE
from notebook_harness.cuda.compile.stamps import Stamp

TEXT_NAME = "<source>"
_GAP = r"(?:[ \t\f\v]|\\\n|(?>/\*.*?\*/))*+"
_NAME = r'"[^"\n]+"|<[^>\n]+>'
_DIRECTIVE = re.compile(
    rf"""^{_GAP}(?:\#|%:){_GAP}(?P<word>include(?:_next)?)\b(?P<gap>{_GAP})
        (?:(?P<name>{_NAME}) | (?P<macro>(?:\\\n|"[^"\n]*"|(?!/[/*])[^\n])+))
    | //(?:\\\n|[^\n])* | /\*.*?(?:\*/|\Z) | R"(?P<mark>\w*)\(.*?\)(?P=mark)" | "(?:\\.|[^"\\\n])*" | '\\?[^\n]'""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_CONDITION = re.compile(r"#[ \t]*(?:if|elif|define)(?:\\\n|[^\n])*")
#: Only the compiler can expand `#include MACRO`. Wrapped in this, it asks for a file whose name gives the expansion.
_ASKING = "#define NH_ASK(number, ...) <nh_ask:number:__VA_ARGS__>\n"
_ASKED = re.compile(r'open source file "(nh_ask:\s*(\d+)\s*:\s*(.*))"$', re.MULTILINE)


class _Include(NamedTuple):
    file: str
    #: With its quotes or angle brackets.
    name: str
    is_next: bool = False


@functools.lru_cache(maxsize=256)
def _includes_in(text: str) -> list[tuple[str | None, bool]]:
    """Each one's name, or None where a macro gives it, and whether it is an `#include_next`."""
    return [(found["name"], found["word"] != "include") for found in _DIRECTIVE.finditer(text) if found["word"]]


class SourceFiles:
    """`folders` starts with the source's own. The others are those of -I, in order."""

    def __init__(self, path: Path | None, text: str, folders: Sequence[Path], options: Sequence[str]) -> None:
        self._folders = folders
        #: Of every place that was looked at, since a header that appears there later would be found first.
        self.stamps = {path: Stamp(path)} if path else {}
        self.main = str(path or TEXT_NAME)
        #: The source, which comes first, and its local headers.
        self.texts = {self.main: self.stamps[path].text if path else text.removeprefix("\ufeff").replace("\r\n", "\n")}
        #: The file that each include leads to. None for a header of the toolkit's, or a missing one.
        self.found: dict[_Include, str | None] = {}
        #: What the compiler has asked for, by the name that it used.
        self.asked: dict[str, _Include] = {}
        self._options, self._tested, self._scanned = options, dict[str, str](), 0
        names = (option.removeprefix(PRE_INCLUDE) for option in options if option.startswith(PRE_INCLUDE))
        self._first = [_Include(self.main, f'"{name}"') for name in names]
        for include in self._first:
            self._find(include)
        self._scan()

    @property
    def includes_by_macro(self) -> bool:
        """If so, only compiling shows all of its headers."""
        return any(name is None for text in self.texts.values() for name, _ in _includes_in(text))

    def asked_for(self, log: str) -> str | None:
        """The header behind a macro, if the compiler stopped for want of one."""
        return found[0] if (found := _ASKED.search(log)) and found[1] not in self.asked else None

    def as_written(self, log: str) -> str:
        """The compiler's messages, without the names under which it asked for headers."""
        for name, include in self.asked.items():
            log = log.replace(f"{name}(1): ", f"{include.file}: ")
        return log

    def add(self, asked_for: str) -> None:
        found = _ASKED.search(asked_for)
        assert found is not None
        name = found[3].strip()  # the compiler stops at the first closing angle bracket
        self.asked[found[1]] = _Include(list(self.texts)[int(found[2])], f"{name}>" if name[:1] == "<" else name)
        self._find(self.asked[found[1]])
        self._scan()

    def _scan(self) -> None:
        while self._scanned < len(self.texts):
            for file, text in list(self.texts.items())[self._scanned :]:
                self._scanned += 1
                for name, is_next in _includes_in(text):
                    if name:
                        self._find(_Include(file, name, is_next))
            if any("__has_include" in text for text in self.texts.values()):
                self._find_tested()

    def _find_tested(self) -> None:
        """`__has_include` gives no sign of what it tests, so every name that could reach it is looked up."""
        for file, text in list(self.texts.items()):
            lines = [*_CONDITION.findall(text), *(self._options if file == self.main else ())]
            for name in re.findall(r'"[^"\n]+"|<[^<>\s]+>', "\n".join(lines)):
                if header := self._find(_Include(file, name)):
                    self._tested.setdefault(name[1:-1], header)

    def _find(self, include: _Include) -> str | None:
        if include not in self.found:
            self.found[include] = None
            for path in self._places(include):
                if path not in self.stamps:
                    self.stamps[path] = Stamp(path)
                if self.stamps[path].content is not None:
                    self.found[include] = str(path.resolve())
                    self.texts.setdefault(str(path.resolve()), self.stamps[path].text)
                    break
        return self.found[include]

    def _places(self, include: _Include) -> Iterator[Path]:
        """In nvcc's order. Where nvcc would find nothing, the source's own folder is tried too."""
        name, (own, *others) = include.name[1:-1], self._folders
        beside = own if include.file == TEXT_NAME else Path(include.file).parent
        if include.is_next:
            holding = [n for n, folder in enumerate(others) if str((folder / name).resolve()) == include.file]
            others = others[holding[-1] + 1 :] if holding else others
        elif include.name.startswith('"'):
            yield beside / name
        yield from (folder / name for folder in others)
        if not include.is_next and not headers.is_standard(name):
            yield from (folder / name for folder in (beside, own))

    def for_compiler(self, texts: Mapping[str, str]) -> tuple[str, dict[str, str]]:
        """The source and its headers by name, given the device code of each of `self.texts`."""
        numbers = {file: number for number, file in enumerate(texts)}

        def target(include: _Include) -> str:
            header = self.found.get(include)
            return f'"nh_header_{numbers[header]}.h"' if header else include.name

        def redirected(found: re.Match[str], file: str) -> str:
            if not found["word"]:
                return found[0]
            if found["name"]:
                operand = target(_Include(file, found["name"], found["word"] != "include"))
            else:
                operand = f" NH_ASK({numbers[file]},{found['macro']})"
            return f"{found.string[found.start() : found.start('word')]}include{found['gap']}{operand}"

        files = {
            f"nh_header_{numbers[file]}.h": f"#line 1 {json.dumps(file, ensure_ascii=False)}\n"
            + _DIRECTIVE.sub(functools.partial(redirected, file=file), text)
            for file, text in texts.items()
        }
        elsewhere = {include.name[1:-1] for include, header in self.found.items() if header is None}
        files |= headers.substitutes(elsewhere, signature.without_comments("\n".join(texts.values())))
        files |= {name: f"#include {target(include)}" for name, include in self.asked.items()}
        for name, header in self._tested.items():
            if not headers.is_standard(name):
                files.setdefault(name, f'#include "nh_header_{numbers[header]}.h"')
        first = "".join(f"#include {target(include)}\n" for include in self._first)
        return f"{_ASKING}{first}{files['nh_header_0.h']}\n\n{signature.HEADER.read_text(encoding='utf-8')}", files
