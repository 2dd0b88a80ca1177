"""Finds the specs, or the tunings, among a module's variables, however they are nested."""

import dataclasses
import functools
import gc
import inspect
import itertools
import sys
import types
from collections import UserList, deque
from collections.abc import Iterator, Mapping
from typing import Any, get_args

import numpy as np

from notebook_harness.errors import UsageError
from notebook_harness.validation.frames import is_users

_MOST_GENERATED = 100_000
_is_users = functools.cache(is_users)
_HOLDERS = (dict, set, frozenset, functools.partial, types.CellType, types.MethodType, classmethod, staticmethod)
_SEQUENCES: tuple[type[Any], ...] = (list, tuple, deque, UserList, type({}.values()), type({}.keys()))


def collect(module: types.ModuleType, kind: Any) -> dict[str, list[Any]]:
    """By variable, and then by any other name that holds some: a dictionary's key, or an attribute."""
    found: dict[str, list[Any]] = {}
    inner: dict[str, list[Any]] = {}
    for variable, value in list(vars(module).items()):
        if variable.startswith("__"):
            continue
        vars(module)[variable] = _unrolled(value, kind, module.__name__)
        for key, item in _within(vars(module)[variable], kind, module.__name__):
            found.setdefault(variable, []).append(item)
            if key:
                inner.setdefault(key, []).append(item)
    return found | {key: items for key, items in inner.items() if key not in found}


def _unrolled(value: Any, kind: Any, home: str) -> Any:
    """What to put in an iterator's place: a list if its first item is wanted, or else its items again."""
    is_expression = inspect.isgenerator(value) and value.__name__ == "<genexpr>"
    is_transform = is_expression or isinstance(value, map | filter | itertools.chain)
    if not is_transform and not (_is_iterator(type(value)) and _may_give(value, kind, home)):
        return value
    first = list(itertools.islice(value, 1))
    if not any(_within(first, kind, home)):
        return itertools.chain(first, value)
    if len(items := [*first, *itertools.islice(value, _MOST_GENERATED)]) > _MOST_GENERATED:
        raise UsageError(f"an iterator gives more than {_MOST_GENERATED:,} specs. Make it a list of those to run.")
    return items


def _is_iterator(kind: type) -> bool:
    """Of Python's own, which do nothing else. A file or a data loader is left alone."""
    return kind.__module__ in ("builtins", "itertools") and hasattr(kind, "__next__")


def _may_give(iterator: Any, kind: Any, home: str) -> bool:
    """Whether it leads to a wanted object, or to code that makes one. One that gives data must not lose an item."""
    makers = get_args(kind) or (kind,)
    pending, seen = [iterator], dict[int, Any]()
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, kind) or any(item is maker for maker in makers):
            return True
        if isinstance(item, types.FunctionType):
            if _is_users(item.__code__.co_filename):
                pending += [item.__closure__, item.__defaults__, *_named_in(item.__code__, item.__globals__)]
        elif _is_iterator(type(item)) or isinstance(item, (*_HOLDERS, *_SEQUENCES)):
            pending += gc.get_referents(item)
        else:
            pending += [part for _, part in _attributes(item, home)] + (
                [type(item)] if _is_users_class(type(item)) else []
            )
    return False


def _named_in(code: types.CodeType, variables: dict[str, Any]) -> Iterator[Any]:
    """The globals that it uses, and what it may take from those that are modules, as in `nh.Spec`."""
    for value in map(variables.get, code.co_names):
        yield from (getattr(value, name, None) for name in code.co_names) if inspect.ismodule(value) else [value]
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _named_in(constant, variables)


def _is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return isinstance(file, str) and _is_users(file) and not kind.__module__.startswith("notebook_harness.")


def _attributes(item: Any, home: str) -> list[tuple[str, Any]]:
    own = home == (item if isinstance(item, type) else type(item)).__module__
    if not (own or isinstance(item, types.SimpleNamespace) or _is_users_class(type(item))):
        return []
    fields = dataclasses.fields(item) if dataclasses.is_dataclass(item) else ()  # with slots, it has no __dict__
    named = {field.name: getattr(item, field.name, None) for field in fields} | dict(getattr(item, "__dict__", {}))
    return [(name, part) for name, part in named.items() if not name.startswith("__")]


def _within(value: Any, kind: Any, home: str) -> Iterator[tuple[str, Any]]:
    """Each one with its nearest key, in an order that is the same in every process."""
    pending, seen = [("", value)], set()
    while pending:
        key, item = pending.pop()
        if isinstance(item, kind):
            yield key, item
        elif not isinstance(item, str | int | float) and id(item) not in seen:
            seen.add(id(item))
            pending += reversed(_parts(key, item, kind, home))


def _parts(key: str, item: Any, kind: Any, home: str) -> list[tuple[str, Any]]:
    attributes = _attributes(item, home)
    if type(item) in (dict, list):
        for place, part in list(item.items() if isinstance(item, dict) else enumerate(item)):
            if (unrolled := _unrolled(part, kind, home)) is not part:
                item[place] = unrolled
    if isinstance(item, type({}.items())):
        item = dict(item)
    # Other mappings, such as an open .npz file, may do work to give their values.
    if isinstance(item, dict | types.MappingProxyType) or (
        isinstance(item, Mapping) and type(item).__module__ == "collections"
    ):
        values = [(name if isinstance(name, str) else key, part) for name, part in item.items()]
        return [(key, name) for name in item] + values + attributes
    if isinstance(item, set | frozenset):
        titles = [part.title for part in item if isinstance(part, kind)]
        if len(set(titles)) < len(titles):
            raise UsageError("a set has no order, so its specs can't be told apart. Give each a name=, or use a list.")
        return [(key, part) for part in sorted(item, key=lambda part: part.title if isinstance(part, kind) else "")]
    if isinstance(item, np.ndarray) and item.dtype == object:
        item = list(item.flat)
    if isinstance(item, _SEQUENCES):
        return [(key, part) for part in item] + attributes
    return attributes


def flattened(items: Any) -> list[Any]:
    """What lists, tuples and dictionaries hold, however they are nested."""
    if not isinstance(items, list | tuple | dict):
        return [items]
    return [leaf for item in (items.values() if isinstance(items, dict) else items) for leaf in flattened(item)]
