"""Layers wired together, which is itself a layer."""

from __future__ import annotations

import contextlib
import copy
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from notebook_harness.core.function import as_layer
from notebook_harness.core.layer import Gradients, Layer, Part, Pullback, Saved, as_gradients
from notebook_harness.core.result import Box, Exhibits
from notebook_harness.core.spec import Spec
from notebook_harness.errors import UsageError, unknown
from notebook_harness.numerics.floats import is_float
from notebook_harness.numerics.tolerance import nudged

#: No node can have this name, since it isn't an identifier.
_WIRING = "(wiring)"
_SOURCE = re.compile(r"(\w+)(?::(\d+))?")


@dataclass(frozen=True)
class _Wiring:
    inputs: Sequence[str]
    #: By node, in running order.
    sources: Mapping[str, Sequence[str]]
    #: By node: the node whose layer it runs. That is itself, unless it shares an earlier one's weights.
    owners: Mapping[str, str]
    #: A bare name gives a bare array.
    outputs: str | Sequence[str]
    no_grad: Sequence[str]

    @property
    def ends(self) -> Sequence[str]:
        return [self.outputs] if isinstance(self.outputs, str) else self.outputs

    def feeding(self, stop_at: Sequence[str] = ()) -> list[str]:
        """The nodes that reach an output without passing through one of `stop_at`."""
        needed = {_node_of(end) for end in self.ends}
        for name in reversed(list(self.sources)):
            if name in needed and name not in stop_at:
                needed |= {_node_of(source) for source in self.sources[name]}
        return [name for name in self.sources if name in needed and name not in stop_at]


