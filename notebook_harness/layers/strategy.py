"""`nh.Strategy`: one operator with several implementations, and the rule that picks among them."""

from __future__ import annotations

import copy
import inspect
import logging
import math
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np

from notebook_harness.core.function import as_layer
from notebook_harness.core.layer import Layer, Part, Pullback, Saved
from notebook_harness.core.result import Exhibits
from notebook_harness.core.spec import Spec
from notebook_harness.errors import UsageError, unknown
from notebook_harness.layers import strategy_cases
from notebook_harness.numerics.floats import identical

GENERIC = "generic"
Shapes = tuple[tuple[int, ...], ...]

_LOG = logging.getLogger(__name__)


class NotOptimisedWarning(UserWarning):
    """A strategy fell back on a generic implementation."""


@dataclass(frozen=True)
class Implementation:
    """`when` takes the shape of each input, and says whether this implementation can run them."""

    name: str
    layer: Any
    _: KW_ONLY
    target: str = GENERIC
    priority: float = 10
    when: Callable[..., object] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name):
            raise UsageError(f'an implementation starts with its name, as in ("tiled", layer); got {self.name!r}')
        if not isinstance(self.priority, numbers.Real):
            raise UsageError(f"the priority of {self.name!r} must be a number; got {self.priority!r}")
        if not (self.when is None or callable(self.when)):
            raise UsageError(f"when= of {self.name!r} must be a function of shapes, such as lambda x: x[0] < 32")
        object.__setattr__(self, "layer", as_layer(self.layer, f"implementation {self.name!r}"))

    def accepts(self, shapes: Shapes) -> bool:
        return self.when is None or bool(self.when(*shapes))


@dataclass(frozen=True)
class Workload:
    """What a cost is measured on."""

    target: str
    shapes: Shapes
    dtypes: tuple[str, ...]


@dataclass(frozen=True)
class Choice:
    implementation: Implementation
    reason: str

    @property
    def name(self) -> str:
        return self.implementation.name


#: By an implementation's name, or by `(name, shapes)`; or a function that gives None for what is not measured.
Costs = Mapping[Any, float] | Callable[[str, Workload], float | None]


