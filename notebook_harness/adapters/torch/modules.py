"""Quick copies of a `torch.nn.Module`."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from notebook_harness.cuda.kernel import Kernel


def duplicate(
    module: nn.Module, replacements: Mapping[int, torch.Tensor], dtype: torch.dtype | None = None
) -> nn.Module:
    """A deep copy, with new values for some tensors, by their ids, or with float weights and buffers in `dtype`.

    What can't be copied, such as a lock, is shared.
    """
    memo: dict[int, Any] = {}
    for part in module.modules():
        for tensor in (*part._parameters.values(), *part._buffers.values()) if dtype else ():
            if (
                tensor is not None
                and id(tensor) not in memo
                and tensor.is_floating_point()
                and tensor.layout == torch.strided
            ):
                memo[id(tensor)] = _with_data(tensor, tensor.detach().to(dtype, copy=True))
    for part in module.modules():
        for value in (*vars(part).values(), *part._parameters.values(), *part._buffers.values()):
            if id(value) in memo:
                continue
            if type(value) in (dict, OrderedDict, set) and not value:  # a dozen of these hold each module's hooks
                memo[id(value)] = type(value)()
            elif isinstance(value, Kernel):
                memo[id(value)] = value
            elif isinstance(value, torch.Tensor):
                new = replacements.get(id(value))
                memo[id(value)] = _with_data(value, value.detach().clone() if new is None else like(value, new))
    try:
        return copy.deepcopy(module, dict(memo))
    except Exception:
        attributes = [value for part in module.modules() for value in vars(part).values()]
        held = [
            v for v in attributes if not (isinstance(v, dict) and any(isinstance(i, nn.Module) for i in v.values()))
        ]
        return copy.deepcopy(module, memo | {id(value): value for value in held if not _can_copy(value, memo)})


def _can_copy(value: object, memo: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, dict(memo))
    except Exception:
        return False
    return True


def like(tensor: torch.Tensor, values: torch.Tensor, borrow: bool = False) -> torch.Tensor:
    """A copy of `values` on the device of `tensor`, and with its strides. With `borrow`, no copy if none is needed."""
    if (
        borrow
        and tensor.layout == torch.strided
        and (values.device, values.stride()) == (tensor.device, tensor.stride())
    ):
        return values
    if values.shape != tensor.shape or tensor.layout != torch.strided:
        return values.to(tensor.device, copy=True)
    return torch.empty_like(tensor, dtype=values.dtype).copy_(values)


def _with_data(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        twin = copy.deepcopy(tensor)
        twin.data = data
        return twin
    twin = nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data
    vars(twin).update(vars(tensor))
    return twin
