"""The arrays of a case."""

from collections.abc import Iterator, Mapping

import numpy as np

from notebook_harness.core.case import Case
from notebook_harness.core.function import Function, as_layer
from notebook_harness.core.inputs import Input, as_array
from notebook_harness.core.layer import Layer
from notebook_harness.core.spec import Spec
from notebook_harness.errors import UsageError
from notebook_harness.numerics.floats import as_type, dtype_of, is_float, wide

_TIED_VALUES = 3
_MASKED_SHARE = 0.25
#: How many integers to draw among, when no bound says.
_INTEGER_SPAN = 8
#: Three times this still fits in float16.
_LOUDEST = 1e4


def draw_inputs(spec: Spec, case: Case, purpose: str = "inputs") -> dict[str, np.ndarray]:
    rng = case.rng(purpose)
    return {name: _draw(spec, name, argument, case, rng) for name, argument in spec.arguments.items()}


def unlike(spec: Spec, inputs: Mapping[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    """Inputs unlike some examples, but likely as valid: the same values in reverse, and before that louder ones."""
    moving = [name for name, x in inputs.items() if is_float(x.dtype) and spec.arguments[name].grad]
    turned = {name: np.array(np.flip(inputs[name]), order="C") for name in moving or list(inputs)[:1]}
    if moving:
        yield {
            **inputs,
            **{n: as_type(np.asarray(3 * wide(x).clip(-_LOUDEST, _LOUDEST)), x.dtype) for n, x in turned.items()},
        }
    yield {**inputs, **turned}


def float_type(spec: Spec, argument: Input, dtype: str) -> np.dtype:
    """An input follows the dtype under test, unless it was given another on purpose."""
    if argument.example is not None and argument.example.dtype != spec.natural_dtype:
        return argument.example.dtype
    return dtype_of(dtype) if argument.dtype is None else argument.dtype


def _draw(spec: Spec, name: str, argument: Input, case: Case, rng: np.random.Generator) -> np.ndarray:
    dtype, shape = float_type(spec, argument, case.dtype), argument.shape_for(case.sizes)
    if argument.make:
        made = as_array(argument.make(rng, dict(case.sizes)))
        return as_type(made, dtype) if argument.dtype is None else made.astype(dtype)
    # An example's integers may be indices or offsets, with rules that can't be guessed.
    if argument.example is not None and (case.values == "example" or not is_float(dtype) or not argument.grad):
        return as_type(argument.example, dtype)
    low, high = argument.bounds_for(case.sizes)
    if not low < high and 0 not in shape:
        raise UsageError(f"{name} has no values to take: [{low}, {high}) is empty for {case}")
    if not is_float(dtype):
        return _integers(shape, dtype, low, high, case.values == "ties", rng)
    drawn = _within(_floats(shape, case.values, rng), low, high, rng)
    if case.values == "ties" and drawn.size:
        pool = [*drawn.ravel()[:_TIED_VALUES], *([0.0] if low < 0 < high else [])]
        drawn = rng.choice(pool, shape)
    if case.values == "infinite" and argument.low == -np.inf and drawn.size:
        drawn = np.where(rng.random(shape) < _MASKED_SHARE, -np.inf, drawn)
        drawn[(0,) * (drawn.ndim - 1)] = -np.inf if drawn.ndim > 1 else drawn  # a row that is masked throughout
    rounded = as_type(np.asarray(drawn), dtype)
    inside = (wide(rounded) >= low) & (wide(rounded) < high)  # rounding can cross a bound
    return rounded if inside.all() or not inside.any() else np.where(inside, rounded, rounded[inside][0])


def _floats(shape: tuple[int, ...], values: str, rng: np.random.Generator) -> np.ndarray:
    normal = np.asarray(rng.standard_normal(shape))
    if values.startswith("offset"):
        return normal + float(values.removeprefix("offset"))
    if values.startswith("scale"):
        return normal * float(values.removeprefix("scale"))
    return -0.5 - np.abs(normal) if values == "negative" else normal


def _within(values: np.ndarray, low: float, high: float, rng: np.random.Generator) -> np.ndarray:
    if np.all((values >= low) & (values < high)):
        return values
    if np.isfinite(low) and np.isfinite(high):
        return np.asarray(rng.uniform(low, high, np.shape(values)))
    return np.asarray(low + np.abs(values) if np.isfinite(low) else high - np.abs(values))


def _integers(
    shape: tuple[int, ...], dtype: np.dtype, low: float, high: float, repeated: bool, rng: np.random.Generator
) -> np.ndarray:
    if 0 in shape:
        return np.zeros(shape, dtype)
    if not np.isfinite(low):
        low = 0 if high > 0 else high - _INTEGER_SPAN
    if not np.isfinite(high):
        high = 2 if dtype.kind == "b" else low + _INTEGER_SPAN
    first, end = int(np.ceil(low)), int(np.ceil(high))
    drawn = rng.choice([first, end - 1], shape) if repeated else rng.integers(first, end, shape)
    return np.array(drawn, dtype)


def layer_for(spec: Spec, case: Case) -> Layer:
    """The layer with the case's weights and dtype. It may be the user's own object, so call only copies of it."""
    weights = spec.subject.named_weights()
    # A layer that is in the tested dtype already may keep some weights in another on purpose.
    as_it_is = spec.subject.is_recorded or any(weight.dtype.name == case.dtype for weight in weights.values())
    layer = spec.subject if as_it_is else spec.subject.astype(case.dtype)
    if not case.random_weights:
        return layer
    rng, frozen = Case({}, case.dtype, variant=case.variant, seed=case.seed).rng("weights"), layer.frozen_weights()
    trainable = {name: weight for name, weight in layer.named_weights().items() if name not in frozen}
    weights = {name: _randomised(weight, rng) for name, weight in trainable.items()}
    state = {name: np.abs(_randomised(array, rng)) for name, array in untrained_state(spec, layer).items()}
    return layer.with_arrays(weights | state)


def untrained_state(spec: Spec, layer: Layer) -> dict[str, np.ndarray]:
    """State that is all zeros or all ones, such as a fresh running mean, if the reference is given it too."""
    if spec.reference is None:
        return {}
    reference = as_layer(spec.reference, "reference")
    signature = reference.signature() if isinstance(reference, Function) else None
    taken = {
        name.replace(".", "_")
        for name in (signature.parameters if signature else (*reference.named_state(), *reference.stateful))
    }
    state = {name: array for name, array in layer.named_state().items() if name.replace(".", "_") in taken}
    plain = {n: a for n, a in state.items() if is_float(a.dtype) and a.size > 1 and (not a.any() or (a == 1).all())}
    saved = layer.save().arrays if plain else {}
    return {name: array for name, array in plain.items() if name in saved}


def _randomised(weight: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Signs and rough sizes are kept, since a layer may need a weight to be positive or small."""
    values = wide(weight)
    moved = values * rng.uniform(0.5, 1.5, weight.shape) if values.any() else rng.normal(0, 0.5, weight.shape)
    return as_type(np.asarray(moved), weight.dtype)