class Strategy(Layer):
    """Runs one of several implementations, which share their weights.

    The candidates are those for `target` whose condition holds, or failing any, the generic ones. Among
    them the lowest measured cost wins; with none measured, the highest priority, and the first on a tie.
    """

    def __init__(
        self,
        implementations: Sequence[Implementation],
        *,
        name: str = "strategy",
        target: str = "cuda",
        costs: Costs | None = None,
    ) -> None:
        listed = tuple(implementations) if isinstance(implementations, list | tuple) else ()
        if not listed or not all(isinstance(item, Implementation) for item in listed):
            raise UsageError('Strategy takes a list of implementations, such as [nh.Implementation("tiled", layer)]')
        self.implementations, self.name, self.target, self.pin = listed, name, target, ""
        if len(set(self.names)) < len(listed):
            raise UsageError(f"each implementation needs a name of its own; got {', '.join(self.names)}")
        _check_shared_arrays(listed)
        self.costs = self._checked(costs)

    @property
    def names(self) -> list[str]:
        return [implementation.name for implementation in self.implementations]

    def _checked(self, costs: Costs | None) -> Costs | None:
        if costs is None or callable(costs):
            return costs
        if not isinstance(costs, Mapping):
            raise UsageError("costs must be a dictionary from names to costs, or a function (name, workload)")
        for key, cost in costs.items():
            if (name := key[0] if isinstance(key, tuple) else key) not in self.names:
                raise unknown("implementation in costs:", name, self.names)
            if not isinstance(cost, numbers.Real):
                raise UsageError(f"the cost of {key!r} must be a number; got {cost!r}")
        return dict(costs)

    def _with(self, **changes: Any) -> Self:
        twin = copy.copy(self)
        vars(twin).update(changes)
        return twin

    def with_costs(self, costs: Costs | None) -> Self:
        return self._with(costs=self._checked(costs))

    def pinned(self, name: str) -> Self:
        """A copy that always runs this implementation."""
        if name not in self.names:
            raise unknown("implementation", name, self.names)
        return self._with(pin=name)

    def workload(self, *inputs: Any, **keywords: Any) -> Workload:
        signature = self.signature() if keywords else None
        named = signature.bind(*inputs, **keywords) if signature else None
        arrays = (*named.args, *named.kwargs.values()) if named else (*inputs, *keywords.values())
        dtypes = tuple(str(getattr(array, "dtype", "")) for array in arrays)
        return Workload(self.target, tuple(tuple(np.shape(array)) for array in arrays), dtypes)

    def choose(self, *inputs: Any, **keywords: Any) -> Choice:
        """The implementation that these inputs get, and why."""
        return self.choice_for(self.workload(*inputs, **keywords))

    def choice_for(self, workload: Workload) -> Choice:
        if self.pin:
            return Choice(self.implementations[self.names.index(self.pin)], "it is pinned")
        for target in (self.target, GENERIC):
            if candidates := [i for i in self.implementations if i.target == target and i.accepts(workload.shapes)]:
                best = self._best(candidates, workload)
                fall_back = f"nothing for {self.target} takes these shapes, so the generic fall-back runs"
                return best if target == self.target else replace(best, reason=f"{fall_back}: {best.reason}")
        raise UsageError(
            f"no implementation of {self.name} takes shapes {' and '.join(map(str, workload.shapes))} "
            f"on {self.target}. Add a generic one with no condition."
        )

    def _best(self, candidates: list[Implementation], workload: Workload) -> Choice:
        if len(candidates) == 1:
            return Choice(candidates[0], "it is the only candidate")
        costs = {i.name: cost for i in candidates if (cost := self._cost(i.name, workload)) is not None}
        if costs:
            best = min((i for i in candidates if i.name in costs), key=lambda i: costs[i.name])
            others = (
                f"{i.name} {costs[i.name]:.3g}" if i.name in costs else f"{i.name} unmeasured" for i in candidates
            )
            return Choice(best, f"it has the lowest measured cost ({', '.join(others)})")
        best = max(candidates, key=lambda i: i.priority)
        tied = sum(i.priority == best.priority for i in candidates) > 1
        priorities = ", ".join(f"{i.name} {i.priority:g}" for i in candidates)
        return Choice(best, f"it {'is the first with' if tied else 'has'} the highest priority ({priorities})")

    def _cost(self, name: str, workload: Workload) -> float | None:
        """A measurement that failed, and gave NaN or infinity, counts as none."""
        if callable(self.costs):
            cost = self.costs(name, workload)
        else:
            cost = self.costs.get((name, workload.shapes), self.costs.get(name)) if self.costs else None
        return cost if cost is not None and math.isfinite(cost) else None

    def _chosen(self, inputs: tuple, keywords: dict[str, Any]) -> Layer:
        choice = self.choose(*inputs, **keywords)
        _LOG.debug("%s runs %s: %s", self.name, choice.name, choice.reason)
        if choice.implementation.target != self.target and not self.pin:
            message = f"{self.name} is not optimised for {self.target} at these shapes: it runs {choice.name!r}"
            warnings.warn(message, NotOptimisedWarning, stacklevel=3)
        return choice.implementation.layer

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return self._chosen(inputs, keywords).forward(*inputs, **keywords)

    def vjp(self, *inputs: Any, **keywords: Any) -> tuple[Any, Pullback]:
        return self._chosen(inputs, keywords).vjp(*inputs, **keywords)

    def has_backward(self) -> bool:
        return all(i.layer.has_backward() for i in self.implementations if self.pin in ("", i.name))

    def has_own_pullback(self) -> bool:
        return all(i.layer.has_own_pullback() for i in self.implementations)

    def _children(self) -> list[tuple[str, Layer]]:
        return [(i.name, i.layer) for i in self.implementations]

    def _with_children(self, change: Callable[[Layer], Layer]) -> Self:
        return self._with_layers(lambda i: change(i.layer))

    def running_state(self) -> set[str]:
        return self._plainest.running_state()

    def frozen_elements(self) -> dict[str, np.ndarray]:
        return self._plainest.frozen_elements()

    def parts(self, *inputs: Any, **keywords: Any) -> list[Part]:
        chosen = self.choose(*inputs, **keywords).implementation
        return [Part(chosen.name, chosen.layer, keywords or inputs)]

    @property
    def _plainest(self) -> Layer:
        """The implementation that the others are held against: generic and unconditional, if there is one."""
        return min(self.implementations, key=lambda i: (i.when is not None, i.target != GENERIC)).layer

    def title(self) -> str:
        return self.name

    def description(self) -> str:
        return self._plainest.description()

    def signature(self) -> inspect.Signature | None:
        return self._plainest.signature()

    def independent_reference(self) -> Layer | None:
        return next(filter(None, (i.layer.independent_reference() for i in self.implementations)), None)

    def float64_form(self) -> Layer:
        if reference := self.independent_reference():
            return reference.astype(np.float64)
        if any(i.when is None for i in self.implementations):
            return self._plainest.float64_form()
        return self._with(pin="").astype(np.float64)

    def covering(self, spec: Spec) -> Spec:
        return strategy_cases.covering(spec)

    def exhibits(self, spec: Spec) -> Exhibits:
        return strategy_cases.exhibits(spec)

    def strategy(self) -> Self:
        """Any layer with this method has all the implementations of what it gives validated."""
        return self

    def named_weights(self) -> dict[str, np.ndarray]:
        return self._plainest.named_weights()

    def named_state(self) -> dict[str, np.ndarray]:
        return self._plainest.named_state()

    def frozen_weights(self) -> set[str]:
        return self._plainest.frozen_weights()

    def _with_layers(self, change: Callable[[Implementation], Layer]) -> Self:
        return self._with(implementations=tuple(replace(i, layer=change(i)) for i in self.implementations))

    def with_arrays(self, arrays: Mapping[str, np.ndarray]) -> Self:
        return self._with_layers(lambda i: i.layer.with_arrays(arrays))

    def reset(self, state: Mapping[str, np.ndarray], seed: int) -> None:
        for implementation in self.implementations:
            implementation.layer.reset(state, seed)

    def save(self) -> Saved:
        each = {i.name: i.layer.save() for i in self.implementations}
        described = {
            i.name: {"target": i.target, "priority": float(i.priority), "settings": each[i.name].settings}
            for i in self.implementations
        }
        arrays = {name: array for saved in each.values() for name, array in saved.arrays.items()}
        unsaved = [f"{name}.{item}" for name, saved in each.items() for item in saved.unsaved]
        settings = {"target": self.target, "pin": self.pin, "implementations": described}
        return Saved(settings, arrays, (*unsaved, "costs") if self.costs else tuple(unsaved))

    def rebuilt(self, saved: Saved) -> Layer:
        implementations = []
        for live in self.implementations:
            stored = saved.settings["implementations"][live.name]
            layer = live.layer.rebuilt(Saved(stored["settings"], saved.arrays))
            implementations.append(replace(live, layer=layer, target=stored["target"], priority=stored["priority"]))
        return self._with(
            implementations=tuple(implementations), target=saved.settings["target"], pin=saved.settings["pin"]
        )

    def loaded(self, saved: Saved) -> Layer:
        return self._with_layers(lambda i: i.layer.loaded(Saved({}, saved.arrays)))


def _check_shared_arrays(implementations: Sequence[Implementation]) -> None:
    first, *others = [(i.name, {**i.layer.named_weights(), **i.layer.named_state()}) for i in implementations]
    for name, arrays in others:
        if arrays.keys() != first[1].keys():
            held = [f"{owner!r} has {', '.join(names) or 'none'}" for owner, names in (first, (name, arrays))]
            raise UsageError(f"implementations must hold the same weights, but {' and '.join(held)}")
        for key, array in arrays.items():
            if not (array is first[1][key] or identical(array, first[1][key])):
                raise UsageError(f"{key!r} differs between {first[0]!r} and {name!r}: give both the same array")
