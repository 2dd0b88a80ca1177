"""A kernel's source with its options, and what compiling it gives."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from notebook_harness.cuda import cache, nvrtc, signature
from notebook_harness.cuda.signature import Parameter
from notebook_harness.cuda.variables import Variables, shared_by
from notebook_harness.errors import unknown

TEXT_NAME = "<source>"
_INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">\n]+)[">]', re.MULTILINE)


def read_source(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")


def stamp(path: Path) -> tuple[int, int] | None:
    """Changes when the file is edited, made or removed."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


@dataclass(frozen=True, eq=False)
class Compiled:
    name: str
    entry: str
    parameters: tuple[Parameter, ...]
    ptx: str = field(repr=False)
    #: The text of the source and of its local headers, by file name, as it was when compiled.
    texts: dict[str, str] = field(repr=False)
    stamps: dict[Path, tuple[int, int] | None] = field(repr=False)

    options: tuple[str, ...] = ()

    @cached_property
    def variables(self) -> Variables:
        return Variables(self.ptx, shared_by(cache.key(self.texts, self.options)))

    @property
    def is_stale(self) -> bool:
        return any(stamp(path) != seen for path, seen in self.stamps.items())

    def text_of(self, file: str) -> str:
        """`file` is as the PTX names it. The toolkit's headers give an empty text."""
        return self.texts.get(TEXT_NAME if Path(file).name == TEXT_NAME else str(Path(file).resolve()), "")

    def quote(self, file: str, line: int) -> tuple[str, str]:
        """`file:line` as the user would write it, and that line's text."""
        name, lines = Path(file).name, self.text_of(file).split("\n")
        return f"{name}:{line}", lines[line - 1].strip() if 0 < line <= len(lines) else ""


@dataclass(frozen=True)
class Source:
    """Either a file, which is read again whenever it is compiled, or a text."""

    name: str
    path: Path | None
    text: str
    folders: tuple[Path, ...]
    options: tuple[str, ...]

    def read(self) -> tuple[dict[str, str], dict[Path, tuple[int, int] | None]]:
        """The texts of the source, which comes first, and of its local headers; and their files' stamps."""
        stamps = {self.path: stamp(self.path)} if self.path else {}
        text = read_source(self.path) if self.path else self.text
        texts = {str(self.path or TEXT_NAME): text}
        self._read_headers(text, self.folders, texts, stamps)
        return texts, stamps

    def compile(self) -> Compiled:
        texts, stamps = self.read()
        filename = next(iter(texts))
        declared = signature.declared_kernels("\n".join(texts.values()))
        trailer = signature.HEADER.read_text(encoding="utf-8")
        options = [*self.options, *(f"-I{folder}" for folder in self.folders)]
        plain_name = self.name.partition("<")[0].split("::")[-1].strip()

        def build() -> bytes:
            names = [self.name, signature.expression(self.name)]
            try:
                built = nvrtc.compile_to_ptx(f"{texts[filename]}\n\n{trailer}", filename, options, names)
            except nvrtc.CompileError as error:
                raise self._explain(str(error), plain_name, list(declared)) from None
            return json.dumps(built).encode()

        entry = cache.key("ptx", self.name, texts, options, trailer, nvrtc.fingerprint())
        ptx, (mangled, described) = json.loads(cache.remember(entry, build))
        parameters = signature.decode(described, declared.get(plain_name, []))
        return Compiled(self.name, mangled, parameters, ptx, texts, stamps, self.options)

    def _read_headers(self, text: str, folders: tuple[Path, ...], texts: dict[str, str], stamps: dict) -> None:
        for included in _INCLUDE.findall(text):
            header = next((path.resolve() for f in folders if (path := f / included).is_file()), None)
            if header and header not in stamps:
                stamps[header] = stamp(header)
                texts[str(header)] = read_source(header)
                self._read_headers(texts[str(header)], (header.parent, *self.folders), texts, stamps)

    def _explain(self, log: str, plain_name: str, declared: list[str]) -> Exception:
        """NVRTC reports a wrong kernel name as errors in a file of its own, after any in the source."""
        own, _, about_name = log.partition("__nv_name_map")
        where = self.path.name if self.path else TEXT_NAME
        if about_name and "error" not in own:
            if plain_name not in declared:
                return unknown(f"kernel in {where}:", plain_name, declared)
            reason = about_name.partition("error:")[2].partition("\n")[0].strip()
            advice = 'Give its namespace and template arguments, as in "ops::scale<float>".'
            return nvrtc.CompileError(f"{self.name!r} doesn't name one kernel in {where}: {reason}. {advice}")
        errors = re.sub(r"^(\S.*?)\((\d+)\): ", r"\1:\2: ", own.rstrip(), flags=re.MULTILINE)
        return nvrtc.CompileError(f"{where} doesn't compile:\n{errors}")
