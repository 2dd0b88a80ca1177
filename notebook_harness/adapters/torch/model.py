"""A whole torch model as a list of layers, each with the inputs that it really received."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from notebook_harness.adapters.torch.layer import ModuleCall
from notebook_harness.adapters.torch.modules import duplicate
from notebook_harness.adapters.torch.recording import Arguments, Call, RecordingError, as_it_ran, record
from notebook_harness.adapters.torch.tensors import to_array, to_tensor
from notebook_harness.core import sweep, values
from notebook_harness.core.inputs import Input, as_array
from notebook_harness.core.spec import Spec, input_name
from notebook_harness.errors import UsageError
from notebook_harness.judging.batch_axes import Batching, find_axes, resized
from notebook_harness.judging.budget import check_inputs_fit
from notebook_harness.judging.messages import describe_exception

_HUGE = 2**22
#: What every module has, and what says nothing of its formula.
_BOOKKEEPING = ("_parameters", "_buffers", "_modules")


def checked_model(model: Any, role: str = "model") -> torch.nn.Module:
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise UsageError(f"the {role} must be a torch.nn.Module in eager form; got {type(model).__name__}")
    if any(hasattr(module, "_orig_mod") for module in model.modules()):
        raise UsageError(f'the {role} is compiled. Pass the original, and to judge compiling add checks=["compile"].')
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise UsageError(f"the {role} has lazy weights with no shape yet: call it once first")
    return model


def float_type(model: torch.nn.Module) -> torch.dtype | None:
    return next((t.dtype for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()), None)


def as_arguments(model: torch.nn.Module, inputs: Any, seed: int = 0) -> Arguments:
    """From one tensor, a list of arguments, or a mapping of keyword arguments. Shapes get drawn values."""
    inputs = [inputs] if isinstance(inputs, torch.Tensor | np.ndarray) else inputs
    if not isinstance(inputs, Mapping | list | tuple):
        raise UsageError(f"inputs must be a tensor, a list of arguments or a dictionary; got {type(inputs).__name__}")
    given: dict[Any, Any] = dict(inputs) if isinstance(inputs, Mapping) else dict(enumerate(inputs))
    if given and all(isinstance(item, Input) or _is_shape(item) for item in given.values()):
        spec = Spec(model, inputs, seed=seed)
        check_inputs_fit(spec, case := sweep.plainest(spec))
        given = dict(zip(given, values.draw_inputs(spec, case).values(), strict=True))
    items = [_as_tensor(item, model) if isinstance(item, np.ndarray) else item for item in given.values()]
    found = (
        Arguments((), dict(zip(given, items, strict=True))) if isinstance(inputs, Mapping) else Arguments((*items,), {})
    )
    if not found.tensors:
        raise UsageError("inputs holds no tensor. Pass what the model is called with, as in [torch.randn(2, 3, 8, 8)].")
    signature = inspect.signature(model.forward)
    try:
        signature.bind(*found.args, **found.kwargs)
    except TypeError as error:
        named = ", ".join(map(str, found.kwargs)) or f"{len(found.args)} given"
        parameters = ", ".join(signature.parameters)
        raise UsageError(f"the inputs ({named}) don't fit {type(model).__name__}({parameters}): {error}") from None
    return found.holding([tensor.detach().clone() for tensor in found.tensors])


def _is_shape(item: Any) -> bool:
    return isinstance(item, tuple) and bool(item) and all(isinstance(size, int | str) for size in item)


def _as_tensor(array: np.ndarray, model: torch.nn.Module) -> torch.Tensor:
    """NumPy draws float64 unless told otherwise, so an array takes the model's float type."""
    tensor = to_tensor(as_array(array))
    return tensor.to(float_type(model) or tensor.dtype) if tensor.is_floating_point() else tensor


def shapes_of(tensors: Sequence[torch.Tensor]) -> str:
    return ", ".join("×".join(map(str, tensor.shape)) or "scalar" for tensor in tensors)


