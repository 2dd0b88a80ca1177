"""Finds the specs that a target names: a built-in layer, `file.py[:name]`, `package.module[:name]` or `model.onnx`."""

import importlib
import re
import sys
import types
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from notebook_harness.checks.evidence import describe_exception
from notebook_harness.checks.trial import Trial
from notebook_harness.core.spec import Spec
from notebook_harness.errors import UsageError, unknown
from notebook_harness.validation.models.spec import ModelSpec
from notebook_harness.validation.models.validate import check_call
from notebook_harness.validation.validate import selected_checks

_FILE = re.compile(r"(.*?\.py)(?::(.*))?", re.DOTALL)
_ONNX = re.compile(r"(.*?\.onnx)(?::(.+))?", re.DOTALL | re.IGNORECASE)
AnySpec = Spec | ModelSpec


class FailedImport(UsageError):
    """The target's own code raised."""


@dataclass(frozen=True)
class Target:
    #: Names this one spec, from the working folder.
    text: str
    spec: AnySpec
    built_in: bool = False

    @property
    def template(self) -> str:
        return "model.ipynb" if isinstance(self.spec, ModelSpec) else "layer.ipynb"

    @property
    def description(self) -> str:
        if isinstance(self.spec, ModelSpec):
            return "An ONNX model, node by node." if self.spec.is_onnx else "A torch model, layer by layer."
        return self.spec.subject.description()


def planned_checks(spec: AnySpec) -> list[str]:
    """Raises for any mistake that shows before the layer runs."""
    if isinstance(spec, ModelSpec):
        check_call(spec)
        return spec.selected_checks
    Trial(spec)
    return selected_checks(spec)


def with_inputs(texts: Sequence[str], inputs: Path | None) -> list[str]:
    """The targets, with an .npz file of example inputs for the ONNX models among them."""
    if inputs and not any(map(_ONNX.fullmatch, texts)):
        raise UsageError("--inputs gives example inputs to an ONNX model, but no target ends in .onnx")
    return [f"{found[1]}:{inputs}" if inputs and (found := _ONNX.fullmatch(text)) else text for text in texts]


def resolve_all(texts: Sequence[str]) -> list[Target]:
    """With no targets, every built-in layer."""
    from notebook_harness.layers import CATALOGUE

    return list({target.text: target for text in texts or CATALOGUE for target in resolve(text)}.values())


def resolve(text: str) -> list[Target]:
    if _FILE.fullmatch(text):
        return _specs_in(*import_home(text))
    if file := _ONNX.fullmatch(text):
        return [Target(text, ModelSpec(file[1], file[2]))]
    from notebook_harness.layers import CATALOGUE

    if text in CATALOGUE:
        return [Target(text, CATALOGUE[text].spec(), built_in=True)]
    home, _, name = text.partition(":")
    if (module := _import_module(home)) is None:
        forms = "file.py[:name], package.module[:name] or model.onnx"
        raise UsageError(f"{unknown('target', text, CATALOGUE)} Or give {forms}.")
    return _specs_in(module, home, name)


def import_home(text: str) -> tuple[types.ModuleType, str, str]:
    """The module that `file.py[:name]` or `package.module[:name]` names, then the text's two parts."""
    if file := _FILE.fullmatch(text):
        return _import_file(Path(file[1])), file[1], file[2] or ""
    home, _, name = text.partition(":")
    if (module := _import_module(home)) is None:
        raise UsageError(f"there is no module {home!r}. Give file.py[:name] or package.module[:name].")
    return module, home, name


def _failed_import(home: object, error: BaseException) -> UsageError:
    lines = describe_exception(error)
    lines = [f"SyntaxError: {error}"] if isinstance(error, SyntaxError) else lines
    return FailedImport(f"{home} failed to import: " + "\n  ".join(lines))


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
                item for item in (value if isinstance(value, list | tuple) else [value]) if isinstance(item, AnySpec)
            ]
        )
    }
    if not variables and {"model", "inputs"} <= vars(module).keys():
        variables = {"model": [ModelSpec(module.model, module.inputs)]}
    if not variables:
        raise UsageError(
            f'{home} has no spec. Add one at the top level: spec = nh.Spec(layer, [("batch", 64)]), '
            "or for a whole model, spec = nh.ModelSpec(model, inputs)"
        )
    names = _unique_names(variables)
    chosen = [spec for spec in names if not wanted or names[spec] == wanted] or variables.get(wanted or "")
    if not chosen:
        raise unknown(f"spec in {home}:", wanted, dict.fromkeys([*names.values(), *variables]))
    return [Target(f"{home}:{names[spec]}", replace(spec, name=names[spec])) for spec in chosen]


def _unique_names(variables: dict[str, list[AnySpec]]) -> dict[AnySpec, str]:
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
