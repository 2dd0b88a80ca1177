"""A norm over a single value gives its bias. Torch multiplies out terms of size 1/√eps, and leaves their rounding."""

import inspect
import math
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class ExactOnSingleValues(TorchFunctionMode):
    has_seen_one = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (functional.layer_norm, functional.group_norm):
            return result
        given = inspect.signature(function).bind(*args, **(kwargs or {})).arguments
        x, weight, bias = (given.get(name) for name in ("input", "weight", "bias"))
        assert isinstance(x, torch.Tensor)
        if function is functional.layer_norm:
            is_single, shape = math.prod(given["normalized_shape"]) == 1, [1]
        else:
            is_single, shape = math.prod(x.shape[1:]) == given["num_groups"], [-1, *[1] * (x.ndim - 2)]
        if not is_single:
            return result
        self.has_seen_one = True
        centred = 0 * x if weight is None else 0 * x * weight.reshape(shape)
        return (centred if bias is None else centred + bias.reshape(shape)).to(result.dtype)
