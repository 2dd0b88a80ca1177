"""Finds the functions and classes of a spec that the user has since defined anew.

A spec holds the objects that it was made with. After a cell is edited and run again, it would still judge the old ones.
"""

import ast
import contextlib
import functools
import gc
import inspect
import linecache
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from notebook_harness.errors import UsageError
from notebook_harness.validation.frames import is_users

_MOST_OBJECTS = 200_000
_CONTAINERS = (dict, list, tuple, set, frozenset, functools.partial, types.CellType, types.SimpleNamespace, property)
_CONSTANTS = (bool, int, float, complex, str, bytes, type(None))


class StaleError(UsageError):
    """A spec holds code that has since been replaced."""


def refuse_stale(held: object, advice: str) -> None:
    """`held` is a spec, or whatever one will be made from."""
    if names := sorted({_name(old) for old in _definitions(held, through_globals=True) if _is_stale(old)}):
        outermost = [name for name in names if not any(name.startswith(f"{other}.") for other in names)]
        raise StaleError(f"this spec holds an earlier {', '.join(outermost)}, which has since been redefined. {advice}")


def _definitions(start: object, through_globals: bool) -> Iterator[Any]:
    """The user's functions and classes that `start` leads to. Of libraries' objects, only callables are entered."""
    pending, seen = [start], dict[int, object]()
    while pending and len(seen) < _MOST_OBJECTS:
        if isinstance(item := pending.pop(), _CONSTANTS) or id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, types.FunctionType):
            pending += [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__, vars(item)]
            if _is_users(item):
                yield item
                used = (name for code in _codes(item.__code__) for name in code.co_names if through_globals)
                pending += map(item.__globals__.get, used)
        elif isinstance(item, type):
            if _is_users(item):
                yield item
                pending += [*item.__bases__, *vars(item).values()]
        elif isinstance(item, (*_CONTAINERS, classmethod, staticmethod)) or callable(item) or _is_holder(type(item)):
            pending += [type(item), *gc.get_referents(item)]


def _is_holder(kind: type) -> bool:
    return str(kind.__module__).startswith("notebook_harness.") or _is_users(kind)


def _is_users(definition: Any) -> bool:
    if isinstance(definition, types.FunctionType):
        return _namespace(definition).get("__name__") == "__main__" or is_users(definition.__code__.co_filename)
    return definition.__module__ == "__main__" or is_users(_namespace(definition).get("__file__") or "<string>")


def _namespace(definition: Any) -> dict[str, Any]:
    if isinstance(definition, types.FunctionType):
        return definition.__globals__
    return getattr(sys.modules.get(str(definition.__module__)), "__dict__", {})


def _name(definition: Any) -> str:
    """A decorator can give a function another's name, but not its code."""
    if isinstance(definition, type):
        return definition.__qualname__
    if (code := definition.__code__).co_qualname == "<lambda>":
        assigned = (name for name, node in _statements_around(code) if isinstance(node, ast.Assign))
        return next(assigned, code.co_qualname)
    return code.co_qualname


def _statements_around(code: types.CodeType | None) -> list[tuple[str, ast.stmt]]:
    """The named definitions that hold this code, if it is from a cell. Unlike a file's, a cell's old text is kept."""
    entry = linecache.cache.get(code.co_filename, ()) if code else ()
    if code is None or len(entry) < 4 or entry[1] is not None:  # a file's entry has its time
        return []
    named = _named_statements("".join(entry[2]))
    return [(name, node) for name, node, lines in named if code.co_firstlineno in lines]


@functools.lru_cache(maxsize=64)
def _named_statements(cell: str) -> list[tuple[str, ast.stmt, range]]:
    found: list[tuple[str, ast.stmt, range]] = []
    with contextlib.suppress(SyntaxError, ValueError):
        nodes = list(ast.walk(ast.parse(cell)))
        lambdas = [node.lineno for node in nodes if isinstance(node, ast.Lambda)]  # code says only its line
        for node in nodes:
            match node:
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    start = min(part.lineno for part in (node, *node.decorator_list))
                    found.append((name, node, range(start, (node.end_lineno or start) + 1)))
                case ast.Assign(targets=[ast.Name(id=name)], value=ast.Lambda(lineno=start)) if (
                    lambdas.count(start) == 1
                ):
                    found.append((name, node, range(start, start + 1)))
    return found


