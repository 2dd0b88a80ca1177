"""The exceptions that the checks tell apart, and help with misspelt names."""

import dataclasses
import difflib
import os
from collections.abc import Iterable
from typing import Any, Self


class UsageError(ValueError, TypeError):
    """A mistake in the call, as opposed to a fault in the layer."""


class IncompleteError(RuntimeError):
    """The harness could not do its part, so nothing is known about the layer."""


def unknown(kind: str, name: object, valid: Iterable[str]) -> UsageError:
    """The error for a name that isn't one of `valid`, with the nearest that is."""
    names = list(valid)
    nearest = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    choices = f"Choose from: {', '.join(names)}." if names else "There are none."
    return UsageError(f"unknown {kind} {name!r}.{hint} {choices}")


def positive_setting(variable: str, default: int) -> int:
    """A limit that an environment variable can change."""
    text = os.environ.get(variable, "").strip() or str(default)
    if not text.isdecimal() or not int(text):
        raise UsageError(f"{variable} must be a whole number, 1 or more; got {text!r}")
    return int(text)


class WithOptions:
    """A base for dataclasses that users fill by keyword: a misspelt option gets the nearest valid one."""

    def __new__(cls, *_: Any, **options: Any) -> Self:
        valid = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
        for option in options:
            if option not in valid:
                raise unknown("option", option, valid)
        return super().__new__(cls)
