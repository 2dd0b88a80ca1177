"""`nh.Tuning`: what to tune."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cached_property
from typing import Any

from notebook_harness.core.spec import Spec
from notebook_harness.cuda.compile import signature
from notebook_harness.cuda.kernel import Kernel
from notebook_harness.errors import UsageError, WithOptions, unknown
from notebook_harness.tuning import space
from notebook_harness.tuning.observers import AccuracyObserver, OutputObserver
from notebook_harness.tuning.rules import Rule

ERROR = "error"


@dataclass(frozen=True, eq=False)
class Tuning(WithOptions):
    """A kernel, its arguments, the parameters' values and the options. docs/tuning.md describes each."""

    kernel: Kernel
    arguments: Sequence[Any] | Mapping[str, Any]
    parameters: Mapping[str, Any]
    _: KW_ONLY
    expected: Mapping[str, Any] | Sequence[Any] = ()
    block: Rule | Sequence[Rule] | None = None
    grid: Rule | Sequence[Rule] | None = None
    size: Rule | Sequence[Rule] | None = None
    shared: Rule = 0
    variables: Mapping[str, Any] = field(default_factory=dict)
    restrictions: Sequence[Rule] = ()
    metric: str | Callable[..., float] = "rmse"
    budget: float | Mapping[str, float] | None = None
    observers: Sequence[OutputObserver] = ()
    derived: Mapping[str, Rule] = field(default_factory=dict)
    precision: str | Callable[[Mapping[str, Any]], str | None] | None = None
    tolerance: float = 1.0
    shapes: Mapping[str, Any] = field(default_factory=dict)
    validation: bool | Mapping[str, Any] | Callable[[space.Configuration], Spec] = True
    sample: int | None = None
    seconds: float | None = None
    seed: int = 0
    repeats: int = 7
    cache: bool | str | os.PathLike[str] = True
    name: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.kernel, Kernel):
            raise UsageError(f"the kernel must be an nh.Kernel(path, name); got {type(self.kernel).__name__}")
        for option in ("restrictions", "observers"):
            if not isinstance(value := getattr(self, option), list | tuple):
                object.__setattr__(self, option, [] if value is None else [value])
        object.__setattr__(self, "parameters", space.checked_parameters(self.parameters))
        for derived in ("named_arguments", "named_expected", "limits", "all_observers"):
            getattr(self, derived)  # each raises for a mistake, which should show at once
        self._check_options()

    def _check_options(self) -> None:
        if self.block is None or (self.grid is None) == (self.size is None):
            raise UsageError(
                'a launch needs block=, and either grid= or size= (threads in all), as in block="THREADS", size="n"'
            )
        for option, least in (("sample", 1), ("repeats", 1), ("seed", 0)):
            value = getattr(self, option)
            if not (isinstance(value, numbers.Integral) and int(value) >= least) and (option, value) != (
                "sample",
                None,
            ):
                raise UsageError(f"{option} must be an integer, {least} or more; got {value!r}")
        for option in ("seconds", "tolerance"):
            value = getattr(self, option)
            if not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf) and (option, value) != (
                "seconds",
                None,
            ):
                raise UsageError(f"{option} must be a positive number; got {value!r}")
        for option in ("variables", "derived", "shapes"):
            if not isinstance(getattr(self, option), Mapping):
                raise UsageError(f"{option} must be a dictionary, by name")
        if not (isinstance(self.validation, bool | Mapping) or callable(self.validation)):
            raise UsageError("validation is False, a dictionary of nh.Spec's options, or a function that gives a Spec")
        for option in self.validation if isinstance(self.validation, Mapping) else ():
            if option not in (valid := [f.name for f in fields(Spec) if f.name != "layer"]):
                raise unknown("option in validation:", option, valid)
        if not isinstance(self.cache, bool | str | os.PathLike):
            raise UsageError(f"cache is a file's path, True for the default file, or False; got {self.cache!r}")

    @property
    def kernel_name(self) -> str:
        return self.kernel.source.name.partition("<")[0].split("::")[-1].strip()

    @property
    def title(self) -> str:
        return str(self.name or self.kernel_name)

    @cached_property
    def named_arguments(self) -> dict[str, Any]:
        """In the kernel's order. A list takes its names from the kernel's declaration."""
        if not isinstance(self.arguments, Mapping | list | tuple):
            raise UsageError("arguments must be a list with an item per kernel argument, or a dictionary")
        texts, _ = self.kernel.source.read()
        kernels = signature.declared_kernels("\n".join(texts.values()))
        declared = kernels.get(self.kernel_name, [])
        if isinstance(self.arguments, Mapping):
            order = declared if set(declared) == set(self.arguments) else self.arguments
            return {name: self.arguments[name] for name in order}
        if len(set(declared)) != len(self.arguments):
            problem = f"{self.kernel_name}({', '.join(declared)}) was given {len(self.arguments)} argument(s)."
            if self.kernel_name not in kernels:
                problem = str(unknown("kernel", self.kernel_name, kernels))
            raise UsageError(f"{problem} If macros hide the declaration, pass the arguments as a dictionary, in order.")
        return dict(zip(declared, self.arguments, strict=True))

    @cached_property
    def named_expected(self) -> dict[str, Any]:
        names = list(self.named_arguments)
        if isinstance(self.expected, list | tuple) and len(self.expected) == len(names):
            given = dict(zip(names, self.expected, strict=True))
        else:
            given = dict(self.expected) if isinstance(self.expected, Mapping) else {}
        for name in given:
            if name not in names:
                raise unknown("argument in expected:", name, names)
        if not (found := {name: value for name, value in given.items() if value is not None}):
            raise UsageError(
                "every configuration is verified, so expected= must give an array or a function for an output, "
                'as in expected={"y": lambda x: 2 * x}'
            )
        return found

    @cached_property
    def limits(self) -> dict[str, float]:
        """The budget, by column."""
        given = self.budget if isinstance(self.budget, Mapping) else {} if self.budget is None else {ERROR: self.budget}
        if not all(isinstance(limit, numbers.Real) and not math.isnan(limit) for limit in given.values()):
            raise UsageError(f"budget is the largest error allowed, or a dictionary by column; got {self.budget!r}")
        return {column: float(limit) for column, limit in given.items()}

    @cached_property
    def all_observers(self) -> list[OutputObserver]:
        for observer in self.observers:
            if not isinstance(observer, OutputObserver):
                raise UsageError(f"an observer must be an instance of an nh.OutputObserver; got {observer!r}")
        return [AccuracyObserver(self.metric, ERROR), *self.observers]
