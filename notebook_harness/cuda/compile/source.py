"""A kernel's source with its options, and what compiling it gives."""

import itertools
import json
import re
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from notebook_harness.cuda.compile import cache, headers, nvrtc, signature
from notebook_harness.cuda.compile.signature import Parameter
from notebook_harness.errors import UsageError, unknown

TEXT_NAME = "<source>"
_INCLUDE = re.compile(r'^([ \t]*#[ \t]*include[ \t]*)["<]([^">\n]+)[">]', re.MULTILINE)
#: A file can also be included through a macro or an option.
_NAMED_FILE = re.compile(
    r'(?:#[ \t]*define[ \t]+\w+[ \t]+"|^-D\w+="|^--?(?:pre-)?include=)([\w./-]{1,200}\.(?:cu|cuh|h|hpp|inc|inl))\b',
    re.MULTILINE,
)
_MOST_ATTEMPTS = 12
_LOG_LINES = 30


def read_source(path: Path) -> str:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise UsageError(f"{path} holds zero bytes, as UTF-16 does. Save it as UTF-8.")
    return text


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
    source: "Source | None" = field(default=None, repr=False)

    @cached_property
    def unoptimised(self) -> "Compiled":
        """The same kernel and variables, with each access where the source has it."""
        if self.source is None:
            return self
        plain = replace(self.source, options=(*self.options, "--Ofast-compile=max")).compile()
        return replace(plain, options=self.options, source=None)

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
        text = read_source(self.path) if self.path else self.text.removeprefix("\ufeff").replace("\r\n", "\n")
        texts = {str(self.path or TEXT_NAME): text}
        self._read_headers("\n".join([text, *self.options]), self.folders, texts, stamps)
        return texts, stamps

    def _read_headers(self, text: str, folders: tuple[Path, ...], texts: dict[str, str], stamps: dict) -> None:
        for included in (*(name for _, name in _INCLUDE.findall(text)), *_NAMED_FILE.findall(text)):
            header = _find_header(included, folders)
            if header and header not in stamps:
                stamps[header] = stamp(header)
                texts[str(header)] = read_source(header)
                self._read_headers(texts[str(header)], (header.parent, *self.folders), texts, stamps)

    def compile(self) -> Compiled:
        texts, stamps = self.read()
        entry = cache.key("ptx", self.name, texts, self.options, self.folders, nvrtc.fingerprint())
        ptx, mangled, described, names = json.loads(cache.remember(entry, lambda: self._build(texts)))
        return Compiled(self.name, mangled, signature.decode(described, names), ptx, texts, stamps, self.options, self)

    def _build(self, texts: dict[str, str]) -> bytes:
        from notebook_harness.cuda.compile.device_code import DeviceCode  # a cached kernel is spared the import

        code, declared = (
            DeviceCode(texts, self.options, self.name),
            signature.declared_kernels("\n".join(texts.values())),
        )
        plain_name = self.name.partition("<")[0].split("::")[-1].strip()
        for attempt in itertools.count(1):
            try:
                ptx, mangled = self._compile_once(code.texts())
                break
            except nvrtc.CompileError as error:
                if attempt == _MOST_ATTEMPTS or not code.drop_failures(str(error)):
                    notes = [f"{Path(file).name}:{line}: {note}" for file, line, note in code.explain(str(error))]
                    raise self._explain(str(error), notes, plain_name, list(declared)) from None
        return json.dumps([ptx, *mangled, declared.get(plain_name, [])]).encode()

    def _compile_once(self, texts: dict[str, str]) -> tuple[str, list[str]]:
        """NVRTC would read local headers from disk, host code and all, so they are given to it under other names."""
        aliases = {file: f"nh_header_{number}.h" for number, file in enumerate(texts)}
        elsewhere: set[str] = set()

        def redirect(match: re.Match[str], file: str) -> str:
            folders = self.folders if file == TEXT_NAME else (Path(file).parent, *self.folders)
            if alias := aliases.get(str(_find_header(match[2], folders))):
                return f'{match[1]}"{alias}"'
            elsewhere.add(match[2])
            return match[0]

        files = {
            aliases[file]: f"#line 1 {json.dumps(file, ensure_ascii=False)}\n"
            + _INCLUDE.sub(partial(redirect, file=file), text)
            for file, text in texts.items()
        }
        main = next(iter(texts))
        source = f"{files[aliases[main]]}\n\n{signature.HEADER.read_text(encoding='utf-8')}"
        files |= headers.substitutes(elsewhere, signature.without_comments("\n".join(texts.values())))
        options = [*self.options, "-default-device", *(f"-I{folder}" for folder in self.folders)]
        return nvrtc.compile_to_ptx(source, main, options, [self.name, signature.expression(self.name)], files)

    def _explain(self, log: str, notes: list[str], plain_name: str, declared: list[str]) -> Exception:
        """NVRTC reports a wrong kernel name as errors in a file of its own, after any in the source."""
        own, _, about_name = log.partition("__nv_name_map")
        where = self.path.name if self.path else TEXT_NAME
        if about_name and "error" not in own:
            if plain_name not in declared:
                return unknown(f"kernel in {where}:", plain_name, declared)
            reason = about_name.partition("error:")[2].partition("\n")[0].strip()
            advice = 'Give its namespace and template arguments, as in "ops::scale<float>".'
            return nvrtc.CompileError(f"{self.name!r} doesn't name one kernel in {where}: {reason}. {advice}")
        errors = re.sub(r"^(\S.*?)\((\d+)\): ", r"\1:\2: ", own.rstrip(), flags=re.MULTILINE).splitlines()[:_LOG_LINES]
        if "cannot open source file" in own:
            notes.append(
                "Give its folder with include=[...]. If only host code needs it, put it in #ifndef __CUDACC_RTC__."
            )
        return nvrtc.CompileError("\n".join([f"{where} doesn't compile:", *errors, *notes]))


def _find_header(name: str, folders: tuple[Path, ...]) -> Path | None:
    return next((path.resolve() for folder in folders if (path := folder / name).is_file()), None)
