"""The options of `nightly`, and their defaults from `[tool.notebook-harness]` in pyproject.toml."""

import tomllib
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from notebook_harness.errors import UsageError, unknown
from notebook_harness.runs.limits import DEFAULT_SECONDS

DEFAULT_EXTRA_CASES = 32
_WANTED = {
    "texts": ('a list of strings, such as ["a", "b"]', lambda v: type(v) is list and all(type(i) is str for i in v)),
    "text": ("a string", lambda value: type(value) is str),
    "path": ("a path, as a string", lambda value: type(value) is str),
    "count": ("a whole number, 0 or more", lambda value: type(value) is int and value >= 0),
    "positive": ("a whole number, 1 or more", lambda value: type(value) is int and value > 0),
    "size": ("a number of GiB", lambda value: type(value) in (int, float) and 0 < value < float("inf")),
}


def _option(kind: str, default: object = None) -> Any:
    return field(default=default, metadata={"kind": kind})


@dataclass(frozen=True)
class Settings:
    targets: list[str] | None = _option("texts")
    out: Path | None = _option("path")
    jobs: int | None = _option("positive")
    checks: list[str] | None = _option("texts")
    device: str | None = _option("text")
    extra_cases: int = _option("count", DEFAULT_EXTRA_CASES)
    timeout: int = _option("positive", DEFAULT_SECONDS)
    memory: float | None = _option("size")
    template: Path | None = _option("path")
    inputs: Path | None = _option("path")
    keep: int | None = _option("positive")
    scheduler: str | None = _option("text")
    send: list[str] | None = _option("texts")
    #: Where the targets are looked for.
    folder: Path = field(default_factory=Path.cwd)

    @classmethod
    def read(cls, **given: Any) -> Self:
        """What is `given`, and not None, overrides the nearest pyproject.toml that has the table."""
        given = {name: v.resolve() if isinstance(v, Path) else v for name, v in given.items() if v is not None}
        for folder in (Path.cwd(), *Path.cwd().parents):
            if (table := _table(folder / "pyproject.toml")) is not None:
                home = folder if "targets" not in given else Path.cwd()
                return replace(cls(**_checked(table, folder / "pyproject.toml"), folder=home), **given)
        return cls(**given)


def _table(path: Path) -> Any:
    if not path.is_file():
        return None
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool", {}).get("notebook-harness")
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None


def _checked(table: dict[str, Any], path: Path) -> dict[str, Any]:
    kinds = {option.name.replace("_", "-"): option.metadata["kind"] for option in fields(Settings) if option.metadata}
    found = {}
    for key, value in table.items():
        if key not in kinds:
            raise unknown(f"setting in {path}:", key, kinds)
        wanted, fits = _WANTED[kinds[key]]
        if not fits(value):
            raise UsageError(f"{key} in {path} must be {wanted}; got {value!r}")
        found[key.replace("-", "_")] = path.parent / Path(value).expanduser() if kinds[key] == "path" else value
    return found