class Graph(Layer):
    """`Graph(["x"], {"h": (dense, "x"), "y": (add, "h", "x")}, "y")`.

    A node is a layer followed by the names of its inputs. `"h:1"` is the second output of `h`. A layer that
    is given to several nodes shares its weights among them. No gradient flows through the nodes in `no_grad`.
    """

    _roughness = 0.0
    _rounding_noise: np.random.Generator

    def __init__(
        self,
        inputs: Sequence[str],
        nodes: Mapping[str, Sequence[Any]],
        outputs: str | Sequence[str] | None = None,
        *,
        no_grad: Sequence[str] = (),
    ) -> None:
        known = _listed(inputs)
        if not isinstance(nodes, Mapping) or not nodes:
            raise UsageError('a graph needs a dictionary of nodes, such as {"y": (layer, "x")}')
        _check_names([*known, *nodes])
        self._layers: dict[str, Layer] = {}
        sources, owners = {}, {}
        for name, node in nodes.items():
            if not isinstance(node, tuple | list) or not node:
                raise UsageError(f"node {name!r} must be a tuple: its layer, then the names of its inputs")
            layer = as_layer(node[0], f"node {name!r}")
            sources[name] = [_checked_source(source, known) for source in node[1:]]
            _check_arity(name, layer, sources[name])
            sharing = (other for other in self._layers if nodes[other][0] is node[0] and layer.named_weights())
            owners[name] = next(sharing, name)
            self._layers.setdefault(owners[name], layer)
            known.append(name)
        if strays := [name for name in _listed(no_grad) if name not in nodes]:
            raise unknown("node in no_grad:", strays[0], nodes)
        outputs = outputs or known[-1]
        ends = [_checked_source(end, known) for end in _listed(outputs)]
        self._wiring = _Wiring(
            _listed(inputs), sources, owners, ends[0] if isinstance(outputs, str) else ends, _listed(no_grad)
        )
        if unused := [name for name in nodes if name not in self._wiring.feeding()]:
            raise UsageError(f"node {unused[0]!r} leads to no output: connect it, list it in outputs, or remove it")

    @staticmethod
    def chain(**layers: Any) -> Graph:
        """Each layer feeds the next."""
        sources = ["input", *layers]
        return Graph(["input"], {name: (layer, sources[i]) for i, (name, layer) in enumerate(layers.items())})

    @property
    def nodes(self) -> dict[str, Layer]:
        return {name: self._layers[owner] for name, owner in self._wiring.owners.items()}

    def _with_layers(self, change: Callable[[str, Layer], Layer]) -> Self:
        twin = copy.copy(self)
        twin._layers = {name: change(name, layer) for name, layer in self._layers.items()}
        return twin

    def _children(self) -> list[tuple[str, Layer]]:
        return list(self._layers.items())

    def _with_children(self, change: Callable[[Layer], Layer]) -> Self:
        return self._with_layers(lambda _, layer: change(layer))

    def replaced(self, **layers: Any) -> Self:
        """A copy with other layers in some nodes, such as your own kernel inside a trusted network."""
        if strays := [name for name in layers if name not in self._layers]:
            raise unknown("node", strays[0], self._layers)
        given = {name: as_layer(layer, f"node {name!r}") for name, layer in layers.items()}
        for name, layer in given.items():
            _check_arity(name, layer, self._wiring.sources[name])
        return self._with_layers(lambda name, layer: given.get(name, layer))

    def description(self) -> str:
        own = "" if type(self) is Graph else super().description()
        calls = (
            f"{name} = {node.title()}({', '.join(self._wiring.sources[name])})" for name, node in self.nodes.items()
        )
        return own or "\n".join(calls)

    def signature(self) -> inspect.Signature:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature([inspect.Parameter(name, kind) for name in self._wiring.inputs])

    def exhibits(self, spec: Spec) -> Exhibits:
        ends = {_node_of(end) for end in self._wiring.ends}
        boxes = [Box(name, is_output=name in ends) for name in self._wiring.inputs]
        for name, layer in self.nodes.items():
            sources = tuple(dict.fromkeys(map(_node_of, self._wiring.sources[name])))
            boxes.append(Box(name, layer.title(), sources, name in ends))
        unverified = []
        if spec.reference is None:
            unverified.append("wiring: the float64 form is wired as the graph is. Give reference= to test that too")
        if (lacking := self._without_backward()) and len(lacking) < len(self._differentiable):
            unverified.append(f"gradients: no backward in {', '.join(lacking)}. List in no_grad= those that need none")
        return Exhibits(diagram=tuple(boxes), unverified=tuple(unverified))

    def independent_reference(self) -> Layer | None:
        references = {name: found for name, layer in self._layers.items() if (found := layer.independent_reference())}
        return self._with_layers(lambda name, _: references[name]) if len(references) == len(self._layers) else None

    def float64_form(self) -> Layer:
        """Each node that has a reference is held against it, even if others have none."""
        if type(self).independent_reference is not Graph.independent_reference:
            return super().float64_form()
        return self._with_layers(lambda _, layer: layer.float64_form())

    def _gathered(self, take: Callable[[Layer], Mapping[str, np.ndarray]]) -> dict[str, np.ndarray]:
        return {f"{name}.{key}": array for name, layer in self._layers.items() for key, array in take(layer).items()}

    def named_weights(self) -> dict[str, np.ndarray]:
        return self._gathered(lambda layer: layer.named_weights())

    def named_state(self) -> dict[str, np.ndarray]:
        return self._gathered(lambda layer: layer.named_state())

    def frozen_weights(self) -> set[str]:
        trained = {self._wiring.owners[name] for name in self._differentiable}
        return {
            f"{name}.{key}"
            for name, layer in self._layers.items()
            for key in (layer.frozen_weights() if name in trained else layer.named_weights())
        }

    def _shared_out(self, arrays: Mapping[str, np.ndarray]) -> dict[str, dict[str, np.ndarray]]:
        shares: dict[str, dict[str, np.ndarray]] = {name: {} for name in self._layers}
        for name, array in arrays.items():
            node, _, own = name.partition(".")
            if node not in shares:
                raise unknown("weight of the graph:", name, self.named_weights())
            shares[node][own] = array
        return shares

    def with_arrays(self, arrays: Mapping[str, np.ndarray]) -> Self:
        shares = self._shared_out(arrays)
        return self._with_layers(lambda name, layer: layer.with_arrays(shares[name]))

    def borrowing(self, weights: Mapping[str, np.ndarray]) -> Layer:
        shares = self._shared_out(weights)
        return self._with_layers(lambda name, layer: layer.borrowing(shares[name]) if shares[name] else layer)

    def placed(self, neighbours: Sequence[object]) -> Layer:
        return self._with_layers(lambda _, layer: layer.placed([*neighbours, *self._layers.values()]))

    def reset(self, state: Mapping[str, np.ndarray], seed: int) -> None:
        shares = self._shared_out(state)
        for number, (name, layer) in enumerate(self._layers.items(), 1):
            layer.reset(shares[name], hash((seed, number)) % 2**32)

    def save(self) -> Saved:
        each = {name: layer.save() for name, layer in self._layers.items()}
        return Saved(
            {_WIRING: asdict(self._wiring), **{name: saved.settings for name, saved in each.items()}},
            {f"{name}.{key}": array for name, saved in each.items() for key, array in saved.arrays.items()},
            tuple(f"{name}.{item}" for name, saved in each.items() for item in saved.unsaved),
        )

    def rebuilt(self, saved: Saved) -> Layer:
        fresh = self._with_layers(lambda name, layer: layer.rebuilt(saved.under(name)))
        fresh._wiring = _Wiring(**saved.settings[_WIRING])
        return fresh

    def loaded(self, saved: Saved) -> Layer:
        return self._with_layers(lambda name, layer: layer.loaded(saved.under(name)))

    @property
    def _differentiable(self) -> list[str]:
        return self._wiring.feeding(stop_at=self._wiring.no_grad)

    def _without_backward(self) -> list[str]:
        nodes = self.nodes
        return [name for name in self._differentiable if not nodes[name].has_backward()]

    def has_backward(self) -> bool:
        return bool(self._differentiable) and not self._without_backward()

    def has_own_pullback(self) -> bool:
        nodes = self.nodes
        return all(nodes[name].has_own_pullback() for name in self._differentiable)

    def stock_gradients(self, *inputs: Any, **keywords: Any) -> set[int | str]:
        """An input counts if every node that reads it has stock kernels for it."""
        weights: set[int | str] = set()
        handwritten = set()
        for part in self.parts(*inputs, **keywords):
            stock = part.layer.stock_gradients(*part.inputs) if part.name in self._differentiable else set()
            weights |= {f"{self._wiring.owners[part.name]}.{key}" for key in stock if isinstance(key, str)}
            handwritten |= {source for n, source in enumerate(self._wiring.sources[part.name]) if n not in stock}
        names = (*self._wiring.inputs[: len(inputs)], *keywords)
        return weights | {number for number, name in enumerate(names) if name not in handwritten}

    def out_of_place(self) -> Layer | None:
        twins = {name: twin for name, layer in self._layers.items() if (twin := layer.out_of_place())}
        return self._with_layers(lambda name, layer: twins.get(name) or layer.with_arrays({})) if twins else None

    def roughened(self, step: float) -> Layer:
        twin = self._with_children(lambda layer: layer.roughened(step) or layer)
        twin._roughness, twin._rounding_noise = step, np.random.default_rng(0)
        return twin

    def _stored(self, value: Any) -> Any:
        """What one node hands to the next."""
        if not self._roughness or value is None:
            return value
        if isinstance(value, tuple | list):
            return tuple(map(self._stored, value))
        return nudged({"": np.asarray(value)}, self._roughness, self._rounding_noise)[""]

    def _run(self, inputs: tuple, keywords: dict[str, Any], call: Callable[[str, Layer, list], Any]) -> Any:
        values = dict(zip(self._wiring.inputs, inputs, strict=False))
        if keywords or len(inputs) != len(self._wiring.inputs):
            values = dict(self.signature().bind(*inputs, **keywords).arguments)
        for name, layer in self.nodes.items():
            arguments = _looked_up(self._wiring.sources[name], values)
            try:
                outputs = call(name, layer, arguments)
            except Exception as error:
                error.add_note(f"in node {name!r} of the graph")
                raise
            values |= _by_name(name, self._stored(outputs))
        ends = _looked_up(self._wiring.ends, values)
        return ends[0] if isinstance(self._wiring.outputs, str) else tuple(ends)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return self._run(inputs, keywords, lambda _, layer, arguments: layer.forward(*arguments))

    def parts(self, *inputs: Any, **keywords: Any) -> list[Part]:
        found = []

        def record(name: str, layer: Layer, arguments: list) -> Any:
            found.append(Part(name, layer.with_arrays({}), tuple(np.array(argument) for argument in arguments)))
            return layer.forward(*arguments)

        with contextlib.suppress(Exception):  # the node that raised is the last part, and will be blamed
            self._run(inputs, keywords, record)
        return found

    def vjp(self, *inputs: Any, **keywords: Any) -> tuple[Any, Pullback]:
        if lacking := self._without_backward():
            raise UsageError(f"node {lacking[0]!r} has no backward. Give it one, or list it in no_grad=.")
        tape: list[tuple[str, Any, Pullback]] = []
        differentiable = self._differentiable

        def record(name: str, layer: Layer, arguments: list) -> Any:
            if name not in differentiable:
                return layer.forward(*arguments)
            tape.append((name, *layer.vjp(*arguments)))
            return tape[-1][1]

        def pullback(upstream: Any) -> Gradients:
            totals: dict[str, np.ndarray] = {}
            weights: dict[str, np.ndarray] = {}
            _accumulate(totals, self._wiring.ends, upstream if isinstance(upstream, tuple | list) else [upstream])
            for name, outputs, pull in reversed(tape):
                grads = tuple(_upstream_of(y, totals.pop(key, None)) for key, y in _by_name(name, outputs).items())
                gradients = as_gradients(pull(self._stored(grads if isinstance(outputs, tuple | list) else grads[0])))
                _accumulate(totals, self._wiring.sources[name], gradients.inputs)
                owned = (f"{self._wiring.owners[name]}.{key}" for key in gradients.weights)
                _accumulate(weights, owned, gradients.weights.values())
            return Gradients(tuple(map(totals.get, (*self._wiring.inputs[: len(inputs)], *keywords))), weights)

        return self._run(inputs, keywords, record), pullback


