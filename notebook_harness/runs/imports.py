"""Gives each target its own neighbours: `import model` in a/specs.py and in b/specs.py are two modules.

Python keeps one module of each name for the whole process, so a target's are put in place only while its code runs.
"""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import FunctionType, ModuleType

from notebook_harness.cuda.compile.stamps import Stamp
from notebook_harness.validation.frames import is_users

#: Starts the name of the module that a target's file is run as.
TARGET_PREFIX = "_notebook_harness_target_"
Modules = dict[str, ModuleType]
_one_at_a_time = threading.RLock()


class Neighbours:
    """The folders that a target imports from, and those of the user's modules that only it can see."""

    def __init__(self, folders: tuple[str, ...]) -> None:
        self._home, self._folders = folders[0], list(folders)
        self._private: Modules = {}
        self._stamps: dict[str, Stamp] = {}

    def forget_edited(self) -> None:
        """One module may hold what it took from another, so after any edit all are imported again."""
        if any(stamp.is_stale() for stamp in self._stamps.values()):
            for name, stamp in self._stamps.items():
                if _file(sys.modules.get(name)) == str(stamp.path):
                    del sys.modules[name]
                with contextlib.suppress(OSError):  # bytecode goes by the file's size, and its time in whole seconds
                    Path(importlib.util.cache_from_source(str(stamp.path))).unlink()
            self._private, self._stamps = {}, {}
        importlib.invalidate_caches()

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        with _one_at_a_time:
            path, hidden = list(sys.path), _take(self._namesakes())
            before = set(sys.modules)
            sys.path[:0] = self._folders
            sys.modules.update(self._private)
            try:
                yield
            finally:
                added = [folder for folder in sys.path if folder in self._folders or folder not in path]
                self._folders = list(dict.fromkeys(folder for folder in added if is_users(str(folder))))
                sys.path[:] = path + [folder for folder in added if folder not in (*self._folders, *path)]
                self._put_away({n: m for n, m in sys.modules.copy().items() if n not in before and _is_users(n, m)})
                sys.modules.update(hidden)

    def _namesakes(self) -> set[str]:
        """The modules that are imported already, but aren't those that this target means by their names."""
        names = {_top(name) for name in self._private}
        with contextlib.suppress(OSError):
            for name in {entry.name.partition(".")[0] for entry in Path(self._home).iterdir()} & sys.modules.keys():
                beside = PathFinder.find_spec(name, [self._home])
                if beside and _is_users(name, sys.modules[name]) and not _is_same(beside.origin, sys.modules[name]):
                    names |= {name} if beside.origin or not _file(sys.modules[name]) else set()
        return names

    def _put_away(self, new: Modules) -> None:
        """A module that anyone would find stays imported, unless it holds something of one that they wouldn't."""
        for name, module in new.items():
            if name not in self._stamps and (file := _file(module)) and file.endswith(".py"):
                self._stamps[name] = Stamp(Path(file))
        private = {name for name, module in new.items() if "." not in name and not _is_found(name, module)}
        while holders := {_top(n) for n, m in new.items() if _top(n) not in private and private & _origins(m)}:
            private |= holders
        self._private = _take(private & new.keys())


@functools.cache
def neighbours(*folders: str) -> Neighbours:
    """The first folder is the target's own."""
    return Neighbours(folders)


def _top(name: str) -> str:
    return name.partition(".")[0]


def _take(tops: Iterable[str]) -> Modules:
    wanted = set(tops)
    return {name: sys.modules.pop(name) for name in list(sys.modules) if _top(name) in wanted}


def _file(module: object) -> str | None:
    file = getattr(module, "__dict__", {}).get("__file__")
    return file if isinstance(file, str) else None


def _is_users(name: str, module: object) -> bool:
    if name.startswith((TARGET_PREFIX, "notebook_harness", "__")):
        return False
    spec = getattr(module, "__dict__", {}).get("__spec__")
    if spec is None or spec.name != name:  # made by some program, and not by an import
        return False
    place = spec.origin if spec.has_location else next(iter(getattr(module, "__path__", ())), None)
    return place is not None and is_users(place)


def _is_same(origin: str | None, module: ModuleType) -> bool:
    file = _file(module)
    return origin is not None and file is not None and os.path.realpath(origin) == os.path.realpath(file)


def _is_found(name: str, module: ModuleType) -> bool:
    """By an import from outside the target. A folder with no `__init__.py` can't say, so it counts as private."""
    specs = (finder.find_spec(name, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return _is_same(getattr(next(filter(None, specs), None), "origin", None), module)


def _origins(module: ModuleType) -> set[str]:
    """The packages that its variables come from."""
    named = (v if isinstance(v, ModuleType | FunctionType | type) else type(v) for v in list(vars(module).values()))
    return {_top(str(item.__name__ if isinstance(item, ModuleType) else item.__module__)) for item in named}
