"""Torch modules as layers. The harness calls copies of the user's module, never the module."""

import copy
import inspect
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import DTypeLike

from notebook_harness.adapters.torch import decoding, modules, quirks
from notebook_harness.adapters.torch.autograd import Autograd, TorchFunction
from notebook_harness.adapters.torch.recording import Arguments, Call, record
from notebook_harness.adapters.torch.tensors import (
    Loan,
    roughened,
    to_array,
    to_tensor,
)
from notebook_harness.core import nests
from notebook_harness.core.function import signature_of
from notebook_harness.core.layer import Layer, Part, Quirk, Saved, Traced
from notebook_harness.core.runner import ContractError
from notebook_harness.errors import UsageError, unknown
from notebook_harness.numerics.floats import dtype_of

#: A larger weight is lent to a call without a copy.
_LENT = 2**18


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


class TorchModule(Autograd):
    #: Weights whose gradients are left to others to judge.
    _left_out: frozenset[str] = frozenset()
    #: Whether the model that it is a part of is in training mode.
    _model_trains: bool | None = None
    _rounding_noise: np.random.Generator
    gives_fresh_gradients = True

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

    def _bound(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments that the module itself gets."""
        return inputs, keywords

    def _call(self, *inputs: Any, **keywords: Any) -> Any:
        args, kwargs = self._bound(inputs, keywords)
        return self._module(*args, **kwargs)

    def _trainable(self) -> dict[str, torch.Tensor]:
        frozen = self.frozen_weights()
        return {name: p for name, p in self._parameters.items() if name not in frozen and p.is_floating_point()}

    def title(self) -> str:
        return type(self._module).__name__

    def description(self) -> str:
        return repr(self._module)

    def signature(self) -> inspect.Signature | None:
        return signature_of(self._module.forward)

    @property
    def _trains(self) -> bool:
        return self._module.training if self._model_trains is None else self._model_trains

    def quirks(self, check: str) -> list[Quirk]:
        return quirks.found_in(self._module, check, self._trains)

    def neutralised(self, check: str) -> Layer:
        twin = self.with_arrays({})
        quirks.neutralise(twin._module, check, self._trains)
        return twin._holding(twin._module)

    def _holding(self, module: torch.nn.Module) -> Self:
        twin = copy.copy(self)
        TorchModule.__init__(twin, module, self._device)
        vars(twin).pop("_slots", None)
        return twin

    def guess_batch_axes(self, shapes: Mapping[int | str, tuple[int, ...]]) -> dict[int | str, int]:
        signature = self.signature()
        positions = dict(enumerate(signature.parameters if signature else ()))
        keys = {str(positions.get(key, key) if isinstance(key, int) else key): key for key in shapes}
        axes = quirks.sequence_batch_axes(self._module, {name: shapes[key] for name, key in keys.items()})
        return super().guess_batch_axes(shapes) if axes is None else {keys[name]: axis for name, axis in axes.items()}

    def is_stock(self) -> bool:
        parts = list(self._module.modules())
        is_torchs = all(str(getattr(part.forward, "__module__", "")).startswith("torch.nn.") for part in parts)
        return is_torchs and not any(part._forward_hooks or part._forward_pre_hooks for part in parts)

    def _recorded(self, inputs: tuple[Any, ...], keywords: dict[str, Any], deepest: float = np.inf) -> Call:
        def run(module: torch.nn.Module) -> None:
            twin, call = copy.copy(self), (inputs, keywords)
            twin._module = module
            twin._outputs([to_tensor(x.copy()).to(self.device) for x in nests.leaves(call).values()], call)

        return record(self._module, run, self._seed, deepest)

    def traced(self, *inputs: Any, **keywords: Any) -> list[Traced]:
        return list(self._recorded(inputs, keywords).traced())

    def is_decoder(self) -> bool:
        return decoding.cache_keyword(self._module) is not None

    def decoded(self, *inputs: Any, **keywords: Any) -> tuple[list[Traced], list[Traced]] | None:
        tensors = [to_tensor(x).to(self.device) for x in nests.leaves((inputs, keywords)).values()]
        return decoding.decoded(self._module, *self._bound(*nests.holding((inputs, keywords), tensors)))

    def parts(self, *inputs: Any, **keywords: Any) -> list[Part]:
        """The sub-modules that the module itself calls, with what each received."""
        return [
            Part(
                call.name, ModuleCall(self._module.get_submodule(call.path), call.arguments, self._trains), call.inputs
            )
            for call in self._recorded(inputs, keywords, deepest=1).children
            if call.path and call.arguments and call.arguments.tensors and call.outputs
        ]

    def compiled(self, compiler: Callable[[Any], Any]) -> Self:
        twin = self.with_arrays({})
        _ = twin._slots  # found by name, which compiling prefixes
        twin._module = compiler(twin._module)
        return twin

    def out_of_place(self) -> Layer | None:
        if not quirks.in_place_parts(self._module):
            return None
        twin = self.with_arrays({})
        for part in quirks.in_place_parts(twin._module):
            part.inplace = False
        return twin

    def roughened(self, step: float) -> Self:
        twin = super().roughened(step)
        twin._slots, twin._rounding_noise = self._slots, np.random.default_rng(0)
        return twin

    def _roughen(self, module: torch.nn.Module, inputs: Any, output: Any) -> Any:
        return roughened(output, self._roughness, self._rounding_noise)

    def named_weights(self) -> dict[str, np.ndarray]:
        return {name: _read_only(p) for name, p in self._parameters.items() if p.is_floating_point()}

    def named_state(self) -> dict[str, np.ndarray]:
        return {name: _read_only(b) for name, b in self._module.named_buffers() if _is_plain(b)}

    def running_state(self) -> set[str]:
        return quirks.running_buffers(self._module) & self.named_state().keys()

    def frozen_weights(self) -> set[str]:
        return {name for name, p in self._parameters.items() if not p.requires_grad or name in self._left_out}

    def frozen_elements(self) -> dict[str, np.ndarray]:
        return quirks.padding_rows(self._module)

    def with_arrays(self, arrays: Mapping[str, np.ndarray]) -> Self:
        tensors = {**self._parameters, **dict(self._module.named_buffers())}
        for name in arrays.keys() - tensors.keys():
            raise unknown(f"weight of {self.title()}:", name, tensors)
        replacements = {id(tensors[name]): to_tensor(array) for name, array in arrays.items()}
        module = modules.duplicate(self._module, replacements)
        quirks.neutralise(module, quirks.ALWAYS, self._trains)
        return self._holding(module)

    def astype(self, dtype: DTypeLike) -> Self:
        wanted = getattr(torch, dtype_of(dtype).name)
        twin = self._holding(modules.duplicate(self._module, {}, wanted))
        quirks.neutralise(twin._module, quirks.ALWAYS, self._trains)
        twin._dtype = wanted
        return twin

    def float64_form(self) -> Layer:
        twin = self.astype(np.float64)
        held = (p.dtype for p in self._parameters.values() if p.is_floating_point())
        quirks.pin_epsilons(twin._module, self._dtype or next(held, torch.float32))
        return twin

    def borrowing(self, weights: Mapping[str, np.ndarray]) -> Layer:
        twin = copy.copy(self)
        twin._slots = self._slots
        twin._borrowed = {
            n: modules.like(self._parameters[n], to_tensor(w), borrow=w.size > _LENT) for n, w in weights.items()
        }
        return twin

    @contextmanager
    def _running(self, loans: list[Loan], seed: int) -> Iterator[None]:
        own = {name: self._parameters[name].data for name in self._borrowed}
        parts = list(self._module.modules())[1:] if self._roughness else []
        hooks = [p.register_forward_hook(self._roughen) for p in parts if not isinstance(p, torch.jit.ScriptModule)]
        try:
            for name, tensor in self._borrowed.items():
                self._parameters[name].data = tensor
            with super()._running(loans, seed):
                yield
        finally:
            for hook in hooks:
                hook.remove()
            for name, tensor in own.items():
                self._parameters[name].data = tensor

    @cached_property
    def _slots(self) -> dict[str, tuple[Any, str, torch.Size | None]]:
        """Where each buffer is registered, and the shape that it had before any call."""
        return {
            f"{path}.{key}" if path else key: (part._buffers, key, None if buffer is None else buffer.shape)
            for path, part in self._module.named_modules()
            for key, buffer in part._buffers.items()
        }

    def has_outgrown_its_state(self) -> bool:
        """Other attributes of the module will have grown with such a buffer."""
        return any(getattr(registry.get(key), "shape", None) != shape for registry, key, shape in self._slots.values())

    def reset(self, state: Mapping[str, np.ndarray], seed: int) -> None:
        self._seed = int(seed)
        for name, (registry, key, shape) in self._slots.items():
            if name not in state or name not in self._buffers:
                continue
            if getattr(registry.get(key), "shape", shape) == shape or name in quirks.observers_buffers(self._module):
                buffer = registry[key] = self._buffers[name]
                buffer.data = modules.like(buffer, to_tensor(state[name]))

    def save(self) -> Saved:
        entries = self._module.state_dict()
        arrays = {name: _read_only(entry) for name, entry in entries.items() if _is_plain(entry)}
        settings = {name: entry for name, entry in entries.items() if name not in arrays and _survives_json(entry)}
        unsaved = [name for name in entries if name not in arrays and name not in settings]
        # The mode is no part of a state_dict: whoever loads one sets it again.
        if evaluating := [name for name, part in self._module.named_modules() if not part.training]:
            settings[_EVAL] = evaluating
        return Saved(settings, arrays, (*unsaved, "anything outside the state_dict (pass rebuild= to test it)"))

    def rebuilt(self, saved: Saved) -> Layer:
        """A module's constructor arguments are unknown, so a copy with scrambled tensors stands in for a fresh one."""
        trainable = {name for name, parameter in self._parameters.items() if parameter.requires_grad}
        live = {**self.named_weights(), **self.named_state()}
        lost = {name: array for name, array in live.items() if name in saved.arrays or name in trainable}
        twin = self.with_arrays({})
        for name, tensor in {**twin._parameters, **twin._buffers}.items():
            if name in lost and tensor.numel() > _LENT and tensor.dtype in (torch.float32, torch.float64):
                tensor.data.neg_().add_(1)  # in place, which saves three copies
            elif name in lost:
                tensor.data = modules.like(
                    tensor, to_tensor(np.array(np.flip(lost[name]) + np.ones((), lost[name].dtype)))
                )
        return self._loaded_into(twin, saved)

    def loaded(self, saved: Saved) -> Layer:
        return self._loaded_into(self.with_arrays({}), saved)

    @staticmethod
    def _loaded_into(twin: "TorchModule", saved: Saved) -> Layer:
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
        return twin._holding(twin._module)  # loading may have replaced tensors


class ModuleCall(TorchModule):
    """A module as a function of the tensors in one recorded call. Its other arguments stay as they were."""

    is_recorded = True

    def __init__(
        self, module: torch.nn.Module, arguments: Arguments, model_trains: bool, left_out: Collection[str] = ()
    ) -> None:
        super().__init__(module)
        self._device = self._device or next((tensor.device for tensor in arguments.tensors), None)
        self.arguments, self._model_trains, self._left_out = arguments, model_trains, frozenset(left_out)

    def signature(self) -> None:
        return None

    def _bound(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = self.arguments.holding([*inputs, *keywords.values()])
        return given.args, given.kwargs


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
