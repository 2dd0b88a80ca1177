"""Planted faults, each with a clean twin. A builder takes `faulty`, and gives a spec."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import notebook_harness as nh

ROWS = [("batch", "n")]


@dataclass(frozen=True)
class Planted:
    name: str
    check: str
    #: A regular expression that the diagnosis must match.
    says: str
    build: Callable[[bool], nh.Spec]


_PLANTED: list[Planted] = []
_RIGHT: dict[str, Callable[[], nh.Spec]] = {}


def planted(check, says):
    def add(build):
        _PLANTED.append(Planted(build.__name__, check, says, build))
        return build

    return add


def right(build):
    """Marks correct code that other tools fail. It must be ok with no option set."""
    _RIGHT[build.__name__] = build
    return build


def _load():
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("test_"):
            importlib.import_module(f"{__name__}.{module.name}")


def all_planted():
    _load()
    return list(_PLANTED)


def all_right():
    _load()
    return dict(_RIGHT)
