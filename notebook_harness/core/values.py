"""The arrays of a case."""

from collections.abc import Iterator, Mapping

import numpy as np

from notebook_harness.core.case import Case
from notebook_harness.core.function import Function, as_layer
from notebook_harness.core.inputs import Input, as_array
from notebook_harness.core.layer import Layer
from notebook_harness.core.spec import Spec
from notebook_harness.errors import UsageError
from notebook_harness.numerics.floats import as_type, dtype_of, epsilon, is_float, is_quantised, largest, wide

_TIED_VALUES = 3
_MASKED_SHARE = 0.25
#: How many integers to draw among, when no bound says.
_INTEGER_SPAN = 8
#: Three times this still fits in float16.
_LOUDEST = 1e4
#: Values at one end of a range spread over about this many-th of it, or over 1 if that is less.
_NEAR_THE_END = 64
#: The commonest index then takes six places in ten.
_ZIPF = 2.0


def draw_inputs(spec: Spec, case: Case, purpose: str = "inputs") -> dict[str, np.ndarray]:
    rng = case.rng(purpose)
    return {name: _draw(spec, name, argument, case, rng) for name, argument in spec.arguments.items()}


def follows_the_case(argument: Input) -> bool:
    """Whether it holds floats of the kind that a case names."""
    dtype = argument.dtype if argument.example is None else argument.example.dtype
    return not argument.make and (dtype is None or is_float(dtype)) and (argument.example is None or argument.grad)


def is_drawn_integer(argument: Input) -> bool:
    given = argument.make or argument.example is not None
    return not given and argument.dtype is not None and argument.dtype.kind in "iu"


def is_mask_or_bytes(argument: Input) -> bool:
    """Whether it is drawn, may be zero, and holds booleans, zeros and ones, or quantised values."""
    if argument.make or argument.example is not None or argument.dtype is None or is_float(argument.dtype):
        return False
    is_small = argument.dtype.itemsize == 1 or argument.high == 2
    below, above = (argument.low or 0), (1 if argument.high is None else argument.high)
    return is_small and not isinstance(below, str) and not isinstance(above, str) and below <= 0 < above


def may_be_anything(spec: Spec, name: str) -> bool:
    """Whether it is a float input of whose values the spec says nothing, so that they may be NaN."""
    argument = spec.arguments[name]
    is_free = argument.low in (None, -np.inf) and argument.high in (None, np.inf)
    return follows_the_case(argument) and is_free and name != spec.padding_mask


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
        is_ready = spec.subject.is_recorded and argument.example.dtype == dtype  # and may be a huge table
        return argument.example if is_ready else as_type(argument.example, dtype)
    low, high = argument.bounds_for(case.sizes)
    if not low < high and 0 not in shape:
        raise UsageError(f"{name} has no values to take: [{low}, {high}) is empty for {case}")
    if name == spec.padding_mask and argument.low is None and argument.high is None:
        return _padding_mask(shape, rng).astype(dtype)
    if not is_float(dtype):
        whole = _integers(shape, dtype, low, high, case.values, rng)
        has_zero_rows = case.values == "zero-rows" and is_mask_or_bytes(argument)
        return np.where(_rows_and_blocks(shape), dtype.type(0), whole) if has_zero_rows else whole
    number = [other for other, a in spec.arguments.items() if follows_the_case(a)].index(name)
    drawn = _within(_floats(shape, case.values, number, rng), low, high, rng)
    if case.values.startswith("range"):
        drawn = _over_the_range(drawn, low, high, case.values, dtype, rng)
    if case.values in ("zeros", f"zeros{number}", "zero-rows") and low <= 0 < high:
        drawn = np.where(_rows_and_blocks(shape) if case.values == "zero-rows" else True, 0.0, drawn)
    if is_quantised(dtype):
        drawn = drawn.clip(-largest(dtype), largest(dtype))
    if case.values == "ties" and drawn.size:
        pool = [*drawn.ravel()[:_TIED_VALUES], *([0.0] if low < 0 < high else [])]
        drawn = rng.choice(pool, shape)
    if case.values == "infinite" and argument.low == -np.inf and drawn.size:
        drawn = np.where(rng.random(shape) < _MASKED_SHARE, -np.inf, drawn)
        drawn[(0,) * (drawn.ndim - 1)] = -np.inf if drawn.ndim > 1 else drawn  # a row that is masked throughout
    rounded = as_type(np.asarray(drawn), dtype)
    inside = ((held := wide(rounded)) >= low) & (held < high)  # rounding can cross a bound
    return rounded if inside.all() or not inside.any() else np.where(inside, rounded, rounded[inside][0])


