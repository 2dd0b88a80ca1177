"""The one interface through which every kind of layer reaches the checks."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike

from notebook_harness.core.result import Exhibits
from notebook_harness.errors import IncompleteError, unknown
from notebook_harness.numerics.floats import as_type, identical, is_float

if TYPE_CHECKING:
    from notebook_harness.core.spec import Spec


@dataclass(frozen=True)
class Gradients:
    """What a pullback gives. None, or a missing name, means no gradient."""

    inputs: tuple[np.ndarray | None, ...]
    weights: Mapping[str, np.ndarray | None] = field(default_factory=dict)


#: Takes the upstream gradient, in the form that `forward` gave its outputs.
Pullback = Callable[[Any], Gradients]


@dataclass(frozen=True)
class Part:
    """A sub-layer, with the inputs that it really received."""

    name: str
    layer: Layer
    inputs: tuple[np.ndarray, ...] | Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Quirk:
    """Something in a stock module that breaks a check by design. The check runs with it neutralised."""

    reason: str
    #: Whether a pass would mislead, since the layer as it stands lacks the very property that is checked.
    xfails: bool = False


@dataclass(frozen=True)
class SecondDerivative:
    """The gradient of a weighted sum of a backward's results."""

    #: For input arrays by their position among all, and for weights by name. A missing one is zero.
    arrays: Mapping[int | str, np.ndarray]
    #: For the upstream gradient of each float output.
    upstream: tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Overflow:
    """Where a call first made NaN or infinity out of finite values."""

    operator: str
    #: Whether it multiplies two different arrays, as a matrix product or a gate does.
    is_product: bool
    in_a_stock_module: bool = False


@dataclass(frozen=True)
class Traced:
    """What one sub-layer took and gave in a call."""

    name: str
    inputs: tuple[np.ndarray, ...]
    outputs: tuple[np.ndarray, ...]


class Refusal(Enum):
    """How an exception stands to the arguments that it was raised for."""

    NONE = auto()
    #: The author checks the arguments, as with an assertion.
    DELIBERATE = auto()
    #: A stock module inside the author's code won't take what it was handed, which may be that code's fault.
    BY_A_PART = auto()


@dataclass(frozen=True)
class Saved:
    settings: dict[str, Any]
    arrays: dict[str, np.ndarray]
    #: What could not be saved, and is taken from the live layer on loading.
    unsaved: tuple[str, ...] = ()

    def under(self, name: str) -> Saved:
        return Saved(self.settings.get(name, {}), _under(self.arrays, name))


