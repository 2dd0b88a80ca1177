"""Finds the specs, or the tunings, among a module's variables, however they are nested."""

import itertools
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from notebook_harness.errors import UsageError

_MOST_GENERATED = 100_000


def collect(module: types.ModuleType, kind: Any) -> dict[str, list[Any]]:
    """By variable, and then by any other name that holds some: a dictionary's key, or an attribute."""
    found: dict[str, list[Any]] = {}
    inner: dict[str, list[Any]] = {}
    for variable, value in list(vars(module).items()):
        if variable.startswith("__"):
            continue
        for key, item in _within(_unrolled(module, variable, value, kind), kind, module.__name__):
            found.setdefault(variable, []).append(item)
            if key:
                inner.setdefault(key, []).append(item)
    return found | {key: items for key, items in inner.items() if key not in found}


def _unrolled(module: types.ModuleType, variable: str, value: Any, kind: Any) -> Any:
    """A generator expression's or a map's items, if the first is wanted. Any other is given that item back."""
    if not isinstance(value, map | filter | itertools.chain) and not (
        isinstance(value, types.GeneratorType) and value.__name__ == "<genexpr>"
    ):
        return value
    first = list(itertools.islice(value, 1))
    if not any(_within(first, kind, module.__name__)):
        setattr(module, variable, itertools.chain(first, value))
        return None
    setattr(module, variable, items := [*first, *itertools.islice(value, _MOST_GENERATED)])
    if len(items) > _MOST_GENERATED:
        raise UsageError(f"{variable} gives more than {_MOST_GENERATED:,} items. Make it a list of those to run.")
    return items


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
    if isinstance(item, types.SimpleNamespace) or home == (item if isinstance(item, type) else type(item)).__module__:
        attributes = [(n, part) for n, part in getattr(item, "__dict__", {}).items() if not n.startswith("__")]
    else:
        attributes = []
    # Other mappings, such as an open .npz file, may do work to give their values.
    if isinstance(item, dict | types.MappingProxyType) or (
        isinstance(item, Mapping) and type(item).__module__ == "collections"
    ):
        return [(name if isinstance(name, str) else key, part) for name, part in item.items()] + attributes
    if isinstance(item, set | frozenset):
        titles = [part.title for part in item if isinstance(part, kind)]
        if len(set(titles)) < len(titles):
            raise UsageError("a set has no order, so its specs can't be told apart. Give each a name=, or use a list.")
        return [(key, part) for part in sorted(item, key=lambda part: part.title if isinstance(part, kind) else "")]
    if isinstance(item, list | tuple | deque | type({}.values())):
        return [(key, part) for part in item] + attributes
    return attributes


def flattened(items: Any) -> list[Any]:
    """What lists, tuples and dictionaries hold, however they are nested."""
    if not isinstance(items, list | tuple | dict):
        return [items]
    return [leaf for item in (items.values() if isinstance(items, dict) else items) for leaf in flattened(item)]
