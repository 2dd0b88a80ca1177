"""Arrays as torch tensors and back. On the CPU the two share their memory."""

import dataclasses
import math
import sys
import types
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from notebook_harness.numerics.floats import dtype_of
from notebook_harness.numerics.noise import factors


def to_tensor(array: np.ndarray) -> torch.Tensor:
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    if array.dtype.type.__module__ == "ml_dtypes":
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """A complex tensor gains a last axis, for its two parts."""
    if tensor.dtype in (torch.float32, torch.float64) and tensor.layout == torch.strided:
        return tensor.numpy(force=True)
    tensor = (tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()).cpu()
    if tensor.is_floating_point() and tensor.itemsize < 4 and tensor.dtype != torch.float16:  # NumPy lacks these
        bits = tensor.view(torch.int16 if tensor.itemsize == 2 else torch.int8)
        return bits.numpy().view(dtype_of(str(tensor.dtype).removeprefix("torch.")))
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).numpy(force=True)


def tensors_by_path(nest: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], torch.Tensor]]:
    """Those in tuples, lists, mappings and dataclasses, each with the keys that lead to it. Other objects, such as
    caches, stay closed."""
    if isinstance(nest, torch.Tensor):
        yield path, nest
        return
    if nest is None or isinstance(nest, int | float | str):
        return
    if isinstance(nest, types.SimpleNamespace):
        nest = vars(nest)
    elif dataclasses.is_dataclass(nest) and not isinstance(nest, type | Mapping):
        nest = {field.name: getattr(nest, field.name, None) for field in dataclasses.fields(nest)}
    for key, item in (
        nest.items() if isinstance(nest, Mapping) else enumerate(nest if isinstance(nest, tuple | list) else ())
    ):
        yield from tensors_by_path(item, (*path, key))


def tensors_in(outputs: Any) -> list[torch.Tensor]:
    """In order, from a nest such as an LSTM's `(y, (h, c))`. A complex one is given as its two parts."""
    found = [outputs] if isinstance(outputs, torch.Tensor) else [y for _, y in tensors_by_path(outputs)]
    return [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in found]


def roughened(nest: Any, step: float, rng: np.random.Generator) -> Any:
    """Each float tensor in a tuple or list times 1 + step·U(−1, 1). So is its gradient."""
    if type(nest) in (tuple, list):
        return type(nest)(roughened(item, step, rng) for item in nest)
    if (
        not (isinstance(nest, torch.Tensor) and nest.is_floating_point() and nest.layout == torch.strided)
        or nest.itemsize == 1
    ):
        return nest
    return nest * torch.as_tensor(factors(tuple(nest.shape), step, rng)).to(nest)


def saving_rounded(step: float) -> AbstractContextManager[None]:
    """What stock operators save for their backward is rounded to a relative `step`, as a coarser dtype would.

    What an `autograd.Function` saves stays as it is, so a backward of the user's gains nothing by being unstable.
    """

    bits = 52 + math.floor(math.log2(step))
    half, kept = 1 << bits - 1, -1 << bits

    def rounded(tensor: torch.Tensor) -> torch.Tensor:
        by_the_user = sys._getframe(1).f_code.co_filename == torch.autograd.function.__file__
        if by_the_user or tensor.dtype != torch.float64 or tensor.layout != torch.strided or tensor.is_nested:
            return tensor.detach()
        return (tensor.detach().view(torch.int64) + half).bitwise_and_(kept).view(torch.float64)

    return torch.autograd.graph.saved_tensors_hooks(rounded, lambda tensor: tensor)


class Loan:
    """An array lent to torch, with its strides and its offset into the memory that it views."""

    def __init__(self, array: np.ndarray, device: torch.device) -> None:
        array = np.asarray(array)
        root = _root(array)
        if root is None:
            root = array = array.copy()
        self._host = to_tensor(root)
        self._memory = self._host if device.type == "cpu" else self._host.to(device)
        is_plain = root is array and self._memory is self._host and array.size and array.dtype.kind in "fiub"
        #: The array, if torch can take it as it is.
        self._plain = array if is_plain and array.dtype.type.__module__ == "numpy" else None
        offset = 0 if root is array else (array.ctypes.data - root.ctypes.data) // array.itemsize
        strides = [stride // array.itemsize for stride in array.strides] if array.size else self._memory.stride()
        self._geometry = (offset, array.shape, strides)
        self.is_float = self._host.is_floating_point()

    def tensor(self) -> torch.Tensor:
        """Not a view in autograd's sense, so it may be written in place."""
        if self._plain is not None:
            return torch.from_numpy(self._plain)
        return self._memory.new_empty(0).set_(self._memory.untyped_storage(), *self._geometry)

    def tracked(self) -> tuple[torch.Tensor, torch.Tensor]:
        """A leaf to ask gradients of, and the tensor to compute with. Autograd forbids in-place work on a leaf."""
        leaf = self._memory.new_empty(()).expand(self._geometry[1]).requires_grad_()
        return leaf, StandIn.apply(leaf, self)

    def write_back(self) -> None:
        """What was written on another device shows in the array, as it does on the CPU."""
        if self._memory is not self._host:
            self._host.copy_(self._memory)


class StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, loan: Loan) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return loan.tensor()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        return grad, None


def _root(array: np.ndarray) -> np.ndarray | None:
    """The dense array that this one views, or None if torch can't describe the view."""
    root = array
    while isinstance(root.base, np.ndarray) and root.base.dtype == array.dtype and array.size:
        root = root.base
    expressible = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return (
        root if expressible and root.flags.writeable and (root.flags.c_contiguous or root.flags.f_contiguous) else None
    )
