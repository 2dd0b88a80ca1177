"""What the built-in layers share."""

from __future__ import annotations

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from notebook_harness.core.inputs import as_dtype
from notebook_harness.core.layer import Gradients, Layer, as_gradients
from notebook_harness.core.spec import Spec
from notebook_harness.errors import UsageError
from notebook_harness.numerics.floats import is_float

CATALOGUE: dict[str, type[BuiltIn]] = {}
#: The batches of a variant. The main spec sweeps the tall ones.
FEW = {"batch": [1, 2, 4]}


class BuiltIn(Layer):
    """A subclass gives its kernels and its float64 formula, each forward and backward, over operands.

    An operand that is also a field, such as `weight`, is either held as a weight or passed as an input.
    With a field `out_dtype`, operands are cast to that type before any arithmetic; if it is empty, to the first one's.
    `class Dense(BuiltIn, op="dense")` enters the catalogue.
    """

    op: ClassVar[str]
    #: Operands that hold integers, such as indices.
    integer_operands: ClassVar[tuple[str, ...]] = ()
    #: Whether the other operands may be integers too.
    takes_integers: ClassVar[bool] = False
    #: Raises for shapes that don't fit, before a kernel can overrun them.
    check: Any = None
    launch: Callable[..., Any]
    launch_backward: Callable[..., Any]
    formula: Callable[..., Any]
    formula_backward: Callable[..., Any]

    def __init_subclass__(cls, op: str = "") -> None:
        if op:
            cls.op, CATALOGUE[op] = op, cls

    def __setattr__(self, name: str, value: Any) -> None:
        """A switch given as "false" would otherwise count as on."""
        super().__setattr__(name, value)
        if isinstance(getattr(type(self), name, None), bool):
            require_setting(np.ndim(value) == 0 and value in (True, False), self, name, "True or False")

    @classmethod
    def sweep(cls, rng: np.random.Generator) -> Spec:
        """A spec that covers the layer's sizes and attributes."""
        raise NotImplementedError

    @classmethod
    def spec(cls) -> Spec:
        return replace(cls.sweep(np.random.default_rng(0)), name=cls.op, bitwise=True)

    def signature(self) -> inspect.Signature:
        operands = _signature(type(self).formula, frozenset()).parameters
        return _signature(type(self).formula, frozenset(o for o in operands if getattr(self, o, None) is not None))

    def independent_reference(self) -> Layer:
        return _Formula(self)

    def has_backward(self) -> bool:
        return hasattr(self, "launch_backward")

    def output_names(self) -> tuple[str, ...]:
        """What a file of pairs calls the outputs."""
        return ("out",)

    def named_operands(self, inputs: tuple, keywords: dict[str, Any]) -> dict[str, Any]:
        signature = self.signature()
        try:
            given = signature.bind(*inputs, **keywords).arguments
        except TypeError as error:
            raise UsageError(f"{self.title()} takes ({', '.join(signature.parameters)}): {error}") from None
        return {name: given.get(name, getattr(self, name, None)) for name in signature.parameters}

    def operands(self, inputs: tuple, keywords: dict[str, Any]) -> list[Any]:
        named = self.named_operands(inputs, keywords)
        arrays = {name: np.asarray(operand, order="C") for name, operand in named.items() if operand is not None}
        if hasattr(self, "out_dtype"):
            dtype = as_dtype(self.out_dtype or next(iter(arrays.values())).dtype)
            casting: Any = "unsafe" if self.out_dtype or is_float(dtype) else "same_kind"
            fits = all(np.can_cast(array.dtype, dtype, casting) for array in arrays.values())
            require(fits, self, f"an out_dtype, since its first input is {dtype} and another holds floats")
            arrays = {name: array.astype(dtype, copy=False) for name, array in arrays.items()}
        else:
            self._check_dtypes(arrays)
        found = [arrays.get(name) for name in named]
        if self.check:
            self.check(*found)
        return found

    def _check_dtypes(self, arrays: dict[str, np.ndarray]) -> None:
        dtypes = set()
        for name, array in arrays.items():
            if name not in self.integer_operands:
                dtypes.add(array.dtype)
                if not (self.takes_integers or is_float(array.dtype)):
                    raise UsageError(f"{self.title()} needs floats for {name}, but got {array.dtype}")
            elif array.dtype.kind not in "iu":
                raise UsageError(f"{self.title()} needs integers for {name}, but got {array.dtype}")
        if len(dtypes) > 1:
            raise UsageError(f"{self.title()} needs one number type, but got {' and '.join(sorted(map(str, dtypes)))}")

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return self.launch(*self.operands(inputs, keywords))

    def backward(self, grad: Any, *inputs: Any, **keywords: Any) -> Gradients:
        operands = self.operands(inputs, keywords)
        dtype = next((x.dtype for x in operands if x is not None and is_float(x.dtype)), None)
        if isinstance(grad, tuple | list) and len(self.output_names()) > 1:
            grad = tuple(None if each is None else np.asarray(each, dtype, order="C") for each in grad)
        else:
            grad = np.asarray(grad, dtype, order="C")
        return self.share_out(self.launch_backward(grad, *operands), inputs, keywords)

    def share_out(self, returned: Any, inputs: tuple, keywords: dict[str, Any]) -> Gradients:
        """From a gradient per operand, to those of the inputs and those of the weights."""
        by_name = dict(zip(self.signature().parameters, as_gradients(returned).inputs, strict=False))
        passed = self.signature().bind(*inputs, **keywords).arguments
        weights = {name: by_name[name] for name in self.named_weights() if name not in passed}
        return Gradients(tuple(by_name.get(name) for name in passed), weights)


