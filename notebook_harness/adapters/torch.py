"""A `torch.nn.Module` as a layer. The user's module is copied, and never called."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch

from notebook_harness.core.inputs import as_array
from notebook_harness.core.layer import Gradients, Layer, Pullback, Saved
from notebook_harness.errors import unknown


def to_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _tensors(outputs: Any) -> list[torch.Tensor]:
    """The tensors in a nest of tuples and dictionaries, such as an LSTM's `(y, (h, c))`."""
    if isinstance(outputs, torch.Tensor):
        return [outputs]
    nested = outputs.values() if isinstance(outputs, Mapping) else outputs if isinstance(outputs, tuple | list) else ()
    return [tensor for item in nested for tensor in _tensors(item)]


def _arrays(outputs: Any) -> Any:
    return as_array(outputs) if isinstance(outputs, torch.Tensor) else tuple(map(as_array, _tensors(outputs)))


class TorchModule(Layer):
    float64_defines_domain = True

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._seed = 0

    def title(self) -> str:
        return type(self._module).__name__

    def description(self) -> str:
        return repr(self._module)

    def signature(self) -> inspect.Signature | None:
        return inspect.signature(self._module.forward)

    def has_backward(self) -> bool:
        return True

    def named_weights(self) -> dict[str, np.ndarray]:
        return {name: as_array(p) for name, p in self._module.named_parameters() if p.is_floating_point()}

    def named_state(self) -> dict[str, np.ndarray]:
        return {name: as_array(buffer) for name, buffer in self._module.named_buffers()}

    def frozen_weights(self) -> set[str]:
        return {name for name, parameter in self._module.named_parameters() if not parameter.requires_grad}

    def with_arrays(self, arrays: Mapping[str, np.ndarray]) -> Self:
        twin = type(self)(copy.deepcopy(self._module))
        twin._assign(arrays)
        return twin

    def _assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        tensors = {**dict(self._module.named_parameters()), **dict(self._module.named_buffers())}
        for name, array in arrays.items():
            if name not in tensors:
                raise unknown(f"weight of {self.title()}:", name, tensors)
            tensors[name].data = to_tensor(array.copy()).to(tensors[name].device)

    def reset(self, state: Mapping[str, np.ndarray], seed: int) -> None:
        self._assign(state)
        self._seed = seed

    @contextmanager
    def _seeded(self) -> Iterator[None]:
        """Dropout replays under the harness's seed, and the global generator is left as it was."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._seed)
            yield

    def forward(self, *inputs: np.ndarray, **keywords: np.ndarray) -> Any:
        with self._seeded(), torch.no_grad():
            return _arrays(self._module(*map(to_tensor, inputs), **{k: to_tensor(v) for k, v in keywords.items()}))

    def vjp(self, *inputs: np.ndarray, **keywords: np.ndarray) -> tuple[Any, Pullback]:
        leaves = [to_tensor(array) for array in (*inputs, *keywords.values())]
        with self._seeded(), torch.enable_grad():
            # Autograd forbids in-place work on a leaf, which ReLU(inplace=True) would do.
            passed = [leaf.requires_grad_().clone() if leaf.is_floating_point() else leaf for leaf in leaves]
            outputs = self._module(*passed[: len(inputs)], **dict(zip(keywords, passed[len(inputs) :], strict=True)))

        def pullback(upstream: Any) -> Gradients:
            grads = upstream if isinstance(upstream, tuple) else (upstream,)
            roots = [(y, to_tensor(g)) for y, g in zip(_tensors(outputs), grads, strict=True) if y.requires_grad]
            weights = {name: p for name, p in self._module.named_parameters() if p.requires_grad}
            sources = [*(leaf for leaf in leaves if leaf.requires_grad), *weights.values()]
            found: Any = [None] * len(sources)
            if roots and sources:
                found = torch.autograd.grad([y for y, _ in roots], sources, [g for _, g in roots], allow_unused=True)
            by_id = {
                id(source): None if g is None else as_array(g.to_dense())
                for source, g in zip(sources, found, strict=True)
            }
            return Gradients(tuple(by_id.get(id(x)) for x in leaves), {n: by_id[id(p)] for n, p in weights.items()})

        return _arrays(outputs), pullback

    def save(self) -> Saved:
        tensors = {name: as_array(t) for name, t in self._module.state_dict().items() if isinstance(t, torch.Tensor)}
        return Saved({}, tensors, ("anything outside the state_dict (pass rebuild= to test it)",))

    def rebuilt(self, saved: Saved) -> Layer:
        """A module's constructor arguments are unknown, so a copy with scrambled tensors stands in for a fresh one."""
        live = {**self.named_weights(), **self.named_state()}
        scrambled = {
            name: np.array(np.flip(a) + np.ones((), a.dtype)) for name, a in live.items() if name in saved.arrays
        }
        return self.with_arrays(scrambled).loaded(saved)

    def loaded(self, saved: Saved) -> Layer:
        twin = self.with_arrays({})
        extra = {name: v for name, v in twin._module.state_dict().items() if not isinstance(v, torch.Tensor)}
        twin._module.load_state_dict({**extra, **{name: to_tensor(array) for name, array in saved.arrays.items()}})
        return twin
