"""`nh.Spec`: what to validate."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from notebook_harness.core import nests
from notebook_harness.core.case import Case
from notebook_harness.core.function import as_layer
from notebook_harness.core.inputs import BATCH, Input, Sizes, as_dtype, as_input, is_input
from notebook_harness.core.layer import Layer
from notebook_harness.core.pairs import Pair, as_pair
from notebook_harness.errors import UsageError, WithOptions, unknown
from notebook_harness.numerics.floats import FLOAT_TYPES, PRECISIONS, is_float, is_quantised


def input_name(key: int | str, *within: object) -> str:
    """What messages call an input, from its position or its keyword, and its place in a nest."""
    return (f"input {key}" if str(key)[:1].isdigit() else f"input {key!r}") + "".join(f"[{k!r}]" for k in within)


def check_switch(option: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise UsageError(f"{option} must be True or False; got {value!r}")


def settle_sequence_options(spec: Any) -> None:
    """Raises unless `causal` and `padding` are names or integers, and makes NumPy's integers plain ones."""
    for option, meaning in (("causal", "a size's name, or an axis"), ("padding", "an input's name or position")):
        if isinstance(value := getattr(spec, option), numbers.Integral) and not isinstance(value, bool):
            object.__setattr__(spec, option, int(value))
        elif not isinstance(value, str | None):
            raise UsageError(f"{option} must be {meaning}; got {value!r}")


class UnderAutocast(str):
    """A `precision` that nobody declared: autocast was seen to compute in it."""


@dataclass(frozen=True)
class Known:
    """A known failure, narrowed to the cases that `when(case)` accepts, or to messages that `match`."""

    reason: str
    when: Callable[[Case], bool] | None = None
    match: str | None = None

    def covers(self, case: Case | None, message: str) -> bool:
        if self.when and not (case and self.when(case)):
            return False
        if self.match is None or self.match in message:
            return True
        try:
            return bool(re.search(self.match, message))
        except re.error:  # plain text, such as "at [0"
            return False