class _Formula(Layer):
    """A built-in layer's NumPy side, as a layer with the same weights."""

    def __init__(self, layer: BuiltIn) -> None:
        self._layer = layer

    def signature(self) -> inspect.Signature:
        return self._layer.signature()

    def has_backward(self) -> bool:
        return self._layer.has_backward()

    def named_weights(self) -> dict[str, np.ndarray]:
        return self._layer.named_weights()

    def named_state(self) -> dict[str, np.ndarray]:
        return self._layer.named_state()

    def with_arrays(self, arrays: Mapping[str, np.ndarray]) -> _Formula:
        return _Formula(self._layer.with_arrays(arrays))

    def reset(self, state: Mapping[str, np.ndarray], seed: int) -> None:
        self._layer.reset(state, seed)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return self._layer.formula(*self._layer.operands(inputs, keywords))

    def backward(self, grad: Any, *inputs: Any, **keywords: Any) -> Gradients:
        returned = self._layer.formula_backward(grad, *self._layer.operands(inputs, keywords))
        return self._layer.share_out(returned, inputs, keywords)


@functools.cache
def _signature(formula: Callable[..., Any], held: frozenset[str]) -> inspect.Signature:
    """The formula's operands. Those that the layer holds need not be passed."""
    _, *operands = inspect.signature(formula).parameters.values()
    return inspect.Signature([o.replace(default=None) if o.name in held else o for o in operands])


def require(holds: object, layer: Layer, rule: str, *arrays: np.ndarray | None) -> None:
    if not holds:
        shapes = " and ".join(str(array.shape) for array in arrays if array is not None)
        raise UsageError(f"{layer.title()} needs {rule}" + (f"; got shapes {shapes}" if shapes else ""))


def require_setting(holds: object, layer: Layer, name: str, rule: str) -> None:
    if not holds:
        raise UsageError(f"{layer.title()}'s {name} must be {rule}; got {getattr(layer, name)!r}")


def require_numbers(layer: Layer, *names: str, low: float = -np.inf, high: float = np.inf, whole: bool = False) -> None:
    """Each named setting is one finite number in [low, high]."""
    bounds = f" from {low:g} to {high:g}" if high < np.inf else f", at least {low:g}" if low > -np.inf else ""
    for name in names:
        value: Any = getattr(layer, name)
        is_number = isinstance(value, numbers.Integral if whole else numbers.Real) and math.isfinite(value)
        rule = ("an integer" if whole else "a finite number") + bounds
        require_setting(is_number and low <= value <= high, layer, name, rule)


def is_list(value: Any, kind: type = numbers.Real) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(item, kind) for item in value)


def require_within(layer: Layer, name: str, values: np.ndarray, end: int) -> None:
    """Indices that a kernel follows must not lead it out of bounds."""
    if (outside := (values < 0) | (values >= end)).any():
        raise UsageError(f"{layer.title()} needs {name} in [0, {end}), but one is {values[outside][0]}")


def axis_of(layer: Layer, axis: Any, array: np.ndarray) -> int:
    """`axis`, counted from the front."""
    if not (isinstance(axis, numbers.Integral) and -array.ndim <= int(axis) < array.ndim):
        raise UsageError(f"{layer.title()} has axis {axis!r}, which an input of shape {array.shape} lacks")
    return int(axis) % array.ndim


def random_weight(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