class Layer:
    """Subclass this as a dataclass with `forward`, and `backward` if it has one.

    Float array fields are the weights, other arrays are state, and the remaining fields are settings.
    Fields may hold other layers, or lists and dictionaries of either.

    `backward(grad, *inputs)` returns a gradient per input and then, if there are weights, a
    dictionary of theirs: `return d_x, {"weight": d_weight}`. A random layer draws from `self.rng`.
    """

    #: Weights that get no gradient.
    frozen: tuple[str, ...] = ()
    #: Float arrays that are state rather than weights, such as a running mean.
    stateful: tuple[str, ...] = ()
    #: Whether no later call can write to a gradient that it gave, so that a large one need not be copied.
    gives_fresh_gradients = False
    #: Whether a call could write to its inputs, so that it must get copies.
    may_spoil_inputs = True
    #: Whether it is a call that was recorded in a model, whose dtypes are as the model wants them.
    is_recorded = False
    #: Whether a copy of it in a finer float type is worth trying.
    has_finer_copy = True
    #: Whether a framework derives its gradients, so that it has `forward_mode` and `second_derivative` too.
    has_autodiff = False

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} needs a forward method")

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        return self.forward(*inputs, **keywords)

    def __getattr__(self, name: str) -> Any:
        # Not properties, which would stop a subclass from having fields of these names.
        if name in ("weights", "state"):
            return getattr(self, f"named_{name}")()
        if name == "rng":
            return np.random.default_rng()
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def title(self) -> str:
        return type(self).__name__

    def description(self) -> str:
        """The formula and shapes, which reports print."""
        text = inspect.cleandoc(type(self).__doc__ or "")
        return "" if text.startswith(f"{type(self).__name__}(") else text  # what @dataclass fills in

    def signature(self) -> inspect.Signature | None:
        """What a spec's inputs must fit, if that is known."""
        return inspect.signature(self.forward)

    def independent_reference(self) -> Layer | None:
        """A separate float64 implementation of the same formula, with the same weights."""
        return None

    def float64_form(self) -> Layer:
        """What the layer is held against when the spec gives no reference."""
        return (self.independent_reference() or self).astype(np.float64)

    def covering(self, spec: Spec) -> Spec:
        """The spec, with any variants and cases added that it takes to reach all of this layer's code."""
        return spec

    def exhibits(self, spec: Spec) -> Exhibits:
        """Tables, plots or a diagram for the head of the report."""
        return Exhibits()

    def has_backward(self) -> bool:
        return getattr(self, "backward", None) is not None or type(self).vjp is not Layer.vjp

    def vjp(self, *inputs: Any, **keywords: Any) -> tuple[Any, Pullback]:
        """The outputs, and a function from their gradient to that of the inputs and weights."""
        drawn = {name: rng.bit_generator.state for name, rng in self._generators().items()}
        outputs = self.forward(*inputs, **keywords)

        def pullback(upstream: Any) -> Gradients:
            for name, state in drawn.items():  # backward draws what forward drew
                getattr(self, name).bit_generator.state = state
            gradients = as_gradients(self.backward(upstream, *inputs, **keywords))
            return _in_call_order(gradients, self.signature(), list(keywords)) if keywords else gradients

        return outputs, pullback

    def parts(self, *inputs: Any, **keywords: Any) -> list[Part]:
        return []

    def has_own_pullback(self) -> bool:
        """Whether a pullback holds all that it needs. A `backward` may rely on the last `forward` instead."""
        return type(self).vjp is not Layer.vjp and all(child.has_own_pullback() for _, child in self._children())

    def stock_gradients(self, *inputs: Any, **keywords: Any) -> set[int | str]:
        """Inputs by position, and weights by name, whose gradients a framework's own kernels add up. Those may do
        so in half precision, which is not the fault of the layer's author."""
        return set()

    def forward_mode(self, tangents: Mapping[int, np.ndarray], /, *inputs: Any, **keywords: Any) -> list[np.ndarray]:
        """The derivative of each float output, along tangents for input arrays by their position."""
        raise NotImplementedError

    def second_derivative(
        self, upstream: Sequence[np.ndarray], along: Mapping[int | str, np.ndarray], /, *inputs: Any, **keywords: Any
    ) -> SecondDerivative:
        """Of Σ gradient·along, where the gradients are those under `upstream`."""
        raise NotImplementedError

    def has_handwritten_gradients(self, *inputs: Any, **keywords: Any) -> bool:
        """False if a framework derives all of them from its own operators."""
        return True

    def accelerator_name(self) -> str:
        """The device that its framework chooses for it, unless that is the CPU."""
        return next(filter(None, (child.accelerator_name() for _, child in self._children())), "")

    def is_stock(self) -> bool:
        """Whether all of its code is a framework's."""
        return False

    def autocast_type(self, *inputs: Any, **keywords: Any) -> str | None:
        """The name of the dtype in which autocast, inside the layer or round it, makes it compute."""
        return None

    def under_autocast(self, dtype: str) -> Layer | None:
        """None if autocast means nothing to it."""
        return None

    def without_autocast(self) -> AbstractContextManager[object]:
        """A block in which autocast is off, and nothing can turn it on."""
        return nullcontext()

    def float_types(self, *inputs: Any, **keywords: Any) -> set[str]:
        """The names of those that its framework's operators give in a call."""
        return set()

    def normalises_single_values(self, *inputs: Any, **keywords: Any) -> bool:
        """Whether a call takes one of its framework's norms over a single value."""
        return False

    def with_exact_norms(self) -> AbstractContextManager[object]:
        """A block in which such a norm gives its bias, with no rounding."""
        return nullcontext()

    def saturation_causes(self, dtype: str) -> Mapping[str, Callable[[], AbstractContextManager[object]]]:
        """What its framework's operators do on saturated values, in words, each with a block in which they don't."""
        return {}

    def first_overflow(self, *inputs: Any, **keywords: Any) -> Overflow | None:
        log = io.StringIO()
        with np.errstate(over="log", call=log):
            self.forward(*inputs, **keywords)
        operator = log.getvalue().partition("\n")[0].rpartition(" ")[2]
        return Overflow(operator, operator in ("matmul", "dot")) if operator else None

    def traced(self, *inputs: Any, **keywords: Any) -> list[Traced]:
        """Its sub-layers at every depth, in the order in which they return."""
        return []

    def is_decoder(self) -> bool:
        """Whether it can take a sequence a step at a time, with a cache."""
        return False

    def decoded(self, *inputs: Any, **keywords: Any) -> tuple[list[Traced], list[Traced]] | None:
        """`traced` for the whole sequence at once, and for its last positions one by one. The layer comes last."""
        return None

    def quirks(self, check: str) -> list[Quirk]:
        return [quirk for _, child in self._children() for quirk in child.quirks(check)]

    def neutralised(self, check: str) -> Layer:
        """A copy without its `quirks` for this check."""
        return self._with_children(lambda child: child.neutralised(check))

    def guess_batch_axes(self, shapes: Mapping[int | str, tuple[int, ...]]) -> dict[int | str, int]:
        """By position or keyword, for a spec that names no batch axis."""
        first = next(iter(shapes.values()))[:1]
        return {key: 0 for key, shape in shapes.items() if first and shape[:1] == first}

    def may_refuse(self) -> bool:
        """Only a framework's layer may refuse a case. Any other is held to all that its spec allows."""
        return any(child.may_refuse() for _, child in self._children())

    def refusal(self, error: BaseException) -> Refusal:
        found = (child.refusal(error) for _, child in self._children())
        return next((kind for kind in found if kind != Refusal.NONE), Refusal.NONE)

    def out_of_place(self) -> Layer | None:
        """A copy with its in-place options turned off, if it has any that are on."""
        return None

    def roughened(self, step: float) -> Layer | None:
        """The same layer, but what its parts hand on, and what they save for their backward, is stored with a relative
        error of `step`. None if it has no parts."""
        return None

    def draws(self) -> object:
        """Where its own generators stand after a call. Two calls that drew alike give equal answers."""
        own = [rng.bit_generator.state for rng in self._generators().values()]
        return repr(own), [child.draws() for _, child in self._children()]

    def placed(self, neighbours: Sequence[object]) -> Layer:
        """This layer, on the device of the given examples or layers, if it has no device of its own."""
        return self

    def named_weights(self) -> dict[str, np.ndarray]:
        return self._arrays(weights=True)

    def named_state(self) -> dict[str, np.ndarray]:
        return self._arrays(weights=False)

    def running_state(self) -> set[str]:
        """The state that a call may change by design, such as a running mean. The rest may only be a cache."""
        caches = {
            f"{path}.{name}" for path, c in self._children() for name in c.named_state().keys() - c.running_state()
        }
        return self.named_state().keys() - caches

    def frozen_weights(self) -> set[str]:
        own = {name for name in self.named_weights() if {name, name.partition(".")[0]} & set(self.frozen)}
        return own | {f"{path}.{name}" for path, child in self._children() for name in child.frozen_weights()}

    def frozen_elements(self) -> dict[str, np.ndarray]:
        """Masks of the elements of trainable weights that get no gradient by design, such as a padding row."""
        return {f"{p}.{name}": mask for p, child in self._children() for name, mask in child.frozen_elements().items()}

    def with_arrays(self, arrays: Mapping[str, np.ndarray]) -> Self:
        """A copy with some weights or state replaced. It shares nothing that a call could change."""
        homes = [path for path, leaf in self._leaves() if leaf is None or isinstance(leaf, np.ndarray | Layer)]
        for name in arrays:
            if not any(name == home or name.startswith(f"{home}.") for home in homes):
                raise unknown(f"weight of {self.title()}:", name, homes)

        def replaced(path: str, leaf: Any) -> Any:
            if isinstance(leaf, Layer):
                return leaf.with_arrays(_under(arrays, path))
            return _duplicate(arrays.get(path, leaf))

        fields = {name: _mapped(value, name, replaced) for name, value in self._fields().items()}
        others = {name: _duplicate(value) for name, value in vars(self).items() if name not in fields}
        twin = copy.copy(self)
        for name, value in {**others, **(self._rederived(fields) if arrays else {}), **fields}.items():
            object.__setattr__(twin, name, value)
        return twin

    def borrowing(self, weights: Mapping[str, np.ndarray]) -> Layer:
        """Like `with_arrays`, but only good for `reset`, `forward` and `vjp`, so it need not be a copy."""
        return self.with_arrays(weights)

    def astype(self, dtype: DTypeLike) -> Self:
        arrays = {**self.named_weights(), **self.named_state()}
        return self.with_arrays({name: as_type(array, dtype) for name, array in arrays.items()})

    def reset(self, state: Mapping[str, np.ndarray], seed: int) -> None:
        """Restores the state and the generator, in place. The harness calls this on its own copies."""

        def restored(path: str, leaf: Any) -> Any:
            return state[path].copy() if path in state else leaf

        for name, value in self._fields().items() if state else ():
            if any(path in state for path, _ in _flattened(value, name)):
                object.__setattr__(self, name, _mapped(value, name, restored))
        for name, rng in {"rng": None, **self._generators()}.items():
            if rng is not None and type(rng.bit_generator) is np.random.PCG64:
                rng.bit_generator.state = _first_state(seed)
            else:
                object.__setattr__(self, name, np.random.default_rng(seed))
        for number, (path, child) in enumerate(self._children(), 1):
            child.reset(_under(state, path), hash((seed, number)) % 2**32)

    def has_outgrown_its_state(self) -> bool:
        """Whether a call has resized some state, which `reset` can't undo."""
        return any(child.has_outgrown_its_state() for _, child in self._children())

    def hold_constant(self, positions: frozenset[int]) -> None:
        """No gradient is wanted for these inputs. The harness calls this on its own copies."""

    def save(self) -> Saved:
        settings, arrays, unsaved = {}, {}, []
        for path, leaf in self._leaves():
            if isinstance(leaf, np.ndarray):
                arrays[path] = leaf
            elif isinstance(leaf, Layer):
                child = leaf.save()
                settings[path] = child.settings
                arrays |= {f"{path}.{name}": array for name, array in child.arrays.items()}
                unsaved += [f"{path}.{name}" for name in child.unsaved]
            elif _is_json(leaf):
                settings[path] = json.loads(json.dumps(leaf, default=np.generic.item))
            elif not isinstance(leaf, np.random.Generator):
                unsaved.append(path)
        return Saved(settings, arrays, tuple(unsaved))

    def rebuilt(self, saved: Saved) -> Layer:
        """A fresh object from its constructor. This one lends only its types, and what can't be saved."""
        missing = object()

        def loaded(path: str, leaf: Any) -> Any:
            if isinstance(leaf, Layer):
                return leaf.rebuilt(saved.under(path))
            if isinstance(leaf, np.ndarray):
                return saved.arrays.get(path, missing)
            if path in saved.settings:
                return _like(leaf, saved.settings[path])
            return missing if _is_json(leaf) else leaf

        fields = {name: _mapped(value, name, loaded) for name, value in self._fields().items()}
        fields = {name: value for name, value in fields.items() if value is not missing}
        constructor = inspect.signature(type(self))
        arguments = {name: value for name, value in fields.items() if name in constructor.parameters}
        try:
            constructor.bind(**arguments)
        except TypeError as error:
            advice = "pass rebuild=, a function that builds a fresh one"
            raise IncompleteError(f"{self.title()} can't be built from its attributes ({error}): {advice}") from None
        fresh = type(self)(**arguments)
        for name in fields.keys() - arguments.keys():
            object.__setattr__(fresh, name, fields[name])
        return fresh

    def loaded(self, saved: Saved) -> Layer:
        """A copy of this layer, which should be fresh, with saved arrays loaded into it."""
        return self.with_arrays(saved.arrays)

    def _fields(self) -> dict[str, Any]:
        if dataclasses.is_dataclass(self):
            return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if hasattr(self, f.name)}
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _leaves(self) -> Iterator[tuple[str, Any]]:
        for name, value in self._fields().items():
            yield from _flattened(value, name)

    def _children(self) -> list[tuple[str, Layer]]:
        return [(path, leaf) for path, leaf in self._leaves() if isinstance(leaf, Layer)]

    def _with_children(self, change: Callable[[Layer], Layer]) -> Self:
        twin = copy.copy(self)
        for name, value in self._fields().items():
            changed = _mapped(value, name, lambda _, leaf: change(leaf) if isinstance(leaf, Layer) else leaf)
            object.__setattr__(twin, name, changed)
        return twin

    def _generators(self) -> dict[str, np.random.Generator]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.random.Generator)}

    def _arrays(self, weights: bool) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        for path, leaf in self._leaves():
            if isinstance(leaf, Layer):
                inner = leaf.named_weights() if weights else leaf.named_state()
                found |= {f"{path}.{name}": array for name, array in inner.items()}
            elif isinstance(leaf, np.ndarray):
                is_weight = is_float(leaf.dtype) and path.partition(".")[0] not in self.stateful
                found |= {path: leaf} if is_weight == weights else {}
        return found

    def _rederived(self, fields: dict[str, Any]) -> dict[str, np.ndarray]:
        """Arrays that `__post_init__` computes from the fields, such as a transpose, for new fields."""
        extra = [name for name, value in vars(self).items() if isinstance(value, np.ndarray) and name not in fields]
        if not (extra and dataclasses.is_dataclass(self) and hasattr(self, "__post_init__")):
            return {}
        arguments = {f.name: fields[f.name] for f in dataclasses.fields(self) if f.init}
        again, new = vars(dataclasses.replace(self)), vars(dataclasses.replace(self, **arguments))
        return {
            name: new[name]
            for name in extra
            if isinstance(again.get(name), np.ndarray) and identical(again[name], vars(self)[name])
        }


