"""What the built-in layers share."""

from __future__ import annotations

import functools
import inspect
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


class BuiltIn(Layer):
    """A subclass gives its kernels and its float64 formula, each forward and backward, over operands.

    An operand that is also a field, such as `weight`, is either held as a weight or passed as an input.
    A field `out_dtype`, if set, is the type that operands are cast to before any arithmetic.
    `class Dense(BuiltIn, op="dense")` enters the catalogue.
    """

    op: ClassVar[str]
    #: Raises for shapes that don't fit, before a kernel can overrun them.
    check: Any = None
    launch: Callable[..., Any]
    launch_backward: Callable[..., Any]
    formula: Callable[..., Any]
    formula_backward: Callable[..., Any]

    def __init_subclass__(cls, op: str = "") -> None:
        if op:
            cls.op, CATALOGUE[op] = op, cls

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

    def operands(self, inputs: tuple, keywords: dict[str, Any]) -> list[Any]:
        signature = self.signature()
        given = signature.bind(*inputs, **keywords).arguments
        found = [given.get(name, getattr(self, name, None)) for name in signature.parameters]
        arrays = [None if operand is None else np.asarray(operand, order="C") for operand in found]
        if out_dtype := getattr(self, "out_dtype", ""):
            arrays = [None if array is None else array.astype(as_dtype(out_dtype)) for array in arrays]
        dtypes = {array.dtype for array in arrays if array is not None and is_float(array.dtype)}
        if len(dtypes) > 1:
            raise UsageError(f"{self.title()} needs one float type, but got {' and '.join(sorted(map(str, dtypes)))}")
        if self.check:
            self.check(*arrays)
        return arrays

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return self.launch(*self.operands(inputs, keywords))

    def backward(self, grad: Any, *inputs: Any, **keywords: Any) -> Gradients:
        grad = np.asarray(grad, order="C") if isinstance(grad, np.ndarray) else grad
        return self.share_out(self.launch_backward(grad, *self.operands(inputs, keywords)), inputs, keywords)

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
        raise UsageError(f"{layer.title()} needs {rule}" + f"; got shapes {shapes}" * bool(shapes))


def random_weight(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
