"""Anything over tensors as a layer, with its gradients from autograd."""

import copy
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import numpy as np
import torch
from torch.autograd import forward_ad

from notebook_harness.adapters.torch import refusals, saturation
from notebook_harness.adapters.torch.graphs import (
    accumulated,
    gradients,
    has_custom_functions,
    leaves_of_custom_functions,
    seeded,
)
from notebook_harness.adapters.torch.norms import ExactOnSingleValues
from notebook_harness.adapters.torch.tensors import Loan, saving_rounded, tensors_in, to_array, to_tensor
from notebook_harness.adapters.torch.watching import CallWatch, OverflowWatch, TypeWatch
from notebook_harness.core import nests
from notebook_harness.core.function import Function
from notebook_harness.core.layer import Gradients, Layer, Overflow, Pullback, Refusal, SecondDerivative
from notebook_harness.core.runner import ContractError
from notebook_harness.cuda import poison, unwritten
from notebook_harness.cuda.arguments import kernels_take_tensors
from notebook_harness.cuda.patches import Patches
from notebook_harness.numerics.floats import epsilon

#: A backward that draws random numbers again must not get its forward's.
_BACKWARD_SEED = 2**32
#: Positional and keyword arguments, with arrays anywhere among them.
Call = tuple[tuple[Any, ...], dict[str, Any]]


