"""Arrays as torch tensors and back. On the CPU the two share their memory."""

import dataclasses
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from notebook_harness.numerics.floats import dtype_of


def to_tensor(array: np.ndarray) -> torch.Tensor:
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    if array.dtype.type.__name__ == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """A complex tensor gains a last axis, for its two parts."""
    tensor = (tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()).cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(dtype_of("bfloat16"))
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).numpy(force=True)


def tensors_in(outputs: Any) -> list[torch.Tensor]:
    """The tensors in a nest of tuples, dictionaries and output objects, such as an LSTM's `(y, (h, c))`."""
    if isinstance(outputs, torch.Tensor):
        return [torch.view_as_real(outputs.resolve_conj()) if outputs.is_complex() else outputs]
    if isinstance(outputs, Mapping):
        outputs = list(outputs.values())
    elif isinstance(outputs, types.SimpleNamespace):
        outputs = list(vars(outputs).values())
    elif dataclasses.is_dataclass(outputs):
        outputs = [getattr(outputs, field.name) for field in dataclasses.fields(outputs)]
    return [tensor for item in outputs for tensor in tensors_in(item)] if isinstance(outputs, tuple | list) else []


class Loan:
    """An array lent to torch, with its strides and its offset into the memory that it views."""

    def __init__(self, array: np.ndarray, device: torch.device) -> None:
        array = np.asarray(array)
        root = _root(array)
        if root is None:
            root = array = array.copy()
        self._host = to_tensor(root)
        self._memory = self._host.to(device)
        offset = 0 if root is array else (array.ctypes.data - root.ctypes.data) // array.itemsize
        strides = [stride // array.itemsize for stride in array.strides] if array.size else self._memory.stride()
        self._geometry = (offset, array.shape, strides)
        self.is_float = self._host.is_floating_point()

    def tensor(self) -> torch.Tensor:
        """Not a view in autograd's sense, so it may be written in place."""
        return self._memory.new_empty(0).set_(self._memory.untyped_storage(), *self._geometry)

    def tracked(self) -> tuple[torch.Tensor, torch.Tensor]:
        """A leaf to ask gradients of, and the tensor to compute with. Autograd forbids in-place work on a leaf."""
        leaf = self._memory.new_empty(()).expand(self._geometry[1]).requires_grad_()
        return leaf, _StandIn.apply(leaf, self)

    def write_back(self) -> None:
        """What was written on another device shows in the array, as it does on the CPU."""
        if self._memory is not self._host:
            self._host.copy_(self._memory)


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, loan: Loan) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return loan.tensor()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        return grad, None


def leaves_of_custom_functions(outputs: list[torch.Tensor]) -> set[int]:
    """The ids of the leaves that get a gradient straight from an `autograd.Function`."""
    found, seen, nodes = set(), set(), [output.grad_fn for output in outputs]
    while nodes:
        if (node := nodes.pop()) is None or node in seen or isinstance(node, _StandIn._backward_cls):
            continue
        seen.add(node)
        nodes += (following := [other for other, _ in node.next_functions])
        for other in following if isinstance(node, torch.autograd.function.BackwardCFunction) else ():
            source = other.next_functions[0][0] if isinstance(other, _StandIn._backward_cls) else other
            found |= {id(source.variable)} if hasattr(source, "variable") else set()
    return found


def seeded(roots: list[tuple[torch.Tensor, Loan]]) -> torch.Tensor:
    """A scalar whose backward hands each output its upstream gradient.

    Passing those to `torch.autograd.grad` would import SymPy, which takes as long as a whole validation.
    """
    with torch.enable_grad():
        return _Seed.apply([loan.tensor() for _, loan in roots], *(output for output, _ in roots))


class _Seed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, upstream: list[torch.Tensor], *outputs: torch.Tensor) -> torch.Tensor:
        ctx.upstream = upstream
        return outputs[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.upstream


def _root(array: np.ndarray) -> np.ndarray | None:
    """The dense array that this one views, or None if torch can't describe the view."""
    root = array
    while isinstance(root.base, np.ndarray) and root.base.dtype == array.dtype and array.size:
        root = root.base
    expressible = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return (
        root if expressible and root.flags.writeable and (root.flags.c_contiguous or root.flags.f_contiguous) else None
    )