@functools.lru_cache(maxsize=1024)
def _first_state(seed: int) -> Any:
    """Seeding a generator takes ten times as long as setting its state."""
    return np.random.PCG64(seed).state


def as_gradients(returned: Any) -> Gradients:
    """Any of the forms that a `backward` may return."""
    if isinstance(returned, Gradients):
        return returned
    items = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
    if not (items and isinstance(items[-1], Mapping)):
        return Gradients(items)
    grouped = len(items) == 2 and isinstance(items[0], tuple | list)
    return Gradients(tuple(items[0]) if grouped else items[:-1], items[-1])


def _in_call_order(gradients: Gradients, signature: inspect.Signature | None, keywords: list[str]) -> Gradients:
    """A backward follows its forward's parameters, whichever order the keywords were passed in."""
    declared = [name for name in signature.parameters if name in keywords] if signature else []
    if not len(declared) == len(keywords) == len(gradients.inputs):
        return gradients
    return Gradients(tuple(gradients.inputs[declared.index(name)] for name in keywords), gradients.weights)


def _under(arrays: Mapping[str, np.ndarray], path: str) -> dict[str, np.ndarray]:
    return {name[len(path) + 1 :]: array for name, array in arrays.items() if name.startswith(f"{path}.")}


def _branches(value: Any) -> dict[Any, Any]:
    """The items of a list or dictionary that holds arrays or layers; nothing for a plain setting."""
    items = value if type(value) is dict else dict(enumerate(value)) if type(value) in (list, tuple) else {}
    return items if any(isinstance(item, np.ndarray | Layer) or _branches(item) for item in items.values()) else {}


