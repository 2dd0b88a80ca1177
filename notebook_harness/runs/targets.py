"""Finds the specs that a target names: a built-in layer, `file.py[:name]` or `package.module[:name]`."""

import importlib
import re
import sys
import types
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from notebook_harness.checks.evidence import describe_exception
from notebook_harness.core.spec import Spec
from notebook_harness.errors import UsageError, unknown

_FILE = re.compile(r"(.*?\.py)(?::(.*))?", re.DOTALL)


@dataclass(frozen=True)
class Target:
    #: Names this one spec, from the working folder.
    text: str
    spec: Spec
    built_in: bool = False


def resolve_all(texts: Sequence[str]) -> list[Target]:
    """With no targets, every built-in layer."""
    from notebook_harness.layers import CATALOGUE

    return list({target.text: target for text in texts or CATALOGUE for target in resolve(text)}.values())


def resolve(text: str) -> list[Target]:
    if file := _FILE.fullmatch(text):
        home, name = file.groups()
        return _specs_in(_import_file(Path(home)), home, name)
    from notebook_harness.layers import CATALOGUE

    if text in CATALOGUE:
        return [Target(text, CATALOGUE[text].spec(), built_in=True)]
    home, _, name = text.partition(":")
    if (module := _import_module(home)) is None:
        raise UsageError(f"{unknown('target', text, CATALOGUE)} Or give file.py[:name] or package.module[:name].")
    return _specs_in(module, home, name)


def _failed_import(home: object, error: BaseException) -> UsageError:
    lines = describe_exception(error)
    lines = [f"SyntaxError: {error}"] if isinstance(error, SyntaxError) else lines
    return UsageError(f"{home} failed to import: " + "\n  ".join(lines))


def _import_file(path: Path) -> types.ModuleType:
    """Runs the file afresh each time, with its folder importable, as `python file.py` would have it."""
    if not path.is_file():
        raise unknown("file", str(path), sorted(str(sibling) for sibling in path.parent.glob("*.py")))
    module = types.ModuleType(f"_notebook_harness_target_{path.stem}")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module  # dataclasses look their module up
    _make_importable(path.resolve().parent)
    try:
        exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise _failed_import(path, error) from error
    return module


def _import_module(name: str) -> types.ModuleType | None:
    if not all(part.isidentifier() for part in name.split(".")):
        return None
    _make_importable(Path.cwd())
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            return None
        raise _failed_import(name, error) from error


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _specs_in(module: types.ModuleType, home: str, wanted: str | None) -> list[Target]:
    variables = {
        name: specs
        for name, value in vars(module).items()
        if (
            specs := [
                item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, Spec)
            ]
        )
    }
    if not variables:
        raise UsageError(f'{home} has no spec. Add one at the top level: spec = nh.Spec(layer, [("batch", 64)])')
    names = _unique_names(variables)
    chosen = [spec for spec in names if not wanted or names[spec] == wanted] or variables.get(wanted or "")
    if not chosen:
        raise unknown(f"spec in {home}:", wanted, dict.fromkeys([*names.values(), *variables]))
    return [Target(f"{home}:{names[spec]}", replace(spec, name=names[spec])) for spec in chosen]


def _unique_names(variables: dict[str, list[Spec]]) -> dict[Spec, str]:
    """A spec goes by its own name. Where several share one, by its variable's, or else with a number."""
    alone = {specs[0]: name for name, specs in reversed(variables.items()) if len(specs) == 1}
    specs = list(dict.fromkeys(spec for listed in variables.values() for spec in listed))
    titles, names = Counter(spec.title for spec in specs), {}
    for spec in specs:
        base = alone.get(spec, spec.title) if titles[spec.title] > 1 and not spec.name else spec.title
        name, copies = base, 1
        while name in names:
            copies += 1
            name = f"{base}-{copies}"
        names[name] = spec
    return {spec: name for name, spec in names.items()}
