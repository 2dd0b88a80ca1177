"""Leaves out the host code of a `.cu` file and its headers, which NVRTC can't compile.

Host functions go at once. Any other declaration goes only if it fails to compile and the kernel
doesn't need it, so nothing that could change the kernel's meaning is dropped on a guess.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from notebook_harness.cuda.compile.outline import Declaration, Outline

_MARKERS = frozenset({"__device__", "__global__", "__constant__", "__shared__", "__managed__"})
#: Libraries' macros for the markers, such as C10_HOST_DEVICE.
_MARKER_MACRO = re.compile(r"[A-Z0-9_]*DEVICE[A-Z0-9_]*")
_DEFINITION = re.compile(r"(?:#\s*define\s|-D)\s*(\w+)(.*)", re.DOTALL)
_ERROR = re.compile(r"^(\S.*?)\((\d+)\): error[^:\n]*: (.*)", re.MULTILINE)
_QUOTED_NAME = re.compile(r'"(\w+)"')
#: A source is prepared again for each header that a macro names, and CUTLASS has hundreds of files.
_outline = functools.lru_cache(maxsize=1024)(Outline)


class DeviceCode:
    def __init__(self, texts: dict[str, str], options: Sequence[str], kernel: str) -> None:
        """`kernel` is the name as the user gave it, with any template arguments."""
        self._outlines = {file: _outline(text) for file, text in texts.items()}
        self._macros: dict[str, set[str]] = defaultdict(set)
        for line in (*options, *(d.text for outline in self._outlines.values() for d in outline.directives)):
            if definition := _DEFINITION.match(line):
                self._macros[definition[1]].update(re.findall(r"\w+", definition[2]))
        #: What is left out of each file, and why.
        self._dropped: dict[str, dict[Declaration, str]] = {
            file: {d: "it has no __device__" for d in outline.declarations if self._is_host_function(d)}
            for file, outline in self._outlines.items()
        }
        self._needed = self._reachable(set(re.findall(r"\w+", kernel)))

    def texts(self) -> dict[str, str]:
        return {file: outline.without(list(self._dropped[file])) for file, outline in self._outlines.items()}

    def _expanded(self, words: frozenset[str] | set[str]) -> set[str]:
        found, pending = set(words), list(words)
        while pending:
            new = self._macros.get(pending.pop(), set()) - found
            found |= new
            pending += new
        return found

    def _is_marked(self, words: frozenset[str]) -> bool:
        return any(word in _MARKERS or _MARKER_MACRO.fullmatch(word) for word in self._expanded(words))

    def _is_host_function(self, declaration: Declaration) -> bool:
        head = frozenset(declaration.head)
        if not (declaration.function and declaration.has_body) or self._is_marked(head):
            return False
        return not self._expanded(head) & {"constexpr", "consteval", "struct", "class"}

    def _reachable(self, names: set[str]) -> set[str]:
        """Every word that the kernel could come to through calls, types and macros."""
        functions = defaultdict(list)
        for file, outline in self._outlines.items():
            for declaration in (d for d in outline.declarations if d not in self._dropped[file]):
                if declaration.function in ("", "operator", *self._macros):
                    names |= declaration.words
                else:
                    functions[declaration.function].append(declaration)
        found: set[str] = set()
        while new := self._expanded(names) - found:
            found |= new
            names = {word for name in new for declaration in functions.get(name, ()) for word in declaration.words}
        return found

    def drop_failures(self, log: str) -> bool:
        """Leaves out what the compiler's errors lie in, where that is safe. Says whether there was any."""
        before = sum(map(len, self._dropped.values()))
        for file, line, message in _ERROR.findall(log):
            if file in self._outlines:
                for declaration in self._droppable_at(self._outlines[file], int(line)):
                    self._dropped[file].setdefault(declaration, f"line {line} doesn't compile: {message}")
        return sum(map(len, self._dropped.values())) > before

    def _droppable_at(self, outline: Outline, line: int) -> Iterator[Declaration]:
        start = sum(len(text) + 1 for text in outline.text.split("\n")[: line - 1])
        end = (outline.text + "\n").find("\n", start)
        for declaration in (d for d in outline.declarations if d.start <= end and start < d.end):
            # A field never goes by itself: that would move the others.
            methods = [m for m in declaration.members if m.start <= end and start < m.end and m.function]
            if methods and not any("static_assert" in method.head for method in methods):
                yield from (method for method in methods if not self._is_marked(method.words))
            elif self._is_droppable(declaration):
                yield declaration

    def _is_droppable(self, declaration: Declaration) -> bool:
        head, name = declaration.head, declaration.function
        is_specialisation = head[0] in ("struct", "class") and head[2:3] == ["<"]
        if is_specialisation or head[0] == "static_assert":
            return False
        if self._is_marked(declaration.words) or (name and declaration.has_body):
            return name not in ("", "operator", *self._macros) and name not in self._needed
        return True

    def explain(self, log: str) -> Iterator[tuple[str, int, str]]:
        """For names that the compiler misses because they were left out: the file, the line and the reason."""
        missed = {name for *_, message in _ERROR.findall(log) for name in _QUOTED_NAME.findall(message)}
        for file, dropped in self._dropped.items():
            for declaration, reason in dropped.items():
                if names := missed.intersection(
                    [declaration.function] if declaration.has_body and declaration.function else declaration.head
                ):
                    line = self._outlines[file].text.count("\n", 0, declaration.start) + 1
                    yield file, line, f"{min(names)} was left out as host code, because {reason}"
