"""Digests of data and of Python code, for cache keys. Where it is unsure, a digest differs: that only costs time."""

import functools
import hashlib
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def fingerprint(value: object) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(value, {}):
        digest.update(
            hashlib.sha256(piece.encode(errors="backslashreplace") if isinstance(piece, str) else piece).digest()
        )
    return digest.hexdigest()


def _pieces(value: Any, open_: dict[int, object]) -> Iterator[str | bytes]:
    """`open_` holds the containers that the walk is inside, since code often refers to itself."""
    yield type(value).__name__
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield f"{value.dtype} {value.shape} {value.strides}"
        yield value.tobytes()
    elif id(value) in open_:
        yield f"cycle {list(open_).index(id(value))}"
    elif (parts := _parts(value)) is None:
        yield value.__name__ if isinstance(value, types.ModuleType) else repr(value)
    else:
        yield str(len(parts))
        for part in parts:
            yield from _pieces(part, {**open_, id(value): value})


def _parts(value: Any) -> list[Any] | None:
    """What a value's behaviour depends on; None where its repr says that."""
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple | np.ndarray):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod | property | functools.partial):
        return [getattr(value, name, None) for name in ("__func__", "fget", "func", "args", "keywords")]
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if isinstance(value, type):
        own = {name: member for name, member in vars(value).items() if _is_behaviour(name, member)}
        return None if _is_installed(value) else [value.__bases__, own]
    if hasattr(value, "detach") and hasattr(value, "double"):  # a tensor's repr leaves values out
        return [value.detach().double().cpu().numpy()]
    if isinstance(value, types.ModuleType) or not hasattr(value, "__dict__") or _is_installed(type(value)):
        return None
    return [type(value), vars(value)]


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
