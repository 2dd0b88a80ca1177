"""Digests of data and of Python code, for cache keys. Where it is unsure, a digest differs: that only costs time."""

import copyreg
import hashlib
import sys
import sysconfig
import types
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from notebook_harness.core.inputs import as_array

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def fingerprint(value: object) -> str:
    try:
        return _digest(value, {}).hex()
    except Exception:  # something has no content to go by, such as an open file
        return uuid.uuid4().hex


def _digest(value: Any, seen: dict[int, tuple[bytes, object]]) -> bytes:
    """`seen` keeps each value alive, so that its id stays its own."""
    if id(value) not in seen:
        seen[id(value)] = b"code that refers to itself", value
        parts = _parts(value)
        content = b"".join(_digest(part, seen) for part in parts) if isinstance(parts, list) else parts
        content = content.encode(errors="backslashreplace") if isinstance(content, str) else content
        seen[id(value)] = hashlib.sha256(f"{type(value).__name__} ".encode() + content).digest(), value
    return seen[id(value)][0]


def _parts(value: Any) -> list[Any] | str | bytes:
    """What a value's behaviour depends on. A repr won't do in general, since it may leave things out."""
    if isinstance(value, bytes | str):
        return value
    if isinstance(value, int | float | complex | np.dtype | None) or value is Ellipsis:
        return repr(value)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return [value.dtype, value.shape, value.strides, value.tobytes()]
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.MethodType | staticmethod | classmethod | property):
        return [getattr(value, name, None) for name in ("__func__", "__self__", "fget")]
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, type):
        own = {name: member for name, member in vars(value).items() if _is_behaviour(name, member)}
        return repr(value) if _is_installed(value) else [value.__bases__, own]
    if hasattr(value, "detach"):
        return [as_array(value)]
    # The recipe that `copy` rebuilds an object from, or the name of one that is a module's global.
    recipe = copyreg.dispatch_table.get(type(value), lambda thing: thing.__reduce_ex__(4))(value)
    if isinstance(recipe, str):
        return [recipe, getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in recipe]


def _function_parts(function: types.FunctionType) -> list[Any]:
    closure = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
    parts = [function.__code__, function.__defaults__, function.__kwdefaults__, closure]
    if _is_installed(function):
        return parts
    names = list(_names(function.__code__))
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    modules = [vars(v) for v in used.values() if isinstance(v, types.ModuleType) and not _is_installed(v)]
    return [*parts, used, [module[name] for module in modules for name in names if name in module]]


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_behaviour(name: str, member: object) -> bool:
    return isinstance(member, types.FunctionType) or not name.startswith(("__", "_abc_"))


def _is_installed(thing: Any) -> bool:
    """A library's code, as opposed to the user's. Ours is walked like the user's, wherever it is."""
    name = thing.__name__ if isinstance(thing, types.ModuleType) else thing.__module__ or ""
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return not name.startswith("notebook_harness") and (name in sys.builtin_module_names or file.startswith(_INSTALLED))
