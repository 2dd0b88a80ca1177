"""A JAX function as a layer, with its gradients from `jax.vjp`."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from notebook_harness.core import nests
from notebook_harness.core.function import Function
from notebook_harness.core.layer import Gradients, Pullback, SecondDerivative
from notebook_harness.core.runner import ContractError
from notebook_harness.numerics.floats import is_float

_WORK: ContextVar[list[int] | None] = ContextVar("work", default=None)


class JaxFunction(Function):
    has_autodiff = True
    _constant: frozenset[int] = frozenset()

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)

    def has_backward(self) -> bool:
        return True

    def hold_constant(self, positions: frozenset[int]) -> None:
        self._constant = positions

    def has_handwritten_gradients(self, *inputs: Any, **keywords: Any) -> bool:
        call = self._traceable(inputs, keywords)
        with call.precision():
            return any(rule in str(jax.make_jaxpr(call)(call.variables())) for rule in ("custom_vjp", "custom_jvp"))

    def accelerator_name(self) -> str:
        (device,) = jnp.zeros(()).devices()
        return "" if device.platform == "cpu" else f"{device.device_kind}, through JAX"

    def _traceable(self, inputs: tuple, keywords: dict[str, Any]) -> "_Call":
        return _Call(self, (inputs, keywords), self._constant)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        call = self._traceable(inputs, keywords)
        with call.precision():
            if (work := _WORK.get()) is not None:
                work.append(_work_of(jax.make_jaxpr(call)(call.variables()).jaxpr))
            return _arrays(call(call.variables()))

    def vjp(self, *inputs: Any, **keywords: Any) -> tuple[Any, Pullback]:
        call = self._traceable(inputs, keywords)
        with call.precision():
            outputs, pull = jax.vjp(call, call.variables())

        def pullback(upstream: Any) -> Gradients:
            with call.precision():
                (found,) = pull(_cotangents(outputs, upstream if isinstance(upstream, tuple | list) else (upstream,)))
            by_leaf = (np.array(found[n]) if n in found else None for n in range(len(call.arrays)))
            return Gradients(nests.holding((*inputs, *keywords.values()), by_leaf))

        return _arrays(outputs), pullback

    def forward_mode(self, tangents: Mapping[int, np.ndarray], /, *inputs: Any, **keywords: Any) -> list[np.ndarray]:
        call = self._traceable(inputs, keywords)
        with call.precision():
            at = call.variables()
            along = {n: jnp.asarray(tangents.get(n, 0 * call.arrays[n]), x.dtype) for n, x in at.items()}
            outputs, slopes = jax.jvp(call, (at,), (along,))
        return [np.array(slope) for y, slope in zip(outputs, slopes, strict=True) if is_float(y.dtype)]

    def second_derivative(
        self, upstream: Sequence[np.ndarray], along: Mapping[int | str, np.ndarray], /, *inputs: Any, **keywords: Any
    ) -> SecondDerivative:
        call = self._traceable(inputs, keywords)

        def projected(variables: dict[int, Any], grads: list[Any]) -> Any:
            outputs, pull = jax.vjp(call, variables)
            given = iter(grads)
            (found,) = pull(_cotangents(outputs, [next(given) if is_float(y.dtype) else None for y in outputs]))
            return sum((found[n] * v).sum() for n, v in along.items())

        with call.precision():
            arrays, grads = jax.grad(projected, (0, 1))(call.variables(), list(map(jnp.asarray, upstream)))
        return SecondDerivative({n: np.array(g) for n, g in arrays.items()}, tuple(map(np.array, grads)))


class _Call:
    """One call, as a function of the float arrays among its arguments, by their position."""

    def __init__(self, layer: JaxFunction, arguments: tuple[tuple, dict], constant: frozenset[int]) -> None:
        self._layer, self._arguments, self._constant = layer, arguments, constant
        self.arrays = list(nests.leaves(arguments).values())

    def precision(self) -> AbstractContextManager[None]:
        """JAX rounds float64 arrays to float32 unless it is told not to."""
        return jax.enable_x64(jax.enable_x64.value or any(x.dtype == np.float64 for x in self.arrays))

    def variables(self) -> dict[int, Any]:
        return {n: jnp.array(x) for n, x in enumerate(self.arrays) if is_float(x.dtype) and n not in self._constant}

    def __call__(self, variables: dict[int, Any]) -> list[Any]:
        arrays = (variables[n] if n in variables else jnp.array(x) for n, x in enumerate(self.arrays))
        inputs, keywords = nests.holding(self._arguments, arrays)
        returned = self._layer._forward(*inputs, **keywords)
        if not (outputs := list(nests.leaves(returned, lambda item: hasattr(item, "dtype")).values())):
            raise ContractError(f"{self._layer.title()} returned {type(returned).__name__}, which holds no array")
        return [jnp.stack([y.real, y.imag], -1) if jnp.iscomplexobj(y) else jnp.asarray(y) for y in outputs]


def _cotangents(outputs: list[Any], upstream: Sequence[Any]) -> list[Any]:
    return [
        jnp.asarray(grad, y.dtype) if is_float(y.dtype) else np.zeros(y.shape, jax.dtypes.float0)
        for y, grad in zip(outputs, upstream, strict=True)
    ]


def _arrays(outputs: list[Any]) -> Any:
    return np.array(outputs[0]) if len(outputs) == 1 else tuple(map(np.array, outputs))


def _work_of(program: Any) -> int:
    """The elements that its operators write, those of loops and inner functions included."""
    work = 0
    for equation in program.eqns:
        work += sum(math.prod(getattr(output.aval, "shape", ())) for output in equation.outvars)
        inner = (getattr(value, "jaxpr", value) for value in equation.params.values())
        work += equation.params.get("length", 1) * sum(_work_of(one) for one in inner if hasattr(one, "eqns"))
    return work


@contextmanager
def counting() -> Iterator[list[int]]:
    token = _WORK.set(work := list[int]())
    try:
        yield work
    finally:
        _WORK.reset(token)


def is_written_in_jax(function: Callable[..., Any], inputs: tuple, keywords: dict[str, Any]) -> bool:
    """It gives JAX arrays for NumPy's, or it takes only JAX's."""
    for convert in (np.array, jnp.array):
        given, named = nests.holding((inputs, keywords), map(convert, nests.leaves((inputs, keywords)).values()))
        try:
            returned = function(*given, **named)
        except (Exception, SystemExit):  # the checks report it
            continue
        return bool(nests.leaves(returned, lambda item: isinstance(item, jax.Array)))
    return False
