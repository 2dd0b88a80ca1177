"""Rules: the restrictions, launch sizes and derived metrics that users state in terms of parameters."""

import functools
import math
import numbers
import re
from collections import UserDict
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

from notebook_harness.errors import UsageError, unknown

#: A constant, a Python expression such as "TILE * TILE <= 1024", or a function of a dictionary of the same names.
Rule = int | float | str | Callable[[Mapping[str, Any]], Any]
_FUNCTIONS = {name: getattr(math, name) for name in ("ceil", "floor", "log2", "sqrt")}


class Scope(UserDict[str, Any]):
    """The names that a rule may use. It notes which are read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.data = dict(values)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return self.data[name]


@functools.lru_cache(maxsize=256)
def _parsed(expression: str) -> tuple[CodeType, set[str]]:
    return compile(expression.strip(), "<rule>", "eval"), set(re.findall(r"\w+", expression))


def evaluate(rule: Any, scope: Mapping[str, Any], what: str) -> Any:
    """A tuple of rules gives a tuple."""
    if isinstance(rule, tuple | list):
        return tuple(evaluate(item, scope, what) for item in rule)
    try:
        if not isinstance(rule, str):
            return rule(scope) if callable(rule) else rule
        code, words = _parsed(rule)
        return eval(code, {**_FUNCTIONS, **{name: scope[name] for name in words if name in scope}})
    except Exception as error:
        missing = error.name if isinstance(error, NameError) else isinstance(error, KeyError) and error.args[0]
        if missing and missing not in scope:
            raise unknown(f"name in {what}:", missing, scope) from error
        raise UsageError(f"{what} raised {type(error).__name__}: {error}, with {spell(scope)}") from error


def sizes(rule: Any, scope: Mapping[str, Any], what: str) -> tuple[Any, ...]:
    """One to three numbers."""
    found = evaluate(rule, scope, what)
    listed = tuple(found) if isinstance(found, tuple | list) else (found,)
    if not (1 <= len(listed) <= 3 and all(isinstance(n, numbers.Real) and math.isfinite(n) for n in listed)):
        raise UsageError(f"{what} must give one to three numbers, but gives {found!r} with {spell(scope)}")
    return listed


def whole_sizes(rule: Any, scope: Mapping[str, Any], what: str) -> tuple[int, ...]:
    found = sizes(rule, scope, what)
    if any(size != int(size) for size in found):
        raise UsageError(f"{what} must give whole numbers, but gives {found} with {spell(scope)}. Round with ceil().")
    return tuple(map(int, found))


def spell(configuration: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in configuration.items())