class Autograd(Layer):
    """Runs something over tensors. Arrays reach it as they are: strides, offsets and memory."""

    has_autodiff = True
    _device: torch.device | None = None
    #: What `astype` last made of it.
    _dtype: torch.dtype | None = None
    _autocast: torch.dtype | None = None
    _seed = 0
    _constant: frozenset[int] = frozenset()
    _roughness = 0.0
    #: The generators' states at the end of the last call.
    _drawn: Sequence[torch.Tensor] = ()

    def _call(self, *inputs: Any, **keywords: Any) -> Any:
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
        torch.clear_autocast_cache()  # an autocast block round the validation would keep old weights
        try:
            for generator in generators:
                generator.manual_seed(seed)
            with unwritten.in_torch(poison.current_word) if kernels_take_tensors.is_set() else nullcontext():
                yield
            self._drawn = [generator.get_state() for generator in generators]
            for loan in loans:
                loan.write_back()
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    def _loans(self, call: Call) -> list[Loan]:
        arrays, device = call[0] if _is_flat(call) else nests.leaves(call).values(), self.device
        return [Loan(array, device) for array in arrays]

    def _outputs(self, tensors: list[torch.Tensor], call: Call) -> list[torch.Tensor]:
        """With the tensors in place of the call's arrays."""
        is_flat = _is_flat(call)
        if not is_flat and (dtype := self._dtype or next((x.dtype for x in tensors if x.dtype == torch.float64), None)):
            for hidden in nests.hidden_arrays(call):  # a cache follows the layer into another dtype
                if isinstance(hidden, torch.Tensor) and hidden.is_floating_point() and hidden.itemsize > 1:
                    hidden.data = hidden.data.to(dtype)
        inputs, keywords = (tensors, {}) if is_flat else nests.holding(call, tensors)
        with torch.autocast(self.device.type, self._autocast) if self._autocast else nullcontext():
            returned = self._call(*inputs, **keywords)
        if not (outputs := tensors_in(returned)):
            raise ContractError(f"{self.title()} returned {type(returned).__name__}, which holds no tensor")
        return outputs

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        return self._watched((inputs, keywords), nullcontext())

    def _watched(self, call: Call, watch: AbstractContextManager[object]) -> Any:
        with self._running(loans := self._loans(call), self._seed), torch.no_grad():
            tensors = [loan.tensor() for loan in loans]
            with watch:
                outputs = self._outputs(tensors, call)
            return _arrays(outputs)

    def autocast_type(self, *inputs: Any, **keywords: Any) -> str | None:
        seen: set[str | None] = set()
        self._watched((inputs, keywords), CallWatch(lambda name, _: seen.add(name)))
        return max(filter(None, seen), key=epsilon, default=None)

    def under_autocast(self, dtype: str) -> Self:
        twin = copy.copy(self)
        twin._autocast = getattr(torch, dtype)
        return twin

    @contextmanager
    def without_autocast(self) -> Iterator[None]:
        switch, ours = torch.set_autocast_enabled, threading.current_thread()

        def only_off(*arguments: Any) -> None:
            *device, wanted = arguments
            switch(*device, wanted and threading.current_thread() is not ours)

        with torch.autocast(self.device.type, enabled=False), Patches() as patches:
            patches.set(torch, "set_autocast_enabled", only_off)
            yield

    def float_types(self, *inputs: Any, **keywords: Any) -> set[str]:
        self._watched((inputs, keywords), watch := TypeWatch())
        return watch.seen

    def normalises_single_values(self, *inputs: Any, **keywords: Any) -> bool:
        self._watched((inputs, keywords), watch := ExactOnSingleValues())
        return watch.has_seen_one

    def with_exact_norms(self) -> AbstractContextManager[object]:
        return ExactOnSingleValues()

    def saturation_causes(self, dtype: str) -> Mapping[str, Callable[[], AbstractContextManager[object]]]:
        return saturation.causes(dtype)

    def first_overflow(self, *inputs: Any, **keywords: Any) -> Overflow | None:
        self._watched((inputs, keywords), (watch := OverflowWatch()).watching())
        return watch.first

    def _graph(self, loans: list[Loan], call: Call) -> tuple[list[torch.Tensor], dict[int | str, torch.Tensor]]:
        """The outputs, and the leaves of their graph: inputs by position, and weights by name."""
        saving = saving_rounded(self._roughness) if self._roughness else nullcontext()
        with self._running(loans, self._seed), torch.enable_grad(), saving:
            pairs = [
                loan.tracked() if loan.is_float and n not in self._constant else (None, loan.tensor())
                for n, loan in enumerate(loans)
            ]
            outputs = self._outputs([tensor for _, tensor in pairs], call)
        leaves: dict[Any, torch.Tensor] = {n: leaf for n, (leaf, _) in enumerate(pairs) if leaf is not None}
        return outputs, leaves | self._trainable()

    def has_handwritten_gradients(self, *inputs: Any, **keywords: Any) -> bool:
        return has_custom_functions(self._graph(self._loans(call := (inputs, keywords)), call)[0])

    def stock_gradients(self, *inputs: Any, **keywords: Any) -> set[int | str]:
        outputs, sources = self._graph(self._loans(call := (inputs, keywords)), call)
        handwritten = leaves_of_custom_functions(outputs)
        return {key for key, leaf in sources.items() if id(leaf) not in handwritten}

    def vjp(self, *inputs: Any, **keywords: Any) -> tuple[Any, Pullback]:
        loans = self._loans(call := (inputs, keywords))
        outputs, sources = self._graph(loans, call)
        seed, weights = self._seed + _BACKWARD_SEED, self._trainable()

        def pullback(upstream: Any) -> Gradients:
            grads = zip(outputs, upstream if isinstance(upstream, tuple | list) else (upstream,), strict=True)
            roots = [(y, Loan(grad, y.device)) for y, grad in grads if y.requires_grad]
            found: Any = [None] * len(sources)
            if roots and sources:
                # Autograd's own threads would not see the session that launches are logged in.
                same_thread = torch.autograd.set_multithreading_enabled(False)
                with same_thread, self._running([*loans, *(loan for _, loan in roots)], seed):
                    found = gradients(seeded(roots), list(sources.values()))
            arrays = {key: None if g is None else to_array(g) for key, g in zip(sources, found, strict=True)}
            by_input = nests.holding((*inputs, *keywords.values()), map(arrays.get, range(len(loans))))
            return Gradients(by_input, {name: arrays[name] for name in weights})

        return _arrays(outputs), pullback

    def forward_mode(self, tangents: Mapping[int, np.ndarray], /, *inputs: Any, **keywords: Any) -> list[np.ndarray]:
        loans = self._loans(call := (inputs, keywords))
        with self._running(loans, self._seed), torch.enable_grad(), forward_ad.dual_level() as level:
            tensors = [loan.tensor() for loan in loans]
            for n, tangent in tangents.items():  # forward_ad.make_dual would load TorchScript, which takes seconds
                tensors[n] = torch._make_dual(tensors[n], to_tensor(tangent).to(tensors[n]), level=level).clone()
            with torch.no_grad():  # torch's stand-in for a missing tangent imports its compiler, which takes a second
                for weight in self._trainable().values():
                    weight.copy_(torch._make_dual(weight.detach(), torch.zeros_like(weight), level=level))
            duals = [forward_ad.unpack_dual(y) for y in self._outputs(tensors, call) if y.is_floating_point()]
            return [to_array(torch.zeros_like(y) if slope is None else slope) for y, slope in duals]

    def second_derivative(
        self, upstream: Sequence[np.ndarray], along: Mapping[int | str, np.ndarray], /, *inputs: Any, **keywords: Any
    ) -> SecondDerivative:
        loans = self._loans(call := (inputs, keywords))
        outputs, sources = self._graph(loans, call)
        floats = [y for y in outputs if y.is_floating_point()]
        same_thread = torch.autograd.set_multithreading_enabled(False)
        with same_thread, self._running(loans, self._seed + _BACKWARD_SEED), torch.enable_grad():
            grads = [to_tensor(u.copy()).to(y).requires_grad_() for u, y in zip(upstream, floats, strict=True)]
            total = sum((y * grad).sum() for y, grad in zip(floats, grads, strict=True))
            first = torch.autograd.grad(total, [sources[key] for key in along], create_graph=True, allow_unused=True)
            terms = [
                (g * to_tensor(v).to(g)).sum() for g, v in zip(first, along.values(), strict=True) if g is not None
            ]
            leaves = [*sources.values(), *grads]
            # Only `backward` reaches the error that a once_differentiable function plants.
            second = accumulated(sum(terms), leaves) if any(t.requires_grad for t in terms) else [None] * len(leaves)
        found = [to_array(torch.zeros_like(x) if g is None else g) for x, g in zip(leaves, second, strict=True)]
        return SecondDerivative(dict(zip(sources, found, strict=False)), tuple(found[len(sources) :]))


