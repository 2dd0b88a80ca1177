"""Kernel arguments that depend on a parameter, and the names of the precisions."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from notebook_harness.errors import UsageError, unknown
from notebook_harness.numerics.floats import dtype_of

C_TYPES = {"float16": "__half", "bfloat16": "__nv_bfloat16", "float32": "float", "float64": "double"}
_SPELLINGS = {
    "float16": ("half", "f16", "float16", "__half", "khalf", 16),
    "bfloat16": ("bfloat16", "bf16", "kbfloat16", "__nv_bfloat16"),
    "float32": ("float", "single", "f32", "float32", "kfloat", 32),
    "float64": ("double", "f64", "float64", "kdouble", 64),
}
_DTYPES = {spelling: dtype for dtype, spellings in _SPELLINGS.items() for spelling in spellings}


def names_a_precision(value: object) -> bool:
    return isinstance(value, str) and value.lower() in _DTYPES


def precision_named(value: Any, parameter: str) -> str:
    """The NumPy name of the float type that a parameter's value stands for."""
    if found := _DTYPES.get(value.lower() if isinstance(value, str) else value):
        return found
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        if (name := dtype_of(str(value)).name) in C_TYPES:
            return name
    raise unknown(f"precision for {parameter}:", value, ("half", "bfloat16", "float", "double"))


@dataclass(frozen=True, eq=False)
class Tunable:
    """An argument that a parameter chooses: from a dictionary by its value, or through a function of its value."""

    parameter: str
    choices: Mapping[Any, Any] | Callable[[Any], Any]

    def __post_init__(self) -> None:
        if not isinstance(self.parameter, str) or not (isinstance(self.choices, Mapping) or callable(self.choices)):
            raise UsageError(
                'Tunable takes a parameter\'s name, then a dictionary or a function: Tunable("T", {0: a, 1: b})'
            )

    def choose(self, value: object) -> Any:
        if not isinstance(self.choices, Mapping):
            return self.choices(value)
        if value not in self.choices:
            listed = ", ".join(map(repr, self.choices)) or "none"
            raise UsageError(f"Tunable({self.parameter!r}) has no choice for {value!r}; it has: {listed}")
        return self.choices[value]


@dataclass(frozen=True, eq=False)
class TunablePrecision:
    """An array or a number, converted to the precision that a parameter names: half, bfloat16, float or double."""

    parameter: str
    value: Any

    def __post_init__(self) -> None:
        if not isinstance(self.parameter, str):
            raise UsageError('TunablePrecision takes a parameter\'s name, then an array: TunablePrecision("REAL", x)')
