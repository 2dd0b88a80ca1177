"""Anything over tensors as a layer, with its gradients from autograd."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import numpy as np
import torch

from notebook_harness.adapters.torch import refusals
from notebook_harness.adapters.torch.tensors import (
    Loan,
    leaves_of_custom_functions,
    saving_rounded,
    seeded,
    tensors_in,
    to_array,
)
from notebook_harness.core.function import Function
from notebook_harness.core.layer import Gradients, Layer, Pullback, Refusal
from notebook_harness.core.runner import ContractError

#: A backward that draws random numbers again must not get its forward's.
_BACKWARD_SEED = 2**32


class Autograd(Layer):
    """Runs something over tensors. Arrays reach it as they are: strides, offsets and memory."""

    _device: torch.device | None = None
    _seed = 0
    _constant: frozenset[int] = frozenset()
    _roughness = 0.0
    #: The generators' states at the end of the last call.
    _drawn: Sequence[torch.Tensor] = ()

    def _call(self, *inputs: torch.Tensor, **keywords: torch.Tensor) -> Any:
        raise NotImplementedError

    def _trainable(self) -> dict[str, torch.Tensor]:
        return {}

    @property
    def device(self) -> torch.device:
        return self._device or torch.device("cpu")

    def has_backward(self) -> bool:
        return True

    def has_own_pullback(self) -> bool:
        return True

    def hold_constant(self, positions: frozenset[int]) -> None:
        self._constant = positions

    def may_refuse(self) -> bool:
        return True

    def refusal(self, error: BaseException) -> Refusal:
        return refusals.refusal(error)

    def roughened(self, step: float) -> Self:
        twin = copy.copy(self)
        twin._roughness = step
        return twin

    def draws(self) -> object:
        return [state.numpy().tobytes() for state in self._drawn]

    def placed(self, neighbours: Sequence[object]) -> Layer:
        devices = [other.device for other in neighbours if isinstance(other, torch.Tensor | Autograd)]
        elsewhere = [device for device in devices if device.type != "cpu"]
        if self._device is not None or not elsewhere:
            return self
        twin = copy.copy(self)
        twin._device = elsewhere[0]
        return twin

    @contextmanager
    def _running(self, loans: list[Loan], seed: int) -> Iterator[None]:
        """Dropout replays under the harness's seed, and the global generators are left as they were."""
        generators = [torch.default_generator]
        if self.device.type == "cuda":
            generators.append(torch.cuda.default_generators[self.device.index or 0])
        states = [generator.get_state() for generator in generators]
        try:
            for generator in generators:
                generator.manual_seed(seed)
            yield
            self._drawn = [generator.get_state() for generator in generators]
            for loan in loans:
                loan.write_back()
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    def _outputs(self, tensors: list[torch.Tensor], keywords: Mapping[str, Any]) -> list[torch.Tensor]:
        count = len(tensors) - len(keywords)
        returned = self._call(*tensors[:count], **dict(zip(keywords, tensors[count:], strict=True)))
        if not (outputs := tensors_in(returned)):
            raise ContractError(f"{self.title()} returned {type(returned).__name__}, which holds no tensor")
        return outputs

    def forward(self, *inputs: np.ndarray, **keywords: np.ndarray) -> Any:
        loans = [Loan(array, self.device) for array in (*inputs, *keywords.values())]
        with self._running(loans, self._seed), torch.no_grad():
            return _arrays(self._outputs([loan.tensor() for loan in loans], keywords))

    def _traced(
        self, loans: list[Loan], keywords: Mapping[str, Any]
    ) -> tuple[list[torch.Tensor], dict[int | str, torch.Tensor]]:
        """The outputs, and the leaves of their graph: inputs by position, and weights by name."""
        saving = saving_rounded(self._roughness) if self._roughness else nullcontext()
        with self._running(loans, self._seed), torch.enable_grad(), saving:
            pairs = [
                loan.tracked() if loan.is_float and n not in self._constant else (None, loan.tensor())
                for n, loan in enumerate(loans)
            ]
            outputs = self._outputs([tensor for _, tensor in pairs], keywords)
        leaves: dict[Any, torch.Tensor] = {n: leaf for n, (leaf, _) in enumerate(pairs) if leaf is not None}
        return outputs, leaves | self._trainable()

    def stock_gradients(self, *inputs: np.ndarray, **keywords: np.ndarray) -> set[int | str]:
        outputs, sources = self._traced([Loan(x, self.device) for x in (*inputs, *keywords.values())], keywords)
        handwritten = leaves_of_custom_functions(outputs)
        return {key for key, leaf in sources.items() if id(leaf) not in handwritten}

    def vjp(self, *inputs: np.ndarray, **keywords: np.ndarray) -> tuple[Any, Pullback]:
        loans = [Loan(array, self.device) for array in (*inputs, *keywords.values())]
        outputs, sources = self._traced(loans, keywords)
        seed, weights = self._seed + _BACKWARD_SEED, self._trainable()

        def pullback(upstream: Any) -> Gradients:
            grads = zip(outputs, upstream if isinstance(upstream, tuple | list) else (upstream,), strict=True)
            roots = [(y, Loan(grad, y.device)) for y, grad in grads if y.requires_grad]
            found: Any = [None] * len(sources)
            if roots and sources:
                # Autograd's own threads would not see the session that launches are logged in.
                same_thread = torch.autograd.set_multithreading_enabled(False)
                with same_thread, self._running([*loans, *(loan for _, loan in roots)], seed):
                    found = torch.autograd.grad(seeded(roots), list(sources.values()), allow_unused=True)
            arrays = {key: None if g is None else to_array(g) for key, g in zip(sources, found, strict=True)}
            return Gradients(tuple(map(arrays.get, range(len(loans)))), {name: arrays[name] for name in weights})

        return _arrays(outputs), pullback


def _arrays(outputs: list[torch.Tensor]) -> Any:
    return to_array(outputs[0]) if len(outputs) == 1 else tuple(map(to_array, outputs))


class TorchFunction(Autograd, Function):
    def __init__(self, function: Callable[..., Any], device: torch.device | None = None) -> None:
        super().__init__(function)
        self._device = device

    def _call(self, *inputs: torch.Tensor, **keywords: torch.Tensor) -> Any:
        return self._forward(*inputs, **keywords)

    def title(self) -> str:
        owner = getattr(self._forward, "__self__", None)
        return owner.__name__ if isinstance(owner, type) and self._forward.__name__ == "apply" else super().title()

    def compiled(self, compiler: Callable[[Any], Any]) -> Self:
        twin = copy.copy(self)
        twin._forward = compiler(self._forward)
        return twin

    def reset(self, state: Mapping[str, np.ndarray], seed: int) -> None:
        self._seed = int(seed)
