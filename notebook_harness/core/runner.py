"""Calls a layer as the checks need it called: on fresh copies, from the same state, with named arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from notebook_harness.core.inputs import as_array
from notebook_harness.core.layer import Gradients, Layer, as_gradients
from notebook_harness.core.spec import Spec
from notebook_harness.numerics.floats import as_type, is_float
from notebook_harness.numerics.tolerance import Arrays


class ContractError(Exception):
    """A layer returned something that no layer may, such as too few gradients. That is a wrong answer."""


def weight_name(name: str) -> str:
    return f"weight {name!r}"


class Runner:
    """A point holds "input 0", … and may hold "weight 'w'", … to stand in for the layer's own.

    Outputs are "output", or "output 0", … when there are several.
    """

    def __init__(self, layer: Layer, spec: Spec, seed: int) -> None:
        self.layer, self.spec, self.seed = layer, spec, seed
        own = layer.named_weights()
        self.weights = {weight_name(name): weight.copy() for name, weight in own.items()}
        self._own_names = {weight_name(name): name for name in own}
        self._state = {name: array.copy() for name, array in layer.named_state().items()}

    def prepare(self, point: Arrays) -> tuple[Layer, tuple[np.ndarray, ...], dict[str, np.ndarray]]:
        """The layer to call, and its positional and keyword arguments."""
        changed = {
            own: point[name]
            for name, own in self._own_names.items()
            if point.get(name, self.weights[name]) is not self.weights[name]
        }
        layer = self.layer.with_arrays(changed) if changed else self.layer
        layer.reset(self._state, self.seed)
        inputs = tuple(point[name].copy() for name in self.spec.arguments)
        return (
            (layer, (), dict(zip(self.spec.keywords, inputs, strict=True)))
            if self.spec.keywords
            else (layer, inputs, {})
        )

    def forward(self, point: Arrays) -> dict[str, np.ndarray]:
        layer, inputs, keywords = self.prepare(point)
        return named_outputs(layer.forward(*inputs, **keywords))

    def vjp(self, point: Arrays, upstream: Arrays) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The outputs, and the gradients that the layer gives, by the names of the point."""
        layer, inputs, keywords = self.prepare(point)
        returned, pullback = layer.vjp(*inputs, **keywords)
        outputs = named_outputs(returned)
        grads = [as_type(upstream[name], y.dtype) if is_float(y.dtype) else None for name, y in outputs.items()]
        gradients = as_gradients(pullback(tuple(grads) if isinstance(returned, tuple | list) else grads[0]))
        return outputs, self._named_gradients(gradients)

    def gradients(self, point: Arrays, upstream: Arrays) -> dict[str, np.ndarray]:
        return self.vjp(point, upstream)[1]

    def _named_gradients(self, gradients: Gradients) -> dict[str, np.ndarray]:
        names = list(self.spec.arguments)
        if len(gradients.inputs) > len(names) and any(g is not None for g in gradients.inputs[len(names) :]):
            raise ContractError(
                f"backward returned {len(gradients.inputs)} gradients for {len(names)} input(s). "
                'Weight gradients go last, in a dictionary: return d_x, {"weight": d_weight}'
            )
        if strays := [name for name in gradients.weights if name not in self._own_names.values()]:
            weights = ", ".join(self._own_names.values()) or "none"
            raise ContractError(
                f"backward returned a gradient for {strays[0]!r}, but the layer's weights are: {weights}"
            )
        named = dict(zip(names, gradients.inputs, strict=False))
        named |= {weight_name(name): gradient for name, gradient in gradients.weights.items()}
        return {name: _array(g, f"the gradient of {name}") for name, g in named.items() if g is not None}


def named_outputs(returned: Any) -> dict[str, np.ndarray]:
    if not isinstance(returned, tuple | list):
        return {"output": _array(returned, "the output")}
    if not returned:
        raise ContractError("the layer returned no outputs")
    names = [f"output {i}" for i in range(len(returned))] if len(returned) > 1 else ["output"]
    return {name: _array(value, name) for name, value in zip(names, returned, strict=True)}


def _array(value: Any, what: str) -> np.ndarray:
    try:
        return as_array(value)
    except ValueError:
        kind = (
            type(value).__name__
            if value is None or isinstance(value, Mapping)
            else getattr(value, "dtype", type(value).__name__)
        )
        raise ContractError(f"{what} is {kind}, not an array of floats, integers or booleans") from None