def _is_written_alike(old: Any, new: Any) -> bool:
    """Decorators, and defaults or attributes that aren't constants, show only in the text."""
    first, second = (
        [ast.dump(node) for name, node in _statements_around(_code_of(item)) if name == _name(item).rpartition(".")[2]]
        for item in (old, new)
    )
    return not (first and second) or first == second


def _is_stale(old: Any) -> bool:
    name = _name(old)
    now = [*_definitions(_namespace(old).get(name.partition(".")[0]), through_globals=False)]
    if isinstance(old, type):
        namesakes = [new for new in now if isinstance(new, type) and _name(new) == name]
    elif "<locals>" in name:  # what its factory would make now
        codes = (code for new in now if not isinstance(new, type) for code in _codes(new.__code__))
        return _has_changed(old.__code__, [c for c in codes if c.co_qualname == name]) or _was_edited(old.__code__)
    else:
        namesakes = [new for new in now if not isinstance(new, type) and _name(new) == name]
    return _has_changed(old, namesakes) or (not isinstance(old, type) and _was_edited(old.__code__))


def _has_changed(old: Any, namesakes: list[Any]) -> bool:
    def is_alike(new: Any) -> bool:
        return _content(old) == _content(new) and (isinstance(old, types.CodeType) or _is_written_alike(old, new))

    return bool(namesakes) and not any(is_alike(new) or _side_by_side(old, new) for new in namesakes)


def _side_by_side(old: Any, new: Any) -> bool:
    """Both come from one run of one cell or script, as in a loop, so the first was meant to be kept."""
    first, second = _code_of(old), _code_of(new)
    if first is None or second is None or first.co_filename != second.co_filename or first.co_filename == "<string>":
        return False
    return first is second or first.co_firstlineno != second.co_firstlineno


def _code_of(definition: Any) -> types.CodeType | None:
    if isinstance(definition, type):
        codes = (_code_of(member) for member in vars(definition).values() if not isinstance(member, type))
        return next((code for code in codes if code and code.co_filename != "<string>"), None)
    code = getattr(getattr(definition, "__func__", definition), "__code__", definition)
    return code if isinstance(code, types.CodeType) else None


def _content(item: Any) -> object:
    """What decides how it behaves, apart from where it was written."""
    if isinstance(item, types.CodeType):
        return item.co_code, item.co_names, item.co_varnames, _content(item.co_consts)
    if isinstance(item, types.FunctionType):
        return _content((item.__code__, item.__defaults__, tuple((item.__kwdefaults__ or {}).items())))
    if isinstance(item, classmethod | staticmethod | property):
        return _content(item.fget if isinstance(item, property) else item.__func__)
    if isinstance(item, type):
        own = {n: m for n, m in vars(item).items() if inspect.isfunction(m) or not n.startswith(("__", "_abc_"))}
        members = {name: member.__name__ if isinstance(member, type) else member for name, member in own.items()}
        return [base.__name__ for base in item.__bases__], _content(tuple(members.items())) if _is_users(item) else ()
    if isinstance(item, tuple | list):
        return [*map(_content, item)]
    return repr(item) if isinstance(item, _CONSTANTS) else item if isinstance(item, frozenset) else type(item).__name__


def _was_edited(code: types.CodeType) -> bool:
    """In its file, since this process began. An untouched file isn't compared: import hooks rewrite code."""
    import psutil

    path = Path(code.co_filename)
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        if path.stat().st_ctime > psutil.Process().create_time() and "@pytest_ar" not in code.co_names:
            saved = [new for new in _saved_codes(path.read_bytes()) if new.co_qualname == code.co_qualname]
            return bool(saved) and _content(code) not in map(_content, saved)
    return False


@functools.lru_cache(maxsize=16)
def _saved_codes(source: bytes) -> list[types.CodeType]:
    return [*_codes(compile(source, "", "exec", dont_inherit=True))]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)
