"""The float64 form that a layer is judged against."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from notebook_harness.core import sweep, values
from notebook_harness.core.function import FUNCTION_ADAPTERS, Function, as_layer
from notebook_harness.core.layer import Gradients, Layer, Pullback, as_gradients
from notebook_harness.core.runner import Runner
from notebook_harness.core.spec import Spec
from notebook_harness.cuda import session
from notebook_harness.errors import UsageError
from notebook_harness.numerics.floats import EPS32, EPS64, as_type, epsilon, finite, identical, is_float, norm
from notebook_harness.numerics.tolerance import Arrays, attempt, effective_epsilon


class OracleRunner(Runner):
    """Its launches stay out of the log: they are not the layer's under test."""

    def forward(self, point: Arrays) -> dict[str, np.ndarray]:
        with session.using(log=None):
            return super().forward(point)

    def vjp(self, point: Arrays, upstream: Arrays) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        with session.using(log=None):
            return super().vjp(point, upstream)


@dataclass(frozen=True)
class Oracle:
    spec: Spec
    #: False for the layer's own float64 copy, which tests rounding and not the formula.
    independent: bool
    #: Measured, since many functions take float64 and compute in float32.
    eps: float
    #: A half-precision layer that refuses float64 may still have a float32 form.
    dtype: str = "float64"

    @property
    def defines_domain(self) -> bool:
        """Whether its exception puts a case outside the domain, rather than showing a crash."""
        return self.independent or self.spec.subject.float64_defines_domain

    def runner(self, layer: Layer, seed: int) -> Runner:
        form = float64_form(self.spec, layer)
        return OracleRunner(form if self.dtype == "float64" else form.astype(self.dtype), self.spec, seed)

    def widened(self, arrays: Arrays) -> dict[str, np.ndarray]:
        return {name: as_type(array, self.dtype) for name, array in arrays.items()}


def find_oracle(spec: Spec) -> Oracle | None:
    if spec.reference is None and spec.subject.independent_reference() is None:
        return own_form(spec)
    for candidate in _readings(spec):
        try:
            return Oracle(candidate, True, _measured_epsilon(Oracle(candidate, True, EPS64)) or EPS32)
        except (Exception, SystemExit):
            continue
    return Oracle(spec, True, EPS64)


def _readings(spec: Spec) -> Iterator[Spec]:
    """A plain reference function takes NumPy arrays. One that refuses them may be written for tensors."""
    yield spec
    if spec.reference is not None and not isinstance(spec.reference, Layer):
        adapted = (adapt(spec.reference) for adapt in FUNCTION_ADAPTERS)
        yield from (replace(spec, reference=layer) for layer in adapted if layer is not None)


def own_form(spec: Spec) -> Oracle | None:
    """The layer's own float64 copy, if it runs, is at least as fine as float32, and draws the same numbers."""
    spec = replace(spec, reference=None) if spec.reference is not None else spec
    for dtype in ("float64", "float32") if any("16" in name for name in spec.tested_dtypes) else ("float64",):
        oracle = Oracle(spec, False, EPS64, dtype)
        with contextlib.suppress(Exception, SystemExit):
            if (eps := _measured_epsilon(oracle)) and not _draws_by_dtype(oracle):
                return replace(oracle, eps=max(eps, epsilon(dtype)))
    return None


def is_truly_float64(spec: Spec) -> bool:
    try:
        return _measured_epsilon(Oracle(spec, False, EPS64)) == EPS64
    except (Exception, SystemExit):
        return False


def _plain_run(oracle: Oracle) -> tuple[Layer, dict[str, np.ndarray], Runner, dict[str, np.ndarray]]:
    """The layer and its inputs on the plainest case, then the oracle's runner and its point."""
    case = sweep.plainest(oracle.spec)
    layer, inputs = values.layer_for(oracle.spec, case), values.draw_inputs(oracle.spec, case)
    runner = oracle.runner(layer, case.seed)
    return layer, inputs, runner, {**oracle.widened(inputs), **runner.weights}


def _measured_epsilon(oracle: Oracle) -> float | None:
    _, _, runner, point = _plain_run(oracle)
    with np.errstate(all="ignore"):
        return effective_epsilon(runner.forward, point, sweep.plainest(oracle.spec).rng("epsilon"))