def _listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _node_of(source: str) -> str:
    return source.partition(":")[0]


def _check_names(names: list[str]) -> None:
    for name in names:
        if not (isinstance(name, str) and name.isidentifier()):
            raise UsageError(f"the name of a graph's input or node must be an identifier; got {name!r}")
    if len(set(names)) < len(names):
        raise UsageError(f"two of the graph's inputs and nodes are called {max(names, key=names.count)!r}")


def _checked_source(source: object, known: list[str]) -> str:
    found = _SOURCE.fullmatch(source) if isinstance(source, str) else None
    if not found or found[1] not in known:
        raise unknown("input or earlier node", source, known)
    return f"{found[1]}:{int(found[2])}" if int(found[2] or 0) else found[1]


def _check_arity(name: str, layer: Layer, sources: Sequence[str]) -> None:
    try:
        if signature := layer.signature():
            signature.bind(*sources)
    except TypeError as error:
        raise UsageError(f"node {name!r} can't call {layer.title()}({', '.join(sources)}): {error}") from None


def _by_name(node: str, outputs: Any) -> dict[str, Any]:
    several = outputs if isinstance(outputs, tuple | list) else [outputs]
    return {f"{node}:{number}" if number else node: output for number, output in enumerate(several)}


def _looked_up(sources: Sequence[str], values: Mapping[str, Any]) -> list[Any]:
    for source in sources:
        if source not in values:
            count = sum(_node_of(name) == _node_of(source) for name in values)
            raise UsageError(f"there is no {source!r}: {_node_of(source)!r} gives {count} output(s), numbered from 0")
    return [values[source] for source in sources]


def _upstream_of(output: Any, total: np.ndarray | None) -> np.ndarray | None:
    """A copy, since an add hands one array to both its sources, and a node may work in place on its own."""
    output = np.asarray(output)
    if not is_float(output.dtype):
        return None
    return np.zeros_like(output) if total is None else np.array(total, output.dtype)


def _accumulate(totals: dict[str, np.ndarray], names: Iterable[str], gradients: Iterable[np.ndarray | None]) -> None:
    for name, gradient in zip(names, gradients, strict=False):
        if gradient is not None:
            totals[name] = totals[name] + gradient if name in totals else gradient
