"""Tells a record that was read whole from one whose file was valid JSON, but damaged."""

import dataclasses
import functools
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")
#: What reading a damaged file can raise, from its bytes to its record.
DAMAGE = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
_hints: Any = functools.cache(typing.get_type_hints)


def well_typed(record: T) -> T:
    """Raises TypeError unless each field of this dataclass, and of those in it, has its declared type."""
    _check(record, type(record), type(record).__name__)
    return record


def _check(value: Any, hint: Any, name: str) -> None:
    kind, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (types.UnionType, typing.Union):
        if value is not None:
            _check(value, inner[0], name)
    elif hint is not Any and not isinstance(value, (int, float) if kind is float else kind):
        raise TypeError(f"{name} is {type(value).__name__}, not {kind.__name__}")
    elif dataclasses.is_dataclass(value):
        for field, field_hint in _hints(type(value)).items():
            _check(getattr(value, field), field_hint, field)
    elif kind is dict and inner:
        for item in value.values():
            _check(item, inner[1], f"an item of {name}")
    elif (kind is list and inner) or (kind is tuple and inner[1:] == (...,)):
        for item in value:
            _check(item, inner[0], f"an item of {name}")
