"""Torch modules and functions as layers. The harness calls copies of the user's module, never the module."""

import copy
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import DTypeLike

from notebook_harness.adapters import torch_modules
from notebook_harness.adapters.tensors import Loan, leaves_of_custom_functions, seeded, tensors_in, to_array, to_tensor
from notebook_harness.core.function import Function, signature_of
from notebook_harness.core.layer import Gradients, Layer, Part, Pullback, Saved
from notebook_harness.core.runner import ContractError
from notebook_harness.errors import UsageError, unknown
from notebook_harness.numerics.floats import dtype_of

#: A backward that draws random numbers again must not get its forward's.
_BACKWARD_SEED = 2**32


def from_torch(function: Callable[..., Any], device: Any = None) -> Layer:
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        function = cast(Any, function).apply
    if isinstance(owner := getattr(function, "__self__", None), torch.nn.Module) and function == owner.forward:
        function = owner  # so that it is copied, and its weights are seen
    if isinstance(function, type) or not callable(function):
        raise UsageError(f"from_torch takes a function over tensors, such as MyFunction.apply; got {function!r}")
    try:
        place = None if device is None else torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise UsageError(f"torch can't use the device {device!r}: {error}") from None
    return TorchModule(function, place) if isinstance(function, torch.nn.Module) else TorchFunction(function, place)


class _Autograd(Layer):
    """Runs something over tensors. Arrays reach it as they are: strides, offsets and memory."""

    float64_defines_domain = True
    _device: torch.device | None = None
    _seed = 0
    _constant: frozenset[int] = frozenset()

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

    def is_refusal(self, error: BaseException) -> bool:
        return torch_modules.is_deliberate(error)

    def placed(self, neighbours: Sequence[object]) -> Layer:
        devices = [other.device for other in neighbours if isinstance(other, torch.Tensor | _Autograd)]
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
        with self._running(loans, self._seed), torch.enable_grad():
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


class TorchFunction(_Autograd, Function):
    def __init__(self, function: Callable[..., Any], device: torch.device | None = None) -> None:
        super().__init__(function)
        self._device = device

    def _call(self, *inputs: torch.Tensor, **keywords: torch.Tensor) -> Any:
        return self._forward(*inputs, **keywords)

    def title(self) -> str:
        owner = getattr(self._forward, "__self__", None)
        return owner.__name__ if isinstance(owner, type) and self._forward.__name__ == "apply" else super().title()

    def reset(self, state: Mapping[str, np.ndarray], seed: int) -> None:
        self._seed = int(seed)


