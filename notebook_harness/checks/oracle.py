"""The float64 form that a layer is judged against."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from notebook_harness.core import sweep, values
from notebook_harness.core.function import Function, as_layer
from notebook_harness.core.layer import Layer
from notebook_harness.core.runner import Runner
from notebook_harness.core.spec import Spec
from notebook_harness.cuda import session
from notebook_harness.errors import UsageError
from notebook_harness.numerics.floats import EPS32, as_type, epsilon
from notebook_harness.numerics.tolerance import Arrays, effective_epsilon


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

    @property
    def defines_domain(self) -> bool:
        """Whether its exception puts a case outside the domain, rather than showing a crash."""
        return self.independent or self.spec.subject.float64_defines_domain

    def runner(self, layer: Layer, seed: int) -> Runner:
        return OracleRunner(float64_form(self.spec, layer), self.spec, seed)


def find_oracle(spec: Spec) -> Oracle | None:
    independent = spec.reference is not None or spec.subject.independent_reference() is not None
    case = sweep.plainest(spec)
    layer, inputs = values.layer_for(spec, case), values.draw_inputs(spec, case)
    try:
        runner = Oracle(spec, independent, EPS32).runner(layer, case.seed)
        point = {name: as_type(array, np.float64) for name, array in {**inputs, **runner.weights}.items()}
        with np.errstate(all="ignore"):
            eps = effective_epsilon(runner.forward, point, case.rng("epsilon"))
    except (Exception, SystemExit):
        return Oracle(spec, True, epsilon("float64")) if independent else None
    return Oracle(spec, independent, eps or EPS32) if eps or independent else None


def float64_form(spec: Spec, layer: Layer) -> Layer:
    """The reference, or else the layer itself, in float64 and with `layer`'s weights."""
    if spec.reference is None:
        return (layer.independent_reference() or layer).astype(np.float64)
    reference, weights, state = (as_layer(spec.reference, "reference"), layer.named_weights(), layer.named_state())
    if isinstance(reference, Function):
        return _with_keywords(spec, reference, weights, state).astype(np.float64)
    shared_state = {name: array for name, array in state.items() if name in reference.named_state()}
    reference = reference.with_arrays({**weights, **shared_state})
    return (reference.independent_reference() or reference).astype(np.float64)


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
        self._function = self._function.with_arrays({})
        self._function.reset({}, seed)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        held = {self._keywords[name]: array.copy() for name, array in self._held.items()}
        return self._function.forward(*inputs, **keywords, **held)
