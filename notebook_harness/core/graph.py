"""Layers wired together, which is itself a layer."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from notebook_harness.core.function import as_layer
from notebook_harness.core.layer import Gradients, Layer, Part, Pullback, Saved, as_gradients
from notebook_harness.errors import UsageError, unknown
from notebook_harness.numerics.floats import is_float


class Graph(Layer):
    """`Graph(["x"], {"h": (dense, "x"), "y": (np.add, "h", "x")}, "y")`.

    A node is a layer followed by the names of its inputs. `"h:1"` is the second output of `h`.
    """

    def __init__(
        self, inputs: Sequence[str], nodes: Mapping[str, Sequence[Any]], outputs: str | Sequence[str] | None = None
    ) -> None:
        self._inputs = (inputs,) if isinstance(inputs, str) else tuple(inputs)
        self._nodes: dict[str, Layer] = {}
        self._sources: dict[str, tuple[str, ...]] = {}
        for name, node in nodes.items():
            if name in self._inputs or not name.isidentifier():
                raise UsageError(f"a node's name must be an identifier that no input has; got {name!r}")
            if not isinstance(node, tuple | list) or not node:
                raise UsageError(f"node {name!r} must be a tuple: its layer, then the names of its inputs")
            self._sources[name] = self._known(node[1:])
            self._nodes[name] = as_layer(node[0], f"node {name!r}")
        if not self._nodes:
            raise UsageError("a graph needs at least one node")
        outputs = outputs or list(self._nodes)[-1]
        self._single = isinstance(outputs, str)
        self._outputs = self._known([outputs] if isinstance(outputs, str) else outputs)

    @classmethod
    def chain(cls, **layers: Any) -> Self:
        """Each layer feeds the next."""
        sources = ["input", *layers]
        return cls(["input"], {name: (layer, sources[i]) for i, (name, layer) in enumerate(layers.items())})

    def _known(self, names: Sequence[str]) -> tuple[str, ...]:
        known = [*self._inputs, *self._nodes]
        for name in names:
            if str(name).partition(":")[0] not in known:
                raise unknown("input or earlier node", name, known)
        return tuple(name.removesuffix(":0") for name in names)

    def _fields(self) -> dict[str, Any]:
        return self._nodes

    def _with_nodes(self, change: Callable[[str, Layer], Layer]) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _nodes={name: change(name, layer) for name, layer in self._nodes.items()})
        return twin

    def with_arrays(self, arrays: Mapping[str, np.ndarray]) -> Self:
        for name in arrays:
            if name.partition(".")[0] not in self._nodes:
                raise unknown("weight of the graph:", name, self.named_weights())
        given = Saved({}, dict(arrays))
        return self._with_nodes(lambda name, layer: layer.with_arrays(given.under(name).arrays))

    def rebuilt(self, saved: Saved) -> Layer:
        return self._with_nodes(lambda name, layer: layer.rebuilt(saved.under(name)))

    def independent_reference(self) -> Layer | None:
        references = {name: found for name, layer in self._nodes.items() if (found := layer.independent_reference())}
        return self._with_nodes(lambda name, _: references[name]) if len(references) == len(self._nodes) else None

    def description(self) -> str:
        calls = (f"{name} = {layer.title()}({', '.join(self._sources[name])})" for name, layer in self._nodes.items())
        return "\n".join(calls)

    def signature(self) -> inspect.Signature | None:
        return inspect.Signature([inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in self._inputs])

    def has_backward(self) -> bool:
        return all(layer.has_backward() for layer in self._nodes.values())

    def _run(self, inputs: tuple, keywords: dict[str, Any], call: Callable[..., Any]) -> Any:
        values = dict(zip(self._inputs, inputs, strict=False)) | keywords
        for name, layer in self._nodes.items():
            outputs = call(name, layer, *(values[source] for source in self._sources[name]))
            values |= dict(zip(_output_names(name, outputs), _as_tuple(outputs), strict=True))
        return values[self._outputs[0]] if self._single else tuple(values[name] for name in self._outputs)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return self._run(inputs, keywords, lambda name, layer, *arguments: layer.forward(*arguments))

    def parts(self, *inputs: Any, **keywords: Any) -> list[Part]:
        found = []

        def record(name: str, layer: Layer, *arguments: np.ndarray) -> Any:
            found.append(Part(name, layer.with_arrays({}), tuple(np.array(argument) for argument in arguments)))
            return layer.forward(*arguments)

        with contextlib.suppress(Exception):  # the node that raised is the last part, and will be blamed
            self._run(inputs, keywords, record)
        return found

    def vjp(self, *inputs: Any, **keywords: Any) -> tuple[Any, Pullback]:
        tape: list[tuple[str, Any, Pullback]] = []

        def record(name: str, layer: Layer, *arguments: np.ndarray) -> Any:
            tape.append((name, *layer.vjp(*arguments)))
            return tape[-1][1]

        def pullback(upstream: Any) -> Gradients:
            totals: dict[str, np.ndarray] = {}
            weights: dict[str, np.ndarray | None] = {}
            _accumulate(totals, self._outputs, _as_tuple(upstream))
            for name, outputs, pull in reversed(tape):
                pairs = zip(_output_names(name, outputs), _as_tuple(outputs), strict=True)
                grads = [totals.get(key, np.zeros_like(y)) if is_float(y.dtype) else None for key, y in pairs]
                gradients = as_gradients(pull(tuple(grads) if isinstance(outputs, tuple | list) else grads[0]))
                _accumulate(totals, self._sources[name], gradients.inputs)
                weights |= {f"{name}.{key}": value for key, value in gradients.weights.items()}
            return Gradients(tuple(totals.get(name) for name in (*self._inputs[: len(inputs)], *keywords)), weights)

        return self._run(inputs, keywords, record), pullback


def _as_tuple(outputs: Any) -> tuple:
    return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)


def _output_names(node: str, outputs: Any) -> list[str]:
    return [f"{node}:{i}" if i else node for i in range(len(_as_tuple(outputs)))]


def _accumulate(totals: dict[str, np.ndarray], names: Sequence[str], gradients: Sequence[np.ndarray | None]) -> None:
    for name, gradient in zip(names, gradients, strict=False):
        if gradient is not None:
            totals[name] = totals[name] + gradient if name in totals else gradient
