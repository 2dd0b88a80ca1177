"""Calls a layer as the checks need it called: on fresh copies, from the same state, with named arrays."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from notebook_harness.core import randomness
from notebook_harness.core.inputs import as_array
from notebook_harness.core.layer import Gradients, Layer, as_gradients
from notebook_harness.core.spec import Spec
from notebook_harness.numerics.floats import as_type, is_float
from notebook_harness.numerics.tolerance import Arrays

_BACKWARD_SEED = 2**31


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
        self._constant = frozenset(n for n, argument in enumerate(spec.arguments.values()) if not argument.grad)
        self._state = {name: array.copy() for name, array in layer.named_state().items()}

    def on(self, layer: Layer, seed: int | None = None) -> Self:
        """The same calls to another copy of the layer, which has the same weights and state."""
        twin = copy.copy(self)
        twin.layer, twin.seed = layer, self.seed if seed is None else seed
        return twin

    def prepare(self, point: Arrays) -> tuple[Layer, tuple[np.ndarray, ...], dict[str, np.ndarray]]:
        """The layer to call, and its positional and keyword arguments."""
        return self._ready(self.copied(point), self.layer.with_arrays)

    def copied(self, point: Arrays) -> dict[str, np.ndarray]:
        """The point, with inputs that a layer is free to spoil."""
        return {**point, **{name: point[name].copy() for name in self.spec.arguments}}

    def _ready(
        self, point: Arrays, reweighted: Callable[[Arrays], Layer]
    ) -> tuple[Layer, tuple[np.ndarray, ...], dict[str, np.ndarray]]:
        changed = {
            own: point[name]
            for name, own in self._own_names.items()
            if point.get(name, self.weights[name]) is not self.weights[name]
        }
        layer = reweighted(changed) if changed else self.layer
        layer.reset(self._state, self.seed)
        layer.hold_constant(self._constant)
        inputs = tuple(point[name] for name in self.spec.arguments)
        if self.spec.keywords:
            return layer, (), dict(zip(self.spec.keywords, inputs, strict=True))
        return layer, inputs, {}

    def forward(self, point: Arrays) -> dict[str, np.ndarray]:
        return snapshot(self.live_forward(self.copied(point)))

    def vjp(self, point: Arrays, upstream: Arrays) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """The outputs, and the gradients that the layer gives, by the names of the point."""
        live, pull = self.live_vjp(self.copied(point))
        outputs = snapshot(live)
        return outputs, snapshot(pull(upstream_for(outputs, upstream)))

    def gradients(self, point: Arrays, upstream: Arrays) -> dict[str, np.ndarray]:
        return self.vjp(point, upstream)[1]

    # The live calls copy nothing: the layer gets the very arrays, and its own come back.

    def live_forward(self, point: Arrays) -> dict[str, np.ndarray]:
        layer, inputs, keywords = self._ready(point, self.layer.borrowing)
        with randomness.preserved():
            randomness.seed_globals(self.seed)
            return _live_outputs(layer.forward(*inputs, **keywords))

    def live_vjp(self, point: Arrays) -> tuple[dict[str, np.ndarray], Callable[[Arrays], dict[str, np.ndarray]]]:
        layer, inputs, keywords = self._ready(point, self.layer.borrowing)
        with randomness.preserved():
            randomness.seed_globals(self.seed)
            returned, pullback = layer.vjp(*inputs, **keywords)
        outputs = _live_outputs(returned)

        def pull(upstream: Arrays) -> dict[str, np.ndarray]:
            grads = tuple(upstream.get(name) for name in outputs)
            with randomness.preserved():
                # In real use, a backward that draws from a global generator doesn't get its forward's numbers.
                randomness.seed_globals(self.seed + _BACKWARD_SEED)
                gradients = as_gradients(pullback(grads if isinstance(returned, tuple | list) else grads[0]))
            return self._named_gradients(gradients)

        return outputs, pull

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


def snapshot(arrays: Arrays) -> dict[str, np.ndarray]:
    return {name: array.copy() for name, array in arrays.items()}


def upstream_for(outputs: Arrays, upstream: Arrays) -> dict[str, np.ndarray]:
    """Fresh upstream gradients, each in its output's dtype."""
    return {name: as_type(upstream[name], y.dtype) for name, y in outputs.items() if is_float(y.dtype)}


def named_outputs(returned: Any) -> dict[str, np.ndarray]:
    return snapshot(_live_outputs(returned))


def _live_outputs(returned: Any) -> dict[str, np.ndarray]:
    if not isinstance(returned, tuple | list):
        return {"output": _array(returned, "the output")}
    if not returned:
        raise ContractError("the layer returned no outputs")
    names = [f"output {i}" for i in range(len(returned))] if len(returned) > 1 else ["output"]
    return {name: _array(value, name) for name, value in zip(names, returned, strict=True)}


def _array(value: Any, what: str) -> np.ndarray:
    if type(value) is np.ndarray and value.dtype.isnative and (value.dtype.kind in "biu" or is_float(value.dtype)):
        return value
    try:
        return as_array(value)
    except ValueError:
        kind = (
            type(value).__name__
            if value is None or isinstance(value, Mapping)
            else getattr(value, "dtype", type(value).__name__)
        )
        raise ContractError(f"{what} is {kind}, not an array of floats, integers or booleans") from None