def misfit(model: torch.nn.Module, arguments: Arguments, error: RecordingError) -> UsageError:
    """The error for a model that doesn't run on its inputs."""
    call, cause = error.call, "\n  ".join(describe_exception(error.__cause__ or error))
    received = f", which received {shapes_of(call.arguments.tensors)}" if call.arguments else ""
    place = f" in layer {call.path}{received}" if call.path else ""
    return UsageError(
        f"{type(model).__name__} raised on inputs of shape {shapes_of(arguments.tensors)}{place}: {cause}\n"
        "Check the inputs' names, shapes and dtypes: the model must run on them."
    )


class RecordedModel:
    """Raises RecordingError if the model doesn't run."""

    def __init__(self, model: torch.nn.Module, arguments: Arguments, seed: int, batch_axis: Any, batched: bool) -> None:
        self.root = record(model, arguments.passed_to, seed)
        self.model, self.arguments, self.seed = as_it_ran(model, self.root), arguments, seed
        # A first pass warms caches, so each call keeps the better of two times.
        again = {call.name: call.seconds for call in record(model, arguments.passed_to, seed, deepest=-1).family()}
        watched = {call.name: call for call in record(model, arguments.passed_to, seed, -1, watched=True).family()}
        for call in self.root.family():
            call.seconds = min(call.seconds, again.get(call.name, call.seconds))
            seen = watched.get(call.name)
            call.uses_torch, call.autocast_types = (seen.uses_torch, seen.autocast_types) if seen else (True, set())
            call.weights_used = seen.weights_used if seen else set()
        self.calls = [call for call in self.root.family() if not call.arguments or call.arguments.tensors]
        self._batch_axes = self._input_axes(batch_axis) if batched else {}
        self.batch_size = next((arguments.tensors[n].shape[axis] for n, axis in self._batch_axes.items()), 0)

    def module(self, call: Call) -> torch.nn.Module:
        return self.model.get_submodule(call.path)

    def only_wires(self, call: Call) -> bool:
        """Whether all that a block does is to hand tensors from part to part, as a Sequential does."""
        module, judged = self.module(call), all(child.arguments and child.arguments.tensors for child in call.children)
        has_hooks = module._backward_hooks or module._backward_pre_hooks
        return bool(call.children) and judged and not (call.uses_torch or has_hooks) and _hands_on_unchanged(call)

    def never_called(self) -> list[str]:
        """The modules with weights that no recorded layer but the model itself holds."""
        called = {call.path for call in self.root.family()}
        leaves = tuple(f"{call.path}." for call in self.calls if not call.children)
        return [
            path
            for path, module in self.model.named_modules()
            if path not in called and [*module.parameters(False)] and not path.startswith(leaves) and self.root.children
        ]

    def _input_axes(self, declared: Any) -> dict[int, int]:
        tensors = self.arguments.tensors
        if isinstance(declared, Sequence):
            axes = {number: axis for number, axis in enumerate(declared) if axis is not None}
            fits = len(declared) == len(tensors) and all(0 <= a < tensors[n].ndim for n, a in axes.items())
            if not fits or len({tensors[number].shape[axis] for number, axis in axes.items()}) != 1:
                rule = "batch_axis needs, for each input, None or an axis; those axes must be of one size"
                raise UsageError(f"{rule}. Got {declared} for {shapes_of(tensors)}.")
            return axes
        axis = self._likely_axis() if declared is None else declared
        sizes = {number: tensor.shape[axis] for number, tensor in enumerate(tensors) if 0 <= axis < tensor.ndim}
        if not sizes and declared is not None:
            raise UsageError(f"batch_axis is {declared}, but the inputs have shape {shapes_of(tensors)}")
        return {number: axis for number, size in sizes.items() if size == next(iter(sizes.values()))}

    def _likely_axis(self) -> int:
        """1 if a layer that takes (time, batch, …) gets the model's first two axes in their order; else 0."""
        leading = self.arguments.tensors[0].shape[:2]
        for call in self.calls:
            if getattr(self.module(call), "batch_first", True) is False and call.arguments:
                shape = call.arguments.tensors[0].shape
                return int(len(shape) == 3 and shape[:2] == leading and len(set(leading)) == 2)
        return 0

    @functools.cached_property
    def larger(self) -> dict[str, Call]:
        """The calls that the model makes for one sample more. Raises RecordingError if it can't."""
        rows, tensors = torch.from_numpy(resized(self.batch_size, self.batch_size + 1)), list(self.arguments.tensors)
        for number, axis in self._batch_axes.items():
            tensors[number] = tensors[number].index_select(axis, rows.to(tensors[number].device))
        # Dropout would make the two copies of a sample differ, by which folded axes are told apart.
        steady = duplicate(self.model, {})
        for module in steady.modules():
            module.training = module.training and not isinstance(module, torch.nn.modules.dropout._DropoutNd)
        root = record(steady, self.arguments.holding(tensors).passed_to, self.seed)
        return {call.name: call for call in root.family()}

    def batching(self, call: Call) -> Batching | None:
        """None if the call's samples can't be told apart."""
        twin, size = self.larger.get(call.name), self.batch_size
        if not (twin and twin.arguments and call.arguments):
            return None
        sides = (call.arguments.tensors, twin.arguments.tensors), (call.outputs, twin.outputs)
        if any(len(mine) != len(larger) for mine, larger in sides):
            return None
        inputs, outputs = (
            tuple(find_axes(to_array(a), size, to_array(b), size + 1, inner=True) for a, b in zip(*side, strict=True))
            for side in sides
        )
        shared = [(a, b) for a, b, axes in zip(*sides[0], inputs, strict=True) if axes == ()]
        resizable = call.arguments.settings == twin.arguments.settings
        resizable = resizable and all(a.is_floating_point() or torch.equal(a, b) for a, b in shared)
        named = {input_name(name): axes for name, axes in zip(call.arguments.by_name, inputs, strict=True) if axes}
        return None if None in inputs else Batching(size, named, outputs, resizable, call.arguments.hides_tensors)

    def layer(self, call: Call) -> ModuleCall:
        """Of each part's weights, whose gradients its own call covers, only the smallest is judged again, and that
        only if it isn't huge or nothing else is left. So is any that the block's own code uses, as a tied one is."""
        assert call.arguments is not None
        module, covered = self.module(call), set()
        for child in call.children:
            inner = child.path.removeprefix(f"{call.path}.") if call.path else child.path
            if child.arguments and child.arguments.tensors and child.path and (inner != child.path or not call.path):
                trainable = [p for p in module.get_submodule(inner).parameters() if p.requires_grad]
                covered |= set(map(id, sorted(trainable, key=torch.numel)[1:]))
        rest = [p for p in module.parameters() if p.requires_grad and id(p) not in covered]
        if call.children and any(p.numel() <= _HUGE for p in rest):
            own = set(map(id, module.parameters(recurse=False)))
            covered |= {id(p) for p in rest if p.numel() > _HUGE and id(p) not in own}
        covered -= {id(self.model.get_parameter(name)) for name in call.weights_used}
        left_out = [name for name, parameter in module.named_parameters() if id(parameter) in covered]
        return ModuleCall(module, call.arguments, self.model.training, left_out)

    def fingerprint(self, call: Call) -> tuple[Any, ...]:
        """The same for modules of one class and one set of settings, whatever their weights' values."""
        module = self.module(call)
        settings = [(name, repr(value)) for name, value in vars(module).items() if name not in _BOOKKEEPING]
        tensors = [(name, t.shape, t.dtype, t.requires_grad) for name, t in module.state_dict(keep_vars=True).items()
                   if isinstance(t, torch.Tensor)]  # fmt: skip
        arguments = call.arguments.settings if call.arguments else ()
        return type(module), repr(module), *settings, *tensors, *arguments


def _hands_on_unchanged(call: Call) -> bool:
    """An extension or TorchScript computes unseen, but what it gives is then no tensor that the block was handed."""
    known = set(map(id, call.arguments.tensors if call.arguments else ()))
    for child in call.children:
        if not (child.arguments and known.issuperset(map(id, child.arguments.tensors))):
            return False
        known.update(map(id, child.outputs))
    return known.issuperset(map(id, call.outputs))