def _floats(shape: tuple[int, ...], values: str, number: int, rng: np.random.Generator) -> np.ndarray:
    """`number` counts the float inputs before this one."""
    normal = np.asarray(rng.standard_normal(shape))
    if values.startswith("opposite"):
        return normal + (-1) ** number * float(values.removeprefix("opposite"))
    if values.startswith("offset"):
        return normal + float(values.removeprefix("offset"))
    if values.startswith("scale"):
        return normal * float(values.removeprefix("scale"))
    return -0.5 - np.abs(normal) if values == "negative" else normal


def _within(values: np.ndarray, low: float, high: float, rng: np.random.Generator) -> np.ndarray:
    if (low == -np.inf and high == np.inf) or np.all((values >= low) & (values < high)):
        return values
    if np.isfinite(low) and np.isfinite(high):
        return np.asarray(rng.uniform(low, high, np.shape(values)))
    return np.asarray(low + np.abs(values) if np.isfinite(low) else high - np.abs(values))


def _over_the_range(
    normal: np.ndarray, low: float, high: float, values: str, dtype: np.dtype, rng: np.random.Generator
) -> np.ndarray:
    """Throughout a declared range, or at one end of it and just inside."""
    if values == "range":
        return np.asarray(rng.uniform(low, high, normal.shape)) if np.isfinite(high - low) else normal
    end, inward = (low, 1) if values == "range-low" else (high, -1)
    if not np.isfinite(end):
        return normal
    gaps = np.asarray(np.abs(rng.standard_normal(normal.shape)) * min(1, (high - low) / _NEAR_THE_END))
    gaps.flat[:1] = 0
    return np.asarray(end + inward * np.maximum(gaps, max(epsilon(dtype) * abs(end), (inward < 0) * epsilon(dtype))))


def _rows_and_blocks(shape: tuple[int, ...]) -> np.ndarray:
    """The first slice along each axis, and a block at the start of the last row."""
    chosen = np.zeros(shape, bool)
    for axis in (axis for axis, size in enumerate(shape) if size > 1):
        chosen[(slice(None),) * axis + (0,)] = True
    if chosen.ndim and chosen.size:
        chosen[(-1,) * (chosen.ndim - 1)][: shape[-1] // 2] = True
    return chosen


def _padding_mask(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Each row keeps at least one position, and is padded on the right or on the left."""
    rows, places = (*shape[:-1], 1), np.arange(shape[-1])
    kept = rng.integers(1, max(shape[-1], 1) + 1, rows)
    return np.where(rng.random(rows) < 0.5, places < kept, places[::-1] < kept)


def _integers(
    shape: tuple[int, ...], dtype: np.dtype, low: float, high: float, values: str, rng: np.random.Generator
) -> np.ndarray:
    if 0 in shape:
        return np.zeros(shape, dtype)
    if values.startswith("range") and dtype == np.int8 and not np.isfinite([low, high]).any():
        low, high = {"range": (-128, 128), "range-low": (-128, -120), "range-high": (120, 128)}[values]
    if not np.isfinite(low):
        low = 0 if high > 0 else high - _INTEGER_SPAN
    if not np.isfinite(high):
        high = 2 if dtype.kind == "b" else low + _INTEGER_SPAN
    first, end = int(np.ceil(low)), int(np.ceil(high))
    if values == "skewed":  # by Zipf's law, from a place at random
        ranks = (rng.zipf(_ZIPF, shape) - 1) % (end - first)
        return np.array(first + (ranks + rng.integers(end - first)) % (end - first), dtype)
    drawn = np.array(
        rng.choice([first, end - 1], shape) if values == "ties" else rng.integers(first, end, shape), dtype
    )
    if end > 2**16:  # chance would seldom reach past 16 bits
        drawn.flat[-1] = end - 1
    return drawn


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