def _is_flat(call: Call) -> bool:
    """Most calls are of arrays alone, and a check makes hundreds."""
    return not call[1] and all(map(nests.is_array, call[0]))


def _arrays(outputs: list[torch.Tensor]) -> Any:
    return to_array(outputs[0]) if len(outputs) == 1 else tuple(map(to_array, outputs))


class TorchFunction(Autograd, Function):
    def __init__(self, function: Callable[..., Any], device: torch.device | None = None) -> None:
        super().__init__(function)
        self._device = device

    def _call(self, *inputs: torch.Tensor, **keywords: torch.Tensor) -> Any:
        return self._forward(*inputs, **keywords)

    def is_stock(self) -> bool:
        is_routine = inspect.isroutine(self._forward) and not isinstance(getattr(self._forward, "__self__", None), type)
        return is_routine and str(self._forward.__module__).startswith(("torch.nn.", "torch._C._nn"))

    def title(self) -> str:
        owner = getattr(self._forward, "__self__", None)
        return owner.__name__ if isinstance(owner, type) and self._forward.__name__ == "apply" else super().title()

    def compiled(self, compiler: Callable[[Any], Any]) -> Self:
        twin = copy.copy(self)
        twin._forward = compiler(self._forward)
        return twin

    def reset(self, state: Mapping[str, np.ndarray], seed: int) -> None:
        self._seed = int(seed)