@dataclass(frozen=True, eq=False)
class Spec(WithOptions):
    """A layer, its inputs and the options. docs/specs.md describes each."""

    layer: Any
    inputs: Sequence[Any] | Mapping[str, Any]
    _: KW_ONLY
    reference: Any = None
    name: str | None = None
    dims: Mapping[str, Iterable[int] | int] = field(default_factory=dict)
    where: Callable[[Sizes], bool] | None = None
    dtypes: Sequence[Any] | None = None
    precision: str | None = None
    tolerance: float = 1.0
    bitwise: bool = False
    batched: bool = True
    #: No output depends on a later position of this axis: a size's name, or an axis of the first input.
    causal: str | int | None = None
    #: This input's zeros mark positions that no other position's output depends on.
    padding: str | int | None = None
    #: Arguments written in place by design: positions, keywords, weights' names, and "grad".
    overwrites: Sequence[int | str] = ()
    rebuild: Callable[[], Any] | None = None
    pairs: Sequence[Any] = ()
    #: Other configurations of the same layer, by name. Their cases join this spec's.
    variants: Mapping[str, Spec] = field(default_factory=dict)
    checks: Sequence[str] | None = None
    require: Sequence[str] = ()
    #: Each limit is a failure.
    strict: bool = False
    expect: Mapping[str, str | Known | Sequence[Known]] = field(default_factory=dict)
    seed: int = 0
    #: The id of the only case to run.
    case: str | None = None
    #: The ids of the cases to run in place of the sweep.
    cases: Sequence[str] | None = None
    #: This many more cases, drawn from the seed, that vary sizes, values and dtype together.
    extra_cases: int = 0
    #: For the `compile` check: torch.compile's backends, as names or functions, and inductor's modes.
    backends: Sequence[Any] = ("inductor",)
    modes: Sequence[str] = ("default",)

    def __post_init__(self) -> None:
        for option in ("dtypes", "checks", "require", "overwrites", "cases", "backends", "modes"):
            if not isinstance(value := getattr(self, option), list | tuple | set | None):
                object.__setattr__(self, option, [value])
        settle_sequence_options(self)
        for derived in ("arguments", "subject", "allowed_sizes", "tested_dtypes", "stored_pairs", "known", "spoiled"):
            getattr(self, derived)  # each raises for a mistake, which should show at once
        self._check_options()
        self._check_signature()

    def _check_options(self) -> None:
        if self.precision not in (None, *PRECISIONS):
            raise unknown("precision", self.precision, PRECISIONS)
        if not (isinstance(self.tolerance, numbers.Real) and 0 < self.tolerance < math.inf):
            raise UsageError(f"tolerance is a positive factor on the derived tolerance; got {self.tolerance!r}")
        for option in ("seed", "extra_cases"):
            if not (isinstance(value := getattr(self, option), numbers.Integral) and 0 <= int(value) < 2**62):
                raise UsageError(f"{option} must be an integer, 0 or more; got {value!r}")
        check_switch("strict", self.strict)
        for option in ("where", "rebuild"):
            if not (getattr(self, option) is None or callable(getattr(self, option))):
                raise UsageError(f"{option} must be a function")
        if not self.batched and BATCH in self.size_names:
            raise UsageError('batched=False, but a shape has a "batch" axis: rename the axis, or drop the option')
        first = next(iter(self.arguments.values())).shape
        axes = [*self.size_names, *range(-len(first), len(first))]
        if self.causal is not None and self.causal not in axes:
            names = ", ".join(map(repr, self.size_names)) or "there are none"
            raise UsageError(
                f"causal must be a size's name ({names}), or an axis of the first input; got {self.causal!r}"
            )
        if self.padding_mask and not self.arguments[self.padding_mask].shape:
            raise UsageError(
                f"padding must name a mask with a value for each position; {self.padding_mask} is a scalar"
            )
        if not all(isinstance(variant, Spec) and not variant.variants for variant in self.variants.values()):
            raise UsageError("variants must map names to specs that have no variants of their own")
        if self.reference is not None:
            as_layer(self.reference, "reference")

    def _check_signature(self) -> None:
        if (signature := self.subject.signature()) is None:
            return
        try:
            signature.bind(**dict.fromkeys(self.keywords)) if self.keywords else signature.bind(*self._items)
        except TypeError as error:
            given = ", ".join(self.keywords) or f"{len(self._items)} given"
            parameters = ", ".join(signature.parameters)
            raise UsageError(f"the inputs ({given}) don't fit {self.subject.title()}({parameters}): {error}") from None

    @cached_property
    def subject(self) -> Layer:
        """`layer`, behind the `Layer` interface."""
        return as_layer(self.layer).placed(list(self._leaves.values()))

    @cached_property
    def _items(self) -> dict[Any, Any]:
        """An item for each argument, by its position or keyword."""
        if not isinstance(self.inputs, Mapping | list | tuple) or not self.inputs:
            raise UsageError(
                'inputs must be a list with an item per argument, such as [("batch", 64)], or a dictionary'
            )
        return dict(self.inputs if isinstance(self.inputs, Mapping) else enumerate(self.inputs))

    @cached_property
    def _leaves(self) -> dict[nests.Path, Any]:
        """If nothing stands for an array, the first item was meant to, and `as_input` says what is wrong with it."""
        return nests.leaves(self._items, is_input) or {(key,): item for key, item in self._items.items()}

    @cached_property
    def paths(self) -> dict[str, nests.Path]:
        """By input, the position of its argument in the call, and then its place within that."""
        return {input_name(*path): (list(self._items).index(path[0]), *path[1:]) for path in self._leaves}

    @cached_property
    def settings(self) -> list[Any]:
        """What is passed as it is."""
        found = nests.leaves(self._items, lambda item: is_input(item) or not isinstance(item, tuple | list | dict))
        return [item for item in found.values() if not is_input(item)]

    @cached_property
    def hidden_shapes(self) -> list[tuple[int, ...]]:
        """Of the arrays within the settings, such as a cache's."""
        return [tuple(array.shape) for array in nests.hidden_arrays(self.settings)]

    @cached_property
    def is_flat(self) -> bool:
        """Whether each argument is one array."""
        return all(map(is_input, self._items.values()))

    def call(self, arrays: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Positional and keyword arguments, from an array for each input. Each call gets its own settings."""
        items = given = iter(arrays)
        if not self.is_flat:
            filled = nests.mapped(self._items, lambda x: next(given) if is_input(x) else nests.fresh(x), is_input)
            items = iter(filled.values())
        return ((), dict(zip(self.keywords, items, strict=True))) if self.keywords else (tuple(items), {})

    @cached_property
    def spoiled(self) -> set[str]:
        """`overwrites`, by the names that messages use, with "grad" for every upstream gradient."""
        names: dict[Any, list[str]] = {"grad": ["grad"]}
        names |= {name: [f"weight {name!r}"] for name in (self.subject.named_weights() if self.overwrites else ())}
        names |= dict(enumerate(self._by_argument))
        names |= self._by_keyword if self.overwrites else {}
        for item in self.overwrites or ():
            if not isinstance(item, int | str) or item not in names:
                raise unknown("argument in overwrites:", item, map(str, names))
        return {name for item in self.overwrites or () for name in names[item]}

    @property
    def _by_argument(self) -> list[list[str]]:
        """The inputs within each argument."""
        return [[name for name, path in self.paths.items() if path[0] == n] for n in range(len(self._items))]

    @property
    def _by_keyword(self) -> dict[str, list[str]]:
        """As the spec, or else the layer's signature, names the arguments."""
        signature = None if self.keywords else self.subject.signature()
        return dict(zip(signature.parameters if signature else self.keywords, self._by_argument, strict=False))

    @cached_property
    def padding_mask(self) -> str | None:
        """The input that `padding` names."""
        if self.padding is None:
            return None
        names: dict[Any, list[str]] = {**dict(enumerate(self._by_argument)), **self._by_keyword}
        arrays = {key: found[0] for key, found in names.items() if len(found) == 1}
        if self.padding not in arrays:
            raise unknown("input in padding:", self.padding, map(str, arrays))
        return arrays[self.padding]

    @property
    def title(self) -> str:
        return str(self.name or self.subject.title())

    @property
    def keywords(self) -> tuple[str, ...]:
        return tuple(self.inputs) if isinstance(self.inputs, Mapping) else ()

    @cached_property
    def arguments(self) -> dict[str, Input]:
        """The arrays, by the names that messages use: "input 0", "input 'mask'" or "input 'rope'[0]"."""
        found = {input_name(*path): as_input(item) for path, item in self._leaves.items()}
        return {name: replace(one, grad=False) if name == self.padding_mask else one for name, one in found.items()}

    @cached_property
    def size_names(self) -> list[str]:
        return list(dict.fromkeys(name for argument in self.arguments.values() for name in argument.size_names))

    @cached_property
    def allowed_sizes(self) -> dict[str, list[int]]:
        allowed = {}
        for name, given in self.dims.items():
            if name not in self.size_names:
                raise unknown("size in dims:", name, self.size_names)
            sizes = list(given) if isinstance(given, Iterable) else [given]
            if not sizes or not all(isinstance(size, numbers.Integral) and size >= 0 for size in sizes):
                raise UsageError(f"dims[{name!r}] must list sizes, such as [4, 1024]; got {given!r}")
            allowed[name] = sorted(set(map(int, sizes)))
        return allowed

    def allows(self, sizes: Sizes) -> bool:
        if any(sizes[name] not in allowed for name, allowed in self.allowed_sizes.items()):
            return False
        try:
            return self.where is None or bool(self.where(dict(sizes)))
        except ZeroDivisionError:  # the empty batch, which such a rule was not written for
            return False
        except KeyError as error:
            raise unknown("size in where:", error.args[0], sizes) from None

    @cached_property
    def natural_dtype(self) -> np.dtype:
        """The first float type among the examples, the inputs and the weights; else float32."""
        examples = [a.example.dtype for a in self.arguments.values() if a.example is not None]
        declared = [a.dtype for a in self.arguments.values() if a.dtype is not None]
        weights = [weight.dtype for weight in self.subject.named_weights().values()]
        floats = (dtype for dtype in (*examples, *declared, *weights) if is_float(dtype) and not is_quantised(dtype))
        return next(floats, np.dtype("float32"))

    @cached_property
    def tested_dtypes(self) -> list[str]:
        names = [as_dtype(dtype).name for dtype in self.dtypes or [self.natural_dtype]]
        for name in names:
            if name.startswith(("float8", "int8", "uint8")):
                raise UsageError(
                    f"dtypes lists types to compute in. For a {name} input, give nh.Input(shape, {name!r})."
                )
            if name not in FLOAT_TYPES:
                raise unknown("float type", name, FLOAT_TYPES)
        return list(dict.fromkeys(names))

    @cached_property
    def stored_pairs(self) -> list[Pair]:
        return [as_pair(pair, n, list(self._items), list(self._leaves)) for n, pair in enumerate(self.pairs)]

    @cached_property
    def known(self) -> dict[str, list[Known]]:
        if not isinstance(self.expect, Mapping):
            raise UsageError('expect must map checks to reasons, such as {"batch": "mixes samples by design"}')
        listed = {check: why if isinstance(why, list | tuple) else [why] for check, why in self.expect.items()}
        return {check: [k if isinstance(k, Known) else Known(str(k)) for k in given] for check, given in listed.items()}

    def mapped(self, change: Callable[[Spec], Spec]) -> Spec:
        """Changed, and with its variants changed."""
        variants = {name: change(variant) for name, variant in self.variants.items()}
        same = all(variants[name] is variant for name, variant in self.variants.items())
        return change(self if same else replace(self, variants=variants))

    def variant(self, name: str) -> Spec:
        if name and name not in self.variants:
            raise unknown("variant", name, self.variants)
        return self.variants[name] if name else self
