"""Layers from plain functions, and the way in for every other kind."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from notebook_harness.core.layer import Layer, Saved
from notebook_harness.errors import UsageError

#: Each gives a layer for the objects that it knows, and None for the rest. `adapters` fills this.
ADAPTERS: list[Callable[[object], Layer | None]] = []
#: Each gives a plain function as a layer over its framework's arrays, or None if that isn't loaded.
FUNCTION_ADAPTERS: list[Callable[[Callable[..., Any]], Layer | None]] = []


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # many built-in functions have none
        return None


class Function(Layer):
    """A layer from NumPy functions.

    `backward(grad, *inputs)` returns one gradient per input: a tuple, or a bare array for one input.
    A function with a parameter named `rng` is given the harness's generator.
    """

    def __init__(self, forward: Callable[..., Any], backward: Callable[..., Any] | None = None) -> None:
        if not callable(forward) or not (backward is None or callable(backward)):
            raise UsageError("Function takes a forward function and, if there is one, a backward function")
        self._forward, self._backward = forward, backward
        signatures = [(function, signature_of(function)) for function in (forward, backward) if function]
        self._signature = signatures[0][1]
        self._random = [function for function, signature in signatures if signature and "rng" in signature.parameters]

    def _call(self, function: Callable[..., Any], *inputs: Any, **keywords: Any) -> Any:
        return function(*inputs, **keywords, **({"rng": self.rng} if function in self._random else {}))

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return self._call(self._forward, *inputs, **keywords)

    def backward(self, grad: Any, *inputs: Any, **keywords: Any) -> Any:
        if self._backward is None:
            raise UsageError(f"{self.title()} has no backward function")
        return self._call(self._backward, grad, *inputs, **keywords)

    def has_backward(self) -> bool:
        return self._backward is not None

    def signature(self) -> inspect.Signature | None:
        if self._signature is None:
            return None
        return self._signature.replace(parameters=[p for p in self._signature.parameters.values() if p.name != "rng"])

    def title(self) -> str:
        function = self._forward.func if isinstance(self._forward, functools.partial) else self._forward
        return str(getattr(function, "__name__", type(function).__name__)).strip("<>")

    def description(self) -> str:
        return inspect.cleandoc(self._forward.__doc__ or "") if inspect.isroutine(self._forward) else ""

    def save(self) -> Saved:
        return Saved({}, {})

    def rebuilt(self, saved: Saved) -> Layer:
        return self


def as_layer(thing: object, role: str = "layer") -> Layer:
    if isinstance(thing, Layer):
        return thing
    if isinstance(thing, type):
        raise UsageError(f"the {role} is the class {thing.__name__}; pass an instance, {thing.__name__}(...)")
    for adapt in ADAPTERS:
        if (layer := adapt(thing)) is not None:
            return layer
    if not callable(thing):
        kinds = "an nh.Layer, a torch.nn.Module or a function over NumPy arrays"
        raise UsageError(f"the {role} must be {kinds}; got {type(thing).__name__}")
    return Function(thing)