def _draws_by_dtype(oracle: Oracle) -> bool:
    """Whether one seed gives the layer other random numbers in float64, as `torch.randn_like` does."""
    (layer, inputs, runner, point), spec = _plain_run(oracle), oracle.spec
    first, reseeded = (attempt(runner.on(runner.layer, spec.seed + n).forward, point) for n in range(2))
    if all(identical(y, reseeded.get(name, y)) for name, y in first.items()):
        return False
    own = attempt(OracleRunner(layer, spec, spec.seed).forward, inputs)
    return any(
        norm(finite(own[name]) - finite(y)) > norm(finite(reseeded[name]) - finite(y)) / 4 > 0
        for name, y in first.items()
        if name in own and is_float(y.dtype) and own[name].shape == y.shape == reseeded[name].shape
    )


def float64_form(spec: Spec, layer: Layer) -> Layer:
    """The reference, or else the layer itself, in float64 and with `layer`'s weights."""
    if spec.reference is None:
        return layer.float64_form()
    reference = as_layer(spec.reference, "reference").placed([layer])
    weights, state = layer.named_weights(), layer.named_state()
    if isinstance(reference, Function):
        return _with_keywords(spec, reference, weights, state).astype(np.float64)
    shared_state = {
        name: array for name, array in state.items() if name in (*reference.named_state(), *reference.stateful)
    }
    reference = reference.with_arrays({**weights, **shared_state})
    return reference.float64_form()


def _with_keywords(spec: Spec, function: Function, weights: Arrays, state: Arrays) -> Layer:
    signature = function.signature()
    parameters = signature.parameters if signature else {}
    keywords = {name: _keyword(name, parameters) for name in weights}
    keywords |= {name: _keyword(name, parameters) for name in state if _keyword(name, parameters) in parameters}
    try:
        if signature:
            positional = () if spec.keywords else spec.arguments
            signature.bind(*positional, **dict.fromkeys([*spec.keywords, *keywords.values()]))
    except TypeError as error:
        wanted = [*(spec.keywords or ["<input>"] * len(spec.arguments)), *(name.replace(".", "_") for name in weights)]
        raise UsageError(
            f"the reference must take ({', '.join(wanted)}), with any weights by keyword: {error}"
        ) from None
    function = function.with_arrays({})
    return _FunctionOfWeights(function, keywords, {**weights, **state}, set(weights)) if keywords else function


def _keyword(name: str, parameters: Any) -> str:
    """ "fc.weight" can be taken as `fc_weight`, or under its own name through `**weights`."""
    return name.replace(".", "_") if name.replace(".", "_") in parameters else name


class _FunctionOfWeights(Layer):
    def __init__(self, function: Function, keywords: dict[str, str], arrays: Arrays, weights: set[str]) -> None:
        self._function, self._keywords, self._weights = function, keywords, weights
        self._held = {name: arrays[name] for name in keywords}

    def named_weights(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in self._held.items() if name in self._weights}

    def named_state(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in self._held.items() if name not in self._weights}

    def with_arrays(self, arrays: Arrays) -> "_FunctionOfWeights":
        return _FunctionOfWeights(self._function, self._keywords, {**self._held, **arrays}, self._weights)

    def reset(self, state: Arrays, seed: int) -> None:
        self._function.reset({}, seed)

    def hold_constant(self, positions: frozenset[int]) -> None:
        self._function.hold_constant(positions)

    def has_backward(self) -> bool:
        return self._function.has_own_pullback()

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        held = {self._keywords[name]: array.copy() for name, array in self._held.items()}
        return self._function.forward(*inputs, **keywords, **held)

    def vjp(self, *inputs: Any, **keywords: Any) -> tuple[Any, Pullback]:
        held = {self._keywords[name]: array.copy() for name, array in self._held.items()}
        outputs, pull = self._function.vjp(*inputs, **keywords, **held)

        def pullback(upstream: Any) -> Gradients:
            found, count = as_gradients(pull(upstream)).inputs, len(inputs) + len(keywords)
            by_name = dict(zip(self._held, found[count:], strict=True))
            return Gradients(found[:count], {name: by_name[name] for name in self.named_weights()})

        return outputs, pullback