def _flattened(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not (branches := _branches(value)):
        yield path, value
    for key, item in branches.items():
        yield from _flattened(item, f"{path}.{key}")


def _mapped(value: Any, path: str, change: Callable[[str, Any], Any]) -> Any:
    if not (branches := _branches(value)):
        return change(path, value)
    changed = {key: _mapped(item, f"{path}.{key}", change) for key, item in branches.items()}
    return changed if isinstance(value, dict) else type(value)(changed.values())


def _duplicate(value: Any) -> Any:
    """Data is copied. Functions, kernels and other objects are shared."""
    if type(value) in (list, tuple, set):
        return type(value)(map(_duplicate, value))
    if type(value) is dict:
        return {key: _duplicate(item) for key, item in value.items()}
    return copy.deepcopy(value) if isinstance(value, np.ndarray | np.random.Generator | Layer) else value


def _is_json(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_json, value))
    if type(value) is dict:
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    return value is None or isinstance(value, bool | int | float | str | np.integer | np.floating | np.bool_)


def _like(live: Any, loaded: Any) -> Any:
    """JSON has no tuples, enums or NumPy scalars: give a loaded value the types that the live one has."""
    if isinstance(live, dict):
        return {key: _like(live.get(key), item) for key, item in loaded.items()}
    if isinstance(live, list | tuple):
        return type(live)(map(_like, live, loaded))
    return loaded if live is None else type(live)(loaded)