class TorchModule(_Autograd):
    #: What `astype` last made of it.
    _dtype: torch.dtype | None = None

    def __init__(self, module: torch.nn.Module, device: torch.device | None = None) -> None:
        self._module = module
        self._parameters = dict(module.named_parameters())
        self._buffers = dict(module.named_buffers())
        self._borrowed: dict[str, torch.Tensor] = {}
        tensors = [*self._parameters.values(), *self._buffers.values()]
        if any(torch.nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in tensors):
            raise UsageError(f"{self.title()} has weights with no values yet: call a lazy module once, or load them")
        if device and tensors and tensors[0].device != device:
            raise UsageError(f"{self.title()} is on {tensors[0].device}: move it with .to({str(device)!r})")
        self._device = tensors[0].device if tensors else device

    def _call(self, *inputs: torch.Tensor, **keywords: torch.Tensor) -> Any:
        return self._module(*inputs, **keywords)

    def _trainable(self) -> dict[str, torch.Tensor]:
        return {name: p for name, p in self._parameters.items() if p.requires_grad and p.is_floating_point()}

    def title(self) -> str:
        return type(self._module).__name__

    def description(self) -> str:
        return repr(self._module)

    def signature(self) -> inspect.Signature | None:
        return signature_of(self._module.forward)

    def known_failures(self) -> dict[str, str]:
        return torch_modules.failures_by_design(self._module)

    def guess_batch_axes(self, shapes: Mapping[int | str, tuple[int, ...]]) -> dict[int | str, int]:
        signature = self.signature()
        positions = dict(enumerate(signature.parameters if signature else ()))
        keys = {str(positions.get(key, key) if isinstance(key, int) else key): key for key in shapes}
        axes = torch_modules.sequence_batch_axes(self._module, {name: shapes[key] for name, key in keys.items()})
        return super().guess_batch_axes(shapes) if axes is None else {keys[name]: axis for name, axis in axes.items()}

    def parts(self, *inputs: np.ndarray, **keywords: np.ndarray) -> list[Part]:
        from notebook_harness.adapters.torch_parts import direct_parts

        def run(module: torch.nn.Module) -> None:
            twin = copy.copy(self)
            twin._module = module
            twin._outputs([to_tensor(x.copy()).to(self.device) for x in (*inputs, *keywords.values())], keywords)

        return direct_parts(self._module, run, self._seed)

    def out_of_place(self) -> Layer | None:
        if not torch_modules.in_place_parts(self._module):
            return None
        twin = self.with_arrays({})
        for part in torch_modules.in_place_parts(twin._module):
            part.inplace = False
        return twin

    def roughened(self, step: float, rng: np.random.Generator) -> Layer | None:
        if next(self._module.children(), None) is None:
            return None

        def roughen(module: torch.nn.Module, inputs: Any, output: Any) -> Any:
            if not (isinstance(output, torch.Tensor) and output.is_floating_point()):
                return output
            return output * torch.as_tensor(1 + step * rng.uniform(-1, 1, tuple(output.shape))).to(output)

        twin = self.with_arrays({})
        for part in twin._module.modules():
            if part is not twin._module and not isinstance(part, torch.jit.ScriptModule):  # which takes no hooks
                part.register_forward_hook(roughen)
        return twin

    def named_weights(self) -> dict[str, np.ndarray]:
        return {name: _read_only(p) for name, p in self._parameters.items() if p.is_floating_point()}

    def named_state(self) -> dict[str, np.ndarray]:
        return {name: _read_only(b) for name, b in self._module.named_buffers() if _is_plain(b)}

    def frozen_weights(self) -> set[str]:
        return {name for name, parameter in self._parameters.items() if not parameter.requires_grad}

    def frozen_elements(self) -> dict[str, np.ndarray]:
        rows = torch_modules.padding_rows(self._module)
        padded = {name: parameter for name, parameter in self._parameters.items() if id(parameter) in rows}
        return {name: (np.arange(len(p)) == rows[id(p)])[:, None] for name, p in padded.items()}

    def with_arrays(self, arrays: Mapping[str, np.ndarray]) -> Self:
        tensors = {**self._parameters, **dict(self._module.named_buffers())}
        for name in arrays.keys() - tensors.keys():
            raise unknown(f"weight of {self.title()}:", name, tensors)
        replacements = {id(tensors[name]): to_tensor(array) for name, array in arrays.items()}
        twin = copy.copy(self)
        TorchModule.__init__(twin, torch_modules.duplicate(self._module, replacements), self._device)
        vars(twin).pop("_slots", None)
        for part in twin._module.modules():
            if isinstance(part, torch.nn.TransformerEncoder):
                # Without autograd it would zero its padded positions, and so be another function than with it.
                part.use_nested_tensor = False
        return twin

    def astype(self, dtype: DTypeLike) -> Self:
        twin = super().astype(dtype)
        twin._dtype = getattr(torch, dtype_of(dtype).name)
        return twin

    def float64_form(self) -> Layer:
        twin = self.astype(np.float64)
        held = (p.dtype for p in self._parameters.values() if p.is_floating_point())
        torch_modules.pin_epsilons(twin._module, self._dtype or next(held, torch.float32))
        return twin

    def borrowing(self, weights: Mapping[str, np.ndarray]) -> Layer:
        twin = copy.copy(self)
        twin._slots = self._slots
        twin._borrowed = {n: torch_modules.like(self._parameters[n], to_tensor(w)) for n, w in weights.items()}
        return twin

    @contextmanager
    def _running(self, loans: list[Loan], seed: int) -> Iterator[None]:
        own = {name: self._parameters[name].data for name in self._borrowed}
        try:
            for name, tensor in self._borrowed.items():
                self._parameters[name].data = tensor
            with super()._running(loans, seed):
                yield
        finally:
            for name, tensor in own.items():
                self._parameters[name].data = tensor

    @cached_property
    def _slots(self) -> dict[str, tuple[Any, str]]:
        """Where each buffer is registered."""
        owners = dict(self._module.named_modules())
        return {name: (owners[name.rpartition(".")[0]]._buffers, name.rpartition(".")[2]) for name in self._buffers}

    def reset(self, state: Mapping[str, np.ndarray], seed: int) -> None:
        self._seed = int(seed)
        for name in state.keys() & self._buffers.keys():
            (registry, key), buffer = self._slots[name], self._buffers[name]
            # One that has grown is a cache, and other attributes of the module will have grown with it.
            if registry[key] is None or registry[key].shape == state[name].shape:
                buffer.data = torch_modules.like(buffer, to_tensor(state[name]))
                registry[key] = buffer

    def save(self) -> Saved:
        entries = self._module.state_dict()
        arrays = {name: to_array(entry).copy() for name, entry in entries.items() if _is_plain(entry)}
        settings = {name: entry for name, entry in entries.items() if name not in arrays and _survives_json(entry)}
        unsaved = [name for name in entries if name not in arrays and name not in settings]
        # The mode is no part of a state_dict: whoever loads one sets it again.
        if evaluating := [name for name, part in self._module.named_modules() if not part.training]:
            settings[_EVAL] = evaluating
        return Saved(settings, arrays, (*unsaved, "anything outside the state_dict (pass rebuild= to test it)"))

    def rebuilt(self, saved: Saved) -> Layer:
        """A module's constructor arguments are unknown, so a copy with scrambled tensors stands in for a fresh one."""
        trainable = self._trainable()
        live = {**self.named_weights(), **self.named_state()}
        lost = {name: array for name, array in live.items() if name in saved.arrays or name in trainable}
        return self.with_arrays({n: np.array(np.flip(a) + np.ones((), a.dtype)) for n, a in lost.items()}).loaded(saved)

    def loaded(self, saved: Saved) -> Layer:
        twin = self.with_arrays({})
        entries = twin._module.state_dict()
        for name in [name for name, entry in entries.items() if _is_plain(entry)]:
            del entries[name]
        entries.update({name: value for name, value in saved.settings.items() if name != _EVAL})
        entries.update({name: to_tensor(array) for name, array in saved.arrays.items()})
        try:
            twin._module.load_state_dict(entries)
        except RuntimeError as error:
            raise ContractError(f"the saved state doesn't load: {' '.join(str(error).split())}") from None
        for name, part in twin._module.named_modules():
            part.training = name not in saved.settings.get(_EVAL, ())
        return twin.with_arrays({})  # loading may have replaced tensors


_EVAL = "modules in eval mode"


def _is_plain(entry: object) -> bool:
    """A tensor that an array can stand for."""
    if not isinstance(entry, torch.Tensor):
        return False
    return entry.layout == torch.strided and not (entry.is_complex() or entry.is_quantized)


def _read_only(tensor: torch.Tensor) -> np.ndarray:
    array = to_array(tensor)
    array.flags.writeable = False
    return array


def _survives_json(value: object) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True
